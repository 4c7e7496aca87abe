"""Matches paths with patterns such as `{stem}_origin.jpg`, `control/{stem}_{n}.*`."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from shard_tools.build.roles.names import (
    FILE_KINDS,
    PICTURES,
    extension_of,
    file_kind,
    without_extension,
)
from shard_tools.build.selectors import natural_order

_TOKEN = re.compile(r"\{(\w+)\}|(\.\*$)|(\*)|([^{*]+?(?=\.\*$|[{*]|$)|\{)")
_SLOTS = {"stem": ".+", "folder": ".+", "n": r"\d+"}
_ANY_PICTURE = "|".join(ending for ending, kind in FILE_KINDS.items() if kind in PICTURES)


class PatternMatch(NamedTuple):
    """`slots` always has `stem`, with the folder in front."""

    path: str
    slots: dict[str, str]

    def key(self, names: Collection[str]) -> str:
        if len(names) == 1 and "stem" in names:
            return self.slots["stem"]
        slots = {"folder": self.slots["stem"].rpartition("/")[0]} | self.slots
        own = sorted(set(names) - {"folder"} if "stem" in names else names)
        own.sort(key=lambda name: name not in ("folder", "stem"))
        return "_".join(slots.get(name, "") for name in own)


def file_of(selector: str) -> str:
    """`{stem}.json` for `{stem}.json:prompt`."""
    inner = re.fullmatch(r"(.*?\.\w+):.+", selector)
    return inner[1] if inner else selector


def patterns_in(selector: str) -> list[str]:
    return file_of(selector).split("|")


def with_any_number(pattern: str) -> str:
    """`{stem}_{n}.*` for `{stem}_2.*`."""
    return re.sub(r"\d+(?=\.[^./]+$)", "{n}", pattern)


def slots_in(pattern: str) -> set[str]:
    """A stem has its folder in it."""
    names = set(re.findall(r"\{(\w+)\}", pattern))
    return names - {"folder"} if "stem" in names else names


@functools.lru_cache(256)
def pattern_regex(pattern: str, extensions: str = r"\w+") -> re.Pattern[str]:
    parts, seen = [], set()
    for slot, any_extension, star, literal in _TOKEN.findall(pattern):
        if slot in seen:
            parts.append(f"(?P={slot})")
        elif slot.isidentifier():
            seen.add(slot)
            parts.append(f"(?P<{slot}>{_SLOTS.get(slot, '[^/]+')})")
        elif any_extension:
            parts.append(rf"\.(?:{extensions})")
        else:
            parts.append("[^/]*" if star else re.escape(literal))
    return re.compile("".join(parts), re.DOTALL)


def match_patterns(
    patterns: Iterable[str], paths: Collection[str]
) -> dict[str, list[PatternMatch]]:
    """A file goes to the pattern that says most of its name, so `{stem}.*` leaves `a_src.png` to
    `{stem}_src.*`. The ending `.*` means any picture or clip or, failing those, any file."""
    matches: dict[str, list[PatternMatch]] = {}
    claimed: dict[str, int] = {}
    for pattern in sorted(patterns, key=_literal_length, reverse=True):
        length = _literal_length(pattern)
        found = _matching(pattern_regex(pattern, _ANY_PICTURE), paths)
        if not found and pattern.endswith(".*"):
            found = _matching(pattern_regex(pattern), paths)
        matches[pattern] = [m for m in found if claimed.setdefault(m.path, length) == length]
    return matches


def _matching(regex: re.Pattern[str], paths: Collection[str]) -> list[PatternMatch]:
    matches = []
    for found in filter(None, map(regex.fullmatch, paths)):
        slots = found.groupdict()
        if "stem" not in slots:
            slots["stem"] = found[0].rpartition(".")[0]
        elif "folder" in slots:
            slots["stem"] = f"{slots['folder']}/{slots['stem']}"
        matches.append(PatternMatch(found[0], slots))
    return matches


def _literal_length(pattern: str) -> int:
    return len(re.sub(r"\{\w+\}|\*", "", pattern.rpartition(".")[0]))


class Lookup:
    """The files of one selector, by the slots that they share with the rows."""

    def __init__(
        self, patterns: list[str], slots: set[str], matches: Mapping[str, list[PatternMatch]]
    ) -> None:
        self._indexes = []
        for pattern in patterns:
            shared = slots_in(pattern) & (slots | {"folder"})
            index = defaultdict(list)
            for match in matches[pattern]:
                index[match.key(shared)].append(match)
            for own in (own for own in index.values() if len(own) > 1):
                own.sort(key=lambda match: natural_order(match.path))
            self._indexes.append((shared, index))

    def find(self, lead: PatternMatch) -> list[PatternMatch]:
        found: list[PatternMatch] = []
        for shared, index in self._indexes:
            found += index.get(lead.key(shared), ())
        return found


def listed_name(path: str) -> str:
    """One spelling: accents composed, the extension in lower case, and `a.png.txt` as `a.txt`."""
    if not (extension := extension_of(path)):
        return path
    stem = unicodedata.normalize("NFC", path[: -len(extension) - 1])
    if extension in ("txt", "caption", "json") and file_kind(stem) in PICTURES:
        stem = without_extension(stem)
    return f"{stem}.{extension}"
