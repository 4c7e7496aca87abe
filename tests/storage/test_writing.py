"""Creating, deleting and opening whole files, alike on every back end."""

import errno
import io
import os
import random
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.servers import HttpServer, bucket, s3_server  # noqa: F401
from tests.storage.test_services import Gcs
from tests.storage.test_storage import DATA
from wdsloader.errors import DataError
from wdsloader.storage import Absent, Storage, Transfer, atomic_write
from wdsloader.storage.local import atomic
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


def test_a_tree_is_listed_whole_and_a_copy_needs_its_source(place):
    storage, folder = place
    assert storage.list_tree(f"{folder}/d") == []
    urls = [f"{folder}/d/{name}" for name in (".hidden/a", "b", "c/d/.e")]
    for url in [*urls, f"{folder}/d-other"]:
        storage.write_file(url, url.encode())
    storage.copy_file(urls[0], urls[1])
    assert storage.list_tree(f"{folder}/d") == urls
    storage.delete_file(urls[0])
    with pytest.raises(Absent):
        storage.copy_file(urls[0], urls[1])
    assert storage.read_file(urls[1], 999) == urls[0].encode()
    storage.check_changeable(f"{folder}/d")


def test_a_new_file_takes_the_permissions_of_the_old_one_or_of_its_model(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    old.touch(0o600)
    Storage().write_file(str(new), b"1", like=str(old))
    Storage().copy_file(str(new), str(old))
    assert [path.stat().st_mode & 0o777 for path in (old, new)] == [0o600, 0o600]


def unsupported(*_):
    raise OSError(errno.ENOSYS, "not on this mount")


def test_a_mount_without_links_or_renames_is_written_but_changed_by_one_tool_only(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "link", unsupported)
    monkeypatch.setattr(os, "replace", unsupported)
    url = str(tmp_path / "v")
    assert [Storage().create_file(url, data) for data in (b"1", b"2")] == [True, False]
    Storage().write_file(url, b"3")
    with pytest.raises(DataError, match="one_writer=true"):
        Storage().check_changeable(str(tmp_path))
    Storage({"one_writer": True}).check_changeable(str(tmp_path))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"3"]


def test_on_gcsfuse_a_lost_race_and_an_interrupted_write_block_nothing(tmp_path, monkeypatch):
    path = tmp_path / "v"

    class Loser(io.FileIO):
        def __exit__(self, *_):
            self.close()
            path.write_bytes(b"winner")
            raise OSError(errno.ESTALE, "stale")

    def opened(name, mode, **options):
        return Loser(name, mode) if name == str(path) else io.FileIO(name, mode)

    monkeypatch.setattr(os, "link", unsupported)
    monkeypatch.setattr(atomic, "_mount_type", lambda _: "fuse.gcsfuse")
    Storage().check_changeable(str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(atomic, "open", opened, raising=False)
        assert not Storage().create_file(str(path), b"loser")
    path.write_bytes(b"")
    assert Storage().create_file(str(path), b"next") and path.read_bytes() == b"next"


class OddS3(HttpServer):
    """One bucket. `conditional` is its answer to `If-None-Match`; it lists a key on each page."""

    conditional = 200

    def route(self, handler, fault):
        address = urlsplit(handler.path)
        path = self.folder / address.path.rpartition("/")[2]
        if handler.command == "PUT":
            body = handler.rfile.read(int(handler.headers["Content-Length"]))
            if "If-None-Match" in handler.headers and self.conditional != 200:
                error = b"<Error><Code>NotImplemented</Code></Error>"
                return handler.answer(self.conditional, error)
            path.write_bytes(body)
            return handler.answer(200)
        if "list-type" not in address.query:
            return handler.send_file(path, fault)
        query = parse_qs(address.query)
        keys = sorted(f"d/{name}" for name in os.listdir(self.folder))
        keys = [key for key in keys if key.startswith(query["prefix"][0])]
        page = int(query.get("continuation-token", [0])[0])
        body = "".join(
            f"<Contents><Key>{k}</Key><Size>0</Size></Contents>" for k in keys[page:][:1]
        )
        body += f"<IsTruncated>{str(page + 1 < len(keys)).lower()}</IsTruncated>"
        body += f"<NextContinuationToken>{page + 1}</NextContinuationToken>"
        handler.answer(200, f"<ListBucketResult>{body}</ListBucketResult>".encode())


@pytest.mark.slow
@pytest.mark.parametrize("answer", [501, 400, 200], ids=["B2", "OSS", "ignored"])
def test_a_store_without_conditional_writes_is_written_but_changed_by_one_tool_only(
    s3_server,  # noqa: F811
    tmp_path,
    answer,
):
    with OddS3(tmp_path) as server:
        server.conditional = answer
        options = s3_server.options | {"endpoint_url": server.url}
        with Storage(options) as storage:
            assert [storage.create_file("s3://b/d/v", data) for data in (b"1", b"2")] == [
                True,
                False,
            ]
            with pytest.raises(DataError, match="one_writer=true"):
                storage.check_changeable("s3://b/d")
        with Storage(options | {"one_writer": True}) as storage:
            storage.check_changeable("s3://b/d")
            assert storage.create_file("s3://b/d/w", b"1")


@pytest.mark.slow
def test_a_listing_has_the_timeout_for_each_page(s3_server, tmp_path):  # noqa: F811
    for name in range(30):
        (tmp_path / str(name)).touch()
    with OddS3(tmp_path) as server:
        options = s3_server.options | {"endpoint_url": server.url}
        Storage(options).list_folder("s3://b/d")  # which loads botocore
        server.latency = 0.1
        with Storage(options, Transfer(timeout=2)) as storage:
            assert len(storage.list_folder("s3://b/d")) == 30


@pytest.mark.slow
def test_a_refusal_by_gcs_is_no_outage(tmp_path):
    pytest.importorskip("gcsfs")
    with Gcs(tmp_path, failing=1, faults=["403"]) as server:
        storage = Storage({"token": "anon", "endpoint_url": server.url})
        with storage, pytest.raises(DataError, match="is forbidden"):
            storage.list_folder("gs://bucket/d")


def test_what_cannot_be_written_says_so(tmp_path):
    (tmp_path / "file").touch()
    with HttpServer(tmp_path) as server, Storage() as storage:
        for url in (f"{server.url}/a", "pipe:cat", str(tmp_path / "file/a")):
            with pytest.raises(DataError, match="can't be written"):
                storage.create_file(url, b"")
        with pytest.raises(DataError, match="in a local folder, and upload"):
            storage.check_writable("hf://datasets/owner/name")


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
