"""What the shapes of arrays tell of their fields: latents, batch axes and odd samples."""

import numpy as np
import pytest
import torch

import wdsloader as wl
from tests.loader.test_fields import one_batch, ones
from tests.samples import npy_bytes, valid_keys, write_tar

PATCH = {"token_size": (1, 2, 2)}


def samples(count, **shapes):
    return {f"{n}.{name}.npy": ones(*shape) for n in range(count) for name, shape in shapes.items()}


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
