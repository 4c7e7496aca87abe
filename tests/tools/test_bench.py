import json
import os
import socket
import subprocess
import sys
import time
from collections import Counter

import pytest

import shard_tools
import wdsloader as wl
from shard_tools.inspect.bench import diagnosis
from shard_tools.inspect.bench.diagnosis import advice, cpu_shares
from shard_tools.inspect.bench.timing import bench
from tests.samples import MIXED_SHAPES, triple, write_set, write_tar
from tests.servers import HttpServer
from tests.tools.running import call, result
from wdsloader.media.resample.scaling import backend

pytestmark = pytest.mark.slow

SMALL = ["--set", "resize=null", "--batch-size=2"]
BURNT_SECONDS = 0.01


def burn(sample):
    end = time.thread_time() + BURNT_SECONDS
    while time.thread_time() < end:
        pass
    return sample


def test_the_figures_agree_with_each_other_and_the_data(tmp_path, capsys):
    members = triple("a")
    found = result(capsys, "bench", write_tar(tmp_path / "a.tar", members), *SMALL, "--batches=25")
    assert (found["batches"], found["samples"], found["data_samples"]) == (25, 50, 1)
    assert found["samples_per_second"] == pytest.approx(50 / found["seconds"])
    stored = found["mb_per_second"] * 1e6 / found["samples_per_second"]
    content = sum(map(len, members.values()))
    assert content <= round(stored) <= content + 1024 * len(members)  # with the tar's headers
    assert 0 < found["open_seconds"] < found["first_batch_seconds"]
    assert (found["resampler"], found["padding"], found["skips"]) == (backend(), 0, {})


@pytest.mark.parametrize("workers", [0, 2])
def test_prefetched_work_and_the_workers_cpu_count(workers, tmp_path):
    write_set(tmp_path)
    options = {"data": tmp_path, "batch_size": 4, "transform": burn, "threads": 2}
    found = bench(lambda: options, 1, 20, workers)
    assert abs(found["batches"] - 20) <= 2 * workers  # They count as they arrive, in any order.
    # A batch of each thread may have been begun beforehand, and the kernel counts in ticks.
    assert found["cpu_ms_per_sample"] > 0.8 * 1000 * BURNT_SECONDS
    parts = found["cpu_ms_by_part"]
    assert max(parts, key=parts.get) == "transform" and min(parts.values()) >= 0
    assert sum(parts.values()) == pytest.approx(found["cpu_ms_per_sample"])
    assert any("Your transform" in hint for hint in found["advice"])


@pytest.mark.parametrize("frames", [1, 5])
def test_each_part_of_the_work_is_booked(tmp_path, frames):
    write_set(tmp_path, shapes=[(frames, 64, 96)])
    shard_tools.index(tmp_path, workers=1)
    with HttpServer(tmp_path) as server:
        for data in (tmp_path, server.url):
            options = {"data": data, "batch_size": 4, "resize": wl.Cover(32, 32)}
            parts = bench(options.copy, 1, 60, 0)["cpu_ms_by_part"]
            assert [name for name, ms in parts.items() if not ms] == ["transform"]


@pytest.mark.parametrize(("kind", "decoding", "python"), [("image", 3, 4), ("video", 6, 1)])
def test_threads_without_laps_are_a_clips_decoders(kind, decoding, python):
    booked = Counter({kind: 5, "resizing": 2, "reading": 1, "python": 1, "waiting": 50})
    expected = {"reading": 1, "decoding": decoding, "resizing": 2, "python": python}
    shares = {name: 10 * share for name, share in cpu_shares(booked, 10).items() if share}
    assert shares == pytest.approx(expected)


