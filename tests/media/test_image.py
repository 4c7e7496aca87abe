import io
import math
import struct
import tarfile
import threading

import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.media.cases import draw, output_for, pillow_resize, probe, psnr, quadrants, read
from tests.media.made import (
    COLOURS,
    exif,
    four_colours,
    png_16_bit,
    png_chunk,
    save,
    stored_as,
    texture,
)
from tests.paths import SHARED, needs_shared
from wdsloader.errors import SampleFault
from wdsloader.geometry.scale import Cover
from wdsloader.media.image import still as image_module
from wdsloader.media.image.still import bind_image, decode_image
from wdsloader.media.masks import MaskReader
from wdsloader.media.output import Output

FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "JPEG2000", "PPM"]
LANCZOS = Image.Resampling.LANCZOS
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def check(data, colours=COLOURS, tolerance=3, size=(64, 96)):
    found = probe(data)
    assert (found.kind, found.height, found.width) == ("image", *size)
    assert read(data).shape == (3, 1, *size)
    for pixels in (read(data), draw(data), draw(data, (16, 24))):
        np.testing.assert_allclose(quadrants(pixels[:, 0]), colours, atol=tolerance)


def refuse(data, cause):
    for path in (read, draw):
        with pytest.raises(SampleFault, match=f"^{cause}"):
            path(data)


def icc_profile(kind, space, connection, tags):
    white = b"XYZ \0\0\0\0" + struct.pack(">3i", 63190, 65536, 54061)
    tags = {b"wtpt": white, **tags}
    table, body, start = b"", b"", 132 + 12 * len(tags)
    for name, value in tags.items():
        table += struct.pack(">4sII", name, start + len(body), len(value))
        body += value + bytes(-len(value) % 4)
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x12s48x",
        *(start + len(body), 0x02100000, kind, space, connection, b"acsp", white[8:]),
    )
    return header + struct.pack(">I", len(tags)) + table + body


@pytest.mark.parametrize("format", FORMATS)
def test_each_format(format):
    check(
        save(four_colours(), format, quality=95)
        if format != "TIFF"
        else save(four_colours(), format)
    )


@pytest.mark.mostly_slow
@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_each_orientation(format, orientation):
    data = save(stored_as(four_colours(), orientation), format, exif=exif(orientation))
    if format == "AVIF" and orientation > 1:
        assert b"irot" in data or b"imir" in data
    check(data, tolerance=5)


def test_little_endian_exif_behind_a_large_segment():
    tags = b"Exif\0\0II*\0" + struct.pack("<IHHHIHH", 8, 1, 0x0112, 3, 1, 6, 0)
    check(save(stored_as(four_colours(), 6), "JPEG", exif=tags + bytes(30_000), quality=95))


@pytest.mark.parametrize(
    ("format", "options"),
    [("PNG", {}), ("WEBP", {"lossless": True}), ("WEBP", {}), ("JPEG", {}), ("BMP", {})],
)
def test_pixels_equal_pillows(format, options):
    data = save(texture(67, 101), format, **options)
    picture = decode_image(data)
    np.testing.assert_array_equal(picture, Image.open(io.BytesIO(data)))
    assert picture.flags.writeable and picture.flags.c_contiguous


@pytest.mark.parametrize("format", ["PNG", "WEBP", "AVIF", "TIFF"])
def test_transparency_is_white(format):
    alpha = np.array([255, 0, 128, 255], np.uint8)[:, None]
    expected = COLOURS * (alpha / 255) + 255 - alpha
    check(save(four_colours(colours=np.hstack([COLOURS, alpha])), format), expected, 5)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bit_png(channels):
    colour = COLOURS[:, : 1 if channels < 3 else 3].astype(np.uint16)
    alpha = np.array([[255], [0], [51], [255]] if channels % 2 == 0 else [[255]] * 4, np.uint16)
    samples = np.hstack([colour, alpha])[:, :channels] * 257
    expected = (colour * (alpha / 255) + 255 - alpha) * np.ones(3)
    check(png_16_bit(four_colours(colours=samples)), expected, 1)


