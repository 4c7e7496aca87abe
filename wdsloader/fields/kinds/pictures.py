"""The kinds that are drawn: pictures, region masks and references.

Each says how its pictures are sized. `PictureColumn` draws them into the batch.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from wdsloader.basics.lazy import torch
from wdsloader.fields.field import DEFAULT_FIELDS, Field
from wdsloader.fields.kind import BatchColumn, BatchField, Candidates, Kind, PlannedSamples
from wdsloader.fields.pairing import aligned_fields
from wdsloader.fields.patches import Patches, patch_geometry
from wdsloader.fields.picture_column import PictureColumn, mask_reader
from wdsloader.fields.rows import BatchRows
from wdsloader.fields.sizing import size_pictures
from wdsloader.fields.table import PICTURE, BatchTable, blank_records
from wdsloader.geometry.draws import Draws
from wdsloader.geometry.frames import ALL_FRAMES
from wdsloader.geometry.geometry import WHOLE, Geometry
from wdsloader.geometry.policy import as_policy
from wdsloader.media.members import PICTURE_KINDS
from wdsloader.media.output import ARRAY_DTYPES, UINT8, PixelFormat
from wdsloader.plan.sizing import planned_frames, planned_sizes

_ATTENTION_MASK = re.compile("att|text|prompt|token|emb")


@dataclass(frozen=True, eq=False)
class Clip:
    """`pixels` is uint8 (C, F, H, W), upright, in sRGB. `times` are seconds from the first frame.

    An image has one frame and an `fps` of 0. A clip of variable rate has its mean.
    """

    pixels: torch.Tensor
    fps: float
    times: list[float]


class Pixels(Kind):
    member_kinds: ClassVar[tuple[str, ...]] = PICTURE_KINDS
    settings: ClassVar[tuple[str, ...]] = ("dtype", "patches", "channels")
    has_tokens = True
    channels = 3  # unless the field says 4

    def pixel_format(self, field: Field, loaders: PixelFormat) -> PixelFormat:
        if field.dtype in (None, loaders.dtype):
            return loaders
        if field.dtype not in ARRAY_DTYPES:
            raise ValueError(f"pixels are {', '.join(ARRAY_DTYPES)}, not {field.dtype}")
        if field.dtype == "uint8":
            return UINT8
        if loaders == UINT8:
            return PixelFormat(field.dtype, (0.5,) * 3, (0.5,) * 3)
        return replace(loaders, dtype=field.dtype)

    def is_many(self, field: Field) -> bool:
        return self.takes_several and field.is_pattern

    def check(self, field: BatchField, fields: Any, recipe: Any) -> None:
        self.pixel_format(field.spec, recipe.format)
        if field.spec.channels not in (None, 3, 4):
            raise ValueError(f"the field {field.name} is a picture, so it has 3 channels, or 4")

    def info(self, field: BatchField, recipe: Any) -> dict[str, Any]:
        colours = self.pixel_format(field.spec, recipe.format)
        return super().info(field, recipe) | {
            "mean": [*colours.mean, colours.of_alpha.mean[0]],
            "std": [*colours.std, colours.of_alpha.std[0]],
            "moves": self.is_aligned and not field.still,
        }

    def planned_extents(self, name: str, stored: np.ndarray, samples: PlannedSamples) -> np.ndarray:
        extents = np.empty((*stored.shape, 4), np.int64)
        extents[..., 0] = (stored["frames"] > 0) | (stored["first_axis"] != 0)
        extents[..., 1:] = samples.size[:, None, :3]
        if self.lead:  # A still beside a clip stays one frame, while a region is held.
            extents[stored["frames"] == 1, 1] = 1
        return extents

    def plan(self, name: str, table: BatchTable) -> None:
        pictures = table.pictures[name] = blank_records(table.members[name].shape, PICTURE)
        pictures["box"] = WHOLE
        self._place(name, table, pictures)
        patches = table.readings[0].recipe.patches
        if patches and name in patches.fields:
            _plan_patches(name, table, patches)

    def _place(self, name: str, table: BatchTable, pictures: np.ndarray) -> None:
        """An aligned picture takes its sample's geometry. A still stays one frame."""
        rows = table.rows[:, None]
        pictures["frame"] = rows["original"]
        for column in ("geometry", "size", "canvas", "draws"):
            pictures[column] = rows[column]
        are_stills = table.members[name]["frames"] <= 1
        pictures["size"][are_stills, 0] = pictures["canvas"][are_stills, 0] = 1

    def column(self, field: BatchField, rows: BatchRows) -> BatchColumn:
        format = self.pixel_format(field.spec, rows.recipe.format)
        return PictureColumn(field, rows, field.spec.channels or self.channels, format)

    def decode(self, name: str, rows: BatchRows, row: int) -> Any:
        """At the stored size. A batch's pictures are drawn by its column instead."""
        from wdsloader.fields.cpu_decoder import decode_whole  # The shard tools need no FFmpeg.

        field, clips = rows.field(name, row), []
        for slot in rows.slots(name, row):
            data, member = rows.data.of(name, row, slot), rows.table.member(name, row, slot)
            pixels, fps, times = decode_whole(data, member, mask_reader(field), field.channels == 4)
            clips.append(Clip(torch.from_numpy(pixels), fps, times))
        if self.is_many(field):
            return clips
        return next(iter(clips), None)

    def has_mask(self, field: BatchField) -> bool:
        return field.irregular or field.many


