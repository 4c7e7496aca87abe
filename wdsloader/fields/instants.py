"""Which frames of each of a sample's clips are drawn."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from wdsloader.fields.pairing import aligned_fields
from wdsloader.fields.sample_plan import SamplePlan
from wdsloader.geometry.frames import FrameTimes, select_frames


class Instants(NamedTuple):
    frames: Mapping[int, list[int]] = {}  # by the picture's number in its sample
    fps: float = 0.0
    edges: tuple[float, ...] = ()  # when each frame begins, and when the last ends

    def seconds(self, count: int) -> tuple[float, float] | None:
        """The time that the first `count` frames cover."""
        return (self.edges[0], self.edges[: count + 1][-1]) if self.edges else None


class Timed(Protocol):
    @property
    def times(self) -> np.ndarray: ...

    @property
    def key_frames(self) -> np.ndarray: ...


def choose_instants(plan: SamplePlan, opened: Mapping[int, Timed]) -> Instants:
    """`opened` holds the clips, by their pictures' numbers. One that can't be aligned gets none."""
    rule, pictures = plan.reading.recipe.frames, plan.pictures
    chosen = {number: [0] for number in opened}
    clips = {
        number: FrameTimes(clip.times, pictures[number].member.seconds, clip.key_frames)
        for number, clip in opened.items()
        if len(clip.times) > 1
    }
    for number in list(clips):
        if not (picture := pictures[number]).aligned:
            own = select_frames(rule, [clips.pop(number)], picture.frames, picture.draws)
            chosen[number] = own.frames.tolist()
    order = aligned_fields(plan.reading.fields)
    pacing = [number for number in clips if not pictures[number].mask]
    pacing.sort(key=lambda number: order.index(pictures[number].field))
    if not pacing:
        return Instants(chosen)
    clock = clips[pacing[0]]
    for number, clip in clips.items():
        is_array = not clip.seconds  # It has no times, so only its count can show that it fits.
        if is_array and len(clip.times) != len(clock.times):
            continue
        if not pictures[number].by_time:
            clips[number] = clip.retimed(clock)
    draws = pictures[pacing[0]].draws
    selection = select_frames(rule, [clips[number] for number in pacing], plan.frames, draws)
    instants, lead = selection.instants, clips[pacing[selection.lead]]
    for number, clip in clips.items():
        if not clip.seconds:
            chosen[number] = []
        elif clip.times is lead.times:
            chosen[number] = selection.frames.tolist()
        elif number in pacing:
            chosen[number] = clip.frames_at(instants).tolist()
        else:  # a mask, which may end first
            chosen[number] = clip.frames_at(instants[instants < clip.seconds]).tolist() or [0]
    return Instants(chosen, selection.fps, (*instants.tolist(), selection.end))
