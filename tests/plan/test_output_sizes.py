"""The plan's arithmetic for whole arrays against each policy's own."""

import numpy as np
import pytest

import wdsloader as wl
from wdsloader.geometry.output_sizes import OUTPUT_SIZES
from wdsloader.geometry.policy import StoredSize
from wdsloader.plan.sizing import output_sizes

POLICIES = [
    StoredSize(),
    wl.Cover(256, 384),
    wl.SmallestSide(255, 384),
    wl.Stretch(8, 9),
    wl.Area(480, 832),
    wl.Area(64, 64, unit=32),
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


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
def test_arrays_of_sizes_give_what_the_policy_gives(policy):
    random = np.random.default_rng(0)
    any_size = np.exp(random.uniform(-1, np.log(65_535), (2, 1500))).astype(np.int64)
    height, width = np.hstack([any_size, random.integers(1, 40, (2, 1500)) * 14])
    found, expected = (output_sizes(one, height, width) for one in (policy, OneByOne(policy)))
    found[found[:, 2] == 0] = 0
    assert 0 < np.count_nonzero(expected[:, 2]) < len(expected)
    assert np.array_equal(found, expected)


def test_every_policy_with_such_arithmetic_is_compared():
    assert {type(policy) for policy in POLICIES} == set(OUTPUT_SIZES)
