"""URLs, settings and local files. The helpers at the top serve the other storage tests too."""

import copy
import os
import pickle
import random
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wdsloader.errors import DataError
from wdsloader.storage import (
    ByteRange,
    Storage,
    Transfer,
    file_name,
    is_remote,
    join,
    parent,
    redact,
    with_suffix_added,
)
from wdsloader.storage.merging import MAX_GAP_BYTES, extent, requests_for

DATA = random.Random(0).randbytes(1_000_000)
OTHER = DATA[::-1]


def read(storage, url, offset=0, length=100, size=1_000_000, packed=False):
    return bytes(storage.fetch([ByteRange(str(url), offset, length, size, packed)])[0].result())


def scattered(url, count=40, size=1_000_000, packed=False):
    """Ranges too far apart to be merged."""
    return [ByteRange(str(url), 25_000 * i, 10_000, size, packed) for i in range(count)]


def assert_delivers(storage, ranges, data=DATA):
    for wanted, pending in zip(ranges, storage.fetch(ranges), strict=True):
        assert pending.result() == data[wanted.offset : wanted.offset + wanted.length]


def replace(path, data):
    path.with_suffix(".new").write_bytes(data)
    path.with_suffix(".new").replace(path)


def run_python(program, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.fixture
def shard(tmp_path):
    (tmp_path / "a.tar").write_bytes(DATA)
    return tmp_path / "a.tar"


@pytest.mark.parametrize(
    ("url", "remote", "folder", "name"),
    [
        ("a.tar", False, ".", "a.tar"),
        ("/d/what?.tar", False, "/d", "what?.tar"),
        ("file:///d/a%20b.tar", False, "/d", "a b.tar"),
        ("https://h/d/a%20b.tar?sig=x/y", True, "https://h/d?sig=x/y", "a b.tar"),
        ("s3://b/a%20#.tar", True, "s3://b", "a%20#.tar"),
        ("hf://datasets/o/n@v1/a.tar", True, "hf://datasets/o/n@v1", "a.tar"),
    ],
)
def test_parts_of_a_url(url, remote, folder, name):
    assert (is_remote(url), parent(url), file_name(url)) == (remote, folder, name)


def test_names_are_quoted_for_http_alone_and_the_query_stays_last():
    assert join("https://h/d/?s=1", "x/a b#%.tar") == "https://h/d/x/a%20b%23%25.tar?s=1"
    assert join("s3://b/d", "./a b#.tar") == "s3://b/d/a b#.tar"
    assert with_suffix_added("https://h/a.tar?s=1", ".idx") == "https://h/a.tar.idx?s=1"


@pytest.mark.parametrize("folder", ["", ".", "data"])
def test_a_joined_name_never_becomes_a_command(folder):
    assert not join(folder, "pipe:echo").startswith("pipe:")


@pytest.mark.parametrize(
    "url",
    [
        "https://user:SECRET@h/a.tar",
        "https://user:SE@SECRET@h/a.tar",
        "sftp://user:SECRET/x@h/a.tar",
        "https://user:SECRET#?x@h/a.tar",
        "https://SECRET@h:80/a.tar?X-Amz-Signature=SECRET#SECRET",
        "az://c/a.tar?sig=SECRET",
        "pipe:curl -H 'Authorization: Bearer SECRET' 'https://u:SECRET@h/a.tar?sig=SECRET'",
        "pipe:TOKEN=SECRET fetch a.tar",
    ],
)
def test_redact_hides_secrets_and_keeps_the_name(url):
    assert "SECRET" not in redact(url)
    assert "a.tar" in redact(url)


def test_redact_keeps_apart_what_differs():
    for url in ("hf://datasets/o/n@v1/a.tar", "http://h:80/a@b.tar", "/d/a?b=c.tar"):
        assert redact(url) == url
    assert redact("pipe:cat x/a.tar") != redact("pipe:cat y/a.tar")


@pytest.mark.parametrize(
    "bad",
    [
        {"timeout": 0},
        {"timeout": float("nan")},
        {"timeout": "5"},
        {"retries": -1},
        {"connections": 0},
        {"cache_bytes": True},
        {"cache_bytes": 0},
    ],
)
def test_transfer_validates(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        Transfer(**bad)


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 10**5), st.integers(1, 10**4))))
def test_merging_keeps_each_range_once_and_adds_only_small_gaps(triples):
    ranges = [ByteRange(*triple, 10**6) for triple in triples]
    groups = requests_for(ranges)
    assert sorted(wanted for group in groups for wanted in group) == sorted(set(ranges))
    for group in groups:
        assert len({wanted.url for wanted in group}) == 1
        wanted = sum(wanted.length for wanted in group)
        assert len(extent(group)) <= wanted + MAX_GAP_BYTES * (len(group) - 1)


