"""Each recipe's pixels, from a tar through the whole loader."""

import io
import json
import tarfile

import av
import numpy as np
import pytest
import torch
from PIL import Image

import wdsloader as wl
from tests.paths import GOLDEN, SHARED, needs_shared
from tests.samples import image_bytes, psnr, write_tar
from wdsloader.fields.patches import CLIP_MEAN, CLIP_STD

CASES = json.loads((GOLDEN / "pixels.json").read_text())


def cases(name):
    return pytest.mark.parametrize(
        "case", CASES[name], ids=lambda c: c.get("key", c.get("source_key"))
    )


def golden(name, key):
    return np.load(GOLDEN / f"{name}.npz")[key]


def load(tmp_path, source, target=None, **options):
    """The batch of one sample, whose members are golden inputs or bytes."""
    source, target = (
        m if isinstance(m, bytes) else (GOLDEN / m).read_bytes() for m in (source, target or source)
    )
    tar = write_tar(tmp_path / "a.tar", {"0.src": source, "0.tgt": target, "0.txt": "x"})
    (batch,) = wl.Loader(tar, batch_size=1, **{"dtype": torch.uint8, **options})
    assert batch["valid"].all()
    return batch


def assert_within(found, expected, most, mean):
    assert tuple(found.shape) == expected.shape
    error = np.abs(np.asarray(found, float) - expected)
    assert error.max() <= most
    assert error.mean() <= mean


def photo(case):
    return np.asarray(Image.open(GOLDEN / case["input"]).convert("RGB"))


@pytest.mark.mostly_slow
@cases("edit_pair")
def test_edit_pair(tmp_path, case):
    policy = wl.Template("infinity", case["pn"], case["h_div_w"])
    fields = {"source": "src", "target": wl.Field("tgt", fit="stretch")}
    batch = load(tmp_path, case["source"], case["target"], resize=policy, fields=fields)
    source, target = (golden("edit_pair", case[f"{name}_key"]) for name in ("source", "target"))
    assert_within(batch["source"][0, :, 0], source, 16, 0.5)
    picture = Image.open(GOLDEN / case["target"]).convert("RGB")
    if list(picture.size[::-1]) != batch["original_size"][0].tolist():
        # VAREdit resamples such a target twice, which blurs it.
        assert np.abs(batch["target"][0, :, 0].numpy() - target.astype(float)).mean() < 3
        (height, width), (top, left) = batch["resized_size"][0].tolist(), batch["crop"][0].tolist()
        once = np.asarray(picture.resize((width, height), Image.LANCZOS)).transpose(2, 0, 1)
        target = once[:, top : top + target.shape[1], left : left + target.shape[2]]
    assert_within(batch["target"][0, :, 0], target, 16, 0.5)


@pytest.mark.mostly_slow
@cases("cover_crop")
def test_cover(tmp_path, case):
    batch = load(tmp_path, case["input"], resize=wl.Cover(*case["target"]))
    assert_within(batch["source"][0, :, 0], golden("cover_crop", case["key"]), 12, 0.3)


@pytest.mark.mostly_slow
@cases("smallest_side_crop")
def test_smallest_side(tmp_path, case):
    batch = load(tmp_path, case["input"], resize=wl.SmallestSide(*case["target"]))
    assert_within(batch["source"][0, :, 0], golden("smallest_side_crop", case["key"]), 4, 0.3)
    assert batch["crop"].tolist() == [case["offset"]]


@cases("area_image")
def test_area_image(tmp_path, case):
    batch = load(tmp_path, case["input"], resize=wl.Area(*case["area"]), dtype=torch.float32)
    expected = golden("area_image", case["key"]).astype(float)
    assert_within(batch["source"][:, :, 0] * 127.5, expected * 127.5, 1.5, 0.4)


@pytest.mark.mostly_slow
@cases("area_video")
def test_area_video(tmp_path, case):
    frames = wl.Frames(case["requested_frames"])
    batch = load(tmp_path, case["input"], resize=wl.Area(*case["area"]), frames=frames)
    tolerance = (3, 1.0) if case["key"] == "native_5" else (48, 3.5)
    assert_within(
        batch["target"][0].permute(1, 2, 3, 0), golden("area_video", case["key"]), *tolerance
    )
    assert batch["fps"].tolist() == [case["fps"]]


