"""The kinds that are drawn: pictures, region masks and references.

The recipe's `decoder` turns their bytes into pixels, and its `layout` places those in the batch.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from wdsloader.fields.field import DEFAULT_FIELDS, Field
from wdsloader.fields.kind import BatchField, Candidates, Kind, PlannedSamples, Rows
from wdsloader.fields.patches import patch_geometry
from wdsloader.fields.recipe import PixelBuffer
from wdsloader.fields.sample_plan import DecodedSample, OpenSample, PicturePlan, SamplePlan, Shape
from wdsloader.geometry.draws import Draws
from wdsloader.geometry.frames import ALL_FRAMES, available_frames
from wdsloader.geometry.policy import as_policy
from wdsloader.lazy import torch
from wdsloader.media.masks import MaskReader
from wdsloader.media.members import PICTURE_KINDS
from wdsloader.media.output import ARRAY_DTYPES, UINT8, PixelFormat
from wdsloader.plan.sizing import planned_frames, planned_sizes

_ATTENTION_MASK = re.compile("att|text|prompt|token|emb")


@dataclass(frozen=True, eq=False)
class Clip:
    """`pixels` is uint8 (3, F, H, W), upright, in sRGB. `times` are seconds from the first frame.

    An image has one frame and an `fps` of 0. A clip of variable rate has its mean.
    """

    pixels: torch.Tensor
    fps: float
    times: list[float]


class Pixels(Kind):
    member_kinds: ClassVar[tuple[str, ...]] = PICTURE_KINDS
    settings: ClassVar[tuple[str, ...]] = ("dtype", "patches")
    channels = 3

    def pixel_format(self, field: Field, loaders: PixelFormat) -> PixelFormat:
        if field.dtype in (None, loaders.dtype):
            return loaders
        if field.dtype not in ARRAY_DTYPES:
            raise ValueError(f"pixels are {', '.join(ARRAY_DTYPES)}, not {field.dtype}")
        if field.dtype == "uint8":
            return UINT8
        normalised = PixelFormat("", (0.5,) * 3, (0.5,) * 3) if loaders == UINT8 else loaders
        return replace(normalised, dtype=field.dtype)

    def check(self, field: BatchField, fields: Any, recipe: Any) -> None:
        self.pixel_format(field.spec, recipe.format)

    def planned_extents(self, name: str, stored: np.ndarray, samples: PlannedSamples) -> np.ndarray:
        extents = np.empty((*stored.shape, 4), np.int64)
        extents[..., 0] = (stored["frames"] > 0) | (stored["first_axis"] != 0)
        extents[..., 1:] = samples.size[:, None, :3]
        if self.lead:  # A still beside a clip stays one frame, while a region is held.
            extents[stored["frames"] == 1, 1] = 1
        return extents

    def plan_pictures(self, name: str, sample: SamplePlan) -> Sequence[PicturePlan]:
        assert sample.draws is not None
        patches, pictures = sample.reading.recipe.patches, []
        for slot, member in enumerate(sample.members[name]):
            frames = sample.frames if member.frames > 1 else 1
            picture = PicturePlan(
                name, slot, member, True, sample.geometry, sample.original, frames, sample.draws
            )
            picture = self._adapt(picture, sample)
            if patches and name in patches.fields:
                whole = patch_geometry(patches, member.height, member.width, picture.draws)
                picture = picture._replace(patches=whole)
            pictures.append(picture)
        return pictures

    def _adapt(self, picture: PicturePlan, sample: SamplePlan) -> PicturePlan:
        return picture

    def buffer(self, field: BatchField, samples: Sequence[SamplePlan], shape: Shape) -> PixelBuffer:
        recipe = samples[0].reading.recipe
        format = self.pixel_format(field.spec, recipe.format)
        return recipe.layout(field, samples, shape, self.channels, format, recipe.on_device)

    def decode(self, name: str, sample: OpenSample) -> None:
        return None

    def read(self, name: str, sample: OpenSample) -> Any:
        from wdsloader.fields.cpu_decoder import decode_whole  # The shard tools need no FFmpeg.

        field, clips = sample.field(name), []
        for member in sample.members(name):
            pixels, fps, times = decode_whole(sample.data.of(member), member, self._mask(field))
            clips.append(Clip(torch.from_numpy(pixels), fps, times))
        return clips if field.is_pattern else next(iter(clips), None)

    def _mask(self, field: Field) -> MaskReader | None:
        return None

    def extents(self, name: str, sample: DecodedSample) -> Sequence[Sequence[int]]:
        return sample.plan.extents(name)

    def has_mask(self, field: BatchField) -> bool:
        return field.irregular

    def collate(self, field: BatchField, rows: Rows) -> dict[str, Any]:
        return rows.buffers[field.name].keys(field.name, self.has_mask(field), rows)


class Picture(Pixels):
    name = "picture"
    settings = (*Pixels.settings, "fit", "sync")
    lead = 2
    is_aligned = True

    def claims(self, found: Candidates) -> bool:
        is_absent = not found.named and not found.field.columns
        return found.has(*PICTURE_KINDS) or (is_absent and found.name in ("source", "target"))


class Mask(Pixels):
    name = "mask"
    member_kinds = (*PICTURE_KINDS, "array")
    settings = ("dtype", "mask", "fit", "sync")
    is_aligned = True
    channels = 1

    def claims(self, found: Candidates) -> bool:
        if found.field.mask:
            return True
        if found.field.suffixes.lower().partition(".")[0] != "mask" or found.name in DEFAULT_FIELDS:
            return False
        beside_pictures = any(slot.kind in PICTURE_KINDS for slot in found.others)
        is_region = beside_pictures and not _ATTENTION_MASK.search(found.name.lower())
        return found.has(*PICTURE_KINDS) or (found.has("array") and is_region)

    def pixel_format(self, field: Field, loaders: PixelFormat) -> PixelFormat:
        """A region runs from 0 to 1, whatever the pictures' normalisation."""
        return PixelFormat(super().pixel_format(field, loaders).dtype)

    def _mask(self, field: Field) -> MaskReader:
        return field.mask_reader

    def _adapt(self, picture: PicturePlan, sample: SamplePlan) -> PicturePlan:
        member, geometry = picture.member, picture.geometry
        is_array = member.kind == "array"  # Its size and length show only once it is read.
        return picture._replace(
            geometry=replace(geometry, filter="nearest"),  # Its levels are labels.
            frames=sample.frames if is_array else picture.frames,
            mask=self._mask(sample.reading.fields[picture.field]),
        )


