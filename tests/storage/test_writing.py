"""Creating, deleting and opening whole files, alike on every back end."""

import errno
import io
import os
import random
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import HttpServer, bucket, s3_server  # noqa: F401
from tests.storage.test_services import Gcs
from tests.storage.test_storage import DATA
from wdsloader.errors import DataError
from wdsloader.storage import Storage, atomic_write
from wdsloader.storage.remote.backend import FileSystem


@pytest.fixture(params=["local", "memory", pytest.param("s3", marks=pytest.mark.slow)])
def place(request, tmp_path):
    options, folder = {}, str(tmp_path / "new")
    if request.param == "memory":
        folder = f"memory://{uuid.uuid4().hex}"
    elif request.param == "s3":
        options = request.getfixturevalue("s3_server").options
        folder = request.getfixturevalue("bucket")
    with Storage(options) as storage:
        yield storage, folder


def test_create_keeps_the_first_file_and_delete_frees_its_name(place):
    storage, folder = place
    url = f"{folder}/v1.json"
    created = [storage.create_file(url, data) for data in (b"one", b"two", b"1", b"one")]
    assert created == [True, False, False, True]
    assert storage.list_folder(folder) == [url]
    storage.delete_file(url)
    storage.delete_file(url)
    assert storage.stat(url) is None
    assert storage.create_file(url, b"three")
    with storage.open(url) as file:
        assert file.read() == b"three"


def test_one_of_many_racing_writers_creates_the_file(tmp_path):
    url = str(tmp_path / "v1.json")
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: Storage().create_file(url, b"%d" % n), range(8)))
    assert sum(won) == 1 and won[int((tmp_path / "v1.json").read_text())]


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["s3", "gs"])
def test_the_store_itself_refuses_a_writer_that_looked_too_early(
    protocol, request, tmp_path, monkeypatch
):
    call = FileSystem.call

    async def sees_nothing(self, method, *args, **options):
        return method != "exists" and await call(self, method, *args, **options)

    monkeypatch.setattr(FileSystem, "call", sees_nothing)
    with Gcs(tmp_path) as gcs:
        if protocol == "s3":
            options = request.getfixturevalue("s3_server").options
            url = f"{request.getfixturevalue('bucket')}/v"
        else:
            pytest.importorskip("gcsfs")
            options, url = {"token": "anon", "endpoint_url": gcs.url}, "gs://bucket/v"
        with Storage(options) as storage:
            assert [storage.create_file(url, data) for data in (b"1", b"2")] == [True, False]
            storage.delete_file(url)
            assert storage.create_file(url, b"2") and storage.read_file(url, 1) == b"2"


def test_create_works_on_a_mount_without_hard_links(tmp_path, monkeypatch):
    def link(*_):
        raise OSError(errno.ENOSYS, "no links")

    monkeypatch.setattr(os, "link", link)
    created = [Storage().create_file(str(tmp_path / "v"), data) for data in (b"1", b"2")]
    assert (created, os.listdir(tmp_path)) == ([True, False], ["v"])


def test_what_cannot_be_written_says_so(tmp_path):
    (tmp_path / "file").touch()
    with HttpServer(tmp_path) as server, Storage() as storage:
        for url in (f"{server.url}/a", "pipe:cat", str(tmp_path / "file/a")):
            with pytest.raises(DataError, match="can't be written"):
                storage.create_file(url, b"")


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(KeyError), atomic_write(tmp_path / "a") as file:
        file.write(b"new")
        raise KeyError
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_an_opened_file_seeks_and_reads_like_a_local_one(place):
    storage, folder = place
    storage.write_file(f"{folder}/a", DATA)
    draw, local = random.Random(0), io.BytesIO(DATA)
    with storage.open(f"{folder}/a") as file:
        for _ in range(20):
            move = draw.choice([(draw.randrange(1_100_000), 0), (70, 1), (-draw.randrange(99), 2)])
            length = draw.choice([-1, 0, 5, 200_000])
            assert file.seek(*move) == local.seek(*move)
            assert (file.read(length), file.tell()) == (local.read(length), local.tell())
    with pytest.raises(DataError, match="does not exist"):
        storage.open(f"{folder}/absent")


def test_an_opened_file_fetches_little_at_random_and_in_few_requests_in_order(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in range(100):
            archive.writestr(str(name), DATA[name:][:50_000])
    with HttpServer(tmp_path) as server, Storage() as storage:
        archive = zipfile.ZipFile(storage.open(f"{server.url}/a.zip"))
        assert archive.read("70") == DATA[70:50_070]
        assert server.bytes_sent < 200_000
        assert all(archive.read(str(name)) == DATA[name:][:50_000] for name in range(100))
        assert len(server.requests) < 16
