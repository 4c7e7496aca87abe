"""Settles which fields a data set is read with, and refuses those that it can't fill."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from wdsloader.dataset.format.columns import LIVE
from wdsloader.dataset.format.index import Layout
from wdsloader.dataset.select.drift import check_drift
from wdsloader.dataset.table import Table
from wdsloader.errors import DataError
from wdsloader.fields.field import DEFAULT_FIELDS, Field, FieldsOption, parse_fields
from wdsloader.fields.member_matching import describe_suffixes, find_members, settle_kind
from wdsloader.legacy.manifests import advice_on_old_index
from wdsloader.storage import Storage

_REFERENCE = re.compile(r"ref(erence)?s?([_-]?(image|img|video))?[_-]?\d*\..+")
_NEARLY_THE_SAME = 0.75
_MENDED_PROMPT = "column:prompt;txt"  # Ready recipes read it from sets that lack the column too.
_COMPARED_SHARDS = 8  # whose indexes tell where a column `prompt` comes from


def settle_fields(
    storage: Storage, label: str, table: Table, given: FieldsOption | None
) -> dict[str, Field]:
    fields = parse_fields(_default_fields(storage, label, table) if given is None else given)
    return {name: _settled(name, field, table) for name, field in fields.items()}


def _default_fields(storage: Storage, label: str, table: Table) -> dict[str, str]:
    """Source, target and prompt, and the references if there are any."""
    fields = dict(DEFAULT_FIELDS)
    if _has_mended_prompts(storage, label, table):
        fields["prompt"] = _MENDED_PROMPT
    slots = {slot for layout in table.layouts for slot in layout}
    suffixes = [slot.suffix for slot in slots if slot.kind in ("image", "video", "array")]
    if any(map(_REFERENCE.fullmatch, suffixes)):
        fields["references"] = "ref*"
    return fields


def _has_mended_prompts(storage: Storage, label: str, table: Table) -> bool:
    """A column `prompt` that a shard was built with is one that `build` did not take for `txt`."""
    if "prompt" not in table.columns:
        return False
    numbers = [n for n, one in enumerate(table.shards) if one.record.live and one.snapshot.folder]
    if not (numbers and is_present(Field("txt", kind="text"), table.layouts)):
        return True
    spread = np.linspace(0, len(numbers) - 1, _COMPARED_SHARDS).astype(int)
    places = table.places([numbers[position] for position in np.unique(spread)])
    mended, as_built = _count_prompts(storage, table, places[table.status(storage, places) == LIVE])
    if mended and as_built and not table.manifest.source:  # Results are built with copies.
        raise DataError(
            f"{label}: its column 'prompt' has mended prompts, but also texts that `build` did not "
            "take for the prompt. Annotate them as 'caption', and give the loader fields with "
            '"prompt": "column:caption;txt".'
        )
    return bool(mended) or not as_built


def _count_prompts(storage: Storage, table: Table, places: np.ndarray) -> tuple[int, int]:
    """How many values of the column have been set since their shards were built, and have not."""
    values = table.read_columns(storage, places, ["prompt"])["prompt"]
    as_built = 0
    for positions, _, index, rows in table.indexed(storage, places):
        if "prompt" in index.columns:
            then, now = index.table["prompt"].take(rows), values.take(positions)
            pairs = zip(then.to_pylist(), now.to_pylist(), strict=True)
            as_built += sum(old == new for old, new in pairs if new is not None)
    return len(values) - values.null_count - as_built, as_built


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
            + advice_on_old_index(table.manifest.format)
        )
    known = ["key", *table.columns]
    for name, field in fields.items():
        if field.is_column and not field.optional and not set(field.columns) & set(known):
            raise DataError(
                f"{label}: the field {name} reads the column {field.columns[0]!r}, but the data "
                f"has {', '.join(table.columns) or 'none'}. `wdsloader annotate` adds columns."
            )
    check_drift(label, table, fields)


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
