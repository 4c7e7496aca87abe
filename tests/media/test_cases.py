import numpy as np
import pytest

from tests.media.cases import (
    ALL_CASES,
    box_mean,
    draw,
    members,
    pillow_resize,
    probe,
    quadrants,
    read,
)
from wdsloader.errors import SampleFault
from wdsloader.media.video.clip import Video

pytestmark = pytest.mark.slow

PICTURE_CASES = [
    pytest.param(case, id=case["id"])
    for case in ALL_CASES
    if case["id"].startswith(("image", "video", "public")) and case["outcome"] != "error"
]


def check_colours(pixels, expected):
    tolerance = expected["tol"]
    np.testing.assert_allclose(quadrants(pixels[:, 0]), expected["rgb"], atol=tolerance)
    if "rgb_last" in expected:
        np.testing.assert_allclose(quadrants(pixels[:, -1]), expected["rgb_last"], atol=tolerance)
    if "centre_grey" in expected:
        greys = [box_mean(frame, 7, 7).mean() for frame in pixels.swapaxes(0, 1)]
        np.testing.assert_allclose(greys, expected["centre_grey"], atol=4)


def check_member(data, expected):
    size, frames = (expected["height"], expected["width"]), expected.get("frames", 1)
    found = probe(data)
    assert (found.height, found.width, found.frames) == (*size, frames)
    assert found.kind == ("video" if "frames" in expected else "image")
    pixels = read(data)
    assert pixels.shape == (3, frames, *size)
    check_colours(pixels, expected)
    check_colours(draw(data), expected)
    if min(size) >= 64:
        smaller = tuple(side // 5 if min(size) > 700 else side * 3 // 4 for side in size)
        drawn = draw(data, smaller)
        for frame in (0, -1):
            reference = quadrants(pillow_resize(pixels[:, frame], smaller))
            np.testing.assert_allclose(quadrants(drawn[:, frame]), reference, atol=expected["tol"])
    if expected.get("fps"):
        assert found.fps == pytest.approx(expected["fps"], rel=1e-4)
        assert found.seconds == pytest.approx(frames / expected["fps"], rel=1e-4)
    if "times" in expected:
        np.testing.assert_allclose(Video(data).times, expected["times"], atol=0.002)


@pytest.mark.parametrize("case", PICTURE_CASES)
def test_case(case):
    files = members(case)
    for sample in case["samples"]:
        for field in ("src", "tgt"):
            if sample.get(field):
                suffix = case.get("fields", {}).get(field, field)
                check_member(files[sample["key"], suffix], sample[field])
    for skipped in case.get("skipped", []):
        side, _, cause = skipped["cause"].partition(" ")
        data = files[skipped["key"], "src" if side == "source" else "tgt"]
        for path in (read, draw, *[probe] * case["id"].startswith("video")):
            with pytest.raises(SampleFault) as fault:
                path(data)
            assert str(fault.value).startswith(cause)
