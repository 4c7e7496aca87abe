"""Recycled memory for batches. Faulting in fresh pages costs more than filling them."""

import bisect
import collections
import contextlib
import math
import mmap
import operator
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

_SMALLEST_POOLED = 2**16  # malloc serves smaller arrays from memory that it already has
_MOST_WASTE = 3  # a block serves requests down to a third of its size
_SIZE = operator.attrgetter("size")


class Block:
    """Memory of this process alone."""

    def __init__(self, size: int) -> None:
        self.size, self.returned_at = size, 0.0
        self.memory = self._allocate()

    @staticmethod
    def rounded(size: int) -> int:
        """Up by at most a sixteenth, so that batches of nearly one size share their blocks."""
        step = max(mmap.PAGESIZE, 1 << (size.bit_length() - 5))
        return -(-size // step) * step

    def _allocate(self) -> memoryview:
        memory = mmap.mmap(-1, self.size, access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):  # Linux only
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memoryview(memory)

    def is_lent(self) -> bool:
        """Whether another process still reads it."""
        return False


class BufferPool:
    """Lends arrays, and takes a block back when no array, tensor or view refers to it any more.

    While it `is_awaited`, `on_release` is called then: on any thread, and inside the garbage
    collector too.
    """

    def __init__(self, budget: int, block: type[Block] = Block) -> None:
        self.is_awaited = False
        self.on_release: Callable[[], None] = lambda: None
        self._budget, self._block, self._lock = budget, block, threading.Lock()
        self._free: list[Block] = []  # by size
        self._returned: collections.deque[Block] = collections.deque()
        self._total = 0

    def lease(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An uninitialised array."""
        count = math.prod(shape)
        size = count * dtype.itemsize
        if size < _SMALLEST_POOLED:
            return np.empty(shape, dtype)
        with self._lock:
            block = self._take(size)
        # Every view of this array, and every tensor made from one, keeps it alive.
        owner = np.frombuffer(block.memory, dtype, count)
        weakref.finalize(owner, _give_back, weakref.ref(self), block).atexit = False
        return owner.reshape(shape)

    def cost(self, sizes: Iterable[int]) -> int:
        """The memory that arrays of these sizes take."""
        return sum([self._block.rounded(n) if n >= _SMALLEST_POOLED else n for n in sizes])

    def _idle_block(self, size: int) -> Block | None:
        """Takes the smallest that suits, and of those the last that was used."""
        for at in range(bisect.bisect_left(self._free, size, key=_SIZE), len(self._free)):
            if self._free[at].size > _MOST_WASTE * size:
                break
            if not self._free[at].is_lent():
                return self._free.pop(at)
        return None

    def _take(self, size: int) -> Block:
        while self._returned:
            bisect.insort_left(self._free, self._returned.popleft(), key=_SIZE)
        best = self._idle_block(size)
        if best is None:
            fresh = self._block.rounded(size)
            self._trim(self._budget - fresh)
            self._total += fresh
            return self._block(fresh)
        if self._total > self._budget:
            idle = sum([block.size for block in self._free if not block.is_lent()])
            if idle > self._budget:
                self._trim(self._budget)
        return best

    def _trim(self, limit: int) -> None:
        """Drop idle blocks, the longest idle first."""
        by_age = sorted(self._free, key=operator.attrgetter("returned_at"))
        lent = [block for block in by_age if block.is_lent()]
        # A consumer that keeps its batches would otherwise leave us a descriptor for each.
        for block in [b for b in by_age if b not in lent] + lent[:-64]:
            if self._total > limit or block in lent:
                self._free.remove(block)
                self._total -= block.size


def _give_back(pool_ref: "weakref.ref[BufferPool]", block: Block) -> None:
    if pool := pool_ref():
        block.returned_at = time.monotonic()
        pool._returned.append(block)
        if pool.is_awaited:
            pool.on_release()


class Leases:
    """The arrays that one batch has taken from a pool. It keeps none of them alive."""

    def __init__(self, pool: BufferPool) -> None:
        self._pool = pool
        self._blocks: list[tuple[weakref.ref[Any], int]] = []

    def __len__(self) -> int:
        return len(self._blocks)

    def array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Uninitialised."""
        array = self._pool.lease(shape, dtype)
        if array.base is not None:
            self._blocks.append((weakref.ref(array.base), self._pool.cost([array.nbytes])))
        return array

    def held(self) -> int:
        """The memory of those that are still in use."""
        return sum([size for owner, size in self._blocks if owner() is not None])
