"""Which back end serves a URL.

For s3, gs and hf, the service's fsspec package finds the credentials, lists and writes. Reads are
plain ranged GETs to the address that it gives: the packages' own reads cost far more CPU, hide the
ETag, and retry where no deadline reaches.
"""

import asyncio
import importlib
import os
import string
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

import fsspec
from yarl import URL

from wdsloader.storage import faults
from wdsloader.storage.remote.backend import FileSystem, Reader
from wdsloader.storage.remote.failures import Unsigned
from wdsloader.storage.remote.hub import locate_on_hub
from wdsloader.storage.remote.web import Address, WebReader, proxied
from wdsloader.storage.transfer import ONE_WRITER
from wdsloader.storage.urls import is_http, scheme

_ALIASES = {"https": "http", "s3a": "s3", "gcs": "gs"}
_HTTP_REQUEST_OPTIONS = {"auth", "cookies", "params", "proxy", "proxy_auth", "proxy_headers", "ssl"}
_HTTP_OPTIONS = {"headers", "client_kwargs", "encoded", *_HTTP_REQUEST_OPTIONS}
_IDLE_OPTIONS = {"block_size", "cache_type", "skip_instance_cache", "use_listings_cache"}


class Service(NamedTuple):
    """One back end. `system` lists, writes and deletes; plain HTTP has none."""

    reader: Reader
    system: FileSystem | None
    identity: str = ""  # tells apart endpoints that have buckets of one name


def service_for(url: str, all_options: Mapping[str, Any]) -> Service:
    options = options_for(scheme(url), all_options)
    chained = "::" in url.partition("://")[0] or ("::" in url and url.count("://") > 1)
    if chained and not is_http(url):
        raise faults.fault(url, "is a chained URL: give the last one, with Transfer(cache_bytes=)")
    return SERVICES.get(_ALIASES.get(scheme(url), scheme(url)), _any_protocol)(url, options)


