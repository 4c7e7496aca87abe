"""A batch before it is read: a table with a row for each sample, and NumPy columns."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wdsloader.errors import Skip
from wdsloader.fields.field import Field
from wdsloader.fields.recipe import Recipe
from wdsloader.media.members import Member


@dataclass(frozen=True, eq=False)
class Reading:
    """How one data set's samples are read."""

    dataset: str
    fields: Mapping[str, Field]
    leading: Sequence[str]
    recipe: Recipe
    # By field of arrays: what nearly all of them agree in, such as a latent's channels.
    usual_features: dict[str, tuple[int, ...]] = field(default_factory=dict)
    nulls: dict[Any, np.ndarray] = field(default_factory=dict)  # cast once, when first needed


@dataclass(frozen=True, eq=False)
class Form:
    """What many members have in common. Get one from `form_of`, so that equal ones are the same.

    An array's `start` is where its numbers begin in the member. It is 0 if they can't be used as
    they lie, as in an `.npz`. An index of an earlier format knows neither that nor the `dtype`.
    """

    suffix: str
    kind: str
    dtype: str = ""
    shape: tuple[int, ...] = ()
    start: int = 0
    fault: str | None = None

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)


form_of = functools.lru_cache(2**16)(Form)

# A member, as the index knows it. `tar` is a `FileToRead`, `check` the CRC of the member's header,
# and `checksum` the xxh3 of its bytes, or 0. `finite` says that it held no NaN or infinity then.
MEMBER = np.dtype(
    [
        ("present", "?"), ("form", "O"), ("tar", "O"), ("offset", "i8"), ("length", "i8"),
        ("check", "u4"), ("checksum", "u8"), ("finite", "?"), ("height", "i4"), ("width", "i4"),
        ("frames", "i4"), ("fps", "f8"), ("seconds", "f8"), ("packets", "O"),
    ],
    align=True,
)  # fmt: skip

# How a picture or clip is drawn. `geometry` was worked out for a picture of size `frame`, and `box`
# is the part of this one that takes its place. `canvas` is the F, H and W that it takes in a packed
# batch, and `size` those of its content. `patches` is a second geometry, if it is cut into patches.
PICTURE = np.dtype(
    [
        ("geometry", "O"), ("frame", "i8", 2), ("box", "f8", 4), ("canvas", "i8", 3),
        ("size", "i8", 3), ("by_time", "?"), ("draws", "u8"), ("patches", "O"),
    ],
    align=True,
)  # fmt: skip

# A sample. `draws` is the key of its random choices, and `turn` picks its variant and caption. A
# row that has `failed` is not read, and its `skip` says why. A `filler` only keeps the batch's
# shape, so its failure is no error. `size` is the F, H and W of its content, and `canvas` adds the
# padding that its geometry asks for. `stretched` and `cropped` are as in `Pairing`.
ROW = np.dtype(
    [
        ("dataset", "i8"), ("key", "O"), ("shard", "O"), ("draws", "u8"), ("turn", "i8"),
        ("filler", "?"), ("failed", "?"), ("skip", "O"), ("geometry", "O"), ("size", "i8", 3),
        ("canvas", "i8", 3), ("original", "i8", 2), ("resized", "i8", 2), ("crop", "i8", 2),
        ("flip", "?"), ("stretched", "?"), ("cropped", "?"), ("place", "i8"), ("pass", "i8"),
    ],
    align=True,
)  # fmt: skip


def blank_records(shape: Any, dtype: np.dtype) -> np.ndarray:
    """Zeros, and None in the columns of objects."""
    records = np.zeros(shape, dtype)
    for name in dtype.names or ():
        if dtype[name].hasobject:
            records[name] = None
    return records


