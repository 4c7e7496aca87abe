"""Finds each shard's index: beside it, in the cache, or by making it."""

import hashlib
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from wdsloader.dataset.format.index import FORMAT, INDEX_SUFFIX, ShardIndex
from wdsloader.dataset.format.scan import read_edges, scan_shard, stat_shard
from wdsloader.dataset.format.tar import BLOCK
from wdsloader.errors import DataError
from wdsloader.limits import MAX_INDEX_BYTES
from wdsloader.storage import (
    ByteRange,
    Storage,
    cache_folder,
    is_remote,
    make_private,
    redact,
    with_suffix_added,
)

_FETCHED_TOGETHER = 64
_READ_TOGETHER = 16
_HEADERS_CHECKED = 64


def index_url(shard: str) -> str:
    return with_suffix_added(shard, INDEX_SUFFIX)


def find_indexes(
    storage: Storage, shards: Sequence[str], files: Sequence[str] | None = None
) -> Iterator[tuple[int, ShardIndex]]:
    """Yield (position, index) for every shard, in the order in which they become ready.

    `files` says where the indexes lie, if not beside the shards.
    """
    files = files or [index_url(url) for url in shards]
    busy = []
    for start in range(0, len(shards), _FETCHED_TOGETHER):
        group = shards[start : start + _FETCHED_TOGETHER]
        wanted = [f for f in files[start : start + len(group)] if not f.startswith("pipe:")]
        stored = dict(zip(wanted, storage.read_files(wanted, MAX_INDEX_BYTES), strict=True))
        for position, url in enumerate(group, start):
            try:
                index = _stored(storage, url, files[position], stored.get(files[position]))
                if index is None:
                    index = _cached(storage, url, wait=False)
                yield position, index
            except Timeout:  # Another rank is on this one, so the node shares the work.
                busy.append(position)
    for position in busy:
        yield position, _cached(storage, shards[position], wait=True)


def find_index(storage: Storage, shard: str) -> ShardIndex:
    return dict(find_indexes(storage, [shard]))[0]


def read_index(storage: Storage, file: str) -> ShardIndex | None:
    """As it is stored, whether it is stale or not. None if there is no such file."""
    data = storage.read_file(file, MAX_INDEX_BYTES)
    if data is None:
        return None
    return ShardIndex.from_bytes(data, redact(file))


def is_current(storage: Storage, shard: str, index: ShardIndex, file: str | None = None) -> bool:
    """A quick test of the index beside a shard. Every read checks its member's header too."""
    info = stat_shard(storage, shard)
    if info.size != index.tar.size or read_edges(storage, shard, info.size) != index.tar.edges:
        return False
    written = storage.stat(file or index_url(shard))
    if index.tar.packed or (written and (info.modified or 0) < (written.modified or 0)):
        return True
    members = index.numbers[:: max(1, len(index.numbers) // _HEADERS_CHECKED)]
    spans = [
        ByteRange(shard, int(offset) - BLOCK, BLOCK, info.size) for offset in members["offset"]
    ]
    checks = [zlib.crc32(header.result()) for header in storage.fetch(spans)]
    return np.array_equal(checks, members["check"])


def _stored(storage: Storage, shard: str, file: str, data: bytes | None) -> ShardIndex | None:
    if data is None:
        if is_remote(shard):
            stat_shard(storage, shard)
            raise DataError(
                f"{redact(shard)}: a remote shard needs an index beside it, and this one has none. "
                "Write it with `wdsloader index`, or elsewhere with `wdsloader index --out`."
            )
        return None
    index = ShardIndex.from_bytes(data, redact(file))
    if is_remote(shard) or is_current(storage, shard, index, file):
        return index
    if index.columns:  # Without them a filter would choose other samples.
        raise shard_has_changed(shard)
    return None


def shard_has_changed(url: str) -> DataError:
    return DataError(
        f"{redact(url)}: the shard has changed since it was indexed, so its index is stale. If "
        "that is intended, run `wdsloader index` on its folder."
    )


def _cached(storage: Storage, shard: str, *, wait: bool) -> ShardIndex:
    path = _cache_path(storage, shard)
    try:
        make_private(path.parent)
        if path.exists():
            with suppress(DataError):  # A cache entry is ours to make again.
                return ShardIndex.from_bytes(path.read_bytes(), str(path))
            path.unlink(missing_ok=True)
        with FileLock(path.with_suffix(".lock"), timeout=-1 if wait else 0):
            if path.exists():
                return ShardIndex.from_bytes(path.read_bytes(), str(path))
            index = scan_shard(storage, shard)
            storage.write_file(str(path), index.to_bytes())
            path.chmod(0o600)
            return index
    except Timeout:
        raise
    except OSError as error:
        raise DataError(
            f"{redact(shard)}: can't keep its index in {path.parent} ({error.strerror}). "
            "Set WDSLOADER_CACHE to a folder of your own, or run `wdsloader index`."
        ) from None


def _cache_path(storage: Storage, shard: str) -> Path:
    """Named after the shard's place and version, so a changed shard misses the cache."""
    info = stat_shard(storage, shard)
    place = shard if shard.startswith("pipe:") else os.path.realpath(shard)
    identity = repr((FORMAT, place, info.size, info.version))
    name = hashlib.sha256(identity.encode()).hexdigest()[:32]
    return cache_folder() / "indexes" / f"{name}.parquet"


def stored_indexes(storage: Storage, shards: Sequence[str]) -> Iterator[ShardIndex]:
    """The index beside each shard, in order, whether it is stale or not."""
    for start in range(0, len(shards), _READ_TOGETHER):
        urls = [index_url(shard) for shard in shards[start : start + _READ_TOGETHER]]
        for url, data in zip(urls, storage.read_files(urls, MAX_INDEX_BYTES), strict=True):
            if data is None:
                raise DataError(f"{redact(url)}: the index is missing. Run `wdsloader index`.")
            yield ShardIndex.from_bytes(data, redact(url))
