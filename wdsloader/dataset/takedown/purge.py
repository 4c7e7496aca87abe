"""Erases removed samples from everything under a set's folder.

A file that holds such a sample is replaced by the same file without it, under the same name. The
new file is staged first, and copied from there. A later purge deletes what was staged before it
copies anything itself, so a slow purge can't put back what a faster one has erased.

A tar and its index can't be replaced in the same instant as the manifest. So one version points to
the staged tar, the tar is replaced, and the next version points back.
"""

from functools import partial

import numpy as np

from wdsloader.dataset.format.columns import PURGED, REMOVED
from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.hashes import name_hashes
from wdsloader.dataset.format.manifest import Manifest
from wdsloader.dataset.identity.fingerprints import keep_fingerprints
from wdsloader.dataset.identity.tombstones import TOMBSTONE, Tombstones, name_tombstones
from wdsloader.dataset.table import Table
from wdsloader.dataset.takedown.old_tables import blank_old_tables
from wdsloader.dataset.takedown.tars import stage_tar
from wdsloader.dataset.takedown.unlisted_parts import files_of_purged_parts
from wdsloader.dataset.versions.commit import commit, until_undisturbed
from wdsloader.dataset.versions.draft import Draft
from wdsloader.dataset.versions.garbage import (
    delete_staged_files,
    delete_unused_files,
    delete_work_files,
)
from wdsloader.errors import DataError
from wdsloader.storage import Storage, join, redact

_STAGED_BYTES = 64 * 2**30  # of tars that exist twice at one time
_NO_KEYS = np.zeros(0, np.uint64)


def check_purgeable(folder: str, manifest: Manifest) -> None:
    if manifest.detached:
        raise DataError(
            f"{redact(folder)}: its tars lie elsewhere, so they can't be purged. Drop --purge."
        )


def purge(storage: Storage, folder: str, origin_keys: np.ndarray = _NO_KEYS) -> Manifest:
    """Erase every removed sample, and finish any purge that was killed. Gives the newest version.

    `origin_keys` are the hashes of the keys that the origin of a computed set has purged.
    """
    while True:
        manifest = commit(storage, folder, "purge", partial(_stage, storage, folder, origin_keys))
        if not any(record.staged for record in manifest.shards):
            break
        until_undisturbed(storage, folder, partial(_put_in_place, storage, folder))
    if not (manifest.purges or len(origin_keys)):
        return manifest
    return until_undisturbed(
        storage, folder, partial(_erase_the_rest, storage, folder, origin_keys)
    )


def _stage(storage: Storage, folder: str, origin_keys: np.ndarray, draft: Draft) -> None:
    """Erase the rows, and stage as many of their tars as may exist twice."""
    check_purgeable(folder, draft.manifest)
    keys = np.union1d(draft.tombstones.keys, origin_keys)
    if not len(keys):
        return
    is_begun = _erase_rows(storage, draft) or not draft.manifest.purges
    if is_begun or files_of_purged_parts(storage, folder, draft.manifest, keys):
        draft.manifest.purges += 1
    staged_bytes = sum(record.size for record in draft.records if record.staged)
    for number in range(len(draft.records)):
        if staged_bytes > _STAGED_BYTES:
            break
        if (kept := _rows_to_keep(storage, draft, number, keys)) is not None:
            stage_tar(storage, folder, draft, number, kept)
            staged_bytes += draft.records[number].size


def _erase_rows(storage: Storage, draft: Draft) -> bool:
    """Says whether there were any."""
    taken = draft.tombstones.places
    places = taken[draft.status(taken) == REMOVED]
    if len(places):
        columns = draft.base.read_columns(storage, places)
        draft.set_columns(places, {TOMBSTONE: name_tombstones(columns)})
        keep_fingerprints(storage, draft, places)
        draft.purge(places)
    return bool(len(places))


def _rows_to_keep(
    storage: Storage, draft: Draft, number: int, keys: np.ndarray
) -> np.ndarray | None:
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
    is_copy = np.isin(name_hashes(index.keys), keys)
    is_copy |= draft.tombstones.have_contents(index.content_hashes())
    return kept if np.delete(is_copy, rows).any() else None


def _put_in_place(storage: Storage, folder: str, manifest: Manifest) -> None:
    """Give the staged tars their own names."""
    delete_staged_files(storage, folder, manifest)
    staged = {record.staged: record.path for record in manifest.shards if record.staged}
    for source, path in staged.items():
        storage.copy_file(join(folder, source), join(folder, path))
        storage.copy_file(index_url(join(folder, source)), index_url(join(folder, path)))

    def point_back(draft: Draft) -> None:
        for number, record in enumerate(draft.records):
            if record.staged in staged:
                draft.records[number] = record._replace(staged=None)

    delete_staged_files(storage, folder, commit(storage, folder, "purge", point_back))


def _erase_the_rest(
    storage: Storage, folder: str, origin_keys: np.ndarray, manifest: Manifest
) -> Manifest:
    """What is not part of the newest version: unlisted parts, old tables and work files."""
    own_keys = Tombstones.of(storage, Table.of(storage, folder, manifest)).keys
    for url in files_of_purged_parts(storage, folder, manifest, np.union1d(own_keys, origin_keys)):
        storage.delete_file(url)
    delete_staged_files(storage, folder, manifest)
    blank_old_tables(storage, folder, manifest)
    delete_work_files(storage, folder, manifest)
    delete_unused_files(storage, folder, manifest)
    return manifest
