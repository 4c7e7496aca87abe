import hashlib
import json
import os
import shutil
import tarfile
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wdsloader as wl
from shard_tools import annotate, build, export, index, remove, split, stats, verify, versions
from tests.samples import valid_keys
from tests.servers import bucket, s3_server  # noqa: F401
from tests.storage.test_writing import unsupported
from tests.tools.making import picture, snapshot, stored, write_csv, write_files, write_tar
from tests.tools.racing import files_holding
from tests.tools.running import call


@pytest.fixture
def out(tmp_path):
    build(write_csv(tmp_path / "in", 6), tmp_path / "out", shard_samples=2, workers=1)
    return tmp_path / "out"


def left(data, **options):
    return sorted(int(key) for key in valid_keys(wl.Loader(data, batch_size=2, **options)))


def listing(out, name, text):
    write_files(out.parent, {name: text})
    return out.parent / name


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("k.txt", "000000001\n000000004\n"),
        ("k.txt", '\ufeffKey\r\n"1"\r\n\r\n 4 \r\n4'),
        ("keys", "1.0\r4.0\r"),
        ("k.csv", "Takedown\n\nreason;key\nx;1\ny;04\n"),
        ("k.csv", ",key\n0,1\n1,4\n"),
        ("k.json", '["000000001", 4]'),
        ("k.jsonl", '{"key": 1}\n{"key": "4"}\n'),
    ],
)
def test_lists_as_people_save_them(name, text, out):
    result = remove(out, listing(out, name, text))
    assert (result.removed, result.samples, result.unmatched, result.notes) == (2, 4, [], [])
    assert left(out) == [0, 2, 3, 5]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("text", "message"),
    [("1\n".encode("utf-16"), "not UTF-8"), ("\n", "no rows"), ("id,why\n1,x", "'id,why'.*--key")],
)
def test_a_list_that_cant_be_used_changes_nothing(text, message, out):
    before = snapshot(out)
    with pytest.raises(wl.DataError, match=message):
        remove(out, listing(out, "k.csv", text))
    assert snapshot(out) == before


def test_a_name_that_fits_nothing_is_an_error_and_a_repeat_makes_no_version(out, capsys):
    keys, before = listing(out, "k.txt", "1\n77\n"), snapshot(out)
    code, _, error = call(capsys, "remove", out, keys)
    assert (code, "'77'" in error, snapshot(out) == before) == (1, True, True)
    code, text, error = call(capsys, "remove", out, keys, "--allow-unmatched")
    assert (code, "Removed 1 sample." in text, ": 77" in error) == (0, True, True)
    again = json.loads(call(capsys, "remove", out, keys, "--allow-unmatched", "--json")[1])
    assert (again["removed"], again["already_removed"], again["unmatched"]) == (0, 1, ["77"])
    assert again["version"] == 2


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", ["img/2a.jpg", "2a.jpg", ".\\img\\2a.jpg", "/mnt/in/img/2a.jpg"])
def test_by_path_and_again_after_a_purge(name, out):
    names, options = [name, "a.jpg", "other/3a.jpg"], {"on": "source_path", "purge": True}
    assert remove(out, names, allow_unmatched=True, **options).unmatched == names[1:]
    assert left(out) == [0, 1, 3, 4, 5]
    before = snapshot(out)
    assert remove(out, [name], **options).already_removed == 1
    assert snapshot(out) == before


def built_from(folder, pictures, rows):
    """`pictures` maps names to seeds, and `rows` has each sample's source and target."""
    lines = [f"{source},{target},edit" for source, target in rows]
    files = {name: picture(seed) for name, seed in pictures.items()}
    write_files(folder, files | {"pairs.csv": "\n".join(["src,tgt,prompt", *lines])})
    build(folder / "pairs.csv", folder / "out", workers=1)
    return folder / "out"


def test_a_name_never_passes_to_another_picture(tmp_path):
    names = ["cat.jpg", "pets/cat.jpg", "a/dog.jpg", "b/dog.jpg"]
    pictures = {name: seed for seed, name in enumerate([*names, "t.jpg"])}
    out = built_from(tmp_path, pictures, [(name, "t.jpg") for name in names])
    for _ in range(2):
        remove(out, ["cat.jpg"], on="source_path", purge=True)
    remove(out, ["a/dog.jpg"], on="source_path", purge=True)
    with pytest.raises(wl.DataError, match=r"'dog\.jpg' is ambiguous.*one that is purged"):
        remove(out, ["dog.jpg"], on="source_path")
    assert left(out) == [1, 3]


