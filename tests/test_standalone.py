"""A policy applied by itself, as at inference time."""

import numpy as np
import pytest
import torch
from PIL import Image

import wdsloader as wl
from tests.samples import image_bytes, noise, write_tar

PICTURE = noise(70, 45)
POLICY = wl.Cover(24, 16)


class TopHalf(wl.ResizePolicy):
    def geometry(self, height, width):
        return wl.Geometry(resized=(height, width), offset=(0, 0), size=(height // 2, width))


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "policy",
    [
        POLICY, wl.Area(32, 32), wl.SmallestSide(20, 20), wl.Stretch(9, 31), wl.Smart(), TopHalf(),
        wl.FitPad(40, 40, rotate_tall=True), wl.SquarePad(), wl.Template("infinity", "0.06M"),
    ],
    ids=lambda policy: type(policy).__name__,
)  # fmt: skip
def test_serving_agrees_with_training(tmp_path, policy):
    tar = write_tar(tmp_path / "a.tar", {"0.png": image_bytes(PICTURE)})
    (batch,) = wl.Loader(
        tar, fields={"target": "png"}, resize=policy, batch_size=1, dtype=torch.uint8
    )
    expected = batch["target"][0]
    assert np.array_equal(policy(Image.fromarray(PICTURE)), expected[:, 0].permute(1, 2, 0))
    assert np.array_equal(policy(PICTURE), expected[:, 0].permute(1, 2, 0))
    planar = torch.tensor(PICTURE).permute(2, 0, 1)
    assert torch.equal(policy(planar), expected[:, 0])
    assert torch.equal(policy(planar[:, None].expand(3, 2, -1, -1)), expected.expand(3, 2, -1, -1))


@pytest.mark.parametrize("low", [0, -1])
def test_floats_keep_their_range(low):
    def scaled(levels):
        return (levels / 255 * (1 - low) + low).astype(np.float32)

    np.testing.assert_allclose(POLICY(scaled(PICTURE)), scaled(POLICY(PICTURE)), atol=1e-6)
    with pytest.raises(ValueError, match="as uint8"):
        POLICY(PICTURE.astype(np.float32))


def test_grey_transparent_planar_and_very_low_pictures():
    assert np.array_equal(POLICY(PICTURE[..., 0]), POLICY(PICTURE)[..., 0])
    assert POLICY(Image.fromarray(PICTURE[..., 0])).mode == "RGB"
    clear = np.dstack([PICTURE, np.zeros_like(PICTURE[..., 0])])
    assert (POLICY(clear) == 255).all()
    assert np.array_equal(POLICY(Image.fromarray(clear)), POLICY(clear))
    assert np.array_equal(POLICY(PICTURE.transpose(2, 0, 1)), POLICY(PICTURE).transpose(2, 0, 1))
    assert np.array_equal(POLICY(PICTURE[:3]), POLICY(Image.fromarray(PICTURE[:3])))
    assert POLICY(np.zeros((3, 9, 3), np.uint8), layout="CHW").shape == (3, 24, 16)


def test_the_seed_decides_random_parts():
    policy = wl.Cover(16, 16, crop="random")
    assert np.array_equal(policy(PICTURE, seed=1), policy(PICTURE, seed=1))
    assert len({policy(PICTURE, seed=seed).tobytes() for seed in range(9)}) > 2
