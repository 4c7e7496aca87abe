"""Each kind of input gives the right samples, or a message that names the cause."""

import io
import json
import os

import numpy as np
import pytest
import webdataset
from PIL import Image

import wdsloader as wl
from shard_tools import build
from tests.paths import CASES
from tests.tools.making import (
    columns,
    pairs,
    picture,
    stored,
    write_csv,
    write_files,
    write_parquet,
    write_tar,
)

A, B, C = picture(1), picture(2), picture(3, format="PNG")
BUILDER_CASES = [
    case
    for case in json.loads((CASES / "expected.json").read_text())["cases"]
    if case["input"] in ("table", "folder")
]


@pytest.fixture
def home(tmp_path):
    write_files(tmp_path / "in", {"a.jpg": A, "b.jpg": B, "c.png": C})
    return tmp_path / "in"


def rejects(out):
    return [json.loads(line) for line in (out / "rejects.jsonl").read_text().splitlines()]


def only(out):
    (sample,) = stored(out).values()
    return sample


@pytest.mark.mostly_slow
@pytest.mark.parametrize("case", BUILDER_CASES, ids=lambda case: case["id"])
def test_recorded_cases(case, out):
    result = build(CASES / case["files"][0], out, shuffle=False)
    samples = list(wl.read(out, on_error="raise"))
    assert [s["prompt"] for s in samples] == [s["prompt"] for s in case["samples"]]
    for sample, expected in zip(samples, case["samples"], strict=True):
        for name, facts in (("source", expected["src"]), ("target", expected["tgt"])):
            pixels = sample[name].pixels[:, 0].numpy()
            assert pixels.shape[1:] == (facts["height"], facts["width"])
            corner = pixels[:, facts["height"] // 4, facts["width"] // 4]
            assert np.abs(corner - np.array(facts["rgb"][0])).max() <= facts["tol"] + 4
    assert result.rejected == len(case.get("skipped", []))
    for skipped, example in zip(case.get("skipped", []), result.examples, strict=True):
        assert all(part in example for part in skipped["cause"].split(": "))


@pytest.mark.parametrize(
    "names",
    [
        ("source_img", "target_img", "instruction"),
        ("original_image", "edited_image", "edit_prompt"),
        ("source_image", "edited_image", "edit_prompt"),
    ],
)
def test_embedded_layouts(names, home, out):
    row = dict(zip(names, (A, C, "go"), strict=True)) | {"original_prompt": "a cat", "turn": 2}
    build(write_parquet(home / "t.parquet", [row]), out)
    assert only(out) == {"src.jpg": A, "tgt.png": C, "txt": b"go"}
    assert columns(out) == {"000000000": {"original_prompt": "a cat", "turn": 2}}


def test_masks_and_prompt_lists_reach_the_loader(home, out):
    row = {"src_img": A, "edited_img": B, "mask_img": C, "edited_prompt_list": ["one", "two"]}
    build(write_parquet(home / "t.parquet", [row]), out)
    sample = only(out)
    assert (sample["txt"], sample["mask.png"]) == (b"one", C)
    assert json.loads(sample["json"]) == {"prompts": ["one", "two"]}
    fields = {"source": "src", "target": "tgt", "prompt": "json:prompts"}
    fields["region"] = wl.Field("mask", mask="grey")
    with wl.Loader(out, fields=fields, batch_size=1, on_error="raise") as loader:
        (batch,) = loader
    assert batch["prompt"][0] in ("one", "two")
    assert batch["region"].shape[-2:] == (24, 32)


@pytest.mark.parametrize("max_side", [None, 16])
def test_a_region_erased_from_the_source_is_read_as_a_mask(home, out, max_side):
    erased, file = Image.open(io.BytesIO(A)).convert("RGBA"), io.BytesIO()
    erased.paste((0, 0, 0, 0), (0, 0, 16, 24))
    erased.save(file, "PNG")
    row = {"source_img": A, "target_img": B, "mask_img": file.getvalue(), "instruction": "x"}
    build(write_parquet(home / "t.parquet", [row]), out, max_side=max_side)
    fields = {"source": "src", "target": "tgt", "region": wl.Field("mask", mask="erased")}
    with wl.Loader(out, fields=fields, batch_size=1, on_error="raise") as loader:
        (batch,) = loader
    (sample,) = wl.read(out, fields=fields)
    for region in (batch["region"], sample["region"].pixels / 255):
        left, right = region.chunk(2, dim=-1)
        assert (left.unique().tolist(), right.unique().tolist()) == ([1], [0])


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.jsonl", '{"source_image": "a.jpg", "target_image": "b.jpg", "instruction": "x, y"}'),
        ("t.json", '[{"source_path": "a.jpg", "edited_path": "b.jpg", "instruction": "x, y"}]'),
        ("t.json", '{"v": 1, "data": [{"src": "a.jpg", "tgt": "b.jpg", "prompt": "x, y"}]}'),
        (
            "t.jsonl",
            '\ufeff{"control_path": "a.jpg", "image_path": "b.jpg", "caption": "x, y"}\r\n',
        ),
        ("t.csv", "video;prompt;original_video\nb.jpg;x, y;a.jpg\n"),
        ("t.tsv", "src\ttgt\tprompt\na.jpg\tb.jpg\tx, y"),
        (
            "t.csv",
            "\ufeffEdits, 2024\r\n\r\n SRC ;Tgt; Prompt;;\r\n;;\r\n.\\a.jpg; b.jpg ;x, y;;\r\n",
        ),
        ("t.csv", 'sep=,\r,Source Image,Target Image,Instruction\r0,a.jpg,b.jpg, "x, y"\r'),
        ("t.csv", "input_images,output_images,prompt\n['a.jpg'],['b.jpg'],\"x, y\"\n"),
    ],
)
def test_tables_of_paths(name, text, home, out):
    write_files(home, {name: text})
    assert build(home / name, out).rejected == 0
    assert only(out) == {"src.jpg": A, "tgt.jpg": B, "txt": b"x, y"}


