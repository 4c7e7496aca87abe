"""What `build` writes: the same bytes however it is run, stopped or shared out."""

import io
import json
import resource
import signal
import subprocess
import time

import numpy as np
import psutil
import pytest
import webdataset
from PIL import Image

import wdsloader as wl
from shard_tools import build, verify
from tests.paths import CASES
from tests.tools.making import (
    COMMAND,
    pairs,
    picture,
    run,
    snapshot,
    stored,
    tar_samples,
    write_csv,
    write_parquet,
)
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.format.scan import scan_shard
from wdsloader.storage import Storage


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_csv(tmp_path_factory.mktemp("input"), 600)


@pytest.fixture(scope="module")
def reference(table, tmp_path_factory):
    build(table, out := tmp_path_factory.mktemp("reference"), shard_samples=10, workers=1)
    return snapshot(out)


def test_the_index_is_the_one_that_a_scan_gives(tmp_path):
    rows = [pair | {"key": "k" * (90 + n)} for n, pair in enumerate(pairs(20))]
    build(rows, tmp_path)
    tar = tmp_path / "wds_data_0000.tar"
    written = (tmp_path / "wds_data_0000.tar.index.parquet").read_bytes()
    table = ShardIndex.from_bytes(written, "").table
    hashes = {name: table[name] for name in table.column_names[3:]}
    assert (
        written == scan_shard(Storage(), str(tar), checksums=True).with_columns(hashes).to_bytes()
    )
    assert len(ShardIndex.from_bytes(written, "")) == 20


@pytest.mark.slow
def test_varedits_own_recipe_reads_the_result(tmp_path):
    build(pairs(5, format="PNG"), tmp_path, name="ImgEdit", varedit=True, shard_samples=2)
    name, samples, shards = (tmp_path / "ImgEdit.txt").read_text().strip("\n").split("\t")
    urls = [str(tmp_path / f"wds_{name}_{n:04d}.tar") for n in range(int(shards))]
    read = list(
        webdataset.WebDataset(urls, shardshuffle=False).to_tuple("src.jpg", "tgt.jpg", "txt")
    )
    assert len(read) == int(samples) == 5
    assert Image.open(io.BytesIO(read[0][0])).size == (32, 24)
    assert verify(tmp_path, decode=True).faults == []


def test_shards_fill_up_to_their_size(tmp_path):
    rows = [*pairs(40), {"src": picture(size=(300, 300)), "tgt": picture(), "prompt": "big"}]
    build(rows, tmp_path, shard_size="30kB", shuffle=False)
    *full, _, alone = sorted(tmp_path.glob("*.tar"))
    assert all(25_000 < path.stat().st_size <= 30_000 for path in full)
    assert [sample["txt"] for sample in tar_samples(alone).values()] == [b"big"]
    assert len(stored(tmp_path)) == 41


