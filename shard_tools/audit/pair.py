"""All that is measured of one pair."""

import statistics
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shard_tools.audit.changes import Changes, compare, share_of_fine_edits
from shard_tools.audit.drift import Alignment, align
from shard_tools.audit.perceptual_hash import perceptual_hash
from shard_tools.audit.pictures import (
    WORKING_SIDE,
    StoredPicture,
    colours_of,
    decode,
    grey_of,
    lined_up,
    working_size,
)
from shard_tools.audit.transform import Transform

INSTANTS = (0.1, 0.5, 0.9)  # of a clip, as shares of its length
_SAME_DRIFT = 2  # pixels, within which a clip's frames must agree
_CLOSER_SIDE = 1536


class Findings(NamedTuple):
    """A value is None where the pictures don't tell."""

    source_hash: bytes | None = None
    target_hash: bytes | None = None
    transform: Transform | None = None
    drift: float | None = None
    edited_share: float | None = None
    tint: float | None = None
    mirrored: bool | None = None

    @classmethod
    def of_each(cls, source: StoredPicture | None, target: StoredPicture | None) -> "Findings":
        """Without comparing the two."""
        return cls(_hash_alone(source), _hash_alone(target))


def measure_pair(source: StoredPicture | None, target: StoredPicture | None) -> Findings:
    """Raises SampleFault if either doesn't decode."""
    if source is None or target is None:
        return Findings.of_each(source, target)
    # A still beside a clip is its first frame, as in image-to-video.
    instants = INSTANTS if source.is_clip and target.is_clip else (0.0,)
    size = working_size(source.size)
    sources, targets = decode(source, size, instants), decode(target, size, instants)
    aspect = target.size[1] * source.size[0] / (target.size[0] * source.size[1])
    frames = zip(sources, targets, strict=False)
    alignment = _agreed([align(grey_of(a), grey_of(b), aspect) for a, b in frames], source)
    is_mirrored = bool(alignment and alignment.is_mirrored)
    transform = alignment.transform if alignment and not is_mirrored else None

    changes = _changes(lined_up(sources, target, instants, transform or Transform()))
    share = changes.edited_share
    if not share and min(max(source.size), max(target.size)) > WORKING_SIDE:
        share = _look_closer(source, target, instants, transform or Transform())
    return Findings(
        _hash_among(source, sources),
        _hash_among(target, targets),
        transform=transform,
        drift=transform.distance(Transform(), source.size) if transform else None,
        edited_share=share,
        tint=changes.tint,
        mirrored=is_mirrored,
    )


def _look_closer(
    source: StoredPicture, target: StoredPicture, instants: tuple[float, ...], transform: Transform
) -> float:
    """A changed word may be too small to see at the working size."""
    size = working_size(source.size, min(_CLOSER_SIDE, max(target.size)))
    frames = lined_up(decode(source, size, instants), target, instants, transform)
    return statistics.fmean(share_of_fine_edits(*pair) for pair in frames)


def _agreed(answers: list[Alignment | None], source: StoredPicture) -> Alignment | None:
    """What most frames say, if none says otherwise. A camera move differs from frame to frame."""
    found = [answer for answer in answers if answer]
    if 2 * len(found) <= len(answers):
        return None
    middle = Transform(*np.median([answer.transform for answer in found], axis=0).tolist())
    for transform, is_mirrored in found:
        is_apart = transform.distance(middle, source.size) > _SAME_DRIFT / 2
        if is_apart or is_mirrored != found[0].is_mirrored:
            return None
    return Alignment(middle, found[0].is_mirrored)


def _changes(frames: Iterable[tuple[np.ndarray, np.ndarray]]) -> Changes:
    found = [compare(*pair) for pair in frames]
    tints = [one.tint for one in found if one.tint is not None]
    share = statistics.fmean(one.edited_share for one in found)
    return Changes(share, statistics.median(tints) if tints else None)


def _hash_among(stored: StoredPicture, frames: list[np.ndarray]) -> bytes | None:
    """A clip is known by its middle frame, whatever it is paired with."""
    if stored.is_clip and len(frames) != len(INSTANTS):
        return _hash_alone(stored)
    return perceptual_hash(colours_of(frames[len(frames) // 2]))


def _hash_alone(stored: StoredPicture | None) -> bytes | None:
    if stored is None:
        return None
    return perceptual_hash(colours_of(decode(stored, working_size(stored.size))[0]))
