"""Reads the size, orientation, colour profile and frame delays of JPEG, PNG, WebP and GIF files.

Indexing and decoding share these parsers, so they agree. None decodes a pixel.
"""

import re
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from wdsloader.errors import SampleFault
from wdsloader.geometry.geometry import Size
from wdsloader.media.formats import Data, check_frames, check_size
from wdsloader.media.gamut import HDR_TRANSFERS, needs_conversion
from wdsloader.media.orientation import UPRIGHT, exif_orientation, xmp_orientation

MAX_PROFILE_BYTES = 16 * 2**20
MAX_JPEG_SEGMENTS = 10_000
MAX_ANIMATION_PIXELS = 2**33  # of all frames: to reach one, each before it is drawn on the canvas
CODED_PROFILE = b"H.273 "  # and then the codes of the primaries and the transfer, a byte each
DEFAULT_DELAY = 0.1  # what browsers give a frame that states none

JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
PNG_PICTURE_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"acTL", b"fcTL", b"fdAT"}
_PNG_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_XMP_KEYWORD, _RAW_KEYWORD = b"XML:com.adobe.xmp", b"Raw profile type "
PNG_ORIENTATION_MARKS = (b"eXIf", b"tEXtexif\0", _XMP_KEYWORD, _RAW_KEYWORD)
_PNG_END = b"\0\0\0\0IEND\xae\x42\x60\x82"
_jpeg_segment = struct.Struct(">BBH").unpack_from
_png_chunk = struct.Struct(">I4s").unpack_from


class Truncated(SampleFault):
    """The bytes at hand end too soon."""

    def __init__(self) -> None:
        super().__init__("is truncated")


class Header(NamedTuple):
    size: Size  # as stored
    orientation: int = UPRIGHT
    profile: bytes = b""  # ICC, or a `coded_profile`
    channels: int = 3  # of a JPEG
    progressive: bool = False
    delays: Sequence[float] = ()  # seconds, of each frame of an animation


def read_header(format: str, data: Data) -> Header:
    """Raises `Truncated` if `data`, which may be only the start of the file, is not enough."""
    try:
        header = PARSERS[format](data)
    except (struct.error, IndexError):
        raise Truncated from None
    check_size(*header.size)
    count, (height, width) = len(header.delays), header.size
    if count * height * width > MAX_ANIMATION_PIXELS:
        raise SampleFault(
            f"is too large: {count:,} frames of {height}x{width}, "
            f"the limit is {MAX_ANIMATION_PIXELS:,} pixels for an animation"
        )
    return header


def coded_profile(primaries: int, transfer: int) -> bytes:
    """For a file that names its colour space by codes. Empty for sRGB, and HDR is refused."""
    if transfer in HDR_TRANSFERS:
        raise SampleFault(f"is an HDR image: {HDR_TRANSFERS[transfer]}; convert it to sRGB")
    if not needs_conversion(primaries, transfer):
        return b""
    return CODED_PROFILE + bytes([primaries, transfer % 256])


def jpeg_segments(data: Data) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each segment up to the first scan's header."""
    start = 2
    for _ in range(MAX_JPEG_SEGMENTS):
        lead, marker, length = _jpeg_segment(data, start)
        if lead != 0xFF or not 0xC0 <= marker < 0xFF or 0xD0 <= marker <= 0xD8:
            found = _JPEG_MARKER.search(data, start)  # past stray bytes
            if found is None:
                raise Truncated
            start = found.start()
            continue
        end = start + 2 + length
        if end > len(data) or marker == 0xD9:
            raise Truncated
        yield marker, start, end
        if marker == 0xDA:
            return
        start = end
    raise SampleFault(f"is corrupt: over {MAX_JPEG_SEGMENTS:,} segments precede the picture")


def _jpeg(data: Data) -> Header:
    height = width = channels = orientation = in_xmp = 0
    profile, progressive = {}, False
    for marker, start, end in jpeg_segments(data):
        if marker in JPEG_FRAME_MARKERS:
            if height:
                raise SampleFault("is corrupt: it states its size twice")
            height, width, channels = struct.unpack_from(">HHB", data, start + 5)
            progressive = marker & 3 == 2
        elif marker == 0xE1 and not orientation and data[start + 4 : start + 10] == b"Exif\0\0":
            orientation = exif_orientation(data[start + 10 : end])
        elif marker == 0xE1 and not orientation and not in_xmp:
            in_xmp = xmp_orientation(data[start + 4 : end])
        elif marker == 0xE2 and data[start + 4 : start + 16] == b"ICC_PROFILE\0":
            profile[data[start + 16]] = data[start + 18 : end]
    joined = b"".join(profile[part] for part in sorted(profile))
    return Header((height, width), orientation or in_xmp or UPRIGHT, joined, channels, progressive)


def png_chunks(data: Data) -> Iterator[tuple[bytes, int, int]]:
    """The type, start and end of each chunk's body. It may reach past `data`."""
    start = 8
    while True:
        length, kind = _png_chunk(data, start)
        if kind == b"IEND":
            return
        yield kind, start + 8, start + 8 + length
        start += 12 + length


def bare_png(data: Data) -> bytes:
    """The file with only the chunks that hold the picture. Decoders choke on some metadata."""
    parts = [data[:8]]
    try:
        for kind, start, end in png_chunks(data):
            if kind in PNG_PICTURE_CHUNKS:
                parts.append(data[start - 8 : end + 4])
    except struct.error:
        raise Truncated from None
    return b"".join([*parts, _PNG_END])