@pytest.mark.parametrize("multi_turn", [False, True])
def test_further_inputs_become_references(multi_turn, home, out):
    row = {"input_images": ["a.jpg", "c.png"], "output_images": ["b.jpg"], "prompt": "p"}
    build(write_parquet(home / "t.parquet", [{"data": [row, row]} if multi_turn else row]), out)
    expected = {"src.jpg": A, "ref0.png": C, "tgt.jpg": B, "txt": b"p"}
    assert list(stored(out).values()) == [expected] * (1 + multi_turn)


@pytest.mark.parametrize("zeros", ["", "000"])
def test_musubi_rows_differ_in_their_columns(home, out, zeros):
    rows = [
        {"image_path": "b.jpg", "control_path": "a.jpg", "caption": "p"},
        {
            "video_path": "b.jpg",
            f"control_path_{zeros}0": "a.jpg",
            f"control_path_{zeros}1": "c.png",
            "caption": "p",
        },
    ]
    write_files(home, {"t.jsonl": "\n".join(map(json.dumps, rows))})
    build(home / "t.jsonl", out, shuffle=False)
    plain = {"src.jpg": A, "tgt.jpg": B, "txt": b"p"}
    assert list(stored(out).values()) == [plain, plain | {"ref0.png": C}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "src,tgt,tgt\na.jpg,b.jpg,c.png", "'tgt' twice"),
        ("t.csv", 'src,tgt,prompt\na.jpg,b.jpg,"open\na.jpg,b.jpg,p\n', "line 2.*never closed"),
        ("t.csv", "src,tgt,prompt\na.jpg,b.jpg,café".encode("cp1252"), "not UTF-8"),
        ("t.csv", "src,tgt,prompt\na.jpg,b.jpg,p".encode("utf-16-le"), "not UTF-8"),
        ("t.csv", "src,tgt,prompt\n", "no rows"),
        ("t.csv", "src,tgt,prompt\nx.jpg,b.jpg,p", "source is missing: x.jpg does not exist"),
        ("t.json", "{}\n{}", "name it .jsonl"),
        ("t.parquet", "version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("t.xlsx", "PK", "Save it as"),
    ],
)
def test_refusals_name_the_cause(name, content, message, home, out):
    write_files(home, {name: content})
    with pytest.raises(wl.DataError, match=message):
        build(home / name, out)
    assert not list(out.glob("*.tar"))
    assert not (out / "manifest.json").exists()


