"""Notices that results were made by other code. An edit may be harmless, so this only warns."""

import hashlib
import inspect
import logging
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import CodeType
from typing import Any

_logger = logging.getLogger("wdsloader")


def describe_function(fn: Any, transform: Any) -> dict[str, Any]:
    """By bytecode, which has no comments and needs no file. Each version of Python has its own."""
    seen: set[CodeType] = set()
    code = repr([*_reachable(fn, seen), *_reachable(transform, seen)])
    inner = _without_arguments(fn)
    return {
        "function": getattr(inner, "__name__", type(inner).__name__),
        "code": {sys.implementation.cache_tag: hashlib.sha256(code.encode()).hexdigest()[:16]},
    }


def warn_of_other_function(
    label: str, earlier: Iterable[Mapping[str, Any]], now: Mapping[str, Any]
) -> None:
    for one in earlier:
        if one["function"] != now["function"]:
            change = f"and this call has {now['function']}"
        elif one.get("code", {}).keys() == now["code"].keys() and one["code"] != now["code"]:
            change = "whose code, or the transform's, has changed since"
        else:
            continue
        return _logger.warning(
            "%s: holds results of the function %s, %s. They are not computed again, so if they "
            "would differ, use another folder.",
            label, one["function"], change,
        )  # fmt: skip


def _without_arguments(fn: Any) -> Any:
    return _without_arguments(fn.func) if isinstance(fn, partial) else fn


def _reachable(fn: Any, seen: set[CodeType], owner: Any = None) -> Iterator[object]:
    """A function's code, and that of the functions and methods in its file that it names."""
    fn = _without_arguments(fn)
    owner, fn = getattr(fn, "__self__", owner), inspect.unwrap(fn)
    if callable(fn) and not inspect.isroutine(fn):
        owner, fn = fn, inspect.unwrap(getattr(type(fn), "forward", type(fn).__call__))
    code = getattr(fn, "__code__", None)
    if code is None or code in seen:
        return
    seen.add(code)
    for one in _nested(code):
        constants = (c for c in one.co_consts if not isinstance(c, CodeType))
        yield [sorted(map(repr, c)) if isinstance(c, frozenset) else c for c in constants]
        yield one.co_code, one.co_names
        for name in one.co_names:
            for found in (fn.__globals__.get(name), getattr(type(owner), name, None)):
                named = inspect.unwrap(found) if inspect.isfunction(found) else None
                if inspect.isfunction(named) and named.__code__.co_filename == code.co_filename:
                    yield from _reachable(named, seen, owner)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
