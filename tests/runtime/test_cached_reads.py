"""The planning thread reads what is in the page cache, and no fault of a mount is lost by that."""

import errno
import itertools
import math
import os
import threading
import time

import numpy as np
import pytest

import shard_tools
import wdsloader as wl
from tests.samples import npy_bytes, valid_keys, write_tar
from wdsloader.storage.local import delays, direct_reads

SAMPLES, SHAPE = 64, (4, 32, 32)
OPTIONS = {"fields": {"target": "tgt"}, "batch_size": 4, "shuffle": False, "prefetch_bytes": 2**20}
PLANNER = "wdsloader-plan"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Each of its reads seems cached, and takes several steps."""
    arrays = (np.arange(math.prod(SHAPE), dtype="f4").reshape(SHAPE) + n for n in range(SAMPLES))
    write_tar(tmp_path / "a.tar", {f"{n}.tgt.npy": npy_bytes(a) for n, a in enumerate(arrays)})
    shard_tools.index(tmp_path, checksums=True, workers=1)
    monkeypatch.setattr(direct_reads, "_STEP_BYTES", 5000)
    monkeypatch.setattr(delays, "CACHED_SECONDS", 1e9)
    monkeypatch.setattr(delays, "SLOW_SECONDS", 1e9)
    return tmp_path


def before_each_read(monkeypatch, action):
    preadv = os.preadv
    monkeypatch.setattr(
        os, "preadv", lambda *given: action(threading.current_thread().name) or preadv(*given)
    )


def assert_all_arrived(batches):
    assert valid_keys(batches) == list(map(str, range(SAMPLES)))
    values = np.concatenate([batch["target"].flatten(1) for batch in batches])
    assert (values == np.arange(SAMPLES)[:, None] + np.arange(math.prod(SHAPE))).all()


def test_they_arrive_whole_through_passing_errors(folder, monkeypatch):
    reads = itertools.count(1)

    def fail_now_and_then(thread):
        if thread == PLANNER and next(reads) % 7 == 0:
            raise OSError(errno.EIO, "Input/output error")

    before_each_read(monkeypatch, fail_now_and_then)
    assert_all_arrived(list(wl.Loader(folder, on_error="raise", **OPTIONS)))
    assert next(reads) > 14


def test_a_read_that_comes_back_empty_once_is_not_taken_for_damage(folder, monkeypatch):
    reads, preadv = itertools.count(1), os.preadv

    def skip_a_second_step(*given):
        is_skipped = threading.current_thread().name == PLANNER and next(reads) == 2
        return 0 if is_skipped else preadv(*given)

    monkeypatch.setattr(os, "preadv", skip_a_second_step)
    assert_all_arrived(list(wl.Loader(folder, on_error="raise", **OPTIONS)))
    assert next(reads) > 2


def test_damage_in_an_early_step_is_found(folder, monkeypatch):
    threads, preadv = [], os.preadv

    def spoil_the_first(descriptor, buffers, offset):
        count = preadv(descriptor, buffers, offset)
        threads.append(threading.current_thread().name)
        if threads[-1] == PLANNER and threads.count(PLANNER) == 1:
            buffers[-1][-1] ^= 1
        return count

    monkeypatch.setattr(os, "preadv", spoil_the_first)
    with pytest.raises(wl.DataError, match="is damaged"):
        list(wl.Loader(folder, on_error="raise", **OPTIONS))


def test_a_mount_that_turns_slow_is_left_to_the_pool(folder, monkeypatch):
    threads = []

    def slow_down(thread):
        if thread == PLANNER or threads:
            monkeypatch.setattr(delays, "CACHED_SECONDS", 0.001)
            monkeypatch.setattr(delays, "SLOW_SECONDS", 0.001)
            threads.append(thread)
            time.sleep(0.002)

    before_each_read(monkeypatch, slow_down)
    assert_all_arrived(list(wl.Loader(folder, **OPTIONS)))
    assert 0 < threads.count(PLANNER) < len(threads) / 3


def test_a_slow_set_that_is_joined_to_a_cached_one_is_left_to_the_pool(folder, monkeypatch):
    text, slow_reads, preadv = folder / "text", [], os.preadv
    text.mkdir()
    write_tar(text / "a.tar", {f"{n}.t5.npy": npy_bytes(np.ones((2, 8))) for n in range(SAMPLES)})
    shard_tools.index(text, workers=1)

    def read(descriptor, *given):
        if os.path.samestat(os.fstat(descriptor), os.stat(text / "a.tar")):
            slow_reads.append(threading.current_thread().name)
            time.sleep(0.01)
        return preadv(descriptor, *given)

    monkeypatch.setattr(delays, "CACHED_SECONDS", 0.009)
    monkeypatch.setattr(delays, "SLOW_SECONDS", 0.009)
    monkeypatch.setattr(os, "preadv", read)
    options = OPTIONS | {"fields": {"target": "tgt", "emb": "t5"}}
    assert_all_arrived(list(wl.Loader(wl.Shards(folder, join=[text]), **options)))
    assert len(slow_reads) >= SAMPLES and PLANNER not in slow_reads


@pytest.mark.slow
def test_a_mount_that_hangs_under_the_planning_thread_times_out(folder, monkeypatch):
    alive, stuck, batches = threading.Event(), [], []

    def hang(thread):
        if thread == PLANNER and not alive.is_set():
            stuck.append(threading.current_thread())
            alive.wait()

    before_each_read(monkeypatch, hang)
    with wl.Loader(folder, transfer=wl.Transfer(timeout=0.2), **OPTIONS) as loader:
        try:
            with pytest.raises(wl.DataError, match=r"a\.tar.* does not answer"):
                batches.extend(loader)
            assert stuck[0].is_alive()
        finally:
            alive.set()
        batches.extend(loader)
    stuck[0].join()
    assert_all_arrived(batches)
