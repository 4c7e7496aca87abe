"""Folders of numbered pictures that are clips."""

import itertools
import posixpath
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from shard_tools.build.roles.names import file_kind, meaning, without_extension
from shard_tools.build.selectors import natural_order
from wdsloader.errors import SampleFault

_FEWEST_FRAMES = 3  # Without --fps, two pictures with one caption are likelier a pair.


def frames_in_order(names: Iterable[str]) -> list[str]:
    stills = (n for n in names if file_kind(n) == "image" and not n.startswith("."))
    return sorted(stills, key=natural_order)


def frame_numbers(frames: Sequence[str]) -> list[int]:
    """The number that counts up. A thumbnail, a mask or a second copy must not become a frame."""
    stems = [without_extension(posixpath.basename(frame)) for frame in frames]
    shapes = {re.sub(r"\d+", "0", stem): stem for stem in stems}
    if len(shapes) > 1 or len(set(stems)) < len(stems):
        shown = " and ".join(list(shapes.values())[:2])
        raise SampleFault(f"is not one series of numbered frames: it has {shown}")
    numbers = ([int(digits) for digits in re.findall(r"\d{1,18}", stem)] for stem in stems)
    counting = [series for series in zip(*numbers, strict=True) if len(set(series)) > 1]
    if len(counting) != 1:
        return list(range(len(frames)))
    return list(counting[0])


def frame_times(numbers: Sequence[int], fps: float) -> list[float]:
    """When each frame starts, and the last ends. Across a gap, the frame before it stays."""
    steps = [after - before for before, after in itertools.pairwise(numbers)]
    usual = statistics.median_low(steps or [1])
    counts = [max(1, round(step / usual)) for step in steps]
    return [count / fps for count in itertools.accumulate([*counts, 1], initial=0)]


def numbered_folders(names: Iterable[str]) -> dict[str, list[str]]:
    """The folders whose stills are mostly numbered and have no captions of their own."""
    stills, captioned = defaultdict(list), set()
    for name in names:
        if (kind := file_kind(name)) == "image":
            stills[name.rpartition("/")[0]].append(name)
        elif kind == "text":
            captioned.add(without_extension(without_extension(name)))
    return {
        folder: own
        for folder, own in stills.items()
        if not any(without_extension(name) in captioned for name in own)
        and 2 * sum(bool(re.search(r"\d[^/]*\.\w+$", name)) for name in own) > len(own)
    }


def find_clips(kinds: Mapping[str, str | None], has_rate: bool) -> dict[str, list[str]]:
    """The frames of each folder that is a clip: it has one caption, or is named like a video."""
    folders = {name.split("/")[-2] for name in kinds if "/" in name}
    wholes = set()
    for name in (name for name, kind in kinds.items() if folders and kind in ("text", "video")):
        folder, _, base = without_extension(name).rpartition("/")
        is_for_folder = kinds[name] == "text" and not base[-1:].isdigit() and meaning(base).text
        wholes.add(posixpath.basename(folder) if is_for_folder else base)
    if not (has_rate or wholes & folders):
        return {}
    clips = {}
    for folder, stills in numbered_folders(kinds).items():
        base = posixpath.basename(folder)
        is_role = meaning(base).picture is not None and meaning(base).number is None
        is_told = base in wholes and base and not is_role and len(stills) >= _FEWEST_FRAMES
        if has_rate or (is_told and is_series(stills)):
            clips[folder] = frames_in_order(stills)
    return clips


def is_series(stills: Sequence[str]) -> bool:
    """Whether the names differ in just one number."""
    parts = [re.split(r"(\d+)", posixpath.basename(name)) for name in stills]
    if len(set(map(len, parts))) > 1:
        return False
    varying = [n for n, own in enumerate(zip(*parts, strict=True)) if len(set(own)) > 1]
    return len(varying) == 1 and varying[0] % 2 == 1
