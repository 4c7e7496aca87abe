from collections import defaultdict

import pyarrow.parquet as pq
import pytest

import wdsloader as wl
from shard_tools import annotate, build, export, index, remove, split
from tests.tools.making import pairs, picture, write_csv, write_tar
from tests.tools.running import call, result

pytestmark = pytest.mark.slow


def rows(data, table, **options):
    export(data, table, **options)
    return {row.pop("key"): row for row in pq.read_table(table).to_pylist()}


def test_a_row_for_each_sample_that_is_there(tmp_path, capsys):
    out, table = tmp_path / "out", tmp_path / "all.parquet"
    build(write_csv(tmp_path / "in", 4), out, shard_samples=2, shuffle=False, workers=1)
    remove(out, ["0"])
    found = rows(out, table)
    assert list(found) == ["000000001", "000000002", "000000003"]
    assert {n: v for n, v in found["000000002"].items() if not n.endswith("_hash")} == {
        "shard": "wds_data_0001.tar", "prompt": "edit 2", "height": 24, "width": 32, "frames": 1,
        "seconds": 0, "score": 0.2, "source_path": "img/2a.jpg", "target_path": "img/2b.jpg",
    }  # fmt: skip
    assert len(rows(out, table, version=1)) == 4
    assert result(capsys, "export", out, table, "--where", "score > 0.25")["samples"] == 1
    assert rows(out, table, where="width > 99") == {}
    assert "samples.parquet" in call(capsys, "export", out, tmp_path / "all.csv")[2]


def test_other_members_and_a_column_that_is_named_like_our_own(tmp_path):
    members = {"a.png": picture(format="PNG"), "a.json": b'{"m": {"c": "hi"}}', "b.json": b"{}"}
    write_tar(tmp_path / "a.tar", members)
    index(tmp_path, workers=1)
    annotate(tmp_path, [{"key": "a", "prompt": "new"}])
    found = rows(tmp_path, tmp_path / "t.parquet", fields={"target": "png", "prompt": "json:m.c"})
    assert [(row["prompt"], row["table_prompt"], row["width"]) for row in found.values()] == [
        ("hi", "new", 32),
        (None, None, None),
    ]


def test_groups_stay_on_their_side_as_the_set_grows(tmp_path):
    (pair,), out, table = pairs(1), tmp_path / "out", tmp_path / "t.parquet"
    build([pair | {"scene": n % 100} for n in range(200)], out, workers=1)
    first, before = split(out, fraction=0.2, group="scene"), rows(out, table)
    val = {row["scene"] for row in before.values() if row["split"] == "val"}
    assert (first.val, first.train, first.notes) == (2 * len(val), 200 - 2 * len(val), [])
    assert sorted(val)[:4] == [8, 9, 39, 46]  # for ever, or validation samples would be trained on
    later = [pairs(2)[1] | {"scene": float(n)} for n in range(100)]
    build(later, out, append=True, workers=1)
    assert all((r["split"] == "val") == (r["scene"] in val) for r in rows(out, table).values())
    chosen = wl.Shards(out, where=[("split", "==", "val")])
    assert len(wl.Loader(chosen, batch_size=1)) == 3 * len(val)
    assert split(out).val == 3 * len(val)
    more, fewer = (split(out, fraction=fraction).val for fraction in (0.5, 0.1))
    assert more > 3 * len(val) > fewer > 0


def edits_of(sources):
    """Samples whose prompt is the number of their source picture, and a serial number."""
    return [
        {"src": picture(source), "tgt": picture(1000 + n), "prompt": f"{source} {n}"}
        for n, source in enumerate(sources)
    ]


def sides_of_sources(data):
    sides = defaultdict(set)
    for sample in wl.read(data, fields={"prompt": "txt", "split": "column:split"}):
        sides[int(sample["prompt"].split()[0])].add(sample["split"])
    return sides


@pytest.mark.parametrize("is_built", [True, False], ids=["built", "only indexed"])
def test_edits_of_one_source_stay_together_also_when_they_come_later(is_built, tmp_path):
    def add(name, samples):
        if is_built:
            return build(samples, tmp_path, append=name != "a", workers=1)
        members = {}
        for n, sample in enumerate(samples):
            files = zip(("src.jpg", "tgt.jpg"), (sample["src"], sample["tgt"]), strict=True)
            members |= {f"{name}{n}.{suffix}": data for suffix, data in files}
            members[f"{name}{n}.txt"] = sample["prompt"].encode()
        write_tar(tmp_path / f"{name}.tar", members)
        index(tmp_path, workers=1)

    samples = edits_of([*range(12), *range(12), *range(24)])
    add("a", samples[:24])
    split(tmp_path, fraction=0.4)
    add("b", samples[24:])
    sides = sides_of_sources(tmp_path)
    assert {tuple(sides[source]) for source in range(12)} == {("train",), ("val",)}
    assert {tuple(sides[source]) for source in range(12, 24)} == {("train",), ("val",)}


