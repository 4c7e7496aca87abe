import collections
import copy
import itertools
import json
import logging
import subprocess
import sys

import numpy as np
import pytest
import torch
import webdataset as wds

import wdsloader as wl
from tests.paths import ROOT
from tests.samples import triple, write_tar

SETS = {"SEEDEdit": {"part1": (9, 7), "part2": (8,)}, "ImgEdit": {"add": (10, 6)}}
PROMPTS = {
    f"edit {name}-{shard}-{n}"
    for rows in SETS.values()
    for name, counts in rows.items()
    for shard, count in enumerate(counts)
    for n in range(count)
}


def write_data(folder, apart=False):
    for manifest, rows in SETS.items():
        for name, counts in rows.items():
            for shard, count in enumerate(counts):
                keys = [f"{name}-{shard}-{n}" for n in range(count)]
                members = [item for n, k in enumerate(keys) for item in triple(k, seed=n).items()]
                place = folder / manifest if apart else folder
                write_tar(place / f"wds_{name}_{shard:04d}.tar", members)
        lines = (f"{name}\t{sum(counts)}\t{len(counts)}\n" for name, counts in rows.items())
        (folder / f"{manifest}.txt").write_text("".join(lines))
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("varedit"))


def dataset(data, **options):
    options.setdefault("seed", 0)
    return wl.WDSEditDataset(data_path=data, buffersize=10_000, pn="0.06M", batch_size=4, **options)


def prompts(batches, steps):
    return [prompt for _, _, texts in itertools.islice(batches, steps) for prompt in texts]


@pytest.fixture(scope="module")
def passes(data):
    """The first ten batches of the first four passes."""
    stream = dataset(data)
    return [prompts(stream, 10) for _ in range(4)]


def test_batches_are_the_loaders_pixels_as_4d(data):
    stream = dataset(str(data))
    assert len(stream) == 40
    expected = {
        prompt: (batch["source"][place, :, 0], batch["target"][place, :, 0])
        for batch in wl.Loader(data, resize=wl.Cover(256, 256), batch_size=8)
        for place, prompt in enumerate(batch["prompt"])
    }
    for sources, targets, texts in itertools.islice(stream, 10):
        assert type(texts) is list
        for pictures, role in ((sources, 0), (targets, 1)):
            assert (pictures.shape, pictures.dtype) == ((4, 3, 256, 256), torch.float32)
            assert pictures.is_contiguous()
            assert torch.equal(pictures, torch.stack([expected[text][role] for text in texts]))


