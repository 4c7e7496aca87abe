"""Reads arrays: `.npy`, `.npz`, `.safetensors` and `.ten`. Nothing is ever unpickled."""

import contextlib
import functools
import io
import json
import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from wdsloader.errors import SampleFault
from wdsloader.limits import MAX_FRAMES, MAX_SIDE, MAX_TEXT_BYTES
from wdsloader.media.compressed import MAX_UNPACKED_BYTES, check_length, gunzipped, type_of
from wdsloader.media.formats import Data

_HEAD_BYTES = 4096
_MAX_ARRAYS = 10_000  # in one .npz or .ten file
_SAFETENSORS_DTYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "I32": "<i4",
    "I16": "<i2", "I8": "i1", "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1", "BOOL": "?",
}  # fmt: skip
_TENBIN_DTYPES = {"f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"}


class ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    fortran_order: bool = False
    bfloat16: bool = False


# The arrays of a file, by name. One that can't be read does not spoil the others.
Contents = dict[str, ArrayHeader | SampleFault]


def array_extent(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Height, width and frames of (C, H, W), (C, F, H, W) or (1, C, F, H, W); else zeros."""
    if len(shape) == 5 and shape[0] == 1:
        shape = shape[1:]
    if len(shape) not in (3, 4) or 0 in shape:
        return 0, 0, 0
    height, width, frames = shape[-2], shape[-1], shape[1] if len(shape) == 4 else 1
    fits = max(height, width) <= MAX_SIDE and frames <= MAX_FRAMES
    return (height, width, frames) if fits else (0, 0, 0)


def npy_header(head: bytes, length: int) -> ArrayHeader:
    stream = io.BytesIO(head)
    try:
        first_version = np.lib.format.read_magic(stream) == (1, 0)
        shape, fortran_order, dtype = (
            np.lib.format.read_array_header_1_0(stream)
            if first_version
            else np.lib.format.read_array_header_2_0(stream)
        )
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise SampleFault(f"is not a valid .npy file: {error}") from None
    if dtype.kind not in "fiub" or dtype.itemsize > 8:
        raise SampleFault(f"does not hold plain numbers: its dtype is {dtype}")
    return _within(ArrayHeader(shape, dtype, stream.tell(), fortran_order), length)


def _safetensors_contents(head: bytes, length: int, whole: Callable[[], Data]) -> Contents:
    end = 8 + int.from_bytes(head[:8], "little")
    if end > min(length, MAX_TEXT_BYTES):
        raise SampleFault("is not a valid .safetensors file: its header's length is wrong")
    headers: Contents = {}
    try:
        listing = bytes((head if end <= len(head) else whole())[8:end])
        for name, entry in json.loads(listing).items():
            if name == "__metadata__":
                continue
            if entry["dtype"] not in _SAFETENSORS_DTYPES:
                fault = f"has an unsupported dtype: {name!r} is {entry['dtype']}"
                headers[name] = SampleFault(fault)
                continue
            dtype, shape = np.dtype(_SAFETENSORS_DTYPES[entry["dtype"]]), tuple(entry["shape"])
            start, stop = entry["data_offsets"]
            header = ArrayHeader(shape, dtype, end + start, bfloat16=entry["dtype"] == "BF16")
            headers[name] = _within(header, length)
            if start < 0 or stop - start != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"the offsets of {name!r} don't fit its shape")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise SampleFault(f"is not a valid .safetensors file: {error}") from None
    return headers


@contextlib.contextmanager
def _open_npz(data: Data) -> Iterator[tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _check_count(archive.infolist())
            yield archive, {e.filename.removesuffix(".npy"): e for e in archive.infolist()}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise SampleFault(f"is not a valid .npz file: {error}") from None


def _read_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, count: int) -> bytes:
    if entry.compress_type == zipfile.ZIP_DEFLATED:
        check_length(entry.file_size, MAX_UNPACKED_BYTES)
    elif entry.compress_type != zipfile.ZIP_STORED:  # zipfile inflates the others without a bound
        raise SampleFault("has a compression that NumPy does not write")
    with archive.open(entry) as file:
        return file.read(count)


def _npz_contents(head: bytes, length: int, whole: Callable[[], Data]) -> Contents:
    headers: Contents = {}
    with _open_npz(whole()) as (archive, entries):
        for name, entry in entries.items():
            try:
                start = _read_entry(archive, entry, _HEAD_BYTES)
                headers[name] = npy_header(start, entry.file_size)
            except SampleFault as fault:
                headers[name] = SampleFault(*fault.args)
    return headers


def _tenbin_contents(head: bytes, length: int, whole: Callable[[], Data]) -> Contents:
    """webdataset's own format: for each array a chunk that describes it, and one of numbers."""
    data, at = whole(), 0
    headers: Contents = {}
    try:
        while at < length:
            description, _, at = _tenbin_chunk(data, at)
            numbers, size, at = _tenbin_chunk(data, at)
            code, axes = struct.unpack_from("<8s8xq", data, description)
            dtype = code.rstrip(b"\0").decode()
            if dtype not in _TENBIN_DTYPES or not 0 <= axes < 10:
                raise ValueError("an array's description is damaged")
            shape = struct.unpack_from(f"<{axes}q", data, description + 24)
            header = ArrayHeader(shape, np.dtype(f"<{dtype}"), numbers)
            headers[str(len(headers))] = _within(header, min(length, numbers + size))
            _check_count(headers)
    except (struct.error, ValueError, OverflowError) as error:
        raise SampleFault(f"is not a valid .ten file: {error}") from None
    return headers


def _tenbin_chunk(data: Data, at: int) -> tuple[int, int, int]:
    """Where a chunk's body starts, its size, and where the next chunk starts."""
    magic, size = struct.unpack_from("<8sQ", data, at)
    if magic != b"~TenBin~":
        raise ValueError(f"no chunk starts at byte {at}")
    return at + 16, size, at + 16 + -(-size // 64) * 64


# The files that hold named arrays, by extension.
LIST_CONTENTS: dict[str, Callable[[bytes, int, Callable[[], Data]], Contents]] = {
    "safetensors": _safetensors_contents,
    "npz": _npz_contents,
    "ten": _tenbin_contents,
    "tenbin": _tenbin_contents,
    "tb": _tenbin_contents,
}


def _check_count(arrays: Collection[object]) -> None:
    if len(arrays) > _MAX_ARRAYS:
        raise SampleFault(f"holds too many arrays: the limit is {_MAX_ARRAYS:,}")


def _within(header: ArrayHeader, length: int) -> ArrayHeader:
    numbers = (*header.shape, header.offset)
    if len(numbers) > 32 or not all(type(n) is int and 0 <= n < 2**40 for n in numbers):
        raise SampleFault(f"has an impossible shape: {header.shape}")
    if header.offset + math.prod(header.shape) * header.dtype.itemsize > length:
        raise SampleFault("is truncated")
    return header


def view_array(data: Data, suffix: str) -> tuple[np.ndarray, str]:
    """The array of a member in native byte order, and the name of its dtype.

    Where it can be, the array is a view of `data`, so it may be read-only, unaligned or in Fortran
    order. NumPy has no bfloat16, which comes as its bits in uint16.
    """
    extension, name, is_packed = _parsed(suffix)
    if is_packed:
        data = gunzipped(data)
    if extension == "npz":
        with _open_npz(data) as (archive, entries):
            entry = entries[_choose(name, entries)]
            data, extension = _read_entry(archive, entry, entry.file_size), "npy"
    header: ArrayHeader | SampleFault
    if (end := _header_end(data, extension)) <= _HEAD_BYTES:
        header = _known_header(bytes(data[:end]), len(data), extension, name)
    elif extension == "npy":
        header = npy_header(bytes(data[:_HEAD_BYTES]), len(data))
    else:
        contents = LIST_CONTENTS[extension](bytes(data[:_HEAD_BYTES]), len(data), lambda: data)
        header = contents[_choose(name, contents)]
    if isinstance(header, SampleFault):
        raise SampleFault(*header.args)
    shape, dtype, offset, fortran_order, bfloat16 = header
    # Unlike `np.ndarray(buffer=)`, this holds on to `data` itself, which may be a lent buffer.
    flat = np.frombuffer(data, dtype, math.prod(shape), offset)
    array = flat.reshape(shape, order="F" if fortran_order else "C")
    if not dtype.isnative:
        array = array.astype(dtype.newbyteorder("="))
    return array, "bfloat16" if bfloat16 else _name(array.dtype)


_name = functools.cache(lambda dtype: dtype.name)  # NumPy works it out anew each time.


@functools.lru_cache(4096)
def _parsed(suffix: str) -> tuple[str, str, bool]:
    """A member's type, the name of its array, and whether it is gzip."""
    file, _, name = suffix.partition(":")
    return type_of(file), name, file.endswith(".gz")


def _header_end(data: Data, extension: str) -> int:
    """Where the header of a file in one of the usual forms ends."""
    if extension == "safetensors":
        return 8 + int.from_bytes(data[:8], "little")
    is_usual = extension == "npy" and data[6:8] == b"\1\0"
    return 10 + int.from_bytes(data[8:10], "little") if is_usual else _HEAD_BYTES + 1


@functools.lru_cache(4096)
def _known_header(head: bytes, length: int, extension: str, name: str) -> ArrayHeader | SampleFault:
    """A data set has few distinct headers, and parsing one costs more than copying its array."""
    if extension == "npy":
        return npy_header(head, length)
    contents = _safetensors_contents(head, length, lambda: head)
    return contents[_choose(name, contents)]


def decode_array(data: Data, suffix: str) -> np.ndarray:
    """A writable, contiguous copy of a member's array; bfloat16 comes as float32."""
    array, dtype = view_array(data, suffix)
    if dtype == "bfloat16":
        return np.asarray(array.astype(np.uint32) << 16).view(np.float32)
    return array.copy()


def _choose(name: str, names: Collection[str]) -> str:
    """The only array of a file needs no name."""
    if name not in names and (name or len(names) != 1):
        raise SampleFault(f"lacks the tensor: it holds {', '.join(names)}")
    return name or next(iter(names))
