"""Rounds that drew on each data set by itself.

They did if data sets shared no batch or step, if unusable samples were passed over, and if an
interrupted round had left samples waiting.
"""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import numpy as np

from wdsloader.basics.ragged import ranges, run_lengths, run_starts
from wdsloader.errors import DataError
from wdsloader.geometry.draws import mix
from wdsloader.legacy.states.batching import assembled, at_home_slots, completed, cut_windows
from wdsloader.legacy.states.mixture import OldMixture
from wdsloader.legacy.states.rounds import OldRound
from wdsloader.legacy.states.saved import OldState
from wdsloader.plan.batches import Batches, joined
from wdsloader.plan.buckets import in_whole_steps
from wdsloader.plan.costs import constant_rows
from wdsloader.plan.dealing import step_order
from wdsloader.plan.inputs import PlanOptions
from wdsloader.plan.samples import Samples, concatenated, lend_shape
from wdsloader.plan.shares import Shares
from wdsloader.plan.shuffling import noise, spread, stable_order

_SLOWEST_WAIT = 16  # rounds; samples that would have waited longer were left to their next pass
_MOST_UNUSABLE = 2**16  # in a row


class WaitingSamples(NamedTuple):
    """Samples that a round was planned with and did not deliver. The stream goes on at `taken`."""

    samples: Samples | None
    taken: list[int]
    due: int = 0  # of them, those that were in its batches


class _Lane(NamedTuple):
    """The batches of data sets that may share them."""

    samples: Samples
    members: np.ndarray
    rows: np.ndarray
    edges: list[int]
    options: PlanOptions


