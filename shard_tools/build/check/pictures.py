"""Decodes whole members to check them, scales them down and cuts them. No torch is imported."""

import io
import wave
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image

from shard_tools.build.check.encoding import SOUND_RATE, encode_clip, scaled_size
from shard_tools.build.row_draft import Window
from wdsloader.errors import SampleFault
from wdsloader.geometry.frames import is_rounded_rate
from wdsloader.media.compressed import gunzipped
from wdsloader.media.formats import CLIP_FORMATS, identify
from wdsloader.media.image.still import decode_image
from wdsloader.media.masks import MaskReader
from wdsloader.media.sound import decode_sound
from wdsloader.media.video.clip import Video

_JPEG_QUALITY = 95
_ROUNDING = 1e-3  # Tables give times to the millisecond.
_PAST_THE_END = 1.0  # They also round a video's length up to a second.
_WHOLE = (0, np.inf)


class InputClip(NamedTuple):
    data: bytes
    video: Video

    @classmethod
    def of(cls, data: bytes) -> "InputClip":
        return cls(data := bytes(gunzipped(data)), Video(data))

    @property
    def frames(self) -> int:
        return len(self.video.times)

    @property
    def seconds(self) -> float:
        return self.frames / self.video.fps

    def frames_within(self, window: Window) -> range:
        """The frames that are first shown from the window's start on, and before its end."""
        start, end = window
        first, stop = np.searchsorted(self.video.times, np.subtract(window, _ROUNDING)).tolist()
        if first >= stop or self.seconds + _PAST_THE_END < end < np.inf:
            raise SampleFault(
                f"does not fit its window: that is {start:g} to {end:g} s, of {self.seconds:g} s"
            )
        return range(first, stop)

    def times_of(self, frames: range) -> list[float]:
        """When each starts, and the last ends."""
        return np.append(self.video.times, self.seconds)[frames.start : frames.stop + 1].tolist()


def check_decodes(data: bytes, kind: str) -> None:
    """Raise `SampleFault` unless the image, or every frame of the clip, decodes."""
    if kind == "image":
        decode_image(data)
    else:
        video = Video(data)
        for _ in _pictures(video, range(len(video.times))):
            pass


def downscale(data: bytes, kind: str, max_side: int, is_mask: bool) -> bytes:
    """The picture with a longer side of at most `max_side`. A mask keeps its levels unmixed."""
    if kind == "video":
        return cut_clip(InputClip.of(data), _WHOLE, max_side, is_mask)
    data = bytes(gunzipped(data))
    pixels = _still(data, is_mask)
    height, width = scaled_size(pixels.shape[:2], max_side)
    filter = Image.Resampling.NEAREST if is_mask else Image.Resampling.LANCZOS
    image, file = Image.fromarray(pixels).resize((width, height), filter), io.BytesIO()
    if identify(data) in ("jpeg", "webp", "avif") and image.mode == "RGB" and not is_mask:
        image.save(file, "JPEG", quality=_JPEG_QUALITY)
    else:
        image.save(file, "PNG")
    return file.getvalue()


def _still(data: bytes, is_mask: bool) -> np.ndarray:
    """With four channels if any of it is transparent."""
    pixels = decode_image(data, alpha=True)
    if pixels[..., 3].min() < 255:
        return pixels
    if is_mask:  # A palette's numbers would be lost. What has no one reading stays as it looks.
        with suppress(SampleFault):
            return decode_image(data, mask=MaskReader())
    return pixels[..., :3]


def cut_clip(
    clip: InputClip,
    window: Window,
    max_side: int | None,
    is_mask: bool,
    lead: InputClip | None = None,
) -> bytes:
    """A video that holds the frames of `lead` at a rounded rate is cut by the times of `lead`."""
    clock = clip
    if lead and is_rounded_rate(clip.frames, clip.seconds, lead.frames, lead.seconds):
        clock = lead
    frames = clock.frames_within(window)
    times, own, sound = clock.times_of(frames), clip.times_of(frames), None
    if identify(clip.data) in CLIP_FORMATS:
        sound = decode_sound(clip.data, SOUND_RATE, (own[0], own[-1]))
    shown = [time - times[0] for time in times]
    return encode_clip(
        lambda: _pictures(clip.video, frames), shown, clock.video.fps, max_side, is_mask, sound
    )


def cut_sound(data: bytes, window: Window, lead: InputClip | None) -> bytes:
    """As 16-bit WAV, over the time that the frames of `lead` cover."""
    times = lead.times_of(lead.frames_within(window)) if lead else window
    samples = decode_sound(data, SOUND_RATE, (times[0], min(times[-1], times[0] + 2**11)))
    if samples is None or not samples.size:
        raise SampleFault(f"does not fit its window: it has no sound from {times[0]:g} s on")
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((len(samples), 2, SOUND_RATE, 0, "NONE", ""))
        writer.writeframes(np.rint(samples.T.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return file.getvalue()


def cut_array(array: np.ndarray, window: Window, lead: InputClip) -> np.ndarray | None:
    """None unless it has an entry for each of the video's frames, before its last two axes."""
    has_channels = array.ndim > 3 and array.shape[-1] in (1, 3)
    axes = array.shape[: -3 if has_channels else -2]
    if lead.frames not in axes:
        return None
    return array.take(lead.frames_within(window), axes.index(lead.frames))


def join_frames(
    frames: Callable[[], Iterable[bytes]],
    times: list[float],
    fps: float,
    max_side: int | None,
    is_mask: bool,
) -> bytes:
    def pictures() -> Iterator[np.ndarray]:
        return (_still(data, is_mask) for data in frames())

    return encode_clip(pictures, times, fps, max_side, is_mask)


def encode_pixels(pixels: np.ndarray, fps: float, times: Sequence[float], is_mask: bool) -> bytes:
    """Uint8 (C, F, H, W) as a PNG or, with a frame rate, as a clip."""
    pictures = pixels.transpose(1, 2, 3, 0)
    if pictures.shape[-1] == 1:
        pictures = pictures.repeat(3, axis=-1)
    if fps:
        return encode_clip(lambda: iter(pictures), [*times, len(times) / fps], fps, None, is_mask)
    Image.fromarray(pictures[0]).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _pictures(video: Video, frames: range) -> Iterator[np.ndarray]:
    """They come one at a time, so a long clip needs little memory."""
    decoded = 0
    for picture in video.pictures(frames, alpha=True):
        decoded += 1
        yield picture
    if decoded < len(frames):
        raise SampleFault(f"is corrupt: {decoded} of its {len(frames)} frames decode")
