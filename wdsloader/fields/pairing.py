"""Lines up a sample's pictures and masks with its source, as `fit` and `sync` say.

It needs only what the index holds, so an unfit pair is known before the run, and is not planned.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from wdsloader.fields.field import Field
from wdsloader.geometry import pairs
from wdsloader.geometry.geometry import WHOLE


class Mismatch(IntEnum):
    NONE = 0
    ASPECT = 1
    NO_OVERLAP = 2
    TIMING = 3


class _Column(NamedTuple):
    """One slot of an aligned field, with the settings that apply to it."""

    name: str
    member: str
    is_mask: bool
    fit: pairs.Fit | None
    sync: pairs.Sync | None


@dataclass(frozen=True)
class Pairing:
    """The result for n samples. `height`, `width`, `frames` and `seconds` are what all of a
    sample's pictures show, in the source's pixels and time. The resize policy is given that size.
    """

    height: np.ndarray
    width: np.ndarray
    frames: np.ndarray  # 0 if the sample has no picture
    seconds: np.ndarray
    unfit: np.ndarray  # bool; `fault` says why
    stretched: np.ndarray  # bool: whether `fit` stretches a picture of another aspect ratio
    cropped: np.ndarray  # or crops one
    boxes: Mapping[str, np.ndarray]  # by field, (n, slots, 4): the part of each that is drawn
    by_time: Mapping[str, np.ndarray]  # by field, (n, slots); false for frame by frame
    _columns: Sequence[_Column]
    _extents: np.ndarray  # (n, columns, 4) of height, width, frames and seconds
    _mismatches: np.ndarray  # (n, columns)

    def fault(self, sample: int) -> tuple[str, str]:
        """The field of an unfit sample, and the cause, with the option that would pair it."""
        place = int(np.flatnonzero(self._mismatches[sample])[0])
        column, extents = self._columns[place], self._extents[sample]
        mismatch, field = self._mismatches[sample, place], f"wl.Field({column.member!r}"
        if mismatch == Mismatch.NO_OVERLAP:
            return column.name, f'does not overlap with its source under fit="{column.fit}"'
        if mismatch == Mismatch.ASPECT:
            source = int(np.argmax(extents[:, 2] > 0))
            own, other = (f"{extents[n, 0]:.0f}x{extents[n, 1]:.0f}" for n in (place, source))
            return column.name, (
                f"has another aspect ratio than {self._columns[source].name}: {own} beside "
                f'{other}. Say how it fits, with {field}, fit="crop") or fit="stretch"'
            )
        clock = int(np.argmax(extents[:, 2] > 1))
        own, other = (f"{n:.0f} frames at {n / s:.4g} fps" for n, s in extents[[place, clock], 2:])
        return column.name, (
            f"has another length or frame rate than {self._columns[clock].name}: {own} beside "
            f'{other}. Say how they are paired, with {field}, sync="frame") or sync="time"'
        )


def aligned_fields(fields: Mapping[str, Field]) -> list[str]:
    """The source, the target, other pictures, and then masks. Empty if there is no picture."""
    pictures = [name for name, field in fields.items() if field.kind == "picture"]
    pictures.sort(key=lambda name: (name != "source", name != "target", fields[name].is_pattern))
    masks = [name for name, field in fields.items() if field.kind == "mask"]
    return pictures and pictures + masks


def needs_drift(fields: Mapping[str, Field]) -> bool:
    return any(field.fit == "measured" for field in fields.values())


def measured_pair(fields: Mapping[str, Field]) -> tuple[Field, Field] | None:
    """The source, and the picture that `fit="measured"` lines up with it."""
    columns = list(_settings(fields).values())
    for column in columns[1:]:
        if column.fit == "measured" and not column.is_mask:
            return fields[columns[0].name], fields[column.name]
    return None


def pair_samples(
    fields: Mapping[str, Field], members: Mapping[str, Any], drift: np.ndarray | None = None
) -> Pairing:
    """`members` has, for each aligned field, (n, slots) of `height`, `width`, `frames` and
    `seconds`. These are 0 for a member that is absent or is an array.

    `drift` is (n, 4) of `pairs.DRIFT_COLUMNS`, with NaN where they are null.
    """
    columns: list[_Column] = []
    places, parts = {}, []
    for name, column in _settings(fields).items():
        sides = [members[name][side] for side in ("height", "width", "frames", "seconds")]
        parts.append(np.stack(sides, axis=-1, dtype=np.float64))
        places[name] = slice(len(columns), len(columns) + parts[-1].shape[1])
        columns += [column] * parts[-1].shape[1]
    extents = np.concatenate(parts, axis=1)
    is_mask = np.array([column.is_mask for column in columns])
    has_picture = (extents[:, ~is_mask, 2] > 0).any(axis=1)
    extents[~has_picture] = 0

    size, boxes, mismatches, differs = _pair_in_space(columns, extents, drift)
    frames, seconds, by_time, is_out_of_time = _pair_in_time(columns, extents)
    mismatches[is_out_of_time & (mismatches == Mismatch.NONE)] = Mismatch.TIMING
    fits = np.array([column.fit for column in columns], object)
    return Pairing(
        height=size[:, 0] * has_picture,
        width=size[:, 1] * has_picture,
        frames=frames * has_picture,
        seconds=seconds,
        unfit=mismatches.max(axis=1) > 0,
        stretched=differs[:, fits == "stretch"].max(axis=1, initial=False),
        cropped=differs[:, fits == "crop"].max(axis=1, initial=False),
        boxes={name: boxes[:, own] for name, own in places.items()},
        by_time={name: by_time[:, own] for name, own in places.items()},
        _columns=columns,
        _extents=extents,
        _mismatches=mismatches,
    )


def _settings(fields: Mapping[str, Field]) -> dict[str, _Column]:
    """`fit` and `sync` are about a pair, so the source's stand for the next picture's."""
    names, columns = aligned_fields(fields), {}
    for number, name in enumerate(names):
        field = fields[name]
        fit, sync, is_mask = field.fit, field.sync, field.kind == "mask"
        if number == 1 and not is_mask:
            fit, sync = fit or fields[names[0]].fit, sync or fields[names[0]].sync
        columns[name] = _Column(name, field.member, is_mask, fit, sync)
    return columns


def _pair_in_space(
    columns: Sequence[_Column], extents: np.ndarray, drift: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The size that all pictures show. Then each one's box, its `Mismatch`, and whether its aspect
    ratio differs from the source's.
    """
    is_present = extents[..., 2] > 0
    first = is_present.argmax(axis=1)
    source = np.maximum(extents[np.arange(len(extents)), first, :2], 1)
    sizes = np.where(is_present[..., None], extents[..., :2], source[:, None])
    differs = pairs.aspects_differ(sizes, source[:, None])
    mismatches = np.where(differs, Mismatch.ASPECT, Mismatch.NONE).astype(np.int8)
    footprints = np.broadcast_to(np.array(WHOLE, np.float64), (*is_present.shape, 4))
    if not any(column.fit for column in columns):
        return source.astype(np.int64), footprints, mismatches, differs

    footprints = footprints.copy()
    for place, column in enumerate(columns):
        is_placed = is_present[:, place] & (first != place)
        if column.fit == "crop":
            footprints[:, place] = pairs.centred_footprint(sizes[:, place], source)
        elif column.fit == "measured" and drift is not None and not column.is_mask:
            is_placed &= np.isfinite(drift).all(axis=1)
            footprints[is_placed, place] = pairs.measured_footprint(drift[is_placed])
        elif column.fit != "stretch":
            is_placed[:] = False
        mismatches[is_placed, place] = Mismatch.NONE
        if column.is_mask and not columns[1].is_mask:
            follows = is_present[:, place] & _lies_on_target(column, sizes[:, place], sizes)
            footprints[follows, place] = footprints[follows, 1]
            mismatches[follows, place] = Mismatch.NONE

    size, box = pairs.overlap(footprints, source)
    is_moved = (footprints != WHOLE).any(axis=2)
    mismatches[is_moved & (size[:, :1] == 0)] = Mismatch.NO_OVERLAP
    return size, pairs.boxes_showing(box, footprints), mismatches, differs


