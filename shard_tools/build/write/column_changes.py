"""A set's columns when its input comes again.

A value changes only where the input's has changed, so what `annotate` and `split` wrote stays.
The input's last value is in the index of the sample's tar. Where it has changed since that was
written, a hidden column has its hash.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shard_tools.build.check.spool import SpooledRow
from shard_tools.build.check.survey import Survey
from shard_tools.tables.column_kinds import ColumnType, to_array
from wdsloader.dataset.format.column_types import common_type, type_of_values
from wdsloader.dataset.format.columns import LAST_INPUT
from wdsloader.dataset.format.hashes import value_hashes
from wdsloader.dataset.identity.fingerprints import identity_columns
from wdsloader.dataset.select.prompts import has_mended_prompts
from wdsloader.dataset.stored_members import members_of
from wdsloader.dataset.table import Table
from wdsloader.storage import Storage


class ColumnChange(NamedTuple):
    places: np.ndarray
    values: dict[str, pa.Array]


def input_columns(survey: Survey) -> dict[str, ColumnType]:
    own = survey.tally.columns()
    identity = [name for name in sorted(survey.tally.identity) if name not in own]
    return own | dict.fromkeys(identity, ColumnType(pa.string()))


def column_arrays(
    records: Sequence[SpooledRow], columns: Mapping[str, ColumnType]
) -> dict[str, pa.Array]:
    arrays = {}
    for name, column in columns.items():
        values = [record.columns.get(name) for record in records]
        if column.type == pa.string():
            # A set that is built again from its shards keeps what it knew of its pictures.
            own = zip(values, records, strict=True)
            values = [r.identity.get(name) if value is None else value for value, r in own]
        arrays[name] = to_array(values, *column)
    return arrays


def settle_columns(storage: Storage, table: Table, survey: Survey) -> dict[str, ColumnType]:
    """The input's columns, in types that a filter can compare with the set's."""
    columns = input_columns(survey)
    shared = [name for name in survey.tally.kinds if name in table.columns]
    for group in table.groups():
        for name, values in table.read_columns(storage, table.places(group), shared).items():
            old = type_of_values(values)
            if old == pa.string() or (old != pa.null() and survey.tally.kinds[name] <= {"blank"}):
                columns[name] = columns[name]._replace(type=old)
            elif not survey.tally.kinds[name] <= {"blank"}:
                common_type(name, [old, columns[name].type])
    return columns


def changed_columns(
    storage: Storage,
    table: Table,
    survey: Survey,
    columns: Mapping[str, ColumnType],
    entries: np.ndarray,
    places: np.ndarray,
) -> list[ColumnChange]:
    """`entries` are the rows of the samples at `places`."""
    of_members = [*identity_columns(table, "_path"), *identity_columns(table, "_hash")]
    columns = dict.fromkeys(of_members, ColumnType(pa.string())) | dict(columns)
    noted = {name: table.hashes(storage, places, LAST_INPUT + name) for name in columns}
    changes = []
    for positions, _, index, rows in table.indexed(storage, places):
        arrays = column_arrays(list(survey.records(entries[positions])), columns)
        for name, values in arrays.items():
            built = index.table[name].take(rows) if name in index.columns else pa.nulls(len(rows))
            last = noted[name][positions]
            if not last.any() and values.equals(_flat(built)):
                continue
            now = value_hashes(values)
            changed = np.flatnonzero(now != np.where(last != 0, last, value_hashes(built)))
            if len(changed):
                own = {name: values.take(changed), LAST_INPUT + name: pa.array(now[changed])}
                changes.append(ColumnChange(places[positions][changed], own))
    return changes


def _flat(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def outdated_prompts(
    storage: Storage, table: Table, survey: Survey, entries: np.ndarray, places: np.ndarray
) -> list[ColumnChange]:
    """A prompt that has changed in the input is newer than the one that `annotate` mended."""
    if not (len(places) and has_mended_prompts(storage, table)):
        return []
    prompts = table.read_columns(storage, places, ["prompt"])["prompt"]
    mended = np.flatnonzero(np.asarray(prompts.is_valid()))
    stored = members_of(storage, table, places[mended])
    outdated = []
    for at, record, members in zip(mended, survey.records(entries[mended]), stored, strict=True):
        new = next((one for one in record.members if one.suffix == "txt"), None)
        if new and "txt" in members:
            old = members["txt"].member
            if old.length != new.length or old.checksum not in (0, new.checksum):
                outdated.append(at)
    if not outdated:
        return []
    return [ColumnChange(places[outdated], {"prompt": pa.nulls(len(outdated), prompts.type)})]
