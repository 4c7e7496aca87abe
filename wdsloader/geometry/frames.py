"""Which frames of a clip are used, and which frames of its partner show the same instants."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from wdsloader.basics.checks import check_bool, check_choice, check_int, check_positive, settle
from wdsloader.geometry.draws import Draws, mix
from wdsloader.geometry.snapping import Snapper

Pick = Literal["first", "random_start", "uniform", "random"]

_SLACK = 0.05  # of a frame: containers round their timestamps


@dataclass(frozen=True)
class Frames:
    """Use at most `count` frames, cut down to 1 + a multiple of `unit`.

    A list for `count`, such as [1, 17, 49, 81], gives each clip the longest that it can fill.
    `fps` first resamples by timestamp. `pick` is first, random_start, uniform or random.
    `snap` moves the picked frames to key frames, which is much faster on long clips.
    """

    count: int | Sequence[int]
    unit: int = 4
    fps: float | None = None
    pick: Pick = "first"
    snap: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.count, list | tuple) and self.count:
            settle(self, count=tuple(sorted({check_int("count", n) for n in self.count})))
        else:
            settle(self, count=check_int("count", self.count, -(2**31)))
        settle(self, unit=check_int("unit", self.unit))
        if self.fps is not None:
            settle(self, fps=check_positive("fps", self.fps))
        check_choice("pick", self.pick, get_args(Pick))
        check_bool("snap", self.snap)

    def used(self, available: int) -> int:
        """How many of `available` frames are used. Raises ValueError if no listed length fits."""
        if isinstance(self.count, int):
            return max(1, (min(self.count, available) - 1) // self.unit * self.unit + 1)
        if available < self.count[0]:
            raise ValueError(f"{available} frames are under the shortest length, {self.count[0]}")
        return max(length for length in self.count if length <= available)


ALL_FRAMES = Frames(2**31, unit=1)


def check_frames(frames: Any) -> None:
    """As an option, which may be None."""
    if frames is not None and not isinstance(frames, Frames):
        raise TypeError(f"frames must be a wl.Frames, such as wl.Frames(33), not {frames!r}")
    if frames and isinstance(frames.count, int):  # The rule is defined for less, but none mean it.
        check_int("the count of frames", frames.count)


def available_frames(rule: Frames, frames: Any, seconds: Any) -> Any:
    """The frames to choose from, after resampling. Takes numbers or arrays."""
    if rule.fps is None:
        return frames
    # The plan sees durations as float32, and every caller must reach the plan's count.
    exact = np.asarray(seconds, np.float32).astype(np.float64) * rule.fps
    return np.where(frames > 1, np.maximum(np.ceil(exact - _SLACK), 1), frames).astype(np.int64)


def is_rounded_rate(frames: Any, seconds: Any, other_frames: Any, other_seconds: Any) -> Any:
    """Whether two clips hold the same frames, and one was saved at `int(fps)` or `round(fps)`."""
    within_one_fps = frames * abs(seconds - other_seconds) < 0.995 * seconds * other_seconds
    return (frames == other_frames) & within_one_fps


class FrameTimes(NamedTuple):
    times: np.ndarray  # when each frame is first shown
    seconds: float
    key_frames: np.ndarray = np.zeros(1, np.int64)

    @property
    def interval(self) -> float:
        if len(self.times) > 1:
            return float(np.median(np.diff(self.times)))
        return 0.0

    @property
    def rate(self) -> float:
        if not self.seconds:
            return 0.0
        return len(self.times) / self.seconds

    @property
    def edges(self) -> np.ndarray:
        """When each frame begins, and when the last ends."""
        return np.append(self.times, self.seconds)

    def retimed(self, clock: "FrameTimes") -> "FrameTimes":
        """This clip with each frame shown when that of `clock` is, as far as both go."""
        count = len(self.times)
        if count < len(clock.times):
            return FrameTimes(clock.times[:count], float(clock.times[count]), self.key_frames)
        return clock._replace(key_frames=self.key_frames)

    def frames_at(self, instants: np.ndarray) -> np.ndarray:
        """The nearest frame to each instant; a frame that is held counts until it is replaced."""
        shown = np.searchsorted(self.times, instants, side="right") - 1
        following = np.minimum(shown + 1, len(self.times) - 1)
        reach = np.minimum(instants - self.times[shown], 0.49 * self.interval)
        return np.where(self.times[following] - instants < reach, following, shown)


class PickedFrames(NamedTuple):
    lead: int  # the clip that sets the pace
    frames: np.ndarray  # of that clip
    instants: np.ndarray
    fps: float
    end: float  # when the last frame stops being shown


def select_frames(
    rule: Frames, clips: Sequence[FrameTimes], count: int, draws: Draws
) -> PickedFrames:
    """Choose up to `count` instants from the time that all clips cover.

    The slowest clip sets the pace, so that no clip repeats a frame while its partner moves.
    """
    seconds = min(clip.seconds for clip in clips)
    rates = [clip.rate for clip in clips]
    lead = rates.index(min(rates))
    clip = clips[lead]
    if rule.fps is None:
        covered = clip.times < seconds - _SLACK * clip.interval
        frames = np.flatnonzero(covered | (clip.seconds == seconds))
    else:
        frames = clip.frames_at(np.arange(available_frames(rule, np.int64(2), seconds)) / rule.fps)
    picked = _pick(rule.pick, len(frames), min(count, len(frames)), draws)
    if rule.snap and rule.pick != "first":
        shown = [one.frames_at(clip.times[frames]) for one in clips]
        shown[lead] = frames
        snapper = Snapper(shown, [one.key_frames for one in clips])
        snap = snapper.run if rule.pick == "random_start" else snapper.spread
        picked = snap(picked)
    # Frames spread over a clip play back at a lower rate than it was stored at.
    stride = 1
    if len(picked) > 1:
        stride = (picked[-1] - picked[0]) / (len(picked) - 1)
    fps = (rule.fps or rates[lead]) / stride
    chosen = frames[picked]
    if rule.fps is None:
        end = clip.edges[chosen[-1] + 1]
    else:
        end = clip.times[chosen[0]] + (picked[-1] - picked[0] + 1) / rule.fps
    return PickedFrames(lead, chosen, clip.times[chosen], float(fps), float(end))


def _pick(how: str, available: int, count: int, draws: Draws) -> np.ndarray:
    if how == "uniform":
        return np.rint(np.linspace(0, available - 1, count)).astype(np.int64)
    if how == "random":
        order = np.argsort(mix(draws.bits("frames"), np.arange(available, dtype=np.uint64)))
        return np.sort(order[:count])
    if how == "random_start":
        return np.arange(count) + draws.below("start", available - count + 1)
    return np.arange(count)
