"""The rows of some shards, end to end, and what the tables of their sets store for them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from wdsloader.basics.ragged import grouped, ranges, run_starts
from wdsloader.dataset.format.column_types import common_type, type_of_values
from wdsloader.dataset.format.columns import (
    IN_OWN_TAR,
    LIVE,
    LOCATION,
    NOWHERE,
    PURGED,
    STATUS,
    is_taken_down,
)
from wdsloader.dataset.format.editor import DEFAULTS, numbers_of
from wdsloader.dataset.format.member_records import MemberRecords, assemble
from wdsloader.dataset.format.shapes import EXTENT
from wdsloader.dataset.format.table_files import SEGMENT_ROWS, concatenate, read_column
from wdsloader.dataset.snapshot import Shard, Snapshot
from wdsloader.storage import Storage

_MANY = 4096


class StoredRows:
    """The base of `Table`: what is stored for some shards, with no join and no later version.

    A row's *place* is `starts[shard] + row`, and methods take places in any order. The shards may
    be some of one set's, or come from several folders. Nothing here opens an index. To bound
    memory, go through a large set by its `groups`.
    """

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = list(shards)
        self.snapshots = list({shard.snapshot: None for shard in shards})
        self.samples = np.array([shard.record.samples for shard in shards], np.int64)
        self.starts = run_starts(self.samples)
        self.rows = int(self.samples.sum())

    @cached_property
    def urls(self) -> list[str]:
        return [shard.url for shard in self.shards]

    def locate(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shard and row of each place."""
        if len(places) > _MANY and _are_successive(places):
            first, last = np.searchsorted(self.starts, places[[0, -1]], "right") - 1
            edges = np.append(self.starts[first : last + 1].clip(places[0]), places[-1] + 1)
            shards = np.repeat(np.arange(first, last + 1), np.diff(edges))
        else:
            shards = np.searchsorted(self.starts, places, "right") - 1
        return shards, places - self.starts[shards]

    def places(self, numbers: Sequence[int] | np.ndarray | None = None) -> np.ndarray:
        """Those of all rows of these shards, or of all shards."""
        if numbers is None:
            return np.arange(self.rows)
        chosen = np.asarray(numbers, np.int64)
        if len(chosen) and (np.diff(chosen) == 1).all():
            return np.arange(self.starts[chosen[0]], (self.starts + self.samples)[chosen[-1]])
        return ranges(self.starts[chosen], self.samples[chosen])

    def groups(self, numbers: Sequence[int] | np.ndarray | None = None) -> Iterator[list[int]]:
        """The shards, in lists that are small enough to work on together."""
        chosen = np.arange(len(self.shards)) if numbers is None else np.asarray(numbers, np.int64)
        for _, positions in grouped(run_starts(self.samples[chosen]) // SEGMENT_ROWS):
            yield chosen[positions].tolist()

    def grouped_places(self, numbers: Sequence[int] | None = None) -> Iterator[np.ndarray]:
        """The places of one of those `groups` at a time."""
        return map(self.places, self.groups(numbers))

    def keys(self, storage: Storage, places: np.ndarray) -> list[Any]:
        """The key of each, or None if it is purged."""
        return self.stored_column(storage, places, "key").to_pylist()

    def stored_column(self, storage: Storage, places: np.ndarray, name: str) -> pa.ChunkedArray:
        if not _are_successive(places):
            return self._scattered_column(storage, places, name)
        starts, shifts, segment_ids = self._spans
        first = places.item(0)
        end = places.item(-1) + 1
        parts = []
        while first < end:
            span = int(np.searchsorted(starts, first, "right")) - 1
            stop = min(end, starts.item(span + 1)) if span + 1 < len(starts) else end
            rows = range(first + shifts.item(span), stop + shifts.item(span))
            parts.append(self._read(storage, segment_ids.item(span), name, rows))
            first = stop
        return concatenate(name, parts)

    def _scattered_column(self, storage: Storage, places: np.ndarray, name: str) -> pa.ChunkedArray:
        starts, shifts, segment_ids = self._spans
        spans = np.searchsorted(starts, places, "right") - 1
        parts, order = [], []
        for segment_id, positions in grouped(segment_ids[spans]):
            rows = places[positions] + shifts[spans[positions]]
            around = range(rows.min(), rows.max() + 1)
            parts.append(self._read(storage, segment_id, name, around).take(rows - around.start))
            order.append(positions)
        column = concatenate(name, parts)
        if all(before[-1] < after[0] for before, after in itertools.pairwise(order)):
            return column
        return column.take(np.argsort(np.concatenate(order)))

    def _read(self, storage: Storage, segment_id: int, name: str, rows: range) -> pa.ChunkedArray:
        snapshot = self.snapshots[segment_id >> 32]
        segment = snapshot.manifest.segments[segment_id & 0xFFFFFFFF]
        return read_column(storage, snapshot.folder, snapshot.manifest, segment, name, rows)

    def has_column(self, name: str) -> bool:
        return any(
            name in one.columns for snapshot in self.snapshots for one in snapshot.manifest.segments
        )

    def stored_numbers(
        self, storage: Storage, places: np.ndarray, name: str, default: np.generic
    ) -> np.ndarray:
        """A column of whole numbers, with `default` for null."""
        if not self.has_column(name):
            return np.full(len(places), default)
        return numbers_of(self.stored_column(storage, places, name), default).copy()

    def stored_status(self, storage: Storage, places: np.ndarray) -> np.ndarray:
        return self.stored_numbers(storage, places, STATUS, DEFAULTS[STATUS])

    def live_places(self, storage: Storage) -> Iterator[np.ndarray]:
        """Those of one of its `groups` at a time."""
        for places in self.grouped_places():
            yield places[self.stored_status(storage, places) == LIVE]

    def places_taken_down(self, storage: Storage) -> np.ndarray:
        """Those that are removed or purged. Only the shards that have any are read."""
        touched = [number for number, shard in enumerate(self.shards) if shard.record.removed]
        found = [np.zeros(0, np.int64)]
        for places in self.grouped_places(touched):
            found.append(places[is_taken_down(self.stored_status(storage, places))])
        return np.concatenate(found)

    def places_purged(self, storage: Storage) -> np.ndarray:
        places = self.places_taken_down(storage)
        return places[self.stored_status(storage, places) == PURGED]

    def column_type(self, storage: Storage, name: str) -> pa.DataType:
        """One type for all its values, though appended shards may have a wider one or none."""
        parts = (self.stored_column(storage, places, name) for places in self.grouped_places())
        return common_type(name, map(type_of_values, parts))

    def places_in_other_tars(self, storage: Storage) -> dict[int, np.ndarray]:
        """The rows that don't lie in their own shard's tar, by the tar that has them, or -1."""
        if not self.has_column(LOCATION):
            return {}
        found = defaultdict(list)
        for places in self.grouped_places():
            tars = self.locations(storage, places)[0]
            are_away = tars != self._numbers[self.locate(places)[0]]
            for tar, positions in grouped(tars[are_away]):
                found[tar].append(places[are_away][positions])
        return {tar: np.concatenate(parts) for tar, parts in found.items()}

    def locations(self, storage: Storage, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where members lie: the number of a tar in its manifest, or -1, and a row of its index."""
        shards, rows = self.locate(places)
        stored = self.stored_numbers(storage, places, LOCATION, DEFAULTS[LOCATION])
        is_own = stored == IN_OWN_TAR
        tars = np.where(is_own, self._numbers[shards], stored >> 32)
        tars[stored == NOWHERE] = -1
        return tars, np.where(is_own, rows, stored & 0xFFFFFFFF)

    def stored_shapes(self, storage: Storage, places: np.ndarray) -> MemberRecords:
        """The extents of all members, with those of every variant."""
        shards, rows = self.locate(places)
        is_touched = np.zeros(len(self.shards), bool)
        is_touched[shards] = True
        # For each shard, the part in which it is read, and its first row there.
        part_of, first_row = np.zeros((2, len(self.shards)), np.int64)
        parts: list[tuple[Snapshot, list[int]]] = []
        for snapshot, touched in grouped(self.snapshot_numbers[is_touched]):
            for group in self.groups(np.flatnonzero(is_touched)[touched]):
                part_of[group], first_row[group] = len(parts), run_starts(self.samples[group])
                parts.append((self.snapshots[snapshot], self._numbers[group].tolist()))
        rows += first_row[shards]
        if len(parts) == 1:
            of_all, numbers = parts[0]
            return of_all.shapes(storage, numbers).take(rows)
        found = []
        for part, positions in grouped(part_of[shards]):
            own, numbers = parts[part]
            found.append(
                (positions, own.shapes(storage, numbers).take(rows[positions]).compacted())
            )
        return assemble(len(places), found, EXTENT)

    @cached_property
    def snapshot_numbers(self) -> np.ndarray:
        """For each shard, the position of its snapshot in `snapshots`."""
        if len(self.snapshots) <= 1:
            return np.zeros(len(self.shards), np.int64)
        numbers = {snapshot: number for number, snapshot in enumerate(self.snapshots)}
        return np.array([numbers[shard.snapshot] for shard in self.shards], np.int64)

    @cached_property
    def _numbers(self) -> np.ndarray:
        return np.array([shard.number for shard in self.shards], np.int64)

    @cached_property
    def _spans(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Runs of places that follow each other in a segment too.

        Each has its first place, what turns a place into a row there, and its snapshot and segment.
        """
        segments = np.array([shard.record.segment for shard in self.shards], np.int64)
        firsts = np.array([shard.record.first_row for shard in self.shards], np.int64)
        segment_ids, shifts = self.snapshot_numbers << 32 | segments, firsts - self.starts
        begins = (np.diff(segment_ids, prepend=-1) != 0) | (np.diff(shifts, prepend=0) != 0)
        return self.starts[begins], shifts[begins], segment_ids[begins]


def _are_successive(places: np.ndarray) -> bool:
    if not len(places) or places[-1] - places[0] != len(places) - 1:
        return False
    return bool((places[1:] > places[:-1]).all())
