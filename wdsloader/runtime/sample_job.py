"""Decodes one sample into its row of a batch."""

import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from wdsloader import stopwatch
from wdsloader.errors import DataError, SampleFault, Withdrawn
from wdsloader.fields.instants import Instants, choose_instants
from wdsloader.fields.kind import BatchField
from wdsloader.fields.patches import cut_patches, patch_output
from wdsloader.fields.recipe import OpenClip, PixelBuffer
from wdsloader.fields.sample_plan import (
    DecodedSample,
    OpenSample,
    PatchRows,
    PicturePlan,
    SamplePlan,
)
from wdsloader.media.output import UINT8, BoundCall, Output
from wdsloader.runtime.transform import transform_sample

# Binds its calls, yields, runs them, yields, and tidies up. See `run_together`.
Task = Iterator[None]

_BEFORE_PICTURES = -1
_NO_INSTANTS = Instants()


class SampleJob:
    """Tasks that any threads may run at once. The last to end leaves the sample in `result`."""

    def __init__(
        self,
        sample: OpenSample,
        row: int,
        fields: Mapping[str, BatchField],
        buffers: Mapping[str, PixelBuffer],
        clip_threads: int,
    ) -> None:
        self._plan = plan = sample.plan
        self._sample = OpenSample(plan, sample.data, None, [])
        self._row, self._fields, self._buffers = row, fields, buffers
        self._recipe, self._clip_threads = plan.reading.recipe, clip_threads
        self.result = DecodedSample(plan, plan.skip)
        self.bytes_read = 0
        self._groups = task_groups(plan)
        self._lock = threading.Lock()
        self._open_tasks, self._opened = len(self._groups), False
        self._instants = _NO_INSTANTS
        self._values: dict[str, Any] = {}
        # By the picture's number:
        self._clips: dict[int, OpenClip] = {}
        self._outputs: dict[int, list[Output]] = {}
        self._drawn: dict[int, int] = {}
        self._faults: dict[int, tuple[str, str]] = {}

    def tasks(self) -> list[Task]:
        return list(map(self._run, self._groups))

    def _run(self, numbers: Sequence[int]) -> Task:
        with self._lock:
            if not self._opened:
                self._open()
                self._opened = True
        calls = []
        for number in numbers if _BEFORE_PICTURES not in self._faults else ():
            picture = self._plan.pictures[number]
            try:
                calls.append((self._bind(number, picture), picture, number))
            except Exception as error:
                self._blame(error, picture.field, number)
        yield
        for call, picture, number in calls:
            try:
                call()
            except Exception as error:
                self._blame(error, picture.field, number)
            stopwatch.lap(picture.member.kind)
        calls.clear()
        yield
        with self._lock:
            self._open_tasks -= 1
            if self._open_tasks:
                return
        if not self._faults:
            self._finish()
        if self._faults:  # the first in the sample's order, whichever thread was quicker
            skip = self._plan.fault(*self._faults[min(self._faults)])
            self.result = DecodedSample(self._plan, skip)
        self.bytes_read = self._sample.data.size
        del self._sample, self._outputs, self._buffers, self._clips

    def _blame(self, error: Exception, field: str, order: int = _BEFORE_PICTURES) -> None:
        """Bad data costs the sample, and anything else the run."""
        if isinstance(error, SampleFault):
            self._faults.setdefault(order, (field, str(error)))
            if isinstance(error, Withdrawn):
                self._plan = self._plan._replace(filler=True)
        elif isinstance(error, DataError):
            raise error
        else:
            message = f"{self._plan.place}: {field} could not be decoded: {error!r}"
            raise DataError(message) from error

    def _open(self) -> None:
        for number, picture in enumerate(self._plan.pictures):
            if not _is_still(picture):
                try:
                    self._open_clip(number, picture)
                except Exception as error:
                    self._blame(error, picture.field)
        if self._clips and not self._faults:
            self._instants = choose_instants(self._plan, self._clips)
        self._decode_values(self._plan.frames)

    def _open_clip(self, number: int, picture: PicturePlan) -> None:
        read, decoder = partial(self._sample.data.of, picture.member), self._recipe.decoder
        read(0, 0)  # checks the member's header. Other threads wait for this one.
        self._clips[number] = decoder.open_clip(
            read, picture.member, self._clip_threads, picture.mask
        )

    def _decode_values(self, frames: int) -> None:
        sample = self._sample
        if seconds := self._instants.seconds(frames):
            sample = sample._replace(seconds=seconds)
        for name, field in self._plan.reading.fields.items():
            if name not in self._buffers:
                kind = self._fields[name].kind
                try:
                    value = kind.decode(name, sample)
                    dropped = name in self._plan.dropped
                    self._values[name] = kind.blank(field, value) if dropped else value
                except Exception as error:
                    self._blame(error, name)

    def _bind(self, number: int, picture: PicturePlan) -> BoundCall:
        buffer, flip = self._buffers[picture.field], self._plan.flip
        pixels, format = self._place(picture, picture.frames), buffer.format
        if self._recipe.transform:
            pixels, format = np.empty(pixels.shape, np.uint8), UINT8
        outputs = [Output(pixels, picture.geometry, picture.frame, format, flip, picture.box)]
        if picture.patches:
            size, dtype = (picture.member.height, picture.member.width), self._recipe.format.dtype
            outputs.append(patch_output(picture.patches, size, picture.frames, dtype, flip))
        self._outputs[number] = outputs
        if not _is_still(picture):
            return partial(self._draw_clip, number)
        self._drawn[number], data = 1, self._sample.data.of(picture.member)
        return self._recipe.decoder.bind_still(data, picture.member, outputs, picture.mask)

    def _place(self, picture: PicturePlan, frames: int) -> np.ndarray:
        size = (frames, *picture.geometry.content)
        return self._buffers[picture.field].view(self._row, picture.slot, size)

    def _draw_clip(self, number: int) -> None:
        with self._clips.pop(number) as clip:
            if not (frames := self._instants.frames[number]):
                raise SampleFault(f"does not fit its clip: it has {len(clip.times)} frames")
            self._drawn[number] = clip.render(frames, self._outputs[number])

    def _finish(self) -> None:
        plan, recipe, frames = self._plan, self._recipe, self._plan.frames
        counts = [self._drawn[number] for number in range(len(plan.pictures))]
        if frames > 1:
            frames, counts = self._ended_together(counts)
        for number, picture in enumerate(plan.pictures) if plan.dropped else ():
            for output in self._outputs[number] if picture.field in plan.dropped else ():
                output.pixels[:, : counts[number]] = 0
        fps = self._instants.fps
        result = DecodedSample(plan, None, frames, fps, self._values, (), self._sample.doubts or [])
        if recipe.transform and not self._faults:
            drawn = [self._outputs[n][0].pixels[:, :count] for n, count in enumerate(counts)]
            places = list(map(self._place, plan.pictures, counts))
            stopwatch.lap("python")
            result = transform_sample(result, self._fields, self._buffers, drawn, places)
            stopwatch.lap("transform")
        sizes: dict[str, dict[int, Sequence[int]]] = {name: {} for name in self._buffers}
        patches = []
        for number, (picture, count) in enumerate(zip(plan.pictures, counts, strict=True)):
            if picture.field not in plan.dropped:
                shown = self._hold_still(picture, frames) if count == 1 < frames else count
                sizes[picture.field][picture.slot] = (shown, *picture.geometry.content)
            if recipe.patches and picture.patches:
                rows, grid = cut_patches(recipe.patches, self._outputs[number][1].pixels[:, :count])
                patches.append(PatchRows(rows, grid, picture.frames > 1))
        for name, buffer in self._buffers.items():
            buffer.finish_row(self._row, sizes[name])
        self.result = result._replace(patches=patches) if patches else result

    def _ended_together(self, counts: list[int]) -> tuple[int, list[int]]:
        """Aligned clips end with the shortest. Gives its length, and each picture's."""
        drawn = list(zip(self._plan.pictures, counts, strict=True))
        ends = [n for p, n in drawn if p.aligned and p.frames > 1 and p.member.kind == "video"]
        frames = min(ends, default=self._plan.frames)
        if frames < self._plan.frames:
            self._decode_values(frames)
        return frames, [min(n, frames) if picture.aligned else n for picture, n in drawn]

    def _hold_still(self, picture: PicturePlan, frames: int) -> int:
        """Without a mask of its own to say that it is one frame, a still is shown throughout."""
        field = self._fields[picture.field]
        if not picture.aligned or (field.kind.has_mask(field) and not picture.mask):
            return 1
        place = self._place(picture, frames)
        place[:, 1:] = place[:, :1]
        return place.shape[1]


def run_together(tasks: Sequence[Task]) -> None:
    """Stage by stage, so that the Python of several rows runs while its code is in the cache."""
    for _ in itertools.zip_longest(*tasks):
        stopwatch.lap("python")


def task_groups(plan: SamplePlan) -> list[list[int]]:
    """A task for each clip, as clips are slow; one task for all of a sample's stills."""
    if plan.skip:
        return []
    clips, stills = [], []
    for number, picture in enumerate(plan.pictures):
        if _is_still(picture):
            stills.append(number)
        else:
            clips.append([number])
    return [*clips, stills] if stills or not clips else clips


def _is_still(picture: PicturePlan) -> bool:
    return picture.member.kind == "image"
