"""Pairs whose clips were saved at other rates."""

from fractions import Fraction

import numpy as np
import pytest
import torch

import wdsloader as wl
from tests.loader.test_fields import one_batch
from tests.paths import ROOT
from tests.samples import clip_bytes


def counting_clip(count, fps):
    return clip_bytes([np.full((16, 16, 3), 3 * n, np.uint8) for n in range(count)], fps)


def numbers(clip):
    return (clip.float().mean((0, 2, 3)) / 3).round().int().tolist()


def test_the_stored_pair_keeps_all_its_frames():
    folder = ROOT / "tests/data/faults/pair-rounded-rate/input"
    (batch,) = wl.Loader(folder, frames=wl.Frames(81), batch_size=1)
    assert batch["size"][0, 0] == 81
    assert (batch["source"] - batch["target"]).abs().mean((0, 1, 3, 4)).max() < 0.02


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "rates",
    [(Fraction(30000, 1001), 29), (29, Fraction(30000, 1001)), (Fraction(24000, 1001), 23),
     (Fraction(60000, 1001), 59), (Fraction(25, 2), 12), (Fraction(25, 2), 13)],
)  # fmt: skip
@pytest.mark.parametrize(
    "frames", [wl.Frames(81), wl.Frames(9, pick="uniform"), wl.Frames(81, fps=8)]
)
def test_the_same_frames_at_a_rounded_rate_are_paired_in_order(tmp_path, caplog, rates, frames):
    members = {
        f"0.{n}.mp4": counting_clip(81, r) for n, r in zip(("src", "tgt"), rates, strict=True)
    }
    fields = {"source": "src", "target": "tgt"}
    batch = one_batch(tmp_path, members, 1, fields=fields, frames=frames, dtype=torch.uint8)
    assert numbers(batch["source"][0]) == numbers(batch["target"][0])
    assert frames.fps or numbers(batch["source"][0])[-1] == 80
    assert batch["mask"].all() and not caplog.text


def clips_of(source, target, mask=None):
    """One sample, from the (count, rate) of each of its clips."""
    timings = {"src": source, "tgt": target, "mask": mask}
    return {f"0.{name}.mp4": counting_clip(*own) for name, own in timings.items() if own}


def paired(tmp_path, members, sync=None, frames=None, **fields):
    fields = {"source": "src", "target": wl.Field("tgt", sync=sync)} | fields
    options = {"fields": fields, "frames": frames, "dtype": torch.uint8, "on_error": "raise"}
    return one_batch(tmp_path, members, 1, **options)


NTSC = Fraction(30000, 1001)


@pytest.mark.parametrize(
    ("source", "target"),
    [((20, 20), (20, 10)), ((20, 20), (10, 10)), ((45, NTSC), (41, 29)), ((20, 10), (15, 10))],
)
def test_clips_of_unlike_length_or_rate_need_sync(tmp_path, source, target):
    with pytest.raises(wl.DataError, match=r'target has another length or frame rate.*sync="time"'):
        paired(tmp_path, clips_of(source, target))


@pytest.mark.parametrize(("source", "target"), [((45, NTSC), (41, 30)), ((17, 10), (20, 10))])
def test_clips_that_keep_time_and_end_near_each_other_need_none(tmp_path, source, target):
    batch, count = paired(tmp_path, clips_of(source, target)), min(source[0], target[0])
    assert numbers(batch["source"][0]) == numbers(batch["target"][0]) == list(range(count))
    assert batch["mask"].all()


@pytest.mark.mostly_slow
@pytest.mark.parametrize("target", [(20, 10), (13, 7), (30, 50)])
@pytest.mark.parametrize("frames", [None, wl.Frames(5, pick="uniform"), wl.Frames(81, 1, fps=10)])
def test_frame_by_frame_the_source_is_the_clock(tmp_path, target, frames):
    batch = paired(tmp_path, clips_of((20, 20), target), "frame", frames)
    shown = numbers(batch["source"][0])
    assert shown == numbers(batch["target"][0]) and batch["mask"].all()
    assert shown[-1] >= min(20, target[0]) - 2
    assert frames or batch["fps"] == 20


def test_by_time_the_slower_clip_sets_the_pace(tmp_path):
    batch = paired(tmp_path, clips_of((20, 20), (20, 10)), "time")
    assert numbers(batch["source"][0]) == list(range(0, 20, 2))
    assert numbers(batch["target"][0]) == list(range(10))


@pytest.mark.mostly_slow
@pytest.mark.parametrize("sync", ["frame", "time"])
@pytest.mark.parametrize(("timing", "like"), [((20, 20), "source"), ((20, 10), "target")])
def test_a_moving_mask_goes_with_the_clip_whose_timing_it_has(tmp_path, sync, timing, like):
    members = clips_of((20, 20), (20, 10), timing)
    batch = paired(tmp_path, members, sync, region=wl.Field("mask", mask="grey"))
    assert numbers(batch["region"][0]) == numbers(batch[like][0])


def test_a_mask_at_a_rate_of_its_own_needs_sync(tmp_path):
    members = clips_of((20, 20), (20, 20), (20, 8))
    with pytest.raises(wl.DataError, match="region has another length or frame rate"):
        paired(tmp_path / "a", members, region=wl.Field("mask", mask="grey"))
    batch = paired(tmp_path, members, region=wl.Field("mask", mask="grey", sync="frame"))
    assert numbers(batch["region"][0]) == list(range(20))
