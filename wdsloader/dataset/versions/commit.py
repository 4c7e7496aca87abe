"""Makes a new version of a data set. Tools add files, and then create that version's manifest."""

import random
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from wdsloader.dataset.format.index import OWN_COLUMNS, NewerFormat, ShardIndex
from wdsloader.dataset.format.manifest import (
    MANIFEST_FORMAT,
    MANIFEST_NAME,
    ForeignManifest,
    Manifest,
    Segment,
    ShardRecord,
    StoredFile,
    check_relative,
    read_manifest,
)
from wdsloader.dataset.format.shapes import pack_block
from wdsloader.dataset.format.table_files import (
    concatenate,
    read_column,
    write_column,
    write_shapes,
)
from wdsloader.dataset.snapshot import GROUP_SAMPLES, LIVE, PURGED, REMOVED, Snapshot
from wdsloader.dataset.versions.history import claim, claim_url, newest_after, publish, version_url
from wdsloader.errors import DataError
from wdsloader.storage import Storage, join, redact

Values: TypeAlias = pa.Array | pa.ChunkedArray
_ATTEMPTS = 50
_STATUS = "members"  # a name that no column may have


class Draft:
    """The next version. Shards are named by their number in `base`, and rows as in `Contents`.

    `manifest` may be given a `leading`, `source`, `lineage`, `detached` or `info`.
    """

    def __init__(self, storage: Storage, folder: str, base: Manifest) -> None:
        self.base, self._storage, self._folder = Snapshot.of(folder, base), storage, folder
        self.manifest = replace(
            base, layouts=list(base.layouts), segments=list(base.segments), info=dict(base.info)
        )
        self.records: dict[int, ShardRecord] = dict(enumerate(base.shards))
        self.order: Callable[[ShardRecord], str] | None = None  # how to sort the shards
        self._next = len(base.shards)
        self._new: list[tuple[int, bytes, dict[str, Values]]] = []  # the next segment's shards
        self._new_rows = 0
        self._edited: int | None = None  # the segment whose changes are not written yet
        self._edits: dict[str, dict[int, Values]] = defaultdict(dict)  # by column and first row
        self._touched: set[str] = set()

    def add(self, path: str, index: ShardIndex, sha256: str | None = None) -> None:
        """Append a shard, with its index's columns. The tar and its index must be in place."""
        self._place(self._next, path, index, sha256, _columns_of(index))
        self._next += 1

    def replace(self, number: int, index: ShardIndex, sha256: str | None = None) -> None:
        """Describe a shard afresh. Columns and removals follow their keys."""
        old = next(self.base.contents(self._storage, numbers=[number]))
        rows = rows_by_key(old.table["key"], index.table["key"])
        columns = _columns_of(index) | {n: old.table[n].take(rows) for n in self.base.columns}
        # In a tar from before a purge, the keys that the set no longer knows are the purged ones.
        is_restored = index.digest == self.records[number].digest
        removed = np.asarray(pa.array(old.removed).take(rows).fill_null(is_restored))
        if removed.any():
            columns[_STATUS] = pa.array(removed.astype(np.int8) * REMOVED)
        self._place(number, self.records[number].path, index, sha256, columns)
        self.records[number] = self.records[number]._replace(removed=int(removed.sum()))

    def drop(self, number: int) -> None:
        """Take a shard out. Its tar stays until the versions that list it are cleaned up."""
        path = self.records.pop(number).path
        if self._storage.stat(join(self._folder, path)):
            claim(self._storage, self._folder, path, "dropped")
        else:
            self._storage.delete_file(claim_url(self._folder, path))

    def rename(self, number: int, path: str) -> None:
        """The user has moved the shard's tar. A claim would hide a later tar of the old name."""
        check_relative(path)
        self._storage.delete_file(claim_url(self._folder, self.records[number].path))
        self.records[number] = self.records[number]._replace(path=path)

    def set_columns(self, number: int, columns: Mapping[str, Values]) -> None:
        """Add or replace columns of a shard. Going through the shards in order is fastest."""
        if reserved := sorted(set(columns) & set(OWN_COLUMNS)):
            raise ValueError(f"the column names {', '.join(reserved)} are reserved by the index")
        record = self.records[number]
        for name, values in columns.items():
            if len(values) != record.samples - record.purged:
                raise ValueError(f"{name!r} needs a value for each sample of {record.path}")
            if record.purged:
                kept = self._status(number) != PURGED
                values = values.take(pa.array(np.cumsum(kept) - 1, mask=~kept))
            self._edit(number, name, values)

    def remove(self, number: int, rows: np.ndarray) -> int:
        """Remove a shard's samples, by a mask or their rows. Returns how many were still there."""
        status, before = self._status(number), self.records[number]
        status[np.flatnonzero(status != PURGED)[rows]] = REMOVED
        self.records[number] = before._replace(removed=int((status != LIVE).sum()))
        if count := self.records[number].removed - before.removed:
            self._edit(number, _STATUS, pa.array(status))
        return count

    def mark_purged(self, number: int) -> None:
        """The shard's removed samples have left its tar, so their keys and columns go too."""
        status = self._status(number)
        rows = pa.array(np.arange(len(status)), mask=status != LIVE)
        for name, values in self.base.read_columns(self._storage, [number], None).items():
            self._edit(number, name, values.take(rows))
        self._edit(number, _STATUS, pa.array(np.where(status == LIVE, status, PURGED)))
        self.records[number] = self.records[number]._replace(purged=self.records[number].removed)

    def _status(self, number: int) -> np.ndarray:
        record = self.records[number]
        if not record.removed:
            return np.zeros(record.samples, np.int8)
        segment, start = self._open_segment(number)
        values = self._edits.get(_STATUS, {}).get(start)
        if values is None or not record.samples:
            values = self._read(segment, segment.status)[start : start + record.samples]
        return np.asarray(values).astype(np.int8)

    def _open_segment(self, number: int) -> tuple[Segment, int]:
        if not self.records[number].place:
            self._write_new()
        segment, start, _, _ = self.records[number].place or ()
        if segment != self._edited:
            self._write_edits()
            self._edited = segment
        return self.manifest.segments[segment], start

    def _edit(self, number: int, name: str, values: Values) -> None:
        _, start = self._open_segment(number)
        if len(values):
            self._edits[name][start] = values

    def _read(self, segment: Segment, file: StoredFile | None) -> Values:
        if file is None:
            return pa.nulls(segment.rows)
        return read_column(self._storage, self._folder, file, segment.rows, 0, segment.rows)

    def _write_edits(self) -> None:
        if self._edited is None or not self._edits:
            return
        segment = self.manifest.segments[self._edited]
        files = _files_of(segment)
        used = [r for r in self.records.values() if r.place and r.place[0] == self._edited]
        for name, edits in self._edits.items():
            old, parts, end = self._read(segment, files.get(name)), [], 0
            for start, length in sorted(((r.place or ())[1], r.samples) for r in used if r.samples):
                parts += [pa.nulls(start - end)] * (start > end)  # of shards that were dropped
                parts.append(edits.get(start, old[start : start + length]))
                end = start + length
            parts += [pa.nulls(segment.rows - end)] * (segment.rows > end)
            new = _column(name, parts)
            if name not in files or not new.equals(old):
                files[name] = write_column(self._storage, self._folder, new)
                self._touched.add(name)
        self.manifest.segments[self._edited] = _segment(segment.rows, segment.shapes, files)
        self._edits.clear()

    def _place(
        self,
        number: int,
        path: str,
        index: ShardIndex,
        sha256: str | None,
        columns: dict[str, Values],
    ) -> None:
        check_relative(path)
        self.records[number] = self.manifest.record(path, index, sha256)
        self._new.append((number, pack_block(index), columns))
        self._new_rows += len(index)
        if self._new_rows >= GROUP_SAMPLES:
            self._write_new()

    def _write_new(self) -> None:
        if not self._new:
            return
        start = offset = 0
        for number, block, _ in self._new:
            place = [len(self.manifest.segments), start, offset, len(block)]
            self.records[number] = self.records[number]._replace(place=place)
            start, offset = start + self.records[number].samples, offset + len(block)
        files = {}
        for name in {name: None for _, _, columns in self._new for name in columns}:
            parts = [own.get(name, pa.nulls(len(own["key"]))) for _, _, own in self._new]
            files[name] = write_column(self._storage, self._folder, _column(name, parts))
        self._touched |= set(files)
        shapes = write_shapes(self._storage, self._folder, b"".join(b for _, b, _ in self._new))
        self.manifest.segments.append(_segment(start, shapes, files))
        self._new, self._new_rows = [], 0

    def finish(self) -> Manifest:
        """Write what is left of the tables. The manifest is not stored, nor numbered, yet."""
        self._write_new()
        self._write_edits()
        records = list(self.records.values())
        if len({record.path for record in records}) < len(records):
            raise DataError(f"{redact(self._folder)}: a shard would be listed twice")
        used: dict[int, int] = {}
        manifest = replace(self.manifest, shards=[], format=MANIFEST_FORMAT)
        for record in sorted(records, key=self.order) if self.order else records:
            segment, *rest = record.place or ()
            place = [used.setdefault(segment, len(used)), *rest]
            manifest.shards.append(record._replace(place=place))
        manifest.segments = [self.manifest.segments[segment] for segment in used]
        manifest.lineage = manifest.lineage or manifest.digest
        self._check_types(manifest)
        return manifest

    def _check_types(self, manifest: Manifest) -> None:
        """A filter must be able to compare all of a column's values."""
        for name in self._touched.intersection(manifest.columns) if manifest.segments[1:] else ():
            columns = (self._read(one, one.columns.get(name)) for one in manifest.segments)
            told = (values.drop_null() for values in columns)
            concatenate(name, [values.take([0]) for values in told if len(values)])