def test_a_picture_goes_with_all_its_samples_and_no_copy_is_left_unnoticed(tmp_path):
    rows = [("a.jpg", "b.jpg"), ("a.jpg", "c.jpg"), ("b.jpg", "copy.jpg"), ("b.jpg", "c.jpg")]
    out = built_from(tmp_path, {"a.jpg": 1, "b.jpg": 2, "c.jpg": 3, "copy.jpg": 1}, rows)
    with pytest.raises(wl.DataError, match=r"in 1 more sample \(000000002\)"):
        remove(out, ["a.jpg"], on=["source_path", "target_path"])
    by_path = shutil.copytree(out, tmp_path / "by_path")
    remove(by_path, ["a.jpg"], on="source_path", all_matches=True)
    line = f"{hashlib.sha256(picture(1)).hexdigest().upper()}  a.jpg"
    remove(out, [line], on=["source_hash", "target_hash"])
    assert left(out) == left(by_path) == [3]


def test_a_takedown_by_path_is_refused_if_samples_have_none(out):
    write_tar(out / "z.tar", {"z.src.jpg": picture(), "z.tgt.jpg": picture(), "z.txt": b"edit"})
    index(out, workers=1)
    with pytest.raises(wl.DataError, match="1 sample can't be searched by source_path"):
        remove(out, ["1a.jpg"], on="source_path")


def test_an_exact_key_matches_no_other_and_a_repeated_one_is_refused(tmp_path):
    for seed, name in enumerate("ab"):
        members = {f"{key}.jpg": picture(seed + 2 * len(key)) for key in ("7", "07", "008")}
        write_tar(tmp_path / f"{name}.tar", members)
    index(tmp_path, workers=1)
    assert remove(tmp_path, [{"key": "8", "shard": "b.tar"}]).removed == 1
    with pytest.raises(wl.DataError, match="several different samples"):
        remove(tmp_path, ["7"])
    assert remove(tmp_path, ["7"], all_matches=True).removed == 2
    write_tar(tmp_path / "c.tar", {"8.jpg": picture()})
    with pytest.raises(wl.DataError, match=r"lacks c\.tar"):
        remove(tmp_path, ["8"])


def test_row_numbers_from_before_the_build_are_refused_but_not_those_from_before_a_purge(out):
    keys = listing(out, "k.txt", "1\n")
    remove(out, ["0", "2", "4"], purge=True)
    versions(out, clean=True, keep=1)
    assert remove(out, keys).removed == 1
    os.utime(keys := listing(out, "k.txt", "3\n"), (1e9, 1e9))
    with pytest.raises(wl.DataError, match="earlier build"):
        remove(out, keys)


def test_a_purge_leaves_no_text_in_any_version_and_keeps_permissions(out):
    for number in range(2):
        annotate(out, [{"key": key, "about": f"SECRET-{key}-{number}"} for key in range(6)])
    write_files(out, {"rejects.jsonl": "img/3a.jpg", ".build-x/a": "edit 3", "notes.md": "mine"})
    for path in out.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    private = {path for path in out.rglob("*") if path.is_file()}
    remove(out, ["3"], purge=True)
    assert files_holding(out, "SECRET-3", "img/3a.jpg", "edit 3", "000000003") == []
    assert {path.stat().st_mode & 0o777 for path in private if path.exists()} == {0o600}
    assert (out / "notes.md").exists()
    fields = {"about": "column:about", "target": "tgt"}
    old = wl.read(wl.Shards(out, version=2), fields=fields)
    assert sorted(one["about"] for one in old) == [f"SECRET-{key}-0" for key in (0, 1, 2, 4, 5)]
    assert (
        stats(out, version=2).samples
        == export(out, out.parent / "t.parquet", version=2).samples
        == 5
    )


def test_a_purge_gives_damage_no_new_checksum(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {f"{key}.txt": key.encode() * 20_000 for key in "xyz"})
    index(tmp_path, checksums=True, workers=1)
    tar.write_bytes(tar.read_bytes().replace(b"yyy", b"yay", 1))
    with pytest.raises(wl.DataError, match="sample y is damaged"):
        remove(tmp_path, ["x"], purge=True)
    assert remove(tmp_path, ["y"], purge=True).purged == 2


@pytest.mark.mostly_slow
@pytest.mark.parametrize("left_behind", [b"", b'{\n "format": "wdsloader-manifest",\n "vers'])
def test_a_version_file_that_an_interrupted_write_left_blocks_nothing(left_behind, out):
    (out / "_wdsloader/versions/000002.json").write_bytes(left_behind)
    assert left(out) == [0, 1, 2, 3, 4, 5]
    remove(out, ["1"], purge=True)
    assert left(out) == [0, 2, 3, 4, 5]
    assert versions(out, clean=True, keep=1).deleted[:2] == [1, 3]


