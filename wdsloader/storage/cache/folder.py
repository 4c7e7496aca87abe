"""A folder of files, bounded in size, that the processes of one machine share.

An entry is written as `KEY.part` under an exclusive `flock`, then renamed. So an entry is whole or
absent, one process makes it while the others wait, and a killed writer's lock dies with it.
Eviction only unlinks, which does not disturb a reader. Entries lie in 256 subfolders, by the start
of their key, and `ledger` holds the bytes in use in each. It is raised before a file grows, so it
can only be too high, and an eviction counts afresh the subfolders that it looks at.
"""

import errno
import fcntl
import hashlib
import os
import shutil
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from wdsloader.storage.cache.location import make_private
from wdsloader.storage.local.files import Descriptor, read_at, write_at

DEFAULT_BYTES = 64 * 2**30
SPARE_DISK_BYTES = 64 * 2**20  # left free for everyone else
BLOCK = 4096
_SUBFOLDERS = 256
_COMPARED_ENTRIES = 4096  # by one eviction, or all there are

_CachedFile = tuple[int, int, str]  # when it was last used, its size on disk and its key

# A forked child shares its parent's locks, and would keep them if the parent were killed.
_lockable: set[int] = set()


def _drop_inherited_locks() -> None:
    while _lockable:
        os.close(_lockable.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)


def key_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:40]


