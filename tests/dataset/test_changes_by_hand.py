"""Removals and states hold when users rename, restore or lose a set's files."""

import shutil
from unittest.mock import Mock

import pytest

import wdsloader as wl
from shard_tools import annotate, build, index, remove, verify, versions
from tests.dataset.changing import killed_after
from tests.samples import triple, valid_keys, write_tar
from tests.tools.making import write_csv
from wdsloader.dataset.versions.history import read_later

pytestmark = pytest.mark.slow


@pytest.fixture
def out(tmp_path):
    build(write_csv(tmp_path / "in", 6), tmp_path / "out", shard_samples=2, workers=1)
    return tmp_path / "out"


def left(data):
    return sorted(int(sample["key"]) for sample in wl.read(data, fields={"prompt": "txt"}))


def begun(data):
    loader = wl.Loader(data, batch_size=1, threads=1)
    return valid_keys([next(iter(loader))]), loader.state_dict()


def rest(data, state, **options):
    loader = wl.Loader(data, batch_size=1, threads=1)
    loader.load_state_dict(state, **options)
    return valid_keys(loader)


@pytest.mark.parametrize(("purge", "name"), [(False, "{}.tar"), (True, "wds_data_000{}.tar")])
def test_renamed_tars_keep_their_removals_columns_and_states(purge, name, out):
    annotate(out, [{"key": n, "rank": n} for n in range(6)])
    remove(out, [1, 4], purge=purge)
    seen, state = begun(out)
    for number in (2, 1, 0):
        (out / f"wds_data_000{number}.tar").rename(out / name.format(number + 1))
    assert index(out, workers=1).notes == []
    assert left(wl.Shards(out, where=[("rank", ">", 0)])) == [2, 3, 5]
    assert sorted(map(int, seen + rest(out, state))) == [0, 2, 3, 5]
    assert verify(out, workers=1).faults == []


def test_a_removal_holds_when_its_tar_leaves_and_comes_back(out):
    write_tar(out / "z.tar", triple("a") | triple("b"))
    index(out, workers=1)
    remove(out, ["a"])
    (out / "z.tar").unlink()
    (note,) = index(out, workers=1).notes
    assert note == "1 sample of z.tar left the set"
    write_tar(out / "other.tar", triple("b", seed=1) | triple("a", seed=1))
    index(out, workers=1)
    assert [sample["key"] for sample in wl.read(out)][6:] == ["b"]


def test_tars_from_before_a_purge_bring_nothing_back(out, tmp_path):
    backup = shutil.copytree(out, tmp_path / "backup")
    remove(out, [1, 4], purge=True)
    for tar in backup.glob("*.tar"):
        shutil.copy(tar, out)
    index(out, workers=1)
    assert left(out) == [0, 2, 3, 5]
    assert remove(out, purge=True).samples == 4
    assert verify(out, workers=1).faults == []


def test_removals_hold_without_manifest_json(out):
    remove(out, [1, 4])
    (out / "manifest.json").write_text('{"format": "wdsloader')
    assert left(out / "data.txt") == left(out / "*.tar") == [0, 2, 3, 5]
    (out / "manifest.json").unlink()
    assert left(out) == left(out / "data.txt") == [0, 2, 3, 5]


@pytest.mark.parametrize("answer", [b"", b"<html>"])
def test_a_server_that_answers_every_path_has_no_versions(answer):
    storage = Mock(read_file=Mock(side_effect=[answer] * 5))
    assert read_later(storage, "http://127.0.0.1/set", None) is None


@pytest.mark.parametrize("pattern", ["", "*.tar"])
def test_indexes_elsewhere_never_undo_a_removal(pattern, out, tmp_path):
    remove(out, [1])
    with pytest.raises(wl.DataError, match="would bring back"):
        index(out / pattern, out=tmp_path / "indexes", workers=1)


def test_a_state_is_refused_on_a_set_that_was_deleted_and_built_anew(out, tmp_path):
    _, state = begun(out)
    shutil.rmtree(out)
    build(write_csv(tmp_path / "other", 7, size=(16, 16)), out, workers=1)
    with pytest.raises(ValueError, match="new_mix"):
        rest(out, state)
    assert len(rest(out, state, new_mix=True)) == 7


def test_a_replaced_tar_costs_a_resumed_job_no_sample(out):
    write_tar(out / "z.tar", triple("a") | triple("b"))
    index(out, workers=1)
    seen, state = begun(out)
    write_tar(out / "z.tar", triple("a") | triple("c") | triple("b"))
    index(out, workers=1)
    keys = seen + rest(out, state)
    assert len(keys) == len(set(keys)) and len(set(keys) - {"c"}) == 8


def test_a_clean_up_that_was_killed_is_finished_by_the_next(out, tmp_path):
    remove(out, [1], purge=True)
    whole = shutil.copytree(out, tmp_path / "whole")
    assert versions(whole, clean=True, keep=1).deleted_files > 1
    with killed_after(3):
        versions(out, clean=True, keep=1)
    versions(out, clean=True, keep=1)
    found, wanted = ({path.name for path in one.rglob("*.parquet")} for one in (out, whole))
    assert found == wanted
