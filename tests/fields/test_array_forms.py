"""What the shapes of arrays tell of their fields: latents, batch axes and odd samples."""

import numpy as np
import pytest
import torch

import wdsloader as wl
from tests.loader.test_fields import one_batch, ones
from tests.samples import image_bytes, noise, npy_bytes, valid_keys, write_tar

PATCH = {"token_size": (1, 2, 2)}


def samples(count, **shapes):
    return {f"{n}.{name}.npy": ones(*shape) for n in range(count) for name, shape in shapes.items()}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("shape", [(4, 1, 16, 16), (4, 16, 16), (9, 1, 16, 16), (4, 8, 32)])
def test_a_latent_under_another_name_is_a_latent(tmp_path, shape):
    fields = {"target": "tgt", "rejected": "bad"}
    members = samples(1, tgt=(4, 1, 16, 16), bad=shape)
    batch = one_batch(tmp_path, members, 1, fields=fields, tokens=list(fields), **PATCH)
    assert batch["tokens"].tolist() == [128]
    assert batch["rejected_mask"].shape == (1, 1, 1, *shape[-2:])


@pytest.mark.parametrize(
    "options",
    [{"fields": {"x": "other"}}, {"fields": {"target": "tgt", "x": "other"}, "tokens": ["x"]}],
)
def test_what_may_be_a_latent_needs_a_kind_where_it_counts(tmp_path, options):
    members = samples(1, tgt=(4, 16, 16), other=(3, 5, 7))
    with pytest.raises(wl.DataError, match=r"x is \(3, 5, 7\), which may be a latent"):
        one_batch(tmp_path, members, 1, **options, **PATCH)


def test_latents_of_different_shapes_need_a_target(tmp_path):
    members = samples(2, tgt=(4, 3, 4, 4), first=(4, 1, 4, 4), same=(4, 3, 4, 4))
    with pytest.raises(wl.DataError, match="no field is called target"):
        one_batch(tmp_path, members, 2, fields={"latents": "tgt", "image_latents": "first"})
    for fields in (
        {"latents": "tgt", "other": "same"},
        {"target": "tgt", "image_latents": "first"},
    ):
        batch = one_batch(tmp_path, members, 2, fields=fields)
        assert batch["mask"].sum() * batch["loss_weight"] == pytest.approx(1)
        assert batch["mask"].shape == (2, 1, 3, 4, 4)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("odd", [{"2.tgt.npy": ones(16, 4, 4)}, {"2.emb.npy": ones(3, 9)}])
def test_a_sample_of_another_encoder_is_left_out(tmp_path, caplog, rows, odd):
    tar = write_tar(tmp_path / "a.tar", samples(4, tgt=(4, 4, 4), emb=(3, 8)) | odd)
    batches = list(wl.Loader(tar, fields={"target": "tgt", "emb": "emb"}, batch_size=rows))
    assert sorted(valid_keys(batches)) == ["0", "1", "3"]
    assert {(b["target"].shape[1], b["emb"].shape[2]) for b in batches} == {(4, 8)}
    assert "is unlike that of other samples: it has" in caplog.text


def test_latents_of_two_encoders_are_refused(tmp_path):
    narrow, wide = samples(2, tgt=(4, 4, 4)), samples(4, tgt=(16, 4, 4))
    options = {"fields": {"target": "tgt"}, "batch_size": 2}
    with pytest.raises(wl.DataError, match=r"channels in 2 and .* channels in 2 of the 4"):
        wl.Loader(write_tar(tmp_path / "a.tar", wide | narrow), **options)
    sets = [write_tar(tmp_path / "x/a.tar", narrow), write_tar(tmp_path / "y/a.tar", wide)]
    with pytest.raises(wl.DataError, match=r"4 channels in .* and 16 channels in"):
        wl.Loader([wl.Shards(one) for one in sets], **options)
    loader = wl.Loader([wl.Shards(one) for one in sets], mix="step", **options)
    assert sorted(batch["target"].shape[1] for batch in loader) == [4, 16, 16]


def test_an_encoders_batch_axis_is_dropped(tmp_path):
    members = samples(2, tgt=(4, 2, 2))
    members |= {"0.emb.npy": ones(1, 5, 8), "0.ids.npy": npy_bytes(np.arange(3)[None])}
    members |= {"1.emb.npy": ones(7, 8), "1.ids.npy": npy_bytes(np.arange(2)[None])}
    fields = {"target": "tgt", "emb": "emb", "ids": "ids"}
    tar = write_tar(tmp_path / "a.tar", sorted(members.items()))
    options = {"tokens": list(fields), "shuffle": False, "bucket": False, **PATCH}
    loader = wl.Loader(tar, fields=fields, batch_size=2, **options)
    (planned,), (batch,) = loader.plan(), loader
    assert batch["emb"].shape == (2, 7, 8) and batch["emb_mask"].sum(1).tolist() == [5, 7]
    assert batch["ids"].tolist() == [[0, 1, 2], [0, 1, 0]]
    assert batch["tokens"].tolist() == planned["tokens"].tolist() == [9, 10]


