"""Forks, descriptors, native threads and the terminal."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import wdsloader as wl
from tests.samples import assert_same_batches, npy_bytes, triple, valid_keys, write_set, write_tar
from wdsloader.runtime import assembly, device, forking
from wdsloader.runtime.buffers import Block, BufferPool


def in_a_fork(work):
    """What `work` returns there, or None if it hangs."""
    context = multiprocessing.get_context("fork")
    theirs, ours = context.Pipe()
    child = context.Process(target=lambda: theirs.send(work()))
    child.start()
    try:
        return ours.recv() if ours.poll(30) else None
    finally:
        child.kill()
        child.join()


@pytest.mark.mostly_slow
@pytest.mark.parametrize("anew", [False, True])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_in_mid_epoch_goes_on_and_leaves_the_parent_alone(tmp_path, anew):
    write_set(tmp_path, (40, 40))
    expected = valid_keys(wl.Loader(tmp_path, batch_size=1))
    loader = wl.Loader(tmp_path, batch_size=1)
    stream = iter(loader)
    next(stream)
    assert in_a_fork(lambda: valid_keys(loader if anew else stream)) == expected[1:]
    assert valid_keys(stream) == expected[1:]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(("owner", "step"), [(assembly, "MemberBytes"), (assembly, "collate")])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_inherits_no_lock_that_a_task_held(tmp_path, monkeypatch, owner, step):
    write_set(tmp_path, (40, 40))
    lock, is_wanted, is_held = threading.Lock(), threading.Event(), threading.Event()
    plain = getattr(owner, step)

    def under_a_lock(*arguments):
        if is_wanted.is_set():
            with lock:
                is_held.set()
                time.sleep(0.05)
        return plain(*arguments)

    monkeypatch.setattr(owner, step, under_a_lock)
    with wl.Loader(tmp_path, batch_size=1, resampled=True, threads=2) as loader:
        stream = iter(loader)
        next(stream)
        is_wanted.set()
        while not is_held.is_set():
            next(stream)
        assert in_a_fork(lock.locked) is False


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_stuck_task_does_not_stop_a_fork(tmp_path, monkeypatch):
    monkeypatch.setattr(forking, "_WAIT_SECONDS", 0.1)
    write_set(tmp_path)
    expected = valid_keys(wl.Loader(tmp_path, batch_size=1))
    is_stuck, may_go_on = threading.Event(), threading.Event()

    def stick(sample):
        if sample["key"] == expected[1]:
            is_stuck.set()
            may_go_on.wait()
        return sample

    stream = iter(wl.Loader(tmp_path, batch_size=1, threads=2, transform=stick))
    next(stream)
    try:
        assert is_stuck.wait(30) and in_a_fork(os.getppid) == os.getpid()
    finally:
        may_go_on.set()
    assert valid_keys(stream) == expected[1:]


FORKING_TRANSFORM = """
import math, os, sys
from wdsloader import Loader
from wdsloader.runtime import forking
forking._WAIT_SECONDS = math.inf
def fork(sample):
    if not (child := os.fork()):
        os._exit(0)
    return sample | {"status": os.waitpid(child, 0)[1]}
loader = Loader(sys.argv[1], batch_size=1, threads=2, transform=fork)
print(*(int(batch["status"][0]) for batch in loader))
"""


@pytest.mark.slow
def test_transforms_that_fork_do_not_wait_for_each_other(tmp_path):
    """In a new process: the children would hang on a scaler that PyAV kept for another test."""
    write_set(tmp_path, (4,))
    command = [sys.executable, "-c", FORKING_TRANSFORM, tmp_path]
    assert subprocess.check_output(command, timeout=120).split() == [b"0"] * 4


def add_large(sample):
    return sample | {"large": torch.full((2**15,), 7.0), "listed": [torch.ones(2**15)]}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")
def test_kept_batches_of_a_worker_hold_no_descriptors(tmp_path):
    write_set(tmp_path)
    options = {"resize": wl.Cover(96, 96), "batch_size": 1, "transform": add_large}
    options |= {"resampled": True, "batches_per_epoch": 150}
    before = psutil.Process().num_fds()
    kept = list(DataLoader(wl.Loader(tmp_path, **options), batch_size=None, num_workers=1))
    assert psutil.Process().num_fds() - before < 20
    assert all(batch.pop("listed")[0][0].sum() == 2**15 for batch in kept)
    expected = list(wl.Loader(tmp_path, **options))
    assert_same_batches(kept, [{n: v for n, v in b.items() if n != "listed"} for b in expected])


TEAMS = """
import sys, psutil, torch, wdsloader as wl
torch.set_num_threads(8)
def teams(sample):
    torch.ones(2**21).sum()
    return sample | {"threads": psutil.Process().num_threads()}
