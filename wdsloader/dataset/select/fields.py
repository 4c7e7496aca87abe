"""Settles which fields a data set is read with, and refuses those that it can't fill."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence

from wdsloader.dataset.format.index import Layout
from wdsloader.dataset.table import Table
from wdsloader.errors import DataError
from wdsloader.fields.field import DEFAULT_FIELDS, Field, FieldsOption, parse_fields
from wdsloader.fields.member_matching import describe_suffixes, find_members, settle_kind
from wdsloader.fields.pairing import needs_drift
from wdsloader.geometry.pairs import DRIFT_COLUMNS
from wdsloader.storage import Storage

INDEXED_LONG_AGO = " An older release indexed this set, and `wdsloader index` may find more."

_REFERENCE = re.compile(r"ref\d*\..+")
_NEARLY_THE_SAME = 0.75
_MENDED_PROMPT = "column:prompt;txt"  # Ready recipes read it from sets that lack the column too.


def settle_fields(storage: Storage, table: Table, given: FieldsOption | None) -> dict[str, Field]:
    fields = parse_fields(_default_fields(storage, table) if given is None else given)
    return {name: _settled(name, field, table) for name, field in fields.items()}


def _default_fields(storage: Storage, table: Table) -> dict[str, str]:
    """Source, target and prompt, and the references if there are any."""
    fields = dict(DEFAULT_FIELDS)
    if _has_mended_prompts(storage, table):
        fields["prompt"] = _MENDED_PROMPT
    slots = {slot for layout in table.layouts for slot in layout}
    if any(_REFERENCE.fullmatch(s.suffix) and s.kind in ("image", "video", "array") for s in slots):
        fields["references"] = "ref*"
    return fields


def _has_mended_prompts(storage: Storage, table: Table) -> bool:
    """A column `prompt` that a shard was built with is one that `build` did not take for `txt`."""
    if "prompt" not in table.columns:
        return False
    first = next((one for one in table.shards if one.record.live and not one.record.retired), None)
    if not (
        first and first.snapshot.folder and is_present(Field("txt", kind="text"), table.layouts)
    ):
        return True
    places = table.places([table.shards.index(first)])
    now = table.read_columns(storage, places, ["prompt"])["prompt"]
    for positions, _, index, rows in table.indexed(storage, places):
        if "prompt" not in index.columns:
            return True
        if not index.table["prompt"].take(rows).equals(now.take(positions)):
            return True
    return False


def _settled(name: str, field: Field, table: Table) -> Field:
    """The last set with such a member decides, so `tgt` means a joined latent, not its picture."""
    for one in reversed(table.sets):
        found = settle_kind(name, field, one.own_layouts)
        if is_present(found, one.own_layouts):
            break
    return found


def is_present(field: Field, layouts: Iterable[Layout]) -> bool:
    return any(find_members(field, layout) for layout in layouts)


def check_fields(label: str, table: Table, fields: Mapping[str, Field]) -> None:
    if not table.live:
        return
    lacking = [
        f"{name} ({field.member!r})"
        for name, field in fields.items()
        if not (field.optional or field.columns or is_present(field, table.layouts))
    ]
    if lacking:
        raise DataError(
            f"{label}: no sample has the fields {', '.join(lacking)}. The members found are "
            f"{describe_suffixes(table.layouts)}. Name the ones to read with `fields`."
            + (INDEXED_LONG_AGO if table.manifest.format == 1 else "")
        )
    known = ["key", *table.columns]
    for name, field in fields.items():
        if field.is_column and not field.optional and not set(field.columns) & set(known):
            raise DataError(
                f"{label}: the field {name} reads the column {field.columns[0]!r}, but the data "
                f"has {', '.join(table.columns) or 'none'}. `wdsloader annotate` adds columns."
            )
    if needs_drift(fields) and DRIFT_COLUMNS[0] not in known:
        raise DataError(
            f'{label}: fit="measured" needs the drift of each pair. Run `wdsloader audit` on it.'
        )


def check_spelling(sets: Sequence[tuple[Table, Mapping[str, Field]]]) -> None:
    """Refuse an optional field that would be empty in every row of all these sets.

    With a `kind`, or as a pattern or a column, it may be meant, unless its name is nearly another.
    """
    layouts = [layout for table, _ in sets for layout in table.layouts]
    columns = [name for table, _ in sets for name in table.columns]
    every = [(name, field) for _, fields in sets for name, field in fields.items()]
    read = {n for _, f in every for one in layouts for n in _stems(one, find_members(f, one))}
    unread = {stem for one in layouts for stem in _stems(one, range(len(one)))} - read
    present = {name for name, field in every if is_present(field, layouts)}
    for name, field in every if layouts else ():
        if field.columns and not set(field.columns) & set(columns):
            if field.member != _MENDED_PROMPT and (near := _nearest(field.columns[0], columns)):
                raise DataError(
                    f"the field {name} reads the column {field.columns[0]!r}, which no data set "
                    f"has. Did you mean {near!r}?"
                )
        elif field.optional and not (field.columns or name in present):
            stem = field.suffixes.partition(";")[0].partition(".")[0].replace("*", "").lower()
            near = _nearest(stem, unread)
            if near or not (
                field.kind or field.is_pattern or field.resize or field.null is not None
            ):
                advice = f"Did you mean {near!r}?" if near else "If that is meant, give its `kind`."
                raise DataError(
                    f"the optional field {name} would always be empty, since no sample has "
                    f"{field.member!r}. The members found are {describe_suffixes(layouts)}. "
                    f"{advice}"
                )


def _stems(layout: Layout, positions: Iterable[int]) -> list[str]:
    return [layout[position].suffix.partition(".")[0] for position in positions]


def _nearest(name: str, others: Iterable[str]) -> str | None:
    """Names that differ only in a number, as `ref1` and `ref2` do, are not misspellings."""
    bare = name.rstrip("0123456789")
    rivals = {other.rstrip("0123456789"): other for other in sorted(others, reverse=True)}
    rivals.pop(bare, None)
    found = difflib.get_close_matches(bare, rivals, 1, _NEARLY_THE_SAME)
    return rivals[found[0]] if found else None
