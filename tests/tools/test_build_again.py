"""`build` on an input that has changed: every sample keeps its identity."""

import csv
import random
import shutil
from functools import partial

import numpy as np
import pytest

import shard_tools
import wdsloader as wl
from tests.paths import ROOT
from tests.samples import valid_keys
from tests.tools.encoders import vae
from tests.tools.making import (
    pairs,
    picture,
    snapshot,
    tar_samples,
    write_csv,
    write_files,
    write_parquet,
)

build = partial(shard_tools.build, workers=1)
RELEASED = ROOT / "tests/data/formats/v2/rebuilt"


def values(data, member="txt"):
    field = wl.Field(member, optional=True)
    samples = list(wl.read(data, fields={"target": "tgt", "value": field}, on_error="raise"))
    assert len({sample["key"] for sample in samples}) == len(samples)
    return {sample["key"]: sample["value"] for sample in samples}


def key(number):
    return f"{number:09d}"


def edit_table(path, change):
    with open(path, newline="") as file:
        header, *rows = csv.reader(file)
    rows = change(rows) or rows
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


@pytest.fixture
def folder(tmp_path):
    for n in range(8):
        write_files(tmp_path / "in", {f"p{n}.jpg": picture(n), f"p{n}.txt": f"photo {n}"})
    return tmp_path / "in"


@pytest.fixture
def table(tmp_path):
    return write_csv(tmp_path / "in", 8)


def test_mending_captions_and_deleting_pictures_keeps_all_else(folder, out):
    build(folder, out, overwrite=True)
    shard_tools.annotate(out, [{"key": f"p{n}", "score": n} for n in range(8)])
    options = {"fields": {"target": "tgt", "prompt": "txt"}, "batch_size": 2}
    first = next(iter(wl.Loader(out, **options)))
    left = sorted({f"p{n}" for n in range(8)} - set(first["key"]))
    write_files(folder, {f"{name}.txt": "mended" for name in left[:3]})
    for name in left[3:5]:
        (folder / f"{name}.jpg").unlink()
        (folder / f"{name}.txt").unlink()
    tars = {path: path.read_bytes() for path in out.glob("*.tar")}

    done = build(folder, out, overwrite=True)
    assert (done.added, done.changed, done.dropped, done.written, done.samples) == (0, 3, 2, 1, 6)
    assert all(path.read_bytes() == data for path, data in tars.items())
    assert values(out, "column:score") == {name: int(name[1]) for name in values(out)}
    resumed = wl.Loader(out, **options)
    resumed.load_state_dict({"state": first["state"]})
    batches = list(resumed)
    assert sorted(valid_keys(batches)) == [*left[:3], left[5]]
    assert sum(batch["prompt"].count("mended") for batch in batches) >= 3
    assert shard_tools.verify(out, workers=1).faults == []


@pytest.mark.mostly_slow
@pytest.mark.parametrize("mode", [{}, {"overwrite": True}, {"append": True}], ids=str)
def test_with_nothing_changed_nothing_is_written(table, out, mode):
    build(table, out)
    edit_table(table, lambda rows: [[*rows[0][:2], "mended", 9], *rows[2:]])
    build(table, out, overwrite=True)
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*") if path.is_file()}
    assert build(table, out, **mode).version == 2
    assert {path: path.stat().st_mtime_ns for path in out.rglob("*") if path.is_file()} == before


@pytest.mark.slow
def test_varedits_own_loader_finds_only_the_newest_samples(table, out):
    build(table, out, varedit=True)
    edit_table(table, lambda rows: [[*rows[1][:2], "mended", rows[1][3]], *rows[2:]])
    build(table, out, varedit=True, overwrite=True)
    series, samples, shards = (out / "data.txt").read_text().split()
    listed = tar_samples(out / f"wds_{series}_0000.tar")
    assert (samples, shards) == ("7", "1")
    assert {name: one["txt"].decode() for name, one in listed.items()} == values(out)
    assert values(out)[key(1)] == "mended"


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["overwrite", "append"])
def test_computed_results_are_not_built_on(table, out, tmp_path, mode):
    build(table, tmp_path / "data")
    shard_tools.precompute(tmp_path / "data", out, vae)
    with pytest.raises(wl.DataError, match="results of `precompute`"):
        build(table, out, **{mode: True})


def test_an_edit_in_the_middle_of_a_file_is_noticed(tmp_path, out):
    mask = np.zeros((200, 200), np.uint8)
    write_files(tmp_path / "in", {"target/a.jpg": picture(size=(200, 200)), "target/a.txt": "x"})
    (tmp_path / "in/mask").mkdir()
    for level in (0, 1):
        mask[90:110] = level
        np.save(tmp_path / "in/mask/a.npy", mask)
        build(tmp_path / "in", out, overwrite=True)
    (sample,) = wl.read(out, fields={"raw": wl.Field("mask", kind="bytes")})
    assert bytes(sample["raw"]) == (tmp_path / "in/mask/a.npy").read_bytes()


