"""Settles which fields a data set is read with, and refuses those that it can't fill."""

import re
from collections.abc import Iterable, Mapping

from wdsloader.dataset.select.drift import check_drift
from wdsloader.dataset.select.prompts import with_mended_prompts
from wdsloader.dataset.table import Table
from wdsloader.errors import DataError
from wdsloader.fields.field import DEFAULT_FIELDS, Field, FieldsOption, Layout, parse_fields
from wdsloader.fields.member_matching import describe_suffixes, find_members, settle_kind
from wdsloader.legacy.manifests import advice_on_old_index
from wdsloader.storage import Storage

_REFERENCE = re.compile(r"ref(erence)?s?([_-]?(image|img|video))?[_-]?\d*\..+")


def settle_fields(storage: Storage, table: Table, given: FieldsOption | None) -> dict[str, Field]:
    if given is None:
        given = _default_fields(table)
    fields = parse_fields(given)
    fields = with_mended_prompts(storage, table, fields)
    return {name: _settled(name, field, table) for name, field in fields.items()}


def _default_fields(table: Table) -> dict[str, str]:
    """Source, target and prompt, and the references if there are any."""
    fields = dict(DEFAULT_FIELDS)
    slots = {slot for layout in table.layouts for slot in layout}
    suffixes = [slot.suffix for slot in slots if slot.kind in ("image", "video", "array")]
    if any(map(_REFERENCE.fullmatch, suffixes)):
        fields["references"] = "ref*"
    return fields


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
