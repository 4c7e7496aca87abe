"""The data sets under one stage and one set of weights, and what was estimated of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from math import ceil
from typing import Any

import numpy as np

from wdsloader.basics.ragged import ranges
from wdsloader.legacy.states.batching import SMALLEST_WINDOW
from wdsloader.legacy.states.data import OldSet
from wdsloader.legacy.states.stream import OldStream, Slice, StreamStart, integer_shares
from wdsloader.plan.costs import constant_rows
from wdsloader.plan.inputs import PlanOptions, StepSlots
from wdsloader.plan.quotas import mean_rows
from wdsloader.plan.samples import Samples, concatenated, lend_shape

# Measures samples of one version of one data set, on their passes.
OldMeasure = Callable[[int, OldSet, np.ndarray, np.ndarray], Samples]

_SPOT_SAMPLES, _SPOT_PIECES = 2**14, 32  # of the spot check, for all data sets together


class OldMixture:
    """Its estimates decided where the release cut its rounds, so they can't be improved."""

    def __init__(
        self,
        sets: Sequence[OldSet],
        own_options: Sequence[Mapping[str, Any]],
        weights: Sequence[float | None],
        options: PlanOptions,
        measure: OldMeasure,
        origin: StreamStart,
    ) -> None:
        self.sets, self.weights, self.options, self._measure = sets, weights, options, measure
        self.options_of = [options] * len(own_options)
        if options.apart:
            self.options_of = [replace(options, **own) for own in own_options]
        self.shares = integer_shares(sets, weights)
        self.stream = OldStream(sets, self.shares, options, origin)
        self.first_stream = OldStream(sets, self.shares, options, StreamStart(0, 0, {}, {}))
        typical = [int((one.pieces.length**2).sum()) // one.size for one in sets]
        weighted = sum(length * share for length, share in zip(typical, self.shares, strict=True))
        self.window = max(SMALLEST_WINDOW, 64 * weighted // sum(self.shares))

    def round_steps(self, slots: StepSlots, pace: Fraction) -> int:
        """The most steps, of `pace` samples each, that a round had."""
        nodes = Fraction(slots.slots, slots.per_node)
        ample = min(ceil(256 * pace), ceil(2**16 * nodes))
        samples = min(max(ceil(self.window * nodes), ample, ceil(16 * pace)), 2**21)
        return ceil(max(samples, ceil(SMALLEST_WINDOW * nodes)) / pace)

    def measured(self, slices: Sequence[Slice], stream: OldStream | None = None) -> Samples:
        dataset, passes, start, stop = np.array(slices, np.int64).T
        lengths = stop - start
        columns = np.repeat(dataset, lengths), np.repeat(passes, lengths), ranges(start, lengths)
        return self.measured_again(*columns, stream)

    def measured_again(
        self,
        dataset: np.ndarray,
        passes: np.ndarray,
        numbers: np.ndarray,
        stream: OldStream | None = None,
    ) -> Samples:
        parts, positions = [], []
        for number in np.unique(dataset).tolist():
            own = np.flatnonzero(dataset == number)
            # Only the first pass may be of an earlier version.
            is_first = passes[own] == passes[own].min()
            for some in (own[is_first], own[~is_first]):
                if len(some):
                    data = (stream or self.stream).version_in(number, int(passes[some[0]]))
                    parts.append(self._measure(number, data, passes[some], numbers[some]))
                    positions.append(some)
        samples = concatenated(parts).take(np.argsort(np.concatenate(positions)))
        lend_shape(samples)
        return samples

    def _spot_check(self, number: int) -> Samples:
        """Some samples from all over a data set, or all of a small one."""
        data, most = self.sets[number], max(_SPOT_SAMPLES // len(self.sets), 512)
        chosen, lengths = np.arange(len(data.pieces.first)), data.pieces.length
        if data.size > most:
            count = min(len(chosen), max(_SPOT_PIECES // len(self.sets), 2))
            chosen = (2 * np.arange(count) + 1) * len(chosen) // (2 * count)
            lengths = np.minimum(lengths[chosen], most // count)
        spare = data.pieces.length[chosen] - lengths
        skipped = spare * np.arange(len(chosen)) // max(len(chosen) - 1, 1)
        numbers = ranges(data.pieces.first[chosen] + skipped, lengths)
        samples = self._measure(number, data, np.zeros_like(numbers), numbers)
        lend_shape(samples)
        return samples

    @cached_property
    def usable(self) -> list[Fraction]:
        """The share of each data set that resize and frames accept, by the spot check."""
        shares = []
        for number, data in enumerate(self.sets):
            pixels = self._spot_check(number).pixels
            kept = max(int(np.count_nonzero(pixels)), len(pixels) < data.size)
            shares.append(Fraction(kept, len(pixels)))
        return shares

    def draws_unusable(self) -> bool:
        return any(share and own < 1 for share, own in zip(self.shares, self.usable, strict=True))

    def sample_shares(self, skips_unusable: bool) -> list[int]:
        """Without weights, a data set whose unusable samples are passed over had a smaller one."""
        if not skips_unusable or self.weights[0] is not None:
            return self.shares
        pairs = zip(self.shares, self.usable, strict=True)
        shares = [int(share * usable * 2**20) for share, usable in pairs]
        return shares if any(shares) else self.shares

    def typical_rows(self, number: int) -> Fraction:
        """Of a batch of one data set."""
        options = self.options_of[number]
        if self.weights[number] == 0:
            return Fraction(1)
        return Fraction(constant_rows(options) or mean_rows(self._spot_check(number), options))
