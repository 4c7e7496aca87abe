"""Pairs whose pictures differ in size or shape."""

import numpy as np
import pytest
import torch
from PIL import Image

import wdsloader as wl
from tests.loader.test_fields import one_batch
from tests.samples import clip_bytes, image_bytes, noise, triple, valid_keys, write_tar


def speckles(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def scaled(picture, height, width, box=None):
    return np.asarray(Image.fromarray(picture).resize((width, height), Image.LANCZOS, box))


def paired(tmp_path, pictures, fit=None, resize=None, format="PNG", **fields):
    """The first frame of each field, as (H, W, C)."""
    members = {f"0.{name}.png": image_bytes(pixels, format) for name, pixels in pictures.items()}
    fields = {"source": "src", "target": wl.Field("tgt", fit=fit)} | fields
    options = {"fields": fields, "resize": resize, "dtype": torch.uint8, "on_error": "raise"}
    batch = one_batch(tmp_path, members, 1, **options)
    assert batch["mask"].all()
    return {name: batch[name][0, :, 0].permute(1, 2, 0).numpy().astype(int) for name in fields}


def test_a_target_that_is_larger_than_its_source_keeps_its_detail(tmp_path):
    sharp = speckles(64, 64)
    found = paired(tmp_path, {"src": scaled(sharp, 32, 32), "tgt": sharp}, resize=wl.Cover(64, 64))
    assert np.array_equal(found["target"], sharp)


def test_aspect_ratios_within_three_percent_need_no_fit(tmp_path):
    target = noise(100, 102)
    found = paired(tmp_path, {"src": noise(50, 50), "tgt": target}, resize=wl.Cover(40, 40))
    assert np.abs(found["target"] - scaled(target, 40, 40)).max() <= 1


def test_further_apart_they_do(tmp_path):
    message = r"target has another aspect ratio than source: 100x104 beside 50x50.*fit=.crop"
    with pytest.raises(wl.DataError, match=message):
        paired(tmp_path, {"src": noise(50, 50), "tgt": noise(100, 104)})


@pytest.mark.parametrize("owner", ["source", "target"])
def test_stretch_may_be_stated_on_either_of_the_pair(tmp_path, owner):
    target = noise(20, 90)
    fields = {"source": "src", "target": "tgt"}
    fields[owner] = wl.Field(fields[owner], fit="stretch")
    found = paired(
        tmp_path, {"src": noise(40, 40), "tgt": target}, None, wl.Cover(40, 40), **fields
    )
    assert np.abs(found["target"] - scaled(target, 40, 40)).max() <= 1


@pytest.mark.parametrize("wide", ["src", "tgt"])
@pytest.mark.parametrize("turned", [False, True])
def test_a_crop_or_an_outpainting_at_one_scale_gives_the_common_pixels(tmp_path, wide, turned):
    scene = speckles(32, 75)
    pictures = {"src": scene[:, 21:53], "tgt": scene[:, 21:53], wide: scene, "mid": scene[:, 21:53]}
    if turned:
        pictures = {name: pixels.swapaxes(0, 1) for name, pixels in pictures.items()}
    found = paired(tmp_path, pictures, "crop")
    assert np.array_equal(found["source"], pictures["mid"])
    assert np.array_equal(found["target"], pictures["mid"])


@pytest.mark.mostly_slow
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize(
    "resize",
    [None, wl.Area(48, 48, 8), wl.Cover(20, 24), wl.SquarePad(side=50), wl.FitPad(30, 46, True)],
)
def test_a_centre_crop_at_another_scale_lines_up_under_any_policy(tmp_path, format, resize):
    scene = noise(120, 160)
    target = scaled(scene, 180, 120, box=(40, 0, 120, 120))
    members = {"0.src.png": scene, "0.tgt.png": target}
    members = {name: image_bytes(pixels, format) for name, pixels in members.items()}
    fields = {"source": "src", "target": wl.Field("tgt", fit="crop")}
    batch = one_batch(tmp_path, members, 1, fields=fields, resize=resize, dtype=torch.uint8)
    assert (batch["source"].float() - batch["target"]).abs().mean() < 1.5
    assert batch["original_size"].tolist() == [[120, 80]]


@pytest.mark.parametrize("resize", [None, wl.Cover(24, 24)])
def test_clips_are_cropped_as_stills_are(tmp_path, resize):
    frames = [noise(32, 64, seed) for seed in range(3)]
    middles = [frame[:, 16:48] for frame in frames]
    members = {"0.src.mp4": clip_bytes(middles), "0.tgt.mp4": clip_bytes(frames)}
    fields = {"source": "src", "target": wl.Field("tgt", fit="crop")}
    batch = one_batch(tmp_path, members, 1, fields=fields, resize=resize, dtype=torch.uint8)
    assert (batch["source"].float() - batch["target"]).abs().mean() < 3


@pytest.mark.parametrize("columns", [slice(None), slice(16, 48)], ids=["source", "target"])
@pytest.mark.parametrize("step", [1, 2])
def test_a_mask_goes_with_the_picture_whose_shape_it_has(tmp_path, columns, step):
    scene = np.zeros((32, 64, 3), np.uint8)
    scene[8:20, 20:30] = 255
    pictures = {"src": scene, "tgt": scene[:, 16:48], "mask": scene[:, columns][::step, ::step]}
    found = paired(tmp_path, pictures, "crop", region="mask")
    assert np.array_equal(found["region"], scene[:, 16:48, :1])


def test_a_mask_of_a_shape_of_its_own_needs_a_fit(tmp_path):
    pictures = {"src": noise(32, 64), "tgt": noise(32, 64), "mask": np.zeros((8, 8), np.uint8)}
    with pytest.raises(wl.DataError, match="region has another aspect ratio"):
        paired(tmp_path / "a", pictures, region="mask")
    assert paired(tmp_path, pictures, region=wl.Field("mask", fit="stretch"))["region"].size == 2048


def test_only_aligned_fields_take_fit_and_sync(tmp_path):
    pictures = {"src": noise(8, 8), "tgt": noise(8, 8)}
    with pytest.raises(ValueError, match="takes no fit"):
        paired(tmp_path, pictures, ref=wl.Field("src", resize=wl.Cover(4, 4), fit="crop"))
    with pytest.raises(ValueError, match="sync must be one of frame, time"):
        wl.Field("tgt", sync="order")


def test_unfit_pairs_are_not_planned_and_count_towards_the_limit_at_the_start(tmp_path):
    members = {name: data for key in range(20) for name, data in triple(key).items()}
    unfit = {f"{key}.tgt.png": image_bytes(noise(32, 32)) for key in range(6)}
    tar = write_tar(tmp_path / "a.tar", members | unfit)
    with pytest.raises(wl.DataError, match=r'(?s)another aspect ratio.*fit="crop"'):
        wl.Loader(tar, batch_size=2)
    batches = list(wl.Loader(tar, batch_size=2, max_errors=6))
    assert len(batches) == 7 and sorted(map(int, valid_keys(batches))) == list(range(6, 20))


@pytest.mark.parametrize(("fit", "counts"), [("stretch", (1, 0)), ("crop", (0, 1))])
def test_stats_count_the_pairs_that_were_made_to_fit(tmp_path, fit, counts):
    members = {
        f"{n}.{side}.png": image_bytes(noise(40, 40)) for n in "01" for side in ("src", "tgt")
    }
    members["1.tgt.png"] = image_bytes(noise(40, 60))
    fields = {"source": "src", "target": wl.Field("tgt", fit=fit)}
    loader = wl.Loader(write_tar(tmp_path / "a.tar", members), fields=fields, batch_size=3)
    list(loader)
    assert (loader.stats()["stretched"], loader.stats()["cropped"]) == counts
