"""Awkward files with known answers, through `wl.read` and through the loader's fast path."""

import json
import logging

import numpy as np
import pytest
import torch

import wdsloader as wl
from tests.paths import CASES, SHARED

pytestmark = pytest.mark.slow

_PUBLIC = SHARED / "cases/expected.json"
_ALL = [(CASES, case) for case in json.loads((CASES / "expected.json").read_text())["cases"]]
if _PUBLIC.exists():
    _ALL += [
        (_PUBLIC.parent, c)
        for c in json.loads(_PUBLIC.read_text())["cases"]
        if c["id"].startswith("public")
    ]
_NAMES = {"src": "source", "tgt": "target", "prompt": "prompt"}

each_case = pytest.mark.parametrize(
    ("root", "case"),
    [
        pytest.param(root, case, id=case["id"])
        for root, case in _ALL
        if case["input"] in ("shards", "manifest")
    ],
)


def box(frame, row, column):
    def span(i, n):
        return slice(i * n // 16, max((i + 2) * n // 16, i * n // 16 + 1))

    return frame[:, span(row, frame.shape[1]), span(column, frame.shape[2])].float().mean((1, 2))


def check_frame(frame, rgb, tolerance):
    found = [box(frame, row, column).tolist() for row in (3, 11) for column in (3, 11)]
    assert np.abs(np.array(found) - rgb).max() <= tolerance


def check_picture(pixels, fps, expected):
    assert pixels.shape == (3, expected.get("frames", 1), expected["height"], expected["width"])
    check_frame(pixels[:, 0], expected["rgb"], expected["tol"])
    check_frame(pixels[:, -1], expected.get("rgb_last", expected["rgb"]), expected["tol"])
    if expected.get("fps") and expected["frames"] > 1:
        assert fps == pytest.approx(expected["fps"], rel=0.01)
    if "centre_grey" in expected:
        greys = [float(box(frame, 7, 7).mean()) for frame in pixels.unbind(1)]
        assert greys == pytest.approx(expected["centre_grey"], abs=4)


def fields_of(case):
    return {
        _NAMES[name]: suffix
        for name, suffix in case.get(
            "fields", {"src": "src", "tgt": "tgt", "prompt": "txt"}
        ).items()
    }


def run(case, caplog, produce):
    """The samples, after checking that what should be reported is."""
    if case["outcome"] == "error":
        with pytest.raises(wl.DataError) as raised:
            produce()
        assert all(word in str(raised.value) for word in case["problem"]["mentions"])
        return []
    with caplog.at_level(logging.WARNING, "wdsloader"):
        samples = produce()
    reports = [message for message in caplog.messages if message.startswith("skipped")]
    assert len(reports) == len(case.get("skipped", []))
    for skipped in case.get("skipped", []):
        field = next(name for name in _NAMES.values() if name in skipped["cause"])
        assert any(f".tar: sample {skipped['key']}: {field} " in report for report in reports)
    return list(zip(samples, case["samples"], strict=True))


@each_case
def test_read(root, case, caplog):
    files = [root / file for file in case["files"]]
    for sample, expected in run(case, caplog, lambda: list(wl.read(files, fields=fields_of(case)))):
        assert sample["key"] == expected["key"]
        assert expected["prompt"] in (None, sample.get("prompt"))
        for name in ("src", "tgt"):
            if expected.get(name):
                clip = sample[_NAMES[name]]
                check_picture(clip.pixels, clip.fps, expected[name])
                assert clip.times == pytest.approx(
                    expected[name].get("times", clip.times), abs=0.002
                )


@each_case
def test_loader(root, case, caplog):
    files = [root / file for file in case["files"]]
    options = {"batch_size": 1, "shuffle": False, "bucket": False, "dtype": torch.uint8}
    if case["outcome"] == "skip" and not case["samples"]:  # There is nothing to fill in with.
        with pytest.raises(wl.DataError, match=f"sample {case['skipped'][0]['key']}"):
            list(wl.Loader(files, **options))
        return

    def batches():
        fields = fields_of(case)
        if "target" in fields:
            fields["target"] = wl.Field(fields["target"], fit="stretch", sync="time")
        loader = wl.Loader(files, fields=fields, **options)
        planned = [batch["size"] for batch in loader.plan()]
        pairs = [(b, size) for b, size in zip(loader, planned, strict=True) if b["valid"].all()]
        assert all(torch.equal(batch["size"], size) for batch, size in pairs)
        return [batch for batch, _ in pairs]

    for batch, expected in run(case, caplog, batches):
        assert batch["key"] == [expected["key"]]
        source, target = expected["src"], expected.get("tgt") or expected["src"]
        if source.get("frames") != target.get("frames"):  # Pairing takes the time that both cover.
            assert batch["size"][0, 0] == min(source["frames"], target["frames"])
            continue
        check_picture(batch["source"][0], float(batch["fps"]), source)
        if expected.get("tgt"):
            mapped = target | {"height": source["height"], "width": source["width"]}
            check_picture(batch["target"][0], float(batch["fps"]), mapped)
