"""YAML text to a tree of nodes. PyYAML constructs nothing, so no tag can run code."""

import os
from typing import Any, NamedTuple

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

UNQUOTED = "unquoted"  # the tag of a scalar whose type is still open

_TAGS = {UNQUOTED, *(f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map"))}
_QUOTE = 'Put quotes around a value with any of {} [] , * : or a leading > ! @ %, such as ">="'


class RecipeError(Exception):
    """What is wrong in a recipe, and on which line."""

    def __init__(self, message: str, node: Node | None = None, mark: Any = None) -> None:
        super().__init__(message)
        self.mark = node.start_mark if node else mark

    def in_file(self, path: str | os.PathLike[str]) -> str:
        if self.mark:
            return f"{path}, line {self.mark.line + 1}: {self}"
        return f"{path}: {self}"


class KeyValue(NamedTuple):
    key: Node
    value: Node


class _Composer(yaml.BaseLoader):
    """Leaves `no`, `1e6` and `010` as text: what they mean depends on the option."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        is_unquoted = kind is ScalarNode and implicit[0]
        return UNQUOTED if is_unquoted else super().resolve(kind, value, implicit)


def parse(text: bytes) -> MappingNode:
    try:
        root = yaml.compose(text, _Composer)
    except yaml.reader.ReaderError as error:
        raise RecipeError(
            f"is not UTF-8 text: {error.reason}, at position {error.position}"
        ) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error) from None
    if root is None or root.value == "":
        raise RecipeError("is empty. A recipe has lines such as `batch_size: 16`")
    if not isinstance(root, MappingNode):
        raise RecipeError(f"must have lines such as `batch_size: 16`, not {shown(root)}", root)
    return root


def _syntax_error(error: yaml.MarkedYAMLError) -> RecipeError:
    mark: Any = error.problem_mark
    problem = ", ".join(filter(None, (error.context, error.problem)))
    if mark.buffer[mark.pointer] == "\t":
        return RecipeError("has a tab, where YAML needs spaces", mark=mark)
    if isinstance(error, yaml.composer.ComposerError):
        return RecipeError(f"is not valid YAML: {problem}", mark=mark)
    return RecipeError(f"is not valid YAML: {problem}. Check the indentation. {_QUOTE}", mark=mark)


def check_tag(node: Node, key: str) -> None:
    if node.tag not in _TAGS:
        raise RecipeError(
            f"{key} has the tag {node.tag!r}, but a recipe is plain data. {_QUOTE}", node
        )


def entries(node: Node, key: str) -> dict[str, KeyValue]:
    """A mapping's entries by name, with those that `<<` merges in."""
    found: dict[str, KeyValue] = {}
    waiting, seen = [node], set[Node]()
    while waiting:
        if (mapping := waiting.pop()) in seen:
            continue
        seen.add(mapping)
        own = _own_entries(mapping, key)
        if merge := own.pop("<<", None):
            bases = merge.value
            if isinstance(bases, SequenceNode):
                waiting += reversed(bases.value)
            else:
                waiting.append(bases)
        found = own | found
    return found


def _own_entries(node: Node, key: str) -> dict[str, KeyValue]:
    check_tag(node, key or "the recipe")
    if not isinstance(node, MappingNode):
        raise RecipeError(f"{inside(key, '<<')} must be a mapping, not {shown(node)}", node)
    own: dict[str, KeyValue] = {}
    for name, value in node.value:
        if not isinstance(name, ScalarNode):
            raise RecipeError(f"a key must be a name, not {shown(name)}. {_QUOTE}", name)
        check_tag(name, inside(key, name.value))
        if name.value in own:
            line = own[name.value].key.start_mark.line + 1
            raise RecipeError(f"{inside(key, name.value)} is set twice; first on line {line}", name)
        own[name.value] = KeyValue(name, value)
    return own


def inside(key: str, name: str) -> str:
    return f"{key}.{name}" if key else name


def shown(node: Node) -> str:
    if not isinstance(node, ScalarNode):
        return "a list" if isinstance(node, SequenceNode) else "a mapping"
    if node.tag != UNQUOTED:
        return f"the quoted text {node.value!r:.80}"
    return f"{node.value!r:.80}" if node.value else "empty"
