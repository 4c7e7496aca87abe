"""What `audit` measures of one pair, and how it finds copies."""

import io
import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps

from shard_tools.audit.pair import measure_pair
from shard_tools.audit.perceptual_hash import PERCEPTUAL_HASH, group_copies
from shard_tools.audit.pictures import StoredPicture
from shard_tools.audit.transform import Transform
from tests.paths import ROOT
from tests.tools.scenes import SIZE, jpeg, labelled, painted, scene, view

REAL = ROOT.parent / "shared/drift/real"


def stored(picture, quality=90):
    data = picture if isinstance(picture, bytes) else jpeg(picture, quality)
    return StoredPicture(data, Image.open(io.BytesIO(data)).size[::-1], False, "jpg")


def measure(source, target):
    return measure_pair(stored(source), stored(target, 80))


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("transform", "size"),
    [
        ((1, 1, 0, 0), None),
        ((1, 1, 0.003, -0.002), None),
        ((0.95, 0.95, 0.02, 0.01), (400, 300)),
        ((1.06, 0.97, -0.03, 0.02), (288, 224)),
        ((0.75, 1, 0, 0), (256, 256)),
        ((0.8, 0.8, 0.02, 0), None),
    ],
)
def test_drift_is_found_beside_an_edit(transform, size):
    whole = scene(1)
    found = measure(view(whole), painted(view(whole, transform, size)))
    truth = Transform(*transform)
    assert found.transform.distance(truth, SIZE[::-1]) < 0.5
    assert found.drift == pytest.approx(truth.distance(Transform(), SIZE[::-1]), abs=0.5)
    assert found.edited_share == pytest.approx(0.2, abs=0.05)
    assert found.mirrored is False


def test_the_background_counts_and_not_an_object_that_moved():
    before, thing = view(scene(2)), view(scene(3)).crop((0, 0, 160, 140))
    after = before.copy()
    before.paste(thing, (40, 40))
    after.paste(thing, (49, 45))
    assert measure(before, after).drift < 0.5


def test_a_large_object_that_moved_before_a_soft_background_is_not_drift():
    size = (480, 360)
    before, thing = view(scene(2, size)).filter(ImageFilter.GaussianBlur(5)), view(scene(3))
    after = before.copy()
    before.paste(thing, (70, 55))
    after.paste(thing, (82, 61))
    assert (measure(before, after).drift or 0) < 1


def test_tiles_give_no_answer_unless_something_lies_on_them():
    tiles = Image.fromarray(np.tile(np.asarray(scene(0))[:20, :20], (16, 20, 1)))
    shifted = (1, 1, 0.045, 0)  # by over half a tile
    assert measure(view(tiles), view(tiles, shifted)).drift is None
    tiles.paste(scene(1).crop((0, 0, 200, 150)), (100, 80))
    found = measure(view(tiles), view(tiles, shifted)).transform
    assert found.distance(Transform(*shifted), SIZE[::-1]) < 0.5


def test_a_page_of_text_that_only_drifted_has_no_edit():
    page, rng = Image.new("RGB", (780, 680), "white"), np.random.default_rng(0)
    lines = ["".join(rng.choice(list("abcdefghinorstu  "), 110)) for _ in range(26)]
    ImageDraw.Draw(page).text(
        (0, 0), "\n".join(lines), "black", ImageFont.load_default(16), spacing=11
    )
    drifted = (0.97, 0.98, 0.011, -0.007)
    found = measure(view(page), view(page, drifted))
    assert found.transform.distance(Transform(*drifted), (600, 700)) < 0.5
    assert found.edited_share == 0


def test_no_answer_is_invented():
    source, flat = view(scene(4)), Image.new("RGB", SIZE, "grey")
    thing, moved = flat.copy(), flat.copy()
    thing.paste(source.crop((0, 0, 90, 90)), (100, 60))
    moved.paste(source.crop((0, 0, 90, 90)), (108, 66))
    stripes = Image.fromarray(np.asarray(source)[:1].repeat(SIZE[1], axis=0))
    pairs = [(source, view(scene(5))), (source, source.rotate(4)), (flat, flat), (thing, moved)]
    for pair in [*pairs, (stripes, stripes), (source.resize((20, 3)), source.resize((1, 1)))]:
        found = measure(*pair)
        assert (found.transform, found.drift, found.mirrored) == (None, None, False)


def test_a_slight_turn_is_not_taken_for_a_shift():
    whole = scene(4)
    assert measure(view(whole), view(whole.rotate(0.4, Image.BICUBIC))).drift is None


def test_a_mirrored_target_has_no_drift_and_a_symmetric_picture_is_not_mirrored():
    source = view(scene(6))
    found = measure(source, painted(ImageOps.mirror(source)))
    assert (found.mirrored, found.drift) == (True, None)
    symmetric = Image.blend(source, ImageOps.mirror(source), 0.5)
    found = measure(symmetric, symmetric)
    assert found.mirrored is False and found.drift < 0.5


def test_drift_and_tint_are_no_edit_but_a_brighter_picture_is():
    whole = scene(7)
    target = view(whole, (0.97, 0.97, 0.01, 0))
    found = measure(view(whole), target.point(lambda level: level + 6))
    assert found.edited_share == 0 and found.tint == pytest.approx(6, abs=1)
    assert measure(view(whole), ImageEnhance.Brightness(target).enhance(1.4)).edited_share > 0.9


@pytest.mark.parametrize("size", [SIZE, pytest.param((1400, 1000), marks=pytest.mark.slow)])
def test_one_changed_letter_is_an_edit(size):
    source = view(scene(8, size))
    assert measure(labelled(source, "Room 38"), labelled(source, "Room 38")).edited_share == 0
    assert measure(labelled(source, "Room 38"), labelled(source, "Room 31")).edited_share > 0


@pytest.mark.slow
@pytest.mark.skipif(not REAL.exists(), reason="needs ../shared")
def test_real_pairs_agree_with_two_other_methods():
    for key, truth in json.loads((REAL / "truth.json").read_text()).items():
        pair = [stored((REAL / f"{key}.{side}.jpg").read_bytes()) for side in ("src", "tgt")]
        found = measure_pair(*pair).transform
        assert found.distance(Transform(*truth["transform"]), pair[0].size) < 1, key


def test_copies_are_grouped_and_other_pictures_are_not():
    pictures = [view(scene(seed)) for seed in range(4)]
    pictures += [Image.new("RGB", SIZE, colour) for colour in ("white", "black")]
    copies = [stored(picture.resize((100, 80)), 40) for picture in pictures]
    found = [measure_pair(one, None).source_hash for one in [*map(stored, pictures), *copies]]
    assert group_copies(np.frombuffer(b"".join(found), PERCEPTUAL_HASH)).tolist() == [*range(6)] * 2


def test_copies_are_found_among_many_without_comparing_all():
    rng, hashes = np.random.default_rng(0), np.zeros(20_000, PERCEPTUAL_HASH)
    hashes["bits"] = rng.integers(0, 2**64, (len(hashes), 4), np.uint64)
    hashes[10_000:] = hashes[:10_000]
    for _ in range(3):
        hashes["bits"][10_000:] ^= np.uint64(1) << rng.integers(0, 64, (10_000, 4), np.uint64)
    assert group_copies(hashes).tolist() == [*range(10_000)] * 2
