"""Reads parts of files into memory that the caller has chosen, such as the rows of a batch."""

import operator
import os
import statistics
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from wdsloader import stopwatch
from wdsloader.solo import BRIEF_BYTES, solo
from wdsloader.storage import faults
from wdsloader.storage.local.files import BYTES_PER_TIMEOUT, LocalFiles
from wdsloader.storage.local.read_ahead import FileCall
from wdsloader.storage.records import ByteRange, Pending
from wdsloader.storage.session import Session
from wdsloader.storage.urls import scheme

# A file's URL, its stored size, and whether it is compressed.
FileToRead = tuple[str, int, bool]
# Is told a read's number and its parts, while their bytes are still in the CPU's cache.
Arrived = Callable[[int, list[memoryview]], None]

_COPIED_WITH_THE_GIL = 2**17
_BATCHES_IN_FLIGHT = 8  # These share `Transfer.connections`.
# A mount is slow if each read of a call took this much longer than copying its bytes would.
_SLOW_SECONDS, _FAST_BYTES_A_SECOND = 0.0005, 2e9
_CACHED_SECONDS = 0.0001  # If most took no longer than this, they came from the page cache.


class Reads(NamedTuple):
    """Ranges of files, each of which fills some parts of buffers, one after another.

    They are columns of plain numbers: an object for each part would wait through several batches,
    and so bring on the garbage collector's full passes.
    """

    files: Sequence[FileToRead]
    starts: Sequence[int]
    stops: Sequence[int]
    edges: Sequence[int]  # Read n has the parts from `edges[n]` to `edges[n + 1]`.
    buffers: Sequence[memoryview]  # Part p is `buffers[p][firsts[p] : lasts[p]]`.
    firsts: Sequence[int]
    lasts: Sequence[int]

    @classmethod
    def of_spans(cls, file: FileToRead, spans: Sequence[tuple[int, memoryview]]) -> "Reads":
        """From where each starts in the file, and the memory that it fills."""
        starts, views = [start for start, _ in spans], [view for _, view in spans]
        sizes, count = list(map(len, views)), len(spans)
        stops = list(map(operator.add, starts, sizes))
        return cls([file] * count, starts, stops, range(count + 1), views, [0] * count, sizes)

    def parts(self, reads: Iterable[int]) -> list[list[memoryview]]:
        """Those of each of these reads."""
        found: list[list[Any]] = []
        for read in reads:
            own = slice(self.edges[read], self.edges[read + 1])
            bounds = map(slice, self.firsts[own], self.lasts[own])
            found.append(list(map(operator.getitem, self.buffers[own], bounds)))
        return found


