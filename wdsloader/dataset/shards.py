"""Turns what the user gave as `data` into lists of shards."""

import itertools
import math
import numbers
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

from braceexpand import braceexpand

from wdsloader.checks import check_int
from wdsloader.dataset.format.index import INDEX_SUFFIX
from wdsloader.dataset.format.manifest import MANIFEST_NAME, Manifest, read_manifest
from wdsloader.dataset.format.tab_manifest import read_tab_manifest
from wdsloader.dataset.versions.history import read_newest, unclaimed, version_url
from wdsloader.dataset.where import parse_where
from wdsloader.errors import DataError, logger
from wdsloader.fields.field import FieldsOption, parse_fields
from wdsloader.geometry.frames import Frames, check_frames
from wdsloader.geometry.policy import ResizePolicy, as_policy
from wdsloader.limits import MAX_BATCH_ROWS, MAX_SHARDS
from wdsloader.storage import Storage, file_name, is_remote, join, parent, redact
from wdsloader.storage.urls import local_path, scheme

TAR_ENDINGS = (
    ".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tar.zst", ".tzst",
)  # fmt: skip
_TAB_ENDINGS = (".txt", ".tsv", ".tab", ".csv")
FILE_ENDINGS = (*TAR_ENDINGS, *_TAB_ENDINGS, ".json")

Place = str | os.PathLike[str]


@dataclass(frozen=True)
class Shards:
    """One data set of a mix.

    `weight` is its share of the samples under `resampled=True`. `fields` replaces the loader's.
    `where` keeps the samples for which every `(column, op, value)` holds.
    `exclude` lists keys that are never read: their rows are fillers, and the plan stays the same.
    `join` lists sets that were computed from the same data. Their members count as each sample's
    own, and the last set wins. `index` is the folder that `wdsloader index --out` wrote.
    `version` opens that version of the set, and not its newest.
    `resize`, `frames` and `batch_size` replace the loader's, in every stage. If any data set has
    its own `batch_size`, each batch is of one data set. `repeats` puts each sample into an epoch
    that many times.
    """

    data: Place | Sequence[Place]
    _: KW_ONLY
    name: str | None = None
    weight: float | None = None
    fields: FieldsOption | None = None
    where: Sequence[Sequence[Any]] | None = None
    exclude: Collection[str] | None = None
    join: Place | Sequence[Place] | None = None
    index: Place | None = None
    version: int | None = None
    resize: ResizePolicy | None = None
    frames: Frames | None = None
    batch_size: int | None = None
    repeats: int = 1

    def __post_init__(self) -> None:
        _places(self.data)
        if self.name is not None and not isinstance(self.name, str):
            raise TypeError(f"name must be a string, not {self.name!r}")
        if self.weight is not None:
            if not isinstance(self.weight, numbers.Real):
                raise TypeError(f"weight must be a number, not {self.weight!r}")
            if not 0 <= self.weight < math.inf:
                raise ValueError(f"weight must be finite and not negative, not {self.weight}")
        parse_fields(self.fields)
        parse_where(self.where)
        if self.exclude is not None:
            object.__setattr__(self, "exclude", _keys(self.exclude))
        for name, places in (("join", self.joined), ("index", [self.index or "none"])):
            if not all(isinstance(place, str | os.PathLike) and place for place in places):
                raise TypeError(f"{name} takes paths or URLs, not {getattr(self, name)!r}")
        if self.version is not None:
            check_int("version", self.version)
        as_policy(self.resize)
        check_frames(self.frames)
        if self.batch_size is not None:
            check_int("batch_size", self.batch_size, 1, MAX_BATCH_ROWS)
        if check_int("repeats", self.repeats, 1, 10**6) > 1 and self.weight is not None:
            raise ValueError("weight alone decides a data set's share: drop repeats or weight")

    @property
    def joined(self) -> Sequence[Any]:
        if self.join is None:
            return []
        return self.join if isinstance(self.join, list | tuple) else [self.join]


