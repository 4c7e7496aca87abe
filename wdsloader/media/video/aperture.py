"""What a container says of its frames and its decoder doesn't: the crop, and the chroma siting."""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from wdsloader.geometry.geometry import Size
from wdsloader.media.formats import Data
from wdsloader.media.video.containers import ebml_elements, mov_boxes

_SAMPLE_ENTRY_BYTES = 78  # the fixed part of a video's description in MP4, before its boxes
_MATROSKA_TRACKS = (0x18538067, 0x1654AE6B)  # Segment, Tracks
_TRACK_ENTRY, _VIDEO, _HEIGHT, _WIDTH = 0xAE, 0xE0, 0xBA, 0xB0
_CROPS = (0x54BB, 0x54AA, 0x54CC, 0x54DD)
_COLOUR, _SITING_ACROSS, _SITING_DOWN = 0x55B0, 0x55B7, 0x55B8
_SITINGS = {(1, 2): "left", (2, 2): "center", (1, 1): "topleft", (2, 1): "top"}


class Margins(NamedTuple):
    """Stored pixels to leave out."""

    top: int
    bottom: int
    left: int
    right: int

    def inside(self, size: Size) -> Size:
        return size[0] - self.top - self.bottom, size[1] - self.left - self.right


def container_margins(format: str, data: Data, track: int, size: Size) -> Margins | None:
    """`track` is its ID in MP4 and its index in Matroska. Its frames decode to `size`.

    A senseless crop is ignored.
    """
    read = {"mov": _mov, "matroska": _matroska, "avif": _avif}.get(format)
    if read is None:
        return None
    try:
        stated, margins = read(memoryview(data), track)
    except (struct.error, IndexError, ZeroDivisionError):  # also where no crop is stated
        return None
    # A container that states another size repeats a crop which the decoder has already made.
    is_sound = stated == size and min(margins) >= 0 and min(margins.inside(size)) > 0
    if is_sound and any(margins):
        return margins
    return None


def container_siting(format: str, data: Data, track: int) -> str:
    """Where chroma samples lie, in FFmpeg's words. VP9 and AV1 may leave that to Matroska."""
    if format != "matroska":
        return "unspecified"
    try:
        numbers = _numbers(_find(ebml_elements, _matroska_video(memoryview(data), track), _COLOUR))
        return _SITINGS[numbers[_SITING_ACROSS], numbers[_SITING_DOWN]]
    except LookupError:
        return "unspecified"


def _mov(data: Data, track: int) -> tuple[Size, Margins]:
    tracks = (box for kind, box in mov_boxes(_find(mov_boxes, data, b"moov")) if kind == b"trak")
    box = next((box for box in tracks if _track_id(box) == track), b"")
    for kind in (b"mdia", b"minf", b"stbl", b"stsd"):
        box = _find(mov_boxes, box, kind)
    entry = box[16 : 8 + int.from_bytes(box[8:12])]
    width, height = struct.unpack_from(">HH", entry, 24)
    return _clean_aperture(_find(mov_boxes, entry[_SAMPLE_ENTRY_BYTES:], b"clap"), height, width)


def _track_id(track: Data) -> int:
    header = _find(mov_boxes, track, b"tkhd")
    offset = 20 if header[0] else 12
    return struct.unpack_from(">I", header, offset)[0]


def _avif(data: Data, _: int) -> tuple[Size, Margins]:
    """From the properties of the primary item. Thumbnails and tiles have their own."""
    meta = _find(mov_boxes, data, b"meta")[4:]
    primary, section = (_find(mov_boxes, meta, kind) for kind in (b"pitm", b"iprp"))
    listed = list(mov_boxes(_find(mov_boxes, section, b"ipco")))
    table = _find(mov_boxes, section, b"ipma")
    id_bytes = 4 if table[0] else 2
    code, bits = "B", 0x7F
    if table[3] & 1:
        code, bits = "H", 0x7FFF
    at, item = 8, None
    while item != int.from_bytes(primary[4:]):
        item, layout = int.from_bytes(table[at : at + id_bytes]), f">{table[at + id_bytes]}{code}"
        numbers = [n & bits for n in struct.unpack_from(layout, table, at + id_bytes + 1)]
        at += id_bytes + 1 + struct.calcsize(layout)
    own = dict(listed[number - 1] for number in numbers if number)
    width, height = struct.unpack_from(">II", own.get(b"ispe", b""), 4)
    return _clean_aperture(own.get(b"clap", b""), height, width)


def _clean_aperture(box: Data, height: int, width: int) -> tuple[Size, Margins]:
    """The box holds a size, and how far its centre is from the frame's."""
    ratios = struct.unpack_from(">8i", box)
    columns, rows, rightward, downward = (ratios[i] / ratios[i + 1] for i in range(0, 8, 2))
    top, left = int((height - rows) / 2 + downward), int((width - columns) / 2 + rightward)
    bottom, right = height - top - round(rows), width - left - round(columns)
    return (height, width), Margins(top, bottom, left, right)


def _matroska(data: Data, track: int) -> tuple[Size, Margins]:
    numbers = _numbers(_matroska_video(data, track))
    margins = Margins(*(numbers.get(side, 0) for side in _CROPS))
    return (numbers.get(_HEIGHT, 0), numbers.get(_WIDTH, 0)), margins


def _matroska_video(data: Data, track: int) -> Data:
    for kind in _MATROSKA_TRACKS:
        data = _find(ebml_elements, data, kind)
    return _find(ebml_elements, _find(ebml_elements, data, _TRACK_ENTRY, track), _VIDEO)


def _numbers(element: Data) -> dict[int, int]:
    return {kind: int.from_bytes(body[:8]) for kind, body in ebml_elements(element)}


def _find(
    parts: Callable[[Data], Iterator[tuple[object, Data]]], data: Data, kind: object, skip: int = 0
) -> Data:
    for found, body in parts(data):
        if found == kind and (skip := skip - 1) < 0:
            return body
    raise IndexError(kind)
