"""What a picture will decode to, read from its headers. JPEG and PNG need no other library."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from wdsloader.geometry.geometry import Size
from wdsloader.media.formats import CLIP_FORMATS, identify
from wdsloader.media.image.headers import PARSERS, PNG_ORIENTATION_MARKS, Truncated, read_header
from wdsloader.media.orientation import upright_size
from wdsloader.media.video.timeline import Timeline, from_delays

_PNG_TAIL_BYTES = 80 * 2**10  # a camera's EXIF is at most 64 KiB, and some text follows it


@dataclass(frozen=True, slots=True)
class Probe:
    """The size is upright, with square pixels. An image has 1 frame, and 0 fps and seconds."""

    kind: str  # "image" or "video"
    height: int
    width: int
    frames: int
    fps: float  # the mean, if the rate varies
    seconds: float  # the time that the frames cover
    packets: bytes | None = field(default=None, compare=False, repr=False)  # a long clip's table


def probe_picture(
    head: bytes, whole: Callable[[], bytes], tail: Callable[[int], bytes] | None = None
) -> Probe:
    """`head` is the first few KiB of the file. `whole` is called at most once, and only if needed.

    `tail` gives that many of the last bytes, where that costs less than `whole`.

    A truncated clip is refused here; a truncated image may pass until it is decoded.
    """
    format = identify(head)
    if format in CLIP_FORMATS:
        from wdsloader.media.video.container_track import ContainerTrack
        from wdsloader.media.video.packet_table import packet_table

        data = whole()
        track = ContainerTrack(format, data)
        return _clip(track.size, track.timeline, packet_table(track, format, data))
    if format in PARSERS:
        header = None
        if format != "png" or (tail and not _may_state_orientation(tail(_PNG_TAIL_BYTES))):
            with suppress(Truncated):
                header = read_header(format, head)
        header = header or read_header(format, whole())
    else:
        from wdsloader.media.image.pillow import read_pillow_header

        header = read_pillow_header(format, whole())
    size = upright_size(header.size, header.orientation)
    if len(header.delays) > 1:
        return _clip(size, from_delays(header.delays))
    return Probe("image", *size, 1, 0.0, 0.0)


def _may_state_orientation(tail: bytes) -> bool:
    """ImageMagick puts a PNG's EXIF and text after the pixels."""
    return any(mark in tail for mark in PNG_ORIENTATION_MARKS)


def _clip(size: Size, timeline: Timeline, packets: bytes | None = None) -> Probe:
    return Probe("video", *size, len(timeline.times), timeline.fps, timeline.seconds, packets)
