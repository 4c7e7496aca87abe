"""Files on a mounted file system."""

import errno
import fnmatch
import glob
import os
import stat
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import islice
from typing import BinaryIO

from wdsloader.storage import faults, streams
from wdsloader.storage.local import read_buffers
from wdsloader.storage.local.delays import Delays
from wdsloader.storage.local.read_ahead import FileCall, ReadAhead
from wdsloader.storage.records import ByteRange, FileInfo, Stamp
from wdsloader.storage.transfer import Transfer
from wdsloader.storage.urls import local_path

MAX_OPEN_FILES = 32
_MOST_BUFFERS = 1024  # in one system call
BYTES_PER_TIMEOUT = 16 * 2**20  # a longer read gets more time, since it shows no progress
GLOB_TIMEOUTS = 10  # it may walk far between two matches

_path_of = lru_cache(4096)(local_path)


class Descriptor:
    """Closed when the last reference goes: never under a reader, and with no lock to fork."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.number)


class LocalFiles:
    """Reads by path, under a timeout. `stamps` holds each file as it was first seen."""

    def __init__(
        self, stamps: dict[str, Stamp], transfer: Transfer, closing: threading.Event
    ) -> None:
        self.calls = ReadAhead(transfer, closing)
        self._stamps = stamps
        self._closing = closing
        self.read_delays, self.check_delays = Delays(), Delays()
        self.buffers = read_buffers.ReadBuffers()
        # Not an OrderedDict, which another thread can corrupt while a value closes its file.
        self._open: dict[str, Descriptor] = {}

    def stat(self, url: str) -> FileInfo | None:
        if (status := self.calls.run(FileCall(url, partial(_status, url)))) is None:
            return None
        self._stamps.setdefault(url, _stamp(status))
        return _info(status)

    def is_folder(self, url: str) -> bool:
        status = self.calls.run(FileCall(url, partial(_status, url)))
        return status is not None and stat.S_ISDIR(status.st_mode)

    def list_folder(self, url: str) -> list[str]:
        return sorted(self.calls.collect(url, partial(_files_in, url)))

    def glob(self, pattern: str) -> list[str]:
        path = local_path(pattern)
        find = partial(_matches, "/" * path.startswith("/"), path.lstrip("/").split("/"))
        return sorted(set(self.calls.collect(pattern, find, GLOB_TIMEOUTS)) - {""})

    def open(self, url: str) -> tuple[BinaryIO, bool]:
        """The file, whose own reads have no timeout, and whether it is compressed."""

        def open_and_look() -> tuple[BinaryIO, bool]:
            descriptor = _open_regular(url)
            packed = is_packed(descriptor)
            return open(os.dup(descriptor.number), "rb"), packed

        return self.calls.run(FileCall(url, open_and_look))

    def regular_size(self, url: str) -> int:
        return self.calls.run(FileCall(url, partial(_regular, url))).st_size

    def read_files(self, urls: list[str], limit: int) -> list[bytes | None]:
        calls = [FileCall(url, partial(_read_file, url, limit)) for url in urls]
        self.calls.submit(calls)
        return [self.calls.result(call) for call in calls]

    def read(self, url: str, size: int, offset: int, length: int) -> memoryview | bytes:
        return self.calls.run(self.reading(ByteRange(url, offset, length, size)))

    def reading(self, wanted: ByteRange) -> FileCall[memoryview | bytes]:
        timeouts = 1 + wanted.length // BYTES_PER_TIMEOUT
        return FileCall(wanted.url, partial(self._read_range, wanted), timeouts)

    def check(self, url: str, file_size: int) -> FileInfo:
        """Raise unless the file has that size and is still the one first seen."""
        return self.calls.run(self.checking(url, file_size))

    def checking(self, url: str, file_size: int) -> FileCall[FileInfo]:
        return FileCall(url, lambda: _info(self.check_now(url, file_size)))

    def forget(self, url: str) -> None:
        self._open.pop(url, None)

    def close(self) -> None:
        self.calls.close(self._open.clear if self._open else None)
        self.buffers.clear()

    def check_now(self, url: str, file_size: int) -> os.stat_result:
        """`check` on this thread."""
        status = os.stat(_path_of(url))
        now = status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns
        if status.st_size != file_size:
            faults.check_size(url, status.st_size, file_size)
        first = self._stamps.setdefault(url, now)
        # chmod changes the ctime alone, and FUSE mounts renumber inodes; a new file changes both.
        if now[:2] != first[:2] or (now[2] != first[2] and now[3] != first[3]):
            raise faults.replaced(url)
        return status

    def read_into(
        self, url: str, file_size: int, start: int, stop: int, buffers: list[memoryview]
    ) -> None:
        """On this thread. Call `check_now` afterwards, to cover the read itself."""
        try:
            descriptor = self._open.get(url) or self._open_file(url, file_size)
            count = os.preadv(descriptor.number, buffers[:_MOST_BUFFERS], start)
            if 0 < count < stop - start:
                count = _read_rest(descriptor, start, stop, buffers, count)
        except OSError:
            self.forget(url)  # a stale handle stays stale
            raise
        if count != stop - start:
            self.check_now(url, file_size)
            raise faults.ends_early(ByteRange(url, start, stop - start, file_size))

    def _read_range(self, wanted: ByteRange) -> memoryview | bytes:
        url, offset, length, file_size, _ = wanted
        data: memoryview | bytes
        if length >= read_buffers.LEAST_BYTES:
            view = self.buffers.take(length)
            self.read_into(url, file_size, offset, offset + length, [view])
            data = view.toreadonly()
        else:
            try:
                descriptor = self._open.get(url) or self._open_file(url, file_size)
                data = read_at(descriptor.number, offset, length)
            except OSError:
                self.forget(url)
                raise
        self.check_now(url, file_size)
        if len(data) != length:
            raise faults.ends_early(wanted)
        return data

    def _open_file(self, url: str, file_size: int) -> Descriptor:
        self.check_now(url, file_size)
        number = os.open(local_path(url), os.O_RDONLY | os.O_NONBLOCK)  # a FIFO would block
        descriptor = self._open.setdefault(url, Descriptor(number))
        kept = 0 if self._closing.is_set() else MAX_OPEN_FILES
        for other in list(self._open)[::-1][kept:]:
            self.forget(other)
        return descriptor


def _read_rest(
    file: Descriptor, start: int, stop: int, buffers: list[memoryview], count: int
) -> int:
    """After a first read of `count` bytes. Counts all, which are too few only at the file's end."""
    left, at = deque(buffers), start + count
    while count and at < stop:
        while count >= len(left[0]):
            count -= len(left.popleft())
        left[0] = left[0][count:]
        count = os.preadv(file.number, list(islice(left, _MOST_BUFFERS)), at)
        at += count
    return at - start


