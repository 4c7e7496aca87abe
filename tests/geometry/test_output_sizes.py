"""The plan's arithmetic for whole arrays against each policy's own."""

import numpy as np
import pytest

import wdsloader as wl
from wdsloader.geometry.policy import StoredSize

POLICIES = [
    StoredSize(),
    wl.Cover(256, 384),
    wl.SmallestSide(255, 384),
    wl.Stretch(8, 9),
    wl.Area(480, 832),
    wl.Area(64, 64, unit=32),
    wl.Area(384, 384, unit=32, stretch=True),
    wl.Area(256, 256, upscale=False, rounding="down"),
    wl.Area(480, 832, upscale=False, rounding="down", stretch=True, inside=True, stored_unit=8),
    wl.Template([(512, 512), (384, 672), (672, 384)], nearest="w/h", stored_unit=16, stretch=True),
    wl.Template("infinity", "0.25M"),
    wl.Template([(512, 512), (384, 672), (256, 256)]),
    wl.Template([(512, 512), (384, 672)], aspect=1.0),
    wl.Smart(),
    wl.Smart(variant="qwen2_vl"),
    wl.Smart(32, 200_000, 250_000),
    wl.Smart(32, 200_000, 250_000, variant="qwen2_vl"),
    wl.FitPad(192, 320),
    wl.FitPad(192, 320, rotate_tall=True, jitter=(0.9, 1.4)),
    wl.FitPad(192, 320, jitter=(1.1, 1.9), shrink_both_sides=False),
    wl.SquarePad(),
    wl.SquarePad(side=100),
]


class OneByOne(wl.ResizePolicy):
    def __init__(self, policy):
        self.policy = policy

    def geometry(self, height, width):
        return self.policy.geometry(height, width)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("policy", POLICIES, ids=repr)
def test_arrays_of_sizes_give_what_the_policy_gives(policy):
    random = np.random.default_rng(0)
    any_size = np.exp(random.uniform(0, np.log(65_535), (2, 300))).astype(np.int64)
    height, width = np.hstack([any_size, random.integers(1, 40, (2, 300)) * 14])
    found, expected = (one.output_sizes(height, width) for one in (policy, OneByOne(policy)))
    assert expected.content_height.any()
    assert np.array_equal(found, expected)


def test_a_subclass_is_asked_for_its_own_geometry():
    class Halved(wl.Cover):
        def geometry(self, height, width):
            return wl.Cover(self.height // 2, self.width // 2).geometry(height, width)

    assert Halved(64, 32).output_sizes(np.array([9]), np.array([9])).height.tolist() == [32]
