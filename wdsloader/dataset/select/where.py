"""Filters on columns and shapes."""

import numbers
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from wdsloader.dataset.format.column_types import is_number_type, is_text_type
from wdsloader.errors import DataError

_COMPARISONS = {
    "==": "equal", "=": "equal", "!=": "not_equal", "<": "less", "<=": "less_equal",
    ">": "greater", ">=": "greater_equal",
}  # fmt: skip
OPERATORS = (*_COMPARISONS, "in", "not in", "is null")
SHAPE_COLUMNS = ("height", "width", "frames", "seconds")
_STORED, _OWN = "column:", "picture:"  # before one of those names, they say which is meant


class Condition(NamedTuple):
    column: str
    op: str
    value: Any


def parse_where(where: Sequence[Sequence[Any]] | None) -> list[Condition]:
    example = "[('score', '>=', 0.5)]"
    if where is None:
        return []
    if not isinstance(where, list | tuple):
        raise TypeError(f"where is a list of (column, op, value), like {example}, not {where!r}")
    conditions = []
    if where and isinstance(where[0], str):  # one condition with no list round it
        where = [where]
    for item in where:
        if not isinstance(item, list | tuple) or len(item) != 3 or not isinstance(item[0], str):
            raise ValueError(
                f"where is a list of (column, op, value), like {example}, not {item!r}"
            )
        column, op, value = item
        if op not in OPERATORS:
            raise ValueError(f"an op in where is one of {', '.join(OPERATORS)}, not {op!r}")
        takes_list = op in ("in", "not in")
        if takes_list != isinstance(value, list | tuple | set | frozenset | range):
            wanted = "a list of values" if takes_list else "one value"
            raise ValueError(f"{column} {op} takes {wanted}, not {value!r}")
        if op == "is null" and not isinstance(value, bool):
            raise ValueError(f"{column} is null takes True or False, not {value!r}")
        if value is None:
            raise ValueError(f"nothing compares with None: write ({column!r}, 'is null', True)")
        if takes_list:
            value = list(value)
        conditions.append(Condition(column, op, value))
    return conditions


class Filter:
    """Applies conditions to one group of samples after another.

    A null differs from every value, and in a column of flags it is False, so `!=`, `not in` and
    `== False` keep it. It is neither larger nor smaller than any value.
    """

    def __init__(self, conditions: Sequence[Condition], label: str) -> None:
        self._conditions, self._label = conditions, label
        names = {condition.column for condition in conditions}
        self.needs_shapes = any(_shape_of(name) for name in names)
        # Those that it needs, and those that it reads too if the data has them.
        self.columns = sorted({name.removeprefix(_STORED) for name in names if not _shape_of(name)})
        self.wanted = sorted({*self.columns, *names.intersection(SHAPE_COLUMNS)})

    def keeps(
        self, columns: Mapping[str, Any], shapes: np.ndarray | None, among: np.ndarray
    ) -> np.ndarray:
        """Those of `among` that meet every condition."""
        keep = among.copy()
        if not len(among):
            return keep
        for name, op, value in self._conditions:
            if not (side := _shape_of(name)):
                keep &= self._test(name, columns[name.removeprefix(_STORED)], op, value)
                continue
            assert shapes is not None
            own = pa.chunked_array([np.ascontiguousarray(shapes[side])])
            passes = self._test(name, own, op, value)
            if name in columns:
                self._check_alike(Condition(name, op, value), columns[name], passes, among)
            keep &= passes
        return keep

    def _check_alike(
        self, condition: Condition, stored: pa.ChunkedArray, passes: np.ndarray, among: np.ndarray
    ) -> None:
        """A bare `height` may mean the picture's or a column's, as long as both choose alike."""
        name, op, value = condition
        differs = self._test(name, stored, op, value) != passes
        if (differs & among & np.asarray(stored.is_valid())).any():
            raise DataError(
                f"{self._label}: where names {name!r}, but the set's column {name} and its "
                f"pictures' own {name} choose other samples. Write {_STORED + name!r} or "
                f"{_OWN + name!r}."
            )

    def _test(self, name: str, column: pa.ChunkedArray, op: str, value: Any) -> np.ndarray:
        import pyarrow.compute as pc  # slow to import, and most runs have no filter

        if op == "is null":
            return np.asarray(column.is_null()) == value
        values = [value] if op in _COMPARISONS else value
        if pa.types.is_boolean(column.type):
            values = [bool(one) if _is_bit(one) else one for one in values]
        null_passes = _null_passes(op, values)
        if column.null_count == len(column):
            return np.full(len(column), null_passes)
        try:
            alike, values = _comparable(column, values)
            if op in _COMPARISONS:
                passes = pc.call_function(_COMPARISONS[op], [alike, values[0]])
            else:
                passes = pc.is_in(alike, value_set=values)
                passes = pc.invert(passes) if op == "not in" else passes
        except (pa.ArrowException, ValueError, TypeError, OverflowError):
            raise DataError(
                f"{self._label}: where can't compare the column {name!r}, of type {column.type}, "
                f"with {value!r}"
            ) from None
        if column.null_count:
            passes = pc.if_else(column.is_null(), null_passes, passes)
        return np.asarray(passes)

    def check(self, known: Collection[str]) -> None:
        """Raise unless the data has the columns."""
        if lacking := [name for name in self.columns if name not in known and name != "key"]:
            names = ", ".join(dict.fromkeys(["key", *SHAPE_COLUMNS, *known]))
            raise DataError(
                f"{self._label}: where names the column {lacking[0]!r}, but the data has {names}"
            )