@pytest.mark.parametrize("kind", ["parquet", "iterable"])
@pytest.mark.slow
def test_sorted_input_gives_mixed_shards(kind, tmp_path):
    image = picture()
    rows = [{"tgt": image, "prompt": str(n // 250)} for n in range(1000)]
    data = (
        write_parquet(tmp_path / "t.parquet", rows, row_group_size=100)
        if kind == "parquet"
        else None
    )
    build(data or iter(rows), tmp_path / "a", shard_samples=100)
    build(data or iter(rows), tmp_path / "b", shard_samples=100, seed=1)
    for path in (tmp_path / "a").glob("*.tar"):
        counts = np.bincount(
            [int(sample["txt"]) for sample in tar_samples(path).values()], minlength=4
        )
        assert 10 <= counts.min() <= counts.max() <= 40
    first, second = (list(stored(tmp_path / name)) for name in "ab")
    assert sorted(first) == sorted(second) == [f"{n:09d}" for n in range(1000)]
    assert abs(np.corrcoef(np.array([first, second], int))[0, 1]) < 0.1


@pytest.mark.slow
def test_the_worker_count_changes_no_byte(table, reference, tmp_path):
    build(table, tmp_path, shard_samples=10, workers=3)
    assert snapshot(tmp_path) == reference


@pytest.mark.slow
def test_parts_and_a_merge_change_no_byte(table, reference, tmp_path):
    assert build(table, tmp_path, shard_samples=10, part="2/3").written == 20
    with pytest.raises(wl.DataError, match="40 of 60 shards are not written"):
        build(table, tmp_path, shard_samples=10, merge=True)
    command = [*COMMAND, "build", table, tmp_path, "--shard-samples=10", "--part"]
    jobs = [subprocess.Popen([*command, part]) for part in ("0/3", "1/3")]
    assert [job.wait() for job in jobs] == [0, 0]
    assert not (tmp_path / "manifest.json").exists()
    assert build(table, tmp_path, shard_samples=10, merge=True).written == 0
    assert snapshot(tmp_path) == reference


@pytest.mark.slow
def test_a_killed_build_is_finished_by_the_same_command(table, reference, tmp_path):
    job = subprocess.Popen(
        [*COMMAND, "build", table, tmp_path, "--shard-samples=10", "--workers=2"]
    )
    while len(list(tmp_path.glob("*.tar"))) < 3 and job.poll() is None:
        time.sleep(0.001)
    workers = psutil.Process(job.pid).children()
    job.kill()
    assert job.wait() == -signal.SIGKILL
    deadline = time.monotonic() + 20
    while any(map(is_alive, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert not (tmp_path / "manifest.json").exists()
    left = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.tar")}
    assert all(p.read_bytes() == reference[p.name] for p in tmp_path.iterdir() if p.is_file())
    assert build(table, tmp_path, shard_samples=10).written == 60 - len(left)
    assert {path: path.stat().st_mtime_ns for path in left} == left
    assert snapshot(tmp_path) == reference


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_a_failed_write_leaves_no_half_file(table, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

    failed = run("build", table, tmp_path, "--shard-samples=300", preexec_fn=limit_file_size)
    assert failed.returncode == 1
    assert failed.stderr.count("\n") == 1
    assert "can't be written" in failed.stderr
    assert not [*tmp_path.glob("*.tar"), *tmp_path.glob("manifest.json"), *tmp_path.rglob("*.part")]
    assert build(table, tmp_path, shard_samples=300).written == 2
    assert verify(tmp_path).faults == []


def test_a_later_run_sees_files_that_have_arrived(tmp_path):
    table = write_csv(tmp_path / "in", 3)
    (tmp_path / "in/img").rename(tmp_path / "in/later")
    with pytest.raises(wl.DataError, match="source is missing"):
        build(table, tmp_path / "out")
    (tmp_path / "in/later").rename(tmp_path / "in/img")
    assert build(table, tmp_path / "out").samples == 3


def test_a_different_data_set_is_never_overwritten(tmp_path):
    table, out = write_csv(tmp_path / "in", 3), tmp_path / "out"
    build(table, out)
    before = snapshot(out)
    assert build(table, out).written == 0
    with pytest.raises(wl.DataError, match="different data set, built with seed=0"):
        build(table, out, seed=1)
    (tmp_path / "in/img/0a.jpg").write_bytes(picture(99))
    with pytest.raises(wl.DataError, match="different data set, built with other samples"):
        build(table, out)
    assert snapshot(out) == before
    (out / "build.json").unlink()
    with pytest.raises(wl.DataError, match="different data set"):
        build(table, out)


def test_downscaling_turns_upright_and_leaves_small_pictures(tmp_path):
    image, exif = Image.new("RGB", (200, 100), "red"), Image.Exif()
    image.paste("blue", (100, 0, 200, 100))
    exif[0x0112] = 6
    image.save(turned := io.BytesIO(), "JPEG", exif=exif)
    Image.fromarray(np.indices((200, 100)).sum(0) % 2 == 0).save(mask := io.BytesIO(), "PNG")
    row = {"src": picture(), "tgt": turned.getvalue(), "mask": mask.getvalue(), "prompt": "p"}
    build([row], tmp_path, max_side=64)
    (sample,) = stored(tmp_path).values()
    target, mask = (np.asarray(Image.open(io.BytesIO(sample[n]))) for n in ("tgt.jpg", "mask.png"))
    assert sample["src.jpg"] == picture()
    assert target.shape[:2] == mask.shape[:2] == (64, 32)
    assert np.abs(target[[8, 56], 16] - np.array([[255, 0, 0], [0, 0, 255]])).max() <= 4
    assert set(np.unique(mask)) <= {0, 255}


def clip_cases():
    for case in json.loads((CASES / "expected.json").read_text())["cases"]:
        if case["files"][0].startswith("made/video") and case["outcome"] == "ok":
            yield pytest.param(CASES / case["files"][0], id=case["id"])


@pytest.mark.mostly_slow
@pytest.mark.parametrize("tar", list(clip_cases()))
def test_a_downscaled_clip_keeps_its_times_and_colours(tar, tmp_path):
    assert build(tar, tmp_path, max_side=32, shuffle=False).rejected == 0
    for before, after in zip(wl.read(tar), wl.read(tmp_path, on_error="raise"), strict=True):
        large, small = before["source"], after["source"]
        assert max(small.pixels.shape[2:]) <= 32
        assert np.allclose(small.times, large.times, atol=1e-3)
        assert small.fps == pytest.approx(large.fps, rel=0.01)
        corners = [
            clip.pixels[:, :, clip.pixels.shape[2] // 6, clip.pixels.shape[3] // 6].float()
            for clip in (large, small)
        ]
        assert (corners[0] - corners[1]).abs().max() <= 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard_size": "lots"}, "--shard-size"),
        ({"shard_samples": 0}, "--shard-samples"),
        ({"part": "3/3"}, "0 to N-1"),
        ({"name": "../x"}, "--name"),
        ({"fields": {"a/b": "c"}}, "--field"),
        ({"workers": 0}, "--workers"),
        ({"engine": "spark"}, "local or ray"),
        ({"max_side": 0}, "--max-side"),
    ],
)
def test_bad_options(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        build(pairs(1), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
