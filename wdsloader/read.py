"""`wl.read`: samples in stored order, decoded and otherwise untouched."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from wdsloader.catalog.tables import follow_changes, forget_tars, gather_table
from wdsloader.dataset.open import Dataset
from wdsloader.dataset.select.spelling import check_spelling
from wdsloader.dataset.shards import DataOption, Shards, split_data, with_default_fields
from wdsloader.errors import SampleFault, Skip
from wdsloader.fields.field import FieldsOption
from wdsloader.fields.kind import BatchField
from wdsloader.fields.kinds import kind_of
from wdsloader.fields.member_bytes import MemberBytes
from wdsloader.fields.planning import refuse_oversize
from wdsloader.fields.read_plan import Wanted, places_of
from wdsloader.fields.rows import BatchRows
from wdsloader.fields.table import BatchTable, Reading
from wdsloader.options.for_runtime import make_recipe
from wdsloader.options.options import Options
from wdsloader.runtime.report import OnError, Reporter
from wdsloader.storage import FileChanged, Storage, Transfer

_READ_TOGETHER = 16
_MOVES = 4  # A purge moves a tar twice.


def read(
    data: DataOption,
    *,
    fields: FieldsOption | None = None,
    on_error: OnError = "skip",
    max_errors: float | None = None,
    storage_options: Mapping[str, Any] | None = None,
    transfer: Transfer | None = None,
) -> Iterator[dict[str, Any]]:
    """Yield dicts of `key`, `shard` and the fields, with no resizing or pairing.

    A picture is a `Clip`, a pattern of references a list of them, and an absent field None. The
    options are those of `Loader`.
    """
    sets = [with_default_fields(shards, fields) for shards in split_data(data)]
    return _read_all(Storage(storage_options, transfer), sets, Reporter(on_error, max_errors))


def _read_all(
    storage: Storage, sets: Sequence[Shards], reporter: Reporter
) -> Iterator[dict[str, Any]]:
    recipe = make_recipe(Options(sets, dtype="uint8"))  # which casts no array
    with storage:
        datasets = [Dataset(storage, shards) for shards in sets]
        check_spelling(datasets)
        for dataset in datasets:
            reading = Reading(dataset.name, dataset.fields, dataset.leading, recipe)
            for shard in range(len(dataset.samples)):
                places = dataset.starts[shard] + np.flatnonzero(dataset.chosen(shard))
                for start in range(0, len(places), _READ_TOGETHER):
                    some = places[start : start + _READ_TOGETHER]
                    for sample in _read_some(storage, dataset, reading, some):
                        if isinstance(sample, Skip):
                            reporter.warn_or_raise(sample)
                            reporter.losses.count_rows({}, [(dataset.name, sample)])
                        else:
                            reporter.losses.count_rows({dataset.name: 1}, [])
                            yield sample


def _read_some(
    storage: Storage, dataset: Dataset, reading: Reading, places: np.ndarray
) -> Iterator[dict[str, Any] | Skip]:
    """If a purge moves their tar meanwhile, the rest are looked up again."""
    done = 0
    for moves in range(_MOVES + 1):
        table, _ = gather_table(storage, dataset, reading, places[done:])
        if moves:
            forget_tars(storage, table)
        rows = _begin_reading(storage, table)
        try:
            for row in range(len(table)):
                if not table.rows["filler"][row]:
                    yield rows.skips.get(row) or _decode(rows, row)
                done += 1
            return
        except FileChanged as changed:
            if moves == _MOVES:
                raise
            follow_changes(storage, [dataset], changed)


def _begin_reading(storage: Storage, table: BatchTable) -> BatchRows:
    refuse_oversize(table)
    fields = {}
    for name, spec in table.readings[0].fields.items():
        kind = kind_of(spec)
        fields[name] = BatchField(name, kind, spec, kind.is_many(spec), False, False)
    rows = BatchRows(table, (1, 1, 1), fields, np.empty)
    wanted = {name: Wanted(places_of(table.are_read(name))) for name in fields}
    rows.data = MemberBytes(storage, table, wanted)
    return rows


def _decode(rows: BatchRows, row: int) -> dict[str, Any] | Skip:
    sample = {column: rows.table.rows[column][row] for column in ("key", "shard")}
    for name, field in rows.fields.items():
        try:
            sample[name] = field.kind.read(name, rows, row)
        except SampleFault as fault:
            return rows.table.skip(row, name, fault)
    return sample
