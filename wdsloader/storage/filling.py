"""Reads parts of files into memory that the caller has chosen, such as the rows of a batch."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from wdsloader import stopwatch
from wdsloader.storage import faults
from wdsloader.storage.local.files import BYTES_PER_TIMEOUT, LocalFiles
from wdsloader.storage.local.read_ahead import Call
from wdsloader.storage.merging import neighbours
from wdsloader.storage.records import ByteRange, Pending
from wdsloader.storage.session import Session
from wdsloader.storage.urls import scheme

# A file's URL, its stored size, and whether it is compressed.
StoredFile = tuple[str, int, bool]
# A file, a start and a stop in it, and the buffers that take those bytes, one after another.
Piece = tuple[StoredFile, int, int, list[memoryview]]
# Is told the numbers of pieces that were just filled, while their bytes are in the CPU's cache.
Arrived = Callable[[range], None]
# The numbers of neighbouring pieces, and one piece that stands for them and the gaps between.
_Run = tuple[range, Piece]

_GAP_BYTES = 16 * 2**10  # Reading past this much costs less than another call.
_RUN_BYTES = 16 * 2**20
_COPIED_WITH_THE_GIL = 2**17
_BATCHES_IN_FLIGHT = 8  # These share `Transfer.connections`.

_gaps = memoryview(bytearray(_GAP_BYTES))  # All threads write here, and none reads.


class Filling:
    """Pieces on their way. A mount is read straight into them, and other sources are copied.

    `arrived` hears of each piece once, on any thread, before `wait` returns for it. It must hold
    no reference to this object, since memory goes back to its pool when the last reference ends.
    """

    def __init__(
        self,
        session: Session,
        fetch: Callable[[Iterable[ByteRange]], list[Pending]],
        pieces: Sequence[Piece],
        arrived: Arrived,
        connections: int,
    ) -> None:
        self._session = session
        self._fetch = fetch  # Its storage would close the session if it were collected.
        self._waits: list[Any] = [None] * len(pieces)  # for each piece, what waits for its run
        self.size = 0
        is_mounted = {
            file: not file[2] and scheme(file[0]) == "file" for file in {one[0] for one in pieces}
        }
        mounted, fetched = list[_Run](), list[_Run]()
        for run in _runs(pieces):
            file, start, stop, _ = run[1]
            self.size += stop - start
            (mounted if is_mounted[file] else fetched).append(run)
        if mounted:
            self._read(mounted, arrived, max(1, connections // _BATCHES_IN_FLIGHT))
        if fetched:
            ranges = [ByteRange(f[0], a, b - a, f[1], f[2]) for _, (f, a, b, _) in fetched]
            for run, pending in zip(fetched, fetch(ranges), strict=True):
                self._note([run], _Copy(run, pending, arrived).wait)

    def _read(self, runs: list[_Run], arrived: Arrived, most_calls: int) -> None:
        files, calls = self._session.files, []
        together = -(-len(runs) // most_calls)
        for first in range(0, len(runs), together):
            own = runs[first : first + together]
            calls.append(_reading(files, own, arrived))
            self._note(own, partial(_wait_for, self._session, os.getpid(), calls[-1]))
        files.calls.submit(calls)

    def _note(self, runs: Sequence[_Run], wait: Callable[[], None]) -> None:
        for numbers, _ in runs:
            self._waits[numbers.start : numbers.stop] = [wait] * len(numbers)

    def wait(self, pieces: Iterable[int]) -> None:
        """Until these are filled, or raise `DataError`. Any thread may call it."""
        for wait in dict.fromkeys(map(self._waits.__getitem__, pieces)):
            wait()


def _runs(pieces: Sequence[Piece]) -> list[_Run]:
    runs = []
    for numbers in neighbours(pieces, _GAP_BYTES, _RUN_BYTES, may_overlap=False):
        file, first, end, _ = pieces[numbers.start]
        buffers: list[memoryview] = []
        for _, start, stop, own in pieces[numbers.start : numbers.stop]:
            if start > end:
                buffers.append(_gaps[: start - end])
            buffers += own
            end = stop
        runs.append((numbers, (file, first, end, buffers)))
    return runs


def _reading(files: LocalFiles, runs: Sequence[_Run], arrived: Arrived) -> Call[None]:
    """One call for several runs. After a transient error it goes on where it was."""
    left, files_read = deque(runs), dict[str, int]()

    def read() -> None:
        while left and (call := own_call()):
            numbers, ((url, size, _), start, stop, buffers) = left[0]
            call.url = url
            files.read_into(url, size, start, stop, buffers)
            arrived(numbers)
            left.popleft()
            files_read[url] = size
            call.progress += 1
        for url, size in files_read.items():  # afterwards, to cover the reads themselves
            files.check_now(url, size)

    longest = max([stop - start for _, (_, start, stop, _) in runs])
    call = Call(runs[0][1][0][0], read, 1 + longest // BYTES_PER_TIMEOUT)
    own_call = weakref.ref(call)
    return call


def _wait_for(session: Session, process: int, call: Call[None]) -> None:
    # A forked child has none of the threads that would finish the read.
    if session.closing.is_set() or process != os.getpid():
        raise faults.closed(call.url)
    began = time.perf_counter()
    session.files.calls.result(call)
    stopwatch.book("waiting", time.perf_counter() - began)


class _Copy:
    """A run that arrives in memory of its own. The first thread to want it copies it."""

    def __init__(self, run: _Run, pending: Pending, arrived: Arrived) -> None:
        self._left: tuple[_Run, Pending] | None = run, pending
        self._arrived, self._lock = arrived, threading.Lock()

    def wait(self) -> None:
        with self._lock:
            if self._left:
                (numbers, piece), pending = self._left
                copy_into(piece[3], pending.result())
                self._arrived(numbers)
                self._left = None


def copy_into(buffers: Iterable[memoryview], data: bytes | memoryview) -> None:
    """Fill them in turn. NumPy copies the large ones, since it lets go of the GIL."""
    rest = memoryview(data)
    for buffer in buffers:
        part, rest = rest[: len(buffer)], rest[len(buffer) :]
        if len(buffer) > _COPIED_WITH_THE_GIL:
            np.frombuffer(buffer, np.uint8)[:] = np.frombuffer(part, np.uint8)
        else:
            buffer[:] = part
