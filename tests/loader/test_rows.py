"""`wl.rows`."""

import numpy as np
import pytest
import torch

import wdsloader as wl
from tests.samples import MIXED_SHAPES, image_bytes, noise, npy_bytes, triple, write_tar

FIELDS = {"source": "src", "target": "tgt", "prompt": "txt", "emb": "emb", "refs": "ref*"}
FIELDS["region"] = wl.Field("mask", optional=True)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    members = {}
    for n, (frames, *size) in enumerate(MIXED_SHAPES):
        members |= triple(n, size, frames, n)
        members[f"{n}.emb.npy"] = npy_bytes(np.full((n + 1, 3), n, np.float32))
        for slot in range(n % 3):
            members[f"{n}.ref{slot}.png"] = image_bytes(noise(16 + 8 * slot, 8 * n, n))
        if n == 0:
            members["0.mask.png"] = image_bytes(np.eye(*size, dtype=np.uint8) * 255)
    return write_tar(tmp_path_factory.mktemp("rows") / "a.tar", members)


def by_key(data, pil=False, **options):
    options = {"batch_size": 3, "bucket": False} if "pack" not in options else options
    return {
        row["key"]: row
        for batch in wl.Loader(data, fields=FIELDS, **options)
        for row in wl.rows(batch, pil)
    }


@pytest.mark.parametrize("options", [{}, {"pack": True, "max_tokens": 64}])
def test_rows_have_no_padding_and_no_fillers(data, options):
    found = by_key(data, **options)
    assert sorted(found) == list("01234")
    for n, shape in enumerate(MIXED_SHAPES):
        row = found[str(n)]
        assert row["source"].shape == row["target"].shape == (3, *shape)
        assert row["size"].tolist() == list(shape) and row["flipped"] is False
        assert torch.equal(row["emb"], torch.full((n + 1, 3), float(n)))
        assert [ref.shape for ref in row["refs"]] == [
            (3, 1, 16 + 8 * s, 8 * n) for s in range(n % 3)
        ]
        assert (row["region"] is None) == (n > 0)
        assert row["prompt"] == f"edit {n}"
        assert not {"mask", "emb_mask", "valid", "state"} & row.keys()


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "pixels", [{}, {"dtype": "uint8"}, {"dtype": "float16", "normalize": ((0.4, 0.5, 0.6), 0.2)}]
)
def test_pillow_images_have_the_stored_levels(data, pixels):
    loader = wl.Loader(data, fields=FIELDS, batch_size=3, bucket=False, **pixels)
    found = {row["key"]: row for batch in loader for row in wl.rows(batch, pil=True)}
    assert np.array_equal(found["0"]["target"], noise(32, 48, 10_000))
    assert np.array_equal(found["0"]["region"], np.eye(32, 48) * 255)
    assert np.array_equal(found["2"]["refs"][1], noise(24, 16, 2))
    assert [frame.size for frame in found["1"]["target"]] == [(48, 32)] * 5
    assert isinstance(found["1"]["emb"], torch.Tensor)


def test_each_row_gets_its_own_patches(data):
    images = wl.Shards(data, where=[("frames", "==", 1)])
    (batch,) = wl.Loader(images, batch_size=3, bucket=False, patches=["source", "target"])
    rows = wl.rows(batch)
    assert [len(row["image_grid_thw"]) for row in rows] == [2, 2, 2]
    assert torch.equal(torch.cat([row["pixel_values"] for row in rows]), batch["pixel_values"])


def test_what_is_no_batch_is_refused():
    with pytest.raises(TypeError, match="whole batch"):
        wl.rows({"source": torch.zeros(1, 3, 1, 8, 8)})
