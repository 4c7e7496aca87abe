"""Remote reads, each checked for its length and for the version of its file."""

import asyncio
import copy
import io
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from wdsloader.errors import DataError
from wdsloader.storage import faults, streams
from wdsloader.storage.faults import Absent
from wdsloader.storage.local.files import Descriptor, write_at
from wdsloader.storage.records import FileInfo, Seen
from wdsloader.storage.remote.attempts import AttemptProgress, Attempts
from wdsloader.storage.remote.backend import Reader, Reply
from wdsloader.storage.remote.failures import Transient
from wdsloader.storage.remote.loop import gather
from wdsloader.storage.urls import server_of

PIECE_BYTES = 8 * 2**20  # the most that one request asks for, and so the most that a retry repeats
PIECES_AT_ONCE = 4
CONFIRM_SECONDS = 60


class RangeIgnored(DataError):
    """The server sent the whole file. `content` is that file, if it was small enough to take."""

    def __init__(self, content: bytes | None) -> None:
        self.content = content


class _Turn(asyncio.Lock):
    failure: DataError | None = None


class CheckedReads:
    """Gives exactly the bytes that were asked for, of the version of the file that was first seen.

    An answer that is too short, too long or of another range is tried again. Another size or
    version raises `FileChanged`. Its coroutines run on one loop.
    """

    def __init__(self, attempts: Attempts, reader: Callable[[str], Reader], seen: Seen) -> None:
        self._attempts = attempts
        self._reader = reader
        self._seen = seen
        self._confirmed: dict[str, float] = {}  # when each file was last seen unchanged
        self._honours_range: dict[str, bool] = defaultdict(bool)  # by server, at its last answer
        self._turns: WeakValueDictionary[str, _Turn] = WeakValueDictionary()

    async def stat(self, url: str) -> FileInfo | None:
        async def attempt(progress: AttemptProgress) -> FileInfo:
            async with self._reader(url).get(url, range(0)) as reply:
                if reply.part:
                    await _receive(reply, progress, _discard)  # keeps the connection
                if reply.size is not None:
                    return self._info(reply, reply.size)
            async with self._reader(url).get(url, None) as reply:
                return self._info(reply, await _receive(reply, progress, _discard))

        try:
            info = await self._attempts.run(url, attempt)
        except Absent:
            return None
        if self._seen.versions.setdefault(url, info).version == info.version:
            self._confirmed[url] = time.monotonic()
        else:
            self._confirmed.pop(url, None)
        return info

    def recently_confirmed(self, url: str, size: int) -> FileInfo | None:
        info = self._seen.versions.get(url)
        fresh = self._confirmed.get(url, -CONFIRM_SECONDS) + CONFIRM_SECONDS > time.monotonic()
        return info if info and fresh and info.size == size else None

    async def confirm(self, url: str, size: int) -> FileInfo:
        """The file's version, checked with the server before the cache may answer for it."""
        async with self._turn(url):
            if info := self.recently_confirmed(url, size):
                return info
            if (info := await self.stat(url)) is None:
                raise faults.missing(url)
            self._check(url, size, info)
            return info

    async def read_file(self, url: str, limit: int) -> bytes | None:
        async def attempt(progress: AttemptProgress) -> bytes:
            chunks = []

            def keep(offset: int, chunk: bytes) -> None:
                if offset + len(chunk) > limit:
                    raise faults.too_large(url, limit)
                chunks.append(chunk)

            async with self._reader(url).get(url, None) as reply:
                if (reply.size or 0) > limit:
                    raise faults.too_large(url, limit)
                await _receive(reply._replace(part=None), progress, keep)
            return _decoded(url, b"".join(chunks), reply.encoding.lower(), limit)

        try:
            return await self._attempts.run(url, attempt)
        except Absent:
            return None

    async def read(self, url: str, size: int, part: range) -> memoryview:
        """Raises `RangeIgnored`, with content at most once for each file."""
        if not self._honours_range[server_of(url)]:
            # One read of a file goes first, or each might be answered with the whole of it.
            async with self._turn(url):
                if url in self._seen.unranged:
                    raise RangeIgnored(None)
                if not self._honours_range[server_of(url)]:
                    return await self._read_pieces(url, size, part)
        return await self._read_pieces(url, size, part)

    async def download(self, url: str, size: int, target: Descriptor) -> None:
        pieces = iter(_pieces(range(size)))

        async def download_pieces() -> None:
            for piece in pieces:
                _write(url, target, piece.start, await self.read(url, size, piece))

        async def whole(progress: AttemptProgress) -> None:
            async with self._reader(url).get(url, None) as reply:
                self._check(url, size, self._info(reply, size))
                reply = reply._replace(size=size, part=None)
                await _receive(reply, progress, lambda at, chunk: _write(url, target, at, chunk))

        alive = asyncio.create_task(_show_life(target))
        try:
            await gather(*(download_pieces() for _ in range(PIECES_AT_ONCE)))
        except RangeIgnored:
            await self._attempts.run(url, whole)
        finally:
            alive.cancel()

    async def _read_pieces(self, url: str, size: int, part: range) -> memoryview:
        pieces = await gather(*(self._read_piece(url, size, piece) for piece in _pieces(part)))
        return memoryview(b"".join(chunk for chunks in pieces for chunk in chunks))

    async def _read_piece(self, url: str, size: int, piece: range) -> list[bytes]:
        async def attempt(progress: AttemptProgress) -> list[bytes]:
            chunks: list[bytes] = []
            rest = piece
            while rest:  # a server may send less than was asked, and say so
                async with self._reader(url).get(url, rest) as reply:
                    if reply.part == range(0):
                        faults.check_size(url, reply.size or 0, size)
                    self._check(url, size, self._info(reply, size))
                    if reply.part is None and len(rest) == size:
                        reply = reply._replace(part=rest)
                    elif reply.part is None:
                        raise await self._ignored(url, reply._replace(size=size), progress)
                    else:
                        self._honours_range[server_of(url)] = True
                    sent = reply.part
                    if not sent or sent.start != rest.start or sent.stop > rest.stop:
                        raise Transient("the response holds other bytes than were asked for")
                    await _receive(reply, progress, lambda _, chunk: chunks.append(chunk))
                rest = rest[len(sent) :]
            return chunks

        return await self._attempts.run(url, attempt)

    async def _ignored(self, url: str, reply: Reply, progress: AttemptProgress) -> RangeIgnored:
        self._honours_range[server_of(url)] = False
        content = None
        if (reply.size or 0) <= PIECE_BYTES and url not in self._seen.unranged:
            chunks: list[bytes] = []
            await _receive(reply, progress, lambda _, chunk: chunks.append(chunk))
            content = b"".join(chunks)
        self._seen.unranged.add(url)
        return RangeIgnored(content)

    @asynccontextmanager
    async def _turn(self, url: str) -> AsyncIterator[None]:
        """One at a time for each file. Those that wait share a failure, and don't repeat it."""
        turn = self._turns.setdefault(url, _Turn())
        async with turn:
            if turn.failure:
                raise copy.copy(turn.failure)
            try:
                yield
            except DataError as error:
                if not isinstance(error, RangeIgnored):
                    turn.failure = copy.copy(error)
                    del self._turns[url]
                raise

    def _info(self, reply: Reply, size_if_unstated: int) -> FileInfo:
        size = size_if_unstated if reply.size is None else reply.size
        # With no tag, the file can't be taken for the one that an earlier run saw.
        return FileInfo(size, f"{size}-{reply.tag or self._seen.run}", reply.modified)

    def _check(self, url: str, size: int, info: FileInfo) -> None:
        self._confirmed.pop(url, None)
        faults.check_size(url, info.size, size)
        if self._seen.versions.setdefault(url, info).version != info.version:
            raise faults.replaced(url)
        self._confirmed[url] = time.monotonic()


