"""Rounds that were a stretch of the stream."""

from fractions import Fraction
from functools import cached_property
from math import ceil, floor
from typing import NamedTuple

import numpy as np

from wdsloader.basics.ragged import ranges, run_starts
from wdsloader.geometry.draws import mix
from wdsloader.legacy.states.batching import (
    assembled,
    at_home_slots,
    completed,
    cut_window,
    cut_windows,
    window_order,
)
from wdsloader.legacy.states.mixture import OldMixture
from wdsloader.legacy.states.saved import Leg
from wdsloader.legacy.states.stream import OldStream
from wdsloader.plan.batches import Batches, joined
from wdsloader.plan.buckets import in_whole_steps
from wdsloader.plan.costs import constant_rows
from wdsloader.plan.dealing import step_order
from wdsloader.plan.inputs import StepSlots
from wdsloader.plan.quotas import mean_rows
from wdsloader.plan.samples import Samples, concatenated, lend_shape
from wdsloader.plan.shuffling import noise, stable_order

_MOST_CLUSTER_CHANGES = 8  # After so many within a round, its order stayed.


class OldRound(NamedTuple):
    batches: Batches  # in whole steps; `node` is a slot
    taken: list[int]  # of each data set's samples, by its end
    delivered: list[Samples]  # by earlier clusters
    waiting: list[Samples]  # for the next round


