"""One batch on its way: shares its rows out to the threads, and deals with what goes wrong."""

import collections
import itertools
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from wdsloader.basics import stopwatch
from wdsloader.errors import DataError, Skip
from wdsloader.fields.kind import ALL_ROWS, BatchColumn, BatchField
from wdsloader.fields.member_bytes import MemberSource
from wdsloader.fields.table import BatchTable
from wdsloader.plan.inputs import Shape
from wdsloader.runtime.assembly import Assembly
from wdsloader.runtime.buffers import BufferPool, Leases
from wdsloader.runtime.device import DeviceStage
from wdsloader.runtime.occupancy import Usage
from wdsloader.storage import FileChanged

_MOVES = 4  # A purge moves a tar twice.


class TableSource(Protocol):
    """Where a batch's table came from. The data may change while the batch is on its way."""

    def has_takedowns(self, table: BatchTable) -> bool:
        """Whether a sample that the table still shows has been taken down."""

    def table_now(self, changed: FileChanged | None) -> BatchTable:
        """The same rows as they are now. Raises `changed` if no later version explains it."""


class BatchRequest(NamedTuple):
    table: BatchTable
    shape: Shape
    fields: Mapping[str, BatchField]
    source: MemberSource
    table_source: TableSource | None = None
    # Tables of one row, to show if no row decodes. Without any, such a batch is dropped.
    stand_ins: Iterator[BatchTable] | None = None
    tag: Any = None  # comes back with the batch
    gate: int = 0  # No further batch is asked for until this epoch is being taken.


class Outcome(NamedTuple):
    """What became of a batch's rows."""

    samples: collections.Counter[str]  # the valid ones, by data set
    skips: Sequence[tuple[str, Skip]]  # those that failed and were no fillers, with their data set
    fillers: int = 0
    usage: Usage = Usage()
    failed: Mapping[int, Skip] = {}  # by row, also the fillers