class Reference(Pixels):
    """A picture with its own size and instants. It shares only the sample's flip."""

    name = "reference"
    takes_several = True

    def claims(self, found: Candidates) -> bool:
        field = found.field
        return field.resize is not None or (field.is_pattern and found.has(*PICTURE_KINDS))

    def is_many(self, field: Field) -> bool:
        return field.is_pattern

    def has_mask(self, field: BatchField) -> bool:
        return True

    def planned_extents(self, name: str, stored: np.ndarray, samples: PlannedSamples) -> np.ndarray:
        recipe, own = samples.reading.recipe, samples.reading.fields[name].resize
        policy = as_policy(own) if own else recipe.policy
        extents = np.zeros((*stored.shape, 4), np.int64)
        for slot in range(stored.shape[1]):
            present = np.flatnonzero(stored["frames"][:, slot])
            members = stored[present, slot]

            def draws(slot: int = slot, present: np.ndarray = present) -> Draws:
                return Draws(samples.draws().key[present]).child(f"{name} {slot}")

            size = planned_sizes(members, policy, ALL_FRAMES, draws)
            frames = np.where(members["frames"] > 1, planned_frames(members, recipe.frames), 1)
            count = np.where(frames * size[:, 3] > 0, 1, -1)
            extents[present, slot] = np.column_stack([count, frames, size[:, 1:3]])
        return extents

    def _adapt(self, picture: PicturePlan, sample: SamplePlan) -> PicturePlan:
        recipe, member = sample.reading.recipe, picture.member
        own = sample.reading.fields[picture.field].resize
        draws = picture.draws.child(f"{picture.field} {picture.slot}")
        frame, frames = (member.height, member.width), 1
        if member.frames > 1:
            available = available_frames(recipe.frames, member.frames, member.seconds)
            frames = recipe.frames.used(int(available))
        geometry = (as_policy(own) if own else recipe.policy).draw(*frame, draws)
        return picture._replace(
            aligned=False, geometry=geometry, frame=frame, frames=frames, draws=draws
        )
