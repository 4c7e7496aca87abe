"""Takes a value out of a row by a selector, `turns[0].value`, or a template, `edited/{video}`."""

import ast
import fnmatch
import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from shard_tools.tables.formats import plain_name

_STEP = re.compile(r"\[\s*['\"]?([^\]]*?)['\"]?\s*\]|([^.:\[\]]+)")
_SLOT = re.compile(r"\{([^{}]+?)(?::0(\d\d?)d?)?\}")
_SLICE = re.compile(r"(-?\d+)?:(-?\d+)?")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# As Python, JSON or NumPy write a list of texts. NumPy leaves out the commas.
_TEXT_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED})\s*(?:,\s*)?)*\]")


def natural_order(name: str) -> list[Any]:
    """A key that sorts `2.png` before `10.png`."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d{1,99})", name))]


def columns_in(expression: str) -> list[str]:
    """The columns that a selector or a template reads."""
    selectors = [slot[1] for slot in _SLOT.finditer(expression)] or [expression]
    return [(_steps(selector) or [""])[0] for selector in selectors]


def select(values: Mapping[str, Any], expression: str) -> Any:
    """None if the row lacks it. A column of exactly that name wins."""
    if expression in values:
        return values[expression]
    if not _SLOT.search(expression):
        return functools.reduce(_take, _steps(expression), values) if expression else None
    parts = [select(values, slot[1]) for slot in _SLOT.finditer(expression)]
    texts = ["" if part is None else str(part).strip() for part in parts]
    fill = iter(texts)
    return _SLOT.sub(lambda s: next(fill).zfill(int(s[2] or 0)), expression) if all(texts) else None


def unpack(value: Any) -> Any:
    """The list or dict that a cell holds as text, as a CSV's does; else the value itself."""
    if not isinstance(value, str | bytes) or value.lstrip()[:1] not in ("[", "{", b"[", b"{"):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        text = value.strip() if isinstance(value, str) else ""
    try:
        if _TEXT_LIST.fullmatch(text):
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, text)]
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value


@functools.lru_cache(64)
def _steps(selector: str) -> list[str]:
    return [(step[2] or step[1]).strip() for step in _STEP.finditer(selector)]


def _take(value: Any, step: str) -> Any:
    value = unpack(value)
    if isinstance(value, Mapping):
        if step not in value:
            step = next((name for name in value if plain_name(str(name)) == plain_name(step)), step)
        return value.get(step)
    # One file may stand where other rows have a list of them.
    items = list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
    if re.fullmatch(r"-?\d+", step):
        return items[int(step)] if -len(items) <= int(step) < len(items) else None
    if bounds := _SLICE.fullmatch(step):
        return items[int(bounds[1] or 0) : int(bounds[2] or len(items))]
    name, equals, patterns = step.partition("=")
    if not equals:
        return [_take(item, step) for item in items if isinstance(item, Mapping)] or None
    items.sort(key=lambda item: natural_order(str(_take(item, name))))
    return [
        item
        for pattern in patterns.split(",")
        for item in items
        if fnmatch.fnmatchcase(str(_take(item, name)), pattern)
    ]
