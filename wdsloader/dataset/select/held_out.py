"""The rows that the column `split` marks for validation or test."""

import re

import numpy as np
import pyarrow as pa

from wdsloader.dataset.format.columns import LIVE
from wdsloader.dataset.table import Table
from wdsloader.storage import Storage

SPLIT = "split"
# What data sets call their splits, as patterns with the longer words first.
_WORDS = {
    "train": "training|train",
    "validation": "validation|validate|valid|val|dev|evaluation|eval",
    "test": "testing|test|held[-_ ]?out|hold[-_ ]?out",
}
SPLIT_WORD = "|".join(_WORDS.values())
_CALLED = re.compile("|".join(f"(?P<{split}>{words})" for split, words in _WORDS.items()))
_HELD_OUT = re.compile(rf"({_WORDS['validation']}|{_WORDS['test']})(\d*|[ab]|set|[-_. ].*)")


def split_called(word: str) -> str | None:
    """`train`, `validation` or `test`, for a word such as `training`, `dev` or `holdout`."""
    found = _CALLED.fullmatch(word)
    return found and found.lastgroup


def has_training_rows(storage: Storage, table: Table) -> bool:
    """Whether the set has a column `split`, and a sample that it does not hold out."""
    for group in table.groups() if SPLIT in table.columns else ():
        places = table.places(group)
        is_out = are_held_out(table.read_columns(storage, places, [SPLIT])[SPLIT])
        if (~is_out & (table.status(storage, places) == LIVE)).any():
            return True
    return False


def is_held_out(split: object) -> bool:
    """Whether a value of the column `split` marks a sample for validation or test."""
    return isinstance(split, str) and bool(_HELD_OUT.fullmatch(split.strip().lower()))


def are_held_out(splits: pa.ChunkedArray) -> np.ndarray:
    import pyarrow.compute as pc  # slow to import

    names = [name for name in splits.unique().to_pylist() if is_held_out(name)]
    if not names:
        return np.zeros(len(splits), bool)
    return np.asarray(pc.is_in(splits, value_set=pa.array(names)))
