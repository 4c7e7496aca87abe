"""Starts `Reads` from any storage, and waits for them."""

import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from wdsloader.basics import stopwatch
from wdsloader.storage import faults
from wdsloader.storage.local import delays
from wdsloader.storage.local.direct_reads import reading_call
from wdsloader.storage.local.read_ahead import FileCall
from wdsloader.storage.reads import FileToRead, Reads
from wdsloader.storage.records import ByteRange, Pending
from wdsloader.storage.session import Session
from wdsloader.storage.urls import scheme

_BATCHES_IN_FLIGHT = 8  # These share `Transfer.connections`.


class Filling:
    """Reads on their way. A mount is read straight into their parts. Other sources are copied.

    Reads from the page cache gain nothing by an early start, and cost more on another thread. So
    they are put off until `read_cached` makes them, or `wait` has them made.
    """

    def __init__(
        self,
        session: Session,
        fetch: Callable[[Iterable[ByteRange]], list[Pending]],
        reads: Reads,
        connections: int,
    ) -> None:
        self._session, self._process = session, os.getpid()
        self._fetch = fetch  # Its storage would close the session if it were collected.
        self._readers: dict[int, Any] = {}  # by read, a `FileCall` or a `_CopiedRead`
        self._finished: set[Any] = set()
        self._put_off: deque[FileCall[bool]] = deque()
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
        urls = [url for url, _, _ in set(map(reads.files.__getitem__, numbers))]
        delay = files.read_delays.worst(urls)
        is_cached = delay < delays.CACHED_SECONDS
        is_cached &= files.check_delays.worst(urls) < delays.SLOW_SECONDS
        most_calls = 1
        if delay > delays.SLOW_SECONDS:
            most_calls = max(1, connections // _BATCHES_IN_FLIGHT)
        together = -(-len(numbers) // most_calls)
        if 1 < together < len(numbers):  # Each call checks its files, so it should have few.
            numbers = sorted(numbers, key=reads.files.__getitem__)
        for first in range(0, len(numbers), together):
            own = numbers[first : first + together]
            calls.append(reading_call(files, reads, own))
            calls[-1].is_cached = is_cached
            self._readers |= dict.fromkeys(own, calls[-1])
        if is_cached:
            self._put_off += calls
        else:
            files.calls.submit(calls)

    def read_cached(self) -> bool:
        """On this thread, which nothing frees if the mount hangs. Says whether all have arrived.

        A `wait` on another thread times out as it always does.
        """
        calls = self._session.files.calls
        for call in self._take_put_off():
            if calls.try_here(call):
                self._finished.add(call)
        return self._finished.issuperset(self._readers.values())

    def _take_put_off(self) -> Iterator[FileCall[bool]]:
        with suppress(IndexError):  # Each goes to one thread only.
            while self._put_off:
                yield self._put_off.popleft()

    def _copy(self, reads: Reads, numbers: list[int]) -> None:
        ranges = []
        for number in numbers:
            (url, size, is_packed), start = reads.files[number], reads.starts[number]
            ranges.append(ByteRange(url, start, reads.stops[number] - start, size, is_packed))
        for number, pending in zip(numbers, self._fetch(ranges), strict=True):
            self._readers[number] = _CopiedRead(reads, number, pending)

    def wait(self, reads: Iterable[int]) -> None:
        """Until these have arrived, or raise `DataError`. Any thread may call it."""
        if self._put_off:
            self._session.files.calls.submit(list(self._take_put_off()))
        for reader in dict.fromkeys(map(self._readers.__getitem__, reads)):
            if reader in self._finished:
                continue
            if isinstance(reader, _CopiedRead):
                reader.wait()
            else:
                self._wait_for(reader)
            self._finished.add(reader)

    def _wait_for(self, call: FileCall[bool]) -> None:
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


class _CopiedRead:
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