def test_a_16_bit_colour_key_matches_all_16_bits():
    samples = np.array([[0x1000] * 3, [0x1001] * 3] * 2, np.uint16)
    key = png_chunk(b"tRNS", struct.pack(">3H", *samples[0]))
    check(png_16_bit(four_colours(colours=samples), key), [[255] * 3, [16] * 3] * 2, 0)


@pytest.mark.parametrize(("mode", "black_becomes"), [("1", 0), ("1", 255), ("L", 255)])
def test_two_tone_png(mode, black_becomes):
    image = Image.fromarray(four_colours(colours=np.array([0, 255, 255, 0], np.uint8))).convert(
        mode
    )
    data = save(image, "PNG", **({"transparency": 0} if black_becomes else {}))
    check(data, np.array([black_becomes, 255, 255, black_becomes])[:, None] * np.ones(3), 0)


def test_16_bit_tiff_is_scaled_and_float_tiff_is_refused():
    grey = four_colours(colours=COLOURS[:, 0])
    check(save(grey.astype(np.uint16) * 257, "TIFF"), COLOURS[:, [0, 0, 0]], 0)
    refuse(save(grey.astype(np.float32), "TIFF"), "has an unsupported sample type")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_rgb_profile(format):
    swapped = SRGB.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    check(save(four_colours(colours=COLOURS[:, ::-1]), format, icc_profile=swapped), tolerance=5)


def test_profile_split_over_jpeg_segments():
    swapped = SRGB.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    picture = four_colours(colours=COLOURS[:, ::-1])
    check(save(picture, "JPEG", icc_profile=swapped + bytes(150_000), quality=95))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_grey_profile(format):
    linear = icc_profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": b"curv" + bytes(8)})
    levels = np.array([30, 80, 128, 220], np.uint8)
    expected = (1.055 * (levels / 255) ** (1 / 2.4) - 0.055)[:, None] * np.full(3, 255)
    check(save(four_colours(colours=levels), format, icc_profile=linear), expected)


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_profile(format):
    # A press on which only cyan leaves a mark, and that a neutral one.
    grid = b"".join(bytes([0 if corner & 8 else 255, 128, 128]) for corner in range(16))
    matrix, ramp = struct.pack(">9i", *(np.eye(3, dtype=int) << 16).flat), bytes(range(256))
    table = b"mft1\0\0\0\0\4\3\2\0" + matrix + ramp * 4 + grid + ramp * 3
    profile = icc_profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": table})
    inks = four_colours(colours=255 * np.eye(4, dtype=np.uint8))
    image = Image.frombytes("CMYK", (96, 64), inks.tobytes())
    check(save(image, format, icc_profile=profile), [[0] * 3] + [[255] * 3] * 3, 5)


def test_srgb_profile_costs_no_transform(monkeypatch):
    picture = texture(64, 96)
    tagged = save(picture, "JPEG", icc_profile=SRGB)
    decode_image(tagged)
    monkeypatch.delattr(ImageCms.ImageCmsTransform, "apply")
    np.testing.assert_array_equal(decode_image(tagged), decode_image(save(picture, "JPEG")))


def test_profile_for_another_mode_is_ignored():
    check(save(four_colours(colours=COLOURS[:, 0]), "PNG", icc_profile=SRGB), COLOURS[:, [0] * 3])


def test_hdr_stills_are_reported():
    refuse(png_16_bit(four_colours(), png_chunk(b"cICP", bytes([9, 16, 0, 1]))), "is an HDR image")
    avif = save(four_colours(), "AVIF")
    at = avif.index(b"colrnclx") + 10
    refuse(avif[:at] + b"\0\x12" + avif[at + 2 :], "is an HDR image: HLG")


@pytest.mark.mostly_slow
@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("format", FORMATS)
def test_truncation(format, share):
    data = save(texture(120, 180), format)
    cause = "is (truncated|corrupt)" if format in ("AVIF", "JPEG2000") else "is truncated"
    refuse(data[: int(len(data) * share)], cause)


