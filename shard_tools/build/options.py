"""The arguments of `build`, checked and sorted by what they decide."""

import dataclasses
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from functools import cached_property
from typing import Any

from shard_tools.build.choices import Choices
from shard_tools.build.inputs.dicts import DictReader, Dicts
from shard_tools.build.mapping import check_field_names
from shard_tools.build.signatures import unsigned
from shard_tools.build.write.cuts import DEFAULT_SHARD_SIZE, parse_size
from shard_tools.cli.conditions import WhereOption, parse_conditions
from shard_tools.workers.engine import Part
from wdsloader import limits
from wdsloader.basics.checks import check_int, check_positive
from wdsloader.dataset.shards import PathOrUrl, absolute
from wdsloader.limits import LossLimit
from wdsloader.storage import is_remote


@dataclass
class BuildOptions:
    """The keywords of `build`, which are the options of `wdsloader build`."""

    input: PathOrUrl | Sequence[PathOrUrl] | Dicts
    out: PathOrUrl
    _: KW_ONLY
    source: str | None = None
    target: str | None = None
    prompt: str | None = None
    key: str | None = None
    fields: Mapping[str, str] | None = None
    optional: Collection[str] = ()
    root: PathOrUrl | None = None
    allow: Sequence[PathOrUrl] = ()
    rename: Mapping[str, str] | None = None
    start: str | None = None
    end: str | None = None
    fps: float | None = None
    conversations: bool = False
    split: str | None = None
    decimal: str | None = None
    where: WhereOption = None
    name: str = "data"
    varedit: bool = False
    shard_size: int | str | None = None
    shard_samples: int | None = None
    shuffle: bool = True
    seed: int = 0
    max_side: int | None = None
    decode: bool = False
    max_rejects: int | float | str | None = None
    append: bool = False
    overwrite: bool = False
    part: str | tuple[int, int] | None = None
    merge: bool = False
    workers: int | None = None
    engine: str = "local"
    storage_options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        self.optional, self.allow = tuple(sorted(_listed(self.optional))), _listed(self.allow)
        self._check()
        self.limit = LossLimit.parse(self.max_rejects, "--max-rejects")
        self.share = Part.parse(self.part, self.merge)
        self.choices = self._choices()
        self.root_folder = _folder(self.root) if self.root else None
        self.allowed_folders = list(map(_folder, self.allow))
        self.paths = _paths_in(self.input)  # as they were given
        self.samples = None if self.paths else DictReader(_dicts(self.input), self.choices)

    @cached_property
    def places(self) -> list[str]:
        """The input's paths, patterns and URLs. Python's dicts have none."""
        return [url.rstrip("/") if is_remote(url) else url for url in map(absolute, self.paths)]

    @cached_property
    def stored(self) -> dict[str, Any]:
        """The options that decide the shards' bytes, as they are read back from `build.json`."""
        size = self.shard_size
        if size is not None or self.shard_samples is None:
            size = parse_size(DEFAULT_SHARD_SIZE if size is None else size)
        stored = asdict(self.choices) | {
            "name": self.name,
            "optional": self.optional,
            "shard_size": size,
            "shard_samples": self.shard_samples,
            "seed": self.seed if self.shuffle else None,
        }
        return json.loads(unsigned(json.dumps(stored, default=str)))

    @property
    def given(self) -> dict[str, Any]:
        """The keywords that differ from their defaults."""
        own = ((one, getattr(self, one.name)) for one in dataclasses.fields(self) if one.kw_only)
        return {one.name: value for one, value in own if value not in (one.default, {}, [])}

    def _choices(self) -> Choices:
        own = {one.name: getattr(self, one.name) for one in dataclasses.fields(Choices)}
        own["fields"], own["rename"] = dict(self.fields or {}), dict(self.rename or {}) or None
        own["where"] = parse_conditions(self.where)
        own["conversations"] = self.conversations or None
        return Choices(**own)

    def _check(self) -> None:
        if self.append and self.overwrite:
            raise ValueError(
                "--append keeps the set's samples and --overwrite replaces them: give one"
            )
        if self.seed and not self.shuffle:
            raise ValueError("--seed has no effect beside --no-shuffle")
        if self.decimal not in (None, "", ".", ","):
            raise ValueError(f'--decimal is ".", "," or "", not {self.decimal!r}')
        check_field_names(self.fields or ())
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,79}", self.name):
            raise ValueError(f"--name is up to 80 letters, digits, - and _, not {self.name!r}")
        if unknown := set(self.optional) - {"source", "prompt"}:
            raise ValueError(f"--optional is source or prompt, not {min(unknown)!r}")
        if self.shard_samples is not None:
            check_int("--shard-samples", self.shard_samples)
        side = self.max_side
        if side is not None and check_int("--max-side", side, 2) > limits.MAX_SIDE:
            raise ValueError(f"--max-side must be at most {limits.MAX_SIDE:,} pixels, not {side}")
        if self.fps is not None and not 0.01 <= check_positive("--fps", self.fps) <= 1000:
            raise ValueError(f"--fps must be from 0.01 to 1,000, not {self.fps}")
        check_int("seed", self.seed, -(2**63))


def _listed(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, str | os.PathLike) else tuple(value)


def _paths_in(input: Any) -> list[str]:
    named = input if isinstance(input, list | tuple) else [input]
    are_paths = all(isinstance(one, str | os.PathLike) for one in named)
    return list(map(os.fspath, named)) if are_paths else []


def _dicts(input: Any) -> Dicts:
    if isinstance(input, Mapping | bytes) or not isinstance(input, Iterable):
        hint = '. Give one split, such as data["train"]' if hasattr(input, "with_format") else ""
        raise TypeError(
            f"the input is a path or an iterable of dicts, not {type(input).__name__}{hint}"
        )
    return input


def _folder(place: PathOrUrl) -> str:
    if is_remote(folder := absolute(place)):
        return folder.rstrip("/")
    if not os.path.isdir(folder):
        raise ValueError(f"--root and --allow take folders, and {folder} is not one")
    return folder
