"""Padding, masks and dtypes for tensors that are already decoded."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from wdsloader.basics.checks import check_ints
from wdsloader.basics.lazy import torch


class OnDevice(NamedTuple):
    """Batch keys that are cheaper to make on the device, by `finish(*inputs)`, than to send."""

    finish: Callable[..., dict[str, Any]]
    inputs: list[torch.Tensor]


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """Without a copy. NumPy holds bfloat16 as uint16."""
    if array.dtype == np.uint16:
        return torch.from_numpy(array).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """The reverse of `to_tensor`. Real uint16 is widened, or it would pass for bfloat16."""
    if tensor.dtype == torch.uint16:
        tensor = tensor.long()
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(np.uint16)
    return tensor.numpy(force=True)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Apply a function to every tensor in a batch, also inside its lists and dicts."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, OnDevice):
        return value._replace(inputs=map_tensors(function, value.inputs))
    if type(value) is dict:
        return {name: map_tensors(function, item) for name, item in value.items()}
    return [map_tensors(function, item) for item in value] if type(value) is list else value


def pad_clips(clips: Iterable[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Stack `(C, F, H, W)` or `(N, C, F, H, W)` tensors, with zeros at the end of F, H and W.

    Returns the batch `(B, C, F, H, W)` and a bool mask `(B, 1, F, H, W)` that is true on content.
    """
    rows: list[torch.Tensor] = []
    for clip in clips:
        if not isinstance(clip, torch.Tensor):
            raise TypeError(f"pad_clips takes tensors, not {type(clip).__name__}")
        if clip.ndim not in (4, 5):
            raise ValueError(f"a clip is (C, F, H, W) or (N, C, F, H, W), not {tuple(clip.shape)}")
        rows += clip.unbind() if clip.ndim == 5 else [clip]
    if not rows:
        raise ValueError("pad_clips needs at least one clip")
    forms = {(len(row), row.dtype) for row in rows}
    if len(forms) > 1:
        raise ValueError(f"clips must agree in channels and dtype, not {sorted(map(str, forms))}")
    batch = pad_into(rows[0].new_empty(len(rows), *padded_shape(r.shape for r in rows)), rows)
    sizes = torch.tensor([row.shape[1:] for row in rows], device=batch.device)
    return batch, extent_mask(sizes, batch.shape[2:]).unsqueeze(1)


def common_dtype(tensors: Sequence[torch.Tensor]) -> torch.dtype:
    """One in which each of these keeps its values."""
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    whole = (t for t in tensors if dtype.is_floating_point and not t.is_floating_point())
    return dtype if all(t.to(dtype).to(t.dtype).equal(t) for t in whole) else torch.float64


def padded_shape(shapes: Iterable[Sequence[int]]) -> tuple[int, ...]:
    return tuple(map(max, zip(*shapes, strict=True)))


def pad_into(out: torch.Tensor, tensors: Sequence[torch.Tensor | None]) -> torch.Tensor:
    """Copy each tensor into its row, with zeros at the end of every axis."""
    for row, tensor in enumerate(tensors):
        if tensor is None or tensor.shape != out.shape[1:]:
            out[row] = 0
        if tensor is not None:
            out[row][tuple(slice(side) for side in tensor.shape)] = tensor
    return out


def fill_mask(mask: np.ndarray, extents: np.ndarray) -> None:
    """Make `mask` true inside `extents`, (..., n), which measure its last n axes."""
    axes = extents.shape[-1]
    shape = mask.shape[mask.ndim - axes :]
    mask.fill(True)
    each = extents.reshape(-1, axes).tolist()
    if mask.size and each.count(list(shape)) < len(each):
        for place, extent in zip(mask.reshape(-1, 1, *shape), each, strict=True):
            clear_outside(place, extent)


def clear_outside(place: np.ndarray, extent: Sequence[int]) -> None:
    """Zero what lies past `extent` on the axes after the first."""
    if math.prod(extent) < math.prod(place.shape[1:]):
        for axis, length in enumerate(extent):
            place[:, *map(slice, extent[:axis]), length:] = 0


def extent_mask(extents: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """From extents `(..., len(shape))` to a mask `(..., *shape)` that is true inside them."""
    mask = extents.new_ones(extents.shape[:-1], dtype=torch.bool)
    for axis, length in enumerate(shape):
        inside = torch.arange(length, device=extents.device) < extents[..., axis, None]
        mask = mask[..., None] & inside.reshape(*extents.shape[:-1], *[1] * axis, length)
    return mask


def normalised(
    levels: torch.Tensor, content: torch.Tensor, affine: Any, dtype: str
) -> torch.Tensor:
    """From uint8 (..., C, F, H, W). `affine` holds the centre and scale of each channel."""
    if dtype == "uint8":
        return levels
    centre, scale = affine[:, : levels.shape[-4], None, None, None]
    return (levels - centre).mul_(scale).masked_fill_(~content, 0).to(getattr(torch, dtype))


def pool_mask(mask: torch.Tensor, stride: Sequence[int] = (4, 16, 16)) -> torch.Tensor:
    """Pool a mask `(..., F, H, W)` to latents or tokens; a cell is true if any of its pixels is.

    As in causal video VAEs, the first frame is a cell by itself: F frames give ceil((F-1)/t) + 1.
    A float or uint8 region mask keeps its dtype, and each cell takes its largest value.
    """
    t, h, w = check_ints("stride", stride, "(t, h, w)")
    if mask.ndim < 3:
        raise ValueError(f"a mask is (..., F, H, W), not {tuple(mask.shape)}")
    frames, height, width = mask.shape[-3:]
    padded = torch.nn.functional.pad(mask, (0, -width % w, 0, -height % h, t - 1, (1 - frames) % t))
    cells = padded.unflatten(-1, (-1, w)).unflatten(-3, (-1, h)).unflatten(-5, (-1, t))
    return cells.amax(dim=(-5, -3, -1))
