"""What a field kind is. CONTRIBUTING.md shows how to add one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from wdsloader.fields.dropout import are_dropped
from wdsloader.fields.field import Field, KindName, Slot
from wdsloader.fields.read_plan import Wanted, places_of
from wdsloader.fields.recipe import Recipe
from wdsloader.fields.rows import BatchRows
from wdsloader.fields.table import BatchTable, Reading
from wdsloader.geometry.draws import Draws
from wdsloader.limits import MAX_BATCH_ROWS, MAX_MEMBER_BYTES

ALL_ROWS = MAX_BATCH_ROWS


class Candidates(NamedTuple):
    """A field whose kind is open, the members that it names, and all that its data set has."""

    name: str
    field: Field
    named: Sequence[Slot]
    others: Sequence[Slot]

    def has(self, *member_kinds: str) -> bool:
        return any(slot.kind in member_kinds for slot in self.named)


class BatchField(NamedTuple):
    """A field as it stands in every batch of a run, so that keys never come and go."""

    name: str
    kind: Kind
    spec: Field  # as the first data set that has it gives it
    many: bool  # a varying number of references, on an axis of their own
    still: bool  # a picture that is never a clip, beside one that is; its F is 1
    irregular: bool  # some rows lack it, or have it in another shape than the leading fields
    may_lead: bool = False  # No field has a higher `lead`, so it can give a batch its shape.
    info: str = ""  # its entry in the JSON of `field_info`


class PlannedSamples(NamedTuple):
    """Many samples of one data set. `size` has the F, H and W that each will have."""

    reading: Reading
    size: np.ndarray
    draws: Callable[[], Draws]

    def with_null(self, name: str) -> np.ndarray | None:
        """Those in which dropout puts the field's `null`, if it has one."""
        if self.reading.fields[name].null is None:
            return None
        recipe = self.reading.recipe
        return are_dropped(name, recipe.dropout, recipe.prompt_dropout, self.draws())


class Kind(ABC):
    """One way from members to batch keys. It has no state, and needs torch only to decode.

    The least that a kind has is `name`, `member_kinds`, `claims` and `decode`, which gives a list
    in the batch. With `collate` it gives other keys, and with a `column` of its own it writes whole
    ranges of rows straight into them.
    """

    name: ClassVar[KindName]

    # Which members it accepts.

    member_kinds: ClassVar[tuple[str, ...]]
    settings: ClassVar[tuple[str, ...]] = ()  # the arguments of `Field` that mean something to it
    stands_in_for: ClassVar[tuple[KindName, ...]] = ()  # stated kinds that it may still claim
    takes_several: ClassVar[bool] = False  # of the members that a pattern matches
    largest_member: ClassVar[int] = MAX_MEMBER_BYTES

    def accepts(self, slot: Slot) -> bool:
        return slot.kind in self.member_kinds

    def can_use(self, slot: Slot) -> bool:
        return slot.usable

    @abstractmethod
    def claims(self, found: Candidates) -> bool:
        """Whether this is the field's kind, if the user names none."""

    def is_many(self, field: Field) -> bool:
        """Whether a sample has any number of these, none included."""
        return False

    # What the plan must know.

    lead: ClassVar[int] = 0  # The fields of the highest lead give a sample its shape.
    is_aligned: ClassVar[bool] = False  # with the leading pictures: one crop, the same instants
    has_tokens: ClassVar[bool] = False  # It then has `planned_extents`, and its column `cells`.

    def sample_shapes(self, first: np.ndarray, second: np.ndarray) -> dict[str, np.ndarray]:
        """Samples' height, width, frames and seconds, from those of their two leading members.

        Pictures have `pairing.pair_samples` instead.
        """
        raise NotImplementedError(f"a {self.name} doesn't lead")

    def planned_extents(self, name: str, stored: np.ndarray, samples: PlannedSamples) -> np.ndarray:
        """What its column's `cells` will count, from the (samples, slots) of the index's extents.

        Each member gets a count, and an F, H and W. The count is 0 if it is absent, and -1 if the
        recipe refuses it.
        """
        raise NotImplementedError(f"a {self.name} has no tokens")

    def check(self, field: BatchField, fields: Mapping[str, BatchField], recipe: Recipe) -> None:
        """Refuse options that would do the wrong thing to this field."""
        return

    def plan(self, name: str, table: BatchTable) -> None:
        """Add to one data set's table, and fail the rows that the index shows to be unusable."""
        return

    # How it decodes.

    rows_together: ClassVar[int] = 8  # the most that a thread takes at once; `ALL_ROWS` if cheap
    follows_clips: ClassVar[bool] = False  # It is decoded when the row's frames are known.

    def column(self, field: BatchField, rows: BatchRows) -> BatchColumn:
        return BatchColumn(field, rows)

    def batch_bytes(self, field: BatchField, table: BatchTable) -> list[int]:
        """About how large each large array is that `collate` will take."""
        return []

    @abstractmethod
    def decode(self, name: str, rows: BatchRows, row: int) -> Any:
        """The row's value, from `rows.data.of(name, row)`; None if absent. Raises SampleFault."""

    def read(self, name: str, rows: BatchRows, row: int) -> Any:
        """What `wl.read` yields."""
        return self.editable(self.decode(name, rows, row))

    def editable(self, value: Any) -> Any:
        """The value as user code gets it, which may change it."""
        return value

    def blank(self, name: str, rows: BatchRows, row: int) -> Any:
        """What dropout leaves in place of `decode`."""
        return rows.field(name, row).null

    def reads_dropped(self, members: np.ndarray) -> bool:
        """Whether `blank` needs the bytes of these members."""
        return False

    # Which batch keys it gives.

    def info(self, field: BatchField, recipe: Recipe) -> dict[str, Any]:
        """What each batch says of the field, so that `wl.rows` can take it apart."""
        return {"kind": self.name, "many": field.many}

    def has_mask(self, field: BatchField) -> bool:
        """Whether `<field>_mask` is among them."""
        return False

    def collate(self, field: BatchField, values: list[Any], rows: BatchRows) -> dict[str, Any]:
        """`values` has one for each row. A filler has that of the row that it repeats."""
        return {field.name: values}


