"""The built-in resize policies' arithmetic for whole arrays: a round may have a million sizes.

Each function gives the output's height and width, and its content pixels, which are 0 if the policy
refuses the picture. It must do the float operations of the policy's `geometry`, in their order.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from wdsloader.geometry.geometry import ROTATION_BORDER
from wdsloader.geometry.pad import _MIN_JITTERED_SIDE, FitPad, SquarePad, f32
from wdsloader.geometry.policy import StoredSize
from wdsloader.geometry.scale import _MAX_ASPECT, Area, Cover, SmallestSide, Smart, Stretch
from wdsloader.geometry.template import Template

Sizes = tuple[Any, Any, Any]


def _stored(policy: StoredSize, height: np.ndarray, width: np.ndarray) -> Sizes:
    return height, width, height * width


def _fixed(policy: Cover, height: np.ndarray, width: np.ndarray) -> Sizes:
    return policy.height, policy.width, policy.height * policy.width


def _area(policy: Area, height: np.ndarray, width: np.ndarray) -> Sizes:
    ratio = width / height
    side = np.sqrt(policy.height * policy.width / ratio)
    h, w = (np.rint(one).astype(np.int64) for one in (side, side * ratio))
    if not policy.upscale:
        is_small = height * width <= policy.height * policy.width
        h, w = np.where(is_small, height, h), np.where(is_small, width, w)
    h, w = h - h % policy.unit, w - w % policy.unit
    return h, w, h * w


def _template(policy: Template, height: np.ndarray, width: np.ndarray) -> Sizes:
    aspect, entries = policy.aspect or height / width, policy._entries
    nearest, least = np.zeros(len(height), np.int64), np.inf
    for number, entry in enumerate(entries):
        distance = abs(aspect - entry.aspect)
        np.copyto(nearest, number, where=distance < least)
        least = np.minimum(distance, least)
    h, w = np.array([entry.size for entry in entries], np.int64).T[:, nearest]
    return h, w, h * w


def _smart(policy: Smart, height: np.ndarray, width: np.ndarray) -> Sizes:
    f, is_ernie = policy.factor, policy.variant == "ernie"

    def nearest(side: np.ndarray) -> np.ndarray:
        return np.maximum(np.rint(side / f).astype(np.int64) * f, f if is_ernie else 0)

    sides = np.stack([height, width])
    thin = sides.max(axis=0) / sides.min(axis=0) > _MAX_ASPECT
    if is_ernie:
        longer = np.where([height >= width, height < width], _MAX_ASPECT, 1)
        sides = np.where(thin, nearest(sides.min(axis=0)) * longer, sides)
    size, area = nearest(sides), sides.prod(axis=0)
    shrunk = np.floor(sides / np.sqrt(area / policy.max_pixels) / f) * f
    grown = np.ceil(sides * np.sqrt(policy.min_pixels / area) / f) * f
    pixels = size.prod(axis=0)
    size = np.where(pixels < policy.min_pixels, grown, size)
    size = np.where(pixels > policy.max_pixels, shrunk, size).astype(np.int64)
    h, w = size if is_ernie else np.maximum(size, f)
    fits = (policy.min_pixels <= h * w) & (h * w <= policy.max_pixels) if is_ernie else ~thin
    return h, w, h * w * fits


def _fit_pad(policy: FitPad, height: np.ndarray, width: np.ndarray) -> Sizes:
    return policy.height, policy.width, fitted_content(policy, height, width).prod(axis=0)


def fitted_content(policy: FitPad, height: np.ndarray, width: np.ndarray) -> np.ndarray:
    turned = policy.rotate_tall & (3 * height >= 4 * width)
    sides = np.where(turned, [width, height + 2 * ROTATION_BORDER], [height, width]).astype(f32)
    frame = np.array([[policy.height], [policy.width]])
    scale = (frame.astype(f32) / sides).min(axis=0)
    if policy.jitter:
        q = np.full(len(height), sum(policy.jitter) / 2, f32)
        if not policy.shrink_both_sides:
            q = np.minimum(q, (frame.astype(f32) / sides).max(axis=0))
        scale = (np.trunc(q * frame.astype(f32)) / sides).min(axis=0)
        scale = np.maximum(scale, f32(_MIN_JITTERED_SIDE) / sides.min(axis=0))
    return np.minimum((sides * scale).astype(np.int64), frame)


def _square_pad(policy: SquarePad, height: np.ndarray, width: np.ndarray) -> Sizes:
    side = policy.side or np.maximum(height, width)
    return side, side, side * side


# By exact type, since a user's subclass may do anything.
OUTPUT_SIZES: dict[type, Callable[[Any, np.ndarray, np.ndarray], Sizes]] = {
    StoredSize: _stored,
    Cover: _fixed,
    SmallestSide: _fixed,
    Stretch: _fixed,
    Area: _area,
    Template: _template,
    Smart: _smart,
    FitPad: _fit_pad,
    SquarePad: _square_pad,
}