@dataclass(eq=False)
class BatchTable:
    """All that is known of some samples before any of their bytes are read.

    The index fills `members`, `columns` and the first columns of `rows`, and `planning.plan_table`
    the rest. A field has a *slot* for each member that its pattern may match, or else one. Indexing
    with a slice or an array gives a table of those rows.
    """

    readings: Sequence[Reading]  # by the number in the column `dataset`
    rows: np.ndarray  # of ROW
    members: dict[str, np.ndarray]  # by field: (rows, slots) of MEMBER
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # the index's own, as objects
    pictures: dict[str, np.ndarray] = field(default_factory=dict)  # (rows, slots) of PICTURE
    dropped: dict[str, np.ndarray] = field(default_factory=dict)  # by field that dropout names

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: slice | np.ndarray) -> "BatchTable":
        members = {name: own[chosen] for name, own in self.members.items()}
        pictures = {name: own[chosen] for name, own in self.pictures.items()}
        for name, own in members.items():
            if own.shape[1] > 1:  # These rows may need fewer slots.
                slots = max(1, int(own["present"].any(axis=0).sum()))
                members[name] = own[:, :slots]
                if name in pictures:
                    pictures[name] = pictures[name][:, :slots]
        columns = {name: own[chosen] for name, own in self.columns.items()}
        dropped = {name: own[chosen] for name, own in self.dropped.items()}
        return BatchTable(self.readings, self.rows[chosen], members, columns, pictures, dropped)

    def extents(self, name: str) -> np.ndarray:
        """(rows, slots, 3): the F, H and W of a picture field's content, or 0 where it has none."""
        return self.pictures[name]["size"] * self.are_read(name)[..., None]

    def reading(self, row: int) -> Reading:
        return self.readings[self.rows["dataset"].item(row)]

    def member(self, name: str, row: int, slot: int = 0) -> Member:
        """One member in the form that decoders take."""
        record = self.members[name].item(row, slot)
        _, form, _, offset, length, check, _, _, height, width, frames, fps, seconds, packets = (
            record
        )
        return Member(
            form.suffix, offset, length, check, form.kind, height, width, frames, fps, seconds,
            form.fault, form.shape, packets=packets,
        )  # fmt: skip

    def are_read(self, name: str) -> np.ndarray:
        """(rows, slots): the field's members that are present, in rows that have not failed."""
        return self.members[name]["present"] & ~self.rows["failed"][:, None]

    def are_dropped(self, name: str) -> np.ndarray:
        return self.dropped[name] if name in self.dropped else np.zeros(len(self), bool)

    def describe(self, row: int) -> str:
        return f"{self.rows['shard'][row]}: sample {self.rows['key'][row]}"

    def skip(self, row: int, name: str, cause: object) -> Skip:
        return Skip(self.rows["shard"][row], self.rows["key"][row], name, str(cause))

    def fail(self, row: int, name: str, cause: object) -> None:
        """Leave a row unread. Its first fault is the one that is reported."""
        if not self.rows["failed"][row]:
            self.rows["failed"][row] = True
            self.rows["skip"][row] = self.skip(row, name, cause)


def interleaved(
    parts: Sequence[tuple[np.ndarray, BatchTable]],
    readings: Sequence[Reading],
    names: Iterable[str],
) -> BatchTable:
    """One table from those of several data sets, each with the places that its rows take.

    It has members for all of the fields in `names`, and is blank where a data set lacks something.
    """
    count = sum(len(places) for places, _ in parts)
    merged = BatchTable(readings, blank_records(count, ROW), {})
    for places, table in parts:
        merged.rows[places] = table.rows
        merged.rows["dataset"][places] = readings.index(table.readings[0])
        for name, values in table.columns.items():
            merged.columns.setdefault(name, np.full(count, None))[places] = values
        for name, flags in table.dropped.items():
            merged.dropped.setdefault(name, np.zeros(count, bool))[places] = flags
    for name in names:
        members = [(places, t.members[name]) for places, t in parts if name in t.members]
        merged.members[name] = _merged_slots(members, count, MEMBER)
        if pictures := [(places, t.pictures[name]) for places, t in parts if name in t.pictures]:
            merged.pictures[name] = _merged_slots(pictures, count, PICTURE)
    return merged


def _merged_slots(
    parts: Sequence[tuple[np.ndarray, np.ndarray]], count: int, dtype: np.dtype
) -> np.ndarray:
    slots = max((records.shape[1] for _, records in parts), default=1)
    merged = blank_records((count, slots), dtype)
    for places, records in parts:
        merged[places, : records.shape[1]] = records
    return merged


def shown_rows(failed: np.ndarray) -> np.ndarray:
    """The row that each one shows: itself, or if it has failed, the first that has not."""
    shown = np.arange(len(failed))
    if failed.any() and not failed.all():
        shown[failed] = failed.argmin()
    return shown
