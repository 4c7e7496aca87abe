"""Untidy inputs that could be built into the wrong samples are read rightly."""

import gzip
import io
import json
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import wdsloader as wl
from shard_tools import build
from tests.media.faults import read_all
from tests.media.made import clip, frame_numbers, numbered_frames, save
from tests.tools.making import columns, picture, stored, write_files, write_tar
from wdsloader import DataError
from wdsloader.media.video.clip import Video


def content(name):
    return name.encode() if name.endswith(".txt") else picture(list(name.encode()))


def files(*patterns, count=2):
    return {name: content(name) for n in range(count) for name in (p.format(n) for p in patterns)}


def table(**more):
    rows = [{"tgt": "t/0.jpg"} | more, {"tgt": "t/1.jpg"} | more]
    return files("s/{}.jpg", "t/{}.jpg") | {"t.jsonl": "\n".join(map(json.dumps, rows))}


@pytest.fixture
def run(tmp_path):
    def run(given, input="", **options):
        write_files(tmp_path / "in", given)
        return build(tmp_path / "in" / input, tmp_path / "out", workers=1, **options)

    return run


@pytest.mark.parametrize("ending", ["tar", "tar.gz"])
def test_whole_tars_that_are_named_as_parts_are_refused(run, tmp_path, ending):
    tars = [files(f"src/{n}{{}}.jpg", f"tgt/{n}{{}}.jpg") for n in "ab"]
    parts = [write_tar(tmp_path / f"x.{ending}", members).read_bytes() for members in tars]
    with pytest.raises(DataError, match="another tar follows"):
        run({f"d.{ending}.0{n}": part for n, part in enumerate(parts)})


def test_endings_that_name_the_role_are_passed_over(run, tmp_path):
    names = {"src.jpg": "src/{}_src.jpg", "tgt.jpg": "tgt/{}_edited.jpg", "txt": "prompt/{}.txt"}
    run(files(*names.values()))
    assert stored(tmp_path / "out")["1"] == {m: content(n.format(1)) for m, n in names.items()}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("held_out", ["testing", "val_images", "evaluation"])
def test_other_names_of_a_held_out_folder(run, held_out):
    result = run(files("tgt/training/{}.jpg", f"tgt/{held_out}/{{}}.jpg"))
    assert result.samples == 2 and "is left out" in result.notes[0]


def test_other_names_of_a_held_out_table_and_column(run):
    rows = "tgt,prompt,subset\nt/0.jpg,a,train\nt/1.jpg,b,testing\n"
    result = run(files("t/{}.jpg") | {"training.csv": rows, "valset.csv": rows})
    assert result.samples == 2 and result.roles["split"] == "subset"


def test_a_prompt_is_read_from_the_file_that_the_table_names(run, tmp_path):
    run(table(caption="c/0.txt") | {"c/0.txt": "add a hat"}, "t.jsonl", source="")
    assert {sample["txt"] for sample in stored(tmp_path / "out").values()} == {b"add a hat"}


def test_wide_templates_full_width_digits_and_serial_dates(run, tmp_path):
    given = files("0000000007.jpg") | {"t.csv": "id,score,date\n7,\uff11\uff0e\uff15,45352\n"}
    run(given, "t.csv", target="{id:010d}.jpg")
    assert list(columns(tmp_path / "out").values()) == [{"id": 7, "score": 1.5, "date": 45352}]


def test_the_versions_of_a_deleted_set_are_not_published_again(run, tmp_path):
    run(files("tgt/{}.jpg"))
    for path in (tmp_path / "out").glob("*.*"):
        path.unlink()
    with pytest.raises(DataError, match="versions of an earlier data set"):
        run(files("tgt/{}.jpg", count=3))


@pytest.mark.parametrize(
    "rows",
    [
        [{"ref0": "s/0.jpg", "ref1": "s/1.jpg"}, {"ref0": None, "ref1": "s/1.jpg"}],
        [{"ref1": "s/0.jpg", "ref2": "s/1.jpg"}, {"ref2": "s/1.jpg"}],
        [{"refs": ["s/0.jpg", "s/1.jpg"]}, {"refs": [None, "s/1.jpg"]}],
        [{"src": ["t/0.jpg", "s/0.jpg", "s/1.jpg"]}, {"src": ["t/0.jpg", "", "s/1.jpg"]}],
    ],
)
def test_a_reference_keeps_its_number_after_an_empty_one(run, tmp_path, rows):
    lines = "\n".join(json.dumps(row | {"tgt": "t/0.jpg"}) for row in rows)
    run(table() | {"t.jsonl": lines}, "t.jsonl")
    whole, holed = (sample for _, sample in sorted(stored(tmp_path / "out").items()))
    assert whole.pop("ref0.jpg") == content("s/0.jpg") and whole == holed
    assert holed["ref1.jpg"] == content("s/1.jpg")


@pytest.mark.parametrize("input", ["a.tar.gz", "t.jsonl"])
def test_hidden_members_of_an_archive_are_listed(run, tmp_path, input):
    odd = dict.fromkeys(["../x.jpg", "t/.1.jpg", "__MACOSX/t/._0.jpg", ".DS_Store"], b"?")
    odd |= files(".old/{}.txt")
    write_tar(
        tmp_path / "in/a.tar.gz", files("t/{}.jpg") | odd | {"t.jsonl": table()["t.jsonl"].encode()}
    )
    result = run({"t.jsonl": table()["t.jsonl"]} if input == "t.jsonl" else {}, input)
    listed = {line.partition(" in ")[0] for line in result.unused} - {"t.jsonl"}
    assert listed == {"../x.jpg", "t/.1.jpg", ".old/0.txt, .old/1.txt"}


