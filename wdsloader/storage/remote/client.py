"""Remote files, for callers on ordinary threads. Imported only once a remote URL is met."""

import asyncio
import copy
import errno
import math
import os
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from wdsloader.basics import stopwatch
from wdsloader.errors import DataError, logger
from wdsloader.storage import faults
from wdsloader.storage.cache.folder import Cache, key_of
from wdsloader.storage.cache.whole_files import WholeFiles
from wdsloader.storage.faults import Absent
from wdsloader.storage.local.files import Descriptor
from wdsloader.storage.merging import extent, requests_for
from wdsloader.storage.records import ByteRange, FileInfo, Seen
from wdsloader.storage.remote.attempts import AttemptProgress, Attempts
from wdsloader.storage.remote.backend import FileSystem, on_answer
from wdsloader.storage.remote.checked_reads import CheckedReads, RangeIgnored
from wdsloader.storage.remote.loop import Loop, gather
from wdsloader.storage.remote.services import Service, service_for
from wdsloader.storage.transfer import Transfer
from wdsloader.storage.urls import join, scheme, server_of

T = TypeVar("T")
Fetched = dict[ByteRange, memoryview]  # a range that is left out is among the whole files

SLOWEST_UPLOAD = 256 * 2**10  # bytes a second; fsspec doesn't report an upload's progress
LISTING_TIMEOUTS = 10  # for a back end that doesn't report a listing's progress


