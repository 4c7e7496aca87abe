"""What a field kind is. CONTRIBUTING.md shows how to add one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from wdsloader.errors import Skip
from wdsloader.fields.dropout import are_dropped
from wdsloader.fields.field import Field, KindName, Slot
from wdsloader.fields.recipe import PixelBuffer, Recipe
from wdsloader.fields.sample_plan import (
    DecodedSample,
    OpenSample,
    PicturePlan,
    Reading,
    SamplePlan,
    Shape,
)
from wdsloader.geometry.draws import Draws
from wdsloader.lazy import torch
from wdsloader.limits import MAX_MEMBER_BYTES
from wdsloader.media.members import Member


class Candidates(NamedTuple):
    """A field whose kind is open, the members that it names, and all that its data set has."""

    name: str
    field: Field
    named: Sequence[Slot]
    others: Sequence[Slot]

    def has(self, *member_kinds: str) -> bool:
        return any(slot.kind in member_kinds for slot in self.named)


class BatchField(NamedTuple):
    """A field as it stands in every batch of a run, so that keys never come and go."""

    name: str
    kind: Kind
    spec: Field  # as the first data set that has it gives it
    many: bool  # a varying number of references, on an axis of their own
    still: bool  # a picture that is never a clip, beside one that is; its F is 1
    irregular: bool  # some rows lack it, or have it in another shape than the leading fields


class PlannedSamples(NamedTuple):
    """Many samples of one data set. `size` has the F, H and W that each will have."""

    reading: Reading
    size: np.ndarray
    draws: Callable[[], Draws]

    def with_null(self, name: str) -> np.ndarray | None:
        """Those in which dropout puts the field's `null`, if it has one."""
        if self.reading.fields[name].null is None:
            return None
        recipe = self.reading.recipe
        return are_dropped(name, recipe.dropout, recipe.prompt_dropout, self.draws())


@dataclass(frozen=True)
class Rows:
    """A batch's decoded samples. A filler's place holds the sample that it repeats."""

    samples: Sequence[DecodedSample]
    valid: np.ndarray
    shape: Shape
    fields: Mapping[str, BatchField]
    recipe: Recipe
    buffers: Mapping[str, PixelBuffer]
    empty: Callable[[Sequence[int], torch.dtype], torch.Tensor]  # from the pool of buffers
    reserved: Mapping[str, np.ndarray]  # by field, the bytes of `verbatim_parts`, if they were read
    is_stand_in: bool = False  # No row decoded, so all show another sample.

    def values(self, name: str) -> list[Any]:
        return [sample.values.get(name) for sample in self.samples]


class BadValues(Exception):
    """From `collate`: these samples, by `id`, can't be used, so the batch is made again."""

    def __init__(self, skips: Mapping[int, Skip]) -> None:
        self.skips = skips


class Kind(ABC):
    """One way from members to batch keys. It has no state, and needs torch only to decode."""

    name: ClassVar[KindName]

    # Which members it accepts.

    member_kinds: ClassVar[tuple[str, ...]]
    settings: ClassVar[tuple[str, ...]] = ()  # the arguments of `Field` that mean something to it
    stands_in_for: ClassVar[tuple[KindName, ...]] = ()  # stated kinds that it may still claim
    takes_several: ClassVar[bool] = False  # of the members that a pattern matches
    largest_member: ClassVar[int] = MAX_MEMBER_BYTES

    def accepts(self, slot: Slot) -> bool:
        return slot.kind in self.member_kinds

    def can_use(self, slot: Slot) -> bool:
        return slot.usable

    @abstractmethod
    def claims(self, found: Candidates) -> bool:
        """Whether this is the field's kind, if the user names none."""

    def is_many(self, field: Field) -> bool:
        """Whether a sample has any number of these, none included."""
        return False

    # What the plan must know.

    lead: ClassVar[int] = 0  # The fields of the highest lead give a sample its shape.
    is_aligned: ClassVar[bool] = False  # with the leading pictures: one crop, the same instants

    def sample_shapes(self, first: np.ndarray, second: np.ndarray) -> dict[str, np.ndarray]:
        """Samples' height, width, frames and seconds, from those of their two leading members.

        Pictures have `pairing.pair_samples` instead.
        """
        raise NotImplementedError(f"a {self.name} doesn't lead")

    def plan_pictures(self, name: str, sample: SamplePlan) -> Sequence[PicturePlan]:
        """What is drawn for this field. Raises ValueError if the recipe refuses it."""
        return ()

    def planned_extents(self, name: str, stored: np.ndarray, samples: PlannedSamples) -> np.ndarray:
        """What `extents` will give, from the (samples, members) of the index's extents.

        Each member gets a count, and an F, H and W. The count is 0 if it is absent, and -1 if the
        recipe refuses it. This is for arrays, which count as that many tokens of 1 x 1 x 1.
        """
        field, extents = samples.reading.fields[name], np.ones((*stored.shape, 4), np.int64)
        extents[..., 0] = stored["first_axis"].clip(0 if field.optional else 1)  # a scalar is one
        if (dropped := samples.with_null(name)) is not None:
            null = torch.as_tensor(field.null)
            # It may keep an encoder's batch axis. The index tells only whether members have three
            # axes or more, so (1, n) is taken for n ids, or for one vector if it holds floats.
            axes = np.where(stored["frames"] > 0, 3, 2 if null.is_floating_point() else 1)
            whole, squeezed = ((*one.shape, 1)[0] for one in (null, null.squeeze(0)))
            extents[dropped, :, 0] = np.where(null.ndim > axes[dropped], squeezed, whole)
        return extents

    def check(self, field: BatchField, fields: Mapping[str, BatchField], recipe: Recipe) -> None:
        """Refuse options that would do the wrong thing to this field."""
        return

    # How it decodes.

    def buffer(
        self, field: BatchField, samples: Sequence[SamplePlan], shape: Shape
    ) -> PixelBuffer | None:
        """The memory that its pictures are drawn into, if it has any."""
        return None

    def batch_bytes(self, field: BatchField, samples: Sequence[SamplePlan]) -> int:
        """About how much memory `collate` will take."""
        return 0

    def verbatim_parts(
        self, field: BatchField, samples: Sequence[SamplePlan]
    ) -> Sequence[tuple[int, Member, int]]:
        """If the batch will likely be just stored bytes: each part's row, member and start."""
        return ()

    @abstractmethod
    def decode(self, name: str, sample: OpenSample) -> Any:
        """The field's value; None if it is absent or is drawn. Raises SampleFault."""

    def read(self, name: str, sample: OpenSample) -> Any:
        """What `wl.read` yields."""
        return self.editable(self.decode(name, sample))

    def editable(self, value: Any) -> Any:
        """The value as user code gets it, which may change it."""
        return value

    def blank(self, field: Field, value: Any) -> Any:
        """What dropout leaves of the value."""
        return field.null

    # Which batch keys it gives.

    follows_loaders_dtype: ClassVar[bool] = False  # if its arrays are floats
    must_be_finite: ClassVar[bool] = False

    def extents(self, name: str, sample: DecodedSample) -> Sequence[Sequence[int]]:
        """The F, H, W of each thing in the row that is cut into tokens; or (n,) for n tokens."""
        return ()

    def has_mask(self, field: BatchField) -> bool:
        """Whether `<field>_mask` is among them."""
        return False

    def collate(self, field: BatchField, rows: Rows) -> dict[str, Any]:
        return {field.name: rows.values(field.name)}
