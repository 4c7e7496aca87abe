"""How many samples a round takes of each data set."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from math import ceil
from typing import NamedTuple

import numpy as np

from wdsloader.plan import windows
from wdsloader.plan.costs import capacity, constant_rows
from wdsloader.plan.inputs import PlanOptions, PlanSet, StepSlots
from wdsloader.plan.order import are_set
from wdsloader.plan.position import RoundStart
from wdsloader.plan.queue import Queue
from wdsloader.plan.samples import Samples, measured
from wdsloader.plan.shares import Shares

_PIECES_PER_WINDOW = 64
_LARGEST_ROUND = 2**21
# A round has a few uneven steps, where classes of cost meet. Many even ones must outweigh them.
_AMPLE_STEPS, _AMPLE_WINDOW = 256, 2**16
_FEWEST_STEPS = 16
_PIECES_TO_ESTIMATE = 32  # of all data sets together


class Quotas(NamedTuple):
    """Data sets are dealt *units* by their shares.

    A unit is one sample, unless a batch or a step must be of one data set. Then it is that.
    """

    shares: Shares
    unit_sizes: Sequence[int]  # the samples in a unit of each data set
    per_step: int  # units; an estimate where batches vary in rows
    largest: int = 0  # in a stream: the largest data set that is drawn on
    units_of_pass: int = 0  # over that one

    def samples_for(self, number: int, first: int, units: int) -> int:
        own = self.shares.part(first + units, number) - self.shares.part(first, number)
        return own * self.unit_sizes[number]

    def counts(self, first: int, units: int) -> dict[int, int]:
        """The samples of each data set that has any in these units."""
        return self.samples_of(self.shares.parts(first, units))

    def samples_of(self, parts: Sequence[int]) -> dict[int, int]:
        return {number: own * self.unit_sizes[number] for number, own in enumerate(parts) if own}


class Mixture:
    """The data sets under the options and weights of one stage.

    A round asks it for each set's `queues`, for the `Quotas` to take of them, and for the
    `longest_round`. No answer depends on the rank, or on what was asked before.
    """

    def __init__(self, sets: Sequence[PlanSet], options: PlanOptions, stage: int) -> None:
        self.sets = sets
        self.options = options.in_stage(stage)
        self.stage = stage
        self.pieces = [data.pieces for data in sets]
        changed = options.weights_in_stage(stage)
        self._weights = [changed.get(data.name, data.weight) for data in sets]
        self._numbers = range(len(sets))
        constant = [constant_rows(self.options_of(number)) for number in self._numbers]
        self.has_constant_rows = all(constant)
        self.full_rows = np.array([rows or 1 for rows in constant])
        self._of_stream: dict[StepSlots, Quotas] = {}

    def options_of(self, number: int) -> PlanOptions:
        own = self.sets[number].options
        if own and self.options.apart:
            return replace(self.options, **own)
        return self.options

    def queues(self, start: RoundStart) -> list[Queue]:
        return [
            Queue(number, data, start.progress[number], self.options, self.stage)
            for number, data in enumerate(self.sets)
        ]

    @cached_property
    def _typical_pieces(self) -> list[int]:
        """For each data set, the samples in the piece of a random sample."""
        return [int((data.counts**2).sum()) // max(data.size, 1) for data in self.sets]

    @cached_property
    def typical_rows(self) -> list[Fraction]:
        """Of a batch of each data set: exact if constant, and else judged by a few pieces."""
        if self.has_constant_rows:
            return [Fraction(rows) for rows in self.full_rows.tolist()]
        return [self._estimated_rows(number) for number in self._numbers]

    def _estimated_rows(self, number: int) -> Fraction:
        if self._weights[number] == 0:  # It need not fit the options.
            return Fraction(1)
        data, options = self.sets[number], self.options_of(number)
        pieces = np.flatnonzero(data.counts)
        count = min(len(pieces), max(_PIECES_TO_ESTIMATE // len(self.sets), 2))
        evenly_spread = (2 * np.arange(count) + 1) * len(pieces) // (2 * count)
        place = data.pieces.places_in(pieces[evenly_spread], None)
        place = place[are_set(data.selected, place)]
        table = data.measure(place, np.zeros_like(place), self.stage)
        samples = measured(number, place, place, table, options)
        return mean_rows(samples.take(samples.pixels > 0), options)

    def _unit_sizes(
        self, amounts: Sequence[int | Fraction], slots: StepSlots
    ) -> tuple[list[int], int]:
        """The samples in a unit of each data set, and the units in a step."""
        rows = self.typical_rows
        if self.options.mix == "step":
            return [round(own) * slots.slots for own in rows], 1
        if self.options.apart and self.has_constant_rows:
            return [int(own) for own in rows], slots.slots
        batches = sum(amount / own for amount, own in zip(amounts, rows, strict=True))
        mean = Fraction(sum(amounts)) / batches
        return [1] * len(rows), round(mean) * slots.slots

    def of_epoch(self, left: Sequence[int], slots: StepSlots) -> Quotas:
        """Shares of the whole units that are `left` of a finite epoch."""
        unit_sizes, per_step = self._unit_sizes(left, slots)
        shares = Shares([count // size for count, size in zip(left, unit_sizes, strict=True)])
        return Quotas(shares, unit_sizes, per_step)

    def of_stream(self, slots: StepSlots) -> Quotas:
        """Weights are shares of the samples, or under mix="step" of the steps."""
        if slots not in self._of_stream:
            is_weighted = self._weights[0] is not None
            amounts = [Fraction(data.size * data.repeats) for data in self.sets]
            if is_weighted:
                amounts = [Fraction(weight or 0) for weight in self._weights]
            unit_sizes, per_step = self._unit_sizes(amounts, slots)
            if not (is_weighted and self.options.mix == "step"):
                amounts = [amount / size for amount, size in zip(amounts, unit_sizes, strict=True)]
            self._of_stream[slots] = self._with_largest(Shares.of(amounts), unit_sizes, per_step)
        return self._of_stream[slots]

    def of_one(self, number: int, slots: StepSlots) -> Quotas:
        """For a stream of one data set alone."""
        shares = Shares([int(other == number) for other in self._numbers])
        per_step = round(self.typical_rows[number]) * slots.slots
        return self._with_largest(shares, [1] * len(self.sets), per_step)

    def _with_largest(self, shares: Shares, unit_sizes: list[int], per_step: int) -> Quotas:
        drawn_on = [number for number in self._numbers if shares.shares[number]]
        largest = max(drawn_on, key=lambda n: (self.sets[n].size, -shares.shares[n]))
        samples_a_unit = Fraction(shares.shares[largest] * unit_sizes[largest], shares.total)
        units = ceil(self.sets[largest].size / samples_a_unit)
        return Quotas(shares, unit_sizes, per_step, largest, units)

    def longest_round(self, quotas: Quotas, slots: StepSlots) -> int:
        """In steps. A window should hold many pieces, and a round many steps."""
        samples = quotas.samples_of(quotas.shares.shares)
        if not (total := sum(samples.values())):
            return 1
        typical_piece = (
            sum(count * self._typical_pieces[n] for n, count in samples.items()) // total
        )
        step = Fraction(total * quotas.per_step, quotas.shares.total)
        nodes = Fraction(slots.slots, slots.per_node)
        wanted = max(
            _PIECES_PER_WINDOW * typical_piece * nodes,
            min(_AMPLE_STEPS * step, _AMPLE_WINDOW * nodes),
            _FEWEST_STEPS * step,
        )
        wanted = min(wanted, Fraction(_LARGEST_ROUND))
        return ceil(max(wanted, windows.SMALLEST_WINDOW * nodes) / step)


def mean_rows(samples: Samples, options: PlanOptions) -> Fraction:
    """Of full batches of these samples."""
    count = len(samples.place)
    if not count:
        return Fraction(1)
    if options.pack:
        fit = Fraction(count * (options.max_tokens or 0), max(int(samples.tokens.sum()), 1))
        return max(Fraction(1), min(fit, Fraction(options.batch_size or 2**30)))
    whole = 2**30  # a batch, in whole numbers, so that every machine finds the same
    batches = int((whole // np.minimum(capacity(samples.size, options), whole)).sum())
    return Fraction(count * whole, batches)
