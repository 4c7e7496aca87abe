"""Refuses a text in `where` that no row has, if it is a typo for one that rows do have."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from wdsloader.basics.checks import Problems, as_list
from wdsloader.dataset.format.column_types import is_text_type
from wdsloader.dataset.select.held_out import SPLIT, is_held_out
from wdsloader.dataset.select.where import Condition
from wdsloader.dataset.table import Table
from wdsloader.errors import DataError
from wdsloader.storage import Storage

_SAMPLED_ROWS = 2048  # of each group of shards
_MOST_LABELS = 256  # More texts than this are names or captions, which may well be nearly alike.
_SHOWN_VALUES = 12
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|\S")
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])[ _-](?=[^\W\d_])")
# In shorter words, such a change too often makes another word: `horse` and `house`.
_LETTERS_TO_SWAP, _LETTERS_TO_DROP, _LETTERS_TO_REPLACE = 4, 5, 6


class LabelCheck:
    """Learns a column's texts from some of the rows that the filter reads anyway.

    The whole column is read again only to make sure that no row has a text that looks like a typo.
    """

    def __init__(self, conditions: Sequence[Condition]) -> None:
        self._conditions = [one for one in conditions if _column_of(one) != "key" and _texts(one)]
        self._seen: dict[str, set[str]] = {_column_of(one): set() for one in self._conditions}

    def note(self, columns: Mapping[str, pa.ChunkedArray]) -> None:
        for name in {_column_of(one) for one in self._conditions if self._unseen(one)}:
            column = columns.get(name)
            if column is None or not is_text_type(column.type):
                continue
            if len(self._seen[name]) > _MOST_LABELS:
                continue
            if len(column) > _SAMPLED_ROWS:  # Even steps could miss labels that take turns.
                column = column.take(np.random.default_rng(0).choice(len(column), _SAMPLED_ROWS))
            self._seen[name].update(column.unique().drop_null().to_pylist())

    def refuse_typos(self, storage: Storage, table: Table, label: str) -> None:
        problems = Problems()
        for condition in self._conditions:
            typos = self._suspects(condition)
            for text in _stored_among(storage, table, _column_of(condition), list(typos)):
                del typos[text]
            if typos:
                with problems.noting():
                    raise DataError(f"{label}: {_describe(condition, typos)}")
        problems.refuse()

    def _unseen(self, condition: Condition) -> list[str]:
        seen = self._seen[_column_of(condition)]
        return [text for text in _texts(condition) if text not in seen]

    def _suspects(self, condition: Condition) -> dict[str, str]:
        """For each, the stored text. A list that names that one too only covers both spellings."""
        name, texts = _column_of(condition), _texts(condition)
        others = sorted(self._seen[name].difference(texts))
        by_plain_form = {_plain(other): other for other in others}
        are_labels = max(len(self._seen[name]), len(texts)) <= _MOST_LABELS
        suspects = {}
        for text in self._unseen(condition):
            meant = by_plain_form.get(_plain(text))
            if meant is None and are_labels:
                meant = next((other for other in others if _is_typo(name, text, other)), None)
            if meant is not None:
                suspects[text] = meant
        return suspects


def _column_of(condition: Condition) -> str:
    return condition.column.removeprefix("column:")


def _texts(condition: Condition) -> list[str]:
    """Those that the column's values must equal, or differ from."""
    if condition.op not in ("==", "=", "!=", "in", "not in"):
        return []
    values = as_list(condition.value)
    return [value for value in values if isinstance(value, str)]


def _stored_among(storage: Storage, table: Table, name: str, texts: list[str]) -> set[str]:
    found: set[str] = set()
    if not texts:
        return found
    for places in table.grouped_places():
        column = table.read_columns(storage, places, [name])[name]
        found |= set(texts).intersection(column.unique().to_pylist())
        if len(found) == len(texts):
            break
    return found


def _describe(condition: Condition, typos: Mapping[str, str]) -> str:
    name, op, value = condition
    wrong, stored = (" and ".join(map(repr, side)) for side in (typos, typos.values()))
    problem = f"where names {wrong}, which no row has: the column {name!r} has {stored}."
    if not isinstance(value, list):
        return f"{problem} Write {(name, op, typos[value])!r}."
    if len(value) > _SHOWN_VALUES:
        return f"{problem} Write that in the list instead."
    return f"{problem} Write {(name, op, [typos.get(one, one) for one in value])!r}."


def _plain(text: str) -> str:
    return _BETWEEN_WORDS.sub(" ", text.strip().casefold())


def _is_typo(column: str, text: str, stored: str) -> bool:
    """Texts that differ in a number or a mark, as `v2` or `setB` may, are different labels."""
    if column == SPLIT and (text + stored).isalpha() and is_held_out(text) and is_held_out(stored):
        shorter, longer = sorted((text.lower(), stored.lower()), key=len)
        if longer in (shorter + ending for ending in ("id", "idation", "ation", "uation", "ing")):
            return True
    ours, theirs = (_WORDS.findall(_BETWEEN_WORDS.sub(" ", one)) for one in (text, stored))
    if len(ours) != len(theirs):
        return False
    pairs = zip(map(str.lower, ours), map(str.lower, theirs), strict=True)
    differing = [(one, other) for one, other in pairs if one != other]
    return len(differing) == 1 and _is_misspelt(*differing[0])


def _is_misspelt(word: str, other: str) -> bool:
    """By two swapped letters, or by one that is missing, added or wrong."""
    shorter, longer = sorted((word, other), key=len)
    if not (word + other).isalpha():
        return False
    at = next((n for n, letter in enumerate(shorter) if letter != longer[n]), len(shorter))
    if len(shorter) < len(longer):  # A further first letter may negate: `atypical`.
        is_dropped = longer[at + 1 :] == shorter[at:]
        return is_dropped and at > 0 and len(longer) >= _LETTERS_TO_DROP
    if word[at + 1 :] == other[at + 1 :]:  # A last letter may count: `groupa`, `groupb`.
        return 0 < at < len(word) - 1 and len(word) >= _LETTERS_TO_REPLACE
    is_swapped = word[at : at + 2] == other[at : at + 2][::-1] and word[at + 2 :] == other[at + 2 :]
    return is_swapped and len(word) >= _LETTERS_TO_SWAP