class BatchColumn:
    """One field of one batch. This one holds a value for each row, from its kind's `decode`.

    The runtime calls `wanted` on the planning thread, and `start` when the batch's turn has come.
    Decode threads then take ranges of rows through `fill`, a transform, and `settle`. At last one
    of them asks for the `keys`. A kind that writes straight into its output has its own subclass.
    """

    def __init__(self, field: BatchField, rows: BatchRows) -> None:
        self.field, self.name, self.rows = field, field.name, rows
        self.rows_together = field.kind.rows_together
        self.values: list[Any] = [None] * len(rows)

    def sizes(self) -> list[int]:
        """The bytes of each large array that it will take."""
        return self.field.kind.batch_bytes(self.field, self.rows.table)

    def copied_bytes(self) -> int:
        """About how many it writes itself, beside those that are read into it."""
        return sum(self.sizes())

    def wanted(self) -> Wanted:
        table = self.rows.table
        are_read = table.are_read(self.name)
        members = table.members[self.name]
        if self.name in table.dropped and not self.field.kind.reads_dropped(members):
            are_read &= ~table.dropped[self.name][:, None]
        return Wanted(places_of(are_read))

    def start(self, clip_threads: int) -> None:
        return

    def is_slow(self, row: int) -> bool:
        """Whether filling this row is worth a thread of its own, beside its other fields."""
        return False

    def fill(self, some: range) -> None:
        self.rows.data.wait(self.name, some)
        self.decode_rows(some)

    def decode_rows(self, some: Iterable[int]) -> None:
        rows, name, kind = self.rows, self.name, self.field.kind
        failed = rows.table.rows["failed"].tolist()
        dropped = rows.table.are_dropped(name).tolist()
        for row in some:
            if failed[row] or name not in rows.readings[row].fields:
                continue
            try:
                make = kind.blank if dropped[row] else kind.decode
                self.values[row] = make(name, rows, row)
            except Exception as error:
                rows.blame(row, name, error)

    def show(self, row: int, sample: dict[str, Any]) -> None:
        """Put the row's value in what a transform gets."""
        if self.name in self.rows.readings[row].fields:
            sample[self.name] = self.field.kind.editable(self.values[row])

    def take_back(self, row: int, sample: Mapping[str, Any]) -> None:
        self.values[row] = sample.get(self.name)

    def settle(self, some: range) -> None:
        return

    def keys(self) -> dict[str, Any]:
        values = [self.values[row] for row in self.rows.shown.tolist()]
        return self.field.kind.collate(self.field, values, self.rows)

    def cells(self, cell: Sequence[int]) -> tuple[list[int], int]:
        """For a kind with tokens, after `keys`: each row's cells, and those that it is padded to.

        A cell has this F, H and W.
        """
        raise NotImplementedError
