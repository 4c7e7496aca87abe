"""The limit on loss, for each data set: at the start, and in the running job."""

import itertools

import pytest
from torch.utils.data import DataLoader

import wdsloader as wl
from tests.samples import drain, image_bytes, noise, valid_keys, write_tar

GOOD = image_bytes(noise(32, 32), "JPEG")
BROKEN = GOOD[:-300]  # Its header is sound, so only decoding finds it out.
FIELDS = {"target": "jpg", "prompt": "txt"}


def write(folder, count, broken=0, lacking=0):
    members = {}
    for number in range(count):
        members[f"{number}.jpg"] = BROKEN if number < broken else GOOD
        members[f"{number}.{'caption' if number >= count - lacking else 'txt'}"] = b"edit"
    write_tar(folder / "a.tar", members)
    return folder


def make(data, **options):
    return wl.Loader(data, fields=FIELDS, **{"batch_size": 10, "threads": 1} | options)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("lacking", "max_errors", "is_refused"),
    [
        (5, None, False),
        (6, None, True),
        (6, 6, False),
        (8, 0.2, False),
        (9, 0.2, True),
        (1, 0, True),
    ],
)
def test_what_the_index_shows_is_held_to_the_limit_at_once(
    tmp_path, lacking, max_errors, is_refused
):
    write(tmp_path, 40, lacking=lacking)
    if is_refused:
        with pytest.raises(wl.DataError, match=f"{lacking} of the 40 .*max_errors={lacking} "):
            make(tmp_path, max_errors=max_errors)
    else:
        assert len(valid_keys(make(tmp_path, max_errors=max_errors).plan())) == 40 - lacking


def test_each_data_set_has_its_own_limit_and_all_are_named(tmp_path):
    sets = [write(tmp_path / name, 12, lacking=n) for name, n in zip("abc", (5, 5, 0), strict=True)]
    assert len(valid_keys(make(sets).plan())) == 26
    with pytest.raises(wl.DataError, match=r"(?s)2 things.*of 'a'.*of 'b'"):
        make(sets, max_errors=4)


def test_samples_that_a_filter_leaves_out_are_no_loss(tmp_path):
    good = [("key", "in", ["0", "1"])]
    assert len(make(wl.Shards(write(tmp_path, 20, lacking=18), where=good))) == 1


def test_nor_are_bad_samples_that_the_user_excludes(tmp_path, caplog):
    data = wl.Shards(write(tmp_path, 20, lacking=8), exclude=[str(n) for n in range(12, 20)])
    assert len(valid_keys(make(data, on_error="raise").plan())) == 12
    assert not caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_small_data_set_of_a_mix_cant_vanish_over_many_epochs(tmp_path, workers):
    large, small = write(tmp_path / "large", 30), write(tmp_path / "small", 4, broken=4)
    sets = [wl.Shards(large, weight=1), wl.Shards(small, weight=1)]
    loader = make(sets, resampled=True, batches_per_epoch=12)
    wrapped = DataLoader(loader, batch_size=None, num_workers=workers)
    assert len(list(wrapped)) == 12
    with pytest.raises(wl.DataError, match="101 skipped rows of the 101 from 'small'"):
        drain(wrapped)


@pytest.mark.slow
def test_a_few_bad_samples_never_end_a_long_run(tmp_path):
    loader = make(write(tmp_path, 25, broken=1), resampled=True, batch_size=50)
    assert len(list(itertools.islice(loader, 52))) == 52
    assert loader.stats()["skipped"] > 100


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("enough", "too_few"), [(4, 3), (0.4, 0.3)])
def test_max_errors_counts_each_sample_once(tmp_path, workers, enough, too_few):
    write(tmp_path, 10, broken=3, lacking=1)
    wrapped = DataLoader(make(tmp_path, max_errors=enough), batch_size=None, num_workers=workers)
    assert len(valid_keys([*wrapped, *wrapped])) == 12
    with pytest.raises(wl.DataError, match=r"4 skipped samples .* max_errors allows 3"):
        list(make(tmp_path, max_errors=too_few))
