"""The two ways of an array into its batch: read straight into its place, or decoded and copied."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from wdsloader.errors import DataError, SampleFault
from wdsloader.fields.arrays.layout import ArrayLayout, ArrayShape
from wdsloader.fields.arrays.values import (
    BFLOAT16,
    always_fits,
    batch_dtype,
    check_finite,
    check_fits,
    in_one_dtype,
    torch_dtype,
)
from wdsloader.fields.kind import BatchColumn, BatchField, Kind
from wdsloader.fields.member_bytes import Wanted
from wdsloader.fields.read_plan import Destination
from wdsloader.fields.rows import BatchRows
from wdsloader.fields.table import Form, Reading
from wdsloader.fields.tensors import to_array, to_tensor
from wdsloader.lazy import torch
from wdsloader.media.finite import is_finite

# Those that torch can compute on as they are stored, by the name that the index has for them.
PLAIN_DTYPES = {"bfloat16": BFLOAT16} | {
    name: np.dtype(name)
    for name in (
        "float16",
        "float32",
        "float64",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint8",
        "bool",
    )
}


class TensorKind(Kind):
    """A kind whose values are arrays, which come padded with a mask, or packed."""

    follows_loaders_dtype: ClassVar[bool] = True  # if its arrays are floats
    may_be_bias: ClassVar[bool] = False
    can_pack: ClassVar[bool] = True

    def column(self, field: BatchField, rows: BatchRows) -> BatchColumn:
        return DecodedArrays(field, rows)

    def has_mask(self, field: BatchField) -> bool:
        return True

    def loaders_dtype(self, reading: Reading) -> str:
        return reading.recipe.format.dtype if self.follows_loaders_dtype else ""

    @abstractmethod
    def least_shape(
        self, field: BatchField, shapes: set[ArrayShape], rows: BatchRows
    ) -> ArrayShape:
        """What arrays of these shapes are padded to at least. Raises if they can't be batched."""

    @abstractmethod
    def masked_axes(self, count: int) -> slice:
        """Those of an array's axes that its mask covers."""

    def fitted(self, field: BatchField, arrays: list[Any], rows: BatchRows) -> list[Any]:
        """A last change to a batch's decoded arrays, which have None for an empty place."""
        return arrays

    def marked_when_zeros(self, extent: ArrayShape) -> ArrayShape | None:
        """The part of its mask that is true when dropout has left zeros."""
        return None

    def starts_with_one(self, field: BatchField, shape: ArrayShape) -> bool:
        """Whether the zeros that dropout leaves have a 1 in their first place."""
        return False

    def extent(self, shape: ArrayShape) -> tuple[int, ...]:
        """A count, and the F, H and W of each of those."""
        raise NotImplementedError(f"a {self.name} has no tokens")

    def shape_of(self, form: Form) -> ArrayShape:
        """The shape in which such a member is delivered."""
        return form.shape

    def null(self, name: str, reading: Reading, axes: int | None, dtype: Any) -> np.ndarray:
        """The field's `null`, in place of a member of this many axes."""
        raise NotImplementedError(f"a {self.name} has no null")


class _Arrays(BatchColumn):
    _layout: ArrayLayout

    def __init__(self, field: BatchField, rows: BatchRows) -> None:
        super().__init__(field, rows)
        self._kind: TensorKind = field.kind  # type: ignore[assignment]

    def _lay_out(self, shapes: Sequence[ArrayShape | None], slots: int) -> ArrayLayout:
        distinct = {shape for shape in set(shapes) if shape is not None}
        least = self._kind.least_shape(self.field, distinct, self.rows)
        masked = self._kind.masked_axes(len(least))
        if self.rows.recipe.pack and self._kind.can_pack:
            return ArrayLayout(shapes, slots, None, masked)
        padded = tuple(map(max, zip(least, *distinct, strict=True)))
        return ArrayLayout(shapes, slots, padded, masked)

    def _keys(self, flat: np.ndarray) -> dict[str, Any]:
        rows, layout = self.rows, self._layout
        masked = {shape: shape and shape[layout.masked] for shape in set(layout.shapes)}
        marked = list(map(masked.__getitem__, layout.shapes))
        slots = layout.slots
        if self.name in rows.table.dropped:
            for row in rows.table.dropped[self.name].nonzero()[0].tolist():
                field = rows.readings[row].fields.get(self.name)
                for place in range(row * slots, (row + 1) * slots):
                    if field and field.null is None and (extent := marked[place]) is not None:
                        marked[place] = self._kind.marked_when_zeros(extent)
                        if self._kind.starts_with_one(self.field, layout.shapes[place] or ()):
                            to_tensor(flat)[layout.starts[place]] = 1
        for row in rows.invalid:
            marked[row * slots : (row + 1) * slots] = [None] * slots
        return layout.keys(self.field, flat, marked, rows)

    def extents(self) -> tuple[np.ndarray, np.ndarray]:
        layout, extent = self._layout, self._kind.extent
        known = {shape: extent(shape) for shape in set(layout.shapes) if shape is not None}
        own = np.array([known.get(shape, (0, 0, 0, 0)) for shape in layout.shapes], np.int64)  # type: ignore[arg-type]
        room = np.array([0] * 4 if layout.padded is None else extent(layout.padded), np.int64)
        room[0] *= layout.slots
        return own.reshape(-1, layout.slots, 4), room


