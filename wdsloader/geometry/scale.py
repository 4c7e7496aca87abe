"""Policies that scale a picture and may crop it.

The order of the float operations is that of the recipes they reproduce, and decides the last pixel.
"""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from wdsloader.basics.checks import check_bool, check_choice
from wdsloader.geometry.geometry import Geometry, Size
from wdsloader.geometry.policy import (
    Crop,
    FilterName,
    OutputSizes,
    ResizePolicy,
    check_policy,
    check_size,
    check_stretch,
    cropped,
    fixed_filter,
)

_MAX_ASPECT = 200


def rounded_down(side: Any, unit: int) -> Any:
    """To a multiple of `unit`, or to 1. Takes a number or an array."""
    if unit == 1:
        return side
    return np.maximum(side - side % unit, 1)


def covering(height: int, width: int, target: Size) -> Size:
    """The size with the picture's aspect that just covers `target`, its free side truncated."""
    check_size(height, width)
    ratio = width / height
    if ratio <= target[1] / target[0]:
        return max(int(target[1] / ratio), target[0]), target[1]
    return target[0], max(int(ratio * target[0]), target[1])


@dataclass(frozen=True)
class Cover(ResizePolicy):
    """Scale to cover `height` x `width`, and crop the rest. VAREdit's rule.

    `rounding` says where the scaled sides go. LTX-2 rounds "up".
    """

    height: int
    width: int
    _: KW_ONLY
    filter: FilterName = "lanczos"
    crop: Crop = "center"
    rounding: Literal["down", "up"] = "down"

    def __post_init__(self) -> None:
        check_policy(self, "height", "width")
        check_choice("rounding", self.rounding, ("down", "up"))

    def geometry(self, height: int, width: int) -> Geometry:
        size = (self.height, self.width)
        if self.rounding == "down":
            return cropped(self, covering(height, width, size), size)
        check_size(height, width)
        scale = max(self.height / height, self.width / width)
        return cropped(self, (math.ceil(height * scale), math.ceil(width * scale)), size)

    def output_sizes(self, height: np.ndarray, width: np.ndarray) -> OutputSizes:
        return OutputSizes.where(height > 0, self.height, self.width)


@dataclass(frozen=True)
class SmallestSide(ResizePolicy):
    """As `Cover`, with sides and offsets rounded as Cosmos does."""

    height: int
    width: int
    _: KW_ONLY
    filter: FilterName = "bicubic"
    crop: Crop = "center"

    def __post_init__(self) -> None:
        check_policy(self, "height", "width")

    def geometry(self, height: int, width: int) -> Geometry:
        check_size(height, width)
        scale = max(self.height / height, self.width / width)
        resized = (int(scale * height + 0.5), int(scale * width + 0.5))
        centre = (round((resized[0] - self.height) / 2), round((resized[1] - self.width) / 2))
        return cropped(self, resized, (self.height, self.width), centre)

    def output_sizes(self, height: np.ndarray, width: np.ndarray) -> OutputSizes:
        return OutputSizes.where(height > 0, self.height, self.width)


@dataclass(frozen=True)
class Stretch(ResizePolicy):
    """Scale to `height` x `width`, whatever the aspect ratio."""

    height: int
    width: int
    _: KW_ONLY
    filter: FilterName = "bilinear"

    def __post_init__(self) -> None:
        check_policy(self, "height", "width")

    def geometry(self, height: int, width: int) -> Geometry:
        check_size(height, width)
        size = (self.height, self.width)
        return Geometry(size, (0, 0), size, fixed_filter(self))

    def output_sizes(self, height: np.ndarray, width: np.ndarray) -> OutputSizes:
        return OutputSizes.where(height > 0, self.height, self.width)


