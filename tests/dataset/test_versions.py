"""Versions of a data set: commits, old versions, and what running and resumed jobs see."""

import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

import shard_tools
import wdsloader as wl
from tests.dataset.changing import FORMAT_1, GOOD, ChangingSet, killed_after
from tests.samples import assert_same_batches, triple, valid_keys, write_set, write_tar
from tests.servers import HttpServer
from wdsloader.dataset.versions.commit import commit
from wdsloader.dataset.versions.history import list_versions
from wdsloader.storage import Storage

pytestmark = pytest.mark.slow


@pytest.fixture
def data(tmp_path):
    made = ChangingSet(tmp_path / "set")
    made.append(9)
    made.append(12)
    return made


def loader_of(data, **options):
    return wl.Loader(data, **{"batch_size": 2, "threads": 1, "prefetch_bytes": 1} | options)


def numbers(folder):
    return [version.number for version in list_versions(Storage(), str(folder))]


def keys_of(data):
    return sorted(valid_keys(loader_of(data).plan()))


@pytest.mark.parametrize("format", [1, 2])
def test_a_running_job_keeps_its_version(data, tmp_path, format):
    data = ChangingSet.of_format_1(tmp_path / "old") if format == 1 else data
    shards = wl.Shards(data.folder, where=GOOD)
    options = {"fields": {"target": "tgt", "score": "column:score"}}
    expected, running = list(loader_of(shards, **options)), loader_of(shards, **options)
    data.index()
    data.rescore(dict.fromkeys(sorted(data.good())[:4], 0.0))
    data.append(3)
    assert_same_batches(running, expected)
    assert keys_of(shards) == sorted(data.good())


def test_an_unchanged_set_gets_no_new_version(data, tmp_path):
    data.index()
    before = numbers(data.folder)
    assert data.index().version == before[-1]
    data.rescore({"new0000": 1.0})
    assert numbers(data.folder) == before
    old = ChangingSet.of_format_1(tmp_path / "old")
    assert old.index().version == 1
    assert json.loads((tmp_path / "old/manifest.json").read_text())["version"] == 3
    assert old.stored() == old.scores


def test_released_states_resume_on_an_upgraded_and_changed_set(tmp_path):
    old = ChangingSet.of_format_1(tmp_path / "shards")
    shutil.copy(FORMAT_1.parent / "recipe.yaml", tmp_path)
    old.index()
    old.append(4)
    old.remove(["000000007"])
    run = json.loads((FORMAT_1.parent / "runs.json").read_text())[0]
    with wl.Loader.from_config(tmp_path / "recipe.yaml") as loader:
        loader.load_state_dict({"state": run["state"]})
        rest = [key for key in valid_keys(run["batches"][:5]) if key != "000000007"]
        assert sorted(valid_keys(loader)) == sorted(rest)
        assert sorted(valid_keys(loader)) == sorted(old.scores)


def test_tools_at_once_lose_no_update(data):
    writers = [ChangingSet(data.folder, prefix) for prefix in "abcd"]
    with ThreadPoolExecutor(6) as tools:
        jobs = [tools.submit(writer.append, 2) for writer in writers]
        jobs += [tools.submit(shard_tools.remove, data.folder, [f"new000{n}"]) for n in (0, 1)]
        added = [key for job in jobs[:4] for key in job.result()]
        assert all(job.result() for job in jobs)
    assert set(data.stored()) == {*data.scores, *added} - {"new0000", "new0001"}
    assert numbers(data.folder) == list(range(1, 9))


def test_a_change_is_made_again_on_the_version_that_won(data):
    bases = []

    def change(draft):
        bases.append(draft.base.manifest.number)
        if len(bases) == 1:
            data.append(1)
        draft.remove([0])

    assert commit(Storage(), data.folder, "test", change).number == 4
    assert bases == [2, 3]
    assert set(data.stored()) == set(data.scores) - {"new0000"}


def test_a_job_reads_on_through_a_purge(data):
    running = loader_of(data.folder, on_error="raise", shuffle=False, bucket=False)
    batches = iter(running)
    seen = valid_keys(islice(batches, 1))
    data.remove(["new0007", "new0015"], purge=True)
    assert seen + valid_keys(batches) == sorted(data.scores)


def test_old_versions_open_until_they_are_cleaned_up(data, tmp_path):
    second = sorted(data.scores)
    running = loader_of(data.folder)
    seen = valid_keys([next(iter(running))])
    data.remove(second[:3])
    data.rescore({second[5]: 0.0})
    data.rescore({second[6]: 0.0})
    assert keys_of(wl.Shards(data.folder, version=2)) == second[3:]
    assert keys_of(wl.Shards(data.folder, version=1)) == second[3:9]
    cleaned = shard_tools.versions(data.folder, clean=True, keep=1)
    assert (cleaned.deleted, numbers(data.folder)) == ([1, 2, 3, 4], [5])
    assert cleaned.deleted_files and data.stored() == data.scores
    for version, message in [(2, "version 2 has been cleaned up"), (9, "9 does not exist")]:
        with pytest.raises(wl.DataError, match=message):
            keys_of(wl.Shards(data.folder, version=version))
    resumed = loader_of(data.folder)  # A state says what was delivered, and needs no old version.
    resumed.load_state_dict(running.state_dict())
    assert sorted(valid_keys(resumed)) == sorted(set(second[3:]) - set(seen))


