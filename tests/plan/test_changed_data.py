"""Tools change a data set under a job that is running, or between a state and its resume."""

import shutil
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import shard_tools
import wdsloader as wl
from tests.samples import valid_keys
from wdsloader.plan import queue
from wdsloader.plan.state import read_state

TARGET = {"target": "tgt"}


def build(folder, numbers, **options):
    rows = [
        {"key": f"k{n}", "tgt": Image.new("RGB", (8 + n % 3 * 8, 8), n), "note": "old"}
        for n in numbers
    ]
    shard_tools.build(rows, folder, shard_samples=4, workers=1, **options)


def keys(numbers):
    return sorted(f"k{n}" for n in numbers)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    build(folder := tmp_path_factory.mktemp("original"), range(16))
    return folder


@pytest.fixture
def data(original, tmp_path, monkeypatch):
    """16 samples. A count stands for those that a state has delivered, as in a large set."""
    monkeypatch.setattr(queue, "_FEWEST_DONE", 1)
    return shutil.copytree(original, tmp_path / "data")


def make(data, state=None, **options):
    loader = wl.Loader(data, **{"fields": TARGET, "batch_size": 2, "threads": 1} | options)
    if state:
        loader.load_state_dict({"state": state})
    return loader


def begun(loader, batches=3):
    """The keys of its first batches, and the state after them."""
    first = list(islice(loader.plan(), batches))
    return valid_keys(first), first[-1]["state"]


def counted(data):
    """The same for a state that has a count for the first shard, as later rounds have."""
    first, state = begun(make(data, shuffle=False, bucket=False))
    loader = make(data)
    loader.load_state_dict({"state": state}, new_mix=True)
    second, state = begun(loader, 1)
    assert read_state(state).head.sets[0].progress.done
    return first + second, state


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_running_job_drops_a_removed_sample_from_its_next_epoch(data, workers):
    loader = DataLoader(
        make(data, batch_size=1),
        batch_size=None,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    assert sorted(valid_keys(loader)) == keys(range(16))
    # The first of them has been read ahead already.
    removed = (
        valid_keys(make(data, batch_size=1).plan())[:1] + valid_keys(loader.dataset.plan())[:2]
    )
    shard_tools.remove(data, sorted(set(removed)))
    assert sorted(valid_keys(loader)) == sorted(set(keys(range(16))) - set(removed))


def test_the_plan_and_the_batch_agree_on_a_removed_sample(data):
    running = make(data)
    shard_tools.remove(data, valid_keys(running.plan())[2:3])
    batches = list(running)
    running.set_epoch(0)
    for planned, batch in zip(running.plan(), batches, strict=True):
        assert planned["size"].equal(batch["size"]) and planned["valid"].equal(batch["valid"])
    assert len(valid_keys(batches)) == 15


@pytest.mark.mostly_slow
@pytest.mark.parametrize("cleans", [False, True])
def test_a_resume_goes_on_without_what_was_removed(data, cleans):
    first, state = counted(data)
    rest = sorted(set(keys(range(16))) - set(first))
    shard_tools.remove(data, [first[0], rest[0]], purge=cleans)
    if cleans:
        shard_tools.versions(data, clean=True, keep=1)
    assert sorted(valid_keys(make(data, state))) == rest[1:]


def test_a_filter_outlives_a_purge_and_new_values_but_not_their_version(data):
    shards = wl.Shards(data, where=[("note", "==", "old")])
    shard_tools.annotate(data, [{"key": key, "note": "new"} for key in keys(range(0, 16, 4))])
    first, state = counted(shards)
    shard_tools.remove(data, first[:1], purge=True)
    shard_tools.annotate(data, [{"key": key, "note": "old"} for key in keys(range(0, 16, 4))])
    assert sorted(first + valid_keys(make(shards, state).plan())) == keys(range(16))
    shard_tools.versions(data, clean=True, keep=1)
    with pytest.raises(ValueError, match="the version that its filter was applied to is gone"):
        make(shards, state)
    (loader := make(shards)).load_state_dict({"state": state}, new_mix=True)
    _, later = begun(loader, 1)
    assert not set(first) & set(valid_keys(make(shards, later).plan()))


def test_a_state_from_before_a_split_goes_on_without_held_out_rows(data):
    first, state = counted(data)
    shard_tools.annotate(data, [{"key": key, "split": "val"} for key in keys(range(6))])
    assert sorted(valid_keys(make(data, state))) == sorted(set(keys(range(6, 16))) - set(first))


def test_a_state_is_refused_on_samples_that_were_built_anew_in_another_order(data):
    _, state = begun(make(data))
    shutil.rmtree(data)
    build(data, [*range(1, 16), 0])
    with pytest.raises(ValueError, match="'data' is new, or its samples have changed"):
        make(data, state)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"max_tokens": 4}, {"resampled": True}])
