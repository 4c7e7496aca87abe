"""The plan: its epochs, and the way from a position to a state and back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from math import ceil

import numpy as np

from wdsloader.errors import DataError
from wdsloader.plan.inputs import Cluster, PlanOptions, PlanSet
from wdsloader.plan.position import LossMean, Position, RoundStart, SavedSet
from wdsloader.plan.resuming import RunSetup
from wdsloader.plan.spans import Spans
from wdsloader.plan.state import (
    FORMAT,
    Head,
    Saved,
    malformed,
    open_state,
    read_state,
    write_head,
    write_state,
)
from wdsloader.plan.steps import Rounds, StepRun, taken_of

# Without a stage to come, the steps of epochs that are jumped over are estimated past this work.
_MOST_SAMPLES_TO_COUNT, _SAMPLES_AS_COSTLY_AS_A_ROUND = 2**21, 2**12
_NONE_TAKEN = np.zeros(0, bool)

# Turns a state of an earlier format into today's.
Upgrade = Callable[[str, "Planner"], Saved]


class Planner(Rounds):
    """Says which samples make each batch of each rank, with no sample read and no rank asked.

    Take a `Position` from `start` or `decode`, and iterate `batches` from it. Each batch has the
    position after it, which `encode` turns into a state. From any state, under any options and on
    any cluster, the samples that it has not delivered arrive exactly once.
    """

    def __init__(
        self,
        sets: Sequence[PlanSet],
        options: PlanOptions,
        cluster: Cluster,
        upgrade: Upgrade | None = None,
    ) -> None:
        super().__init__(sets, options, cluster)
        self.setup = RunSetup(sets, options)
        self._upgrade = upgrade
        # By epoch and step: the start of an epoch, and the steps that were counted from there.
        self._steps_left: dict[tuple[int, int], tuple[Position, int]] = {}

    # Epochs

    def start(self, epoch: int, position: Position | None = None) -> Position:
        """The start of an epoch, in a fresh run or in the run that stands at `position`."""
        slots = position.start.slots if position else self.slots
        if position is None or (epoch < position.epoch and not self.options.is_endless):
            position = self.fresh(0, 0, slots)  # An earlier epoch's step is counted from the start.
        if epoch == position.epoch and position.at_epoch_start:
            return position
        if self.epoch_steps:
            return self._walked_to(epoch, position)
        if epoch == position.epoch:
            return self.fresh(epoch, position.first_step, slots)
        if self.options.is_endless:
            return self.fresh(epoch, position.step, slots)
        return self._jumped_to(epoch, position)

    def _walked_to(self, epoch: int, at: Position) -> Position:
        """Such epochs cut one stream, so only planning tells where they begin."""
        if epoch == at.epoch:
            at = at.epoch_start or self.fresh(0, 0, at.start.slots)
        while at.epoch < epoch:
            at = next(self.runs(at)).after
        return at

    def _jumped_to(self, epoch: int, at: Position) -> Position:
        """The steps that are jumped over count as taken."""
        samples = max(self._samples_of_pass(), _SAMPLES_AS_COSTLY_AS_A_ROUND)
        slots = at.start.slots
        while at.epoch < epoch:
            epochs = epoch - at.epoch
            if epochs * samples > _MOST_SAMPLES_TO_COUNT and not self._awaits_stage(at):
                of_whole_epoch = self._estimated_steps(self.fresh(at.epoch, at.step, slots))
                steps = self._estimated_steps(at) + (epochs - 1) * of_whole_epoch
                return self.fresh(epoch, at.step + steps, slots)
            at = self.fresh(at.epoch + 1, at.step + self._steps_to_end(at), slots)
        return at

    def _awaits_stage(self, at: Position) -> bool:
        return self.stage_at(at.step) < len(self.stage_steps)

    def _samples_of_pass(self) -> int:
        return sum(data.size * data.repeats for data in self.sets)

    def _estimated_steps(self, at: Position) -> int:
        """To the end of a finite epoch. It is exact where `is_regular`."""
        rows = self.mixture_at(at.step).typical_rows
        left = self.left_of_epoch(at.start)
        batches = ceil(sum(count / own for count, own in zip(left, rows, strict=True)))
        taken_before = at.start.micro * self.cluster.world_size
        last_step = at.start.step + ceil((taken_before + batches) / self.slots.slots)
        return max(last_step - at.step, 0)

    def is_regular(self, at: Position) -> bool:
        """Whether epochs are finite, and all their steps from there on full but the last."""
        if self.options.resampled:
            return False
        mixture = self.mixture_at(at.step)
        has_short_ones = mixture.options.apart or mixture.options.one_template
        return mixture.has_constant_rows and not (has_short_ones or self._awaits_stage(at))

    def _steps_to_end(self, at: Position) -> int:
        """Of a finite epoch."""
        counted_from, steps = self._steps_left.get((at.epoch, at.step), (None, 0))
        if counted_from == at:
            return steps
        if self.is_regular(at):
            steps = self._estimated_steps(at)
        else:
            steps = sum(run.steps for run in self.rest_of_epoch(at))
        if at.at_epoch_start:
            self._steps_left[at.epoch, at.step] = at, steps
        return steps

    def epoch_length(self, epoch: int, position: Position | None = None) -> int:
        """Each rank's batches in a whole epoch."""
        if self.epoch_steps:
            return self.epoch_steps * self.cluster.accumulate
        return self.batches_left(self.start(epoch, position))

    def batches_left(self, position: Position) -> int:
        """Each rank's batches to the end of the epoch."""
        if self.options.is_endless:
            raise TypeError(
                "a resampled stream is endless and has no length. Set batches_per_epoch to cut "
                "it into epochs"
            )
        steps = self.epoch_steps or self._steps_to_end(position)
        return steps * self.cluster.accumulate - position.elapsed - position.micro

    def rest_of_epoch(self, position: Position) -> Iterator[StepRun]:
        """The steps to the epoch's end as arrays. If endless, rounds that make a nominal pass."""
        left = self._samples_of_pass()
        for run in self.runs(position):
            yield run
            left -= int(run.batches.real.sum())
            if run.after.epoch != position.epoch or (self.options.is_endless and left <= 0):
                return

    def shapes(self, epoch: int, position: Position | None = None) -> list[tuple[int, ...]]:
        """All ranks' distinct batch shapes in an epoch, or in a nominal pass if endless."""
        if position is None or epoch != position.epoch or not self._is_costly_to_rewind(position):
            position = self.start(epoch, position)
        runs = self.rest_of_epoch(position)
        return sorted({shape for run in runs for shape in run.batches.shapes(self.options)})

    def _is_costly_to_rewind(self, at: Position) -> bool:
        """In the epoch in which a stream was resumed, that takes planning the whole run again."""
        return bool(self.epoch_steps) and at.epoch > 0 and at.epoch_start is None

    # States

    def encode(self, at: Position) -> str:
        """The state of a position."""
        counters = at.epoch, at.step, at.micro, at.first_step, at.elapsed
        if at.schedule is None:
            return write_state(write_head(self.head(at)), counters, _NONE_TAKEN)
        if at.schedule.head is None:
            at.schedule.head = write_head(self.head(at))
        taken = at.schedule.turn < at.turns_taken(self.cluster.accumulate)
        return write_state(at.schedule.head, counters, taken)

    def head(self, at: Position) -> Head:
        start, schedule = at.start, at.schedule
        stages = self.setup.stages_begun(at.step, at.micro)
        head = Head(
            words=dict(self.options.words),
            stages=self.setup.stages_checksum(stages),
            loss_unit=self.options.loss_unit,
            accumulate=self.cluster.accumulate,
            slots=start.slots,
            sets=self.setup.saved_sets(start.progress, stages),
            absent=list(start.absent),
            step=start.step,
            micro=start.micro,
            dealt=start.dealt,
            mean=start.mean,
        )
        if schedule is None:
            return head
        return head._replace(
            indexes=list(schedule.indexes),
            round_steps=schedule.steps,
            round_dealt=schedule.dealt,
            round_mean=schedule.mean,
        )

    def read(self, text: str) -> Saved:
        """Of any format."""
        if open_state(text).format == FORMAT:
            return read_state(text)
        if self._upgrade is None:
            raise malformed(text)
        return self._upgrade(text, self)

    def progress(self, text: str) -> tuple[int, int, int]:
        """Orders the states of one run."""
        counters = self.read(text).counters
        return counters.epoch, counters.step, counters.micro

    def differences(self, text: str) -> list[str]:
        """How the data and options behind a state differ from this planner's, in words."""
        saved = self.read(text)
        return self.setup.changes(saved, self.setup.match(saved.head.sets))

    def decode(self, text: str, *, new_mix: bool = False) -> Position:
        """The position on this cluster. `new_mix` is the user's word that a change is meant."""
        saved = self.read(text)
        matches = self.setup.match([*saved.head.sets, *saved.head.absent])
        changes = self.setup.changes(saved, matches)
        if changes and not new_mix:
            raise ValueError(
                f"the state was saved with other data or options: {'; '.join(changes)}. Restore "
                "them, or pass new_mix=True to go on with the new ones"
            )
        if changes or saved.head.loss_unit != self.options.loss_unit:
            head = saved.head._replace(mean=LossMean(), round_mean=LossMean())
            saved = saved._replace(head=head)
        has_begun_round = bool(saved.head.indexes)
        has_same_sets = matches == list(range(len(saved.head.sets)))
        if has_begun_round and has_same_sets and not changes:
            with suppress(DataError):  # It is raised when the batches are asked for.
                if position := self._in_the_same_round(saved):
                    return position
        return self._in_a_new_round(saved, matches)

    def _in_the_same_round(self, saved: Saved) -> Position | None:
        """Where the unbroken run stands, if its round comes out the same up to there."""
        head, counters, accumulate = saved.head, saved.counters, self.cluster.accumulate
        if head.slots.slots != self.slots.slots:
            return None
        if counters.micro and head.accumulate != accumulate:
            return None
        if self.stage_at(head.step) != self.stage_at(counters.step):
            return None
        has_grown = [entry.shards for entry in head.sets] != [len(data.rows) for data in self.sets]
        if has_grown and self.options.resampled:  # Its round may hold passes that have not begun.
            return None
        progress = tuple(self.setup.progress_now(*pair) for pair in enumerate(head.sets))
        absent = tuple(head.absent)
        start = RoundStart(
            head.step, head.micro, head.slots, progress, head.dealt, head.mean, absent
        )
        if self._has_ended(start):
            return None
        round = self.plan(start)
        at = replace(self._position(saved, round.start), schedule=round.schedule)
        is_taken = round.schedule.turn < at.turns_taken(accumulate)
        if list(round.schedule.indexes) != head.indexes or round.schedule.steps != head.round_steps:
            return None
        return at if np.array_equal(is_taken, saved.taken) else None

    def _in_a_new_round(self, saved: Saved, matches: Sequence[int | None]) -> Position:
        """Mark what the state has taken of its round. The rest is planned again.

        `matches` has, for each data set, the number of its entry in the state, if it has one.
        """
        head, counters = saved.head, saved.counters
        entries = [*head.sets, *head.absent]
        dealt, mean = head.dealt, head.mean
        if head.indexes:
            for number, indexes in enumerate(taken_of(head.indexes, saved.taken)):
                entries[number] = _with_delivered(entries[number], indexes)
            dealt += head.round_dealt * (counters.step - head.step) // head.round_steps
            mean = head.round_mean

        progress = []
        for number, match in enumerate(matches):
            if match is None:
                progress.append(self.unbegun(number, counters.epoch))
            else:
                own = self.setup.progress_now(number, entries[match])
                progress.append(own.with_order(*self.order_now(number)))
        absent = tuple(entry for number, entry in enumerate(entries) if number not in matches)

        slots = head.slots if head.slots.slots == self.slots.slots else self.slots
        # With another number of batches in a step, the step that was begun begins again.
        micro = counters.micro if head.accumulate == self.cluster.accumulate else 0
        start = RoundStart(counters.step, micro, slots, tuple(progress), dealt, mean, absent)
        if self._has_ended(start):
            return self.fresh(counters.epoch + 1, counters.step, slots)
        return replace(self._position(saved, start), micro=micro)

    def _has_ended(self, start: RoundStart) -> bool:
        """Whether the samples that a finite epoch had left are all gone."""
        return not self.options.resampled and not any(self.left_of_epoch(start))

    def _position(self, saved: Saved, start: RoundStart) -> Position:
        """Each rank finishes its count of batches, whatever its steps now hold."""
        epoch, step, micro, first_step, elapsed = saved.counters
        accumulate = self.cluster.accumulate
        steps = min(elapsed // accumulate, max(self.epoch_steps - 1, 0))
        return Position(epoch, step, micro, first_step, steps * accumulate, start)


def _with_delivered(entry: SavedSet, indexes: Spans) -> SavedSet:
    return entry._replace(progress=entry.progress.with_delivered(indexes))