class BatchJob:
    """Making one starts its reads. The calls that `start` gives do the rest."""

    outcome: Outcome  # once it has finished

    def __init__(
        self, request: BatchRequest, pool: BufferPool, stage: DeviceStage | None = None
    ) -> None:
        self.request, self._stage = request, stage
        self.leases = Leases(pool)
        self._table = request.table
        self._assembly: Assembly | None = self._assemble(request.table)
        self.row_count, self.cost = len(request.table), pool.cost(self._assembly.sizes)
        self.task_count = self._assembly.task_count()
        self.bytes_read = self._assembly.rows.data.size
        self.held_bytes = max(self.bytes_read, self.leases.held())  # while it waits for its turn
        self.early_blocks = len(self.leases)
        self._unfinished = threading.Lock()  # An Event would cost ten times as much.
        self._unfinished.acquire()
        self._lock = threading.Lock()
        self._errors: dict[int, BaseException] = {}
        self._batch: dict[str, Any] | None = None

    def _assemble(self, table: BatchTable, is_stand_in: bool = False) -> Assembly:
        _, shape, fields, source = self.request[:4]
        return Assembly(table, shape, fields, source, self.leases.array, is_stand_in)

    def read_cached(self) -> bool:
        """On this thread. Says whether the rest is too light to be worth another thread."""
        if not (assembly := self._assembly):  # Other threads were quicker.
            return False
        is_light = assembly.is_light()
        has_arrived = assembly.rows.data.read_cached()
        stopwatch.lap("reading")
        return is_light and has_arrived

    def start(self, clip_threads: int, together: int) -> list[Callable[[], None]]:
        """Take buffers. Each call that it returns has up to `together` rows."""
        assembly, count = self._assembly, self.row_count
        assert assembly
        assembly.start(clip_threads)
        parts = 1
        if assembly.rows_together < ALL_ROWS:
            parts = -(-count // min(together, assembly.rows_together))
        self._open_parts, self._open_calls = parts, {}
        calls: list[Callable[[], None]] = []
        for part in range(parts):
            some = range(part * count // parts, (part + 1) * count // parts)
            groups = assembly.groups(some)
            self._open_calls[some] = len(groups)
            for columns in groups:
                calls.append(partial(self._run, len(calls), some, columns))
        return calls

    def _run(self, number: int, some: range, columns: list[BatchColumn]) -> None:
        """The last call of a range of rows finishes those, and the last range the batch."""
        assert self._assembly
        self._attempt(number, self._assembly.fill, some, columns)
        columns.clear()  # They hold the buffers.
        with self._lock:
            self._open_calls[some] -= 1
            if self._open_calls[some]:
                return
        if not self._errors:
            self._attempt(number, self._assembly.finish, some)
        with self._lock:
            self._open_parts -= 1
            if self._open_parts:
                return
        self._attempt(-1, self._conclude)
        self._assembly = None
        stopwatch.lap("stacking")
        self._unfinished.release()

    def _attempt(self, number: int, step: Callable[..., None], *arguments: Any) -> None:
        try:
            if min(self._errors, default=number) >= number:
                step(*arguments)
        except BaseException as error:
            with self._lock:
                self._errors = {**self._errors, number: error}

    def _conclude(self) -> None:
        assembly, errors, self._errors = self._assembly, self._errors, {}
        assert assembly
        if errors:
            error = errors[min(errors)]
            if not (isinstance(error, FileChanged) and self.request.table_source):
                raise error
            assembly = self._made_again(error)
        self._collect(assembly)

    def _made_again(self, changed: FileChanged | None) -> Assembly:
        assert self.request.table_source
        for _ in range(_MOVES):
            self._table = self.request.table_source.table_now(changed)
            assembly = self._assemble(self._table)
            try:
                assembly.run_alone()
                return assembly
            except FileChanged as error:
                changed = error
        raise changed or RuntimeError

    def _collect(self, assembly: Assembly) -> None:
        rows, usage, batch = assembly.rows, Usage(), None
        self.bytes_read = rows.data.size
        if assembly.has_failed and self.request.stand_ins is not None:
            batch, _ = self._stand_in(self.request.stand_ins, rows.skips[0]).batch(self._table)
        elif not assembly.has_failed:
            batch, usage = assembly.batch(self._table)
        self._batch = self._stage.upload(batch) if batch and self._stage else batch

        datasets = list(map(operator.attrgetter("dataset"), rows.readings))
        counts = (~self._table.rows["filler"]).tolist()
        skips = [(datasets[row], rows.skips[row]) for row in sorted(rows.skips) if counts[row]]
        for row in rows.skips:
            counts[row] = False
        samples = collections.Counter(itertools.compress(datasets, counts))
        self.outcome = Outcome(samples, skips, counts.count(False), usage, rows.skips)

    def _stand_in(self, stand_ins: Iterator[BatchTable], first: Skip) -> Assembly:
        """Another sample in the first row, which the others repeat."""
        for one in stand_ins:
            table = one[np.zeros(self.row_count, np.int64)]
            table.rows["filler"] = True
            for row in range(1, len(table)):
                table.fail(row, first.field, first.cause)
            assembly = self._assemble(table, is_stand_in=True)
            assembly.run_alone()
            if not assembly.has_failed:
                return assembly
        raise DataError(f"{first}. No other sample that was tried decodes either.")

    def fail(self, error: BaseException) -> None:
        self._errors, self._assembly = {0: error}, None
        self._unfinished.release()

    def wait(self, seconds: float) -> bool:
        """Whether it has finished by then."""
        if has_finished := self._unfinished.acquire(timeout=seconds):
            self._unfinished.release()
        return has_finished

    def take(self) -> dict[str, Any] | None:
        """The finished batch, once. The job keeps no hold on its buffers."""
        if self._errors:
            raise self._errors[min(self._errors)]
        table_source = self.request.table_source
        if table_source and table_source.has_takedowns(self._table):  # since it was read ahead
            self._collect(self._made_again(None))
        batch, self._batch = self._batch, None
        return self._stage.finish(batch) if batch and self._stage else batch
