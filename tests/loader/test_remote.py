"""Whole epochs from HTTP and S3 servers on loopback, and from a mount that hangs."""

import itertools
import os
import threading

import pytest
from torch.utils.data import DataLoader

import shard_tools
import wdsloader as wl
from tests.samples import MIXED_SHAPES, assert_same_batches, valid_keys, write_set
from tests.servers import HttpServer, bucket, s3_server  # noqa: F401

pytestmark = pytest.mark.slow

OPTIONS = {"resize": wl.Area(32, 32, crop="random"), "batch_size": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("remote") / "set"
    write_set(folder, (20, 15, 25), MIXED_SHAPES)
    shard_tools.index(folder, workers=1)
    return folder


def assert_as_local(batches, folder):
    def placeless(stream):
        return [
            batch | {"shard": [s.rpartition("/")[2] for s in batch["shard"]]} for batch in stream
        ]

    assert_same_batches(placeless(batches), placeless(wl.Loader(folder, **OPTIONS)))


@pytest.mark.parametrize("name", ["set/manifest.json", "set", "set/shard-{000..002}.tar"])
def test_a_quarter_of_the_requests_may_fail(folder, name):
    with HttpServer(folder.parent, failing=0.25) as server:
        with wl.Loader(
            f"{server.url}/{name}", transfer=wl.Transfer(timeout=1), **OPTIONS
        ) as loader:
            assert_as_local(loader, folder)
        assert server.met.total() > 3


def test_ranks_together_fetch_each_byte_about_once(folder):
    with HttpServer(folder) as server:
        for rank in range(2):
            with wl.Loader(
                f"{server.url}/manifest.json", rank=rank, world_size=2, **OPTIONS
            ) as loader:
                list(loader)
        stored = sum(path.stat().st_size for path in folder.iterdir())
        assert 0.7 * stored < server.bytes_sent < 1.15 * stored


@pytest.mark.parametrize(("workers", "method"), [(0, None), (2, "fork"), (1, "spawn")])
def test_s3(folder, s3_server, bucket, workers, method):  # noqa: F811
    s3_server.upload(folder, f"{bucket}/set")
    with wl.Loader(f"{bucket}/set", storage_options=s3_server.options, **OPTIONS) as loader:
        assert loader.shapes()
        assert_as_local(
            DataLoader(loader, None, num_workers=workers, multiprocessing_context=method), folder
        )


def test_an_outage_raises_without_the_secret_and_the_run_can_go_on(folder):
    with HttpServer(folder) as server:
        url, transfer = f"{server.url}/manifest.json?signature=SECRET", wl.Transfer(retries=1)
        with wl.Loader(url, transfer=transfer, prefetch_bytes=1, **OPTIONS) as loader:
            stream = iter(loader)
            batches = list(itertools.islice(stream, 2))
            server.failing, server.faults = 1, ["503"]
            # Either a read meets the outage first, or the look for takedowns.
            file = r"(shard-\d+\.tar|versions/\d+\.json)"
            with pytest.raises(wl.DataError, match=f"{file}.*503") as raised:
                batches.extend(stream)
            server.failing = 0
            batches.extend(loader)
    assert "SECRET" not in f"{raised.value} {batches}"
    assert len(set(valid_keys(batches))) == len(valid_keys(batches)) == 60


def test_a_break_ends_every_thread_even_while_the_server_stalls(folder):
    with HttpServer(folder) as server:
        before = set(threading.enumerate())
        for _ in wl.Loader(f"{server.url}/manifest.json", resampled=True, **OPTIONS):
            server.failing, server.faults = 1, ["stall"]
            break
        assert {thread.name for thread in set(threading.enumerate()) - before} <= {"test-server"}


def test_a_dead_mount_is_named_and_the_run_can_go_on(folder, monkeypatch, caplog):
    def stalling(read):
        def stall(fd, *arguments):
            if os.fstat(fd).st_nlink:  # The loader's own shared memory has no name.
                alive.wait()
            return read(fd, *arguments)

        return stall

    alive, transfer = threading.Event(), wl.Transfer(timeout=0.5)
    with wl.Loader(folder, transfer=transfer, prefetch_bytes=1, **OPTIONS) as loader:
        batches = list(itertools.islice(loader, 2))
        for name in ("pread", "preadv"):
            monkeypatch.setattr(os, name, stalling(getattr(os, name)))
        try:
            with pytest.raises(wl.DataError, match=r"shard-\d+\.tar.* does not answer"):
                batches.extend(loader)
        finally:
            alive.set()
        batches.extend(loader)
    assert f"Still trying to read {folder}/shard-" in caplog.text
    assert len(set(valid_keys(batches))) == len(valid_keys(batches)) == 60


def test_a_remote_shard_needs_an_index(tmp_path):
    write_set(tmp_path, (1,))
    with HttpServer(tmp_path) as server:
        with pytest.raises(wl.DataError, match="`wdsloader index`"):
            list(wl.read(f"{server.url}/shard-000.tar"))
        with pytest.raises(wl.DataError, match=r"/other\.tar: .*does not exist"):
            list(wl.read(f"{server.url}/other.tar"))


@pytest.mark.parametrize("name", ["", "manifest.json", "shard-000.tar"])
def test_a_password_does_not_become_the_data_sets_name(folder, name):
    with HttpServer(folder) as server:
        url = server.url.replace("://", "://user:SECRET@")
        with wl.Loader(f"{url}/{name}", **OPTIONS) as loader:
            assert next(iter(loader))["dataset"][0] == server.url.removeprefix("http://")
            assert "SECRET" not in str(loader.stats())


def test_a_signed_query_keeps_its_spelling_beside_an_unquoted_path(tmp_path):
    write_set(tmp_path / "my données", (1,))
    shard_tools.index(tmp_path / "my données", workers=1)
    with HttpServer(tmp_path) as server:
        assert len(list(wl.read(f"{server.url}/my données/manifest.json?sig=a%2Fb%7E"))) == 1
    assert {request.target.partition("?")[2] for request in server.requests} == {"sig=a%2Fb%7E"}
