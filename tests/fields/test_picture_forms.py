"""Lists of pictures, RGBA, and a second view for an encoder."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

import wdsloader as wl
from tests.loader.test_fields import TRIPLE, one_batch
from tests.media.made import clip
from tests.samples import clip_bytes, clock_clip, clock_times, image_bytes, noise, triple, write_tar

STEPS = {"source": "src", "steps": wl.Field("step*", kind="picture")}


def conversations(counts=(2, 0, 11)):
    """Each step is its source at twice the size, with its number in the green channel."""
    members = {}
    for key, count in enumerate(counts):
        members[f"{key}.src.png"] = image_bytes(noise(32, 64, key))
        for step in range(count):
            pixels = noise(64, 128, key).copy()
            pixels[..., 1] = step
            members[f"{key}.step{step}.png"] = image_bytes(pixels)
    return members


@pytest.mark.parametrize("is_transformed", [False, True])
def test_a_list_of_pictures_is_in_order_with_the_sources_geometry(tmp_path, is_transformed, v2):
    transform = v2.RandomVerticalFlip() if is_transformed else None
    options = {"resize": wl.Cover(16, 16, crop="random"), "flip": 0.5, "transform": transform}
    batch = one_batch(tmp_path, conversations(), 3, fields=STEPS, dtype=torch.uint8, **options)
    assert batch["steps"].shape == (3, 11, 3, 1, 16, 16)
    assert batch["steps_mask"].shape == (3, 11, 1, 1, 16, 16)
    for row, count in enumerate((2, 0, 11)):
        steps, mask = batch["steps"][row], batch["steps_mask"][row]
        assert mask[:count].all() and not mask[count:].any() and not steps[count:].any()
        assert steps[:count, 1, 0, 0, 0].tolist() == list(range(count))
        assert ((steps[:count, 0].float() - batch["source"][row, 0]).abs() <= 3).all()


def test_a_list_needs_no_source_and_may_be_packed(tmp_path):
    fields = {"steps": STEPS["steps"]}
    tar = write_tar(tmp_path / "a.tar", conversations((2, 3)))
    (batch,) = wl.Loader(tar, fields=fields, pack=True, max_tokens=999, shuffle=False)
    shapes = sorted([step.shape for step in steps] for steps in batch["steps"])
    assert shapes == [[(3, 1, 64, 128)] * 2, [(3, 1, 64, 128)] * 3]
    assert sorted(batch["tokens"].tolist()) == [64, 96]
    assert [len(sample["steps"]) for sample in wl.read(tar, fields=fields)] == [2, 3]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("options", [{}, {"bucket": False}, {"pad_to": (1, 64, 64)}])
def test_every_picture_of_a_list_counts_towards_the_budget(tmp_path, options):
    members = conversations((1, 4, 0, 2, 4, 1, 1, 3)) | {"2.src.png": image_bytes(noise(64, 64))}
    budget = {"tokens": ["source", "steps"], "max_tokens": 100, "fields": STEPS}
    batches = list(wl.Loader(write_tar(tmp_path / "a.tar", members), **budget, **options))
    assert sum(batch["tokens"].sum() for batch in batches) == 8 * (7 + 16) + 16
    for batch in batches:
        rows, count, _, _, height, width = batch["steps"].shape
        assert rows * (1 + count * batch["steps_mask"].any()) * height * width <= 100 * 256


def test_a_list_of_clips_shows_the_sources_instants(tmp_path):
    members = {f"0.{name}.mp4": clock_clip(20) for name in ("src", "step1", "step2")}
    frames = wl.Frames(5, pick="random")
    batch = one_batch(tmp_path, members, 1, fields=STEPS, frames=frames, dtype=torch.uint8)
    for step in batch["steps"][0]:
        assert clock_times(step) == clock_times(batch["source"][0])


def test_each_picture_of_a_list_must_fit(tmp_path):
    members = conversations((2,)) | {"0.step1.png": image_bytes(noise(32, 32))}
    with pytest.raises(wl.DataError, match="steps has another aspect ratio than source"):
        one_batch(tmp_path / "a", members, 1, fields=STEPS, on_error="raise")
    fields = STEPS | {"steps": wl.Field("step*", kind="picture", fit="crop")}
    assert one_batch(tmp_path, members, 1, fields=fields)["steps"].shape == (1, 2, 3, 1, 32, 32)


def disc(side=48):
    """Red, on a clear sheet that hides green."""
    rows, columns = np.indices((side, side)) - (side - 1) / 2
    inside = (rows**2 + columns**2 < side**2 / 9)[..., None]
    return np.where(inside, (200, 30, 30, 255), (0, 255, 0, 0)).astype(np.uint8)


def lossless(pixels, format):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, lossless=True, exact=True)
    return file.getvalue()


RGBA = {"target": wl.Field("tgt", channels=4)}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "clip"])
def test_rgba_comes_as_stored_and_is_resized_without_fringes(tmp_path, format):
    if format == "clip":
        members = {"0.tgt.mov": clip([disc()] * 2, "mov", "qtrle", "argb")}
    else:
        members = {"0.tgt.png": lossless(disc(), format)}
    options = {"fields": RGBA, "dtype": torch.uint8}
    whole = one_batch(tmp_path, members, 1, **options)["target"][0]
    (sample,) = wl.read(tmp_path / "a.tar", fields=RGBA)
    assert np.array_equal(whole[:, -1].permute(1, 2, 0), disc())
    assert torch.equal(sample["target"].pixels, whole)
    small = one_batch(tmp_path / "b", members, 1, resize=wl.Cover(19, 19), **options)["target"]
    small = small[0, :, -1].permute(1, 2, 0).numpy()
    assert ((small[..., 3] > 16) & (small[..., 3] < 240)).any()
    assert (small[small[..., 3] > 16, :3] == (200, 30, 30)).all()


@pytest.mark.parametrize("resize", [None, wl.Cover(16, 16)])
def test_what_has_no_alpha_is_opaque(tmp_path, resize):
    files = [image_bytes(noise(32, 32), "JPEG"), image_bytes(noise(32, 32)[..., 0])]
    files.append(clip_bytes([noise(32, 32)] * 2))
    members = {f"{key}.tgt.png": data for key, data in enumerate(files)}
    options = {"fields": RGBA | {"plain": "tgt"}, "resize": resize, "frames": wl.Frames(1)}
    batch = one_batch(tmp_path, members, 3, **options)
    assert (batch["target"][:, 3] == 1).all()
    assert (batch["target"][:, :3] - batch["plain"]).abs().mean() < 0.01


@pytest.mark.mostly_slow
@pytest.mark.parametrize(("normalize", "clear"), [((0.5, 0.5), -1), (([0.4, 0.5, 0.6], 0.3), 0)])
@pytest.mark.parametrize("way", [{}, {"device": "cpu"}, {"transform": dict}])
def test_alpha_is_normalised_as_the_colours_are_if_those_are_alike(tmp_path, normalize, clear, way):
    members = {"0.tgt.png": image_bytes(disc())}
    alpha = one_batch(tmp_path, members, 1, fields=RGBA, normalize=normalize, **way)["target"][0, 3]
    assert [alpha[0, 0, 0], alpha[0, 24, 24]] == pytest.approx([clear, 1])


def test_a_picture_has_three_channels_or_four(tmp_path):
    with pytest.raises(ValueError, match="3 channels, or 4"):
        one_batch(tmp_path, triple("0"), 1, fields={"target": wl.Field("tgt", channels=1)})


def test_patches_are_cut_from_a_fields_own_view(tmp_path):
    resize = wl.Cover(56, 84, crop="top_left")
    members = triple("0", (100, 100))
    fields = TRIPLE | {"view": wl.Field("tgt", resize=resize)}
    batch = one_batch(tmp_path, members, 1, fields=fields, patches="view", flip=1.0)
    view = resize(Image.open(io.BytesIO(members["0.tgt.png"])))
    members = {"0.tgt.png": image_bytes(np.asarray(view)[:, ::-1])}
    alone = one_batch(tmp_path / "b", members, 1, fields={"target": "tgt"}, patches="target")
    assert batch["image_grid_thw"].tolist() == [[1, 4, 6]]
    assert torch.equal(batch["pixel_values"], alone["pixel_values"])


def test_the_keys_of_patches_are_free_without_them(tmp_path):
    fields = {"pixel_values": "tgt"}

    def add_grid(sample):
        return sample | {"image_grid_thw": torch.ones(3)}

    batch = one_batch(tmp_path, triple("0"), 1, fields=fields, transform=add_grid)
    assert batch["pixel_values"].shape == (1, 3, 1, 32, 48) and "image_grid_thw" in batch
    with pytest.raises(ValueError, match="'pixel_values' is a batch key"):
        one_batch(tmp_path, triple("0"), 1, fields=fields, patches="pixel_values")


def test_a_dropped_list_is_empty(tmp_path):
    tar = write_tar(tmp_path / "a.tar", conversations((2, 3)) | {"0.turn0.txt": "a"})
    dropout = [wl.Dropout(1, ["steps", "turns"])]
    fields = STEPS | {"turns": wl.Field("turn*", kind="value")}
    (batch,) = wl.Loader(tar, fields=fields, batch_size=2, dropout=dropout)
    assert batch["turns"] == [[], []] and not batch["steps_mask"].any()
