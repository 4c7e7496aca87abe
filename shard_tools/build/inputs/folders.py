"""Matches the files of a folder by stem: `src/a.jpg` with `tgt/a.png`, or `a_src.jpg` beside it."""

import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from shard_tools.build.draft import Choices, Content, FileName, RowDraft
from shard_tools.build.inputs.expressions import natural_order
from shard_tools.build.inputs.listing import CAPTION_EXTENSIONS, extension_of, is_bookkeeping
from shard_tools.build.mapping import (
    FILE_EXTENSIONS,
    Roles,
    assign_roles,
    check_asked,
    check_rivals,
    check_spare,
)
from shard_tools.build.presets import AFTER_WORDS, BEFORE_WORDS, FOLDER_NAMES, NAMES
from shard_tools.tables.formats import plain_name
from wdsloader import DataError
from wdsloader.errors import SampleFault
from wdsloader.media.members import IMAGE_EXTENSIONS

_MEMBERS = {"source": "src.*", "target": "tgt.*", "mask": "mask.*", "prompt": "txt"}
_ENDING = re.compile(r"(.+)[._-](src|source|tgt|target|mask|prompt|ref\d*)", re.IGNORECASE)
# These also end ordinary names, so they count only where they pair most files up.
_WORDS = "|".join(sorted({*BEFORE_WORDS, *AFTER_WORDS, *NAMES["prompt"], "mask", r"ref\d*"}))
_LOOSE_ENDING = re.compile(rf"(.+)[/._-]({_WORDS})", re.IGNORECASE)
_NAME_ENDING = re.compile(rf"(.*[^/])[._-]({_WORDS})", re.IGNORECASE)
_CAPTION_NAME = re.compile(r"(.+)/(prompt|caption|instruction|meta|metadata)", re.IGNORECASE)
_NUMBERED = re.compile(r"(.+?)_?(\d{1,3})")

Matches = dict[str, dict[str, list[str]]]  # stem -> member -> paths


class Matched(NamedTuple):
    roles: dict[str, str]
    drafts: list[RowDraft]
    notes: list[str]


def frames_in_order(names: Iterable[str]) -> list[str]:
    """The pictures of a folder that is a clip."""
    stills = (n for n in names if extension_of(n) in IMAGE_EXTENSIONS and not n.startswith("."))
    return sorted(stills, key=natural_order)


def check_series(frames: Iterable[str]) -> None:
    """A thumbnail, a mask or a second copy among the frames must not become one."""
    stems = [os.path.splitext(os.path.basename(frame))[0] for frame in frames]
    patterns = {re.sub(r"\d+", "0", stem): stem for stem in stems}
    if len(patterns) > 1 or len(set(stems)) < len(stems):
        shown = " and ".join(list(patterns.values())[:2])
        raise SampleFault(f"is not one series of numbered frames: it has {shown}")


def has_gaps(frames: Iterable[str]) -> bool:
    """Whether the numbers of a series go up by unequal steps. Every fifth frame has no gaps."""
    numbers = (map(int, re.findall(r"\d+", _split(os.path.basename(f))[0])) for f in frames)
    counting = [series for series in zip(*numbers, strict=True) if len(set(series)) > 1]
    steps = {b - a for a, b in itertools.pairwise(counting[-1])} if counting else ()
    return len(steps) > 1


def sidecar_selector(choices: Choices) -> str | None:
    """`--prompt json:instruction` takes each prompt from the JSON file beside its picture."""
    return choices.prompt if re.match(r"json[:.[]", choices.prompt or "") else None


def folder_roles(folders: Sequence[str], choices: Choices) -> Roles:
    roles = assign_roles(folders, replace(choices, key="", start=None, end=None))
    for role, usual in FOLDER_NAMES.items():
        name = next((n for wanted in usual for n in roles.others if plain_name(n) == wanted), None)
        if name and role not in roles.single and getattr(choices, role, None) is None:
            roles.single[role] = name
            roles.others.remove(name)
    # Of `control_1` and `control_2`, the first is the source and the others are references.
    sources = {*NAMES["source"], *FOLDER_NAMES["source"]}
    numbered = {
        name: int(found[2])
        for name in roles.others
        if (found := _NUMBERED.fullmatch(plain_name(name))) and found[1] in sources
    }
    for name in sorted(numbered, key=numbered.__getitem__) if choices.source != "" else ():
        if roles.single.setdefault("source", name) != name:
            roles.references.append(name)
        roles.others.remove(name)
    return roles


def top_folders(names: Iterable[str]) -> list[str]:
    return sorted({n.partition("/")[0] for n in names if "/" in n and not n.startswith("__")})


