import numpy as np
import pytest
from PIL import Image, ImageFilter

import wdsloader as wl
from tests.media.faults import read_all, read_member, recorded
from tests.media.made import clip, png_16_bit, save, texture
from tests.samples import write_tar
from wdsloader.errors import SampleFault
from wdsloader.media.masks import MaskReader
from wdsloader.media.video.clip import Video

BOX = np.zeros((48, 64), bool)
BOX[12:36, 8:32] = True
INSIDE, OUTSIDE = (24, 20), (2, 60)


def painted(paint, sheet, where=BOX):
    return np.where(where[..., None], paint, sheet).astype(np.uint8)


def feathered(pixels):
    return Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(3))


def with_palette(colours, index=1, where=BOX):
    image = Image.fromarray((where * index).astype(np.uint8))
    image.putpalette(np.ravel(colours).tolist())
    return image


def from_a_photograph(alpha):
    return np.dstack([texture(48, 64), alpha * np.uint8(255)])


def two_brushes():
    pixels = painted((255, 0, 0, 255), 0)
    pixels[12:20, 8:32] = 0, 0, 255, 255
    return pixels


# The file, and how it must be read.
STILLS = {
    "grey": (save(BOX * np.uint8(255), "PNG"), "auto"),
    "grey JPEG": (save(painted([255] * 3, 0), "JPEG", quality=95), "auto"),
    "feathered white": (save(feathered(painted([255] * 4, 0)), "PNG"), "alpha"),
    "erased photograph": (save(from_a_photograph(~BOX), "PNG"), "erased"),
    "feathered red": (save(feathered(painted((255, 0, 0, 255), 0)), "PNG"), "alpha"),
    "black brush": (save(painted((0, 0, 0, 255), 0), "PNG"), "alpha"),
    "thin green": (save(painted((0, 200, 0, 128), 0), "WEBP"), "nonzero"),
    "two brushes": (save(two_brushes(), "TIFF"), "alpha"),
    "0 and 1": (save(BOX.astype(np.uint8), "BMP"), "auto"),
    "0 and 1 in RGB": (save(painted([1] * 3, 0), "PNG"), "auto"),
    "0 and 1 in 16 bits": (png_16_bit(BOX[..., None]), "auto"),
    "label 7": (save(BOX * np.uint16(7), "TIFF"), "auto"),
    "0 and 1 in a palette": (save(with_palette([(1, 1, 1), (0, 0, 0)], 1, ~BOX), "PNG"), "auto"),
    "dark red turned grey": (save(BOX * np.uint8(38), "PNG"), "auto"),
    "red turned grey JPEG": (save(BOX * np.uint8(76), "JPEG"), "auto"),
    "dim JPEG that rings": (save(BOX * np.uint8(76), "JPEG", quality=30), "auto"),
    "label 10000": (png_16_bit(BOX[..., None] * 10000), "auto"),
    "thin white": (save(painted((255, 255, 255, 77), 0), "PNG"), "nonzero"),
    "alpha of 0 and 1": (save(painted((255, 255, 255, 1), (255, 255, 255, 0)), "PNG"), "alpha"),
    "red on black": (save(painted((128, 0, 0), 0), "PNG"), "auto"),
    "red on black JPEG": (save(painted((255, 0, 0), 0), "JPEG", quality=95, subsampling=0), "auto"),
    "palette on purple": (save(with_palette([(68, 1, 84), (253, 231, 37)]), "PNG"), "auto"),
    "palette with black last": (
        save(Image.fromarray(painted((255, 0, 0), 0)).quantize(2), "PNG"),
        "auto",
    ),
    "palette GIF": (save(with_palette([(0, 0, 0), (0, 0, 9), (0, 128, 0)], 2), "GIF"), "auto"),
}


