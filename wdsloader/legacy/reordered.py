"""Format 2 kept a set's shards in no order, so one may have another number in a later version."""

from collections.abc import Sequence

from wdsloader.dataset.format.manifest import ShardRecord


class ReorderedShards:
    """Finds a shard of another version among `records`. Such a version may also lack it."""

    def __init__(self, records: Sequence[ShardRecord]) -> None:
        self._numbers = {one.identity: number for number, one in enumerate(records) if one.samples}

    def find(self, record: ShardRecord) -> int | None:
        return self._numbers.get(record.identity)