def _plan_patches(name: str, table: BatchTable, patches: Patches) -> None:
    members, pictures = table.members[name], table.pictures[name]
    sizes = np.stack([members["height"], members["width"]], axis=2)
    if table.readings[0].fields[name].resize:
        sizes = pictures["size"][..., 1:]
    by_size: dict[tuple[int, int], Geometry] = {}
    for row, slot in np.argwhere(table.are_read(name)).tolist():
        size = sizes.item(row, slot, 0), sizes.item(row, slot, 1)
        try:
            if size not in by_size:
                draws = Draws(pictures["draws"].item(row, slot))
                by_size[size] = patch_geometry(patches, *size, draws)
            pictures["patches"][row, slot] = by_size[size]
        except ValueError as error:
            table.fail(row, name, f"can't be resized: {error}")


class Picture(Pixels):
    """It has the source's geometry and instants. A pattern gives a list of such pictures."""

    name = "picture"
    takes_several = True
    settings = (*Pixels.settings, "fit", "sync")
    lead = 2
    is_aligned = True

    def claims(self, found: Candidates) -> bool:
        is_absent = not found.named and not found.field.columns
        return found.has(*PICTURE_KINDS) or (is_absent and found.name in ("source", "target"))

    def check(self, field: BatchField, fields: Any, recipe: Any) -> None:
        super().check(field, fields, recipe)
        specs = {name: one.spec for name, one in fields.items()}
        others = [name for name in aligned_fields(specs)[1:] if specs[name].kind == "picture"]
        measured = [name for name in others if specs[name].fit == "measured"]
        if field.spec.fit == "measured" and (field.many or len(measured) > 1 or not others):
            raise ValueError(
                f'the field {field.name} has fit="measured", which is for a source\'s one target: '
                "`audit` measures no other picture"
            )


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

    def _place(self, name: str, table: BatchTable, pictures: np.ndarray) -> None:
        super()._place(name, table, pictures)
        rows, forms = table.rows, table.members[name]["form"]
        pictures["canvas"] = rows["canvas"][:, None]  # A still region is held for the whole clip.
        nearest: dict[int, Geometry] = {}  # Its levels are labels.
        for row, slot in np.argwhere(table.are_read(name)).tolist():
            geometry = rows["geometry"][row]
            if id(geometry) not in nearest:
                nearest[id(geometry)] = replace(geometry, filter="nearest")
            pictures["geometry"][row, slot] = nearest[id(geometry)]
            if forms[row, slot].kind == "array":  # Its length shows only once it is read.
                pictures["size"][row, slot] = rows["size"][row]


class Reference(Pixels):
    """A picture with its own size and instants. It shares only the sample's flip."""

    name = "reference"
    takes_several = True

    def claims(self, found: Candidates) -> bool:
        field = found.field
        return field.resize is not None or (field.is_pattern and found.has(*PICTURE_KINDS))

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

    def _place(self, name: str, table: BatchTable, pictures: np.ndarray) -> None:
        reading = table.readings[0]
        own = reading.fields[name].resize
        policy = as_policy(own) if own else reading.recipe.policy
        for slot in range(pictures.shape[1]):
            present = np.flatnonzero(table.are_read(name)[:, slot])
            members = table.members[name][present, slot]
            draws = Draws(table.rows["draws"][present]).child(f"{name} {slot}")
            sizing = size_pictures(members, policy, reading.recipe.frames, draws, fits_stills=True)
            for number, cause in sizing.refused.items():
                table.fail(present[number], name, cause)
            column = pictures[:, slot]
            column["geometry"][present], column["frame"][present] = sizing.geometry, sizing.original
            column["size"][present], column["canvas"][present] = sizing.size, sizing.canvas
            column["draws"][present] = draws.key
