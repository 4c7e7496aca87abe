"""Blanks purged samples in the tables of old versions, which then still open."""

import posixpath
import uuid

import numpy as np
import pyarrow as pa

from wdsloader.dataset.format.columns import PURGED, is_erased_by_purge
from wdsloader.dataset.format.manifest import Manifest
from wdsloader.dataset.format.own_folder import STAGED
from wdsloader.dataset.format.table_files import column_bytes, read_column
from wdsloader.dataset.snapshot import Snapshot, shard_urls
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.garbage import delete_tree
from wdsloader.dataset.versions.history import delete_version, kept_versions, newest_after
from wdsloader.storage import FileChanged, Storage, join, redact


def blank_old_tables(storage: Storage, folder: str, newest: Manifest) -> None:
    """A version with shards that `newest` lacks is deleted, since nothing tells what they hold."""
    table = Table.of(storage, folder, newest)
    purged = {
        number: table.status(storage, table.places([number])) == PURGED
        for number, record in enumerate(newest.shards)
        if record.purged
    }
    snapshot = Snapshot(folder, newest, shard_urls(folder, newest))
    done: set[str] = set()
    for version in kept_versions(storage, folder, newest):
        kept_rows = _kept_rows(folder, version, snapshot, purged)
        if kept_rows is None:
            delete_version(storage, folder, version.number)
            continue
        for segment, is_kept in zip(version.segments, kept_rows, strict=True):
            if is_kept.all():
                continue
            for name, file in segment.columns.items():
                if is_erased_by_purge(name) and file.path not in done:
                    done.add(file.path)
                    values = read_column(storage, folder, version, segment, name)
                    _blank(storage, folder, newest, file.path, values, is_kept)


def _kept_rows(
    folder: str, version: Manifest, newest: Snapshot, purged: dict[int, np.ndarray]
) -> list[np.ndarray] | None:
    """For each segment, the rows that belong to a sample that is not purged."""
    kept = [np.zeros(segment.rows, bool) for segment in version.segments]
    for shard in Snapshot(folder, version, shard_urls(folder, version)).shards():
        if (now := newest.counterpart(shard)) is None:
            return None
        record = shard.record
        is_purged = purged.get(now.number, np.False_)
        kept[record.segment][record.first_row : record.first_row + record.samples] = ~is_purged
    return kept


def _blank(
    storage: Storage,
    folder: str,
    newest: Manifest,
    path: str,
    values: pa.ChunkedArray,
    is_kept: np.ndarray,
) -> None:
    if not (np.asarray(values.is_valid()) & ~is_kept).any():
        return
    blanked = values.take(pa.array(np.arange(len(values)), mask=~is_kept))
    stage = join(folder, f"{STAGED}/{newest.number}-{uuid.uuid4().hex}")
    staged = join(stage, posixpath.basename(path))
    url = join(folder, path)
    storage.write_file(staged, column_bytes(blanked), like=url)
    try:
        # A purge that begins after this look deletes the staged file before it reads any table.
        if newest_after(storage, folder, newest).purges != newest.purges:
            raise FileChanged(f"{redact(folder)}: another purge has begun")
        storage.copy_file(staged, url)
    finally:
        delete_tree(storage, stage)
