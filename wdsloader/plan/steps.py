"""From a position to the batches that follow it, round after round."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from wdsloader.geometry.draws import mix
from wdsloader.plan.batches import Batches
from wdsloader.plan.inputs import Cluster, PlanOptions, PlanSet, StepSlots
from wdsloader.plan.position import LossMean, PlannedBatch, Position, RoundStart
from wdsloader.plan.progress import PASS, Order, Progress
from wdsloader.plan.quotas import Mixture
from wdsloader.plan.round import Round, plan_round
from wdsloader.plan.spans import Spans

_BATCHES_AT_ONCE = 256
_PASSES_PER_ENDLESS_EPOCH = 2**32


@dataclass(frozen=True)
class Step:
    """One optimiser step. Everything is indexed by rank, then by batch within the step."""

    batches: list[list[PlannedBatch]]
    cost: np.ndarray
    node: np.ndarray  # the one whose window the batch came from


class StepRun(NamedTuple):
    """Successive whole steps of all ranks, of one round, stage and epoch."""

    batches: Batches
    position: Position  # in its first step
    after: Position
    round: Round
    loss_weight: float
    stage: int

    @property
    def steps(self) -> int:
        return self.after.step - self.position.step


class Rounds:
    """Plans one round after another. It is a pure function: what it keeps only saves work.

    A round follows from its start, the data sets and the options, so every rank plans the same one.
    `runs` gives all ranks' batches from a position on, and `batches` this rank's.
    """

    def __init__(self, sets: Sequence[PlanSet], options: PlanOptions, cluster: Cluster) -> None:
        self.sets, self.options, self.cluster = sets, options, cluster
        self.slots = StepSlots.of(cluster)
        self.epoch_steps = -(-(options.batches_per_epoch or 0) // cluster.accumulate)
        self.stage_steps = options.stage_steps
        self._mixtures: dict[int, Mixture] = {}
        self._last: tuple[RoundStart, Round] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_last": None}

    def stage_at(self, step: int) -> int:
        return bisect_right(self.stage_steps, step)

    def mixture_at(self, step: int) -> Mixture:
        stage = self.stage_at(step)
        if stage not in self._mixtures:
            self._mixtures[stage] = Mixture(self.sets, self.options, stage)
        return self._mixtures[stage]

    def fresh(self, epoch: int, step: int, slots: StepSlots) -> Position:
        """The start of an epoch or stream, with nothing delivered."""
        progress = tuple(self.unbegun(number, epoch) for number in range(len(self.sets)))
        return Position(epoch, step, 0, step, 0, RoundStart(step, 0, slots, progress))

    def unbegun(self, number: int, epoch: int) -> Progress:
        if not self.options.resampled:
            first_pass = epoch * self.sets[number].repeats
        elif self.options.is_endless:
            first_pass = epoch % 2**31 * _PASSES_PER_ENDLESS_EPOCH
        else:
            first_pass = 0
        return Progress(first_pass, (Order(first_pass, *self.order_now(number)),))

    def order_now(self, number: int) -> tuple[int | None, int]:
        """The seed and the shards of a data set's new passes."""
        seed = mix(self.options.seed, number) if self.options.shuffle else None
        return seed, len(self.sets[number].rows)

    def left_of_epoch(self, start: RoundStart) -> list[int]:
        """The samples of each data set that a finite epoch has yet to deliver."""
        return [queue.left_of_epoch() for queue in self.mixture_at(start.step).queues(start)]

    def plan(self, start: RoundStart) -> Round:
        last = self._last
        if last is None or start not in (last[0], last[1].start):
            self._last = last = None  # Two large rounds need not be in memory at once.
            mean = LossMean() if start.step in self.stage_steps else start.mean
            mixture = self.mixture_at(start.step)
            accumulate = self.cluster.accumulate
            last = self._last = start, plan_round(mixture, replace(start, mean=mean), accumulate)
        return last[1]

    def runs(self, at: Position) -> Iterator[StepRun]:
        """From the step that holds `at` on, for ever."""
        while True:
            run = self._run(at)
            yield run
            at = run.after
            del run

    def _run(self, at: Position) -> StepRun:
        round = self.plan(at.start)
        accumulate = self.cluster.accumulate
        stage = self.stage_at(at.step)
        last_step = round.start.step + round.schedule.steps
        if stage < len(self.stage_steps):
            last_step = min(last_step, self.stage_steps[stage])
        step = last_step
        if self.epoch_steps:
            step = min(step, at.step + self.epoch_steps - at.elapsed // accumulate)

        after = self.moved(at, round, step, 0)
        if self.epoch_steps and after.elapsed == self.epoch_steps * accumulate:
            after = replace(after, epoch=at.epoch + 1, first_step=step, elapsed=0, epoch_start=None)
        if round.ends_epoch and step == round.start.step + round.schedule.steps:
            after = self.fresh(at.epoch + 1, step, at.start.slots)
        elif step == last_step:
            after = replace(after, start=self._next_start(round, step), schedule=None)

        slots = self.cluster.world_size * round.accumulate
        first, stop = (at.step - round.start.step) * slots, (step - round.start.step) * slots
        units = round.schedule.mean.units * accumulate
        weight = 1 / units if units else 0.0
        return StepRun(round.batches.take(slice(first, stop)), at, after, round, weight, stage)

    def moved(self, at: Position, round: Round, step: int, micro: int) -> Position:
        """A later position in the same round and epoch."""
        elapsed, epoch_start = 0, None
        if self.epoch_steps:
            elapsed = at.elapsed + (step - at.step) * self.cluster.accumulate
            epoch_start = at if at.at_epoch_start else at.epoch_start
        start, schedule = round.start, round.schedule
        return Position(at.epoch, step, micro, at.first_step, elapsed, start, schedule, epoch_start)

    def _next_start(self, round: Round, step: int) -> RoundStart:
        """With what the round has delivered before `step` marked. The rest is planned again."""
        start, schedule = round.start, round.schedule
        steps = step - start.step
        delivered = taken_of(schedule.indexes, schedule.turn < steps * round.accumulate)
        progress = tuple(
            own.with_delivered(indexes).with_order(*self.order_now(number))
            for number, (own, indexes) in enumerate(zip(start.progress, delivered, strict=True))
        )
        dealt = start.dealt + schedule.dealt * steps // schedule.steps
        return RoundStart(step, 0, start.slots, progress, dealt, schedule.mean, start.absent)

    def batches(self, position: Position) -> Iterator[PlannedBatch]:
        """This rank's batches from `position` on, through all later epochs."""
        world_size, rank = self.cluster.world_size, self.cluster.rank
        for run in self.runs(position):
            accumulate = run.round.accumulate
            first_turn = run.position.micro - run.round.start.micro
            steps, micro = np.divmod(np.arange(first_turn, run.steps * accumulate), accumulate)
            own = (steps * world_size + rank) * accumulate + micro
            for first in range(0, len(own), _BATCHES_AT_ONCE):
                yield from self._planned(run, own[first : first + _BATCHES_AT_ONCE])
            del run

    def steps(self, position: Position) -> Iterator[Step]:
        """All ranks' batches, from the step that holds `position` on."""
        world_size = self.cluster.world_size
        for run in self.runs(position):
            accumulate = run.round.accumulate
            slots = world_size * accumulate
            cost = run.batches.cost(self.options).reshape(-1, world_size, accumulate)
            node = run.batches.node.reshape(cost.shape)
            for step in range(run.steps):
                batches = list(self._planned(run, step * slots + np.arange(slots)))
                by_rank = [batches[at : at + accumulate] for at in range(0, slots, accumulate)]
                yield Step(by_rank, cost[step], node[step])

    def _planned(self, run: StepRun, which: np.ndarray) -> Iterator[PlannedBatch]:
        """Some of the run's batches, gathered together because that is faster."""
        at, round = run.position, run.round
        batches = run.batches.take(which)
        rows, valid = batches.delivered()
        size = rows.size[:, :3].astype(np.int64)
        dataset = rows.dataset.astype(np.int64)
        first_passes = np.array([own.pass_number for own in round.start.progress])
        pass_number = first_passes[dataset] + rows.index // PASS
        shard, row = self.locate(dataset, rows.place)

        slots = self.cluster.world_size * round.accumulate
        turns = which // slots * round.accumulate + which % round.accumulate + 1
        edges = pairwise([0, *np.cumsum(batches.rows).tolist()])
        shapes = batches.padded(self.options)[:, :3].tolist()
        for (low, high), shape, turn in zip(edges, shapes, turns.tolist(), strict=True):
            steps, micro = divmod(round.start.micro + turn, self.cluster.accumulate)
            is_last = at.step + steps == run.after.step
            after = run.after if is_last else self.moved(at, round, at.step + steps, micro)
            yield PlannedBatch(
                dataset=dataset[low:high],
                pass_number=pass_number[low:high],
                place=rows.place[low:high],
                shard=shard[low:high],
                row=row[low:high],
                valid=valid[low:high],
                size=size[low:high],
                tokens=rows.tokens[low:high],
                shape=tuple(shape),
                loss_weight=run.loss_weight,
                after=after,
                ends_epoch=after.epoch != at.epoch,
                stage=run.stage,
            )

    def locate(self, dataset: np.ndarray, place: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shard and the row of each sample."""
        shard, row = np.empty_like(place), np.empty_like(place)
        for number in np.flatnonzero(np.bincount(dataset)).tolist():
            own = dataset == number
            starts = self.sets[number].pieces.shard_starts
            shard[own] = starts.searchsorted(place[own], "right") - 1
            row[own] = place[own] - starts[shard[own]]
        return shard, row


def taken_of(indexes: Sequence[Spans], is_taken: np.ndarray) -> list[Spans]:
    """Of each data set's samples in a round, those that are flagged. The flags are end to end."""
    if is_taken.all():
        return list(indexes)
    by_dataset = np.split(is_taken, np.cumsum([len(own) for own in indexes])[:-1])
    return [Spans.of(own.numbers()[flags]) for own, flags in zip(indexes, by_dataset, strict=True)]
