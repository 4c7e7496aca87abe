"""Where the bytes of an `hf://` file lie.

The Hub limits how often a file may be resolved, and binds the signature of its redirect to the
`Range` of the request. So a file is resolved once, without one, and then read from the CDN until
that refuses the address. Nothing here calls the Hub's API, whose limit is lower still.
"""

import math
import re
from urllib.parse import quote, unquote

from yarl import URL

from wdsloader.storage import faults
from wdsloader.storage.remote.backend import FileSystem
from wdsloader.storage.remote.failures import status_error
from wdsloader.storage.remote.web import MAX_REDIRECTS, Address, WebReader, proxied

_FILE = re.compile(
    r"(?:models/)?+(?P<repository>(?P<kind>datasets/|spaces/|kernels/|buckets/)?+[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?+/(?P<path>.*[^/])",
    re.DOTALL,
)


def resolve_path(url: str) -> str:
    """The path on the Hub that serves a file. Raises `FileNotFoundError` for a repository."""
    if not (file := _FILE.fullmatch(url.partition("://")[2])):
        raise FileNotFoundError
    revision = quote(unquote(file["revision"] or "main"), safe="") + "/"
    revision = "" if file["kind"] == "buckets/" else revision
    return f"/{file['repository']}/resolve/{revision}{quote(file['path'])}"


async def locate_on_hub(
    system: FileSystem, reader: WebReader, url: str, misdirected: bool
) -> Address:
    from huggingface_hub.utils import build_hf_headers

    hub = await system.instance()
    headers = build_hf_headers(token=hub.token)
    first = address = proxied(hub.endpoint.rstrip("/") + resolve_path(url), headers)
    for _ in range(MAX_REDIRECTS):
        async with await reader.request("HEAD", address, None, follow=False) as response:
            if response.status >= 400:
                raise status_error(url, response.status, headers=response.headers)
            if "Location" not in response.headers:  # a small file, which the Hub serves itself
                return first._replace(seconds=math.inf)
            target = address.url.join(URL(response.headers["Location"], encoded=True))
        if target.origin() != first.url.origin():  # which must not see the token
            return proxied(str(target), {})._replace(seconds=math.inf)
        if "/resolve/" not in target.path:
            return address._replace(url=target, seconds=math.inf)
        address = address._replace(url=target)  # a repository that was renamed
    raise faults.fault(url, "is redirected in a circle")
