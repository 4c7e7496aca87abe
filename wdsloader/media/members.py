"""What the index records of one tar member."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from wdsloader.errors import SampleFault
from wdsloader.limits import MAX_MEMBER_BYTES, MAX_TEXT_BYTES
from wdsloader.media.arrays import LIST_CONTENTS, ArrayHeader, array_extent, npy_header, view_array
from wdsloader.media.compressed import GZIP_MAGIC, check_length, gunzipped, gunzipped_head, type_of
from wdsloader.media.finite import is_finite
from wdsloader.media.formats import Data, NoVideo, looks_like_picture
from wdsloader.media.probe import probe_picture
from wdsloader.media.text import BINARY_VALUE_EXTENSIONS, is_text

IMAGE_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp", "avif", "gif", "bmp", "tif"}
    | {"tiff", "ppm", "pgm", "heic", "heif", "jxl", "jp2", "exr", "tga", "psd", "dng", "pnm"}
)
VIDEO_EXTENSIONS = frozenset(
    {"mp4", "m4v", "mov", "mkv", "webm", "avi", "mpg", "mpeg", "ts", "mts", "m2ts", "flv", "wmv"}
    | {"ogv", "3gp", "mxf", "y4m", "h264", "hevc"}
)
PICTURE_EXTENSIONS = IMAGE_EXTENSIONS | VIDEO_EXTENSIONS
PICTURE_KINDS = ("image", "video")
_PICKLE_EXTENSIONS = frozenset({"pkl", "pickle", "pyd", "pt", "pth"})
# Sound in containers that may also hold video, and in those that never do.
_CLIP_AUDIO_EXTENSIONS = frozenset({"m4a", "m4b", "mka", "oga", "ogg", "opus", "weba", "wma"})
_AUDIO_EXTENSIONS = frozenset({"aac", "aif", "aiff", "flac", "mp3", "wav"})

_Place = tuple[str, int, int, int]  # a member's suffix, offset, length and check


class Member(NamedTuple):
    """`kind` is image, video, array, json, text, binary, or tensors for a file of several arrays.

    Each of those arrays is a member too, with a suffix such as `safetensors:NAME`. An array of
    three or more axes has a height, width and frame count. The kind json includes MessagePack
    and CBOR. A gzip member has the kind of what it holds. One with a `fault` is unusable.
    """

    suffix: str
    offset: int
    length: int
    check: int
    kind: str
    height: int = 0
    width: int = 0
    frames: int = 0
    fps: float = 0.0
    seconds: float = 0.0
    fault: str | None = None
    shape: tuple[int, ...] = ()  # of an array, as stored
    dtype: str = ""  # of an array, by name
    start: int = 0  # where an array's numbers begin in the member, if they can be read in place
    checksum: int = 0  # the xxh3 of the member's bytes, if it was recorded
    finite: bool = False  # whether the array was free of NaN and infinity then
    packets: bytes | None = None  # a long clip's packet table


def describe_member(
    suffix: str,
    offset: int,
    length: int,
    check: int,
    head: bytes,
    whole: Callable[[], bytes],
    tail: Callable[[int], bytes] | None = None,
) -> list[Member]:
    """Probe a member from its first bytes. `whole` and `tail` are as for `probe_picture`."""
    place = (suffix, offset, length, check)
    extension = type_of(suffix)
    kind = kind_by_extension(extension)
    try:
        check_length(length, MAX_MEMBER_BYTES)
        if is_pickle(suffix):
            raise SampleFault("is a pickle, which is never loaded: save it as .npy or .safetensors")
        packed = suffix.endswith(".gz") and head.startswith(GZIP_MAGIC)
        if packed:
            head, whole, tail = gunzipped_head(head), _unpacking(whole), None
        if kind in ("text", "binary"):
            kind = _kind_by_content(extension, head, length)
        if kind in ("text", "json"):
            check_length(length, MAX_TEXT_BYTES)
        elif kind in PICTURE_KINDS:
            seen = probe_picture(head, whole, tail)
            size = seen.height, seen.width
            member = Member(*place, seen.kind, *size, seen.frames, seen.fps, seen.seconds)
            # A table's offsets are into the unpacked file.
            return [
                member._replace(packets=seen.packets) if seen.packets and not packed else member
            ]
        elif kind == "array":
            return _describe_arrays(place, head, len(whole()) if packed else length, whole)
    except SampleFault as fault:
        if isinstance(fault, NoVideo) and extension not in PICTURE_EXTENSIONS:
            return [Member(*place, "binary")]
        return [Member(*place, kind, fault=str(fault))]
    return [Member(*place, kind)]


def with_checksum(described: Sequence[Member], data: Data) -> list[Member]:
    """What `describe_member` gave for a file, with what only all of its bytes can tell."""
    checksum = xxhash.xxh3_64_intdigest(data)
    return [
        member._replace(checksum=checksum, finite=_is_finite(member, data)) for member in described
    ]


def _is_finite(member: Member, data: Data) -> bool:
    if member.kind != "array" or member.fault:
        return False
    try:
        array, dtype = view_array(data, member.suffix)
    except SampleFault:
        return False
    return "float" not in dtype or not array.size or is_finite(np.ascontiguousarray(array))


def is_pickle(suffix: str) -> bool:
    return type_of(suffix) in _PICKLE_EXTENSIONS


def extension_of(name: str) -> str:
    """The end of a file's name that `describe_member` needs: `jpg`, or `txt.gz`."""
    parts = name.rpartition("/")[2].lower().rsplit(".", 2)
    return ".".join(parts[1:]) if parts[-1] == "gz" else parts[-1]


