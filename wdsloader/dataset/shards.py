"""`wl.Shards`: one data set of a loader, and how a loader's `data` divides into those."""

import itertools
import math
import numbers
import os
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any

from wdsloader.basics.checks import as_list, check_int, settle
from wdsloader.dataset.select.where import parse_where
from wdsloader.fields.field import FieldsOption, parse_fields
from wdsloader.geometry.frames import Frames, check_frames
from wdsloader.geometry.policy import ResizePolicy, as_policy
from wdsloader.limits import MAX_BATCH_ROWS
from wdsloader.storage import file_name, is_remote, parent, redact
from wdsloader.storage.urls import local_path

TAR_ENDINGS = (
    ".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tar.zst", ".tzst",
)  # fmt: skip

PathOrUrl = str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Shards:
    """One data set of a mix.

    `weight` is its share of the samples under `resampled=True`. `fields` replaces the loader's.
    `where` keeps the samples for which every `(column, op, value)` holds.
    A loader leaves out validation and test rows, unless `where` names `split` or all rows are such.
    `exclude` lists keys that are never read: their rows are fillers, and the plan stays the same.
    `join` lists sets that were computed from the same data. Their members count as each sample's
    own, and the last set wins. `index` is the folder that `wdsloader index --out` wrote.
    `version` opens that version of the set, and not its newest. Later takedowns hold there too.
    `resize`, `frames` and `batch_size` replace the loader's, in every stage. If any data set has
    its own `batch_size`, each batch is of one data set. `repeats` puts each sample into an epoch
    that many times.
    """

    data: PathOrUrl | Sequence[PathOrUrl]
    _: KW_ONLY
    name: str | None = None
    weight: float | None = None
    fields: FieldsOption | None = None
    where: Sequence[Sequence[Any]] | None = None
    exclude: Collection[str] | None = None
    join: PathOrUrl | Sequence[PathOrUrl] | None = None
    index: PathOrUrl | None = None
    version: int | None = None
    resize: ResizePolicy | None = None
    frames: Frames | None = None
    batch_size: int | None = None
    repeats: int = 1

    def __post_init__(self) -> None:
        paths_of(self.data)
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
            settle(self, exclude=_keys(self.exclude))
        if not all(map(_is_path, self.joined)):
            raise TypeError(f"join takes paths or URLs, not {self.join!r}")
        if self.index and not _is_path(self.index):
            raise TypeError(f"index takes paths or URLs, not {self.index!r}")
        if self.version is not None:
            check_int("version", self.version)
        as_policy(self.resize)
        check_frames(self.frames)
        if self.batch_size is not None:
            check_int("batch_size", self.batch_size, 1, MAX_BATCH_ROWS)
        if check_int("repeats", self.repeats, 1, 10**6) > 1 and self.weight is not None:
            raise ValueError("weight alone decides a data set's share: drop repeats or weight")

    def __repr__(self) -> str:
        """With the options that were given, and no password or signature of a URL."""
        given = [repr(_redacted(self.data))]
        for option in fields(self)[1:]:
            if (value := getattr(self, option.name)) is not option.default:
                shown = _redacted(value) if option.name in ("join", "index") else value
                given.append(f"{option.name}={shown!r}")
        return f"Shards({', '.join(given)})"

    @property
    def joined(self) -> Sequence[Any]:
        if self.join is None:
            return []
        return as_list(self.join)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and bool(value)


def _redacted(paths: Any) -> str | list[str]:
    if isinstance(paths, list | tuple):
        return [redact(os.fspath(path)) for path in paths]
    return redact(os.fspath(paths))


def _keys(exclude: Any) -> frozenset[str]:
    """A lone string could be a key or a file of keys, so it is refused."""
    if isinstance(exclude, str | bytes | os.PathLike) or not hasattr(exclude, "__iter__"):
        raise TypeError(f"exclude is a list of keys, such as ['000000042'], not {exclude!r}")
    keys = frozenset(exclude)
    if wrong := [key for key in keys if not isinstance(key, str)]:
        raise TypeError(f"exclude takes keys as text, such as '000000042', not {wrong[0]!r}")
    return keys


DataOption = PathOrUrl | Shards | Sequence[PathOrUrl | Shards]


def split_data(data: DataOption) -> list[Shards]:
    """One `Shards` for each data set. Single tars that follow each other make one."""
    items = as_list(data)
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


def paths_of(data: Any) -> list[str]:
    items = as_list(data)
    if not all(isinstance(item, str | os.PathLike) for item in items):
        raise TypeError(f"data must be a path, a URL, a wl.Shards or a list of them, not {data!r}")
    if not items or not all(map(os.fspath, items)):
        raise ValueError(f"data is empty: {data!r}")
    return [os.fspath(item) for item in items]


def absolute(path: PathOrUrl) -> str:
    """A URL as it is; a path made safe against a later change of directory."""
    text = os.fspath(path)
    if is_remote(text) or text.startswith("pipe:"):
        return text
    return os.path.abspath(local_path(text))


def folder_name(url: str) -> str:
    if url.startswith("pipe:"):
        return "pipe"
    return file_name(parent(url).rstrip("/")) or "data"


def with_default_fields(shards: Shards, fields: FieldsOption | None) -> Shards:
    if shards.fields is not None:
        return shards
    return replace(shards, fields=fields)
