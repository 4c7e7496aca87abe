"""Reads parts of files into memory that the caller has chosen, such as the rows of a batch."""

import functools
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
import xxhash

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

_COPIED_WITH_THE_GIL = 2**17
_STEP_BYTES = 2**21  # This much is still in the CPU's cache when it has been read.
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
    # For each part, the hash that takes in its bytes while they are still in the CPU's cache.
    digests: Sequence[xxhash.xxh3_64 | None]

    @classmethod
    def of_spans(cls, file: FileToRead, spans: Sequence[tuple[int, memoryview]]) -> "Reads":
        """From where each starts in the file, and the memory that it fills."""
        starts, views = [start for start, _ in spans], [view for _, view in spans]
        sizes, count = list(map(len, views)), len(spans)
        stops = list(map(operator.add, starts, sizes))
        parts = views, [0] * count, sizes, [None] * count
        return cls([file] * count, starts, stops, range(count + 1), *parts)

    def parts(self, read: int) -> "Parts":
        own = slice(self.edges[read], self.edges[read + 1])
        bounds = map(slice, self.firsts[own], self.lasts[own])
        views: list[Any] = list(map(operator.getitem, self.buffers[own], bounds))
        return views, self.digests[own]

    def copy(self, read: int, data: bytes | memoryview) -> None:
        """Serve a read from memory."""
        views, digests = self.parts(read)
        copy_into(views, data)
        _hash(views, digests)


Parts = tuple[list[memoryview], Sequence[xxhash.xxh3_64 | None]]


def _hash(views: list[memoryview], digests: Sequence[xxhash.xxh3_64 | None]) -> None:
    for view, digest in zip(views, digests, strict=True):
        if digest:
            digest.update(view)


class Filling:
    """Reads on their way. A mount is read straight into their parts. Other sources are copied."""

    def __init__(
        self,
        session: Session,
        fetch: Callable[[Iterable[ByteRange]], list[Pending]],
        reads: Reads,
        connections: int,
    ) -> None:
        self._session, self._process = session, os.getpid()
        self._fetch = fetch  # Its storage would close the session if it were collected.
        self._readers: dict[int, Any] = {}  # by read, a `FileCall` or a `_Copy`
        self._finished: set[Any] = set()
        self.size = sum(reads.stops) - sum(reads.starts)
        numbers: Sequence[int] = range(len(reads.files))
        if elsewhere := set(filter(_is_elsewhere, set(reads.files))):
            self._copy(reads, [n for n in numbers if reads.files[n] in elsewhere])
            numbers = [n for n in numbers if reads.files[n] not in elsewhere]
        if numbers:
            self._read(reads, numbers, connections)

    def _read(self, reads: Reads, numbers: Sequence[int], connections: int) -> None:
        """One call makes all reads of a fast disk. Those of a slow mount must overlap."""
        files, calls = self._session.files, []
        most_calls = max(1, connections // _BATCHES_IN_FLIGHT) if files.is_slow else 1
        together = -(-len(numbers) // most_calls)
        for first in range(0, len(numbers), together):
            own = numbers[first : first + together]
            calls.append(_reading(files, reads, own))
            self._readers |= dict.fromkeys(own, calls[-1])
        files.calls.submit(calls)

    def _copy(self, reads: Reads, numbers: list[int]) -> None:
        ranges = []
        for number in numbers:
            (url, size, is_packed), start = reads.files[number], reads.starts[number]
            ranges.append(ByteRange(url, start, reads.stops[number] - start, size, is_packed))
        for number, pending in zip(numbers, self._fetch(ranges), strict=True):
            self._readers[number] = _Copy(reads, number, pending)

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


@functools.lru_cache(4096)
def _is_elsewhere(file: FileToRead) -> bool:
    url, _, is_packed = file
    return is_packed or scheme(url) != "file"


def _reading(files: LocalFiles, reads: Reads, numbers: Sequence[int]) -> FileCall[None]:
    """One call for several reads. After a transient error it goes on where it was."""
    left = deque(numbers)
    longest = max(map(operator.sub, reads.stops, reads.starts))

    def read() -> None:
        delays = []
        is_brief = files.calls.is_cached and longest < BRIEF_BYTES
        with solo() if is_brief else nullcontext():
            while left:
                if not (call := own_call()):
                    return
                url, size, _ = reads.files[left[0]]
                start, stop = reads.starts[left[0]], reads.stops[left[0]]
                views, digests = reads.parts(left[0])
                call.url, began = url, time.perf_counter()
                if stop - start > _STEP_BYTES and files.calls.is_cached and any(digests):
                    _read_in_steps(files, url, size, range(start, stop), (views, digests))
                else:
                    files.read_into(url, size, start, stop, views)
                    _hash(views, digests)
                delays.append(time.perf_counter() - began - (stop - start) / _FAST_BYTES_A_SECOND)
                left.popleft()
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


def _read_in_steps(files: LocalFiles, url: str, size: int, span: range, parts: Parts) -> None:
    """Hashing what was just read takes half as long. If a step is slow, the rest is one."""
    start, left = span.start, deque(zip(*parts, strict=True))
    step = -(-len(span) // -(-len(span) // _STEP_BYTES))
    try:
        while start < span.stop:
            stop, began = min(start + step, span.stop), time.perf_counter()
            views, digests = _take_front(left, stop - start)
            files.read_into(url, size, start, stop, views)
            if time.perf_counter() - began > _SLOW_SECONDS + step / _FAST_BYTES_A_SECOND:
                step = len(span)
            _hash(views, digests)
            start = stop
    except OSError:  # It may be tried again.
        for digest in filter(None, parts[1]):
            digest.reset()
        raise


def _take_front(left: deque[tuple[memoryview, Any]], size: int) -> Parts:
    views, digests = [], []
    while size:
        view, digest = left.popleft()
        if len(view) > size:
            left.appendleft((view[size:], digest))
            view = view[:size]
        views.append(view)
        digests.append(digest)
        size -= len(view)
    return views, digests


class _Copy:
    """A read that arrives in memory of its own. The first thread to want it copies it."""

    def __init__(self, reads: Reads, number: int, pending: Pending) -> None:
        self._reads, self._number = reads, number
        self._pending: Pending | None = pending
        self._lock = threading.Lock()

    def wait(self) -> None:
        with self._lock:
            if self._pending:
                self._reads.copy(self._number, self._pending.result())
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
