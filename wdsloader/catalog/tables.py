"""From the places of samples to their table, with one gather from the index."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wdsloader.dataset.gather.gatherer import GONE, READY, Gathered
from wdsloader.dataset.open import Dataset
from wdsloader.fields.planning import plan_table
from wdsloader.fields.table import MEMBER, ROW, BatchTable, Reading, blank_records
from wdsloader.geometry.draws import turns
from wdsloader.plan.inputs import Shape
from wdsloader.plan.sizing import sample_draws
from wdsloader.storage import FileChanged, Storage

_AS_GATHERED = (
    "offset", "length", "check", "checksum", "finite", "height", "width", "frames", "fps",
    "seconds",
)  # fmt: skip


def gather_table(
    storage: Storage,
    dataset: Dataset,
    reading: Reading,
    places: np.ndarray,
    turn: np.ndarray | None = None,
) -> tuple[BatchTable, Gathered]:
    """With only what the index says. A sample that is gone is a filler that has failed."""
    gathered = dataset.gather(storage, places, turn)
    rows = blank_records(len(places), ROW)
    rows["place"], rows["key"], rows["shard"] = places, gathered.key, gathered.shard
    rows["turn"] = 0 if turn is None else turn
    is_ready = gathered.status == READY
    members = {name: _members(gathered, name, is_ready) for name in reading.fields}
    table = BatchTable([reading], rows, members, gathered.columns)
    for row in np.flatnonzero(~is_ready).tolist():
        if gathered.status[row] == GONE:
            rows["filler"][row] = True
            table.fail(row, next(iter(reading.fields)), "was removed")
        else:
            rows["failed"][row] = True
            rows["skip"][row] = dataset.skip(storage, int(places[row]), int(rows["turn"][row]))
    return table, gathered


def _members(gathered: Gathered, name: str, is_ready: np.ndarray) -> np.ndarray:
    if name not in gathered.members:  # It reads only columns.
        return blank_records((len(is_ready), 1), MEMBER)
    found = gathered.members[name]
    present = (found["tar"] >= 0) & is_ready[:, None]
    members = blank_records(found.shape, MEMBER)
    members["present"] = present
    for column in _AS_GATHERED:
        members[column] = found[column]
    members["tar"][present] = _taken(gathered.tars, found["tar"][present])
    members["form"][present] = _taken(gathered.forms, found["form"][present])
    if name in gathered.packets:
        members["packets"] = gathered.packets[name]
    return members


def _taken(values: Sequence[Any], positions: np.ndarray) -> np.ndarray:
    return np.fromiter(map(values.__getitem__, positions.tolist()), object, len(positions))


def planned_table(
    storage: Storage,
    dataset: Dataset,
    reading: Reading,
    places: np.ndarray,
    passes: np.ndarray,
    *,
    seed: int = 0,
    number: int = 0,
    within: Shape | None = None,
) -> BatchTable:
    """With each sample's draws and variant on that pass. `number` is that of the data set."""
    shards, rows = dataset.table.locate(places)
    keys = [column.astype(np.uint64) for column in (passes, shards, rows)]
    table, gathered = gather_table(
        storage, dataset, reading, places, turns(seed, passes, shards, rows)
    )
    table.rows["pass"] = passes
    table.rows["draws"] = sample_draws(seed, number, *keys).key
    plan_table(table, gathered.drift, within)
    return table


def follow_changes(storage: Storage, datasets: Sequence[Dataset], changed: FileChanged) -> None:
    """A purge rewrites tars under a running job. Raises `changed` if none can have done so."""
    for dataset in datasets:
        dataset.refresh(storage)
    if not any(dataset.table.has_later_versions for dataset in datasets):
        raise changed


def forget_tars(storage: Storage, table: BatchTable) -> None:
    """Take them as they are now. Each member's header and checksum still show if it is the one."""
    tars = {tar for members in table.members.values() for tar in members["tar"].flat if tar}
    for url, _, _ in tars:
        storage.forget(url)