async def _receive(
    reply: Reply, progress: AttemptProgress, take: Callable[[int, bytes], object]
) -> int:
    """Hand each chunk and its offset in the body to `take`. Return the checked length."""
    expected = reply.size if reply.part is None else len(reply.part)
    count = 0
    progress.add(1)
    async for chunk in reply.body:
        if expected is not None and count + len(chunk) > expected:
            raise Transient("the response is longer than was asked for")
        take(count, chunk)
        count += len(chunk)
        progress.add(len(chunk))
    if expected is not None and count != expected:
        raise Transient("the response was cut short")
    return count


def _decoded(url: str, data: bytes, encoding: str, limit: int) -> bytes:
    """An object that was uploaded compressed comes so, whatever the request accepts."""
    names = set(encoding.replace(",", " ").split())  # S3 also shows "utf-8" or "aws-chunked" here
    if names & {"br", "zstd", "deflate"}:
        raise faults.fault(url, f"has the Content-Encoding {encoding!r}: store it plain or as gzip")
    if not names & {"gzip", "x-gzip"}:
        return data
    plain = bytearray()
    for chunk in streams.decompress(url, io.BytesIO(data)):
        plain += chunk
        if len(plain) > limit:
            raise faults.too_large(url, limit)
    return bytes(plain)


async def _show_life(target: Descriptor) -> None:
    """Other processes wait for a download only while its file changes, also in a rate limit."""
    while True:
        await asyncio.sleep(1)
        os.utime(target.number)


def _discard(offset: int, chunk: bytes) -> None:
    pass


def _pieces(part: range) -> list[range]:
    return [part[start : start + PIECE_BYTES] for start in range(0, len(part), PIECE_BYTES)]


def _write(url: str, target: Descriptor, offset: int, data: bytes | memoryview) -> None:
    try:
        write_at(target.number, offset, data)
    except OSError as error:  # the disk's fault, which no retry mends
        raise faults.fault(url, f"can't be copied to the cache: {error.strerror}") from None
