"""A tar's index, and its stored form: `NAME.tar.index.parquet`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from wdsloader.dataset.format.hashes import content_hashes
from wdsloader.dataset.format.parquet import (
    DAMAGE,
    check_unpacked_size,
    open_parquet,
    read_table,
    to_parquet,
)
from wdsloader.dataset.format.tar import BLOCK
from wdsloader.errors import DataError
from wdsloader.fields.field import Layout, Slot
from wdsloader.legacy.array_axes import first_axes_as_recorded
from wdsloader.legacy.indexes import convert_index, is_old_digest, old_digest
from wdsloader.limits import MAX_UNPACKED_INDEX
from wdsloader.media.members import Member

INDEX_SUFFIX = ".index.parquet"
FORMAT = 3  # of indexes, manifests and tables
OWN_COLUMNS = ("key", "layout", "members")

# An array's dtype is stored as its position here, so new ones go at the end.
DTYPES = (
    "", "float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint64",
    "uint32", "uint16", "uint8", "bool",
)  # fmt: skip
_DTYPE_NUMBERS = {name: number for number, name in enumerate(DTYPES)}
_NUMBERS = np.dtype(
    [
        ("offset", "i8"), ("length", "i8"), ("check", "u4"), ("height", "i4"), ("width", "i4"),
        ("frames", "i4"), ("fps", "f8"), ("seconds", "f8"), ("dtype", "u1"), ("start", "i8"),
        ("checksum", "u8"), ("finite", "?"),
    ]
)  # fmt: skip
_MEMBER_TYPES = {name: pa.from_numpy_dtype(_NUMBERS[name]) for name in _NUMBERS.names or ()} | {
    "suffix": pa.string(),
    "kind": pa.string(),
    "fault": pa.string(),
    "shape": pa.list_(pa.int64()),
    "packets": pa.binary(),
}
_MEMBER_FIELDS = [pa.field(name, _MEMBER_TYPES[name]) for name in Member._fields]
_NO_CHECKSUMS = "0" * 16


class NewerFormat(DataError):
    """A file that a later release wrote. No tool may replace it."""

    @classmethod
    def of(cls, name: str, what: str, found: object) -> "NewerFormat":
        return cls(
            f"{name}: the {what} has format version {found}, and this release reads up to "
            f"{FORMAT}. Upgrade wdsloader."
        )


class DamagedIndex(DataError):
    """One that can't be understood. `index` writes it again."""


def parse_layouts(stored: Sequence[Sequence[Sequence[Any]]]) -> list[Layout]:
    return [tuple(Slot(str(s), str(k), bool(u)) for s, k, u in layout) for layout in stored]


def header_part(digest: str) -> str:
    """A digest has 16 digits for the tar's headers, and then 16 for its members' checksums."""
    return digest[:16]


def digest_has_checksums(digest: str) -> bool:
    return bool(digest[16:].strip("0"))


class TarFacts(NamedTuple):
    """What ties an index to one tar: its stored size and a checksum of its first and last bytes."""

    size: int
    edges: int
    packed: bool  # compressed: offsets are into the unpacked stream


