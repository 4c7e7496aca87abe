"""A data set's undelivered samples, in their order."""

from dataclasses import replace

import numpy as np

from wdsloader.basics.ragged import ranges, run_starts
from wdsloader.errors import DataError
from wdsloader.plan.inputs import PlanOptions, PlanSet
from wdsloader.plan.order import are_set
from wdsloader.plan.progress import PASS, Progress
from wdsloader.plan.samples import Samples, check_fit, concatenated, measured
from wdsloader.plan.spans import Spans

# `done` stays 0 until it can pass this many rows, so a small set's state names each delivered one.
_FEWEST_DONE = 4096
_MOST_UNUSABLE = 2**20  # in a row


class Pass:
    """What is left of one pass. `number` counts from the first that `progress` has open."""

    def __init__(self, data: PlanSet, progress: Progress, number: int) -> None:
        pieces = data.pieces
        order = progress.order_of(progress.pass_number + number)
        self._pieces, self._ahead = pieces, progress.ahead
        self._key = order.key(progress.pass_number + number)
        self._order = pieces.shuffled(order.shards, self._key)
        self._lengths = pieces.length[self._order]
        self._starts = number * PASS + run_starts(self._lengths)  # as indexes

        self._wanted, counts = data.selected, data.counts
        if number == 0 and progress.earlier:
            for filter, done in progress.earlier:
                passed = pieces.bits_of(self._order[self._starts < done])
                self._wanted = self._wanted & ~(passed & data.selected_by(filter))
            counts = pieces.count(self._wanted)
        # By piece: the samples that have yet to be delivered, and whether any that were delivered
        # are no longer selected.
        self._waiting = np.where(self._starts < progress.done, 0, counts[self._order])
        self._has_others = np.zeros(len(self._order), bool)
        if number < progress.passes_begun:
            self._take_off_delivered()
        self.left = int(self._waiting.sum())

    def _take_off_delivered(self) -> None:
        ahead, wanted = self._ahead, self._waiting.copy()
        marked = ahead.count_below(self._starts + self._lengths) - ahead.count_below(self._starts)
        # Counting tells, where all of a piece is wanted or all of it is marked.
        self._waiting -= np.minimum(marked, wanted)
        is_unclear = (marked > 0) & (wanted > 0) & (np.maximum(marked, wanted) < self._lengths)
        unclear = np.flatnonzero(is_unclear)
        for group in self._pieces.in_groups(self._order[unclear]):
            some = unclear[group]
            is_waiting = self._rows(some)[2]
            first_rows = run_starts(self._lengths[some])
            self._waiting[some] = np.add.reduceat(is_waiting, first_rows, dtype=np.int64)
        self._has_others = marked > wanted - self._waiting

    def _rows(self, some: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The index and the place of each row of some pieces, and whether it is waiting."""
        index = ranges(self._starts[some], self._lengths[some])
        place = self._pieces.places_in(self._order[some], self._key)
        is_waiting = are_set(self._wanted, place)
        if self._ahead.stop > index[0]:
            is_waiting &= ~self._ahead.holds(index)
        return index, place, is_waiting

    def slid(self, progress: Progress) -> Progress:
        """With `done` at the first piece that has a sample waiting, and fewer marks ahead."""
        first = int((self._waiting > 0).argmax())
        done = int(self._starts[first])
        if done < _FEWEST_DONE or done == progress.done:
            return progress
        # `done` says nothing of rows that are not selected, so their marks must stay.
        said = np.flatnonzero(~self._has_others[:first])
        passed = Spans.between(self._starts[said], self._starts[said] + self._lengths[said])
        return replace(progress, done=done, ahead=progress.ahead - passed)

    def take(self, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """The indexes and places of the next samples: whole pieces that hold `count`, or all."""
        some = np.flatnonzero(self._waiting)
        some = some[: np.cumsum(self._waiting[some]).searchsorted(count) + 1]
        self.left -= int(self._waiting[some].sum())
        self._waiting[some] = 0
        found = []
        for group in self._pieces.in_groups(self._order[some]):
            index, place, is_waiting = self._rows(some[group])
            found.append((index[is_waiting], place[is_waiting]))
        return found


class Queue:
    """One data set's undelivered samples, for one round. They are measured when asked for.

    A stream passes over samples that resize or frames refuses. They stay in the tables that it
    gives, so that they have their turn, but they are not counted.
    """

    def __init__(
        self, number: int, data: PlanSet, progress: Progress, options: PlanOptions, stage: int
    ) -> None:
        self._dataset, self._data, self._options, self._stage = number, data, options, stage
        self.progress = progress
        self._passes: dict[int, Pass] = {}
        self._slide()
        self._open_pass = 0  # of the pass that it reads on in
        self._ready: Samples | None = None
        self._counted = np.zeros(0, np.int64)  # where in `_ready` those that count are

    def _slide(self) -> None:
        """Leave the finished passes behind, and move `done` as far as it goes."""
        progress, finished = self.progress, 0
        may_finish = progress.passes_begun
        if not self._options.resampled:
            # An epoch's last pass stays open, in case a wider filter finds more in it.
            may_finish = min(may_finish, self._data.repeats - progress.repeated - 1)
        while finished < may_finish and not self._pass(finished).left:
            finished += 1
        if finished:
            self.progress, self._passes = progress.after_passes(finished), {}
        if self.progress.passes_begun:
            self.progress = self._pass(0).slid(self.progress)
        if self._options.resampled:
            self.progress = replace(self.progress, repeated=0)

    def _pass(self, number: int) -> Pass:
        if number not in self._passes:
            self._passes[number] = Pass(self._data, self.progress, number)
        return self._passes[number]

    def left_of_epoch(self) -> int:
        """Of a finite one, before any are taken."""
        progress = self.progress
        passes = max(self._data.repeats - progress.repeated, 0)
        begun = min(passes, progress.passes_begun)
        whole_pass = self._data.size_of(progress.orders[-1].shards)
        left_of_begun = sum(self._pass(number).left for number in range(begun))
        return left_of_begun + (passes - begun) * whole_pass

    def left_of_pass(self, exact_up_to: int) -> int:
        """Of the pass that the next sample belongs to. A higher count may be too high."""
        if self._ready is None and 0 < self._pass(0).left <= exact_up_to:
            self._read(self._pass(0).left)  # at once, since each reading has a fixed cost
        next_index = int(self._ready_for(1).index[self._counted[0]])
        number = next_index // PASS
        unread = self._pass(number).left if number == self._open_pass else 0
        if unread and len(self._counted) + unread <= exact_up_to:
            self._read(unread)
            unread = 0
        ready = self._ready_for(1).index[self._counted]
        return unread + int(ready.searchsorted((number + 1) * PASS))

    def take(self, count: int) -> Samples:
        """The next `count` samples, and in a stream the unusable ones among them."""
        ready = self._ready_for(count)
        rows = int(self._counted[count - 1]) + 1
        self._hold(ready.take(np.arange(rows, len(ready.index))))  # a copy, which frees the rest
        return ready.take(slice(rows))

    def put_back(self, taken: Samples) -> None:
        assert self._ready
        self._hold(concatenated([taken, self._ready]))

    def _hold(self, ready: Samples) -> None:
        self._ready = ready
        if self._options.resampled:
            self._counted = np.flatnonzero(ready.pixels)
        else:
            self._counted = np.arange(len(ready.index))

    def _ready_for(self, count: int) -> Samples:
        in_vain = 0
        while (had := len(self._counted)) < count:
            in_vain += self._read(max(count - had, min(in_vain, 2**14)))
            if len(self._counted) > had:
                in_vain = 0
            elif in_vain > min(2 * self._data.size + 64, _MOST_UNUSABLE):
                raise DataError(
                    f"data set {self._data.name!r}: resize or frames refuses "
                    f"{in_vain:,} samples in a row. Change them, or leave those out with where="
                )
        assert self._ready
        return self._ready

    def _read(self, count: int) -> int:
        """Measure at least so many more samples, and say how many."""
        parts: list[tuple[np.ndarray, np.ndarray]] = []
        while count > 0:
            while not self._pass(self._open_pass).left:
                self._leave_pass()
            taken = self._pass(self._open_pass).take(count)
            count -= sum(len(index) for index, _ in taken)
            parts += taken
        index, place = map(np.concatenate, zip(*parts, strict=True))
        parts.clear()
        passes = self.progress.pass_number + index // PASS
        table = self._data.measure(place, passes, self._stage)
        new = measured(self._dataset, index, place, table, self._options)
        del table
        check_fit(new, self._data, self._options)
        if self._ready:
            new = concatenated([self._ready, new])
        self._hold(new)
        return len(index)

    def _leave_pass(self) -> None:
        shards = self.progress.orders[-1].shards
        if self._open_pass >= self.progress.passes_begun and not self._data.size_of(shards):
            raise DataError(f"data set {self._data.name!r} has no sample left")
        del self._passes[self._open_pass]
        self._open_pass += 1
