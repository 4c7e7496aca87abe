"""The one rule for a column whose values arrive in parts: by shard, by append or by annotation."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from wdsloader.errors import DataError


def is_number_type(type: pa.DataType) -> bool:
    return pa.types.is_integer(type) or pa.types.is_floating(type)


def is_text_type(type: pa.DataType) -> bool:
    return type in (pa.string(), pa.large_string())


def common_type(name: str, types: Iterable[pa.DataType]) -> pa.DataType:
    """The type that holds the values of all parts, so that one filter can compare them.

    Whole numbers widen to fractions, and dates to times. Give `pa.null()` for a part that has only
    nulls, which fits any type. Any other mix is refused.
    """
    distinct = set(types) - {pa.null()}
    if len(distinct) <= 1:
        return next(iter(distinct), pa.null())
    if all(map(pa.types.is_integer, distinct)):
        return pa.int64()
    if all(map(is_number_type, distinct)):
        return pa.float64()
    if all(map(is_text_type, distinct)):
        return pa.string()
    if distinct == {pa.date32(), pa.timestamp("us")}:
        return pa.timestamp("us")
    found = " and ".join(sorted(map(str, distinct)))
    raise DataError(
        f"the column {name!r} can't hold values of both {found}. "
        "Mend its values, or give it another name."
    )


def type_of_values(part: pa.Array | pa.ChunkedArray) -> pa.DataType:
    """A part's type, for `common_type`."""
    return part.type if part.null_count < len(part) else pa.null()


def values_differ(one: pa.ChunkedArray, other: pa.ChunkedArray) -> np.ndarray:
    """Row by row, whatever their types. Null is the same as null, and NaN as NaN."""
    import pyarrow.compute as pc  # slow to import

    if one.equals(other):
        return np.zeros(len(one), bool)
    try:
        both_nan = pc.and_(pc.not_equal(one, one), pc.not_equal(other, other))
        is_equal = np.asarray(pc.or_(pc.equal(one, other), both_nan).fill_null(False))
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # lists, or types that have changed
        pairs = zip(one.to_pylist(), other.to_pylist(), strict=True)
        return np.array([ours != theirs for ours, theirs in pairs], bool)
    both_null = np.asarray(one.is_null()) & np.asarray(other.is_null())
    return ~(is_equal | both_null)
