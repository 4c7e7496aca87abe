"""The kinds for cached latents. They come as stored, and each field keeps its own shape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from wdsloader.errors import SampleFault
from wdsloader.fields.field import Field, KindName
from wdsloader.fields.kind import BatchField, Candidates, PlannedSamples, Rows
from wdsloader.fields.kinds.array import Array, check_batchable
from wdsloader.fields.recipe import Recipe
from wdsloader.fields.sample_plan import DecodedSample, OpenSample
from wdsloader.fields.stacking import as_list, pack_with_masks, stack_with_mask
from wdsloader.geometry.frames import ALL_FRAMES
from wdsloader.geometry.policy import StoredSize
from wdsloader.media.members import PICTURE_KINDS, Member


class Latent(Array):
    name: ClassVar[KindName] = "latent"
    lead = 1
    must_be_finite = True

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

    def _load(self, name: str, member: Member, sample: OpenSample) -> np.ndarray:
        return _with_frames(super()._load(name, member, sample))

    def _check_shape(self, name: str, shape: tuple[int, ...], sample: OpenSample) -> None:
        if len(shape) not in (3, 4) and shape[:-4] != (1,):
            raise SampleFault(f"is not a latent of (C, H, W) or (C, F, H, W): it is {shape}")
        if len(shape) == 4 and shape[0] == 1 < shape[1]:
            raise SampleFault(
                f"is ambiguous: {shape} may be an image's (1, C, H, W), with a batch axis, or a "
                "clip of one channel. Save an image as (C, H, W), or such a clip as (1, 1, F, H, W)"
            )

    def blank(self, field: Field, value: Any) -> Any:
        if isinstance(value, list):
            return [self.blank(field, one) for one in value]
        return None if (blank := super().blank(field, value)) is None else _with_frames(blank)

    def extents(self, name: str, sample: DecodedSample) -> Sequence[Sequence[int]]:
        return [latent.shape[1:] for latent in as_list(sample.values.get(name))]

    def collate(self, field: BatchField, rows: Rows) -> dict[str, Any]:
        if rows.recipe.pack:
            return pack_with_masks(field, rows, lambda latent: (1, *latent.shape[1:]))
        by_row = [as_list(value) for value in rows.values(field.name)]
        slots = max(1, *map(len, by_row))
        latents = [one for own in by_row for one in (*own, *[None] * (slots - len(own)))]
        channels = {len(latent) for latent in latents if latent is not None}
        check_batchable(field, rows, channels)
        at_least = (1, 1, 1)
        if self.lead and _latents_lead(rows.fields):
            # The plan's shape is that of each sample's last leading field.
            sets_shape = any(_last_leading(sample) == field.name for sample in rows.samples)
            at_least = rows.shape if sets_shape or rows.recipe.pad_to or not channels else at_least
            latents = [_cropped(one, rows) for one in latents] if rows.is_stand_in else latents
        depth = max(channels) if channels else _others_channels(rows)
        batch, mask = stack_with_mask(field, latents, rows, (depth, *at_least), slice(1, None))
        mask = mask.unsqueeze(1)
        if field.many:
            batch, mask = (tensor.unflatten(0, (-1, slots)) for tensor in (batch, mask))
        return {field.name: batch, f"{field.name}_mask": mask}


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

    def decode(self, name: str, sample: OpenSample) -> Any:
        if not sample.field(name).is_pattern:
            return super().decode(name, sample)
        return [self._load(name, member, sample) for member in sample.members(name)]


def _with_frames(latent: np.ndarray) -> np.ndarray:
    return latent[:, None] if latent.ndim == 3 else latent.reshape(latent.shape[-4:])


def _latents_lead(fields: Mapping[str, BatchField]) -> bool:
    return max(field.kind.lead for field in fields.values()) == Latent.lead


def _last_leading(sample: Any) -> str | None:
    present = [n for n in sample.plan.reading.leading if sample.values.get(n) is not None]
    return present[-1] if present else None


def _cropped(latent: np.ndarray | None, rows: Rows) -> np.ndarray | None:
    """A stand-in's pictures are resized to fit the batch, which latents can't be."""
    return None if latent is None else latent[:, *map(slice, rows.shape)]


def _others_channels(rows: Rows) -> int:
    """For a field that no row has."""
    names = [name for name, field in rows.fields.items() if isinstance(field.kind, Latent)]
    others = [one for name in names for value in rows.values(name) for one in as_list(value)]
    return max(map(len, others), default=0)
