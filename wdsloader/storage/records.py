"""What is asked of storage, and what it answers."""

import time
import uuid
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

Stamp = tuple[int, int, int, int]  # a local file's size, mtime, inode and ctime


class FileInfo(NamedTuple):
    """`version` changes when the content does. `modified` is in seconds since the epoch."""

    size: int
    version: str
    modified: float | None


class ByteRange(NamedTuple):
    """A part of a file whose stored size should be `file_size`.

    `packed` says that the file is compressed, and that `offset` is into the unpacked stream.
    """

    url: str
    offset: int
    length: int
    file_size: int
    packed: bool = False


class Pending(Protocol):
    """The bytes of one range, perhaps still on their way."""

    def result(self) -> memoryview | bytes:
        """Wait for exactly the range's bytes, or raise `DataError`. Any thread may call it."""


@dataclass
class Seen:
    """Each file as a run first saw it. It outlives `close()` and travels with copies."""

    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    started: float = field(default_factory=time.time)
    stamps: dict[str, Stamp] = field(default_factory=dict)  # local files
    versions: dict[str, FileInfo] = field(default_factory=dict)  # remote files and commands
    unranged: set[str] = field(default_factory=set)  # files whose server ignored Range
    answered: set[str] = field(default_factory=set)  # servers that took our credentials

    def __reduce__(self) -> tuple[Any, ...]:
        # Copied first, since other threads may be adding to them.
        known = self.stamps.copy(), self.versions.copy(), self.unranged.copy(), self.answered.copy()
        return Seen, (self.run, self.started, *known)

    def forget(self, url: str) -> None:
        self.stamps.pop(url, None)
        self.versions.pop(url, None)
