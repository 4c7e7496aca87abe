"""Tells what the user's input is: tables, shards, or a folder of files, loose or packed."""

import glob
import itertools
import os
import posixpath
import re
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

from shard_tools.build.choices import Choices
from shard_tools.build.files.archives import Archive, entries, find_archives, is_archive_name
from shard_tools.build.files.listing import Listing, is_bookkeeping, is_hidden
from shard_tools.build.files.tree import Tree
from shard_tools.build.files.unpacking import Unpack, mount
from shard_tools.build.inputs.folder.contents import FolderContents
from shard_tools.build.inputs.split_filter import SplitFilter, common_folder
from shard_tools.build.inputs.tables import InputTable
from shard_tools.build.inputs.tars import Tars, energon_tars, side_table
from shard_tools.build.inputs.tree_tables import (
    MOST_LISTS,
    PROBED_ROWS,
    TreeTables,
    joined,
    shallowest,
)
from shard_tools.build.roles.assignment import Assignment
from shard_tools.build.roles.names import (
    PICTURES,
    TABLE_EXTENSIONS,
    extension_of,
    file_kind,
    meaning,
    sides,
)
from shard_tools.build.splits import split_of
from shard_tools.build.write.out_folder import OutFolder
from shard_tools.tables.formats import names_a_picture
from wdsloader import DataError
from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.index import INDEX_SUFFIX
from wdsloader.dataset.format.manifest import MANIFEST_NAME
from wdsloader.dataset.format.tab_manifest import read_tab_manifest
from wdsloader.dataset.shards import is_tar_name
from wdsloader.storage import file_name, is_remote, join, parent, redact


@dataclass
class Recognised:
    """One of three: `tables`, `tars` or a `folder`. `tree` is where they were found, if they were
    not named. `is_packed` says that the user named its archives, and not the folder they lie in."""

    tables: list[InputTable] = field(default_factory=list)
    tars: Tars | None = None
    folder: FolderContents | None = None
    tree: Tree | None = None
    is_packed: bool = False
    lists: dict[str, InputTable] = field(default_factory=dict)  # of the splits, by name

    @property
    def named(self) -> list[str]:
        """The files that the user named, if the input is no folder and no whole set."""
        urls = [url for table in self.tables for url in table.urls]
        urls += filter(_may_be_shard, self.tars.places if self.tars else ())
        return [] if self.tree else [url for url in urls if not url.startswith("pipe:")]


