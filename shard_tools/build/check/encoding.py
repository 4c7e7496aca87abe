"""Encodes pictures, and their sound, as one clip whose bytes are the same each time."""

import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter
from PIL import Image

from wdsloader.errors import SampleFault
from wdsloader.media.ffmpeg import ffmpeg_faults

SOUND_RATE = 48_000

_SCALED_CRF, _FULL_SIZE_CRF = 16, 10
_BITS_PER_CHANNEL = 128_000  # a second, of AAC
_TICK = Fraction(1, 90_000)
_BT709, _LIMITED_RANGE = 1, 1  # codes of ITU-T H.273 and FFmpeg


class _Transparent(Exception):
    """A frame turned out to need the alpha that the clip is being encoded without."""


def scaled_size(size: Sequence[int], max_side: int) -> list[int]:
    return [max(1, round(side * max_side / max(size))) for side in size]


def encode_clip(
    pictures: Callable[[], Iterator[np.ndarray]],
    times: list[float],
    fps: float,
    max_side: int | None,
    is_mask: bool,
    sound: np.ndarray | None = None,
) -> bytes:
    """H.264 in MP4, without loss for a mask; or PNG frames in MOV, if any has transparency.

    `pictures` gives RGB or RGBA, and `times` has the start of each and the end of the last.
    """
    try:
        return _Encoder(times, fps, max_side, is_mask, False).encode(pictures(), sound)
    except _Transparent:
        return _Encoder(times, fps, max_side, is_mask, True).encode(pictures(), sound)


class _Encoder:
    def __init__(
        self, times: list[float], fps: float, max_side: int | None, is_mask: bool, has_alpha: bool
    ) -> None:
        self._stamps = [round(time / _TICK) for time in times]
        self._rate = Fraction(fps or 25).limit_denominator(1001)
        self._max_side, self._is_mask, self._has_alpha = max_side, is_mask, has_alpha
        self._is_lossless = is_mask or has_alpha
        # The scaler behind `frame.reformat` may have lost its threads in a fork.
        self._scaler = VideoReformatter()

    def encode(self, pictures: Iterator[np.ndarray], sound: np.ndarray | None) -> bytes:
        first, file = next(pictures), io.BytesIO()
        format, options = "mov" if self._has_alpha else "mp4", {"fflags": "+bitexact"}
        durations = {a: max(1, b - a) for a, b in itertools.pairwise(self._stamps)}
        with ffmpeg_faults(), av.open(file, "w", format, options=options) as container:
            stream = self._add_video(container, first.shape[:2])
            sound_packets = _encode_sound(container, sound)

            def write(frame: Any) -> None:
                for packet in stream.encode(frame):
                    packet.duration = durations.get(packet.pts, 0)
                    container.mux(packet)

            for stamp, picture in zip(
                self._stamps, itertools.chain([first], pictures), strict=False
            ):
                if picture.shape[:2] != first.shape[:2]:
                    sizes = f"{first.shape[:2]}, {picture.shape[:2]}"
                    raise SampleFault(f"has frames of two sizes: {sizes}")
                frame = self._frame(picture, stream.codec_context)
                frame.pts, frame.time_base = stamp, _TICK
                write(frame)
            write(None)
            container.mux(sound_packets)
        return file.getvalue()

    def _add_video(self, container: Any, size: Sequence[int]) -> Any:
        (height, width), crf = size, _FULL_SIZE_CRF
        if self._max_side and max(size) > self._max_side:
            height, width = (max(2, side // 2 * 2) for side in scaled_size(size, self._max_side))
            crf = _SCALED_CRF
        if self._has_alpha:
            stream = container.add_stream("png", self._rate)
            stream.codec_context.pix_fmt = "rgba"
        elif self._is_mask:  # In RGB, levels such as 0 and 1 stay apart.
            stream = container.add_stream("libx264rgb", self._rate, {"crf": "0", "preset": "fast"})
            stream.codec_context.pix_fmt = "rgb24"
        else:
            stream = container.add_stream(
                "libx264", self._rate, {"crf": str(crf), "preset": "fast"}
            )
            is_odd = height % 2 or width % 2  # Halved chroma needs even sides.
            stream.codec_context.pix_fmt = "yuv444p" if is_odd else "yuv420p"
            stream.codec_context.colorspace = _BT709
            stream.codec_context.color_range = _LIMITED_RANGE
        codec = stream.codec_context
        codec.height, codec.width = height, width
        codec.thread_count = 1  # the bytes depend on it
        stream.time_base = codec.time_base = _TICK
        return stream

    def _frame(self, picture: np.ndarray, codec: Any) -> Any:
        if not self._has_alpha and picture.shape[2] == 4 and picture[..., 3].min() < 255:
            raise _Transparent
        if self._is_lossless:  # Pillow weighs colours by their alpha, which leaves no fringes.
            filter = Image.Resampling.NEAREST if self._is_mask else Image.Resampling.LANCZOS
            image = Image.fromarray(picture).convert("RGBA")
            pixels = np.array(image.resize((codec.width, codec.height), filter))
            frame = av.VideoFrame.from_ndarray(pixels, "rgba")
            return self._scaler.reformat(frame, format=codec.pix_fmt, threads=1)
        return self._scaler.reformat(
            av.VideoFrame.from_ndarray(np.ascontiguousarray(picture[..., :3]), "rgb24"),
            codec.width,
            codec.height,
            codec.pix_fmt,
            dst_colorspace=Colorspace.ITU709,
            dst_color_range="MPEG",
            interpolation="LANCZOS",
            threads=1,
        )


def _encode_sound(container: Any, samples: np.ndarray | None) -> list[Any]:
    if samples is None or not samples.size:
        return []
    layout = "mono" if len(samples) == 1 else "stereo"
    stream = container.add_stream("aac", SOUND_RATE, layout=layout)
    stream.codec_context.bit_rate = _BITS_PER_CHANNEL * len(samples)
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", layout)
    frame.sample_rate, frame.pts, frame.time_base = SOUND_RATE, 0, Fraction(1, SOUND_RATE)
    return [*stream.encode(frame), *stream.encode(None)]
