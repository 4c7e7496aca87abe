"""The packed layout: a field is a list with an entry for each row, and nothing is padded.

An entry is a tensor, None if the row lacks the field, or a list of tensors for a pattern. All
entries of a field are views of one buffer.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from wdsloader.basics.lazy import torch
from wdsloader.fields.kind import BatchField
from wdsloader.fields.rows import BatchRows
from wdsloader.fields.tensors import OnDevice, clear_outside, normalised, to_tensor
from wdsloader.media.output import ARRAY_DTYPES, UINT8, PixelFormat
from wdsloader.media.resample.scaling import channel_affine
from wdsloader.plan.inputs import Shape


class Packed:
    """`pixels` is flat, and holds each picture's (C, F, H, W) after the last."""

    packs = True
    pixels: np.ndarray
    room = (0, 0, 0, 0)

    def __init__(
        self,
        field: BatchField,
        canvases: np.ndarray,
        shape: Shape,
        channels: int,
        format: PixelFormat,
        on_device: bool,
    ) -> None:
        self._field, self._final_format = field, format
        self.format = UINT8 if on_device else format
        # For each row's pictures: where each starts, and its shape.
        self._places: list[list[tuple[int, tuple[int, ...]]]] = []
        self._extents: list[list[Sequence[int]]] = [[] for _ in canvases]
        size = 0
        for own in canvases.tolist():
            self._places.append([])
            for canvas in filter(any, own):
                self._places[-1].append((size, (channels, *canvas)))
                size += channels * math.prod(canvas)
        self.spec = ((size,), ARRAY_DTYPES[self.format.dtype])

    def view(self, row: int, slot: int, size: Sequence[int]) -> np.ndarray:
        return cut(self.pixels, *self._places[row][slot])[:, *map(slice, size)]

    def stills(self, rows: np.ndarray, slots: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
        views = map(self.view, rows.tolist(), slots.tolist(), sizes.tolist())
        return [view[:, 0] for view in views]

    def finish(self, some: range, sizes: np.ndarray) -> None:
        for row, own in zip(some, sizes.tolist(), strict=True):
            self._extents[row] = own[: len(self._places[row])]
            for place, extent in zip(self._places[row], own, strict=False):
                clear_outside(cut(self.pixels, *place), extent)

    def repeat(self, row: int, donor: int) -> None:
        self._places[row], self._extents[row] = self._places[donor], self._extents[donor]

    def keys(self, name: str, has_mask: bool, rows: BatchRows) -> dict[str, Any]:
        make = partial(_keys, self._field, has_mask, self._places, self._extents, rows.valid)
        if not rows.recipe.on_device:
            return make("uint8", to_tensor(self.pixels))
        inputs = [self.pixels, channel_affine(self._final_format)]
        finish = partial(make, self._final_format.dtype)
        return {name: OnDevice(finish, [torch.from_numpy(array) for array in inputs])}

    @staticmethod
    def content_mask(rows: BatchRows, sizes: np.ndarray) -> dict[str, Any]:
        shapes = rows.table.rows["canvas"][rows.shown].tolist()
        extents = (sizes * rows.valid[:, None]).tolist()
        if not rows.recipe.on_device:
            return {"mask": list(map(_host_mask, shapes, extents))}

        def finish(like: torch.Tensor) -> dict[str, Any]:
            return {"mask": list(map(partial(_mask, like), shapes, extents))}

        return {"mask": OnDevice(finish, [torch.from_numpy(rows.valid)])}


def _keys(
    field: BatchField,
    has_mask: bool,
    places: Sequence[Sequence[Any]],
    extents: Sequence[Sequence[Any]],
    valid: np.ndarray,
    dtype: str,
    flat: torch.Tensor,
    affine: torch.Tensor | None = None,
) -> dict[str, Any]:
    """`flat` is normalised by `affine`, unless `dtype` is uint8."""
    pictures, masks = [], list[list[Any]]()
    for own, drawn, is_valid in zip(places, extents, valid.tolist(), strict=True):
        pictures.append(row := [cut(flat, *place) for place in own])
        masks.append([])
        for slot, extent in enumerate(drawn if has_mask or dtype != "uint8" else ()):
            content = _mask(flat, row[slot].shape[1:], extent)
            row[slot] = normalised(row[slot], content, affine, dtype)
            masks[-1].append(content & is_valid)
    keys = {field.name: entries(field, pictures)}
    return keys | {f"{field.name}_mask": entries(field, masks)} if has_mask else keys


def entries(field: BatchField, by_row: Sequence[list[torch.Tensor]]) -> list[Any]:
    return [own if field.many else next(iter(own), None) for own in by_row]


def cut(flat: Any, start: int, shape: Sequence[int]) -> Any:
    return flat[start : start + math.prod(shape)].reshape(tuple(shape))


def _host_mask(shape: Sequence[int], extent: Sequence[int]) -> torch.Tensor:
    """As `_mask`. Each call into torch would hand the GIL over."""
    mask = np.empty((1, *shape), bool)
    mask.fill(True)
    clear_outside(mask, extent)
    return torch.from_numpy(mask)


def _mask(like: torch.Tensor, shape: Sequence[int], extent: Sequence[int]) -> torch.Tensor:
    """(1, F, H, W) on the device of `like`."""
    mask = like.new_zeros((1, *shape), dtype=torch.bool)
    mask[:, *map(slice, extent)] = True
    return mask
