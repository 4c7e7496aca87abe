"""One interface to every place that shards lie."""

import io
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from wdsloader.basics import stopwatch
from wdsloader.basics.threads import CLOSE_SECONDS
from wdsloader.storage import faults
from wdsloader.storage.filling import Filling
from wdsloader.storage.local.files import LocalFiles
from wdsloader.storage.local.read_ahead import FileCall
from wdsloader.storage.local.writing import LocalWriter
from wdsloader.storage.reads import Reads
from wdsloader.storage.records import ByteRange, FileInfo, Pending, Seen
from wdsloader.storage.seekable import RangedFile
from wdsloader.storage.session import Session
from wdsloader.storage.transfer import ONE_WRITER, Transfer
from wdsloader.storage.urls import is_remote, local_path, parent, scheme

if TYPE_CHECKING:
    from wdsloader.storage.remote.client import Remote

T = TypeVar("T")
AwaitBytes = Callable[[], memoryview | bytes]

_inherited: set[Session] = set()
_PLAIN_HTTP = "it is on a web server. Change a local copy"
_UNWRITABLE = {
    "pipe": "it is a command",
    "http": _PLAIN_HTTP,
    "https": _PLAIN_HTTP,
    "hf": "the Hub allows too few commits an hour. Build or change the data set in a local "
    "folder, and upload that with `hf upload-large-folder`",
}


