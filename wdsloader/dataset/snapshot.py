"""Shards as they were at one version, with their shapes, columns and removals."""

import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from wdsloader.dataset.entries import Entries, ShardEntries
from wdsloader.dataset.format.find_index import find_indexes, index_url
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.format.manifest import Manifest, ShardRecord
from wdsloader.dataset.format.shapes import Shapes, pack_block, unpack_blocks
from wdsloader.dataset.format.table_files import concatenate, read_column, read_ranges
from wdsloader.dataset.shards import shard_urls
from wdsloader.dataset.versions.history import newest_after
from wdsloader.errors import DataError
from wdsloader.plan.ordering import ranges
from wdsloader.storage import ByteRange, Storage, join, redact

LIVE, REMOVED, PURGED = 0, 1, 2  # a row's status
GROUP_SAMPLES = 2**18  # Tables are read and written for about this many samples at a time.
_PART_SAMPLES = 2**14  # So many samples' shapes fit in the processor's cache.
_WHOLE_INDEX_ROWS = 4096


@dataclass(frozen=True, eq=False)
class Home:
    """A manifest and its folder. Tars that have none get one in memory, with no folder."""

    folder: str
    manifest: Manifest

    @cached_property
    def columns(self) -> list[str]:
        return self.manifest.columns


class Shard(NamedTuple):
    home: Home
    record: ShardRecord
    url: str  # of the tar under its own name

    @property
    def name(self) -> str:
        """The same in every version that has this shard."""
        return self.url + self.record.digest

    @property
    def file(self) -> str:
        """Where its bytes are now."""
        return join(self.home.folder, self.record.staged) if self.record.staged else self.url

    @property
    def index_file(self) -> str:
        if self.home.manifest.detached:
            return index_url(join(self.home.folder, self.record.path))
        return index_url(self.file)


class Contents(NamedTuple):
    """A shard as tools see it: a row for each sample that its tar holds."""

    number: int
    url: str
    table: pa.Table  # `key` and columns
    removed: np.ndarray
    index: ShardIndex | None  # type: ignore[assignment]  # with this version's columns


