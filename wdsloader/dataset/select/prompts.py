"""Mended prompts: `annotate` puts them into the column `prompt`, which then hides the member `txt`.

An input may also have had a column of that name that `build` did not take for `txt`. It hides
nothing.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from wdsloader.dataset.format.columns import LAST_INPUT, LIVE
from wdsloader.dataset.format.hashes import value_hashes
from wdsloader.dataset.table import Table
from wdsloader.errors import DataError
from wdsloader.fields.field import Field, Layout
from wdsloader.storage import Storage, redact

_COMPARED_SHARDS = 8  # whose indexes tell where a column `prompt` comes from


def reads_txt(field: Field) -> bool:
    return "txt" in field.suffixes.split(";")


def has_txt(layouts: Iterable[Layout]) -> bool:
    return any(slot.suffix == "txt" for layout in layouts for slot in layout)


def takes_mended_prompts(fields: Mapping[str, Field]) -> bool:
    """Whether the field `prompt` would read the member `txt`."""
    field = fields.get("prompt")
    if field is None or field.kind not in (None, "text") or "prompt" in field.columns:
        return False
    return field.member.split(";")[-1] == "txt" == field.suffixes


def with_mended_prompts(
    storage: Storage, table: Table, fields: Mapping[str, Field]
) -> dict[str, Field]:
    """The field `prompt` reads the column before `txt`, and after any column that it names."""
    fields = dict(fields)
    if takes_mended_prompts(fields):
        field = fields["prompt"]
        if has_mended_prompts(storage, table, refuse_mixed=not field.columns):
            member = field.member.removesuffix("txt") + "column:prompt;txt"
            fields["prompt"] = replace(field, member=member)
    return fields


def has_mended_prompts(storage: Storage, table: Table, *, refuse_mixed: bool = False) -> bool:
    if "prompt" not in table.columns:
        return False
    numbers = [n for n, one in enumerate(table.shards) if one.record.live and one.snapshot.folder]
    if not (numbers and has_txt(table.layouts)):
        return True
    spread = np.linspace(0, len(numbers) - 1, _COMPARED_SHARDS).astype(int)
    places = table.places([numbers[position] for position in np.unique(spread)])
    places = places[table.status(storage, places) == LIVE]
    given = len(places) - table.read_columns(storage, places, ["prompt"])["prompt"].null_count
    of_input = np.count_nonzero(input_prompts(storage, table, places))
    if 0 < of_input < given and not table.manifest.source:  # Old results were built with copies.
        if not refuse_mixed:
            return False
        label = redact(table.shards[numbers[0]].snapshot.folder)
        raise DataError(
            f"{label}: its column 'prompt' has mended prompts, but also texts that `build` did not "
            "take for the prompt. Annotate them as 'caption', and give the loader fields with "
            '"prompt": "column:caption;txt".'
        )
    return of_input < given or not of_input


def input_prompts(storage: Storage, table: Table, places: np.ndarray) -> np.ndarray:
    """The hash of each value of the column `prompt` that is the input's own, and else 0."""
    values = table.read_columns(storage, places, ["prompt"])["prompt"]
    last = table.hashes(storage, places, LAST_INPUT + "prompt").copy()
    unchanged = np.flatnonzero(last == 0)
    for positions, _, index, rows in table.indexed(storage, places[unchanged]):
        if "prompt" in index.columns:
            last[unchanged[positions]] = value_hashes(index.table["prompt"].take(rows))
    is_same = (value_hashes(values) == last) & np.asarray(values.is_valid())
    return np.where(is_same, last, 0)
