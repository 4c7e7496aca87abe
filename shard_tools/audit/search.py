"""Finds a transform to within a pixel or so: blocks are matched one by one, and then vote."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shard_tools.audit.transform import Transform

BLOCK = 32
_LEAST_PEAK = 0.2  # of a block's correlation, where 1 is a copy; chance gives about this much
_TOLERANCE = 0.6  # pixels, within which a block votes for a motion
_TRIALS = 200
_LARGEST_ZOOM = 0.25  # Blocks that differ by more don't match in the first place.

_HANN = np.hanning(BLOCK + 2)[1:-1]
_WINDOW = np.outer(_HANN, _HANN).astype(np.float32)
_FREQUENCIES = np.hypot(np.fft.fftfreq(BLOCK)[:, None], np.fft.rfftfreq(BLOCK))
# The finest detail is mostly noise.
_PASSBAND = np.exp(-((_FREQUENCIES / 0.3) ** 2)).astype(np.float32)
_PASSBAND /= np.fft.irfft2(_PASSBAND)[0, 0]


class Candidate(NamedTuple):
    score: float  # from 0 to 1: the share of blocks that vote for it, times their spread
    transform: Transform


class Blocks:
    """A grey source, cut into overlapping blocks, against which targets are matched."""

    def __init__(self, source: np.ndarray, count: int) -> None:
        self._size = source.shape
        step = np.sqrt(source.size / count)
        self._rows, self._columns = (
            np.linspace(0, side - BLOCK, max(round(side / step), 2)).round().astype(int)
            for side in self._size
        )
        rows, columns = np.meshgrid(self._rows, self._columns, indexing="ij")
        self._pixels = np.array(self._size[::-1])
        corners = np.column_stack([columns.ravel(), rows.ravel()])
        self._places = (corners + BLOCK / 2) / self._pixels - 0.5  # u and v
        self._spectra = self._phases(source)

    def _phases(self, plane: np.ndarray) -> np.ndarray:
        windows = sliding_window_view(plane, (BLOCK, BLOCK))
        blocks = windows[self._rows[:, None], self._columns].reshape(-1, BLOCK, BLOCK)
        blocks = (blocks - blocks.mean(axis=(1, 2), keepdims=True)) * _WINDOW
        spectra = np.fft.rfft2(blocks, norm="ortho")  # The default norm works in slow doubles.
        return spectra * (1 / (np.abs(spectra) + 1 / BLOCK))

    def improve(self, target: np.ndarray, start: Transform) -> Candidate:
        """The transform near `start` that most blocks agree on, all over the picture."""
        shifts, peaks = self._match(start.warp(target, self._size))
        matched = peaks > _LEAST_PEAK
        if matched.sum() < 4:
            return Candidate(0, start)
        places, shifts = self._places[matched], shifts[matched] / self._pixels
        zooms, offsets = _motions_of_pairs(places, shifts)
        misses = (zooms[:, None] * places + offsets[:, None] - shifts) * self._pixels
        votes = (misses**2).sum(axis=2) < _TOLERANCE**2
        # By votes alone, a moved object would beat a plain background.
        scores = votes.sum(axis=1) / len(peaks) * _spread(places, votes) / self._full_spread()
        scores[np.abs(zooms).max(axis=1) > _LARGEST_ZOOM] = 0
        best = scores.argmax()
        if not scores[best]:
            return Candidate(0, start)
        motion = _fitted(places[votes[best]], shifts[votes[best]])
        return Candidate(float(scores[best]), start.corrected(motion))

    def _full_spread(self) -> float:
        return float(_spread(self._places, np.ones((1, len(self._places)), bool))[0])

    def _match(self, warped: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Phase correlation: each block's shift (x, y) towards the source, and how sure it is."""
        surfaces = np.fft.irfft2(self._spectra * self._phases(warped).conj() * _PASSBAND)
        block = np.arange(len(surfaces))
        y, x = np.divmod(surfaces.reshape(len(block), -1).argmax(axis=1), BLOCK)
        peaks = surfaces[block, y, x]

        def between(before: np.ndarray, after: np.ndarray) -> np.ndarray:
            return (after - before) / (2 * (2 * peaks - before - after) + 1e-9)

        across = x + between(surfaces[block, y, x - 1], surfaces[block, y, (x + 1) % BLOCK])
        down = y + between(surfaces[block, y - 1, x], surfaces[block, (y + 1) % BLOCK, x])
        shifts = (np.column_stack([across, down]) + BLOCK / 2) % BLOCK - BLOCK / 2
        return shifts, peaks


def recentred(source: np.ndarray, target: np.ndarray, start: Transform) -> Transform:
    """`start` with the shift that suits the pictures as wholes, which may be too far for blocks."""
    size = height, width = source.shape
    window = np.outer(np.hanning(height), np.hanning(width)).astype(np.float32)
    planes = np.stack([source, start.warp(target, size)])
    own, theirs = np.fft.rfft2((planes - planes.mean(axis=(1, 2), keepdims=True)) * window)
    product = own * theirs.conj()
    # Half way to phase correlation, which bears a zoom that is a little off.
    surface = np.fft.irfft2(product / (np.abs(product) + 1) ** 0.75, size)
    y, x = (np.array(np.unravel_index(surface.argmax(), size)) / size + 0.5) % 1 - 0.5
    return start.corrected(np.array([0, 0, x, y]))


@cache
def _trials(count: int) -> np.ndarray:
    return np.random.default_rng(count).integers(count, size=(2, _TRIALS))


def _motions_of_pairs(places: np.ndarray, shifts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two blocks give a zoom and a shift on each axis. Close on an axis, they give no zoom."""
    first, second = _trials(len(places))
    apart = places[first] - places[second]
    zooms = np.zeros_like(apart)
    np.divide(shifts[first] - shifts[second], apart, out=zooms, where=np.abs(apart) > 0.15)
    return zooms, shifts[first] - zooms * places[first]


def _spread(places: np.ndarray, votes: np.ndarray) -> np.ndarray:
    """For each row of votes, the area over which its blocks lie."""
    shares = votes / np.maximum(votes.sum(axis=1, keepdims=True), 1)
    variances = shares @ places**2 - (shares @ places) ** 2
    return np.sqrt(variances.clip(1e-4).prod(axis=1))


def _fitted(places: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    apart = places - places.mean(axis=0)
    zoom = (apart * shifts).sum(axis=0) / ((apart**2).sum(axis=0) + 1e-3)
    return np.concatenate([zoom, shifts.mean(axis=0) - zoom * places.mean(axis=0)])
