"""Reads of files into memory that the caller has chosen, such as the rows of a batch."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

# A file's URL, its stored size, and whether it is compressed.
FileToRead = tuple[str, int, bool]
# Memory to fill, and for each piece the hash that takes in its bytes.
Parts = tuple[list[memoryview], Sequence[xxhash.xxh3_64 | None]]

_COPIED_WITH_THE_GIL = 2**17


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

    def parts(self, read: int) -> Parts:
        own = slice(self.edges[read], self.edges[read + 1])
        bounds = map(slice, self.firsts[own], self.lasts[own])
        views: list[Any] = list(map(operator.getitem, self.buffers[own], bounds))
        return views, self.digests[own]

    def copy(self, read: int, data: bytes | memoryview) -> None:
        """Serve a read from memory."""
        views, digests = self.parts(read)
        copy_into(views, data)
        hash_parts(views, digests)


def hash_parts(views: list[memoryview], digests: Sequence[xxhash.xxh3_64 | None]) -> None:
    for view, digest in zip(views, digests, strict=True):
        if digest:
            digest.update(view)


def copy_into(buffers: Iterable[memoryview], data: bytes | memoryview) -> None:
    """Fill them in turn. NumPy copies the large ones, since it lets go of the GIL."""
    rest = memoryview(data)
    for buffer in buffers:
        part, rest = rest[: len(buffer)], rest[len(buffer) :]
        if len(buffer) > _COPIED_WITH_THE_GIL:
            np.frombuffer(buffer, np.uint8)[:] = np.frombuffer(part, np.uint8)
        else:
            buffer[:] = part
