"""Looks for a second answer: a pattern that repeats, or a background behind a moved object."""

import numpy as np

from shard_tools.audit.filters import grown, halved
from shard_tools.audit.refine import CELL, CellFit
from shard_tools.audit.transform import Transform

_FAINT = 0.5  # levels. Detail that is well over this counts the same, however strong it is.
_REACH = 0.25  # of a side
_OWN_PEAK = 2  # pixels around a shift of 0
_SAME_MATCH = 0.85


class Rivals:
    """Correlates the detail of a source and of its fitted target, at every shift."""

    def __init__(self, source_detail: np.ndarray, target_detail: np.ndarray, fit: CellFit) -> None:
        self._fit = fit
        self._source = _levelled(halved(source_detail))
        self._size = height, width = self._source.shape
        self._target = _levelled(fit.transform.warp(halved(target_detail), self._size))
        self._down = np.fft.fftfreq(height)[:, None]
        self._across = np.fft.fftfreq(width)
        is_own = (abs(self._down) * height <= _OWN_PEAK) & (abs(self._across) * width <= _OWN_PEAK)
        self._others = ~is_own & (abs(self._down) <= _REACH) & (abs(self._across) <= _REACH)

    def is_ambiguous(self) -> bool:
        """Whether the cells that agree match as well at another shift, as tiles do.

        Level and upright edges must both do so. Lines of text repeat, but their letters don't.
        """
        product = _product(self._source * self._pixels_of(self._fit.agreeing), self._target)
        down, across = self._down**2, np.fft.rfftfreq(self._size[1]) ** 2
        upright = (across / (across + down + 1e-9)).astype(np.float32)
        is_as_good = self._others.copy()
        for share in (upright, 1 - upright):
            matches = self._matches(product * share)
            is_as_good &= matches > _SAME_MATCH * matches[0, 0]
        return bool(is_as_good.any())

    def start_for_the_rest(self) -> Transform:
        """The fit, with the shift that suits the cells that don't agree with it."""
        rest = ~self._pixels_of(grown(self._fit.agreeing))
        matches = self._matches(_product(self._source * rest, self._target * rest)) * self._others
        row, column = np.unravel_index(matches.argmax(), self._size)
        motion = np.array([0, 0, self._across[column], self._down[row, 0]])
        return self._fit.transform.corrected(motion)

    def _pixels_of(self, cells: np.ndarray) -> np.ndarray:
        pixels = cells.repeat(CELL // 2, axis=0).repeat(CELL // 2, axis=1)
        return np.pad(pixels, [(0, extra) for extra in np.subtract(self._size, pixels.shape)])

    def _matches(self, product: np.ndarray) -> np.ndarray:
        """For each shift, in proportion to the area that the two then share."""
        sums = np.fft.irfft2(product, self._size)
        return sums / ((1 - abs(self._down)) * (1 - abs(self._across)))


def _product(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    return np.fft.rfft2(source, norm="ortho") * np.fft.rfft2(target, norm="ortho").conj()


def _levelled(detail: np.ndarray) -> np.ndarray:
    return detail / (np.abs(detail) + _FAINT)
