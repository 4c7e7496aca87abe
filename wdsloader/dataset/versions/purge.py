"""Takes removed samples out of their tars, which keep their names.

A tar can't be replaced in the same instant as its manifest. So one version points to the new tar
under a staged name, the tar is replaced, and the next version points back.
"""

import os
import tempfile
import uuid
from collections.abc import Callable
from functools import partial

import numpy as np

from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.format.manifest import Manifest, ShardRecord
from wdsloader.dataset.table import is_taken_down
from wdsloader.dataset.versions.commit import Draft, commit, upgraded
from wdsloader.dataset.versions.history import STAGED
from wdsloader.errors import DataError
from wdsloader.limits import MAX_INDEX_BYTES
from wdsloader.storage import Storage, file_name, join, redact

# Writes, to a local path, a tar with only the rows of an index. Gives its index and SHA-256.
Rewrite = Callable[[str, ShardIndex, str], tuple[ShardIndex, str | None]]

_STAGED_BYTES = 64 * 2**30  # of tars that exist twice at one time
_COPY_BYTES = 2**24


def purge(storage: Storage, folder: str, rewrite: Rewrite) -> Manifest:
    """Rewrite every shard that still holds removed samples. Finishes a purge that was killed."""
    manifest = upgraded(storage, folder)
    if manifest.detached:
        raise DataError(f"{redact(folder)}: its tars lie elsewhere, so they can't be purged")
    while True:
        manifest = _settle(storage, folder, manifest)
        written: list[str] = []
        before = manifest.number
        manifest = commit(
            storage, folder, "purge", partial(_stage, storage, folder, rewrite, written)
        )
        _delete(storage, folder, set(written) - {record.staged for record in manifest.shards})
        if manifest.number == before:
            break
    # What a killed purge left may hold samples that have been removed since.
    if storage.is_folder(staged := join(folder, STAGED)):
        paths = {f"{STAGED}/{file_name(url)}" for url in storage.list_folder(staged)}
        _delete(storage, folder, {path for path in paths if _version(path) < manifest.number})
    return manifest


def _version(path: str) -> int:
    """The version that a staged file was written for."""
    number = path.removeprefix(f"{STAGED}/").partition("-")[0]
    return int(number) if number.isdecimal() else 2**63


def _stage(
    storage: Storage, folder: str, rewrite: Rewrite, written: list[str], draft: Draft
) -> None:
    if any(record.staged for record in draft.records):  # by another purge
        return
    size = 0
    for number, record in enumerate(draft.records):
        places, rows = draft.places_in_tar(number)
        stays = ~is_taken_down(draft.status(places))
        if record.retired or stays.sum() == record.samples_in_tar or size > _STAGED_BYTES:
            continue
        home, kept = draft.base.homes[0], np.sort(rows[stays])
        ((_, old),) = home.indexes(storage, [number])
        written.append(f"{STAGED}/{draft.manifest.number + 1}-{uuid.uuid4().hex}")
        with tempfile.TemporaryDirectory() as scratch:
            old = old.take(kept)
            index, sha256 = rewrite(home.file(number), old, tar := os.path.join(scratch, "a.tar"))
            if not index.keys.equals(old.keys):
                raise DataError(f"{redact(home.urls[number])}: its keys would change")
            storage.put_file(tar, url := join(folder, written[-1]))
        index = index.with_columns({name: old.table[name] for name in old.columns})
        storage.write_file(index_url(url), index.to_bytes())
        draft.purge(places[~stays])
        draft.replace_tar(number, index, kept, sha256, written[-1])
        size += index.tar.size
    for number in range(len(draft.records)) if not size else ():
        places = draft.base.places([number])
        draft.purge(places[is_taken_down(draft.status(places))])


def _settle(storage: Storage, folder: str, manifest: Manifest) -> Manifest:
    """Give the staged tars their own names."""
    staged = [record for record in manifest.shards if record.staged]
    if not staged:
        return manifest
    try:
        for record in staged:
            _copy_back(storage, folder, record)
    except DataError:
        if (newest := upgraded(storage, folder)).number == manifest.number:
            raise
        return _settle(storage, folder, newest)  # Another purge may have done it.
    paths = {record.staged for record in staged}

    def point_back(draft: Draft) -> None:
        for number, record in enumerate(draft.records):
            if record.staged in paths:
                draft.records[number] = record._replace(staged=None)

    manifest = commit(storage, folder, "purge", point_back)
    _delete(storage, folder, paths)
    return _settle(storage, folder, manifest)


def _copy_back(storage: Storage, folder: str, record: ShardRecord) -> None:
    source, target = join(folder, record.staged or ""), join(folder, record.path)
    with tempfile.NamedTemporaryFile() as copy, storage.open(source) as file:
        while chunk := file.read(_COPY_BYTES):
            copy.write(chunk)
        copy.flush()
        # Read last: it is gone if another purge has finished, and then the copy may be out of date.
        if (index := storage.read_file(index_url(source), MAX_INDEX_BYTES)) is None:
            raise DataError(f"{redact(index_url(source))}: the index is missing")
        storage.put_file(copy.name, target)
    storage.write_file(index_url(target), index)


def _delete(storage: Storage, folder: str, paths: set[str] | set[str | None]) -> None:
    for path in filter(None, paths):
        storage.delete_file(index_url(join(folder, path)))
        storage.delete_file(join(folder, path))
