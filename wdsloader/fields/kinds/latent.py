"""The kinds for cached latents. They come as stored, and each field keeps its own shape."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from wdsloader.errors import SampleFault
from wdsloader.fields.arrays.columns import unbatchable
from wdsloader.fields.arrays.layout import ArrayShape
from wdsloader.fields.field import Field, KindName
from wdsloader.fields.kind import BatchField, Candidates, PlannedSamples
from wdsloader.fields.kinds.array import Array
from wdsloader.fields.recipe import Recipe
from wdsloader.fields.rows import BatchRows
from wdsloader.geometry.frames import ALL_FRAMES
from wdsloader.geometry.policy import StoredSize
from wdsloader.media.members import PICTURE_KINDS


class Latent(Array):
    name: ClassVar[KindName] = "latent"
    lead = 1
    may_be_bias = False

    def claims(self, found: Candidates) -> bool:
        return found.has("array") and (found.name in ("source", "target") or "latent" in found.name)

    def sample_shapes(self, first: np.ndarray, second: np.ndarray) -> dict[str, np.ndarray]:
        """Latents are never resampled, so the target stands for both."""
        names = ("height", "width", "frames")
        shapes = {n: np.where(second["frames"] > 0, second[n], first[n]) for n in names}
        return shapes | {"seconds": np.zeros(len(first))}

    def planned_extents(self, name: str, stored: np.ndarray, samples: PlannedSamples) -> np.ndarray:
        sides = [stored[side] for side in ("frames", "height", "width")]
        extents = np.stack([stored["frames"] > 0, *sides], axis=-1).astype(np.int64)
        if (dropped := samples.with_null(name)) is not None:
            field = samples.reading.fields[name]
            null = np.shape(field.null)
            extents[dropped, :, 1:] = (1, *null[1:]) if len(null) == 3 else null[-3:]
            extents[dropped, :, 0] |= not self.is_many(field)
        return extents

    def check(self, field: BatchField, fields: Mapping[str, BatchField], recipe: Recipe) -> None:
        super().check(field, fields, recipe)
        reshapes = not isinstance(recipe.policy, StoredSize) or recipe.frames is not ALL_FRAMES
        if recipe.flip or (reshapes and _latents_lead(fields)):
            raise ValueError("latents are delivered as stored: drop resize, frames and flip")

    def delivered(self, shape: ArrayShape, holds_floats: bool) -> ArrayShape:
        if len(shape) not in (3, 4) and shape[:-4] != (1,):
            raise SampleFault(f"is not a latent of (C, H, W) or (C, F, H, W): it is {shape}")
        if len(shape) == 4 and shape[0] == 1 < shape[1]:
            raise SampleFault(
                f"is ambiguous: {shape} may be an image's (1, C, H, W), with a batch axis, or a "
                "clip of one channel. Save an image as (C, H, W), or such a clip as (1, 1, F, H, W)"
            )
        return (shape[0], 1, *shape[1:]) if len(shape) == 3 else shape[-4:]

    def _null_shape(self, null: np.ndarray, axes: int | None) -> ArrayShape:
        is_image_in_a_batch = null.ndim == 4 and null.shape[0] == 1
        return self.delivered(null.shape[is_image_in_a_batch:], True)

    def features(self, shape: ArrayShape) -> tuple[int, ...]:
        return shape[:1]

    def describe_features(self, features: tuple[int, ...]) -> str:
        return f"{features[0]} channels"

    def least_shape(
        self, field: BatchField, shapes: set[ArrayShape], rows: BatchRows
    ) -> ArrayShape:
        channels = {shape[0] for shape in shapes}
        if len(channels) > 1:
            raise unbatchable(field, shapes, rows)
        sides = (1, 1, 1)
        if field.may_lead and (rows.recipe.pad_to or not shapes or _sets_shape(field, rows)):
            sides = rows.shape
        return channels.pop() if channels else _usual_channels(field, rows), *sides

    def fitted(self, field: BatchField, arrays: list[Any], rows: BatchRows) -> list[Any]:
        """A stand-in's pictures are resized to fit the batch, which latents can't be."""
        if not (rows.is_stand_in and field.may_lead) or rows.recipe.pack:
            return arrays
        return [None if one is None else one[:, *map(slice, rows.shape)] for one in arrays]

    def masked_axes(self, count: int) -> slice:
        return slice(1, None)

    def marked_when_zeros(self, extent: ArrayShape) -> None:
        return None

    def extent(self, shape: ArrayShape) -> tuple[int, ...]:
        return 1, *shape[1:]


class LatentReference(Latent):
    """Latents of reference pictures: any number, and no part of the sample's shape."""

    name = "latent_reference"
    stands_in_for = ("reference", "latent")
    takes_several = True
    lead = 0

    def claims(self, found: Candidates) -> bool:
        field = found.field
        if found.has(*PICTURE_KINDS) or not (found.has("array") or field.kind == "latent"):
            return False
        is_named = "ref" in field.suffixes.lower() or "ref" in found.name.lower()
        return field.kind == "reference" or (field.is_pattern and is_named)

    def is_many(self, field: Field) -> bool:
        return field.is_pattern


def _latents_lead(fields: Mapping[str, BatchField]) -> bool:
    return max(field.kind.lead for field in fields.values()) == Latent.lead


def _sets_shape(field: BatchField, rows: BatchRows) -> bool:
    """Whether it is the last leading field that some row has, whose shape the plan took."""
    members = rows.table.members
    for reading in set(rows.readings):
        if field.name == reading.leading[-1]:
            return True
        if field.name in reading.leading:
            is_alone = members[field.name]["present"] & ~members[reading.leading[-1]]["present"]
            if np.count_nonzero(is_alone):
                return True
    return False


def _usual_channels(field: BatchField, rows: BatchRows) -> int:
    """For a field that no row has: those that it has elsewhere, or those of the other latents."""
    for reading in rows.table.readings:
        if field.name in reading.usual_features:
            return reading.usual_features[field.name][0]
    names = [name for name, other in rows.fields.items() if isinstance(other.kind, Latent)]
    forms = {form for name in names for form in rows.table.members[name]["form"].flat if form}
    return max((form.shape[-4:][0] for form in forms if form.shape), default=0)