class Snapshot:
    """Methods take shards by number, and give values for all their rows, end to end."""

    def __init__(self, shards: Sequence[Shard], blocks: dict[str, bytes] | None = None) -> None:
        self.shards, self.urls = list(shards), [shard.url for shard in shards]
        self.homes = list({shard.home: None for shard in shards})
        self.manifest = self.homes[0].manifest if self.homes else Manifest()
        records = [shard.record for shard in shards]
        if records != self.manifest.shards:
            self.manifest = self._merged()
        self.layouts = self.manifest.layouts
        self.layout_counts = [record.layout_counts for record in self.manifest.shards]
        self.samples = np.array([record.samples for record in records], np.int64)
        self.removed = np.array([record.removed for record in records], np.int64)
        self._blocks = {} if blocks is None else blocks  # of shards that have no shapes file
        self._moved: dict[int, Shard] = {}  # rewritten by a purge since this version
        self._newest: dict[Home, Home] = {}

    @classmethod
    def of(cls, folder: str, manifest: Manifest) -> "Snapshot":
        home, urls = Home(folder, manifest), shard_urls(folder, manifest)
        return cls([Shard(home, *pair) for pair in zip(manifest.shards, urls, strict=True)])

    def _merged(self) -> Manifest:
        merged = Manifest(
            leading=self.manifest.leading and self.manifest.leading._replace(path=None)
        )
        for home, record, _ in self.shards:
            counts = [
                [merged.number_layout(home.manifest.layouts[number]), count]
                for number, count in record.layout_counts
            ]
            merged.shards.append(record._replace(layout_counts=counts))
        merged.number, merged.source = self.manifest.number, self.manifest.source
        merged.lineage = self.manifest.lineage if len(self.homes) == 1 else ""
        merged.lineage = merged.lineage or merged.digest
        return merged

    @property
    def columns(self) -> list[str]:
        """The names of those in tables. Without tables, only the indexes know."""
        return list({name: None for home in self.homes for name in home.columns})

    def column_names(self, storage: Storage, number: int) -> list[str]:
        """`columns`, with those that only this shard's index has."""
        return list(
            dict.fromkeys([*self.columns, *next(self.indexes(storage, [number]))[1].columns])
        )

    def shape_files(self) -> list[object]:
        """Equal for two versions only if their samples have the same shapes."""
        places = ((home.manifest.segments, record.place) for home, record, _ in self.shards)
        return [place and segments[place[0]].shapes for segments, place in places]

    def groups(
        self, numbers: Sequence[int] | None = None, size: int = GROUP_SAMPLES
    ) -> Iterator[list[int]]:
        """The shards, in lists that are small enough to work on together."""
        chosen = np.arange(len(self.shards)) if numbers is None else np.array(numbers, np.int64)
        group = (np.cumsum(self.samples[chosen]) - self.samples[chosen]) // size
        for part in np.split(chosen, np.flatnonzero(np.diff(group)) + 1) if len(chosen) else ():
            yield part.tolist()

    def blocks(self, storage: Storage, numbers: Sequence[int]) -> list[bytes | memoryview]:
        wanted, urls = {}, {}
        for number in numbers:
            home, record, _ = self.shards[number]
            if record.place and self._key(number) not in self._blocks:
                segment, _, offset, length = record.place
                path, size = home.manifest.segments[segment].shapes
                if (home, path) not in urls:
                    urls[home, path] = join(home.folder, path)
                wanted[number] = ByteRange(urls[home, path], offset, length, size)
        try:
            found = dict(zip(wanted, read_ranges(storage, list(wanted.values())), strict=True))
        except DataError:
            if all(storage.stat(url) for url in urls.values()):
                raise
            found = {}  # The indexes say the same, more slowly.
        lacking = [n for n in numbers if n not in found and self._key(n) not in self._blocks]
        for number, index in self.indexes(storage, lacking):
            if not self._remember(number, index):
                raise DataError(f"{redact(self.urls[number])}: its shapes file is missing")
        return [found[n] if n in found else self._blocks[self._key(n)] for n in numbers]

    def _key(self, number: int) -> str:
        return self.shards[number].name

    def _remember(self, number: int, index: ShardIndex) -> bool:
        if len(index) == self.samples[number] and self._key(number) not in self._blocks:
            self._blocks[self._key(number)] = pack_block(index)
        return self._key(number) in self._blocks

    def shapes(self, storage: Storage, numbers: Sequence[int]) -> Shapes:
        return self._unpack(numbers, self.blocks(storage, numbers))

    def shapes_in_parts(
        self, storage: Storage, numbers: Sequence[int]
    ) -> Iterator[tuple[list[int], Shapes]]:
        """Read together, and unpacked a few shards at a time, which is faster."""
        blocks = dict(zip(numbers, self.blocks(storage, numbers), strict=True))
        for part in self.groups(numbers, _PART_SAMPLES):
            yield part, self._unpack(part, [blocks[number] for number in part])

    def _unpack(self, numbers: Sequence[int], blocks: Sequence[bytes | memoryview]) -> Shapes:
        try:
            return unpack_blocks(blocks, [self.layout_counts[n] for n in numbers], self.layouts)
        except (ValueError, IndexError, OSError, struct.error) as error:
            raise DataError(
                f"{redact(self.shards[numbers[0]].home.folder)}: the shapes file does not match "
                f"its samples ({error}). `wdsloader index` writes it again."
            ) from None

    def status(self, storage: Storage, numbers: Sequence[int]) -> np.ndarray:
        """`LIVE`, `REMOVED` or `PURGED` for each row."""
        if not self.removed[list(numbers)].any():
            return np.zeros(self.samples[list(numbers)].sum(), np.int8)
        return _status(storage, [self.shards[number] for number in numbers])

    def read_columns(
        self,
        storage: Storage,
        numbers: Sequence[int],
        names: Sequence[str] | None,
        indexes: Mapping[int, ShardIndex] | None = None,
    ) -> dict[str, pa.ChunkedArray]:
        """Those of `names`, or of all, that any shard has. `key` is a column too."""
        shards, known = [self.shards[n] for n in numbers], {"key", *self.columns}
        # The indexes hold what the tables don't: in format 1, or if a user has edited them.
        untold = not known.issuperset(names or ())
        opened = [n for n in numbers if untold or not self.shards[n].record.place]
        opened = opened if names is None or names else []
        own = {n: indexes[n].table for n in opened if indexes and n in indexes}
        for number, index in self.indexes(storage, [n for n in opened if n not in own]):
            own[number] = index.table.select(["key", *index.columns])
            self._remember(number, index)
        own = {n: table for n, table in own.items() if len(table) == self.samples[n]}
        known |= {name for table in own.values() for name in table.column_names}
        if names is None:
            others = (name for table in own.values() for name in table.column_names)
            names = list(dict.fromkeys(["key", *self.columns, *others]))
        found = {}
        for name in known.difference(("layout", "members")).intersection(names):
            parts = []
            for (home, segment), run in itertools.groupby(numbers, self._segment):
                if segment is not None and (name == "key" or name in home.columns):
                    parts.append(_read_run(storage, [self.shards[n] for n in run], name))
                    continue
                for number in run:
                    has_it = number in own and name in own[number].column_names
                    parts.append(own[number][name] if has_it else pa.nulls(self.samples[number]))
            found[name] = concatenate(name, parts) if shards else pa.chunked_array([], pa.null())
        return {name: found[name] for name in names if name in found}

    def _segment(self, number: int) -> tuple[Home, int | None]:
        return _segment_of(self.shards[number])

    def indexes(self, storage: Storage, numbers: Sequence[int]) -> Iterator[tuple[int, ShardIndex]]:
        """Each shard's index, in any order, checked against the manifest."""
        left = dict.fromkeys(numbers)
        while left:
            wanted = list(left)
            shards = [self.present(number) for number in wanted]
            files = [shard.index_file for shard in shards]
            try:
                for position, index in find_indexes(storage, [s.file for s in shards], files):
                    _check_index(shards[position], index)
                    del left[wanted[position]]
                    yield wanted[position], index
            except DataError:
                self.follow_purges(storage)
                if shards == [self.present(number) for number in wanted]:
                    raise

    def present(self, number: int) -> Shard:
        """The shard as it is stored now."""
        return self._moved.get(number) or self.shards[number]

    def was_purged(self, number: int) -> bool:
        return bool(self.present(number).record.purged)

    def follow_purges(self, storage: Storage) -> None:
        """A purge is the one change that old versions feel: learn where their samples are now."""
        for home in self.homes:
            last = self._newest.get(home, home)
            try:
                manifest = (
                    newest_after(storage, home.folder, last.manifest) if home.folder else None
                )
            except DataError:  # The fault that brought us here is the one to report.
                continue
            if manifest is None or manifest is last.manifest:
                continue
            newest = Home(home.folder, manifest)
            purged = {record.identity: record for record in manifest.shards if record.purged}
            for number, (own, record, url) in enumerate(self.shards):
                if own is home and record.identity in purged:
                    self._moved[number] = Shard(newest, purged[record.identity], url)
                    storage.forget(url)
            self._newest[home] = newest

    def entries(
        self, storage: Storage, wanted: Mapping[int, np.ndarray], columns: Sequence[str]
    ) -> Iterator[tuple[int, Entries]]:
        """What it takes to read these rows of these shards, in any order of shards."""
        for number, index in self.indexes(storage, list(wanted)):
            rows, shard = wanted[number], self.present(number)
            found = self.read_columns(storage, [number], columns, {number: index})
            values = {name: column.take(rows) for name, column in found.items()}
            if shard.record.purged:
                kept = _status(storage, [shard]) != PURGED
                if kept.sum() != len(index):  # A purge has come between.
                    yield from self.entries(storage, {number: rows}, columns)
                    continue
                rows = np.where(kept, np.cumsum(kept) - 1, -1)[rows]
            if len(index) > _WHOLE_INDEX_ROWS:
                index = index.take(np.where(rows < 0, max(rows.max(), 0), rows))
                rows = np.where(rows < 0, -1, np.arange(len(rows)))
            yield number, ShardEntries(shard.file, shard.url, index, rows, values)

    def contents(
        self,
        storage: Storage,
        columns: Sequence[str] | None = None,
        numbers: Sequence[int] | None = None,
        *,
        with_index: bool = False,
    ) -> Iterator[Contents]:
        """The shards in order, with all columns or those named. Opening indexes is much slower."""
        for group in self.groups(numbers):
            indexes = dict(self.indexes(storage, group)) if with_index else {}
            names = None if columns is None else ["key", *columns]
            table = pa.table(self.read_columns(storage, group, names, indexes))
            status, start = self.status(storage, group), 0
            for number in group:
                rows = slice(start, start := start + int(self.samples[number]))
                own, removed, shard = table[rows], status[rows] != LIVE, self.present(number)
                if shard.record.purged:
                    kept = _status(storage, [shard]) != PURGED
                    own, removed = own.filter(kept), removed[kept]
                if (index := indexes.pop(number, None)) is not None:
                    index = index.with_columns({n: own[n] for n in own.column_names[1:]})
                yield Contents(number, shard.file, own, removed, index)