class Recogniser:
    """Files are told by their endings, and a folder by what it holds."""

    def __init__(self, output: OutFolder, choices: Choices, unpack: Unpack) -> None:
        self._output, self._storage = output, output.storage
        self._choices, self._unpack = choices, unpack
        self.splits = SplitFilter(choices.split)

    def recognise(self, places: Sequence[str]) -> list[Recognised]:
        found = [self._place(place) for place in places]
        if len(found) > 1 and not (all(one.tables for one in found) or all(o.tars for o in found)):
            raise DataError("several inputs must all be tables, or all be tars")
        self.splits.check_one([url for one in found for url in one.named])
        tables = [table for one in found if not one.tree for table in one.tables]
        if tables and all(table.is_lines for table in tables) and len(tables) <= MOST_LISTS:
            if len(tables) == 1 and tables[0].lists_files and not is_remote(tables[0].root):
                beside = glob.glob(glob.escape(tables[0].root) + "/*.txt")
                others = [self._table(url) for url in sorted(beside) if url != tables[0].urls[0]]
                tables += [table for table in others if meaning(table.stem).text]
            return [Recognised(joined(tables))]
        return found

    def _table(self, url: str) -> InputTable:
        split = split_of("/".join(redact(url).split("/")[-2:]), by_file_name=True)
        return InputTable([url], parent(url), "", self._choices, self._storage, split)

    def _tables_in(self, tree: Tree) -> TreeTables:
        return TreeTables(tree, self._choices, self.splits)

    def _place(self, place: str) -> Recognised:
        if place.startswith("pipe:") or self._is_manifest(place):
            return Recognised(tars=Tars([place]))
        is_pattern = bool(re.search(r"[*?[{]", place)) and not place.startswith("http")
        if os.path.exists(place) or not is_pattern:
            if os.path.isdir(place) or (is_remote(place) and self._storage.is_folder(place)):
                return self._folder(place)
            is_table = extension_of(place) in (*TABLE_EXTENSIONS, "txt")
            if is_remote(place) and not (is_table or is_archive_name(file_name(place))):
                return Recognised(tars=Tars([place]))
            urls = [place] if os.path.exists(place) or is_remote(place) else []
        elif _may_be_shard(place) and "{" in place:
            return Recognised(tars=Tars([place]))
        else:
            urls = [url for url in self._glob(place) if not url.endswith(INDEX_SUFFIX)]
        if not urls and is_archive_name(place):  # the name that its parts have in common
            urls = self._glob(glob.escape(place) + "*")
        if not urls:
            raise DataError(f"{redact(place)}: the input does not exist")
        return self._files(urls)

    def _files(self, urls: list[str]) -> Recognised:
        tars = [url for url in urls if _may_be_shard(url)]
        is_packed = all(is_archive_name(file_name(url)) for url in urls)
        if tars and (not is_packed or self._holds_samples(tars[0])):
            return Recognised(tars=Tars(tars))
        if not is_packed:
            return Recognised([self._table(url) for url in urls])
        self.splits.check_one(urls)
        root = common_folder(urls)
        names = [url.removeprefix(f"{root}/") for url in urls] if urls[1:] else [file_name(urls[0])]
        if len(urls) == 1 and (one := find_archives(root, names)[0]).name != names[0]:
            names = [file_name(url) for url in self._glob(glob.escape(join(root, one.name)) + "*")]
        return replace(self._packed(root, find_archives(root, names), []), is_packed=True)

    def _glob(self, pattern: str) -> list[str]:
        if is_remote(pattern):
            return self._storage.glob(pattern)
        return sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))

    def _is_manifest(self, url: str) -> bool:
        name = file_name(url).lower()
        info = self._storage.stat(url) if name.endswith((".json", ".txt", ".tsv")) else None
        with suppress(DataError):
            if info and name.endswith(".json"):
                with self._storage.open(url) as file:
                    return b'"wdsloader-manifest"' in file.read(200)
            return bool(info and info.size < 2**20 and read_tab_manifest(self._storage, url))
        return False

    def _folder(self, root: str) -> Recognised:
        if self._is_manifest(join(root, MANIFEST_NAME)):
            return Recognised(tars=Tars([root]))
        if energon := energon_tars(self._storage, root):
            self.splits.training(["train/", *(f"{split}/" for split in energon.held_out)])
            return Recognised(tars=energon, tree=Tree(root, [], self._output))
        listing = Listing(self._storage, root, self._output.folder, strict=True)
        everything = list(listing.walk())
        tree = Tree(root, [name for name in everything if not is_bookkeeping(name)], self._output)
        tables = self._tables_in(tree).find()
        others = [name for name, kind in tree.kinds.items() if not kind]
        tars = shallowest(list(filter(_may_be_shard, others)))
        if tars and self._holds_samples(join(root, tars[0])):
            beside = {join(root, side_table(name)) for name in tars}
            has_rival = any(table.urls[0] not in beside for table in tables)
            if tars[0] + INDEX_SUFFIX in everything or not has_rival:
                urls = [join(root, name) for name in self.splits.training(tars, by_file_name=True)]
                return Recognised(tars=Tars(urls), tree=tree)
        packed = list(filter(is_archive_name, others))
        pictures = sum(kind in PICTURES for kind in tree.kinds.values())
        # `source.zip` stands for a folder, of which a table may give no more than the captions.
        has_sources = any("source" in sides(name) for name in packed) and not any(
            "source" in table.choose(PROBED_ROWS).roles() for table in tables[:1]
        )
        if packed and (has_sources or not tables) and pictures <= 1:  # One picture is a teaser.
            archives = find_archives(root, self.splits.training(packed, by_file_name=True))
            return self._packed(root, archives, [n for n in tree.names if n not in packed])
        return self._tables_or_folder(tree, tables)

    def _packed(self, root: str, archives: list[Archive], loose: list[str]) -> Recognised:
        parts = mount(self._unpack, archives)
        loose = [name for name in loose if file_kind(name) not in PICTURES]
        names = [name for name in [*parts, *loose] if not is_bookkeeping(name)]
        tree = Tree(root, names, self._output, archives, parts)
        return self._tables_or_folder(tree, self._tables_in(tree).find())

    def _tables_or_folder(self, tree: Tree, tables: list[InputTable]) -> Recognised:
        """Tables that name files win, unless they name just one picture of every sample, and the
        folder has more roles. They are then its side tables."""
        kinds = set(tree.kinds.values())
        if not tables and kinds.isdisjoint((*PICTURES, "array")):
            tables = self._tables_in(tree).find(of_files=False)
        chosen = [table.choose(PROBED_ROWS) for table in tables[:MOST_LISTS]]
        roles = {role for one in chosen for role in one.roles()}
        knows_options = any(one.knows_options for one in chosen)
        lists = self._tables_in(tree).split_lists()
        as_tables = Recognised(tables, tree=tree, lists=lists)
        if lists and all(map(_has_bare_names, chosen)) and not self._choices.target:
            roles &= {"target", "prompt"}  # Only the folders tell which of the names is what.
        if tables and (kinds.isdisjoint(PICTURES) or (knows_options and "source" in roles)):
            return as_tables
        side_tables = self._tables_in(tree).for_training(
            [n for n in lists if not lists[n].is_lines]
        )
        names = [name for name in tree.names if name not in lists or name in side_tables]
        folder = FolderContents(
            tree.part(self.splits.training(names, say=not tables)), self._choices
        )
        if tables and (knows_options or not folder.chosen.knows_options):
            covers_all = _pictures_named([*tables, *lists.values()]) >= folder.samples
            if not (covers_all and folder.chosen.roles() > roles):
                return as_tables
        self.splits.check_one([join(tree.root, f"{home}/_") for home in folder.homes()])
        return Recognised(folder=folder, tree=folder.tree, lists=lists)

    def _holds_samples(self, url: str) -> bool:
        """Whether a tar is a WebDataset shard, and not just packed files."""
        with suppress(DataError):  # Reading it as a shard says what is wrong.
            if not self._storage.stat(index_url(url)):
                archive = Archive(parent(url), file_name(url), "", (file_name(url),))
                with closing(entries(self._storage, archive)) as found:  # type: ignore[type-var]
                    shown = (e.name.removeprefix("./") for e in found)
                    names = list(itertools.islice((n for n in shown if not is_hidden(n)), 16))
                keys = {re.sub(r"\.[^/]*$", "", name) for name in names}
                has_table = any(extension_of(name) in ("csv", "jsonl", "parquet") for name in names)
                has_sides = any(sides(posixpath.dirname(name)) for name in names)
                has_groups = len(keys) < len(names) and 2 * len(keys) <= len(names) + 1
                return has_groups and not (has_table or has_sides)
        return True


def _has_bare_names(chosen: Assignment) -> bool:
    """Whether a table has no header, and no folders in its paths."""
    return all(
        column.selector.startswith("column") and "/" not in "".join(column.examples)
        for column in chosen.columns
    )


def _pictures_named(tables: list[InputTable]) -> int:
    cells = (cell for table in tables for row in table.rows() for cell in row.values.values())
    return len({cell for cell in cells if isinstance(cell, str) and names_a_picture(cell)})


def _may_be_shard(name: str) -> bool:
    """Tars that are compressed in other ways are read as archives."""
    return is_tar_name(name) and file_name(name).lower().endswith((".tar", ".gz", ".tgz"))
