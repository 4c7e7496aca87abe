"""`fit="measured"`, with the true drift of each pair in the columns that `audit` writes."""

import numpy as np
import pytest
import torch
from PIL import Image

import shard_tools
import wdsloader as wl
from tests.samples import clip_bytes, image_bytes, valid_keys, write_tar
from tests.tools import scenes
from wdsloader.geometry.pairs import DRIFT_COLUMNS

SOURCE = (96, 128)
# The drift, the target's size, and the size of the part of the source that both show.
PAIRS = {
    "aligned": ((1, 1, 0, 0), (96, 128), (96, 128)),
    "nudged": ((1, 1, 0.003, -0.004), (96, 128), (96, 128)),
    "shifted": ((1, 1, 0.03, -0.02), (120, 160), (94, 124)),
    "zoomed_in": ((0.9, 0.93, 0.01, 0), (80, 112), (90, 115)),
    "zoomed_out": ((1.08, 1.08, 0, 0.01), (144, 192), (96, 128)),
    "reshaped": ((0.75, 1, 0, 0), (128, 128), (96, 96)),
}
FIELDS = {"source": "src", "target": wl.Field("tgt", fit="measured")}


def scene(size, drift=(1, 1, 0, 0), region=False):
    """Grey waves, as a target with this drift shows them; or a region of the scene."""
    sx, sy, dx, dy = drift
    v, u = (np.indices(size) + 0.5) / np.reshape(size, (2, 1, 1)) - 0.5
    u, v = sx * u + dx, sy * v + dy
    levels = 128 + 50 * np.sin(37 * u + 5 * v) + 50 * np.sin(29 * v - 3 * u)
    if region:
        levels = 255 * ((abs(u - 0.1) < 0.2) & (abs(v) < 0.25))
    return np.dstack([np.rint(levels).astype(np.uint8)] * 3)


def audited(folder, encode=image_bytes, pairs=PAIRS):
    rows = [
        {
            "key": key,
            "src": encode(scene(SOURCE)),
            "tgt": encode(scene(size, drift or (1, 1, 0, 0))),
        }
        | {"mask": image_bytes(scene(size, drift or (1, 1, 0, 0), region=True)), "prompt": key}
        for key, (drift, size, _) in pairs.items()
    ]
    shard_tools.build(rows, folder, key="key", workers=1)
    drifts = {key: map(float, drift) for key, (drift, _, _) in pairs.items() if drift}
    table = [
        {"key": key, **dict(zip(DRIFT_COLUMNS, own, strict=True))} for key, own in drifts.items()
    ]
    shard_tools.annotate(folder, table)
    return folder


@pytest.fixture(scope="module")
def stills(tmp_path_factory):
    return audited(tmp_path_factory.mktemp("stills") / "set")


def shift_between(source, target):
    """In pixels: the largest, over the picture's quarters, that explains their difference."""
    largest = 0.0
    source, target = (picture.float().numpy() for picture in (source, target))
    gradients = np.stack(np.gradient(source), axis=-1)
    for rows in np.array_split(np.arange(2, source.shape[0] - 2), 2):
        for columns in np.array_split(np.arange(2, source.shape[1] - 2), 2):
            part = np.ix_(rows, columns)
            terms = np.column_stack([gradients[part].reshape(-1, 2), np.ones(source[part].size)])
            shift = np.linalg.lstsq(terms, (target - source)[part].ravel(), rcond=None)[0]
            largest = max(largest, np.hypot(*shift[:2]))
    return largest


def shifts(data, fields=FIELDS, **options):
    """By key, for each pair's last frame. The plan must know every size."""
    loader = wl.Loader(data, fields=fields, batch_size=1, dtype=torch.uint8, **options)
    found = {}
    for planned, batch in zip(list(loader.plan()), loader, strict=True):
        assert batch["valid"].all() and torch.equal(planned["size"], batch["size"])
        _, height, width = batch["size"][0]
        pair = (batch[name][0, 1, -1, :height, :width] for name in ("source", "target"))
        found[batch["key"][0]] = shift_between(*pair)
    assert found.keys() == PAIRS.keys()
    return found


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "resize",
    [
        None, wl.Cover(64, 48, crop="random"), wl.Area(200, 200), wl.Stretch(50, 90), wl.Smart(),
        wl.Template([(64, 64), (48, 80)]), wl.SmallestSide(40, 40), wl.SquarePad(side=80),
        wl.FitPad(64, 96, jitter=(1.0, 1.3)), wl.FitPad(80, 80, rotate_tall=True),
        wl.Cover(64, 64, filter="bilinear_aliased"), wl.OneOf([wl.Cover(32, 32), wl.Area(64, 64)]),
    ],
    ids=lambda resize: type(resize).__name__,
)  # fmt: skip
def test_under_any_policy_no_drift_is_left(stills, resize):
    assert max(shifts(stills, resize=resize, flip=0.5).values()) < 0.1


