"""Decodes JPEG with libjpeg-turbo, strictly: damage is a fault, never grey rows."""

import contextlib
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import simplejpeg

from wdsloader.errors import SampleFault
from wdsloader.media.formats import Data
from wdsloader.media.image.colour import to_srgb
from wdsloader.media.image.compiled import MAX_KEPT_BYTES, new_picture
from wdsloader.media.image.headers import JPEG_FRAME_MARKERS, Header, jpeg_segments
from wdsloader.media.image.pillow import image_pixels, opened_image

_COLOURSPACES = {1: "GRAY", 3: "RGB", 4: "CMYK"}
_SEQUENTIAL = (0xC0, 0xC1, 0xC9)
_USUAL_LUMA_FACTORS = (b"\x11", b"\x21", b"\x22", b"\x12", b"\x41")
_MAX_STRAY_BYTES = 8
_MAX_SCANS = 500  # each costs a pass over the picture, and takes only a few bytes to ask for
_END = b"\xff\xd9"
_SCAN_OR_END = re.compile(rb"\xff[\xd9\xda]")


def decode_jpeg(data: Data, header: Header, reduction: int = 1, reuse: bool = False) -> np.ndarray:
    """sRGB (H, W, 1 or 3) as stored, with each side divided by `reduction` and rounded up.

    A reduction is 1, 2, 4 or 8. With `reuse`, the result lasts until this thread's next call.
    """
    if header.channels not in _COLOURSPACES:
        raise SampleFault(f"is corrupt: it has {header.channels} colour channels")
    if header.progressive:
        _check_scans(data)
    _, decode = jpeg_decoder(header, reduction, reuse)
    try:
        pixels = decode(data)
    except ValueError:
        # The first warning hides all later ones, so remove the harmless causes and look again.
        tidied = _tidy(data)
        try:
            pixels = decode(tidied)
        except ValueError as error:
            if _has_end(data) and _has_unusual_subsampling(tidied):
                with opened_image("jpeg", tidied) as image:
                    image.draft(None, (header.size[1] // reduction, header.size[0] // reduction))
                    return image_pixels(image, header.profile)
            unpadded = _decode_without_padding(decode, tidied)
            if unpadded is None:
                raise _fault(data, str(error)) from None
            pixels = unpadded
    if header.channels == 4:  # Adobe, which set the custom, stores ink inverted
        return to_srgb(~pixels, header.profile, cmyk=True)
    if header.profile:
        return to_srgb(pixels, header.profile)
    return pixels


def is_plain(header: Header) -> bool:
    """Whether `jpeg_decoder` alone, if it raises nothing, gives what `decode_jpeg` gives."""
    fits = header.size[0] * header.size[1] * header.channels <= MAX_KEPT_BYTES
    return fits and header.channels in (1, 3) and not (header.profile or header.progressive)


def jpeg_decoder(
    header: Header, reduction: int, reuse: bool
) -> tuple[np.ndarray, Callable[..., np.ndarray]]:
    """An array, and a function that decodes a file's bytes into it or raises ValueError."""
    height, width = -(-header.size[0] // reduction), -(-header.size[1] // reduction)
    picture = new_picture(height, width, header.channels, reuse=reuse)
    options: dict[str, Any] = {
        "colorspace": _COLOURSPACES[header.channels],
        "buffer": picture.reshape(-1),
    }
    if reduction > 1:
        options |= {"min_height": height, "min_width": width}
    return picture, partial(simplejpeg.decode_jpeg, strict=True, **options)


def _check_scans(data: Data) -> None:
    for count, marker in enumerate(_SCAN_OR_END.finditer(data, _scan_start(data)), 1):
        if marker[0] == _END:
            return
        if count >= _MAX_SCANS:
            raise SampleFault(f"has too many scans: the limit is {_MAX_SCANS}")


def _tidy(data: Data) -> bytes:
    """Without stray bytes and metadata, and with the header slips of some cameras mended."""
    parts, sequential, end = [b"\xff\xd8"], False, 2
    for marker, start, end in jpeg_segments(data):
        segment = bytes(data[start:end])
        sequential |= marker in _SEQUENTIAL
        if marker == 0xE0 and segment[4:9] == b"JFIF\0" and len(segment) > 9:
            segment = segment[:9] + b"\x01" + segment[10:]
        elif marker == 0xDA and sequential:
            segment = segment[:-3] + b"\x00\x3f\x00"
        elif marker >= 0xE0 and marker != 0xEE:
            continue
        parts.append(segment)
    # A sequential picture that lacks only its end marker is whole; a progressive one may not be.
    ending = _END if sequential else b""
    return b"".join([*parts, data[end:], ending])


def _has_unusual_subsampling(data: bytes) -> bool:
    """It is legal, but beyond TurboJPEG's interface, which then can't even read the header."""
    factors = _frame_header(data)[7::3]
    if factors[:1] in _USUAL_LUMA_FACTORS and set(factors[1:]) <= {0x11}:
        return False
    try:
        simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return True
    return False


def _decode_without_padding(decode: Callable[..., np.ndarray], data: bytes) -> np.ndarray | None:
    """If all that is wrong is filler before the end marker. Damage leaves many, varied bytes."""
    start = _scan_start(data)
    end = data.find(_END, start)
    if end <= start:
        return None
    run = end - len(data[:end].rstrip(data[end - 1 : end]))
    # The picture's own last bytes may equal the filler.
    cuts = {run, run - 1, run - 2, *range(1, _MAX_STRAY_BYTES + 1)}
    for cut in sorted(cut for cut in cuts if 0 < cut < end - start):
        with contextlib.suppress(ValueError):
            return decode(data[: end - cut] + _END)
    return None


def _frame_header(data: Data) -> bytes:
    """The precision, the height and width, the count of channels, and three bytes for each."""
    segments = jpeg_segments(data)
    return next(bytes(data[a + 4 : b]) for marker, a, b in segments if marker in JPEG_FRAME_MARKERS)


def _scan_start(data: Data) -> int:
    return max(end for _, _, end in jpeg_segments(data))


def _has_end(data: Data) -> bool:
    return _END in bytes(data[_scan_start(data) :])


def _fault(data: Data, message: str) -> SampleFault:
    if not _has_end(data):
        return SampleFault("is truncated")
    if _frame_header(data)[0] != 8:
        return SampleFault(f"has an unsupported sample type: {message}")
    return SampleFault(f"is corrupt: {message}")