def _png(data: Data) -> Header:
    kind, width, height = struct.unpack_from(">4sII", data, 12)
    if kind != b"IHDR":
        raise SampleFault("is corrupt: it does not start with an IHDR chunk")
    orientation, profile, coded, animated = 0, b"", b"", False
    texts: dict[bytes, tuple[bytes, Data]] = {}
    delays: list[float] = []
    for kind, start, end in png_chunks(data):
        if kind == b"IDAT" and not animated and end + 12 > len(data):
            break
        if end > len(data):
            raise Truncated
        if kind == b"eXIf":
            orientation = exif_orientation(data[start:end])
        elif kind in _PNG_TEXT_CHUNKS:
            keyword = bytes(data[start : start + 80]).partition(b"\0")[0]
            texts[keyword] = kind, data[start + len(keyword) + 1 : end]
        elif kind == b"iCCP" and not profile:
            # One that doesn't inflate stays as it is, and is later found to be damaged.
            packed = bytes(data[start:end]).partition(b"\0")[2][1:]
            profile = _inflated(packed) or packed
        elif kind == b"cICP":
            coded = coded_profile(data[start], data[start + 1])
        elif kind == b"acTL":
            animated = True
        elif kind == b"fcTL" and animated:
            count, per_second = struct.unpack_from(">HH", data, start + 20)
            delays.append(count / (per_second or 100) or DEFAULT_DELAY)
            check_frames(len(delays))
    if texts and not orientation:
        orientation = _text_orientation(texts)
    return Header((height, width), orientation or UPRIGHT, profile or coded, delays=delays)


def _text_orientation(texts: dict[bytes, tuple[bytes, Data]]) -> int:
    """ImageMagick and exiv2 keep EXIF and XMP in a PNG's text as hex; macOS writes plain XMP."""

    def text(keyword: bytes) -> bytes:
        kind, view = texts.get(keyword, (b"tEXt", b""))
        body = bytes(view)
        if kind == b"iTXt":  # whether it is compressed, how, a language and a translated keyword
            words = body[2:].split(b"\0", 2)[-1]
            if body[:1] == b"\1":
                return _inflated(words)
            return words
        if kind == b"zTXt":
            return _inflated(body[1:])
        return body

    def raw(name: bytes) -> bytes:
        try:  # a blank line, a name and a length come first
            return bytes.fromhex(text(_RAW_KEYWORD + name).split(b"\n", 3)[-1].decode())
        except ValueError:
            return b""

    in_exif = exif_orientation(raw(b"exif") or raw(b"APP1") or text(b"exif"))
    return in_exif or xmp_orientation(text(_XMP_KEYWORD) or raw(b"xmp"))


def _inflated(packed: bytes) -> bytes:
    try:
        return zlib.decompressobj().decompress(packed, MAX_PROFILE_BYTES)
    except zlib.error:
        return b""


def _webp(data: Data) -> Header:
    if data[12:16] == b"VP8 ":
        width, height = struct.unpack_from("<HH", data, 26)
        return Header((height & 0x3FFF, width & 0x3FFF))
    if data[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return Header(((bits >> 14 & 0x3FFF) + 1, (bits & 0x3FFF) + 1))
    length, flags, *sides = struct.unpack_from("<I12xB3x3s3s", data, 4)
    width, height = (int.from_bytes(side, "little") + 1 for side in sides)
    if not flags & 0x2E:  # no profile, EXIF, XMP or animation
        return Header((height, width))
    if length + 8 > len(data):
        raise Truncated
    orientation, in_xmp, profile, end = 0, 0, b"", 12
    delays: list[float] = []
    while end + 8 <= length + 8:
        kind, size = struct.unpack_from("<4sI", data, end)
        body = data[end + 8 : end + 8 + size]
        end += 8 + size + size % 2
        if kind == b"EXIF":
            orientation = exif_orientation(body)
        elif kind == b"XMP ":
            in_xmp = xmp_orientation(body)
        elif kind == b"ICCP":
            profile = bytes(body[:MAX_PROFILE_BYTES])
        elif kind == b"ANMF":
            delays.append(int.from_bytes(body[12:15], "little") / 1000 or DEFAULT_DELAY)
            check_frames(len(delays))
    return Header((height, width), orientation or in_xmp or UPRIGHT, profile, delays=delays)


def _gif(data: Data) -> Header:
    width, height, flags = struct.unpack_from("<HHB", data, 6)
    at, hundredths = 13 + _gif_palette_bytes(flags), 0
    delays: list[float] = []
    while (block := data[at]) != 0x3B:
        if block == 0x21:
            if data[at + 1] == 0xF9:
                (hundredths,) = struct.unpack_from("<H", data, at + 4)
            at += 2
        elif block == 0x2C:
            left, top, columns, rows, flags = struct.unpack_from("<4HB", data, at + 1)
            if not delays:  # the canvas grows to hold the first frame
                width, height = max(width, left + columns), max(height, top + rows)
            check_size(max(height, top + rows), max(width, left + columns))
            delays.append(hundredths / 100 if hundredths > 1 else DEFAULT_DELAY)
            check_frames(len(delays))
            at, hundredths = at + 11 + _gif_palette_bytes(flags), 0
        else:
            at += 1
            continue
        while length := data[at]:
            at += 1 + length
        at += 1
    if not delays:
        raise SampleFault("is corrupt: it has no frames")
    return Header((height, width), delays=delays)


def _gif_palette_bytes(flags: int) -> int:
    if flags & 0x80:
        return 6 << (flags & 7)
    return 0


PARSERS: dict[str, Callable[[Data], Header]] = {
    "jpeg": _jpeg,
    "png": _png,
    "webp": _webp,
    "gif": _gif,
}