def _shape_of(name: str) -> str | None:
    side = name.removeprefix(_OWN)
    return side if side in SHAPE_COLUMNS else None


def _is_bit(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and value in (0, 1)


def _null_passes(op: str, values: Sequence[Any]) -> bool:
    is_named = any(value is False or value is np.False_ for value in values)
    if op in ("!=", "not in"):
        return not is_named
    return is_named and op in ("==", "=", "in")


def _comparable(column: pa.ChunkedArray, values: list[Any]) -> tuple[pa.ChunkedArray, pa.Array]:
    is_dated = pa.types.is_date(column.type) or pa.types.is_timestamp(column.type)
    if values and (is_dated or any(isinstance(value, date) for value in values)):
        moments = [_moment(value) for value in values]
        if is_text_type(column.type):
            texts = column.combine_chunks().dictionary_encode()
            parsed = [_instant(_moment(text)) for text in texts.dictionary.to_pylist()]
            column = pa.array(parsed, pa.timestamp("us")).take(texts.indices)
        elif not is_dated:
            raise TypeError(column.type)
        if not any(isinstance(moment, datetime) for moment in moments):  # A day is the whole day.
            return column.cast(pa.date32(), safe=False), pa.array(moments, pa.date32())
        instants = pa.array(map(_instant, moments), pa.timestamp("us"))
        return column.cast(instants.type, safe=False), instants
    if (
        is_number_type(column.type)
        and values
        and all(isinstance(value, bool | np.bool_) for value in values)
    ):
        return column.cast(pa.bool_()), pa.array(values)  # flags that were saved as 0 and 1
    # In the column's own precision, so that a stored float32 0.7 is >= 0.7.
    are_floats = pa.types.is_floating(column.type) and all(isinstance(v, float) for v in values)
    if are_floats or not values:
        return column, pa.array(values, column.type)
    return column, pa.array(values)


def _moment(value: Any) -> date:
    if isinstance(value, date):
        return value
    text = str.strip(value)
    if len(text) <= len("2024-03-01"):
        return date.fromisoformat(text)
    return datetime.fromisoformat(text)


def _instant(moment: date) -> datetime:
    """In UTC, which a time with no zone is taken to be."""
    if not isinstance(moment, datetime):
        return datetime(moment.year, moment.month, moment.day)
    if moment.tzinfo:
        return moment.astimezone(UTC).replace(tzinfo=None)
    return moment
