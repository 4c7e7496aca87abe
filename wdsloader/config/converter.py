"""YAML nodes to options, led by the annotations of whatever takes them."""

import dataclasses
import datetime
import functools
import inspect
import os
import re
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from yaml import MappingNode, Node, SequenceNode

import wdsloader
from wdsloader.basics.checks import unknown
from wdsloader.config.document import (
    UNQUOTED,
    KeyValue,
    RecipeError,
    check_tag,
    entries,
    inside,
    shown,
)
from wdsloader.dataset.shards import absolute
from wdsloader.errors import SampleFault
from wdsloader.geometry.policy import ResizePolicy
from wdsloader.media.arrays import decode_array
from wdsloader.storage import is_remote

POLICIES = {
    name: value
    for name, value in sorted(vars(wdsloader).items())
    if isinstance(value, type) and ResizePolicy in value.__mro__[1:]
}


@dataclasses.dataclass
class _ArrayFile:
    """Stands for an array, such as the empty prompt's embedding."""

    file: os.PathLike[str]

    def read(self) -> Any:
        path = Path(self.file)
        if path.suffix not in (".npy", ".safetensors"):
            raise ValueError(f"can't read an array from {path}: it must be .npy or .safetensors")
        try:
            return decode_array(path.read_bytes(), path.suffix[1:])
        except (OSError, SampleFault) as error:
            raise ValueError(f"can't read an array from {path}: {error}") from None


_CODE_OPTIONS = ("group", "transform")
# Where an annotation says less, or more, than what is accepted.
_HINTS = {
    "dtype": str | None,
    "null": str | _ArrayFile | Sequence[Any] | None,
    "resize": ResizePolicy | None,
    "where": Sequence[Any] | None,
}
_MAX_VALUES = 200_000  # aliases can multiply a small file

_NULLS = ("", "~", "null", "none")
_BOOLEANS = {"true": True, "false": False}
_SWITCHES = _BOOLEANS | {"yes": True, "no": False, "on": True, "off": False}
_NUMBER = re.compile(r"[-+]?((\d[\d_]{,40}\.?|\.\d)[\d_]{,40}(e[-+]?\d{1,3})?|\.?inf)", re.I)
_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    os.PathLike: "a path",
    Sequence: "a list in [ ]",
    tuple: "a list in [ ]",
    Mapping: "a mapping",
    ResizePolicy: "a mapping such as {type: Cover, height: 512, width: 512}",
    types.NoneType: "null",
}


@functools.cache
def parameters(cls: Any) -> dict[str, Any]:
    """The annotation of each of a class's arguments."""
    annotated = cls if dataclasses.is_dataclass(cls) else cls.__init__
    hints = typing.get_type_hints(annotated)
    return {name: _HINTS.get(name, hints[name]) for name in inspect.signature(cls).parameters}


