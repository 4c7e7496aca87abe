"""Copies the samples of one cut into a tar, and writes its index."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shard_tools.build.check.spool import SpooledMember, SpooledRow, Spools
from shard_tools.build.write.column_changes import column_arrays
from shard_tools.build.write.out_folder import OutFolder
from shard_tools.build.write.shard_writer import ShardWriter
from shard_tools.tables.column_kinds import ColumnType
from wdsloader import DataError, limits
from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.identity.fingerprints import as_columns
from wdsloader.storage import file_name

_COPY_BYTES = 2**20


class ShardCut(NamedTuple):
    """The rows of one tar. In a change to a set, each has its key, and its place there or NEW."""

    url: str
    entries: np.ndarray
    spools: dict[int, str]  # by piece
    keys: list[str] | None = None
    places: np.ndarray | None = None


def finished_index(output: OutFolder, url: str) -> ShardIndex | None:
    """The tar gets its name last, so one that has it is whole unless someone has touched it."""
    if not (info := output.storage.stat(url)):
        return None
    data = output.storage.read_file(index_url(url), limits.MAX_INDEX_BYTES)
    try:
        index = ShardIndex.from_bytes(data or b"", url)
    except DataError:
        return None
    return index if index.tar.size == info.size else None


def checksum(output: OutFolder, url: str) -> str:
    """A finished shard's SHA-256 as it was written, so that later damage is not signed off."""
    try:
        return Path(output.work_file(f"{file_name(url)}.sha256")).read_text()
    except FileNotFoundError:
        with output.storage.open(url) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def write_shard(output: OutFolder, columns: dict[str, ColumnType], cut: ShardCut) -> None:
    records = []
    with output.replacing(cut.url) as file, Spools(cut.spools) as spools:
        writer = ShardWriter(file)
        for position, entry in enumerate(cut.entries):
            record = spools.record(entry)
            key = cut.keys[position] if cut.keys else _first_key(record, entry, writer)
            _copy_sample(writer, key, record, spools.descriptor(entry))
            records.append(record._replace(members=[]))
        index, sha256 = writer.finish()
        index = index.with_columns(column_arrays(records, columns) | as_columns(cut.entries))
        output.write(output.work_file(f"{file_name(cut.url)}.sha256"), sha256.encode())
        output.write(index_url(cut.url), index.to_bytes())


def _first_key(record: SpooledRow, entry: Any, writer: ShardWriter) -> str:
    """In a new set, a row that has no key, or that of an earlier row, is known by its number."""
    key = record.key or f"{entry['row']:09d}"
    if entry["repeat"] or key in writer.samples:
        return f"{key}-{entry['row']}"
    return key


def _copy_sample(writer: ShardWriter, key: str, record: SpooledRow, spool: int) -> None:
    for member in record.members:
        suffix, data, path, _, length, checksum, described = member
        chunks = _chunks(member, spool) if data is None else [data]
        if writer.add_member(key, suffix, length, chunks, described) != checksum:
            raise DataError(
                f"{path or 'a work file in .build'} has changed during the build ({record.place}). "
                "Build again, with --overwrite."
            )


def _chunks(member: SpooledMember, spool: int) -> Iterator[bytes]:
    fd = spool if member.path is None else os.open(member.path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        end = member.offset + member.length
        for start in range(member.offset, end, _COPY_BYTES):
            yield os.pread(fd, min(_COPY_BYTES, end - start), start)
    finally:
        if member.path is not None:
            os.close(fd)
