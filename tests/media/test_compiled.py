"""The compiled decoders against Pillow, and against the paths that stand in for them."""

import io
import math
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.media.made import exif, png_chunk, save
from wdsloader.errors import SampleFault
from wdsloader.geometry.geometry import FILTERS, WHOLE, Box, Geometry
from wdsloader.media.image import compiled, still
from wdsloader.media.image import png as png_module
from wdsloader.media.image.still import bind_image, decode_image
from wdsloader.media.output import Output, PixelFormat
from wdsloader.media.resample.render import render

FALLBACKS = {"jpeg": "simplejpeg", "png": "ffmpeg", "webp": "pillow"}
ONE_STEP_FILTERS = [name for name in FILTERS if name != "lanczos_exact"]
SMOOTH_FILTERS = [name for name in ONE_STEP_FILTERS if name != "nearest"]
FLOATS = PixelFormat("float32", (0.5, 0.4, 0.3), (0.2, 0.3, 0.4))


def needs(format):
    if compiled.image_decoders()[format] == FALLBACKS[format]:
        pytest.skip(f"no compiled {format} decoder")


@pytest.fixture
def no_fallback(monkeypatch):
    """So that a decoder which declines every file can't pass."""
    monkeypatch.delattr(still, "jpeg_decoder")
    monkeypatch.delattr(still, "decode_jpeg")
    monkeypatch.delattr(still, "decode_with_pillow")
    monkeypatch.delattr(png_module, "bare_png")


def png_of(rng, size, channels, filters=range(5), rows=None):
    """Any bytes are valid filtered rows. Those of few levels bring Paeth's ties."""
    lines = rng.integers(0, rng.choice([2, 8, 256]), (rows or size[0], 1 + size[1] * channels))
    lines[:, 0] = rng.choice(filters, len(lines))
    header = struct.pack(">II5B", *size[::-1], 8, (0, 4, 2, 6)[channels - 1], 0, 0, 0)
    packed, step = zlib.compress(lines.astype(np.uint8).tobytes()), rng.integers(50, 5000)
    body = [png_chunk(b"IDAT", packed[at : at + step]) for at in range(0, len(packed), step)]
    return b"".join(
        [b"\x89PNG\r\n\x1a\n", png_chunk(b"IHDR", header), *body, png_chunk(b"IEND", b"")]
    )


def file_of(rng, format, size):
    if format == "png":
        return png_of(rng, size, rng.integers(1, 5))
    picture = rng.integers(0, 256, (*size, 3), np.uint8)
    if format == "webp":
        return save(picture, format, method=0, exif=exif(1) if rng.random() < 0.3 else b"")
    options = {"subsampling": int(rng.integers(3))}
    options |= [{}, {"optimize": True}, {"restart_marker_blocks": 3}, {"exif": exif(1)}][
        rng.integers(4)
    ]
    return save(picture[..., 0] if rng.random() < 0.2 else picture, format, quality=60, **options)


def by_pillow(data):
    rgba = Image.open(io.BytesIO(data)).convert("RGBA")
    white = Image.new("RGB", rgba.size, "white")
    return np.asarray(Image.composite(rgba.convert("RGB"), white, rgba.getchannel("A")))


def size_of(rng, most=150):
    return tuple(rng.integers(1, rng.choice([20, most]), 2).tolist())


def box_of(rng):
    """Half are parts of the picture, and may reach a little past it."""
    if rng.random() < 0.5:
        return WHOLE
    return Box(*rng.uniform(-0.02, 0.2, 2).tolist(), *rng.uniform(0.8, 1.02, 2).tolist())


def outputs_of(seed, size):
    """One or two random windows."""
    rng, outputs = np.random.default_rng(seed), []
    for _ in range(rng.integers(1, 3)):
        resized = size if rng.random() < 0.2 else size_of(rng)
        offset = tuple(rng.integers(0, resized).tolist())
        window = tuple(rng.integers(1, np.subtract(resized, offset) + 1).tolist())
        geometry = Geometry(resized, offset, window, str(rng.choice(ONE_STEP_FILTERS)))
        pixels = np.zeros((3, 1, *window), np.float32)
        outputs.append(Output(pixels, geometry, size, FLOATS, bool(rng.integers(2)), box_of(rng)))
    return outputs


def outcome(data, size, seed, **options):
    outputs = outputs_of(seed, size)
    try:
        bind_image(np.frombuffer(data, np.uint8).copy().data, outputs, size, **options)()
    except SampleFault as fault:
        return str(fault)
    return [output.pixels.tobytes() for output in outputs]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("format", FALLBACKS)
def test_windows_are_those_of_pillows_whole_picture(format, no_fallback):
    needs(format)
    rng = np.random.default_rng(0)
    for seed in range(150):
        size = size_of(rng)
        data, expected = file_of(rng, format, size), outputs_of(seed, size)
        for output in expected:
            render(by_pillow(data), output)
        found = outcome(data, size, seed, jpeg_margin=math.inf)
        assert found == [output.pixels.tobytes() for output in expected], seed


@pytest.mark.mostly_slow
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("filters", [[0], [1], [2], [3], [4], range(5)])
def test_each_png_filter(channels, filters, no_fallback):
    needs("png")
    rng = np.random.default_rng(channels)
    for size in [(1, 1), (16, 16), (17, 1), (1, 700), (33, 21), (100, 67)]:
        data = png_of(rng, size, channels, filters)
        np.testing.assert_array_equal(decode_image(data), by_pillow(data))


def test_every_level_goes_on_white_as_in_pillow(no_fallback):
    needs("png")
    level, alpha = np.indices((256, 256), np.uint8)
    data = save(np.dstack([level, ~level, level + 7, alpha]), "png")
    np.testing.assert_array_equal(decode_image(data), by_pillow(data))


