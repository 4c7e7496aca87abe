"""Decides which members of a tar make one sample, with no knowledge of the fields to be read.

WebDataset ends a key at the first dot of the file name. That is the rule here too, unless the
names show that a key has dots of its own: `shot.v1.src.jpg`, or `shot.v1.jpg` with `shot.v1.txt`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from wdsloader.media.members import PICTURE_EXTENSIONS

_PAIR_WORDS = frozenset({"src", "tgt", "source", "target"})
_FIELD_WORD = re.compile(
    r"(src|tgt|source|target|mask|ref|reference|prompt|caption|latents?|meta)[_-]?\d*", re.I
)
_WORD = re.compile(r"[A-Za-z_-]+")


class KeyGroup(NamedTuple):
    """One sample: its members as (suffix, position in the list of names)."""

    key: str
    members: list[tuple[str, int]]
    fault: str | None = None


def is_sample_member(name: str) -> bool:
    """False for hidden files, macOS companions and names with no suffix, such as README."""
    base = name.rpartition("/")[2]
    return "." in base and not base.startswith(".") and "__MACOSX/" not in name


def is_whole_file(suffix: str) -> bool:
    """False for an array inside a file, which an index lists too, as in `tgt.safetensors:z`."""
    return ":" not in suffix


def group_members(names: Sequence[str]) -> list[KeyGroup]:
    """Group names into samples, in order of first appearance."""
    runs: dict[str, list[KeyGroup]] = defaultdict(list)
    previous_key, roles = None, set[str]()
    for position, (name, key) in enumerate(zip(names, _keys(names), strict=True)):
        suffix = name[len(key) + 1 :].lower()
        role = _role(suffix)
        if key != previous_key or role in roles:
            runs[key].append(KeyGroup(key, []))
            previous_key, roles = key, set()
        roles.add(role)
        runs[key][-1].members.append((suffix, position))
    groups = [group for same_key in runs.values() for group in _settle(same_key)]
    return sorted(groups, key=lambda group: group.members[0][1])


def _role(suffix: str) -> str:
    """`src.jpg` and `src.png` play one role, so the second of them starts another sample."""
    stem, _, extension = suffix.rpartition(".")
    if stem and extension in PICTURE_EXTENSIONS:
        return f"{stem}.*"
    return suffix


def _settle(runs: list[KeyGroup]) -> list[KeyGroup]:
    """Runs of adjacent members under one key are parts of a sample, or samples of their own."""
    if len(runs) == 1:
        return runs
    members = [member for run in runs for member in run.members]
    if len({suffix for suffix, _ in members}) == len(members) and not _repeat_as_wholes(runs):
        return [KeyGroup(runs[0].key, members)]
    if _repeat_as_wholes(runs):
        return runs
    # As many samples are lost as the key's most repeated member occurs, however they are spread.
    seen: Counter[str] = Counter()
    lost: dict[int, list[tuple[str, int]]] = defaultdict(list)
    for member in members:
        seen[member[0]] += 1
        lost[seen[member[0]]].append(member)
    fault = "is a duplicate key whose members can't be told apart"
    return [KeyGroup(runs[0].key, own, fault) for own in lost.values()]


def _repeat_as_wholes(runs: list[KeyGroup]) -> bool:
    """Whether the runs have the same members, which leaves no doubt where each one ends."""
    roles = [{_role(suffix) for suffix, _ in run.members} for run in runs]
    return all(other == roles[0] for other in roles)


def _keys(names: Sequence[str]) -> Iterable[str]:
    suffixes = [name.rpartition("/")[2].partition(".")[2] for name in names]
    words = {suffix.rpartition(".")[0] for suffix in set(suffixes) if "." in suffix}
    if all(map(_FIELD_WORD.fullmatch, words)):  # The usual shard, where no key can have a dot.
        return [name[: -len(suffix) - 1] for name, suffix in zip(names, suffixes, strict=True)]
    return _dotted_keys(names)


def _dotted_keys(names: Sequence[str]) -> Iterator[str]:
    stems = Counter(name.rpartition(".")[0] for name in names)
    endings = Counter(_split_last(stem)[1] for stem in stems)
    pair_keys = {
        rest
        for rest, last in map(_split_last, stems)
        if last.lower() in _PAIR_WORDS and not _FIELD_WORD.fullmatch(_split_last(rest)[1])
    }
    parents = {_split_last(stem)[0] for stem in stems}

    def is_dotted_key(prefix: str) -> bool:
        last = _split_last(prefix)[1]
        names_a_field = _FIELD_WORD.fullmatch(last) or (
            endings[last] > 1 and _WORD.fullmatch(last) and last.lower() not in PICTURE_EXTENSIONS
        )
        return not names_a_field and stems[prefix] + (prefix in parents) > 1

    for name in names:
        prefixes = _prefixes(name)
        key = next((prefix for prefix in reversed(prefixes) if prefix in pair_keys), None)
        if key is None and prefixes[0] not in stems:
            key = next(filter(is_dotted_key, prefixes[1:]), None)
        yield key or prefixes[0]


def _split_last(stem: str) -> tuple[str, str]:
    """Split off the last dotted part of the file name; both are empty if it has no dot."""
    rest, dot, last = stem.rpartition(".")
    return (rest, last) if dot and "/" not in last else ("", "")


def _prefixes(name: str) -> list[str]:
    """Every key that the name could have, shortest first."""
    prefixes: list[str] = []
    dot = name.find(".", name.rfind("/") + 1)
    while dot >= 0 and len(prefixes) < 32:
        prefixes.append(name[:dot])
        dot = name.find(".", dot + 1)
    return prefixes
