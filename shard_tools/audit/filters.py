"""Small filters on float32 planes of (..., H, W)."""

import numpy as np


def halved(planes: np.ndarray) -> np.ndarray:
    """The means of 2 x 2 pixels. Both sides must be even."""
    rows = planes[..., ::2, :] + planes[..., 1::2, :]
    return (rows[..., ::2] + rows[..., 1::2]) * 0.25


def blurred(planes: np.ndarray, reach: int = 1) -> np.ndarray:
    """Weighs each pixel 2, and its neighbours at this distance 1, along both axes."""
    for axis in (-2, -1):
        before, own, after = _neighbours(planes, reach, axis)
        planes = before + after
        planes += own
        planes += own
    planes *= 1 / 16
    return planes


def grown(planes: np.ndarray, reach: int = 1) -> np.ndarray:
    """The largest value within this distance of each pixel. It grows a boolean region."""
    for axis in (-2, -1) * reach:
        before, own, after = _neighbours(planes, 1, axis)
        planes = np.maximum(before, after)
        np.maximum(planes, own, out=planes)
    return planes


def _neighbours(planes: np.ndarray, reach: int, axis: int) -> tuple[np.ndarray, ...]:
    """The planes moved each way along an axis, and as they are. Their edges repeat."""
    first = planes.take([0] * reach, axis)
    last = planes.take([-1] * reach, axis)
    padded = np.concatenate([first, planes, last], axis).swapaxes(0, axis)
    length = planes.shape[axis]
    return padded[:length].swapaxes(0, axis), planes, padded[-length:].swapaxes(0, axis)


def cells(plane: np.ndarray, side: int) -> np.ndarray:
    """The whole squares of this side, from the top left, as (rows, columns, pixels)."""
    rows, columns = plane.shape[0] // side, plane.shape[1] // side
    squares = plane[: rows * side, : columns * side].reshape(rows, side, columns, side)
    return squares.swapaxes(1, 2).reshape(rows, columns, side * side)
