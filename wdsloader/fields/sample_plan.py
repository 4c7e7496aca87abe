"""A sample on its way: planned from its index entry, opened, and then decoded."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from wdsloader.errors import Skip
from wdsloader.fields.field import Field
from wdsloader.fields.recipe import Recipe
from wdsloader.geometry.draws import Draws
from wdsloader.geometry.geometry import WHOLE, Box, Geometry, Size
from wdsloader.media.masks import MaskReader
from wdsloader.media.members import Member

Shape = tuple[int, int, int]


class Reading(NamedTuple):
    """How one data set's samples are read."""

    dataset: str
    fields: Mapping[str, Field]
    leading: Sequence[str]
    recipe: Recipe


class PicturePlan(NamedTuple):
    """One picture or clip of a sample. Aligned ones share its geometry and instants."""

    field: str
    slot: int  # among a field's references
    member: Member
    aligned: bool
    geometry: Geometry
    frame: Size  # the size that the geometry was worked out for
    frames: int
    draws: Draws
    patches: Geometry | None = None
    mask: MaskReader | None = None  # how to read it, if it is a region mask
    box: Box = WHOLE  # the part of it that the sample's other pictures show too
    by_time: bool = False  # or else frame by frame


class SamplePlan(NamedTuple):
    """What will be done to one sample, worked out before any of its bytes are read."""

    reading: Reading
    shard: str
    key: str
    members: Mapping[str, Sequence[Member]]  # by field
    columns: Mapping[str, Any]
    draws: Draws | None  # None takes the first of any choice
    filler: bool = False
    frames: int = 1
    original: Size = (1, 1)
    geometry: Geometry = Geometry((1, 1), (0, 0), (1, 1))
    flip: bool = False
    cropped: bool = False  # to its batch's template
    dropped: frozenset[str] = frozenset()
    pictures: Sequence[PicturePlan] = ()
    skip: Skip | None = None  # Such a sample is not read.

    @property
    def place(self) -> str:
        return f"{self.shard}: sample {self.key}"

    @property
    def size(self) -> Shape:
        return self.frames, *self.geometry.content

    def extents(self, field: str) -> list[Shape]:
        """The F, H, W of each of a field's pictures. A still region is held for the whole clip."""
        own = (picture for picture in self.pictures if picture.field == field)
        return [(self.frames if p.mask else p.frames, *p.geometry.size) for p in own]

    def fault(self, field: str, cause: object) -> Skip:
        return Skip(self.shard, self.key, field, str(cause))


class MemberBytes(Protocol):
    @property
    def size(self) -> int:
        """How many have been asked for so far."""

    def of(self, member: Member, start: int = 0, stop: int | None = None) -> memoryview:
        """Wait for a member's bytes, or a span of them. What was not read ahead is read now."""


class OpenSample(NamedTuple):
    """What a field is decoded from."""

    plan: SamplePlan
    data: MemberBytes
    seconds: tuple[float, float] | None = None  # the part of its clips that the frames cover
    doubts: list[tuple[str, str]] | None = None  # gathers (field, doubt), to be warned of once

    def field(self, name: str) -> Field:
        return self.plan.reading.fields[name]

    def members(self, name: str) -> Sequence[Member]:
        return self.plan.members.get(name, ())

    def doubt(self, name: str, doubt: str) -> None:
        if self.doubts is not None:
            self.doubts.append((name, doubt))


class PatchRows(NamedTuple):
    values: np.ndarray
    grid: Shape
    is_video: bool


class DecodedSample(NamedTuple):
    """Its pictures are in the batch's buffers, and all else is here."""

    plan: SamplePlan
    skip: Skip | None
    frames: int = 1  # fewer than planned if a clip ended early
    fps: float = 0.0
    values: Mapping[str, Any] = {}
    patches: Sequence[PatchRows] = ()
    doubts: list[tuple[str, str]] = []  # noqa: RUF012 (that of a failed sample, never added to)

    @property
    def size(self) -> Shape:
        return self.frames, *self.plan.geometry.content

    def emptied(self) -> "DecodedSample":
        """What a report needs, without a hold on the sample's bytes."""
        return DecodedSample(self.plan, self.skip, self.frames, self.fps, {}, (), self.doubts)

    @property
    def is_valid(self) -> bool:
        return not (self.skip or self.plan.filler)
