"""Finds the files that an input names: under the root or in its archives.

A path is taken as written. Only if none of a member's paths lies there may a prefix be added or
dropped, and never so that a file of another split, or of the other side of the edit, is taken.
"""

import hashlib
import itertools
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xxhash

from shard_tools.build.files.archives import Archive, find_archives, is_archive_name
from shard_tools.build.files.frames import frames_in_order
from shard_tools.build.files.listing import Listing
from shard_tools.build.files.unpacking import (
    Unpack,
    Unpacking,
    endings,
    full_names,
    read_list,
    tidy,
)
from shard_tools.build.roles.names import file_kind, sides
from shard_tools.build.row_draft import FileName, FilePart
from shard_tools.build.splits import splits_in
from wdsloader import DataError
from wdsloader.dataset.format.index import INDEX_SUFFIX
from wdsloader.storage import is_remote

_LOOSE = -1  # in place of an archive's number
_SMALL_ARCHIVES = 2**28  # bytes
_OTHER_SIDES = {"source": {"target", "mask"}, "target": {"source", "mask"}}


class Group(NamedTuple):
    """The paths of one role in the tables of one folder, `base`, and of one `split`."""

    role: str
    base: str
    split: str | None


class Copy(NamedTuple):
    """One file. `holder` is its name on disk, or that of the archive's member with its bytes."""

    archive: int
    holder: str


@dataclass
class WantedPaths:
    """Tells the members of a compressed archive that a path may mean, so that it is read once."""

    whole: np.ndarray = field(repr=False)  # sorted hashes of the paths
    endings: np.ndarray = field(repr=False)  # and of what is left of them without a prefix
    digest: str

    @classmethod
    def of(cls, texts: Sequence[str]) -> "WantedPaths":
        whole = np.unique(_hashes(texts))
        ends = np.unique(_hashes(ending for text in texts for ending in endings(text)))
        return cls(whole, ends, hashlib.sha256(whole.tobytes()).hexdigest())

    def may_need(self, archive: Archive, name: str) -> bool:
        names = full_names(archive, name)
        names += [posixpath.dirname(own) for own in names]  # a folder of frames
        own = _hashes(ending for full in names for ending in endings(full))
        return _has_any(self.whole, own) or _has_any(self.endings, _hashes(names))


