"""What formats 1 and 2 called a table's shards. Saved states and computed sets hold those names."""

from wdsloader.dataset.table import Table
from wdsloader.legacy.indexes import is_old_digest, old_digest
from wdsloader.legacy.manifests import digest_of_shards
from wdsloader.storage import Storage


def release_digests(storage: Storage, table: Table) -> list[str]:
    """Tars that had no index then, or have been given a new one, are opened to work theirs out."""
    digests = [shard.record.digest for shard in table.shards]
    for snapshot in table.snapshots:
        positions = {
            shard.number: position
            for position, shard in enumerate(table.shards)
            if shard.snapshot is snapshot
            and not (is_old_digest(shard.record.digest) or shard.record.retired)
        }
        for number, index in snapshot.indexes(storage, list(positions)):
            digests[positions[number]] = old_digest(index.table, index.layouts)
    return digests


def release_lineage(storage: Storage, table: Table) -> str:
    """That which these tars had while they had no manifest."""
    return digest_of_shards(release_digests(storage, table))
