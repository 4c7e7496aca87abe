import numpy as np
import pytest

import wdsloader as wl
from wdsloader.geometry.draws import Draws
from wdsloader.geometry.frames import FrameTimes, select_frames


def clip(group, frames=1440, fps=24):
    return FrameTimes(np.arange(frames) / fps, frames / fps, np.arange(0, frames, group))


def snapped(count, pick, *clips, seed=0, fps=None):
    rule = wl.Frames(count, unit=1, fps=fps, pick=pick, snap=True)
    return select_frames(rule, clips, count, Draws(seed)).frames.tolist()


def starts(*clips, **options):
    return {snapped(33, "random_start", *clips, seed=seed, **options)[0] for seed in range(200)}


def test_a_run_starts_at_any_key_frame_that_leaves_it_room():
    assert starts(clip(250)) == {0, 250, 500, 750, 1000, 1250}
    assert starts(clip(250, 1270)) == {0, 250, 500, 750, 1000}


def test_a_resampled_run_starts_at_the_first_instant_after_a_key_frame():
    assert starts(clip(250), fps=8) == {0, 252, 501, 750, 1002, 1251}


def test_clips_with_different_key_frames_start_where_both_are_cheap():
    found = starts(clip(48), clip(250))
    assert len(found) >= 6
    assert all(start % 48 + start % 250 < 60 for start in found)


def test_uniform_frames_move_to_the_nearest_key_frames():
    assert snapped(8, "uniform", clip(48)) == [0, 192, 432, 624, 816, 1008, 1248, 1392]
    assert snapped(8, "uniform", clip(250)) == [0, 250, 500, 501, 750, 1000, 1250, 1251]


def test_uniform_frames_still_cover_a_clip_with_few_key_frames():
    assert snapped(5, "uniform", clip(250, 81)) == [0, 20, 40, 60, 80]
    assert max(np.diff(snapped(33, "uniform", clip(250)))) < 70


@pytest.mark.mostly_slow
@pytest.mark.parametrize("pick", ["first", "random_start", "uniform", "random"])
def test_the_count_and_the_order_hold_for_any_key_frames(pick):
    random = np.random.default_rng(0)
    for seed in range(200):
        frames = int(random.integers(2, 60))
        count = int(random.integers(1, frames + 1))
        keys = (np.flatnonzero(random.random(frames) < random.random()) for _ in range(2))
        clips = [clip(1, frames)._replace(key_frames=own) for own in keys]
        chosen = snapped(count, pick, *clips, seed=seed)
        assert len(chosen) == count
        assert chosen == sorted(set(chosen) & set(range(frames)))


def test_snap_is_a_bool():
    with pytest.raises(TypeError, match="snap must be True or False"):
        wl.Frames(5, snap="yes")
