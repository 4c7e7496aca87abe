"""Settles which fields a data set is read with, and refuses those that it can't fill."""

import re
from collections.abc import Iterable, Mapping

import numpy as np

from wdsloader.dataset.format.columns import LIVE
from wdsloader.dataset.format.index import Layout
from wdsloader.dataset.select.drift import check_drift
from wdsloader.dataset.table import Table
from wdsloader.errors import DataError
from wdsloader.fields.field import DEFAULT_FIELDS, Field, FieldsOption, parse_fields
from wdsloader.fields.member_matching import describe_suffixes, find_members, settle_kind
from wdsloader.legacy.manifests import advice_on_old_index
from wdsloader.storage import Storage, redact

_REFERENCE = re.compile(r"ref(erence)?s?([_-]?(image|img|video))?[_-]?\d*\..+")
MENDED_PROMPT = "column:prompt;txt"  # Ready recipes read it from sets that lack the column too.
_COMPARED_SHARDS = 8  # whose indexes tell where a column `prompt` comes from


def settle_fields(storage: Storage, table: Table, given: FieldsOption | None) -> dict[str, Field]:
    fields = parse_fields(_default_fields(storage, table) if given is None else given)
    return {name: _settled(name, field, table) for name, field in fields.items()}


def _default_fields(storage: Storage, table: Table) -> dict[str, str]:
    """Source, target and prompt, and the references if there are any."""
    fields = dict(DEFAULT_FIELDS)
    if _has_mended_prompts(storage, table):
        fields["prompt"] = MENDED_PROMPT
    slots = {slot for layout in table.layouts for slot in layout}
    suffixes = [slot.suffix for slot in slots if slot.kind in ("image", "video", "array")]
    if any(map(_REFERENCE.fullmatch, suffixes)):
        fields["references"] = "ref*"
    return fields


def _has_mended_prompts(storage: Storage, table: Table) -> bool:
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
        label = redact(table.shards[numbers[0]].snapshot.folder)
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
        if one.has_members_of(found):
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
