"""Finds the places of keys among many millions, by their hashes."""

import numpy as np

from wdsloader.dataset.format.columns import DROPPED, LIVE

_RANK_BITS = 2
_AT_ONCE = 2**18


class KeyFinder:
    """Of rows that share a key, it finds the first that is live, or else one that was taken down.

    Each row is one uint64: the top bits of its hash, its rank, and its place. Sorting those is
    several times faster than `argsort`, and takes half the memory.
    """

    def __init__(self, hashes: np.ndarray, status: np.ndarray) -> None:
        self._hashes, self._status = hashes, status
        self._place_bits = np.uint64(len(hashes).bit_length())
        self._low_bits = self._place_bits + np.uint64(_RANK_BITS)
        self._place_mask = (np.uint64(1) << self._place_bits) - np.uint64(1)
        self._sorted = np.empty(len(hashes), np.uint64)
        for start in range(0, len(hashes), _AT_ONCE):
            own = slice(start, start + _AT_ONCE)
            rank = (status[own] != LIVE).astype(np.uint64) + (status[own] == DROPPED)
            places = np.arange(start, start + len(rank), dtype=np.uint64)
            self._sorted[own] = self._top(hashes[own]) | rank << self._place_bits | places
        self._sorted.sort()

    def _top(self, hashes: np.ndarray) -> np.ndarray:
        return hashes >> self._low_bits << self._low_bits

    def find(self, hashes: np.ndarray) -> np.ndarray:
        """The place of each, or -1."""
        found = np.full(len(hashes), -1)
        pending = np.flatnonzero(hashes)
        pending = pending[np.argsort(hashes[pending])]  # so that the search stays in the cache
        at = np.searchsorted(self._sorted, self._top(hashes[pending]))
        while len(pending):
            is_inside = at < len(self._sorted)
            pending, at = pending[is_inside], at[is_inside]
            entries, wanted = self._sorted[at], hashes[pending]
            places = (entries & self._place_mask).astype(np.int64)
            is_found = self._hashes[places] == wanted
            found[pending[is_found]] = places[is_found]
            goes_on = ~is_found & (self._top(entries) == self._top(wanted))
            pending, at = pending[goes_on], at[goes_on] + 1
        return found

    def repeated(self) -> int | None:
        """The place of a live row whose key another live row has too."""
        candidates = [np.zeros(0, np.uint64)]
        for start in range(0, len(self._sorted), _AT_ONCE):
            entries = self._sorted[start : start + _AT_ONCE + 1]
            tops = self._top(entries)
            alike = np.flatnonzero(tops[1:] == tops[:-1])
            candidates += [entries[alike], entries[alike + 1]]
        places = np.unique(np.concatenate(candidates) & self._place_mask).astype(np.int64)
        places = places[self._status[places] == LIVE]
        _, firsts, counts = np.unique(self._hashes[places], return_index=True, return_counts=True)
        return next(iter(places[firsts[counts > 1]].tolist()), None)
