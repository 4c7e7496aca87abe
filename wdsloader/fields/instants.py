"""Which frames of each of a sample's clips are drawn."""

import math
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
    own_edges: Mapping[ClipName, tuple[float, ...]] = {}  # in clips that were saved at other rates

    def seconds(self, count: int, clip: ClipName | None = None) -> tuple[float, float] | None:
        """The time that the first `count` frames cover, in `clip` or else in the source."""
        edges = self.edges
        if clip and clip in self.own_edges:
            edges = self.own_edges[clip]
        if not edges:
            return None
        return edges[0], edges[: count + 1][-1]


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

    clock, stored = clips[pacing[0]], dict(clips)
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
    edges, own_edges = (*instants.tolist(), selection.end), {}
    for key in pacing:
        if not math.isclose(stored[key].rate, clips[key].rate, rel_tol=1e-4):
            shared = clips[key].edges
            own = np.interp(edges, shared, stored[key].edges[: len(shared)])
            own_edges[key] = tuple(own.tolist())
    return Instants(chosen, selection.fps, edges, own_edges)
