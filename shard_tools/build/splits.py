"""The columns that tell a row's split: by its name, or as flags such as `is_train` do."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from shard_tools.build import cells, presets
from shard_tools.build.columns import InputColumn
from shard_tools.build.names import split_named, words
from shard_tools.build.selectors import is_blank, select
from shard_tools.tables.formats import plain_name
from wdsloader.errors import SampleFault

_FLAG_NAME = re.compile(
    r"(?P<asks>(?:is|in|for|use for|used for) ?)?"
    r"(?P<split>train|test|val|valid|validation|dev|eval|evaluation|holdout|heldout)(?:ing)?"
    r"(?: ?(?:set|split|data|flag|image|img|sample|example))?"
)
_ANSWERS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False),
}


@functools.lru_cache(256)
def flagged_split(selector: str) -> str | None:
    """The split that a flag of this name marks."""
    name = " ".join(words(re.split(r"[:.]", selector)[-1])).replace("d out", "dout")
    found = _FLAG_NAME.fullmatch(name)
    if not found or (not found["asks"] and found["split"].startswith(("eval", "dev"))):
        return None  # A bare `eval` is likelier a verdict.
    return found["split"] if found["split"] in ("train", "test") else "validation"


def answer_in(cell: Any) -> bool | None:
    """None if the cell holds no flag. A blank one says no."""
    cell = cells.plain(cell)
    return False if is_blank(cell) else _ANSWERS.get(str(cell).strip().lower())


def split_selector(columns: Sequence[InputColumn]) -> str:
    """The column that names each row's split, or else the flags that tell it. May be empty."""
    columns = [column for column in columns if not column.is_inner]
    for column in columns:
        name = plain_name(column.name)
        has_splits = column.examples and all(map(split_named, column.examples))
        if name == "split" or (name in presets.SPLIT_NAMES and has_splits):
            return column.selector
    return "|".join(column.selector for column in columns if _is_flag(column))


def _is_flag(column: InputColumn) -> bool:
    split = flagged_split(column.selector)
    holds_flags = all(example.strip().lower() in _ANSWERS for example in column.examples)
    if not (split and holds_flags):
        return False
    if "valid" in words(column.selector):  # Where all say yes, it says that they are sound.
        return not all(map(answer_in, column.examples))
    return bool(column.examples) or split != "train"


def doubtful_flag(selector: str) -> bool:
    """`is_valid` marks validation rows in some tables, and sound rows in others."""
    return "valid" in words(selector)


def split_by_flags(values: Mapping[str, Any], flags: Sequence[str]) -> str | None:
    """A row that any flag holds out is held out. None if the flags say nothing of it."""
    marked = set()
    for flag in flags:
        cell = select(values, flag)
        if isinstance(cell, str) and split_named(cell):  # as a column `train_split` may
            return cell
        if (answer := answer_in(cell)) is None:
            raise SampleFault(f"the row's {flag} is neither true nor false: {cell!r:.40}")
        if answer:
            marked.add(flagged_split(flag))
    for split in ("test", "validation", "train"):
        if split in marked:
            return split
    return "test" if "train" in map(flagged_split, flags) else None
