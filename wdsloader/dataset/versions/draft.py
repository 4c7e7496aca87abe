"""The next version of a data set, while a tool is making it."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from wdsloader.dataset.format.column_types import common_type, type_of_values
from wdsloader.dataset.format.columns import (
    CONTENT,
    DROPPED,
    IN_OWN_TAR,
    KEY_HASH,
    LIVE,
    LOCATION,
    MEASURED_COLUMNS,
    NOWHERE,
    PURGED,
    REMOVED,
    REVISION,
    STATUS,
    is_erased_by_purge,
    is_taken_down,
)
from wdsloader.dataset.format.editor import NewShard, TableEditor
from wdsloader.dataset.format.hashes import name_hashes
from wdsloader.dataset.format.index import FORMAT, OWN_COLUMNS, ShardIndex
from wdsloader.dataset.format.manifest import Manifest, check_relative, digest_of
from wdsloader.dataset.format.shapes import extents_of
from wdsloader.dataset.format.table_files import Values, read_column
from wdsloader.dataset.identity.contents import content_hashes_of
from wdsloader.dataset.identity.matcher import NEW
from wdsloader.dataset.identity.tombstones import Tombstones
from wdsloader.dataset.table import Table, revisions_in
from wdsloader.errors import DataError
from wdsloader.media.members import PICTURE_KINDS, Member
from wdsloader.storage import Storage, redact

UNUSED = -2  # like `NEW`, for a sample of a tar that gets no row and replaces none


class Draft:
    """What `commit` hands to a tool: the version `base`, and the means to change it.

    Samples are named by their places, and tars by their shards' numbers. Nothing shows to readers
    until the commit, and a draft that loses a race is thrown away. Rows are never deleted or moved,
    and nothing that was taken down can be brought back.

    A tool may also set the `source`, `lineage`, `detached`, `variants`, `split`, `purges` and
    `info` of `manifest`.
    """

    def __init__(self, storage: Storage, folder: str, base: Manifest) -> None:
        self._storage, self._folder = storage, folder
        self.base = Table.of(storage, folder, base)
        own = replace(self.base.manifest, info=copy.deepcopy(base.info), split=dict(base.split))
        self._tables = TableEditor(storage, folder, own)
        self.manifest, self.records = self._tables.manifest, self._tables.manifest.shards
        self.follows_split_rule = True  # unless the user sets the column `split` by hand
        self.wants_version = False  # even if nothing changes

    def add(
        self,
        path: str,
        index: ShardIndex,
        sha256: str | None = None,
        *,
        places: np.ndarray | None = None,
        numbered: bool = False,
        namesakes: np.ndarray | None = None,
    ) -> np.ndarray:
        """List a tar, which must be in place with its index. Gives the places of its samples.

        `places` has for each of them `NEW`, `UNUSED`, or the place whose members it replaces. The
        columns of the index are set, and others stay. A new sample that is a copy of one that was
        taken down comes in removed. `namesakes` are rows that are known to be no such copies.
        """
        check_relative(path)
        number = len(self.records)
        places = np.full(len(index), NEW) if places is None else np.array(places, np.int64)
        contents = index.content_hashes()
        if contents.any():
            index = index.with_columns({CONTENT: pa.array(contents)})
        new = np.flatnonzero(places == NEW)
        replacing = np.flatnonzero(places >= 0)
        shard = NewShard.of(path, index, sha256, new)
        key_hashes = name_hashes(shard.columns["key"])
        shard.columns[KEY_HASH] = pa.array(key_hashes)
        places[new] = self._tables.append(
            shard._replace(record=shard.record._replace(numbered=numbered and bool(len(new))))
        )
        if len(new) < len(index):
            self._locate(places[new], number, new)
            self._set_hashes(places[new], REVISION, revisions_in(index.digest, new))
        if not self.manifest.source:  # Computed results are often alike, and follow their origin.
            banned = new[self.tombstones.match(key_hashes, contents[new])]
            if namesakes is not None:
                banned = np.setdiff1d(banned, namesakes)
            self._set_status(places[banned], REMOVED)
        if len(replacing):
            self._replace(places[replacing], number, index, replacing)
        return places

    @cached_property
    def tombstones(self) -> Tombstones:
        """Those of `base`."""
        return Tombstones.of(self._storage, self.base)

    def _replace(
        self, places: np.ndarray, number: int, index: ShardIndex, rows: np.ndarray
    ) -> None:
        may_change = ~is_taken_down(self.status(places))
        places, rows = places[may_change], rows[may_change]
        self._forget_measures(places, index, rows)
        self._locate(places, number, rows)
        self._tables.set_extents(places, extents_of(index).take(rows))
        self._set_hashes(places, REVISION, revisions_in(index.digest, rows))
        self._tables.clear_column(places, CONTENT)
        for name in index.columns:
            self._tables.set_column(places, name, index.table[name].take(rows))
        self.restore(places)

    def _forget_measures(self, places: np.ndarray, index: ShardIndex, rows: np.ndarray) -> None:
        names = [name for name in MEASURED_COLUMNS if self.base.has_column(name)]
        if not names:
            return
        is_old = places < self.base.rows
        places, rows = places[is_old], rows[is_old]
        try:
            before = self.base.members(self._storage, places)
        except DataError:  # The user has replaced their tar.
            before = [[] for _ in places]
        are_same = [
            _have_same_pictures(members, index.members(row))
            for members, row in zip(before, rows.tolist(), strict=True)
        ]
        for name in names:
            self._tables.clear_column(places[~np.array(are_same, bool)], name)

    def set_columns(self, places: np.ndarray, columns: Mapping[str, Values]) -> None:
        """Add or replace columns for these rows. Purged rows stay empty."""
        reserved = {*OWN_COLUMNS, STATUS, LOCATION, KEY_HASH}.intersection(columns)
        if reserved:
            raise ValueError(f"the column names {', '.join(sorted(reserved))} are reserved")
        places = np.asarray(places, np.int64)
        is_purged = self.status(places) == PURGED
        for name, values in columns.items():
            if len(values) != len(places):
                raise ValueError(f"{name!r} needs a value for each sample")
            self._tables.set_column(places, name, values)
            if is_purged.any() and is_erased_by_purge(name):
                self._tables.clear_column(places[is_purged], name)

    def status(self, places: np.ndarray) -> np.ndarray:
        """As it is in this draft."""
        return self._tables.numbers(np.asarray(places, np.int64), STATUS)

    def remove(self, places: np.ndarray) -> int:
        """Take samples down for good. Gives how many had not been taken down yet."""
        places = np.unique(np.asarray(places, np.int64))
        places = places[~is_taken_down(self.status(places))]
        self._set_status(places, REMOVED)
        return len(places)

    def drop(self, places: np.ndarray) -> None:
        """Leave out samples that the set's input no longer has."""
        places = np.asarray(places, np.int64)
        self._set_status(places[self.status(places) == LIVE], DROPPED)

    def restore(self, places: np.ndarray) -> None:
        """Take dropped samples in again. Their members must still lie in a tar."""
        places = np.asarray(places, np.int64)
        places = places[self.status(places) == DROPPED]
        if not self.has_members(places).all():
            raise DataError(f"{redact(self._folder)}: a dropped sample's tar has been deleted")
        self._set_status(places, LIVE)

    def purge(self, places: np.ndarray) -> None:
        """Erase these rows' keys and columns. Their bytes leave with `replace_tar`."""
        places = np.asarray(places, np.int64)
        places = places[self.status(places) != PURGED]
        # A copy of a purged sample is known by its content, so that is hashed while it is there.
        old = places[places < self.base.rows]
        self._set_hashes(old, CONTENT, content_hashes_of(self._storage, self.base, old))
        names = {name for segment in self.manifest.segments for name in segment.columns}
        for name in filter(is_erased_by_purge, sorted(names)):
            self._tables.clear_column(places, name)
        self._set_status(places, PURGED)

    def has_members(self, places: np.ndarray) -> np.ndarray:
        """Whether their bytes lie in any tar."""
        return self._tables.numbers(places, LOCATION) != NOWHERE

    def places_in_tar(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows whose members lie in this tar, and their rows in its index."""
        own = self._tables.places(number)
        places = np.unique(np.concatenate([own, *self._moved_into[number]]))
        locations = self._tables.numbers(places, LOCATION)
        is_own = (locations == IN_OWN_TAR) & np.isin(places, own)
        locations[is_own] = (number << 32) + places[is_own] - own[:1]
        is_here = locations >> 32 == number
        return places[is_here], locations[is_here] & 0xFFFFFFFF

    @cached_property
    def _moved_into(self) -> dict[int, list[np.ndarray]]:
        """By tar, the rows of other shards that lie in it, or have done so in this draft."""
        away = self.base.places_in_other_tars(self._storage)
        return defaultdict(list, {tar: [places] for tar, places in away.items()})

    def replace_tar(
        self,
        number: int,
        index: ShardIndex,
        kept_rows: np.ndarray | None = None,
        sha256: str | None = None,
        staged: str | None = None,
    ) -> None:
        """The same tar is described anew, or has been rewritten with only its `kept_rows`."""
        record, (places, rows) = self.records[number], self.places_in_tar(number)
        if kept_rows is not None:
            renumbered = np.full(record.samples_in_tar, -1)
            renumbered[kept_rows] = np.arange(len(kept_rows))
            rows = renumbered[rows]
            self._vacate(places[rows < 0])
            places, rows = places[rows >= 0], rows[rows >= 0]
            self._locate(places, number, rows)
        self._tables.set_extents(places, extents_of(index).take(rows))
        if index.has_checksums:
            is_kept = self.status(places) != PURGED
            self._set_hashes(places[is_kept], CONTENT, index.content_hashes()[rows[is_kept]])
        self.records[number] = self.records[number]._replace(
            size=index.tar.size,
            sha256=sha256,
            held=None if len(index) == record.samples else len(index),
            tar_digest=None if index.digest == record.digest else index.digest,
            staged=staged,
        )

    def retire_tar(self, number: int) -> None:
        """The tar is gone, or is about to be deleted. Live rows that lie in it are dropped."""
        self._vacate(self.places_in_tar(number)[0])
        self.records[number] = self.records[number]._replace(retired=True, held=0, staged=None)

    def _vacate(self, places: np.ndarray) -> None:
        self.drop(places)
        self._tables.set_numbers(places, LOCATION, NOWHERE)

    def _locate(self, places: np.ndarray, number: int, rows: np.ndarray) -> None:
        own = self._tables.places(number)
        locations = (number << 32) + rows
        if len(own):
            locations[(rows < len(own)) & (places == own[0] + rows)] = IN_OWN_TAR
        self._tables.set_numbers(places, LOCATION, locations)
        self._moved_into[number].append(places)

    def _set_hashes(self, places: np.ndarray, name: str, hashes: np.ndarray) -> None:
        self._tables.set_column(places, name, pa.array(hashes, mask=hashes == 0))

    def _set_status(self, places: np.ndarray, status: int) -> None:
        self._tables.set_numbers(places, STATUS, status)
        for number, _, _ in self._tables.by_shard(places):
            counts = np.bincount(self.status(self._tables.places(number)), minlength=4).tolist()
            self.records[number] = self.records[number]._replace(
                removed=counts[REMOVED] + counts[PURGED],
                purged=counts[PURGED],
                dropped=counts[DROPPED],
            )

    def add_key_hashes(self) -> None:
        """To the tables that lack them."""
        for segment in range(len(self.base.manifest.segments)):
            self._tables.add_key_hashes(segment)

    def finish(self) -> Manifest | None:
        """Write what is left of the tables. None if nothing has changed."""
        manifest = self._tables.finish()
        is_same = manifest.number and manifest.to_bytes() == self.base.manifest.to_bytes()
        if is_same and not self.wants_version:
            return None
        paths = [record.path for record in self.records if not record.retired]
        if len(set(paths)) < len(paths):
            raise DataError(f"{redact(self._folder)}: a shard would be listed twice")
        self._check_types()
        self._tables.store_files_in_memory()
        return replace(manifest, lineage=manifest.lineage or digest_of(self.records), format=FORMAT)

    def _check_types(self) -> None:
        """A filter must be able to compare all of a column's values."""
        manifest = self.manifest
        for name in sorted(self._tables.written_columns):
            holders = [segment for segment in manifest.segments if name in segment.columns]
            # One segment stands for each type, and one whose type is not recorded for itself.
            by_type = {one.columns[name].type or one.columns[name].path: one for one in holders}
            if len(by_type.keys() - {"null"}) > 1:
                columns = (
                    read_column(self._storage, self._folder, manifest, segment, name)
                    for segment in by_type.values()
                )
                common_type(name, map(type_of_values, columns))


def _have_same_pictures(before: list[Member], after: list[Member]) -> bool:
    pictures = [
        [(member.suffix, member.checksum) for member in members if member.kind in PICTURE_KINDS]
        for members in (before, after)
    ]
    return pictures[0] == pictures[1] and all(checksum for _, checksum in pictures[0])
