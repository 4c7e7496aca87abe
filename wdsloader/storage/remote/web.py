"""Ranged GET requests: how every byte of http(s), s3, gs and hf is read."""

import asyncio
import os
import re
import ssl
import time
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from wdsloader.storage import faults
from wdsloader.storage.remote.backend import Reply
from wdsloader.storage.remote.failures import Transient, status_error, timestamp

MAX_ADDRESSES = 4096
MAX_REDIRECTS = 10
_REDIRECTS = 301, 302, 303, 307, 308
# Of a request's and a session's options, those that say how to connect and not who asks.
_CONNECTION_OPTIONS = "ssl", "proxy", "proxy_auth", "proxy_headers", "trust_env"
_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d+)-(\d+)|\*)/(?:(\d+)|\*)")


class Address(NamedTuple):
    """Where and how to ask for one file. `options` are aiohttp's, such as `ssl` and `proxy`."""

    url: URL
    headers: dict[str, str]
    options: dict[str, Any]
    seconds: float = 120  # S3 takes a signature for 15 minutes, and Google a token for 3 or more


def proxied(
    url: str, headers: dict[str, str], trust: Any = None, proxies: dict[str, str] | None = None
) -> Address:
    """With the proxy and the certificates that the service's own client would use."""
    target = URL(url, encoded=True)
    options: dict[str, Any] = {}
    if not proxies and not urllib.request.proxy_bypass(target.host or ""):
        proxies = urllib.request.getproxies()
    if proxy := (proxies or {}).get(target.scheme):
        options["proxy"] = proxy if "://" in proxy else f"http://{proxy}"
    if trust not in (None, True):
        options["ssl"] = trust and _trusting(os.fspath(trust))
    return Address(target, headers, options)


@lru_cache
def _trusting(bundle: str) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=bundle)


class WebReader:
    """Reads from the addresses that `locate(reader, url, misdirected)` gives.

    Each is reused for its `seconds`, or until the server refuses it, since signing a request costs
    several times more than sending it. `misdirected` says that the server rejected the last
    address's form or region.
    """

    def __init__(
        self,
        locate: Callable[["WebReader", str, bool], Awaitable[Address]],
        session_options: dict[str, Any] | None = None,
        *,
        signed: bool = True,
        follow: bool = True,
    ) -> None:
        self._locate = locate
        self._session_options = session_options or {}
        self._signed = signed
        self._follow = follow
        self._sessions: dict[bool, aiohttp.ClientSession] = {}  # by whether it has credentials
        self._addresses: dict[str, tuple[float, Address]] = {}
        self._locating: dict[str, tuple[float, asyncio.Future[Address]]] = {}

    @asynccontextmanager
    async def get(self, url: str, part: range | None) -> AsyncIterator[Reply]:
        response = await self._send(url, part)
        try:
            if response.status not in (200, 206, 416):
                code = await _error_code(response)
                raise status_error(url, response.status, code, response.headers)
            yield _reply(response.status, response.headers, part, _Body(response.content))
        finally:
            response.release()  # closes the connection if the body is unread

    def forget(self, url: str) -> None:
        self._addresses.pop(url, None)

    async def _send(self, url: str, part: range | None) -> aiohttp.ClientResponse:
        reused = self._known(url)
        address = reused or await self._renew(url, misdirected=False)
        if part is not None and not part and not self._signed:
            response = await self.request("HEAD", address, None, follow=self._follow)
            if response.status in (404, 429) or (
                response.status == 200 and response.content_length
            ):
                return response
            response.release()  # A URL that the user signed for GET refuses HEAD.
        response = await self.request("GET", address, part, follow=self._follow)
        misdirected = response.status in (301, 307, 400)
        if self._signed and (misdirected or (reused and response.status in (401, 403, 410))):
            response.release()
            if self._known(url) is address:  # else another read has renewed it meanwhile
                self.forget(url)
            address = self._known(url) or await self._renew(url, misdirected)
            response = await self.request("GET", address, part, follow=self._follow)
        return response

    def _known(self, url: str) -> Address | None:
        expires, address = self._addresses.get(url, (0.0, None))
        return address if expires > time.monotonic() else None

    async def _renew(self, url: str, misdirected: bool) -> Address:
        # The reads of one file that start together share one look-up, unless it drags on.
        while url in self._locating and not misdirected:
            overdue, shared = self._locating[url]
            if overdue <= time.monotonic():
                break
            await asyncio.wait([shared], timeout=overdue - time.monotonic())
            if shared.done() and not shared.cancelled():
                return shared.result()
        mine = asyncio.get_running_loop().create_future()
        self._locating[url] = time.monotonic() + 2, mine
        try:
            address = await self._locate(self, url, misdirected)
            mine.set_result(address)
        except Exception as error:
            mine.set_exception(error)
            raise
        finally:
            mine.cancel()
            self._locating.pop(url, None)
        self.forget(url)
        if len(self._addresses) >= MAX_ADDRESSES:
            self.forget(next(iter(self._addresses)))
        self._addresses[url] = time.monotonic() + address.seconds, address
        return address

    async def request(
        self, method: str, address: Address, part: range | None, *, follow: bool
    ) -> aiohttp.ClientResponse:
        """aiohttp would follow a redirect with every header but `Authorization`, so we do it."""
        first, is_trusted = address, True
        for _ in range(MAX_REDIRECTS):
            response = await self._session(is_trusted).request(
                method,
                address.url,
                headers=_headers(address, part),
                allow_redirects=False,
                **address.options,
            )
            if not (follow and response.status in _REDIRECTS and "Location" in response.headers):
                return response
            response.release()
            target = address.url.join(URL(response.headers["Location"], encoded=True))
            is_trusted = is_trusted and _is_same_server(address.url, target)
            address = _redirected(first, target, is_trusted)
        raise faults.fault(str(first.url), "is redirected in a circle")

    def _session(self, is_trusted: bool) -> aiohttp.ClientSession:
        if is_trusted not in self._sessions:
            given = self._session_options
            ours: dict[str, Any] = {
                "connector": aiohttp.TCPConnector(limit=0, keepalive_timeout=5),
                "timeout": aiohttp.ClientTimeout(),
                "auto_decompress": False,  # offsets are into the stored bytes
                "raise_for_status": False,
                "read_bufsize": 2**20,
            }
            settings = given if is_trusted else _anonymous(given)
            session = aiohttp.ClientSession(**settings | ours)
            session.headers.setdefault("User-Agent", "wdsloader")
            self._sessions[is_trusted] = session
        return self._sessions[is_trusted]

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()


