"""Resampling on torch's operators, for installations without the compiled kernel, and for RGBA."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from wdsloader.geometry.geometry import Box, Size


def _bicubic(x: np.ndarray) -> np.ndarray:
    x = np.abs(x)
    outer = np.where(x < 2, ((-0.5 * x + 2.5) * x - 4) * x + 2, 0)
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, outer)


# Each filter's radius and curve.
_CURVES: dict[str, tuple[float, Callable[[np.ndarray], np.ndarray]]] = {
    "box": (0.5, lambda x: 1.0 * ((x > -0.5) & (x <= 0.5))),
    "bilinear": (1.0, lambda x: np.maximum(1 - np.abs(x), 0)),
    "bilinear_aliased": (1.0, lambda x: np.maximum(1 - np.abs(x), 0)),
    "bicubic": (2.0, _bicubic),
    "lanczos": (3.0, lambda x: np.sinc(x) * np.sinc(x / 3) * (np.abs(x) < 3)),
}
_CURVES["lanczos_exact"] = _CURVES["lanczos"]  # for RGBA, whose floats no order of the axes changes

# Torch's own uint8 resize is several times faster than weighted sums, but it scales the whole
# picture, and its 16-bit weights lose accuracy on steep reductions.
_NATIVE_MAX_WASTE = 4
_NATIVE_MAX_REDUCTION = 32

_CLEAR_WEIGHT = 2.0**-12  # of a level of alpha

_Taps = tuple[np.ndarray, np.ndarray]


def resample_levels(
    picture: np.ndarray,
    box: Box,
    resized: Size,
    offset: Size,
    size: tuple[int, ...],
    filter: str,
) -> np.ndarray:
    """The uint8 (C, *size) window at `offset` of an (H, W, C) picture's box at `resized`."""
    (top, left), (height, width) = offset, size
    if box == (0, 0, *picture.shape[:2]):
        if tuple(resized) == picture.shape[:2]:
            return picture[top : top + height, left : left + width].transpose(2, 0, 1)
        if (
            _has_native(filter)
            and min(resized) > 1  # torch mishandles an output one pixel wide
            and resized[0] * resized[1] <= _NATIVE_MAX_WASTE * height * width
            and max(box.bottom / resized[0], box.right / resized[1]) <= _NATIVE_MAX_REDUCTION
        ):
            # Torch warns about read-only arrays, and is fast only on packed channels-last data.
            packed = torch.from_numpy(np.require(picture, requirements=["C", "W"]).reshape(-1))
            batch = packed.view(1, *picture.shape).permute(0, 3, 1, 2)
            scaled = functional.interpolate(batch, resized, mode=filter, antialias=True)
            return scaled[0, :, top : top + height, left : left + width].numpy()

    needed, down, across = _needed(picture, box, resized, offset, size, filter)
    levels = torch.from_numpy(needed.astype(np.float32))
    levels = _rounded(_weighted_rows(levels, *down))
    levels = _rounded(_weighted_rows(levels.transpose(0, 1), *across))
    return levels.to(torch.uint8).permute(2, 1, 0).numpy()


def resample_visible(
    picture: np.ndarray, box: Box, resized: Size, offset: Size, size: tuple[int, ...], filter: str
) -> np.ndarray:
    """The same for the colours of straight RGBA, each weighed by its alpha.

    So the colour under clear pixels leaves no fringe. It remains only where all is clear. Eight
    bits would lose the colour of faint pixels, so this is done in floats.
    """
    needed, down, across = _needed(picture, box, resized, offset, size, filter)
    weighted = needed.astype(np.float32)
    weighted[..., 3] += _CLEAR_WEIGHT
    weighted[..., :3] *= weighted[..., 3:]
    sums = _weighted_rows(torch.from_numpy(weighted), *down)
    planes = _weighted_rows(sums.transpose(0, 1), *across).permute(2, 1, 0).numpy()
    colours = planes[:3] / np.where(planes[3] == 0, 1, planes[3])
    return np.rint(colours.clip(0, 255)).astype(np.uint8)


