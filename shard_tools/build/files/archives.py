"""Reads zip and tar archives, compressed or not, whole or split into parts."""

import bisect
import bz2
import io
import itertools
import lzma
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, NamedTuple

import pyarrow as pa
from isal import igzip, isal_zlib

from shard_tools.build.row_draft import FilePart
from wdsloader import DataError
from wdsloader.storage import Storage, is_remote, join, redact

# An archive may hold this many times its size, and this much more. Pictures hardly compress.
MAX_INFLATION = 200
INFLATION_ALLOWANCE = 256 * 2**20
CHUNK_BYTES = 2**20

_NAME = re.compile(
    r"(?P<whole>(?P<stem>.*)\.(?:tar(?:\.(?:gz|xz|bz2|zstd?))?|t[gx]z|tbz2?|tzst|zip))"
    r"(?:[._-]?(?:split|part)?[._-]?(?P<part>\d+)|(?:[._-]|[._-](?:split|part)[._-]?)(?P<letters>[a-z]{2}))?",
    re.IGNORECASE,
)
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": igzip.open,
    b"\xfd7zXZ": lzma.open,
    b"BZh": bz2.open,
    b"\x28\xb5\x2f\xfd": partial(pa.CompressedInputStream, compression="zstd"),
}
_DAMAGE: tuple[Any, ...] = (  # isal's stub declares its error as an instance
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    isal_zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,  # zipfile's, for a password
    pa.ArrowException,
)


class Archive(NamedTuple):
    """`name` and the `parts` are paths from `root`. `stem` is the name without its endings."""

    root: str
    name: str
    stem: str
    parts: tuple[str, ...]

    @property
    def label(self) -> str:
        return redact(join(self.root, self.name))

    @property
    def urls(self) -> list[str]:
        return [join(self.root, part) for part in self.parts]


class ArchivedFile(NamedTuple):
    """A file in an archive. `chunks` can be read only until the next entry is asked for."""

    name: str
    size: int
    chunks: Callable[[], Iterator[bytes]]
    in_place: FilePart | None = None
    link: str | None = None  # the member that holds its bytes
    passing: bool = False  # getting back to it would mean reading the archive again


