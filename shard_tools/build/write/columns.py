"""A set's columns when its input comes again.

A value changes only where the input's has changed, so what `annotate` and `split` wrote stays.
The input's last value is in the index of the sample's tar. Where it has changed since that was
written, a hidden column has its hash.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shard_tools.build.write.spool import Record
from shard_tools.build.write.survey import Survey
from shard_tools.tables.column_kinds import ColumnType, to_array
from wdsloader.dataset.format.column_types import common_type, told_type
from wdsloader.dataset.format.hashes import name_hash
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.fingerprints import identity_columns
from wdsloader.storage import Storage

_LAST_INPUT = "wds:input:"  # and the column's name


class ColumnChange(NamedTuple):
    places: np.ndarray
    values: dict[str, pa.Array]


def input_columns(survey: Survey) -> dict[str, ColumnType]:
    own = survey.tally.columns()
    identity = [name for name in sorted(survey.tally.identity) if name not in own]
    return own | dict.fromkeys(identity, ColumnType(pa.string()))


def column_arrays(
    records: Sequence[Record], columns: Mapping[str, ColumnType]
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
            old = told_type(values)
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
    noted = {name: table.hashes(storage, places, _LAST_INPUT + name) for name in columns}
    changes = []
    for positions, _, index, rows in table.indexed(storage, places):
        arrays = column_arrays(list(survey.records(entries[positions])), columns)
        for name, values in arrays.items():
            built = index.table[name].take(rows) if name in index.columns else pa.nulls(len(rows))
            last = noted[name][positions]
            if not last.any() and values.equals(_flat(built)):
                continue
            now = _hashes(values)
            changed = np.flatnonzero(now != np.where(last != 0, last, _hashes(built)))
            if len(changed):
                own = {name: values.take(changed), _LAST_INPUT + name: pa.array(now[changed])}
                changes.append(ColumnChange(places[positions][changed], own))
    return changes


def _flat(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def _hashes(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return np.array([name_hash(_as_text(value)) for value in values.to_pylist()], np.uint64)


def _as_text(value: Any) -> str:
    """The same for 2 and 2.0, since one fraction in the input changes a whole column's type."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else f"={value}"
