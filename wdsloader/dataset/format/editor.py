"""Makes the tables of a set's next version from those of the last, a few segments at a time."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from wdsloader.basics.ragged import grouped
from wdsloader.dataset.format.columns import IN_OWN_TAR, KEY_HASH, LIVE, LOCATION, STATUS
from wdsloader.dataset.format.hashes import name_hashes
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.format.manifest import Manifest, Segment, ShardRecord, StoredFile
from wdsloader.dataset.format.member_records import MemberRecords, assemble
from wdsloader.dataset.format.own_folder import TABLES
from wdsloader.dataset.format.shapes import (
    EXTENT,
    ShapesBlock,
    extents_of,
    pack_block,
    same_block,
    unpack_blocks,
)
from wdsloader.dataset.format.table_files import (
    SEGMENT_ROWS,
    Values,
    column_bytes,
    concatenate,
    read_column,
    read_shapes,
)
from wdsloader.errors import DataError
from wdsloader.fields.field import Layout
from wdsloader.storage import Storage, join, redact

# The columns that are edited as NumPy arrays, and what they hold where a segment lacks them.
DEFAULTS: dict[str, np.generic] = {STATUS: np.int8(LIVE), LOCATION: np.int64(IN_OWN_TAR)}
_OPEN_SEGMENTS = 8
_NO_FILE = StoredFile("", 0)


class NewShard(NamedTuple):
    """What the tables take from an index."""

    record: ShardRecord
    block: ShapesBlock
    columns: dict[str, Values]

    @classmethod
    def of(
        cls, path: str, index: ShardIndex, sha256: str | None = None, rows: np.ndarray | None = None
    ) -> "NewShard":
        """`rows` are those of the index that become the shard's, if not all do."""
        record = ShardRecord(path, len(index), index.tar.size, index.digest, (), sha256)
        if rows is not None and len(rows) < len(index):
            record = record._replace(samples=len(rows), held=len(index))
            index = index.take(rows)
        columns = {name: index.table[name] for name in ("key", *index.columns)}
        return cls(record, pack_block(extents_of(index)), columns)