class DrawnRound:
    """One round that took a quota of each data set. `plan` must match the release bit for bit."""

    def __init__(
        self, mixture: OldMixture, state: OldState, leg: int, waiting: WaitingSamples
    ) -> None:
        self._mixture, self._options, self._stream = mixture, mixture.options, mixture.stream
        self._skips_unusable, self._layout = state.skips_unusable, state.legs[leg].built_for
        self._rounds_before = state.changes + leg
        self._from, self._due, self._slots = waiting.taken, waiting.due, self._layout.slots
        self._key = mix(self._stream.key, state.start, leg) if self._options.shuffle else 0
        self._sets = range(len(mixture.sets))
        self._waiting = self._by_data_set(waiting.samples) if waiting.samples else {}
        self._held = [len(self._waiting[n].place) if n in self._waiting else 0 for n in self._sets]
        self._taken, self._used = list(self._from), [0] * len(self._sets)

    def _by_data_set(self, samples: Samples) -> dict[int, Samples]:
        """Measured under this round's options, and shuffled. Earlier passes come first."""
        is_drawn_on = np.array([weight != 0 for weight in self._mixture.weights])
        samples = samples.take(is_drawn_on[samples.dataset])
        if not len(samples.place):
            return {}
        samples = samples.take(np.lexsort((samples.place, samples.index, samples.dataset)))
        samples = self._usable(self._mixture.measured_again(*samples[:3]))
        chance = noise(len(samples.place), self._key, 3) * self._options.shuffle
        samples = samples.take(np.lexsort((chance, samples.index)))
        return {n: samples.take(samples.dataset == n) for n in np.unique(samples.dataset).tolist()}

    def _usable(self, samples: Samples) -> Samples:
        if self._skips_unusable:
            return samples.take(samples.pixels > 0)
        return samples

    def plan(self) -> OldRound:
        counts, steps = self._counts()
        drawn_on = [n for n in self._sets if counts[n]]
        if self._options.mix == "step":
            parts = [
                self._steps([self._fitted(n, counts[n], steps[n])], steps[n]) for n in drawn_on
            ]
        elif self._options.apart:
            parts = [self._steps([self._lane({n: counts[n]}) for n in drawn_on], 0)]
        else:
            parts = [self._steps([self._lane({n: counts[n] for n in drawn_on})], 0)]
        left = [own.take(slice(self._used[n], None)) for n, own in self._waiting.items()]
        return OldRound(self._interleaved(parts), self._taken, [], left)

    def _counts(self) -> tuple[list[int], list[int]]:
        """The samples to take of each data set, and its steps if their number is fixed."""
        mixture, options, slots = self._mixture, self._options, self._slots
        rows = [mixture.typical_rows(n) for n in self._sets]
        is_constant, by_step = constant_rows(mixture.options_of[0]), options.mix == "step"
        # Shares are dealt in lots: a data set's whole steps, or its batches, or single samples.
        if by_step and options.resampled:
            lots, per_step = [int(own * slots) for own in rows], 1
        elif by_step:
            lots, per_step = [ceil(own) * slots for own in rows], 1
        elif options.apart and is_constant:
            lots, per_step = [int(own) for own in rows], slots
        else:
            lots, per_step = [1] * len(rows), 0
        unfixed = [0] * len(rows)
        if options.resampled:
            amounts = mixture.sample_shares(self._skips_unusable)
            weighs_steps = by_step and mixture.weights[0] is not None
            shares = [amounts[n] << 20 for n in self._sets]
            if not weighs_steps:
                shares = [share // lots[n] for n, share in zip(self._sets, shares, strict=True)]
        else:
            sizes = [one.size * one.repeats for one in mixture.sets]
            amounts = [max(sizes[n] - self._from[n], 0) + self._held[n] for n in self._sets]
            shares = [amounts[n] // lots[n] for n in self._sets]
        total = sum(shares)
        if not per_step and total:
            mean = total / sum(shares[n] / rows[n] for n in self._sets)
            per_step = slots * ceil(mean) if is_constant else ceil(slots * mean)
        rates = [Fraction(shares[n] * lots[n] * per_step, total or 1) for n in self._sets]
        if options.resampled:
            steps = self._steps_of_stream(rates)
        else:
            longest = mixture.round_steps(self._layout, sum(rates) or Fraction(1))
            steps = total // (per_step or 1)
            if steps <= longest:
                return amounts, unfixed
            steps //= -(-steps // longest)
        count = steps * per_step
        if not by_step:
            count += -count % slots
        if options.resampled:
            parts = Shares(shares).parts(self._rounds_before * count, count)
        elif options.shuffle:
            parts = Shares(shares).parts(0, count)
        else:
            parts = Shares(shares).one_after_another(count)
        counts = [parts[n] * lots[n] for n in self._sets]
        if by_step and options.resampled:
            return counts, parts
        return counts, unfixed

    def _steps_of_stream(self, rates: Sequence[Fraction]) -> int:
        """`rates` are each data set's samples a step."""
        mixture, pace = self._mixture, sum(rates, Fraction(0))
        longest = mixture.round_steps(self._layout, pace)
        waits = {n: ceil(self._held[n] / rates[n]) for n in self._waiting if rates[n]}
        waits = {n: wait for n, wait in waits.items() if wait <= _SLOWEST_WAIT * longest}
        self._waiting = {n: self._waiting[n] for n in waits}
        if waits:
            return min(longest, ceil(self._due / pace) or max(waits.values()))
        largest = max(self._sets, key=lambda n: (rates[n] > 0, mixture.sets[n].size, -rates[n]))
        size = mixture.sets[largest].size
        usable = mixture.usable[largest] if self._skips_unusable else 1
        if size * usable / rates[largest] < 2:
            return 8
        steps = ceil((size - self._from[largest] % size) * usable / rates[largest])
        return -(-steps // -(-steps // longest))

    def _draw(self, number: int, count: int) -> list[Samples]:
        """A data set's next samples. Drawing again replaces the last draw."""
        waiting = self._waiting.get(number)
        self._used[number] = used = min(count, self._held[number]) if waiting else 0
        parts = [waiting.take(slice(used))] if waiting else []
        taken, lacking, in_vain = self._from[number], count - used, 0
        span = lacking
        while lacking:
            slices = self._stream.slices_of(number, taken, taken + span)
            samples = self._usable(self._mixture.measured(slices))
            if (found := len(samples.place)) > lacking:
                span = max(span // 2, lacking)
                continue
            parts.append(samples)
            in_vain = 0 if found else in_vain + span
            if in_vain >= min(2 * self._mixture.sets[number].size, _MOST_UNUSABLE):
                raise DataError(f"resize or frames refuses {in_vain:,} samples in a row")
            taken, lacking = taken + span, lacking - found
            span = lacking if found else 2 * span
        self._taken[number] = taken
        return parts

    def _lane(self, counts: dict[int, int]) -> _Lane:
        samples = concatenated([one for n, count in counts.items() for one in self._draw(n, count)])
        lend_shape(samples)
        first = next(iter(counts))
        options = self._mixture.options_of[first]
        runs = run_lengths(samples.index * len(self._sets) + samples.dataset)
        order = stable_order(spread(runs))
        edges = self._layout.edges(len(order), constant_rows(options))
        for low, high in pairwise(edges):
            order[low:high].sort()
        samples = samples.take(order)
        members, rows = cut_windows(samples, edges, options, mix(self._key, first), 0)
        return _Lane(samples, members, rows, edges, options)

    def _fitted(self, number: int, count: int, steps: int) -> _Lane:
        """With fewer samples if they make more than `steps`."""
        lane = self._lane({number: count})
        while steps and len(lane.rows) > steps * self._slots:
            count = count * steps * self._slots // len(lane.rows)
            lane = self._lane({number: count})
        return lane

    def _steps(self, lanes: Sequence[_Lane], steps: int) -> tuple[Batches, Batches | None]:
        """The whole steps that these lanes make together, and those that need fillers."""
        options, slots = self._options, self._slots
        samples = concatenated([lane.samples for lane in lanes])
        full_rows = [constant_rows(one) for one in self._mixture.options_of]
        starts = run_starts(np.array([len(lane.members) for lane in lanes]))
        members = np.concatenate(
            [at + lane.members for at, lane in zip(starts, lanes, strict=True)]
        )
        rows = np.concatenate([lane.rows for lane in lanes])
        if not full_rows[0]:
            wanted = (steps or -(-len(rows) // slots)) * slots
            limits = lanes[0].options if len(lanes) == 1 else replace(options, bucket=False)
            members, rows = in_whole_steps(samples.tokens, members, rows, wanted, slots, limits)
        nodes = np.arange(self._layout.nodes)
        window = np.concatenate([np.repeat(nodes, np.diff(lane.edges)) for lane in lanes])
        middle = members[run_starts(rows) + rows // 2]
        dataset = samples.dataset[middle]
        crops = np.array([one.one_template for one in self._mixture.options_of])
        batches = assembled(samples, (members, rows), window[middle], crops[dataset])
        short = rows < np.array([own or 0 for own in full_rows])[dataset]
        order = step_order(batches.cost(options), batches.node, short, slots, options, self._key)
        batches = at_home_slots(batches.take(order), self._layout, self._layout)
        whole = int((~short).sum()) // slots * slots
        if whole == len(batches):
            return batches, None
        last = completed(batches.take(slice(whole, None)), slots, full_rows)
        return batches.take(slice(whole)), last

    def _interleaved(self, parts: Sequence[tuple[Batches, Batches | None]]) -> Batches:
        slots = self._slots
        lengths = np.array([len(whole) // slots for whole, _ in parts])
        turns = np.arange(lengths.sum())
        if self._options.shuffle or self._options.resampled:
            turns = stable_order(spread(lengths, noise(len(turns), self._key, 4)))
        order = ranges(turns * slots, np.full(len(turns), slots))
        whole = joined([whole for whole, _ in parts]).take(order)
        return joined([whole, *(last for _, last in parts if last)])
