"""The `build.json` of a set of format 1 or 2."""

from typing import Any


def convert_record(stored: dict[str, Any]) -> dict[str, Any]:
    """An overwritten set's record named the shards that had replaced the first ones."""
    if "series" not in stored:
        return stored
    return {name: stored[name] for name in ("version", "options", "content")} | {"is_updated": True}