class Filling:
    """Reads on their way. A mount is read straight into their parts, and other sources are copied.

    `arrived` hears of each read once, on any thread, before `wait` returns for it. It must hold no
    reference to this object, since memory goes back to its pool when the last reference ends.
    """

    def __init__(
        self,
        session: Session,
        fetch: Callable[[Iterable[ByteRange]], list[Pending]],
        reads: Reads,
        arrived: Arrived,
        connections: int,
    ) -> None:
        self._session, self._process = session, os.getpid()
        self._fetch = fetch  # Its storage would close the session if it were collected.
        self._readers: dict[int, Any] = {}  # by read, a `FileCall` or a `_Copy`
        self._finished: set[Any] = set()
        self.size = sum(reads.stops) - sum(reads.starts)
        elsewhere = {file for file in set(reads.files) if file[2] or scheme(file[0]) != "file"}
        if mounted := [n for n, file in enumerate(reads.files) if file not in elsewhere]:
            self._read(reads, mounted, arrived, connections)
        if elsewhere:
            self._copy(
                reads, [n for n, file in enumerate(reads.files) if file in elsewhere], arrived
            )

    def _read(self, reads: Reads, numbers: list[int], arrived: Arrived, connections: int) -> None:
        """One call makes all reads of a fast disk. Those of a slow mount must overlap."""
        files, calls = self._session.files, []
        most_calls = max(1, connections // _BATCHES_IN_FLIGHT) if files.is_slow else 1
        together = -(-len(numbers) // most_calls)
        for first in range(0, len(numbers), together):
            own = numbers[first : first + together]
            calls.append(_reading(files, reads, own, arrived))
            self._readers |= dict.fromkeys(own, calls[-1])
        files.calls.submit(calls)

    def _copy(self, reads: Reads, numbers: list[int], arrived: Arrived) -> None:
        ranges = []
        for number in numbers:
            (url, size, is_packed), start = reads.files[number], reads.starts[number]
            ranges.append(ByteRange(url, start, reads.stops[number] - start, size, is_packed))
        for number, pending in zip(numbers, self._fetch(ranges), strict=True):
            self._readers[number] = _Copy(reads, number, pending, arrived)

    def wait(self, reads: Iterable[int]) -> None:
        """Until these have arrived, or raise `DataError`. Any thread may call it."""
        for reader in dict.fromkeys(map(self._readers.__getitem__, reads)):
            if reader in self._finished:
                continue
            if isinstance(reader, _Copy):
                reader.wait()
            else:
                self._wait_for(reader)
            self._finished.add(reader)

    def _wait_for(self, call: FileCall[None]) -> None:
        # A forked child has none of the threads that would finish the read.
        if self._session.closing.is_set() or self._process != os.getpid():
            raise faults.closed(call.url)
        began = time.perf_counter()
        self._session.files.calls.result(call)
        stopwatch.book("waiting", time.perf_counter() - began)


def _reading(
    files: LocalFiles, reads: Reads, numbers: list[int], arrived: Arrived
) -> FileCall[None]:
    """One call for several reads. After a transient error it goes on where it was."""
    left = deque(numbers)
    longest = max(map(operator.sub, reads.stops, reads.starts))

    def read() -> None:
        delays = []
        is_brief = files.calls.is_cached and longest < BRIEF_BYTES
        with solo() if is_brief else nullcontext():
            for parts in reads.parts(left):
                if not (call := own_call()):
                    return
                number = left[0]
                url, size, _ = reads.files[number]
                start, stop = reads.starts[number], reads.stops[number]
                call.url, began = url, time.perf_counter()
                files.read_into(url, size, start, stop, parts)
                delays.append(time.perf_counter() - began - (stop - start) / _FAST_BYTES_A_SECOND)
                arrived(left.popleft(), parts)
                call.progress += 1
            for url, size, _ in set(map(reads.files.__getitem__, numbers)):
                files.check_now(url, size)  # afterwards, to cover the reads themselves
        if delays:
            files.is_slow = min(delays) > _SLOW_SECONDS
            files.calls.is_cached = statistics.median_low(delays) < _CACHED_SECONDS

    call = FileCall(reads.files[numbers[0]][0], read, 1 + longest // BYTES_PER_TIMEOUT)
    call.is_one_of_many = True
    own_call = weakref.ref(call)
    return call


class _Copy:
    """A read that arrives in memory of its own. The first thread to want it copies it."""

    def __init__(self, reads: Reads, number: int, pending: Pending, arrived: Arrived) -> None:
        self._reads, self._number, self._arrived = reads, number, arrived
        self._pending: Pending | None = pending
        self._lock = threading.Lock()

    def wait(self) -> None:
        with self._lock:
            if self._pending:
                (parts,) = self._reads.parts([self._number])
                copy_into(parts, self._pending.result())
                self._arrived(self._number, parts)
                self._pending = None


def copy_into(buffers: Iterable[memoryview], data: bytes | memoryview) -> None:
    """Fill them in turn. NumPy copies the large ones, since it lets go of the GIL."""
    rest = memoryview(data)
    for buffer in buffers:
        part, rest = rest[: len(buffer)], rest[len(buffer) :]
        if len(buffer) > _COPIED_WITH_THE_GIL:
            np.frombuffer(buffer, np.uint8)[:] = np.frombuffer(part, np.uint8)
        else:
            buffer[:] = part