def test_options_name_columns(home, out):
    write_files(home, {"t.csv": "x,y,words,id,d,alt\na.jpg,b.jpg,p,cat.1,c.png,other"})
    fields = {"depth": "d", "caption": "alt"}
    build(home / "t.csv", out, source="X", target="y", prompt="words", key="id", fields=fields)
    expected = {"src.jpg": A, "tgt.jpg": B, "txt": b"p", "depth.png": C, "caption.txt": b"other"}
    assert stored(out) == {"cat_1": expected}
    assert columns(out) == {"cat_1": {"original_key": "cat.1"}}


def test_bad_rows_are_reported_and_the_rest_is_built(home, out):
    write_files(home, {"cut.jpg": picture(size=(200, 200))[:9000], "no.jpg": "<html>", "e.jpg": ""})
    os.mkfifo(home / "fifo.jpg")
    causes = {
        "a.jpg,cut.jpg,p": "target is",
        "no.jpg,b.jpg,p": "source is not an image or a video in a supported format: no.jpg",
        "a.jpg,e.jpg,p": "target is empty",
        "a.jpg,fifo.jpg,p": "not a regular file",
        "a.jpg,,p": "no target",
        "a.jpg,b.jpg,this, that": "more cells than the header",
        "a.jpg,http://example.invalid/b.jpg,p": "not a local file",
        ",b.jpg,p": "no source",
        "a.jpg,b.jpg": "no prompt",
    }
    write_files(home, {"t.csv": "\n".join(["src,tgt,prompt", "a.jpg,b.jpg,good", *causes])})
    assert build(home / "t.csv", out, max_rejects=9).rejected == len(causes)
    assert only(out)["txt"] == b"good"
    for number, (reject, cause) in enumerate(zip(rejects(out), causes.values(), strict=True), 2):
        assert f"data row {number} " in reject["place"]
        assert cause in reject["cause"]


def test_data_after_a_picture_is_no_fault(out):
    build([{"tgt": A + b"trailer", "prompt": "p"}], out)
    assert only(out) == {"tgt.jpg": A + b"trailer", "txt": b"p"}


def test_sources_may_be_optional(out):
    rows = [{"src": A, "tgt": B, "prompt": "p"}, {"tgt": B, "prompt": "p"}]
    assert build(rows, out, optional=["source"]).samples == 2


def test_paths_stay_inside_the_root(home, out, tmp_path):
    write_files(tmp_path, {"in-secret/s.jpg": A})
    secret = tmp_path / "in-secret/s.jpg"
    (home / "link.jpg").symlink_to(secret)
    (home / "folder").symlink_to(secret.parent)
    names = [home / "a.jpg", "../in-secret/s.jpg", secret, "link.jpg", "folder/s.jpg"]
    write_files(home, {"t.csv": "tgt,prompt\n" + "".join(f"{name},p\n" for name in names)})
    assert build(home / "t.csv", out, max_rejects=4).samples == 1
    assert ["--root" in reject["cause"] for reject in rejects(out)] == [True] * 4
    assert build(home / "t.csv", tmp_path / "allowed", allow=[secret.parent]).samples == 5


def test_a_hugging_face_snapshot_needs_no_option(tmp_path, out):
    repo = tmp_path / "datasets--a--b"
    write_files(repo, {"blobs/1": A, "blobs/2": "tgt,prompt\nimg/a.jpg,p\n"})
    (repo / "snapshots/r/img").mkdir(parents=True)
    (repo / "snapshots/r/img/a.jpg").symlink_to("../../../blobs/1")
    (repo / "snapshots/r/t.csv").symlink_to("../../blobs/2")
    build(repo / "snapshots/r/t.csv", out)
    assert only(out) == {"tgt.jpg": A, "txt": b"p"}


def test_every_shard_has_the_same_typed_columns(home, out):
    header = "tgt;prompt;Score;count;id;ok;task;unsure;rare"
    lines = ["a.jpg;007;1;3;007;TRUE;NA;1,234;", "a.jpg;NA;0,5;NA;12;false;add ;2;x"]
    write_files(home, {"t.csv": "\n".join([header, *lines])})
    build(home / "t.csv", out, shard_samples=1, shuffle=False, decimal="")
    assert [list(row.values()) for row in columns(out).values()] == [
        [1.0, 3, "007", True, "NA", "1,234", ""],
        [0.5, None, "12", False, "add", "2", "x"],
    ]


