"""The paths that an input names, in a work file, so that memory does not grow with them."""

import hashlib
import posixpath
import sqlite3
import uuid
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from shard_tools.build.inputs.archives import Archive
from shard_tools.build.inputs.listing import extension_of
from shard_tools.build.inputs.unpacking import full_names
from shard_tools.build.mapping import FILE_EXTENSIONS
from shard_tools.build.write.out_folder import Output


def backwards(path: str) -> str:
    """`a/b.png` as `b.png/a/`, so that paths which end alike are neighbours in an index."""
    return "/".join(reversed(path.split("/"))) + "/"


def ending_in(path: str) -> tuple[str, str]:
    """The bounds of `backwards` for all paths that end in this one."""
    return backwards(path), backwards(path)[:-1] + "0"


def new_database(output: Output, schema: str) -> tuple[sqlite3.Connection, str]:
    """One process writes it, and no later run reads it, so it needs no lock and no journal."""
    path = Path(output.work_file(f"{uuid.uuid4().hex}.sqlite"))
    path.parent.mkdir(parents=True, exist_ok=True)
    database = sqlite3.connect(f"{path.as_uri()}?nolock=1", uri=True)
    database.executescript(f"PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; {schema}")
    return database, path.as_uri()


class Wanted:
    """Each has its `path` from the root, and the `text` that the table has for it."""

    def __init__(self, output: Output, paths: Iterable[tuple[str, str]]) -> None:
        database, self._uri = new_database(
            output, "CREATE TABLE wanted (path PRIMARY KEY, text, backwards) WITHOUT ROWID"
        )
        digest, self.count, self.has_folders = hashlib.sha256(), 0, False
        with database:
            for path, text in paths:
                row = path, text, backwards(text)
                if database.execute("INSERT OR IGNORE INTO wanted VALUES (?, ?, ?)", row).rowcount:
                    self.count += 1
                    self.has_folders |= extension_of(text) not in FILE_EXTENSIONS
                    digest.update(f"{path}\0{text}\0".encode())
            database.execute("CREATE INDEX endings ON wanted (backwards)")
        database.close()
        self._digest = digest.hexdigest()

    def __repr__(self) -> str:
        return f"Wanted({self._digest})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_database"}

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return self._database.execute("SELECT path, text FROM wanted ORDER BY path")

    def may_need(self, archive: Archive, name: str) -> bool:
        """Whether a wanted path ends in this member's name, or its path in a wanted one."""
        folder = posixpath.dirname(name)
        for inner in (name, folder) if self.has_folders and folder else (name,):
            names = [full.split("/") for full in full_names(archive, inner)]
            endings = [backwards("/".join(parts[n:])) for parts in names for n in range(len(parts))]
            query = (
                "SELECT 1 FROM wanted WHERE backwards >= ? AND backwards < ? UNION ALL "
                f"SELECT 1 FROM wanted WHERE backwards IN ({','.join('?' * len(endings[:200]))})"
            )
            if self._database.execute(query, (*ending_in(inner), *endings[:200])).fetchone():
                return True
        return False

    def close(self) -> None:
        if database := vars(self).pop("_database", None):
            database.close()

    @cached_property
    def _database(self) -> sqlite3.Connection:
        return sqlite3.connect(f"{self._uri}?immutable=1", uri=True)
