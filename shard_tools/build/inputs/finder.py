"""Finds the files that an input names: under the root, in its archives, or under another prefix.

A path that lies nowhere as written is matched with the file whose path has the longest ending in
common with it. That is taken only if no other file is as good, no other path has as good a claim
to the file, and no path with the same first folder was found with less of it changed. So a file
that is just missing stays missing, and a target never stands in for its source.
"""

import functools
import itertools
import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from shard_tools.build.draft import FileName, FilePart
from shard_tools.build.inputs.archives import Archive, find_archives, is_archive_name
from shard_tools.build.inputs.folders import frames_in_order
from shard_tools.build.inputs.listing import Listing
from shard_tools.build.inputs.unpacking import Unpack, Unpacking, full_names, read_list, tidy
from shard_tools.build.inputs.wanted import Wanted, backwards, ending_in, new_database
from shard_tools.build.write.out_folder import Output
from wdsloader import DataError
from wdsloader.dataset.format.index import INDEX_SUFFIX

_LOOSE, _FOLDER = -1, -2  # in place of an archive's number
_AS_WRITTEN = -1  # in place of the number of folders that were taken off a path
_MOST_COPIES = 8
_SCHEMA = """
    CREATE TABLE files (
        id INTEGER PRIMARY KEY, archive, name, folder, inner, holder, UNIQUE (archive, inner));
    CREATE INDEX folders ON files (folder);
    CREATE TABLE names (
        backwards, is_inner, file, PRIMARY KEY (backwards, is_inner, file)) WITHOUT ROWID;
    CREATE TABLE parts (
        archive, holder, path, start, length, PRIMARY KEY (archive, holder)) WITHOUT ROWID;
    CREATE TABLE missing (path PRIMARY KEY, text) WITHOUT ROWID;
    CREATE TABLE found (path, file, head, dropped, PRIMARY KEY (path, file)) WITHOUT ROWID;
    CREATE INDEX claims ON found (file);
    CREATE TABLE faults (path PRIMARY KEY, fault) WITHOUT ROWID;
    CREATE TABLE taken (file INTEGER PRIMARY KEY);
    CREATE TABLE used (name PRIMARY KEY) WITHOUT ROWID;
"""