def test_progressive_jpeg_cut_between_scans():
    data = save(texture(120, 180), "JPEG", progressive=True)
    refuse(data[: data.rindex(b"\xff\xda")], "is truncated")


def harmless_oddities(data):
    table, scan = data.index(b"\xff\xdb"), data.index(b"\xff\xda")
    return {
        "stray bytes": data[:table] + b"\0junk\xff\0" + data[table:],
        "fill bytes": data[:table] + b"\xff\xff\xff" + data[table:],
        "padding before the end": data[:-2] + bytes(500) + data[-2:],
        "no end marker": data[:-2],
        "zeroed scan parameters": data[: scan + 11] + bytes(3) + data[scan + 14 :],
        "unknown JFIF version": data[:11] + b"\x02" + data[12:],
    }


def test_harmless_jpeg_oddities_change_nothing_and_hide_no_damage():
    data = save(texture(120, 180), "JPEG")
    for name, odd in harmless_oddities(data).items():
        np.testing.assert_array_equal(read(odd), read(data), name)
        if "padding" not in name:
            refuse(odd[:2000] + odd[3000:], "is (corrupt|truncated)")


def test_jpeg_cut_and_closed_again_is_corrupt():
    refuse(save(texture(120, 180), "JPEG")[:3000] + b"\xff\xd9", "is corrupt")


def test_jpeg_with_unusual_subsampling():
    # One block of a flat picture decodes alike whichever component it is given to.
    data = bytearray(save(np.full((256, 256, 3), 128, np.uint8), "JPEG", subsampling=0))
    frame = data.index(b"\xff\xc0")
    struct.pack_into(">HH", data, frame + 5, 64, 96)
    data[frame + 11] = 0x31
    scan = data.index(b"\xff\xda") + 14
    bits = ("001010" * 3 + "0000" * 2) * 32
    whole = bytes(data[:scan]) + int(bits, 2).to_bytes(len(bits) // 8) + b"\xff\xd9"
    check(whole, 128, 0)
    refuse(whole[:-40], "is truncated")


@pytest.mark.parametrize("at", [0.3, 0.6, 0.95])
def test_damaged_png_data(at):
    data = bytearray(save(texture(120, 180), "PNG"))
    data[int(len(data) * at)] ^= 0x10
    refuse(bytes(data), "is corrupt")


def test_png_with_too_few_rows():
    refuse(png_16_bit(four_colours(), rows=63), "is truncated")
    check(png_16_bit(np.zeros((64, 96, 3))), 0, 0)
    palette = save(Image.fromarray(four_colours()).quantize(4), "PNG")
    taller = png_chunk(b"IHDR", struct.pack(">II", 96, 65) + palette[24:29])
    refuse(palette[:8] + taller + palette[33:], "is truncated")


@pytest.mark.parametrize("side", range(1, 10))
def test_tiny_jpeg_is_decoded_at_full_scale(side):
    data = save(np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8), "JPEG")
    np.testing.assert_array_equal(decode_image(data), Image.open(io.BytesIO(data)))


def test_a_flood_of_scans_is_refused():
    data = save(four_colours(), "JPEG", progressive=True)
    refuse(data[:-2] + data[data.rindex(b"\xff\xda") : -2] * 600 + data[-2:], "has too many scans")


