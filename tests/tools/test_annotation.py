import os
import shutil
from datetime import date

import pyarrow.parquet as pq
import pytest

import wdsloader as wl
from shard_tools import annotate, build, export, index, remove, stats, verify
from tests.paths import ROOT
from tests.tools.making import picture, snapshot, write_csv, write_files, write_tar
from wdsloader.dataset.resolve.resolver import open_set
from wdsloader.storage import Storage

pytestmark = pytest.mark.slow


def columns(data, *names):
    """By key, these columns of the newest version, or all but those that `build` adds."""
    shards = open_set(Storage(), data).contents(Storage(), names or None)
    return {
        row.pop("key"): {n: v for n, v in row.items() if not n.endswith(("_hash", "_path"))}
        for shard in shards
        for row in shard.table.to_pylist()
    }


@pytest.fixture
def out(tmp_path):
    build(write_csv(tmp_path / "in", 3), tmp_path / "out", shard_samples=1, shuffle=False)
    return tmp_path / "out"


def table(out, text):
    (out.parent / "t.csv").write_text(text)
    return out.parent / "t.csv"


def test_columns_are_added_and_replaced_without_touching_a_tar(out):
    before = snapshot(out)
    text = "Scores\n\nKey;Score;Caption\n000000000;0,9;007\n2;1;12\n9;1;x\n"
    result = annotate(out, table(out, text))
    assert (result.matched, result.unknown_examples) == (2, ["9"])
    assert list(columns(out).values()) == [
        {"score": 0.9, "caption": "007"},
        {"score": 0.1, "caption": None},
        {"score": 1.0, "caption": "12"},
    ]
    after = snapshot(out)
    assert {name for name, data in before.items() if data != after[name]} == {"manifest.json"}
    assert verify(out).faults == []
    good = wl.Shards(out, where=[("score", ">", 0.5)])
    read = wl.read(good, fields={"target": "tgt", "prompt": "column:caption"})
    assert [sample["prompt"] for sample in read] == ["007", "12"]


def test_matching_on_another_column(out):
    annotate(out, [{"s": 0.2, "task": "add", "other": 1}], key="s", on="score", columns=["task"])
    assert columns(out)["000000002"] == {"score": 0.2, "task": "add"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,score\n0,1", "no column 'key'.*id, score"),
        ("key,score\n0,1\n0,2", "given twice"),
        ("key,score\nx,1", "matches any sample"),
        ("key,score\n0,high", "is string, but"),
        ("key,layout\n0,1", "reserved"),
        ("key,score\n0,1,2", "more cells"),
    ],
)
def test_a_bad_table_changes_nothing(text, message, out):
    before = snapshot(out)
    with pytest.raises(wl.DataError, match=message):
        annotate(out, table(out, text))
    assert snapshot(out) == before


def test_a_key_in_two_shards_needs_the_shards_name(tmp_path):
    for name in "ab":
        write_tar(tmp_path / f"{name}.tar", {"0.jpg": picture()})
    index(tmp_path)
    with pytest.raises(wl.DataError, match="several samples have the key '0'"):
        annotate(tmp_path, [{"key": "0", "score": 1}])
    assert annotate(tmp_path, [{"key": "0", "shard": "b.tar", "score": 1}]).matched == 1


def test_a_pattern_of_tables_with_dates_and_blank_captions(out):
    head = "key,caption,day\n"
    write_files(out.parent, {"t/0.csv": head + "0,a,2024-03-01\n", "t/1.csv": head + "1, ,\n"})
    result = annotate(out, out.parent / "t/*.csv")
    assert result.columns == {"caption": "string", "day": "date32[day]"}
    assert "blank for 2 samples" in result.notes[0]
    annotate(out, [{"key": 2, "day": date(2023, 1, 2)}])
    assert [row["day"] for row in columns(out, "day").values()] == [
        date(2024, 3, 1),
        None,
        date(2023, 1, 2),
    ]


