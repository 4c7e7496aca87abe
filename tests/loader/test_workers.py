"""Under a DataLoader."""

import os

import pytest
import torch
from torch.utils.data import DataLoader

import wdsloader as wl
from tests.samples import assert_same_batches, drain, valid_keys

pytestmark = pytest.mark.slow


def make(folder, **options):
    policy = wl.Area(96, 96, crop="random")
    return wl.Loader(folder, resize=policy, flip=0.5, **{"batch_size": 3, **options})


@pytest.mark.parametrize(
    ("workers", "method"), [(0, None), (3, "fork"), (2, "spawn"), (1, "forkserver")]
)
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_give_the_same_batches_and_follow_the_parent(mixed, workers, method):
    direct, loader = make(mixed[0], dtype=torch.bfloat16), make(mixed[0], dtype=torch.bfloat16)
    first, second = list(direct), list(direct)
    options = {"multiprocessing_context": method, "persistent_workers": workers > 0}
    wrapped = DataLoader(loader, batch_size=None, num_workers=workers, **options)
    assert_same_batches(wrapped, first)
    loader.set_epoch(1)
    assert_same_batches(wrapped, second)
    times = {"wait_seconds": 0, "wait_share": None}
    assert loader.stats() | times == direct.stats() | times
    loader.load_state_dict({"state": first[2]["state"]})
    assert_same_batches(wrapped, first[3:])


@pytest.mark.parametrize(("workers", "persistent"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("mode", [{}, {"resampled": True, "batches_per_epoch": 3}])
def test_workers_go_on_to_the_next_epoch_by_themselves(images, workers, persistent, mode):
    direct, loader = make(images[0], **mode), make(images[0], **mode)
    options = {"num_workers": workers, "persistent_workers": persistent, "collate_fn": dict}
    wrapped, passes = DataLoader(loader, batch_size=None, **options), 0
    while loader.epoch < 3:
        torch.manual_seed(0)  # The workers of every pass then have the same seeds.
        assert_same_batches(wrapped, direct)
        passes += 1
    assert passes == 3
    assert_same_batches(loader, direct)
    assert_same_batches(wrapped, direct)


def test_a_pass_of_workers_that_is_broken_off_is_followed_by_the_next_epoch(images):
    direct, loader = make(images[0], batch_size=1), make(images[0], batch_size=1)
    wrapped = DataLoader(loader, batch_size=None, num_workers=2)
    first, second = list(direct), list(direct)
    next(iter(wrapped))
    assert_same_batches(wrapped, second)
    loader.load_state_dict({"state": first[2]["state"]})
    next(iter(wrapped))
    loader.set_epoch(0)
    assert_same_batches(wrapped, first[3:])


def test_workers_begin_where_the_trainers_own_pass_stands(images):
    expected, loader = list(make(images[0])), make(images[0])
    own = iter(loader)
    next(own)
    assert_same_batches(DataLoader(loader, batch_size=None, num_workers=2), expected[1:])


def test_the_parent_says_what_it_cannot_know(images):
    loader = make(images[0])
    assert sorted(valid_keys(DataLoader(loader, batch_size=None, num_workers=2))) == images[1]
    with pytest.raises(RuntimeError, match=r'batch\["state"\]'):
        loader.state_dict()
    loader.set_epoch(1)
    assert loader.state_dict()


def test_an_endless_stream_with_stages_refuses_a_second_pass_of_workers(images):
    loader = make(images[0], resampled=True, stages=[wl.Stage(5, batch_size=2)])
    wrapped = DataLoader(loader, batch_size=None, num_workers=1)
    state = {"state": next(iter(wrapped))["state"]}
    with pytest.raises(RuntimeError, match="stages would begin late"):
        drain(wrapped)
    loader.load_state_dict(state)
    assert [len(next(batches)["key"]) for batches in [iter(wrapped)] * 5] == [3, 3, 3, 3, 2]


def test_workers_refuse_a_device(images):
    with pytest.raises(ValueError, match="device"):
        drain(DataLoader(make(images[0], device="cpu"), batch_size=None, num_workers=1))


def shared_file(tensor):
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, stop = (int(address, 16) for address in line.split()[0].split("-"))
            if start <= tensor.data_ptr() < stop:
                return tuple(line.split()[4:6])


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs memfd")
def test_shared_memory_is_anonymous_and_reused_but_never_while_it_is_held(images):
    options = {
        "resize": wl.Cover(96, 96),
        "batch_size": 2,
        "resampled": True,
        "batches_per_epoch": 80,
    }
    expected, files, kept = list(wl.Loader(images[0], **options)), set(), {}
    wrapped = DataLoader(wl.Loader(images[0], threads=1, **options), batch_size=None, num_workers=1)
    for step, batch in enumerate(wrapped):
        assert_same_batches([batch], [expected[step]])
        files.add(shared_file(batch["source"]))
        if step % 20 == 0:
            kept[step] = batch["source"][1]
    assert {name for _, name in files} == {"/memfd:wdsloader"}
    assert len(files) < 30
    assert all(torch.equal(view, expected[step]["source"][1]) for step, view in kept.items())


def first_frames(batch):
    return {"image": batch["source"][:, :, 0], "target": batch["target"]}


def test_a_collate_function_in_the_worker_sees_ordinary_tensors(images):
    wrapped = DataLoader(make(images[0]), batch_size=None, num_workers=2, collate_fn=first_frames)
    assert_same_batches(wrapped, map(first_frames, make(images[0])))
