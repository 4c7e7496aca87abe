import json
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

import wdsloader as wl
from tests.paths import GOLDEN
from wdsloader.geometry.draws import Draws, mix
from wdsloader.geometry.geometry import PILLOW_FILTERS
from wdsloader.geometry.policy import describe

RULES = json.loads((GOLDEN / "geometry.json").read_text())
TEMPLATES = json.loads((GOLDEN / "templates.json").read_text())
COSMOS = json.loads((GOLDEN / "aspect_tables.json").read_text())


def outcome(policy, size):
    try:
        return policy.geometry(*size)
    except ValueError:
        return None


@pytest.mark.parametrize(
    ("rule", "policy"), [("cover_crop", wl.Cover), ("smallest_side_crop", wl.SmallestSide)]
)
def test_cropping_policies_match_golden(rule, policy):
    for case in RULES[rule]:
        found = policy(*case["target"]).geometry(*case["size"])
        expected = [case["resized"], case["offset"], case["target"]]
        assert [list(found.resized), list(found.offset), list(found.size)] == expected, case


def test_area_matches_golden():
    for case in RULES["area_resize"]:
        found = outcome(wl.Area(*case["area"], unit=case["unit"]), case["size"])
        if "error" in case:
            assert found is None, case
        else:
            assert [list(found.resized), list(found.size)] == [case["resized"], case["cropped"]]
            assert found.offset == (0, 0)


@pytest.mark.parametrize("variant", ["ernie", "qwen2_vl"])
def test_smart_matches_golden(variant):
    for case in RULES["smart_resize"]:
        policy = wl.Smart(case["factor"], case["min_pixels"], case["max_pixels"], variant=variant)
        found = outcome(policy, case["size"])
        expected = case.get(variant, "error" if "error" in case else case["resized"])
        assert (list(found.size) if found else "error") == expected, case


def test_fit_pad_matches_golden():
    for case in RULES["fit_pad"]:
        found = outcome(wl.FitPad(*case["target"], case["rotate_tall"]), case["size"])
        if "error" in case:
            assert found is None, case
        else:
            assert (list(found.resized), found.rotated) == (case["scaled"], case["rotated"]), case
            assert found.image_info == pytest.approx(case["image_info"], rel=1e-6)


def test_fit_pad_jitter_matches_golden():
    for case in RULES["fit_pad_jitter"]:
        policy = wl.FitPad(
            *case["target"], case["rotate_tall"], (0.5, 2), case["shrink_both_sides"]
        )
        found = policy.jittered(*case["size"], case["factor"], case["u"])
        assert [list(found.resized), list(found.offset)] == [case["scaled"], case["offset"]], case
        assert found.image_info == pytest.approx(case["image_info"], rel=1e-6)


def test_square_pad_matches_golden():
    for case in RULES["square_pad"]:
        found = wl.SquarePad().geometry(*case["size"])
        assert found.size == found.content == (case["side"], case["side"])
        assert found.offset == (-case["top"], -case["left"])


def test_square_pad_can_scale_to_a_side():
    found = wl.SquarePad(side=100).geometry(200, 400)
    assert (found.resized, found.offset, found.size) == ((50, 100), (-25, 0), (100, 100))


def test_frame_counts_match_golden():
    for case in RULES["frame_count"]:
        assert wl.Frames(case["requested"], case["unit"]).used(case["available"]) == case["used"]


@pytest.mark.parametrize("family", ["infinity", "infinity_star"])
def test_infinity_templates_match_golden(family):
    by_label = {entry["h_div_w"]: entry["by_pn"] for entry in TEMPLATES[family]["templates"]}
    for size in TEMPLATES[family]["pn"]:
        policy = wl.Template(family, size)
        for case in TEMPLATES["nearest"]:
            assert (
                list(policy.geometry(*case["size"]).size) == by_label[case[family]][size]["pixel"]
            )
        for label, sizes in by_label.items():
            pixel, scales = sizes[size]["pixel"], sizes[size]["scales"]
            assert list(wl.Template(family, size, label).geometry(9, 5).size) == pixel
            assert policy.scales(*pixel, frames=1001) == scales
            assert policy.scales(*pixel) == [[1, h, w] for _, h, w in scales]


