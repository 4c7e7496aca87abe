"""Copies a field's arrays into the batch, in its dtype, and checks their values there.

Until then an array is a NumPy view of its member's bytes, with bfloat16 held as uint16. Each call
into NumPy or torch lets go of the GIL, which costs more than copying a small array. So rows are
copied as bytes, and casts and checks are made once for the whole batch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wdsloader.errors import SampleFault
from wdsloader.fields.field import Field
from wdsloader.fields.kind import BadValues, BatchField, Rows
from wdsloader.fields.packed import cut, entries
from wdsloader.fields.tensors import (
    common_dtype,
    fill_mask,
    padded_shape,
    to_array,
    to_tensor,
)
from wdsloader.lazy import torch
from wdsloader.media.finite import is_finite

_BFLOAT16 = np.dtype(np.uint16)
_COPIED_WITH_THE_GIL = 2**17


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def stack_with_mask(
    field: BatchField, arrays: Sequence[Any], rows: Rows, at_least: Sequence[int], masked: slice
) -> tuple[torch.Tensor, torch.Tensor]:
    """Pad as many arrays for each row. The mask, true on content, covers the axes `masked`."""
    arrays, stored, dtype = _in_one_dtype(field, arrays, rows)
    shapes = [None if array is None else array.shape for array in arrays]
    shape = padded_shape([at_least, *(own for own in set(shapes) if own is not None)])
    if is_full := shapes.count(shape) == len(arrays):
        batch = _joined(field, arrays, stored, rows).view(len(arrays), *shape)
    else:
        batch = rows.empty((len(arrays), *shape), stored)
        out: Any = to_array(batch)
        for row, array in enumerate(arrays):
            if array is None or array.shape != shape:
                out[row] = 0
            if array is not None:
                _copy(out[row, *map(slice, array.shape), ...], array)
    shown = _shown(field, rows).repeat(len(arrays) // len(rows.samples))
    shown &= [own is not None for own in shapes]
    mask = rows.empty((len(arrays), *shape[masked]), torch.bool)
    if is_full and shown.all():
        mask.numpy().fill(True)
    elif shape[masked]:
        extents = np.array([(own or shape)[masked] for own in shapes])
        fill_mask(mask.numpy(), extents * shown[:, None])
    else:
        mask.numpy()[:] = shown
    return _cast_and_checked(field, batch, dtype, rows), mask


def pack_with_masks(
    field: BatchField, rows: Rows, mask_shape: Callable[[Any], Sequence[int]]
) -> dict[str, Any]:
    by_row = [as_list(value) for value in rows.values(field.name)]
    arrays, stored, dtype = _in_one_dtype(field, [a for own in by_row for a in own], rows)
    starts = np.cumsum([0, *(array.size for array in arrays)]).tolist()
    flat = _cast_and_checked(field, _joined(field, arrays, stored, rows), dtype, rows)
    places = iter(starts)
    tensors = [[cut(flat, next(places), array.shape) for array in own] for own in by_row]
    masks = [
        [torch.from_numpy(np.full(mask_shape(array), is_shown)) for array in own]
        for own, is_shown in zip(by_row, _shown(field, rows), strict=True)
    ]
    return {field.name: entries(field, tensors), f"{field.name}_mask": entries(field, masks)}


def _joined(
    field: BatchField, arrays: Sequence[np.ndarray], dtype: torch.dtype, rows: Rows
) -> torch.Tensor:
    """The arrays one after another, flat. They may have been read into just that order."""
    reserved = rows.reserved.get(field.name)
    if reserved is not None and _fill_exactly(arrays, reserved):
        return torch.from_numpy(reserved).view(dtype)
    flat = rows.empty([sum([array.size for array in arrays])], dtype)
    out, start = to_array(flat), 0
    for array in arrays:
        _copy(out[start : (start := start + array.size)], array.ravel())
    return flat


def _copy(out: np.ndarray, array: np.ndarray) -> None:
    are_flat = out.flags.c_contiguous and array.flags.c_contiguous
    if are_flat and 0 < array.nbytes <= _COPIED_WITH_THE_GIL:
        out.data.cast("B")[:] = array.data.cast("B")
    else:
        out[...] = array


def _fill_exactly(arrays: Sequence[np.ndarray], memory: np.ndarray) -> bool:
    address = memory.ctypes.data
    for array in arrays:
        if array.ctypes.data != address or not array.flags.c_contiguous:
            return False
        address += array.nbytes
    return address == memory.ctypes.data + memory.nbytes


def _shown(field: BatchField, rows: Rows) -> np.ndarray:
    """The rows in which the field's mask is true: no filler, and not dropped to zeros."""
    name, plans = field.name, (sample.plan for sample in rows.samples)
    return rows.valid & [
        name not in plan.dropped or getattr(plan.reading.fields.get(name), "null", None) is not None
        for plan in plans
    ]


