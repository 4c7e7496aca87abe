"""Arrays keep their values, and latents their shapes."""

import numpy as np
import pytest
import torch
from safetensors.torch import save

import wdsloader as wl
from tests.loader.test_fields import TRIPLE, one_batch, ones
from tests.paths import ROOT
from tests.samples import npy_bytes, triple, valid_keys, write_tar

FAULTS = ROOT / "tests/data/faults"


def with_arrays(*arrays):
    members = {}
    for n, array in enumerate(arrays):
        members |= triple(str(n)) | {f"{n}.ids.npy": npy_bytes(array)}
    return members


@pytest.mark.mostly_slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.uint8])
@pytest.mark.parametrize("types", [("i4", "i8"), ("u2", "i1"), ("i8", "f4"), ("u4", "?")])
def test_whole_numbers_keep_their_values_beside_other_types(tmp_path, dtype, types):
    members = with_arrays(np.array([50257, 3], types[0]), np.array([1], types[1]))
    batch = one_batch(tmp_path, members, 2, fields=TRIPLE | {"ids": "ids"}, dtype=dtype)
    assert batch["ids"].tolist() == [[50257, 3], [1, 0]]
    assert batch["ids"].is_floating_point() == ("f4" in types)
    assert batch["ids_mask"].tolist() == [[True, True], [True, False]]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "values", [(1, 0.7), (True, 300), (torch.tensor(0.5).bfloat16(), 50257), (2**40 + 1, 0.5)]
)
def test_a_transforms_outputs_keep_their_values(tmp_path, values):
    def transform(sample):
        return sample | {"weight": torch.as_tensor(values[int(sample["key"])])}

    batch = one_batch(tmp_path, triple("0") | triple("1"), 2, transform=transform)
    assert batch["weight"].tolist() == [torch.as_tensor(value).item() for value in values]


def test_a_field_has_its_own_dtype(tmp_path):
    fields = TRIPLE | {
        "ids": wl.Field("ids", dtype=torch.float32),
        "whole": wl.Field("ids", dtype="int16"),
        "target": wl.Field("tgt", dtype=torch.uint8),
    }
    members = with_arrays(np.array([1001.0, -3], "f8"))
    batch = one_batch(tmp_path, members, 1, fields=fields, dtype=torch.bfloat16)
    dtypes = [batch[name].dtype for name in ("source", "target", "ids", "whole")]
    assert dtypes == [torch.bfloat16, torch.uint8, torch.float32, torch.int16]
    assert batch["ids"].tolist() == batch["whole"].tolist() == [[1001, -3]]
    assert batch["target"].equal(one_batch(tmp_path, members, 1, dtype=torch.uint8)["target"])
    with pytest.raises(ValueError, match="text, which takes no dtype"):
        one_batch(tmp_path, members, 1, fields=TRIPLE | {"prompt": wl.Field("txt", dtype="int8")})


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("value", "field", "loaders"),
    [(-7e4, None, "float16"), (0.5, "int32", "float32"), (300, "uint8", "float32"),
     (-1, "uint8", "float32"), (50257, "bfloat16", "float32")],
)  # fmt: skip
def test_a_cast_that_would_change_values_is_reported(tmp_path, caplog, value, field, loaders):
    fields = TRIPLE | {"ids": wl.Field("ids", dtype=field)}
    members = with_arrays(np.array([1, value])[:1], np.array([1, value]))
    batch = one_batch(tmp_path, members, 2, fields=fields, dtype=loaders)
    assert batch["valid"].tolist() == [True, False]
    assert f"sample 1: ids does not fit {field or loaders}" in caplog.text


