"""Takes a value out of a row by a selector, `turns[0].value`, or a template, `edited/{video}`."""

import ast
import fnmatch
import functools
import json
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from shard_tools.tables.formats import plain_name

_STEP = re.compile(r"\[\s*['\"]?([^\]]*?)['\"]?\s*\]|([^.:\[\]]+)")
_SLOT = re.compile(r"\{([^{}]+?)(?::0(\d\d?)d?)?\}")
_HEAD = re.compile(r"[^:\[]+")
_PATH_PARTS = ("name", "stem", "parent")
_SLICE = re.compile(r"(-?\d+)?:(-?\d+)?")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# As Python, JSON or NumPy write a list of texts. NumPy leaves out the commas.
_TEXT_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED})\s*(?:,\s*)?)*\]")


def natural_order(name: str) -> list[Any]:
    """A key that sorts `2.png` before `10.png`."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d{1,99})", name))]


def columns_in(selector: str) -> list[str]:
    """The columns that a selector reads."""
    slots = [slot[1] for slot in _SLOT.finditer(selector)]
    return [(_steps(part) or [""])[0] for part in slots or selector.split("|")]


def select(values: Mapping[str, Any], selector: str) -> Any:
    """None if the row lacks it. A column of exactly that name wins."""
    if selector in values:
        return values[selector]
    if _SLOT.search(selector):
        return _filled(values, selector)
    if "|" in selector:
        found = (select(values, part) for part in selector.split("|"))
        present = [value for value in found if not is_blank(value)]
        return present[0] if len(present) == 1 else present
    head = _HEAD.match(selector)  # A tar's `meta.json` has a dot in its name.
    if head and head[0] in values:
        return functools.reduce(_take, _steps(selector[head.end() :]), values[head[0]])
    return functools.reduce(_take, _steps(selector), values) if selector else None


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list):
        return not value
    return value is None or (isinstance(value, float) and value != value)


def _filled(values: Mapping[str, Any], template: str) -> str | list[Any] | None:
    """A slot that holds a list gives a list."""
    for slot in _SLOT.finditer(template):
        if isinstance(items := unpack(select(values, slot[1])), list):
            return [_filled({**values, slot[1]: item}, template) for item in items]
        if is_blank(items):
            return None

    def text(slot: re.Match[str]) -> str:
        return str(select(values, slot[1])).strip().zfill(int(slot[2] or 0))

    return _SLOT.sub(text, template)


def unpack(value: Any) -> Any:
    """The list or dict that a cell holds as text, as a CSV's does; else the value itself."""
    value = getattr(value, "content", value)  # of a tar's member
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
    if isinstance(value, str) and step in _PATH_PARTS:
        return str(getattr(PurePosixPath(value.strip().replace("\\", "/")), step))
    # One file may stand where other rows have a list of them.
    if value is None:
        return None
    items = list(value) if isinstance(value, list | tuple) else [value]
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
