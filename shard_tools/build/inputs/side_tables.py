"""A table or a map in a folder, which gives the folder's pictures their captions by name."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shard_tools.build.columns import InputColumn, columns_of
from shard_tools.build.draft import Choices
from shard_tools.build.inputs.patterns import Pattern
from shard_tools.build.inputs.stream import Tree
from shard_tools.build.inputs.tables import Table, named_by_looks
from shard_tools.build.inputs.unpacking import tidy
from shard_tools.build.names import (
    PICTURES,
    TABLE_EXTENSIONS,
    extension_of,
    without_extension,
    words,
)
from shard_tools.build.roles import resolve_among
from shard_tools.build.selectors import select
from shard_tools.tables.column_kinds import is_scalar
from wdsloader import DataError

_MOST_TABLES = 8
_ROWS_LOOKED_AT = 256
_NAMING_WORDS = {"id", "key", "name", "stem", "idx", "index", "image", "video", "file", "videoid"}


class SideTable:
    """`rows` are by the name of their picture, without its extension."""

    def __init__(self, name: str, rows: dict[str, list[dict[str, Any]]], unique: set[str]) -> None:
        self._name, self._rows, self._unique = name, rows, unique
        self._own = named_by_looks(columns_of(row for own in rows.values() for row in own))
        usable = (column for column in self._own if not column.is_picture)
        self.columns = [self._outward(column) for column in usable]

    def resolve(self, selector: str) -> tuple[str, list[InputColumn]] | None:
        """The table alone stands for its one column of text."""
        inner = selector[len(self._name) + 1 :]
        texts = [c for c in self._own if c.meaning.text] or [
            c for c in self._own if c.looks == "prose"
        ]
        if not inner and len(texts) == 1:
            inner = texts[0].selector
        found = resolve_among(self._own, inner) if inner else None
        return found and (f"{self._name}:{found[0]}", [self._outward(c) for c in found[1]])

    def cells(self, stem: str, paths: Iterable[str], selectors: Sequence[str]) -> dict[str, Any]:
        """The selectors' values for one sample, and its other values, which become columns.

        Several rows for one picture give a list of captions.
        """
        names = [*(without_extension(tidy(path)) for path in paths), stem]
        names += [base for name in names if (base := posixpath.basename(name)) in self._unique]
        rows = next((self._rows[name] for name in names if name in self._rows), [{}])
        inner = {selector: selector[len(self._name) + 1 :] for selector in selectors}
        cells = {n: v for n, v in rows[0].items() if is_scalar(v) and n not in inner.values()}
        for selector, own in inner.items():
            values = [select(row, own) for row in rows]
            is_list = len(set(map(repr, values))) > 1
            cells[selector] = values if is_list else values[0]
        return cells

    def _outward(self, column: InputColumn) -> InputColumn:
        return replace(column, selector=f"{self._name}:{column.selector}", filled_in=set())


def side_tables(tree: Tree, patterns: Sequence[Pattern], choices: Choices) -> dict[str, SideTable]:
    """The tables whose rows name the folder's pictures."""
    pictures = [pattern for pattern in patterns if pattern.kind in PICTURES]
    stems = {stem for pattern in pictures for stem in pattern.stems}
    attached = {
        path for p in patterns if p.stems == {""} or p.stems & stems for path in p.paths
        if len(p.paths) > 1 or p.stems <= stems
    }  # fmt: skip
    endings = (*TABLE_EXTENSIONS, "txt")
    names = [n for n in tree.names if extension_of(n) in endings and tidy(n) not in attached]
    names = [n for n in names if without_extension(without_extension(n)) not in stems]
    if not (names and pictures):
        return {}
    paths = {without_extension(path) for pattern in pictures for path in pattern.paths}
    most = max(pictures, key=lambda pattern: len(pattern.paths))
    counts = Counter(posixpath.basename(stem) for stem in most.stems)
    known = stems | paths
    unique = {base for base in map(posixpath.basename, known) if counts[base] <= 1}
    tables = {}
    for name in sorted(names, key=lambda name: name.count("/"))[:_MOST_TABLES]:
        table = Table([tree.url(name)], tree.root, "", choices, tree.output.storage)
        with suppress(DataError):  # It is then listed as not used.
            if not table.is_lines and (rows := _by_picture(table, name, known, unique)):
                tables[name] = SideTable(name, rows, unique)
    return tables


def _by_picture(table: Table, name: str, known: set[str], unique: set[str]) -> dict[str, Any]:
    def picture(cell: Any) -> str | None:
        text = without_extension(tidy(str(cell).strip() or "."))
        for own in (posixpath.join(posixpath.dirname(name), text), text):
            if own in known:
                return own
        # A path from another machine may differ in all but its name. One from here may not.
        is_foreign = "/" not in text or text.startswith("/") or text[1:2] == ":"
        return base if is_foreign and (base := posixpath.basename(text)) in unique else None

    rows = [row.values for row in table.rows() if not row.fault]
    if len(rows) == 1 and any(map(picture, rows[0])):  # a map from stems to captions
        rows = [{"key": key, "caption": value} for key, value in rows[0].items()]
    hits = defaultdict(set)
    for row in rows[:_ROWS_LOOKED_AT]:
        for column, cell in row.items():
            if is_scalar(cell) and _may_name(column, cell) and (own := picture(cell)):
                hits[column].add(own)
    found = defaultdict(list)
    if key := max(hits, key=lambda column: len(hits[column]), default=None):
        for row in rows:
            if own := picture(row.get(key)):
                found[own].append({name: cell for name, cell in row.items() if name != key})
    return found


def _may_name(column: str, cell: Any) -> bool:
    """A score of 1 does not name `1.png`."""
    return not str(cell).isdecimal() or not _NAMING_WORDS.isdisjoint(words(column))