def test_bombs_are_refused_from_the_header():
    jpeg, png, gif = (bytearray(save(four_colours(), name)) for name in ("JPEG", "PNG", "GIF"))
    bmp = bytearray(save(four_colours(), "BMP"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60_000, 60_000)
    struct.pack_into(">II", png, 16, 2**31 - 1, 1)
    struct.pack_into("<HH", gif, 6, 60_000, 60_000)
    struct.pack_into("<II", bmp, 18, 60_000, 60_000)
    for bomb in (jpeg, png, gif, bmp):
        for path in (probe, decode_image):
            with pytest.raises(SampleFault, match=r"^is too large"):
                path(bytes(bomb))


@pytest.mark.mostly_slow
@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("size", [(480, 640), (483, 645)])
def test_reduced_scale_does_not_shift_the_picture(size, orientation):
    data = save(stored_as(texture(*size), orientation), "JPEG", exif=exif(orientation), quality=95)
    reference = pillow_resize(read(data)[:, 0], (60, 80), LANCZOS)
    assert psnr(draw(data, (60, 80), filter="lanczos")[:, 0], reference) > 40


@pytest.mark.parametrize(
    ("sides", "margin", "decoded"),
    [([64], 1.0, 64), ([64], 2.0, 128), ([64], math.inf, 512), ([64, 200], 1.0, 256)],
)
def test_margin_sets_the_scale(monkeypatch, sides, margin, decoded):
    seen = set()

    def bind_render(picture, *_, **__):
        return lambda: seen.add(len(picture))

    def bind_render_file(_decoder, _data, size, reduction, *_):
        return lambda: seen.add(size[0] // reduction) or True

    monkeypatch.setattr(image_module, "bind_render", bind_render)
    monkeypatch.setattr(image_module, "bind_render_file", bind_render_file)
    outputs = [output_for((512, 512), (side, side)) for side in sides]
    bind_image(save(texture(512, 512), "JPEG"), outputs, (512, 512), jpeg_margin=margin)()
    assert seen == {decoded}


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("side", [512, 256])
def test_bench_images_keep_48_db(side):
    scores = []
    with tarfile.open(SHARED / "bench/images-0000.tar") as tar:
        for member in [member for member in tar if member.name.endswith("src.jpg")]:
            data = tar.extractfile(member).read()
            image = Image.open(io.BytesIO(data))
            size = image.height, image.width
            geometry = Cover(side, side).geometry(*size)
            output = Output(np.zeros((3, 1, side, side), np.uint8), geometry, size)
            bind_image(data, [output], size)()
            y, x = geometry.offset
            reference = np.asarray(image.resize(geometry.resized[::-1], LANCZOS))
            reference = reference[y : y + side, x : x + side].transpose(2, 0, 1)
            scores.append(psnr(output.pixels[:, 0], reference))
    assert np.mean(scores) >= 48


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        ("PNG", "RGBA", {}),
        ("PNG", "LA", {}),
        ("PNG", "P", {}),
        ("WEBP", "RGBA", {"lossless": True}),
        ("TIFF", "RGBA", {}),
    ],
)
@pytest.mark.parametrize(
    ("region", "rest", "reading"),
    [
        pytest.param((0, 0, 0, 0), (0, 0, 0, 255), "erased", id="erased from black"),
        pytest.param((0, 0, 0, 0), (200, 150, 90, 255), "erased", id="erased from a photograph"),
        pytest.param((255, 255, 255, 255), (0, 0, 0, 0), "alpha", id="white paint"),
        pytest.param((255, 255, 255, 255), (0, 0, 0, 255), "auto", id="opaque"),
    ],
)
def test_a_mask_with_an_alpha_channel_marks_its_region(
    format, mode, options, region, rest, reading
):
    mask = MaskReader(reading)
    picture = Image.fromarray(four_colours(colours=np.array([region, rest] * 2, np.uint8)))
    file = io.BytesIO()
    picture.convert(mode).save(file, format, **options)
    data = file.getvalue()
    drawn = draw(data, (32, 48), channels=1, mask=mask)[:, 0]
    for levels in (drawn, decode_image(data, mask=mask).transpose(2, 0, 1)[:1]):
        assert quadrants(levels).ravel().tolist() == [255, 0, 255, 0]


def test_a_mask_erased_everywhere_marks_everything():
    data = save(np.zeros((8, 8, 4), np.uint8), "PNG")
    assert (decode_image(data, mask=MaskReader("erased")) == 255).all()


def test_results_are_not_the_reused_buffer():
    files = [save(texture(120, 180, seed), "JPEG") for seed in range(4)]
    decoded = [decode_image(data) for data in files]
    same = []

    def work(data, picture):
        same.extend((draw(data)[:, 0] == picture.transpose(2, 0, 1)).all() for _ in range(10))

    threads = [
        threading.Thread(target=work, args=pair) for pair in zip(files, decoded, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert same == [True] * 40
