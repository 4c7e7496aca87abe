"""The disk cache, and the sources that go through it."""

import copy
import errno
import gzip
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from tests.servers import HttpServer
from tests.storage.test_http import wait_until
from tests.storage.test_storage import DATA, OTHER, assert_delivers, read, replace, scattered
from wdsloader.errors import DataError
from wdsloader.storage import ByteRange, Storage, Transfer
from wdsloader.storage.cache import folder as cache_module
from wdsloader.storage.cache.folder import Cache, key_of

pytestmark = pytest.mark.slow

CACHED = Transfer(cache_bytes=10**8)
PACKED = gzip.compress(DATA[:300_000], 1) + gzip.compress(DATA[300_000:], 1)


@pytest.fixture
def server(tmp_path):
    (tmp_path / "a.tar").write_bytes(DATA)
    (tmp_path / "a.tgz").write_bytes(PACKED)
    with HttpServer(tmp_path) as server:
        yield server


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def has_ended(process):
    try:
        return psutil.Process(process).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_second_epoch_fetches_nothing_whatever_its_neighbours(server):
    ranges = [ByteRange(f"{server.url}/a.tar", 10_000 * i, 9000, len(DATA)) for i in range(100)]
    with Storage(transfer=CACHED) as storage:
        assert_delivers(storage, ranges)
    server.reset_counts()
    for reader in (storage, Storage(transfer=CACHED)):
        with reader:
            assert_delivers(reader, ranges[::3])
    assert server.bytes_sent == 0
    assert [request.method for request in server.requests] == ["HEAD", "HEAD"]


def test_nothing_is_kept_by_default(server, private_cache):
    with Storage() as storage:
        read(storage, f"{server.url}/a.tar")
    assert not list(private_cache.iterdir())


@pytest.mark.parametrize("validators", [True, False])
def test_a_replaced_files_old_bytes_are_not_served(server, validators):
    server.validators, url = validators, f"{server.url}/a.tar"
    with Storage(transfer=CACHED) as first:
        read(first, url)
    replace(server.folder / "a.tar", OTHER)
    with Storage(transfer=CACHED) as second:
        assert read(second, url) == OTHER[:100]
    if validators:
        with first, pytest.raises(DataError, match="has changed"):
            read(first, url)


def test_a_damaged_entry_is_fetched_again(server, private_cache):
    with Storage(transfer=CACHED) as storage:
        read(storage, f"{server.url}/a.tar")
        (entry,) = private_cache.glob("*/??/*")
        entry.write_bytes(bytes(entry.stat().st_size))
        assert read(storage, f"{server.url}/a.tar") == DATA[:100]
        shutil.rmtree(private_cache)
        assert read(storage, f"{server.url}/a.tar") == DATA[:100]


RANK = """
import random, sys
from wdsloader.storage import ByteRange, Storage, Transfer
url, data = sys.argv[1], open(sys.argv[2], "rb").read()
storage = Storage(transfer=Transfer(cache_bytes=200_000))
for _ in range(int(sys.argv[3])):
    ranges = [ByteRange(url, 20_000 * random.randrange(50), 9000, len(data)) for _ in range(20)]
    for wanted, pending in zip(ranges, storage.fetch(ranges)):
        assert pending.result() == data[wanted.offset :][:9000]
    print(flush=True)
"""


def test_ranks_share_the_bound_while_one_is_killed(server, private_cache):
    command = [sys.executable, "-c", RANK, f"{server.url}/a.tar", server.folder / "a.tar"]
    ranks = [subprocess.Popen([*command, n], stdout=subprocess.PIPE) for n in ("9999", "20", "20")]
    for _ in range(5):
        ranks[0].stdout.readline()
    ranks[0].kill()
    for rank in ranks:
        rank.communicate()
    assert [rank.returncode for rank in ranks] == [-9, 0, 0]
    assert 50_000 < bytes_in(private_cache) <= 200_000


def test_a_writer_killed_halfway_leaves_nothing_that_is_trusted(server, private_cache):
    program = """
import sys
from wdsloader.storage import Storage
with Storage().unpacked(sys.argv[1]): pass
"""
    url = f"{server.url}/a.tar"
    server.script = [None] + ["stall_body"] * 100
    with subprocess.Popen([sys.executable, "-c", program, url]) as writer:
        wait_until(lambda: server.met["stall_body"])
        writer.kill()
    assert list(private_cache.rglob("*.part"))
    server.script = []
    with Storage() as storage, storage.unpacked(url) as (file, _):
        assert file.read() == DATA
    assert not list(private_cache.rglob("*.part"))


@pytest.mark.parametrize("known_beforehand", [True, False])
def test_a_full_disk_spares_ranged_reads_and_is_named_otherwise(
    server, private_cache, monkeypatch, caplog, known_beforehand
):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if known_beforehand:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    else:
        monkeypatch.setattr(os, "pwrite", full)
    with Storage(transfer=CACHED) as storage:
        assert_delivers(storage, scattered(f"{server.url}/a.tar"))
        assert caplog.text.count("No space left") == 1
        with pytest.raises(DataError, match=r"a\.tgz .*No space left.*WDSLOADER_CACHE"):
            read(storage, server.folder / "a.tgz", size=len(PACKED), packed=True)
    assert not list(private_cache.rglob("*.part"))


def test_a_store_that_closing_cancels_is_no_warning(server, monkeypatch, caplog):
    stored = []

    def cancelled(*_):
        stored.append(True)
        raise OSError(errno.ECANCELED, os.strerror(errno.ECANCELED))

    monkeypatch.setattr(Cache, "store", cancelled)
    with Storage(transfer=CACHED) as storage:
        assert read(storage, f"{server.url}/a.tar") == DATA[:100]
    assert stored and not caplog.text