def read_at(descriptor: int, offset: int, length: int) -> bytes:
    """`os.pread`, short only at the end of the file."""
    data = os.pread(descriptor, length, offset)
    while len(data) < length:
        more = os.pread(descriptor, length - len(data), offset + len(data))
        if not more:
            break
        data += more
    return data


def write_at(descriptor: int, offset: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.pwrite(descriptor, rest, offset + len(data) - len(rest)) :]


def is_packed(file: Descriptor) -> bool:
    return streams.compression_of(os.pread(file.number, 16, 0)) is not None


def _status(url: str) -> os.stat_result | None:
    try:
        return os.stat(local_path(url))
    except (FileNotFoundError, NotADirectoryError):
        return None


def _regular(url: str) -> os.stat_result:
    if not stat.S_ISREG((status := os.stat(local_path(url))).st_mode):
        raise faults.fault(url, "is not a regular file")
    return status


def _open_regular(url: str) -> Descriptor:
    _regular(url)
    return Descriptor(os.open(local_path(url), os.O_RDONLY))


def _read_file(url: str, limit: int) -> bytes | None:
    for _ in range(3):
        try:
            file = _open_regular(url)
        except (FileNotFoundError, NotADirectoryError):
            return None
        size = os.fstat(file.number).st_size  # of the open file, since its name may be swapped
        if size > limit:
            raise faults.too_large(url, limit)
        data = read_at(file.number, 0, size)
        # A mounted bucket cuts a file at the size that it remembers, and learns better by the read.
        if os.fstat(file.number).st_size == len(data):
            break
    return data


def _files_in(url: str) -> Iterator[str]:
    # A dangling link is listed, so that a missing shard is an error and not a smaller data set.
    with os.scandir(local_path(url)) as entries:
        yield from (entry.path for entry in entries if not entry.is_dir())


def _matches(path: str, parts: list[str]) -> Iterator[str]:
    """As `glob.iglob(recursive=True)`, which takes a folder that fails to list for an empty one."""
    try:
        if not parts:
            os.lstat(path or ".")
            yield path
        elif not glob.has_magic(parts[0]):
            yield from _matches(os.path.join(path, parts[0]), parts[1:])
        else:
            names = fnmatch.filter(os.listdir(path or "."), parts[0])
            if is_deep := parts[0] == "**":
                yield from _matches(path, parts[1:] or ["*"])
            for name in names:
                if name[0] != "." or parts[0][0] == ".":
                    yield from _matches(os.path.join(path, name), parts[not is_deep :])
    except PermissionError:
        if "lost+found" not in path.split("/"):  # which every disk has, for root alone
            cause = "can't be read, and may hold files that the pattern matches: narrow the pattern"
            raise faults.fault(path, cause) from None
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns


def _info(status: os.stat_result) -> FileInfo:
    version = f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    return FileInfo(status.st_size, version, status.st_mtime)
