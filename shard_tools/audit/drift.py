"""Measures how a target is shifted and scaled against its source, or finds that it can't tell."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from shard_tools.audit.filters import halved
from shard_tools.audit.refine import CellFit, CellGrid, detail
from shard_tools.audit.rivals import Rivals
from shard_tools.audit.search import BLOCK, Blocks, Candidate, recentred
from shard_tools.audit.transform import Transform

_BLOCKS = 64
_CLEAR_SCORE = 0.3  # No other start can be expected to do better.
_LEAST_SCORE = 0.04
_SAME_START = 8  # pixels at 1024
_MOST_REFINED = 2
_ZOOMS = (1, 0.85, 1.18, 0.72, 1.39)

# An answer counts only if the pictures bear it out this well.
_LEAST_AGREEMENT = 0.3
_LEAST_RIGIDITY = 0.7  # Below it, the picture was turned or bent.
_LEAST_EXTENT = 0.35
_LARGEST_ERROR = 0.7

_BACKGROUND_EXTENT = 0.9  # What is spread this far is no single object.
_LARGEST_RIVALS_ERROR = 0.25  # A background that lost to an object is soft, and errs by more.


class Alignment(NamedTuple):
    transform: Transform  # of the target after mirroring it, if it is mirrored
    is_mirrored: bool


def align(source: np.ndarray, target: np.ndarray, aspect: float) -> Alignment | None:
    """Both are grey float32 planes, with sides that 4 divides.

    `aspect` is the target's stored aspect ratio divided by the source's.
    """
    if min(source.shape) < BLOCK:
        return None
    pyramid = _Pyramid(source)
    sides = [pyramid.levels_of(target), pyramid.levels_of(target[:, ::-1])]
    found = [[pyramid.search(levels, Transform())] for levels in sides]
    for start in _other_starts(aspect):
        if max(map(max, found)).score > _CLEAR_SCORE:
            break
        for own, levels in zip(found, sides, strict=True):
            own.append(pyramid.search_widely(levels, start))
    least = max(max(map(max, found)).score / 2, _LEAST_SCORE)
    plain, mirrored = (
        pyramid.first_trusted(levels, [one for one in own if one.score >= least])
        for own, levels in zip(found, sides, strict=True)
    )
    # A picture that is its own mirror image fits both ways, and is not called mirrored.
    if mirrored and not (plain and plain.agreement > mirrored.agreement - 0.02):
        return Alignment(mirrored.transform, is_mirrored=True)
    return plain and Alignment(plain.transform, is_mirrored=False)


def _is_trusted(fit: CellFit) -> bool:
    return _is_clear(fit) and fit.extent >= _LEAST_EXTENT


def _is_clear(fit: CellFit) -> bool:
    """Whether something lies where the fit says, if only one object."""
    return (
        fit.agreement >= _LEAST_AGREEMENT
        and fit.rigidity >= _LEAST_RIGIDITY
        and fit.error <= _LARGEST_ERROR
    )


def _lies_around(rival: CellFit, fit: CellFit) -> bool:
    """Whether `fit` is of an object that moved, and `rival` of the background."""
    is_elsewhere = (rival.agreeing & fit.agreeing).sum() < 0.25 * rival.agreeing.sum()
    return bool(is_elsewhere) and rival.extent > fit.extent and rival.error <= _LARGEST_ERROR


def _other_starts(aspect: float) -> list[Transform]:
    """Besides stretching, generators crop the centre, fit the whole, or zoom."""
    starts = []
    if abs(aspect - 1) > 0.04:
        starts.append(Transform(min(aspect, 1), min(1 / aspect, 1)))
        starts.append(Transform(max(aspect, 1), max(1 / aspect, 1)))
    undistorted = np.sqrt(aspect)
    return starts + [Transform(zoom * undistorted, zoom / undistorted) for zoom in _ZOOMS]


class _Pyramid:
    """A grey source at up to three sizes, from the smallest to its own."""

    def __init__(self, source: np.ndarray) -> None:
        self._levels = [source]
        while len(self._levels) < 3 and min(self._levels[0].shape) >= 4 * BLOCK:
            self._levels.insert(0, halved(self._levels[0]))
        self._coarse = Blocks(self._levels[0], _BLOCKS)

    def levels_of(self, target: np.ndarray) -> list[np.ndarray]:
        levels = [target]
        while len(levels) < len(self._levels):
            levels.insert(0, halved(levels[0]))
        return levels

    def search(self, target: list[np.ndarray], start: Transform) -> Candidate:
        return self._coarse.improve(target[0], start)

    def search_widely(self, target: list[np.ndarray], start: Transform) -> Candidate:
        return self.search(target, recentred(self._levels[0], target[0], start))

    def first_trusted(self, target: list[np.ndarray], found: list[Candidate]) -> CellFit | None:
        """The best may be an object that moved, so the next that differs gets its turn."""
        tried: list[Transform] = []
        for _, start in sorted(found, reverse=True):
            is_new = all(start.distance(one, self._levels[0].shape) > _SAME_START for one in tried)
            if is_new and len(tried) < _MOST_REFINED:
                tried.append(start)
                middle, target_detail = len(target) // 2, detail(target[-1])
                closer = self._middle.improve(target[middle], start).transform
                fit = self._cells.fit(target_detail, closer)
                if fit and _is_clear(fit):
                    best = self._against_rivals(target_detail, fit)
                    if best is None or _is_trusted(best):
                        return best
        return None

    def _against_rivals(self, target_detail: np.ndarray, fit: CellFit) -> CellFit | None:
        """The fit, a better one, or None if the pictures leave the choice open."""
        rivals = Rivals(self._cells.detail, target_detail, fit)
        is_ambiguous = rivals.is_ambiguous()
        if fit.extent >= _BACKGROUND_EXTENT and not is_ambiguous:
            return fit
        rival = self._cells.fit(target_detail, rivals.start_for_the_rest())
        if is_ambiguous:  # What lies on a pattern may tell which of its shifts is right.
            if rival is None or rival.agreement <= fit.agreement:
                return None
            is_ambiguous = Rivals(self._cells.detail, target_detail, rival).is_ambiguous()
            return None if is_ambiguous else rival
        if rival is None or not _lies_around(rival, fit):
            return fit
        if rival.error > _LARGEST_RIVALS_ERROR:
            return None
        # The object's cells are explained, and don't count against the background.
        return rival._replace(agreement=rival.agreement / max(1 - fit.agreement, rival.agreement))

    @cached_property
    def _middle(self) -> Blocks:
        return Blocks(self._levels[len(self._levels) // 2], 2 * _BLOCKS)

    @cached_property
    def _cells(self) -> CellGrid:
        return CellGrid(self._levels[-1])
