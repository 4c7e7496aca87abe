"""The pixel decoder that runs on the CPU."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsloader.errors import SampleFault
from wdsloader.fields.recipe import OpenClip
from wdsloader.geometry.pairs import aspects_differ
from wdsloader.media.arrays import decode_array
from wdsloader.media.formats import ReadSpan
from wdsloader.media.image.still import bind_image, decode_image, plain_jpeg_drawer
from wdsloader.media.masks import MaskReader
from wdsloader.media.members import Member
from wdsloader.media.output import BoundCall, Output, PixelFormat, PlainDrawer
from wdsloader.media.resample.render import render
from wdsloader.media.video.clip import Video
from wdsloader.media.video.packet_table import TableTrack, is_readable


@dataclass(frozen=True)
class CpuDecoder:
    jpeg_margin: float

    def bind_still(
        self, data: memoryview, member: Member, outputs: Sequence[Output], mask: MaskReader | None
    ) -> BoundCall:
        size = (member.height, member.width)
        return bind_image(data, outputs, size, jpeg_margin=self.jpeg_margin, mask=mask)

    def plain_drawer(self, format: PixelFormat) -> PlainDrawer | None:
        return plain_jpeg_drawer(format, self.jpeg_margin)

    def open_clip(
        self, read: ReadSpan, member: Member, threads: int, mask: MaskReader | None
    ) -> OpenClip:
        if is_readable(member.packets):
            return Video(TableTrack(member.packets, read), threads=threads, mask=mask)
        data = read(0, member.length)
        if mask and member.kind == "array":
            return _ArrayMask(mask.array_levels(decode_array(data, member.suffix)))
        video = Video(data, threads=threads, mask=mask)
        if (*video.size, len(video.times)) != (member.height, member.width, member.frames):
            raise SampleFault(
                "does not match the index: its size or length differs; run `wdsloader index` on "
                "its folder"
            )
        return video


class _ArrayMask(AbstractContextManager[Any]):
    """A region mask that was saved as an array. Its frames have no times."""

    def __init__(self, levels: np.ndarray) -> None:
        self._levels = levels
        self.times, self.key_frames = np.zeros(len(levels)), np.arange(len(levels))

    def __exit__(self, *_: object) -> None:
        pass

    def render(self, frames: Sequence[int], outputs: Sequence[Output]) -> int:
        (output,), (height, width) = outputs, self._levels.shape[1:3]
        shown = output.box.in_pixels(height, width).size
        if aspects_differ(np.array(shown), np.array(output.frame)):
            raise SampleFault(
                f"does not fit its picture: it is {height}x{width}, beside {output.frame}. If it "
                'is no region mask, give it kind="array"'
            )
        for place, frame in enumerate(frames):
            render(self._levels[frame], output, place)
        return len(frames)


def decode_whole(
    data: memoryview, member: Member, mask: MaskReader | None, alpha: bool
) -> tuple[np.ndarray, float, list[float]]:
    """Uint8 (3 or 4, F, H, W) at the stored size, its rate, and each frame's time."""
    if member.kind == "video":
        with Video(data, mask=mask) as video:
            pixels = video.read(alpha=alpha)
            return pixels, video.fps, video.times[: pixels.shape[1]].tolist()
    if mask and member.kind == "array":
        frames = mask.array_levels(decode_array(data, member.suffix)).repeat(3, axis=3)
    else:
        frames = decode_image(data, mask=mask, alpha=alpha)[None]
    return np.ascontiguousarray(frames.transpose(3, 0, 1, 2)), 0.0, [0.0] * len(frames)
