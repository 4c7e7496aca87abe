"""A shard's index, and its stored form: `NAME.tar.index.parquet`."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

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
from wdsloader.limits import MAX_UNPACKED_INDEX
from wdsloader.media.members import Member, as_first_indexed

INDEX_SUFFIX = ".index.parquet"
# Format 2 only adds to an index, so a job of the first release can go on reading it. `version`
# is what a reader must know, and `revision` what the writer knew.
INDEX_VERSION, INDEX_REVISION = 1, 2
OWN_COLUMNS = ("key", "layout", "members")

_NUMBERS = np.dtype(
    [
        ("offset", "i8"), ("length", "i8"), ("check", "u4"), ("height", "i4"), ("width", "i4"),
        ("frames", "i4"), ("fps", "f8"), ("seconds", "f8"),
    ]
)  # fmt: skip
_OTHERS = {"shape": pa.list_(pa.int64()), "packets": pa.binary()}
_MEMBER_FIELDS = [
    pa.field(name, pa.from_numpy_dtype(_NUMBERS[name]))
    if name in (_NUMBERS.names or ())
    else pa.field(name, _OTHERS.get(name, pa.string()))
    for name in Member._fields
]


class NewerFormat(DataError):
    """A file that a later release wrote. No tool may replace it."""

    @classmethod
    def of(cls, name: str, what: str, found: object, known: int) -> "NewerFormat":
        return cls(
            f"{name}: the {what} has format version {found}, and this release reads up to "
            f"{known}. Upgrade wdsloader."
        )


def parse_layouts(stored: Sequence[Sequence[Sequence[Any]]]) -> list[Layout]:
    return [tuple(Slot(str(s), str(k), bool(u)) for s, k, u in layout) for layout in stored]


class TarFacts(NamedTuple):
    """What ties an index to one tar: its stored size and a checksum of its first and last bytes."""

    size: int
    edges: int
    packed: bool  # compressed: offsets are into the unpacked stream


class ShardIndex:
    """A row for each sample of one tar: its key, its members and the user's own columns.

    `first_digest` is that of an earlier index of the same tar, which described it otherwise.
    """

    def __init__(
        self, table: pa.Table, layouts: list[Layout], tar: TarFacts, first_digest: str | None = None
    ) -> None:
        self.table, self.layouts, self.tar, self.first_digest = table, layouts, tar, first_digest
        self.layout_ids: np.ndarray = table["layout"].to_numpy()
        # A large index comes in chunks, and joining them would double its memory.
        lists = table["members"].chunks or [table["members"].combine_chunks()]
        lengths = [np.diff(chunk.offsets.to_numpy()) for chunk in lists]
        self.starts: np.ndarray = np.concatenate([[0], *lengths]).cumsum()
        members = [chunk.values for chunk in lists]  # `flatten` would import pyarrow.compute

        def field(name: str) -> pa.ChunkedArray:
            return pa.chunked_array([chunk.field(name) for chunk in members])

        self.numbers = np.empty(sum(map(len, members)), _NUMBERS)
        for name in _NUMBERS.names or ():
            self.numbers[name] = field(name).to_numpy()
        self._faults = field("fault")
        self.is_first_format = members[0].type.get_field_index("shape") < 0
        self._shapes = None if self.is_first_format else field("shape")
        self._packets = None if self.is_first_format else field("packets")
        self._keys = table["key"].combine_chunks()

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
        columns = zip(*flat, strict=True) if flat else [()] * len(_MEMBER_FIELDS)
        arrays = [pa.array(c, f.type) for c, f in zip(columns, _MEMBER_FIELDS, strict=True)]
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
            if header["version"] > INDEX_REVISION:
                raise NewerFormat.of(name, "index", header["version"], INDEX_REVISION)
            floor, ratio = MAX_UNPACKED_INDEX
            check_unpacked_size(data, file, floor + ratio * len(data))
            tar = TarFacts(header["size"], header["edges"], header["packed"])
            layouts = parse_layouts(header["layouts"])
            index = cls(read_table(data, file), layouts, tar, header.get("first_digest"))
            index._check_consistency()
        except DataError:
            raise
        except DAMAGE as error:
            raise DataError(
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

    def to_bytes(self) -> bytes:
        header = {"version": INDEX_VERSION, **self.tar._asdict(), "layouts": self.layouts}
        if not self.is_first_format:
            header |= {"revision": INDEX_REVISION, "first_digest": self.first_digest}
        return to_parquet(self.table.replace_schema_metadata({"wdsloader": json.dumps(header)}))

    def __len__(self) -> int:
        return len(self.layout_ids)

    @cached_property
    def digest(self) -> str:
        """Identifies the samples, wherever the shard is kept and whatever columns are added."""
        if self.first_digest:
            return self.first_digest
        layouts, numbers = self._as_first_indexed()
        digest = hashlib.blake2b(json.dumps(layouts).encode(), digest_size=8)
        for name in ("offset", "check", "height", "width", "frames"):
            digest.update(numbers[name].astype("<i8").tobytes())
        return digest.hexdigest()

    def _as_first_indexed(self) -> tuple[Sequence[Any], np.ndarray]:
        """Saved states hold digests, so knowing more types of member must not change them."""
        views = [] if self.is_first_format else [as_first_indexed(one) for one in self.layouts]
        if all(
            view == list(enumerate(one)) for view, one in zip(views, self.layouts, strict=False)
        ):
            return self.layouts, self.numbers
        starts = zip(self.starts.tolist(), self.layout_ids.tolist(), strict=False)
        kept = [(start + place, slot) for start, n in starts for place, slot in views[n]]
        numbers = self.numbers[[place for place, _ in kept]]
        for name in ("height", "width", "frames"):
            numbers[name][[kind == "text" or not usable for _, (_, kind, usable) in kept]] = 0
        return list(dict.fromkeys(tuple(slot for _, slot in view) for view in views)), numbers

    @property
    def columns(self) -> list[str]:
        """The names of the user's own columns."""
        return [name for name in self.table.column_names if name not in OWN_COLUMNS]

    def with_columns(self, columns: Mapping[str, pa.Array | pa.ChunkedArray]) -> "ShardIndex":
        """A copy with these columns, one value a sample, added or replaced."""
        if reserved := sorted(set(columns) & set(OWN_COLUMNS)):
            raise ValueError(f"the column names {', '.join(reserved)} are reserved by the index")
        kept = {name: self.table[name] for name in self.table.column_names}
        table = pa.table(kept | dict(columns))
        return ShardIndex(table, self.layouts, self.tar, self.first_digest)

    def has_same_files(self, other: "ShardIndex") -> bool:
        """Whether both index the same tar, however they describe its members."""
        mine, theirs = (np.unique(one.numbers[["offset", "check"]]) for one in (self, other))
        is_alike = self.tar == other.tar and self._keys.equals(other._keys)
        return is_alike and np.array_equal(mine, theirs)

    def take(self, rows: np.ndarray) -> "ShardIndex":
        """A copy with only these rows, for reading them."""
        first = rows.min(initial=len(self))  # `take` joins the chunks that it is given
        table = self.table[first : rows.max(initial=0) + 1].take(rows - first)
        return ShardIndex(table, self.layouts, self.tar, self.first_digest)

    def first_axes(self) -> np.ndarray:
        """The length of each member's first axis: 0 unless an array, and -1 if never recorded."""
        if self._axes is None:
            arrays = [[slot.kind == "array" for slot in layout] for layout in self.layouts]
            return -np.array([is_array for n in self.layout_ids for is_array in arrays[n]], int)
        starts, axes = self._axes
        return np.where(np.diff(starts) > 0, np.append(axes, 0)[starts[:-1]], 0)

    def drop_stored_form(self) -> None:
        """Free half of the memory. The index can still be read from, but no longer written."""
        self.table = self.table.select(["key"])

    def key(self, row: int) -> str:
        return self._keys[row].as_py()

    def members(self, row: int) -> list[Member]:
        """A sample's members, in the order of its layout."""
        at, layout, members = self.starts.item(row), self.layouts[self.layout_ids.item(row)], []
        for (suffix, kind, usable), (offset, length, check, *measures) in zip(
            layout, self.numbers[at : at + len(layout)].tolist(), strict=True
        ):
            fault = None if usable else self._faults[at].as_py()
            shape = self._shape(at) if kind == "array" else ()
            packets = self._packets[at].as_py() if kind == "video" and self._packets else None
            found = suffix, offset, length, check, kind, *measures, fault, shape, packets
            members.append(Member._make(found))
            at += 1
        return members

    def _shape(self, at: int) -> tuple[int, ...]:
        if self._axes is None:
            return ()
        starts, axes = self._axes
        return tuple(axes[starts.item(at) : starts.item(at + 1)].tolist())

    @cached_property
    def _axes(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Where each member's shape starts among the axes of all, and those axes."""
        if self._shapes is None:
            return None
        shapes = self._shapes.combine_chunks()
        return shapes.offsets.to_numpy(), shapes.values.to_numpy()
