"""Reads the text of `--where` into the loader's `(column, op, value)` conditions."""

import ast
import re
from collections.abc import Sequence
from typing import Any

# Conditions as the loader takes them, or as text such as "score >= 0.5".
WhereOption = str | Sequence[str | Sequence[Any]] | None

_QUOTED = r"""(?:"[^"]*"|'[^']*')"""
_WORD = r"""[^\s,'"()\[\]<>=!&|]+"""
# Bare words may have spaces between them, as in a date with a time, but not "and" or "or".
_VALUE = rf"(?:{_QUOTED}|{_WORD}(?: +(?!(?:and|or)\b){_WORD})*)"
_VALUES = rf"{_VALUE}(?:\s*,\s*{_VALUE})*"
_CONDITION = re.compile(
    rf"\s*(?P<column>{_QUOTED}|{_WORD})"
    rf"(?:\s*(?P<op>==|!=|<=|>=|<|>|=)\s*(?P<value>{_VALUE})"  # score >= 0.5
    # task not in (add, remove), where the brackets may be left out
    rf"|\s+(?P<not_in>not\s+)?in\b\s*[(\[]?\s*(?P<values>{_VALUES})\s*,?\s*[)\]]?"
    r"|\s+is\s+(?P<not_null>not\s+)?null)"  # banned is not null
    r"(?:\s+and\s+(?=\S)|\s*$)",  # then another condition, or the end
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[+-]?((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)


def parse_conditions(where: WhereOption) -> list[Any] | None:
    """Text is parsed, and anything else is left for the loader's own checks."""
    if not where:
        return None
    items = [where] if isinstance(where, str) else list(where)
    if len(items) == 3 and isinstance(items[0], str) and re.fullmatch(_WORD, items[0]):
        return [tuple(items)]  # one condition with no list round it
    conditions = []
    for item in items:
        if isinstance(item, str):
            conditions += _parse(item)
        else:
            conditions.append(item)
    return conditions


def _parse(text: str) -> list[Any]:
    if text.lstrip().startswith(("[", "(")):  # copied from a program
        try:
            written = ast.literal_eval(text.strip())
            return [written] if isinstance(written[0], str) else list(written)
        except (ValueError, SyntaxError, LookupError, TypeError):
            raise _malformed(text) from None
    conditions: list[tuple[str, str, Any]] = []
    start = 0
    while not conditions or start < len(text):
        if not (found := _CONDITION.match(text, start)):
            raise _malformed(text)
        column = found["column"].strip("'\"")
        start = found.end()
        if found["op"]:
            conditions.append((column, found["op"], _value(found["value"])))
        elif found["values"]:
            values = [_value(v) for v in re.findall(_VALUE, found["values"])]
            operator = "not in" if found["not_in"] else "in"
            conditions.append((column, operator, values))
        else:
            conditions.append((column, "is null", not found["not_null"]))
    return conditions


def _value(text: str) -> Any:
    """007 is a name, as it is in a table."""
    if text[0] in "'\"":
        return text[1:-1]
    if text.lower() in ("null", "none"):
        raise ValueError(f"--where tests for {text} with 'COLUMN is null' or 'COLUMN is not null'")
    if _NUMBER.fullmatch(text):
        if text.lstrip("+-").isdigit():
            return int(text)
        return float(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _malformed(text: str) -> ValueError:
    return ValueError(
        f"--where takes conditions such as 'score >= 0.5', 'task in add,remove' or 'banned is "
        f"null', in quotes and joined by 'and', not {text!r}"
    )