class DirectArrays(_Arrays):
    """Arrays whose numbers are read from their tars straight into the batch.

    The index gives their shapes, so the batch is laid out before a byte is read. Each array is read
    into the start of its place, and only one that is padded on an inner axis is then spread out.
    They share the dtype `stored`. A batch of another is cast from a buffer laid out alike.
    """

    def __init__(self, field: BatchField, rows: BatchRows, stored: np.dtype) -> None:
        super().__init__(field, rows)
        table, members = rows.table, rows.table.members[field.name]
        self._stored_dtype, slots = stored, members.shape[1]
        loaders = self._kind.loaders_dtype(rows.readings[0])
        self._dtype = batch_dtype(field.spec, torch_dtype(stored), loaders)
        self._are_read = table.are_read(field.name)
        read_forms = members["form"].copy()
        read_forms[~self._are_read] = None
        forms = self._forms = read_forms.ravel().tolist()
        shape_of = {form: self._kind.shape_of(form) for form in set(forms) if form}
        shapes = list(map(shape_of.get, forms))
        self._nulls: dict[int, np.ndarray] = {}  # by place
        if field.name in table.dropped:
            dropped = table.dropped[field.name] & ~table.rows["failed"]
            self._are_read[dropped] = False
            for row in dropped.nonzero()[0].tolist():
                self._put_nulls(row, shapes, slots)
        self._layout = self._lay_out(shapes, slots)

    def _put_nulls(self, row: int, shapes: list[ArrayShape | None], slots: int) -> None:
        reading = self.rows.readings[row]
        if self.name not in reading.fields or reading.fields[self.name].null is None:
            return
        for place in range(row * slots, (row + 1) * slots):
            shape = shapes[place]
            if shape is not None or not self.field.many:
                axes = None if shape is None else len(shape)
                null = self._nulls[place] = self._kind.null(self.name, reading, axes, self._dtype)
                shapes[place] = null.shape

    def sizes(self) -> list[int]:
        stored = torch_dtype(self._stored_dtype)
        return [self._layout.size * dtype.itemsize for dtype in {stored, self._dtype}]

    def wanted(self) -> Wanted:
        layout, itemsize = self._layout, self._stored_dtype.itemsize
        self._stored = self.rows.lease((layout.size,), self._stored_dtype)
        places = self._are_read.ravel().nonzero()[0].tolist()
        forms = list(map(self._forms.__getitem__, places))
        size_of = {form: math.prod(form.shape) * itemsize for form in set(forms)}
        starts, sizes = [form.start for form in forms], list(map(size_of.__getitem__, forms))
        at = [layout.starts[place] * itemsize for place in places]
        into = Destination(self._stored.view(np.uint8).data, starts, sizes, at)
        return Wanted(self._are_read, into)

    def start(self, clip_threads: int) -> None:
        self._flat = self._stored
        if torch_dtype(self._stored_dtype) != self._dtype:
            self._flat = to_array(self.rows.empty(self._stored.shape, self._dtype))

    def _as_read(self, flat: np.ndarray, place: int) -> np.ndarray:
        shape = self._layout.shapes[place] or ()
        return self._layout.room(flat, place)[: math.prod(shape)].reshape(shape)

    def fill(self, some: range) -> None:
        layout, flat, stored = self._layout, self._flat, self._stored
        places = range(some.start * layout.slots, some.stop * layout.slots)
        faults = self.rows.data.wait(self.name, some)
        are_read = self._are_read.ravel().tolist()
        span = slice(layout.starts[places.start], layout.starts[places.stop])
        if flat is not stored:
            to_tensor(flat[span]).copy_(to_tensor(stored[span]))
        are_finite = self.rows.table.members[self.name]["finite"].ravel().tolist()
        for place in places:
            if not are_read[place]:
                layout.put(flat, place, self._nulls.get(place))
                continue
            if not are_finite[place] and place not in faults:
                try:
                    check_finite(self._as_read(stored, place), self._kind.may_be_bias)
                except SampleFault as fault:
                    faults[place] = str(fault)
            if layout.padded is not None and layout.shapes[place] != layout.padded:
                layout.put(flat, place, self._as_read(flat, place))
        if not self._surely_fits(flat[span]):
            for place in places:
                try:
                    if are_read[place] and place not in faults:
                        check_fits(self._as_read(stored, place), self._dtype)
                except SampleFault as fault:
                    faults[place] = str(fault)
        for place in sorted(faults):
            self.rows.blame(place // layout.slots, self.name, SampleFault(faults[place]))

    def _surely_fits(self, cast: np.ndarray) -> bool:
        stored = torch_dtype(self._stored_dtype)
        if always_fits(stored, self._dtype):
            return True
        # An overflow shows as infinity.
        return stored.is_floating_point and self._dtype.is_floating_point and is_finite(cast)

    def keys(self) -> dict[str, Any]:
        layout, flat = self._layout, self._flat
        if self.rows.repeats and layout.padded is None:  # A filler needs other room.
            self._layout, flat = layout.with_repeats(flat, self.rows)
        elif self.rows.repeats:
            by_row, slots = flat.reshape(len(self.rows), -1), layout.slots
            for row, shown in self.rows.repeats:
                by_row[row] = by_row[shown]
                own = layout.shapes[shown * slots : (shown + 1) * slots]
                layout.shapes[row * slots : (row + 1) * slots] = own
        return self._keys(flat)


class DecodedArrays(_Arrays):
    """Arrays whose shapes or numbers show only once they are decoded, or that a transform gets.

    Each row has an array, None, or a list of them. They are copied into the batch at the end.
    """

    def take_back(self, row: int, sample: Mapping[str, Any]) -> None:
        """A transform may return tensors, NumPy arrays or lists of numbers."""
        value = sample.get(self.name)
        if value is not None:
            value = list(map(_as_array, value)) if self.field.many else _as_array(value)
        if self.name in self.rows.recipe.tokens:
            before, after = self._cells(self.values[row]), self._cells(value)
            if after > before:
                raise ValueError(
                    f"transform made {self.name} larger, from {before:,} to {after:,}, but batches "
                    "were planned by its stored size. Store it at the size that you train on, or "
                    "return it under another key"
                )
        self.values[row] = value

    def _cells(self, value: Any) -> int:
        return sum(math.prod(self._kind.extent(array.shape)) for array in as_list(value))

    def settle(self, some: range) -> None:
        loaders = self._kind.loaders_dtype(self.rows.readings[0])
        for row in some:
            try:
                for array in as_list(self.values[row]) if row not in self.rows.skips else ():
                    check_finite(array, self._kind.may_be_bias)
                    check_fits(
                        array, batch_dtype(self.field.spec, torch_dtype(array.dtype), loaders)
                    )
            except SampleFault as fault:
                self.rows.blame(row, self.name, fault)

    def keys(self) -> dict[str, Any]:
        rows = self.rows
        by_row = [as_list(self.values[row]) for row in rows.shown.tolist()]
        slots = max(1, *map(len, by_row))
        arrays = [array for own in by_row for array in (*own, *[None] * (slots - len(own)))]
        are_floats = all(torch_dtype(a.dtype).is_floating_point for a in arrays if a is not None)
        arrays, stored = in_one_dtype(self._kind.fitted(self.field, arrays, rows))
        shapes = [None if array is None else array.shape for array in arrays]
        layout = self._layout = self._lay_out(shapes, slots)
        flat = rows.empty([layout.size], stored)
        out = to_array(flat)
        for place, array in enumerate(arrays):
            layout.put(out, place, array)
        # Whole numbers beside floats keep their values, whatever the loader's dtype.
        loaders = self._kind.loaders_dtype(rows.readings[0]) if are_floats else ""
        if (dtype := batch_dtype(self.field.spec, stored, loaders)) != stored:
            flat = rows.empty([layout.size], dtype).copy_(flat)
        return self._keys(to_array(flat))


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _as_array(value: Any) -> np.ndarray:
    return to_array(value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value)))


def unbatchable(field: BatchField, shapes: set[ArrayShape], rows: BatchRows) -> DataError:
    samples = ", ".join(map(rows.table.describe, range(len(rows))))
    null = "" if field.spec.null is None else " with its null"
    return DataError(
        f"{field.name} can't be batched{null}: its shapes are {sorted(shapes)}, in {samples}"
    )