@pytest.mark.slow
def test_rows_without_keys_keep_theirs_in_any_order_and_none_is_given_again(table, out):
    build(table, out)
    write_files(table.parent, {"img/5b.jpg": picture(90), "new.jpg": picture(91)})
    (table.parent / "img/6a.jpg").rename(table.parent / "moved.jpg")

    def change(rows):
        rows[2][2], rows[6][0] = "mended", "moved.jpg"
        return [["new.jpg", "new.jpg", "edit 7", 0], *rows[6:0:-1]]

    edit_table(table, change)
    done = build(table, out, overwrite=True)
    assert (done.added, done.changed, done.dropped) == (1, 3, 2)
    kept = {key(n): f"edit {n}" for n in range(1, 7)}
    assert values(out) == kept | {key(2): "mended", key(8): "edit 7"}
    assert values(out, "column:source_path")[key(6)] == "moved.jpg"


@pytest.mark.slow
def test_renumbered_files_take_their_samples_along(folder, out):
    build(folder, out)
    shard_tools.remove(out, ["p5"])
    for n in range(3, 8):
        for ending in ("jpg", "txt"):
            (folder / f"p{n}.{ending}").replace(folder / f"p{n - 1}.{ending}")
    assert build(folder, out, overwrite=True).written == 0
    assert values(out) == {f"p{n}": f"photo {n}" for n in (0, 1, 3, 4, 6, 7)}


@pytest.mark.slow
def test_a_sample_that_returns_is_the_same_but_another_of_its_name_is_not(folder, out, tmp_path):
    build(folder, out)
    shard_tools.annotate(out, [{"key": "p1", "score": 7}, {"key": "p2", "score": 8}])
    shutil.copytree(folder, tmp_path / "kept")
    for path in folder.glob("p[12].*"):
        path.unlink()
    assert build(folder, out, overwrite=True).samples == 6
    for path in (tmp_path / "kept").glob("p1.*"):
        shutil.copy(path, folder)
    write_files(folder, {"p2.jpg": picture(50), "p2.txt": "another"})
    build(folder, out, overwrite=True)
    scores = values(out, "column:score")
    assert (scores["p1"], scores["p2-8"], "p2" in scores) == (7, None, False)
    assert build(folder, out, overwrite=True).added == 0


@pytest.mark.slow
def test_a_column_changes_only_where_the_inputs_value_has(table, out):
    build(table, out)
    shard_tools.annotate(out, [{"key": key(n), "score": 5.0} for n in (0, 1, 2)])

    def scores(*rows):
        def change(table_rows):
            for number, prompt, score in rows:
                table_rows[number][2:] = prompt, score

        edit_table(table, change)
        build(table, out, overwrite=True)
        return [values(out, "column:score")[key(n)] for n in range(4)]

    assert scores((1, "mended", 0.1), (2, "edit 2", 7), (3, "edit 3", "")) == [5, 5, 7, None]
    shard_tools.annotate(out, [{"key": key(2), "score": 6.0}])
    assert scores() == [5, 5, 6, None]
    assert scores((2, "edit 2", 0.2)) == [5, 5, 0.2, None]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("purge", [False, True])
@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_a_removed_sample_stays_out_however_it_comes_again(table, out, mode, purge):
    build(table, out)
    shard_tools.remove(out, [key(n) for n in (1, 2, 3)], purge=purge)
    write_files(table.parent, {"img/2b.jpg": picture(90), "new.jpg": picture(91)})

    def change(rows):
        rows[1][2] = "mended"
        return [*rows, [*rows[3][:2], "again", 0], ["new.jpg", "new.jpg", "new", 0]]

    edit_table(table, change)
    done = build(table, out, **{mode: True})
    assert "4 rows stayed out" in done.notes[0]
    assert values(out) == {key(n): f"edit {n}" for n in (0, 4, 5, 6, 7)} | {key(8): "new"}


@pytest.mark.slow
@pytest.mark.parametrize("numbers", [[2], range(8)], ids=["one", "all"])
def test_a_new_picture_and_caption_under_its_name_do_not_undo_a_takedown(folder, out, numbers):
    build(folder, out)
    shard_tools.remove(out, ["p2"], purge=True)
    for n in numbers:
        write_files(folder, {f"p{n}.jpg": picture(n, format="PNG"), f"p{n}.txt": f"again {n}"})
    done = build(folder, out, overwrite=True)
    assert done.samples == 7
    assert any("stayed out" in note and "p2" in note for note in done.notes)


@pytest.mark.slow
def test_of_two_prompts_for_one_pair_only_the_removed_one_stays_out(out):
    (pair,) = pairs(1)
    build([pair | {"prompt": text} for text in "ab"], out)
    shard_tools.remove(out, [key(0)], purge=True)
    build([pair | {"prompt": text} for text in "AB"], out, overwrite=True)
    assert values(out) == {key(1): "B"}


def test_appending_a_grown_table_adds_only_its_new_rows(tmp_path, out):
    build(write_csv(tmp_path / "in", 8), out)
    table = write_csv(tmp_path / "in", 10)
    edit_table(table, lambda rows: rows[0].__setitem__(2, "mended"))
    done = build(table, out, append=True)
    assert "1 row in an earlier form" in done.notes[0]
    assert values(out) == {key(n): f"edit {n}" for n in range(10)}


