"""A table or a map in a folder, which gives the folder's pictures their captions by name."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shard_tools.build.choices import Choices
from shard_tools.build.files.tree import Tree
from shard_tools.build.files.unpacking import tidy
from shard_tools.build.inputs.folder.patterns import Pattern
from shard_tools.build.inputs.tables import InputTable, named_by_looks
from shard_tools.build.roles.names import (
    PICTURES,
    TABLE_EXTENSIONS,
    extension_of,
    without_extension,
    words,
)
from shard_tools.build.roles.profile import InputColumn, columns_of, resolve_among
from shard_tools.build.selectors import select
from shard_tools.build.splits import for_training
from shard_tools.tables.column_kinds import is_scalar
from wdsloader import DataError

_MOST_TABLES = 8
_ROWS_LOOKED_AT = 256
_NAMING_WORDS = {"id", "key", "name", "stem", "idx", "index", "image", "video", "file", "videoid"}

RowsByPicture = dict[str, list[dict[str, Any]]]


class PictureNames:
    """The names by which a table may call a picture: its path or its stem, whole or in short."""

    def __init__(self, pictures: Sequence[Pattern]) -> None:
        self._stems = {
            without_extension(path): stem
            for pattern in pictures
            for path, stem in zip(pattern.paths, pattern.path_stems, strict=True)
        }
        self._whole = {*self._stems, *self._stems.values()}
        self._short: dict[str, str] = {}
        for names in (set(self._stems), set(self._stems.values())):
            counts = Counter(map(posixpath.basename, names))
            self._short |= {base: n for n in names if counts[base := posixpath.basename(n)] == 1}
        # Spreadsheets and JSON's numbers lose the zeros of `0007`.
        numbers = {base: base.lstrip("0") or "0" for base in self._short if base.isdecimal()}
        if len(set(numbers.values())) == len(numbers):
            self._short |= {number: self._short[base] for base, number in numbers.items()}

    def called(self, cell: Any, folder: str) -> str | None:
        """The picture that a cell of a table in `folder` names."""
        text = without_extension(tidy(str(cell).strip() or "."))
        for name in (posixpath.join(folder, text), text):
            if name in self._whole:
                return name
        # A path from another machine may differ in all but its name. One from here may not.
        is_foreign = "/" not in text or text.startswith("/") or text[1:2] == ":"
        return self._short.get(posixpath.basename(text)) if is_foreign else None

    def of(self, paths: Iterable[str]) -> list[str]:
        """What `called` may have returned for one sample's files."""
        own = [without_extension(tidy(path)) for path in paths]
        return own + [self._stems[name] for name in own if name in self._stems]


class SideTable:
    def __init__(self, name: str, rows: RowsByPicture) -> None:
        self.name, self.rows = name, rows
        self._own = named_by_looks(columns_of(row for own in rows.values() for row in own))
        self.columns = [self._outward(column) for column in self._own if not column.is_picture]

    def resolve(self, selector: str) -> tuple[str, list[InputColumn]] | None:
        """The table alone stands for its one column of text."""
        inner = selector[len(self.name) + 1 :]
        texts = [column for column in self._own if column.meaning.text]
        texts = texts or [column for column in self._own if column.looks == "prose"]
        if not inner and len(texts) == 1:
            inner = texts[0].selector
        found = resolve_among(self._own, inner) if inner else None
        return found and (f"{self.name}:{found[0]}", [self._outward(c) for c in found[1]])

    def cells(self, names: Sequence[str], selectors: Sequence[str]) -> dict[str, Any]:
        """The selectors' values for one sample, and its other values, which become columns.

        Several rows for one picture give a list of captions.
        """
        rows: list[dict[str, Any]] = next((self.rows[n] for n in names if n in self.rows), [{}])
        inner = {selector: selector[len(self.name) + 1 :] for selector in selectors}
        cells = {n: v for n, v in rows[0].items() if is_scalar(v) and n not in inner.values()}
        for selector, own in inner.items():
            values = [select(row, own) for row in rows]
            is_list = len(set(map(repr, values))) > 1
            cells[selector] = values if is_list else values[0]
        return cells

    def _outward(self, column: InputColumn) -> InputColumn:
        return replace(column, selector=f"{self.name}:{column.selector}", filled_in=set())


class SideTables:
    """A folder's tables whose rows name its pictures, and say more of them."""

    def __init__(self, tree: Tree, patterns: Sequence[Pattern], choices: Choices) -> None:
        pictures = [pattern for pattern in patterns if pattern.kind in PICTURES]
        candidates = _candidates(tree, patterns, pictures)
        self.names = PictureNames(pictures if candidates else [])
        found = {}
        for name in candidates:
            table = InputTable([tree.url(name)], tree.root, "", choices, tree.output.storage)
            with suppress(DataError):  # It is then listed as not used.
                if not table.is_lines and (rows := self._by_picture(table, name)):
                    found[name] = SideTable(name, rows)
        tree.used.update(name for name, table in found.items() if not table.columns)
        names, _ = for_training([name for name in found if found[name].columns], by_file_name=True)
        self.by_name = {name: found[name] for name in names}

    def _by_picture(self, table: InputTable, name: str) -> RowsByPicture:
        def picture(cell: Any) -> str | None:
            return self.names.called(cell, posixpath.dirname(name))

        rows = [row.values for row in table.rows() if not row.fault]
        if len(rows) == 1 and any(map(picture, rows[0])):  # a map from stems to captions
            rows = [{"key": key, "caption": value} for key, value in rows[0].items()]
        hits = defaultdict(set)
        for row in rows[:_ROWS_LOOKED_AT]:
            for column, cell in row.items():
                is_name = is_scalar(cell) and (not str(cell).isdecimal() or may_name(column))
                if is_name and (own := picture(cell)):  # A score of 1 does not name `1.png`.
                    hits[column].add(own)
        found = defaultdict(list)
        if key := max(hits, key=lambda column: len(hits[column]), default=None):
            for row in rows:
                if own := picture(row.get(key)):
                    found[own].append({name: cell for name, cell in row.items() if name != key})
        return found


def _candidates(tree: Tree, patterns: Sequence[Pattern], pictures: Sequence[Pattern]) -> list[str]:
    """The tables that do not belong to one sample or subfolder each."""
    stems = {stem for pattern in pictures for stem in pattern.stems}
    attached = {
        path
        for pattern in patterns
        for path, stem in zip(pattern.paths, pattern.path_stems, strict=True)
        if stem in stems or (not stem and len(pattern.paths) > 1)
    }
    tables = (n for n in tree.names if extension_of(n) in (*TABLE_EXTENSIONS, "txt") and stems)
    names = [n for n in tables if n not in attached and tidy(n) not in attached]
    names = [n for n in names if without_extension(without_extension(n)) not in stems]
    return sorted(names, key=lambda name: name.count("/"))[:_MOST_TABLES]


def may_name(column: str) -> bool:
    return not _NAMING_WORDS.isdisjoint(words(column))
