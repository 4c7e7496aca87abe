"""Planning a round: each data set's quota, its first undelivered samples, batches, and steps."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from wdsloader.basics.ragged import ranges, run_starts
from wdsloader.geometry.draws import mix
from wdsloader.plan.batches import Batches, assemble, filled, joined
from wdsloader.plan.buckets import in_whole_steps
from wdsloader.plan.dealing import rank_order, step_order
from wdsloader.plan.inputs import StepSlots
from wdsloader.plan.position import LossMean, RoundStart, Schedule
from wdsloader.plan.progress import PASS
from wdsloader.plan.quotas import Mixture, Quotas
from wdsloader.plan.samples import Samples, concatenated, lend_shape
from wdsloader.plan.shuffling import noise, spread, stable_order
from wdsloader.plan.spans import Spans
from wdsloader.plan.windows import Windows

_STEPS_OF_LOSS_MEAN = 256  # A stream's shorter rounds share their mean with those before.
_STEPS_OF_TINY_PASSES = 8  # Passes that hardly fill a step are planned together.
_FEWEST_STEPS_OF_STEP_MIX = 128
_FEWEST_STEPS_TO_ESTIMATE = 16


class Round(NamedTuple):
    """Whole steps of all ranks. Rank r takes `accumulate` successive batches of each."""

    start: RoundStart
    schedule: Schedule
    batches: Batches
    accumulate: int
    ends_epoch: bool  # of a finite one


def plan_round(mixture: Mixture, start: RoundStart, accumulate: int) -> Round:
    """A pure function of its arguments."""
    options, slots = mixture.options, start.slots
    if start.micro:  # The round only finishes that step, so it plans as if steps were so short.
        turns = accumulate - start.micro
        per_node = -(-slots.per_node * turns // accumulate)
        slots = StepSlots(slots.slots // accumulate * turns, per_node)
        accumulate = turns

    maker = _RoundMaker(mixture, start, slots)
    ends_epoch = False
    if not options.resampled:
        batches, dealt, ends_epoch = maker.of_epoch()
    elif options.mix == "step":
        batches, dealt = maker.of_stream_by_step()
    else:
        batches, dealt = maker.of_stream()
    start = replace(start, progress=tuple(queue.progress for queue in maker.queues))

    steps = len(batches) // slots.slots
    mean = LossMean(batches.loss_units(options) / len(batches), steps)
    if options.resampled:
        mean = _blended(mean, start.mean)
    if start.micro and steps > 1:
        batches = batches.take(slice(slots.slots))
        steps, dealt, ends_epoch = 1, dealt // steps, False

    batches = batches.take(rank_order(batches.node, slots, accumulate))
    turn = _turns(batches, slots.slots, accumulate)
    by_set = _by_data_set(batches.samples, len(mixture.sets))
    if options.resampled:
        _pass_over_unusable(batches.samples, turn)
        _report_drawn(mixture, start, by_set)
    schedule = Schedule(tuple(Spans.of(own.index) for own in by_set), turn, steps, dealt, mean)
    return Round(start, schedule, batches, accumulate, ends_epoch)


def _by_data_set(samples: Samples, count: int) -> list[Samples]:
    edges = samples.dataset.searchsorted(np.arange(count + 1)).tolist()
    return [samples.take(slice(low, high)) for low, high in pairwise(edges)]


def _report_drawn(mixture: Mixture, start: RoundStart, by_set: Sequence[Samples]) -> None:
    for data, progress, drawn in zip(mixture.sets, start.progress, by_set, strict=True):
        unusable = drawn.take(np.flatnonzero(drawn.pixels == 0))
        passes = progress.pass_number + unusable.index // PASS
        data.report_drawn(len(drawn.place), unusable.place, passes, mixture.stage)


def _blended(own: LossMean, before: LossMean) -> LossMean:
    borrowed = min(before.steps, max(_STEPS_OF_LOSS_MEAN - own.steps, 0))
    if not borrowed:
        return own
    steps = own.steps + borrowed
    return LossMean((own.units * own.steps + before.units * borrowed) / steps, steps)


def _turns(batches: Batches, slots: int, accumulate: int) -> np.ndarray:
    """The turn of each sample. One that waits for a later round has a turn past all."""
    slot = np.arange(len(batches))
    never = len(batches) // slots * accumulate
    turn = np.full(len(batches.samples.index), never, np.min_scalar_type(never))
    turn_of_batch = slot // slots * accumulate + slot % accumulate
    turn[batches.real_members()] = np.repeat(turn_of_batch, batches.real)
    return turn


def _pass_over_unusable(samples: Samples, turn: np.ndarray) -> None:
    """Each has its turn with the next usable sample, which its queue always gives with it."""
    if not samples.pixels.all():
        unusable = np.flatnonzero(samples.pixels == 0)
        usable = np.flatnonzero(samples.pixels)
        turn[unusable] = turn[usable[usable.searchsorted(unusable)]]


class _RoundMaker:
    """A round in the making. Its tables of samples are by data set, and then in order."""

    def __init__(self, mixture: Mixture, start: RoundStart, slots: StepSlots) -> None:
        self._mixture, self._options, self._slots = mixture, mixture.options, slots
        self._dealt = start.dealt
        self.queues = mixture.queues(start)
        self._key = 0
        if self._options.shuffle:
            self._key = mix(self._options.seed, self.queues[0].progress.pass_number, start.dealt)

    def of_epoch(self) -> tuple[Batches, int, bool]:
        """Takes the same part of what each data set has left. The last round takes it all."""
        left = [queue.left_of_epoch() for queue in self.queues]
        quotas = self._mixture.of_epoch(left, self._slots)
        steps = quotas.shares.total // quotas.per_step
        longest = self._mixture.longest_round(quotas, self._slots)
        is_last = steps <= longest
        if is_last:
            dealt, counts = quotas.shares.total, dict(enumerate(left))
        else:
            rounds = -(-steps // longest)
            dealt = steps // rounds * quotas.per_step
            counts = quotas.counts(0, dealt)
            if not self._options.shuffle:
                counts = quotas.samples_of(quotas.shares.one_after_another(dealt))
        counts = {number: count for number, count in counts.items() if count}
        if self._options.mix != "step":
            return self._steps(counts, self._key), dealt, is_last
        parts = [self._steps({n: count}, mix(self._key, n)) for n, count in counts.items()]
        return self._interleaved(parts), dealt, is_last

    def _interleaved(self, parts: Sequence[Batches]) -> Batches:
        """The parts' steps, each spread over the round. Steps with fillers come last."""
        batches, slots = joined(parts), self._slots.slots
        lengths = np.array([len(part) // slots for part in parts])
        order = np.arange(lengths.sum())
        if self._options.shuffle:
            order = stable_order(spread(lengths, noise(len(order), self._key, 4)))
        has_fillers = np.asarray((batches.real < batches.rows).reshape(-1, slots).any(axis=1))
        return self._in_order(batches, order[stable_order(has_fillers[order].astype(np.int64))])

    def _in_order(self, batches: Batches, steps: np.ndarray) -> Batches:
        slots = self._slots.slots
        return batches.take(ranges(steps * slots, np.full(len(steps), slots)))

    def of_stream(self) -> tuple[Batches, int]:
        """Ends with a pass over the largest data set, so that those passes don't overlap."""
        quotas = self._mixture.of_stream(self._slots)
        most = self._mixture.longest_round(quotas, self._slots) * quotas.per_step
        dealt = self._to_end_of_pass(quotas, self._dealt, most)
        if dealt > most:
            rounds = -(-dealt // most)
            dealt //= rounds
            dealt -= dealt % quotas.per_step
        return self._without_fillers(quotas, self._dealt, dealt, self._key)

    def of_stream_by_step(self) -> tuple[Batches, int]:
        """The shares name each step's data set, which gives a step of a stream of its own."""
        quotas = self._mixture.of_stream(self._slots)
        steps = max(_FEWEST_STEPS_OF_STEP_MIX, quotas.units_of_pass)
        steps = min(steps, self._mixture.longest_round(quotas, self._slots))
        owners = [quotas.shares.owner(self._dealt + step) for step in range(steps)]
        parts = []
        for number, wanted in sorted(Counter(owners).items()):
            parts += self._own_steps(number, wanted)
        order = np.empty(steps, np.int64)
        order[stable_order(np.array(owners))] = np.arange(steps)
        return self._in_order(joined(parts), order), steps

    def _own_steps(self, number: int, steps: int) -> list[Batches]:
        quotas = self._mixture.of_one(number, self._slots)
        slots = self._slots.slots
        parts: list[Batches] = []
        while steps:
            most = steps
            if not self._mixture.has_constant_rows:  # The steps that are over wait for a round.
                most = max(steps + 1, _FEWEST_STEPS_TO_ESTIMATE)
            most *= quotas.per_step
            count = min(most, self._to_end_of_pass(quotas, 0, most))
            part, _ = self._without_fillers(quotas, 0, count, mix(self._key, number, len(parts)))
            parts.append(part.take(slice(steps * slots)))
            steps -= len(parts[-1]) // slots
        return parts

    def _to_end_of_pass(self, quotas: Quotas, first: int, most: int) -> int:
        """The units to deal, from `first` on. Where rows are constant, they make whole steps."""
        if quotas.units_of_pass < 2 * quotas.per_step:
            return _STEPS_OF_TINY_PASSES * quotas.per_step

        def samples_in(units: int) -> int:
            return quotas.samples_for(quotas.largest, first, units)

        left = self.queues[quotas.largest].left_of_pass(exact_up_to=samples_in(2 * most))
        candidates = range(min(2 * quotas.units_of_pass, 2**62))
        units = bisect_right(candidates, left, key=samples_in) - 1
        # What is too little for a step makes one with the start of the next pass.
        if self._mixture.has_constant_rows:
            return max(units - units % quotas.per_step, quotas.per_step)
        return max(units, self._slots.slots)

    def _without_fillers(
        self, quotas: Quotas, first: int, dealt: int, key: int
    ) -> tuple[Batches, int]:
        """Steps of these units' samples, or of fewer if those are too few to fill every slot."""
        batches = self._steps(quotas.counts(first, dealt), key)
        if not self._mixture.has_constant_rows and not batches.real.all():
            by_set = _by_data_set(batches.samples, len(self.queues))
            for queue, own in zip(self.queues, by_set, strict=True):
                if len(own.index):
                    queue.put_back(own)
            dealt -= dealt % self._slots.slots
            batches = self._steps(quotas.counts(first, dealt), key)
        return batches, dealt

    def _steps(self, counts: Mapping[int, int], key: int) -> Batches:
        """Whole steps of the next samples of some data sets, in the order of their delivery."""
        mixture, options, slots = self._mixture, self._options, self._slots
        parts = [self.queues[number].take(count) for number, count in counts.items()]
        samples = concatenated(parts)
        lengths = [len(samples.index)]  # of the stretches that are batched by themselves
        if options.apart:
            lengths = [len(part.index) for part in parts]
        del parts
        node = np.zeros(len(samples.index), np.int32)
        cuts = []
        for number, first, length in zip(counts, run_starts(np.array(lengths)), lengths):  # noqa: B905
            own = samples.take(slice(first, first + length))
            if options.resampled:
                chosen = first + np.flatnonzero(own.pixels)
            else:
                chosen = first + np.arange(length)
                lend_shape(own)
            limits = mixture.options_of(number)
            windows = Windows(samples, mixture.pieces, limits, slots, mix(key, number))
            cuts.append(windows.batched(chosen, node))
        members, rows = map(np.concatenate, zip(*cuts, strict=True))

        if not mixture.has_constant_rows:
            if len(cuts) > 1:  # Their batches may be halved, but not dealt afresh.
                limits = replace(options, bucket=False)
            wanted = len(rows) + -len(rows) % slots.slots
            members, rows = in_whole_steps(
                samples.tokens, members, rows, wanted, slots.slots, limits
            )
        middle = members[run_starts(rows) + rows // 2]
        batches = assemble(samples, members, rows, node[middle].astype(np.int64))
        short = rows < mixture.full_rows[samples.dataset[middle]]
        order = step_order(batches.cost(options), batches.node, short, slots.slots, options, key)
        return filled(batches.take(order), slots.slots, mixture.full_rows)