def is_archive_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def find_archives(root: str, names: Iterable[str]) -> list[Archive]:
    """The archives among the files, with the parts of each in order."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in names:
        if found := _NAME.fullmatch(name):
            groups[found["whole"], found["stem"]].append(name)
    # The parts may have been joined already.
    return [
        Archive(root, name, stem, (name,) if name in parts else tuple(sorted(parts, key=_number)))
        for (name, stem), parts in sorted(groups.items())
    ]


def entries(storage: Storage, archive: Archive) -> Iterator[ArchivedFile]:
    """Each file, in stored order. Names are only ever looked up: nothing is written under them."""
    _check_parts(archive)
    with _damage_reported(archive), _Joined(storage, archive.urls) as joined:
        file = io.BufferedReader(joined, 2**16)
        head = file.peek(64)
        if head.startswith(b"version https://git-lfs"):
            raise DataError(f"{archive.label}: it is a Git LFS pointer: run `git lfs pull`")
        check = partial(_check_inflation, archive, joined.starts[-1])
        if archive.name.lower().endswith(".zip"):
            found = _zip_entries(archive, file, check)
        elif unpack := next((u for magic, u in _UNPACKERS.items() if head.startswith(magic)), None):
            found = _tar_entries(archive.label, _Forwards(unpack(file), check), None, check)
        else:
            found = _tar_entries(archive.label, file, joined, check)
        for entry in found:
            yield entry._replace(chunks=partial(_guarded, archive, entry.chunks))


def _check_parts(archive: Archive) -> None:
    """Bytes after a gap would be read as those of another member."""
    numbers = [_number(part) for part in archive.parts]
    first = min(numbers[0], 1 if archive.parts[0][-1].isdigit() else 0)
    for part, number, expected in zip(archive.parts, numbers, itertools.count(first), strict=False):
        if number != expected:
            raise DataError(f"{archive.label}: the part before {part} is missing. Download it.")


def _number(part: str) -> int:
    found = _NAME.fullmatch(part)
    if not found or not found["letters"]:
        return int((found and found["part"]) or 0)
    first, second = (ord(letter) - ord("a") for letter in found["letters"].lower())
    return 26 * first + second


def _check_inflation(archive: Archive, stored: int, size: int) -> None:
    if size > MAX_INFLATION * stored + INFLATION_ALLOWANCE:
        raise DataError(
            f"{archive.label}: its {stored:,} bytes inflate to at least {size:,}, and the limit is "
            f"{MAX_INFLATION} times its size plus {INFLATION_ALLOWANCE >> 20} MiB. "
            "If you trust it, unpack it yourself."
        )


@contextmanager
def _damage_reported(archive: Archive) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise DataError(
            f"{archive.label}: the archive is damaged, or its last part is missing ({error}). "
            "Download it again, or move it away."
        ) from None


def _guarded(archive: Archive, chunks: Callable[[], Iterator[bytes]]) -> Iterator[bytes]:
    with _damage_reported(archive):
        yield from chunks()


def _chunks(open: Callable[[Any], Any], member: Any) -> Iterator[bytes]:
    with open(member) as file:
        yield from iter(partial(file.read, CHUNK_BYTES), b"")


def _zip_entries(
    archive: Archive, file: IO[bytes], check: Callable[[int], None]
) -> Iterator[ArchivedFile]:
    with zipfile.ZipFile(file) as zip:
        members = [member for member in zip.infolist() if not member.is_dir()]
        check(sum(member.file_size for member in members))
        if any(member.volume for member in members):
            raise DataError(f"{archive.label}: join its .z01 parts first, with `zip -s 0`")
        for member in members:
            name = member.filename
            if not member.flag_bits & 0x800:  # Unix tools write UTF-8 without saying so.
                name = name.encode("cp437", "replace").decode(errors="replace")
            yield ArchivedFile(name, member.file_size, partial(_chunks, zip.open, member))


def _tar_entries(
    label: str, file: Any, plain: "_Joined | None", check: Callable[[int], None]
) -> Iterator[ArchivedFile]:
    with tarfile.open(fileobj=file, mode="r:", errors="replace") as tar:
        total = 0
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # or memory grows with the archive
            check(total := total + member.size)
            chunks = partial(_chunks, tar.extractfile, member)
            if member.islnk() or member.issym():
                folder = posixpath.dirname(member.name) if member.issym() else ""
                yield ArchivedFile(
                    member.name, 0, chunks, link=posixpath.join(folder, member.linkname)
                )
            elif member.isfile():
                part = plain.part(member.offset_data, member.size) if plain else None
                place = None if member.issparse() else part
                yield ArchivedFile(member.name, member.size, chunks, place, passing=not place)
        # tarfile takes a missing or broken header for the end.
        if plain:
            file.seek(tar.offset)
        if (file.read(tarfile.BLOCKSIZE) if plain else file.last) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it breaks off")
        while rest := file.read(CHUNK_BYTES):  # A compressed tar's checksum comes last.
            if b"ustar" in rest:
                raise DataError(
                    f"{label}: another tar follows the end of the first. If its parts are whole "
                    "archives, give each a name that ends in .tar. Else unpack it with `tar -i`."
                )


class _Forwards:
    """A stream that tarfile may seek in, as it only ever skips ahead."""

    def __init__(self, stream: IO[bytes], check: Callable[[int], None]) -> None:
        self._stream, self._check, self._position, self.last = stream, check, 0, b""

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def read(self, count: int) -> bytes:
        self._check(self._position + count)
        self.last = self._stream.read(count)
        self._position += len(self.last)
        return self.last

    def seek(self, position: int) -> None:
        while position > self._position and self.read(min(position - self._position, CHUNK_BYTES)):
            pass


class _Joined(io.RawIOBase):
    """Several files, read as one."""

    def __init__(self, storage: Storage, urls: list[str]) -> None:
        self._storage, self._urls, self._position = storage, urls, 0
        self._open: dict[int, IO[bytes]] = {}
        sizes = [info.size if (info := storage.stat(url)) else 0 for url in urls]
        self.starts = list(itertools.accumulate(sizes, initial=0))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self.starts[-1])[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        number = bisect.bisect_right(self.starts, self._position) - 1
        if number == len(self._urls):
            return 0
        if number not in self._open:
            self._close_part()
            self._open[number] = self._storage.open(self._urls[number])
        self._open[number].seek(self._position - self.starts[number])
        count = self._open[number].readinto(buffer)  # type: ignore[attr-defined]
        self._position += count
        return count

    def part(self, offset: int, length: int) -> FilePart | None:
        """Where these bytes lie, if that is within one local file."""
        number = min(bisect.bisect_right(self.starts, offset), len(self._urls)) - 1
        if is_remote(self._urls[number]) or offset + length > self.starts[number + 1]:
            return None
        return FilePart(self._urls[number], offset - self.starts[number], length)

    def close(self) -> None:
        self._close_part()
        super().close()

    def _close_part(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
