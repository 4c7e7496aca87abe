"""Arrays that are read straight into their batch arrive as decoded ones do."""

import gzip
import os
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save
from torch.utils.data import DataLoader

import shard_tools
import wdsloader as wl
from tests.samples import assert_same_batches, npy_bytes, write_tar
from tests.servers import HttpServer
from wdsloader.fields.kinds import array
from wdsloader.media.arrays import view_array
from wdsloader.storage.local.read_buffers import ReadBuffers

SHAPE = (4, 3, 96, 128)
FIELDS = {"source": "src", "target": "tgt"}
OPTIONS = {"fields": FIELDS, "batch_size": 2, "shuffle": False, "prefetch_bytes": 2**26}
PACKED = {"pack": True, "max_tokens": 10**6, "token_size": (1, 2, 2)}


def latent(seed, shape=SHAPE):
    return torch.randn(shape, generator=torch.Generator().manual_seed(int(seed))).half()


def pairs(count=4):
    members = {}
    for n in range(count):
        members[f"{n}.src.npy"] = npy_bytes(latent(n).numpy())
        members[f"{n}.txt"] = "between them"
        members[f"{n}.tgt.safetensors"] = save({"z": latent(100 + n)})
    return members


def assert_stored_values(batches, count=4):
    rows = [row for b in batches for row in zip(b["key"], b["source"], b["target"], strict=True)]
    assert sorted(int(key) for key, *_ in rows) == list(range(count))
    for key, source, target in rows:
        assert source.half().equal(latent(int(key)))
        assert target.half().equal(latent(100 + int(key)))


@pytest.fixture
def copies(monkeypatch):
    """Gets an entry for each array that is parsed, to be copied."""
    made = []
    monkeypatch.setattr(array, "view_array", lambda *both: made.append(1) or view_array(*both))
    return made


@pytest.mark.mostly_slow
@pytest.mark.parametrize("way", [{}, {"dtype": "float16"}, PACKED])
def test_they_are_not_copied_and_kept_batches_stay(tmp_path, copies, way):
    loader = wl.Loader(write_tar(tmp_path / "a.tar", pairs(24)), **OPTIONS | way)
    assert_stored_values(list(loader), 24)
    assert not copies
    assert loader.stats()["bytes_read"] < (tmp_path / "a.tar").stat().st_size


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("npy", lambda z: npy_bytes(np.asfortranarray(z.numpy()))),
        ("npy", lambda z: npy_bytes(z.numpy().astype(">f2"))),
        ("npy", lambda z: npy_bytes(z.numpy().astype("f4"))),
        ("npy", lambda z: npy_bytes(z.numpy()[None])),
        ("npy", lambda z: npy_bytes(z.numpy()) + bytes(2)),
        ("npy.gz", lambda z: gzip.compress(npy_bytes(z.numpy()), 0)),
        ("safetensors", lambda z: save({"z": z}, {"note": "long " * 50_000})),
    ],
)
def test_one_odd_file_among_them(tmp_path, name, data):
    members = [
        (f"1.src.{name}", data(latent(1))) if key == "1.src.npy" else (key, value)
        for key, value in pairs().items()
    ]
    assert_stored_values(wl.Loader(write_tar(tmp_path / "a.tar", members), **OPTIONS))


def untidy(count=9):
    members = {}
    for n in range(count):
        members[f"{n}.src.npy"] = npy_bytes(latent(n, (4, 1 + n % 2, 6 + n % 3, 8 - n % 4)).numpy())
        tensors = {"z": latent(n, (4, 2, 6, 8)).bfloat16(), "t5": latent(n, (1, 2 + n, 8))}
        members[f"{n}.all.safetensors"] = save(tensors)
        members[f"{n}.ids.npy"] = npy_bytes(np.arange(1 + n % 4))
        for r in range(n % 3):
            members[f"{n}.ref{r}.npy"] = npy_bytes(latent(r, (4, 3 + r, 2 + n % 2)).numpy())
    members["4.src.npy"] = npy_bytes(np.full((4, 2, 3), np.nan, "f2"))
    return members


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "way",
    [
        {},
        {"dtype": "bfloat16", "pad_to": (3, 9, 9)},
        {"dropout": [wl.Dropout(0.4, ["emb", "ids"]), wl.Dropout(0.4, ["source", "refs"])]},
        {"pack": True, "max_tokens": 200, "token_size": (1, 2, 2), "tokens": ["target", "emb"],
         "dropout": [wl.Dropout(0.5, "emb")], "batch_size": None},
    ],
)  # fmt: skip
def test_padding_dropout_and_packing_need_no_copy(tmp_path, copies, way):
    fields = {"source": "src", "target": "all.safetensors:z", "ids": "ids", "refs": "ref*"}
    fields["emb"] = wl.Field("all.safetensors:t5", null=torch.full((1, 3, 8), 0.1))
    options = {"fields": fields, "batch_size": 4} | way
    tar = write_tar(tmp_path / "a.tar", untidy())
    direct = list(wl.Loader(tar, **options))
    assert not copies
    decoded = list(wl.Loader(tar, transform=lambda sample: sample, **options))
    assert copies
    assert sum(int(batch["valid"].sum()) for batch in direct) >= 8
    for one, other in zip(direct, decoded, strict=True):
        words = [name for name in one if name in ("key", "shard", "dataset", "state")]
        words.append("field_info")
        assert [one.pop(name) for name in words] == [other.pop(name) for name in words]
        torch.testing.assert_close(one, other, rtol=0, atol=0)


