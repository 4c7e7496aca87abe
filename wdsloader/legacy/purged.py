"""Samples that were purged from a set of format 2, which kept nothing by which to know them."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from wdsloader.dataset.format.columns import KEY_HASH
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.history import read_version
from wdsloader.errors import DataError
from wdsloader.storage import Storage


def count_nameless(storage: Storage, table: Table) -> int:
    """How many there are. A key that the set seems never to have had may be that of one."""
    purged = table.places_purged(storage)
    return int(np.count_nonzero(table.hashes(storage, purged, KEY_HASH) == 0))


def columns_before_purge(
    storage: Storage, table: Table, places: np.ndarray, names: Sequence[str]
) -> Iterator[tuple[np.ndarray, dict[str, pa.ChunkedArray]]]:
    """From the versions before the purge, for as long as those have not been cleaned up.

    Gives positions in `places` with their columns, which include `key`.
    """
    pending, (shards, rows) = np.arange(len(places)), table.locate(places)
    digests = [table.shards[number].record.digest for number in shards.tolist()]
    for number in range(table.manifest.number - 1, 0, -1):
        if not len(pending):
            return
        folder = table.snapshots[0].folder
        try:
            old = Table.of(storage, folder, read_version(storage, folder, number, table.manifest))
        except DataError:
            return
        starts = {shard.record.digest: old.starts[n] for n, shard in enumerate(old.shards)}
        there = np.array([at for at in pending.tolist() if digests[at] in starts], np.int64)
        old_places = np.array([starts[digests[at]] for at in there], np.int64) + rows[there]
        has_key = np.asarray(old.stored_column(storage, old_places, "key").is_valid())
        if has_key.any():
            own = old_places[has_key]
            yield there[has_key], {name: old.stored_column(storage, own, name) for name in names}
            pending = np.setdiff1d(pending, there[has_key])