@pytest.mark.mostly_slow
@pytest.mark.parametrize("value", ["nan", "-nan", "inf", "-inf"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_a_latent_that_is_not_finite_is_reported(tmp_path, caplog, value, dtype):
    good = torch.randn(4, 6, 8).to(dtype)
    bad = good.clone()
    bad[3, 2, 1] = float(value)
    members = {f"{n}.tgt.safetensors": save({"z": z}) for n, z in enumerate([good, bad])}
    batch = one_batch(tmp_path, members, 2, fields={"target": "tgt"})
    assert batch["valid"].tolist() == [True, False]
    assert batch["target"].equal(good.float()[:, None].expand(2, -1, -1, -1, -1))
    assert "sample 1: target holds NaN or infinity" in caplog.text


def test_the_stored_nan_latent():
    loader = wl.Loader(FAULTS / "latent-nan/input", fields={"target": "tgt"}, batch_size=1)
    assert sorted(valid_keys(loader)) == ["a", "c"]


@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
def test_an_embedding_that_is_not_finite_is_reported(tmp_path, caplog, value):
    members = with_arrays(np.ones((2, 2), "f4"), np.array([[1, 1], [1, float(value)]], "f4"))
    batch = one_batch(tmp_path, members, 2, fields=TRIPLE | {"emb": "ids"})
    assert batch["valid"].tolist() == [True, False] and batch["emb"].isfinite().all()
    assert "sample 1: emb holds NaN or infinity" in caplog.text


def test_an_attention_bias_may_hold_minus_infinity(tmp_path, caplog):
    members = with_arrays(*[np.array([0, -np.inf], "f4")] * 2)
    batch = one_batch(tmp_path, members, 2, fields=TRIPLE | {"bias": "ids"}, dtype=torch.float16)
    assert batch["bias"].tolist() == [[0, -np.inf]] * 2
    assert not caplog.text


def test_each_latent_field_keeps_its_own_shape_and_its_padding_counts(tmp_path):
    members = {"0.src.npy": ones(4, 12, 8), "0.tgt.npy": ones(4, 21, 8, 12)}
    members |= {"1.src.npy": ones(4, 6, 8), "1.tgt.npy": ones(4, 21, 8, 12)}
    fields = {"source": "src", "target": "tgt"}
    loader = wl.Loader(write_tar(tmp_path / "a.tar", members), fields=fields, batch_size=2)
    (batch,) = loader
    assert batch["source"].shape == (2, 4, 1, 12, 8)
    assert batch["target"].shape == (2, 4, 21, 8, 12)
    assert batch["source"][:, :1].bool().equal(batch["source_mask"])
    assert loader.stats()["padding"] == pytest.approx(48 / (2 * 96 * 22))


@pytest.mark.parametrize("kind", [None, "latent", "reference"])
def test_a_pattern_reads_reference_latents(tmp_path, kind):
    members = {f"{n}.tgt.npy": ones(4, 6, 8) for n in range(3)}
    members |= {
        "1.ref2.npy": ones(4, 2, 3),
        "1.ref10.npy": ones(4, 5, 1),
        "2.ref.npy": ones(4, 1, 1),
    }
    fields = {"target": "tgt", "refs": wl.Field("ref*", kind=kind)}
    batch = one_batch(tmp_path, members, 3, fields=fields)
    assert batch["refs"].shape == (3, 2, 4, 1, 5, 3)
    assert batch["refs_mask"].sum((2, 3, 4, 5)).tolist() == [[0, 0], [6, 5], [1, 0]]
    assert batch["refs"][:, :, :1].bool().equal(batch["refs_mask"])
    assert [len(s["refs"]) for s in wl.read(tmp_path / "a.tar", fields=fields)] == [0, 2, 1]


def test_a_leading_axis_of_one_is_ambiguous(tmp_path, caplog):
    members = {"0.tgt.npy": ones(1, 16, 4, 4), "1.tgt.npy": ones(1, 1, 16, 4, 4)}
    batch = one_batch(tmp_path, members, 2, fields={"target": "tgt"})
    assert batch["valid"].tolist() == [False, True]
    assert "sample 0: target is ambiguous: (1, 16, 4, 4)" in caplog.text


def test_a_transform_that_writes_to_an_array_changes_only_its_copy(tmp_path):
    def transform(sample):
        return sample | {"ids": sample["ids"].add_(1)}

    fields = TRIPLE | {"ids": "ids", "same": "ids"}
    batch = one_batch(tmp_path, with_arrays(np.array([5])), 1, fields=fields, transform=transform)
    assert (batch["ids"].item(), batch["same"].item()) == (6, 5)


def test_the_stored_array_mask_is_flipped_with_its_picture():
    fields = {"target": "tgt", "region": "mask"}
    (batch,) = wl.Loader(FAULTS / "mask-npy/input", fields=fields, batch_size=1, flip=1.0)
    region = batch["region"][0, 0, 0]
    assert (region[20, 45], region[20, 18], region[1, 1]) == (1, 0, 0)


@pytest.mark.parametrize("moving", [False, True])
def test_an_array_mask_follows_the_crop_and_frames_of_its_clip(tmp_path, moving):
    region = np.zeros((9, 32, 48), bool)
    for frame in range(9):
        region[frame, 4:20, 10 + frame * moving : 30] = True
    members = triple("0", frames=9) | {"0.mask.npy": npy_bytes(region if moving else region[0])}
    options = {"resize": wl.Cover(32, 32), "frames": wl.Frames(5, pick="uniform"), "flip": 1.0}
    batch = one_batch(tmp_path, members, 1, fields=TRIPLE | {"region": "mask"}, **options)
    assert np.array_equal(batch["region"][0, 0], region[::2, :, 8:40][..., ::-1])


@pytest.mark.parametrize("shape", [(7, 32, 48), (48, 32)])
def test_an_array_mask_that_does_not_fit_is_reported(tmp_path, caplog, shape):
    members = triple("0", frames=9) | {"0.mask.npy": npy_bytes(np.ones(shape, bool))}
    members |= triple("1", frames=9) | {"1.mask.npy": npy_bytes(np.ones((32, 48), bool))}
    batch = one_batch(tmp_path, members, 2, fields=TRIPLE | {"region": "mask"})
    assert batch["valid"].tolist() == [False, True]
    assert "sample 0: region does not fit its" in caplog.text


@pytest.mark.mostly_slow
@pytest.mark.parametrize("moving", [{"flip": 0.5}, {"resize": wl.Cover(32, 32)}])
@pytest.mark.parametrize("shape", [(32, 48), (32, 48, 2), (2, 32, 48)])
def test_an_array_that_would_not_move_with_its_picture_is_refused(tmp_path, moving, shape):
    members = with_arrays(np.zeros(shape, "f4"))
    one_batch(tmp_path, members, 1, fields=TRIPLE | {"depth": "ids"})
    with pytest.raises(wl.DataError, match=r"depth has its picture's size.*kind=.mask."):
        wl.Loader(tmp_path / "a.tar", batch_size=1, fields=TRIPLE | {"depth": "ids"}, **moving)
    as_stored = TRIPLE | {"depth": wl.Field("ids", kind="array")}
    assert one_batch(tmp_path, members, 1, fields=as_stored, **moving)["depth"].shape[1:] == shape


@pytest.mark.parametrize(
    "ids", [[1, 50257], np.array([1, 50257], "u2"), torch.tensor([1, 50257]).to(torch.uint16)]
)
def test_ids_that_a_transform_puts_in_a_field_keep_their_values(tmp_path, ids):
    options = {"fields": TRIPLE | {"ids": "ids"}, "transform": lambda _: {"ids": ids}}
    batch = one_batch(tmp_path, with_arrays(np.arange(3)), 1, **options)
    assert batch["ids"].tolist() == [[1, 50257]]
