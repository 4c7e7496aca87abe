import numpy as np
import pytest
from PIL import Image

from tests.paths import GOLDEN
from wdsloader.geometry.geometry import Geometry
from wdsloader.media.output import Output
from wdsloader.media.resample import scaling as resample
from wdsloader.media.resample.render import render


@pytest.fixture(autouse=True, params=resample.BACKENDS)
def each_backend(request, monkeypatch):
    monkeypatch.setattr(resample, "backend", lambda: request.param)


def load(name):
    return np.asarray(Image.open(GOLDEN / f"inputs/{name}.png"))


def draw(picture, geometry, frame=None, flip=False, channels=3):
    pixels = np.full((channels, 1, *geometry.content), 7, np.uint8)
    render(picture, Output(pixels, geometry, frame or picture.shape[:2], flip=flip))
    return pixels[:, 0].transpose(1, 2, 0).astype(int)


def test_a_picture_of_another_size_is_resampled_once():
    picture, geometry = load("coffee_edited"), Geometry((256, 384), (0, 64), (256, 256), "lanczos")
    expected = np.asarray(Image.fromarray(picture).resize((384, 256), Image.LANCZOS))[:, 64:320]
    assert np.abs(draw(picture, geometry, (60, 90)) - expected).mean() <= 0.2


def test_a_turned_picture_of_another_size_keeps_its_detail_and_its_border():
    picture = np.random.default_rng(0).integers(0, 256, (40, 24, 3), np.uint8)
    geometry = Geometry((24, 56), (0, 0), (24, 56), rotated=True)
    drawn = draw(picture, geometry, frame=(20, 12))
    assert np.array_equal(drawn[:, 8:-8], np.rot90(picture))
    assert (drawn[:, :8] == 128).all() and (drawn[:, -8:] == 128).all()
    assert not draw(picture, geometry, frame=(20, 12), channels=1)[:, :8].any()


@pytest.mark.parametrize("filter", ["bilinear", "lanczos"])
@pytest.mark.parametrize("side", [23, 64, 150])
def test_rgba_is_resized_without_fringes(filter, side):
    rows, columns = np.indices((64, 64)) - 31.5
    inside = (rows**2 + columns**2 < 400)[..., None]
    disc = np.where(inside, (200, 30, 90, 255), (0, 255, 0, 0)).astype(np.uint8)
    drawn = draw(disc, Geometry((side, side), (0, 0), (side, side), filter), channels=4)
    alpha = Image.fromarray(disc[..., 3]).resize((side, side), Image.Resampling[filter.upper()])
    assert np.abs(drawn[..., 3] - np.asarray(alpha)).mean() < 0.5
    assert (drawn[drawn[..., 3] > 16, :3] == (200, 30, 90)).all()
    assert side != 64 or np.array_equal(drawn, disc)


def test_rotation_and_its_border():
    geometry = Geometry((72, 109), (0, 0), (72, 120), rotated=True)
    expected = np.load(GOLDEN / "fit_pad.npz")["astronaut_rotated_72x120"][:, :109].astype(float)
    error = np.abs(draw(load("astronaut"), geometry) - expected * 255)
    assert error.max() <= 1.5 and error.mean() <= 0.35


def test_fill():
    geometry = Geometry((35, 52), (-8, 0), (52, 52), fill=255)
    expected = np.load(GOLDEN / "square_pad.npz")["white"]
    assert np.array_equal(draw(load("rocket_tiny")[:, :52], geometry), expected)


def test_a_flipped_mask_has_mirrored_empty_margins():
    geometry = Geometry((3, 2), (0, -1), (3, 5), fill=255)
    mask = draw(np.full((3, 2, 3), 200, np.uint8), geometry, flip=True, channels=1)
    assert mask[:, :, 0].tolist() == [[0, 0, 200, 200, 0]] * 3
