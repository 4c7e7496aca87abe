"""What the planner is given."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from wdsloader.plan.order import Pieces

Shape = tuple[int, int, int]
Leftovers = Literal["pad", "short"]
Mix = Literal["sample", "step"]
LossUnit = Literal["pixel", "token", "sample"]
# How rows of unlike shapes make a batch: padded to the largest, not at all, end to end, or each
# padded to the shape that is given.
BatchForm = Literal["padded", "one_shape", "packed"] | Shape

# Attention costs a row as much as its other layers do at this length, in a typical video model.
ATTENTION_TOKENS = 18_432


class PlanStage(NamedTuple):
    """All that differs from the loader's options from `step` on, earlier stages included."""

    step: int
    options: Mapping[str, Any]  # among `PlanOptions`
    weights: Mapping[str, float]  # by data set
    words: str  # its own changes but for weights, for a state to compare


@dataclass(frozen=True)
class PlanOptions:
    """The Loader's options that decide the plan."""

    batch_size: int | None = None
    max_tokens: int | None = None
    token_size: Shape = (4, 16, 16)
    tokens: tuple[str, ...] = ()
    form: BatchForm = "padded"
    bucket: bool = True
    attention_tokens: float = ATTENTION_TOKENS
    shuffle: bool = True
    seed: int = 0
    resampled: bool = False
    batches_per_epoch: int | None = None
    mix: Mix = "sample"
    loss_unit: LossUnit = "pixel"
    stages: tuple[PlanStage, ...] = ()
    # The user's options as text, by name. A state holds them, to say what has changed since.
    words: Mapping[str, str] = field(default_factory=dict)

    # The rest follow from other options.
    one_template: bool = False  # All rows of a batch have one height and width.
    apart: bool = False  # Data sets share no batch.
    # Of the fields in `tokens`: how many have the batch's F, H and W, and how many one frame of it.
    aligned: tuple[int, int] = (1, 0)
    has_own_shapes: bool = False  # There are others, too.

    @property
    def pack(self) -> bool:
        return self.form == "packed"

    @property
    def one_shape(self) -> bool:
        return self.form == "one_shape"

    @property
    def pad_to(self) -> Shape | None:
        return None if isinstance(self.form, str) else self.form

    @property
    def is_endless(self) -> bool:
        return self.resampled and not self.batches_per_epoch

    @property
    def stage_steps(self) -> list[int]:
        return [stage.step for stage in self.stages]

    def in_stage(self, number: int) -> "PlanOptions":
        """Stage 0 is the time before the first."""
        if number == 0:
            return self
        return replace(self, **self.stages[number - 1].options)

    def weights_in_stage(self, number: int) -> Mapping[str, float]:
        """Those that the stages have changed, by the names of the data sets."""
        if number == 0:
            return {}
        return self.stages[number - 1].weights


@dataclass(frozen=True)
class Cluster:
    rank: int
    world_size: int
    ranks_per_node: int
    accumulate: int


class StepSlots(NamedTuple):
    """A step has `slots` batches, and each node takes `per_node` of them; the last maybe fewer."""

    slots: int
    per_node: int

    @classmethod
    def of(cls, cluster: Cluster) -> "StepSlots":
        ranks_per_node = min(cluster.ranks_per_node, cluster.world_size)
        return cls(cluster.world_size * cluster.accumulate, ranks_per_node * cluster.accumulate)

    @property
    def nodes(self) -> int:
        return -(-self.slots // self.per_node)

    def edges(self, count: int, rows: int | None) -> list[int]:
        """Divide samples into a window for each node, of whole batches if `rows` is constant."""
        rows = rows or 1
        batches = int(count) // rows
        first_slots = range(0, self.slots, self.per_node)
        return [batches * slot // self.slots * rows for slot in first_slots] + [int(count)]


class Measure(IntEnum):
    """Of a table of samples, after their F, H and W. It may end after `PIXELS`."""

    PIXELS = 3  # of content; 0 if resize or frames refuses the sample
    CELLS = 4  # the content's tokens
    TOKENS = 5  # of all the fields in `tokens`
    FORM = 6  # a hash of their exact shapes
    OWN_SHAPES = 7  # from here on, as `costs` describes them


@dataclass(eq=False)
class PlanSet(ABC):
    """A data set as the planner sees it.

    A sample is known by its *place*: its number among all rows of all shards, removed and
    filtered ones too. Shards are only ever added at the end, so a place is a sample's for life.
    """

    name: str
    rows: np.ndarray  # of each shard
    selected: np.ndarray  # a bit for each place, as `np.packbits` gives them
    weight: float | None = None
    repeats: int = 1
    options: Mapping[str, Any] = field(default_factory=dict)  # its own, among `PlanOptions`
    words: Mapping[str, str] = field(default_factory=dict)  # as in `PlanOptions`
    filter: str = ""  # what `selected_by` needs to find `selected` again

    @cached_property
    def pieces(self) -> Pieces:
        return Pieces(self.rows)

    @cached_property
    def counts(self) -> np.ndarray:
        """The selected samples of each piece."""
        return self.pieces.count(self.selected)

    @cached_property
    def size(self) -> int:
        return int(self.counts.sum())

    def size_of(self, shards: int) -> int:
        """The selected samples of the first shards."""
        return int(self.counts[: self.pieces.in_shards(shards)].sum())

    @abstractmethod
    def identity(self, shards: int) -> str:
        """A digest of the first shards, which no change to the data set alters."""

    @abstractmethod
    def selected_by(self, filter: str) -> np.ndarray:
        """The bits that `selected` had under an earlier `filter`, less the rows removed since."""

    def stand_in_for(self, filter: str) -> str:
        """`filter` if `selected_by` can still tell its rows, or else the nearest one."""
        return filter

    @abstractmethod
    def measure(self, places: np.ndarray, passes: np.ndarray, stage: int) -> np.ndarray:
        """The table that `Measure` describes, as int64, for these samples on these passes."""

    @abstractmethod
    def name_sample(self, place: int) -> str:
        """For a message."""

    @abstractmethod
    def report_drawn(self, drawn: int, places: np.ndarray, passes: np.ndarray, stage: int) -> None:
        """A stream has drawn so many samples, and passes over these as unusable. This may raise."""
