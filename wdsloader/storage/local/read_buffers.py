"""Memory for large reads. Fresh memory would cost more in page faults than the read itself."""

import os
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

_LEAST_BYTES = 2**17  # malloc reuses smaller blocks by itself
_MOST_BUFFERS = 1024  # in one system call


class ReadBuffers:
    """A buffer is used again once nothing refers to its bytes. Threads may share it."""

    def __init__(self) -> None:
        self._free: deque[np.ndarray] = deque()

    def clear(self) -> None:
        self._free = deque()  # those in use go back to the old one, and end with it

    def take(self, length: int) -> memoryview:
        if length < _LEAST_BYTES:
            return memoryview(bytearray(length))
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


def read_into(descriptor: int, start: int, stop: int, buffers: Sequence[memoryview]) -> int:
    """Fill them in turn, and count the bytes. Short only at the end of the file."""
    left, at = list(buffers), start
    while at < stop and (count := os.preadv(descriptor, left[:_MOST_BUFFERS], at)):
        at += count
        while at < stop and count >= len(left[0]):
            count -= len(left.pop(0))
        if at < stop:
            left[0] = left[0][count:]
    return at - start