def _keys(exclude: Any) -> frozenset[str]:
    """A lone string could be a key or a file of keys, so it is refused."""
    if isinstance(exclude, str | bytes | os.PathLike) or not hasattr(exclude, "__iter__"):
        raise TypeError(f"exclude is a list of keys, such as ['000000042'], not {exclude!r}")
    keys = frozenset(exclude)
    if wrong := [key for key in keys if not isinstance(key, str)]:
        raise TypeError(f"exclude takes keys as text, such as '000000042', not {wrong[0]!r}")
    return keys | {key.strip() for key in keys}


Data = Place | Shards | Sequence[Place | Shards]


class Located(NamedTuple):
    """A data set's shards. With a `manifest.json` that covers them, no index has to be opened."""

    label: str  # what the user typed, safe to show
    name: str
    shards: list[str]
    manifest: Manifest | None = None
    folder: str = ""
    stated_samples: int | None = None


def split_data(data: Data) -> list[Shards]:
    """One `Shards` for each data set. Single tars that follow each other make one."""
    items: list[Any] = list(data) if isinstance(data, list | tuple) else [data]
    if not items:
        raise ValueError("data is an empty list")
    sets: list[Shards] = []
    for are_tars, group in itertools.groupby(items, _is_single_tar):
        if are_tars:
            sets.append(Shards(list(group)))
        else:
            sets += [item if isinstance(item, Shards) else Shards(item) for item in group]
    return sets


def _is_single_tar(item: Any) -> bool:
    if not isinstance(item, str | os.PathLike):
        return False
    text = os.fspath(item)
    return "{" not in text and "*" not in text and (text.startswith("pipe:") or is_tar_name(text))


def is_tar_name(url: str) -> bool:
    name = file_name(url)
    return name.lower().endswith(TAR_ENDINGS) and not name.startswith("._")


def _places(data: Any) -> list[str]:
    items = data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        raise TypeError(f"data must be a path, a URL, a wl.Shards or a list of them, not {data!r}")
    if not items or not all(map(os.fspath, items)):
        raise ValueError(f"data is empty: {data!r}")
    return [os.fspath(item) for item in items]


def absolute(place: Place) -> str:
    """A URL as it is; a path made safe against a later change of directory."""
    text = os.fspath(place)
    if is_remote(text) or text.startswith("pipe:"):
        return text
    return os.path.abspath(local_path(text))


def locate(storage: Storage, data: Place | Sequence[Place]) -> Located:
    return together(locate_each(storage, data))


def locate_each(storage: Storage, data: Place | Sequence[Place]) -> list[Located]:
    return [part for place in _places(data) for part in _expand(storage, absolute(place))]


def together(found: Sequence[Located]) -> Located:
    if len(found) == 1:
        return found[0]
    shards = [shard for part in found for shard in part.shards]
    label = f"{found[0].label} and {len(found) - 1} more"
    return Located(label, folder_name(shards[0]) if shards else "data", shards)


def _expand(storage: Storage, place: str) -> list[Located]:
    if set(place) & set("{}*?[") and scheme(place) == "file" and storage.stat(place):
        return [_locate_one(storage, place)]
    too_many = DataError(f"{redact(place)}: the pattern names over {MAX_SHARDS:,} shards")
    if _count_names(place) > MAX_SHARDS:  # braceexpand would hold every number of a range
        raise too_many
    try:
        # A command's own backslashes are not ours to take out.
        names = list(itertools.islice(braceexpand(place, escape=False), MAX_SHARDS + 1))
    except ValueError:  # unbalanced braces
        raise DataError(f"{redact(place)}: the pattern's braces are unbalanced") from None
    if len(names) > MAX_SHARDS:
        raise too_many
    return [_locate_one(storage, url) for name in names for url in _glob(storage, name)]


def _count_names(pattern: str) -> int:
    """How many names the lists and ranges of numbers in a pattern's braces stand for."""
    open_braces = [[0, 1]]  # names in the finished alternatives, and in the present one
    ranges = r"\{(-?\d{1,99})\.\.(-?\d{1,99})(?:\.\.-?(\d{1,99}))?\}"
    for token in re.finditer(ranges + "|[{,}]", pattern):
        if token[1]:
            open_braces[-1][1] *= (
                abs(int(token[2]) - int(token[1])) // (int(token[3] or 1) or 1) + 1
            )
        elif token[0] == "{":
            open_braces.append([0, 1])
        elif open_braces[1:] and token[0] == ",":
            open_braces[-1] = [sum(open_braces[-1]), 1]
        elif open_braces[1:]:
            inside = sum(open_braces.pop())
            open_braces[-1][1] *= inside
    return max(map(sum, open_braces))


