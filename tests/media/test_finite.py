"""The search for NaN and infinity agrees with NumPy's, compiled or not."""

import numpy as np
import pytest

from wdsloader.media import finite


@pytest.fixture(params=["compiled", "numpy"], autouse=True)
def way(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(finite, "_IS_COMPILED", False)
        monkeypatch.setattr(finite, "_CACHED_BYTES", 64)
    elif not finite._IS_COMPILED:
        pytest.skip("installed without a compiler")


def finite_by_numpy(floats):
    is_bfloat16 = floats.dtype == np.uint16
    return np.isfinite((floats.astype("u4") << 16).view("f4") if is_bfloat16 else floats)


@pytest.mark.parametrize("dtype", ["u2", "f2"])
def test_every_half(dtype):
    every = np.arange(2**16, dtype="u2").view(dtype)
    good = finite_by_numpy(every)
    assert finite.is_finite(every[good])
    assert not any(finite.is_finite(bad) for bad in every[~good, None])


@pytest.mark.mostly_slow
@pytest.mark.parametrize("dtype", ["u2", "f2", "f4", "f8"])
def test_random_bits_of_any_length_and_alignment(dtype):
    rng, answers = np.random.default_rng(0), set()
    for _ in range(600):
        count, skew = rng.integers(300), rng.integers(8)
        data = bytearray(rng.bytes(skew + count * int(dtype[1])))
        floats = np.frombuffer(data, dtype, count, skew)
        floats[~finite_by_numpy(floats)] = 0
        if count and rng.random() < 0.5:
            bad = np.float32(rng.choice([np.nan, -np.nan, np.inf, -np.inf]))
            place = rng.choice([0, count - 1, rng.integers(count)])
            floats[place] = bad.view("u4") >> 16 if dtype == "u2" else bad
        answers.add(expected := finite_by_numpy(floats).all())
        assert finite.is_finite(floats) == expected
        assert finite.is_finite(floats[::2]) == finite_by_numpy(floats[::2]).all()
    assert answers == {True, False}
