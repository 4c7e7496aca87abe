"""Selectors, clips, numbers, dates, tensors and identity: what is made of each cell."""

import hashlib
import io
import json
import shutil
import subprocess
import sys
import tarfile
from datetime import UTC, date, datetime

import av
import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

import wdsloader as wl
from shard_tools import build
from shard_tools.build.selectors import select
from shard_tools.build.write.cuts import shuffled
from shard_tools.build.write.shard_writer import ShardWriter
from tests.tools.making import columns, identities, picture, stored, write_files, write_parquet
from wdsloader.dataset.format.scan import scan_shard
from wdsloader.storage import Storage

A, B = picture(1), picture(2)
ROW = {
    "image": ["a", "b", "c"],
    "turns": [{"from": "system", "value": "s"}, {"from": "human", "value": "h"}],
    "json": '{"instruction": "go", "a b": {"c": 1}}',
    "numpy": "['x' \"y's\"]",
    "id": 7,
    "a.b": "whole",
}


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("image[0]", "a"), ("image[-1]", "c"), ("image[1:]", ["b", "c"]), ("image[3]", None),
        ("turns[0].value", "s"), ("turns[from=human][0].value", "h"), ("turns.value", ["s", "h"]),
        ("json:instruction", "go"), ("json['a b'].c", 1), ("json:nothing", None),
        ("numpy[1]", "y's"), ("a.b", "whole"),
        ("edited/{image[0]}_{ID:03d}.png", "edited/a_007.png"),
        ("edited/{nothing}", None),
    ],
)  # fmt: skip
def test_selectors_and_templates(expression, value):
    assert select(ROW, expression) == value


def test_selectors_choose_the_roles(tmp_path):
    row = {"pics": ["a.jpg", "b.jpg"], "meta": {"say": "go", "boxes": [1]}, "n": "a"}
    write_files(tmp_path, {"t.jsonl": json.dumps(row), "a.jpg": A, "b.jpg": B})
    fields = {"boxes.json": "meta.boxes", "depth": "{n}.jpg"}
    roles = {"source": "pics[0]", "target": "pics[1]", "prompt": "meta:say"}
    assert build(tmp_path / "t.jsonl", tmp_path / "out", fields=fields, **roles).notes == []
    assert stored(tmp_path / "out")["000000000"] == {
        "src.jpg": A, "tgt.jpg": B, "txt": b"go", "boxes.json": b"[1]", "depth.jpg": A,
    }  # fmt: skip


def grey(level, size=(32, 32)):
    Image.new("RGB", size, (level,) * 3).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def levels(clip, step):
    return (clip.pixels.float().mean((0, 2, 3)) / step).round().int().tolist()


@pytest.mark.mostly_slow
@pytest.mark.parametrize("data", ["", "t.csv", "set.zip"])
def test_a_folder_of_frames_is_a_clip_in_numeric_order(data, tmp_path):
    frames = {f"tgt/clip/f{n}.png": grey(20 * n, (31, 17)) for n in range(12)}
    write_files(tmp_path / "in", frames)
    if data:
        write_files(tmp_path / "in", {"t.csv": "video\ntgt/clip"})
    if data == "set.zip":
        shutil.move(shutil.make_archive(tmp_path / "set", "zip", tmp_path / "in"), tmp_path / "in")
    build(tmp_path / "in" / data, tmp_path / "out", fps=12)
    (sample,) = wl.read(tmp_path / "out", fields={"target": "tgt"})
    assert (levels(sample["target"], 20), sample["target"].fps) == (list(range(12)), 12)
    assert sample["target"].pixels.shape[2:] == (17, 31)


