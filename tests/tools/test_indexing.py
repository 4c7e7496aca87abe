import json

import pytest

import wdsloader as wl
from shard_tools import annotate, build, index, stats, verify
from tests.servers import bucket, s3_server  # noqa: F401
from tests.tools import making
from tests.tools.making import picture, snapshot, write_csv, write_tar
from wdsloader.dataset.resolve.resolver import open_set
from wdsloader.storage import Storage

pytestmark = pytest.mark.slow


def columns(folder):
    """By key, the columns of the set's newest version."""
    shards = open_set(Storage(), folder).contents(Storage())
    rows = (row for shard in shards for row in shard.table.filter(~shard.removed).to_pylist())
    return {row.pop("key"): row for row in rows}


def shard(*keys):
    return {f"{key}.{s}": picture() if s == "jpg" else b"p" for key in keys for s in ("jpg", "txt")}


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def test_plain_tars_are_indexed_with_their_faults(tmp_path):
    write_tar(tmp_path / "a.tar", shard("a", "b") | {"c.jpg": b"junk"})
    result = index(tmp_path)
    assert (result.samples, result.unusable) == (3, 1)
    assert "sample c: jpg is not an image" in result.faults[0]
    with wl.Loader(tmp_path, fields={"target": "jpg", "prompt": "txt"}, batch_size=2) as loader:
        assert [sorted(batch["key"]) for batch in loader] == [["a", "b"]]


@pytest.mark.parametrize("force", [False, True])
def test_indexing_a_built_set_changes_nothing(force, tmp_path):
    build(write_csv(tmp_path / "in", 6), out := tmp_path / "out", shard_samples=2)
    before = snapshot(out)
    assert index(out, force=force).scanned == 3 * force
    assert snapshot(out) == before


def test_columns_follow_their_keys_into_a_changed_shard(tmp_path):
    write_tar(tmp_path / "a.tar", shard("a", "b"))
    index(tmp_path)
    annotate(tmp_path, [{"key": "a", "score": 1}, {"key": "b", "score": 2}])
    write_tar(tmp_path / "a.tar", shard("c", "b"))
    write_tar(tmp_path / "new.tar", shard("d"))
    assert index(tmp_path).scanned == 2
    assert columns(tmp_path) == {"c": {"score": None}, "b": {"score": 2}, "d": {"score": None}}
    assert verify(tmp_path).faults == []


def test_parts_and_a_merge_change_no_byte(tmp_path):
    for folder in "ab":
        for name in "xyz":
            write_tar(tmp_path / folder / f"sub/{name}.tar", shard(name))
    index(tmp_path / "a")
    assert index(tmp_path / "b", part=(0, 2)).shards == 2
    with pytest.raises(wl.DataError, match=r"y\.tar is not indexed yet"):
        index(tmp_path / "b", merge=True)
    index(tmp_path / "b", part=(1, 2))
    index(tmp_path / "b", merge=True)
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")


def test_a_broken_shard_stops_the_manifest(tmp_path):
    whole = write_tar(tmp_path / "b.tar", shard("a")).read_bytes()
    (tmp_path / "a.tar").write_bytes(whole[:700])
    with pytest.raises(wl.DataError, match=r"a\.tar.*truncated"):
        index(tmp_path)
    assert sorted(snapshot(tmp_path)) == ["a.tar", "b.tar", "b.tar.index.parquet"]


def test_another_programs_manifest_is_kept(tmp_path):
    write_tar(tmp_path / "a.tar", shard("a"))
    (tmp_path / "manifest.json").write_text('{"mine": 1}')
    with pytest.raises(wl.DataError, match="another program"):
        index(tmp_path)
    assert manifest(tmp_path) == {"mine": 1}


def test_every_tool_works_on_an_object_store(tmp_path, s3_server, bucket):  # noqa: F811
    for name in "ab":
        write_tar(tmp_path / f"in/{name}.tar", shard(name))
    url, remote = f"{bucket}/set", {"storage_options": s3_server.options}
    s3_server.upload(tmp_path / "in", url)
    assert index(url, workers=2, **remote).scanned == 2
    assert annotate(url, [{"key": "a", "score": 1}], **remote).matched == 1
    assert index(url, **remote).scanned == 0
    assert verify(url, decode=True, **remote).faults == []
    assert stats(url, **remote).images == 2
    build(url, tmp_path / "out", **remote)
    assert making.columns(tmp_path / "out") == {"a": {"score": 1}, "b": {"score": None}}
