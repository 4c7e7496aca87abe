"""Paths, URLs and `pipe:` commands as plain strings.

Only HTTP has a query and percent-escapes. In an object store's key, `?`, `#` and `%` are letters.
"""

import functools
import hashlib
import os
import posixpath
import re
from urllib.parse import quote, unquote

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+._-]+)(?:::[A-Za-z0-9:]+)?://")
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/?]*|[^/:@]*:(?!\d+/)[^@]*)@")
_QUERY = re.compile(r"\?[^/=]*=.*", re.DOTALL)
_SHARD_NAME = re.compile(r"([\w.+-]+\.(?:tar|tgz)(?:\.\w{2,4})?)[\"']?$")

_remembered = functools.lru_cache(4096)  # for what is asked of a shard with each of its samples


@_remembered
def scheme(url: str) -> str:
    """The protocol in lower case: "file" for a path, "pipe" for a command."""
    if url.startswith("pipe:"):
        return "pipe"
    found = _SCHEME.match(url)
    return found[1].lower() if found else "file"


def is_remote(url: str) -> bool:
    return scheme(url) not in ("file", "pipe")


def is_http(url: str) -> bool:
    return scheme(url) in ("http", "https")


def server_of(url: str) -> str:
    """The scheme and the host or bucket."""
    return "/".join(url.split("/", 3)[:3])


def local_path(url: str) -> str:
    """The path that a `file://` URL names. A path is returned with `~` expanded."""
    if url[:7].lower() == "file://":
        url = unquote(url[7:].removeprefix("localhost"))
    return os.path.expanduser(url) if url[:1] == "~" else url


def parent(url: str) -> str:
    """The folder that holds `url`, with the same query."""
    if scheme(url) == "pipe":
        return url
    if scheme(url) == "file":
        return os.path.dirname(local_path(url).rstrip("/") or "/") or "."
    address, query = _split_query(url)
    protocol, _, path = address.partition("://")
    return f"{protocol}://{path.rstrip('/').rsplit('/', 1)[0]}{query}"


def join(folder: str, relative_name: str) -> str:
    """The URL of a file in `folder`. The result is a command only if `folder` is one."""
    if scheme(folder) == "pipe":
        raise ValueError(f"{redact(folder)} is a command, not a folder")
    if scheme(folder) == "file":
        return os.path.join(local_path(folder) or ".", relative_name)
    address, query = _split_query(folder)
    name = posixpath.normpath(relative_name)
    if is_http(folder):
        name = quote(name)
    return f"{address.removesuffix('/')}/{name}{query}"


def with_suffix_added(url: str, suffix: str) -> str:
    address, query = _split_query(url)
    return address + suffix + query


def file_name(url: str) -> str:
    """The last part of the path. Of a command, the name of the tar that it mentions, if any."""
    if scheme(url) == "pipe":
        return _shard_in_command(url) or "pipe"
    if scheme(url) == "file":
        return os.path.basename(local_path(url).rstrip("/"))
    start, _, name = _split_query(url)[0].rstrip("/").rpartition("/")
    if start.endswith(":/"):  # the host, which credentials may precede
        name = name.rpartition("@")[2]
    return unquote(name) if is_http(url) else name


@_remembered
def redact(url: str) -> str:
    """`url` without credentials or query: safe to show.

    Any word of a command may be a secret, so only its program and its tar's name are kept, with a
    short digest that tells commands apart.
    """
    if scheme(url) == "file":
        return url
    if scheme(url) == "pipe":
        program = re.match(r"\s*([\w./-]+)(?:\s|$)", url[5:])
        digest = hashlib.sha256(os.fsencode(url)).hexdigest()[:6]
        words = [program[1] if program else "", "...", _shard_in_command(url), f"[{digest}]"]
        return "pipe:" + " ".join(filter(None, words))
    address = _CREDENTIALS.sub("", url)  # first, since a password may hold a ? or a #
    return _QUERY.sub("", _split_query(address)[0])


def _split_query(url: str) -> tuple[str, str]:
    found = re.search(r"[?#]", url) if is_http(url) else None
    if not found:
        return url, ""
    return url[: found.start()], url[found.start() :]


def _shard_in_command(url: str) -> str:
    names = (_SHARD_NAME.search(word.partition("?")[0]) for word in url[5:].split())
    return next((name[1] for name in names if name), "")
