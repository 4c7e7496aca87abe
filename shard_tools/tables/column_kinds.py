"""Settles one type for each index column from all its values, so that every shard agrees."""

import math
import re
from collections.abc import Mapping, Sequence, Set
from datetime import date, datetime
from typing import Any, NamedTuple

import pyarrow as pa

from wdsloader import DataError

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
    rf"|(?P<zoned>{_CLOCK}(?:z|[+-]\d\d(?::?\d\d)?))",
    re.ASCII,
)
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # as Japanese keyboards type
_GROUPING_SPACE = re.compile(r"(?<=\d)[\xa0\u202f](?=\d{3})")  # as French spreadsheets save 1200
# The cells that are numbers under a decimal point, and under a decimal comma.
_POINTS = frozenset({"int", "float", "dotted", "grouped", "thousands"})
_COMMAS = frozenset({"int", "comma", "grouped", "dotted", "dots"})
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


class ColumnType(NamedTuple):
    """`decimal` is the mark before a number's fraction. The other mark groups its thousands."""

    type: pa.DataType
    decimal: str = "."


class TwoReadings(DataError):
    """A column has numbers such as 1,234, and nothing tells a fraction from thousands."""


def column_types(
    kinds: Mapping[str, Set[str]], decimal: str | None = None
) -> dict[str, ColumnType]:
    """From the `kind_of` each column's cells. `decimal` settles the columns that their own cells
    don't, and "" keeps those as text."""
    has_commas = any("comma" in found and found <= {"blank", *_COMMAS} for found in kinds.values())
    types: dict[str, ColumnType] = {}
    for name, found in kinds.items():
        found = found - {"blank"}
        marks = [mark for mark, fitting in ((".", _POINTS), (",", _COMMAS)) if found <= fitting]
        # Addresses like 192.168.100.200, and boxes like 100,200,300, stay text.
        if not (marks and found - {"int"}) or found in ({"dots"}, {"thousands"}):
            types[name] = ColumnType(_plain_type(found))
            continue
        if len(marks) == 2 and decimal is not None:
            marks = list(decimal)
        elif len(marks) == 2 and ("grouped" in found or has_commas):
            example = "1,250" if "grouped" in found else "1.250"
            raise TwoReadings(
                f"the column {name!r} is ambiguous: in numbers like {example}, the mark may stand "
                "before decimals or between thousands"
            )
        if not marks:
            types[name] = ColumnType(pa.string())
        else:
            is_whole = marks[0] == "," and found <= {"int", "dotted", "dots"}
            is_whole |= marks[0] == "." and found <= {"int", "grouped"}
            types[name] = ColumnType(pa.int64() if is_whole else pa.float64(), marks[0])
    return types


def _plain_type(kinds: Set[str]) -> pa.DataType:
    if kinds == {"bool"}:
        return pa.bool_()
    if kinds == {"int"}:
        return pa.int64()
    if kinds == {"date"}:
        return pa.date32()
    if kinds == {"zoned"}:
        return pa.timestamp("us", "UTC")
    return pa.timestamp("us") if kinds - {"date"} == {"time"} else pa.string()


def to_array(values: Sequence[Any], type: pa.DataType, decimal: str = ".") -> pa.Array:
    if type == pa.string():
        return pa.array([None if kind_of(v, False) == "blank" else str(v) for v in values], type)
    return pa.array([_convert(value, type, decimal) for value in values], type)


def _convert(value: Any, type: pa.DataType, decimal: str) -> Any:
    if kind_of(value, True) == "blank":
        return None
    value = _narrow(value) if isinstance(value, str) else value
    if type == pa.bool_():
        return str(value).strip().lower() == "true"
    if pa.types.is_temporal(type):
        moment = _to_moment(str(value))
        return moment.date() if pa.types.is_date(type) else moment
    if isinstance(value, str):
        value = value.replace("." if decimal == "," else ",", "").replace(",", ".")
    return int(value) if type == pa.int64() else float(value)


def _narrow(text: str) -> str:
    return text if text.isascii() else _GROUPING_SPACE.sub("", text.translate(_FULL_WIDTH))


def _to_moment(text: str) -> datetime:
    return datetime.fromisoformat(text.strip().upper())