def test_a_row_may_be_repeated_in_another_spelling(out):
    assert annotate(out, table(out, "key,n\n1,5\n001,5\n")).matched == 1


def test_a_tables_height_never_hides_the_pictures(out):
    result = annotate(out, [{"key": 0, "height": 1080, "width": 32}])
    assert list(result.columns) == ["height"]
    assert "'column:height'" in result.notes[0]
    assert [
        stats(out, where=f"{name} > 24").samples for name in ("picture:height", "column:height")
    ] == [
        0,
        1,
    ]


def test_a_table_of_another_build_is_refused(out, tmp_path):
    export(out, tmp_path / "all.parquet")
    rows = pq.read_table(tmp_path / "all.parquet").drop_columns("prompt").to_pylist()
    rows = [row | {"n": number} for number, row in enumerate(rows)]
    result = annotate(out, rows)
    assert (list(result.columns), result.notes) == (["score", "n"], [])
    head, _, *rest = (tmp_path / "in/pairs.csv").read_text().splitlines()
    (tmp_path / "in/pairs.csv").write_text("\n".join([head, *rest]))
    build(tmp_path / "in/pairs.csv", again := tmp_path / "again", shard_samples=1, shuffle=False)
    with pytest.raises(wl.DataError, match="another build"):
        annotate(again, rows)
    annotate(again, rows, on="target_hash", columns=["n"])
    assert list(columns(again, "n").values()) == [{"n": 1}, {"n": 2}]
    os.utime(old := table(out, "key,n\n0,5\n"), (1e9, 1e9))
    with pytest.raises(wl.DataError, match="earlier build"):
        annotate(again, old)


def test_of_an_exported_table_only_the_prompts_that_were_mended_are_kept(out, tmp_path):
    export(out, path := tmp_path / "all.parquet")
    rows = pq.read_table(path).to_pylist()
    rows[1]["prompt"] = "mended"
    annotate(out, rows)
    assert [row["prompt"] for row in columns(out, "prompt").values()] == [None, "mended", None]
    export(out, path)
    assert pq.read_table(path).to_pylist() == rows


def test_a_column_that_is_set_whole_may_change_its_type(out):
    remove(out, ["0"])
    assert annotate(out, [{"key": key, "score": "high"} for key in (1, 2)]).matched == 2
    assert [row["score"] for row in columns(out).values()] == [None, "high", "high"]


def test_tars_of_several_sets_and_tars_with_no_manifest(out, tmp_path):
    loose = write_tar(tmp_path / "loose/a.tar", {"x.jpg": picture()})
    index(loose.parent, part="0/1")
    rows = [{"key": key, "n": 1} for key in ("x", "0", "1")]
    result = annotate([loose, out / "wds_data_0001.tar"], rows)
    assert (result.samples, result.matched, result.unknown_examples) == (2, 2, ["0"])
    assert [row["n"] for row in columns(out, "n").values()] == [None, 1, None]
    assert columns(loose, "n") == {"x": {"n": 1}}


def test_a_set_of_the_first_format_gets_a_second_version(tmp_path):
    shutil.copytree(ROOT / "tests/data/formats/v1/shards", out := tmp_path / "old")
    assert verify(out, decode=True).faults == []
    key = next(iter(columns(out)))
    assert annotate(out / "data.txt", [{"key": key, "new": 1}]).version == 2
    assert remove(out, [key], purge=True).purged == 1
    assert verify(out, decode=True).faults == []


def test_a_tables_urls_lose_their_signatures(out):
    signed = "https://me:SECRET@example.invalid/{}.png?X-Amz-Signature=SECRET".format
    annotate(out, [{"key": n, "url": signed(n)} for n in range(2)])
    assert columns(out, "key", "url")["000000001"] == {"url": "https://example.invalid/1.png"}
    assert remove(out, [signed(1)], on="url").removed == 1
    with pytest.raises(wl.DataError, match=r"7\.png'"):
        remove(out, [signed(7)], on="url")