def test_files_and_folders(shard, tmp_path):
    storage = Storage()
    storage.write_file(str(tmp_path / "sub/b.tar"), b"new")
    storage.put_file(shard, str(tmp_path / "c.tar"))
    assert storage.list_folder(str(tmp_path)) == [str(shard), str(tmp_path / "c.tar")]
    assert storage.glob(f"{tmp_path}/**/b.tar") == [str(tmp_path / "sub/b.tar")]
    assert storage.is_folder(tmp_path.as_uri()) and not storage.is_folder(str(shard))
    names = [str(tmp_path / name) for name in ("sub/b.tar", "none", "c.tar")]
    assert storage.read_files(names, len(DATA)) == [b"new", None, DATA]
    assert storage.stat(names[1]) is None
    with pytest.raises(DataError, match="larger than the limit of 10 bytes"):
        storage.read_file(str(shard), 10)


def test_a_fifo_is_refused_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(DataError, match="not a regular file"):
        Storage().read_file(str(tmp_path / "fifo"), 10)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: replace(path, OTHER), "has changed"),
        (lambda path: path.write_bytes(OTHER), "has changed"),
        (lambda path: os.truncate(path, 5000), "is truncated"),
        (lambda path: path.unlink(), "does not exist"),
    ],
)
def test_a_local_change_is_noticed_by_the_next_read_and_by_copies(shard, change, message):
    os.utime(shard, (1, 1))
    storage = Storage()
    assert read(storage, shard) == DATA[:100]
    change(shard)
    for reader in (storage, copy.copy(storage), pickle.loads(pickle.dumps(storage))):
        with pytest.raises(DataError, match=rf"a\.tar {message}"):
            read(reader, shard)


def test_chmod_is_no_change(shard):
    storage = Storage()
    read(storage, shard)
    shard.chmod(0o400)
    assert read(storage, shard) == DATA[:100]


def test_a_range_past_the_end_is_refused_before_it_is_allocated(shard):
    with pytest.raises(DataError, match="is truncated"):
        read(Storage(), shard, length=2**50)


def test_threads_share_few_descriptors_and_close_frees_them(tmp_path):
    ranges = []
    for number in range(200):
        (tmp_path / str(number)).write_bytes(b"%4d" % number)
        ranges.append(ByteRange(str(tmp_path / str(number)), 0, 4, 4))
    before = psutil.Process().num_fds()
    storage = Storage()
    with ThreadPoolExecutor(8) as pool:
        got = list(pool.map(lambda pending: int(pending.result()), storage.fetch(ranges * 10)))
    assert got == list(range(200)) * 10
    assert psutil.Process().num_fds() <= before + 32
    storage.close()
    assert psutil.Process().num_fds() <= before


def test_local_use_loads_no_network_code_and_starts_no_thread(shard):
    program = """
        import gzip, sys, threading
        from wdsloader.storage import ByteRange, Storage
        storage, path = Storage(), sys.argv[1]
        storage.write_file(path + ".gz", gzip.compress(storage.read_file(path, 10**6)))
        for url, packed in ((path, False), (path + ".gz", True), ("pipe:cat " + path, False)):
            storage.fetch([ByteRange(url, 0, 9, storage.stat(url).size, packed)])[0].result()
        loaded = {"asyncio", "aiohttp", "fsspec", "torch"} & set(sys.modules)
        print(threading.active_count(), loaded)
    """
    assert run_python(program, shard) == "1 set()\n"