class _Bounds:
    """Cuts each pass of a stream into equal rounds of whole steps, of `pace` samples each."""

    def __init__(
        self, mixture: OldMixture, stream: OldStream, slots: StepSlots, pace: Fraction
    ) -> None:
        self._stream, self._pace = stream, pace
        self._steps = mixture.round_steps(slots, pace)
        steps_per_pass = stream.pass_length / pace
        self._passes = 1 if steps_per_pass >= 2 else ceil(8 / steps_per_pass)

    def step_at(self, sample: int) -> int:
        return ceil(sample / self._pace)

    def sample_at(self, step: int) -> int:
        return floor(step * self._pace)

    def _around(self, step: int) -> tuple[int, int]:
        """The first step of the round that holds `step`, and of the round after it."""
        ends = self._stream.passes_around(self.sample_at(step), self._passes)
        first, last = map(self.step_at, ends)
        steps = last - first
        rounds = -(-steps // self._steps)
        index = ((step - first + 1) * rounds - 1) // steps
        return first + index * steps // rounds, first + (index + 1) * steps // rounds

    def stop(self, start: int) -> int:
        """Where the round from `start` ends: after whole steps, or else with its pass."""
        end = self._stream.passes_around(start, self._passes)[1]
        step, last = self.step_at(start), self.step_at(end)
        if step >= last:
            return end
        first, following = self._around(step)
        if following < last and 2 * step > first + following:
            following = self._around(following)[1]
        if following >= last:
            return end
        return start + self.sample_at(following) - self.sample_at(step)


class StretchRound:
    """One round that took the next stretch. `plan` must match the release bit for bit."""

    def __init__(self, mixture: OldMixture, leg: Leg, start: int) -> None:
        self._mixture, self._options, self._stream = mixture, mixture.options, mixture.stream
        self._leg, self._start, self._rows = leg, start, constant_rows(mixture.options)
        # Epochs were found by arithmetic, so such a round had its number of steps fixed.
        self._is_paced = self._rows is None and self._options.batches_per_epoch is not None

    def plan(self) -> OldRound:
        leg, slots = self._leg, self._leg.dealt_to.slots
        batches, stop = self._batches()
        delivered = []
        for earlier_slots, taken in leg.earlier:
            batches = self._in_steps(batches, earlier_slots)
            delivered.append(batches.take(slice(taken)).contents())
            batches = batches.take(slice(taken, None))
        if len(leg.earlier) < _MOST_CLUSTER_CHANGES:
            batches = self._in_steps(batches, slots)
        batches = at_home_slots(batches, leg.built_for, leg.dealt_to)
        whole = int((batches.rows >= (self._rows or 0)).sum()) // slots * slots
        if whole < len(batches):
            last, stop = self._last_step(batches.take(slice(whole, None)), stop)
            batches = joined([batches.take(slice(whole)), last])
        return OldRound(batches, self._stream.taken(stop), delivered, [])

    def _in_steps(self, batches: Batches, slots: int) -> Batches:
        options, short = self._options, batches.rows < (self._rows or 0)
        key = mix(self._stream.key, self._start) if options.shuffle else 0
        cost = batches.cost(options)
        return batches.take(step_order(cost, batches.node, short, slots, options, key))

    def _batches(self) -> tuple[Batches, int]:
        """The round's batches, and where it ends."""
        options, start, slots = self._options, self._start, self._leg.built_for.slots
        pace = self._paced_step() if self._is_paced else self._mean_rows * slots
        bounds = _Bounds(self._mixture, self._stream, self._leg.built_for, pace)
        stop = bounds.stop(start)
        if self._is_paced:
            stop = bounds.sample_at(max(bounds.step_at(stop), bounds.step_at(start) + 1))
        samples, edges, members, rows = self._cut(self._stream, start, stop)
        if self._rows is None:
            wanted = len(rows) + -len(rows) % slots
            if self._is_paced:
                wanted = (bounds.step_at(stop) - bounds.step_at(start)) * slots
            if len(rows) > wanted:
                kept = np.sort(stable_order(noise(len(rows), self._stream.key, start))[:wanted])
                members, rows = members[ranges(run_starts(rows)[kept], rows[kept])], rows[kept]
            members, rows = in_whole_steps(samples.tokens, members, rows, wanted, slots, options)
        window = np.searchsorted(edges, members[run_starts(rows) + rows // 2], "right") - 1
        return assembled(samples, (members, rows), window, options.one_template), stop

    def _cut(
        self, stream: OldStream, start: int, stop: int
    ) -> tuple[Samples, list[int], np.ndarray, np.ndarray]:
        edges = self._leg.built_for.edges(stop - start, self._rows)
        samples = self._mixture.measured(stream.slices([start + edge for edge in edges]), stream)
        return samples, edges, *cut_windows(samples, edges, self._options, stream.key, start)

    def _last_step(self, left: Batches, stop: int) -> tuple[Batches, int]:
        """A step of the batches left over, with the stream's next samples or else fillers."""
        options, stream, slots = self._options, self._stream, self._leg.dealt_to.slots
        samples, rows, home = left.contents(), left.rows, np.repeat(left.node, left.rows)
        members = np.arange(len(home))
        lacking = slots * self._rows - len(home) if self._rows else slots - len(left)
        if stream.length is not None:
            lacking = min(lacking, stream.length - stop)
        if lacking:
            key = mix(stream.key, stop)
            more = self._mixture.measured(stream.slices([stop, stop + lacking]))
            samples = concatenated([samples, more.take(window_order(more, options, key))])
            home = np.pad(home, (0, lacking), constant_values=slots - 1)
            if self._rows:
                lend_shape(samples)
                members, rows = cut_window(samples, options, key)
            else:
                members, rows = np.arange(len(home)), np.pad(rows, (0, lacking), constant_values=1)
        home = home[members[run_starts(rows)]]
        step = assembled(samples, (members, rows), home, options.one_template)
        return completed(step, slots, [self._rows] * len(self._mixture.sets)), stop + lacking

    @cached_property
    def _mean_rows(self) -> Fraction:
        """Exact if constant, and otherwise judged by the stream's first window."""
        if self._rows:
            return Fraction(self._rows)
        mixture, stream = self._mixture, self._mixture.first_stream
        count = min(mixture.window, sum(one.size for one in mixture.sets))
        return mean_rows(mixture.measured(stream.slices([0, count]), stream), self._options)

    def _paced_step(self) -> Fraction:
        """Samples a step, judged by the first round, with 2% to spare."""
        stream, slots = self._mixture.first_stream, self._leg.built_for
        stop = _Bounds(self._mixture, stream, slots, self._mean_rows * slots.slots).stop(0)
        batches = len(self._cut(stream, 0, stop)[-1])
        steps = -(-(batches + batches // 50) // slots.slots)
        return max(Fraction(stop, steps), Fraction(slots.slots))