class Storage:
    """Reads local paths, URLs and `pipe:` commands. Every failure is a `DataError`.

    It may be shared by threads, pickled, and used on both sides of a fork. It remembers each file
    as it first saw it, and refuses to read ranges from any other version. A copy has connections
    of its own and the same memory.

    Args:
        options: fsspec's options, flat or keyed by protocol.
        transfer: Deadlines, retries, concurrency and the disk cache.
    """

    def __init__(
        self, options: Mapping[str, Any] | None = None, transfer: Transfer | None = None
    ) -> None:
        if not isinstance(options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, got a {type(options).__name__}")
        if not isinstance(transfer, Transfer | None):
            raise TypeError(f"transfer must be a wdsloader.Transfer, got {transfer!r}")
        self.options = dict(options or {})
        self.transfer = transfer or Transfer()
        self._seen = Seen()
        self._changeable: set[str] = set()  # folders that have passed the check
        self._sessions: dict[int, Session] = {}  # by process
        weakref.finalize(self, _close, self._sessions)

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.options, self.transfer), {"_seen": self._seen}

    def __enter__(self) -> "Storage":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stat(self, url: str) -> FileInfo | None:
        """None if there is no such file. A command is run, and its output described."""
        if scheme(url) == "pipe":
            return self._session().whole_files.stat_output(url)
        return self._place(url).stat(url)

    def is_folder(self, url: str) -> bool:
        return scheme(url) != "pipe" and self._place(url).is_folder(url)

    def list_folder(self, url: str) -> list[str]:
        """The files directly in a folder, sorted."""
        return self._place(_listable(url)).list_folder(url)

    def glob(self, pattern: str) -> list[str]:
        return self._place(_listable(pattern)).glob(pattern)

    def read_file(self, url: str, limit: int) -> bytes | None:
        """A whole file of at most `limit` bytes, or None if there is no such file."""
        return self.read_files([url], limit)[0]

    def read_files(self, urls: Iterable[str], limit: int) -> list[bytes | None]:
        """`read_file` for each, with many in flight together."""
        urls = list(urls)
        found: dict[str, bytes | None] = {}
        mounted = [url for url in urls if scheme(url) == "file"]
        for group in filter(None, (mounted, [url for url in urls if is_remote(url)])):
            found.update(zip(group, self._place(group[0]).read_files(group, limit), strict=True))
        whole_files = self._session().whole_files
        return [found[url] if url in found else whole_files.read_output(url, limit) for url in urls]

    def fetch(self, ranges: Iterable[ByteRange]) -> list[Pending]:
        """Start reading the ranges, and return at once."""
        ranges, session = list(ranges), self._session()
        readable = [wanted for wanted in ranges if wanted.length > 0 and _fits(wanted)]
        started = _start_local(session, [one for one in readable if not is_remote(one.url)])
        if remote := [one for one in readable if one not in started]:
            started |= session.remote().fetch(remote)
        return [_Read(self, session, wanted, started.get(wanted)) for wanted in ranges]

    def fill(self, reads: Reads) -> Filling:
        """Start reading parts of files into the caller's memory, and return at once."""
        return Filling(self._session(), self.fetch, reads, self.transfer.connections)

    def buffer(self, size: int) -> memoryview:
        """Memory to read into. It is used again once nothing refers to it."""
        return self._session().files.buffers.take(size)

    @contextmanager
    def unpacked(self, url: str) -> Iterator[tuple[BinaryIO, bool]]:
        """A local, seekable file with the plain bytes of `url`, and whether it is compressed."""
        if scheme(url) == "file":
            file, packed = self._session().files.open(url)
            with file:
                if not packed:
                    yield file, False
                    return
        file, packed = self._session().whole_files.unpacked(url, self._existing(url))
        with file:
            yield file, packed

    def collect(self, url: str, items: Callable[[], Iterable[T]]) -> list[T]:
        """`list(items())`, for code that reads an `unpacked` file itself.

        Each item must come within the timeout. After a transient error, `items` starts again.
        """
        return self._session().files.calls.collect(url, items)

    def open(self, url: str) -> BinaryIO:
        """A seekable file with the stored bytes. Only what is read is fetched."""
        local = scheme(url) == "file"
        size = self._session().files.regular_size(url) if local else self._existing(url).size

        def read(offset: int, length: int) -> memoryview | bytes:
            return self.fetch([ByteRange(url, offset, length, size)])[0].result()

        return io.BufferedReader(RangedFile(read, size))

    def list_tree(self, folder: str) -> list[str]:
        """The files in a folder and in all its subfolders, hidden ones too, sorted."""
        return self._writer(folder).list_tree(folder)

    def write_file(self, url: str, data: bytes, *, like: str | None = None) -> None:
        """Create or replace a file. A reader sees the old one or the new one, never a part.

        It takes the permissions of the file `like`, or else of the one that it replaces.
        """
        self._writer(url).put(bytes(data), url, True, like)
        self.forget(url)

    def put_file(self, path: str | os.PathLike[str], url: str, *, like: str | None = None) -> None:
        """`write_file` with the content of a local file."""
        self._session().files.regular_size(os.fspath(path))
        self._writer(url).put(local_path(os.fspath(path)), url, True, like)
        self.forget(url)

    def copy_file(self, source: str, url: str) -> None:
        """`write_file` with the content of another file of the same store.

        Another tool can call it off, by deleting `source` and then the rest of its folder. This
        raises `Absent` then, and leaves `url` as it is.
        """
        self._writer(url).copy(source, url)
        self.forget(url)

    def create_file(self, url: str, data: bytes) -> bool:
        """Write a file unless there is one, and say whether it now holds `data`.

        Of writers that race with different data, one wins, if `check_changeable` passes.
        """
        self.forget(url)
        with suppress(FileExistsError):
            self._writer(url).put(bytes(data), url, False, None)
            return True
        # It may be our own, if an answer was lost and the request repeated. NFS does that too.
        info = self.stat(url)
        return bool(info and info.size == len(data) and self.read_file(url, len(data)) == data)

    def delete_file(self, url: str) -> None:
        """Remove a file, if there is one."""
        self._writer(url).delete(url)
        self.forget(url)

    def check_writable(self, url: str) -> None:
        """Refuse a kind of place that tools don't write to. This makes no request."""
        if cause := _UNWRITABLE.get(scheme(url)):
            raise faults.fault(url, f"can't be written: {cause}")

    def check_changeable(self, folder: str) -> None:
        """Refuse a store on which two tools could undo each other, unless the user rules it out.

        It tries that out, with a small file in `folder`.
        """
        self.check_writable(folder)
        if self.options.get(ONE_WRITER) is True or folder in self._changeable:
            return
        if not self._writer(folder).creates_exclusively(folder):
            raise faults.fault(
                parent(folder),
                "lies on a store that can't create a file exclusively, so two tools could undo "
                "each other's changes. If only one tool runs at a time, say so with "
                f"`--storage-option {ONE_WRITER}=true` or storage_options={{{ONE_WRITER!r}: True}}"
                ". For a mounted bucket, give its s3:// or gs:// URL instead",
            )
        self._changeable.add(folder)

    def _writer(self, url: str) -> "LocalWriter | Remote":
        self.check_writable(url)
        return self._session().remote() if is_remote(url) else LocalWriter()

    def forget(self, url: str) -> None:
        """Take the file as it is now, and not as it was first seen."""
        self._seen.forget(url)
        self._place(url).forget(url)

    def finish_reads(self) -> None:
        """Give the threads that read a mount a moment to run out of work, and so to end."""
        self._session().files.calls.join(time.monotonic() + CLOSE_SECONDS)

    def close(self) -> None:
        """Cancel all reads and release everything. The next use starts afresh."""
        _close(self._sessions)

    def _existing(self, url: str) -> FileInfo:
        if (info := self.stat(url)) is None:
            raise faults.missing(url)
        return info

    def _place(self, url: str) -> "LocalFiles | Remote":
        return self._session().remote() if is_remote(url) else self._session().files

    def _session(self) -> Session:
        # No lock, which a fork could leave held. The loser of a race has acquired nothing.
        process = os.getpid()
        return self._sessions.get(process) or self._sessions.setdefault(
            process, Session(self.options, self.transfer, self._seen)
        )