def kind_by_extension(extension: str) -> str:
    """The likely kind of a member whose bytes are not at hand."""
    extension = type_of(extension)
    if extension in PICTURE_EXTENSIONS:
        return "video" if extension in VIDEO_EXTENSIONS else "image"
    if extension == "npy" or extension in LIST_CONTENTS or extension in _PICKLE_EXTENSIONS:
        return "array"
    if extension == "json" or extension in BINARY_VALUE_EXTENSIONS:
        return "json"
    is_audio = extension in _AUDIO_EXTENSIONS or extension in _CLIP_AUDIO_EXTENSIONS
    return "binary" if is_audio else "text"


def _kind_by_content(extension: str, head: bytes, length: int) -> str:
    if extension != "txt" and looks_like_picture(head):
        return "image"  # so that a fault in it is reported as a picture's
    if kind_by_extension(extension) == "text" and is_text(extension, head, length):
        return "text"
    return "json" if extension == "msg" else "binary"  # .msg is also a name for plain text


def _unpacking(whole: Callable[[], bytes]) -> Callable[[], bytes]:
    return functools.cache(lambda: bytes(gunzipped(whole())))


def _describe_arrays(
    place: _Place, head: bytes, length: int, whole: Callable[[], bytes]
) -> list[Member]:
    suffix, extension = place[0], type_of(place[0])
    is_plain = extension != "npz" and not suffix.endswith(".gz")
    if extension == "npy":
        return [_array_member(place, npy_header(head, length), is_plain)]
    named = [
        _array_member((f"{suffix}:{name}", *place[1:]), header, is_plain)
        for name, header in LIST_CONTENTS[extension](head, length, whole).items()
    ]
    file = named[0]._replace(suffix=suffix) if len(named) == 1 else Member(*place, "tensors")
    return [file, *named]


def _array_member(place: _Place, header: ArrayHeader | SampleFault, is_plain: bool) -> Member:
    if isinstance(header, SampleFault):
        return Member(*place, "array", fault=str(header))
    is_in_place = is_plain and header.dtype.isnative and not header.fortran_order
    return Member(
        *place,
        "array",
        *array_extent(header.shape),
        shape=header.shape,
        dtype="bfloat16" if header.bfloat16 else header.dtype.name,
        start=header.offset if is_in_place else 0,
    )