@dataclass(frozen=True)
class Area(ResizePolicy):
    """Scale to the area `height` * `width`, then crop to multiples of `unit`. UniVideo's rule.

    Args:
        upscale: If false, a picture of at most that area is not scaled.
        rounding: Of the scaled sides: to the "nearest", or "down".
        stretch: Round the sides to multiples of `unit` and stretch the picture, so none is cropped.
        inside: Scale to fit inside `height` x `width`, and not to their area.
        stored_unit: The picture's own sides count as rounded down to multiples of this.
    """

    height: int
    width: int
    unit: int = 16
    _: KW_ONLY
    filter: FilterName = "bilinear"
    crop: Crop = "top_left"
    upscale: bool = True
    rounding: Literal["nearest", "down"] = "nearest"
    stretch: bool = False
    inside: bool = False
    stored_unit: int = 1

    def __post_init__(self) -> None:
        check_policy(self, "height", "width", "unit", "stored_unit")
        check_choice("rounding", self.rounding, ("nearest", "down"))
        check_bool("upscale", self.upscale)
        check_bool("inside", self.inside)
        check_stretch(self)

    def geometry(self, height: int, width: int) -> Geometry:
        check_size(height, width)
        h, w = map(int, self._resized(height, width))
        if min(h, w) < self.unit:
            raise ValueError(
                f"{height}x{width} scales to {h}x{w}, with a side under the unit of {self.unit}"
            )
        return cropped(self, (h, w), (h - h % self.unit, w - w % self.unit))

    def output_sizes(self, height: np.ndarray, width: np.ndarray) -> OutputSizes:
        h, w = (side.astype(np.int64) for side in self._resized(height, width))
        is_taken = np.minimum(h, w) >= self.unit
        return OutputSizes.where(is_taken, h - h % self.unit, w - w % self.unit)

    def _resized(self, height: Any, width: Any) -> tuple[Any, Any]:
        """Takes numbers or arrays."""
        height = rounded_down(height, self.stored_unit)
        width = rounded_down(width, self.stored_unit)
        h, w = self._scaled(height, width)
        if not self.upscale:
            is_small = height * width <= self.height * self.width
            h, w = np.where(is_small, height, h), np.where(is_small, width, w)
        rounded = np.floor if self.rounding == "down" else np.rint
        step = self.unit if self.stretch else 1
        return rounded(h / step) * step, rounded(w / step) * step

    def _scaled(self, height: Any, width: Any) -> tuple[Any, Any]:
        """Before rounding. The last three are one formula, in the order of each one's model."""
        area, ratio = self.height * self.width, width / height
        if self.inside:
            scale = np.minimum(self.width / width, self.height / height)
            return height * scale, width * scale
        if self.rounding == "down":  # FLUX.2
            scale = np.sqrt(area / (width * height))
            return height * scale, width * scale
        if self.stretch:  # Qwen-Image-Edit
            across = np.sqrt(area * ratio)
            return across / ratio, across
        down = np.sqrt(area / ratio)
        return down, down * ratio


@dataclass(frozen=True)
class Smart(ResizePolicy):
    """Sides that are multiples of `factor`, within a pixel budget, for vision-language encoders.

    `variant` is "ernie" or "qwen2_vl". They differ on very thin and very small pictures.
    """

    factor: int = 28
    min_pixels: int = 3136
    max_pixels: int = 1003520
    _: KW_ONLY
    variant: Literal["ernie", "qwen2_vl"] = "ernie"
    filter: FilterName = "bicubic"

    def __post_init__(self) -> None:
        check_policy(self, "factor", "min_pixels", "max_pixels")
        check_choice("variant", self.variant, ("ernie", "qwen2_vl"))
        if self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels {self.min_pixels} is over max_pixels {self.max_pixels}")

    def geometry(self, height: int, width: int) -> Geometry:
        check_size(height, width)
        h, w, is_taken = self._resized(height, width)
        if not is_taken and self.variant == "qwen2_vl":
            raise ValueError(f"{height}x{width} has an aspect ratio over {_MAX_ASPECT}")
        if not is_taken:
            raise ValueError(
                f"{height}x{width} has no size in multiples of {self.factor} "
                f"with {self.min_pixels} to {self.max_pixels} pixels"
            )
        size = (int(h), int(w))
        return Geometry(size, (0, 0), size, fixed_filter(self))

    def output_sizes(self, height: np.ndarray, width: np.ndarray) -> OutputSizes:
        h, w, is_taken = self._resized(height, width)
        return OutputSizes.where(is_taken, h, w)

    def _resized(self, height: Any, width: Any) -> tuple[Any, Any, Any]:
        """The sides, and whether the picture is taken. Takes numbers or arrays."""
        sides, factor = np.array([height, width]), self.factor
        short, long = sides.min(axis=0), sides.max(axis=0)
        is_thin = long / short > _MAX_ASPECT
        if self.variant == "qwen2_vl":
            h, w = np.maximum(self._into_budget(sides, self._nearest(sides)), factor)
            return h, w, ~is_thin
        short = np.maximum(self._nearest(short), factor)
        sides = np.where(is_thin, np.where(sides == long, _MAX_ASPECT * short, short), sides)
        h, w = self._into_budget(sides, np.maximum(self._nearest(sides), factor))
        return h, w, (self.min_pixels <= h * w) & (h * w <= self.max_pixels)

    def _nearest(self, sides: np.ndarray) -> np.ndarray:
        return np.rint(sides / self.factor) * self.factor

    def _into_budget(self, sides: np.ndarray, nearest: np.ndarray) -> np.ndarray:
        factor, area, pixels = self.factor, sides[0] * sides[1], nearest[0] * nearest[1]
        shrunk = np.floor(sides / np.sqrt(area / self.max_pixels) / factor) * factor
        grown = np.ceil(sides * np.sqrt(self.min_pixels / area) / factor) * factor
        size = np.where(pixels < self.min_pixels, grown, nearest)
        return np.where(pixels > self.max_pixels, shrunk, size).astype(np.int64)