AFTER_PYAV = """
import sys, av, shard_tools
av.VideoFrame(640, 480, "yuv420p").reformat(320, 240, "rgb24", threads=2)
shard_tools.build(*sys.argv[1:], fps=12, max_side=16, workers=2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_workers_do_not_use_the_scaler_that_pyav_kept_for_the_caller(mode, tmp_path):
    """A forked worker has none of its threads, and would wait for them for ever."""
    frame = io.BytesIO()
    Image.new(mode, (32, 32)).save(frame, "PNG")
    names = [f"tgt/{clip}/{n}.png" for clip in range(40) for n in range(2)]
    write_files(tmp_path / "in", dict.fromkeys(names, frame.getvalue()))
    command = [sys.executable, "-c", AFTER_PYAV, tmp_path / "in", tmp_path / "out"]
    subprocess.run(command, check=True, timeout=60)
    assert len(list(wl.read(tmp_path / "out", fields={"target": "tgt"}))) == 40


def test_windows_are_exact_to_the_frame(tmp_path):
    with av.open(str(tmp_path / "long.mp4"), "w") as container:
        stream = container.add_stream("libx264", 30, {"g": "25", "crf": "10"})
        stream.width = stream.height = 32
        for n in range(60):
            bars = np.unpackbits(np.uint8(n)).repeat(4) * np.uint8(255)
            frame = av.VideoFrame.from_ndarray(np.tile(bars, (32, 1)), "gray")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    windows = {
        "0;0,1": range(3), "0,067;0,167": range(2, 5), "0:00:00.9;1,2": range(27, 36),
        "1,9;": range(57, 60), "5;6": None, "1;1": None, "1;9": None, "soon;1": None,
    }  # fmt: skip
    table = "src;tgt;start;end\n" + "".join(f"long.mp4;long.mp4;{w}\n" for w in windows)
    write_files(tmp_path, {"t.csv": table})
    options = {"prompt": "", "shuffle": False}
    assert (
        build(tmp_path / "t.csv", tmp_path / "cut", start="start", end="end", **options).rejected
        == 4
    )
    samples = wl.read(tmp_path / "cut", fields={"source": "src", "target": "tgt"})
    for sample, frames in zip(samples, list(windows.values())[:4], strict=True):
        for clip in (sample["source"], sample["target"]):
            assert np.packbits(clip.pixels[0, :, 0, 2::4].numpy() > 127).tolist() == list(frames)
        assert sample["target"].fps == 30


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "t.csv",
            "tgt;prompt;a;b\na.jpg;p;0,5;12.000\na.jpg;p;1.234,5;7,5",
            [[0.5, 12000], [1234.5, 7.5]],
        ),
        ("t.csv", "tgt,prompt,a,b\na.jpg,p,0.5,12.000", [[0.5, 12.0]]),
        (
            "t.jsonl",
            '{"tgt": "a.jpg", "prompt": "p", "a": "0.5", "b": "007"}\n'
            '{"tgt": "a.jpg", "prompt": "p", "a": "n/a", "b": "1"}',
            [[0.5, "007"], [None, "1"]],
        ),
        (
            "t.csv",
            "tgt,prompt,a,b,c,d\na.jpg,p,2024-03-01,2024-03-01 10:30,"
            "2024-03-01T10:30:00+01:00,01/02/2024",
            [
                [
                    date(2024, 3, 1),
                    datetime(2024, 3, 1, 10, 30),
                    datetime(2024, 3, 1, 9, 30, tzinfo=UTC),
                    "01/02/2024",
                ]
            ],
        ),
    ],
)
def test_numbers_and_dates_as_they_are_written(name, text, expected, tmp_path):
    write_files(tmp_path, {name: text, "a.jpg": A})
    build(tmp_path / name, tmp_path / "out", shuffle=False)
    assert [list(row.values()) for row in columns(tmp_path / "out").values()] == expected


def test_dates_stay_dates_through_parquet_python_and_a_repack(tmp_path):
    own = {"day": date(2024, 3, 1), "at": datetime(2024, 3, 1, 1, 2, 3, 4, UTC), "id": "2024-03-01"}
    rows = [{"tgt": A, "prompt": "p"} | own]
    for n, data in enumerate([rows, write_parquet(tmp_path / "t.parquet", rows), tmp_path / "0"]):
        build(data, tmp_path / str(n))
        assert columns(tmp_path / str(n)) == {"000000000": own}


def test_a_tables_height_does_not_win_over_the_pictures(tmp_path):
    build([{"src": A, "tgt": A, "prompt": "p", "height": 2048, "width": 32}], tmp_path)
    assert len(list(wl.read(wl.Shards(tmp_path, where=[("picture:height", "==", 24)])))) == 1


def test_each_picture_keeps_its_original_path_and_hash(tmp_path):
    small = picture(size=(8, 8))
    write_files(
        tmp_path,
        {"t.csv": "src,tgt,ref0,prompt\nx/a.jpg,b.jpg,b.jpg,p", "x/a.jpg": A, "b.jpg": small},
    )
    build(tmp_path / "t.csv", tmp_path / "out", max_side=16)
    build(tmp_path / "out", tmp_path / "again")
    expected = {}
    for name, path, data in (
        ("source", "x/a.jpg", A),
        ("target", "b.jpg", small),
        ("ref0", "b.jpg", small),
    ):
        expected |= {f"{name}_path": path, f"{name}_hash": hashlib.sha256(data).hexdigest()}
    assert identities(tmp_path / "out") == identities(tmp_path / "again") == {"000000000": expected}


def test_tensors_and_arrays_are_stored_under_their_names(tmp_path):
    latent = torch.randn(4, 2, 3, 5).to(torch.bfloat16).transpose(2, 3)
    emb, ids = torch.randn(7, 3, requires_grad=True), np.arange(5)
    build(
        [{"tgt": latent, "emb": emb, "ids": ids, "prompt": "p", "score": torch.tensor(0.5)}],
        tmp_path,
    )
    (sample,) = wl.read(tmp_path, fields={"target": "tgt", "emb": "emb", "ids": "ids"})
    assert stored(tmp_path)["000000000"].keys() == {"tgt.safetensors", "emb.npy", "ids.npy", "txt"}
    for name, value in (("target", latent.float()), ("emb", emb.detach()), ("ids", ids)):
        assert np.array_equal(torch.as_tensor(sample[name]).float(), value)
    assert columns(tmp_path) == {"000000000": {"score": 0.5}}


def test_the_readers_samples_go_back_in(tmp_path):
    write_files(tmp_path, {f"clip/{n}.png": grey(40 * n) for n in range(4)})
    rows = [{"key": "k", "src": A, "tgt": tmp_path / "clip", "ref0": B, "prompt": "p"}]
    build(rows, tmp_path / "first", fps=8)
    fields = {"source": "src", "target": "tgt", "refs": "ref*", "prompt": "txt"}
    build(wl.read(tmp_path / "first", fields=fields), tmp_path / "second")
    (old,), (new,) = (wl.read(tmp_path / name, fields=fields) for name in ("first", "second"))
    assert (new["key"], new["prompt"], new["target"].fps) == ("k", "p", 8)
    assert levels(new["target"], 40) == [0, 1, 2, 3]
    assert new["source"].pixels.equal(old["source"].pixels)
    assert new["refs"][0].pixels.equal(old["refs"][0].pixels)


def test_a_hugging_face_data_set_keeps_its_bytes(tmp_path):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset(pa.table({"image": [{"bytes": A, "path": "a.jpg"}], "text": ["p"]}))
    build(data.cast_column("image", datasets.Image()), tmp_path)
    assert stored(tmp_path) == {"000000000": {"tgt.jpg": A, "txt": b"p"}}


def test_the_shard_writer_makes_the_index_that_a_scan_gives(tmp_path):
    with open(tmp_path / "a.tar", "wb") as file:
        writer = ShardWriter(file)
        for key in ("a", "ü" * 80):
            writer.add(key, {"tgt.jpg": A, "txt": b"p"})
        index, sha256 = writer.finish()
    assert index.to_bytes() == scan_shard(Storage(), file.name, checksums=True).to_bytes()
    header = tarfile.TarInfo("a.tgt.jpg")
    header.size = len(A)
    assert (tmp_path / "a.tar").read_bytes()[:512] == header.tobuf(tarfile.USTAR_FORMAT)
    assert sha256 == hashlib.sha256((tmp_path / "a.tar").read_bytes()).hexdigest()


def test_the_shuffle_is_the_released_one():
    assert shuffled(10, 3).tolist() == [5, 7, 8, 9, 4, 6, 1, 0, 3, 2]


def test_a_selector_that_finds_nothing_is_a_mistake(tmp_path):
    with pytest.raises(wl.DataError, match=r"no row has anything at meta\.sya"):
        build([{"tgt": A, "meta": {"say": "go"}}], tmp_path, prompt="meta.sya")


@pytest.mark.parametrize("name", ["a.json", "a.jpg.json"])
def test_prompts_come_from_json_beside_the_pictures(name, tmp_path):
    write_files(tmp_path / "in", {"src/a.jpg": A, "tgt/a.jpg": B, f"tgt/{name}": '{"say": "go"}'})
    assert build(tmp_path / "in", tmp_path / "out", prompt="json:say").notes == []
    assert stored(tmp_path / "out") == {"a": {"src.jpg": A, "tgt.jpg": B, "txt": b"go"}}


def test_a_tables_own_hash_column_is_kept(tmp_path):
    build([{"tgt": A, "target_hash": 7}, {"tgt": B, "target_hash": None}], tmp_path)
    assert sorted(identities(tmp_path).items()) == [
        ("000000000", {"target_hash": 7}),
        ("000000001", {"target_hash": None}),
    ]
