"""Copies the samples of one cut into a tar, and writes its index."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from shard_tools.build.write.out_folder import Output
from shard_tools.build.write.shard_writer import ShardWriter
from shard_tools.build.write.spool import Record, SpooledMember, read_record
from shard_tools.tables.column_kinds import ColumnType, to_array
from wdsloader import DataError, limits
from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.storage import file_name

_COPY_BYTES = 2**20
_OPEN_SPOOLS = 64


class Cut(NamedTuple):
    url: str
    entries: np.ndarray
    spools: dict[int, str]  # by piece


def finished_index(output: Output, url: str) -> ShardIndex | None:
    """The tar gets its name last, so one that has it is whole unless someone has touched it."""
    if not (info := output.storage.stat(url)):
        return None
    data = output.storage.read_file(index_url(url), limits.MAX_INDEX_BYTES)
    try:
        index = ShardIndex.from_bytes(data or b"", url)
    except DataError:
        return None
    return index if index.tar.size == info.size else None


def checksum(output: Output, url: str) -> str:
    """A finished shard's SHA-256 as it was written, so that later damage is not signed off."""
    try:
        return Path(output.work_file(f"{file_name(url)}.sha256")).read_text()
    except FileNotFoundError:
        with output.storage.open(url) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def write_shard(output: Output, columns: dict[str, ColumnType], cut: Cut) -> None:
    rows: list[dict[str, Any]] = []
    texts = {name for name, column in columns.items() if column.type == pa.string()}
    with output.replacing(cut.url) as file, ExitStack() as opened:
        writer = ShardWriter(file)
        spools: dict[int, int] = {}
        for entry in cut.entries:
            if (piece := int(entry["piece"])) not in spools:
                if len(spools) >= _OPEN_SPOOLS:
                    opened.close()
                    spools.clear()
                spools[piece] = os.open(cut.spools[piece], os.O_RDONLY)
                opened.callback(os.close, spools[piece])
            record = read_record(spools[piece], entry)
            key = record.key or f"{entry['row']:09d}"
            if entry["repeat"] or key in writer.samples:
                key = f"{key}-{entry['row']}"
            _copy_sample(writer, key, record, spools[piece])
            # A set that is built again from its shards keeps what it knew of its pictures.
            own = {name: value for name, value in record.columns.items() if value is not None}
            rows.append({n: v for n, v in record.identity.items() if n in texts} | own)
        index, sha256 = writer.finish()
        arrays: dict[str, pa.Array] = {
            name: to_array([row.get(name) for row in rows], *column)
            for name, column in columns.items()
        }
        output.write(output.work_file(f"{file_name(cut.url)}.sha256"), sha256.encode())
        output.write(index_url(cut.url), index.with_columns(arrays).to_bytes())


def _copy_sample(writer: ShardWriter, key: str, record: Record, spool: int) -> None:
    for member in record.members:
        path = member.path
        fd = spool if path is None else os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            chunks = _chunks(fd, member)
            writer.add_member(key, member.suffix, member.length, chunks, member.described)
        except _Changed:
            raise DataError(
                f"{path or 'a work file in .build'} has changed during the build ({record.place}). "
                "Empty the output folder, and build again."
            ) from None
        finally:
            if path is not None:
                os.close(fd)


class _Changed(Exception):
    pass


def _chunks(fd: int, member: SpooledMember) -> Iterator[bytes]:
    copied, end = xxhash.xxh3_64(), member.offset + member.length
    for start in range(member.offset, end, _COPY_BYTES):
        chunk = os.pread(fd, min(_COPY_BYTES, end - start), start)
        copied.update(chunk)
        yield chunk
    if copied.intdigest() != member.checksum:
        raise _Changed