def test_cosmos_templates_match_golden():
    for release, kinds in COSMOS.items():
        for kind, resolutions in kinds.items():
            for name, ratios in resolutions.items():
                for ratio, size in ratios.items():
                    width, height = (100 * int(side) for side in ratio.split(":"))
                    found = wl.Template(f"{release}_{kind}", name).geometry(height, width)
                    assert found.size == (size["height"], size["width"])


def test_own_templates_and_ties():
    policy = wl.Template([(64, 128), (96, 64)])
    assert policy.geometry(10, 10).size == (64, 128)  # midway between 0.5 and 1.5
    assert policy.geometry(11, 10).size == (96, 64)
    assert pickle.loads(pickle.dumps(policy)) == policy


def test_random_crop_and_filter_reach_every_choice():
    policy = wl.Cover(8, 8, crop="random", filter="random")
    drawn = [policy.draw(8, 12, Draws(mix(i))) for i in range(200)]
    assert {geometry.offset for geometry in drawn} == {(0, x) for x in range(5)}
    assert {geometry.filter for geometry in drawn} == set(PILLOW_FILTERS)


def test_one_of_follows_its_weights_one_by_one_and_in_bulk():
    policy = wl.OneOf([wl.Cover(8, 8), wl.Cover(16, 16)], [1, 3])
    keys = mix(np.arange(4000, dtype=np.uint64))
    chosen = policy.choose(Draws(keys))
    assert chosen.mean() == pytest.approx(0.75, abs=0.02)
    sides = [policy.draw(9, 9, Draws(int(key))).size[0] for key in keys[:100]]
    assert sides == (8 + 8 * chosen[:100]).tolist()


def test_descriptions_leave_out_defaults_and_addresses():
    class Own(wl.ResizePolicy):
        def __init__(self):
            self.side, self.helper = 3, object()

        def geometry(self, height, width): ...

    @dataclass
    class Half:
        def geometry(self, height, width): ...

    assert describe(wl.Area(480, 832, filter="box")) == "Area(height=480, width=832, filter='box')"
    assert describe(Own()) == "Own(helper=object, side=3)"
    assert "Half()" in describe(wl.OneOf([Half()]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: wl.Cover(0, 8), "height must be at least 1"),
        (lambda: wl.Cover(8.5, 8), "whole number"),
        (lambda: wl.Cover(8, 8, filter="cubic"), "bicubic.*'cubic'"),
        (lambda: wl.Area(8, 8, crop="middle"), "top_left"),
        (lambda: wl.Template("infinty", "1M"), "infinity_star"),
        (lambda: wl.Template("infinity", "2M"), "0.25M"),
        (lambda: wl.Template("infinity", "1M", aspect=7), "near one of"),
        (lambda: wl.Template([(8,)]), r"\(H, W\)"),
        (lambda: wl.FitPad(8, 8, jitter=(2, 1)), "lo <= hi"),
        (lambda: wl.SquarePad(256), "0 to 255"),
        (lambda: wl.Smart(28, 9, 8), "over max_pixels"),
        (lambda: wl.OneOf([wl.Cover(8, 8)], [1, 2]), "1 numbers"),
        (lambda: wl.Frames([0, 5]), "at least 1"),
        (lambda: wl.Frames(5, pick="last"), "random_start"),
        (lambda: wl.Frames(5, fps=0), "above 0"),
    ],
)
def test_bad_options_say_what_is_allowed(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize("size", [(31, 47), (90, 100), (20, 75), (75, 20), (60, 33)])
def test_lanczos_exact_gives_pillows_pixels_at_hard_edges(size):
    squares = 255 * np.random.default_rng(0).integers(0, 2, (20, 25, 3), np.uint8)
    picture = Image.fromarray(squares.repeat(3, axis=0).repeat(3, axis=1))
    found = wl.Stretch(*size, filter="lanczos_exact")(picture)
    expected = picture.resize(size[::-1], Image.LANCZOS)
    assert np.abs(np.asarray(found, int) - np.asarray(expected)).mean() < 0.02
