"""What opening any data gives: one table of samples, to which a join adds members and columns."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from wdsloader.basics.ragged import are_among, grouped
from wdsloader.dataset.format.columns import (
    KEY_HASH,
    LIVE,
    REMOVED,
    REVISION,
    is_hidden,
    is_taken_down,
)
from wdsloader.dataset.format.hashes import name_hash, name_hashes
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.format.key_finder import KeyFinder
from wdsloader.dataset.format.manifest import Manifest, digest_of
from wdsloader.dataset.format.member_records import (
    MemberRecords,
    assemble,
    overlay,
    overlay_layouts,
)
from wdsloader.dataset.format.shapes import EXTENT
from wdsloader.dataset.snapshot import Shard, Snapshot, Tar
from wdsloader.dataset.stored_rows import StoredRows
from wdsloader.errors import DataError
from wdsloader.fields.field import Field, Layout
from wdsloader.fields.member_matching import find_members
from wdsloader.geometry.draws import mix
from wdsloader.media.members import Member
from wdsloader.storage import Storage

ABSENT, TAKEN_DOWN = -1, -2  # in place of a joined set's place
_MOST_JOINED_LAYOUTS = 4096


class Join(NamedTuple):
    """A further source of members. `places` has, for each of our rows, the one with its key."""

    label: str
    table: "Table"
    places: np.ndarray


class Indexed(NamedTuple):
    """Those of some places whose members lie in one tar."""

    positions: np.ndarray  # among the places that were asked for
    tar: Tar
    index: ShardIndex  # type: ignore[assignment]
    rows: np.ndarray  # of the index


class ShardRows(NamedTuple):
    """A shard as tools see it, with all of its rows."""

    number: int
    url: str
    table: pa.Table  # `key` and columns
    removed: np.ndarray  # whether the row is not live


class Table(StoredRows):
    """The samples of one version. Every row keeps its place for life, also once it is removed.

    A version never changes, but the set goes on. `refresh` learns of later versions, after which
    `taken_down` knows of their takedowns, and members are found where a purge has moved them.
    """

    def __init__(self, shards: Sequence[Shard], manifest: Manifest | None = None) -> None:
        super().__init__(shards)
        self.joins: list[Join] = []
        # That of the first folder, for what is true of a set as a whole.
        self.manifest = self.snapshots[0].manifest if self.snapshots else manifest or Manifest()
        self._later: Table | None = None  # the same rows in the newest versions
        self._followed = self.snapshots
        self._taken_since = np.zeros(0, np.int64)
        self._joined_layouts: list[Layout] | None = None

    @classmethod
    def of(cls, storage: Storage, folder: str, manifest: Manifest) -> "Table":
        return cls(Snapshot.open(storage, folder, manifest).shards(), manifest)

    @property
    def sets(self) -> list["Table"]:
        return [self, *(join.table for join in self.joins)]

    @property
    def lineage(self) -> str:
        if len(self.snapshots) == 1 and self.manifest.lineage:
            return self.manifest.lineage
        return digest_of(shard.record for shard in self.shards)

    @property
    def live(self) -> int:
        """How many samples it holds, whatever is joined to it."""
        return sum(shard.record.live for shard in self.shards)

    @property
    def columns(self) -> list[str]:
        """Those that users see, without `key`."""
        snapshots = (snapshot for one in self.sets for snapshot in one.snapshots)
        return list({name: None for snapshot in snapshots for name in snapshot.manifest.columns})

    @property
    def variants(self) -> int:
        """After how many turns every sample shows the same members again."""
        return math.lcm(
            *(snapshot.manifest.variants for one in self.sets for snapshot in one.snapshots)
        )

    @cached_property
    def own_layouts(self) -> list[Layout]:
        """Those that its samples have, as fields see them but without the joined sets."""
        found: dict[Layout, None] = {}
        for snapshot, shards in itertools.groupby(self.shards, lambda shard: shard.snapshot):
            numbers = {number for shard in shards for number, _ in shard.record.layout_counts}
            found |= {_shown(snapshot, number): None for number in sorted(numbers)}
        return [layout for layout in found if layout]

    @property
    def layouts(self) -> list[Layout]:
        """Those that its samples may have, with the members of the joined sets."""
        return self.own_layouts if self._joined_layouts is None else self._joined_layouts

    def join(self, storage: Storage, joins: Sequence[Join]) -> None:
        self.joins = list(joins)
        each = [one.own_layouts for one in self.sets]
        if math.prod(map(len, each)) <= _MOST_JOINED_LAYOUTS:
            plain = (None,) * len(each)
            found = [overlay_layouts(own, plain)[0] for own in itertools.product(*each)]
        else:
            parts = (self.shapes(storage, self.places(group)) for group in self.groups())
            found = [layout for part in parts for layout in part.layouts if layout]
        self._joined_layouts = list(dict.fromkeys(found))

    def may_have(self, layouts: Collection[Layout]) -> np.ndarray:
        """For each shard, whether any of its samples may have one of these layouts."""
        if self.joins or not layouts:
            return np.full(len(self.shards), bool(layouts))
        numbers = {
            snapshot: {
                n for n in range(len(snapshot.manifest.layouts)) if _shown(snapshot, n) in layouts
            }
            for snapshot in self.snapshots
        }
        counts = ((numbers[shard.snapshot], shard.record.layout_counts) for shard in self.shards)
        return np.array([any(n in wanted for n, _ in own) for wanted, own in counts], bool)

    def status(self, storage: Storage, places: np.ndarray) -> np.ndarray:
        """`LIVE`, `REMOVED`, `PURGED` or `DROPPED`. A takedown in a joined set counts too."""
        status = self.stored_status(storage, places)
        for join in self.joins:
            status[(join.places[places] == TAKEN_DOWN) & (status == LIVE)] = REMOVED
        return status

    def read_columns(
        self, storage: Storage, places: np.ndarray, names: Iterable[str] | None = None
    ) -> dict[str, pa.ChunkedArray]:
        """Those of `names` that it has, or `key` and all that users see.

        Its own columns go before those of joined sets, which hold copies that may be older.
        """
        found = {}
        for name in ["key", *self.columns] if names is None else names:
            joins = [join for join in self.joins if join.table.has_column(name)]
            if name == "key" or self.has_column(name):
                found[name] = self.stored_column(storage, places, name)
            elif joins and not is_hidden(name):
                found[name] = joined_column(storage, joins[-1], places, name)
        return found

    def hashes(self, storage: Storage, places: np.ndarray, name: str) -> np.ndarray:
        """A column of uint64, with 0 where it is not known."""
        hashes = self.stored_numbers(storage, places, name, np.uint64(0))
        if name == KEY_HASH and len(lacking := np.flatnonzero(hashes == 0)):
            hashes[lacking] = name_hashes(self.stored_column(storage, places[lacking], "key"))
        return hashes

    def revisions(self, storage: Storage, places: np.ndarray) -> np.ndarray:
        """A uint64 for each row, which changes when its members are replaced, and only then."""
        revisions = self.hashes(storage, places, REVISION)
        shards, rows = self.locate(places)
        for number, positions in grouped(np.where(revisions == 0, shards, -1)):
            if number >= 0:
                revisions[positions] = revisions_in(
                    self.shards[number].record.digest, rows[positions]
                )
        return revisions

    def key_finder(self, storage: Storage) -> tuple[KeyFinder, np.ndarray]:
        """With the status of every row."""
        hashes, status = np.empty(self.rows, np.uint64), np.empty(self.rows, np.int8)
        for group in self.groups():
            places = self.places(group)
            hashes[places] = self.hashes(storage, places, KEY_HASH)
            status[places] = self.stored_status(storage, places)
        return KeyFinder(hashes, status), status

    def shapes(
        self,
        storage: Storage,
        places: np.ndarray,
        turns: np.ndarray | None = None,
        fields: Collection[Field] | None = None,
    ) -> MemberRecords:
        """The extents of the members that fields see.

        If only some `fields` will be asked for, joined sets that have none of them are not read.
        """
        parts, sets = [self.stored_shapes(storage, places)], [self]
        for join in self.joins:
            if fields is not None and not any(map(join.table.has_members_of, fields)):
                continue
            theirs = join.places[places].astype(np.int64)
            there = np.flatnonzero(theirs >= 0)
            found = join.table.stored_shapes(storage, theirs[there])
            parts.append(assemble(len(places), [(there, found)], EXTENT))
            sets.append(join.table)
        return overlaid(sets, parts, turns)

    def has_members_of(self, field: Field) -> bool:
        """Whether any sample has, without the joined sets."""
        return any(find_members(field, layout) for layout in self.own_layouts)

    def contents(
        self,
        storage: Storage,
        columns: Sequence[str] | None = None,
        numbers: Sequence[int] | None = None,
    ) -> Iterator[ShardRows]:
        """The shards in order, with all columns or those named."""
        for group in self.groups(numbers):
            places, names = self.places(group), None if columns is None else ["key", *columns]
            table = pa.table(self.read_columns(storage, places, names))
            removed, start = self.status(storage, places) != LIVE, 0
            for number in group:
                rows = slice(start, start := start + int(self.samples[number]))
                yield ShardRows(number, self.shards[number].url, table[rows], removed[rows])

    def indexed(self, storage: Storage, places: np.ndarray) -> Iterator[Indexed]:
        """Tar by tar, in any order, without the joined sets. A purged sample lies in none."""
        pending = np.ones(len(places), bool)
        while True:
            followed, positions = self._followed, np.flatnonzero(pending)
            try:
                for found in self._indexed(storage, places[positions]):
                    pending[positions[found.positions]] = False
                    yield found._replace(positions=positions[found.positions])
                return
            except DataError:
                self.refresh(storage)  # A purge may have come between.
                if self._followed == followed:
                    raise

    def _indexed(self, storage: Storage, places: np.ndarray) -> Iterator[Indexed]:
        tars, rows = self.locations(storage, places)
        later, moved = self._later, [np.zeros(0, np.int64)]
        for number, own in grouped(self.snapshot_numbers[self.locate(places)[0]]):
            snapshot, wanted = self.snapshots[number], {}
            for tar, among in grouped(tars[own]):
                if tar < 0 or (record := snapshot.manifest.shards[tar]).retired:
                    continue
                if later and not snapshot.newest.has_tar(record):
                    moved.append(own[among])
                else:
                    wanted[tar] = own[among]
            for tar, index in snapshot.indexes(storage, list(wanted)):
                file = Tar(snapshot.file(tar), index.tar.size, index.tar.packed)
                yield Indexed(wanted[tar], file, index, rows[wanted[tar]])
        if later and len(positions := np.concatenate(moved)):
            for found in later._indexed(storage, places[positions]):
                yield found._replace(positions=positions[found.positions])

    def members(self, storage: Storage, places: np.ndarray) -> list[list[Member]]:
        """Each sample's own members, as stored."""
        found: list[list[Member]] = [[] for _ in places]
        for positions, _, index, rows in self.indexed(storage, places):
            for position, row in zip(positions.tolist(), rows.tolist(), strict=True):
                found[position] = index.members(row)
        return found

    def refresh(self, storage: Storage) -> bool:
        """Look for later versions, of the joined sets too. Says whether there are any new ones."""
        is_new = [join.table.refresh(storage) for join in self.joins]
        for snapshot in self.snapshots:
            snapshot.follow(storage)
        followed = [snapshot.newest for snapshot in self.snapshots]
        if followed == self._followed:
            return any(is_new)
        later = Table([shard.snapshot.newest.counterpart(shard) or shard for shard in self.shards])
        pairs = enumerate(zip(self.shards, later.shards, strict=True))
        touched = [n for n, (old, new) in pairs if new.record.removed != old.record.removed]
        taken = [np.zeros(0, np.int64)]
        for group in self.groups(touched):
            places = self.places(group)
            taken.append(places[is_taken_down(later.stored_status(storage, places))])
        self._later, self._taken_since, self._followed = later, np.concatenate(taken), followed
        return True

    @property
    def followed(self) -> list[Snapshot]:
        """The newest version that is known of each folder, with those of the joined sets."""
        return [snapshot for one in self.sets for snapshot in one._followed]

    @property
    def has_later_versions(self) -> bool:
        return any(one._later for one in self.sets)

    def taken_down(self, places: np.ndarray) -> np.ndarray | None:
        """Which of them a later version has taken down. None if it has taken none at all."""
        if not any(len(one._taken_since) for one in self.sets):
            return None
        found = are_among(places, self._taken_since)
        for join in self.joins:
            found |= are_among(join.places[places], join.table._taken_since)
        return found


def overlaid(
    sets: Sequence[Table], parts: Sequence[MemberRecords], turns: np.ndarray | None
) -> MemberRecords:
    """`parts` are the same samples in each of `sets`, as stored."""
    if turns is None:
        turns = np.zeros(len(parts[0].which), np.int64)
    counts = [one.manifest.variants for one in sets]
    return overlay(parts, [turns % count if count > 1 else None for count in counts])


def joined_column(storage: Storage, join: Join, places: np.ndarray, name: str) -> pa.ChunkedArray:
    """Null for the samples that the joined set lacks."""
    theirs = join.places[places].astype(np.int64)
    values = join.table.stored_column(storage, theirs[theirs >= 0], name)
    return values.take(pa.array(np.cumsum(theirs >= 0) - 1, mask=theirs < 0))


def revisions_in(digest: str, rows: np.ndarray) -> np.ndarray:
    """Of the members that were first written to these rows of the tar with that digest."""
    return mix(name_hash(digest), rows.astype(np.uint64))


def _shown(snapshot: Snapshot, number: int) -> Layout:
    variant = 0 if snapshot.manifest.variants > 1 else None
    return overlay_layouts((snapshot.manifest.layouts[number],), (variant,))[0]