def test_where_filters_on_a_csvs_scores(tmp_path, out):
    build(write_csv(tmp_path, 10), out, shard_samples=3)
    kept = wl.read(wl.Shards(out, where=[("score", ">=", 0.7)]))
    assert sorted(sample["prompt"] for sample in kept) == ["edit 7", "edit 8", "edit 9"]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("pattern", ["", "data", "data/*.parquet"])
def test_parquet_files_are_one_input(pattern, tmp_path, out):
    rows = pairs(5)
    write_parquet(tmp_path / "set/data/train-0.parquet", rows[:3], row_group_size=2)
    write_parquet(tmp_path / "set/data/train-1.parquet", rows[3:])
    build(tmp_path / "set" / pattern, out, shuffle=False)
    assert {k: s["src.jpg"] for k, s in stored(out).items()} == {
        f"{n:09d}": row["src"] for n, row in enumerate(rows)
    }


@pytest.mark.parametrize(
    "files",
    [
        {"Before/x.jpg": A, "after/x.jpg": B, "captions/x.txt": "p"},
        {"control/x.jpg": A, "images/x.jpg": B, "images/x.txt": "p", "images/Thumbs.db": "?"},
        {"x_src.jpg": A, "x_tgt.JPG": B, "x.txt": "p"},
    ],
)
def test_folder_layouts(files, tmp_path, out):
    write_files(tmp_path / "set", files)
    build(tmp_path / "set", out)
    assert stored(out) == {"x": {"src.jpg": A, "tgt.jpg": B, "txt": b"p"}}


def test_unknown_subfolders_are_listed(tmp_path, out):
    write_files(tmp_path / "set", {"one/x.jpg": A, "two/x.jpg": B, "words/x.txt": "p"})
    with pytest.raises(wl.DataError, match=r"(?s)one/.*two/.*words/"):
        build(tmp_path / "set", out)
    build(tmp_path / "set", out, source="one", target="two", prompt="words")
    assert only(out) == {"src.jpg": A, "tgt.jpg": B, "txt": b"p"}


def test_tars_are_repacked_with_distinct_keys(tmp_path, out):
    members = {"0.jpg": A, "0.txt": b"p", "0.cls": b"\xff", "1.jpg": b"broken"}
    write_tar(tmp_path / "old/a.tar", members)
    write_tar(tmp_path / "old/b.tar.gz", members)
    assert build(tmp_path / "old", out, target="jpg").rejected == 2
    sample = {"tgt.jpg": A, "txt": b"p", "cls": b"\xff"}
    assert stored(out) == {"0": sample, "0-2": sample}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", ["", "manifest.json", "data.txt", "wds_data_{0000..0001}.tar"])
def test_repacking_keeps_samples_and_columns(name, tmp_path, out):
    build(write_csv(tmp_path, 6), tmp_path / "old", shard_samples=3)
    build(tmp_path / "old" / name, out, seed=1)
    assert stored(out) == stored(tmp_path / "old")
    assert columns(out) == columns(tmp_path / "old")


def test_python_values(home, out):
    latent = np.arange(24, dtype=np.float16).reshape(2, 3, 4)
    sample = {
        "__key__": "ü" * 90,
        "src": Image.open(home / "c.png"),
        "tgt.jpg": home / "b.jpg",
        "txt": b"p",
        "latent.npy": latent,
        "json": {"a": 1},
        "score": np.float32(0.5),
    }
    assert build(iter([sample, "junk"]), out).rejected == 1
    (read,) = webdataset.WebDataset(str(out / "wds_data_0000.tar"), shardshuffle=False).decode(
        "rgb8"
    )
    assert (read["__key__"], read["txt"], read["json"]) == ("ü" * 90, "p", {"a": 1})
    assert np.array_equal(read["src.png"], np.asarray(Image.open(home / "c.png")))
    assert np.array_equal(read["latent.npy"], latent)
    assert columns(out) == {"ü" * 90: {"score": 0.5}}
