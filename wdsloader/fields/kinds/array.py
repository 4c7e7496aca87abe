"""The array kind, for embeddings, token ids and the like, and what latents share with it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from wdsloader.errors import DataError, SampleFault
from wdsloader.fields.field import Field, KindName
from wdsloader.fields.kind import BatchField, Candidates, Kind, Rows
from wdsloader.fields.sample_plan import DecodedSample, OpenSample, SamplePlan
from wdsloader.fields.stacking import (
    as_list,
    batch_dtype,
    check_values,
    pack_with_masks,
    stack_with_mask,
)
from wdsloader.fields.tensors import to_array, to_tensor
from wdsloader.lazy import torch
from wdsloader.media.arrays import likely_start, view_array, view_numbers
from wdsloader.media.members import Member

_SMALLEST_VERBATIM = 2**18  # A smaller array is copied sooner than its place is worked out.


class Array(Kind):
    name: ClassVar[KindName] = "array"
    member_kinds = ("array",)
    settings = ("dtype", "null")
    follows_loaders_dtype = True

    def claims(self, found: Candidates) -> bool:
        is_absent = not found.named and not found.field.columns
        return found.has("array") or (is_absent and _is_array(found.field.null))

    def check(self, field: BatchField, fields: Any, recipe: Any) -> None:
        if field.spec.null is not None and not _is_array(field.spec.null):
            raise TypeError(f"the field {field.name} is an array, so its null must be a tensor")

    def batch_bytes(self, field: BatchField, samples: Sequence[SamplePlan]) -> int:
        by_row = [sample.members.get(field.name, ()) for sample in samples]
        longest = max([member.length for own in by_row for member in own], default=0)
        return 2 * len(samples) * max(map(len, by_row)) * longest  # Halves may be widened.

    def verbatim_parts(
        self, field: BatchField, samples: Sequence[SamplePlan]
    ) -> Sequence[tuple[int, Member, int]]:
        name, recipe, parts = field.name, samples[0].reading.recipe, []
        for row, sample in enumerate(samples):
            if sample.skip or name in sample.dropped or recipe.transform:
                return ()
            for member in sample.members.get(name, ()):
                if not (start := _numbers_start(member)):
                    return ()
                parts.append((row, member, start))
        forms = {tuple([member.shape for member in s.members.get(name, ())]) for s in samples}
        return parts if recipe.pack or len(forms) == 1 else ()

    def decode(self, name: str, sample: OpenSample) -> Any:
        members = sample.members(name)
        return self._load(name, members[0], sample) if members else None

    def _load(self, name: str, member: Member, sample: OpenSample) -> np.ndarray:
        """A view of the member's own bytes, which only `collate` copies."""
        read, found = sample.data.of, None
        if start := _numbers_start(member):  # They may lie apart from their header, in the batch.
            found = view_numbers(read(member, 0, start), read(member, start), member.suffix)
        array, stored = found or view_array(read(member), member.suffix)
        if array.dtype.kind == "u" and array.itemsize > 1 and stored != "bfloat16":
            if array.size and array.max() >= 2**63:
                raise SampleFault(f"does not fit int64: it holds {array.max()}")
            array = array.astype(np.int64)  # torch can't compute on the wide unsigned types
        self._check_shape(name, array.shape, sample)
        return array

    def _check_shape(self, name: str, shape: tuple[int, ...], sample: OpenSample) -> None:
        plan = sample.plan
        is_moved = plan.flip or plan.geometry.size != plan.original
        if is_moved and plan.original in (shape[-2:], shape[:2]):
            sample.doubt(
                name,
                "has its picture's size, but an array is not resized or flipped with it. "
                'For a region, use wl.Field(..., kind="mask")',
            )

    def read(self, name: str, sample: OpenSample) -> Any:
        value, tensors = super().read(name, sample), []
        for tensor in as_list(value):
            dtype = batch_dtype(sample.field(name), tensor.dtype, "")
            check_values(tensor, dtype, self.must_be_finite)
            tensors.append(tensor.to(dtype))
        return tensors if isinstance(value, list) else next(iter(tensors), None)

    def editable(self, value: Any) -> Any:
        if value is None or isinstance(value, list):
            return value and [self.editable(one) for one in value]
        tensor = to_tensor(value.copy())
        return tensor.float() if tensor.dtype == torch.bfloat16 else tensor

    def blank(self, field: Field, value: Any) -> Any:
        if field.null is None:
            return None if value is None else np.zeros_like(value)
        null = torch.as_tensor(field.null)
        if value is not None:  # A batch's shape and dtype must not depend on what is dropped.
            null = null.squeeze(0) if null.ndim == value.ndim + 1 else null  # an encoder's batch
            like = null.to(to_tensor(np.empty(0, value.dtype)).dtype)
            null = like if like.double().equal(null.double()) else null
        return to_array(null)

    def extents(self, name: str, sample: DecodedSample) -> Sequence[Sequence[int]]:
        return [array.shape[:1] or (1,) for array in as_list(sample.values.get(name))]

    def has_mask(self, field: BatchField) -> bool:
        return True

    def collate(self, field: BatchField, rows: Rows) -> dict[str, Any]:
        """The mask covers all axes but the last, which holds features if there are several."""
        arrays = rows.values(field.name)
        present = [array for array in arrays if array is not None]
        check_batchable(field, rows, {(a.ndim, a.shape[-1] if a.ndim > 1 else 0) for a in present})
        axes = present[0].ndim if present else 1
        masked = slice(-1 if axes > 1 else None)
        if rows.recipe.pack:
            return pack_with_masks(field, rows, lambda array: array.shape[masked])
        batch, mask = stack_with_mask(field, arrays, rows, (0,) * axes, masked)
        return {field.name: batch, f"{field.name}_mask": mask}


def _numbers_start(member: Member) -> int:
    is_large = member.length >= _SMALLEST_VERBATIM
    return likely_start(member.suffix, member.length, member.shape) if is_large else 0


def _is_array(null: Any) -> bool:
    return hasattr(null, "shape") or isinstance(null, list | tuple)


def check_batchable(field: BatchField, rows: Rows, forms: set[Any]) -> None:
    if len(forms) > 1:
        shapes = [getattr(value, "shape", None) for value in rows.values(field.name)]
        samples = ", ".join(sample.plan.place for sample in rows.samples)
        found = [tuple(shape) for shape in shapes if shape is not None] or sorted(forms)
        null = "" if field.spec.null is None else " with its null"
        raise DataError(
            f"{field.name} can't be batched{null}: its shapes are {found}, in {samples}"
        )