@cases("fit_pad")
def test_fit_pad(tmp_path, case):
    policy = wl.FitPad(*case["target"], case["rotate_tall"])
    batch = load(tmp_path, case["input"], resize=policy, dtype=torch.float32, normalize=(0, 1))
    expected = golden("fit_pad", case["key"]).astype(float)
    assert_within(batch["source"][0, :, 0].permute(1, 2, 0) * 255, expected * 255, 1.5, 0.35)
    assert batch["image_info"][0].tolist() == pytest.approx(case["image_info"], rel=1e-6)
    assert batch["mask"].sum() == np.prod(case["scaled"])


@cases("square_pad")
def test_square_pad(tmp_path, case):
    y, x, h, w = case["window"]
    batch = load(
        tmp_path, image_bytes(photo(case)[y : y + h, x : x + w]), resize=wl.SquarePad(case["fill"])
    )
    assert_within(
        batch["source"][0, :, 0].permute(1, 2, 0), golden("square_pad", case["key"]), 0, 0
    )
    assert batch["mask"].all()


@pytest.mark.mostly_slow
@cases("patches")
def test_patches(tmp_path, case):
    source, key, kind = case["input"], "pixel_values", "image"
    if "frame_windows" in case:
        frames = [
            Image.fromarray(photo(case)[y : y + h, x : x + w])
            for y, x, h, w in case["frame_windows"]
        ]
        lossless = io.BytesIO()
        frames[0].save(lossless, "PNG", save_all=True, append_images=frames[1:], duration=100)
        source, key, kind = lossless.getvalue(), "pixel_values_videos", "video"
    budget = {name: case[name] for name in ("min_pixels", "max_pixels")}
    patches = wl.Patches("source", grid=case["grid_hw"], **budget)
    batch = load(tmp_path, source, patches=patches, resize=wl.Cover(32, 32))
    assert batch[f"{kind}_grid_thw"].tolist() == [case["grid_thw"]]
    assert batch["source"].shape[-2:] == (32, 32)
    mean, std = (np.repeat(values, 14 * 14) * 255 for values in (CLIP_MEAN, CLIP_STD))
    assert_within(
        batch[key].numpy() * std + mean, golden("patches", case["key"]) * std + mean, 6, 0.3
    )


def test_pad_clips():
    (case,) = CASES["pack"]
    clips = [torch.from_numpy(golden("pack", key)) for key in case["clip_keys"]]
    batch, mask = wl.pad_clips(clips)
    assert np.array_equal(batch, golden("pack", "batch"))
    assert np.array_equal(mask, golden("pack", "mask"))
    assert len(wl.pad_clips([clips[0].repeat(3, 1, 1, 1, 1), clips[1][0]])[0]) == 4


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("side", [512, 256])
def test_real_photographs_match_pillow(side):
    path, policy, scores = SHARED / "bench/images-0000.tar", wl.Cover(side, side), []
    with tarfile.open(path) as tar:
        for batch in wl.Loader(path, resize=policy, batch_size=16, dtype=torch.uint8):
            for key, found in zip(batch["key"], batch["target"], strict=True):
                image = Image.open(tar.extractfile(f"{key}.tgt.jpg"))
                geometry = policy.geometry(image.height, image.width)
                (y, x), whole = geometry.offset, image.resize(geometry.resized[::-1], Image.LANCZOS)
                scores.append(
                    psnr(found[:, 0].permute(1, 2, 0), whole.crop((x, y, x + side, y + side)))
                )
    assert len(scores) == 48
    assert (min(scores) if side == 512 else np.mean(scores)) >= 48


@pytest.mark.slow
@needs_shared
def test_real_footage_matches_ffmpeg():
    path, options = (
        SHARED / "bench/clips-0000.tar",
        {"resize": wl.Area(480, 832), "frames": wl.Frames(9)},
    )
    with tarfile.open(path) as tar:
        for batch in wl.Loader(path, batch_size=1, dtype=torch.uint8, **options):
            (frames, h, w), (height, width) = batch["size"][0], batch["resized_size"][0].tolist()
            with av.open(tar.extractfile(f"{batch['key'][0]}.src.mp4")) as clip:
                scaled = [
                    frame.reformat(width, height, "rgb24", interpolation="BILINEAR").to_ndarray()
                    for _, frame in zip(range(frames), clip.decode(video=0), strict=False)
                ]
            assert psnr(batch["source"][0].permute(1, 2, 3, 0), np.stack(scaled)[:, :h, :w]) >= 38
