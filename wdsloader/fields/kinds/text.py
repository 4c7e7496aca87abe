"""The kinds that come as Python values: text, and anything from JSON or the index's columns."""

from typing import Any, ClassVar

import numpy as np

from wdsloader.errors import SampleFault
from wdsloader.fields.field import Field, KindName
from wdsloader.fields.kind import ALL_ROWS, BatchColumn, BatchField, Candidates, Kind
from wdsloader.fields.rows import BatchRows
from wdsloader.fields.text_column import TextColumn
from wdsloader.geometry.draws import Draws
from wdsloader.limits import MAX_TEXT_BYTES
from wdsloader.media.text import clean_text, decode_json, decode_text


class Value(Kind):
    """A pattern gives the values of all its matches, in order."""

    name: ClassVar[KindName] = "value"
    member_kinds = ("json", "text")
    settings: ClassVar[tuple[str, ...]] = ("null",)
    takes_several = True
    largest_member = MAX_TEXT_BYTES
    rows_together = ALL_ROWS

    def claims(self, found: Candidates) -> bool:
        is_value = (found.has("json") or found.field.is_column) and not found.has("text")
        return is_value and found.name != "prompt" and not found.field.weights

    def is_many(self, field: Field) -> bool:
        return field.is_pattern

    def decode(self, name: str, rows: BatchRows, row: int) -> Any:
        if rows.field(name, row).is_pattern:
            return [_member_value(name, rows, row, slot) for slot in rows.slots(name, row)]
        return _first_value(name, rows, row, 0)

    def blank(self, name: str, rows: BatchRows, row: int) -> Any:
        field = rows.field(name, row)
        return [] if field.null is None and field.is_pattern else field.null


class Text(Value):
    """Of several members, or a list, each pass takes the next. With `weights` it draws one.

    An entry that is null or blank is passed over, unless there is no other.
    """

    name = "text"
    settings = ("null", "weights")

    def claims(self, found: Candidates) -> bool:
        return True

    def is_many(self, field: Field) -> bool:
        return False

    def check(self, field: BatchField, fields: Any, recipe: Any) -> None:
        if not isinstance(field.spec.null, str | None):
            raise TypeError(f"the field {field.name} is text, so its null must be a str")

    def decode(self, name: str, rows: BatchRows, row: int) -> str | None:
        texts = _texts(name, rows, row)
        if len(texts) > 1:
            return texts[_chosen(name, rows, row, texts)]
        return next(iter(texts), None)

    def column(self, field: BatchField, rows: BatchRows) -> BatchColumn:
        return TextColumn(field, rows)

    def read(self, name: str, rows: BatchRows, row: int) -> str | None:
        texts = _texts(name, rows, row)
        return texts[_filled(texts)[0]] if texts else None

    def blank(self, name: str, rows: BatchRows, row: int) -> str:
        return rows.field(name, row).null or ""

    def collate(self, field: BatchField, values: list[Any], rows: BatchRows) -> dict[str, Any]:
        return {field.name: ["" if text is None else text for text in values]}


def _texts(name: str, rows: BatchRows, row: int) -> list[str]:
    """The entries of all of a row's members and lists, in order."""
    entries = []
    for slot in rows.slots(name, row) or [0]:
        value = _first_value(name, rows, row, slot)
        entries += value if isinstance(value, list) else [value]
    if all(entry is None for entry in entries):
        if rows.field(name, row).optional:
            return []
        raise SampleFault(f"is missing: {rows.field(name, row).member!r} has no value")
    for entry in entries:
        if not isinstance(entry, str | None):
            raise SampleFault(f"is not text: it holds {entry!r:.80}")
    return [clean_text(entry or "") for entry in entries]


def _filled(texts: list[str]) -> list[int]:
    """The places of those that are not blank, or else of the first."""
    return [place for place, text in enumerate(texts) if text.strip()] or [0]


def _chosen(name: str, rows: BatchRows, row: int, texts: list[str]) -> int:
    weights, places = rows.field(name, row).weights, _filled(texts)
    if weights and len(weights) != len(texts):
        raise SampleFault(
            f"does not match its weights: it has {len(texts)} entries, not {len(weights)}"
        )
    odds = [weights[place] for place in places] if weights else []
    if not any(odds):
        return places[rows.table.rows["turn"].item(row) % len(places)]
    bounds = np.cumsum(odds)
    drawn = Draws(rows.table.rows["draws"].item(row)).uniform(f"{name} entry") * bounds[-1]
    return places[np.searchsorted(bounds[:-1], drawn, side="right")]


def _first_value(name: str, rows: BatchRows, row: int, slot: int) -> Any:
    """The first of the field's columns and its member that is neither null nor blank."""
    field, table = rows.readings[row].fields[name], rows.table
    sources: list[str | None] = [*field.columns]  # None stands for the member.
    if table.members[name]["present"].item(row, slot):
        sources.insert(len(sources) if field.member.startswith("column:") else 0, None)
    value = None
    for column in sources:
        if column is None:
            found = _member_value(name, rows, row, slot)
        else:
            found = table.columns[column][row] if column in table.columns else None
        if found is not None:
            value = found
            if not isinstance(value, str) or value.strip():
                break
    if value is None and not field.optional:
        raise SampleFault(f"is missing: {field.member!r} has no value")
    return value


def _member_value(name: str, rows: BatchRows, row: int, slot: int) -> Any:
    form, data = rows.table.members[name]["form"].item(row, slot), rows.data.of(name, row, slot)
    if form.kind == "json":
        return follow_path(decode_json(data, form.suffix), rows.field(name, row).path)
    return decode_text(data, form.suffix)


def follow_path(value: Any, path: str) -> Any:
    """`a.b.0` walks objects and lists; a key that has dots of its own comes first."""
    if isinstance(value, dict) and path in value:
        return value[path]
    for step in path.split(".") if path else ():
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value