def _lies_on_target(mask: _Column, size: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A mask goes with the picture whose size it has, or else whose aspect ratio it has.

    If it suits both, it goes with the source, unless its own `fit` is "measured".
    """
    source, target = sizes[:, 0], sizes[:, 1]
    is_like_source, is_like_target = (size == source).all(axis=1), (size == target).all(axis=1)
    suits_target = ~pairs.aspects_differ(size, target)
    if mask.fit == "measured":
        return is_like_target | (suits_target & ~is_like_source)
    return ~is_like_source & (is_like_target | (suits_target & pairs.aspects_differ(size, source)))


def _pair_in_time(
    columns: Sequence[_Column], extents: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The frames and seconds that all clips cover, which go by time, and which can't be paired.

    The first clip is the clock. A mask neither shortens the sample nor slows it.
    """
    frames, seconds = extents[..., 2], extents[..., 3]
    is_picture = np.array([not column.is_mask for column in columns])
    is_clip = frames > 1
    is_clip &= is_clip[:, is_picture].any(axis=1, keepdims=True)
    if not is_clip.any():
        return np.ones(len(frames), np.int64), np.zeros(len(frames)), is_clip, is_clip

    clock = extents[np.arange(len(extents)), is_clip.argmax(axis=1)]
    clock_frames, clock_seconds = np.maximum(clock[:, 2:3], 1), clock[:, 3:4]
    by_time = is_clip & np.array([column.sync == "time" for column in columns])
    is_open = is_clip & np.array([column.sync is None for column in columns])
    is_open &= ~pairs.keep_time(frames, seconds, clock_frames, clock_seconds)
    if is_picture[1:2].any():  # A mask that keeps time with the target is paired as that is.
        follows = is_open & ~is_picture & is_clip[:, 1:2]
        follows &= pairs.keep_time(frames, seconds, frames[:, 1:2], seconds[:, 1:2])
        by_time |= follows & by_time[:, 1:2]
        is_open &= ~follows

    # A clip that goes frame by frame takes the clock's times.
    shared = np.minimum(frames, clock_frames)
    frames = np.where(by_time, frames, shared)
    seconds = np.where(by_time, seconds, clock_seconds * (shared / clock_frames))
    return *pairs.common_time(frames[:, is_picture], seconds[:, is_picture]), by_time, is_open