def test_without_it_the_drift_is_there(stills):
    found = shifts(stills, FIELDS | {"target": wl.Field("tgt", fit="stretch")})
    assert found["aligned"] == 0 and 0.45 < found["nudged"] < 0.65 and found["shifted"] > 2


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "encode",
    [
        lambda p: image_bytes(p, "JPEG"),
        lambda p: image_bytes(p, "WEBP"),
        lambda p: clip_bytes([p] * 2),
    ],
    ids=["jpeg", "webp", "clip"],
)
def test_each_decoder_lines_them_up(tmp_path, encode):
    data = audited(tmp_path / "set", encode)
    for resize in (None, wl.Cover(24, 32), wl.Cover(60, 60)):
        assert max(shifts(data, resize=resize).values()) < 0.1


def test_source_and_target_may_change_places(stills):
    fields = {"source": "tgt", "target": wl.Field("src", fit="measured")}
    assert max(shifts(stills, fields).values()) < 0.1


def test_both_are_cropped_to_their_overlap_and_the_mask_follows(stills):
    fields = FIELDS | {"region": wl.Field("mask", fit="measured"), "again": "src"}
    whole, region = scene(SOURCE), scene(SOURCE, region=True)
    for batch in wl.Loader(stills, fields=fields, batch_size=1, dtype=torch.uint8):
        (sx, sy, dx, dy), _, (height, width) = PAIRS[batch["key"][0]]
        assert batch["size"].tolist() == [[1, height, width]]
        top, left = (
            max(0, round(96 * (0.5 + dy - sy / 2))),
            max(0, round(128 * (0.5 + dx - sx / 2))),
        )
        part = np.s_[top : top + height, left : left + width, 0]
        assert np.array_equal(batch["source"][0, 0, 0], whole[part])
        assert torch.equal(batch["again"], batch["source"])
        assert (batch["region"][0, 0, 0].numpy() != region[part]).mean() < 0.012


def test_a_pair_with_no_answer_is_treated_as_without_it(tmp_path, caplog):
    pairs = PAIRS | {"alike": (None, (48, 64), None), "unlike": (None, (64, 64), None)}
    loader = wl.Loader(audited(tmp_path / "set", pairs=pairs), fields=FIELDS, batch_size=1)
    assert set(valid_keys(loader.plan())) == set(valid_keys(loader)) == pairs.keys() - {"unlike"}
    assert "target has another aspect ratio" in caplog.text


def test_a_set_that_was_not_audited_is_refused(tmp_path):
    picture = Image.fromarray(scene(SOURCE))
    shard_tools.build([{"src": picture, "tgt": picture, "prompt": "x"}], tmp_path, workers=1)
    with pytest.raises(ValueError, match="wdsloader audit"):
        wl.Loader(tmp_path, fields=FIELDS, batch_size=1)


def test_only_the_target_was_measured(stills):
    with pytest.raises(ValueError, match="one target"):
        wl.Loader(
            stills,
            fields=FIELDS | {"more": wl.Field("mask", kind="picture", fit="measured")},
            batch_size=1,
        )


def test_the_drift_holds_only_for_the_members_that_were_audited(tmp_path):
    whole = scenes.scene(0, (160, 128))
    before, after = scenes.view(whole), scenes.view(whole, (0.96, 0.96, 0.02, 0))
    pictures = {"before": before, "after": after, "other": before}
    write_tar(tmp_path / "a.tar", {f"0.{name}.jpg": scenes.jpeg(p) for name, p in pictures.items()})
    shard_tools.index(tmp_path, workers=1)
    shard_tools.audit(tmp_path, fields={"source": "before", "target": "after"}, workers=1)

    def shift(source, target):
        fields = {"source": source, "target": wl.Field(target, fit="measured")}
        (batch,) = wl.Loader(tmp_path, fields=fields, batch_size=1, dtype=torch.uint8)
        return shift_between(batch["source"][0, 1, 0], batch["target"][0, 1, 0])

    assert shift("before", "after.jpg") < 0.2 and shift("after", "before") < 0.2
    with pytest.raises(wl.DataError, match="measured 'after' against 'before'"):
        shift("before", "other")


def test_precompute_encodes_the_pair_as_the_loader_gives_it(stills, tmp_path):
    def encode(batch):
        return {"src": batch["source"][:, :, 0].float(), "tgt": batch["target"][:, :, 0].float()}

    shard_tools.precompute(stills, tmp_path, encode, fields=FIELDS, resize=wl.Area(64, 64, 8))
    samples = list(wl.read(tmp_path, fields={"source": "src", "target": "tgt"}))
    assert len(samples) == len(PAIRS)
    for sample in samples:
        assert shift_between(sample["source"][1].squeeze(), sample["target"][1].squeeze()) < 0.1
