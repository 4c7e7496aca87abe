"""Decodes whole members to check them, scales them down and makes clips. No torch is imported."""

import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter
from PIL import Image

from wdsloader.errors import SampleFault
from wdsloader.geometry.frames import is_rounded_rate
from wdsloader.media.ffmpeg import ffmpeg_faults
from wdsloader.media.formats import identify
from wdsloader.media.image.still import decode_image
from wdsloader.media.masks import MaskReader
from wdsloader.media.packing import gunzipped
from wdsloader.media.video.clip import Video

_JPEG_QUALITY = 95
_SCALED_CRF, _FULL_SIZE_CRF = 16, 10
_TICK = Fraction(1, 90_000)
_BT709, _LIMITED_RANGE = 1, 1  # codes of ITU-T H.273 and FFmpeg
_ROUNDING = 1e-3  # Tables give times to the millisecond.
_PAST_THE_END = 1.0  # They also round a video's length up to a second.

Window = tuple[float, float]  # seconds


def check_decodes(data: bytes, kind: str) -> None:
    """Raise `SampleFault` unless the image, or every frame of the clip, decodes."""
    if kind == "image":
        decode_image(data)
    else:
        video = Video(data)
        for _ in _pictures(video, range(len(video.times))):
            pass


def downscale(data: bytes, kind: str, size: tuple[int, int], max_side: int, *, mask: bool) -> bytes:
    """The picture with a longer side of at most `max_side`. A mask keeps its levels unmixed."""
    if kind == "video":
        return cut_clip(Video(data, mask=MaskReader() if mask else None), None, max_side, mask)
    height, width = _scaled(size, max_side)
    filter = Image.Resampling.NEAREST if mask else Image.Resampling.LANCZOS
    data = bytes(gunzipped(data))
    image = Image.fromarray(_mask_pixels(data) if mask else decode_image(data)).resize(
        (width, height), filter
    )
    file = io.BytesIO()
    if identify(data) in ("jpeg", "webp", "avif") and not mask:
        image.save(file, "JPEG", quality=_JPEG_QUALITY)
    else:
        image.save(file, "PNG")
    return file.getvalue()


def _mask_pixels(data: bytes) -> np.ndarray:
    """A mask with alpha keeps it, so that the loader can still be told how to read it."""
    pixels = decode_image(data, alpha=True)
    if pixels[..., 3].min() < 255:
        return pixels
    return decode_image(data, mask=MaskReader())


def cut_clip(
    video: Video, window: Window | None, max_side: int | None, mask: bool, lead: Video | None = None
) -> bytes:
    """A video that holds the frames of `lead` at a rounded rate is cut by the times of `lead`."""
    clock = video
    if lead and is_rounded_rate(len(video.times), _seconds(video), len(lead.times), _seconds(lead)):
        clock = lead
    frames = _frames_within(clock, window or (0, np.inf))
    times = np.append(clock.times, _seconds(clock))[frames.start : frames.stop + 1]
    shown = (times - times[0]).tolist()
    return _encode_clip(_pictures(video, frames), shown, clock.fps, max_side, mask)


def cut_array(mask: np.ndarray, window: Window, lead: Video) -> np.ndarray | None:
    """None unless the mask has a frame for each of the video's."""
    axes = mask.shape[: -3 if mask.shape[-1:] in ((1,), (3,)) else -2]
    if len(lead.times) not in axes:
        return None
    return mask.take(_frames_within(lead, window), axes.index(len(lead.times)))


def _seconds(video: Video) -> float:
    return len(video.times) / video.fps


def _frames_within(video: Video, window: Window) -> range:
    """The frames that are first shown from the window's start on, and before its end."""
    (start, end), seconds = window, _seconds(video)
    first, stop = np.searchsorted(video.times, (start - _ROUNDING, end - _ROUNDING)).tolist()
    if first >= stop or seconds + _PAST_THE_END < end < np.inf:
        raise SampleFault(
            f"does not fit its window: that is {start:g} to {end:g} s, of {seconds:g} s"
        )
    return range(first, stop)


def join_frames(
    frames: Iterable[bytes], count: int, fps: float, max_side: int | None, mask: bool
) -> bytes:
    pictures = (decode_image(data, mask=MaskReader() if mask else None) for data in frames)
    return _encode_clip(pictures, [n / fps for n in range(count + 1)], fps, max_side, mask)


def encode_pixels(pixels: np.ndarray, fps: float, times: Sequence[float], mask: bool) -> bytes:
    """Uint8 (3, F, H, W) as a PNG or, with a frame rate, as a clip."""
    pictures = pixels.transpose(1, 2, 3, 0)
    if fps:
        return _encode_clip(iter(pictures), [*times, len(times) / fps], fps, None, mask)
    Image.fromarray(pictures[0]).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _pictures(video: Video, frames: range) -> Iterator[np.ndarray]:
    """They come one at a time, so a long clip needs little memory."""
    decoded = 0
    for picture in video.pictures(frames):
        decoded += 1
        yield picture
    if decoded < len(frames):
        raise SampleFault(f"is corrupt: {decoded} of its {len(frames)} frames decode")


def _scaled(size: tuple[int, ...], max_side: int) -> list[int]:
    return [max(1, round(side * max_side / max(size))) for side in size]


def _encode_clip(
    pictures: Iterator[np.ndarray], times: list[float], fps: float, max_side: int | None, mask: bool
) -> bytes:
    """H.264 in MP4. `times` has the start of each picture, and the end of the last."""
    first = next(pictures)
    (height, width), crf = first.shape[:2], _FULL_SIZE_CRF
    if max_side and max(height, width) > max_side:
        height, width = (max(2, side // 2 * 2) for side in _scaled((height, width), max_side))
        crf = _SCALED_CRF
    format = "yuv444p" if height % 2 or width % 2 else "yuv420p"  # Halved chroma needs even sides.
    stamps = [round(time / _TICK) for time in times]
    durations = {start: max(1, stop - start) for start, stop in itertools.pairwise(stamps)}
    scaler = VideoReformatter()  # The one behind `frame.reformat` may have lost threads in a fork.
    file = io.BytesIO()
    with ffmpeg_faults(), av.open(file, "w", "mp4", options={"fflags": "+bitexact"}) as container:
        stream: Any = container.add_stream(
            "libx264",
            Fraction(fps or 25).limit_denominator(1001),
            {"crf": "0" if mask else str(crf), "preset": "fast"},
        )
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = height, width, format
        codec.colorspace, codec.color_range = _BT709, _LIMITED_RANGE
        codec.thread_count = 1  # the bytes depend on it
        stream.time_base = codec.time_base = _TICK

        def write(frame: Any) -> None:
            for packet in stream.encode(frame):
                packet.duration = durations.get(packet.pts, 0)
                container.mux(packet)

        for stamp, picture in zip(stamps, itertools.chain([first], pictures), strict=False):
            if picture.shape != first.shape:
                raise SampleFault(
                    f"has frames of two sizes: {first.shape[:2]}, {picture.shape[:2]}"
                )
            frame = scaler.reformat(
                av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24"),
                width,
                height,
                format,
                dst_colorspace=Colorspace.ITU709,
                dst_color_range="MPEG",
                interpolation="POINT" if mask else "LANCZOS",
                threads=1,
            )
            frame.pts, frame.time_base = stamp, _TICK
            write(frame)
        write(None)
    return file.getvalue()
