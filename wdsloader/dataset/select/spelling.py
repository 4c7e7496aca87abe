"""Refuses a field that would be empty in every row of every data set, as after a typo."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Protocol

from wdsloader.dataset.select.fields import is_present
from wdsloader.dataset.table import Table
from wdsloader.errors import DataError
from wdsloader.fields.field import Field, Layout
from wdsloader.fields.member_matching import describe_suffixes, find_members

_NEARLY_THE_SAME = 0.75


class _SetWithFields(Protocol):
    table: Table
    fields: dict[str, Field]
    given_fields: dict[str, Field]  # before their kinds were settled


def check_spelling(sets: Sequence[_SetWithFields]) -> None:
    layouts = [layout for one in sets for layout in one.table.layouts]
    if not layouts:
        return
    columns = [name for one in sets for name in one.table.columns]
    fields = [(name, field) for one in sets for name, field in one.fields.items()]
    present = {name for name, field in fields if is_present(field, layouts)}
    unread = _unread_stems(layouts, [field for _, field in fields])
    for one in sets:
        for name, field in one.fields.items():
            if field.columns:
                _check_column(name, field, columns)
            elif field.optional and name not in present:
                is_guessed = _is_taken_for_text(name, one.given_fields.get(name, field), field)
                _check_absent(name, field, is_guessed, layouts, unread)


def _check_column(name: str, field: Field, columns: Sequence[str]) -> None:
    """A column may be yet to come, unless its name is nearly that of another."""
    if set(field.columns) & set(columns):
        return
    if near := _nearest(field.columns[0], columns):
        raise DataError(
            f"the field {name} reads the column {field.columns[0]!r}, which no data set has. "
            f"Did you mean {near!r}?"
        )


def _is_taken_for_text(name: str, given: Field, settled: Field) -> bool:
    """For want of a member, though nothing says that it is one."""
    is_described = given.kind or given.is_pattern or given.null is not None
    is_text = name == "prompt" or given.suffixes.endswith("txt")
    return settled.kind == "text" and not (is_described or is_text)


def _check_absent(
    name: str, field: Field, is_guessed: bool, layouts: Sequence[Layout], unread: set[str]
) -> None:
    """It may be meant, unless its kind is a guess or its name is nearly another member's."""
    stem = field.suffixes.partition(";")[0].partition(".")[0].replace("*", "").lower()
    near = _nearest(stem, unread)
    if not (near or is_guessed):
        return
    advice = "If that is meant, give its `kind`."
    if near:
        advice = f"Did you mean {near!r}?"
    raise DataError(
        f"the optional field {name} would always be empty, since no sample has {field.member!r}. "
        f"The members found are {describe_suffixes(layouts)}. {advice}"
    )


def _unread_stems(layouts: Iterable[Layout], fields: Sequence[Field]) -> set[str]:
    stems, read = set[str](), set[str]()
    for layout in layouts:
        own = [slot.suffix.partition(".")[0] for slot in layout]
        stems.update(own)
        read.update(own[position] for field in fields for position in find_members(field, layout))
    return stems - read


def _nearest(name: str, others: Iterable[str]) -> str | None:
    """Names that differ only in a number, as `ref1` and `ref2` do, are not misspellings."""
    bare = name.rstrip("0123456789")
    rivals = {other.rstrip("0123456789"): other for other in sorted(others, reverse=True)}
    rivals.pop(bare, None)
    found = difflib.get_close_matches(bare, rivals, 1, _NEARLY_THE_SAME)
    return rivals[found[0]] if found else None