list(wl.Loader(sys.argv[1], batch_size=1))
before = psutil.Process().num_threads()
loader = wl.Loader(sys.argv[1], batch_size=1, threads=4, transform=teams)
print(max(batch["threads"][0] for batch in loader) - before, torch.get_num_threads())
"""


@pytest.mark.slow
def test_decode_threads_start_no_openmp_teams(tmp_path):
    write_set(tmp_path)
    added, own = subprocess.check_output([sys.executable, "-c", TEAMS, tmp_path]).split()
    assert int(added) < 4 * 7 and int(own) == 8


def test_pinned_blocks_count_at_their_real_size(monkeypatch):
    monkeypatch.setattr(device.PinnedBlock, "_allocate", Block._allocate)
    pool = BufferPool(2**30, device.PinnedBlock)
    assert pool.cost([2**20 + 1, 100]) == 2**21 + 100
    pool.lease((2**20 + 1,), torch.zeros(1, dtype=torch.uint8).numpy().dtype)
    assert pool._total == 2**21


def test_latents_and_patches_are_uploaded_from_the_stages_own_blocks(tmp_path, monkeypatch):
    blocks, sent = [], []

    class Watched(Block):
        def _allocate(self):
            blocks.append(memory := super()._allocate())
            return memory

    class Stage(device.DeviceStage):
        def __init__(self, where):
            super().__init__(where)
            self.block = Watched

        def _send(self, tensor):
            sent.append((tensor.nbytes, tensor.data_ptr()))
            return super()._send(tensor)

    monkeypatch.setattr("wdsloader.runtime.feed.DeviceStage", Stage)
    large = npy_bytes(torch.ones(16, 64, 64).numpy())
    tar = write_tar(tmp_path / "a.tar", triple("0", (200, 200)) | {"0.z.npy": large})
    fields = {"source": "src", "latent": "z", "emb": "z"}
    list(wl.Loader(tar, fields=fields, patches="source", batch_size=1, device="meta"))
    pooled = {torch.frombuffer(memory, dtype=torch.uint8).data_ptr() for memory in blocks}
    large_ones = [address for size, address in sent if size >= 2**16]
    assert len(large_ones) == 4 and set(large_ones) <= pooled


@pytest.mark.gpu
def test_every_pass_uses_one_side_stream():
    first, second = (device.DeviceStage(torch.device("cuda")) for _ in range(2))
    assert first._stream == second._stream


def test_escape_codes_in_keys_do_not_reach_the_terminal(tmp_path, caplog):
    key = "a\x1b[2J\x9b\r\nb"
    tar = write_tar(tmp_path / "a.tar", triple(key) | {f"{key}.txt": b"\xff"} | triple("fine"))
    list(wl.Loader(tar, batch_size=2))
    with pytest.raises(wl.DataError) as raised:
        list(wl.Loader(tar, batch_size=2, on_error="raise"))
    for message in (caplog.messages[0], str(raised.value)):
        assert r"sample a\x1b[2J\x9b\r\nb: prompt" in message and message.isprintable()


def test_a_huge_prompt_that_an_index_calls_usable_is_not_read(tmp_path, monkeypatch, caplog):
    tar = write_tar(tmp_path / "a.tar", triple("0") | {"0.txt": "x" * 2**20} | triple("1"))
    monkeypatch.setattr("wdsloader.fields.kinds.text.Value.largest_member", 1000)
    loader = wl.Loader(tar, batch_size=2)
    assert valid_keys(loader) == [sample["key"] for sample in wl.read(tar)] == ["1"]
    assert loader.stats()["bytes_read"] < os.path.getsize(tar) - 2**20
    assert "prompt is too large" in caplog.text
