import collections

import numpy as np
import pytest
import torch

import wdsloader as wl
from tests.loader.test_fields import TRIPLE, one_batch, ones
from tests.samples import npy_bytes, triple, write_tar

CACHED = {"source": "src", "target": "tgt", "prompt": "txt", "t5": "t5", "pooled": "clip"}


def cached(count):
    own = {"src.npy": ones(4, 2, 2), "tgt.npy": ones(4, 2, 2), "txt": "x"}
    own |= {"t5.npy": ones(3, 8), "clip.npy": ones(8)}
    return {f"{n}.{suffix}": data for n in range(count) for suffix, data in own.items()}


def test_the_three_cases_of_instructpix2pix_exclude_each_other(tmp_path):
    cases = [wl.Dropout(0.1, "t5"), wl.Dropout(0.2, "source"), wl.Dropout(0.3, ["t5", "source"])]
    batch = one_batch(tmp_path, cached(1000), 1000, fields=CACHED, dropout=cases)
    dropped = batch["dropped"]
    counts = collections.Counter(zip(*(dropped[n].tolist() for n in ("t5", "source")), strict=True))
    shares = [counts[case] / 1000 for case in [(True, False), (False, True), (True, True)]]
    assert shares == pytest.approx([0.1, 0.2, 0.3], abs=0.04)
    for name, flags in dropped.items():
        assert batch[name].flatten(1).any(1).equal(~flags)
    assert batch["source_mask"].flatten(1).any(1).equal(~dropped["source"])
    # Attention over no token at all would give NaN.
    assert batch["t5_mask"].tolist() == [[True, not flag, not flag] for flag in dropped["t5"]]
    assert batch["target"].all() and batch["mask"].all()


def test_nulls_take_the_place_of_both_embeddings_and_the_text(tmp_path):
    fields = CACHED | {
        "t5": wl.Field("t5", null=torch.full((5, 8), 2.0, requires_grad=True)),
        "pooled": wl.Field("clip", null=np.full(8, 3.0)),
        "prompt": wl.Field("txt", null="<none>"),
    }
    dropout = [wl.Dropout(0.5, ["prompt", "t5", "pooled"])]
    batch = one_batch(tmp_path, cached(12), 12, fields=fields, dropout=dropout, dtype="bfloat16")
    flags = batch["dropped"]["t5"].tolist()
    assert 0 < sum(flags) < 12 and batch["t5"].dtype == torch.bfloat16
    assert batch["prompt"] == ["<none>" if flag else "x" for flag in flags]
    assert batch["t5"].sum((1, 2)).tolist() == [80 if flag else 24 for flag in flags]
    assert batch["t5_mask"].sum(1).tolist() == [5 if flag else 3 for flag in flags]
    assert batch["pooled"][:, 0].tolist() == [3 if flag else 1 for flag in flags]


@pytest.mark.parametrize("transform", [None, lambda sample: sample])
def test_a_dropped_picture_is_zeros_also_in_its_patches(tmp_path, transform):
    options = {"patches": "source", "transform": transform}
    plain = one_batch(tmp_path, triple("0"), 1, **options)
    batch = one_batch(tmp_path, triple("0"), 1, dropout=[wl.Dropout(1, "source")], **options)
    assert not batch["source"].any() and not batch["pixel_values"].any()
    assert batch["target"].equal(plain["target"]) and batch["mask"].all()
    assert "dropped" not in plain


@pytest.mark.parametrize(
    ("dropout", "message"),
    [
        ([wl.Dropout(0.6, "prompt")] * 2, "add up to 1.2"),
        ([wl.Dropout(0.1, "text")], "dropout names 'text'"),
        (0.1, "a list such as"),
    ],
)
def test_misuse(tmp_path, dropout, message):
    tar = write_tar(tmp_path / "a.tar", triple("0"))
    with pytest.raises((TypeError, ValueError), match=message):
        wl.Loader(tar, fields=TRIPLE, batch_size=1, dropout=dropout)


@pytest.mark.parametrize(
    ("suffix", "data", "kept", "null"), [("json", "7", 7, -1), ("bin", b"\0\xff", b"\0\xff", b"")]
)
def test_a_null_does_not_change_a_fields_kind(tmp_path, suffix, data, kept, null):
    members = cached(8) | {f"{n}.{suffix}": data for n in range(8)}
    fields = CACHED | {"label": wl.Field(suffix, null=null)}
    batch = one_batch(tmp_path, members, 8, fields=fields, dropout=[wl.Dropout(0.5, "label")])
    flags = batch["dropped"]["label"].tolist()
    assert 0 < sum(flags) < 8 and batch["label"] == [null if flag else kept for flag in flags]


@pytest.mark.parametrize(
    "null", [[5, 50257], np.array([5, 50257], "u2"), torch.tensor([[5, 50257]])]
)
def test_a_null_takes_the_form_of_what_is_stored(tmp_path, null):
    members = cached(2) | {f"{n}.ids.npy": npy_bytes(np.arange(3, dtype="i4")) for n in range(2)}
    fields = CACHED | {"ids": wl.Field("ids", null=null)}
    batch = one_batch(tmp_path, members, 2, fields=fields, dropout=[wl.Dropout(1, "ids")])
    assert batch["ids"].tolist() == [[5, 50257]] * 2 and batch["ids"].dtype == torch.int32


@pytest.mark.parametrize("null", [0, {"file": "empty.npy"}])
def test_an_arrays_null_must_be_an_array(tmp_path, null):
    with pytest.raises(TypeError, match="t5 is an array"):
        one_batch(tmp_path, cached(1), 1, fields=CACHED | {"t5": wl.Field("t5", null=null)})
