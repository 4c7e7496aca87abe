"""The record of `precompute` in a computed set of format 2."""

import re
from collections.abc import Mapping
from typing import Any


def convert_provenance(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Its recipe's words are not today's, so the results themselves must show a change."""
    kept = ("data", "lineage", "versioned", "version", "index", "read_columns", "format")
    texts = re.findall(r"(\w+)=text\b", stored["recipe"]["fields"])
    return {name: stored[name] for name in kept} | {
        "recipe": {"encoder": stored["recipe"].get("encoder", "")},
        "fields": stored["pictures"],
        "columns": stored.get("columns", []),
        "drawn_texts": {name: {} for name in texts},  # It stored none of them.
    }
