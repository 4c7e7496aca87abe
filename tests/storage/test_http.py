import gzip
import os
import pickle
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import TRANSIENT, HttpServer, http_process
from tests.storage.test_storage import (
    DATA,
    OTHER,
    assert_delivers,
    read,
    replace,
    run_python,
    scattered,
)
from wdsloader.errors import DataError
from wdsloader.storage import ByteRange, FileChanged, Storage, Transfer, join
from wdsloader.storage.remote import checked_reads

pytestmark = pytest.mark.slow


@pytest.fixture
def server(tmp_path):
    (tmp_path / "a.tar").write_bytes(DATA)
    with HttpServer(tmp_path) as server:
        yield server


@pytest.fixture
def url(server):
    return f"{server.url}/a.tar"


@pytest.fixture
def storage():
    with Storage(transfer=Transfer(timeout=20)) as storage:
        yield storage


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_whole_files(server, url, storage):
    (server.folder / "é #%.txt").write_bytes(b"odd")
    (server.folder / "empty").write_bytes(b"")
    odd, empty, absent = (join(server.url, name) for name in ("é #%.txt", "empty", "absent"))
    assert storage.read_files([url, odd, empty, absent], len(DATA)) == [DATA, b"odd", b"", None]
    assert [storage.stat(url).size, storage.stat(empty).size] == [len(DATA), 0]
    assert storage.stat(url).modified == int((server.folder / "a.tar").stat().st_mtime)
    assert storage.stat(absent) is None
    for fault in (None, "no_length"):
        server.script = [fault]
        with pytest.raises(DataError, match="larger than the limit"):
            storage.read_file(url, 1000)
    with pytest.raises(DataError, match="can't be listed over plain HTTP"):
        storage.list_folder(server.url)


@pytest.mark.parametrize("script", [["403"], ["405"], ["no_length"] * 3])
def test_stat_does_without_head(server, url, storage, script):
    server.script, server.ranges = list(script), len(script) == 1
    assert storage.stat(url).size == len(DATA)


@pytest.mark.parametrize(
    ("encoding", "body", "outcome"),
    [
        ("gzip", gzip.compress(b"{}"), b"{}"),
        ("aws-chunked,GZIP", gzip.compress(b"{") + gzip.compress(b"}"), b"{}"),
        ("utf-8", b"{}", b"{}"),
        ("gzip", gzip.compress(bytes(10**5)), "larger than the limit"),
        ("gzip", gzip.compress(b"{}")[:-3], "is truncated"),
        ("gzip", b"{}", "is corrupt"),
        ("br", b"?", "Content-Encoding 'br'"),
    ],
    ids=range(7),
)
def test_a_whole_file_may_come_compressed(tmp_path, storage, encoding, body, outcome):
    class Encoded(HttpServer):
        def route(self, handler, fault):
            handler.answer(200, body, {"Content-Encoding": encoding})

    with Encoded(tmp_path) as server:
        if isinstance(outcome, bytes):
            assert storage.read_file(f"{server.url}/manifest.json", 1000) == outcome
        else:
            with pytest.raises(DataError, match=outcome):
                storage.read_file(f"{server.url}/manifest.json", 1000)


def test_neighbours_and_repeats_share_a_request(server, url):
    near = [ByteRange(url, 11_000 * i, 10_000, len(DATA)) for i in (3, 0, 2, 1, 2)]
    with Storage() as storage:
        assert_delivers(storage, [*near, ByteRange(url, 900_000, 500, len(DATA))])
    asked = {request.headers["Range"] for request in server.requests}
    assert asked == {"bytes=0-42999", "bytes=900000-900499"}


def test_requests_start_before_they_are_awaited_and_keep_to_the_limit(server, url):
    with Storage(transfer=Transfer(connections=5, retries=0)) as storage:
        read(storage, url)
        server.reset_counts()
        server.script = ["stall"] * 40
        storage.fetch(scattered(url))
        wait_until(lambda: len(server.requests) >= 5)
        time.sleep(0.2)
        assert len(server.requests) == 5


def test_long_ranges_are_read_in_pieces(server, url, storage, monkeypatch):
    monkeypatch.setattr(checked_reads, "PIECE_BYTES", 70_000)
    assert read(storage, url, 5, 900_000) == DATA[5:900_005]
    with storage.unpacked(url) as (file, packed):
        assert (file.read(), packed) == (DATA, False)


@pytest.mark.parametrize(
    "fault", [*TRANSIENT, "429", "short_honest", "wrong_range", "less", "ignore_range", "no_length"]
)
@pytest.mark.parametrize("in_use", [True, False])
def test_each_fault_is_ridden_out(server, url, storage, fault, in_use):
    if in_use:  # with a connection to reuse
        read(storage, url)
    server.script = [fault, fault]
    assert read(storage, url, 1234, 50_000) == DATA[1234:51_234]
    assert server.met[fault]