def test_a_publishers_rows_never_move_and_keep_their_sources_out_of_training(tmp_path):
    build(edits_of([0, 0, 1, 2, 3]), tmp_path, workers=1)
    given = ["Test", "train", "val", "hard", "train"]
    annotate(tmp_path, [{"key": key, "split": side} for key, side in enumerate(given)])
    for fraction in (0.002, 0.001):
        done = split(tmp_path, fraction=fraction)
        assert (done.train, done.val, done.test) == (2, 2, 1)
    assert sides_of_sources(tmp_path) == {0: {"Test", "val"}, 1: {"val"}, 2: {"hard"}, 3: {"train"}}


def test_copies_that_audit_has_found_join_their_held_out_source(tmp_path):
    build(edits_of(range(20)), tmp_path, workers=1)
    split(tmp_path, fraction=0.3)
    before = sides_of_sources(tmp_path)
    annotate(tmp_path, [{"key": key, "source_group": f"g{key % 10}"} for key in range(20)])
    split(tmp_path)
    after = sides_of_sources(tmp_path)
    assert any(before[n] != before[n + 10] for n in range(10))
    for n in range(10):
        assert after[n] == after[n + 10] == {max(before[n] | before[n + 10])}


def test_a_split_that_cant_be_right_is_refused(tmp_path):
    write_tar(tmp_path / "a.tar", {"0.in.jpg": picture(), "0.out.jpg": picture(1)})
    index(tmp_path, workers=1)
    with pytest.raises(wl.DataError, match="--source"):
        split(tmp_path)
    with pytest.raises(wl.DataError, match="left to train on"):
        split(tmp_path, fraction=0.999, source="in")


@pytest.mark.parametrize("flag", ["--fraction=0", "--fraction=5", "--group=nope"])
def test_bad_flags(flag, tmp_path, capsys):
    build(pairs(2), tmp_path, workers=1)
    code, _, error = call(capsys, "split", tmp_path, flag)
    assert (code, flag.partition("=")[0] in error) == (1, True)


def test_the_exported_prompt_is_the_one_that_a_loader_delivers(tmp_path):
    table, out = tmp_path / "t.parquet", tmp_path / "out"
    build([pair | {"long": "in full"} for pair in pairs(2)], out, prompt="long", workers=1)
    assert {row["prompt"] for row in rows(out, table).values()} == {"in full"}
    assert {one["prompt"] for one in wl.read(out)} == {"in full"}


def test_a_mended_source_keeps_its_side_and_leaks_to_no_other(tmp_path):
    out, given = tmp_path / "out", [row | {"key": f"k{n}"} for n, row in enumerate(pairs(12))]

    def sides():
        return {key: row["split"] for key, row in rows(out, tmp_path / "t.parquet").items()}

    build(given, out, workers=1)
    split(out, fraction=0.5)
    before = sides()
    val, train = ([r for r in given if before[r["key"]] == side] for side in ("val", "train"))
    for number, row in enumerate(val[1:] + train[1:]):
        row["src"] = picture(100 + number)
    train[0]["src"] = val[0]["src"]
    build(given, out, overwrite=True, workers=1)
    expected = before | {train[0]["key"]: "val"}
    assert sides() == expected
    later = [row | {"key": f"{row['key']}b", "tgt": picture(99), "prompt": "b"} for row in given]
    build(later, out, append=True, workers=1)
    assert sides() == expected | {f"{key}b": side for key, side in expected.items()}


def test_a_new_edit_follows_a_held_out_source_where_the_set_has_no_rule(tmp_path):
    given, out = pairs(4), tmp_path / "out"
    marked = zip(given, ("train", "val", "test", "train"), strict=True)
    build([row | {"split": side} for row, side in marked], out, workers=1)
    later = [row | {"tgt": picture(50 + n), "prompt": f"later {n}"} for n, row in enumerate(given)]
    build(later, out, append=True, workers=1)
    sides = {row["prompt"]: row["split"] for row in rows(out, tmp_path / "t.parquet").values()}
    assert [sides[f"later {n}"] for n in range(4)] == [None, "val", "test", None]
