"""Every form of `data`, the manifests, the index cache and filters."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

import shard_tools
import wdsloader as wl
from tests.samples import (
    MIXED_SHAPES,
    assert_same_batches,
    triple,
    valid_keys,
    write_set,
    write_tar,
)
from wdsloader.dataset.format import find_index
from wdsloader.dataset.format.index import ShardIndex


@pytest.fixture
def folder(tmp_path):
    write_set(tmp_path / "set", (3, 2, 4), MIXED_SHAPES)
    return tmp_path / "set"


KEYS = [f"{n:04d}" for n in range(9)]


def keys_of(data, **options):
    return valid_keys(wl.Loader(data, batch_size=2, shuffle=False, bucket=False, **options).plan())


def index(folder):
    shard_tools.index(folder, workers=1)
    return folder / "manifest.json"


def test_every_form_of_data_gives_the_same_samples(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    tars = sorted(folder.iterdir())
    forms = [
        folder, "set/", tars, [str(tars[0]), "set/shard-00[12].tar"], "set/shard-{000..002}.tar",
        "set/*", folder.as_uri(), wl.Shards(tars), [wl.Shards(tars[0]), wl.Shards(tars[1:])],
        f"pipe:cat {folder}/shard-{{000..002}}.tar",
    ]  # fmt: skip
    for form in forms:
        assert keys_of(form) == KEYS, form
    assert sorted(folder.iterdir()) == tars
    assert keys_of(index(folder)) == keys_of("set/*") == keys_of(folder) == KEYS


def test_a_manifest_gives_the_same_batches_and_states_as_bare_tars(folder):
    write_tar(folder / "shard-003.tar", triple("a") | {"b.txt": "alone"} | triple("c", (16, 16)))
    options = {"batch_size": 2, "frames": wl.Frames(5, fps=5)}
    expected = list(wl.Loader(folder, **options))
    assert_same_batches(wl.Loader(index(folder), **options), expected)
    next(folder.rglob("*.bin")).unlink()
    assert_same_batches(wl.Loader(folder, **options), expected)


def test_planning_from_a_manifest_opens_no_index(folder):
    manifest = index(folder)
    for path in folder.glob("*.parquet"):
        path.write_bytes(b"damaged")
    loader = wl.Loader(manifest, max_tokens=20)
    assert len(loader) >= len(loader.shapes()) > 1
    with pytest.raises(wl.DataError, match=r"index\.parquet: the index is damaged"):
        list(loader)


def test_ranks_share_the_indexing_and_keep_it(folder, monkeypatch):
    scanned, scan = [], find_index.scan_shard
    monkeypatch.setattr(
        find_index, "scan_shard", lambda s, url: scanned.append(url) or scan(s, url)
    )
    with ThreadPoolExecutor(4) as ranks:
        assert list(ranks.map(keys_of, [folder] * 8)) == [KEYS] * 8
    assert len(scanned) == 3


@pytest.mark.mostly_slow
@pytest.mark.parametrize("indexed", [False, True])
def test_a_stale_index_is_noticed_even_at_the_same_size(tmp_path, indexed):
    tar = write_tar(tmp_path / "a.tar", triple("old"))
    if indexed:
        index(tmp_path)
    assert keys_of(tar) == ["old"]
    before = tar.stat()
    assert write_tar(tar, triple("new")).stat().st_size == before.st_size
    assert keys_of(tar) == ["new"]
    if indexed:
        with pytest.raises(wl.DataError, match=r"a\.tar: the shard has changed"):
            keys_of(tmp_path / "manifest.json")


def test_a_folder_that_differs_from_its_manifest_is_refused(folder):
    index(folder)
    write_tar(folder / "z.tar", triple("z"))
    with pytest.raises(wl.DataError, match=r"lacks z\.tar.*`wdsloader index "):
        keys_of(folder)
    assert keys_of(index(folder)) == [*KEYS, "z"]
    os.truncate(folder / "shard-001.tar", 2048)
    with pytest.raises(wl.DataError, match=r"shard-001\.tar: the shard is truncated"):
        keys_of(folder / "manifest.json")
    (folder / "shard-001.tar").unlink()
    with pytest.raises(wl.DataError, match=r"shard-001\.tar: the shard does not exist"):
        keys_of(folder)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("none", "this file or folder does not exist"),
        ("none.tar", "does not exist"),
        ("none.json", "does not exist"),
        ("none.txt", "does not exist"),
        ("none-*.tar", "no file matches"),
        ("", "holds no .tar"),
        ("s-{0..9999}{0..9999}.tar", "names over"),
    ],
)
def test_nothing_to_read_is_an_error(tmp_path, name, message, monkeypatch):
    monkeypatch.setattr("wdsloader.dataset.resolve.patterns.MAX_SHARDS", 1000)
    with pytest.raises(wl.DataError, match=message):
        keys_of(tmp_path / name)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "path", ["../a.tar", "/a.tar", "pipe:touch ran", "s3://bucket/a.tar", "a::b"]
)
def test_a_manifest_names_only_files_in_its_folder(folder, path):
    manifest = index(folder)
    manifest.write_text(manifest.read_text().replace('"shard-000.tar"', json.dumps(path)))
    with pytest.raises(wl.DataError, match="not a path inside"):
        keys_of(manifest)


def test_a_manifest_as_an_editor_leaves_it(folder):
    manifest = index(folder)
    stored = json.loads(manifest.read_text())
    expected = list(wl.Loader(manifest, batch_size=1, shuffle=False, bucket=False))
    for shards in (stored["shards"][1:], stored["shards"][::-1]):
        manifest.write_text(
            json.dumps(stored | {"shards": shards}, indent=2), "utf-8-sig", newline="\r\n"
        )
        sizes = {b["key"][0]: b["size"].tolist() for b in wl.Loader(manifest, batch_size=1)}
        assert len(sizes) == sum(shard["samples"] for shard in shards)
        assert sizes.items() <= {b["key"][0]: b["size"].tolist() for b in expected}.items()
    for text, message in [
        ("{", "not valid JSON"),
        ("[]", "not a wdsloader"),
        (json.dumps(stored | {"version": 4}), "Upgrade"),
    ]:
        manifest.write_text(text)
        with pytest.raises(wl.DataError, match=message):
            keys_of(manifest)


@pytest.fixture
def tab_manifest(tmp_path):
    write_tar(tmp_path / "wds_a b_0000.tar", triple("0"))
    write_tar(tmp_path / "wds_a b_0001.tar", triple("1"))
    return tmp_path / "list.txt"


@pytest.mark.parametrize(
    "text",
    [
        "a b\t2\t2",
        '"a b"\t"2"\t"2"\r',
        " a b \t 2\t\t2\t\t\n\t\t\n",
        "Name\tSamples \tshards\na b\t2\t2\n",
    ],
)
def test_tab_manifests_as_people_save_them(tab_manifest, text):
    tab_manifest.write_text(text, newline="")
    assert keys_of(tab_manifest) == ["0", "1"]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\na b 2 2", "line 2: .*tabs between"),
        (b"a b\t2,000\t2", "line 1: samples .*'2,000'"),
        (b"a b\t2\t-1", "shards must be"),
        (b"a b\t1\t1\na b\t2\t2", "line 2: .*twice"),
        (b"x/../../y\t1\t1", "not a path inside"),
        (b"a\t1\t99999999999", "are allowed"),
        (b"", "0 shards"),
        ("a b\t2\t2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_malformed_tab_manifests(tab_manifest, data, message):
    tab_manifest.write_bytes(data)
    with pytest.raises(wl.DataError, match=rf"list\.txt: .*{message}"):
        keys_of(tab_manifest)


@pytest.fixture
def scored(folder):
    index(folder)
    for path in folder.glob("*.parquet"):
        stored = ShardIndex.from_bytes(path.read_bytes(), path.name)
        numbers = [int(stored.key(row)) for row in range(len(stored))]
        columns = {
            "score": pa.array([n / 10 if n else None for n in numbers], pa.float32()),
            "task": pa.array([("add", "swap", None)[n % 3] for n in numbers], pa.string()),
        }
        path.write_bytes(stored.with_columns(columns).to_bytes())
    index(folder)
    return folder


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ([("score", ">=", 0.7)], [7, 8]),
        ([("score", "<", 0.3)], [1, 2]),
        ([("task", "in", {"add"}), ("score", "!=", 0.3)], [0, 6]),
        ([("task", "not in", ["add"])], [1, 2, 4, 5, 7, 8]),
        ([("frames", ">", 1), ("height", "==", 48)], [3, 8]),
    ],
)
def test_where(scored, where, expected):
    data = wl.Shards(scored, where=where)
    assert (
        keys_of(data) == [sample["key"] for sample in wl.read(data)] == [KEYS[n] for n in expected]
    )
    assert sorted(valid_keys(wl.Loader(data, max_tokens=50))) == [KEYS[n] for n in expected]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("where", "message"),
    [
        (("scor", ">", 0), "has key.*score, task"),
        (("task", ">", 1), "can't compare"),
        (("score", ">", 5), "no sample meets"),
        (("score", "~", 1), "one of"),
    ],
)
def test_a_wrong_filter_is_explained(scored, where, message):
    with pytest.raises(ValueError, match=message):
        keys_of(wl.Shards(scored, where=[where]))


def test_columns_as_fields_also_after_a_copy(scored, caplog, tmp_path):
    copied = shutil.copytree(scored, tmp_path / "copy")
    for tar in copied.glob("*.tar"):
        tar.touch()
    fields = {
        "target": "tgt",
        "prompt": "column:task",
        "score": wl.Field("column:score", optional=True),
    }
    (batch,) = wl.Loader(copied, fields=fields, batch_size=9, shuffle=False, bucket=False)
    assert batch["prompt"][:2] == ["add", "swap"]
    assert batch["score"][:2] == [None, pytest.approx(0.1)]
    assert valid_keys([batch]) == ["0000", "0001", "0003", "0004", "0006", "0007"]
    assert "sample 0002: prompt is missing" in caplog.text
    with pytest.raises(wl.DataError, match="score, task"):
        keys_of(scored, fields={"target": "tgt", "prompt": "column:caption"})