def test_each_pass_covers_the_data_in_a_new_order(passes):
    assert len(set(map(tuple, passes))) == 4
    assert all(set(one) == PROMPTS for one in passes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "persistent", "context"),
    [(0, False, None), *((2, p, c) for p in (False, True) for c in ("fork", "spawn"))],
)
def test_as_the_trainer_calls_it(data, passes, workers, persistent, context):
    stream = dataset(data)
    loader = wds.WebLoader(
        dataset=stream,
        batch_size=None,
        num_workers=workers,
        pin_memory=torch.cuda.is_available(),
        persistent_workers=persistent,
        multiprocessing_context=context,
    )
    # The second pass is broken off before one of the workers has been heard from.
    for expected, steps in zip(passes, (len(stream) // 4, 1, 10), strict=False):
        assert prompts(iter(loader), steps) == expected[: 4 * steps]
    assert stream.stats()["samples"] >= 84


@pytest.mark.slow
def test_the_number_of_workers_may_change(data, passes):
    stream = dataset(data)
    for expected, workers in zip(passes, (0, 2, 1, 0), strict=True):
        loader = wds.WebLoader(stream, batch_size=None, num_workers=workers)
        assert prompts(loader, 3) == expected[:12]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_one_iterator_for_ever(data, workers):
    batches = iter(wds.WebLoader(dataset(data), batch_size=None, num_workers=workers))
    epochs = [prompts(batches, 10) for _ in range(5)]
    assert len(set(map(tuple, epochs))) == 5
    seen = collections.Counter(itertools.chain(*epochs))
    assert seen.keys() == PROMPTS
    assert set(seen.values()) <= {4, 5, 6}


@pytest.mark.slow
def test_kept_batches_are_not_overwritten_in_reused_memory(data):
    expected = list(itertools.islice(dataset(data), 16))
    loader = wds.WebLoader(dataset(data), batch_size=None, num_workers=2)
    kept = [batch for number, batch in zip(range(16), loader, strict=False) if number % 3 == 0]
    for found, wanted in zip(kept, expected[::3], strict=True):
        assert torch.equal(found[0], wanted[0])
        assert torch.equal(found[1], wanted[1])
        # torch's own transport would have made it a shared tensor.
        assert sys.platform != "linux" or not found[0].is_shared()


@pytest.mark.slow
def test_a_restart_can_go_on_with_a_later_pass(data, passes):
    stream = dataset(data)
    stream.set_epoch(2)
    twin = copy.deepcopy(stream)
    for own in (stream, twin):
        loader = wds.WebLoader(own, batch_size=None, num_workers=2)
        assert [prompts(loader, 10), prompts(loader, 10)] == passes[2:]
    assert prompts(dataset(data, seed=1), 10) != passes[0]


@pytest.mark.slow
@pytest.mark.mostly_slow
@pytest.mark.parametrize("world_size", [1, 2])
def test_a_restarted_job_begins_with_other_batches(data, world_size):
    def job():
        ranks = [{"rank": rank, "world_size": world_size} for rank in range(world_size)]
        streams = [wl.WDSEditDataset(data, 0, "0.06M", 4, **place) for place in ranks]
        return [prompt for stream in streams for prompt in prompts(stream, 10 // world_size)]

    first, second = job(), job()
    assert first != second
    assert sorted(first) == sorted(second) == sorted(PROMPTS)


TRAINER = """
import itertools, json, sys
import torch.distributed as dist, webdataset as wds, wdsloader as wl
data, store, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
dist.init_process_group("gloo", init_method="file://" + store, rank=rank, world_size=2)
dataset = wl.WDSEditDataset(data, 100, "0.06M", 4)
loader = wds.WebLoader(dataset, batch_size=None, num_workers=2 * rank)
steps, epochs = len(dataset) // 8, []
for epoch in range(3):
    epochs.append([])
    for src, tgt, prompts in itertools.islice(iter(loader), steps):
        dist.barrier()
        epochs[-1] += prompts
dist.destroy_process_group()
print(json.dumps(epochs))
"""


@pytest.mark.slow
def test_two_ranks_divide_each_pass(data, tmp_path):
    command = [sys.executable, "-c", TRAINER, str(data), str(tmp_path / "store")]
    ranks = [subprocess.Popen([*command, r], stdout=subprocess.PIPE, cwd=ROOT) for r in "01"]
    try:
        outputs = [rank.communicate(timeout=240)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert len(set(map(tuple, first))) == 3
    for one, other in zip(first, second, strict=True):
        assert sorted(one + other) == sorted(PROMPTS)


def test_a_failed_sample_shows_a_real_one(tmp_path, caplog):
    members = triple("good", seed=1) | triple("bad1") | triple("bad2") | triple("bad3")
    for name in ("bad1", "bad2", "bad3"):
        members[f"{name}.tgt.png"] = members[f"{name}.tgt.png"][:200]
    write_tar(tmp_path / "wds_a_0000.tar", members)
    (tmp_path / "SEEDEdit.txt").write_text("a\t4\t1\n")
    (tmp_path / "ImgEdit.txt").write_text("")
    with caplog.at_level(logging.WARNING, "wdsloader"):
        batches = list(itertools.islice(wl.WDSEditDataset(tmp_path, 0, "0.06M", 2), 6))
    assert {text for _, _, texts in batches for text in texts} == {"edit good"}
    targets = torch.cat([target for _, target, _ in batches])
    assert np.ptp(targets[0].numpy()) > 1
    assert (targets == targets[0]).all()
    assert "sample bad2: target" in caplog.text


@pytest.mark.slow
def test_shards_elsewhere(tmp_path, data, passes):
    write_data(tmp_path, apart=True)
    seed, img = tmp_path / "SEEDEdit", tmp_path / "ImgEdit"
    for shards in (
        (f"{seed}/<FILE>", f"{img}/<FILE>"),
        {"ImgEdit.txt": img, "SEEDEdit": f"pipe:cat '{seed}/<FILE>'"},
        f"{data}/<FILE>",
        data,
    ):
        assert prompts(dataset(tmp_path, shards=shards), 10) == passes[0]
    with pytest.raises(wl.DataError, match=r"wds_part1_0000\.tar: the shard does not exist"):
        dataset(tmp_path)


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ("/data/<file>", "needs <FILE>"),
        ("pipe:cat x", "needs <FILE>"),
        (["/a/<FILE>"] * 3, "or two"),
        ({"SeedEdit": "/a/<FILE>"}, "the manifests are SEEDEdit and ImgEdit"),
    ],
)
def test_bad_locations(data, shards, message):
    with pytest.raises(ValueError, match=message):
        dataset(data, shards=shards)


def test_bad_manifests_and_sizes(tmp_path):
    with pytest.raises(ValueError, match=r"0\.06M, 0\.25M, 0\.60M, 1M, not '2M'"):
        wl.WDSEditDataset(tmp_path, 0, "2M", 4)
    (tmp_path / "SEEDEdit.txt").write_text("\n")
    with pytest.raises(wl.DataError, match=r"ImgEdit\.txt: the manifest does not exist"):
        dataset(tmp_path)
    (tmp_path / "ImgEdit.txt").write_text("")
    with pytest.raises(wl.DataError, match="neither"):
        dataset(tmp_path)
    (tmp_path / "ImgEdit.txt").write_text("a;b\t1\t1")
    with pytest.raises(wl.DataError, match="can't go into a pipe: command"):
        dataset(tmp_path, shards="pipe:cat <FILE>")
