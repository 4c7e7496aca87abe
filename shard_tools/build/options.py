"""The keywords of `build`, checked and sorted by what they decide."""

import dataclasses
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from shard_tools.build.draft import Choices
from shard_tools.build.inputs.jobs import Places, Request
from shard_tools.build.inputs.samples import Samples
from shard_tools.build.mapping import check_field_names
from shard_tools.build.signatures import unsigned
from shard_tools.build.write.cuts import DEFAULT_SHARD_SIZE, parse_size
from shard_tools.cli.conditions import parse_conditions
from shard_tools.workers.engine import Part
from wdsloader import limits
from wdsloader.checks import check_int, check_positive
from wdsloader.dataset.shards import PathOrUrl, absolute
from wdsloader.limits import LossLimit
from wdsloader.storage import is_remote


class BuildOptions:
    """The keywords of `build`, checked. `stored` are those that decide the shards' bytes."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = given
        own = {one.name: given[one.name] for one in dataclasses.fields(Choices)}
        own["fields"], own["rename"] = dict(own["fields"] or {}), dict(own["rename"] or {}) or None
        own["where"], own["conversations"] = (
            parse_conditions(own["where"]),
            own["conversations"] or None,
        )
        self.choices = Choices(**own)
        self.optional = sorted(listed(given["optional"]))
        _check_options(self.choices, given, self.optional)
        self.limit = LossLimit.parse(given["max_rejects"], "--max-rejects")
        self.share = Part.parse(given["part"], given["merge"])
        shard_size = given["shard_size"]
        if shard_size is not None or given["shard_samples"] is None:
            shard_size = parse_size(DEFAULT_SHARD_SIZE if shard_size is None else shard_size)
        stored = asdict(self.choices) | {
            "name": given["name"],
            "optional": self.optional,
            "shard_size": shard_size,
            "shard_samples": given["shard_samples"],
            "seed": given["seed"] if given["shuffle"] else None,
        }
        self.stored = json.loads(unsigned(json.dumps(stored, default=str)))  # as they are read back

    def request(self, input: Any) -> Request:
        root, allow = self.given["root"], listed(self.given["allow"])
        folders = root and _folder(root), list(map(_folder, allow))
        return Request(_data(input), self.choices, *folders, self.optional, self.limit.is_default)


def listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | os.PathLike) else list(value)


def _check_options(choices: Choices, given: Mapping[str, Any], optional: list[str]) -> None:
    name, shard_samples, seed = given["name"], given["shard_samples"], given["seed"]
    if given["append"] and given["overwrite"]:
        raise ValueError("--append keeps the set's samples and --overwrite replaces them: give one")
    if seed and not given["shuffle"]:
        raise ValueError("--seed has no effect beside --no-shuffle")
    if choices.decimal not in (None, "", ".", ","):
        raise ValueError(f'--decimal is ".", "," or "", not {choices.decimal!r}')
    check_field_names(choices.fields)
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,79}", name):
        raise ValueError(f"--name is up to 80 letters, digits, - and _, not {name!r}")
    if unknown := set(optional) - {"source", "prompt"}:
        raise ValueError(f"--optional is source or prompt, not {min(unknown)!r}")
    if shard_samples is not None:
        check_int("--shard-samples", shard_samples)
    side = choices.max_side
    if side is not None and check_int("--max-side", side, 2) > limits.MAX_SIDE:
        raise ValueError(f"--max-side must be at most {limits.MAX_SIDE:,} pixels, not {side}")
    if choices.fps is not None and not 0.01 <= check_positive("--fps", choices.fps) <= 1000:
        raise ValueError(f"--fps must be from 0.01 to 1,000, not {choices.fps}")
    check_int("seed", seed, -(2**63))


def paths_in(input: Any) -> list[PathOrUrl] | None:
    named = list(input) if isinstance(input, list | tuple) else [input]
    return named if named and all(isinstance(one, str | os.PathLike) for one in named) else None


def _data(input: Any) -> Places | Samples:
    if named := paths_in(input):
        return Places(url.rstrip("/") if is_remote(url) else url for url in map(absolute, named))
    if isinstance(input, Mapping | bytes) or not isinstance(input, Iterable):
        hint = '. Give one split, such as data["train"]' * hasattr(input, "with_format")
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
