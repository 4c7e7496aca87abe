"""Makes `Reads` from a mount, straight into their parts, and learns how fast it answers."""

import operator
import time
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from wdsloader.storage.local import delays
from wdsloader.storage.local.files import BYTES_PER_TIMEOUT, LocalFiles
from wdsloader.storage.local.read_ahead import FileCall
from wdsloader.storage.reads import FileToRead, Parts, Reads, hash_parts

_STEP_BYTES = 2**21  # This much is still in the CPU's cache when it has been read.
_FAST_BYTES_A_SECOND = 2e9  # A read's delay is what it took beyond copying at this rate.


def reading_call(files: LocalFiles, reads: Reads, numbers: Sequence[int]) -> FileCall[bool]:
    """One call for several reads. After a transient error it goes on where it was.

    Its function says whether it has finished: with `while_cached` it stops after two slow reads
    in a row in one folder.
    """
    left = deque(numbers)

    def read(while_cached: bool = False) -> bool:
        while left:
            if not (call := own_call()):
                return False
            url, size, _ = reads.files[left[0]]
            start, stop = reads.starts[left[0]], reads.stops[left[0]]
            views, digests = reads.parts(left[0])
            call.url, began = url, time.perf_counter()
            if stop - start > _STEP_BYTES and while_cached and any(digests):
                _read_in_steps(files, url, size, range(start, stop), (views, digests))
            else:
                files.read_into(url, size, start, stop, views)
                hash_parts(views, digests)
            delay = time.perf_counter() - began - (stop - start) / _FAST_BYTES_A_SECOND
            recent = files.read_delays[url]
            recent.append(delay)
            left.popleft()
            call.progress += 1
            if while_cached and min(delay, recent[-2]) > delays.SLOW_SECONDS:
                files.read_delays.trust_last(url)
                return False
        _check(files, set(map(reads.files.__getitem__, numbers)))  # afterwards, to cover the reads
        return True

    longest = max(
        map(operator.sub, reads.stops, reads.starts)
    )  # of the batch, which is near enough
    call = FileCall(reads.files[numbers[0]][0], read, 1 + longest // BYTES_PER_TIMEOUT)
    call.is_one_of_many = True
    own_call = weakref.ref(call)  # Its memory goes back to the pool when the last reference ends.
    return call


def _check(files: LocalFiles, read: Iterable[FileToRead]) -> None:
    for url, size, _ in read:
        began = time.perf_counter()
        files.check_now(url, size)
        files.check_delays[url].append(time.perf_counter() - began)


def _read_in_steps(files: LocalFiles, url: str, size: int, span: range, parts: Parts) -> None:
    """Hashing what was just read takes half as long. If a step is slow, the rest is one."""
    start, left = span.start, deque(zip(*parts, strict=True))
    step = -(-len(span) // -(-len(span) // _STEP_BYTES))
    try:
        while start < span.stop:
            stop, began = min(start + step, span.stop), time.perf_counter()
            views, digests = _take_front(left, stop - start)
            files.read_into(url, size, start, stop, views)
            if time.perf_counter() - began > delays.SLOW_SECONDS + step / _FAST_BYTES_A_SECOND:
                step = len(span)
            hash_parts(views, digests)
            start = stop
    except Exception:  # It may be tried again.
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