def test_jpeg_planes_differ_from_rgb_only_by_rounding(no_fallback):
    """On noise that no filter takes out of range, where a misplaced chroma sample would show."""
    needs("jpeg")
    rng, changed = np.random.default_rng(0), 0
    for _ in range(100):
        size = tuple(rng.integers(6, 200, 2).tolist())
        noise = rng.integers(80, 176, (size[0] // 2 + 1, size[1] // 2 + 1, 3), np.uint8)
        picture = noise.repeat(2, axis=0).repeat(2, axis=1)[: size[0], : size[1]]
        data = save(picture, "jpeg", quality=95, subsampling=int(rng.integers(1, 3)))
        resized = tuple(int(side / rng.uniform(1.5, 2.5)) for side in size)
        offset = tuple(rng.integers(0, resized).tolist())
        window = resized[0] - offset[0], resized[1] - offset[1]
        geometry = Geometry(resized, offset, window, str(rng.choice(SMOOTH_FILTERS)))
        box = box_of(rng)
        found, expected = (
            Output(np.zeros((3, 1, *window), np.uint8), geometry, size, box=box) for _ in "ab"
        )
        bind_image(data, [found], size, jpeg_margin=max(1.5, size[0] / resized[0] / 1.9))()
        render(by_pillow(data), expected)
        difference = np.abs(found.pixels.astype(int) - expected.pixels).max()
        assert difference <= 3
        changed += difference > 0
    assert changed > 50


def test_damage_is_found_in_jpeg_planes_too():
    data = save(np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8), "jpeg")
    geometry = Geometry((45, 60), (0, 0), (10, 10), "bilinear")
    output = Output(np.zeros((3, 1, 10, 10), np.uint8), geometry, (90, 120))
    for damaged in (data[:-300], data[:-300] + data[-2:], data[:-900] + data[-300:]):
        with pytest.raises(SampleFault, match=r"^is (corrupt|truncated)"):
            bind_image(damaged, [output], (90, 120))()


def test_odd_png_rows_are_left_to_ffmpeg(monkeypatch):
    rng = np.random.default_rng(0)
    files = [png_of(rng, (20, 9), 3, rows=rows) for rows in (19, 21)]
    files.append(png_of(rng, (20, 9), 3, filters=[4, 5]))
    found = [outcome(data, (20, 9), 0) for data in files]
    assert found[0].startswith("is truncated")
    monkeypatch.setattr(compiled, "MODULES", {})
    assert found == [outcome(data, (20, 9), 0) for data in files]


@pytest.mark.slow
@pytest.mark.parametrize("format", FALLBACKS)
def test_the_fallback_gives_the_same_pixels(format, monkeypatch):
    """JPEGs are also decoded at reduced scales here."""
    monkeypatch.setattr(still, "_MIN_YCBCR_SHRINKAGE", math.inf)
    rng = np.random.default_rng(1)
    files = [(file_of(rng, format, size), size) for size in (size_of(rng, 400) for _ in range(60))]
    found = [outcome(*file, seed, jpeg_margin=1) for seed, file in enumerate(files)]
    assert not any(isinstance(pixels, str) for pixels in found)
    monkeypatch.delitem(compiled.MODULES, format, raising=False)
    assert compiled.image_decoders()[format] == FALLBACKS[format]
    assert found == [outcome(*file, seed, jpeg_margin=1) for seed, file in enumerate(files)]


@pytest.mark.slow
def test_without_the_kernel_torch_and_the_fallbacks_draw(monkeypatch):
    monkeypatch.setattr("wdsloader.media.resample.scaling.backend", lambda: "torch")
    monkeypatch.setattr(compiled, "backend", lambda: "torch")
    monkeypatch.delattr(still, "bind_render_file")
    for format in ("jpeg", "webp"):
        assert compiled.image_decoders()[format] == FALLBACKS[format]
        data = file_of(np.random.default_rng(0), format, (20, 30))
        geometry = Geometry((20, 30), (0, 0), (20, 30), "bilinear")
        output = Output(np.zeros((3, 1, 20, 30), np.uint8), geometry, (20, 30))
        bind_image(data, [output], (20, 30))()
        np.testing.assert_array_equal(output.pixels[:, 0].transpose(1, 2, 0), by_pillow(data))


def mutated(rng, data):
    data, at = bytearray(data), int(rng.integers(len(data)))
    kind, length = rng.integers(5), int(rng.integers(1, 40))
    if kind == 0:
        del data[at:]
    elif kind == 1:
        del data[at : at + length]
    elif kind == 2:
        data[at:at] = rng.bytes(length)
    else:  # a bit anywhere, or in the header
        data[at if kind == 3 else at % 200] ^= 1 << int(rng.integers(8))
    return bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize("format", FALLBACKS)
def test_damage_has_the_same_outcome_on_either_path(format, monkeypatch):
    """Also damage outside the window. Under .ci/asan this is the short run of fuzzing."""
    needs(format)
    monkeypatch.setattr(still, "_MIN_YCBCR_SHRINKAGE", math.inf)
    rng, cases = np.random.default_rng(2), []
    for _ in range(50):
        size = size_of(rng, 90)
        data = file_of(rng, format, size)
        cases += [(mutated(rng, data), size) for _ in range(20)]
    found = [outcome(*case, seed) for seed, case in enumerate(cases)]
    assert sum(isinstance(fault, str) for fault in found) > 300
    monkeypatch.setattr(compiled, "MODULES", {})
    differing = [seed for seed, case in enumerate(cases) if outcome(*case, seed) != found[seed]]
    assert differing == []