def options_for(protocol: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The flat options, overlaid with those under this protocol's name."""
    protocols = {protocol, *fsspec.available_protocols()}
    keyed = {k: v for k, v in options.items() if k in protocols and isinstance(v, Mapping)}
    chosen = {key: value for key, value in options.items() if key not in keyed}
    for name in sorted(keyed, key=lambda name: name == protocol):
        if _ALIASES.get(name, name) == _ALIASES.get(protocol, protocol):
            chosen.update(keyed[name])
    chosen.pop(ONE_WRITER, None)
    return chosen


def _endpoint(options: dict[str, Any]) -> str:
    given = {**options, **(options.get("client_kwargs") or {})}
    return str([given.get(key) for key in ("endpoint_url", "endpoint", "host", "account_name")])


def _imported(url: str, module: str, extra: str) -> Any:
    with suppress(ImportError):
        return importlib.import_module(module)
    raise faults.fault(url, f'needs an extra package: pip install "wdsloader[{extra}]"')


def _any_protocol(url: str, options: dict[str, Any]) -> Service:
    try:
        kind = fsspec.get_filesystem_class(scheme(url))
    except (ImportError, ValueError) as error:
        raise faults.fault(url, f"can't be opened by fsspec: {error}") from None
    options = kind._get_kwargs_from_urls(url) | options
    in_memory = scheme(url) == "memory"
    system = FileSystem(kind, options, writes_whole=in_memory or kind.async_impl, creates=in_memory)
    return Service(system, system, _endpoint(options))


def _s3(url: str, options: dict[str, Any]) -> Service:
    kind = _imported(url, "s3fs", "s3").S3FileSystem
    own = options | {"cache_regions": False}
    system = FileSystem(kind, own, writes_whole=True, creates=True, sender="_call_s3")
    return Service(WebReader(partial(_locate_s3, system), follow=False), system, _endpoint(options))


def _gcs(url: str, options: dict[str, Any]) -> Service:
    # gcsfs's core class: its default one opens gRPC channels, which don't survive a fork.
    kind = _imported(url, "gcsfs.core", "gcs").GCSFileSystem
    system = FileSystem(kind, options, writes_whole=True, creates=True, sender="_call")
    reader = WebReader(partial(_locate_gs, system), options.get("session_kwargs"))
    return Service(reader, system, _endpoint(options))


def _hub(url: str, options: dict[str, Any]) -> Service:
    kind = _imported(url, "huggingface_hub.hf_file_system", "hf").HfFileSystem
    system = FileSystem(kind, options, writes_whole=True)
    return Service(WebReader(partial(locate_on_hub, system)), system, _endpoint(options))


def _http(url: str, options: dict[str, Any]) -> Service:
    if unknown := sorted(options.keys() - _HTTP_OPTIONS - _IDLE_OPTIONS):
        raise faults.fault(
            url,
            f"can't take the storage_options {unknown}: HTTP has {sorted(_HTTP_OPTIONS)}. "
            "Put those of another back end under its name, as in {'s3': {...}}",
        )
    request = {key: options[key] for key in options.keys() & _HTTP_REQUEST_OPTIONS}

    async def locate(reader: WebReader, url: str, misdirected: bool) -> Address:
        # What is already quoted goes out as it is, since a signature covers its spelling.
        address, mark, query = url.partition("?")
        if not (options.get("encoded") or (address.isascii() and " " not in address)):
            address = str(URL(address))
        target = URL(address + mark + quote(query, safe=string.punctuation), encoded=True)
        return Address(target, dict(options.get("headers") or {}), request)

    return Service(WebReader(locate, options.get("client_kwargs"), signed=False), None)


# By protocol. Any other is read through its fsspec package, at two requests a read.
SERVICES: dict[str, Callable[[str, dict[str, Any]], Service]] = {
    "http": _http,
    "s3": _s3,
    "gs": _gcs,
    "hf": _hub,
}


class _Signed(Exception):
    """Carries a finished request out of botocore in place of sending it."""


def _intercept(request: Any, **_: Any) -> None:
    raise _Signed(request)


async def _locate_s3(system: FileSystem, _: WebReader, url: str, misdirected: bool) -> Address:
    """The GET that botocore would send. Its signature leaves `Range` free."""
    from botocore.exceptions import NoCredentialsError

    s3 = await system.instance()
    try:
        client = await s3.set_session()
    except Exception as error:
        raise Unsigned from error
    bucket, key, version = s3.split_path(url)
    if not key or key.endswith("/"):
        raise FileNotFoundError
    target = {"Bucket": bucket, "Key": key, **s3.req_kw}
    target |= {k: v for k, v in s3.s3_additional_kwargs.items() if k.startswith("SSECustomer")}
    if version:
        target["VersionId"] = version
    if misdirected:  # botocore learns the bucket's region from a request of its own
        with suppress(client.exceptions.ClientError):
            await client.head_object(**target)
    client.meta.events.register("before-send.s3.GetObject", _intercept, unique_id="wdsloader")
    try:
        await client.get_object(**target)
    except _Signed as signed:
        request = signed.args[0]
    except Exception as error:
        if isinstance(error, NoCredentialsError):  # a client looks for them only once
            await system.close()
        raise Unsigned from error
    headers = {k: v.decode() if isinstance(v, bytes) else v for k, v in request.headers.items()}
    trust = s3.client_kwargs.get("verify")
    if trust is None:
        trust = s3.session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
    return proxied(request.url, headers, trust, client.meta.config.proxies)


async def _locate_gs(system: FileSystem, _: WebReader, url: str, misdirected: bool) -> Address:
    headers = {"Accept-Encoding": "gzip"}  # else an object stored as gzip is unpacked for us
    try:
        gcs = await system.instance()
        await asyncio.to_thread(gcs.credentials.apply, headers)
    except Exception as error:
        raise Unsigned from error
    if not gcs.split_path(url)[1]:
        raise FileNotFoundError
    address = gcs.url(url)
    if gcs.requester_pays:
        payer = gcs.requester_pays if isinstance(gcs.requester_pays, str) else gcs.project
        address += f"&userProject={payer}"
    return Address(URL(address, encoded=True), headers, {})
