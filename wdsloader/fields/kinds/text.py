"""The kinds that come as Python values: text, and anything from JSON or the index's columns."""

from collections.abc import Sequence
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
        return is_value and found.name != "prompt"

    def is_many(self, field: Field) -> bool:
        return field.is_pattern

    def decode(self, name: str, rows: BatchRows, row: int) -> Any:
        if rows.field(name, row).is_pattern:
            return [_member_value(name, rows, row, slot) for slot in rows.slots(name, row)]
        return _first_value(name, rows, row, 0)


class Text(Value):
    """Of several members, or a list, each pass takes the next. With `weights` it draws one."""

    name = "text"
    settings = ("null", "weights")

    def claims(self, found: Candidates) -> bool:
        return True

    def is_many(self, field: Field) -> bool:
        return False

    def check(self, field: BatchField, fields: Any, recipe: Any) -> None:
        if not isinstance(field.spec.null, str | None):
            raise TypeError(f"the field {field.name} is text, so its null must be a str")

    def decode(
        self, name: str, rows: BatchRows, row: int, *, takes_first: bool = False
    ) -> str | None:
        members, slot = 1, 0
        if rows.table.members[name].shape[1] > 1 and not takes_first:
            members = max(1, len(rows.slots(name, row)))
            slot = _chosen(name, rows, row, members, 1)
        value = _first_value(name, rows, row, slot)
        if isinstance(value, list) and value:
            value = value[0 if takes_first else _chosen(name, rows, row, len(value), members)]
        elif value is None:
            return None
        if not isinstance(value, str):
            raise SampleFault(f"is not text: it holds {value!r:.80}")
        return clean_text(value)

    def column(self, field: BatchField, rows: BatchRows) -> BatchColumn:
        return TextColumn(field, rows)

    def read(self, name: str, rows: BatchRows, row: int) -> str | None:
        return self.decode(name, rows, row, takes_first=True)

    def blank(self, name: str, rows: BatchRows, row: int) -> str:
        return rows.field(name, row).null or ""

    def collate(self, field: BatchField, values: list[Any], rows: BatchRows) -> dict[str, Any]:
        return {field.name: ["" if text is None else text for text in values]}


def _chosen(name: str, rows: BatchRows, row: int, count: int, passes_each: int) -> int:
    """One of `count` entries. Without weights, each stays for `passes_each` passes."""
    weights: Sequence[float] | None = rows.field(name, row).weights
    if count == 1:
        return 0
    if weights is None or passes_each > 1:
        return rows.table.rows["turn"].item(row) // passes_each % count
    if len(weights) != count:
        raise SampleFault(f"does not match its weights: it has {count} entries, not {len(weights)}")
    bounds = np.cumsum(weights)
    drawn = Draws(rows.table.rows["draws"].item(row)).uniform(f"{name} entry") * bounds[-1]
    return int(np.searchsorted(bounds[:-1], drawn, side="right"))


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