class Cache:
    """Entries by key, which any process may evict at any time. One that is open stays readable.

    Use `store` and `load` for small records, and `claim` and `open` for whole files. Its methods
    raise `OSError`: EFBIG past the bound, ECANCELED once `closing` is set.
    """

    def __init__(self, folder: Path, bound: int, patience: float, closing: threading.Event) -> None:
        self.folder = folder
        self.bound = bound
        self._patience = patience
        self._closing = closing

    def path(self, key: str) -> str:
        return f"{self.folder}/{key[:2]}/{key}"

    def open(self, key: str) -> Descriptor | None:
        try:
            descriptor = Descriptor(os.open(self.path(key), os.O_RDONLY))
        except FileNotFoundError:
            return None
        with suppress(OSError):  # on a disk that has become read-only
            os.utime(descriptor.number)
        return descriptor

    def load(self, key: str, length: int) -> memoryview | None:
        """What `store` kept, if it is still there and intact."""
        descriptor = self.open(key)
        if not descriptor:
            return None
        record = memoryview(read_at(descriptor.number, 0, length + 4))
        intact = len(record) == length + 4 and record[length:] == _checksum(record[:length])
        return record[:length] if intact else None

    def store(self, key: str, data: bytes | memoryview) -> None:
        """Keep a small record, unless another process is busy with it or with evicting.

        A checksum stands in for `fsync`, which would cost more than the download.
        """
        with suppress(TimeoutError), self.claim(key, patience=1.0) as entry:
            entry.grow(len(data) + 4)
            write_at(entry.number, 0, data)
            write_at(entry.number, len(data), _checksum(data))
            entry.publish(key)

    @contextmanager
    def claim(self, key: str, patience: float | None = None) -> Iterator["NewEntry"]:
        """Become the only writer of `key`. Another may have finished it in the meantime."""
        path = self.path(key) + ".part"
        patience = patience or self._patience
        with self._locked(path, patience) as number:
            entry = NewEntry(self, path, number, patience)
            try:
                os.ftruncate(number, 0)  # what a killed writer left
                yield entry
            finally:
                entry.withdraw()

    def reserve(self, part: str, number: int, size: int, more: int, patience: float) -> bool:
        """Grow a new entry by `more` bytes on disk. False if other new entries fill the cache."""
        with self._locked_usage(patience) as usage:
            fits = self._make_room(usage, more)
            usage.add(part, more if fits else 0)
            if fits:
                os.ftruncate(number, size)
            elif more > self._free_bytes():
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return fits

    def rename(self, part: str, key: str, patience: float) -> None:
        # Under the lock, or a count in progress could miss it under both names.
        with self._locked_usage(patience) as usage, suppress(FileNotFoundError):
            if os.path.dirname(part) != os.path.dirname(self.path(key)):
                os.makedirs(os.path.dirname(self.path(key)), exist_ok=True)
                usage.add(self.path(key), _on_disk(os.stat(part).st_size))
            os.replace(part, self.path(key))

    @contextmanager
    def _locked_usage(self, patience: float) -> Iterator["_BytesInUse"]:
        with self._locked(f"{self.folder}/ledger", patience) as number:
            usage = _BytesInUse(number)
            if usage.is_new:
                for subfolder in range(_SUBFOLDERS):
                    self._recount(usage, subfolder)
            yield usage

    def _free_bytes(self) -> int:
        return shutil.disk_usage(self.folder).free - SPARE_DISK_BYTES

    def _room(self, used: int) -> int:
        return min(self.bound - BLOCK, used + self._free_bytes())

    def _make_room(self, usage: "_BytesInUse", more: int) -> bool:
        """Counting millions of entries would hold up every rank, so count a few subfolders."""
        while usage.total + more > self._room(usage.total):
            entries: list[_CachedFile] = []
            for _ in range(_SUBFOLDERS):
                entries += self._recount(usage, usage.next_subfolder())
                if len(entries) >= _COMPARED_ENTRIES:
                    break
            else:
                self._evict(usage, sorted(entries), more)
                return usage.total + more <= self._room(usage.total)
            self._evict(usage, sorted(entries)[: len(entries) // 10], more)
        return True

    def _evict(self, usage: "_BytesInUse", oldest: list[_CachedFile], more: int) -> None:
        target = int(self._room(usage.total) * 0.9) - more
        for _, size, key in oldest:
            if usage.total <= target:
                break
            with suppress(FileNotFoundError):
                os.unlink(self.path(key))
            usage.used[int(key[:2], 16)] -= size

    def _recount(self, usage: "_BytesInUse", subfolder: int) -> list[_CachedFile]:
        """Remove a subfolder's abandoned `.part` files, and list its entries."""
        used, entries = 0, []
        for path in self.folder.glob(f"{subfolder:02x}/{subfolder:02x}*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                if path.suffix != ".part":
                    entries.append((status.st_mtime_ns, _on_disk(status.st_size), path.name))
                elif _remove_if_abandoned(path):
                    continue
                used += _on_disk(status.st_size)
        usage.used[subfolder] = used
        return entries

    @contextmanager
    def _locked(self, path: str, patience: float) -> Iterator[int]:
        while True:
            try:
                number = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            except FileNotFoundError:
                make_private(self.folder)
                os.makedirs(os.path.dirname(path), exist_ok=True)
                continue
            _lockable.add(number)
            try:
                self._wait_for_lock(number, patience)
                if _is_named(number, path):  # else its last holder renamed or removed it
                    yield number
                    return
            finally:
                fcntl.flock(number, fcntl.LOCK_UN)
                _lockable.discard(number)
                os.close(number)

    def _wait_for_lock(self, number: int, patience: float) -> None:
        """Wait for as long as the holder keeps writing."""
        pause, waited, written = 0.0005, 0.0, 0
        while not _try_lock(number):
            if self._closing.wait(pause):
                raise OSError(errno.ECANCELED, os.strerror(errno.ECANCELED))
            before, written = written, os.fstat(number).st_mtime_ns
            waited = waited + pause if written == before else 0.0
            if waited > patience:
                raise TimeoutError(errno.ETIMEDOUT, "another process holds its lock and is stuck")
            pause = min(pause * 1.5, 0.05)


class _BytesInUse:
    """The open, locked file: the subfolder that was counted last, then the bytes in each."""

    def __init__(self, number: int) -> None:
        self._number = number
        self._record = np.zeros(1 + _SUBFOLDERS, np.int64)
        self.is_new = os.preadv(number, [self._record.data], 0) != self._record.nbytes
        self.used = self._record[1:]

    @property
    def total(self) -> int:
        return int(self.used.sum())

    def next_subfolder(self) -> int:
        self._record[0] = (self._record[0] + 1) % _SUBFOLDERS
        return int(self._record[0])

    def add(self, path: str, size: int) -> None:
        """Count `size` more bytes in the subfolder of `path`, and save."""
        self.used[int(os.path.basename(path)[:2], 16)] += size
        write_at(self._number, 0, self._record.tobytes())


class NewEntry:
    """An entry that is being written."""

    def __init__(self, cache: Cache, path: str, number: int, patience: float) -> None:
        self.number = number
        self.size = 0
        self._cache = cache
        self._path: str | None = path
        self._patience = patience

    def grow(self, size: int) -> None:
        if size > self._cache.bound:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
        more = _on_disk(size) - _on_disk(self.size)
        if self._path and not self._cache.reserve(
            self._path, self.number, size, more, self._patience
        ):
            # Writers that waited for each other's room would wait for ever. Go on unshared.
            self.withdraw()
        self.size = size

    def append(self, data: bytes) -> None:
        self.grow(self.size + len(data))
        write_at(self.number, self.size - len(data), data)

    def publish(self, key: str) -> None:
        if self._path:
            self._cache.rename(self._path, key, self._patience)
            self._path = None

    def finish(self, key: str) -> Descriptor:
        """Publish it so that it also survives a power cut, and keep it open for reading."""
        os.fsync(self.number)
        self.publish(key)
        return Descriptor(os.dup(self.number))

    def withdraw(self) -> None:
        if self._path and _is_named(self.number, self._path):
            os.unlink(self._path)
        self._path = None


def _checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4)


def _on_disk(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _try_lock(number: int) -> bool:
    try:
        fcntl.flock(number, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_named(number: int, path: str | Path) -> bool:
    try:
        return os.path.samestat(os.fstat(number), os.stat(path))
    except FileNotFoundError:
        return False


def _remove_if_abandoned(path: Path) -> bool:
    with open(path, "r+b", buffering=0) as file:
        abandoned = _try_lock(file.fileno()) and _is_named(file.fileno(), path)
        if abandoned:
            path.unlink()
        fcntl.flock(file, fcntl.LOCK_UN)
        return abandoned