def below_wrapper(names: Sequence[str], choices: Choices) -> tuple[str, Sequence[str]]:
    """An archive often wraps a data set in one folder. Returns that folder and the names in it."""
    prefix, inside = "", [name for name in names if not is_bookkeeping(name)]
    while "target" not in folder_roles(tops := top_folders(inside), choices).single:
        if len(tops) != 1 or not all("/" in name for name in inside):
            return "", names
        prefix, inside = f"{prefix}{tops[0]}/", [name.partition("/")[2] for name in inside]
    return prefix, inside


def roles_among(names: Sequence[str], choices: Choices) -> dict[str, str]:
    """The subfolder in each role."""
    return folder_roles(top_folders(below_wrapper(names, choices)[1]), choices).single


def match_folder(all_names: Sequence[str], choices: Choices, label: str) -> Matched:
    """What was taken for what, and a draft for each stem."""
    prefix, names = below_wrapper(all_names, choices)
    captions: Sequence[str] = CAPTION_EXTENSIONS if choices.prompt != "" else ()
    if sidecar_selector(choices):
        captions, choices = ("json",), replace(choices, prompt=None)
    names = [name for name in names if not is_bookkeeping(name)]
    folders = top_folders(names)
    roles = folder_roles(folders, choices)
    is_flat = not (roles.single or choices.source or choices.target or choices.fields)
    if not (is_flat and (matches := _match_flat(names, choices, captions, label))):
        check_asked(roles, replace(choices, key=None), folders, label, "subfolder")
        pictures = top_folders(n for n in names if extension_of(n) in FILE_EXTENSIONS)
        spare = {name: "file" for name in roles.others if name in pictures}
        if "source" not in roles.single and choices.source is None:
            check_spare(["source"], spare, roles.single["target"], folders, label, "subfolder")
        check_rivals(roles, spare, choices, label, "subfolder")
        matches = _match_subfolders(names, roles, captions)
    clips, notes = _gather_clips(matches, choices)
    drafts = list(_drafts(matches, clips, prefix))
    for role, name in (("source", "src.*"), ("prompt", "txt")):
        own = [draft for draft in drafts if name in draft.members]
        is_unpaired = len(own) > 1 and not any("tgt.*" in draft.members for draft in own)
        if is_unpaired and getattr(choices, role) != "":
            raise DataError(
                f"{label}: none of the {len(own):,} {role}s, such as {own[0].key!r}, has a target "
                f'of the same stem. List the pairs in a table, or give --{role} "" to do without.'
            )
    return Matched(roles.describe(), drafts, notes)


def _split(path: str) -> tuple[str, str]:
    """The stem and the extension. The stem of a caption `a.png.txt` is `a`."""
    stem, extension = os.path.splitext(unicodedata.normalize("NFC", path))[0], extension_of(path)
    if extension in (*CAPTION_EXTENSIONS, "json") and extension_of(stem) in FILE_EXTENSIONS:
        stem = os.path.splitext(stem)[0]
    return stem, extension


def _new_matches() -> Matches:
    return defaultdict(lambda: defaultdict(list))


def _match_subfolders(names: Sequence[str], roles: Roles, captions: Sequence[str]) -> Matches:
    def files(folder: str) -> Iterator[tuple[str, str, str]]:
        start = f"{folder}/"
        return ((*_split(n[len(start) :]), n) for n in names if n.startswith(start))

    homes = {_MEMBERS[role]: name for role, name in roles.single.items()}
    homes |= {f"ref{number}.*": name for number, name in enumerate(roles.references)}
    # Captions often lie beside their pictures.
    for name in [homes[member] for member in ("tgt.*", "src.*") if member in homes]:
        if any(extension in captions for _, extension, _ in files(name)):
            homes.setdefault("txt", name)
    matches = _new_matches()
    for member, name in homes.items():
        for stem, extension, path in files(name):
            if extension in (captions if member == "txt" else FILE_EXTENSIONS):
                matches[stem][member].append(path)
    for member, name in roles.fields.items():
        for stem, extension, path in files(name):
            if extension in FILE_EXTENSIONS or extension in ("txt", "json"):
                ending = "*" if extension in FILE_EXTENSIONS else extension
                whole = member if "." in member or member == ending else f"{member}.{ending}"
                matches[stem][whole].append(path)
    # `src/a_src.jpg` goes with `tgt/a_tgt.jpg`, and `tgt/a.jpg` with `mask/a_mask.png`.
    shortened = _new_matches()
    for stem, found in matches.items():
        for member, paths in found.items():
            shortened[short[1] if (short := _NAME_ENDING.fullmatch(stem)) else stem][member] += (
                paths
            )
    return max(matches, shortened, key=_paired_members)


