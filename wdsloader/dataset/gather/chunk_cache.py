"""The parts of indexes that a loader has at hand."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

CHUNK_ROWS = 1024  # about what the plan reads of a large shard at one time
_KEPT_ROWS = 200_000  # about 60 MB
_ROWS_OF_OVERHEAD = 20  # what a chunk costs even when it is empty
_KEPT_CHUNKS = 192  # however many rows: more than a window of the plan reads at once


class Chunk(NamedTuple):
    """All that a gather gives of some successive rows, with an entry for each turn of each row."""

    entries: np.ndarray  # for each row, its first entry. Rows that are not chosen share entry 0.
    numbers: np.ndarray  # (entries, n) of int64, which hold records
    objects: np.ndarray  # (entries, n)
    faults: dict[int, tuple[str, str]]  # by entry, the field and cause of an unusable one


class ChunkCache:
    """The most recently used chunks, within one budget for all data sets.

    Each step on the dict is atomic, so threads need no lock, and a fork can't inherit a held one.
    """

    def __init__(self, datasets: int = 1) -> None:
        self.datasets = datasets
        self._chunks: OrderedDict[Hashable, Chunk] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkCache, (self.datasets,)

    def get(self, keys: list[Hashable]) -> list[Chunk | None]:
        chunks = self._chunks
        found = list(map(chunks.get, keys))
        chunks.update({key: one for key in keys if (one := chunks.pop(key, None))})
        return found

    def add(self, chunks: dict[Hashable, Chunk]) -> None:
        self._chunks.update(chunks)
        rows = sum(len(kept.numbers) + _ROWS_OF_OVERHEAD for kept in list(self._chunks.values()))
        while rows > _KEPT_ROWS and len(self._chunks) > _KEPT_CHUNKS + 6 * self.datasets:
            rows -= len(self._chunks.popitem(last=False)[1].numbers) + _ROWS_OF_OVERHEAD
