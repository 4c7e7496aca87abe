"""A takedown reaches computed sets, what killed tools left, and tools that run beside it."""

import itertools
import os
import shutil
from contextlib import contextmanager

import pytest

import wdsloader as wl
from shard_tools import annotate, build, precompute, remove, verify, versions
from tests.samples import valid_keys
from tests.servers import bucket, s3_server  # noqa: F401
from tests.tools.encoders import text_encoder, vae
from tests.tools.making import snapshot
from tests.tools.precomputing import rows
from tests.tools.racing import Runner, files_holding, stepping

pytestmark = pytest.mark.slow


def keys(data):
    return sorted(one["key"] for one in wl.read(data, fields={"prompt": "txt"}))


@contextmanager
def interrupted(step, ending, other):
    """`other` runs whole, just before the first `step` that puts a file with that ending there."""
    call, waiting = getattr(os, step), [other]

    def after_other(source, target):
        if str(target).endswith(ending) and waiting:
            waiting.pop()()
        call(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, step, after_other)
        yield
    assert not waiting


def test_a_purge_reaches_all_that_was_computed_and_their_running_jobs(data, out, tmp_path):
    precompute(data, out, vae, batch_size=12)
    precompute(out, text := tmp_path / "text", text_encoder, fields={"prompt": "txt"})
    running = wl.Loader(out, batch_size=4)
    assert "03" in valid_keys(running)
    assert remove(data, ["03"], purge=True).computed == [str(out), str(text)]
    assert len(keys(data)) == 11
    assert sorted(valid_keys(running)) == keys(out) == keys(text) == keys(data)
    assert files_holding(tmp_path, "edit 3") == []
    before = snapshot(tmp_path)
    remove(data, ["03"], purge=True)
    assert snapshot(tmp_path) == before


def test_a_computed_set_that_cant_be_reached_is_named(data, out, tmp_path):
    precompute(data, out, vae, batch_size=12)
    away = out.rename(tmp_path / "away")
    with pytest.raises(wl.DataError, match=f"--forget {out}"):
        remove(data, ["03"])
    assert "03" not in keys(data)
    with pytest.raises(wl.DataError, match="precompute"):
        wl.Loader(away, batch_size=4)
    away.rename(out)
    with pytest.raises(wl.DataError, match="still there"):
        remove(data, forget=out)
    remove(data, ["03"])
    assert keys(out) == keys(data)
    shutil.rmtree(out)
    assert remove(data, ["04"], forget=out).computed == remove(data, ["05"]).computed == []


def test_a_takedown_in_a_copy_reaches_only_what_was_copied_with_it(data, out, tmp_path):
    precompute(data, out, vae, batch_size=12)
    beside, both = shutil.copytree(data, tmp_path / "beside"), tmp_path / "both"
    for folder in (data, out):
        shutil.copytree(folder, both / folder.name)
    assert remove(beside, ["01"], purge=True).computed == []
    assert remove(both / "data", ["02"]).computed == [str(both / "out")]
    assert (len(keys(out)), len(keys(both / "out"))) == (12, 11)
    assert remove(data.rename(tmp_path / "renamed"), ["03"]).computed == [str(out)]


def test_a_takedown_reaches_results_that_were_uploaded_with_their_data(
    data,
    out,
    s3_server,  # noqa: F811
    bucket,  # noqa: F811
):
    precompute(data, out, vae, batch_size=12)
    for folder in (data, out):
        s3_server.upload(folder, f"{bucket}/{folder.name}")
    result = remove(f"{bucket}/data", ["01"], storage_options=s3_server.options)
    assert (result.computed, len(keys(out))) == ([f"{bucket}/out"], 12)


def test_a_purge_erases_what_a_killed_append_left(data):
    def append():
        build(rows(range(12, 15)), data, append=True, workers=1)

    with stepping():
        runner = Runner(append)
        while not list(data.glob("wds_data-*.tar")):
            runner.advance(1)
        runner.kill()
    append()
    remove(data, ["13"], purge=True)
    assert files_holding(data, "edit 13") == []


def test_a_slow_purge_does_not_put_back_what_a_faster_one_erased(data):
    with interrupted("replace", "_0000.tar", lambda: remove(data, ["03"], purge=True)):
        remove(data, ["01"], purge=True)
    assert files_holding(data, "edit 3") == verify(data, workers=1).faults == []
    assert len(keys(data)) == 10


def test_a_clean_up_spares_a_column_that_is_written_as_an_old_version_had_it(data):
    scores = [[{"key": "00", "score": score}] for score in (5, 6)]
    for table in scores:
        annotate(data, table)
    with interrupted("link", "000004.json", lambda: versions(data, clean=True, keep=1)):
        annotate(data, scores[0])
    assert verify(data, workers=1).faults == []


def stop_precompute(data, out, after_calls):
    def stopping(batch):
        if next(calls) == after_calls:
            raise KeyboardInterrupt
        return vae(batch)

    calls = itertools.count()
    with pytest.raises(KeyboardInterrupt):
        precompute(data, out, stopping)


def test_a_purge_reaches_a_first_precompute_that_was_stopped(data, out, tmp_path):
    stop_precompute(data, out, after_calls=8)
    assert files_holding(out, "edit ")
    gone = keys(data)[:6]
    assert remove(data, gone, purge=True).computed == [str(out)]
    assert files_holding(tmp_path, *(f"edit {n}" for n in (0, 2, 3, 4, 5))) == []
    precompute(data, out, vae)
    assert keys(out) == keys(data)


def test_each_purge_deletes_only_the_unlisted_parts_that_hold_its_samples(data, out, tmp_path):
    stop_precompute(data, out, after_calls=10)
    remove(data, ["00"], purge=True)
    assert files_holding(out, "edit 0") == []
    assert files_holding(out, "edit 5")
    remove(data, ["05"], purge=True)
    assert files_holding(tmp_path, "edit 5") == []
    assert precompute(data, out, vae).encoded == 8  # Those of 08 and 09 were kept.
    assert keys(out) == keys(data)


def test_a_later_purge_reaches_the_parts_that_were_written_since_the_first(data, out, tmp_path):
    stop_precompute(data, out, after_calls=2)
    remove(data, ["00"], purge=True)
    stop_precompute(data, out, after_calls=9)
    assert files_holding(out, "edit 5")
    remove(data, ["05"], purge=True)
    assert files_holding(tmp_path, "edit 5") == []


def test_precompute_erases_purged_samples_from_the_parts_of_an_unknown_run(data, out):
    """Like one of format 2, it left no note with its origin, and no receipt that counts today."""
    stop_precompute(data, out, after_calls=10)
    shutil.rmtree(data / "_wdsloader/computed")
    for receipt in (out / "_wdsloader/precompute").iterdir():
        receipt.write_text("{}")
    remove(data, ["05"], purge=True)
    assert files_holding(out, "edit 5")
    precompute(data, out, vae)
    assert files_holding(out, "edit 5") == []
    assert keys(out) == keys(data)


def test_a_purge_of_a_result_reaches_its_unlisted_successor(data, out):
    precompute(data, out, vae)
    mended = [row | {"tgt": next(rows([20]))["tgt"]} for row in rows(range(12))]
    build(mended, data, overwrite=True, workers=1)
    stop_precompute(data, out, after_calls=10)
    assert len(files_holding(out, "edit 5")) == 2
    remove(out, ["05"], purge=True)
    assert files_holding(out, "edit 5") == []
    precompute(data, out, vae)
    assert keys(out) == [key for key in keys(data) if key != "05"]
