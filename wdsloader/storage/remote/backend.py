"""What a remote back end provides, and the plain fsspec one that serves any protocol."""

import asyncio
import posixpath
import tempfile
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NamedTuple, Protocol

from wdsloader.storage.remote.failures import http_answer, s3_code
from wdsloader.storage.urls import join

_VERSION_KEYS = "etag", "generation", "mtime", "last_modified", "lastmodified", "modify", "created"

# Called for each answer that the current task gets, such as a page of a listing.
on_answer: ContextVar[Callable[[], None]] = ContextVar("on_answer", default=lambda: None)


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
    may be able to refuse to write over a file. `sender` names the method that sends each request.
    """

    def __init__(
        self,
        kind: Any,
        options: dict[str, Any],
        *,
        writes_whole: bool,
        creates: bool = False,
        sender: str = "",
    ) -> None:
        self.reports_answers = bool(sender)
        self._sender = sender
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
                if self._sender:
                    _report_answers(self._instance, self._sender)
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

    async def list_tree(self, url: str) -> list[str]:
        path = self.path(url).rstrip("/")
        names = await self.call("find", path)
        inside = (name[len(path) + 1 :] for name in names if name.startswith(f"{path}/"))
        return sorted(join(url, name) for name in inside if name and name[-1] != "/")

    async def glob(self, pattern: str) -> list[str]:
        path = self.path(pattern)
        start = pattern.rstrip("/").removesuffix(path.strip("/"))  # scheme, and any user and host
        return sorted(start + name.lstrip("/") for name in await self.call("glob", path))

    async def put(self, source: bytes | str, url: str, replace: bool) -> bool:
        """Write bytes, or the local file with that path. False if another file is in the way."""
        path = self.path(url)
        if not replace:
            # Also where the store should refuse the write, since some imitations of S3 never do.
            if await self.call("exists", path):
                return False
            if (is_created := await self._create(source, path)) is not None:
                return is_created
        if self._writes_whole:
            await self._upload(source, path)
        else:
            folder, name = posixpath.split(path)
            await self.call("makedirs", folder, exist_ok=True)
            partial = f"{folder}/.{name}.{uuid.uuid4().hex}.part"
            await self._upload(source, partial)
            await self.call("mv", partial, path)
        return True

    async def copy(self, source: str, url: str) -> None:
        if self._writes_whole:
            await self.call("cp_file", self.path(source), self.path(url))
            return
        with tempfile.NamedTemporaryFile() as local:  # SFTP, for one, can't copy by itself.
            await self.call("get_file", self.path(source), local.name)
            await self.put(local.name, url, replace=True)

    async def refuses_to_replace(self, url: str) -> bool:
        """Try it, on a small file that stays at `url`."""
        for _ in range(2):
            if not (is_created := await self._create(b"probe\n", self.path(url))):
                return is_created is not None
        return False

    async def _create(self, source: bytes | str, path: str) -> bool | None:
        """Whether the file was created, or None if the store takes no such request."""
        if not self._creates:
            return None
        try:
            await self._upload(source, path, mode="create")
        except OSError as error:
            status = http_answer(error)[0]
            if isinstance(error, FileExistsError) or status == 412:
                return False
            if status == 501 or s3_code(error) == "NotImplemented":  # Backblaze B2, Alibaba OSS
                self._creates = False
                return None
            raise
        return True

    async def _upload(self, source: bytes | str, path: str, **mode: str) -> None:
        if isinstance(source, bytes):
            await self.call("pipe_file", path, source, **mode)
        else:
            await self.call("put_file", source, path, **mode)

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
        if isinstance(modified, datetime):
            modified = modified.timestamp()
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


def _report_answers(system: Any, sender: str) -> None:
    send = getattr(system, sender)

    async def reporting(*args: Any, **options: Any) -> Any:
        answer = await send(*args, **options)
        on_answer.get()()
        return answer

    setattr(system, sender, reporting)
