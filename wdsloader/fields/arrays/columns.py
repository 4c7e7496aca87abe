"""The two ways of an array into its batch: read straight into its place, or decoded and copied."""

from __future__ import annotations

import itertools
import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from wdsloader.basics.lazy import torch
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
from wdsloader.fields.read_plan import Destination, Wanted
from wdsloader.fields.rows import BatchRows
from wdsloader.fields.table import Form, Reading
from wdsloader.fields.tensors import to_array, to_tensor
from wdsloader.media.finite import is_finite
from wdsloader.plan.costs import cells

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
        for row in rows.dropped(self.name):
            field = rows.readings[row].fields.get(self.name)
            for place in range(row * slots, (row + 1) * slots):
                if field and field.null is None and (extent := marked[place]) is not None:
                    marked[place] = self._kind.marked_when_zeros(extent)
                    if self._kind.starts_with_one(self.field, layout.shapes[place] or ()):
                        to_tensor(flat)[layout.starts[place]] = 1
        for row in rows.invalid:
            marked[row * slots : (row + 1) * slots] = [None] * slots
        return layout.keys(self.field, flat, marked, rows)

    def cells(self, cell: Sequence[int]) -> tuple[list[int], int]:
        layout, slots = self._layout, self._layout.slots
        known: dict[ArrayShape | None, int] = {None: 0}
        for shape in {*layout.shapes, layout.padded}:
            if shape is not None:
                count, frames, height, width = self._kind.extent(shape)
                known[shape] = count * cells(frames, height, width, cell=cell)
        own = list(map(known.__getitem__, layout.shapes))
        if slots > 1:
            own = [sum(own[first : first + slots]) for first in range(0, len(own), slots)]
        return own, slots * known[layout.padded]


class DirectArrays(_Arrays):
    """Arrays whose numbers are read from their tars straight into the batch.

    The index gives their shapes, so the batch is laid out before a byte is read. Each array is read
    into the start of its place, and only one that is padded on an inner axis is then spread out.
    They share the dtype `stored`. A batch of another is cast from a buffer laid out alike.
    """

    def __init__(
        self, field: BatchField, rows: BatchRows, forms: list[Any], stored: np.dtype
    ) -> None:
        """`forms` has a `Form` or None for each place. Only those that are read stay in it."""
        super().__init__(field, rows)
        self._forms, self._stored_dtype, slots = forms, stored, len(forms) // len(rows.readings)
        loaders = self._kind.loaders_dtype(rows.readings[0])
        self._dtype = batch_dtype(field.spec, torch_dtype(stored), loaders)
        self._is_cast = self._dtype != torch_dtype(stored)
        for row in rows.skips:
            forms[row * slots : (row + 1) * slots] = [None] * slots
        shape_of = {form: self._kind.shape_of(form) for form in set(forms) if form}
        shapes = list(map(shape_of.get, forms))
        self._nulls: dict[int, np.ndarray] = {}  # by place
        for row in rows.dropped(field.name):
            if row not in rows.skips:
                forms[row * slots : (row + 1) * slots] = [None] * slots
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
        sizes = [self._layout.size * self._stored_dtype.itemsize]
        if self._is_cast:
            sizes.append(self._layout.size * self._dtype.itemsize)
        return sizes

    def copied_bytes(self) -> int:
        return self._layout.size * self._dtype.itemsize if self._is_cast else 0

    def wanted(self) -> Wanted:
        layout, itemsize = self._layout, self._stored_dtype.itemsize
        self._flat = self._stored = self.rows.lease((layout.size,), self._stored_dtype)
        places = list(itertools.compress(itertools.count(), self._forms))
        forms = list(filter(None, self._forms))
        into = Destination(
            self._stored.view(np.uint8).data,
            starts=list(map(operator.attrgetter("start"), forms)),
            sizes=list(map(itemsize.__mul__, map(operator.attrgetter("size"), forms))),
            at=list(map(itemsize.__mul__, itertools.compress(layout.starts, self._forms))),
        )
        return Wanted(places, into)

    def start(self, clip_threads: int) -> None:
        if self._is_cast:
            self._flat = to_array(self.rows.empty(self._stored.shape, self._dtype))

    def _as_read(self, flat: np.ndarray, place: int) -> np.ndarray:
        shape = self._layout.shapes[place] or ()
        return self._layout.room(flat, place)[: math.prod(shape)].reshape(shape)

    def fill(self, some: range) -> None:
        layout = self._layout
        places = range(some.start * layout.slots, some.stop * layout.slots)
        faults = self.rows.data.wait(self.name, some)
        span = slice(layout.starts[places.start], layout.starts[places.stop])
        if self._is_cast:
            to_tensor(self._flat[span]).copy_(to_tensor(self._stored[span]))
        are_finite = self.rows.table.members[self.name]["finite"].ravel().tolist()
        unknown = itertools.filterfalse(are_finite.__getitem__, places)
        self._check(unknown, faults, check_finite, self._kind.may_be_bias)
        if layout.has_padding or None in self._forms:
            self._fill_gaps(places)
        if self._is_cast and not self._surely_fits(self._flat[span]):
            self._check(places, faults, check_fits, self._dtype)
        for place in sorted(faults):
            self.rows.blame(place // layout.slots, self.name, SampleFault(faults[place]))

    def _check(
        self, places: Iterable[int], faults: dict[int, str], check: Callable[..., None], given: Any
    ) -> None:
        """Adds to `faults`, for the stored numbers of those that were read."""
        for place in places:
            if self._forms[place] and place not in faults:
                try:
                    check(self._as_read(self._stored, place), given)
                except SampleFault as fault:
                    faults[place] = str(fault)

    def _fill_gaps(self, places: range) -> None:
        """With padding, nulls and zeros."""
        layout, flat = self._layout, self._flat
        for place in places:
            if not self._forms[place]:
                layout.put(flat, place, self._nulls.get(place))
            elif layout.has_padding and layout.shapes[place] != layout.padded:
                layout.put(flat, place, self._as_read(flat, place))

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
            before, after = self._size(self.values[row]), self._size(value)
            if after > before:
                raise ValueError(
                    f"transform made {self.name} larger, from {before:,} to {after:,}, but batches "
                    "were planned by its stored size. Store it at the size that you train on, or "
                    "return it under another key"
                )
        self.values[row] = value

    def _size(self, value: Any) -> int:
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