class Remote:
    """Serves one process. Any thread may call it, and waits while one event loop does the work.

    Every request goes through `Attempts`, so it is retried and has a deadline. A read is checked
    against the version of its file that was first seen. Only `fetch` returns without waiting.
    """

    def __init__(
        self,
        options: Mapping[str, Any],
        transfer: Transfer,
        seen: Seen,
        cache: Cache,
        whole_files: WholeFiles,
    ) -> None:
        self._options = options
        self._transfer = transfer
        self._seen = seen
        self._cache = cache
        self._whole_files = whole_files
        self._services: dict[str, Service] = {}
        self._attempts = Attempts(transfer, seen.answered)
        self._reads = CheckedReads(self._attempts, lambda url: self._service(url).reader, seen)
        self._copying: dict[str, asyncio.Future[None]] = {}
        self._cache_failed = False
        self._loop = Loop(self._close_services)

    def stat(self, url: str) -> FileInfo | None:
        return self._wait(url, self._reads.stat, url)

    def confirm(self, url: str, size: int) -> FileInfo:
        recent = self._reads.recently_confirmed(url, size)
        return recent or self._wait(url, self._reads.confirm, url, size)

    def download(self, url: str, size: int, target: Descriptor) -> None:
        self._wait(url, self._reads.download, url, size, target)

    def identity(self, url: str) -> str:
        return self._service(url).identity

    def read_files(self, urls: list[str], limit: int) -> list[bytes | None]:
        async def read_all() -> list[bytes | None]:
            return await gather(*(self._reads.read_file(url, limit) for url in urls))

        for url in urls:
            self._service(url)
        return self._wait(urls[0], read_all)

    def is_folder(self, url: str) -> bool:
        if self._service(url).system is None:
            return url.partition("?")[0].endswith("/")
        if scheme(url) == "hf" and self.stat(url):  # the Hub's client would list the file's folder
            return False
        return self._browse(url, FileSystem.is_folder)

    def list_folder(self, url: str) -> list[str]:
        return self._browse(url, FileSystem.list_folder)

    def glob(self, pattern: str) -> list[str]:
        with suppress(Absent):
            return self._browse(pattern, FileSystem.glob)
        return []

    def list_tree(self, folder: str) -> list[str]:
        with suppress(Absent):
            return self._browse(folder, FileSystem.list_tree)
        return []

    def put(self, source: bytes | str, url: str, replace: bool, like: str | None) -> None:
        """Write bytes, or the local file with that path. Permissions are the bucket's."""
        size = len(source) if isinstance(source, bytes) else os.path.getsize(source)
        if not self._change(url, lambda system: system.put(source, url, replace), size):
            raise FileExistsError

    def copy(self, source: str, url: str) -> None:
        if (info := self.stat(source)) is None:
            raise faults.missing(source)
        self._change(url, lambda system: system.copy(source, url), info.size)

    def delete(self, url: str) -> None:
        with suppress(Absent):
            self._change(url, lambda system: system.call("rm_file", system.path(url)))

    def creates_exclusively(self, folder: str) -> bool:
        return self._change(folder, lambda system: system.refuses_to_replace(join(folder, "probe")))

    def forget(self, url: str) -> None:
        self._service(url).reader.forget(url)

    def _change(
        self, url: str, change: Callable[[FileSystem], Coroutine[Any, Any, T]], size: int = 0
    ) -> T:
        """A write of `size` bytes. No second request races it."""
        system = self._service(url).system
        assert system is not None  # `Storage.check_writable` has refused plain HTTP.
        run = partial(self._attempts.run, hedge_after=math.inf, extra_time=size / SLOWEST_UPLOAD)
        return self._wait(url, run, url, lambda _: change(system))

    def fetch(self, ranges: list[ByteRange]) -> dict[ByteRange, Callable[[], memoryview | bytes]]:
        """Start the requests. Returns what waits for each range."""
        packed: dict[str, list[ByteRange]] = {}
        for wanted in dict.fromkeys(ranges):
            if wanted.packed:
                packed.setdefault(wanted.url, []).append(wanted)
        started: dict[ByteRange, Callable[[], memoryview | bytes]] = {}
        for group in [*requests_for(one for one in ranges if not one.packed), *packed.values()]:
            with suppress(DataError):  # it comes up again, through the result
                self._service(group[0].url)
            future = self._loop.submit(self._fetch_group, group)
            started |= {wanted: partial(self._result, wanted, future) for wanted in group}
        return started

    def _result(self, wanted: ByteRange, future: Future[Fetched]) -> memoryview | bytes:
        data = _outcome(wanted.url, future).get(wanted)
        return self._whole_files.read_range(wanted) if data is None else data

    def close(self) -> None:
        self._loop.close()

    def _service(self, url: str) -> Service:
        """Callers' threads come here first, so that the loop is not held up by an import."""
        if (server := server_of(url)) not in self._services:
            self._services.setdefault(server, service_for(url, self._options))
        return self._services[server]

    def _wait(self, url: str, work: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        self._service(url)
        future = self._loop.submit(work, *args)
        try:
            return _outcome(url, future)
        finally:
            with suppress(RuntimeError):  # the loop has closed meanwhile
                future.cancel()  # on Ctrl-C

    def _browse(self, url: str, ask: Callable[[FileSystem, str], Coroutine[Any, Any, T]]) -> T:
        if (system := self._service(url).system) is None:
            raise faults.fault(
                url,
                "can't be listed over plain HTTP: give a manifest.json, or a brace pattern "
                "such as shard-{0000..0099}.tar",
            )

        async def attempt(progress: AttemptProgress) -> T:
            on_answer.set(progress.add_page)
            return await ask(system, url)

        timeout = self._transfer.timeout
        hedge_after, extra_time = timeout / 4, 0.0
        if not system.reports_answers:
            hedge_after, extra_time = math.inf, (LISTING_TIMEOUTS - 1) * timeout
        run = partial(self._attempts.run, hedge_after=hedge_after, extra_time=extra_time)
        return self._wait(url, run, url, attempt)

    async def _fetch_group(self, group: list[ByteRange]) -> Fetched:
        wanted = group[0]
        content = None
        if not wanted.packed and wanted.url not in self._seen.unranged:
            try:
                if self._transfer.cache_bytes:
                    return await self._cached(group)
                return await self._ranged(group)
            except RangeIgnored as ignored:
                content = ignored.content
            finally:
                stopwatch.lap("reading")
        await self._copy_once(wanted, content)
        return {}

    def _copy_once(self, wanted: ByteRange, content: bytes | None) -> Awaitable[None]:
        def copy() -> None:
            if content is not None:
                self._whole_files.keep(wanted.url, self._seen.versions[wanted.url], content)
            self._whole_files.prepare(wanted)

        if wanted.url not in self._copying:
            copying = asyncio.wrap_future(self._loop.copiers.submit(copy))
            copying.add_done_callback(lambda _: self._copying.pop(wanted.url))
            self._copying[wanted.url] = copying
        return asyncio.shield(self._copying[wanted.url])

    async def _ranged(self, group: list[ByteRange]) -> Fetched:
        part = extent(group)
        data = await self._reads.read(group[0].url, group[0].file_size, part)
        return {wanted: data[wanted.offset - part.start :][: wanted.length] for wanted in group}

    async def _cached(self, group: list[ByteRange]) -> Fetched:
        """Ranges are kept one by one, since the next epoch gives them other neighbours."""
        url = group[0].url
        info = await self._reads.confirm(url, group[0].file_size)
        file = self.identity(url), url, info.version
        # "span" is part of the cache's stored format.
        keys = {wanted: key_of("span", *file, wanted.offset, wanted.length) for wanted in group}
        found = await asyncio.to_thread(self._load, keys)
        for missing in requests_for(wanted for wanted in group if wanted not in found):
            fetched = await self._ranged(missing)
            await asyncio.to_thread(self._store, keys, fetched)
            found |= fetched
        return found

    def _load(self, keys: dict[ByteRange, str]) -> Fetched:
        found = {}
        for wanted, key in keys.items():
            with suppress(OSError):
                if (data := self._cache.load(key, wanted.length)) is not None:
                    found[wanted] = data
        return found

    def _store(self, keys: dict[ByteRange, str], fetched: Fetched) -> None:
        try:
            for wanted, data in fetched.items():
                self._cache.store(keys[wanted], data)
        except OSError as error:
            if error.errno != errno.ECANCELED and not self._cache_failed:
                self._cache_failed = True
                logger.warning("Reads are not kept in %s: %s", self._cache.folder, error.strerror)

    async def _close_services(self) -> None:
        for service in list(self._services.values()):
            await service.reader.close()
            if service.system:
                await service.system.close()


def _outcome(url: str, future: Future[T]) -> T:
    try:
        error = future.exception()
    except CancelledError:
        error = faults.closed(url)
    if error is None:
        return future.result()
    # A new error, because the first one's context and frames may hold credentials.
    if isinstance(error, DataError):
        raise copy.copy(error)
    raise faults.fault(url, f"can't be read ({type(error).__name__})")
