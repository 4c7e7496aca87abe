"""Finds the places of keys among many millions, by their hashes."""

import numpy as np

from wdsloader.dataset.format.columns import DROPPED, LIVE

_RANK_BITS = 2
_AT_ONCE = 2**15  # so that each step finds the last one's result in the processor's cache
_STEPS = 4  # through a bucket, before the rest of it is searched


class KeyFinder:
    """Of rows that share a key, it finds the first that is live, or else one that was taken down.

    Each row is one uint64 entry: the top bits of its hash, its rank, and its place. Sorting those
    is several times faster than `argsort`. They take the memory of `hashes`, which is overwritten.
    """

    def __init__(self, hashes: np.ndarray, status: np.ndarray) -> None:
        self._status, self._low_halves = status, hashes.astype(np.uint32)
        place_bits = np.uint64(len(hashes).bit_length())
        self._place_mask = (np.uint64(1) << place_bits) - np.uint64(1)
        self._top_mask = ~((np.uint64(1) << place_bits + np.uint64(_RANK_BITS)) - np.uint64(1))
        self._entries = hashes
        for start in range(0, len(hashes), _AT_ONCE):
            own = slice(start, start + _AT_ONCE)
            rank = (status[own] != LIVE).astype(np.uint64) + (status[own] == DROPPED)
            hashes[own] &= self._top_mask
            hashes[own] |= rank << place_bits | np.arange(start, start + len(rank), dtype=np.uint64)
        self._entries.sort()
        # Hashes are spread evenly, so their first bits say where to look. A binary search in so
        # large an array would miss the cache at most of its steps.
        bucket_bits = max(len(hashes).bit_length() - 1, 1)
        self._bucket_shift = np.uint64(64 - bucket_bits)
        self._bucket_starts = np.zeros(2**bucket_bits + 1, np.min_scalar_type(len(hashes)))
        for start in range(0, len(hashes), _AT_ONCE):
            buckets = self._buckets(self._entries[start : start + _AT_ONCE])
            counts = np.bincount(buckets - buckets[0]).astype(self._bucket_starts.dtype)
            self._bucket_starts[buckets[0] + 1 : buckets[-1] + 2] += counts
        np.cumsum(self._bucket_starts, out=self._bucket_starts, dtype=self._bucket_starts.dtype)

    def _buckets(self, hashes: np.ndarray) -> np.ndarray:
        return (hashes >> self._bucket_shift).view(np.int64)

    def find(self, hashes: np.ndarray) -> np.ndarray:
        """The place of each, or -1."""
        starts = range(0, max(len(hashes), 1), _AT_ONCE)
        return np.concatenate([self._find(hashes[start : start + _AT_ONCE]) for start in starts])

    def _find(self, hashes: np.ndarray) -> np.ndarray:
        found = np.full(len(hashes), -1)
        pending = np.flatnonzero(hashes) if len(self._entries) else found[:0]
        tops = hashes[pending] & self._top_mask
        at = self._first_entries(tops)
        while len(pending):
            entries = self._entries.take(at, mode="clip")
            places = (entries & self._place_mask).view(np.int64)
            is_alike = (entries & self._top_mask == tops) & (at < len(self._entries))
            is_same = self._low_halves.take(places) == hashes[pending].astype(np.uint32)
            found[pending] = np.where(is_alike & is_same, places, -1)
            goes_on = np.flatnonzero(is_alike & ~is_same)
            pending, tops, at = pending[goes_on], tops[goes_on], at[goes_on] + 1
        return found

    def _first_entries(self, tops: np.ndarray) -> np.ndarray:
        """`np.searchsorted`, from the start of each one's bucket."""
        at = self._bucket_starts.take(self._buckets(tops)).astype(np.int64)
        early = np.flatnonzero(self._entries.take(at, mode="clip") < tops)
        for _ in range(_STEPS):
            at[early] += 1
            early = early[self._entries.take(at[early], mode="clip") < tops[early]]
        at[early] = np.searchsorted(self._entries, tops[early])
        return at

    def repeated(self) -> int | None:
        """The place of a live row whose key another live row has too."""
        candidates = [np.zeros(0, np.uint64)]
        for start in range(0, len(self._entries), _AT_ONCE):
            entries = self._entries[start : start + _AT_ONCE + 1]
            alike = np.flatnonzero((entries[1:] ^ entries[:-1]) & self._top_mask == 0)
            candidates += [entries[alike], entries[alike + 1]]
        entries = np.unique(np.concatenate(candidates))
        places = (entries & self._place_mask).view(np.int64)
        is_live = self._status[places] == LIVE
        hashes = (entries & self._top_mask | self._low_halves[places])[is_live]
        _, firsts, counts = np.unique(hashes, return_index=True, return_counts=True)
        return next(iter(places[is_live][firsts[counts > 1]].tolist()), None)
