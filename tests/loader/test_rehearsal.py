"""What the indexes show to go wrong later in a run is refused when the loader is made."""

import pytest

import wdsloader as wl
from tests.samples import image_bytes, noise, valid_keys, write_tar
from wdsloader.catalog import rehearsal

USUAL, THIN = image_bytes(noise(32, 32)), image_bytes(noise(2, 64))
AREA = wl.Area(32, 32)  # It refuses a thin picture.


def write(folder, *shards):
    """Each shard is a count of usual pictures and one of thin ones."""
    for shard, (usual, thin) in enumerate(shards):
        pictures = [USUAL] * usual + [THIN] * thin
        write_tar(folder / f"{shard}.tar", {f"{shard}-{n}.png": p for n, p in enumerate(pictures)})
    return folder


def make(data, **options):
    return wl.Loader(data, **{"fields": {"target": "png"}, "batch_size": 4} | options)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("resampled", [False, True])
def test_samples_that_the_resize_refuses_count_as_lost(tmp_path, resampled):
    write(tmp_path, (10, 2), (8, 4))
    with pytest.raises(wl.DataError, match=r"6 of the 24 .*sample 0-10.*resized.*max_errors=6 "):
        make(tmp_path, resize=AREA, resampled=resampled)
    assert valid_keys(make(tmp_path, resize=AREA, resampled=resampled, max_errors=6).take(2))
    with pytest.raises(wl.DataError, match="sample 0-10"):
        make(tmp_path, resize=AREA, resampled=resampled, on_error="raise")


def test_those_that_the_user_excludes_do_not(tmp_path):
    data = wl.Shards(write(tmp_path, (4, 6)), exclude=[f"0-{n}" for n in range(4, 10)])
    assert len(valid_keys(make(data, resize=AREA, on_error="raise"))) == 4


def test_images_under_a_rule_for_clips_count_as_lost(mixed):
    with pytest.raises(wl.DataError, match="14 of the 23"):
        wl.Loader(mixed[0], frames=wl.Frames([5, 9]), batch_size=2)


def test_a_large_set_is_refused_only_by_a_full_count(tmp_path, monkeypatch):
    monkeypatch.setattr(rehearsal, "_TRIED_WHOLE", 0)
    monkeypatch.setattr(rehearsal, "_SHARDS_TRIED", 1)
    monkeypatch.setattr(rehearsal, "_AT_ONCE", 16)
    assert make(write(tmp_path / "few", (0, 4), (40, 0)), resize=AREA)
    with pytest.raises(wl.DataError, match="13 of the 53"):
        make(write(tmp_path / "many", (0, 4), (40, 9)), resize=AREA)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("options", "stage", "cause"),
    [
        ({"max_tokens": 16}, {"resize": wl.Cover(256, 256)}, "over max_tokens=16"),
        ({"max_tokens": 16}, {"max_tokens": 2}, "over max_tokens=2"),
        ({"pad_to": (1, 32, 64)}, {"resize": wl.Cover(64, 64)}, "does not fit pad_to"),
        ({}, {"resize": AREA}, "6 of the 16"),
        ({}, {"frames": wl.Frames([17])}, "no sample of"),
    ],
)
def test_a_stage_that_will_fail_is_refused(tmp_path, options, stage, cause):
    write(tmp_path, (10, 6))
    assert make(tmp_path, **options)
    with pytest.raises(wl.DataError, match=f"stage at step 5000 would fail.*{cause}"):
        make(tmp_path, stages=[wl.Stage(5000, **stage)], **options)


def test_a_stage_is_tried_only_on_the_data_sets_that_it_draws_on(tmp_path):
    folders = write(tmp_path / "a", (8, 0)), write(tmp_path / "b", (0, 8))
    sets = [wl.Shards(folder, weight=1) for folder in folders]
    stages = [wl.Stage(9, resize=AREA, weights={"b": 0})]
    assert make(sets, resampled=True, stages=stages)
    with pytest.raises(wl.DataError, match=r"step 20 would fail.*of 'b'"):
        make(sets, resampled=True, stages=[*stages, wl.Stage(20, weights={"b": 1})])


def test_all_stages_that_fail_are_listed_with_the_other_faults(tmp_path):
    stages = [wl.Stage(1, max_tokens=2), wl.Stage(2, max_tokens=3), wl.Stage(3)]
    with pytest.raises(ValueError, match=r"(?s)^3 things.*changes nothing.*step 1 .*step 2 "):
        make(write(tmp_path, (4, 0)), stages=stages)
