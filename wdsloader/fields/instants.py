"""Which frames of each of a sample's clips are drawn."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from wdsloader.fields.table import BatchTable
from wdsloader.geometry.draws import Draws
from wdsloader.geometry.frames import FrameTimes, select_frames

ClipName = tuple[str, int]  # its field and slot


class Instants(NamedTuple):
    frames: Mapping[ClipName, list[int]] = {}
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


def choose_instants(table: BatchTable, row: int, opened: Mapping[ClipName, Timed]) -> Instants:
    """For a row's clips. One that can't be aligned gets no frames."""
    reading = table.reading(row)
    rule, fields = reading.recipe.frames, reading.fields
    pictures = {(name, slot): table.pictures[name][row, slot] for name, slot in opened}
    chosen = {name: [0] for name in opened}
    clips = {}
    for (name, slot), clip in opened.items():
        if len(clip.times) <= 1:
            continue
        seconds = table.members[name]["seconds"].item(row, slot)
        times, picture = FrameTimes(clip.times, seconds, clip.key_frames), pictures[name, slot]
        if fields[name].kind == "reference":
            own = select_frames(
                rule, [times], int(picture["size"][0]), Draws(int(picture["draws"]))
            )
            chosen[name, slot] = own.frames.tolist()
        else:
            clips[name, slot] = times
    pacing = [key for key in clips if fields[key[0]].kind == "picture"]
    pacing.sort(key=lambda key: (key[0] != "source", key[0] != "target", fields[key[0]].is_pattern))
    if not pacing:
        return Instants(chosen)

    clock = clips[pacing[0]]
    for key, times in clips.items():
        is_array = not times.seconds  # It has no times, so only its count can show that it fits.
        if is_array and len(times.times) != len(clock.times):
            continue
        if not pictures[key]["by_time"]:
            clips[key] = times.retimed(clock)
    count, draws = table.rows["size"].item(row, 0), Draws(table.rows["draws"].item(row))
    selection = select_frames(rule, [clips[key] for key in pacing], count, draws)
    instants, lead = selection.instants, clips[pacing[selection.lead]]
    for key, times in clips.items():
        if not times.seconds:
            chosen[key] = []
        elif times.times is lead.times:
            chosen[key] = selection.frames.tolist()
        elif key in pacing:
            chosen[key] = times.frames_at(instants).tolist()
        else:  # a mask, which may end first
            chosen[key] = times.frames_at(instants[instants < times.seconds]).tolist() or [0]
    return Instants(chosen, selection.fps, (*instants.tolist(), selection.end))
