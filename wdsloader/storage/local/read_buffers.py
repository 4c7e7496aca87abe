"""Memory for large reads. Fresh memory would cost more in page faults than the read itself."""

import weakref
from collections import deque
from contextlib import suppress

import numpy as np

LEAST_BYTES = 2**17  # malloc reuses smaller blocks by itself


class ReadBuffers:
    """A buffer is used again once nothing refers to its bytes. Threads may share it."""

    def __init__(self) -> None:
        self._free: deque[np.ndarray] = deque()

    def clear(self) -> None:
        self._free = deque()  # those in use go back to the old one, and end with it

    def take(self, length: int) -> memoryview:
        if length < LEAST_BYTES:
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