def _glob(storage: Storage, pattern: str) -> list[str]:
    if pattern.startswith(("pipe:", "http://", "https://")) or not set(pattern) & set("*?["):
        return [pattern]
    matches = storage.glob(pattern)
    # `data/*` also matches indexes and the manifest.
    if matches := [url for url in matches if is_tar_name(url)] or matches:
        return matches
    raise DataError(f"{redact(pattern)}: no file matches the pattern")


def _locate_one(storage: Storage, url: str) -> Located:
    label, name = redact(url), file_name(url).lower()
    if url.startswith("pipe:"):
        return Located(label, "pipe", [url])
    if name.endswith(".json"):
        is_newest = name == MANIFEST_NAME == file_name(url)
        manifest = read_newest(storage, parent(url)) if is_newest else read_manifest(storage, url)
        if manifest is None:
            raise DataError(f"{label}: the manifest does not exist")
        return _from_manifest(label, parent(url), manifest)
    if name.endswith(_TAB_ENDINGS):
        rows = read_tab_manifest(storage, url)
        shards = [join(parent(url), shard) for row in rows for shard in row.shard_names()]
        stated = sum(row.samples for row in rows)
        return Located(label, file_name(url).rpartition(".")[0], shards, stated_samples=stated)
    if is_remote(url) and not name.endswith(TAR_ENDINGS):
        if manifest := read_newest(storage, url):
            return _from_manifest(label, url, manifest)
        if storage.is_folder(url):
            return _from_folder(storage, url)
    elif not is_remote(url) and storage.is_folder(url):
        return _from_folder(storage, url)
    return Located(label, folder_name(url), [url])


def _from_manifest(label: str, folder: str, manifest: Manifest) -> Located:
    shards = shard_urls(folder, manifest)
    return Located(label, file_name(folder.rstrip("/")) or "data", shards, manifest, folder)


def shard_urls(folder: str, manifest: Manifest) -> list[str]:
    if is_remote(folder):
        return [join(folder, record.path) for record in manifest.shards]
    prefix = join(folder, "")
    return [prefix + record.path for record in manifest.shards]


def _from_folder(storage: Storage, folder: str) -> Located:
    label = redact(folder)
    files = storage.list_folder(folder)
    tars = [url for url in files if not url.endswith(INDEX_SUFFIX)]
    if manifest := read_newest(storage, folder):
        listed = _from_manifest(label, folder, manifest)
        others = sorted(set(tars).difference(listed.shards))
        unlisted = [file_name(url) for url in others if is_tar_name(url)]
        unlisted = unclaimed(storage, folder, unlisted)
        if not unlisted:
            return listed
        logger.warning(
            "%s: %s lacks %d of the folder's shards, such as %s. All are read. "
            "`wdsloader index` brings it up to date.",
            label, MANIFEST_NAME, len(unlisted), unlisted[0],
        )  # fmt: skip
        tars = sorted({*(join(folder, name) for name in unlisted), *listed.shards})
    elif (tars := list(filter(is_tar_name, tars))) and _is_being_made(
        storage, folder, file_name(tars[0])
    ):
        raise DataError(
            f"{label}: it is not finished. The command that began it, such as `wdsloader "
            "precompute`, goes on where it stopped."
        )
    if not tars:
        raise DataError(
            f"{label}: the folder holds no .tar shard. For shards in subfolders, "
            f"give a pattern such as {label}/*/*.tar"
        )
    return Located(label, file_name(folder.rstrip("/")) or "data", tars)


def _is_being_made(storage: Storage, folder: str, tar: str) -> bool:
    return not unclaimed(storage, folder, [tar]) and not storage.stat(version_url(folder, 1))


def folder_name(url: str) -> str:
    return "pipe" if url.startswith("pipe:") else file_name(parent(url).rstrip("/")) or "data"


def with_default_fields(shards: Shards, fields: FieldsOption | None) -> Shards:
    return shards if shards.fields is not None else replace(shards, fields=fields)
