"""Runs each file in configs/."""

import itertools
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import shard_tools
import wdsloader as wl
from tests.diffusion import test_recipes
from tests.paths import GOLDEN, ROOT
from tests.samples import clip_bytes, image_bytes, npy_bytes, psnr, write_set, write_tar

CONFIGS = ROOT / "configs"
CLIP_MEAN = np.array([0.48145466, 0.4578275, 0.40821073])
CLIP_STD = np.array([0.26862954, 0.26130258, 0.27577711])
PHOTOS = {
    name: Image.open(GOLDEN / f"inputs/{name}.png").convert("RGB")
    for name in ("astronaut", "cat", "rocket_tiny")
}
CLIPS = {"even": (6, 100, 176), "long": (38, 36, 64), "odd": (7, 90, 60)}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Three photographs and three clips, each its own target."""
    media = {f"{key}.@.png": image_bytes(np.asarray(photo)) for key, photo in PHOTOS.items()}
    cat = np.asarray(PHOTOS["cat"])
    for key, (frames, h, w) in CLIPS.items():
        media[f"{key}.@.mp4"] = clip_bytes([cat[n * 3 :, n * 5 :][:h, :w] for n in range(frames)])
    members = {}
    for name, content in media.items():
        members |= {name.replace("@", role): content for role in ("src", "tgt")}
        members[name.partition(".")[0] + ".txt"] = "keep it"
    return write_tar(tmp_path_factory.mktemp("edits") / "edits.tar", members)


def rows_of(name, data):
    """Each sample's batch and place in it, with only `data` overridden."""
    with wl.Loader.from_config(CONFIGS / f"{name}.yaml", data=data) as loader:
        rows = {
            key: (batch, place)
            for batch in loader
            for place, key in enumerate(batch["key"])
            if batch["valid"][place]
        }
    assert rows.keys() == PHOTOS.keys() | CLIPS.keys()
    return rows


def sizes(rows):
    return {key: tuple(batch["size"][place].tolist()) for key, (batch, place) in rows.items()}


def assert_shows(row, expected, low=-1):
    batch, place = row
    _, height, width = batch["size"][place]
    for name in ("source", "target"):
        found = batch[name][place, :, 0, :height, :width].permute(1, 2, 0)
        assert found.dtype == torch.float32
        assert psnr((found - low) * 255 / (1 - low), expected) > 46


def patches_of(row, kind):
    batch, place = row
    values = batch["pixel_values" if kind == "image" else "pixel_values_videos"]
    grids, at = batch[f"{kind}_grid_thw"], batch[f"{kind}_grid_row"].tolist().index(place)
    return values.split(grids.prod(1).tolist())[at], grids[at].tolist()


def test_every_recipe_has_a_test():
    tests = globals().keys() | vars(test_recipes).keys()
    assert {f"test_{path.stem}" for path in CONFIGS.iterdir()} <= tests


def test_varedit(data):
    rows = rows_of("varedit", data)
    assert set(sizes(rows).values()) == {(1, 512, 512)}
    assert rows["cat"][0]["scales"][-1] == [1, 32, 32]
    expected = PHOTOS["cat"].resize((782, 512), Image.LANCZOS).crop((135, 0, 647, 512))
    assert_shows(rows["cat"], expected)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", ["varedit", "qwen_image_edit", "wan_vace"])
def test_a_recipe_with_fields_of_its_own_gives_mended_prompts(tmp_path, name):
    row = {"key": "a", "src": PHOTOS["cat"], "tgt": PHOTOS["cat"], "prompt": "old", "prompt_n": 1}
    shard_tools.build([row], tmp_path, key="key", workers=1)
    options = {"data": tmp_path, "resize": wl.Cover(16, 16), "batch_size": 1}
    assert next(iter(wl.Loader.from_config(name, **options)))["prompt"] == ["old"]
    shard_tools.annotate(tmp_path, [{"key": "a", "prompt": "new"}])
    assert next(iter(wl.Loader.from_config(name, **options)))["prompt"] == ["new"]


@pytest.mark.slow
def test_univideo(data):
    rows = rows_of("univideo", data)
    found = sizes(rows)
    assert (found["long"], found["odd"]) == ((33, 464, 832), (5, 768, 512))
    assert_shows(
        rows["cat"], PHOTOS["cat"].resize((781, 511), Image.BILINEAR).crop((0, 0, 768, 496))
    )


@pytest.mark.slow
def test_cosmos(data):
    rows = rows_of("cosmos", data)
    assert sizes(rows)["long"] == (37, 704, 1280)
    expected = PHOTOS["cat"].resize((1280, 837), Image.BICUBIC).crop((0, 66, 1280, 770))
    assert_shows(rows["cat"], expected)


