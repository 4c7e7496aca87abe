from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from wdsloader.geometry.geometry import FILTERS, PILLOW_FILTERS
from wdsloader.media.output import ARRAY_DTYPES, PixelFormat
from wdsloader.media.resample import scaling as module
from wdsloader.media.resample.scaling import BACKENDS, normalisation_table, resample, resample_ycbcr

COMPILED = BACKENDS[:-1]
sides = st.integers(1, 150)
sizes = st.tuples(sides, sides)
filters = st.sampled_from(FILTERS)


def run(path, function, source, out, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "backend", lambda: path)
        function(source, out, **options)
    return out


def noise(*shape, low=0, high=256):
    return np.random.default_rng(0).integers(low, high, shape, np.uint8)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("path", BACKENDS)
@given(
    size=sizes,
    resized=sizes,
    filter=st.sampled_from(PILLOW_FILTERS),
    flip=st.booleans(),
    trim=st.sampled_from([0, 0.125, 0.25]),
)
@example(size=(2, 60000), resized=(5, 3), filter="lanczos", flip=False, trim=0)
@example(size=(60000, 1), resized=(3, 1), filter="box", flip=False, trim=0)
@example(size=(1, 2), resized=(70, 3000), filter="bicubic", flip=True, trim=0)
def test_window_matches_pillow(path, size, resized, filter, flip, trim):
    picture = noise(*size, 3, low=64, high=192)  # no clipping, so the passes' order is immaterial
    box = (trim, 2 * trim, size[0] - 2 * trim, size[1] - trim)
    y, x = resized[0] // 4, resized[1] // 4
    method = Image.Resampling[filter.upper()]
    scaled = Image.fromarray(picture).resize(
        resized[::-1], method, (box[1], box[0], box[3], box[2])
    )
    expected = np.asarray(scaled, int)[y:, x:][:, :: -1 if flip else 1].transpose(2, 0, 1)
    options = {"resized": resized, "offset": (y, x), "filter": filter, "box": box}
    out = run(path, resample, picture, np.empty(expected.shape, np.uint8), flip=flip, **options)
    assert np.abs(out - expected).max() <= (0 if filter == "nearest" else 2)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("path", BACKENDS)
@given(size=sizes, resized=sizes, filter=filters, reach=st.floats(0, 1))
def test_past_its_edges_a_picture_goes_on(path, size, resized, filter, reach):
    box = np.multiply([-reach, -reach, 1 + reach, 1 + reach], size * 2).tolist()
    out, picture = np.empty((3, *resized), np.uint8), np.full((*size, 3), 77, np.uint8)
    assert (run(path, resample, picture, out, resized=resized, filter=filter, box=box) == 77).all()


@pytest.mark.parametrize("path", BACKENDS)
@pytest.mark.parametrize("resized", [(20, 31), (90, 100)])
def test_the_aliased_filter_is_that_of_torch(path, resized):
    import torch

    picture = noise(70, 83, 3)
    planes = torch.from_numpy(picture).permute(2, 0, 1)[None].float()
    expected = torch.nn.functional.interpolate(planes, resized, mode="bilinear")[0].numpy()
    options = {"resized": resized, "filter": "bilinear_aliased"}
    assert np.abs(run(path, resample, picture, noise(3, *resized), **options) - expected).max() <= 1


