"""The padded layout: all rows of a picture field in one array."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from wdsloader.basics.lazy import torch
from wdsloader.fields.kind import BatchField
from wdsloader.fields.rows import BatchRows
from wdsloader.fields.tensors import (
    OnDevice,
    clear_outside,
    extent_mask,
    fill_mask,
    normalised,
    to_tensor,
)
from wdsloader.media.output import ARRAY_DTYPES, UINT8, PixelFormat
from wdsloader.media.resample.scaling import channel_affine
from wdsloader.plan.inputs import Shape


class Padded:
    """`pixels` is (B, N, C, F, H, W), where N counts what a pattern matches, and is otherwise 1."""

    packs = False
    pixels: np.ndarray

    def __init__(
        self,
        field: BatchField,
        canvases: np.ndarray,
        shape: Shape,
        channels: int,
        format: PixelFormat,
        on_device: bool,
    ) -> None:
        """`canvases` is (rows, slots, 3) of each picture's F, H and W, with zeros where absent."""
        self._many, self._final_format = field.many, format
        self.format = UINT8 if on_device else format
        rows, slots = canvases.shape[:2]
        if not field.kind.is_aligned:
            shape = tuple(canvases.max(axis=(0, 1)).clip(1).tolist())
        elif field.still:
            shape = (1, shape[1], shape[2])
        self.room = (slots, *shape)
        self.spec = ((rows, slots, channels, *shape), ARRAY_DTYPES[self.format.dtype])
        self._extents = np.zeros((rows, slots, 3), np.int64)

    def view(self, row: int, slot: int, size: Sequence[int]) -> np.ndarray:
        return self.pixels[row, slot, :, : size[0], : size[1], : size[2]]

    def stills(self, rows: np.ndarray, slots: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
        places = zip(rows.tolist(), slots.tolist(), sizes.tolist(), strict=True)
        return [self.pixels[row, slot, :, 0, :h, :w] for row, slot, (_, h, w) in places]

    def finish(self, some: range, sizes: np.ndarray) -> None:
        self._extents[some.start : some.stop] = sizes
        rows, slots = (sizes != self.room[1:]).any(axis=2).nonzero()
        for row, slot in zip(rows.tolist(), slots.tolist(), strict=True):
            clear_outside(self.pixels[some.start + row, slot], sizes[row, slot].tolist())

    def repeat(self, row: int, donor: int) -> None:
        self.pixels[row] = self.pixels[donor]
        self._extents[row] = self._extents[donor]

    def keys(self, name: str, has_mask: bool, rows: BatchRows) -> dict[str, Any]:
        slots = slice(None) if self._many else 0
        if rows.recipe.on_device:
            affine = channel_affine(self._final_format)
            finish = partial(_on_device, name, has_mask, slots, self._final_format.dtype)
            inputs = (self.pixels, self._extents, affine, rows.valid)
            return {name: OnDevice(finish, [torch.from_numpy(array) for array in inputs])}
        keys = {name: to_tensor(self.pixels[:, slots])}
        if has_mask:
            extents = self._extents * rows.valid[:, None, None]
            keys[f"{name}_mask"] = _host_mask(extents, self.pixels.shape[3:], rows)[:, slots]
        return keys

    @staticmethod
    def content_mask(rows: BatchRows, sizes: np.ndarray) -> dict[str, Any]:
        extents, shape = sizes * rows.valid[:, None], rows.shape
        if not rows.recipe.on_device:
            return {"mask": _host_mask(extents, shape, rows)}

        def finish(sent: torch.Tensor) -> dict[str, Any]:
            return {"mask": extent_mask(sent, shape).unsqueeze(1)}

        return {"mask": OnDevice(finish, [torch.from_numpy(extents)])}


def _host_mask(extents: np.ndarray, shape: Sequence[int], rows: BatchRows) -> torch.Tensor:
    mask = rows.lease((*extents.shape[:-1], 1, *shape), np.dtype(bool))
    fill_mask(mask, extents)
    return torch.from_numpy(mask)


def _on_device(
    name: str, has_mask: bool, slots: Any, dtype: str, *inputs: torch.Tensor
) -> dict[str, Any]:
    pixels, extents, affine, valid = inputs
    content = extent_mask(extents, pixels.shape[-3:]).unsqueeze(2)
    keys = {name: normalised(pixels, content, affine, dtype)[:, slots]}
    if has_mask:
        keys[f"{name}_mask"] = (content & valid.view(-1, 1, 1, 1, 1, 1))[:, slots]
    return keys
