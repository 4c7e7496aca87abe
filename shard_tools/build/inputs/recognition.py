"""Tells what the user's input is: tables, shards, or files that are matched by their names."""

import glob
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import yaml
from braceexpand import braceexpand

from shard_tools.build.draft import Choices
from shard_tools.build.inputs import folders
from shard_tools.build.inputs.archives import Archive, entries, find_archives, is_archive_name
from shard_tools.build.inputs.cells import is_file
from shard_tools.build.inputs.listing import (
    CAPTION_EXTENSIONS,
    TABLE_EXTENSIONS,
    Listing,
    extension_of,
    has_sides,
    is_bookkeeping,
    is_hidden,
    split_of,
    table_names,
    training_split,
)
from shard_tools.build.inputs.rows import examples_of
from shard_tools.build.inputs.tars import side_table
from shard_tools.build.mapping import FILE_EXTENSIONS, assign_roles, header_names
from shard_tools.tables.formats import read_rows
from wdsloader import DataError
from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.index import INDEX_SUFFIX
from wdsloader.dataset.format.manifest import MANIFEST_NAME
from wdsloader.dataset.format.tab_manifest import read_tab_manifest
from wdsloader.dataset.shards import is_tar_name
from wdsloader.storage import Storage, file_name, is_remote, join, parent, redact

# Lists archives. For each member's path it gives, if that is a table, a file with its bytes.
Mount = Callable[[Sequence[Archive]], dict[str, str | None]]


class Table(NamedTuple):
    """Its paths start from the folder `base` of `root`."""

    url: str
    root: str
    base: str = ""


@dataclass
class Recognised:
    """One of three: `tables`; `shards`, as the loader takes them; or the `files` of `folder`.

    `folder` is also where the rest was found. If it was found in `archives`, files are too.
    """

    folder: str | None = None
    tables: list[Table] = field(default_factory=list)
    shards: list[str] = field(default_factory=list)
    files: list[str] | None = None
    archives: Sequence[Archive] = ()
    members: dict[str, str] = field(default_factory=dict)  # what the publisher says they are
    excluded: list[str] = field(default_factory=list)  # Energon's: a shard's URL, "/", a key
    used: list[str] = field(default_factory=list)  # tables inside the archives
    is_named: bool = False  # the archives are the input, and not the folder

    @property
    def named(self) -> list[str]:
        """The files that the user named, if the input is no folder and no whole set."""
        urls = [*filter(_may_be_shard, self.shards), *(table.url for table in self.tables)]
        return [] if self.folder else [url for url in urls if not url.startswith("pipe:")]

    @property
    def kind(self) -> str:
        return "tables" if self.tables else "tars" if self.shards else "folder"