def _in_one_dtype(
    field: BatchField, values: Sequence[Any], rows: Rows
) -> tuple[list[Any], torch.dtype, torch.dtype]:
    """The arrays, a dtype that holds them all, and the one that the batch is to have."""
    arrays = [to_array(v) if isinstance(v, torch.Tensor) else v for v in values]
    types = {array.dtype for array in arrays if array is not None} or {np.dtype(np.float32)}
    if len(types) > 1:
        tensors = [None if array is None else to_tensor(array.copy()) for array in arrays]
        stored = common_dtype([tensor for tensor in tensors if tensor is not None])
        arrays = [None if tensor is None else to_array(tensor.to(stored)) for tensor in tensors]
    else:
        stored = to_tensor(np.empty(0, next(iter(types)))).dtype
    follows_loader = field.kind.follows_loaders_dtype and all(map(_is_float, types))
    loaders = rows.recipe.format.dtype if follows_loader else ""
    return arrays, stored, batch_dtype(field.spec, stored, loaders)


def batch_dtype(field: Field, stored: torch.dtype, loaders: str) -> torch.dtype:
    """The field's own, else the loader's if that is a float, else as stored."""
    if name := field.dtype or ("float" in loaders and loaders):
        return getattr(torch, name)
    return torch.float32 if stored == torch.bfloat16 else stored


def _cast_and_checked(
    field: BatchField, stored: torch.Tensor, dtype: torch.dtype, rows: Rows
) -> torch.Tensor:
    batch = stored if stored.dtype == dtype else rows.empty(stored.shape, dtype).copy_(stored)
    if stored.is_floating_point() and dtype.is_floating_point:
        is_sound = is_finite(to_array(batch))  # An overflow shows as infinity too.
    else:
        is_sound = batch is stored or _keeps_values(stored, dtype)
    if not is_sound:
        _blame_rows(field, dtype, rows)
    return batch


def _blame_rows(field: BatchField, dtype: torch.dtype, rows: Rows) -> None:
    skips = {}
    for sample in rows.samples:
        try:
            for value in as_list(sample.values.get(field.name)):
                tensor = value if isinstance(value, torch.Tensor) else to_tensor(value.copy())
                if doubt := check_values(tensor, dtype, field.kind.must_be_finite):
                    sample.doubts.append((field.name, doubt))
        except SampleFault as fault:
            skips[id(sample)] = sample.plan.fault(field.name, fault)
    if skips:
        raise BadValues(skips)


def check_values(tensor: torch.Tensor, dtype: torch.dtype, must_be_finite: bool) -> str | None:
    """Raises SampleFault, or returns what is only doubtful."""
    is_sound = not tensor.is_floating_point() or is_finite(to_array(tensor))
    if must_be_finite and not is_sound:
        raise SampleFault("holds NaN or infinity")
    if tensor.dtype != dtype and not _keeps_values(tensor, dtype):
        raise SampleFault(
            f"does not fit {str(dtype).removeprefix('torch.')}: its values run from "
            f"{tensor.min():g} to {tensor.max():g}. Give it another wl.Field(dtype=...)"
        )
    return None if is_sound else "holds NaN or infinity, and is delivered as it is"


def _keeps_values(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Floats may be rounded, but must not overflow. Whole numbers must stay as they are."""
    cast = tensor.to(dtype)
    if tensor.is_floating_point() and dtype.is_floating_point:
        return cast.isfinite().equal(tensor.isfinite())
    return cast.to(tensor.dtype).equal(tensor) and (cast < 0).equal(tensor < 0)


def _is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype == _BFLOAT16
