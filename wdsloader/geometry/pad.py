"""Policies that keep the whole picture and pad it."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from wdsloader.basics.checks import check_bool, check_int, check_positive, settle
from wdsloader.geometry.draws import Draws
from wdsloader.geometry.geometry import ROTATION_BORDER, Geometry
from wdsloader.geometry.policy import (
    FilterName,
    OutputSizes,
    ResizePolicy,
    check_policy,
    check_size,
    fixed_filter,
)

f32 = np.float32  # MERLOT Reserve computes in float32, and its truncations show it

_MIN_JITTERED_SIDE = 64


@dataclass(frozen=True)
class FitPad(ResizePolicy):
    """Scale to fit inside `height` x `width`, and pad bottom and right. MERLOT Reserve's rule.

    `rotate_tall` turns pictures of 4:3 or taller on their side. `jitter=(lo, hi)` scales the
    frame by a random factor, and crops at random what then sticks out.
    """

    height: int
    width: int
    rotate_tall: bool = False
    jitter: tuple[float, float] | None = None
    shrink_both_sides: bool = True
    _: KW_ONLY
    filter: FilterName = "bilinear"

    def __post_init__(self) -> None:
        check_policy(self, "height", "width")
        check_bool("rotate_tall", self.rotate_tall)
        check_bool("shrink_both_sides", self.shrink_both_sides)
        if self.jitter is not None:
            problem = f"jitter must be (lo, hi) with lo <= hi, not {self.jitter!r}"
            if not isinstance(self.jitter, list | tuple) or len(self.jitter) != 2:
                raise ValueError(problem)
            jitter = tuple(check_positive("jitter", factor) for factor in self.jitter)
            if jitter[0] > jitter[1]:
                raise ValueError(problem)
            settle(self, jitter=jitter)

    def geometry(self, height: int, width: int) -> Geometry:
        """With `jitter`, the geometry in the middle of its range."""
        return self.jittered(height, width, self._middle, (0.5, 0.5))

    def output_sizes(self, height: np.ndarray, width: np.ndarray) -> OutputSizes:
        h, w, _ = self._turned(height, width)
        scale = self._scale(h, w, self._middle)
        content_height = np.minimum((h * scale).astype(np.int64), self.height)
        content_width = np.minimum((w * scale).astype(np.int64), self.width)
        is_taken = content_height * content_width > 0
        return OutputSizes.where(is_taken, self.height, self.width, content_height, content_width)

    def draw(self, height: int, width: int, draws: Draws) -> Geometry:
        geometry = super().draw(height, width, draws)
        if not self.jitter:
            return geometry
        low, high = self.jitter
        factor = low + (high - low) * draws.uniform("jitter")
        place = (draws.uniform("crop y"), draws.uniform("crop x"))
        return replace(self.jittered(height, width, factor, place), filter=geometry.filter)

    def jittered(
        self, height: int, width: int, factor: float | None, place: tuple[float, float]
    ) -> Geometry:
        """The geometry for one draw: the frame's scale, and the crop's place in [0, 1) squared."""
        check_size(height, width)
        h, w, rotated = self._turned(height, width)
        scale = self._scale(h, w, factor)
        new_h, new_w = int(h * scale), int(w * scale)
        y = int(f32(max(0, new_h - self.height)) * f32(place[0]))
        x = int(f32(max(0, new_w - self.width)) * f32(place[1]))
        filled = (min(new_h, self.height) / self.height, min(new_w, self.width) / self.width)
        info = tuple(float(value) for value in (*filled, f32(1) / scale, h, w, y / h, x / w))
        size, filter = (self.height, self.width), fixed_filter(self)
        return Geometry(
            (new_h, new_w), (y, x), size, filter, rotated=bool(rotated), image_info=info
        )

    @property
    def _middle(self) -> float | None:
        if self.jitter:
            return sum(self.jitter) / 2
        return None

    def _turned(self, height: Any, width: Any) -> tuple[Any, Any, Any]:
        """The sides in float32, and whether they were turned. These two take numbers or arrays."""
        rotated = self.rotate_tall & (3 * height >= 4 * width)
        turned = (width, height + 2 * ROTATION_BORDER)
        h, w = np.where(rotated, turned, (height, width)).astype(f32)
        return h, w, rotated

    def _scale(self, h: Any, w: Any, factor: float | None) -> Any:
        frame_h, frame_w = f32(self.height), f32(self.width)
        if factor is None:
            return np.minimum(frame_h / h, frame_w / w)
        q = f32(factor)
        if not self.shrink_both_sides:
            q = np.minimum(q, np.maximum(frame_h / h, frame_w / w))
        scale = np.minimum(np.trunc(q * frame_h) / h, np.trunc(q * frame_w) / w)
        return np.maximum(scale, f32(_MIN_JITTERED_SIDE) / np.minimum(h, w))


@dataclass(frozen=True)
class SquarePad(ResizePolicy):
    """Centre the picture on a square of grey level `fill`, which counts as content.

    With `side`, the picture is first scaled so that the square has that size.
    """

    fill: int = 255
    _: KW_ONLY
    side: int | None = None
    filter: FilterName = "bicubic"

    def __post_init__(self) -> None:
        check_policy(self)
        if self.side is not None:
            settle(self, side=check_int("side", self.side))
        if check_int("fill", self.fill, 0) > 255:
            raise ValueError(f"fill is a grey level from 0 to 255, not {self.fill}")

    def geometry(self, height: int, width: int) -> Geometry:
        check_size(height, width)
        longest = max(height, width)
        side = self.side or longest
        h, w = (max(1, round(length * side / longest)) for length in (height, width))
        offset = (-((side - h) // 2), -((side - w) // 2))
        return Geometry((h, w), offset, (side, side), fixed_filter(self), fill=self.fill)

    def output_sizes(self, height: np.ndarray, width: np.ndarray) -> OutputSizes:
        side = self.side or np.maximum(height, width)
        return OutputSizes.where(height > 0, side, side)
