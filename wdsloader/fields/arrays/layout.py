"""Where each array of a field lies in its batch, and the masks that say so."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from wdsloader.basics.lazy import torch
from wdsloader.fields.kind import BatchField
from wdsloader.fields.rows import BatchRows
from wdsloader.fields.tensors import to_tensor

ArrayShape = tuple[int, ...]


@functools.lru_cache(4096)
def _strides(shape: ArrayShape) -> ArrayShape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class ArrayLayout:
    """All arrays lie in one flat buffer. An array's *place* is `row * slots + slot`.

    `shapes` has None for an empty place. Each place has the shape `padded`, or if that is None, the
    batch is packed, and each takes only the room of its array. A mask covers the axes `masked`,
    after an axis of 1 if those leave out the channels.
    """

    def __init__(
        self,
        shapes: Sequence[ArrayShape | None],
        slots: int,
        padded: ArrayShape | None,
        masked: slice,
    ) -> None:
        self.shapes, self.slots, self.padded, self.masked = list(shapes), slots, padded, masked
        if padded is None:
            self._sizes = [0 if shape is None else math.prod(shape) for shape in shapes]
        else:
            self._sizes = [math.prod(padded)] * len(shapes)
        self.has_padding = padded is not None and shapes.count(padded) < len(shapes)
        self.starts = [0, *itertools.accumulate(self._sizes)]
        self.size = self.starts[-1]

    def room(self, flat: np.ndarray, place: int) -> np.ndarray:
        """All of a place, with its padding."""
        return flat[self.starts[place] : self.starts[place + 1]]

    def put(self, flat: np.ndarray, place: int, array: np.ndarray | None) -> None:
        """Write an array and its padding. The array may lie at the start of this very place."""
        room = self.room(flat, place)
        if array is None:
            room[:] = 0
        elif self.padded is None or array.shape[1:] == self.padded[1:]:
            room[: array.size] = array.reshape(-1)  # NumPy skips a copy onto itself.
            room[array.size :] = 0
        else:
            array = array.copy() if np.may_share_memory(array, room) else array
            room[:] = 0
            room.reshape(self.padded)[*map(slice, array.shape)] = array

    def with_repeats(self, flat: np.ndarray, rows: BatchRows) -> tuple[ArrayLayout, np.ndarray]:
        """A new layout and buffer, in which each failed row has the arrays of the one it shows."""
        places = (rows.shown[:, None] * self.slots + np.arange(self.slots)).ravel().tolist()
        shapes = [self.shapes[place] for place in places]
        layout = ArrayLayout(shapes, self.slots, self.padded, self.masked)
        out = rows.lease((layout.size,), flat.dtype)
        return layout, np.concatenate([self.room(flat, place) for place in places], out=out)

    def keys(
        self,
        field: BatchField,
        flat: np.ndarray,
        marked: Sequence[ArrayShape | None],
        rows: BatchRows,
    ) -> dict[str, Any]:
        """`marked` has for each place the part of its mask that is true, or None."""
        if self.padded is None:
            values, masks = self._packed(flat, marked)
            return {
                field.name: self._by_row(field, values),
                f"{field.name}_mask": self._by_row(field, masks),
            }
        axes, count = self.padded[self.masked], len(self.shapes)
        mask = rows.lease((count, *axes), np.dtype(bool))
        if marked.count(axes) == count:
            mask.fill(True)
        else:
            mask.fill(False)
            for place, extent in enumerate(marked):
                if extent is not None:
                    mask[place, ...][tuple(map(slice, extent))] = True
        lead = (count // self.slots, self.slots) if field.many else (count,)
        mask = mask.reshape(*lead, *self._mask_shape(self.padded))
        return {
            field.name: to_tensor(flat.reshape(*lead, *self.padded)),
            f"{field.name}_mask": torch.from_numpy(mask),
        }

    def _mask_shape(self, shape: ArrayShape) -> ArrayShape:
        return (1, *shape[self.masked]) if self.masked.start else shape[self.masked]

    def _packed(
        self, flat: np.ndarray, marked: Sequence[ArrayShape | None]
    ) -> tuple[list[Any], list[Any]]:
        values: list[Any] = [None] * len(self.shapes)
        masks = values.copy()
        # All rows have one storage, which a worker sends once. `split` would give views that
        # autograd refuses to see changed in place.
        view = to_tensor(flat).as_strided
        for place, (shape, extent) in enumerate(zip(self.shapes, marked, strict=True)):
            if shape is None:
                continue
            mask = np.empty(self._mask_shape(shape), bool)
            is_whole = extent == shape[self.masked]
            mask.fill(is_whole)
            if extent is not None and not is_whole:
                mask.reshape(shape[self.masked])[tuple(map(slice, extent))] = True
            values[place] = view(shape, _strides(shape), self.starts[place])
            masks[place] = torch.from_numpy(mask)
        return values, masks

    def _by_row(self, field: BatchField, entries: list[Any]) -> list[Any]:
        if not field.many:
            return entries
        by_row = [entries[at : at + self.slots] for at in range(0, len(entries), self.slots)]
        return [[entry for entry in own if entry is not None] for own in by_row]
