"""Which instants a batch shows."""

import pytest
import torch

import wdsloader as wl
from tests.samples import clock_clip, clock_times, image_bytes, noise, write_tar
from wdsloader.media.video.clip import Video


def load(tmp_path, source, target, *, extra=None, **options):
    members = {"0.src": source, "0.tgt": target, "0.txt": "x", **(extra or {})}
    loader = wl.Loader(
        write_tar(tmp_path / "a.tar", members), batch_size=1, dtype=torch.uint8, **options
    )
    (planned,), (batch,) = loader.plan(), loader
    assert batch["mask"].shape[2] == planned["size"][0, 0]
    return batch


def frame_numbers(batch, name, fps=10):
    return [round(time * fps) for time in clock_times(batch[name][0])]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("frames", "expected", "fps"),
    [
        (None, list(range(20)), 10),
        (wl.Frames(7), [0, 1, 2, 3, 4], 10),
        (wl.Frames(99), list(range(17)), 10),
        (wl.Frames([1, 6, 33]), [0, 1, 2, 3, 4, 5], 10),
        (wl.Frames(99, fps=5), [0, 2, 4, 6, 8, 10, 12, 14, 16], 5),
        (wl.Frames(5, fps=20), [0, 0, 1, 1, 2], 20),
        (wl.Frames(5, pick="uniform"), [0, 5, 10, 14, 19], 10 * 4 / 19),
    ],
)
def test_frame_selection(tmp_path, frames, expected, fps):
    batch = load(tmp_path, clock_clip(20), clock_clip(20), frames=frames)
    assert frame_numbers(batch, "source") == frame_numbers(batch, "target") == expected
    assert batch["fps"].item() == pytest.approx(fps)


@pytest.mark.slow
@pytest.mark.parametrize("pick", ["random_start", "random"])
def test_random_picks_are_shared_and_vary_with_the_seed(tmp_path, pick):
    clip, seen = clock_clip(20), set()
    for seed in range(8):
        batch = load(tmp_path, clip, clip, frames=wl.Frames(5, pick=pick), seed=seed)
        numbers = frame_numbers(batch, "source")
        assert numbers == frame_numbers(batch, "target") == sorted(set(numbers))
        assert pick == "random" or numbers[-1] - numbers[0] == 4
        seen.add(tuple(numbers))
    assert len(seen) > 4


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("source", "target", "count"),
    [
        ((17, 10), (15, 10), 15),
        ((20, 20), (10, 10), 10),
        ((12, 10), (20, 20), 10),
        ((30, 30), (36, 24), 24),
    ],
)
def test_unequal_clips_show_the_same_instants_of_the_time_both_cover(
    tmp_path, source, target, count
):
    fields = {"source": "src", "target": wl.Field("tgt", sync="time")}
    batch = load(tmp_path, clock_clip(*source), clock_clip(*target), fields=fields)
    fps = min(source[1], target[1])
    for name in ("source", "target"):
        assert clock_times(batch[name][0]) == pytest.approx(
            [i / fps for i in range(count)], abs=0.035
        )
    assert batch["fps"].item() == pytest.approx(fps)


def test_a_still_source_has_one_frame_and_a_mask_of_its_own(tmp_path):
    batch = load(tmp_path, image_bytes(noise(64, 96)), clock_clip(9), resize=wl.Cover(16, 24))
    assert batch["source"].shape == (1, 3, 1, 16, 24)
    assert batch["source_mask"].shape == (1, 1, 1, 16, 24)
    assert frame_numbers(batch, "target") == list(range(9))
    assert batch["mask"].all()


def test_a_clip_that_decodes_short_keeps_its_shape_with_the_tail_masked(tmp_path, monkeypatch):
    render = Video.render

    def stops_early(self, frames, outputs):
        return render(self, frames[:6] if len(self.times) == 12 else frames, outputs)

    monkeypatch.setattr(Video, "render", stops_early)
    batch = load(tmp_path, clock_clip(9), clock_clip(12))
    assert batch["mask"][0, 0, :, 0, 0].tolist() == [True] * 6 + [False] * 3
    assert batch["size"].tolist() == [[6, 32, 48]]
    assert not batch["source"][0, :, 6:].any()
    assert not batch["target"][0, :, 6:].any()


def test_a_moving_region_mask_shares_the_instants(tmp_path):
    fields = {"source": "src", "target": "tgt", "region": wl.Field("mask", sync="time")}
    extra, frames = {"0.mask.mp4": clock_clip(40, 20)}, wl.Frames(5, pick="random_start")
    batch = load(
        tmp_path, clock_clip(20), clock_clip(20), extra=extra, fields=fields, frames=frames, seed=3
    )
    assert batch["region"].shape == (1, 1, 5, 32, 48)
    assert frame_numbers(batch, "region") == frame_numbers(batch, "source") != [0, 1, 2, 3, 4]