def test_an_append_names_the_columns_that_its_samples_lack(out):
    build(pairs(3), out)
    shard_tools.annotate(out, [{"key": key(0), "score": 1}])
    shard_tools.split(out, fraction=0.5)
    notes = build(pairs(4), out, append=True).notes
    assert "the new samples have null in the columns score" in notes


@pytest.mark.slow
def test_other_data_under_the_same_names_is_appended_whole(folder, out):
    write_files(folder, {f"p{n}.txt": "my dog" for n in range(8)})
    build(folder, out)
    write_files(folder, {f"p{n}.jpg": picture(20 + n) for n in range(8)})
    assert build(folder, out, append=True).samples == 16
    assert build(folder, out, append=True).samples == 16


@pytest.mark.slow
def test_a_path_that_every_row_has_names_none(tmp_path, out):
    rows = pairs(4)
    build(write_parquet(tmp_path / "in.parquet", rows[:3]), out)
    build(write_parquet(tmp_path / "in.parquet", rows[1:]), out, overwrite=True)
    assert values(out) == {key(n): f"edit {n}" for n in (1, 2, 3)}


@pytest.mark.slow
def test_the_parts_of_a_change_give_the_same_bytes(table, tmp_path):
    for name in "ab":
        build(table, tmp_path / name, shard_samples=2)
    edit_table(table, lambda rows: [[*row[:2], "mended", row[3]] for row in rows[:6]])
    build(table, tmp_path / "a", shard_samples=2, overwrite=True)
    for step in ({"part": "1/2"}, {"part": "0/2"}, {"merge": True}):
        assert "mended" not in values(tmp_path / "b").values()
        build(table, tmp_path / "b", shard_samples=2, overwrite=True, **step)
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")


@pytest.mark.slow
def test_a_set_of_tars_that_were_only_indexed_gains_only_what_it_lacks(tmp_path, out):
    build(pairs(3), tmp_path / "built")
    out.mkdir()
    shutil.copy(tmp_path / "built/wds_data_0000.tar", out / "own.tar")
    shard_tools.index(out, workers=1)
    assert build(pairs(4), out, append=True).added == 1


@pytest.fixture
def released(tmp_path):
    """Eight rows, built in format 2, of which 3 was then purged, 4 removed and all scored."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    return tmp_path / "in/pairs.csv", tmp_path / "shards"


@pytest.mark.mostly_slow
@pytest.mark.parametrize("mode", [{}, {"overwrite": True}, {"append": True}], ids=str)
def test_a_set_of_format_2_is_known_to_be_unchanged(released, mode):
    before = snapshot(released[1])
    assert build(*released, **mode).samples == 6
    assert snapshot(released[1]) == before


@pytest.mark.slow
def test_a_set_of_format_2_is_brought_up_to_date(released):
    table, out = released
    edit_table(table, lambda rows: [[*rows[1][:2], "mended", rows[1][3]], *rows[2:]])
    done = build(table, out, overwrite=True)
    assert (done.added, done.changed, done.dropped) == (0, 1, 1)
    shard_tools.remove(out, [key(5)], purge=True)
    shard_tools.versions(out, clean=True, keep=1)
    edit_table(table, lambda rows: rows[4].__setitem__(2, "mended too"))
    build(table, out, overwrite=True)
    assert values(out) == {key(n): f"edit {n}" for n in (2, 6, 7)} | {key(1): "mended"}
    assert values(out, "column:quality") == {key(n): n for n in (1, 2, 6, 7)}


@pytest.mark.slow
def test_a_purge_that_left_no_trace_is_not_undone(released):
    table, out = released
    shard_tools.versions(out, clean=True, keep=1)
    assert values(out) == {key(n): f"edit {n}" for n in (0, 1, 2, 5, 6, 7)}
    with pytest.raises(wl.DataError, match="no trace of 1 purged sample"):
        build(table, out, overwrite=True)
    edit_table(table, lambda rows: rows[:3] + rows[4:])
    assert build(table, out, overwrite=True).samples == 6


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_any_history_of_changes_keeps_each_key_with_its_sample(seed, out):
    """A sample's number is in its target, which never changes."""
    rng, inputs, keys, removed = random.Random(seed), dict.fromkeys(range(6), 0), {}, set()
    for step in range(1, 8):
        order = rng.sample(sorted(inputs), len(inputs))
        rows = [{"tgt": picture(n), "prompt": f"{n} {inputs[n]}"} for n in order]
        build(rows, out, overwrite=True, shard_samples=3)
        found = values(out)
        assert sorted(found.values()) == sorted(f"{n} {inputs[n]}" for n in inputs.keys() - removed)
        for name, prompt in found.items():
            assert keys.setdefault(name, prompt.split()[0]) == prompt.split()[0]
        assert len(set(keys.values())) == len(keys)
        if step % 2:
            shard_tools.remove(out, [name := rng.choice(sorted(found))], purge=rng.random() < 0.5)
            removed.add(int(keys[name]))
        del inputs[rng.choice(sorted(inputs))]
        inputs |= dict.fromkeys(rng.sample(range(14), 4), step)