def test_a_dropped_member_is_not_read(tmp_path):
    tar = write_tar(tmp_path / "a.tar", pairs())
    loader = wl.Loader(tar, dropout=wl.Dropout(1, "source"), **OPTIONS)
    assert not any(batch["source"].any() for batch in loader)
    assert loader.stats()["bytes_read"] < 0.51 * tar.stat().st_size


def test_two_fields_of_one_member_share_no_memory(tmp_path):
    fields = {"source": "src", "target": "src"}
    batch, _ = wl.Loader(
        write_tar(tmp_path / "a.tar", pairs()), **OPTIONS | {"fields": fields}, dtype="float16"
    )
    batch["source"].zero_()
    assert batch["target"].equal(torch.stack([latent(0), latent(1)]))


def test_nan_in_one_is_reported(tmp_path, caplog):
    bad = latent(0)
    bad[-1, -1, -1, -1] = torch.nan
    tar = write_tar(tmp_path / "a.tar", pairs() | {"0.src.npy": npy_bytes(bad.numpy())})
    batch, _ = wl.Loader(tar, dtype="float16", **OPTIONS)
    assert batch["valid"].tolist() == [False, True]
    assert batch["source"].equal(torch.stack([latent(1)] * 2))
    assert "sample 0: source holds NaN" in caplog.text


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "way",
    [
        {"dropout": [wl.Dropout(0.3, "source")]},
        {"pad_to": (4, 100, 128)},
        {"batch_size": 4, "bucket": False},
        {"fields": {"target": "tgt", "refs": "ref*"}},
    ],
)
def test_a_server_gives_the_same_batches(tmp_path, way):
    members = pairs(7) | {"6.src.npy": npy_bytes(latent(6, (4, 3, 90, 128)).numpy())}
    members |= {f"{n}.ref{r}.npy": members[f"{r}.src.npy"] for n in range(5) for r in range(2)}
    write_tar(tmp_path / "a.tar", sorted(members.items()))
    shard_tools.index(tmp_path, fields=FIELDS, workers=1)

    def batches(place):
        with wl.Loader(wl.Shards(place, name="a"), **OPTIONS | way) as loader:
            return [batch | {"shard": None, "dropped": None} for batch in loader]

    with HttpServer(tmp_path) as server:
        assert_same_batches(batches(tmp_path), batches(server.url))


def test_a_mount_that_gives_little_at_a_time(tmp_path, monkeypatch, copies):
    tar, preadv = write_tar(tmp_path / "a.tar", pairs()), os.preadv

    def short(descriptor, buffers, offset):
        first = next(buffer for buffer in buffers if len(buffer))
        return preadv(descriptor, [first[:70_001]], offset)

    monkeypatch.setattr(os, "preadv", short)
    assert_stored_values(wl.Loader(tar, **OPTIONS))
    assert not copies


@pytest.mark.slow
def test_through_workers(tmp_path):
    loader = wl.Loader(write_tar(tmp_path / "a.tar", pairs(24)), dtype="float16", **OPTIONS)
    assert_stored_values(list(DataLoader(loader, batch_size=None, num_workers=2)), 24)


@pytest.mark.parametrize("suffix", ["npy", "safetensors"])
def test_an_array_keeps_the_buffer_that_it_was_read_into(tmp_path, suffix):
    stored = [
        npy_bytes(z.numpy()) if suffix == "npy" else save({"z": z}) for z in map(latent, "01")
    ]
    (tmp_path / "file").write_bytes(b"".join(stored))
    buffers, size = ReadBuffers(), len(stored[0])
    with open(tmp_path / "file", "rb") as file:
        arrays = []
        for start in (0, size):
            buffer = buffers.take(size)
            os.preadv(file.fileno(), [buffer], start)
            arrays.append(view_array(buffer, suffix)[0])
            del buffer
    for n, found in enumerate(arrays):
        assert np.array_equal(found, latent(n))


@pytest.mark.slow
def test_rows_that_wait_to_be_copied_are_not_overwritten_by_later_reads(tmp_path):
    members = {f"{n}.tgt.npy": npy_bytes(np.asfortranarray(latent(n))) for n in range(100)}
    options = {"fields": {"target": "tgt"}, "batch_size": 4}
    for batch in wl.Loader(write_tar(tmp_path / "a.tar", members), **options):
        assert batch["target"].half().equal(torch.stack([latent(key) for key in batch["key"]]))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("budget", [2**26, 2**28])
def test_a_workers_reads_ahead_stay_well_within_256_descriptors(tmp_path, budget):
    options = OPTIONS | {"batch_size": 1, "prefetch_bytes": budget, "threads": 1}
    loader = wl.Loader(write_tar(tmp_path / "a.tar", pairs(100)), dtype="float16", **options)
    batches = iter(DataLoader(loader, batch_size=None, num_workers=1))
    folder = f"/proc/{batches._workers[0].pid}/fd"
    counts = [len(os.listdir(folder)) for _ in batches]
    assert max(counts) - len(os.listdir("/proc/self/fd")) < 160


def test_a_member_that_is_needed_whole_and_as_an_array(tmp_path):
    members = pairs()
    fields = {"target": "tgt", "file": wl.Field("tgt", kind="bytes")}
    batch, _ = wl.Loader(write_tar(tmp_path / "a.tar", members), **OPTIONS | {"fields": fields})
    assert batch["file"] == [members["0.tgt.safetensors"], members["1.tgt.safetensors"]]
    assert batch["target"].half().equal(torch.stack([latent(100), latent(101)]))
