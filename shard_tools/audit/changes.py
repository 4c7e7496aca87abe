"""What differs between a source and its target once they are lined up."""

from typing import NamedTuple

import numpy as np

from shard_tools.audit.filters import blurred, grown
from shard_tools.audit.pictures import SIDE_UNIT, colours_of, grey_of

_CELL = SIDE_UNIT  # The edit is marked in squares of this side.
_SAMPLES = 4000  # pixels, which are enough to fit a few numbers
# A generator's tint stays within these. What goes beyond them is an edit, such as "brighter".
_LARGEST_GAIN, _LARGEST_OFFSET = 0.07, 8
# A pixel has changed if it differs by these levels, plus shares of the noise and its contrast.
_COLOUR_LEVELS, _GREY_LEVELS, _FINE_LEVELS = 6, 12, 22
_OF_NOISE, _OF_CONTRAST = 4, 0.22
_LARGEST_NOISE = 2.5
_LARGEST_GAP = 4  # cells. Where old and new happen to be alike, an edit has holes.


class Changes(NamedTuple):
    edited_share: float
    tint: float | None  # the largest mean change of R, G or B outside the edit, in levels


def compare(source: np.ndarray, target: np.ndarray) -> Changes:
    """Both are uint8 (3, H, W), and lined up."""
    colours = blurred(colours_of(source)), blurred(colours_of(target))
    in_colour = _count(_changed(*colours, _COLOUR_LEVELS), _CELL // 2) >= 2
    edited = _closed(in_colour | _edited_in_detail(source, target, _GREY_LEVELS))
    return Changes(float(edited.mean()), _tint(*colours, ~grown(edited)))


def share_of_fine_edits(source: np.ndarray, target: np.ndarray) -> float:
    """For large pictures, on which only a clear change, such as of a letter, is not noise."""
    return float(_edited_in_detail(source, target, _FINE_LEVELS).mean())


def _edited_in_detail(source: np.ndarray, target: np.ndarray, levels: float) -> np.ndarray:
    greys = blurred(grey_of(source)[None]), blurred(grey_of(target)[None])
    return _count(_changed(*greys, levels), _CELL) >= 3


def _count(pixels: np.ndarray, side: int) -> np.ndarray:
    rows = np.add.reduce([pixels[start::side] for start in range(side)], dtype=np.uint8)
    return np.add.reduce([rows[:, start::side] for start in range(side)])


def _changed(source: np.ndarray, target: np.ndarray, levels: float) -> np.ndarray:
    expected, noise = _as_the_target_renders(source, target)
    contrast = grown(source)
    contrast += grown(-source)
    # Codecs smear one channel's edge into the others.
    allowed = contrast.max(axis=0) * _OF_CONTRAST + (levels + _OF_NOISE * noise)
    expected -= target
    changed = np.abs(expected, out=expected).max(axis=0) > allowed
    changed[[0, -1]] = changed[:, [0, -1]] = False  # Each resizer treats the rim in its own way.
    return changed


def _as_the_target_renders(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, float]:
    """The source with the target's tint and blur, and the noise that then remains."""
    edges = source - blurred(source)
    step = max(int(np.sqrt(source[0].size / _SAMPLES)), 1)
    own, own_edges, theirs = (
        planes[:, ::step, ::step].reshape(len(source), -1) for planes in (source, edges, target)
    )
    change = theirs - own
    terms = np.stack([own / 100, np.ones_like(own), own_edges], axis=1)
    misses = np.abs(change).max(axis=0)
    for width in (20, 8, 4, 3):
        weighted = terms * (1 / (1 + (misses / width) ** 2) ** 2)
        normal = (weighted @ terms.swapaxes(1, 2)).astype(np.float64) + 0.01 * np.eye(3)
        factors = np.linalg.solve(normal, weighted @ change[:, :, None]).astype(np.float32)
        misses = np.abs(change - (factors * terms).sum(axis=1)).max(axis=0)
    gain, offset, blur = factors[:, :, :, None].swapaxes(0, 1)
    expected = source * (1 + (gain / 100).clip(-_LARGEST_GAIN, _LARGEST_GAIN))
    expected += offset.clip(-_LARGEST_OFFSET, _LARGEST_OFFSET)
    edges *= blur.clip(-2, 2)
    expected += edges
    noise = min(float(np.quantile(misses, 0.25)), _LARGEST_NOISE)
    return expected.clip(0, 255, out=expected), noise


def _closed(region: np.ndarray) -> np.ndarray:
    padded = np.pad(region, _LARGEST_GAP)
    closed = ~grown(~grown(padded, _LARGEST_GAP), _LARGEST_GAP)
    return closed[_LARGEST_GAP:-_LARGEST_GAP, _LARGEST_GAP:-_LARGEST_GAP]


def _tint(source: np.ndarray, target: np.ndarray, kept: np.ndarray) -> float | None:
    if kept.mean() < 0.05:
        return None
    change = target[:, ::2, ::2] - source[:, ::2, ::2]
    return float(np.abs(change[:, kept].mean(axis=1)).max())