class Recogniser:
    def __init__(self, storage: Storage, choices: Choices, out: str, mount: Mount) -> None:
        self._storage, self._choices, self._out, self._mount = storage, choices, out, mount
        self.notes: list[str] = []

    def recognise(self, places: list[str]) -> list[Recognised]:
        sources = [self._place(place) for place in places]
        kinds = {source.kind for source in sources}
        if len(kinds) > 1 or (kinds == {"folder"} and len(sources) > 1):
            raise DataError("several inputs must all be tables, or all be tars")
        urls = [url for source in sources for url in source.named]
        common = len(_common_folder(urls)) if urls else 0
        if len(splits := {split for url in urls if (split := split_of(url[common:]))}) > 1:
            note = f"the input mixes the splits {' and '.join(sorted(splits))}"
            self.notes.append(f"{note}; a pattern such as 'train-*' takes one")
        return sources

    def _place(self, place: str) -> Recognised:
        if place.startswith("pipe:") or self._is_manifest(place):
            return Recognised(shards=[place])
        is_table = extension_of(file_name(place)) in TABLE_EXTENSIONS
        is_pattern = bool(re.search(r"[*?[{]", place)) and not place.startswith("http")
        if os.path.exists(place) or not is_pattern:
            if os.path.isdir(place) or (is_remote(place) and self._storage.is_folder(place)):
                return self._folder(place)
            if is_remote(place) and not (is_table or is_archive_name(file_name(place))):
                return Recognised(shards=[place])
            urls = [place] if os.path.exists(place) or is_remote(place) else []
        elif _may_be_shard(place) and "{" in place:
            return Recognised(shards=[place])
        else:
            urls = [url for url in self._glob(place) if not url.endswith(INDEX_SUFFIX)]
        if not urls and is_archive_name(place):  # the name that its parts have in common
            urls = self._glob(glob.escape(place) + "*")
        if not urls:
            raise DataError(f"{redact(place)}: the input does not exist")
        tars = [url for url in urls if _may_be_shard(url)]
        if tars and self._holds_samples(tars[0]):
            return Recognised(shards=tars)
        if all(is_archive_name(file_name(url)) for url in urls):
            return self._named_archives(urls, tars)
        return (
            Recognised(shards=tars)
            if tars
            else Recognised(tables=[Table(u, parent(u)) for u in urls])
        )

    def _glob(self, pattern: str) -> list[str]:
        if is_remote(pattern):
            return self._storage.glob(pattern)
        return sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))

    def _named_archives(self, urls: list[str], tars: list[str]) -> Recognised:
        root = _common_folder(urls)
        names = (
            [url.removeprefix(f"{root}/") for url in urls]
            if len(urls) > 1
            else [file_name(urls[0])]
        )
        if len(urls) == 1 and (one := find_archives(root, names)[0]).name != names[0]:
            names = [file_name(url) for url in self._glob(glob.escape(join(root, one.name)) + "*")]
        return self._archives(root, find_archives(root, names), tars)

    def _is_manifest(self, url: str) -> bool:
        name = file_name(url).lower()
        info = self._storage.stat(url) if name.endswith((".json", ".txt", ".tsv")) else None
        with suppress(DataError):
            if info and name.endswith(".json"):
                with self._storage.open(url) as file:
                    return b'"wdsloader-manifest"' in file.read(200)
            return bool(info and info.size < 2**20 and read_tab_manifest(self._storage, url))
        return False

    def _folder(self, folder: str) -> Recognised:
        if self._is_manifest(join(folder, MANIFEST_NAME)):
            return Recognised(shards=[folder])
        if energon := self._energon(folder):
            return energon
        listing = Listing(self._storage, folder, self._out, strict=True)
        top, subfolders = listing.children()
        source = None
        if "target" not in folders.folder_roles(subfolders, self._choices).single:
            source = self._tables_or_shards(folder, top, listing.url)
        if source is None:
            names = list(listing.walk())
            source = self._tables_or_shards(folder, names, listing.url)
        if source is not None:
            return source
        archives = find_archives(folder, self._training(filter(is_archive_name, names)))
        tars = [
            listing.url(archive.name) for archive in archives if _may_be_shard(archive.parts[0])
        ]
        has_pictures = any(extension_of(name) in FILE_EXTENSIONS for name in names)
        if archives and (not has_pictures or (tars and not self._has_target(names))):
            return self._archives(folder, archives, tars, names)
        return Recognised(folder, files=self._training(names, by_file_name=False))

    def _archives(
        self, folder: str, archives: list[Archive], tars: list[str], loose: Sequence[str] = ()
    ) -> Recognised:
        members = self._mount(archives)
        names = list(members)
        source = self._tables_or_shards(folder, names, lambda name: members[name] or "")
        if source is None or not source.tables:
            names += [name for name in loose if extension_of(name) in CAPTION_EXTENSIONS]
            if tars and not self._has_target(names):
                return Recognised(folder if loose else None, shards=tars)  # of one member a sample
            source = Recognised(folder, files=self._training(names, by_file_name=False))
        tables = {table.url for table in source.tables}
        source.archives, source.is_named = archives, not loose
        source.used = [name for name in names if members.get(name) in tables]
        return source

    def _tables_or_shards(
        self, folder: str, all_names: list[str], url_of: Callable[[str], str]
    ) -> Recognised | None:
        names = [name for name in all_names if not is_bookkeeping(name)]
        tars = _shallowest([name for name in names if _may_be_shard(name) and url_of(name)])
        tables, beside_tars = table_names(names), set(map(side_table, tars))
        if tables and "target" in (roles := folders.roles_among(names, self._choices)):
            if "prompt" in roles:
                tables = []
            elif any(
                f"{roles['target']}/" in n for n in names if extension_of(n) in CAPTION_EXTENSIONS
            ):
                tables = [
                    name for name in tables if "/" not in name and extension_of(name) != "json"
                ]
        if tars:
            is_indexed = tars[0] + INDEX_SUFFIX in all_names
            rivals = (name for name in tables if name not in beside_tars)
            is_indexed = is_indexed or not any(self._lists_files(url_of(n)) == 2 for n in rivals)
            if is_indexed and self._holds_samples(url_of(tars[0])):
                return Recognised(folder, shards=[url_of(name) for name in self._training(tars)])
        fits = {n: self._lists_files(url_of(n)) for n in tables if extension_of(n) == "json"}
        tables = self._training(_shallowest([name for name in tables if fits.get(name, 1)]))
        if len({extension_of(name) for name in tables}) > 1:
            tables = [name for name in tables if self._lists_files(url_of(name))] or tables
        if len({extension_of(name) for name in tables}) > 1:
            raise DataError(f"{redact(folder)}: name one of its tables: {', '.join(tables[:10])}")
        found = [Table(url_of(name), folder, posixpath.dirname(name)) for name in tables]
        return Recognised(folder, found) if found else None

    def _has_target(self, names: list[str]) -> bool:
        kept = training_split(names, by_file_name=False)[0]
        return "target" in folders.roles_among(kept, self._choices)

    def _training(self, names: Iterable[str], *, by_file_name: bool = True) -> list[str]:
        kept, held_out = training_split(names, by_file_name=by_file_name)
        for split in sorted(held_out):
            self.notes.append(
                f"the split {split!r} is left out; name its files to build a set of its own"
            )
        return kept

    def _lists_files(self, url: str) -> int:
        """2 if its first rows have a target, 1 if they name files under other columns, else 0."""
        try:
            with closing(read_rows(url, header_names(self._choices), self._storage)) as rows:  # type: ignore[type-var]
                examples = examples_of(itertools.islice(rows, 8))
        except DataError:
            return 0
        roles = assign_roles(examples, self._choices)
        has_target = "target" in roles.single and is_file(examples.get(roles.single["target"], b""))
        return 2 if has_target else any(map(is_file, examples.values()))

    def _holds_samples(self, url: str) -> bool:
        """Whether a tar is a WebDataset shard, and not just packed files."""
        with suppress(DataError):  # Reading it as a shard says what is wrong.
            if not self._storage.stat(index_url(url)):
                archive = Archive(parent(url), file_name(url), "", (file_name(url),))
                with closing(entries(self._storage, archive)) as found:  # type: ignore[type-var]
                    shown = (e.name.removeprefix("./") for e in found)
                    names = list(itertools.islice((n for n in shown if not is_hidden(n)), 16))
                keys = {re.sub(r"\.[^/]*$", "", name) for name in names}
                is_packed = any(extension_of(name) in ("csv", "jsonl", "parquet") for name in names)
                has_groups = len(keys) < len(names) and 2 * len(keys) <= len(names) + 1
                return has_groups and not (is_packed or has_sides(names))
        return True

    def _energon(self, folder: str) -> Recognised | None:
        """Megatron-Energon lists its splits, and what each member is, in `.nv-meta`."""
        urls = [join(folder, f".nv-meta/{name}.yaml") for name in ("split", "dataset")]
        splits, dataset = self._storage.read_files(urls, 2**26)
        if splits is None:
            return None
        try:
            stated = yaml.safe_load(splits)
            parts = {name: part for name, part in stated["split_parts"].items() if part}
            names = [name for part in parts.pop("train") for name in braceexpand(part)]
            excluded = [
                join(folder, n) for part in stated.get("exclude") or () for n in braceexpand(part)
            ]
            members = dict(yaml.safe_load(dataset or "{}").get("field_map") or {})
        except (yaml.YAMLError, LookupError, TypeError, AttributeError, ValueError) as error:
            raise DataError(f"{redact(urls[0])}: it names no train split ({error!r})") from None
        self._training(["train", *parts])
        shards = [url for name in names if (url := join(folder, name)) not in excluded]
        return Recognised(folder, shards=shards, members=members, excluded=excluded)


def _common_folder(urls: list[str]) -> str:
    folder = parent(urls[0])
    while urls[1:] and folder != parent(folder):
        if all(url.startswith(f"{folder}/") for url in urls):
            break
        folder = parent(folder)
    return folder


def _shallowest(names: list[str]) -> list[str]:
    """Those at the top, if there are any."""
    return [name for name in names if "/" not in name] or names


def _may_be_shard(name: str) -> bool:
    """Tars that are compressed in other ways are read as archives."""
    return is_tar_name(name) and file_name(name).lower().endswith((".tar", ".gz", ".tgz"))
