"""Draws a field's pictures and clips straight into their batch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from wdsloader.basics import stopwatch
from wdsloader.basics.lazy import torch
from wdsloader.errors import SampleFault
from wdsloader.fields.clips import UnopenedClip
from wdsloader.fields.field import Field
from wdsloader.fields.kind import BatchColumn, BatchField
from wdsloader.fields.patches import cut_patches, patch_output, resized_again
from wdsloader.fields.read_plan import Wanted, places_of
from wdsloader.fields.recipe import PixelBuffer
from wdsloader.fields.rows import BatchRows
from wdsloader.fields.table import PICTURE, blank_records
from wdsloader.geometry.geometry import Box
from wdsloader.media.masks import MaskReader
from wdsloader.media.output import UINT8, BoundCall, Output, PixelFormat
from wdsloader.media.resample.scaling import resample
from wdsloader.plan.costs import cells
from wdsloader.plan.inputs import Shape

_PIXELS_TOGETHER = 2**24  # Rows that a thread takes at once last a tenth of a second at most.
_LEAST_PIXELS = 2**18  # what any picture counts as


class PatchRows(NamedTuple):
    values: np.ndarray
    grid: Shape
    is_video: bool


def mask_reader(field: Field) -> MaskReader | None:
    """How to read a field, if it is a region mask."""
    return field.mask_reader if field.kind == "mask" else None


class PictureColumn(BatchColumn):
    """The recipe's `decoder` turns bytes into pixels, and its `layout` places those in the batch.

    With a transform, pictures are first drawn as uint8 into memory of their own. A dropped picture
    is not read. A dropped clip is opened for its times, which its partners follow.
    """

    def __init__(
        self, field: BatchField, rows: BatchRows, channels: int, format: PixelFormat
    ) -> None:
        super().__init__(field, rows)
        table, recipe = rows.table, rows.recipe
        self._members = members = table.members[self.name]
        pictures = table.pictures.get(self.name)
        self._pictures = blank_records(members.shape, PICTURE) if pictures is None else pictures
        self._present = table.are_read(self.name)
        self._dropped = table.are_dropped(self.name)
        self._canvases = self._pictures["canvas"] * self._present[..., None]
        self._drawn = self._pictures["size"] * self._present[..., None]  # F falls if a clip ends.
        self._buffer: PixelBuffer = recipe.layout(
            field, self._canvases, rows.shape, channels, format, recipe.on_device
        )
        are_moving = [form is not None and form.kind != "image" for form in members["form"].flat]
        self._are_clips = np.array(are_moving).reshape(members.shape) & self._present
        self._has_clips = self._are_clips.any(axis=1).tolist()
        pixels = int((members["height"].astype(np.int64) * members["width"]).sum()) // len(rows)
        self.rows_together = max(1, _PIXELS_TOGETHER // max(_LEAST_PIXELS, pixels))
        if any(self._has_clips):
            self.rows_together = 1
        self._outputs: dict[tuple[int, int], list[Output]] = {}  # for transforms and patches
        self.patches: dict[int, list[PatchRows]] = {}  # by row

    def sizes(self) -> list[int]:
        shape, dtype = self._buffer.spec
        has_mask = self.field.kind.has_mask(self.field) and not self.rows.recipe.on_device
        return [math.prod(shape) * dtype.itemsize, math.prod(shape) // 3 if has_mask else 0]

    def wanted(self) -> Wanted:
        whole = (self._present & ~self._dropped[:, None]) | self._are_clips
        spans, slots = {}, whole.shape[1]
        for row in itertools.compress(range(len(whole)), self._has_clips):
            for (name, slot), own in self.rows.clips.spans(row).items():
                if name == self.name:
                    spans[row * slots + slot], whole[row, slot] = own, False
        return Wanted(places_of(whole), spans=spans)

    def start(self, clip_threads: int) -> None:
        self._clip_threads, recipe = clip_threads, self.rows.recipe
        self._buffer.pixels = self.rows.lease(*self._buffer.spec)
        is_ordinary = not (recipe.transform or recipe.patches or self.field.kind.name == "mask")
        self._draw_plain = None
        if is_ordinary:
            self._draw_plain = recipe.decoder.plain_drawer(self._buffer.format)

    def is_slow(self, row: int) -> bool:
        return self._has_clips[row]

    # Drawing.

    def fill(self, some: range) -> None:
        self.rows.data.wait(self.name, some)
        rows, slots = self._present[some.start : some.stop].nonzero()
        rows += some.start
        stopwatch.lap("python")
        drawn = self._draw_quickly(rows, slots)
        if len(drawn) < len(rows):
            places = enumerate(zip(rows.tolist(), slots.tolist(), strict=True))
            self._draw_each([place for position, place in places if position not in drawn])
        stopwatch.lap("video" if self._has_clips[some.start] else "image")

    def _draw_quickly(self, rows: np.ndarray, slots: np.ndarray) -> set[int]:
        """Gives the positions of those that it drew. Dropped pictures were not read."""
        if not self._draw_plain or any(map(self._has_clips.__getitem__, rows.tolist())):
            return set()
        pictures, members, at = self._pictures, self._members, (rows, slots)
        plain = zip(
            self.rows.data.all_of(self.name, (rows * members.shape[1] + slots).tolist()),
            zip(members["height"][at].tolist(), members["width"][at].tolist(), strict=True),
            self._buffer.stills(rows, slots, self._drawn[at]),
            pictures["geometry"][at].tolist(),
            self.rows.table.rows["flip"][rows].tolist(),
            pictures["box"][at].tolist(),
            strict=True,
        )
        try:
            return set(self._draw_plain(plain))
        except ValueError:  # The general way tells whose it is.
            return set()

    def _draw_each(self, places: list[tuple[int, int]]) -> None:
        """All calls are bound before any runs, since a decode leaves the caches cold."""
        calls = []
        for row, slot in places:
            try:
                calls.append((row, self._bind(row, slot)))
            except Exception as error:
                self.rows.blame(row, self.name, error)
        stopwatch.lap("python")
        for row, call in calls:
            try:
                call()
            except UnopenedClip as unopened:
                self.rows.blame(row, unopened.args[0], unopened.__cause__)  # type: ignore[arg-type]
            except Exception as error:
                self.rows.blame(row, self.name, error)

    def _bind(self, row: int, slot: int) -> BoundCall:
        rows, outputs = self.rows, self._make_outputs(row, slot)
        if self._dropped[row]:
            return partial(_clear, outputs)
        if self._are_clips[row, slot]:
            return partial(self._draw_clip, row, slot, outputs)
        data, member = rows.data.of(self.name, row, slot), rows.table.member(self.name, row, slot)
        mask = mask_reader(rows.field(self.name, row))
        return rows.recipe.decoder.bind_still(data, member, outputs, mask)

    def _make_outputs(self, row: int, slot: int) -> list[Output]:
        recipe, picture = self.rows.recipe, self._pictures[row, slot]
        size, flip = picture["size"].tolist(), self.rows.table.rows["flip"].item(row)
        pixels, format = self._buffer.view(row, slot, size), self._buffer.format
        if recipe.transform:
            pixels, format = np.empty(pixels.shape, np.uint8), UINT8
        frame, box = tuple(picture["frame"].tolist()), Box(*picture["box"].tolist())
        outputs = [Output(pixels, picture["geometry"], frame, format, flip, box)]
        if picture["patches"] and self.rows.field(self.name, row).resize:
            view = np.empty((3, *pixels.shape[1:]), np.uint8)
            outputs.append(replace(outputs[0], pixels=view, format=UINT8))
        elif picture["patches"]:
            stored = self._members["height"].item(row, slot), self._members["width"].item(row, slot)
            dtype = recipe.format.dtype
            outputs.append(patch_output(picture["patches"], stored, size[0], dtype, flip))
        if recipe.transform or picture["patches"]:
            self._outputs[row, slot] = outputs
        return outputs

    def _draw_clip(self, row: int, slot: int, outputs: list[Output]) -> None:
        rows = self.rows
        if not (taken := rows.clips.take(rows.data, row, (self.name, slot), self._clip_threads)):
            return
        clip, frames = taken
        with clip:
            if not frames:
                raise SampleFault(f"does not fit its clip: it has {len(clip.times)} frames")
            count = clip.render(frames, outputs)
        is_video = self._members["form"][row, slot].kind == "video"
        if self.field.kind.is_aligned and is_video and self._drawn[row, slot, 0] > 1:
            rows.clips.end_by(row, count)
        self._drawn[row, slot, 0] = count

    def _frames(self, row: int, slot: int) -> int:
        """Of a picture, once all of its row are drawn."""
        drawn = self._drawn.item(row, slot, 0)
        return min(drawn, self.rows.clips.frames.item(row)) if self.field.kind.is_aligned else drawn

    # A transform.

    def show(self, row: int, sample: dict[str, Any]) -> None:
        clips = [
            torch.from_numpy(self._outputs[row, slot][0].pixels[:, : self._frames(row, slot)])
            for slot in self.rows.slots(self.name, row)
        ]
        if self.field.many:
            sample[self.name] = clips
        elif clips:
            sample[self.name] = clips[0]

    def take_back(self, row: int, sample: Mapping[str, Any]) -> None:
        for slot in self.rows.slots(self.name, row):
            clip = sample[self.name][slot] if self.field.many else sample[self.name]
            size = self._frames(row, slot), *self._drawn[row, slot, 1:].tolist()
            _store(self.name, clip, self._buffer.view(row, slot, size), self._buffer.format)

    # The end of a row.

    def settle(self, some: range) -> None:
        rows, own = self.rows, slice(some.start, some.stop)
        sizes = self._drawn[own].copy()
        if self._outputs or (rows.table.rows["size"][own, 0] > 1).any():
            for row, slot in np.argwhere(self._present[own]).tolist():
                if some.start + row not in rows.skips:
                    sizes[row, slot, 0] = self._settle_picture(some.start + row, slot)
        sizes[self._dropped[own]] = 0
        self._buffer.finish(some, sizes)

    def _settle_picture(self, row: int, slot: int) -> int:
        """Gives the frames that it shows."""
        count, patches = self._frames(row, slot), self.rows.recipe.patches
        outputs = self._outputs.pop((row, slot), ())
        if patches and len(outputs) > 1:
            pixels, geometry = outputs[1].pixels[:, :count], self._pictures["patches"][row, slot]
            if outputs[1].format == UINT8:  # It is the field's own view, and not yet the encoder's.
                pixels = resized_again(pixels, geometry, self.rows.recipe.format.dtype)
                if self._dropped[row]:
                    pixels[:] = 0
            values, grid = cut_patches(patches, pixels)
            is_video = self._pictures["size"].item(row, slot, 0) > 1
            self.patches.setdefault(row, []).append(PatchRows(values, grid, is_video))
        kind, frames = self.field.kind, self.rows.clips.frames.item(row)
        # Without a mask of its own to say that it is one frame, a still is shown throughout.
        is_held = kind.is_aligned and (kind.name == "mask" or not kind.has_mask(self.field))
        if not (is_held and count == 1 < frames):
            return count
        place = self._buffer.view(row, slot, (frames, *self._drawn[row, slot, 1:].tolist()))
        place[:, 1:] = place[:, :1]
        return place.shape[1]

    def keys(self) -> dict[str, Any]:
        for row, shown in self.rows.repeats:
            self._buffer.repeat(row, shown)
        return self._buffer.keys(self.name, self.field.kind.has_mask(self.field), self.rows)

    def cells(self, cell: Sequence[int]) -> tuple[list[int], int]:
        own = cells(*self._canvases.T, cell=cell).sum(axis=0)  # An absent picture has none.
        slots, *room = self._buffer.room
        takes_room = self.field.kind.is_aligned or self._present.any()
        return own[self.rows.shown].tolist(), slots * cells(*room, cell=cell) if takes_room else 0


def _clear(outputs: list[Output]) -> None:
    for output in outputs:
        output.pixels[:] = 0


def _store(name: str, clip: Any, out: np.ndarray, format: PixelFormat) -> None:
    """Normalise what a transform returned for a picture field into its place in the batch."""
    found = tuple(clip.shape) if isinstance(clip, torch.Tensor) else type(clip).__name__
    if found != out.shape:
        raise ValueError(
            f"transform must keep {name} a tensor of shape {out.shape}, not {found}: batches are "
            "planned before decoding, so sizes are set by `resize` and `frames`"
        )
    if clip.dtype != torch.uint8:
        if not clip.is_floating_point() or clip.min() < -1e-3 or clip.max() > 1 + 1e-3:
            raise ValueError(
                f"transform must return {name} as uint8, or as floats in [0, 1]; "
                "the loader's `dtype` and `normalize` do the rest"
            )
        clip = (clip.float() * 255).round().to(torch.uint8)
    levels = clip.detach().contiguous().numpy()
    unscaled = partial(resample, resized=out.shape[2:], filter="nearest")
    for index in range(out.shape[1]):
        picture = levels[:, index].transpose(1, 2, 0)
        unscaled(picture[..., :3], out[:3, index], format=format)
        if len(out) == 4:
            unscaled(picture[..., 3:], out[3:, index], format=format.of_alpha)