@dataclass
class _SegmentEdits:
    """What is not yet written of one segment."""

    # Rows and their values, of which the later win.
    columns: dict[str, list[tuple[np.ndarray, Values]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    numbers: dict[str, np.ndarray] = field(default_factory=dict)  # whole columns of `DEFAULTS`
    blocks: dict[int, bytes] = field(default_factory=dict)  # by shard
    stored_blocks: bytes | None = None


class TableEditor:
    """Edits a copy of `manifest`. Rows are named by their places.

    Files are written into `folder` under the next version's number, so no later version can name a
    file that a clean-up has deleted. With `in_memory` they go into the manifest instead.
    """

    def __init__(
        self, storage: Storage, folder: str, manifest: Manifest, *, in_memory: bool = False
    ) -> None:
        self._storage, self._folder, self._in_memory = storage, folder, in_memory
        self._version = manifest.number + 1
        self.manifest = replace(
            manifest,
            shards=list(manifest.shards),
            layouts=list(manifest.layouts),
            segments=list(manifest.segments),
            in_memory=dict(manifest.in_memory),
        )
        self.written_columns: set[str] = set()
        self._layout_numbers = {layout: n for n, layout in enumerate(manifest.layouts)}
        self._starts = array("q", np.cumsum([0, *(one.samples for one in manifest.shards)]))
        self._changes: dict[int, _SegmentEdits] = {}  # by segment
        self._growing: int | None = None  # the segment that takes new shards
        self._types: dict[str, pa.DataType] = {}  # of its columns

    def places(self, number: int) -> np.ndarray:
        return np.arange(self._starts[number], self._starts[number + 1])

    def by_shard(self, places: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each shard that has any: its number, their positions in `places`, and their rows."""
        if len(places) and not 0 <= places.min() <= places.max() < self._starts[-1]:
            raise IndexError("the set has no such place")
        shards = np.searchsorted(np.frombuffer(self._starts, np.int64), places, "right") - 1
        for number, positions in grouped(shards):
            yield number, positions, places[positions] - self._starts[number]

    def append(self, shard: NewShard) -> np.ndarray:
        """Gives the places of its rows."""
        segments, records = self.manifest.segments, self.manifest.shards
        types = {name: values.type for name, values in shard.columns.items()}
        fits = all(self._types.get(name, own) == own for name, own in types.items())
        if self._growing is None or not fits or segments[self._growing].rows >= SEGMENT_ROWS:
            self._growing, self._types = len(segments), {}
            segments.append(Segment(0, _NO_FILE, {}, ()))
        self._types |= types
        number, start, count = self._growing, segments[self._growing].rows, shard.record.samples
        changes = self._open(number)
        segments[number] = segments[number]._replace(rows=start + count)
        records.append(shard.record._replace(tables=[number, start, 0, 0]))
        self._starts.append(self._starts[-1] + count)
        self._set_block(len(records) - 1, shard.block)
        for name, values in shard.columns.items():
            changes.columns[name].append((np.arange(start, start + count), values))
        return self.places(len(records) - 1)

    def set_column(self, places: np.ndarray, name: str, values: Values) -> None:
        for segment, positions, rows in self._by_segment(places):
            own = values if len(positions) == len(values) else values.take(positions)
            self._open(segment).columns[name].append((rows, own))

    def clear_column(self, places: np.ndarray, name: str) -> None:
        for segment, _, rows in self._by_segment(places):
            changes = self._open(segment)
            if name in changes.columns or name in self.manifest.segments[segment].columns:
                changes.columns[name].append((rows, pa.nulls(len(rows))))

    def numbers(self, places: np.ndarray, name: str) -> np.ndarray:
        """The present values of a column of `DEFAULTS`."""
        found = np.empty(len(places), DEFAULTS[name].dtype)
        for segment, positions, rows in self._by_segment(places):
            found[positions] = self._whole_numbers(segment, name)[rows]
        return found

    def set_numbers(self, places: np.ndarray, name: str, values: np.ndarray | int) -> None:
        every = np.broadcast_to(values, len(places))
        for segment, positions, rows in self._by_segment(places):
            self._whole_numbers(segment, name)[rows] = every[positions]

    def set_extents(self, places: np.ndarray, members: MemberRecords) -> None:
        for number, positions, rows in self.by_shard(places):
            record = self.manifest.shards[number]
            parts = [(rows, members.take(positions))]
            stored = self._block(number)
            try:
                old = unpack_blocks([stored], [record.layout_counts], self.manifest.layouts)
                parts.insert(0, (np.arange(record.samples), old))
            except ValueError:
                stored = b""
                if len(rows) < record.samples - record.purged - record.dropped:
                    raise self._damaged_shapes() from None
            block = pack_block(assemble(record.samples, parts, EXTENT))
            is_same = list(map(list, record.layout_counts)) == self._numbered(block.layout_counts)
            if not (is_same and same_block(stored, block.data)):
                self._set_block(number, block)

    def _block(self, number: int) -> bytes:
        """Empty if the shapes file is lost."""
        segment, _, offset, length = self.manifest.shards[number].tables
        changes = self._open(segment)
        file = self.manifest.segments[segment].shapes
        if number in changes.blocks:
            return changes.blocks[number]
        if changes.stored_blocks is None:
            changes.stored_blocks = b""
            if file.path in self.manifest.in_memory or self._storage.stat(self._url(file)):
                changes.stored_blocks = read_shapes(
                    self._storage, self._folder, self.manifest, file
                )
        return changes.stored_blocks[offset : offset + length]

    def _damaged_shapes(self) -> DataError:
        return DataError(
            f"{redact(self._folder)}: a shapes file is missing or damaged. Run `wdsloader index`."
        )

    def _set_block(self, number: int, block: ShapesBlock) -> None:
        record = self.manifest.shards[number]
        self.manifest.shards[number] = record._replace(
            layout_counts=self._numbered(block.layout_counts)
        )
        self._open(record.segment).blocks[number] = block.data
        segment = self.manifest.segments[record.segment]
        if segment.uneven is not None:
            uneven = sorted(block.uneven.union(segment.uneven))
            self.manifest.segments[record.segment] = segment._replace(uneven=uneven)

    def _numbered(self, counts: dict[Layout, int]) -> list[list[int]]:
        for layout in counts:
            if layout not in self._layout_numbers:
                self._layout_numbers[layout] = len(self.manifest.layouts)
                self.manifest.layouts.append(layout)
        return [[self._layout_numbers[layout], count] for layout, count in counts.items()]

    def _by_segment(self, places: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        segments, rows = np.empty((2, len(places)), np.int64)
        for number, positions, own in self.by_shard(places):
            record = self.manifest.shards[number]
            segments[positions] = record.segment
            rows[positions] = record.first_row + own
        for segment, positions in grouped(segments):
            yield segment, positions, rows[positions]

    def _open(self, segment: int) -> _SegmentEdits:
        if segment not in self._changes:
            if len(self._changes) >= _OPEN_SEGMENTS:
                self._write(next(one for one in self._changes if one != self._growing))
            self._changes[segment] = _SegmentEdits()
        return self._changes[segment]

    def _whole_numbers(self, segment: int, name: str) -> np.ndarray:
        numbers = self._open(segment).numbers
        rows = self.manifest.segments[segment].rows
        if name not in numbers:
            numbers[name] = self._stored_numbers(segment, name)
        if (added := rows - len(numbers[name])) > 0:
            numbers[name] = np.append(numbers[name], np.full(added, DEFAULTS[name]))
        return numbers[name]

    def _stored_numbers(self, segment: int, name: str) -> np.ndarray:
        return numbers_of(self._stored(segment, name), DEFAULTS[name]).copy()

    def _stored(self, segment: int, name: str) -> pa.ChunkedArray:
        own = self.manifest.segments[segment]
        return read_column(self._storage, self._folder, self.manifest, own, name)

    def add_key_hashes(self, segment: int) -> None:
        """A segment that lacks them gets them, from the keys that it has before any change."""
        own = self.manifest.segments[segment]
        if "key" in own.columns and KEY_HASH not in own.columns:
            hashes = pa.array(name_hashes(self._stored(segment, "key")))
            self._open(segment).columns[KEY_HASH].insert(0, (np.arange(own.rows), hashes))

    def finish(self) -> Manifest:
        while self._changes:
            self._write(next(iter(self._changes)))
        self._growing = None
        return self.manifest

    def _write(self, number: int) -> None:
        changes, segment = self._changes[number], self.manifest.segments[number]
        if "key" in changes.columns and not self._in_memory:
            self.add_key_hashes(number)
        files = dict(segment.columns)
        for name, edits in changes.columns.items():
            old = self._stored(number, name)
            new = _edited(name, old, edits)
            if name not in files or not _are_equal(new, old):
                files[name] = self._write_column(number, name, new)
        for name in changes.numbers:
            numbers = self._whole_numbers(number, name)
            if not np.array_equal(numbers, self._stored_numbers(number, name)):
                files[name] = self._write_column(number, name, pa.array(numbers))
        shapes = self._write_blocks(number) if changes.blocks else segment.shapes
        self.manifest.segments[number] = segment._replace(shapes=shapes, columns=files)
        del self._changes[number]

    def _write_blocks(self, segment: int) -> StoredFile:
        records, blocks, offset = self.manifest.shards, [], 0
        for number in [n for n, record in enumerate(records) if record.segment == segment]:
            if not (block := self._block(number)):
                raise self._damaged_shapes()
            tables = [segment, records[number].first_row, offset, len(block)]
            records[number] = records[number]._replace(tables=tables)
            blocks.append(block)
            offset += len(block)
        return self._write_file(f"{segment}", "bin", b"".join(blocks))

    def _write_column(self, segment: int, name: str, values: Values) -> StoredFile:
        self.written_columns.add(name)
        file = self._write_file(f"{segment} {name}", "parquet", column_bytes(values))
        type_name = "null" if values.null_count == len(values) else str(values.type)
        return file._replace(type=type_name)

    def _write_file(self, label: str, extension: str, data: bytes) -> StoredFile:
        """Named by its content too, so that tools that race for one version never collide."""
        digest = hashlib.blake2b(label.encode() + b"\0" + data, digest_size=12).hexdigest()
        file = StoredFile(f"{TABLES}/{self._version:06d}-{digest}.{extension}", len(data))
        if self._in_memory:
            self.manifest.in_memory[file.path] = data
        elif not self._storage.create_file(self._url(file), data):  # It is damaged.
            self._storage.write_file(self._url(file), data)
        return file

    def store_files_in_memory(self) -> None:
        """After `finish`: write the files that a conversion made, and that are still in use."""

        def stored(file: StoredFile) -> StoredFile:
            if file.path not in self.manifest.in_memory:
                return file
            data = self.manifest.in_memory[file.path]
            extension = file.path.rpartition(".")[2]
            return self._write_file(file.path, extension, data)._replace(type=file.type)

        for number, segment in enumerate(self.manifest.segments):
            columns = {name: stored(file) for name, file in segment.columns.items()}
            self.manifest.segments[number] = segment._replace(
                shapes=stored(segment.shapes), columns=columns
            )
        self.manifest.in_memory = {}

    def _url(self, file: StoredFile) -> str:
        return join(self._folder, file.path)


def numbers_of(values: Values, default: np.generic) -> np.ndarray:
    """A column of whole numbers, with `default` for null. It may be read-only."""
    if values.null_count == len(values):
        return np.full(len(values), default)
    if values.null_count:
        values = values.fill_null(pa.scalar(default.item(), values.type))
    return np.asarray(values).astype(default.dtype, copy=False)


def _edited(name: str, old: Values, edits: list[tuple[np.ndarray, Values]]) -> pa.ChunkedArray:
    """Only values that stay are put together, so a column that is set whole may change its type."""
    every = np.arange(len(old))
    if np.array_equal(np.concatenate([rows for rows, _ in edits]), every):
        return concatenate(name, [values for _, values in edits])
    edits = [(every, old), *edits]
    writer = np.empty(len(old), np.int64)
    for number, (rows, _) in enumerate(edits):
        writer[rows] = number
    parts = []
    order = np.empty(len(old), np.int64)
    count = 0
    for number, (rows, values) in enumerate(edits):
        staying = np.flatnonzero(writer[rows] == number)
        parts.append(values.take(staying))
        order[rows[staying]] = count + np.arange(len(staying))
        count += len(staying)
    return concatenate(name, parts).take(order)


def _are_equal(one: pa.ChunkedArray, other: pa.ChunkedArray) -> bool:
    if one.null_count == other.null_count == len(one):
        return True
    if one.type == other.type and pa.types.is_floating(one.type):  # For Arrow, NaN is not NaN.
        same_nulls = one.is_null().equals(other.is_null())
        return same_nulls and np.array_equal(one.to_numpy(), other.to_numpy(), equal_nan=True)
    return one.equals(other)
