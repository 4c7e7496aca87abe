"""Credentials reach their own server only, and copies of private data stay private."""

import pytest

import wdsloader as wl
from tests.samples import triple, write_tar
from tests.servers import HttpServer
from tests.storage.test_storage import DATA, read
from wdsloader.errors import DataError
from wdsloader.storage import Storage, Transfer

KEY = {"X-Api-Key": "SECRET"}


class Redirecting(HttpServer):
    """Sends /old to itself, and from there to `target`."""

    def route(self, handler, fault):
        moved = handler.path.startswith("/old")
        location = f"{self.url}/new" if moved else f"{self.target}/a.tar?sig=%2F"
        handler.answer(302, headers={"Location": location})


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("user", "options"),
    [
        ("", {"headers": KEY}),
        ("", {"cookies": KEY}),
        ("", {"client_kwargs": {"headers": KEY}}),
        ("", {"client_kwargs": {"cookies": KEY}}),
        ("user:SECRET@", {}),
    ],
)
def test_credentials_follow_a_redirect_within_their_origin_only(tmp_path, user, options):
    def has_credentials(request):
        return bool({"X-Api-Key", "Cookie", "Authorization"} & set(request.headers))

    (tmp_path / "a.tar").write_bytes(DATA)
    with Redirecting(tmp_path) as home, HttpServer(tmp_path) as other, Storage(options) as storage:
        home.target = other.url
        assert read(storage, home.url.replace("//", f"//{user}") + "/old") == DATA[:100]
    assert len(home.requests) >= 2 and all(map(has_credentials, home.requests))
    assert {(one.target, has_credentials(one)) for one in other.requests} == {
        ("/a.tar?sig=%2F", False)
    }


def test_a_circle_of_redirects_is_refused_without_its_signature(tmp_path):
    with Redirecting(tmp_path) as home, Storage() as storage:
        home.target = home.url
        with pytest.raises(DataError, match="old is redirected in a circle"):
            read(storage, f"{home.url}/old?sig=SECRET")


def test_others_cannot_enter_the_cache(tmp_path, private_cache):
    private_cache.chmod(0o777)
    (private_cache / "indexes").mkdir(0o755)
    (tmp_path / "a.tar").write_bytes(DATA)
    with HttpServer(tmp_path) as server, Storage(transfer=Transfer(cache_bytes=10**7)) as storage:
        read(storage, f"{server.url}/a.tar")
    write_tar(tmp_path / "b.tar", triple("private"))
    assert len(list(wl.read(tmp_path / "b.tar"))) == 1
    modes = {path.name: path.stat().st_mode & 0o777 for path in private_cache.iterdir()}
    assert modes == {"data-v1": 0o700, "indexes": 0o700}
