"""The names in a local or remote folder, and what they say: which kind of file, which split."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from shard_tools.build.mapping import FILE_EXTENSIONS, words
from shard_tools.build.presets import AFTER_WORDS, BEFORE_WORDS
from wdsloader.storage import Storage, is_remote, join

CAPTION_EXTENSIONS = ("txt", "caption")
TABLE_EXTENSIONS = ("parquet", "arrow", "jsonl", "ndjson", "csv", "tsv", "json")

_HELD_OUT = ("val", "valid", "validation", "test", "dev", "eval")
_SPLIT = re.compile(
    rf"(train|{'|'.join(_HELD_OUT)})(?:ing|uation)?[-_ ]?(?:set|data|split|images|imgs|videos|\d*)"
)
# Files that describe a data set, or index it, and hold no sample.
_BOOKKEEPING = re.compile(
    r"(readme|licen[sc]e|notice)(\..*)?|thumbs\.db|desktop\.ini|dataset_(dict|infos?)\.json"
    r"|state\.json|cache-\w+\.arrow|.*(_stats\.json|\.tar\.idx|\.index\.parquet)"
    r"|\._.*|\.ds_store|\.git(attributes|ignore|keep)"
)


def is_hidden(path: str) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.split("/"))


def is_bookkeeping(path: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(path.rpartition("/")[2].lower()))


def extension_of(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()


def has_sides(names: Iterable[str]) -> bool:
    """Whether a folder on these paths is named after one side of an edit."""
    parts = {part.lower() for name in names for part in name.split("/")[:-1]}
    return not parts.isdisjoint(BEFORE_WORDS | AFTER_WORDS)


def table_names(names: Sequence[str]) -> list[str]:
    """Those that may be tables. JSON that is named after a picture describes just that picture."""

    def stem(name: str) -> str:
        return name.rpartition("/")[2].partition(".")[0]

    tables = [n for n in names if extension_of(n) in TABLE_EXTENSIONS and not is_bookkeeping(n)]
    described = {stem(n) for n in names if extension_of(n) in FILE_EXTENSIONS} if tables else ()
    return [name for name in tables if extension_of(name) != "json" or stem(name) not in described]


def split_of(path: str, *, by_file_name: bool = True) -> str | None:
    """`train`, `val` and so on, as a folder on the way says, or the name of a table or a tar."""
    *folders, name = path.lower().split("/")
    parts = [*folders, *sorted(words(name))] if by_file_name else folders
    found = [match[1] for part in parts if (match := _SPLIT.fullmatch(part))]
    return found[-1] if found else None


def training_split(
    paths: Iterable[str], *, by_file_name: bool = True
) -> tuple[list[str], set[str]]:
    """The paths without those of held-out splits, unless there are no others; and those splits."""
    splits = {path: split_of(path, by_file_name=by_file_name) for path in paths}
    kept = [path for path, split in splits.items() if split not in _HELD_OUT]
    if not kept or not (by_file_name or "train" in splits.values()):
        return list(splits), set()
    return kept, {split for split in splits.values() if split in _HELD_OUT}


def is_held_out(value: object) -> bool:
    return isinstance(value, str) and split_of(f"{value.strip()}/") in _HELD_OUT


class Listing:
    """Names are paths from `root`, in a fixed order. Hidden files and `skip` are left out.

    Unless it is `strict`, a folder that can't be read counts as empty.
    """

    def __init__(self, storage: Storage, root: str, skip: str, *, strict: bool = False) -> None:
        self.root, self._storage, self._skip = root, storage, skip.rstrip("/")
        self._ignored = () if strict else (OSError,)

    def url(self, name: str) -> str:
        return join(self.root, name) if name else self.root

    def children(self, folder: str = "") -> tuple[list[str], list[str]]:
        """The files and the folders directly in a folder."""
        if is_remote(self.root):
            files, folders = self._remote.get(folder, (set(), set()))
            files = files - folders
        else:
            kinds: dict[str, bool] = {}
            with suppress(*self._ignored), os.scandir(self.url(folder)) as scanned:
                kinds = {os.path.join(folder, entry.name): entry.is_dir() for entry in scanned}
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
