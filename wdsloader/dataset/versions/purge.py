"""Takes removed samples out of their tars, which keep their names.

A tar can't be replaced in the same instant as its manifest. So one version points to the new tar
under a staged name, the tar is replaced, and the next version points back.
"""

import os
import tempfile
import uuid
from collections.abc import Callable
from functools import partial

from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.format.manifest import Manifest, ShardRecord
from wdsloader.dataset.snapshot import Contents
from wdsloader.dataset.versions.commit import Draft, commit, upgraded
from wdsloader.dataset.versions.history import STAGED
from wdsloader.errors import DataError
from wdsloader.limits import MAX_INDEX_BYTES
from wdsloader.storage import Storage, file_name, join, redact

# Writes, to a local path, the shard's tar without its removed rows. Gives its index and SHA-256.
Rewrite = Callable[[Contents, str], tuple[ShardIndex, str | None]]

_STAGED_BYTES = 64 * 2**30  # of tars that exist twice at one time
_COPY_BYTES = 2**24


def purge(storage: Storage, folder: str, rewrite: Rewrite) -> Manifest:
    """Rewrite every shard that still holds removed samples. Finishes a purge that was killed."""
    manifest = upgraded(storage, folder)
    if manifest.detached:
        raise DataError(f"{redact(folder)}: its tars lie elsewhere, so they can't be purged")
    while True:
        manifest = _settle(storage, folder, manifest)
        if all(record.purged == record.removed for record in manifest.shards):
            break
        written: list[str] = []
        manifest = commit(
            storage, folder, "purge", partial(_stage, storage, folder, rewrite, written)
        )
        _delete(storage, folder, set(written) - {record.staged for record in manifest.shards})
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
    if any(record.staged for record in draft.records.values()):  # by another purge
        return
    size = 0
    for number, record in list(draft.records.items()):
        if record.purged == record.removed or size > _STAGED_BYTES:
            continue
        shard = next(draft.base.contents(storage, numbers=[number], with_index=True))
        written.append(f"{STAGED}/{draft.manifest.number + 1}-{uuid.uuid4().hex}")
        with tempfile.TemporaryDirectory() as scratch:
            index, sha256 = rewrite(shard, tar := os.path.join(scratch, "shard.tar"))
            kept = shard.table.filter(~shard.removed)
            if not index.table["key"].equals(kept["key"]):
                raise DataError(f"{redact(shard.url)}: its keys would change, so it is not purged")
            storage.put_file(tar, url := join(folder, written[-1]))
        index = index.with_columns({name: kept[name] for name in kept.column_names[1:]})
        storage.write_file(index_url(url), index.to_bytes())
        draft.mark_purged(number)
        draft.records[number] = draft.records[number]._replace(
            size=index.tar.size, sha256=sha256, purged_digest=index.digest, staged=written[-1]
        )
        size += index.tar.size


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
        for number, record in draft.records.items():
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
