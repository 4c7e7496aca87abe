"""From one table to one batch: lays it out, asks for its bytes, fills it and gives its keys."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from wdsloader.basics import stopwatch
from wdsloader.errors import DataError
from wdsloader.fields.kind import ALL_ROWS, BatchColumn, BatchField
from wdsloader.fields.member_bytes import MemberBytes, MemberSource
from wdsloader.fields.rows import BatchRows, Lease
from wdsloader.fields.table import BatchTable
from wdsloader.limits import MAX_BATCH_BYTES
from wdsloader.plan.inputs import Shape
from wdsloader.runtime.collate import collate, token_keys
from wdsloader.runtime.occupancy import Usage, measure_usage
from wdsloader.runtime.transform import transform_row

_LIGHT_BYTES = 2**19  # Copying less than this for each row is mostly Python's work.


class Assembly:
    """Making one starts the reads. After `start`, any threads take ranges of rows through `fill`,
    for each of the `groups` of their columns, and then through `finish`. `batch` comes last.
    """

    def __init__(
        self,
        table: BatchTable,
        shape: Shape,
        fields: Mapping[str, BatchField],
        source: MemberSource,
        lease: Lease,
        is_stand_in: bool = False,
    ) -> None:
        self.rows = rows = BatchRows(table, shape, fields, lease, is_stand_in)
        self._columns = {name: field.kind.column(field, rows) for name, field in fields.items()}
        columns = self._columns.values()
        self._first = [column for column in columns if not column.field.kind.follows_clips]
        self.sizes = [size for column in columns for size in column.sizes()]
        self.sizes.append(self._mask_bytes())
        if sum(self.sizes) > MAX_BATCH_BYTES:
            raise _too_large(table, sum(self.sizes))
        self.rows_together = min([column.rows_together for column in columns])
        if rows.recipe.transform:
            self.rows_together = 1
        wanted = {column.name: column.wanted() for column in columns}
        rows.data = MemberBytes(source, table, wanted)

    def _mask_bytes(self) -> int:
        rows = self.rows
        if rows.recipe.on_device:
            return 0
        if rows.recipe.pack:
            return int(rows.table.rows["canvas"].prod(axis=1).sum())
        return len(rows) * math.prod(rows.shape)

    def task_count(self) -> int:
        """How many threads could work on it at once."""
        if self.rows_together == ALL_ROWS:
            return 1
        if self.rows_together > 1:
            return len(self.rows)
        return sum(len(self.groups(range(row, row + 1))) for row in range(len(self.rows)))

    def is_light(self) -> bool:
        """Whether little but Python's work is left once the bytes have arrived."""
        if self.rows_together < ALL_ROWS:
            return False
        copied = sum([column.copied_bytes() for column in self._columns.values()])
        return copied < len(self.rows) * _LIGHT_BYTES

    def start(self, clip_threads: int) -> None:
        """Take the buffers that the reads did not need."""
        for column in self._columns.values():
            column.start(clip_threads)

    def groups(self, some: range) -> list[list[BatchColumn]]:
        """Each clip is slow enough for a thread of its own. The other fields go with the last."""
        slow = [column for column in self._first if len(some) == 1 and column.is_slow(some.start)]
        groups = [[column] for column in slow[:-1]]
        return [*groups, [column for column in self._first if column not in slow[:-1]]]

    def fill(self, some: range, columns: Sequence[BatchColumn]) -> None:
        for column in columns:
            column.fill(some)

    def finish(self, some: range) -> None:
        rows, columns = self.rows, self._columns
        for column in columns.values():
            if column not in self._first:
                column.fill(some)
        if rows.recipe.transform:
            stopwatch.lap("python")
            for row in some:
                if row not in rows.skips:
                    transform_row(rows, columns, row)
            stopwatch.lap("transform")
        for column in columns.values():
            column.settle(some)
        stopwatch.lap("python")

    def run_alone(self) -> None:
        """All of the decoding, on this thread."""
        self.start(1)
        for row in range(len(self.rows)):
            self.fill(range(row, row + 1), self._first)
            self.finish(range(row, row + 1))

    @property
    def has_failed(self) -> bool:
        return len(self.rows.skips) == len(self.rows)

    def batch(self, planned: BatchTable) -> tuple[dict[str, Any], Usage]:
        """`planned` is the table that the batch was asked for with."""
        rows = self.rows
        rows.close()
        batch = collate(rows, self._columns, planned)
        usage, tokens = measure_usage(rows, self._columns)
        if rows.recipe.tokens:
            batch |= token_keys(tokens, rows.recipe.pack)
        return batch, usage


def _too_large(table: BatchTable, size: int) -> DataError:
    row = int(table.rows["size"].prod(axis=1).argmax())
    return DataError(
        f"{table.describe(row)}, of {tuple(table.rows['size'][row].tolist())}, makes a batch of "
        f"{size:,} bytes; the limit is {MAX_BATCH_BYTES:,}. Set resize, frames or max_tokens, or "
        "lower batch_size or pad_to."
    )
