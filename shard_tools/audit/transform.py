"""How a target lies on its source: a scale and a shift on each axis."""

import math
from typing import NamedTuple

import numpy as np

from wdsloader.geometry.geometry import Box

NOMINAL_SIDE = 1024  # Drift is given in pixels of the source, scaled to this longer side.
_SLACK = 0.1  # of a pixel, which the target may leave uncovered


class Transform(NamedTuple):
    """The target at (u, v) shows the source at (sx * u + dx, sy * v + dy).

    u and v run from -0.5 to 0.5 over a picture's width and height, so the default is a plain
    stretch, whatever the two sizes are.
    """

    sx: float = 1.0
    sy: float = 1.0
    dx: float = 0.0
    dy: float = 0.0

    def distance(self, other: "Transform", size: tuple[int, ...]) -> float:
        """How far apart the two put a corner at most, on a source of this height and width."""
        sx, sy, dx, dy = np.abs(np.subtract(self, other))
        height, width = np.array(size) * NOMINAL_SIDE / max(size)
        return float(np.hypot((sx / 2 + dx) * width, (sy / 2 + dy) * height))

    def corrected(self, motion: np.ndarray) -> "Transform":
        """After finding that the warped target lies `motion` off the source.

        A motion is (zoom x, zoom y, shift x, shift y): what the warped target shows at u, the
        source shows at u + zoom * u + shift.
        """
        zoom_x, zoom_y, shift_x, shift_y = motion.tolist()
        return Transform(
            self.sx * (1 + zoom_x),
            self.sy * (1 + zoom_y),
            self.dx * (1 + zoom_x) + shift_x,
            self.dy * (1 + zoom_y) + shift_y,
        )

    def overlap(self, size: tuple[int, ...]) -> tuple[slice, slice]:
        """The rows and columns of a source of this size that the target shows too."""
        return _covered(size[0], self.sy, self.dy), _covered(size[1], self.sx, self.dx)

    def box_showing(self, rows: slice, columns: slice, size: tuple[int, ...]) -> Box:
        """The part of the target that shows these pixels of a source of this size."""
        corners = np.array([[columns.start, rows.start], [columns.stop, rows.stop]]) / size[::-1]
        own = (corners - 0.5 - (self.dx, self.dy)) / (self.sx, self.sy) + 0.5
        return Box(*own[:, ::-1].ravel().tolist())

    def warp(self, target: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
        """The target, (..., H, W), on the grid of a source of this size. Its edges repeat."""
        columns = _interpolate(target.swapaxes(-1, -2), size[1], self.sx, self.dx)
        return _interpolate(columns.swapaxes(-1, -2), size[0], self.sy, self.dy)


def centres(count: int) -> np.ndarray:
    """The u or v of each pixel along a side."""
    return (np.arange(count) + 0.5) / count - 0.5


def _covered(count: int, scale: float, shift: float) -> slice:
    start = math.ceil((0.5 + shift - scale / 2) * count - _SLACK)
    stop = math.floor((0.5 + shift + scale / 2) * count + _SLACK)
    return slice(min(max(start, 0), count), min(max(stop, 0), count))


def _interpolate(planes: np.ndarray, count: int, scale: float, shift: float) -> np.ndarray:
    """Catmull-Rom along the rows. A linear filter would pull estimates towards whole pixels."""
    length = planes.shape[-2]
    places = ((centres(count) - shift) / scale + 0.5) * length - 0.5
    first = np.floor(places).astype(np.intp)
    t = (places - first).astype(np.float32)[:, None]
    weights = (
        t * (t * (1 - t / 2) - 0.5),
        t * t * (1.5 * t - 2.5) + 1,
        t * (t * (2 - 1.5 * t) + 0.5),
        t * t * (t - 1) / 2,
    )
    planes = np.ascontiguousarray(planes)
    result = np.zeros((*planes.shape[:-2], count, planes.shape[-1]), np.float32)
    for step, weight in enumerate(weights, -1):
        rows = planes.take(first + step, axis=-2, mode="clip")
        rows *= weight
        result += rows
    return result
