"""Matches fields to the members that samples have, and settles each field's kind."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from wdsloader.fields.field import Field, Layout, Slot
from wdsloader.fields.kind import Candidates
from wdsloader.fields.kinds import KINDS, kind_of

_EXTENSION = r"\.[^.]+(\.gz)?"


def settle_kind(name: str, field: Field, layouts: Iterable[Layout]) -> Field:
    """Fill in a field's kind from the members that it names in this data set."""
    slots = [slot for slot in {s for layout in layouts for s in layout} if slot.kind != "tensors"]
    found = Candidates(name, field, [slots[place] for place in _named(field, slots)], slots)
    # The first kind that claims it. A kind that the user gave may hand it on to a relative.
    kinds = (k for k in KINDS.values() if field.kind is None or field.kind in k.stands_in_for)
    claimed = next((kind.name for kind in kinds if kind.claims(found)), field.kind)
    return field if claimed == field.kind else replace(field, kind=claimed)


class Match(NamedTuple):
    """Where each field's members are in one layout, or why its samples can't be used."""

    places: dict[str, tuple[int, ...]]
    faulty_field: str | None = None
    cause: str | None = None  # None if the member's own fault is the cause


def match_layout(fields: Mapping[str, Field], layout: Layout) -> Match:
    places: dict[str, tuple[int, ...]] = {}
    for name, field in fields.items():
        if field.is_column:
            continue
        kind = kind_of(field)
        found = places[name] = find_members(field, layout)
        if unusable := tuple(place for place in found if not kind.can_use(layout[place])):
            return Match({name: unusable}, name)
        if not (found or field.optional or field.columns or kind.is_many(field)):
            return Match({}, name, f"is missing: the sample has {describe_suffixes([layout])}")
        if len(found) > 1 and not (field.is_pattern and kind.takes_several):
            suffixes = " and ".join(layout[place].suffix for place in found)
            return Match({}, name, f"is ambiguous: {field.member!r} matches {suffixes}")
    return Match(places)


def find_members(field: Field, layout: Layout) -> tuple[int, ...]:
    """The places of a field's members, with `ref2` before `ref10`."""
    readable = [place for place, slot in enumerate(layout) if kind_of(field).accepts(slot)]
    places = [readable[i] for i in _named(field, [layout[place] for place in readable])]
    return tuple(sorted(places, key=lambda place: _natural_order(layout[place].suffix)))


def _named(field: Field, slots: Sequence[Slot]) -> list[int]:
    """The slots named by the first of the field's alternatives that names any."""
    for wanted in field.suffixes.lower().split(";") if field.suffixes else ():
        pattern = ".*".join(map(re.escape, wanted.strip(". ").split("*")))
        for ending in (f"({_EXTENSION})?",) if field.is_pattern else (r"(\.gz)?", _EXTENSION):
            found = [
                place
                for place, slot in enumerate(slots)
                if re.fullmatch(pattern + ending, slot.suffix.partition(":")[0])
                and (slot.kind == "json" or slot.suffix.partition(":")[2] == field.path)
            ]
            if found:
                return found
    return []


def _natural_order(suffix: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", suffix)]


def describe_suffixes(layouts: Iterable[Layout]) -> str:
    suffixes = sorted({slot.suffix for layout in layouts for slot in layout})
    more = f" and {len(suffixes) - 30} more" if len(suffixes) > 30 else ""
    return ", ".join(suffixes[:30]) + more


def leading_fields(fields: Mapping[str, Field]) -> list[str]:
    """The one or two fields that decide a sample's shape: source and target, if so named."""
    highest = max((kind_of(field).lead for field in fields.values()), default=0)
    names = [name for name, field in fields.items() if kind_of(field).lead == highest > 0]
    return [name for name in ("source", "target") if name in names] or names[:2]
