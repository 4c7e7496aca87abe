"""Tells picture formats apart by their first bytes. A member's name is never trusted."""

import re
from collections.abc import Callable

from wdsloader.errors import SampleFault
from wdsloader.limits import MAX_FRAMES, MAX_PIXELS, MAX_SIDE

Data = bytes | memoryview
Span = tuple[int, int]  # of a member's bytes: where it starts, and where it stops
ReadSpan = Callable[[int, int], memoryview]

# Every pattern holds a byte that text does not, or is a whole header. The first match wins.
_IMAGES = {
    "jpeg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG\r\n\x1a\n",
    "webp": rb"RIFF....WEBPVP8[ LX]",
    "gif": rb"GIF8[79]a(?=.{0,800}[\0-\x08])",
    "avif": rb"\0...ftyp(?:avif|mif1(?:....){1,8}?avif)",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "bmp": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "jpeg2000": rb"\0\0\0\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51",
    "ppm": rb"P[456]\s(?:#[^\n]*\n)*\d+\s+\d+\s",
}
_UNSUPPORTED = {
    "HEIC": rb"\0...ftyp(?:hei[cxms]|mif1)",
    "JPEG_XL": rb"\0\0\0\x0cJXL \r\n\x87\n|\xff\x0a",
    "OpenEXR": rb"\x76\x2f\x31\x01",
}
# By the name of FFmpeg's demuxer. Playlists, which name other files, are not among them.
_CLIPS = {
    "mov": rb"\0...(?:ftyp|moov|free|skip|wide)|[\0-\x08]...mdat",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "avi": rb"RIFF....AVI LIST",
    "mpegts": rb"(?:....)?G[\0\x1f\x40-\x5f].[\x10-\x3f](?=.{0,184}[\0\xff])(?:.{184}|.{188})G",
    "mpeg": rb"\0\0\x01\xba",
    "flv": rb"FLV\x01",
    "ogg": rb"OggS\0",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "ivf": rb"DKIF\0\0",
    "mxf": rb"\x06\x0e\x2b\x34\x02\x05\x01\x01",
}
CLIP_FORMATS = frozenset(_CLIPS)

_MAGIC = re.compile(
    b"|".join(
        b"(?P<%s>%s)" % (name.encode(), pattern)
        for name, pattern in (_IMAGES | _UNSUPPORTED | _CLIPS).items()
    ),
    re.DOTALL,
)


class NoVideo(SampleFault):
    """A container with only sound in it, or nothing."""


def looks_like_picture(head: Data) -> bool:
    """Whether a file that starts with these bytes is an image or a video."""
    return _MAGIC.match(head) is not None


def identify(head: Data) -> str:
    if not len(head):
        raise SampleFault("is empty")
    match = _MAGIC.match(head)
    if match is None:
        raise SampleFault("is not an image or a video in a supported format")
    name = str(match.lastgroup)
    if name in _UNSUPPORTED:
        raise SampleFault(f"has an unsupported format: {name}; convert it to JPEG, PNG or AVIF")
    return name


def check_size(height: int, width: int) -> None:
    if height < 1 or width < 1:
        raise SampleFault(f"is corrupt: its size is {height}x{width}")
    if height > MAX_SIDE or width > MAX_SIDE or height * width > MAX_PIXELS:
        raise SampleFault(
            f"is too large: {height}x{width}, the limits are {MAX_SIDE:,} a side "
            f"and {MAX_PIXELS:,} pixels"
        )


def check_frames(count: int) -> None:
    if count > MAX_FRAMES:
        raise SampleFault(f"has too many frames: the limit is {MAX_FRAMES:,}")