class Finder:
    """`paths` are as in `Wanted`. If there are `archives`, only they are searched."""

    def __init__(
        self,
        listing: Listing,
        paths: Iterable[tuple[str, str]],
        output: Output,
        unpack: Unpack,
        archives: Sequence[Archive] = (),
    ) -> None:
        self.listing, self._unpack = listing, unpack
        self.notes: list[str] = []
        self._archives: list[Archive] = []
        self._wanted = Wanted(output, paths)
        self._database = new_database(output, _SCHEMA)[0]
        self._sql = self._database.execute
        self._use = functools.lru_cache(1024)(self._add_used)
        loose = self._look_in_folders()
        self.has_searched = self._any_missing()
        if self.has_searched:
            self._search(archives, forgiving=loose > 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._wanted.close()
        self._database.close()

    def locate(self, path: str, name: FileName) -> FileName:
        """The same name, with where its file was found."""
        query = "SELECT files.* FROM found JOIN files ON id = file WHERE path = ?"
        files = self._sql(query, (path,)).fetchall()
        if files and files[0][1] == _FOLDER:
            frames = self._frames(files[0][2])
            named = (FileName(file[2], (self._place(file),)) for file in frames)
            return name._replace(frames=tuple(named))
        if fault := self._sql("SELECT fault FROM faults WHERE path = ?", (path,)).fetchone():
            return name._replace(fault=fault[0])
        return name._replace(copies=tuple(map(self._place, files)))

    def uses(self, name: str) -> bool:
        """Whether this file, or something in this folder, is used."""
        return bool(self._sql("SELECT 1 FROM used WHERE name = ?", (tidy(name),)).fetchone())

    def unused_members(self) -> Iterator[tuple[str, str, str]]:
        """The archive, the name and the path of what is left in the archives that are used."""
        query = "SELECT archive, inner, name FROM files WHERE archive >= 0 AND id NOT IN taken"
        used = [self.uses(archive.parts[0]) for archive in self._archives]
        return ((self._archives[n].name, *names) for n, *names in self._sql(query) if used[n])

    def _look_in_folders(self) -> int:
        """Most paths lie just where they say. Returns how many do."""

        @functools.lru_cache(32)
        def children(folder: str) -> dict[str, bool]:
            files, folders = self.listing.children(folder)
            return dict.fromkeys(files, False) | dict.fromkeys(folders, True)

        loose = 0
        for path, text in self._wanted:
            is_folder = children(posixpath.dirname(path)).get(path)
            if is_folder is False or (
                is_folder is None and os.path.lexists(self.listing.url(path))
            ):
                self._use(path)
                self._sql("INSERT OR IGNORE INTO found VALUES ('', ?, ?, ?)", _loose_claim(text))
                loose += 1
            else:
                self._sql("INSERT INTO missing VALUES (?, ?)", (path, text))
        return loose

    def _search(self, listed: Sequence[Archive], forgiving: bool) -> None:
        names = set()
        for name in self.listing.walk() if not listed else ():
            if is_archive_name(name) or name.endswith(INDEX_SUFFIX):
                names.add(name)
            elif name.encode(errors="replace").decode() == name:
                self._add_file(_LOOSE, name, name, [tidy(name)])
        self._match_as_written()
        # A tar with an index is the shard of another data set.
        archives = find_archives(
            self.listing.root, (n for n in names if n + INDEX_SUFFIX not in names)
        )
        heads = {_head(text) for (text,) in self._sql("SELECT text FROM missing LIMIT 100000")}
        likely = [a for a in archives if heads.intersection(a.stem.split("/"))]
        # The root may hold terabytes for other tables, so archives named like the paths go first.
        for group in (listed, likely, [archive for archive in archives if archive not in likely]):
            if group and self._any_missing():
                try:
                    self._add_archives(group, None if listed else self._wanted)
                except DataError as error:
                    if not forgiving:  # With files beside it, it may be no part of the data set.
                        raise
                    self.notes.append(str(error))
                self._match_as_written()
        self._match_endings()
        self._take()

    def _any_missing(self) -> bool:
        return bool(self._sql("SELECT 1 FROM missing").fetchone())

    def _add_archives(self, archives: Sequence[Archive], wanted: Wanted | None) -> None:
        self._wanted.close()  # A connection must not cross a fork.
        lists = self._unpack([Unpacking(archive, wanted) for archive in archives])
        for archive, path in zip(archives, lists, strict=True):
            number = len(self._archives)
            self._archives.append(archive)
            for name, holder, _ in read_list(path):
                if holder:
                    self._add_file(number, name, holder, full_names(archive, name))
                else:  # No path finds it, so it is listed as unused.
                    query = "INSERT OR IGNORE INTO files (archive, name, inner) VALUES (?, ?, ?)"
                    self._sql(query, (number, name, name))
            self._add_parts(number, path)

    def _add_parts(self, archive: int, path: str) -> None:
        rows = ((archive, name, *part) for name, _, part in read_list(path) if part)
        self._database.executemany("INSERT OR REPLACE INTO parts VALUES (?, ?, ?, ?, ?)", rows)

    def _add_file(self, archive: int, inner: str, holder: str, names: list[str]) -> None:
        folder = posixpath.dirname(names[0]) if archive != _FOLDER else None
        row = archive, names[0], folder, inner, holder
        added = self._sql("INSERT OR IGNORE INTO files VALUES (NULL, ?, ?, ?, ?, ?)", row)
        if not added.rowcount:
            return
        spellings = [(name, False) for name in names] + [(holder, True)] * (archive == _FOLDER)
        spellings += [(inner, True)] * (archive >= 0)
        self._database.executemany(
            "INSERT OR IGNORE INTO names VALUES (?, ?, ?)",
            [(backwards(name), is_inner, added.lastrowid) for name, is_inner in spellings],
        )
        if folder and self._wanted.has_folders:
            folders = [posixpath.dirname(name) for name in names]
            self._add_file(_FOLDER, folder, posixpath.dirname(inner), folders)

    def _match_as_written(self) -> None:
        """From the table's folder; else from the root, or from the top of an archive."""
        self._database.create_function("backwards", 1, backwards)
        self._database.create_function("head", 1, _head)
        for condition in ("backwards(path) AND NOT is_inner", "backwards(text)"):
            self._sql(
                f"INSERT OR IGNORE INTO found SELECT path, file, head(text), {_AS_WRITTEN} "
                f"FROM missing CROSS JOIN names ON backwards = {condition}"
            )
            self._sql("DELETE FROM missing WHERE path IN (SELECT path FROM found)")

    def _match_endings(self) -> None:
        query = (
            "SELECT DISTINCT id, name, archive FROM names CROSS JOIN files ON id = file "
            f"WHERE backwards >= ? AND backwards < ? LIMIT {_MOST_COPIES}"
        )
        for path, text in self._sql("SELECT path, text FROM missing"):
            parts = text.split("/")
            for dropped in range(len(parts)):
                if files := self._sql(query, ending_in("/".join(parts[dropped:]))).fetchall():
                    break
            names = sorted({name for _, name, _ in files})
            if not files or any(map(self._is_claimed, files)):
                continue
            ending = len("/".join(parts[dropped:]))
            old, new = text[:-ending], names[0][:-ending]
            if len(names) > 1:
                fault = (
                    f"is ambiguous: it could be {names[0]} or {names[1]}. "
                    "Say which with --rename OLD=NEW"
                )
            elif old and new and all(archive == _LOOSE for *_, archive in files):
                # Unlike those in an archive, the user's own folders mean what they are called.
                fault = f"is missing: {names[0]} exists, and --rename {old}={new} would take it"
            else:
                rows = [(path, file[0], _head(text), dropped) for file in files]
                self._database.executemany("INSERT INTO found VALUES (?, ?, ?, ?)", rows)
                continue
            self._sql("INSERT INTO faults VALUES (?, ?)", (path, fault))
        self._database.executescript(f"""
            CREATE TABLE best (head PRIMARY KEY, dropped);
            INSERT INTO best SELECT head, min(dropped) FROM found GROUP BY head;
            DELETE FROM found WHERE path IN (
                SELECT path FROM found AS own WHERE dropped > {_AS_WRITTEN} AND (
                    dropped > (SELECT dropped FROM best WHERE head = own.head) OR EXISTS (
                        SELECT 1 FROM found
                        WHERE file = own.file AND path != own.path AND dropped <= own.dropped)));
        """)
        self._say_prefixes()

    def _is_claimed(self, file: Any) -> bool:
        query = f"SELECT 1 FROM found WHERE file = ? AND dropped = {_AS_WRITTEN}"
        return self.uses(file[1]) or bool(self._sql(query, file[:1]).fetchone())

    def _say_prefixes(self) -> None:
        changes: Counter[tuple[str, str]] = Counter()
        for text, name, dropped in self._sql(
            "SELECT text, name, dropped FROM found JOIN missing USING (path) "
            "JOIN files ON id = file GROUP BY path"
        ):
            common = len("/".join(text.split("/")[dropped:]))
            changes[text[:-common], name[:-common]] += 1
        for (old, new), count in changes.most_common(10):
            self.notes.append(
                f"{count:,} of the input's paths were found only with their prefix {old!r} "
                f"changed to {new!r}, which was the only match"
            )

    def _take(self) -> None:
        """Mark what is used, and copy the members that were passed by."""
        query = "SELECT * FROM files WHERE id IN (SELECT file FROM found)"
        for file in self._sql(query):
            for id, archive, name, *_ in self._frames(file[2]) if file[1] == _FOLDER else [file]:
                self._sql("INSERT OR IGNORE INTO taken VALUES (?)", (id,))
                for used in [name] if archive == _LOOSE else self._archives[archive].parts[:1]:
                    self._use(used)
        for archive in self._archives:
            for part in archive.parts if self.uses(archive.parts[0]) else ():
                self._use(part)
        lacking = self._sql(
            "SELECT archive, holder FROM files WHERE archive >= 0 AND id IN taken "
            "AND (archive, holder) NOT IN (SELECT archive, holder FROM parts) ORDER BY archive"
        )
        tasks = {
            number: Unpacking(self._archives[number], names=frozenset(row[1] for row in rows))
            for number, rows in itertools.groupby(lacking, lambda row: row[0])
        }
        for number, path in zip(tasks, self._unpack(list(tasks.values())), strict=True):
            self._add_parts(number, path)

    def _add_used(self, name: str) -> None:
        self._sql("INSERT OR IGNORE INTO used VALUES (?)", (tidy(name),))
        if folder := posixpath.dirname(name).strip("/"):
            self._use(folder)

    def _frames(self, folder: str) -> list[Any]:
        files = {f[2]: f for f in self._sql("SELECT * FROM files WHERE folder = ?", (folder,))}
        return [files[name] for name in frames_in_order(files)]

    def _place(self, file: Any) -> str | FilePart:
        """A link to nothing stays a path, which is then missing."""
        _, archive, _, _, inner, holder = file
        query = "SELECT path, start, length FROM parts WHERE archive = ? AND holder = ?"
        part = self._sql(query, (archive, holder)).fetchone()
        return FilePart(*part) if part else inner


def _head(text: str) -> str:
    return text.partition("/")[0] if "/" in text else ""


def _loose_claim(text: str) -> tuple[str, str, int]:
    """One row of `found` stands for all the paths with this head that lie where they say."""
    return f"in {_head(text)}", _head(text), _AS_WRITTEN
