"""Where a run stands: what had been delivered when its round began, and the turns taken since."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from wdsloader.plan.inputs import Shape, StepSlots
from wdsloader.plan.progress import Progress
from wdsloader.plan.spans import Spans


class SavedSet(NamedTuple):
    """A data set in a state."""

    name: str
    shards: int
    identity: str  # of those shards
    words: dict[str, str]  # its options, to say what has changed
    filter: str  # the one that `progress.done` speaks of
    selection: str  # a digest of the rows that this filter selected
    progress: Progress


class LossMean(NamedTuple):
    """The units of the loss in a batch, on average over the last `steps`."""

    units: float = 0.0
    steps: int = 0


@dataclass(frozen=True)
class RoundStart:
    """All that a round's plan depends on, beside the data and the options."""

    step: int
    micro: int  # Above 0 if a change came in the middle of a step. The round then only ends that.
    slots: StepSlots  # They outlive a change of nodes, so that each step keeps its samples.
    progress: tuple[Progress, ...]  # of each data set
    dealt: int = 0  # the units that the data sets' `Shares` have dealt, in this epoch or stream
    mean: LossMean = field(default_factory=LossMean)
    absent: tuple[SavedSet, ...] = ()  # data sets that have left the list, and may come back


@dataclass(eq=False)
class Schedule:
    """When each sample of a round is delivered. In a *turn*, every rank takes one batch."""

    indexes: tuple[Spans, ...]  # the samples of each data set
    turn: np.ndarray  # of each of them, end to end
    steps: int
    dealt: int  # by this round
    mean: LossMean  # with this round
    head: tuple[str, int] | None = None  # what all its states begin with, and the CRC of that

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Schedule):
            return False
        return self.indexes == other.indexes and np.array_equal(self.turn, other.turn)


@dataclass(slots=True)
class Position:
    """A place in the plan, the same on every rank. It is never changed."""

    epoch: int
    step: int  # optimiser steps so far, over the whole run
    micro: int  # batches that each rank has taken of the next step
    first_step: int  # of this epoch
    elapsed: int  # with batches_per_epoch: each rank's batches in this epoch's whole steps
    start: RoundStart
    schedule: Schedule | None = None  # once the round has begun
    # Of a stream that is cut into epochs, if known. It only saves work.
    epoch_start: "Position | None" = field(default=None, compare=False, repr=False)

    @property
    def at_epoch_start(self) -> bool:
        return self.step == self.first_step and not self.micro

    def turns_taken(self, accumulate: int) -> int:
        """Of its round."""
        return (self.step - self.start.step) * accumulate + self.micro - self.start.micro


@dataclass(frozen=True)
class PlannedBatch:
    """One rank's batch, as a table. A row that is not `valid` is a filler, and repeats another."""

    dataset: np.ndarray
    pass_number: np.ndarray
    place: np.ndarray
    shard: np.ndarray
    row: np.ndarray  # in the shard
    valid: np.ndarray
    size: np.ndarray
    tokens: np.ndarray
    shape: Shape
    loss_weight: float
    after: Position
    ends_epoch: bool
    stage: int
