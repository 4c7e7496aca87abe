"""Settles one type for each index column from all its values, so that every shard agrees."""

import math
import re
from collections.abc import Mapping, Sequence, Set
from datetime import date, datetime
from typing import Any

import pyarrow as pa

_BLANKS = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "-"})
_CLOCK = r"\d{4}-\d\d-\d\d[t ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?"
_CELL = re.compile(
    r"(?P<int>[+-]?(?:0|[1-9]\d{0,17}))"
    r"|(?P<digits>[+-]?\d+)"  # 007, or too long for an integer: a name
    r"|(?P<dotted>[+-]?[1-9]\d{0,2}\.\d{3})"  # 12.000 is twelve, or twelve thousand
    r"|(?P<dots>[+-]?[1-9]\d{0,2}(?:\.\d{3}){2,5})"
    r"|(?P<float>[+-]?(?:(?:\d+\.\d*|\.\d+)(?:e[+-]?\d+)?|\d+e[+-]\d+|inf))"
    r"|(?P<grouped>[+-]?[1-9]\d{0,2},\d{3})"  # 1,234 is a thousand or a fraction
    r"|(?P<thousands>[+-]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?)"
    r"|(?P<comma>[+-]?(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+),\d+(?:e[+-]?\d+)?)"
    r"|(?P<bool>true|false)"
    r"|(?P<date>\d{4}-\d\d-\d\d)"
    rf"|(?P<time>{_CLOCK})"
    rf"|(?P<zoned>{_CLOCK}(?:z|[+-]\d\d(?::?\d\d)?))"
    r"|(?P<local_date>(?:\d\d?[./ -](?:\d\d?|[a-z]{3})[./ -]\d{4}|\d{4}/\d\d?/\d\d?)(?: .*)?)",
    re.ASCII,
)
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # as Japanese keyboards type
_POINTS = frozenset({"int", "float", "dotted"})
_COMMAS = frozenset({"int", "comma", "grouped"})
_DOTS = frozenset({"dotted", "dots"})
_MOMENTS = frozenset({"date", "time", "zoned"})


class Moment(str):
    """A date or a time from a typed table, as ISO text."""


class Duration(Moment):
    """A length of time from a typed table, as a count of the table's own unit."""

    seconds: float

    @classmethod
    def of(cls, count: int, unit: str) -> "Duration":
        duration = cls(count)
        duration.seconds = count / 1000 ** ("s", "ms", "us", "ns").index(unit)
        return duration


def is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, str | int | float | date)


def kind_of(value: Any, from_text: bool) -> str:
    """`from_text` is for the cells of a text table, where a number is told by its looks."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "blank"
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        return "int" if -(2**63) <= value < 2**63 else "digits"
    if isinstance(value, float):
        return "float"
    if not (isinstance(value, Moment | date) or (from_text and isinstance(value, str))):
        return "text"
    cell = _narrow(str(value)).strip().lower()
    found = _CELL.fullmatch(cell)
    kind = str(found.lastgroup) if found else "blank" if cell in _BLANKS else "text"
    try:
        return kind if kind not in _MOMENTS or _to_moment(cell) else "text"
    except ValueError:  # such as 2024-13-40
        return "text"


def thousands_columns(kinds: Mapping[str, Set[str]]) -> set[str]:
    """The columns in which 12.000 is twelve thousand, since the table has decimal commas."""
    if not any(
        "comma" in found and found <= {"blank", *_COMMAS, *_DOTS} for found in kinds.values()
    ):
        return set()
    return {name for name, found in kinds.items() if found & _DOTS and "float" not in found}


def settle_type(kinds: Set[str], thousands: bool = False) -> pa.DataType:
    kinds = {"int" if thousands and kind in _DOTS else kind for kind in kinds} - {"blank"}
    if kinds == {"bool"}:
        return pa.bool_()
    if kinds == {"int"}:
        return pa.int64()
    if kinds == {"date"}:
        return pa.date32()
    if kinds == {"zoned"} or kinds - {"date"} == {"time"}:
        return pa.timestamp("us", "UTC" if "zoned" in kinds else None)
    is_number = kinds <= _POINTS or (kinds <= _COMMAS and "comma" in kinds)
    return pa.float64() if kinds and is_number else pa.string()


def doubt_about(name: str, kinds: Set[str], thousands: bool = False) -> str | None:
    """Why a column that has numbers or dates in it is stored as text, or how it was read."""
    if settle_type(kinds, thousands) != pa.string():
        if thousands:
            return f"the table has decimal commas, so 12.000 in {name!r} is read as 12000"
        if kinds & _POINTS and "date" in re.findall("[a-z]+", name.lower()):
            return f"the column {name!r} is stored as numbers; write dates as 2024-03-01"
        return None
    if "digits" in kinds:
        return None
    if "text" not in kinds and kinds & {"comma", "grouped", "thousands"}:
        cause = "has commas that may mark thousands or decimals; write them as 1234 or 1.234"
    elif kinds & (_POINTS | _COMMAS):
        cause = "has cells that are not numbers"
    elif kinds & {"local_date", *_MOMENTS}:
        cause = "has dates that are not all in one ISO form, such as 2024-03-01"
    else:
        return None
    return f"the column {name!r} is stored as text, as it {cause}"


def to_array(values: Sequence[Any], type: pa.DataType, thousands: bool = False) -> pa.Array:
    if type == pa.string():
        return pa.array([None if kind_of(v, False) == "blank" else str(v) for v in values], type)
    return pa.array([_convert(value, type, thousands) for value in values], type)


def _convert(value: Any, type: pa.DataType, thousands: bool) -> Any:
    if kind_of(value, True) == "blank":
        return None
    value = _narrow(value) if isinstance(value, str) else value
    if type == pa.bool_():
        return str(value).strip().lower() == "true"
    if pa.types.is_temporal(type):
        moment = _to_moment(str(value))
        return moment.date() if pa.types.is_date(type) else moment
    if isinstance(value, str) and (thousands or "," in value):
        value = value.replace(".", "").replace(",", ".")
    return int(value) if type == pa.int64() else float(value)


def _narrow(text: str) -> str:
    return text if text.isascii() else text.translate(_FULL_WIDTH)


def _to_moment(text: str) -> datetime:
    return datetime.fromisoformat(text.strip().upper())
