"""Expands `{000..099}` and `*` in the names of shards."""

import itertools
import re

from braceexpand import braceexpand

from wdsloader.dataset.shards import is_tar_name
from wdsloader.errors import DataError
from wdsloader.limits import MAX_SHARDS
from wdsloader.storage import Storage, redact


def expand_braces(pattern: str) -> list[str]:
    too_many = DataError(f"{redact(pattern)}: the pattern names over {MAX_SHARDS:,} shards")
    if _count_names(pattern) > MAX_SHARDS:  # braceexpand would hold every number of a range
        raise too_many
    try:
        # A command's own backslashes are not ours to take out.
        names = list(itertools.islice(braceexpand(pattern, escape=False), MAX_SHARDS + 1))
    except ValueError:
        raise DataError(f"{redact(pattern)}: the pattern's braces are unbalanced") from None
    if len(names) > MAX_SHARDS:
        raise too_many
    return names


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


def expand_glob(storage: Storage, pattern: str) -> list[str]:
    if pattern.startswith(("pipe:", "http://", "https://")) or not set(pattern) & set("*?["):
        return [pattern]
    matches = storage.glob(pattern)
    # `data/*` also matches indexes and the manifest.
    if matches := [url for url in matches if is_tar_name(url)] or matches:
        return matches
    raise DataError(f"{redact(pattern)}: no file matches the pattern")
