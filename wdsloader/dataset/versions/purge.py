"""Erases removed samples from everything under a set's folder.

A file that holds such a sample is replaced by the same file without it, under the same name. The
new file is staged first, and copied from there. A later purge deletes what was staged before it
copies anything itself, so a slow purge can't put back what a faster one has erased.

A tar and its index can't be replaced in the same instant as the manifest. So one version points to
the staged tar, the tar is replaced, and the next version points back.
"""

import hashlib
import os
import tarfile
import tempfile
import uuid
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from wdsloader.dataset.format.columns import CONTENT, KEY_HASH, PURGED, REMOVED
from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.hashes import name_hashes
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.format.manifest import Manifest
from wdsloader.dataset.format.scan import scan_shard
from wdsloader.dataset.snapshot import Snapshot
from wdsloader.dataset.table import Table, is_taken_down
from wdsloader.dataset.versions.commit import commit, until_undisturbed
from wdsloader.dataset.versions.draft import Draft
from wdsloader.dataset.versions.fingerprints import keep_fingerprints
from wdsloader.dataset.versions.history import STAGED
from wdsloader.dataset.versions.names import TOMBSTONE, tombstones
from wdsloader.dataset.versions.parts import files_of_doomed_parts
from wdsloader.dataset.versions.scrub import scrub_versions
from wdsloader.dataset.versions.sweep import sweep_staged, sweep_versions, sweep_work_files
from wdsloader.errors import DataError
from wdsloader.storage import Storage, file_name, join, redact

_STAGED_BYTES = 64 * 2**30  # of tars that exist twice at one time


def check_purgeable(folder: str, manifest: Manifest) -> None:
    if manifest.detached:
        raise DataError(
            f"{redact(folder)}: its tars lie elsewhere, so they can't be purged. Drop --purge."
        )


def purge(storage: Storage, folder: str, origin_keys: np.ndarray | None = None) -> Manifest:
    """Erase every removed sample, and finish any purge that was killed. Gives the newest version.

    `origin_keys` are the hashes of the keys that the origin of a computed set has purged.
    """
    strays = np.zeros(0, np.uint64) if origin_keys is None else origin_keys
    while True:
        manifest = commit(storage, folder, "purge", partial(_stage, storage, folder, strays))
        if not any(record.staged for record in manifest.shards):
            break
        until_undisturbed(storage, folder, partial(_settle, storage, folder))
    if not (manifest.purges or len(strays)):
        return manifest
    return until_undisturbed(storage, folder, partial(_clear_up, storage, folder, strays))


class _Marks(NamedTuple):
    """The hashes by which the copies of purged samples are found."""

    keys: np.ndarray
    contents: np.ndarray

    @classmethod
    def of(cls, storage: Storage, table: Table, strays: np.ndarray) -> "_Marks":
        places = _taken_down(storage, table)
        contents = table.hashes(storage, places, CONTENT)
        return cls(
            np.union1d(table.hashes(storage, places, KEY_HASH), strays), contents[contents != 0]
        )


def _stage(storage: Storage, folder: str, strays: np.ndarray, draft: Draft) -> None:
    check_purgeable(folder, draft.manifest)
    marks = _Marks.of(storage, draft.base, strays)
    if not len(marks.keys):
        return
    is_begun = _erase_rows(storage, draft) or not draft.manifest.purges
    if is_begun or files_of_doomed_parts(storage, folder, draft.manifest, strays):
        draft.manifest.purges += 1
    staged_bytes = sum(record.size for record in draft.records if record.staged)
    for number in range(len(draft.records)):
        if staged_bytes > _STAGED_BYTES:
            break
        if (kept := _rows_to_keep(storage, draft, number, marks)) is not None:
            _stage_tar(storage, folder, draft, number, kept)
            staged_bytes += draft.records[number].size


def _taken_down(storage: Storage, table: Table) -> np.ndarray:
    places = table.places([n for n, shard in enumerate(table.shards) if shard.record.removed])
    return places[is_taken_down(table.status(storage, places))]


def _erase_rows(storage: Storage, draft: Draft) -> bool:
    """Says whether there were any."""
    taken = _taken_down(storage, draft.base)
    places = taken[draft.status(taken) == REMOVED]
    if len(places):
        columns = draft.base.read_columns(storage, places)
        draft.set_columns(places, {TOMBSTONE: tombstones(columns)})
        keep_fingerprints(storage, draft, places)
        draft.purge(places)
    return bool(len(places))


def _rows_to_keep(storage: Storage, draft: Draft, number: int, marks: _Marks) -> np.ndarray | None:
    """Of a tar's index. None if the tar holds nothing of a purged sample."""
    record = draft.records[number]
    if record.retired:
        return None
    places, rows = draft.places_in_tar(number)
    kept = np.sort(rows[draft.status(places) != PURGED])
    if len(kept) < len(rows):
        return kept
    if len(rows) == record.samples_in_tar:
        return None
    # It has rows that no sample uses: copies, and members that have been replaced since.
    ((_, index),) = draft.base.snapshots[0].indexes(storage, [number])
    is_copy = np.isin(name_hashes(index.keys), marks.keys)
    is_copy |= np.isin(index.content_hashes(), marks.contents)
    return kept if np.delete(is_copy, rows).any() else None


def _stage_tar(storage: Storage, folder: str, draft: Draft, number: int, kept: np.ndarray) -> None:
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
                if ":" not in member.suffix:  # else an array inside another member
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


def _settle(storage: Storage, folder: str, manifest: Manifest) -> None:
    """Give the staged tars their own names."""
    sweep_staged(storage, folder, manifest)
    staged = {record.staged: record.path for record in manifest.shards if record.staged}
    for source, path in staged.items():
        storage.copy_file(join(folder, source), join(folder, path))
        storage.copy_file(index_url(join(folder, source)), index_url(join(folder, path)))

    def point_back(draft: Draft) -> None:
        for number, record in enumerate(draft.records):
            if record.staged in staged:
                draft.records[number] = record._replace(staged=None)

    sweep_staged(storage, folder, commit(storage, folder, "purge", point_back))


def _clear_up(storage: Storage, folder: str, strays: np.ndarray, manifest: Manifest) -> Manifest:
    for url in files_of_doomed_parts(storage, folder, manifest, strays):
        storage.delete_file(url)
    sweep_staged(storage, folder, manifest)
    scrub_versions(storage, folder, manifest)
    sweep_work_files(storage, folder, manifest)
    sweep_versions(storage, folder, manifest)
    return manifest
