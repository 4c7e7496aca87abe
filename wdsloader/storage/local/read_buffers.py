"""Memory for large reads. Fresh memory would cost more in page faults than the read itself."""

import os
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

LEAST_BYTES = 2**17  # malloc reuses smaller blocks by itself
_MOST_BUFFERS = 1024  # in one system call


class ReadBuffers:
    """A buffer is used again once nothing refers to its bytes. Threads may share it."""

    def __init__(self) -> None:
        self._free: deque[np.ndarray] = deque()

    def read_at(self, descriptor: int, offset: int, length: int) -> memoryview:
        """Short only at the end of the file."""
        target = self._take(length)
        return target[: read_into(descriptor, offset, [target])].toreadonly()

    def clear(self) -> None:
        self._free = deque()  # those in use go back to the old one, and end with it

    def _take(self, length: int) -> memoryview:
        # One that doesn't fit is dropped, so there are never more than were in use at once.
        buffer = np.empty(0, np.uint8)
        with suppress(IndexError):
            buffer = self._free.pop()
        if not length <= len(buffer) <= 4 * length:
            buffer = np.empty(2 * length, np.uint8)  # Sizes vary, and untouched pages cost nothing.
        # Not a slice: NumPy lets a view of a slice refer to the whole, and the slice would end.
        used = np.frombuffer(buffer.data, np.uint8, length)
        weakref.finalize(used, self._free.append, buffer).atexit = False
        return used.data


def read_into(descriptor: int, offset: int, buffers: Sequence[memoryview]) -> int:
    """Fill them in turn, and count the bytes. Short only at the end of the file."""
    left, done = list(buffers), 0
    while left and (count := os.preadv(descriptor, left[:_MOST_BUFFERS], offset + done)):
        done += count
        while left and count >= len(left[0]):
            count -= len(left.pop(0))
        if count:
            left[0] = left[0][count:]
    return done
