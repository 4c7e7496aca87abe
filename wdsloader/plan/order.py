"""The order in which a pass goes through a data set's rows.

It runs over all rows, selected or not, and depends on nothing but their counts and a key. Saved
states point into it, so every step and constant of it is part of their format.
"""

from collections.abc import Iterator

import numpy as np

from wdsloader.basics.ragged import offsets_in_runs, ranges, run_lengths
from wdsloader.geometry.draws import mix
from wdsloader.plan.shuffling import noise, spread, stable_order

_STRATA = 64
_LARGEST_WHOLE_SHARD = 2048
_PIECE_ROWS = 1024
_ROWS_AT_ONCE = 2**17


class Pieces:
    """A data set as the units that are shuffled: whole shards, or slices of big ones.

    A pass takes the pieces in a random order, and each piece's rows in a random order. With a
    `key` of None, both are as stored.
    """

    def __init__(self, rows: np.ndarray) -> None:
        rows = np.asarray(rows, np.int64)
        self.shard_starts = np.append(0, np.cumsum(rows))
        slices = np.where(rows > _LARGEST_WHOLE_SHARD, -(-rows // _PIECE_ROWS), rows > 0)
        self.shard = np.repeat(np.arange(len(rows)), slices)
        part = offsets_in_runs(slices)
        parts = slices[self.shard]
        whole = rows[self.shard]
        first_row = whole * part // parts
        self.start = self.shard_starts[self.shard] + first_row  # its first place
        self.length = whole * (part + 1) // parts - first_row

    def in_shards(self, shards: int) -> int:
        """How many pieces the first shards have."""
        return int(self.shard.searchsorted(shards))

    def piece_of(self, place: np.ndarray) -> np.ndarray:
        return self.start.searchsorted(place, "right") - 1

    def shuffled(self, shards: int, key: int | None) -> np.ndarray:
        """The first shards' pieces, in the order of the pass."""
        count = self.in_shards(shards)
        if key is None or count == 1:
            return np.arange(count)
        return shuffled_pieces(count, key)

    def places_in(self, pieces: np.ndarray, key: int | None) -> np.ndarray:
        """The places of these pieces' rows, in the order of the pass."""
        lengths = self.length[pieces]
        stored = ranges(self.start[pieces], lengths)
        if key is None:
            return stored
        chance = (mix(mix(key, 2), stored.view(np.uint64)) >> 40).view(np.int64)
        return stored[stable_order(np.repeat(np.arange(len(pieces)), lengths) << 24 | chance)]

    def in_groups(self, pieces: np.ndarray) -> Iterator[slice]:
        """Parts of a list of pieces that are small enough to work on together."""
        group = np.cumsum(self.length[pieces]) // _ROWS_AT_ONCE
        start = 0
        if not len(pieces):
            return
        for count in run_lengths(group).tolist():
            yield slice(start, start + count)
            start += count

    def count(self, bits: np.ndarray) -> np.ndarray:
        """How many of each piece's places have their bit set."""
        counts = np.zeros(len(self.start), np.int64)
        for group in self.in_groups(np.arange(len(counts))):
            starts = self.start[group]
            first, stop = int(starts[0]), int(starts[-1] + self.length[group][-1])
            flags = np.unpackbits(bits[first // 8 : stop // 8 + 1])[first % 8 :][: stop - first]
            counts[group] = np.add.reduceat(flags, starts - first, dtype=np.int64)
        return counts

    def bits_of(self, pieces: np.ndarray) -> np.ndarray:
        """A bit for each place, which is set in these pieces."""
        is_among = np.zeros(len(self.start), bool)
        is_among[pieces] = True
        return np.packbits(np.repeat(is_among, self.length))


def shuffled_pieces(count: int, key: int) -> np.ndarray:
    """A random order in which neighbours come from all over the data set.

    Shards are often stored sorted by kind, and each window should still get its share of each.
    """
    if count <= _STRATA:
        return stable_order(noise(count, key, 0))
    stratum = np.arange(count) * _STRATA // count
    order = stable_order(stratum << 32 | noise(count, key, 0))
    return order[stable_order(spread(run_lengths(stratum), noise(count, key, 1)))]


def are_set(bits: np.ndarray, place: np.ndarray) -> np.ndarray:
    """Of bits as `np.packbits` gives them, where the highest of each byte comes first."""
    byte, bit = bits[place >> 3], (place & 7).astype(np.uint8)
    return (byte << bit) >= 128