class Converter:
    """Reads each node as the type that its key takes, and raises RecipeError if it can't.

    `folder` is where relative paths start. A `key` is a place such as `data[1].weight`, and `kinds`
    are the types that may stand there, each with the types of its items.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._count = folder, 0

    def arguments(self, cls: type, found: Mapping[str, KeyValue], key: str) -> dict[str, Any]:
        hints, arguments = parameters(cls), {}
        for name, entry in found.items():
            if name not in hints:
                allowed = [known for known in hints if known not in _CODE_OPTIONS]
                raise RecipeError(_at(key, unknown("key", name, allowed)), entry.key)
            if name in _CODE_OPTIONS:
                fix = f"Pass {name}=... to from_config"
                raise RecipeError(
                    f"{name} is a Python object, which a recipe can't hold. {fix}", entry.key
                )
            arguments[name] = self.convert(entry.value, hints[name], inside(key, name))
        return arguments

    def convert(self, node: Node, hint: Any, key: str) -> Any:
        check_tag(node, key)
        self._count += 1
        if self._count > _MAX_VALUES:
            raise RecipeError(f"has over {_MAX_VALUES:,} values, the limit for a recipe")
        kinds = _kinds(hint)
        if isinstance(node, MappingNode):
            return self._mapping(node, kinds, key)
        if not isinstance(node, SequenceNode):
            return self._scalar(node, kinds, key)
        inner = kinds.get(Sequence) or kinds.get(tuple) or kinds.get(Any)
        if not inner:
            raise _mismatch(node, kinds, key)
        return [self.convert(item, inner[0], f"{key}[{i}]") for i, item in enumerate(node.value)]

    def _mapping(self, node: Node, kinds: Mapping[Any, Any], key: str) -> Any:
        found = entries(node, key)
        if inner := kinds.get(Mapping) or kinds.get(Any):
            return {
                name: self.convert(entry.value, inner[-1], inside(key, name))
                for name, entry in found.items()
            }
        if ResizePolicy in kinds:
            cls: Any = self._policy_class(node, found.pop("type", None), key)
        else:
            cls = next(filter(dataclasses.is_dataclass, kinds), None)
        if cls is None:
            raise _mismatch(node, kinds, key)
        arguments = self.arguments(cls, found, key)
        for name, parameter in inspect.signature(cls).parameters.items():
            if parameter.default is parameter.empty and name not in arguments:
                raise RecipeError(f"{inside(key, name)} is missing: {cls.__name__} needs it", node)
        try:
            made = cls(**arguments)
            return made.read() if isinstance(made, _ArrayFile) else made
        except (TypeError, ValueError) as error:
            raise RecipeError(_at(key, str(error)), node) from None

    def _policy_class(self, node: Node, named: KeyValue | None, key: str) -> type:
        if named is None:
            raise RecipeError(f"{key} needs a type, one of {', '.join(POLICIES)}", node)
        name = self.convert(named.value, str, inside(key, "type"))
        if name not in POLICIES:
            raise RecipeError(_at(key, unknown("type", name, POLICIES)), named.key)
        return POLICIES[name]

    def _scalar(self, node: Node, kinds: Mapping[Any, Any], key: str) -> Any:
        text, word = node.value, node.value.lower()
        if node.tag == UNQUOTED:
            if Any in kinds:
                return _untyped(text)
            if word in _NULLS:
                if types.NoneType in kinds:
                    return None
                raise _mismatch(node, kinds, key)
            if bool in kinds and word in _SWITCHES:
                return _SWITCHES[word]
            if (number := _number_among(kinds, text)) is not None:
                return number
        if os.PathLike in kinds:
            if text:
                return self._place(node, key)
        elif str in kinds or Any in kinds:
            return text
        raise _mismatch(node, kinds, key)

    def _place(self, node: Node, key: str) -> str:
        text = node.value.removeprefix("file://")
        if text.startswith("pipe:"):
            fix = "Pass it as data=... to from_config"
            raise RecipeError(f"{key} is a shell command, which a recipe can't run. {fix}", node)
        if is_remote(text):
            return text
        return absolute(self._folder / os.path.expanduser(text))


def _kinds(hint: Any) -> dict[Any, tuple[Any, ...]]:
    """The types that an annotation allows, each with those of its items."""
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return {kind: items for option in inner for kind, items in _kinds(option).items()}
    if origin is typing.Literal:  # Whatever takes the choice checks it, and lists the others.
        return {type(choice): (Any,) for choice in inner}
    if origin is Collection:
        origin = Sequence
    return {origin or hint: inner or (Any,)}


def _number(text: str) -> int | float | None:
    if not _NUMBER.fullmatch(text):
        return None
    number = Decimal(text.lower().replace(".inf", "inf"))
    if abs(number) < 2**64 and number == int(number):
        return int(number)
    return float(number)


def _number_among(kinds: Collection[Any], text: str) -> int | float | None:
    """Where both kinds may stand, as for `max_errors`, 1 is a count and 1.0 a share."""
    number = _number(text)
    if number is None:
        return None
    if int in kinds and isinstance(number, int) and not (float in kinds and "." in text):
        return number
    return float(number) if float in kinds else None


def _untyped(text: str) -> Any:
    """A value to compare a column with, or for fsspec. `no` is a language and `007` a key."""
    word = text.lower()
    if word in _NULLS or word in _BOOLEANS:
        return _BOOLEANS.get(word)
    if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
        with suppress(ValueError):
            return datetime.date.fromisoformat(text)
    has_leading_zero = re.match(r"0[\d_]", text)
    if has_leading_zero or (number := _number_among((int, float), text)) is None:
        return text
    return number


def _mismatch(node: Node, kinds: Collection[Any], key: str) -> RecipeError:
    words = [_in_words(kind) for kind in kinds if not (kind is str and os.PathLike in kinds)]
    allowed = ", or ".join(dict.fromkeys(filter(None, words)))
    return RecipeError(f"{key} must be {allowed}; not {shown(node)}", node)


def _in_words(kind: Any) -> str | None:
    if hasattr(kind, "__dataclass_fields__"):
        return f"a mapping of {{{', '.join(parameters(kind))}}}"
    return _WORDS.get(kind)


def _at(key: str, message: str) -> str:
    return f"{key}: {message}" if key else message