def test_a_state_outlives_all_of_its_samples(data, options):
    _, state = begun(make(data, **options))
    build(data, range(16, 24), overwrite=True)
    resumed = make(data, state, **options)
    assert sorted(valid_keys(islice(resumed.plan(), 9))[:8]) == keys(range(16, 24))


@pytest.mark.slow
@pytest.mark.parametrize("is_joined", [False, True])
def test_a_recaption_loses_no_sample_and_keeps_the_budget(data, tmp_path, is_joined):
    def encode(batch):
        found = {"t5": [torch.ones(len(prompt), 4) for prompt in batch["prompt"]]}
        return found if is_joined else found | {"tgt": batch["target"]}

    def precompute():
        fields = {"prompt": "column:note"} | ({} if is_joined else TARGET)
        shard_tools.precompute(data, tmp_path / "text", encode, fields=fields, batch_size=4)

    shards = wl.Shards(data, join=[tmp_path / "text"]) if is_joined else tmp_path / "text"
    options = {"fields": TARGET | {"emb": "t5"}, "tokens": ["emb"], "max_tokens": 40}
    precompute()
    first, state = begun(make(shards, **options))
    shard_tools.annotate(data, [{"key": key, "note": "x" * 30} for key in keys(range(1, 16))])
    precompute()
    rest = list(make(shards, state, **options))
    assert sorted(first + valid_keys(rest)) == keys(range(16))
    assert max(batch["emb_mask"].numel() for batch in rest) == 30


@pytest.mark.slow
def test_restored_workers_of_an_endless_stream_get_appended_samples(data):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def wrapped():
        loader = make(data, resampled=True, batch_size=8)
        return stateful.StatefulDataLoader(loader, batch_size=None, num_workers=1)

    before = wrapped()
    batches = iter(before)
    first, state = valid_keys([next(batches)]), before.state_dict()
    build(data, range(16, 24), append=True)
    after = wrapped()
    after.load_state_dict(state)
    found = first + valid_keys(islice(after, 4))
    assert (sorted(found[:16]), sorted(found[16:])) == (keys(range(16)), keys(range(24)))


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, [1, 3]])
def test_variants_that_differ_in_shape_are_planned_as_they_come(data, tmp_path, weights):
    sizes = wl.OneOf([wl.Cover(8, 8), wl.Cover(16, 24)], weights=weights)
    shard_tools.precompute(
        data, tmp_path / "latents", lambda batch: {"tgt": batch["target"]},
        fields=TARGET, resize=sizes, variants=3, batch_size=1,
    )  # fmt: skip
    options = {"batch_size": None, "max_tokens": 24, "token_size": (1, 4, 4)}
    loader, sizes = make(tmp_path / "latents", **options), []
    for _ in range(3):
        planned, batches = list(loader.plan()), list(loader)
        assert [b["size"].tolist() for b in planned] == [b["size"].tolist() for b in batches]
        assert max(batch["mask"].numel() for batch in batches) <= 24 * 16
        assert sorted(valid_keys(batches)) == keys(range(16))
        sizes += [
            (k, *s) for b in batches for k, s in zip(b["key"], b["size"].tolist(), strict=True)
        ]
    assert len(set(sizes)) > 16
    first, state = begun(loader)
    rest = make(tmp_path / "latents", state, **options, rank=0, world_size=1, accumulate=2)
    assert sorted(first + valid_keys(rest)) == keys(range(16))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"fields": {"prompt": "txt"}},
        {"fields": {"emb": "emb"}, "tokens": ["emb"], "max_tokens": 12, "batch_size": None},
        {"fields": {"emb": "emb"}, "tokens": ["emb"], "max_tokens": 12, "pack": True},
    ],
)
def test_prompts_or_embeddings_alone_are_planned_and_resumed(tmp_path, options):
    rows = [
        {"key": f"k{n}", "prompt": "p", "emb": np.ones((1 + n % 5, 4), np.float32)}
        for n in range(16)
    ]
    shard_tools.build(rows, tmp_path, workers=1)
    first, state = begun(make(tmp_path, **options), 2)
    rest = [
        b for rank in range(3) for b in make(tmp_path, state, rank=rank, world_size=3, **options)
    ]
    assert sorted(first + valid_keys(rest)) == keys(range(16))
    assert all(0 < batch["loss_weight"] < 1 for batch in rest)
