"""`--append`, `--overwrite` and `--where`, and the records of earlier builds."""

import json
import shutil

import pytest

import wdsloader as wl
from shard_tools import annotate, build, verify
from shard_tools.build.write import writing
from tests.paths import ROOT
from tests.tools.making import columns, pairs, snapshot, tar_samples, write_csv


def rows(*prompts, **own):
    return [
        pair | {"prompt": p} | own for pair, p in zip(pairs(len(prompts)), prompts, strict=True)
    ]


def prompts(data):
    samples = list(wl.read(data, on_error="raise"))
    assert len({sample["key"] for sample in samples}) == len(samples)
    return {sample["key"]: sample["prompt"] for sample in samples}


def listed(out):
    return [shard["path"] for shard in json.loads((out / "manifest.json").read_text())["shards"]]


def check_whole(out, expected):
    assert prompts(out) == prompts(out / "data.txt") == expected
    lines = (out / "data.txt").read_text().splitlines()
    held = sum(len(tar_samples(path)) for path in out.glob("*.tar") if path.name in listed(out))
    assert sum(int(line.split("\t")[1]) for line in lines) == held
    assert verify(out, workers=1).faults == []


def test_appended_rows_go_on_counting(tmp_path):
    build([*rows("a", "b"), {}, *rows("c")], tmp_path, append=True)
    before = snapshot(tmp_path)
    outcome = build(rows("d", "e"), tmp_path, append=True)
    assert (outcome.samples, outcome.written, outcome.version) == (5, 1, 2)
    check_whole(tmp_path, {f"00000000{n}": p for n, p in zip("01345", "abcde", strict=True)})
    after = snapshot(tmp_path)
    assert {name for name in before if before[name] != after[name]} == {"manifest.json", "data.txt"}
    again = build(rows("d", "e"), tmp_path, append=True)
    assert "nothing was added" in again.notes[0]
    assert snapshot(tmp_path) == after


def test_an_appended_key_that_is_taken_gets_its_row(tmp_path):
    build(rows("a", key="x"), tmp_path)
    assert "1 repeated key" in build(rows("b", key="x"), tmp_path, append=True).notes[0]
    check_whole(tmp_path, {"x": "a", "x-1": "b"})


@pytest.mark.slow
def test_appended_columns_fit_the_sets(tmp_path):
    build(rows("a", score=1, tag="x"), tmp_path)
    with pytest.raises(wl.DataError, match="'score' can't hold values of both int64 and string"):
        build(rows("b", score="high"), tmp_path, append=True)
    build(rows("b", score=1.5, tag=7), tmp_path, append=True)
    build(rows("c", score=None), tmp_path, append=True)
    where = [("score", ">", 1), ("tag", "==", "7")]
    assert list(prompts(wl.Shards(tmp_path, where=where)).values()) == ["b"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_a_killed_change_leaves_the_old_version_and_is_finished_later(mode, tmp_path, monkeypatch):
    build(rows("a"), tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(writing, "commit", lambda *_: 1 / 0)
        build(rows("b"), tmp_path, **{mode: True})
    check_whole(tmp_path, {"000000000": "a"})
    assert build(rows("b"), tmp_path, **{mode: True}).written == 0
    assert "".join(prompts(tmp_path).values()) == {"append": "ab", "overwrite": "b"}[mode]


@pytest.mark.slow
def test_two_appends_at_once_both_arrive(tmp_path, monkeypatch):
    build(rows("a"), tmp_path)
    commit = writing.commit

    def overtaken(*arguments):
        monkeypatch.setattr(writing, "commit", commit)
        build(rows("first"), tmp_path, append=True)
        commit(*arguments)

    monkeypatch.setattr(writing, "commit", overtaken)
    build(rows("second"), tmp_path, append=True)
    check_whole(tmp_path, {"000000000": "a", "000000001": "first", "000000002": "second"})
    assert len(list(tmp_path.glob("*.tar"))) == 3


@pytest.mark.slow
def test_overwriting_does_not_disturb_a_running_job(tmp_path):
    table, out = write_csv(tmp_path / "in", 6), tmp_path / "out"
    build(table, out, shard_samples=2)
    with wl.Loader(out, batch_size=2, on_error="raise") as loader:
        table.write_text(table.read_text().replace("edit 3", "edit x"))
        with pytest.raises(wl.DataError, match="--overwrite"):
            build(table, out, shard_samples=2)
        assert build(table, out, shard_samples=2, overwrite=True).version == 2
        seen = sorted(prompt for batch in loader for prompt in batch["prompt"])
    assert seen == [f"edit {n}" for n in range(6)]
    check_whole(out, {f"{n:09d}": f"edit {'x' if n == 3 else n}" for n in range(6)})
    for overwrite in (False, True):
        again = build(table, out, shard_samples=2, overwrite=overwrite)
        assert (again.written, again.version) == (0, 2)


@pytest.mark.slow
def test_overwriting_an_unfinished_build_starts_afresh(tmp_path):
    build(rows("a", "b", "c"), tmp_path, shard_samples=1, part="0/2")
    build(rows("z"), tmp_path, overwrite=True)
    check_whole(tmp_path, {"000000000": "z"})


@pytest.mark.slow
def test_where_takes_a_part_of_a_set_with_its_newest_columns(tmp_path):
    build(write_csv(tmp_path / "in", 6), tmp_path / "all", shard_samples=2)
    annotate(tmp_path / "all", [{"key": f"{n:09d}", "good": n != 4} for n in range(6)])
    build(
        tmp_path / "all", tmp_path / "some", where="score >= 0.3 and good == true and height == 24"
    )
    assert columns(tmp_path / "some") == {
        f"{n:09d}": {"score": n / 10, "good": True} for n in (3, 5)
    }
    with pytest.raises(wl.DataError, match="where names the column 'nothing'"):
        build(tmp_path / "all", tmp_path / "none", where="nothing > 1")
    with pytest.raises(wl.DataError, match="existing set"):
        build(tmp_path / "in/pairs.csv", tmp_path / "none", where="score > 1")


@pytest.mark.slow
def test_a_set_of_format_1_can_be_appended_to(tmp_path):
    shutil.copytree(ROOT / "tests/data/formats/v1/shards", out := tmp_path / "out")
    old = prompts(out)
    build(rows("new"), out, append=True)
    check_whole(out, old | {"000000014": "new"})
