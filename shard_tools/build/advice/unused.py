"""Lists what the input holds that was not used."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from shard_tools.build.files.archives import is_archive_name
from shard_tools.build.files.listing import Listing, is_bookkeeping, is_hidden
from shard_tools.build.files.unpacking import full_names, tidy
from shard_tools.build.inputs.input import Input
from shard_tools.build.roles.names import TABLE_EXTENSIONS, extension_of
from wdsloader import DataError
from wdsloader.dataset.format.index import INDEX_SUFFIX
from wdsloader.storage import file_name, is_remote, parent, redact

_SOURCE_CODE = ("py", "pyc", "ipynb", "sh", "bat", "toml", "yaml", "yml", "log", "md")
_NAMED = 3  # of the files of one kind in one folder
_LOOKED_AT = 200  # files of an unused folder


class Unused(NamedTuple):
    """`total` files of one kind in one place, such as `names`; or a folder with such files."""

    place: str
    names: list[str]
    total: int = 0  # 0 for a whole folder

    @property
    def may_be_data(self) -> bool:
        """Unlike scripts, or another built set."""
        if any(name.endswith(INDEX_SUFFIX) for name in self.names) and not self.total:
            return False
        return not all(extension_of(name) in _SOURCE_CODE for name in self.names)

    def __str__(self) -> str:
        if not self.total:
            return f"the folder {self.place}"
        names = ", ".join(self.names)
        if self.total > _NAMED:
            names += f" and {self.total - _NAMED:,} more like them"
        return f"{names} in {self.place}"


def find_unused(input: Input) -> list[Unused]:
    """In the input's folders, beside its tables and tars, under its roots and in its archives."""
    storage, finders, unused = input.output.storage, input.files.finders, []
    trees = [found.tree for found in input.found if found.tree]
    used = input.used | {url for tree in trees for one in tree.archives for url in one.urls}
    used |= {f"{tree.root}/{name}" for tree in trees for name in tree.used}
    used |= {f"{root}/{name}" for root, finder in finders.items() for name in finder.used}
    folders = {url.rpartition("/")[0] for url in used} | set(finders)
    above = {folder for url in folders for folder in _upwards(url)}
    packed = {found.tree.root for found in input.found if found.tree and found.is_packed}
    roots = {*finders, *(tree.root for tree in trees)} - packed
    beside = {parent(url) for found in input.found for url in found.named} - roots

    def is_used(url: str) -> bool:
        return url in used or (not url.isascii() and tidy(url) in used)

    def look(listing: Listing, folder: str) -> None:
        seen.add(listing.url(folder))
        files, subfolders = listing.children(folder)
        left = (file_name(name) for name in files if not is_used(f"{listing.root}/{name}"))
        unused.extend(_grouped((redact(listing.url(folder)), name) for name in left))
        for name in subfolders:
            if (url := listing.url(name)) in above or tidy(url) in above:
                if url not in seen:
                    look(listing, name)
            elif not is_used(url):
                inside = list(itertools.islice(listing.walk(name), _LOOKED_AT))
                unused.extend([Unused(redact(url), inside)] if inside else [])

    seen: set[str] = set()
    for root in sorted(roots | beside | packed):
        with suppress(OSError, DataError):  # It can't be listed, as over HTTP.
            if root in packed or (root in beside and is_remote(root)):
                # An archive may lie among anything, and a remote table in a vast bucket.
                left = [file_name(url) for url in storage.list_folder(root) if not is_used(url)]
                left = [
                    n for n in left if root not in packed or extension_of(n) in TABLE_EXTENSIONS
                ]
                unused += _grouped((redact(root), name) for name in left if not is_hidden(name))
            elif root in finders and root not in seen:
                look(finders[root].listing, "")
            elif root not in seen:
                look(Listing(storage, root, input.output.folder), "")
    for root, finder in finders.items():
        unused += _grouped(
            (redact(finder.listing.url(archive.name)), name)
            for archive, name in finder.members()
            if not any(f"{root}/{path}" in used for path in full_names(archive, name))
        )
    return unused


def _upwards(folder: str) -> Iterator[str]:
    while folder:
        yield folder
        folder = folder.rpartition("/")[0]


def _grouped(files: Iterable[tuple[str, str]]) -> list[Unused]:
    counts: Counter[tuple[str, ...]] = Counter()
    names: dict[tuple[str, ...], list[str]] = {}
    for place, name in files:
        if not is_bookkeeping(name):
            extension = extension_of(name)
            # Tables and archives are few, and each one matters.
            is_own = is_archive_name(name) or extension in set(TABLE_EXTENSIONS) - {"json"}
            folder = "/".join(p for p in name.split("/")[:-1][:2] if not any(map(str.isdigit, p)))
            kind = place, folder, name if is_own else extension
            counts[kind] += 1
            if counts[kind] <= _NAMED:
                names.setdefault(kind, []).append(name)
    return [Unused(kind[0], names[kind], count) for kind, count in counts.items()]
