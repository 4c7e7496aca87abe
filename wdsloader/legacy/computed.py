"""Computed sets of format 2, whose results have no stamps and no record of a drawn caption."""

import numpy as np

from wdsloader.dataset.computed.provenance import Provenance
from wdsloader.dataset.computed.stamps import Inputs, differing
from wdsloader.dataset.format.columns import LIVE, REVISION
from wdsloader.dataset.stored_members import members_of, read_files
from wdsloader.dataset.table import Table
from wdsloader.fields.field import Field
from wdsloader.fields.kinds.text import follow_path
from wdsloader.media.text import decode_json
from wdsloader.storage import Storage

OLD_STAMP = "precompute_input"  # a column, which is null where a result had gone out of date
_LOOKED_AT = 64


def adopt_stamps(
    results: Table, provenance: Provenance, inputs: Inputs, found: np.ndarray, stamps: np.ndarray
) -> None:
    """Give today's stamps to the results whose inputs are as they were.

    Such a set has copies of all columns from when it was last brought up to date, and nothing
    could replace a sample's members then.
    """
    storage = inputs.storage
    old = results.stored_column(storage, results.places(), OLD_STAMP)
    rows = np.flatnonzero((found >= 0) & np.asarray(old.is_valid()))
    stamps["revision"][rows] = inputs.revisions[found[rows]]
    is_same = inputs.table.hashes(storage, found[rows], REVISION) == 0
    for name in {*provenance.read_columns, *inputs.column_names}:
        is_same &= ~differing(results, rows, inputs, found[rows], name)
        if name not in provenance.read_columns:
            is_same &= np.asarray(inputs.column(found[rows], name).is_null())
    if any(holds_lists(storage, inputs.table, field) for field in inputs.fields.values()):
        return
    stamps["values"][rows[is_same]] = inputs.values[found[rows[is_same]]]


def holds_lists(storage: Storage, table: Table, field: Field) -> bool:
    """Whether a text field draws one of several texts, going by the first samples."""
    if field.kind != "text":
        return False
    places = np.arange(min(table.rows, _LOOKED_AT))
    places = places[table.status(storage, places) == LIVE]
    columns = table.read_columns(storage, places, field.columns).values()
    values = [value for column in columns for value in column.to_pylist()]
    inputs, samples = Inputs(storage, table, {"text": field}, ()), []
    for members in members_of(storage, table, places):
        suffixes = inputs.suffixes(members, ["text"])
        values.append(suffixes)
        samples.append({s: members[s] for s in suffixes if members[s].member.kind == "json"})
    for files in read_files(storage, samples):
        values += [follow_path(decode_json(data, s), field.path) for s, data in files.items()]
    return any(isinstance(value, list) and len(value) > 1 for value in values)