def test_a_store_that_is_not_exclusive_takes_a_first_build_and_then_one_tool(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", unsupported)
    build(write_csv(tmp_path / "in", 3), out := tmp_path / "out", workers=1)
    for change in (partial(remove, out, ["1"], purge=True), partial(versions, out, clean=True)):
        with pytest.raises(wl.DataError, match="one_writer"):
            change()
        change(storage_options={"one_writer": True})
    assert left(out) == [0, 2]


def test_a_purge_erases_the_bytes_while_a_job_runs(out):
    samples, running = stored(out), wl.Loader(out, batch_size=2)
    remove(out, ["1"])
    assert verify(out, workers=1).samples == 5
    result = remove(out, ["4"], purge=True)
    assert (result.removed, result.purged, result.samples) == (1, 2, 4)
    gone = [samples.pop(key) for key in ("000000001", "000000004")]
    assert stored(out) == samples
    assert not any(one["src.jpg"] in data for one in gone for data in snapshot(out).values())
    assert verify(out, decode=True, workers=1).faults == []
    assert sorted(map(int, valid_keys(running))) == left(out) == [0, 2, 3, 5]
    assert remove(out, ["4"], purge=True).version == result.version
    annotate(out, [{"key": 5, "score": 9, "height": 24}])
    assert left(wl.Shards(out, where=[("score", ">", 1)])) == [5]
    remove(out, ["0"], purge=True)
    assert (out / "data.txt").read_text() == "data\t3\t3\n"
    assert verify(out / "data.txt", workers=1).faults == []


@pytest.mark.mostly_slow
@pytest.mark.parametrize("ending", ["tar", "tar.gz"])
def test_a_purge_keeps_a_file_that_another_sample_links_to(ending, tmp_path):
    write_files(tmp_path, {"d/a.jpg": picture(1), "d/a.txt": "secret", "d/b.txt": "stays"})
    os.link(tmp_path / "d/a.jpg", tmp_path / "d/b.jpg")
    with tarfile.open(tmp_path / f"s.{ending}", "w:gz" if "gz" in ending else "w") as tar:
        tar.add(tmp_path / "d", "d")
    index(tmp_path, workers=1)
    remove(tmp_path, ["d/a"], purge=True)
    with tarfile.open(tmp_path / f"s.{ending}") as tar:
        found = {member.name: tar.extractfile(member).read() for member in tar}
    assert found == {"d/b.jpg": picture(1), "d/b.txt": b"stays"}
    assert verify(tmp_path, workers=1).faults == []


def test_old_versions_are_listed_opened_and_cleaned_up(out, capsys):
    annotate(out, [{"key": 0, "score": 5}])
    remove(out, ["0"])
    listed = [(one["number"], one["note"], one["samples"]) for one in versions(out).versions]
    assert listed[1:] == [(2, "annotate", 6), (3, "remove", 5)]
    assert stats(out, version=1).columns["score"]["max"] == 0.5
    assert versions(out, clean=True).deleted == []
    assert "add --clean" in call(capsys, "versions", out, "--keep=1")[2]
    cleaned = versions(out, clean=True, keep=2)
    assert (cleaned.deleted, cleaned.deleted_files) == ([1], 1)
    assert left(wl.Shards(out, version=2)) == [1, 2, 3, 4, 5]
    assert "Deleted 1 version" in call(capsys, "versions", out, "--clean", "--days=0")[1]
    assert verify(out, workers=1).faults == []


@pytest.mark.slow
def test_every_tool_on_s3(out, s3_server, bucket, tmp_path):  # noqa: F811
    url, remote = f"{bucket}/set", {"storage_options": s3_server.options}
    pq.write_table(pa.table({"key": [0, 1], "n": [5, 6]}), listing(out, "t/0.parquet", ""))
    s3_server.upload(out, url)
    s3_server.upload(tmp_path / "t", f"{bucket}/t")
    assert annotate(url, f"{bucket}/t/*.parquet", **remote).matched == 2
    assert split(url, fraction=0.5, **remote).samples == 6
    assert remove(url, ["1", "2"], purge=True, **remote).purged == 2
    assert len(versions(url, clean=True, keep=1, **remote).versions) == 1
    assert verify(url, decode=True, workers=1, **remote).faults == []
    assert stats(url, **remote).columns["n"]["samples"] == 1
    export(url, tmp_path / "all.parquet", **remote)
    prompts = pq.read_table(tmp_path / "all.parquet")["prompt"].to_pylist()
    assert sorted(prompts) == [f"edit {n}" for n in (0, 3, 4, 5)]
    assert left(wl.Shards(url, where=[("split", "in", ["train", "val"])]), **remote) == [0, 3, 4, 5]
    assert export(url, f"{bucket}/all.parquet", **remote).samples == 4