class ShardIndex:
    """A row for each sample of one tar: its key, its members and the columns it was written with.

    The members of all rows stand end to end in `numbers`; those of a row begin at `starts[row]`,
    in the order of its layout. `digest` names the tar in manifests. It is fixed when the tar is
    first indexed, and an index that describes the same tar anew is given the old one.
    """

    def __init__(
        self,
        table: pa.Table,
        layouts: list[Layout],
        tar: TarFacts,
        digest: str | None = None,
        format: int = FORMAT,
    ) -> None:
        self.table, self.layouts, self.tar, self.format = table, layouts, tar, format
        self.layout_ids: np.ndarray = table["layout"].to_numpy()
        # A large index comes in chunks, and joining them would double its memory.
        lists = table["members"].chunks or [table["members"].combine_chunks()]
        lengths = [np.diff(chunk.offsets.to_numpy()) for chunk in lists]
        self.starts: np.ndarray = np.concatenate([[0], *lengths]).cumsum()
        self._members = [chunk.values for chunk in lists]  # `flatten` would import pyarrow.compute
        self.numbers = np.empty(sum(map(len, self._members)), _NUMBERS)
        for name in _NUMBERS.names or ():
            self.numbers[name] = self._field(name).to_numpy()
        self.faults, self.packets = self._field("fault"), self._field("packets")
        self.keys = table["key"].combine_chunks()
        self.digest = digest or self.header_digest() + self._checksum_digest()

    def _field(self, name: str) -> pa.ChunkedArray:
        return pa.chunked_array([chunk.field(name) for chunk in self._members])

    @classmethod
    def from_samples(
        cls, samples: Sequence[tuple[str, Sequence[Member]]], tar: TarFacts
    ) -> "ShardIndex":
        ids: dict[tuple[tuple[str, str, bool], ...], int] = {}
        flat: list[Member] = []
        starts, layout_ids = [0], []
        for _, members in samples:
            ordered = sorted(members)
            layout = tuple([(m.suffix, m.kind, m.fault is None) for m in ordered])
            layout_ids.append(ids.setdefault(layout, len(ids)))
            flat += ordered
            starts.append(len(flat))
        values = dict(zip(Member._fields, zip(*flat, strict=True), strict=False))
        values["dtype"] = tuple([_DTYPE_NUMBERS[name] for name in values.get("dtype", ())])
        arrays = [pa.array(values.get(field.name, ()), field.type) for field in _MEMBER_FIELDS]
        structs = pa.StructArray.from_arrays(arrays, fields=_MEMBER_FIELDS)
        table = pa.table(
            {
                "key": pa.array([key for key, _ in samples], pa.string()),
                "layout": pa.array(layout_ids, pa.int32()),
                "members": pa.ListArray.from_arrays(pa.array(starts, pa.int32()), structs),
            }
        )
        return cls(table, parse_layouts(list(ids)), tar)

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> "ShardIndex":
        try:
            file = open_parquet(data)
            header = json.loads(file.schema_arrow.metadata[b"wdsloader"])
            if header["version"] > FORMAT:
                raise NewerFormat.of(name, "index", header["version"])
            floor, ratio = MAX_UNPACKED_INDEX
            check_unpacked_size(data, file, floor + ratio * len(data))
            table = read_table(data, file)
            if header["version"] < FORMAT:
                table, header = convert_index(table, header, _MEMBER_FIELDS)
            tar = TarFacts(header["size"], header["edges"], header["packed"])
            layouts = parse_layouts(header["layouts"])
            index = cls(table, layouts, tar, header["digest"], header["version"])
            index._check_consistency()
        except DataError:
            raise
        except DAMAGE as error:
            raise DamagedIndex(
                f"{name}: the index is damaged ({error}). Write it again with `wdsloader index`."
            ) from None
        return index

    def _check_consistency(self) -> None:
        widths = np.array([len(layout) for layout in self.layouts], int)
        if (self.layout_ids < 0).any() or (widths[self.layout_ids] != np.diff(self.starts)).any():
            raise ValueError("its rows don't match their layouts")
        offsets, lengths = self.numbers["offset"], self.numbers["length"]
        past_end = not self.tar.packed and (lengths > self.tar.size - offsets).any()
        if past_end or (offsets < BLOCK).any() or (lengths < 0).any():
            raise ValueError("a member lies outside the tar")
        if (self.numbers["dtype"] >= len(DTYPES)).any():
            raise ValueError("an array has an unknown dtype")

    def to_bytes(self) -> bytes:
        header = {
            "version": FORMAT,
            **self.tar._asdict(),
            "digest": self.digest,
            "layouts": self.layouts,
        }
        return to_parquet(self.table.replace_schema_metadata({"wdsloader": json.dumps(header)}))

    def __len__(self) -> int:
        return len(self.layout_ids)

    def header_digest(self) -> str:
        """The first half of a new digest: of what the tar's headers and its two ends tell."""
        digest = xxhash.xxh3_64(repr(tuple(self.tar)).encode())
        digest.update(self._of_files("offset"))
        digest.update(self._of_files("check"))
        return digest.hexdigest()

    def _checksum_digest(self) -> str:
        if not self.has_checksums:
            return _NO_CHECKSUMS
        return xxhash.xxh3_64_hexdigest(self._of_files("checksum"))

    def _of_files(self, name: str) -> bytes:
        """A number for each file of the tar, however many arrays are listed inside it."""
        firsts = np.unique(self.numbers["offset"], return_index=True)[1]
        return self.numbers[name][firsts].astype("<u8").tobytes()

    @property
    def has_checksums(self) -> bool:
        return bool(self.numbers["checksum"].all())

    def content_hashes(self) -> np.ndarray:
        """Each sample's, or 0 without checksums."""
        hashes = np.zeros(len(self), np.uint64)
        if not self.has_checksums:
            return hashes
        for number, layout in enumerate(self.layouts):
            rows = np.flatnonzero(self.layout_ids == number)
            checksums = self.numbers["checksum"][self.starts[rows, None] + np.arange(len(layout))]
            hashes[rows] = content_hashes([slot.suffix for slot in layout], checksums)
        return hashes

    @property
    def columns(self) -> list[str]:
        """The names of the columns that the tar was written with."""
        return [name for name in self.table.column_names if name not in OWN_COLUMNS]

    def with_columns(self, columns: Mapping[str, pa.Array | pa.ChunkedArray]) -> "ShardIndex":
        """A copy with these columns, one value a sample, added or replaced."""
        if reserved := sorted(set(columns) & set(OWN_COLUMNS)):
            raise ValueError(f"the column names {', '.join(reserved)} are reserved by the index")
        kept = {name: self.table[name] for name in self.table.column_names}
        return self._with_table(pa.table(kept | dict(columns)))

    def without_columns(self) -> "ShardIndex":
        return self._with_table(self.table.select(OWN_COLUMNS))

    def take(self, rows: np.ndarray) -> "ShardIndex":
        """A copy with only these rows, for reading them."""
        first = rows.min(initial=len(self))  # `take` joins the chunks that it is given
        return self._with_table(self.table[first : rows.max(initial=0) + 1].take(rows - first))

    def _with_table(self, table: pa.Table) -> "ShardIndex":
        return ShardIndex(table, self.layouts, self.tar, self.digest, self.format)

    def is_of_tar(self, digest: str) -> bool:
        """Whether it describes the tar of that digest. It may have been made again since."""
        if self.digest == digest:
            return True
        if is_old_digest(digest):
            return old_digest(self.table, self.layouts) == digest
        if self.has_checksums and digest_has_checksums(digest):
            return digest == self.header_digest() + self._checksum_digest()
        return header_part(digest) == self.header_digest()

    def has_same_files(self, other: "ShardIndex") -> bool:
        """Whether both index the same tar, however they describe its members."""
        if self.header_digest() != other.header_digest() or not self.keys.equals(other.keys):
            return False
        if self.has_checksums and other.has_checksums:
            return self._checksum_digest() == other._checksum_digest()
        return True

    def shows_damage(self, earlier: "ShardIndex") -> bool:
        """Whether members have other bytes than they had, under the very same headers."""
        if not (self.has_checksums and earlier.has_checksums):
            return False
        same_headers = all(self._of_files(n) == earlier._of_files(n) for n in ("offset", "check"))
        return same_headers and self._checksum_digest() != earlier._checksum_digest()

    def key(self, row: int) -> str:
        return self.keys[row].as_py()

    def members(self, row: int) -> list[Member]:
        """A sample's members, in the order of its layout."""
        start = self.starts.item(row)
        layout = self.layouts[self.layout_ids.item(row)]
        members = []
        for at, slot in enumerate(layout, start):
            *place_and_extent, dtype, numbers_start, checksum, finite = self.numbers.item(at)
            offset, length, check, *extent = place_and_extent
            fault = None if slot.usable else self.faults[at].as_py()
            shape = self.shape(at) if slot.kind == "array" else ()
            packets = self.packets[at].as_py() if slot.kind == "video" else None
            file = slot.suffix, offset, length, check, slot.kind, *extent, fault
            array = shape, DTYPES[dtype], numbers_start
            members.append(Member._make((*file, *array, checksum, finite, packets)))
        return members

    def shape(self, at: int) -> tuple[int, ...]:
        """Of the array that is member number `at`."""
        starts, axes = self.axes
        return tuple(axes[starts.item(at) : starts.item(at + 1)].tolist())

    @cached_property
    def axes(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each member's shape starts among the axes of all, and those axes."""
        shapes = self._field("shape").combine_chunks()
        return shapes.offsets.to_numpy(), shapes.values.to_numpy()

    def first_axes(self) -> np.ndarray:
        """The length of each member's first axis: 0 unless an array, and -1 if never recorded.

        An encoder's batch axis doesn't count: (1, L, D) is delivered as (L, D), and ids as (L,).
        """
        starts, axes = self.axes
        ndim = np.diff(starts)
        axes = np.append(axes, [0, 0])
        first = np.where(ndim > 0, axes[starts[:-1]], 0)
        are_ids = (ndim == 2) & (self.numbers["dtype"] >= DTYPES.index("int64"))
        has_batch_axis = (first == 1) & ((ndim == 3) | are_ids)
        lengths = np.where(has_batch_axis, axes[starts[:-1] + 1], first)
        return first_axes_as_recorded(self.format, self._field("shape"), first, lengths)


def member_faults(index: ShardIndex) -> Iterator[tuple[str, str, str]]:
    """The key, suffix and cause of each member that could not be indexed."""
    faulty = [not all(slot.usable for slot in layout) for layout in index.layouts]
    if not any(faulty):
        return
    for row in np.flatnonzero(np.array(faulty)[index.layout_ids]).tolist():
        for member in index.members(row):
            if member.fault:
                yield index.key(row), member.suffix, member.fault