class Finder:
    """`missing` has the groups of which no file was found. `used` has tidy paths from the root."""

    def __init__(self, listing: Listing, groups: Mapping[Group, set[str]], unpack: Unpack) -> None:
        self.listing, self.groups, self._unpack = listing, groups, unpack
        self.archives: list[Archive] = []
        self.notes: list[str] = []
        self.used: set[str] = set()
        self.missing: list[Group] = []
        self.files: dict[str, list[Copy]] = defaultdict(list)
        self._folders: dict[str, list[str]] = defaultdict(list)
        self._members: dict[Copy, tuple[str, FilePart | None]] = {}  # by their own names
        self._found: dict[Group, dict[str, str]] = {group: {} for group in groups}
        self._loose: Counter[Group] = Counter()
        self._homes: dict[int, list[str]] = {_LOOSE: []}  # the splits in each archive's name
        self.has_searched = self.gave_up = False
        self._left = self._look_in_folders()

    @property
    def is_done(self) -> bool:
        return not any(self._left.values())

    @property
    def missing_roles(self) -> set[str]:
        """Those of which no table's files were found."""
        return {group.role for group in self.missing} - {
            group.role for group in self.groups if group not in self.missing
        }

    def search(self, packed: Sequence[Archive], *, quickly: bool) -> None:
        """`packed` are the archives that are the input. `quickly` gives up before large ones."""
        self.has_searched = True
        archives = packed or self._list_loose()
        self._match_as_written()
        parts = (name for archive in archives for name in archive.parts)
        if quickly and not packed and self.listing.size(parts) > _SMALL_ARCHIVES:
            self.gave_up = True
            return
        heads = {text.partition("/")[0] for texts in self._left.values() for text in texts}
        likely = [archive for archive in archives if heads.intersection(archive.stem.split("/"))]
        # The root may hold terabytes for other tables, so archives named like the paths go first.
        for group in (likely, [archive for archive in archives if archive not in likely]):
            if group and (packed or not self.is_done):
                self._read(group, is_input=bool(packed))
                self._match_as_written()
        for own in self.groups:
            if not (self._loose[own] or self._found[own]):
                self._match_with_prefix(own)
        self._take()

    def locate(self, group: Group, text: str, name: FileName) -> FileName | None:
        """The same name with where its file was found, if that is not just where it says."""
        path = self._found[group].get(text)
        if path is None:
            return None
        if path in self.files:
            return name._replace(copies=self._places(group, text, path))
        frames = frames_in_order(self._folders[path])
        return name._replace(
            frames=tuple(FileName(f, self._places(group, text, f)) for f in frames)
        )

    def members(self) -> Iterator[tuple[Archive, str]]:
        """Those of the archives that are used."""
        used = [archive.parts[0] in self.used for archive in self.archives]
        return ((self.archives[n], name) for n, name in self._members if used[n])

    def _look_in_folders(self) -> dict[Group, set[str]]:
        """Most paths lie just where they say. Returns the others."""
        by_folder = defaultdict(list)
        for group, texts in self.groups.items():
            for text in texts:
                path = _from_root(group, text)
                by_folder[path.rpartition("/")[0]].append((group, text, path))
        left: dict[Group, set[str]] = {group: set() for group in self.groups}
        for folder, wanted in by_folder.items():
            files, folders = self.listing.children(folder)
            there = {*files} if is_remote(self.listing.root) else {*files, *folders}
            for group, text, path in wanted:
                if path in there or os.path.lexists(self.listing.url(path)):
                    self.used.add(path)
                    self._loose[group] += 1
                else:
                    left[group].add(text)
        return left

    def _list_loose(self) -> list[Archive]:
        names = set()
        for name in self.listing.walk():
            if is_archive_name(name) or name.endswith(INDEX_SUFFIX):
                names.add(name)
            elif name.encode(errors="replace").decode() == name:
                self._add(tidy(name), Copy(_LOOSE, name))
        # A tar with an index is the shard of another data set.
        return find_archives(self.listing.root, (n for n in names if n + INDEX_SUFFIX not in names))

    def _add(self, path: str, copy: Copy) -> None:
        if path not in self.files and file_kind(path) == "image":
            self._folders[path.rpartition("/")[0]].append(path)
        if copy not in self.files[path]:
            self.files[path].append(copy)

    def _read(self, archives: Sequence[Archive], is_input: bool) -> None:
        wanted = None
        if not is_input:
            wanted = WantedPaths.of([text for texts in self._left.values() for text in texts])
        try:
            lists = list(self._unpack([Unpacking(archive, wanted) for archive in archives]))
        except DataError as error:
            if not self._loose:  # With files beside it, it may be no part of the data set.
                raise
            self.notes.append(str(error))
            return
        for archive, path in zip(archives, lists, strict=True):
            number = len(self.archives)
            self.archives.append(archive)
            self._homes[number] = splits_in(archive.name, by_file_name=True)
            for name, holder, part in read_list(path):
                self._members[Copy(number, name)] = holder, part
                for full in full_names(archive, name) if holder else ():
                    self._add(full, Copy(number, name))

    def _has(self, path: str) -> bool:
        return path in self.files or path in self._folders

    def _copies(self, group: Group, text: str, path: str) -> list[Copy]:
        """Without those in the archives of another split."""
        copies = self.files.get(path) or self.files[self._folders[path][0]]
        if not any(self._homes[copy.archive] for copy in copies):
            return copies
        own = [copy for copy in copies if _fits_split(group, text, self._homes[copy.archive])]
        if own or group.split or splits_in(text):
            return own
        has_rival = any(home != self._homes[0] for n, home in self._homes.items() if n != _LOOSE)
        return [] if has_rival else copies  # The table names no split, and there is only this one.

    def _match_as_written(self) -> None:
        """From the table's folder, or else from the root."""
        for group, texts in self._left.items():
            for text in list(texts):
                for path in (_from_root(group, text), text):
                    if self._has(path) and self._copies(group, text, path):
                        self._found[group][text] = path
                        texts.remove(text)
                        break

    def _match_with_prefix(self, group: Group) -> None:
        texts = self._left[group]
        found = self._with_prefix_added(group, texts) or self._with_prefix_dropped(group, texts)
        taken = {path: text for own in self._found.values() for text, path in own.items()}
        is_shared = any(taken.setdefault(path, text) != text for text, path in found.items())
        if not found or is_shared or any(p in self.used and p not in texts for p in found.values()):
            self.missing.append(group)
            return
        self._found[group] = found
        text, path = min(found.items())
        self.notes.append(f"the {group.role} {text} was found as {path}, and the others alike")

    def _with_prefix_added(self, group: Group, texts: set[str]) -> dict[str, str]:
        by_prefix: dict[str, dict[str, str]] = defaultdict(dict)
        seen = set()
        for path in itertools.chain(self.files, self._folders):
            for text in (ending for ending in endings(path) if ending in texts):
                copies = tuple(self._copies(group, text, path))
                # A member has two names: with its archive as a folder, and without.
                if self.may_be(group, text, path) and (text, copies) not in seen:
                    seen.add((text, copies))
                    by_prefix[path.removesuffix(text)][text] = path
        near = {p: own for p, own in by_prefix.items() if p.startswith(f"{group.base}/")}
        by_prefix = near or by_prefix
        whole = [own for own in by_prefix.values() if len(own) == len(texts)]
        if len(whole) == 1:
            return whole[0]
        counts = Counter(text for own in by_prefix.values() for text in own)
        if not counts or max(counts.values()) > 1:
            return {}
        # Beside one prefix for most paths, only its like count: `part2/` beside `part1/`.
        usual = max(by_prefix, key=lambda prefix: len(by_prefix[prefix]))
        if 2 * len(by_prefix[usual]) > len(counts):
            by_prefix = {p: own for p, own in by_prefix.items() if _shape(p) == _shape(usual)}
        return {text: path for own in by_prefix.values() for text, path in own.items()}

    def _with_prefix_dropped(self, group: Group, texts: set[str]) -> dict[str, str]:
        by_depth: dict[int, dict[str, str]] = defaultdict(dict)
        for text in texts:
            for depth, rest in enumerate(endings(text)):
                for path in dict.fromkeys((_from_root(group, rest), rest)):
                    if self._has(path) and self._may_drop(group, text, rest, path):
                        by_depth[depth].setdefault(text, path)
        return max((by_depth[depth] for depth in sorted(by_depth)), key=len, default={})

    def _may_drop(self, group: Group, text: str, rest: str, path: str) -> bool:
        """Not if the prefix tells which split, side or part the file is of, unlike the root."""
        prefix, copies = text.removesuffix(rest), self._copies(group, text, path)
        if not (copies and self.may_be(group, text, path)):
            return False
        here = "/".join([*self.listing.root.split("/")[-2:], path])
        if not set(splits_in(prefix)) <= {*splits_in(here), *self._homes[copies[0].archive]}:
            return False
        last = prefix.rstrip("/").rpartition("/")[2]
        if copies[0].archive == _LOOSE:
            return "/" in rest or sides(last) <= sides(here)
        stem = posixpath.basename(self.archives[copies[0].archive].stem)
        return "/" in rest and (stem == last or _shape(stem) != _shape(last))

    def may_be(self, group: Group, text: str, path: str) -> bool:
        if not self._has(path) or not self._copies(group, text, path):
            return False
        if not _fits_split(group, text, splits_in(path)):
            return False
        added = sides(posixpath.dirname(path)) - sides(posixpath.dirname(text))
        return group.role in added or added.isdisjoint(_OTHER_SIDES.get(group.role, ()))

    def _take(self) -> None:
        """Mark what is used, and copy the members that were passed by."""
        lacking = defaultdict(set)
        for group, found in self._found.items():
            for text, path in found.items():
                for own in [path] if path in self.files else self._folders[path]:
                    self.used.add(own)
                    for copy in self._copies(group, text, own):
                        if copy.archive != _LOOSE:
                            self.used.update(self.archives[copy.archive].parts)
                            if not self._part(copy):
                                lacking[copy.archive].add(self._members[copy][0])
        tasks = [Unpacking(self.archives[n], names=frozenset(own)) for n, own in lacking.items()]
        for number, path in zip(lacking, self._unpack(tasks), strict=True):
            copied = {
                Copy(number, n): (holder, part) for n, holder, part in read_list(path) if part
            }
            self._members |= copied

    def _part(self, copy: Copy) -> FilePart | None:
        holder = Copy(copy.archive, self._members[copy][0])
        return self._members.get(holder, ("", None))[1]

    def _places(self, group: Group, text: str, path: str) -> tuple[str | FilePart, ...]:
        """A link to nothing stays a path, which is then missing."""
        copies = self._copies(group, text, path)
        return tuple((c.archive != _LOOSE and self._part(c)) or c.holder for c in copies)


def _from_root(group: Group, text: str) -> str:
    return posixpath.normpath(posixpath.join(group.base, text)) if group.base else text


def _fits_split(group: Group, text: str, splits: Sequence[str]) -> bool:
    """Whether a file in these splits can be meant by this path of this table."""
    return not splits or set(splits) <= set(splits_in(text) or [group.split or "train"])


def _shape(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _hashes(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(t.encode(errors="replace")) for t in texts), "u8")


def _has_any(ordered: np.ndarray, hashes: np.ndarray) -> bool:
    return bool((ordered.take(ordered.searchsorted(hashes), mode="clip") == hashes).any())