def test_removals_and_columns_hold_however_the_tars_are_named(data):
    data.rescore({"new0003": 0.0})
    data.remove(["new0004"])
    pattern = wl.Shards(f"{data.folder}/*.tar", where=GOOD)
    assert keys_of(pattern) == sorted(data.good())
    assert len(keys_of(wl.Shards(f"{data.folder}/new0000.tar", where=GOOD))) == 7
    running, pass_keys = loader_of(pattern), sorted(data.good())
    seen = valid_keys(islice(running, 2))
    with killed_after(3):  # Its tar is there, and no version lists it.
        ChangingSet(data.folder, "lost").append(2)
    data.append(2)
    resumed = loader_of(pattern)
    resumed.load_state_dict(running.state_dict())
    assert sorted(seen + valid_keys(resumed)) == pass_keys
    assert (
        sorted(valid_keys(resumed))
        == sorted(data.good())
        == sorted(data.stored().keys() - {"new0003"})
    )


def test_a_shard_that_was_replaced_keeps_its_columns_and_removals_by_key(data, tmp_path):
    data.remove(["new0001"])
    data.rescore({"new0002": 0.25})
    write_tar(tmp_path / "set/new0000.tar", triple("new0002") | triple("new0001") | triple("x"))
    data.index()
    found = data.stored()
    assert (found["new0002"], found["x"], "new0001" in found, len(found)) == (0.25, None, False, 14)


@pytest.mark.parametrize("options", [{"batch_size": 4}, {"batch_size": 4, "batches_per_epoch": 3}])
def test_a_resampled_stream_takes_appends_from_its_next_pass(data, options):
    old, first = sorted(data.scores), loader_of(data.folder, resampled=True, **options)
    seen = valid_keys(islice(first, 2))
    data.append(8)
    resumed = loader_of(data.folder, resampled=True, **options)
    resumed.load_state_dict(first.state_dict())
    seen += valid_keys(next(iter(resumed)) for _ in range(20))
    # The step in which two passes meet is bucketed as one.
    assert sorted(seen[:20]) == sorted(set(seen[:20]) & set(old))
    assert set(seen[20:52]) == set(data.scores)
    assert all(seen[:80].count(key) >= 3 for key in old)


def test_new_captions_change_no_batch_of_a_resumed_run(data):
    first = loader_of(data.folder, resampled=True)
    next(iter(first))
    state, expected = first.state_dict(), valid_keys(islice(first, 30))
    shard_tools.annotate(data.folder, [{"key": "new0000", "caption": "new"}])
    resumed = loader_of(data.folder, resampled=True)
    resumed.load_state_dict(state)
    assert valid_keys(islice(resumed, 30)) == expected


def test_exclude_makes_fillers_and_changes_neither_plan_nor_state(data, tmp_path, caplog):
    plain = list(loader_of(data.folder))
    excluded = [*plain[0]["key"], plain[3]["key"][1]]
    with caplog.at_level(logging.WARNING):
        loader = loader_of(wl.Shards(data.folder, exclude=excluded), on_error="raise")
        batches = list(loader)
    assert [b["state"] for b in batches] == [b["state"] for b in plain]
    assert valid_keys(batches) == [key for key in valid_keys(plain) if key not in excluded]
    assert not {f"edit {key}" for key in excluded} & {p for b in batches for p in b["prompt"]}
    assert not caplog.records
    assert len(list(wl.read(wl.Shards(data.folder, exclude=excluded)))) == 18
    for wrong in ("keys.txt", [1]):
        with pytest.raises(TypeError, match="exclude"):
            wl.Shards(data.folder, exclude=wrong)


@pytest.mark.parametrize("limit", [{"batch_size": 2}, {"batch_size": None, "max_tokens": 5}])
def test_other_options_on_a_grown_set_repeat_no_sample(data, limit):
    first = loader_of(data.folder, **limit)
    old, seen = sorted(data.scores), valid_keys(islice(first, 3))
    data.append(2)
    resumed = loader_of(data.folder, resize=wl.Cover(16, 16), **limit)
    resumed.load_state_dict(first.state_dict(), new_mix=True)
    assert sorted(seen + valid_keys(resumed)) == old


@pytest.mark.parametrize("name", ["", "shard-{000..002}.tar", "shard-001.tar"])
def test_indexes_may_lie_apart_from_their_tars(tmp_path, name):
    keys = write_set(tmp_path / "set.v1", (3, 2, 4))
    before, data = sorted((tmp_path / "set.v1").iterdir()), tmp_path / "set.v1" / name
    shard_tools.index(tmp_path / "set.v1/shard-{000..002}.tar", out=tmp_path / "indexes", workers=1)
    shard_tools.remove(tmp_path / "indexes", ["0003"])
    expected = ["0004"] if name == "shard-001.tar" else sorted(set(keys) - {"0003"})
    assert sorted(valid_keys(loader_of(wl.Shards(data, index=tmp_path / "indexes")))) == expected
    assert sorted((tmp_path / "set.v1").iterdir()) == before
    with pytest.raises(wl.DataError, match="only the indexes"):
        loader_of(tmp_path / "indexes")


def test_a_server_that_cannot_list_or_be_written_to_is_indexed_elsewhere(tmp_path):
    keys = write_set(tmp_path / "set", (3, 2))
    with HttpServer(tmp_path / "set") as server:
        pattern = f"{server.url}/shard-{{000..001}}.tar"
        shard_tools.index(pattern, out=tmp_path / "indexes", workers=1)
        for data in (pattern, server.url + "/"):
            with loader_of(wl.Shards(data, index=tmp_path / "indexes")) as loader:
                assert sorted(valid_keys(loader)) == keys