def test_later_reads_reuse_one_connection_and_still_meet_refusals_and_redirects(tmp_path, storage):
    class Moving(HttpServer):
        def route(self, handler, fault):
            self.ports.append(handler.client_address[1])
            if handler.path == "/old.tar":
                return handler.answer(302, headers={"Location": "/a.tar"})
            super().route(handler, fault)

    (tmp_path / "a.tar").write_bytes(DATA)
    with Moving(tmp_path) as server:
        server.ports = []
        for length in (1, 1, 2, 150, 16_000, 17_000, 999_000):
            assert read(storage, f"{server.url}/a.tar", 7, length) == DATA[7 : 7 + length]
        assert {request.headers["User-Agent"] for request in server.requests[1:]} == {"wdsloader"}
        assert len(set(server.ports[1:])) == 1
        assert read(storage, f"{server.url}/old.tar") == DATA[:100]
        read(storage, f"{server.url}/a.tar")
        with pytest.raises(DataError, match="HTTP 404"):
            read(storage, f"{server.url}/absent.tar")


def test_a_quarter_of_requests_failing_changes_nothing(server, url):
    server.failing = 0.25
    with Storage() as storage:
        batches = [storage.fetch(scattered(url)) for _ in range(15)]
        assert storage.read_files([url] * 10, len(DATA)) == [DATA] * 10
        for batch in batches:
            assert [bytes(one.result()) for one in batch] == [
                DATA[wanted.offset :][: wanted.length] for wanted in scattered(url)
            ]
    assert all(server.met[fault] > 10 for fault in TRANSIENT)


def test_a_slow_server_is_not_given_up_on(server, url):
    server.latency = 1.0
    with Storage(transfer=Transfer(timeout=8)) as storage:
        assert read(storage, url) == DATA[:100]


@pytest.mark.parametrize(
    ("fault", "cause"), [("503", "HTTP 503"), ("stall", "does not answer"), ("short", "cut short")]
)
@pytest.mark.parametrize("in_use", [True, False])
def test_an_outage_raises_also_for_the_last_in_the_queue(server, url, fault, cause, in_use):
    with Storage(transfer=Transfer(timeout=0.5, connections=2)) as storage:
        if in_use:
            read(storage, url)
        server.failing, server.faults = 1, [fault]
        ranges = [wanted._replace(length=100) for wanted in scattered(url)]
        with pytest.raises(DataError, match=rf"a\.tar can't be reached: .*{cause}"):
            storage.fetch(ranges)[-1].result()
        assert len({request.headers["Range"] for request in server.requests}) < 10
        server.failing = 0
        assert read(storage, url) == DATA[:100]


@pytest.mark.parametrize("fault", ["401", "403", "404", "503", "reset"])
def test_refusals_are_immediate_and_no_error_holds_a_secret(server, fault, caplog):
    server.failing, server.faults = 1, [fault]
    url = server.url.replace("//", "//user:SECRET@") + "/a.tar?sig=SECRET%2F"
    storage = Storage({"headers": {"X-Token": "SECRET"}}, Transfer(retries=2))
    with storage, pytest.raises(DataError) as caught:
        read(storage, url)
    assert str(caught.value).startswith(f"{server.url}/a.tar ")
    assert "SECRET" not in str(caught.value) + caplog.text
    assert caught.value.__context__ is None and caught.value.__cause__ is None
    assert server.requests[0].target == "/a.tar?sig=SECRET%2F"
    if fault.startswith("4"):
        assert fault in str(caught.value) and len(server.requests) == 1


def test_options_are_flat_or_keyed_by_protocol(server, url):
    headers = {"headers": {"X-Token": "t"}}
    for options in (headers, {"https": headers, "s3": {"anon": True}}):
        with Storage(options) as storage:
            read(storage, url)
        assert server.requests[-1].headers["X-Token"] == "t"
    with Storage({"anon": True}) as storage, pytest.raises(DataError, match=r"\['anon'\]"):
        read(storage, url)


@pytest.mark.parametrize("piece", [2**23, 50_000])
def test_a_server_that_ignores_range_sends_the_file_once_or_twice(server, url, piece, monkeypatch):
    monkeypatch.setattr(checked_reads, "PIECE_BYTES", piece)
    server.ranges = False
    for _ in range(2):
        with Storage() as storage:
            assert_delivers(storage, scattered(url))
            storage.close()
            assert_delivers(storage, scattered(url))
        gets = [request for request in server.requests if request.method == "GET"]
        assert len(gets) <= (1 if piece > len(DATA) else 2)
        server.reset_counts()


@pytest.mark.parametrize(
    ("content", "message"),
    [(OTHER, "has changed"), (DATA + b"x", "has changed"), (DATA[:50], "is truncated")],
    ids=["same size", "longer", "shorter"],
)
def test_a_replaced_shard_is_noticed(server, url, storage, content, message):
    read(storage, url)
    replace(server.folder / "a.tar", content)
    for reader in (storage, pickle.loads(pickle.dumps(storage))):
        with reader, pytest.raises(FileChanged, match=message):
            read(reader, url, 5000)