def test_ernie(data):
    rows = rows_of("ernie", data)
    expected = PHOTOS["cat"].resize((392, 252), Image.BICUBIC)
    assert_shows(rows["cat"], expected)
    values, grid = patches_of(rows["cat"], "image")
    assert (grid, values.shape) == ([1, 18, 28], (504, 588))
    # The seventh row is the lower left of the second 2x2 block.
    patch = values[6].view(3, 14, 14).permute(1, 2, 0).numpy() * CLIP_STD + CLIP_MEAN
    assert psnr(patch * 255, np.asarray(expected)[14:28, 28:42]) > 46
    assert patches_of(rows["long"], "video")[1] == [16, 4, 6]


@pytest.mark.slow
def test_qwen2_vl(data):
    transformers = pytest.importorskip("transformers")
    rows = rows_of("qwen2_vl", data)

    def assert_same(found, values, grids, most, mean):
        assert [found[1]] == grids.tolist()
        assert found[0].shape == values.shape
        levels = (found[0] - values).abs() * CLIP_STD.max() * 255
        assert levels.max() <= most
        assert levels.mean() <= mean

    for key, photo in PHOTOS.items():
        made = transformers.Qwen2VLImageProcessor()(images=[photo], return_tensors="pt")
        found = patches_of(rows[key], "image")
        assert_same(found, made["pixel_values"], made["image_grid_thw"], 6, 0.3)
    processor = transformers.Qwen2VLVideoProcessor(min_pixels=3136, max_pixels=1003520)
    for sample in (sample for sample in wl.read(data) if sample["key"] in CLIPS):
        frames = sample["source"].pixels.transpose(0, 1)
        frames = frames[np.rint(np.linspace(0, len(frames) - 1, min(16, len(frames))))]
        made = processor(videos=[frames], return_tensors="pt", cap_pixels_per_frame=False)
        found = patches_of(rows[sample["key"]], "video")
        # Looser, since a clip is scaled before it is turned to RGB.
        assert_same(found, made["pixel_values_videos"], made["video_grid_thw"], 24, 2)


def test_merlot_reserve(data):
    rows = rows_of("merlot_reserve", data)
    batch, place = rows["cat"]
    assert batch["source"].shape[-2:] == (192, 320)
    (height, width), (y, x) = batch["resized_size"][place].tolist(), batch["crop"][place].tolist()
    assert 200 <= height <= 211
    scaled = np.asarray(PHOTOS["cat"].resize((width, height), Image.BILINEAR))
    assert_shows(rows["cat"], scaled[y : y + 192, x : x + 320], low=0)
    batch, place = rows["astronaut"]
    assert batch["image_info"][place, 3:5].tolist() == [263, 391 + 8]


@pytest.mark.slow
def test_image_video_mix(tmp_path):
    write_set(tmp_path / "data/images", (6,), prefix="i")
    write_set(tmp_path / "data/videos", (4,), ((12, 32, 48), (55, 36, 64)), prefix="v")
    path = shutil.copytree(CONFIGS, tmp_path / "configs") / "image_video_mix.yaml"
    with wl.Loader.from_config(path) as loader:
        assert len(loader) == 1000
        planned = list(itertools.islice(loader.plan(), 300))
        batch = next(iter(loader))
    names = [name for step in planned for name in step["dataset"]]
    assert names.count("images") / len(names) == pytest.approx(0.75, abs=0.03)
    shapes = torch.cat([step["size"] for step in planned])
    assert set(shapes[:, 0].tolist()) == {1, 17, 81}
    assert (shapes[:, 1:].prod(1) <= 256**2).float().mean() == pytest.approx(0.75, abs=0.05)
    assert batch["key"] == planned[0]["key"]
    count, _, frames, height, width = batch["source"].shape
    assert 0 < count * (frames // 4 + 1) * height * width // 256 <= 36_000


def test_cached_latents(tmp_path):
    random, stored, members = np.random.default_rng(0), {}, {}
    for number in range(40):
        shape = [(4, 6, 8), (4, 3, 8, 6)][number % 2]
        arrays = [random.normal(size=size).astype("f4") for size in (shape, shape, (number + 1, 5))]
        stored[str(number)] = [torch.from_numpy(array).bfloat16() for array in arrays]
        names = (f"{number}.{suffix}.npy" for suffix in ("src", "tgt", "emb"))
        members |= dict(zip(names, map(npy_bytes, arrays), strict=True))
    shard, dropped = write_tar(tmp_path / "latents.tar", members), 0
    for batch in wl.Loader.from_config(CONFIGS / "cached_latents.yaml", data=shard):
        for place, key in enumerate(batch["key"]):
            source, target, prompt = stored.pop(key)
            mask = batch["mask"][place, 0]
            assert torch.equal(batch["source"][place][:, mask], source.flatten(1))
            assert torch.equal(batch["target"][place][:, mask], target.flatten(1))
            kept = batch["prompt"][place][batch["prompt_mask"][place]]
            is_dropped = not kept.any()
            dropped += is_dropped
            assert torch.equal(kept, torch.zeros_like(prompt[:1]) if is_dropped else prompt)
    assert not stored
    assert 0 < dropped < 12
