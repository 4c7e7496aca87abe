"""Reads a mask's region from its pixels. Tools mark regions in many ways, and no file says how.

"auto" takes a reading only where it is the one that makes sense. Any other mask is a bad sample.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from wdsloader.errors import SampleFault

MaskMode = Literal["auto", "grey", "inverted", "alpha", "erased", "nonzero"]

_FAINT = 32  # a level, or a difference of levels, that can't be seen as paint
_HALF = 128  # a region below this level is lost to a threshold at 0.5
_PAINT_COLOURS = 16  # A mask has no more main colours than this, and a photograph has.
_SAMPLED_PIXELS = 4096

_TRANSPARENT = (
    "has transparency, which may mark the region or the rest: give its wl.Field "
    'mask="erased" if the clear part is the region, or mask="alpha" if the opaque part is'
)
_COLOURED = (
    "is not a mask of one meaning: it is coloured, but is not paint on black. Give its wl.Field "
    'mask="grey" if the region is what is bright, or mask="inverted" if it is what is dark'
)
_LABELS_OR_LEVELS = (
    'is not a mask of one meaning: its low levels may be labels. Give its wl.Field mask="nonzero" '
    'if all but 0 is the region, or mask="grey" if they are a soft mask\'s'
)


class Layers(NamedTuple):
    """A decoded picture before it is put on white. All are uint8."""

    colour: np.ndarray  # (H, W, 1 or 3)
    alpha: np.ndarray | None = None  # (H, W), if the file has it
    indices: np.ndarray | None = None  # (H, W), into a palette


class MaskReading(NamedTuple):
    """How one picture or clip marks its region."""

    mode: str  # a `MaskMode` but "auto"; or "painted": whatever is not near black
    peak: int = 255  # the level or the alpha that counts as full

    def levels(self, layers: Layers) -> np.ndarray:
        """Uint8 (H, W, 1 or 3), whose brightness is 255 in the region."""
        colour, alpha, indices = layers
        if self.mode == "grey":
            return colour
        if self.mode == "inverted":
            return ~self._stretched(colour)
        if self.mode in ("alpha", "erased"):
            opaque = np.full(colour.shape[:2], 255, np.uint8)
            if alpha is not None:
                opaque = self._stretched(alpha)
            if self.mode == "erased":
                return ~opaque[..., None]
            return opaque[..., None]
        if self.mode == "nonzero" and indices is not None:
            region = indices > 0
        elif self.mode == "nonzero" or indices is not None:  # No codec blurs a palette's colours.
            region = _brightest(colour) > 0
        else:
            region = _brightest(colour) > _FAINT
        if alpha is not None:
            region &= alpha > 0
        return (region * np.uint8(255))[..., None]

    def _stretched(self, levels: np.ndarray) -> np.ndarray:
        return np.minimum(levels, self.peak) * np.uint8(255 // self.peak)


@dataclass(frozen=True)
class MaskReader:
    """Reads masks as a field's `mask` says. Raises SampleFault for one that it can't be sure of."""

    mode: MaskMode = "auto"

    def levels(self, layers: Layers) -> np.ndarray:
        return self.choose([layers]).levels(layers)

    def choose(self, frames: Iterable[Layers]) -> MaskReading:
        """One reading for all frames. Only as many are taken from `frames` as it needs."""
        if self.mode == "auto":
            return _clearest(frames)
        if self.mode in ("alpha", "erased"):
            return MaskReading(self.mode, self._alpha_peak(frames))
        if self.mode == "inverted" and all(layers.colour.max() <= 1 for layers in frames):
            return MaskReading(self.mode, peak=1)
        return MaskReading(self.mode)

    def _alpha_peak(self, frames: Iterable[Layers]) -> int:
        """1 for an alpha of 0 and 1. A mask that has lost its alpha is refused."""
        has_alpha = is_drawn_in_grey = False
        highest = 0
        for colour, alpha, _ in frames:
            if alpha is not None:
                has_alpha, highest = True, max(highest, int(alpha.max()))
                if highest > 1 and alpha.min() < 255:
                    return 255
            is_drawn_in_grey |= highest != 1 and _is_black_and_white(colour)
        if not has_alpha or (highest == 255 and is_drawn_in_grey):
            raise SampleFault(
                f'has no transparency for mask="{self.mode}": if its region is what is bright or '
                'dark, give mask="grey" or mask="inverted"'
            )
        return 1 if highest == 1 else 255

    def array_levels(self, array: np.ndarray) -> np.ndarray:
        """Uint8 (F, H, W, 1) from (H, W), (F, H, W) or (1, F, H, W). Channels may come last."""
        frames, channels = array, 0
        if array.ndim > 2 and array.shape[-2] > 4:
            channels = array.shape[-1]
        if channels in (1, 3):
            frames = array.max(-1)
        is_stack = frames.ndim > 1 and sum(n > 1 for n in frames.shape[:-2]) <= 1
        if not frames.size or not is_stack or channels == 4:
            raise SampleFault(f"is not a mask of (H, W) or (F, H, W): it is {array.shape}")
        low, high = float(frames.min()), float(frames.max())
        if not (np.isfinite(low) and np.isfinite(high)):
            raise SampleFault("holds NaN or infinity")
        if self.mode in ("alpha", "erased"):
            raise SampleFault(f"is an array, which has no alpha for mask={self.mode!r}")
        if self.mode == "nonzero" or frames.dtype.kind == "b":
            levels = (frames != 0) * np.uint8(255)
        elif low < -0.01 or high > 255:
            raise SampleFault(f"is not a mask: its values go from {low:g} to {high:g}")
        else:
            scale = 255 if high <= 1.01 else 1  # resampled floats overshoot a little
            levels = np.rint(frames.astype(np.float32) * scale).clip(0, 255).astype(np.uint8)
        sheet = levels.reshape(-1, frames.shape[-1], 1)
        is_fraction = frames.dtype.kind == "f" and high <= 1.01
        if not (is_fraction and self.mode == "auto"):
            sheet = self.levels(Layers(sheet))
        return sheet.reshape(-1, *frames.shape[-2:], 1)


class _Evidence(NamedTuple):
    """What one frame shows."""

    reading: MaskReading | str  # or why it has none
    contrast: int  # by how many levels its region stands out


def _clearest(frames: Iterable[Layers]) -> MaskReading:
    """That of the first frame which is clear enough to speak for a clip, which may fade in."""
    best = _Evidence(MaskReading("grey"), -1)
    for layers in frames:
        best = max(best, _evidence(layers), key=lambda evidence: evidence.contrast)
        if best.contrast >= _HALF:
            break
    if isinstance(best.reading, str):
        raise SampleFault(best.reading)
    return best.reading


def _evidence(layers: Layers) -> _Evidence:
    colour, alpha, indices = layers
    if alpha is not None and (alpha.min() == 0 or np.ptp(alpha) > _FAINT):
        return _Evidence(_TRANSPARENT, 255)
    # Reducing down the columns first is many times faster than along the channels.
    extremes = np.concatenate([colour.min(axis=0), colour.max(axis=0)])
    low, high = int(extremes.min()), int(extremes.max())
    if max(np.ptp(extremes, axis=1).max(), np.ptp(_thinned(colour), axis=2).max()) > _FAINT:
        is_even = np.ptp(extremes, axis=0).max() <= _FAINT
        return _Evidence(_coloured(colour, indices), _FAINT if is_even else 255)
    if 0 < high <= _FAINT and (high == 1 or low == 0):
        mode = "nonzero" if indices is None else "painted"  # Black may have any index.
        return _Evidence(MaskReading(mode), high)
    if high - low <= _FAINT:
        return _Evidence(MaskReading("grey"), 0)
    return _Evidence(_grey(colour[..., 0], low, high), high - low)


def _coloured(colour: np.ndarray, indices: np.ndarray | None) -> MaskReading | str:
    """A palette of labels, as in DAVIS and VOC, or flat paint on black."""
    brightest = _brightest(colour)
    paint = _some(colour, brightest > _FAINT)
    if indices is None:  # A codec may have blurred its colours.
        paint = paint // (_FAINT // 2)
    counts = np.sort(np.unique(paint, axis=0, return_counts=True)[1])
    if counts[-_PAINT_COLOURS:].sum() < 0.8 * counts.sum():
        return _COLOURED
    if indices is not None:
        is_black = brightest == 0
        if is_black.any() and not indices[is_black].any():
            return MaskReading("nonzero")
        # Paint on a white sheet may well have index 0.
        is_on_white = (colour.min(axis=2) >= 255 - _FAINT // 2).mean() > 0.5
        if not is_black.any() and not is_on_white:
            return MaskReading("nonzero")
    if (brightest <= _FAINT // 2).mean() > 0.02:
        return MaskReading("painted")
    return _COLOURED


def _grey(grey: np.ndarray, low: int, high: int) -> MaskReading | str:
    """A label, or a colour that was turned grey, marks a region with a low level."""
    if high < _HALF:
        marked = grey[grey > _FAINT // 2]
        peak = np.quantile(marked, 0.9)  # A lossy codec overshoots at the edges.
        has_one_level = 2 * np.count_nonzero(marked > peak * 3 / 4) > marked.size
        if low <= _FAINT // 2 and has_one_level:
            return MaskReading("painted")
        return _LABELS_OR_LEVELS
    counts = np.bincount(_thinned(grey).ravel(), minlength=256)
    is_mostly_faint = counts[0] and 2 * counts[1 : _FAINT + 1].max() > counts[1:].sum()
    # A lossy codec may lift black a little too, but it leaves many levels at the edges.
    if is_mostly_faint and len(np.unique(grey[grey >= _HALF])) <= 2:
        return _LABELS_OR_LEVELS
    return MaskReading("grey")


def _is_black_and_white(colour: np.ndarray) -> bool:
    some = _thinned(colour)
    black, white = (some.max(axis=2) <= _FAINT).mean(), (some.min(axis=2) >= 255 - _FAINT).mean()
    return bool(black and white and black + white > 0.9)


def _thinned(pixels: np.ndarray) -> np.ndarray:
    step = math.isqrt(pixels.shape[0] * pixels.shape[1] // _SAMPLED_PIXELS) + 1
    return pixels[::step, ::step]


def _some(pixels: np.ndarray, where: np.ndarray) -> np.ndarray:
    """An even sample of the chosen pixels."""
    places = np.flatnonzero(where)
    return pixels[np.unravel_index(places[:: len(places) // _SAMPLED_PIXELS + 1], where.shape)]


def _brightest(colour: np.ndarray) -> np.ndarray:
    middle = colour[..., colour.shape[2] // 2]
    return np.maximum(np.maximum(colour[..., 0], colour[..., -1]), middle)