def test_most_of_a_small_table_may_not_be_rejected(run):
    with pytest.raises(DataError, match="11 of 12 rows were rejected"):
        run(table() | {"t.csv": "tgt\n" + "\n".join(f"t/{n}.jpg" for n in range(1, 13))}, "t.csv")


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "times",
    [
        pa.array([500, 1000], pa.duration("ms")),
        pa.array([5 * 10**8, 10**9], pa.duration("ns")),
        pa.array([500, 1000], pa.time32("ms")),
        pa.array(["0 days 00:00:00.500000", "0 days 00:00:01"]),
    ],
)
def test_a_window_may_be_given_as_durations(run, tmp_path, times):
    write_files(tmp_path / "in", {"a.mp4": clip(numbered_frames(20))})
    pq.write_table(
        pa.table({"tgt": ["a.mp4"], "a": times[:1], "b": times[1:]}), tmp_path / "in/t.parquet"
    )
    run({}, "t.parquet", start="a", end="b")
    (sample,) = read_all(tmp_path / "out", target="tgt")
    assert frame_numbers(sample["target"].pixels.numpy()) == list(range(8, 16))


def test_a_rounded_rate_and_an_array_are_cut_at_the_frames_of_the_source(tmp_path):
    frames = numbered_frames(45)
    row = {
        "src": clip(frames, rate=Fraction(30000, 1001)), "tgt": clip(frames, rate=29),
        "mask": frames[..., 0] / 255, "a": 1.2, "b": 1.4,
    }  # fmt: skip
    build([row], tmp_path, start="a", end="b", workers=1)
    (sample,) = read_all(tmp_path, source="src", target="tgt", region="mask")
    for name in ("source", "target", "region"):
        assert frame_numbers(sample[name].pixels.numpy()) == list(range(36, 42))


@pytest.mark.parametrize(("mode", "inside"), [("alpha", 255), ("erased", 0)])
def test_a_scaled_mask_can_still_be_read_either_way(tmp_path, mode, inside):
    mask = np.zeros((48, 64, 4), np.uint8)
    mask[12:36, 16:48] = 255, 0, 0, 255
    build([{"tgt": picture(), "mask": save(mask, "PNG")}], tmp_path, max_side=32, workers=1)
    region = read_all(tmp_path, region=wl.Field("mask", mask=mode))[0]["region"].pixels[0, 0]
    assert region.shape == (24, 32) and (region[12, 16], region[0, 0]) == (inside, 255 - inside)


def test_a_gzipped_picture_can_be_scaled(run, tmp_path):
    write_tar(tmp_path / "in/a.tar", {"0.tgt.jpg.gz": gzip.compress(picture()), "0.txt": b"a"})
    run({}, "a.tar", max_side=16)
    assert read_all(tmp_path / "out", target="tgt")[0]["target"].pixels.shape == (3, 1, 12, 16)


@pytest.mark.parametrize(
    ("numbers", "ticks"), [((8, 9, 10, 12), [0, 1, 2, 4]), ((0, 5, 10), [0, 1, 2])]
)
def test_frames_after_a_gap_keep_their_times(run, tmp_path, numbers, ticks):
    run({f"tgt/a/v2_{n}.jpg": picture(n) for n in numbers}, fps=8)
    (sample,) = read_all(tmp_path / "out", target="tgt")
    assert np.allclose(sample["target"].times, np.array(ticks) / 8)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (table(tgt="s") | files("s/{}_mask.jpg"), "not one series"),
        (table(src="s", tgt="t") | files("s/{}.jpg", count=3), "only one has frame 2"),
    ],
)
def test_frames_that_do_not_belong_together_are_rejected(run, given, message):
    with pytest.raises(DataError, match=message):
        run(given, "t.jsonl")


def test_a_tar_that_only_starts_like_a_shard_is_refused(run, tmp_path):
    captioned = files("images/{}.jpg", "images/{}.txt", count=9)
    write_tar(tmp_path / "in/a.tar", captioned | files("source/{}.jpg", count=9))
    with pytest.raises(DataError, match="a folder of sources"):
        run({}, "a.tar")


def test_windows_and_scaling_keep_alpha(run, tmp_path):
    frames = [Image.new("RGBA", (32, 32), (200, 0, 0, alpha)) for alpha in (255, 255, 99, 0)]
    given = {f"t/{n}.png": save(np.array(frame), "PNG") for n, frame in enumerate(frames)}
    given["t.csv"] = "src,tgt,a,b\nt/2.png,t,0.1,0.4"
    run(given, "t.csv", fps=10, start="a", end="b", max_side=16)
    (sample,) = stored(tmp_path / "out").values()
    still = np.array(Image.open(io.BytesIO(sample["src.png"])))
    pixels = Video(sample["tgt.mov"]).read(alpha=True)
    assert (still.shape, still[8, 8, 3], pixels.shape) == ((16, 16, 4), 99, (4, 3, 16, 16))
    assert pixels[3, :, 8, 8].tolist() == [255, 99, 0]
