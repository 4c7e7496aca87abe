"""Mounts that are slow, fail for a while, or never answer."""

import errno
import glob
import gzip
import os
import threading
import time

import numpy as np
import psutil
import pytest

from tests.storage.test_http import wait_until
from tests.storage.test_storage import (
    DATA,
    OTHER,
    assert_delivers,
    read,
    replace,
    run_python,
    scattered,
    shard,  # noqa: F401
)
from wdsloader.errors import DataError
from wdsloader.storage import ByteRange, FileChanged, Storage, Transfer
from wdsloader.storage.local import read_buffers

pytestmark = pytest.mark.slow

# ruff: noqa: F811


@pytest.fixture
def before(monkeypatch):
    """`before("pread", hook)` calls `hook(first argument)` ahead of each such call of storage."""

    def install(name, hook):
        real = getattr(os, name)

        def hooked(*arguments, **options):
            if threading.current_thread().name == "wdsloader-read":
                hook(arguments[0])
            return real(*arguments, **options)

        monkeypatch.setattr(os, name, hooked)

    return install


@pytest.fixture
def hang():
    over = threading.Event()
    yield lambda _: over.wait()
    over.set()
    wait_until(lambda: all(thread.name != "wdsloader-read" for thread in threading.enumerate()))


def failing(number, times):
    left = [OSError(number, os.strerror(number))] * times

    def hook(_):
        if left:
            raise left.pop()

    return hook


def test_ranges_are_read_before_they_are_awaited(shard, before):
    reads = []
    before("pread", reads.append)
    with Storage() as storage:
        pending = storage.fetch(scattered(shard))
        wait_until(lambda: len(reads) == 40)
        assert pending[1].result() == DATA[25_000:35_000]
    assert len(reads) == 40


def test_slow_reads_overlap_up_to_the_limit(shard, before):
    together, counts = threading.Barrier(8), []

    def meet(_):
        counts.append(sum(thread.name == "wdsloader-read" for thread in threading.enumerate()))
        together.wait(10)

    before("pread", meet)
    with Storage(transfer=Transfer(connections=8)) as storage:
        assert_delivers(storage, scattered(shard))
    assert max(counts[:8]) == 8


def test_the_memory_of_a_large_read_is_reused_only_once_nothing_refers_to_it(shard, monkeypatch):
    monkeypatch.setattr(read_buffers, "LEAST_BYTES", 1000)

    def array(offset):
        (pending,) = storage.fetch([ByteRange(str(shard), offset, 5000, len(DATA))])
        return np.frombuffer(pending.result()[10:], np.uint8)[10:]

    with Storage() as storage:
        kept = array(0)
        others = {array(offset).ctypes.data for offset in range(1, 9)}
        assert kept.tobytes() == DATA[20:5000]
        assert len(others - {kept.ctypes.data}) == 1


USES = {
    "range": lambda storage, path: read(storage, path, 0, 9, path.stat().st_size),
    "gzip": lambda storage, path: read(storage, path, 0, 9, path.stat().st_size, packed=True),
    "whole": lambda storage, path: storage.read_file(str(path), 999)[:9],
    "opened": lambda storage, path: storage.open(str(path)).read(9),
    "unpacked": lambda storage, path: next(unpacked_start(storage, path)),
}


def unpacked_start(storage, path):
    with storage.unpacked(str(path)) as (file, _):
        yield file.read(9)


@pytest.fixture(params=USES)
def use(request, tmp_path):
    path = tmp_path / "a.tar"
    path.write_bytes(gzip.compress(DATA[:99]) if request.param == "gzip" else DATA[:99])
    return lambda storage: USES[request.param](storage, path)


@pytest.mark.parametrize("call", ["pread", "open", "stat"])
def test_a_call_that_never_returns_is_named_and_then_fails(use, call, before, hang, caplog):
    before(call, hang)
    message = r"a\.tar can't be read: the file system does not answer"
    with pytest.raises(DataError, match=message):
        use(storage := Storage(transfer=Transfer(timeout=0.1)))
    assert [record.getMessage().partition("a.tar")[2] for record in caplog.records] == [
        ": the file system does not answer"
    ]
    storage.close()


@pytest.mark.parametrize("call", ["pread", "open", "stat"])
@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE])
def test_a_passing_error_is_ridden_out(use, call, number, before):
    before(call, failing(number, 1))
    with Storage() as storage:
        assert use(storage) == DATA[:9]


@pytest.mark.parametrize(("number", "times"), [(errno.EIO, 3), (errno.EACCES, 1)])
def test_a_lasting_error_raises(shard, before, number, times):
    before("pread", failing(number, times))
    with pytest.raises(DataError, match=rf"a\.tar can't be read: {os.strerror(number)}"):
        read(Storage(transfer=Transfer(retries=2)), shard)


@pytest.fixture
def tree(tmp_path):
    for name in ["a.tar", "x/b.tar", "x/.c.tar", "x/y/d.tar", "x/y/e.txt", ".z/f.tar", "w/g.tar"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "link").symlink_to("x")
    (tmp_path / "dangling.tar").symlink_to("gone")
    return tmp_path


