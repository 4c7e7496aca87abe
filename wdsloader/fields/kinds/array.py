"""The array kind, for embeddings, token ids and the like, and what latents share with it."""

from __future__ import annotations

import re
from typing import Any, ClassVar

import numpy as np

from wdsloader.basics.lazy import torch
from wdsloader.errors import SampleFault
from wdsloader.fields.arrays.columns import (
    PLAIN_DTYPES,
    DecodedArrays,
    DirectArrays,
    TensorKind,
    as_list,
    unbatchable,
)
from wdsloader.fields.arrays.layout import ArrayShape
from wdsloader.fields.arrays.values import (
    BFLOAT16,
    batch_dtype,
    check_finite,
    check_fits,
    torch_dtype,
)
from wdsloader.fields.field import Field, KindName
from wdsloader.fields.kind import ALL_ROWS, BatchColumn, BatchField, Candidates, PlannedSamples
from wdsloader.fields.rows import BatchRows
from wdsloader.fields.table import BatchTable, Form, Reading
from wdsloader.fields.tensors import to_array, to_tensor
from wdsloader.legacy.array_axes import without_batch_axis
from wdsloader.media.arrays import view_array

_ATTENTION_MASK = re.compile("mask|attn|attention")


class Array(TensorKind):
    name: ClassVar[KindName] = "array"
    member_kinds = ("array",)
    settings = ("dtype", "null")
    has_tokens = True
    rows_together = ALL_ROWS
    may_be_bias = True

    def claims(self, found: Candidates) -> bool:
        is_absent = not found.named and not found.field.columns
        return found.has("array") or (is_absent and _is_array(found.field.null))

    def check(self, field: BatchField, fields: Any, recipe: Any) -> None:
        if field.spec.null is not None and not _is_array(field.spec.null):
            raise TypeError(f"the field {field.name} is an array, so its null must be a tensor")

    def check_null(self, name: str, field: Field, usual: tuple[int, ...] | None) -> None:
        """When the loader is made, since the first dropped row may come much later."""
        null = to_array(torch.as_tensor(field.null))
        try:
            if not null.size:
                raise SampleFault("is empty, and attention over no token gives NaN")
            check_finite(null, self.may_be_bias)
            self._check_features(self._null_shape(null, usual[0] if usual else None), usual)
        except SampleFault as fault:
            raise ValueError(f"the null of {name} {fault}") from None

    # Shapes.

    def delivered(self, shape: ArrayShape, holds_floats: bool) -> ArrayShape:
        """Without the batch axis that an encoder or a tokeniser leaves. Raises SampleFault."""
        has_batch_axis = len(shape) == 3 or (len(shape) == 2 and not holds_floats)
        return shape[1:] if has_batch_axis and shape[0] == 1 else shape

    def shape_of(self, form: Form) -> ArrayShape:
        return self.delivered(form.shape, "int" not in form.dtype and form.dtype != "bool")

    def features(self, shape: ArrayShape) -> tuple[int, ...]:
        """What the arrays of one batch must agree in: their axes, and the last of several."""
        return (len(shape), shape[-1]) if len(shape) > 1 else (len(shape),)

    def describe_features(self, features: tuple[int, ...]) -> str:
        if len(features) == 1:
            return f"{features[0]} axes"
        return f"{features[0]} axes with {features[1]} features"

    def least_shape(
        self, field: BatchField, shapes: set[ArrayShape], rows: BatchRows
    ) -> ArrayShape:
        if len(set(map(self.features, shapes))) > 1:
            raise unbatchable(field, shapes, rows)
        return (0,) * max(map(len, shapes), default=1)

    def masked_axes(self, count: int) -> slice:
        """All but the last, which holds features if there are several."""
        return slice(-1 if count > 1 else None)

    def marked_when_zeros(self, extent: ArrayShape) -> ArrayShape | None:
        """One token. Attention over none gives NaN, and more would tell the prompt's length."""
        return (*extent[:-1], 1) if extent else extent

    def starts_with_one(self, field: BatchField, shape: ArrayShape) -> bool:
        """A tokeniser's own mask must keep a true token too."""
        names = f"{field.name} {field.spec.member}".lower()
        return len(shape) == 1 and shape[0] > 0 and bool(_ATTENTION_MASK.search(names))

    def extent(self, shape: ArrayShape) -> tuple[int, ...]:
        return (*shape, 1)[0], 1, 1, 1  # A scalar is one token.

    def planned_extents(self, name: str, stored: np.ndarray, samples: PlannedSamples) -> np.ndarray:
        field, extents = samples.reading.fields[name], np.ones((*stored.shape, 4), np.int64)
        tokens = without_batch_axis(stored)
        extents[..., 0] = tokens.clip(0 if field.optional else 1)
        if (dropped := samples.with_null(name)) is not None:
            null = torch.as_tensor(field.null)
            # The index tells only whether a member has three axes or more.
            is_deep = (stored["frames"] > 0) & (tokens != stored["height"])
            deep, flat = (self.extent(self._null_shape(to_array(null), n))[0] for n in (3, None))
            extents[dropped, :, 0] = np.where(is_deep[dropped], deep, flat)
        return extents

    def plan(self, name: str, table: BatchTable) -> None:
        forms, usual = table.members[name]["form"], table.readings[0].usual_features.get(name)
        for form in set(forms.ravel().tolist()):
            try:
                if form and (form.shape or form.dtype):  # Else its index doesn't describe it.
                    self._check_features(self.shape_of(form), usual)
            except SampleFault as fault:
                for row in np.flatnonzero((forms == form).any(axis=1)).tolist():
                    table.fail(row, name, fault)

    def _check_features(self, shape: ArrayShape, usual: tuple[int, ...] | None) -> None:
        if usual is not None and self.features(shape) != usual:
            own, others = map(self.describe_features, (self.features(shape), usual))
            raise SampleFault(f"is unlike that of other samples: it has {own}, and they {others}")

    # Values.

    def column(self, field: BatchField, rows: BatchRows) -> BatchColumn:
        forms = rows.table.members[field.name]["form"].ravel().tolist()
        dtypes = {form.dtype if form.start else "" for form in set(forms) if form}
        is_plain = len(dtypes) == 1 and dtypes <= PLAIN_DTYPES.keys()
        if is_plain and not (rows.recipe.transform or rows.is_stand_in):
            return DirectArrays(field, rows, forms, PLAIN_DTYPES[dtypes.pop()])
        return DecodedArrays(field, rows)

    def batch_bytes(self, field: BatchField, table: BatchTable) -> list[int]:
        lengths = table.members[field.name]["length"]
        return [2 * lengths.size * int(lengths.max())]  # Halves may be widened.

    def decode(self, name: str, rows: BatchRows, row: int) -> Any:
        arrays = [self._load(name, rows, row, slot) for slot in rows.slots(name, row)]
        return arrays if rows.fields[name].many else next(iter(arrays), None)

    def _load(self, name: str, rows: BatchRows, row: int, slot: int) -> np.ndarray:
        """A view of the member's own bytes."""
        form = rows.table.members[name]["form"][row, slot]
        array, stored = view_array(rows.data.of(name, row, slot), form.suffix)
        if array.dtype.kind == "u" and array.itemsize > 1 and stored != "bfloat16":
            if array.size and array.max() >= 2**63:
                raise SampleFault(f"does not fit int64: it holds {array.max()}")
            array = array.astype(np.int64)  # torch can't compute on the wide unsigned types
        shape = self.delivered(array.shape, "float" in stored)
        self._check_features(shape, rows.readings[row].usual_features.get(name))
        return array.reshape(shape)

    def read(self, name: str, rows: BatchRows, row: int) -> Any:
        value, tensors = self.decode(name, rows, row), []
        for array in as_list(value):
            dtype = batch_dtype(rows.field(name, row), torch_dtype(array.dtype), "")
            check_finite(array, self.may_be_bias)
            check_fits(array, dtype)
            tensors.append(to_tensor(array.copy()).to(dtype))
        return tensors if isinstance(value, list) else next(iter(tensors), None)

    def editable(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.editable(one) for one in value]
        if value is None:
            return None
        tensor = to_tensor(value.copy())
        return tensor.float() if value.dtype == BFLOAT16 else tensor

    # Dropout.

    def reads_dropped(self, members: np.ndarray) -> bool:
        return any(form and form.dtype not in PLAIN_DTYPES for form in members["form"].flat)

    def blank(self, name: str, rows: BatchRows, row: int) -> Any:
        reading, blanks = rows.readings[row], []
        field = reading.fields[name]
        for slot in rows.slots(name, row):
            form = rows.table.members[name]["form"][row, slot]
            if form.dtype in PLAIN_DTYPES:
                blank = np.zeros(self.shape_of(form), PLAIN_DTYPES[form.dtype])
            else:
                blank = np.zeros_like(self._load(name, rows, row, slot))
            if field.null is not None:
                dtype = batch_dtype(field, torch_dtype(blank.dtype), self.loaders_dtype(reading))
                blank = self.null(name, reading, blank.ndim, dtype)
            blanks.append(blank)
        if rows.fields[name].many:
            return blanks
        if not blanks and field.null is not None:
            return self.null(name, reading, None, None)
        return next(iter(blanks), None)

    def null(self, name: str, reading: Reading, axes: int | None, dtype: Any) -> np.ndarray:
        """It takes the member's form, since a batch's must not depend on what is dropped."""
        if (name, axes, dtype) not in reading.nulls:
            null = to_array(torch.as_tensor(reading.fields[name].null))
            try:
                shape = self._null_shape(null, axes)
                if dtype is not None:
                    check_fits(null, dtype)
                    null = to_array(to_tensor(null).to(dtype))
            except SampleFault as fault:
                raise ValueError(f"the null of {name} {fault}") from None
            reading.nulls[name, axes, dtype] = np.ascontiguousarray(null).reshape(shape)
        return reading.nulls[name, axes, dtype]

    def _null_shape(self, null: np.ndarray, axes: int | None) -> ArrayShape:
        if null.ndim == axes:
            return null.shape
        shape = self.delivered(null.shape, torch_dtype(null.dtype).is_floating_point)
        return shape[1:] if len(shape) - 1 == axes and shape[0] == 1 else shape


def _is_array(value: Any) -> bool:
    return isinstance(value, list | tuple) or hasattr(value, "shape")
