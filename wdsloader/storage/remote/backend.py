"""What a remote back end provides, and the plain fsspec one that serves any protocol."""

import asyncio
import posixpath
import uuid
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from datetime import datetime
from typing import Any, NamedTuple, Protocol

from wdsloader.storage.remote.failures import http_answer
from wdsloader.storage.urls import join

_VERSION_KEYS = "etag", "generation", "mtime", "last_modified", "lastmodified", "modify", "created"


class Reply(NamedTuple):
    """An answer whose body is still to come. Its `tag` is "" if the server names no version."""

    size: int | None  # of the whole file
    tag: str
    modified: float | None
    part: range | None  # of the file that the body holds; None for all of it
    body: AsyncIterator[bytes]
    encoding: str = ""  # the body's Content-Encoding


class Reader(Protocol):
    def get(self, url: str, part: range | None) -> AbstractAsyncContextManager[Reply]:
        """Ask for a part, or for all. An empty part asks for the size and version alone."""

    def forget(self, url: str) -> None:
        """Drop what is remembered of a file that has changed."""

    async def close(self) -> None: ...


class FileSystem:
    """An fsspec file system, made on first use, that never touches fsspec's own event loop.

    `writes_whole` says that no reader sees a part of a write, and `creates` that the store itself
    can refuse to write over a file.
    """

    def __init__(
        self, kind: Any, options: dict[str, Any], *, writes_whole: bool, creates: bool = False
    ) -> None:
        self._creates = creates
        self._kind = kind
        self._options = options
        self._writes_whole = writes_whole
        self._making = asyncio.Lock()
        self._instance: Any = None

    async def instance(self) -> Any:
        async with self._making:
            if self._instance is None:
                options = self._options | {"skip_instance_cache": True}
                if self._kind.async_impl:
                    options |= {"asynchronous": True, "loop": asyncio.get_running_loop()}
                self._instance = await asyncio.to_thread(self._kind, **options)
            return self._instance

    async def call(self, method: str, *args: Any, **options: Any) -> Any:
        system = await self.instance()
        system.invalidate_cache()
        if system.async_impl:
            return await getattr(system, f"_{method}")(*args, **options)
        return await asyncio.to_thread(getattr(system, method), *args, **options)

    def path(self, url: str) -> str:
        return str(self._kind._strip_protocol(url))

    async def is_folder(self, url: str) -> bool:
        try:
            return bool((await self.call("info", self.path(url)))["type"] == "directory")
        except FileNotFoundError:
            return False

    async def list_folder(self, url: str) -> list[str]:
        entries = await self.call("ls", self.path(url), detail=True)
        names = (entry["name"] for entry in entries if entry["type"] != "directory")
        return sorted(join(url, posixpath.basename(name)) for name in names if name[-1:] != "/")

    async def glob(self, pattern: str) -> list[str]:
        path = self.path(pattern)
        start = pattern.rstrip("/").removesuffix(path.strip("/"))  # scheme, and any user and host
        return sorted(start + name.lstrip("/") for name in await self.call("glob", path))

    async def put(self, source: bytes | str, url: str, replace: bool) -> bool:
        """Write bytes, or the local file with that path. False if another file is in the way."""
        path = target = self.path(url)
        # Also where the store would refuse the write, since some imitations of S3 never do.
        if not replace and await self.call("exists", path):
            return False
        if not self._writes_whole:
            await self.call("makedirs", posixpath.dirname(path), exist_ok=True)
            target = f"{path}.{uuid.uuid4().hex}.part"
        mode = {"mode": "create"} if self._creates and not replace else {}
        try:
            if isinstance(source, bytes):
                await self.call("pipe_file", target, source, **mode)
            else:
                await self.call("put_file", source, target, **mode)
        except OSError as error:
            if mode and (isinstance(error, FileExistsError) or http_answer(error)[0] == 412):
                return False
            raise
        if target != path:
            await self.call("mv", target, path)
        return True

    @asynccontextmanager
    async def get(self, url: str, part: range | None) -> AsyncIterator[Reply]:
        """fsspec gives no version with a read, so this asks for it after the bytes."""
        path = self.path(url)
        data = b""
        if part:
            data = await self.call("cat_file", path, start=part.start, end=part.stop)
        info = {key.lower(): value for key, value in (await self.call("info", path)).items()}
        if info["type"] == "directory":
            raise FileNotFoundError(path)

        async def body() -> AsyncIterator[bytes]:
            yield await self.call("cat_file", path) if part is None else data

        tag = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
        modified = info.get("mtime") or info.get("last_modified")
        modified = modified.timestamp() if isinstance(modified, datetime) else modified
        modified = modified if isinstance(modified, int | float) else None
        yield Reply(info["size"], tag, modified, part, body())

    def forget(self, url: str) -> None:
        pass

    async def close(self) -> None:
        """fsspec has no common way to close, so look for the clients that its systems keep."""
        system, self._instance = self._instance, None
        for name in ("_s3", "_session", "service_client", "client", "ftp"):
            close = getattr(getattr(system, name, None), "close", None)
            with suppress(Exception):
                if close and asyncio.iscoroutine(closing := close()):
                    await closing
