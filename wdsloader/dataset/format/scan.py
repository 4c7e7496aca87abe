"""Makes a shard's index from its tar."""

import os
import zlib
from collections.abc import Iterator
from functools import partial

from wdsloader.dataset.format.index import ShardIndex, TarFacts
from wdsloader.dataset.format.keys import group_members, is_sample_member
from wdsloader.dataset.format.tar import TarEntry, walk_tar
from wdsloader.errors import DataError
from wdsloader.limits import MAX_MEMBER_BYTES
from wdsloader.media.members import (
    Member,
    describe_member,
    extension_of,
    kind_by_extension,
    with_checksum,
)
from wdsloader.storage import ByteRange, FileInfo, Storage, redact

_COMPARED_BYTES = 2**23
_EDGE_BYTES = 16_384  # more than a tar's end padding, so the last member counts

# By name, for hard links: a file's offset, length and check, and its fault.
_Files = dict[str, tuple[tuple[int, int, int], str | None]]


def scan_shard(storage: Storage, url: str, *, checksums: bool = False) -> ShardIndex:
    """Index a tar from its headers and its members' first bytes; for `checksums`, from all."""
    size = stat_shard(storage, url).size
    with storage.unpacked(url) as (file, packed):
        describe = partial(_described_entries, file.fileno(), redact(url), checksums)
        entries = storage.collect(url, describe)
    samples = _samples_of([entry for entry in entries if entry[1]])
    return ShardIndex.from_samples(samples, TarFacts(size, read_edges(storage, url, size), packed))


def stat_shard(storage: Storage, url: str) -> FileInfo:
    info = storage.stat(url)
    if info is None:
        raise DataError(f"{redact(url)}: the shard does not exist")
    return info


def read_edges(storage: Storage, url: str, size: int) -> int:
    """A checksum of a file's two ends: tars are padded, so different ones often share a size."""
    length = min(size, _EDGE_BYTES)
    first, last = storage.fetch(
        [ByteRange(url, 0, length, size), ByteRange(url, size - length, length, size)]
    )
    return zlib.crc32(last.result(), zlib.crc32(first.result()))


def have_same_bytes(storage: Storage, url: str, other: str) -> bool:
    with storage.open(url) as one, storage.open(other) as two:
        while (chunk := one.read(_COMPARED_BYTES)) == two.read(_COMPARED_BYTES):
            if not chunk:
                return True
    return False


def _described_entries(fd: int, shard: str, checksums: bool) -> Iterator[tuple[str, list[Member]]]:
    files: _Files = {}
    for entry in walk_tar(fd, shard):
        if entry.link is not None:
            entry = _follow_link(entry, files, fd)
        files[entry.name] = entry[1:4], entry.fault
        if is_sample_member(entry.name):
            members = _describe(entry, fd)
            if checksums:
                members = _with_checksum(members, entry, fd)
            yield entry.name, members
        else:
            yield entry.name, []


def _with_checksum(members: list[Member], entry: TarEntry, fd: int) -> list[Member]:
    if entry.length > MAX_MEMBER_BYTES:  # It is never read, so it needs no true one.
        return [member._replace(checksum=1) for member in members]
    return with_checksum(members, _read_last(fd, entry, entry.length))


def _samples_of(entries: list[tuple[str, list[Member]]]) -> list[tuple[str, list[Member]]]:
    names, samples = [name for name, _ in entries], []
    for key, places, fault in group_members(names):
        members = [
            # A member is described under its extension, before its whole suffix is known.
            Member._make((suffix + member[0][len(extension_of(names[place])) :], *member[1:]))
            for suffix, place in places
            for member in entries[place][1]
        ]
        if fault:
            members = [member._replace(fault=fault) for member in members]
        samples.append((key, members))
    return samples


def _follow_link(link: TarEntry, files: _Files, fd: int) -> TarEntry:
    target = files.get(link.link or "")
    if target is None:
        return link._replace(fault="is a hard link to a file that is not in the shard")
    (offset, length, check), fault = target
    head = os.pread(fd, min(length, 4096), offset)
    return TarEntry(link.name, offset, length, check, head, fault=fault)


def _describe(entry: TarEntry, fd: int) -> list[Member]:
    extension = extension_of(entry.name)
    place = (extension, entry.offset, entry.length, entry.check)
    if entry.fault:
        return [Member(*place, kind_by_extension(extension), fault=entry.fault)]
    read_last = partial(_read_last, fd, entry)
    return describe_member(*place, entry.head, partial(read_last, entry.length), read_last)


def _read_last(fd: int, entry: TarEntry, count: int) -> bytes:
    step = 2**30  # one read returns at most 2 GiB
    return b"".join(
        os.pread(fd, min(step, entry.length - done), entry.offset + done)
        for done in range(max(0, entry.length - count), entry.length, step)
    )
