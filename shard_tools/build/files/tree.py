"""The files of a folder that is the input, loose or packed."""

import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from shard_tools.build.files.archives import CHUNK_BYTES, Archive
from shard_tools.build.roles.names import (
    PICTURES,
    TABLE_EXTENSIONS,
    bare_stem,
    extension_of,
    file_kind,
)
from shard_tools.build.row_draft import FilePart
from shard_tools.build.write.out_folder import OutFolder
from wdsloader import limits
from wdsloader.storage import join


@dataclass
class Tree:
    """The files of a folder, by their paths from `root`. If it is packed, they lie in `archives`.

    `used` collects the tables and JSON files that were read for rows.
    """

    root: str
    names: list[str]
    output: OutFolder
    archives: Sequence[Archive] = ()
    parts: dict[str, FilePart | None] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)

    @cached_property
    def kinds(self) -> dict[str, str | None]:
        return {name: file_kind(name) for name in self.names}

    @cached_property
    def table_names(self) -> list[str]:
        """The files that may be tables or lists, as they are not named after a picture."""
        others = (name for name, kind in self.kinds.items() if kind not in PICTURES)
        names = [name for name in others if extension_of(name) in (*TABLE_EXTENSIONS, "txt")]
        pictures = (name for name, kind in self.kinds.items() if kind in PICTURES)
        described = {name.rpartition("/")[2].rpartition(".")[0] for name in pictures}
        return [name for name in names if not (self.kinds[name] and bare_stem(name) in described)]

    def part(self, names: list[str]) -> "Tree":
        """With only these files, and none used yet."""
        part = replace(self, names=names, used=set())
        part.kinds = {name: self.kinds[name] for name in names}
        return part

    def url(self, name: str) -> str:
        """Where the file can be opened. An archive's member is copied to a work file."""
        if not (part := self.parts.get(name)):
            return join(self.root, name)
        folder = f"table-{os.path.basename(part.path)}-{part.offset}"
        path = self.output.work_file(f"{folder}/{posixpath.basename(name)}")
        if os.path.exists(path):
            return path
        with open(part.path, "rb") as source, self.output.replacing(path, durable=False) as file:
            for start in range(0, part.length, CHUNK_BYTES):
                count = min(CHUNK_BYTES, part.length - start)
                file.write(os.pread(source.fileno(), count, part.offset + start))
        return path

    def read(self, names: Sequence[str]) -> list[bytes]:
        """Small files, whole."""
        urls = [join(self.root, name) for name in names if not self.parts.get(name)]
        loose = iter(self.output.storage.read_files(urls, limits.MAX_TEXT_BYTES) if urls else ())
        parts = (self.parts.get(name) for name in names)
        return [_bytes_of(part) if part else next(loose) or b"" for part in parts]


def _bytes_of(part: FilePart) -> bytes:
    with open(part.path, "rb") as file:
        return os.pread(file.fileno(), min(part.length, limits.MAX_TEXT_BYTES), part.offset)