def _close(sessions: dict[int, Session]) -> None:
    if session := sessions.pop(os.getpid(), None):
        session.close()
    # A parent's connections must not be collected here: that would shut them down for it too.
    _inherited.update(left for owner, left in sessions.copy().items() if owner != os.getpid())


def _start_local(session: Session, ranges: list[ByteRange]) -> dict[ByteRange, AwaitBytes]:
    """A command is run, and a compressed file unpacked, by the first thread to want its bytes."""
    files, whole_files = session.files, session.whole_files

    def from_copy(wanted: ByteRange, check: FileCall[FileInfo]) -> bytes:
        return whole_files.read_range(wanted, files.calls.result(check))

    calls: list[FileCall[Any]] = []
    started: dict[ByteRange, AwaitBytes] = {}
    for wanted in dict.fromkeys(ranges):
        if wanted.url.startswith("pipe:"):
            started[wanted] = partial(whole_files.read_range, wanted)
        elif wanted.packed:
            calls.append(files.checking(wanted.url, wanted.file_size))
            started[wanted] = partial(from_copy, wanted, calls[-1])
        else:
            calls.append(files.reading(wanted))
            started[wanted] = partial(files.calls.result, calls[-1])
    if calls:
        files.calls.submit(calls)
    return started


class _Read:
    """One range. `started` is None if it is empty, or lies outside its file."""

    def __init__(
        self, owner: Storage, session: Session, wanted: ByteRange, started: AwaitBytes | None
    ) -> None:
        self._owner = owner  # which closes the session once it is collected
        self._session = session
        self._wanted = wanted
        self._started = started
        self._process = os.getpid()

    def result(self) -> memoryview | bytes:
        # A forked child has none of the threads that would finish the read.
        if self._session.closing.is_set() or self._process != os.getpid():
            raise faults.closed(self._wanted.url)
        if not _fits(self._wanted):
            raise faults.ends_early(self._wanted)
        began = time.perf_counter()
        data = self._started() if self._started else b""
        stopwatch.book("waiting", time.perf_counter() - began)
        return data


def _fits(wanted: ByteRange) -> bool:
    inside = wanted.packed or wanted.offset + wanted.length <= wanted.file_size
    return inside and wanted.offset >= 0 and wanted.length >= 0


def _listable(url: str) -> str:
    if scheme(url) == "pipe":
        raise faults.fault(url, "is a command, so it can't be listed")
    return url
