"""Recycled memory for batches. Faulting in fresh pages costs more than filling them."""

import collections
import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

ArraySpec = tuple[tuple[int, ...], np.dtype]

_SMALLEST_POOLED = 2**16  # malloc serves smaller arrays from memory that it already has
_MOST_WASTE = 3  # a block serves requests down to a third of its size


class Block:
    """Memory of this process alone."""

    def __init__(self, size: int) -> None:
        self.size = size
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

    `on_release` may run on any thread, inside the garbage collector.
    """

    def __init__(self, budget: int, block: type[Block] = Block) -> None:
        self.on_release: Callable[[], None] = lambda: None
        self._budget, self._block, self._lock = budget, block, threading.Lock()
        self._free: list[Block] = []
        self._returned: collections.deque[Block] = collections.deque()
        self._total = 0

    def lease(self, specs: Sequence[ArraySpec]) -> list[np.ndarray]:
        """Uninitialised arrays."""
        with self._lock:
            return self._lease(specs)

    def cost(self, sizes: Iterable[int]) -> int:
        """The memory that arrays of these sizes take."""
        return sum(self._block.rounded(n) if n >= _SMALLEST_POOLED else n for n in sizes)

    def _lease(self, specs: Sequence[ArraySpec]) -> list[np.ndarray]:
        while self._returned:
            self._free.append(self._returned.popleft())
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in specs]
        blocks = [self._reuse(size) if size >= _SMALLEST_POOLED else None for size in sizes]
        fresh = sum(
            self._block.rounded(size)
            for size, block in zip(sizes, blocks, strict=True)
            if block is None and size >= _SMALLEST_POOLED
        )
        idle = (block.size for block in self._free if not block.is_lent())
        if fresh or (self._total > self._budget and sum(idle) > self._budget):
            self._trim(self._budget - fresh)
        self._total += fresh
        return [
            self._lend(block or self._block(self._block.rounded(size)), *spec)
            if size >= _SMALLEST_POOLED
            else np.empty(*spec)
            for spec, size, block in zip(specs, sizes, blocks, strict=True)
        ]

    def _reuse(self, size: int) -> Block | None:
        fitting = [
            b for b in self._free if size <= b.size <= _MOST_WASTE * size and not b.is_lent()
        ]
        best = min(reversed(fitting), key=lambda block: block.size, default=None)
        if best:
            self._free.remove(best)
        return best

    def _trim(self, limit: int) -> None:
        """Drop idle blocks, the longest idle first."""
        lent = [block for block in self._free if block.is_lent()]
        # A consumer that keeps its batches would otherwise leave us a descriptor for each.
        for block in [b for b in self._free if b not in lent] + lent[:-64]:
            if self._total > limit or block in lent:
                self._free.remove(block)
                self._total -= block.size

    def _lend(self, block: Block, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        # Every view of this array, and every tensor made from one, keeps it alive.
        owner = np.frombuffer(block.memory, dtype, math.prod(shape))
        weakref.finalize(owner, _give_back, weakref.ref(self), block).atexit = False
        return owner.reshape(shape)


def _give_back(pool_ref: "weakref.ref[BufferPool]", block: Block) -> None:
    if pool := pool_ref():
        pool._returned.append(block)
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
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST_POOLED:
            return np.empty(shape, dtype)
        (array,) = self._pool.lease([(shape, dtype)])
        self._blocks.append((weakref.ref(array.base), self._pool.cost([size])))
        return array

    def held(self) -> int:
        """The memory of those that are still in use."""
        return sum([size for owner, size in self._blocks if owner() is not None])
