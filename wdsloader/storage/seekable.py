"""A file object over ranged reads."""

import errno
import io
import os
from collections.abc import Callable
from typing import Any

LEAST_BYTES = 64 * 2**10
MOST_BYTES = 16 * 2**20


class RangedFile(io.RawIOBase):
    """Asks `read(offset, length)` for ever larger blocks while it is read in order."""

    def __init__(self, read: Callable[[int, int], memoryview | bytes], size: int) -> None:
        self._read = read
        self._size = size
        self._position = 0
        self._start = 0
        self._block = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readinto(self, target: Any) -> int:
        if self._position >= self._size:
            return 0
        skip = self._position - self._start
        if not 0 <= skip < len(self._block):
            in_order = 0 <= skip <= len(self._block) + LEAST_BYTES
            ahead = 0
            if in_order:
                ahead = min(2 * len(self._block), MOST_BYTES)
            length = min(max(len(target), LEAST_BYTES, ahead), self._size - self._position)
            self._block = memoryview(self._read(self._position, length))
            self._start, skip = self._position, 0
        data = self._block[skip : skip + len(target)]
        target[: len(data)] = data
        self._position += len(data)
        return len(data)
