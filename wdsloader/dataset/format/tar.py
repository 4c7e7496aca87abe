"""Walks a tar's headers: ustar, GNU and PAX. One small read a member, and nothing is extracted."""

import os
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from wdsloader.errors import DataError
from wdsloader.limits import MAX_NAME_BYTES

BLOCK = 512
_HEAD_BYTES = 4096  # read with each header, so that most pictures are probed with no second read
_ZERO_BLOCK = bytes(BLOCK)

_FILE_TYPES = b"0\x007"
_TYPES_WITHOUT_DATA = b"123456"
_UNREADABLE_TYPES = {b"2": "is a symbolic link", b"S": "is a sparse file", b"M": "is split"}
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class TarEntry(NamedTuple):
    """A file in a tar. `check` is the CRC-32 of the header block that lies just before `offset`."""

    name: str
    offset: int
    length: int
    check: int
    head: bytes = b""
    link: str | None = None  # the earlier member whose bytes a hard link stands for
    fault: str | None = None


def walk_tar(fd: int, shard: str) -> Iterator[TarEntry]:
    """Yield the files of a tar, or of several joined ones. Raise if it is damaged or cut short."""
    size = os.fstat(fd).st_size
    if size == 0:
        raise DataError(f"{shard}: the file is empty")
    position, ended = 0, False
    extended: dict[bytes, bytes] = {}
    while position < size:
        chunk = os.pread(fd, BLOCK + _HEAD_BYTES, position)
        header = chunk[:BLOCK]
        if header == _ZERO_BLOCK or (ended and not any(header)):
            position = _skip_end_marker(chunk, position, ended, shard)
            ended = True
            continue
        length = _checked_length(header)
        if length is None:
            raise DataError(f"{shard}: {_explain_bad_header(header, position, ended)}")
        kind, offset, ended = header[156:157], position + BLOCK, False
        if kind not in b"xgLK" and b"size" in extended:
            length = int(extended[b"size"])
        if kind in _TYPES_WITHOUT_DATA:
            length = 0
        position = offset + -(-length // BLOCK) * BLOCK
        if position > size:
            raise DataError(f"{shard}: the shard is truncated inside {_name(header, extended)!r}")
        if kind in b"xLK":
            if length > MAX_NAME_BYTES:
                raise DataError(f"{shard}: a name record is over {MAX_NAME_BYTES:,} bytes")
            record = chunk[BLOCK:]
            if length > _HEAD_BYTES:
                record = os.pread(fd, length, offset)
            extended |= _parse_record(kind, record[:length], f"{shard}: byte {offset}")
        elif kind != b"g":
            entry = _entry(header, extended, offset, length, chunk[BLOCK : BLOCK + length])
            extended = {}
            if entry:
                yield entry
    if not ended or extended:
        raise DataError(f"{shard}: the shard is truncated: it has no end-of-archive marker")


def _skip_end_marker(chunk: bytes, position: int, ended: bool, shard: str) -> int:
    zeros = len(chunk) - len(chunk.lstrip(b"\0"))
    if zeros == len(chunk):
        return position + zeros
    if zeros < 2 * BLOCK and not ended:
        raise DataError(f"{shard}: the shard is damaged: a header at byte {position} is blank")
    return position + zeros // BLOCK * BLOCK


def _explain_bad_header(header: bytes, position: int, ended: bool) -> str:
    if position == 0 and header[257:262] != b"ustar":
        if header.startswith(_ZSTD_MAGIC):
            return "not a tar file but zstd: unpack it, or read 'pipe:zstd -dc FILE'"
        return f"not a tar file: it starts with {header[:40]!r}"
    if len(header) < BLOCK:
        return f"the shard is truncated inside the header at byte {position}"
    if ended:
        return f"the shard is damaged: data that is no tar follows its end, at byte {position}"
    return f"the shard is damaged: the header at byte {position} is not valid"


def _checked_length(header: bytes) -> int | None:
    """The data's length, or None if this is no valid header."""
    if len(header) < BLOCK:
        return None
    try:
        stated, length = _number(header[148:156]), _number(header[124:136])
    except ValueError:
        return None
    # Adler-32's low half is one more than a byte sum, which 256 bytes can't overflow.
    total = (zlib.adler32(header[:256]) & 0xFFFF) + (zlib.adler32(header[256:]) & 0xFFFF) - 2
    total += 8 * ord(" ") - sum(header[148:156])
    return length if total == stated and length >= 0 else None


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's base 256
        return int.from_bytes(field[1:])
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _until_nul(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _parse_record(kind: bytes, record: bytes, place: str) -> dict[bytes, bytes]:
    """What a GNU long-name or PAX record says of the next member, under PAX's keywords."""
    if kind != b"x":
        field = b"path" if kind == b"L" else b"linkpath"
        return {field: _until_nul(record)}
    values, start = {}, 0
    while start < len(record) and record[start]:
        digits = record[start : start + 12].partition(b" ")[0]
        end = start + int(digits) if digits.isdigit() else start
        keyword, equals, value = record[start + len(digits) + 1 : end - 1].partition(b"=")
        bad_size = keyword == b"size" and not (value.isdigit() and len(value) < 20)
        if not start < end <= len(record) or not equals or bad_size:
            raise DataError(f"{place}: the shard is damaged: a PAX record is not valid")
        values[keyword], start = value, end
    return values


def _name(header: bytes, extended: dict[bytes, bytes]) -> str:
    name = extended.get(b"GNU.sparse.name") or extended.get(b"path")
    if not name:
        name = _until_nul(header[:100])
        if header[345] and header[257:263] == b"ustar\0":
            name = _until_nul(header[345:500]) + b"/" + name
    return _clean(name)


def _clean(name: bytes) -> str:
    while name.startswith(b"./"):
        name = name[2:]
    return name.decode(errors="backslashreplace")


def _entry(
    header: bytes, extended: dict[bytes, bytes], offset: int, length: int, head: bytes
) -> TarEntry | None:
    kind = header[156:157]
    name = _name(header, extended)
    check = zlib.crc32(header)
    if extended and any(keyword.startswith(b"GNU.sparse") for keyword in extended):
        kind = b"S"
    if kind in _FILE_TYPES and not name.endswith("/"):
        return TarEntry(name, offset, length, check, head)
    if kind == b"1":
        link = _clean(extended.get(b"linkpath") or _until_nul(header[157:257]))
        return TarEntry(name, offset, 0, check, link=link)
    if kind in _UNREADABLE_TYPES:
        return TarEntry(name, offset, 0, check, fault=_UNREADABLE_TYPES[kind])
    return None