def commit(storage: Storage, folder: str, note: str, change: Callable[[Draft], None]) -> Manifest:
    """Apply `change` to the newest version, and return the result. No change makes no version.

    If another tool commits first, `change` is called again with that tool's version as its base.
    A folder with no manifest starts empty, and a manifest of format 1 is upgraded first.
    """
    for attempt in range(_ATTEMPTS):
        base = upgraded(storage, folder)
        draft = Draft(storage, folder, base)
        change(draft)
        manifest = draft.finish()
        if base.number and manifest.to_bytes() == base.to_bytes():
            return base
        manifest.number, manifest.note = base.number + 1, note
        if _create_version(storage, folder, manifest):
            return manifest
        time.sleep(random.uniform(0, min(1, 0.02 * attempt)))
    raise DataError(f"{redact(folder)}: other tools keep changing it, so nothing was changed")


def _create_version(storage: Storage, folder: str, manifest: Manifest) -> bool:
    created = storage.create_file(version_url(folder, manifest.number), manifest.to_bytes())
    if created:
        publish(storage, folder, manifest)
    return created


def upgraded(storage: Storage, folder: str, *, mend: bool = False) -> Manifest:
    """The newest version in format 2, or an empty manifest. `mend` drops a damaged or stale one."""
    url = join(folder, MANIFEST_NAME)
    try:
        stated = read_manifest(storage, url)
    except ForeignManifest:
        raise DataError(
            f"{redact(url)}: another program wrote this file. Rename it, and index again."
        ) from None
    except DataError as error:
        if isinstance(error, NewerFormat) or not mend:
            raise
        storage.delete_file(url)
        stated = None
    known = stated if stated and stated.format > 1 else Manifest()
    newest = newest_after(storage, folder, known)
    if newest is not known:
        publish(storage, folder, newest)
    elif stated and stated.format == 1:
        # Version 1 stays version 1, so that jobs and states on it notice nothing.
        draft = Draft(storage, folder, Manifest(leading=stated.leading))
        try:
            for shard in Snapshot.of(folder, stated).contents(storage, with_index=True):
                record = stated.shards[shard.number]
                assert shard.index is not None
                draft.add(record.path, shard.index, record.sha256)
        except DataError as error:
            if isinstance(error, NewerFormat) or not mend:
                raise
            storage.delete_file(url)
            return Manifest(leading=stated.leading)
        _create_version(storage, folder, replace(draft.finish(), number=1, note="upgrade"))
        return upgraded(storage, folder)
    return newest


def rows_by_key(old: Values, new: Values) -> pa.Array:
    """For each new key, its row among the old ones, or null. A key may be repeated."""
    rows: dict[str, deque[int]] = defaultdict(deque)
    for row, key in enumerate(old.to_pylist()):
        rows[key].append(row)
    return pa.array([rows[k].popleft() if rows[k] else None for k in new.to_pylist()], pa.int64())


def _columns_of(index: ShardIndex) -> dict[str, Values]:
    return {name: index.table[name] for name in ("key", *index.columns)}


def _column(name: str, parts: Iterable[Values]) -> pa.ChunkedArray:
    if name == _STATUS:
        parts = [part.cast(pa.int8()).fill_null(LIVE) for part in parts]
    return concatenate(name, list(parts))


def _files_of(segment: Segment) -> dict[str, StoredFile]:
    status = {_STATUS: segment.status} if segment.status else {}
    return {"key": segment.keys, **segment.columns, **status}


def _segment(rows: int, shapes: StoredFile, files: dict[str, StoredFile]) -> Segment:
    columns = {name: file for name, file in files.items() if name not in OWN_COLUMNS}
    return Segment(rows, shapes, files["key"], columns, files.get(_STATUS))