def regions(data, mode="auto", **options):
    fields = {"target": "tgt", "region": wl.Field("mask", mask=mode)}
    batches = wl.Loader(data, fields=fields, batch_size=1, on_error="raise", **options)
    return [batch["region"][0, 0].float().numpy() for batch in batches]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("name", "mode"),
    [("coloured-paint", "alpha"), ("feathered-alpha", "alpha"), ("palette", "auto"),
     ("video-alpha", "alpha"), ("zero-one", "auto")],
)  # fmt: skip
def test_recorded_masks(name, mode):
    data, truth = recorded(f"mask-{name}")
    (region,) = regions(data, mode)
    assert region[0][tuple(truth["inside"])] > 0.95
    assert all(region[:, y, x].max() < 0.02 for y, x in truth["outside"])


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", STILLS)
def test_a_still_marks_its_region_and_transparency_is_never_guessed(tmp_path, name):
    data, mode = STILLS[name]
    tar = write_tar(tmp_path / "a.tar", {"0.tgt.png": save(texture(48, 64), "PNG"), "0.mask": data})
    (region,) = regions(tar, mode)
    assert region[0][INSIDE] > 0.98 and region[0][OUTSIDE] < 0.02
    if mode != "auto":
        with pytest.raises(wl.DataError, match=r'region has transparency.*mask="erased"'):
            regions(tar)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "colour", [texture(48, 64), painted([250] * 3, 250), painted([200, 9, 9], 9)]
)
@pytest.mark.parametrize("region", [BOX, ~BOX, BOX & False])
def test_one_convention_holds_whatever_was_erased(tmp_path, colour, region):
    data = save(np.dstack([colour, ~region * np.uint8(255)]), "PNG")
    found = read_member(tmp_path, "mask.png", data, wl.Field("mask", mask="erased"))
    np.testing.assert_array_equal(found.pixels[0, 0], region * 255)


def test_a_soft_mask_keeps_its_levels(tmp_path):
    levels = np.tile(np.arange(0, 192, 3, dtype=np.uint8), (48, 1))
    found = read_member(tmp_path, "mask.png", save(levels, "PNG"))
    np.testing.assert_array_equal(found.pixels[0, 0], levels)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("pixels", "mode", "words"),
    [
        (painted((255, 0, 0), 255), None, "is not paint on black"),
        (Image.fromarray(painted((255, 0, 0), 255)).quantize(2), None, "is not paint on black"),
        (np.random.default_rng(0).integers(0, 256, (64, 64, 3), "u1"), None, "is not paint on"),
        (Image.fromarray(texture(48, 64)).quantize(), None, "is not paint on black"),
        (painted(0, texture(48, 64)), None, "is not paint on black"),
        (np.tile(np.arange(64, dtype=np.uint8), (48, 1)), None, "may be labels"),
        (np.pad(BOX.astype(np.uint8), 1, constant_values=255), None, "may be labels"),
        (painted(0, [255] * 4), None, "has transparency"),
        (texture(48, 64), "erased", "has no transparency"),
        (painted([255] * 4, (0, 0, 0, 255)), "alpha", "has no transparency"),
    ],
)
def test_a_mask_that_may_mean_something_else_is_a_bad_sample(tmp_path, pixels, mode, words):
    with pytest.raises(wl.DataError, match=words):
        read_member(tmp_path, "mask.png", save(pixels, "PNG"), wl.Field("mask", mask=mode))


@pytest.mark.parametrize("moving", [False, True])
def test_a_mask_of_0_and_1_can_be_inverted(tmp_path, moving):
    pixels = painted([0] * 3, 1)
    data = clip([pixels] * 2, "mov", "qtrle", "rgb24") if moving else save(pixels, "PNG")
    found = read_member(tmp_path, "mask.png", data, wl.Field("mask", mask="inverted"))
    np.testing.assert_array_equal(found.pixels[0, -1], BOX * 255)


@pytest.mark.parametrize(
    ("paint", "mode"), [(lambda n: [n] * 3 + [255], "auto"), (lambda n: [255] * 3 + [n], "alpha")]
)
def test_a_matte_that_fades_in_keeps_its_levels(tmp_path, paint, mode):
    frames = [painted(paint(level), paint(0)) for level in (0, 20, 70, 255)]
    data = clip(frames, "mov", "qtrle", "argb")
    found = read_member(tmp_path, "mask.mov", data, wl.Field("mask", mask=mode))
    assert found.pixels[0, :, 24, 20].tolist() == [0, 20, 70, 255]


def animation(frames, format):
    images = [Image.fromarray(frame) for frame in frames]
    options = {"lossless": True} if format == "WEBP" else {"disposal": 2 if format == "GIF" else 0}
    return save(images[0], format, save_all=True, append_images=images[1:], duration=100, **options)


