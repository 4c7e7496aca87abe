"""Whole files in the disk cache: a command's output, a download, an unpacked stream."""

import errno
import hashlib
import io
import os
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, BinaryIO, Protocol

from wdsloader.storage import faults, streams
from wdsloader.storage.cache.folder import Cache, NewEntry, key_of
from wdsloader.storage.local import files as local
from wdsloader.storage.local.files import Descriptor, LocalFiles
from wdsloader.storage.records import ByteRange, FileInfo, Seen
from wdsloader.storage.seekable import RangedFile
from wdsloader.storage.urls import is_remote, local_path, scheme

HOLD_SECONDS = 30
_RECEIPT = struct.Struct("<dQ32s")  # of a command: when it began, its output's size and digest


class Downloads(Protocol):
    """What this needs of remote storage, which in turn keeps whole files here."""

    def confirm(self, url: str, size: int, /) -> Any: ...

    def identity(self, url: str, /) -> str: ...

    def download(self, url: str, size: int, into: Descriptor, /) -> None: ...


class WholeFiles:
    """Serves ranges of files that can't be read in ranges, from a copy in the cache.

    A copy is known by its file's version, and made once for all processes of a machine. Any thread
    may call it.
    """

    def __init__(
        self,
        cache: Cache,
        files: LocalFiles,
        remote: Callable[[], Downloads],
        seen: Seen,
        timeout: float,
        stop: threading.Event,
    ) -> None:
        self._cache = cache
        self._files = files
        self._remote = remote
        self._seen = seen
        self._timeout = timeout
        self._stop = stop
        # Copies in use stay open. Otherwise a cache smaller than the shuffle window would evict
        # them, and a whole shard would be unpacked for every sample.
        self._held: dict[str, tuple[float, Descriptor]] = {}
        self._busy = 0
        self._idle = threading.Condition()

    def read_range(self, wanted: ByteRange, info: FileInfo | None = None) -> bytes:
        """`info` is the file's, if it has just been checked."""
        with self._working(wanted.url):
            copy = self._copy(wanted, info)
            data = local.read_at(copy.number, wanted.offset, wanted.length)
            del copy  # a traceback would keep it open
        if len(data) != wanted.length:
            raise faults.ends_early(wanted)
        return data

    def prepare(self, wanted: ByteRange) -> None:
        """Make the copy that `wanted` will be read from."""
        with self._working(wanted.url):
            self._copy(wanted)

    def unpacked(self, url: str, info: FileInfo) -> tuple[BinaryIO, bool]:
        """A local `url` must be compressed."""
        with self._working(url):
            stored = None if scheme(url) == "file" else self._stored(url, info)
            packed = stored is None or local.is_packed(stored)
            plain = stored if stored and not packed else self._unpack(url, info, stored)
            os.lseek(plain.number, 0, os.SEEK_SET)
            return open(os.dup(plain.number), "rb"), packed

    def read_output(self, url: str, limit: int) -> bytes:
        with self._working(url):
            info, output = self._output(url, limit)
            if info.size > limit:
                raise faults.too_large(url, limit)
            return local.read_at(output.number, 0, info.size)

    def stat_output(self, url: str) -> FileInfo:
        with self._working(url):
            return self._seen.versions.get(url) or self._output(url)[0]

    def keep(self, url: str, info: FileInfo, content: bytes) -> None:
        """Keep a whole remote file that arrived unasked."""
        with self._working(url):
            key = self._key(url, info, packed=False)
            self._hold(key, self._entry(key, lambda entry: entry.append(content)))

    def close(self, patience: float) -> None:
        """With `stop` set, wait for commands to be ended and unfinished entries to be removed."""
        with self._idle:
            self._idle.wait_for(lambda: not self._busy, patience)
        self._held.clear()

    def _current(self, url: str, size: int) -> FileInfo:
        if scheme(url) == "file":
            return self._files.check(url, size)
        if scheme(url) != "pipe":
            return self._remote().confirm(url, size)
        info = self.stat_output(url)
        faults.check_size(url, info.size, size)
        return info

    def _key(self, url: str, info: FileInfo, packed: bool) -> str:
        name = os.path.abspath(local_path(url)) if scheme(url) == "file" else url
        place = self._remote().identity(url) if is_remote(url) else ""
        form = "unpacked" if packed else "stored"
        return key_of(form, place, name, info.version)

    def _copy(self, wanted: ByteRange, info: FileInfo | None = None) -> Descriptor:
        info = info or self._current(wanted.url, wanted.file_size)
        key = self._key(wanted.url, info, wanted.packed)
        _, copy = self._held.get(key, (0, None))
        if copy is None:
            if wanted.packed:
                copy = self._unpack(wanted.url, info)
            else:
                copy = self._stored(wanted.url, info)
        self._hold(key, copy)
        return copy

    def _hold(self, key: str, copy: Descriptor) -> None:
        now = time.monotonic()
        is_new = key not in self._held
        self._held[key] = now, copy
        if is_new:
            by_age = sorted(self._held.copy().items(), key=lambda item: -item[1][0])
            for place, (other, (used, _)) in enumerate(by_age):
                if place >= local.MAX_OPEN_FILES or used < now - HOLD_SECONDS:
                    self._held.pop(other, None)

    def _stored(self, url: str, info: FileInfo) -> Descriptor:
        """A copy of a remote file or of a command's output."""
        if scheme(url) == "pipe":
            return self._output(url)[1]

        def download(entry: NewEntry) -> None:
            entry.grow(info.size)
            self._remote().download(url, info.size, Descriptor(os.dup(entry.number)))

        return self._entry(self._key(url, info, packed=False), download)

    def _unpack(self, url: str, info: FileInfo, stored: Descriptor | None = None) -> Descriptor:
        key = self._key(url, info, packed=True)
        if found := self._cache.open(key):
            return found
        read: Callable[[int, int], memoryview | bytes]
        if scheme(url) == "file":
            read = partial(self._files.read, url, info.size)
        else:
            stored = stored or self._stored(url, info)  # which stays open until we return
            read = partial(local.read_at, stored.number)
        source = io.BufferedReader(RangedFile(read, info.size))

        def unpack(entry: NewEntry) -> None:
            for chunk in streams.decompress(url, source):
                if self._stop.is_set():
                    raise faults.closed(url)
                entry.append(chunk)
            if self._current(url, info.size).version != info.version:
                raise faults.replaced(url)

        return self._entry(key, unpack)

    def _entry(self, key: str, fill: Callable[[NewEntry], None]) -> Descriptor:
        if found := self._cache.open(key):
            return found
        with self._cache.claim(key) as entry:
            if found := self._cache.open(key):
                return found
            fill(entry)
            return entry.finish(key)

    def _output(self, url: str, limit: int | None = None) -> tuple[FileInfo, Descriptor]:
        """A command's output, whose version is its digest.

        Nothing tells whether a command would still write the same. So another process's output is
        taken only if that command began after this run did, as is the case among a node's ranks.
        """
        first = self._seen.versions.get(url)
        if first and (found := self._cache.open(self._key(url, first, packed=False))):
            return first, found
        command = url, os.path.expandvars(url), os.getcwd()
        with self._cache.claim(key_of("command", *command)) as entry:
            receipt = key_of("receipt", *command)
            info, output = self._recent(url, receipt) or self._run(url, receipt, entry, limit)
        if self._seen.versions.setdefault(url, info) != info:
            raise faults.replaced(url)
        return info, output

    def _recent(self, url: str, receipt: str) -> tuple[FileInfo, Descriptor] | None:
        if record := self._cache.load(receipt, _RECEIPT.size):
            began, size, digest = _RECEIPT.unpack(record)
            info = FileInfo(size, digest.hex(), None)
            if self._seen.started <= began <= time.time():
                output = self._cache.open(self._key(url, info, packed=False))
                return (info, output) if output else None
        return None

    def _run(
        self, url: str, receipt: str, entry: NewEntry, limit: int | None
    ) -> tuple[FileInfo, Descriptor]:
        began, digest = time.time(), hashlib.sha256()
        with closing(streams.command_output(url, self._timeout, self._stop)) as chunks:
            for chunk in chunks:
                if limit is not None and entry.size + len(chunk) > limit:
                    raise faults.too_large(url, limit)
                digest.update(chunk)
                entry.append(chunk)
        info = FileInfo(entry.size, digest.hexdigest(), None)
        # Before the rename, which lets the next writer in.
        self._cache.store(receipt, _RECEIPT.pack(began, info.size, digest.digest()))
        return info, entry.finish(self._key(url, info, packed=False))

    @contextmanager
    def _working(self, url: str) -> Iterator[None]:
        with self._idle:
            self._busy += 1
        try:
            if self._stop.is_set():
                raise faults.closed(url)
            yield
        except OSError as error:
            raise self._explained(url, error) from None
        finally:
            with self._idle:
                self._busy -= 1
                self._idle.notify_all()

    def _explained(self, url: str, error: OSError) -> Exception:
        if error.errno == errno.ECANCELED:
            return faults.closed(url)
        if error.errno == errno.EFBIG:
            fix = "raise Transfer(cache_bytes=...)"
            return faults.fault(
                url, f"is larger than the cache's {self._cache.bound:,} bytes: {fix}"
            )
        return faults.fault(
            url,
            f"can't be copied to the cache in {self._cache.folder}: {error.strerror}. "
            "WDSLOADER_CACHE chooses another folder",
        )
