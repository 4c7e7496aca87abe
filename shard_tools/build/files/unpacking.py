"""Lists one archive, and copies the members that are needed into one work file."""

import hashlib
import json
import os
import posixpath
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from filelock import FileLock

from shard_tools.build.files.archives import Archive, entries
from shard_tools.build.files.listing import is_hidden
from shard_tools.build.roles.names import TABLE_EXTENSIONS, extension_of, sides
from shard_tools.build.row_draft import FilePart
from shard_tools.build.write.out_folder import OutFolder
from wdsloader import limits


class Listed(NamedTuple):
    """A member. A link has the name of the one that holds its bytes as `holder`.

    One that is hidden, or leads out by `..`, is never used, and has no holder.
    """

    name: str
    holder: str
    part: FilePart | None


class Needs(Protocol):
    """Its `repr` says all that its answers depend on."""

    def may_need(self, archive: Archive, name: str) -> bool: ...


def tidy(path: str) -> str:
    """One spelling for each path. macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", posixpath.normpath(path.replace("\\", "/")))


def endings(path: str) -> Iterator[str]:
    """The path, and what is left of it without each prefix."""
    while path:
        yield path
        path = path.partition("/")[2]


def full_names(archive: Archive, name: str) -> list[str]:
    """A member's path from the root, if it were unpacked in place or into a folder of its own."""
    here, own = posixpath.join(posixpath.dirname(archive.name), name), f"{archive.stem}/{name}"
    return [here] if here.startswith(f"{archive.stem}/") else [here, own]


@dataclass
class Unpacking:
    """With `names`, just those members are copied. Without, those that would be costly to come
    back for: the ones that `needs` may need, or all of them and the tables if there is no `needs`.
    """

    archive: Archive
    needs: Needs | None = None
    names: frozenset[str] | None = None

    def run(self, output: OutFolder) -> str:
        """Returns the path of the list, for `read_list`. A later run or another job reuses it."""
        versions = [info and info.version for info in map(output.storage.stat, self.archive.urls)]
        identity = repr((self.archive, versions, self.needs, self.names and sorted(self.names)))
        path = output.work_file(hashlib.sha256(identity.encode()).hexdigest()[:20])
        os.makedirs(output.work, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not os.path.exists(f"{path}.list"):
                self._write(output, path)
        return f"{path}.list"

    def _write(self, output: OutFolder, path: str) -> None:
        with (
            output.replacing(f"{path}.list", durable=False) as listing,
            output.replacing(f"{path}.pack", durable=False) as pack,
        ):
            for entry in entries(output.storage, self.archive):
                name, part = tidy(entry.name).lstrip("/"), entry.in_place
                holder = tidy(entry.link).lstrip("/") if entry.link else name
                if is_hidden(name):
                    holder, part = "", None
                elif not (part or entry.link) and self._copies(name, entry.passing):
                    part = FilePart(f"{path}.pack", pack.tell(), entry.size)
                    if entry.size <= limits.MAX_MEMBER_BYTES:  # Its row is rejected otherwise.
                        pack.writelines(entry.chunks())
                listing.write(json.dumps([name, holder, part]).encode() + b"\n")

    def _copies(self, name: str, passing: bool) -> bool:
        if self.names is not None:
            return name in self.names
        if self.needs is None:
            return passing or extension_of(name) in (*TABLE_EXTENSIONS, "txt")
        return passing and self.needs.may_need(self.archive, name)


Unpack = Callable[[Sequence[Unpacking]], Iterable[str]]  # runs them side by side


def unpack(output: OutFolder, task: Unpacking) -> str:
    return task.run(output)


def mount(unpack: Unpack, archives: Sequence[Archive]) -> dict[str, FilePart | None]:
    """The members' paths from the root, with the bytes of those that are at hand."""
    members: dict[str, FilePart | None] = {}
    for archive, path in zip(archives, unpack(list(map(Unpacking, archives))), strict=True):
        # `src.zip` beside `tgt.zip` stands for a folder, unless it holds that folder.
        is_folder = len(archives) > 1 and bool(sides(posixpath.basename(archive.stem)))
        for name, holder, part in read_list(path):
            if holder:
                members[full_names(archive, name)[-1 if is_folder else 0]] = part
    return members


def read_list(path: str) -> Iterator[Listed]:
    with open(path, "rb") as file:
        for name, holder, part in map(json.loads, file):
            yield Listed(name, holder, part and FilePart(*part))