@pytest.mark.parametrize(
    ("part", "figures", "options", "words"),
    [
        ("reading", {}, {}, []),
        ("reading", {"waiting_for_storage": 0.9}, {}, ["connections"]),
        ("reading", {"waiting_for_storage": 0.9, "threads": 1}, {}, []),
        ("python", {}, {}, ["--workers 2"]),
        ("python", {"workers": 4}, {}, []),
        ("decoding", {}, {"frames": wl.Frames(9, pick="uniform")}, ["snap=True", "--max-side"]),
        ("decoding", {}, {"frames": wl.Frames(9)}, ["--max-side"]),
        ("resizing", {}, {"resize": wl.Cover(8, 8)}, ["bfloat16", "bilinear"]),
        ("resizing", {}, {"dtype": "uint8"}, []),
        ("stacking", {}, {}, ["stored in"]),
        ("python", {}, {"device": "cuda"}, ["--workers 2 in place of device"]),
        ("resizing", {"workers": 2}, {}, ["only without workers"]),
        ("resizing", {}, {"device": "cpu"}, ["bfloat16"]),
        ("resizing", {}, {"device": 0}, []),
        ("resizing", {}, {"device": 0, "stages": [wl.Stage(0, resize=wl.Cover(8, 8))]}, ["filter"]),
        ("resizing", {}, {"data": wl.Shards("a", resize=wl.Cover(8, 8))}, ["bfloat16", "bilinear"]),
        (
            "decoding",
            {},
            {"data": wl.Shards("a", frames=wl.Frames(9)), "frames": wl.Frames(9, pick="uniform")},
            ["--max-side"],
        ),
    ],
)
def test_advice_follows_the_figures(part, figures, options, words):
    found = {"cpu_ms_per_sample": 10, "samples_per_second": 100, "waiting_for_storage": 0}
    found |= {"threads": 8, "workers": 0, "ranks": [{}]}
    found["cpu_ms_by_part"] = {"python": 0, "transform": 0, part: 10}
    hints = [h for h in advice(found | figures, options, True) if "compiled code" not in h]
    assert all(word in hint for word, hint in zip(words, hints, strict=True))


@pytest.mark.parametrize(("kernel", "words"), [("torch", "unset that"), ("", "Install again")])
def test_compiled_code_that_is_turned_off_needs_no_new_install(monkeypatch, kernel, words):
    monkeypatch.setattr(diagnosis, "fallbacks_in_use", lambda: ["resizing"])
    monkeypatch.setenv("WDSLOADER_KERNEL", kernel)
    assert words in next(diagnosis._ways_to_shorten("resizing", {}, False, 0))


def test_skips_are_counted_and_warned_of_once(tmp_path, capsys):
    bad = triple("b")
    bad["b.tgt.png"] = bad["b.tgt.png"][:200]
    tar = write_tar(tmp_path / "a.tar", triple("a") | bad)
    code, out, error = call(capsys, "bench", tar, *SMALL, "--batches=30")
    assert code == 0
    assert "30 samples" in out
    assert "30 skipped" in out
    assert "jpeg by " in out and "  decoding " in out
    assert error.count("sample b") == 1
    strict = ["--set", "on_error=raise", "--workers=1"]
    code, _, error = call(capsys, "bench", tar, *SMALL, *strict)
    assert code == 1
    assert "sample b" in error
    assert "Traceback" not in error


@pytest.mark.parametrize("start", [["-m", "shard_tools"], ["--no-python", "wdsloader"]])
def test_under_torchrun_the_ranks_and_their_total_are_printed_once(start, tmp_path):
    write_set(tmp_path, shapes=MIXED_SHAPES)
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    done = subprocess.run(
        [*torchrun, *start, "bench", tmp_path, *SMALL, "--seconds", "0.3", "--json"],
        env=os.environ | {"PATH": os.path.dirname(sys.executable)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert [rank["rank"] for rank in found["ranks"]] == [0, 1]
    for name in ("samples", "samples_per_second", "peak_memory_mb"):
        assert found[name] == pytest.approx(sum(rank[name] for rank in found["ranks"]))


@pytest.mark.parametrize("flag", ["--seconds=0", "--seconds=nan", "--batches=0", "--workers=-1"])
def test_bad_flags(flag, capsys):
    code, _, error = call(capsys, "bench", "shards", flag)
    assert code == 1
    assert flag.partition("=")[0] in error