def _is_same_server(url: URL, target: URL) -> bool:
    """The same origin, or the usual step from HTTP to HTTPS."""
    here, there = (url.scheme, url.port), (target.scheme, target.port)
    is_upgrade = (here, there) == (("http", 80), ("https", 443))
    return url.host == target.host and (here == there or is_upgrade)


def _redirected(first: Address, target: URL, is_trusted: bool) -> Address:
    """Another server gets none of the user's headers, cookies, parameters or passwords."""
    if not is_trusted:
        headers = {name: text for name, text in first.headers.items() if name == "Accept-Encoding"}
        return Address(target, headers, _anonymous(first.options))
    if first.url.user and not target.user:
        target = target.with_user(first.url.user).with_password(first.url.password)
    options = {name: value for name, value in first.options.items() if name != "params"}
    return Address(target, first.headers, options)


def _anonymous(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _CONNECTION_OPTIONS if name in options}


def _headers(address: Address, part: range | None) -> dict[str, str]:
    headers = {"Accept-Encoding": "identity"} | address.headers
    if part is not None:
        headers["Range"] = f"bytes={part.start}-{max(part.start, part.stop - 1)}"
    return headers


def _reply(
    status: int, headers: Mapping[str, str], asked: range | None, body: AsyncIterator[bytes]
) -> Reply:
    date = headers.get("last-modified", "")
    tag = headers.get("etag", "").removeprefix("W/").strip('"') or date
    stated = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
    size = int(stated[3]) if stated and stated[3] else None
    part = None
    if status == 416:  # the file ends before the part begins
        part = range(0)
        if size is None and asked is not None and asked.start == 0:
            size = 0
    elif stated and stated[1]:
        part = range(int(stated[1]), int(stated[2]) + 1)
    elif status == 206:
        raise Transient("the response does not say which bytes it holds")
    elif "content-length" in headers:
        size = int(headers["content-length"])
    return Reply(size, tag, timestamp(date), part, body, headers.get("content-encoding", ""))


class _Body:
    """The chunks as they arrived. aiohttp's `iter_any` would copy them to join them."""

    def __init__(self, stream: aiohttp.StreamReader) -> None:
        self._stream = stream

    def __aiter__(self) -> "_Body":
        return self

    async def __anext__(self) -> bytes:
        chunk, more_may_follow = await self._stream.readchunk()
        if not chunk and (not more_may_follow or self._stream.at_eof()):
            raise StopAsyncIteration
        return chunk


async def _error_code(response: aiohttp.ClientResponse) -> str:
    """S3's one word for what went wrong. The rest of its message quotes the request."""
    if "xml" in response.content_type:
        with suppress(aiohttp.ClientError, TimeoutError):
            start = await asyncio.wait_for(response.content.read(4096), 0.25)
            if code := re.search(rb"<Code>([A-Za-z]{1,40})</Code>", start):
                return code[1].decode()
    return ""
