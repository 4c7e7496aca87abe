"""The order of samples before any batching. A place in it was a count of samples."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from wdsloader.geometry.draws import mix
from wdsloader.legacy.states.data import OldSet
from wdsloader.plan.inputs import PlanOptions
from wdsloader.plan.order import shuffled_pieces
from wdsloader.plan.shares import Shares

# Sixteenths of a piece, in an order whose every prefix is spread over the piece.
_BLOCKS = (0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15)


class Slice(NamedTuple):
    """Successive samples of a data set, on one pass."""

    dataset: int
    pass_number: int
    start: int
    stop: int


class StreamStart(NamedTuple):
    """Where the data sets stood when the mix or their versions last changed, and how often."""

    epoch: int
    changes: int
    carried: Mapping[int, tuple[int, int]]  # by data set: the key of its order, and samples taken
    unfinished: Mapping[int, tuple[OldSet, int]]  # the earlier version of a pass, and its end


def integer_shares(sets: Sequence[OldSet], weights: Sequence[float | None]) -> list[int]:
    if weights[0] is None:
        return [one.size * one.repeats for one in sets]
    exact = [Fraction(float(weight or 0)) for weight in weights]
    return [max(round(weight / sum(exact) * 2**40), 1) if weight else 0 for weight in exact]


class OldStream:
    """Passes over each data set, mixed by share. Unless resampled, it ends after `length`."""

    def __init__(
        self,
        sets: Sequence[OldSet],
        shares: Sequence[int],
        options: PlanOptions,
        origin: StreamStart,
    ) -> None:
        self._sets, self._options, self._unfinished = sets, options, origin.unfinished
        self._first_pass = origin.epoch
        if options.resampled:
            self._first_pass = origin.epoch % 2**31 * 2**32 if options.is_endless else 0
        self.key = mix(options.seed, self._first_pass, origin.changes) if options.shuffle else 0
        numbers = range(len(sets))
        starts = [origin.carried.get(n, (n + 1000 * origin.changes, 0)) for n in numbers]
        self._order_keys, self._offsets = zip(*starts, strict=True)
        if not options.resampled:
            shares = [max(sets[n].size * sets[n].repeats - self._offsets[n], 0) for n in numbers]
        self._shares = Shares(shares)
        self.length = None if options.resampled else sum(shares)
        self._largest = max(numbers, key=lambda n: (shares[n] > 0, sets[n].size, -shares[n]))
        self._orders: dict[int, tuple[int, np.ndarray, np.ndarray]] = {}

    @property
    def pass_length(self) -> Fraction:
        """How much of the stream holds one pass over the largest data set."""
        share = Fraction(self._shares.shares[self._largest], self._shares.total)
        return self._sets[self._largest].size / share

    def passes_around(self, at: int, passes: int) -> tuple[int, int]:
        """The ends of the group of `passes` passes over the largest data set that holds `at`."""
        if self.length is not None:
            return 0, self.length
        size = self._sets[self._largest].size
        before = self.pass_length * (self._offsets[self._largest] % size) / size
        period = self.pass_length * passes
        start = (at + before) // period * period - before
        return max(0, -(-start // 1)), -(-(start + period) // 1)

    def taken(self, at: int) -> list[int]:
        """How many samples each data set has given by `at`."""
        is_mixed = self._options.shuffle or self._options.resampled
        counts = self._shares.parts(0, at) if is_mixed else self._shares.one_after_another(at)
        return [offset + count for offset, count in zip(self._offsets, counts, strict=True)]

    def slices(self, edges: Sequence[int]) -> list[Slice]:
        """The samples of the windows between `edges`: by window, then data set, then pass."""
        found: list[Slice] = []
        for starts, stops in pairwise(map(self.taken, edges)):
            for dataset, (start, stop) in enumerate(zip(starts, stops, strict=True)):
                found += self.slices_of(dataset, start, stop)
        return found

    def slices_of(self, dataset: int, start: int, stop: int) -> list[Slice]:
        """One data set's samples, counted as `taken` counts them."""
        found: list[Slice] = []
        while start < stop:
            number, first = self.pass_at(dataset, start)
            last = min(self.version_in(dataset, number).size, first + stop - start)
            found += self._in_pass(dataset, number, first, last)
            start += last - first
        return found

    def first_pass(self, dataset: int) -> int:
        """The number of the epoch's or the stream's first pass."""
        if self._options.resampled:
            return self._first_pass
        return self._first_pass * self._sets[dataset].repeats

    def pass_at(self, dataset: int, taken: int) -> tuple[int, int]:
        """The pass that a data set's next sample is of, and the samples taken of that."""
        size = self._sets[dataset].size
        number, first = divmod(taken, size)
        earlier, until = self._unfinished.get(dataset, (None, 0))
        if earlier and taken < until:
            number, first = until // size - 1, earlier.size - (until - taken)
        return self.first_pass(dataset) + number, first

    def version_in(self, dataset: int, pass_number: int) -> OldSet:
        present = self._sets[dataset]
        earlier, until = self._unfinished.get(dataset, (present, 0))
        is_unfinished = pass_number - self.first_pass(dataset) < until // present.size
        return earlier if is_unfinished else present

    def _in_pass(self, dataset: int, pass_number: int, first: int, last: int) -> Iterator[Slice]:
        data, shuffle = self.version_in(dataset, pass_number), self._options.shuffle
        if last - first == data.size or not shuffle:
            yield Slice(dataset, pass_number, first, last)
            return
        key, pieces = mix(self._options.seed, self._order_keys[dataset], pass_number), data.pieces
        known = self._orders.get(dataset)
        if known is None or known[0] != pass_number:
            order = shuffled_pieces(len(pieces.first), key)
            known = self._orders[dataset] = pass_number, order, np.cumsum(pieces.length[order])
        _, order, ends = known
        for at in range(ends.searchsorted(first, "right"), ends.searchsorted(last) + 1):
            piece = order[at]
            offset, length = int(pieces.first[piece]), int(pieces.length[piece])
            begins = int(ends[at]) - length
            parts = [(max(first - begins, 0), min(last - begins, length))]
            if parts[0] != (0, length):
                parts = _scattered(*parts[0], length, mix(key, piece))
            for start, stop in parts:
                yield Slice(dataset, pass_number, offset + start, offset + stop)


def _scattered(start: int, stop: int, length: int, key: int) -> list[tuple[int, int]]:
    """Rows for part of a piece, from all over it, so that its stored order doesn't show."""
    parts, passed = [], 0
    for block in _BLOCKS:
        block = (block + key) % 16
        low, high = length * block // 16, length * (block + 1) // 16
        first, last = max(low, low + start - passed), min(high, low + stop - passed)
        if first < last:
            parts.append((first, last))
        passed += high - low
    return parts
