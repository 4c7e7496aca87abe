"""Clips: video files and animated images, to upright RGB frames."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from wdsloader.basics.threads import BackgroundCalls
from wdsloader.errors import SampleFault
from wdsloader.media.compressed import gunzipped
from wdsloader.media.formats import CLIP_FORMATS, Data, identify
from wdsloader.media.image.colour import with_channels
from wdsloader.media.masks import MaskReader, MaskReading
from wdsloader.media.output import BoundCall, Output
from wdsloader.media.resample.render import render
from wdsloader.media.video.animation import ANIMATED_FORMATS, Animation
from wdsloader.media.video.container_track import ContainerTrack
from wdsloader.media.video.conversion import FrameConverter
from wdsloader.media.video.decoding import FrameDecoder
from wdsloader.media.video.track import Track

MAX_CLIP_BYTES = 16 * 2**30  # of all frames at full size
_MASK_FRAMES_SEEN = 16
_MAX_DECODER_THREADS = 16  # FFmpeg gains nothing from more
_PIXELS_BOUND_TOGETHER = 2**23  # of the frames that wait, decoded, to be drawn


def _open(data: Data) -> Track | Animation:
    format = identify(data)
    if format in CLIP_FORMATS:
        return ContainerTrack(format, data)
    if format in ANIMATED_FORMATS:
        return Animation(format, data)
    raise SampleFault("is an image, not a video")


class Video:
    """One clip. Opening a file lists its packets; frames are decoded on request, by one thread.

    Attributes:
        size: upright, with square pixels.
        fps: the mean, if the rate varies.
        times: the seconds from the first frame to each frame that is shown.
        key_frames: the numbers of the frames at which decoding can start.
    """

    def __init__(
        self, data: Data | Track, *, threads: int = 1, mask: MaskReader | None = None
    ) -> None:
        source = data if isinstance(data, Track) else _open(gunzipped(data))
        self._source: Track | Animation | None = source
        self._threads, self._mask = threads, mask
        self.size, self.key_frames = source.size, source.key_frames
        self.times, self.fps = source.timeline

    def close(self) -> None:
        self._source = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def render(self, frames: Sequence[int], outputs: Sequence[Output]) -> int:
        """Draw frame `frames[i]` at index i of every output. Frames ascend, and may repeat.

        Returns how many were written, which is fewer only if the stream ends early.
        """
        steps = np.diff([0, *frames, len(self.times) - 1])
        if steps.min() < 0:
            raise ValueError(f"frames must ascend within 0..{len(self.times) - 1}, not {frames}")
        wanted, starts = np.unique(np.asarray(frames, np.int64), return_index=True)
        bounds = [*starts.tolist(), len(frames)]

        def draw(number: int, frame: Any, converter: FrameConverter | None) -> Iterator[BoundCall]:
            start, stop = bounds[number : number + 2]
            for output in outputs:
                if converter:
                    yield converter.bind(frame, output, start)
                else:
                    yield partial(render, frame, output, start)
                if stop > start + 1:
                    first, rest = output.pixels[:, start, None], output.pixels[:, start + 1 : stop]
                    yield partial(np.copyto, rest, first)

        alpha = any(output.has_alpha for output in outputs)
        return bounds[self._visit(wanted.tolist(), draw, alpha)]

    def read(self, *, alpha: bool = False) -> np.ndarray:
        """Every frame at full size, as uint8 (3, F, H, W), or with `alpha` (4, F, H, W)."""
        count, (height, width) = len(self.times), self.size
        channels = 4 if alpha else 3
        if channels * count * height * width > MAX_CLIP_BYTES:
            raise SampleFault(
                f"is too large to read whole: {count:,} frames of {height}x{width}, "
                f"the limit is {MAX_CLIP_BYTES:,} bytes"
            )
        pixels = np.empty((channels, count, height, width), np.uint8)

        def store(number: int, frame: Any, converter: FrameConverter | None) -> Iterator[BoundCall]:
            def convert() -> None:
                picture = converter.picture(frame) if converter else frame
                pixels[:, number] = with_channels(picture, channels).transpose(2, 0, 1)

            yield convert

        return pixels[:, : self._visit(range(count), store, alpha)]

    def pictures(
        self, frames: Sequence[int] | None = None, *, alpha: bool = False
    ) -> Iterator[np.ndarray]:
        """These strictly ascending frames, or all, one at a time at full size: uint8 (H, W, 3).

        `alpha` adds a channel. They are fewer only if the stream ends early.
        """
        source, wanted = self._open_source(), frames
        if wanted is None:
            wanted = range(len(self.times))
        if not len(wanted):
            return
        mask = self._mask_reading(source)
        with contextlib.ExitStack() as stack:
            if isinstance(source, Animation):
                pictures = source.pictures(wanted, mask, alpha)
            else:
                decoder = stack.enter_context(contextlib.closing(FrameDecoder(source, 1)))
                converter = FrameConverter(source, mask, alpha)
                pictures = map(converter.picture, decoder.frames(wanted))
            for picture in pictures:
                yield with_channels(picture, 4 if alpha else 3)

    def _open_source(self) -> Track | Animation:
        if self._source is None:
            raise ValueError("the video is closed")
        ignores_alpha = self._mask and self._mask.mode in ("grey", "inverted")
        if isinstance(self._source, Track) and self._source.loses_alpha and not ignores_alpha:
            raise SampleFault("is an animated AVIF, whose alpha is not read: convert it to WebP")
        return self._source

    def _visit(
        self, wanted: Sequence[int], bind: Callable[..., Iterable[BoundCall]], alpha: bool
    ) -> int:
        """Runs the steps of `bind` for each frame and its converter, or each picture and None."""
        source = self._open_source()
        if not wanted:
            return 0
        mask = self._mask_reading(source)
        if isinstance(source, Animation):
            return self._spread(bind, source.pictures(wanted, mask, alpha), None)
        threads = min(self._threads, _MAX_DECODER_THREADS)
        with contextlib.closing(FrameDecoder(source, threads)) as decoder:
            count = self._spread(bind, decoder.frames(wanted), FrameConverter(source, mask, alpha))
        if count == 0:
            raise SampleFault("is corrupt: none of the wanted frames decodes")
        return count

    def _mask_reading(self, source: Track | Animation) -> MaskReading | None:
        """The same for all frames, whichever are wanted. It mostly costs decoding the first."""
        if self._mask is None:
            return None
        if self._mask.mode in ("grey", "nonzero"):
            return MaskReading(self._mask.mode)
        spread = np.unique(np.linspace(0, len(self.times) - 1, _MASK_FRAMES_SEEN, dtype=int))
        if isinstance(source, Animation):
            return self._mask.choose(source.layers(spread.tolist()))
        with contextlib.closing(FrameDecoder(source, 1)) as decoder:
            frames = decoder.frames(spread.tolist())
            return self._mask.choose(map(FrameConverter(source).layers, frames))

    def _spread(
        self,
        bind: Callable[..., Iterable[BoundCall]],
        frames: Iterable[Any],
        converter: FrameConverter | None,
    ) -> int:
        def use(group: Sequence[tuple[int, Any]]) -> None:
            for step in [step for numbered in group for step in bind(*numbered, converter)]:
                step()

        count = 0
        if self._threads <= 1:
            numbered = enumerate(frames)
            together = max(1, _PIXELS_BOUND_TOGETHER // (self.size[0] * self.size[1]))
            while group := list(itertools.islice(numbered, together)):
                use(group)
                count += len(group)
                group.clear()  # so that the decoder reuses these frames' memory
            return count
        # The limit on pending calls bounds the frames held.
        with BackgroundCalls("wdsloader-scale", self._threads, self._threads) as calls:
            for frame in frames:
                calls.start(use, [(count, frame)])
                count += 1
        return count