def _check_index(shard: Shard, index: ShardIndex) -> None:
    record, layouts = shard.record, shard.home.manifest.layouts
    is_described_anew = index.first_digest or record.purged
    is_listed = is_described_anew or index.layouts == [layouts[n] for n, _ in record.layout_counts]
    if index.digest != (record.purged_digest or record.digest) or not is_listed:
        raise DataError(
            f"{redact(shard.url)}: the shard has changed since its manifest was written or the "
            "loader was made. If that is intended, run `wdsloader index` on its folder."
        )


def _segment_of(shard: Shard) -> tuple[Home, int | None]:
    return shard.home, shard.record.place[0] if shard.record.place else None


def _status(storage: Storage, shards: Sequence[Shard]) -> np.ndarray:
    runs = [
        _read_run(storage, list(run), None) for _, run in itertools.groupby(shards, _segment_of)
    ]
    return np.concatenate(
        [np.zeros(len(run), np.int8) if run.null_count else run.to_numpy() for run in runs]
    ).astype(np.int8)


def _read_run(storage: Storage, shards: Sequence[Shard], name: str | None) -> Any:
    """A column, or with no name the status, of shards of one segment."""
    home, number = _segment_of(shards[0])
    lengths = np.array([shard.record.samples for shard in shards])
    file = segment = None
    if number is not None:
        segment = home.manifest.segments[number]
        file = (
            segment.status if name is None else {**segment.columns, "key": segment.keys}.get(name)
        )
    if segment is None or file is None:
        return pa.nulls(lengths.sum())
    starts = np.array([(shard.record.place or ())[1] for shard in shards])
    first, last = int(starts.min()), int((starts + lengths).max())
    values = read_column(storage, home.folder, file, segment.rows, first, last)
    is_whole = (starts[1:] == (starts + lengths)[:-1]).all()
    return values if is_whole else values.take(ranges(starts - first, lengths))
