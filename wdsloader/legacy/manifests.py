"""Manifests of formats 1 and 2, as far as their own text can be converted."""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

from wdsloader.dataset.format.columns import STATUS

OLD_COLUMNS = "_wdsloader/columns"  # where format 2 keeps its columns
_RENAMED = {"place": "tables", "purged_digest": "tar_digest"}


def convert_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """The JSON under today's names. `legacy.tables` then makes the tables that it lacks."""
    shards = [_convert_shard(shard) for shard in stored["shards"]]
    if stored["version"] == 1:
        lineage = digest_of_shards(shard["digest"] for shard in shards)
        first = {"number": 1, "lineage": lineage, "segments": []}
        return stored | first | {"shards": shards}
    segments = [_convert_segment(segment) for segment in stored["segments"]]
    return stored | {"shards": shards, "segments": segments}


def advice_on_old_index(format: int) -> str:
    """To follow a complaint about a member. Format 1 knew fewer kinds of them."""
    if format > 1:
        return ""
    return " An older release indexed this set, and `wdsloader index` may find more."


def has_version_file(format: int) -> bool:
    """Format 1 has only `manifest.json`."""
    return format > 1


def is_old_claim(owner: str) -> bool:
    """Those of format 2 hold a name, and are older than any purge that is counted."""
    return not owner.isdecimal()


def is_old_shapes_file(path: str) -> bool:
    """Formats 1 and 2 keep them beside the tars."""
    return bool(re.fullmatch(r"shapes-[0-9a-f]{12,}\.bin", path))


def digest_of_shards(digests: Iterable[str]) -> str:
    return hashlib.blake2b("".join(digests).encode(), digest_size=8).hexdigest()


def _convert_shard(stored: dict[str, Any]) -> dict[str, Any]:
    shard = {_RENAMED.get(name, name): value for name, value in stored.items()}
    if shard.get("purged"):
        shard["held"] = shard["samples"] - shard["purged"]
    return shard


def _convert_segment(stored: dict[str, Any]) -> dict[str, Any]:
    columns = {"key": stored["keys"], **stored["columns"]}
    if "status" in stored:
        columns[STATUS] = stored["status"]
    return {"rows": stored["rows"], "shapes": stored["shapes"], "columns": columns}