def test_embeddings_load_alone(tmp_path):
    members = {f"{n}.emb.npy": ones(1 + n, 8) for n in range(6)}
    tar = write_tar(tmp_path / "a.tar", members)
    loader = wl.Loader(tar, fields={"emb": "emb"}, tokens="emb", max_tokens=8, pack=True)
    batches = list(loader)
    assert sorted(valid_keys(batches)) == list("012345")
    for batch in batches:
        assert batch["tokens"].sum() <= 8
        assert batch["tokens"].equal(torch.tensor([len(one) for one in batch["emb"]]))


def test_a_packed_row_takes_a_learned_token_in_place(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {f"{n}.emb.npy": ones(2 + n, 8) for n in range(2)})
    (batch,) = wl.Loader(tar, fields={"emb": "emb"}, tokens="emb", max_tokens=8, pack=True)
    learned, (first, second) = torch.zeros(8, requires_grad=True), batch["emb"]
    second[0] = learned
    second.sum().backward()
    assert learned.grad.eq(1).all() and first.eq(1).all() and not second[0].any()


def test_a_token_axis_after_a_batch_axis_is_not_taken_for_a_latent(tmp_path):
    members = samples(1, tgt=(4, 8, 8), emb=(1, 7, 32), region=(1, 8, 8))
    fields = {"target": "tgt", "text_latents": "emb"}
    with pytest.raises(wl.DataError, match=r"text_latents is \(1, 7, 32\), which may be a latent"):
        one_batch(tmp_path, members, 1, fields=fields, tokens=list(fields), **PATCH)
    fields = {"target": "tgt", "region_latent": "region"}
    batch = one_batch(tmp_path, members, 1, fields=fields, tokens=list(fields), **PATCH)
    assert batch["tokens"].tolist() == [32]


@pytest.mark.parametrize(
    ("null", "cause"),
    [
        (torch.full((1, 8), torch.nan), "holds NaN"),
        (torch.zeros(0, 8), "is empty"),
        (torch.zeros(1, 9), "is unlike that of other samples"),
    ],
)
def test_an_unusable_null_is_refused_at_the_start(tmp_path, null, cause):
    tar = write_tar(tmp_path / "a.tar", samples(2, emb=(3, 8)))
    fields, dropout = {"emb": wl.Field("emb", null=null)}, wl.Dropout(0.001, "emb")
    with pytest.raises(ValueError, match=f"the null of emb {cause}"):
        wl.Loader(tar, fields=fields, batch_size=2, dropout=dropout)


@pytest.mark.parametrize("transform", [None, dict])
def test_a_tokenisers_mask_keeps_a_true_token_when_dropped(tmp_path, transform):
    members = {"0.ids.npy": npy_bytes(np.arange(1, 4)), "0.attn.npy": npy_bytes(np.ones(3, "i8"))}
    fields = {"ids": "ids", "attention": "attn"}
    options = {"dropout": wl.Dropout(1, list(fields)), "transform": transform}
    batch = one_batch(tmp_path, members, 1, fields=fields, **options)
    assert batch["attention"].tolist() == [[1, 0, 0]] and batch["ids"].tolist() == [[0, 0, 0]]


def test_minus_infinity_throughout_is_no_attention_bias(tmp_path):
    members = {f"{n}.bias.npy": npy_bytes(np.float32([0, -np.inf])) for n in range(2)}
    members["2.bias.npy"] = npy_bytes(np.float32([-np.inf] * 2))
    batch = one_batch(tmp_path, members, 3, fields={"bias": "bias"})
    assert sorted(valid_keys([batch])) == ["0", "1"]


@pytest.mark.parametrize("shape", [(32, 48), (64, 96, 2), (2, 16, 24)])
def test_a_map_of_either_picture_is_not_left_behind_by_a_flip(tmp_path, shape):
    members = samples(3, depth=shape) | {"0.depth.npy": ones(*[side - 1 for side in shape])}
    for n in range(3):
        members[f"{n}.src.png"] = image_bytes(noise(32, 48))
        members[f"{n}.tgt.png"] = image_bytes(noise(64, 96))
    tar = write_tar(tmp_path / "a.tar", sorted(members.items()))
    fields = {"source": "src", "target": "tgt", "depth": "depth"}
    with pytest.raises(wl.DataError, match="depth has its picture's size"):
        wl.Loader(tar, fields=fields, batch_size=1, flip=0.5)


def test_a_transform_may_not_add_tokens(tmp_path):
    options = {"fields": {"emb": "emb"}, "tokens": "emb"}
    members = samples(1, emb=(5, 8))
    batch = one_batch(tmp_path, members, 1, transform=lambda s: {"emb": s["emb"][:2]}, **options)
    assert batch["tokens"].tolist() == [2]
    with pytest.raises(ValueError, match="transform made emb larger, from 5 to 250"):
        one_batch(tmp_path, members, 1, transform=lambda _: {"emb": torch.ones(250, 8)}, **options)