@pytest.mark.parametrize("place", ["{folder}", "{url}", "pipe:cat {folder}"])
def test_gzip_from_anywhere(server, place):
    url = place.format(folder=server.folder, url=server.url) + "/a.tgz"
    with Storage() as storage:
        assert_delivers(storage, scattered(url, size=len(PACKED), packed=True))
        with storage.unpacked(url) as (file, packed):
            assert packed and os.pread(file.fileno(), 2 * len(DATA), 0) == DATA
        with pytest.raises(DataError, match="is truncated"):
            read(storage, url, len(DATA) - 1, size=len(PACKED), packed=True)
    assert server.bytes_sent <= len(PACKED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PACKED[:5], "is truncated"),
        (PACKED[:500_000], "is truncated"),
        (PACKED[:-1], "is truncated"),
        (PACKED[:900] + bytes(50) + PACKED[950:], "is corrupt"),
        (gzip.compress(bytes(3 * 10**7), 1), "is larger than the cache's 5,000,000 bytes"),
    ],
    ids=["header", "middle", "trailer", "damaged", "bomb"],
)
def test_bad_gzip(tmp_path, private_cache, content, message):
    (tmp_path / "bad").write_bytes(content)
    storage = Storage(transfer=Transfer(cache_bytes=5_000_000))
    with pytest.raises(DataError, match=message), storage.unpacked(str(tmp_path / "bad")):
        pass
    assert {path.name for path in private_cache.rglob("*") if path.is_file()} <= {"ledger"}


def test_a_replaced_gzip_is_noticed_then_unpacked_afresh(tmp_path):
    path, size = tmp_path / "a.tgz", len(gzip.compress(DATA, 0))
    path.write_bytes(gzip.compress(DATA, 0))
    storage = Storage()
    read(storage, path, size=size, packed=True)
    replace(path, gzip.compress(OTHER, 0))
    with pytest.raises(DataError, match="has changed"):
        read(storage, path, size=size, packed=True)
    assert read(Storage(), path, size=size, packed=True) == OTHER[:100]


def test_a_cache_of_one_shard_serves_many_without_running_commands_again(server, private_cache):
    urls = [f"pipe:echo {i} >> {server.folder}/log; cat {server.folder}/a.tar" for i in range(6)]
    with Storage(transfer=Transfer(cache_bytes=1_200_000)) as storage:
        with ThreadPoolExecutor(6) as pool:
            assert set(pool.map(lambda url: read(storage, url), urls)) == {DATA[:100]}
        runs = (server.folder / "log").read_text()
        assert_delivers(storage, [ByteRange(url, 7, 99, len(DATA)) for url in urls * 5])
        assert (server.folder / "log").read_text() == runs
    assert bytes_in(private_cache) <= 1_200_000


def test_a_command_runs_once_for_all_ranks_and_again_for_a_later_run(server):
    url = f"pipe:echo >> {server.folder}/log; cat {server.folder}/a.tar"
    ranks = [Storage() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        (info,) = set(pool.map(lambda rank: rank.stat(url), ranks))
    assert (info.size, (server.folder / "log").read_text()) == (len(DATA), "\n")
    assert Storage().stat(url) == info
    replace(server.folder / "a.tar", OTHER)
    assert read(Storage(), url) == OTHER[:100]


def test_a_command_that_writes_something_else_after_eviction_is_noticed(server, private_cache):
    url = f"pipe:cat {server.folder}/a.tar"
    storage = Storage()
    storage.stat(url)
    shutil.rmtree(private_cache)
    replace(server.folder / "a.tar", OTHER)
    with pytest.raises(DataError, match="has changed"):
        read(copy.copy(storage), url)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("echo SECRET; exit 3", "exit status is 3"),
        ("echo SECRET; sleep 60", "timed out"),
        ("echo SECRET; exec >&-; sleep 60", "timed out"),
        ("yes SECRET", "larger than the limit"),
    ],
)
def test_bad_commands(command, message):
    with pytest.raises(DataError, match=message) as caught:
        Storage(transfer=Transfer(timeout=0.5)).read_file(f"pipe:{command}", 1000)
    assert "SECRET" not in str(caught.value)


def test_close_ends_a_whole_pipeline(tmp_path, private_cache):
    note = tmp_path / "pid"
    storage = Storage()
    with ThreadPoolExecutor(2) as pool:
        url = f"pipe:sleep 60 & echo $! > {note}; wait"
        waiting = [pool.submit(one.result) for one in storage.fetch(scattered(url, 2))]
        wait_until(lambda: note.exists() and note.read_text())
        storage.close()
        assert all("cancelled" in str(one.exception(10)) for one in waiting)
    wait_until(lambda: has_ended(int(note.read_text())))
    assert not list(private_cache.rglob("*.part"))


def test_a_large_cache_evicts_its_older_entries_without_counting_all(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "_COMPARED_ENTRIES", 100)
    cache = Cache(tmp_path, 1000 * 4096, 1.0, threading.Event())
    cache.store(key_of(0), b"x")
    counted, recount = [], Cache._recount
    monkeypatch.setattr(Cache, "_recount", lambda *args: counted.append(args) or recount(*args))
    for number in range(1, 2000):
        counted.clear()
        cache.store(key_of(number), b"x")
        os.utime(cache.path(key_of(number)), (number, number))
        assert len(counted) < 64
    kept = [number for number in range(2000) if cache.load(key_of(number), 1)]
    assert 950 < len(kept) < 1000
    assert set(kept) >= set(range(1500, 2000)) and not set(kept) & set(range(1, 300))
