"""Walks containers, to notice a file that was cut short: FFmpeg takes it for a shorter clip."""

import struct
from collections.abc import Callable, Iterator

from wdsloader.errors import SampleFault
from wdsloader.limits import MAX_FRAMES
from wdsloader.media.formats import Data

_MAX_PARTS = 4 * MAX_FRAMES  # bounds the walk over a file of nothing but empty boxes
_EBML_SEGMENT, _EBML_CLUSTER = 0x18538067, 0x1F43B675


def check_complete(format: str, data: Data) -> None:
    try:
        complete = format not in _CHECKS or _CHECKS[format](data)
    except (struct.error, IndexError):
        complete = False
    if not complete:
        raise SampleFault("is truncated")


def mov_boxes(data: Data) -> Iterator[tuple[bytes, Data]]:
    """The type and body of each MP4 box at one level."""
    for kind, start, end in _box_spans(data):
        yield kind, data[start:end]


def ebml_elements(data: Data) -> Iterator[tuple[int, Data]]:
    """The ID and body of each Matroska element at one level."""
    at = 0
    for _ in range(_MAX_PARTS):
        if at >= len(data):
            break
        kind, _, at = _ebml_number(data, at)
        size, marker, start = _ebml_number(data, at)
        at = start + size - marker
        if size == 2 * marker - 1:  # A live recording states no size.
            at = len(data)
        yield kind, data[start:at]


def ts_packet_bytes(data: Data) -> int:
    """Blu-ray's MPEG-TS puts a timestamp of four bytes before each packet."""
    if data[0] == data[188] == 0x47:
        return 188
    return 192


def _box_spans(data: Data) -> Iterator[tuple[bytes, int, int]]:
    at = 0
    for _ in range(_MAX_PARTS):
        if at + 8 > len(data):
            break
        (size, kind), start = struct.unpack_from(">I4s", data, at), at + 8
        if size == 1:
            (size,), start = struct.unpack_from(">Q", data, start), start + 8
        at = at + size if size >= 8 else len(data)
        yield kind, start, at


def _mov(data: Data) -> bool:
    at, last, indexed = 0, b"", False
    for kind, _, end in _box_spans(data):
        at, last, indexed = end, kind, indexed or kind == b"moov"
    if not indexed:
        raise SampleFault("has no index (moov)")
    # Phones append data that is no box, so only the boxes that matter must fit.
    return last != b"moof" and (at <= len(data) or last not in (b"moov", b"mdat"))


def _matroska(data: Data) -> bool:
    at = 0
    for _ in range(_MAX_PARTS):
        if at >= len(data):
            break
        kind, _, at = _ebml_number(data, at)
        size, marker, at = _ebml_number(data, at)
        if size == 2 * marker - 1 and kind in (_EBML_SEGMENT, _EBML_CLUSTER):
            continue  # a live recording states no size: go on with its children
        at += size - marker
        if kind == _EBML_SEGMENT:
            break
    return at <= len(data)


def _ebml_number(data: Data, at: int) -> tuple[int, int, int]:
    """A number with its length marker bit, that bit alone, and where the number ends."""
    length = 9 - data[at].bit_length()
    return int.from_bytes(data[at : at + length]), 1 << 7 * length, at + length


def _avi(data: Data) -> bool:
    at = 0
    while data[at : at + 4] == b"RIFF":
        (size,) = struct.unpack_from("<I", data, at + 4)
        if size in (0, 0xFFFFFFFF):  # written to a pipe
            return True
        at += 8 + size
    return at <= len(data)


def _mpegts(data: Data) -> bool:
    return len(data) % ts_packet_bytes(data) == 0


def _flv(data: Data) -> bool:
    """The last four bytes give the length of the last tag."""
    (length,) = struct.unpack_from(">I", data, len(data) - 4)
    start = len(data) - 4 - length
    return start > 0 and int.from_bytes(data[start + 1 : start + 4]) + 11 == length


_CHECKS: dict[str, Callable[[Data], bool]] = {
    "mov": _mov,
    "matroska": _matroska,
    "avi": _avi,
    "mpegts": _mpegts,
    "flv": _flv,
}
