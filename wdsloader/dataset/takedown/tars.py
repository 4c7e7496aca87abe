"""Stages the copy of a tar that lacks its purged samples, for `purge` to put in its place."""

import hashlib
import os
import tarfile
import tempfile
import uuid
from typing import Any

import numpy as np

from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.format.keys import is_whole_file
from wdsloader.dataset.format.own_folder import STAGED
from wdsloader.dataset.format.scan import scan_shard
from wdsloader.dataset.snapshot import Snapshot
from wdsloader.dataset.versions.draft import Draft
from wdsloader.errors import DataError
from wdsloader.storage import Storage, file_name, join, redact


def stage_tar(storage: Storage, folder: str, draft: Draft, number: int, kept: np.ndarray) -> None:
    snapshot, record = draft.base.snapshots[0], draft.records[number]
    ((_, old),) = snapshot.indexes(storage, [number])
    staged = f"{STAGED}/{draft.manifest.number + 1}-{uuid.uuid4().hex}/shard"
    with tempfile.TemporaryDirectory() as scratch, Storage() as local:
        path = os.path.join(scratch, "shard.tar")
        _copy_samples(storage, snapshot, number, old, kept, path)
        index = scan_shard(local, path, checksums=old.has_checksums)
        _check_copy(snapshot.urls[number], old, kept, index)
        with open(path, "rb") as file:
            sha256 = record.sha256 and hashlib.file_digest(file, "sha256").hexdigest()
        storage.put_file(path, join(folder, staged), like=snapshot.file(number))
    index = index.with_columns({name: old.table[name].take(kept) for name in old.columns})
    storage.write_file(
        index_url(join(folder, staged)), index.to_bytes(), like=snapshot.index_file(number)
    )
    draft.replace_tar(number, index, kept, sha256, staged)


def _copy_samples(
    storage: Storage,
    snapshot: Snapshot,
    number: int,
    index: ShardIndex,
    rows: np.ndarray,
    path: str,
) -> None:
    """Only the members of these rows are copied, so that no stray file keeps a removed sample."""
    mode: Any = _mode(file_name(snapshot.urls[number]).lower(), index.tar.packed)
    with storage.unpacked(snapshot.file(number)) as (source, _), tarfile.open(path, mode) as tar:
        for row in rows.tolist():
            for member in sorted(index.members(row), key=lambda member: member.offset):
                if is_whole_file(member.suffix):
                    info = tarfile.TarInfo(f"{index.key(row)}.{member.suffix}")
                    info.size = member.length
                    source.seek(member.offset)
                    try:
                        tar.addfile(info, source)
                    except OSError as error:
                        cause = error.strerror or error
                        url = redact(snapshot.urls[number])
                        raise DataError(f"{url}: it can't be copied to {path} ({cause})") from None


def _mode(name: str, is_packed: bool) -> str:
    if not is_packed:
        return "w"
    return next((f"w:{ending}" for ending in ("xz", "bz2") if name.endswith(ending)), "w:gz")


def _check_copy(url: str, old: ShardIndex, kept: np.ndarray, new: ShardIndex) -> None:
    """Damage must not get a fresh checksum."""
    if new.keys.to_pylist() != old.keys.take(kept).to_pylist():
        raise DataError(f"{redact(url)}: its keys would change, so it is not purged")
    damaged = np.flatnonzero(new.content_hashes() != old.content_hashes()[kept])
    if len(damaged):
        raise DataError(
            f"{redact(url)}: its sample {new.key(int(damaged[0]))} is damaged, so it is not "
            "purged. Restore the tar, or remove that sample too."
        )