def _paired_members(matches: Matches) -> int:
    return len({member for found in matches.values() if "tgt.*" in found for member in found})


def _match_flat(
    names: Sequence[str], choices: Choices, captions: Sequence[str], label: str
) -> Matches:
    matches, loose = (_by_ending(names, captions, ending) for ending in (_ENDING, _LOOSE_ENDING))
    pairs = sum(
        len(found.get("src.*", ())) == len(found.get("tgt.*", ())) == 1 for found in loose.values()
    )
    if 2 * pairs > len(loose) and pairs > sum("src.*" in found for found in matches.values()):
        return loose
    members = {member for found in matches.values() for member in found}
    if members <= {"txt"}:
        return {}
    if "txt" not in members and choices.prompt is None and top_folders(names):
        return {}  # More likely pairs in subfolders of unknown names than loose pictures.
    if (
        len(homes := top_folders(matches)) > 1
        and not choices.fps
        and not set(homes) <= set(matches)
    ):
        inner = [stem.partition("/")[2] for stem in matches if "/" in stem]
        paired = top_folders(stem for stem, found in matches.items() if len(found) > 1)
        together = paired == homes or (paired and choices.source == "")
        if len(inner) > len(set(inner)) and not together:
            raise DataError(
                f"{label}: the subfolders {', '.join(homes[:20])} hold files of the same names. "
                "Say which is which with --source, --target and --prompt, or give --fps if each "
                "is a clip."
            )
    return matches


def _by_ending(names: Sequence[str], captions: Sequence[str], ending: re.Pattern[str]) -> Matches:
    matches, bare = _new_matches(), []
    for path in names:
        stem, extension = _split(path)
        found = ending.fullmatch(stem)
        stem, word = (found[1], found[2].lower()) if found else (stem, "")
        if extension in captions:
            matches[stem]["txt"].append(path)
        elif extension in FILE_EXTENSIONS and word:
            name = "src" if word in BEFORE_WORDS else "tgt" if word in AFTER_WORDS else word
            matches[stem][f"{name}.*"].append(path)
        elif extension in FILE_EXTENSIONS:
            bare.append((stem, path))
    edited = {stem for stem, found in matches.items() if "tgt.*" in found and "src.*" not in found}
    for stem, path in bare:  # Beside `a_edited.png`, `a.png` is the source.
        matches[stem]["src.*" if stem in edited else "tgt.*"].append(path)
    return matches


def _gather_clips(matches: Matches, choices: Choices) -> tuple[Matches, list[str]]:
    """Takes out the folders of frames: those that have one prompt, or all with --fps."""
    inside: dict[str, list[str]] = defaultdict(list)
    for stem in list(matches):
        if (caption := _CAPTION_NAME.fullmatch(stem)) and matches[stem].keys() == {"txt"}:
            matches[caption[1]]["txt"] += matches.pop(stem)["txt"]
        elif "/" in stem:
            inside[stem.rpartition("/")[0]].append(stem)
    clips = _new_matches()
    notes: list[str] = []
    for folder, stems in inside.items():
        paths = [path for stem in stems for found in matches[stem].values() for path in found]
        is_numbered = all(re.search(r"\d[^/]*$", stem) for stem in stems)
        if not is_numbered or len(frames_in_order(paths)) < len(paths):
            continue
        if folder in matches or choices.fps:
            for stem in stems:
                for member, found in matches.pop(stem).items():
                    clips[folder][member] += found
        elif len(stems) > 1 and not notes:
            notes.append(
                f"each picture in {folder} is a sample of its own; --fps would make it one clip"
            )
    return clips, notes


def _drafts(matches: Matches, clips: Matches, prefix: str) -> Iterator[RowDraft]:
    for stem in sorted({*matches, *clips}):
        found = matches.get(stem, {})
        members: dict[str, Content] = {}
        fault = None
        for name, paths in clips.get(stem, {}).items():
            frames = tuple(FileName(prefix + path) for path in frames_in_order(paths))
            members[name] = FileName(os.path.dirname(frames[0].text), frames=frames)
        for name, paths in found.items():
            # kohya's scripts keep tags in `.txt` beside a sentence in `.caption`.
            paths = [path for path in paths if extension_of(path) == "txt"] or paths
            if len(paths) > 1 or name in members:
                fault = f"the sample is ambiguous: {' and '.join([*paths, stem][:2])} have one stem"
            members[name] = FileName(prefix + paths[0])
        if "tgt.*" not in members:
            fault = fault or f"the sample has no target: {stem} has no target file"
        yield RowDraft(stem, stem, members, fault=fault)
