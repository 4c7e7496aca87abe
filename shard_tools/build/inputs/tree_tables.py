"""Finds the tables and lists in a folder, and tells which of them are its input."""

import posixpath
import re
from collections import defaultdict
from dataclasses import replace

from shard_tools.build.choices import Choices
from shard_tools.build.files.tree import Tree
from shard_tools.build.inputs.split_filter import SplitFilter
from shard_tools.build.inputs.tables import InputTable
from shard_tools.build.roles.assignment import Assignment
from shard_tools.build.roles.names import (
    SPREADSHEET_EXTENSIONS,
    bare_stem,
    extension_of,
    meaning,
)
from shard_tools.build.roles.profile import resolve_among
from shard_tools.build.splits import BY_PATH, for_training, split_of
from shard_tools.tables.formats import is_text_table
from wdsloader import DataError
from wdsloader.dataset.select.held_out import SPLIT_WORD
from wdsloader.storage import file_name, join

PROBED_ROWS = 32
MOST_LISTS = 20
_HAS_SPLIT_WORD = re.compile(SPLIT_WORD, re.IGNORECASE)


class TreeTables:
    """Each is judged by its first rows."""

    def __init__(self, tree: Tree, choices: Choices, splits: SplitFilter) -> None:
        self._tree, self._choices, self._splits = tree, choices, splits

    def split_lists(self) -> dict[str, InputTable]:
        """The tables of text that are named after a split, unless that has a folder of its own."""
        texts = filter(is_text_table, self._tree.table_names)
        names = list(filter(_HAS_SPLIT_WORD.search, texts))
        splits = {name: split_of(file_name(name), by_file_name=True) for name in names}
        names = [name for name in names if splits[name]]
        if not names or self._choices.split not in (None, BY_PATH):
            return {}
        _, in_folders = for_training(self._tree.names, by_file_name=False)
        names = [name for name in names if splits[name] not in in_folders][:MOST_LISTS]
        lists = {name: replace(self._table(name), split=splits[name]) for name in names}
        return {name: table for name, table in lists.items() if self._choose(table)}

    def _table(self, name: str) -> InputTable:
        split, base = split_of(name, by_file_name=True), posixpath.dirname(name)
        url, storage = self._tree.url(name), self._tree.output.storage
        return InputTable([url], self._tree.root, base, self._choices, storage, split)

    def find(self, *, of_files: bool = True) -> list[InputTable]:
        """The tables that name or hold files; or, if not `of_files`, those that have prompts."""
        names = self._tree.table_names
        lists = [name for name in names if extension_of(name) == "txt"]
        if len(lists) > MOST_LISTS:  # They are captions.
            names = [name for name in names if extension_of(name) != "txt"]
        alike = defaultdict(list)  # Of thousands of like names, one is looked at.
        for name in names:
            alike[name.count("/"), re.sub(r"\d+", "0", posixpath.basename(name))].append(name)

        fitting = []
        for own in alike.values():
            if self._fits(self._table(own[0]), of_files):
                fitting += own
        names = shallowest(self._without_bare_lists(self.for_training(fitting)))
        tables = list(map(self._table, names))
        if not tables:
            return []
        self._splits.check_one([join(self._tree.root, name) for name in names])
        if all(table.lists_files for table in tables):
            homes = {table.base for table in tables}
            texts = [n for n in lists if posixpath.dirname(n) in homes and n not in fitting]
            texts = self._splits.training(texts, by_file_name=True)
            if len(texts) > 1:
                texts = [name for name in texts if meaning(bare_stem(name)).text]
            names, tables = names + texts, joined(tables + list(map(self._table, texts)))
        self._tree.used.update(names)
        return tables

    def for_training(self, names: list[str]) -> list[str]:
        """A held-out table is no input beside one for training, even if that can't be read."""
        sheets = [name for name in self._tree.names if name.endswith(SPREADSHEET_EXTENSIONS)]
        rivals = [n for n in self._tree.table_names + sheets if "train" in file_name(n).lower()]
        kept = set(self._splits.training(names + rivals, by_file_name=True))
        return [name for name in names if name in kept]

    def _without_bare_lists(self, names: list[str]) -> list[str]:
        """A split's list of pictures only picks among the rows of a fuller table."""
        if not 1 < len(names) <= MOST_LISTS:
            return names
        roles = {name: self._table(name).choose(PROBED_ROWS).roles() for name in names}
        bare = [name for name in names if roles[name] <= {"target"}]
        if bare == names:
            return names
        return [n for n in names if n not in bare or not split_of(file_name(n), by_file_name=True)]

    def _choose(self, table: InputTable) -> Assignment | None:
        """None for a text or JSON file that is no table."""
        try:
            return table.choose(PROBED_ROWS)
        except DataError:
            if extension_of(table.urls[0]) in ("json", "txt"):
                return None
            raise

    def _fits(self, table: InputTable, of_files: bool) -> bool:
        if not (chosen := self._choose(table)):
            return False
        if not of_files:
            return "prompt" in chosen.roles() and (not table.is_lines or table.has_several_lines)
        if self._choices.target and not table.lists_files:
            return resolve_among(chosen.columns, self._choices.target) is not None
        return table.lists_files or any(column.has_files for column in chosen.columns)


def joined(lists: list[InputTable]) -> list[InputTable]:
    """Lists in one folder go line by line, unless all have the same sort of line."""
    groups = defaultdict(list)
    for table in lists:
        groups[table.root, table.base].append(table)
    are_parts = len({re.sub(r"\d+", "", table.stem) for table in lists}) == 1
    if are_parts or not any(table.lists_files for table in lists):
        return lists
    return [replace(own[0], urls=[one.urls[0] for one in own]) for own in groups.values()]


def shallowest(names: list[str]) -> list[str]:
    """Those at the top, if there are any."""
    return [name for name in names if "/" not in name] or names
