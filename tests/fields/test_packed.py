"""Packed batches, and their tokens as one sequence."""

import pytest
import torch
from torch.utils.data import DataLoader

import wdsloader as wl
from tests.loader.test_device import FIELDS, tar  # noqa: F401
from tests.samples import npy_bytes, write_tar
from wdsloader.runtime.device import DeviceStage

LATENTS = {"source": wl.Field("src", optional=True), "target": "tgt", "refs": "ref*", "emb": "emb"}


@pytest.fixture
def latents(tmp_path):
    torch.manual_seed(0)
    members = {}
    for n in range(8):
        shapes = {"tgt": (3, 1 + n % 3, 4 + n, 6), "emb": (2 + n, 12)}
        shapes |= {"src": (3, 6, 5)} if n % 2 else {}
        shapes |= {f"ref{i}": (3, 2 + i, 4) for i in range(n % 3)}
        members |= {f"{n}.{s}.npy": npy_bytes(torch.randn(x).numpy()) for s, x in shapes.items()}
    members["5.tgt.npy"] = npy_bytes(torch.full((3, 4, 4), torch.nan).numpy())
    return write_tar(tmp_path / "a.tar", members)


def packed(data, **options):
    return wl.Loader(data, pack=True, **{"max_tokens": 10_000} | options)


def same(one, other):
    if isinstance(one, list):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, torch.Tensor):
        return one.dtype == other.dtype and one.cpu().equal(other.cpu())
    return one == other


def test_each_entry_is_what_the_sample_gives_alone(tar):  # noqa: F811
    options = {"fields": FIELDS, "resize": wl.Area(64, 64, crop="random"), "flip": 0.5}
    alone = {b["key"][0]: b for b in wl.Loader(tar, batch_size=1, **options)}
    (batch,) = packed(tar, tokens=["source", "target", "refs"], **options)
    assert sorted(batch["key"]) == sorted(alone)
    for row, key in enumerate(batch["key"]):
        one = alone[key]
        assert batch["mask"][row].any() == batch["valid"][row] == (key != "4")
        if key == "4":
            assert batch["tokens"][row] == 0
            continue
        for name in ("source", "target", "mask"):
            assert batch[name][row].equal(one[name][0]) and batch[name][row].is_contiguous()
        assert (batch["region"][row] is None) == (key != "0")
        assert len(batch["refs"][row]) == int(key) % 3
        for slot, picture in enumerate(batch["refs"][row]):
            assert picture.flatten().equal(
                one["refs"][0, slot].masked_select(one["refs_mask"][0, slot])
            )
        cells = 2 * wl.pool_mask(one["mask"]).sum() + wl.pool_mask(one["refs_mask"]).sum()
        assert batch["tokens"][row] == cells
    assert batch["cu_seqlens"].dtype == torch.int32
    assert batch["cu_seqlens"].tolist() == [0, *batch["tokens"].cumsum(0).tolist()]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("way", ["workers", "staged", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_workers_and_devices_give_the_same_lists(tar, monkeypatch, way):  # noqa: F811
    options = {"fields": FIELDS, "max_tokens": 700, "dtype": torch.bfloat16}
    expected = list(packed(tar, **options))
    if way == "staged":
        on_cpu = DeviceStage(torch.device("cpu"))
        monkeypatch.setattr("wdsloader.runtime.feed.DeviceStage", lambda _: on_cpu)
    loader = packed(tar, device={"staged": "meta", "cuda": "cuda"}.get(way), **options)
    found = list(DataLoader(loader, batch_size=None, num_workers=2) if way == "workers" else loader)
    assert len(found) == len(expected) > 1
    for one, other in zip(found, expected, strict=True):
        assert one.keys() == other.keys()
        assert [name for name in one if not same(one[name], other[name])] == []


@pytest.mark.parametrize("size", [(1, 2, 2), (2, 1, 2)])
def test_latents_become_a_sequence_and_come_back(latents, size):
    loader = packed(latents, fields=LATENTS, tokens=list(LATENTS), token_size=size)
    (batch,) = loader
    tokens = wl.Tokens(batch, list(LATENTS), size)
    assert tokens.cu_seqlens.equal(batch["cu_seqlens"])
    assert (type(tokens.max_seqlen), tokens.max_seqlen) == (int, batch["tokens"].max())
    assert tokens.row.bincount(minlength=8).equal(batch["tokens"])
    assert (loader.stats()["padding"], loader.stats()["tokens"]) == (0, len(tokens.values))
    stored = {sample["key"]: sample for sample in wl.read(latents, fields=LATENTS)}
    back = tokens.unpack(tokens.values)
    for row, key in enumerate(batch["key"]):
        for name in LATENTS:
            nothing = [] if name == "refs" else None
            assert same(back[name][row], stored[key][name] if key != "5" else nothing)


def test_a_token_knows_its_place(latents):
    (batch,) = packed(latents, fields=LATENTS, token_size=(1, 2, 2))
    tokens = wl.Tokens(batch, ["target", "refs"], (1, 1, 1))
    labels = (tokens.row, tokens.field, tokens.slot, tokens.position)
    for value, row, field, slot, place in zip(tokens.values, *labels, strict=True):
        latent = batch["refs"][row][slot] if field else batch["target"][row]
        assert value.equal(latent[:, *place.tolist()])
    with pytest.raises(ValueError, match=r"one number of channels, not \[3, 12\]"):
        wl.Tokens(batch, ["target", "emb"], (1, 1, 1))
    nothing = wl.Tokens(batch | {"valid": batch["valid"] & False}, "target", (1, 1, 1))
    assert nothing.values.shape == (0, 3) and nothing.unpack(nothing.values) == {
        "target": [None] * 8
    }


def test_a_field_that_no_row_has_gives_no_tokens(latents):
    batches = packed(latents, fields=LATENTS, token_size=(1, 2, 2), batch_size=1)
    found = {b["key"][0]: wl.Tokens(b, "refs", (1, 2, 2)) for b in batches}
    assert (found["0"].values.shape, found["1"].values.shape) == ((0, 12), (2, 12))
    assert found["0"].cu_seqlens.tolist() == [0, 0]
    assert found["0"].unpack(found["0"].values) == {"refs": [[]]}


def test_a_padded_batch_is_not_taken_for_tokens(latents):
    (batch,) = wl.Loader(latents, fields=LATENTS, batch_size=8)
    with pytest.raises(ValueError, match="pack=True"):
        wl.Tokens(batch, "target", (1, 2, 2))


def test_padding_in_stats_covers_the_named_fields(latents):
    options = {"fields": LATENTS, "tokens": list(LATENTS), "token_size": (1, 1, 1)}
    loader = wl.Loader(latents, batch_size=8, **options)
    (batch,) = loader
    masks = [batch[f"{name}_mask"][batch["valid"]] for name in LATENTS]
    assert sum(mask.flatten(1).sum(1) for mask in masks).equal(batch["tokens"][batch["valid"]])
    used = sum(mask.sum() for mask in masks) / sum(mask.numel() for mask in masks)
    assert loader.stats()["padding"] == pytest.approx(1 - used)
