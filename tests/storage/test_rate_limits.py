"""Servers that ask for a pause, and credentials that can't be refreshed for a while."""

import json
import sys
import time
from datetime import UTC, datetime, timedelta

import pytest

from tests.servers import HttpServer, s3_server  # noqa: F401
from tests.storage.test_services import Gcs, site  # noqa: F401
from tests.storage.test_storage import DATA, assert_delivers, read, scattered
from wdsloader.errors import DataError
from wdsloader.storage import Storage, Transfer
from wdsloader.storage.remote import attempts, web
from wdsloader.storage.remote.failures import status_error

# ruff: noqa: F811


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "300"}, 300),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT", "date": "21 Oct 2015 07:26 GMT"}, 120),
        ({"ratelimit": '"resolvers";r=0;t=271'}, 271),
        ({"ratelimit": '"hour";r=10;t=3000, "minute"; t=9; r=0'}, 9),
        ({"ratelimit": '"api";r=0;t=9', "retry-after": "20"}, 20),
        ({"ratelimit": '"api";r=499;t=271'}, 0),
        ({"retry-after": "nan", "ratelimit": "soon"}, 0),
        ({}, 0),
    ],
)
def test_how_long_a_server_asks_us_to_wait(headers, seconds):
    assert status_error("http://h/a", 429, headers=headers).wait == seconds


class Limited(HttpServer):
    """Refuses everything for `seconds` from the next request on."""

    seconds, until, refused, status = 0, 0, 0, 429

    def route(self, handler, fault):
        now = time.monotonic()
        if self.seconds:
            self.seconds, self.until = 0, now + self.seconds
        if now >= self.until:
            return super().route(handler, fault)
        self.refused += 1
        handler.answer(self.status, headers={"Retry-After": f"{self.until - now + 0.01:.2f}"})


@pytest.mark.slow
@pytest.mark.parametrize("status", [429, 503])
def test_the_wait_is_warned_of_and_uses_up_neither_timeout_nor_retries(site, status, caplog):
    transfer = Transfer(timeout=1, retries=0, connections=4)
    with Limited(site) as server, Storage(transfer=transfer) as storage:
        read(storage, url := f"{server.url}/d/a.tar?sig=SECRET")
        server.seconds, server.status = 2, status
        assert_delivers(storage, scattered(url))
    assert 1 <= server.refused <= 4
    assert [record.getMessage() for record in caplog.records] == [
        f"{server.url}/d/a.tar is rate-limited (HTTP {status}): waiting 2 s, as the server asks"
    ]


def test_a_wait_past_the_bound_is_refused_at_once_for_every_read(site):
    with Limited(site) as server, Storage(transfer=Transfer(connections=2)) as storage:
        read(storage, url := f"{server.url}/d/a.tar")
        server.seconds = 86_400
        for pending in storage.fetch(scattered(url)):
            with pytest.raises(DataError, match=r"asks for 86400 s more.* 900 s at most"):
                pending.result()
        assert server.refused < 8
        server.until = 0
        assert read(storage, url) == DATA[:100]


def test_short_waits_add_up_to_the_bound(site, monkeypatch):
    class Endless(HttpServer):
        def route(self, handler, fault):
            handler.answer(429, headers={"Retry-After": "0.05"})

    monkeypatch.setattr(attempts, "MAX_RATE_LIMIT_SECONDS", 0.3)
    with Endless(site) as server, Storage() as storage:
        with pytest.raises(DataError, match="is rate-limited"):
            storage.stat(f"{server.url}/d/a.tar")
        assert 3 <= len(server.requests) <= 8


@pytest.fixture
def signs_each_request(monkeypatch):
    monkeypatch.setattr(web.WebReader, "_known", lambda self, url: None)


@pytest.mark.slow
@pytest.mark.parametrize("reopened", [False, True])
def test_s3_credentials_may_fail_once_the_server_has_answered(
    s3_server, site, tmp_path, monkeypatch, signs_each_request, reopened
):
    # Credentials that are about to expire, so that botocore runs the process for each signature.
    expiry = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
    keys = {"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b", "Expiration": expiry}
    down = tmp_path / "down"
    (tmp_path / "keys.py").write_text(
        f"import os\nif os.path.exists({str(down)!r}): os.unlink({str(down)!r}); exit(1)\n"
        f"print({json.dumps(keys)!r})"
    )
    config = f"[default]\ncredential_process = {sys.executable} {tmp_path}/keys.py\n"
    (tmp_path / "config").write_text(config)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    with HttpServer(site) as server, Storage({"endpoint_url": server.url}) as storage:
        down.touch()
        with pytest.raises(DataError, match="CredentialRetrievalError"):
            read(storage, "s3://d/a.tar")
        assert read(storage, "s3://d/a.tar") == DATA[:100]
        if reopened:
            storage.close()
        down.touch()
        assert read(storage, "s3://d/a.tar") == DATA[:100]
        assert not down.exists()


@pytest.mark.slow
def test_gcs_credentials_may_fail_once_the_server_has_answered(
    site, monkeypatch, signs_each_request
):
    credentials = pytest.importorskip("gcsfs.credentials")
    refusal, failures = pytest.importorskip("gcsfs.retry").HttpError, []

    def refresh(self):
        if failures:  # as gcsfs reports any RefreshError
            raise refusal({"code": failures.pop(), "message": "Invalid Credentials"})

    monkeypatch.setattr(credentials.GoogleCredentials, "maybe_refresh", refresh)
    url, transfer = "gs://bucket/d/a.tar", Transfer(retries=3)
    with Gcs(site) as gcs, Storage({"token": "anon", "endpoint_url": gcs.url}, transfer) as storage:
        failures.append(401)
        with pytest.raises(DataError, match="is forbidden"):
            read(storage, url)
        read(storage, url)
        failures += [401] * 2
        assert (read(storage, url), failures) == (DATA[:100], [])
        failures += [401] * 9
        with pytest.raises(DataError, match="credentials can't be refreshed"):
            read(storage, url)
