"""The files in a local or remote folder."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property

from wdsloader.storage import Storage, is_remote, join

# Files that describe a data set, or index it, and hold no sample.
_BOOKKEEPING = re.compile(
    r"(readme|licen[sc]e|notice)(\..*)?|thumbs\.db|desktop\.ini|dataset_(dict|infos?)\.json"
    r"|state\.json|cache-\w+\.arrow|.*(_stats\.json|\.tar\.idx|\.index\.parquet)"
    r"|\._.*|\.ds_store|\.git(attributes|ignore|keep)"
)
_CACHED_TABLE = re.compile(r"(^|[/_])cache/.*\.(arrow|parquet|jsonl?)$")  # as trainers leave them


def is_hidden(path: str) -> bool:
    return path.startswith(".") or "/." in path or "__MACOSX" in path


def is_bookkeeping(path: str) -> bool:
    name = path.rpartition("/")[2].lower()
    return bool(_BOOKKEEPING.fullmatch(name) or ("cache/" in path and _CACHED_TABLE.search(path)))


class Listing:
    """Names are paths from `root`, in a fixed order. Hidden files and `skip` are left out.

    Unless it is `strict`, a folder that can't be read counts as empty.
    """

    def __init__(self, storage: Storage, root: str, skip: str, *, strict: bool = False) -> None:
        self.root, self._storage, self._skip = root, storage, skip.rstrip("/")
        self._ignored = () if strict else (OSError,)

    def url(self, name: str) -> str:
        return join(self.root, name) if name else self.root

    def size(self, names: Iterable[str]) -> int:
        return sum(info.size for name in names if (info := self._storage.stat(self.url(name))))

    def children(self, folder: str = "") -> tuple[list[str], list[str]]:
        """The files and the folders directly in a folder."""
        if is_remote(self.root):
            files, folders = self._remote.get(folder, (set(), set()))
            files = files - folders
        else:
            kinds: dict[str, bool] = {}
            start = os.path.join(folder, "")
            with suppress(*self._ignored), os.scandir(self.url(folder)) as scanned:
                kinds = {start + entry.name: entry.is_dir() for entry in scanned}
            files = {name for name, is_folder in kinds.items() if not is_folder}
            folders = kinds.keys() - files
        return (
            sorted(name for name in files if not is_hidden(name)),
            sorted(n for n in folders if not is_hidden(n) and self.url(n) != self._skip),
        )

    def walk(self, folder: str = "") -> Iterator[str]:
        files, folders = self.children(folder)
        yield from files
        for name in folders:
            if "/" not in name or not os.path.islink(self.url(name)):  # Links may lead in circles.
                yield from self.walk(name)

    @cached_property
    def _remote(self) -> dict[str, tuple[set[str], set[str]]]:
        """An object store lists a whole tree as cheaply as one folder."""
        tree: dict[str, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
        start = self.root.rstrip("/") + "/"
        for url in self._storage.glob(glob.escape(start) + "**"):
            name, kind = url[len(start) :], 0
            while name:
                folder = name.rpartition("/")[0]
                tree[folder][kind].add(name)
                name, kind = folder, 1
        return tree