@pytest.mark.skipif(not COMPILED, reason="no compiled kernel")
@settings(max_examples=150)
@given(sizes, sizes, filters, st.sampled_from(list(ARRAY_DTYPES)), st.integers(0, 3), st.data())
def test_compiled_paths_give_the_same_bits_in_bounds(size, resized, filter, dtype, kind, data):
    format = PixelFormat(dtype, (0.48, 0.45, 0.4), (0.27, 0.26, 0.28))
    channels = data.draw(st.sampled_from([1, 3]))
    function, options = resample, {"resized": resized, "filter": filter}
    if kind == 3:
        chroma = noise(2, *(-(-side // data.draw(st.sampled_from([1, 2, 4]))) for side in size))
        function, source = resample_ycbcr, [noise(*size), *chroma]
        options |= {"matrix": "bt709", "full_range": False, "chroma_location": "topleft"}
    else:
        source = [noise(*size, 3)[::-1], noise(*size, 1), noise(3, *size).transpose(1, 2, 0)][kind]
    levels = run("portable", function, source, np.empty((channels, *resized), np.uint8), **options)
    expected = np.full((channels, resized[0] + 2, resized[1] + 2), 7, ARRAY_DTYPES[dtype])
    outs = {path: expected.copy() for path in COMPILED}
    expected[:, 1:-1, 1:-1] = normalisation_table(format)[
        np.arange(channels)[:, None, None], levels
    ]
    for path, out in outs.items():
        run(path, function, source, out[:, 1:-1, 1:-1], format=format, **options)
        assert out.tobytes() == expected.tobytes(), path


@pytest.mark.parametrize("path", COMPILED)
def test_ycbcr_matches_pillow(path):
    picture = noise(40, 70, 3)
    expected = np.asarray(Image.frombytes("YCbCr", (70, 40), picture.tobytes()).convert("RGB"), int)
    options = {"resized": (40, 70), "filter": "bilinear", "matrix": "bt601", "full_range": True}
    planes = picture.transpose(2, 0, 1).copy()
    out = run(path, resample_ycbcr, planes, np.empty_like(planes), **options)
    assert np.abs(out.transpose(1, 2, 0) - expected).max() <= 2


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_table_rounds_as_torch_does(dtype):
    import torch

    values = (torch.arange(256.0) - 127.5) * (1 / 127.5)
    table = torch.from_numpy(normalisation_table(PixelFormat(dtype, (0.5,) * 3, (0.5,) * 3)).copy())
    stored = table[0].view(getattr(torch, dtype))
    assert torch.equal(stored, values.to(stored.dtype))
    assert (stored.min(), stored.max()) == (-1, 1)


@pytest.mark.parametrize("bad", [{"offset": (1, 0)}, {"box": (0, 0, 17, 8)}, {"filter": "cubic"}])
def test_bad_requests_are_refused(bad):
    with pytest.raises(ValueError, match="must"):
        resample(noise(8, 8, 3), noise(3, 4, 4), **{"resized": (4, 4), "filter": "box"} | bad)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("path", BACKENDS)
@given(
    size=st.tuples(sides, st.integers(1, 900)),
    filter=st.sampled_from(PILLOW_FILTERS),
    flip=st.booleans(),
)
def test_a_picture_that_keeps_its_scale_keeps_its_levels(path, size, filter, flip):
    picture, (y, x) = noise(*size, 3), (size[0] // 4, size[1] // 3)
    expected = picture[y:, x : size[1] - x][:, :: -1 if flip else 1].transpose(2, 0, 1)
    options = {"resized": size, "offset": (y, x), "filter": filter, "flip": flip}
    out = run(path, resample, picture, np.empty(expected.shape, np.uint8), **options)
    assert (out == expected).all()


@pytest.mark.parametrize("path", BACKENDS)
def test_a_crop_of_a_wide_tall_picture_is_exact(path):
    picture = noise(200, 3000, 3)
    options = {"resized": (200, 3000), "offset": (3, 5), "filter": "lanczos"}
    out = run(path, resample, picture, np.empty((3, 190, 2990), np.uint8), **options)
    assert np.array_equal(out.transpose(1, 2, 0), picture[3:193, 5:2995])


def test_lanczos_on_a_torch_without_it(monkeypatch):
    monkeypatch.setattr("wdsloader.media.resample.torch_path._has_native", lambda filter: False)
    picture = noise(90, 70, 3, low=64, high=192)
    expected = np.asarray(Image.fromarray(picture).resize((30, 40), Image.Resampling.LANCZOS), int)
    out = run("torch", resample, picture, noise(3, 40, 30), resized=(40, 30), filter="lanczos")
    assert np.abs(out.transpose(1, 2, 0) - expected).max() <= 1


@pytest.mark.skipif(not COMPILED, reason="no compiled kernel")
def test_threads_agree_while_weights_are_evicted():
    picture = noise(200, 200, 3)

    def scale(side):
        out = np.empty((3, side, side + 1), np.uint8)
        resample(picture, out, resized=out.shape[1:], filter="lanczos")
        return out.tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(scale, range(1, 200))) == list(map(scale, range(1, 200)))
