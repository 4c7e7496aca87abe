"""The dtype that a field's arrays have in a batch, and the checks on their values.

An array is held by NumPy, with bfloat16 as uint16, and cast by torch.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from wdsloader.basics.lazy import torch
from wdsloader.errors import SampleFault
from wdsloader.fields.field import Field
from wdsloader.fields.tensors import common_dtype, to_array, to_tensor
from wdsloader.media.finite import is_finite

BFLOAT16 = np.dtype(np.uint16)


@functools.cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return to_tensor(np.empty(0, dtype)).dtype


def batch_dtype(field: Field, stored: torch.dtype, loaders: str) -> torch.dtype:
    """The field's own, else the loader's if both that and the stored are floats, else as stored."""
    if field.dtype:
        return getattr(torch, field.dtype)
    if "float" in loaders and stored.is_floating_point:
        return getattr(torch, loaders)
    return torch.float32 if stored == torch.bfloat16 else stored


def in_one_dtype(arrays: Sequence[np.ndarray | None]) -> tuple[list[Any], torch.dtype]:
    """The arrays in a dtype that holds them all."""
    types = {array.dtype for array in arrays if array is not None}
    if len(types) <= 1:
        return list(arrays), torch_dtype(next(iter(types), np.dtype(np.float32)))
    tensors = [None if array is None else to_tensor(array.copy()) for array in arrays]
    dtype = common_dtype([tensor for tensor in tensors if tensor is not None])
    return [None if tensor is None else to_array(tensor.to(dtype)) for tensor in tensors], dtype


@functools.cache
def always_fits(stored: torch.dtype, dtype: torch.dtype) -> bool:
    """Whether no finite value can be spoilt by this cast. Floats may be rounded."""
    if stored.is_floating_point and dtype.is_floating_point:
        return torch.finfo(stored).max <= torch.finfo(dtype).max
    return stored == dtype


def check_finite(array: np.ndarray, may_be_bias: bool) -> None:
    """An attention bias, which holds only 0 and minus infinity, is no damage."""
    if (array.dtype.kind != "f" and array.dtype != BFLOAT16) or is_finite(array):
        return
    tensor = to_tensor(array.copy())
    is_zero = tensor == 0
    if not (may_be_bias and is_zero.any() and (is_zero | tensor.isneginf()).all()):
        raise SampleFault("holds NaN or infinity")


def check_fits(array: np.ndarray, dtype: torch.dtype) -> None:
    """Floats may be rounded, but must not overflow. Whole numbers must stay as they are."""
    if always_fits(torch_dtype(array.dtype), dtype):
        return
    tensor = to_tensor(np.require(array, requirements=["A", "W"]))
    cast = tensor.to(dtype)
    if tensor.is_floating_point() and dtype.is_floating_point:
        fits = is_finite(to_array(cast)) or cast.isfinite().equal(tensor.isfinite())
    else:
        fits = cast.to(tensor.dtype).equal(tensor) and (cast < 0).equal(tensor < 0)
    if not fits:
        raise SampleFault(
            f"does not fit {str(dtype).removeprefix('torch.')}: its values run from "
            f"{tensor.min():g} to {tensor.max():g}. Give it another wl.Field(dtype=...)"
        )
