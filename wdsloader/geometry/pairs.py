"""How the pictures of a sample lie on its source, and how its clips keep time with it.

All of it works on arrays. Sizes are (..., 2) of height and width. Boxes are (..., 4) of top, left,
bottom and right, in shares of a picture's sides. A picture's *footprint* is the box of the source
that it shows, and may reach beyond the source.
"""

from typing import Any, Literal

import numpy as np

from wdsloader.geometry.frames import is_rounded_rate
from wdsloader.geometry.geometry import WHOLE

Fit = Literal["stretch", "crop", "measured"]
Sync = Literal["frame", "time"]

# The target at (u, v) shows the source at (sx * u + dx, sy * v + dy), in shares from the centre.
DRIFT_COLUMNS = ("drift_sx", "drift_sy", "drift_dx", "drift_dy")

ASPECT_TOLERANCE = 0.03
LENGTH_TOLERANCE = 4  # frames: video models cut a clip down to 1 + a multiple of 4


def aspects_differ(size: np.ndarray, other: np.ndarray) -> np.ndarray:
    one, two = size[..., 0] * other[..., 1], size[..., 1] * other[..., 0]
    return abs(one - two) > ASPECT_TOLERANCE * two


def centred_footprint(size: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Of a picture that is taken for a centre crop of its source, at any scale.

    If the two have one height or one width, they are taken to have one scale. Then the picture may
    also be the larger, as an outpainting is.
    """
    shares_a_side = (size == source).any(axis=-1, keepdims=True)
    scale = (size / source).max(axis=-1, keepdims=True)
    shown = np.where(shares_a_side, size, size / scale)
    margin = (source - shown) / 2
    corner = np.where(shares_a_side, np.trunc(margin), margin)
    return np.concatenate([corner / source, (corner + shown) / source], axis=-1)


def measured_footprint(drift: np.ndarray) -> np.ndarray:
    """From the (..., 4) values of `DRIFT_COLUMNS`."""
    half, centre = drift[..., [1, 0]] / 2, 0.5 + drift[..., [3, 2]]
    return np.concatenate([centre - half, centre + half], axis=-1)


def inverse_drift(drift: np.ndarray) -> np.ndarray:
    """That of the source against its target."""
    scale = 1 / np.where(drift[..., :2] == 0, -1, drift[..., :2])  # Neither 0 nor -1 overlaps.
    return np.concatenate([scale, -drift[..., 2:] * scale], axis=-1)


def overlap(footprints: np.ndarray, source: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The size and the box of the part of each source that all its (n, pictures, 4) show.

    It is rounded to the source's pixels, which then need no shift. Its size is 0 if there is none.
    """
    start = footprints[..., :2].max(axis=1).clip(0) * source
    end = footprints[..., 2:].min(axis=1).clip(max=1) * source
    is_empty = (end - start < 1 - 1e-6).any(axis=1, keepdims=True)
    start, end = np.floor(start + 0.5), np.floor(end + 0.5)
    size = np.where(is_empty, 0, end - start).astype(np.int64)
    box = np.concatenate([start / source, end / source], axis=1)
    return size, np.where(is_empty, WHOLE, box)


def boxes_showing(box: np.ndarray, footprints: np.ndarray) -> np.ndarray:
    """For (n, pictures, 4) footprints, each picture's own box that shows this box of the source."""
    corner = footprints[..., [0, 1, 0, 1]]
    size = footprints[..., [2, 3, 2, 3]] - corner
    return (box[:, None] - corner) / np.where(size > 0, size, 1)


def keep_time(frames: Any, seconds: Any, other_frames: Any, other_seconds: Any) -> Any:
    """Whether two clips can be paired frame by frame without a word from the user.

    Either time gives the same pairs and their lengths nearly agree; or they have as many frames,
    and one was saved at `int(fps)` or `round(fps)`.
    """
    # The rates, each multiplied by both durations.
    rate, other_rate = frames * other_seconds, other_frames * seconds
    last = np.minimum(frames, other_frames) - 1
    stay_in_step = last * abs(rate - other_rate) < 0.5 * np.minimum(rate, other_rate)
    end_together = abs(frames - other_frames) <= LENGTH_TOLERANCE
    is_rounded = is_rounded_rate(frames, seconds, other_frames, other_seconds)
    return (stay_in_step & end_together) | is_rounded


def common_time(frames: np.ndarray, seconds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The frames and seconds that all of each sample's (n, clips) cover, at the slowest's pace.

    An entry of under two frames is no clip. A sample with no clip has one frame and 0 seconds.
    """
    is_clip = (frames > 1) & (seconds > 0)
    has_clip = is_clip.any(axis=1)
    shortest = np.where(has_clip, np.where(is_clip, seconds, np.inf).min(axis=1), 0)
    within = np.rint(frames * (shortest[:, None] / np.where(is_clip, seconds, 1)))
    fewest = np.where(has_clip, np.where(is_clip, within, np.inf).min(axis=1), 1)
    return np.maximum(fewest, 1).astype(np.int64), np.where(fewest > 1, shortest, 0)
