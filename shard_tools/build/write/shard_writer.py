"""Writes samples as one tar, with no time or owner in it, and makes its index on the way."""

import hashlib
import tarfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO

import xxhash

from wdsloader.dataset.format.index import ShardIndex, TarFacts
from wdsloader.dataset.format.scan import read_edges
from wdsloader.media.members import Member, describe_member, with_checksum
from wdsloader.storage import Storage

BLOCK = tarfile.BLOCKSIZE
END_MARKER = 2 * BLOCK
HEAD_BYTES = 4096  # what `describe_member` is shown of a member

_BLANK = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)
_BLANK_SUM = int(_BLANK[148:154], 8) - sum(_BLANK[124:135])  # without the size's digits
_OFFSET, _KIND, _CHECKSUM = map(Member._fields.index, ("offset", "kind", "checksum"))
_KEY_ALLOWANCE = 14  # for a key that is a row's number, or that gets it added


def stored_size(key: str | None, suffix: str, length: int) -> int:
    """The most that a member takes in a tar."""
    name = len(f"{key or ''}.{suffix}".encode()) + _KEY_ALLOWANCE
    long_name = BLOCK + _padded(name + 16) if name > tarfile.LENGTH_NAME else 0
    return BLOCK + _padded(length) + long_name


def _padded(length: int) -> int:
    return -(-length // BLOCK) * BLOCK


def _header(name: str, length: int) -> bytes:
    """What tarfile gives. For a short name it is filled in here, at a tenth of the cost."""
    encoded = name.encode()
    if len(encoded) > tarfile.LENGTH_NAME:
        info = tarfile.TarInfo(name)
        info.size = length
        return info.tobuf(tarfile.PAX_FORMAT, "utf-8")
    size = b"%011o" % length
    checksum = b"%06o" % (_BLANK_SUM + sum(encoded) + sum(size))
    parts = encoded, _BLANK[len(encoded) : 124], size, _BLANK[135:148], checksum, _BLANK[154:]
    return b"".join(parts)


def _placed(fields: tuple[Any, ...], place: tuple[int, int, int], checksum: int) -> Member:
    """As `Member._replace`, which takes three times as long."""
    values = list(fields)
    values[_OFFSET : _OFFSET + len(place)] = place
    values[_CHECKSUM] = checksum
    return Member._make(values)


class ShardWriter:
    """`file` is a new local file, such as `atomic_write` gives. Keys must differ."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._sha256, self.size = file, hashlib.sha256(), 0
        self.samples: dict[str, list[Member]] = {}

    def add(self, key: str, members: Mapping[str, bytes]) -> None:
        """One sample from memory: the bytes of each member, by suffix."""
        for suffix, data in members.items():
            head = data[:HEAD_BYTES]
            described = describe_member(suffix, 0, len(data), 0, head, data.__bytes__)
            self.add_member(key, suffix, len(data), [data], described)

    def add_member(
        self,
        key: str,
        suffix: str,
        length: int,
        chunks: Iterable[bytes],
        described: Sequence[tuple[Any, ...]],
    ) -> int:
        """Returns the xxh3 of its bytes. `described` has the fields of its `Member`s.

        Those of one sample follow each other.
        """
        header = _header(f"{key}.{suffix}", length)
        self._write(bytes(-self.size % BLOCK) + header)
        place = self.size, length, zlib.crc32(header[-BLOCK:])
        is_array = described[0][_KIND] == "array" or len(described) > 1
        whole = b"".join(chunks) if is_array else None
        copied = xxhash.xxh3_64()
        for chunk in chunks if whole is None else [whole]:
            self._write(chunk)
            copied.update(chunk)
        checksum = copied.intdigest()
        members = [_placed(fields, place, checksum) for fields in described]
        self.samples.setdefault(key, []).extend(with_checksum(members, whole) if whole else members)
        return checksum

    def finish(self) -> tuple[ShardIndex, str]:
        """Ends the tar. Returns its index, which has no columns yet, and its SHA-256."""
        self._write(bytes(-self.size % BLOCK + END_MARKER))
        self._file.flush()
        facts = TarFacts(self.size, read_edges(Storage(), self._file.name, self.size), False)
        return ShardIndex.from_samples(list(self.samples.items()), facts), self._sha256.hexdigest()

    def _write(self, data: bytes) -> None:
        self._sha256.update(data)
        self.size += self._file.write(data)
