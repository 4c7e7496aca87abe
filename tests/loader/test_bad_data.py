"""Bad samples become reported fillers. Bad shards raise."""

import itertools
import os

import pytest
import torch
from torch.utils.data import DataLoader

import wdsloader as wl
from tests.samples import (
    assert_same_batches,
    drain,
    triple,
    valid_keys,
    write_set,
    write_tar,
)


def with_broken(tmp_path, count, broken):
    """The broken sources have sound headers, so only decoding finds them out."""
    members = {}
    for n in range(count):
        members |= triple(f"k{n}", (64 + 16 * (n % 2), 64), seed=n)
        if n in broken:
            members[f"k{n}.src.jpg"] = members[f"k{n}.src.jpg"][:-300]
    return write_tar(tmp_path / "bad.tar", members)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_failed_sample_is_a_reported_filler_that_shows_a_real_one(tmp_path, caplog, batch_size):
    tar = with_broken(tmp_path, 8, {2, 5})
    loader = wl.Loader(tar, resize=wl.Cover(32, 32), batch_size=batch_size)
    batches = list(loader)
    assert len(batches) == len(loader) == 8 // batch_size
    assert sorted(valid_keys(batches)) == ["k0", "k1", "k3", "k4", "k6", "k7"]
    rows = [
        {name: b[name][i] for name in ("source", "target", "prompt", "mask", "valid")}
        for b in batches
        for i in range(batch_size)
    ]
    real = {row["prompt"]: row for row in rows if row["valid"]}
    for filler in (row for row in rows if not row["valid"]):
        assert not filler["mask"].any()
        assert torch.equal(filler["source"], real[filler["prompt"]]["source"])
        assert torch.equal(filler["target"], real[filler["prompt"]]["target"])
    assert sorted(caplog.messages) == [
        f"skipped {tar}: sample {key}: source is truncated" for key in ("k2", "k5")
    ]
    assert loader.stats()["skips"] == {"source is truncated": 2}


@pytest.mark.slow
def test_fillers_keep_the_planned_shape_and_are_the_same_under_workers(tmp_path):
    tar = with_broken(tmp_path, 8, {0, 2, 4, 6, 7})
    planned = [batch["size"][0].tolist() for batch in wl.Loader(tar, batch_size=1).plan()]
    batches = list(wl.Loader(tar, batch_size=1))
    assert [list(batch["source"].shape[2:]) for batch in batches] == planned
    assert_same_batches(
        DataLoader(wl.Loader(tar, batch_size=1), batch_size=None, num_workers=2), batches
    )


@pytest.mark.mostly_slow
@pytest.mark.parametrize("workers", [0, 1])
def test_raising_names_shard_key_and_field(tmp_path, workers):
    loader = wl.Loader(with_broken(tmp_path, 4, {2}), batch_size=2, on_error="raise")
    with pytest.raises(wl.DataError, match=r"bad\.tar: sample k2: source is truncated"):
        drain(DataLoader(loader, batch_size=None, num_workers=workers))


def test_an_endless_stream_of_nothing_but_bad_samples_ends(tmp_path):
    with pytest.raises(wl.DataError, match=r"bad\.tar.*is truncated"):
        list(wl.Loader(with_broken(tmp_path, 3, {0, 1, 2}), batch_size=2, resampled=True))


def test_a_picture_that_the_policy_refuses_is_a_reported_filler(tmp_path, caplog):
    tar = write_tar(tmp_path / "a.tar", triple("fine") | triple("thin", (2, 900)))
    assert valid_keys(wl.Loader(tar, resize=wl.Area(32, 32), batch_size=1)) == ["fine"]
    assert "sample thin: source can't be resized" in caplog.text


def test_samples_that_the_index_rules_out_are_not_planned(tmp_path, caplog):
    tar = write_tar(
        tmp_path / "a.tar", triple("0") | triple("1") | {"1.tgt.png": b"<html>", "2.txt": "x"}
    )
    assert len(wl.Loader(tar, batch_size=1, max_errors=2)) == 1
    assert len(caplog.messages) == 2
    for strict in ({"on_error": "raise"}, {"max_errors": 1}):
        with pytest.raises(wl.DataError, match=r"a\.tar: sample"):
            wl.Loader(tar, batch_size=1, **strict)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("damage", ["remove", "cut", "replace"])
def test_a_shard_that_changes_during_a_run_raises(tmp_path, damage):
    write_set(tmp_path / "data", (40,))
    write_set(tmp_path / "other", (40,), prefix="x")
    shard = tmp_path / "data/shard-000.tar"
    stream = iter(wl.Loader(shard, batch_size=1, resampled=True, threads=1))
    next(stream)
    if damage == "remove":
        shard.unlink()
    elif damage == "cut":
        os.truncate(shard, 10_240)
    else:
        (tmp_path / "other/shard-000.tar").replace(shard)
    with pytest.raises(wl.DataError, match=r"shard-000\.tar"):
        list(itertools.islice(stream, 200))


def test_an_unforeseen_error_in_a_thread_names_its_sample(images, monkeypatch):
    monkeypatch.setattr(
        "wdsloader.fields.cpu_decoder.bind_image", lambda *args, **kwargs: lambda: 1 / 0
    )
    with pytest.raises(
        wl.DataError, match=r"\.tar: sample 0000: (source|target) .*ZeroDivisionError"
    ):
        list(wl.Loader(images[0], batch_size=2, shuffle=False, bucket=False))