@pytest.mark.parametrize(
    "pattern",
    ["*", "*.tar", "*/*.tar", "**/*.tar", "*/", "x/.*", "?/b.tar", "[wx]/*", "x/**/y/*", "no/*"],
)
def test_a_pattern_matches_what_pythons_glob_does(tree, monkeypatch, pattern):
    monkeypatch.chdir(tree)
    for whole in (pattern, f"./{pattern}", f"{tree}/{pattern}"):
        assert Storage().glob(whole) == sorted(glob.glob(whole, recursive=True))
    assert Storage().glob("w/**") == ["w/g.tar"]


@pytest.mark.parametrize(("call", "pattern"), [("listdir", "[wx]/*.tar"), ("lstat", "*/g.tar")])
def test_a_folder_that_fails_is_not_taken_for_empty(tree, before, call, pattern):
    fail, pattern = failing(errno.EIO, 4), f"{tree}/{pattern}"
    before(call, lambda path: "w" in os.path.relpath(path, tree) and fail(path))
    storage = Storage(transfer=Transfer(retries=2))
    with pytest.raises(DataError, match=os.strerror(errno.EIO)):
        storage.glob(pattern)
    assert f"{tree}/w/g.tar" in storage.glob(pattern)


def test_a_forbidden_folder_is_not_taken_for_empty_unless_it_is_lost_and_found(tree, before):
    (tree / "lost+found").mkdir()
    forbidden = f"{tree}/w", f"{tree}/lost+found"
    before("listdir", lambda path: path in forbidden and failing(errno.EACCES, 1)(path))
    assert Storage().glob(f"{tree}/[lx]*/*.tar") == [f"{tree}/link/b.tar", f"{tree}/x/b.tar"]
    with pytest.raises(DataError, match=f"{tree}/w can't be read"):
        Storage().glob(f"{tree}/[wx]/*.tar")


def test_a_stale_handle_is_opened_again_but_not_on_another_file(shard, before):
    storage, opened = Storage(), []
    read(storage, shard)
    before("open", opened.append)
    before("pread", lambda _: opened or failing(errno.ESTALE, 1)(_))
    assert read(storage, shard) == DATA[:100]
    opened.clear()
    replace(shard, OTHER)
    with pytest.raises(FileChanged, match="has changed"):
        read(storage, shard)


def test_one_dead_file_does_not_hold_up_the_others(shard, tmp_path, before, hang):
    before("stat", lambda path: path.endswith("dead.tar") and hang(path))
    storage = Storage()
    storage.fetch(scattered(tmp_path / "dead.tar", 5))
    assert_delivers(storage, scattered(shard))


def test_a_read_that_waits_behind_a_dead_file_names_that_file(shard, tmp_path, before, hang):
    before("stat", hang)
    storage = Storage(transfer=Transfer(timeout=0.1, connections=1))
    pending = storage.fetch(scattered(tmp_path / "dead.tar", 1) + scattered(shard, 1))
    with pytest.raises(DataError, match=r"dead\.tar can't be read"):
        pending[1].result()


def test_the_timeout_is_for_each_item_of_a_scan(hang):
    storage = Storage(transfer=Transfer(timeout=0.3))
    assert len(storage.collect("a.tar", lambda: map(time.sleep, [0.01] * 50))) == 50
    with pytest.raises(DataError, match="does not answer"):
        storage.collect("a.tar", lambda: map(hang, "x"))


def test_a_failed_read_keeps_no_file_open(shard, before):
    before("pread", failing(errno.EACCES, 1))
    count = psutil.Process().num_fds()
    with pytest.raises(DataError) as kept:
        read(storage := Storage(), shard)
    assert kept.value and storage and psutil.Process().num_fds() <= count


def test_a_dead_mount_blocks_neither_a_forked_child_nor_close_nor_exit(shard):
    program = """
        import os, sys, threading, warnings
        from wdsloader.errors import DataError
        from wdsloader.storage import ByteRange, Storage
        warnings.simplefilter("ignore", DeprecationWarning)
        wanted = [ByteRange(sys.argv[1], 10 * i, 5, 10**6) for i in range(50)]
        def outcome(pending):
            try:
                return len(pending.result())
            except DataError as error:
                return str(error).rpartition(" ")[2]
        storage, pread, stuck = Storage(), os.pread, threading.Event()
        os.pread = lambda *_: (stuck.set(), threading.Event().wait())
        pending = storage.fetch(wanted)
        waiter = threading.Thread(target=lambda: print(outcome(pending[0])))
        waiter.start()
        stuck.wait()
        if (child := os.fork()) == 0:
            os.pread = pread
            print(outcome(pending[1]), sum(map(outcome, storage.fetch(wanted))))
            sys.exit()
        os.waitpid(child, 0)
        storage.close()
        waiter.join()
        kept = storage.fetch(wanted)
    """
    assert run_python(program, shard) == "cancelled 250\ncancelled\n"