MOVING = [BOX & False, BOX, np.roll(BOX, 28, 1), BOX | True]
CLIPS = {
    "white matte": ([255] * 4, lambda frames: clip(frames, "mov", "qtrle", "argb")),
    "red matte": ((255, 0, 0, 255), lambda frames: clip(frames, "webm", "libvpx-vp9", "yuva420p")),
    "grey H.264": ([255] * 3, clip),
    "dim H.264": ([76] * 3, clip),
    "red H.264": ((255, 0, 0), clip),
    "0 and 1": ([1] * 3, lambda frames: clip(frames, "matroska", "ffv1", "gray")),
    "APNG": ((0, 0, 255, 255), lambda frames: animation(frames, "PNG")),
    "WebP": ([255] * 4, lambda frames: animation(frames, "WEBP")),
    "GIF": ((128, 0, 0), lambda frames: animation(frames, "GIF")),
}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", CLIPS)
def test_all_frames_of_a_clip_are_read_alike_even_empty_and_full_ones(tmp_path, name):
    paint, encode = CLIPS[name]
    mode = "alpha" if len(paint) == 4 else "auto"
    data = encode([painted(paint, 0, where) for where in MOVING])
    tar = write_tar(tmp_path / "a.tar", {"0.tgt.mp4": data, "0.mask.mp4": data})
    whole = read_all(tar, region=wl.Field("mask", mask=mode))[0]["region"].pixels[0].numpy() / 255
    one_by_one = np.stack(list(Video(data, mask=MaskReader(mode)).pictures()))[..., 2] / 255
    for region in (whole, one_by_one, *regions(tar, mode, resize=wl.Stretch(24, 32))):
        step = 48 // region.shape[1]
        np.testing.assert_allclose(region[:, 24 // step, 20 // step], [0, 1, 0, 1], atol=0.03)
        np.testing.assert_allclose(region[:, 24 // step, 48 // step], [0, 0, 1, 1], atol=0.03)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("mode", "inside", "outside"),
    [
        ("grey", 100, 0),
        ("inverted", 155, 255),
        ("alpha", 200, 50),
        ("erased", 55, 205),
        ("nonzero", 255, 0),
    ],
)
@pytest.mark.parametrize("moving", [False, True])
def test_the_user_can_say_how_a_mask_is_read(tmp_path, mode, inside, outside, moving):
    pixels = painted((100, 100, 100, 200), (0, 0, 0, 50))
    data = clip([pixels] * 2, "mov", "qtrle", "argb") if moving else save(pixels, "PNG")
    found = read_member(tmp_path, "mask.png", data, wl.Field("mask", mask=mode)).pixels[0, -1]
    assert (found[INSIDE], found[OUTSIDE]) == (inside, outside)


@pytest.mark.parametrize(
    "array",
    [
        BOX,
        BOX * 255,
        BOX * 3,
        BOX[None] * 1.0,
        BOX[..., None] * 255.0,
        np.stack([BOX] * 2)[None],
        BOX * 76,
    ],
)
def test_an_array_becomes_levels(array):
    levels = MaskReader().array_levels(array)
    assert levels.dtype == np.uint8 and len(levels) == array.size // BOX.size
    np.testing.assert_array_equal(levels[-1], BOX[..., None] * 255)


def test_an_array_may_be_an_rgb_picture():
    levels = MaskReader().array_levels(painted((255, 0, 0), 0))
    np.testing.assert_array_equal(levels, BOX[None, ..., None] * 255)


@pytest.mark.parametrize(
    "array", [BOX[0], BOX * np.nan, BOX - 0.5, np.zeros((2, 2, 4, 4)), painted([255] * 4, 0)]
)
def test_an_array_that_is_no_mask_is_a_fault(array):
    with pytest.raises(SampleFault):
        MaskReader().array_levels(array)


def test_a_matte_whose_alpha_is_not_read_is_reported(tmp_path):
    first, second = (Image.fromarray(painted([255] * 4, 0, where)) for where in MOVING[1:3])
    data = save(first, "AVIF", save_all=True, append_images=[second], duration=100)
    with pytest.raises(wl.DataError, match="whose alpha is not read"):
        read_member(tmp_path, "mask.avif", data)
    found = read_member(tmp_path, "mask.avif", data, wl.Field("mask", mask="grey"))
    assert found.pixels[0, 0][INSIDE] > 250 and found.pixels[0, 0][OUTSIDE] < 5