@pytest.mark.usefixtures("no_earlier_threads")
def test_close_wakes_waiters_and_the_storage_works_again(server, url, storage):
    server.failing, server.faults = 1, ["stall"]
    with ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(one.result) for one in storage.fetch(scattered(url, 2))]
        waiting.append(pool.submit(storage.stat, url))
        wait_until(lambda: any(request.method == "HEAD" for request in server.requests))
        storage.close()
        assert all("cancelled" in str(one.exception(10)) for one in waiting)
    assert not [thread for thread in threading.enumerate() if "wdsloader" in thread.name]
    server.failing = 0
    assert read(storage, url) == DATA[:100]


def test_https_checks_the_certificate(tmp_path):
    (tmp_path / "a.tar").write_bytes(DATA)
    pem = tmp_path / "server.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -days 2".split()  # noqa: SIM905
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", f"{pem}.key", "-out", pem]
    subprocess.run([*command, *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem, f"{pem}.key")
    with HttpServer(tmp_path, tls=tls) as server:
        with Storage({"ssl": ssl.create_default_context(cafile=pem)}) as storage:
            assert_delivers(storage, scattered(f"{server.url}/a.tar", 5))
        with Storage() as storage, pytest.raises(DataError, match="certificate is not trusted"):
            read(storage, f"{server.url}/a.tar")


def test_nothing_is_left_after_close_collection_or_exit(tmp_path):
    (tmp_path / "a.tar").write_bytes(DATA)
    program = """
        import gc, sys, threading, time, psutil, warnings
        from wdsloader.storage import ByteRange, Storage, Transfer
        warnings.simplefilter("error", ResourceWarning)
        def start():
            storage = Storage(transfer=Transfer(cache_bytes=10**5))
            pending = storage.fetch(ByteRange(sys.argv[1], i * 20000, 99, 10**6) for i in range(50))
            pending[0].result()
            return storage
        me = psutil.Process()
        before = me.num_fds()
        kept = start()
        kept.close()
        print(threading.active_count(), me.num_fds() - before)
        start()
        gc.collect()
        print(threading.active_count(), me.num_fds() - before)
        kept = start()
    """
    with http_process(tmp_path, failing=0.3) as url:
        assert run_python(program, f"{url}/a.tar") == "1 0\n1 0\n"


def test_fork_in_mid_flight_and_spawn(tmp_path):
    (tmp_path / "a.tar").write_bytes(DATA)
    (tmp_path / "main.py").write_text("""
import multiprocessing, os, sys, warnings
from wdsloader.errors import DataError
from wdsloader.storage import ByteRange, Storage, Transfer

def check(storage, url, pending=None):
    data = open(sys.argv[2], "rb").read()
    for i, one in enumerate(pending or storage.fetch(ranges(url))):
        assert one.result() == data[i * 20000 :][:5000]

def ranges(url):
    return [ByteRange(url, i * 20000, 5000, 10**6) for i in range(50)]

if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)
    url = sys.argv[1]
    for storage in [Storage(), Storage(transfer=Transfer(cache_bytes=10**5))] * 3:
        pending = storage.fetch(ranges(url))
        pending[0].result()
        if (child := os.fork()) == 0:
            try:
                pending[-1].result()
                sys.exit("a read of the parent's was awaited")
            except DataError:
                check(storage, url)
            sys.exit()
        check(storage, url, pending)
        assert os.waitpid(child, 0)[1] == 0
        check(storage, url)
    child = multiprocessing.get_context("spawn").Process(target=check, args=(storage, url))
    child.start()
    child.join()
    print(child.exitcode)
""")
    program = "import runpy, sys; runpy.run_path(sys.argv[3], run_name='__main__')"
    with http_process(tmp_path, latency=0.02) as url:
        assert (
            run_python(program, f"{url}/a.tar", tmp_path / "a.tar", tmp_path / "main.py") == "0\n"
        )


def test_thousands_of_files_under_256_descriptors(tmp_path):
    program = """
        import gzip, resource, sys
        from concurrent.futures import ThreadPoolExecutor
        from wdsloader.storage import ByteRange, Storage, Transfer
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        folder, url = sys.argv[1:]
        ranges = []
        for i in range(2000):
            with open(f"{folder}/{i}", "wb") as file:
                file.write(b"%8d" % i)
            ranges += [(i, ByteRange(f"{place}/{i}", 1, 7, 8)) for place in (folder, url)]
            if i % 6 == 0:
                with open(f"{folder}/{i}.gz", "wb") as file:
                    size = file.write(gzip.compress(b"%8d" % i))
                ranges.append((i, ByteRange(f"{folder}/{i}.gz", 1, 7, size, True)))
        with Storage() as storage, ThreadPoolExecutor(8) as pool:
            pending = storage.fetch(wanted for _, wanted in ranges)
            got = pool.map(lambda one: int(bytes(one.result())), pending)
            print(list(got) == [i for i, _ in ranges])
    """
    with http_process(tmp_path, failing=0.05) as url:
        assert run_python(program, os.fspath(tmp_path), url) == "True\n"
