"""hf:// against an imitation of the Hub's rate limit and of its CDN's signatures."""

import time
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest

from tests.servers import HttpServer
from tests.storage.test_services import Hub, hub_options, site  # noqa: F401
from tests.storage.test_storage import DATA, assert_delivers, read, scattered
from wdsloader.errors import DataError
from wdsloader.storage import Storage, Transfer
from wdsloader.storage.remote.hub import resolve_path

pytestmark = pytest.mark.slow

# ruff: noqa: F811

FOLDER = "hf://datasets/owner/name/d"


class Cdn(HttpServer):
    era = 0  # a signature of an earlier one has expired

    def route(self, handler, fault):
        signed = parse_qs(urlsplit(handler.path).query)
        bound = signed.get("range", [handler.headers["Range"]])
        if signed["era"] != [str(self.era)] or bound != [handler.headers["Range"]]:
            return handler.answer(403)
        super().route(handler, fault)


class Resolver(HttpServer):
    """Has no API. Tars lie on the CDN; other files are served from a cache, by commit."""

    limited_until = 0

    def route(self, handler, fault):
        if time.monotonic() < self.limited_until:
            return handler.answer(429, headers={"RateLimit": '"resolvers";r=0;t=1'})
        if handler.path.startswith("/api/resolve-cache/"):
            return handler.send_file(self.folder / unquote(handler.path[19:]), fault)
        repository, _, name = handler.path.partition("/resolve/main/")
        if repository == "/datasets/owner/renamed":
            target = f"/datasets/owner/name/resolve/main/{name}"
        elif not (self.folder / unquote(name)).is_file():
            return handler.answer(404)
        elif name.endswith(".tar"):
            bound = quote(handler.headers.get("Range", ""))
            target = f"{self.cdn.url}/{name}?era={self.cdn.era}&range={bound}"
        else:
            target = f"/api/resolve-cache/{name}"
        handler.answer(307 if target[0] == "/" else 302, headers={"Location": target})


@pytest.fixture
def hub(site):
    with Resolver(site) as hub, Cdn(site) as hub.cdn:
        yield hub


@pytest.fixture
def storage(hub, tmp_path, monkeypatch):
    with Storage(hub_options(hub, tmp_path, monkeypatch), Transfer(timeout=120)) as storage:
        yield storage


def test_a_file_is_resolved_once_and_again_when_its_signature_expires(hub, storage):
    for resolves in (1, 2):
        assert storage.stat(f"{FOLDER}/a.tar").size == len(DATA)
        assert not storage.is_folder(f"{FOLDER}/a.tar")
        assert_delivers(storage, scattered(f"{FOLDER}/a.tar"))
        assert len(hub.requests) == resolves
        hub.cdn.era += 1
    assert_delivers(storage, scattered(f"{FOLDER}/a.tar"))  # forty reads are refused at once
    assert [request.headers["Range"] for request in hub.requests] == [None] * 3
    assert not any("Authorization" in request.headers for request in hub.cdn.requests)


def test_small_absent_and_moved_files_need_no_api_either(hub, storage):
    urls = [f"{FOLDER}/b c.txt", f"{FOLDER}/absent", "hf://datasets/owner/name"]
    assert storage.read_files(urls, 9) == [b"text", None, None]
    assert read(storage, "hf://datasets/owner/renamed/d/a.tar") == DATA[:100]
    assert all("/resolve" in request.target for request in hub.requests)
    assert all(request.headers["Authorization"] == "Bearer hf_dummy" for request in hub.requests)


def test_the_hubs_rate_limit_is_waited_out(hub, storage, caplog):
    storage.stat(f"{FOLDER}/absent")
    hub.limited_until = time.monotonic() + 0.9
    assert_delivers(storage, scattered(f"{FOLDER}/a.tar"))
    assert len(hub.requests) == 3 and "is rate-limited (HTTP 429)" in caplog.text


def test_a_listing_waits_out_the_limit_of_the_api(site, tmp_path, monkeypatch):
    class Limited(Hub):
        until = None

        def route(self, handler, fault):
            self.until = self.until or time.monotonic() + 1.9
            if time.monotonic() < self.until:
                return handler.answer(429, headers={"RateLimit": '"api";r=0;t=2'})
            super().route(handler, fault)

    with Limited(site) as hub:
        options = hub_options(hub, tmp_path, monkeypatch)
        with Storage(options, Transfer(timeout=1.5, retries=0)) as storage:
            assert len(storage.list_folder(FOLDER)) == 2


def test_a_private_file_is_refused_at_once(hub, storage):
    hub.script = ["401"]
    with pytest.raises(DataError, match=r"a\.tar is forbidden \(HTTP 401\)"):
        read(storage, f"{FOLDER}/a.tar")


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("datasets/o/n/d/a b#.tar", "/datasets/o/n/resolve/main/d/a%20b%23.tar"),
        ("datasets/o/n@v1.0/a@b.tar", "/datasets/o/n/resolve/v1.0/a%40b.tar"),
        ("datasets/o/n@refs/pr/7/a", "/datasets/o/n/resolve/refs%2Fpr%2F7/a"),
        ("datasets/o/n@refs/convert/parquet/a", "/datasets/o/n/resolve/refs%2Fconvert%2Fparquet/a"),
        ("datasets/o/n@my%2Fbranch/a", "/datasets/o/n/resolve/my%2Fbranch/a"),
        ("spaces/o/n/a", "/spaces/o/n/resolve/main/a"),
        ("o/n/d/a", "/o/n/resolve/main/d/a"),
        ("buckets/o/n/d/a", "/buckets/o/n/resolve/d/a"),
    ],
)
def test_the_path_that_serves_a_file(url, path):
    assert resolve_path(f"hf://{url}") == path