def _needed(
    picture: np.ndarray, box: Box, resized: Size, offset: Size, size: tuple[int, ...], filter: str
) -> tuple[np.ndarray, _Taps, _Taps]:
    """The part of the picture that a window is made from, and the taps down and across that."""
    (rows, row_weights), (columns, column_weights) = (
        _taps(picture.shape[a], box[a], box.size[a], resized[a], offset[a], size[a], filter)
        for a in (0, 1)
    )
    top, left = rows.min(), columns.min()
    needed = picture[top : rows.max() + 1, left : columns.max() + 1]
    return needed, (rows - top, row_weights), (columns - left, column_weights)


def store_levels(levels: np.ndarray, out: np.ndarray, flip: bool, table: np.ndarray) -> None:
    """Write uint8 (C, h, w) levels into `out` as the values that `table` gives them."""
    if len(levels) > len(out):
        red, green, blue = levels.astype(np.float32)
        levels = (0.299 * red + 0.587 * green + 0.114 * blue + 0.5).astype(np.uint8)[None]
    if flip:
        levels = levels[:, :, ::-1]
    if out.dtype == np.uint8:
        out[...] = levels
        return
    for channel, plane in enumerate(np.broadcast_to(levels, out.shape)):
        np.take(table[channel], plane, out=out[channel], mode="clip")


@functools.cache
def _has_native(filter: str) -> bool:
    """Whether this torch release resizes uint8 with this filter as Pillow does."""
    if filter != "lanczos":
        return filter in ("bilinear", "bicubic")
    probe = torch.zeros(1, 3, 4, 4, dtype=torch.uint8, device="cpu")
    try:
        functional.interpolate(probe, (2, 2), mode=filter, antialias=True)
    except (ValueError, NotImplementedError):
        return False
    return True


@functools.lru_cache(maxsize=32)
def _taps(
    size: int, origin: float, extent: float, resized: int, start: int, count: int, filter: str
) -> _Taps:
    """The source indices and weights, each (count, taps), of a window on one axis."""
    scale = float(np.float32(extent)) / resized  # Pillow holds the extent in float32
    if filter == "nearest" or (scale == 1 and origin % 1 == 0):
        # Pillow adds the step up, and its rounding errors decide the ties.
        steps = np.full(start + count, scale)
        steps[0] = origin + scale / 2
        nearest = steps.cumsum()[start:, None].astype(np.int64).clip(0, size - 1)
        return nearest, np.ones((count, 1), np.float32)
    radius, curve = _CURVES[filter]
    stretch = 1.0 if filter == "bilinear_aliased" else max(scale, 1.0)
    centres = (origin + (np.arange(start, start + count)[:, None] + 0.5) * scale).clip(0, size)
    first = (centres - radius * stretch + 0.5).astype(np.int64).clip(0, size - 1)
    end = (centres + radius * stretch + 0.5).astype(np.int64).clip(first + 1, size)
    indices = first + np.arange((end - first).max())
    weights = curve((indices - centres + 0.5) * (1 / stretch)) * (indices < end)
    weights[~weights.any(axis=1), 0] = 1  # the box filter, on the very edge
    weights /= weights.sum(axis=1, keepdims=True)
    return np.minimum(indices, end - 1), weights.astype(np.float32)


def _weighted_rows(levels: torch.Tensor, indices: np.ndarray, weights: np.ndarray) -> torch.Tensor:
    # Unlike a matrix product, this ignores autocast and the user's matmul precision.
    sums = functional.embedding_bag(
        torch.from_numpy(indices),
        levels.flatten(1).contiguous(),
        mode="sum",
        per_sample_weights=torch.from_numpy(weights),
    )
    return sums.view(len(indices), *levels.shape[1:])


def _rounded(sums: torch.Tensor) -> torch.Tensor:
    return sums.add_(0.5).floor_().clamp_(0, 255)
