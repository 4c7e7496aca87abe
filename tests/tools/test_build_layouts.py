"""Published data sets build as they are downloaded, and nothing is left out in silence."""

import json
import shutil

import numpy as np
import pytest

import wdsloader as wl
from shard_tools import build
from tests.paths import ROOT
from tests.tools.advice import follow_advice
from tests.tools.making import columns, identities, picture, stored, write_files, write_tar
from tests.tools.running import result

pytestmark = pytest.mark.slow

LAYOUTS, FAULTS = ROOT / "tests/data/layouts", ROOT / "tests/data/faults"
A, B, C = picture(1), picture(2), picture(3)


def check_samples(name, out):
    """Each picture of a layout is one flat colour."""
    expected = json.loads((LAYOUTS / name / "expected.json").read_text())["samples"]
    fields = {"target": "tgt", "prompt": "txt"} | (
        {"source": "src"} if expected[0]["src_rgb"] else {}
    )
    found = sorted(wl.read(out, fields=fields, on_error="raise"), key=lambda s: s["prompt"])
    expected.sort(key=lambda sample: sample["prompt"])
    assert [sample["prompt"] for sample in found] == [sample["prompt"] for sample in expected]
    for sample, truth in zip(found, expected, strict=True):
        for field, colour in (("source", truth["src_rgb"]), ("target", truth["tgt_rgb"])):
            if colour:
                pixels = sample[field].pixels.numpy()
                assert pixels.shape[1] == truth["frames"]
                assert np.abs(pixels.mean((1, 2, 3)) - colour).max() < 8


@pytest.fixture
def built(tmp_path, capsys, monkeypatch):
    def run(name, *arguments):
        monkeypatch.chdir(LAYOUTS / name)
        first, *rest = (
            arguments or json.loads((LAYOUTS / name / "expected.json").read_text())["command"]
        )
        outcome = result(capsys, "build", first, tmp_path, *rest, "--workers=1")
        assert outcome["rejected"] == 0
        check_samples(name, tmp_path)
        return outcome

    return run


@pytest.mark.parametrize("name", sorted(path.name for path in LAYOUTS.iterdir()))
def test_a_layout_builds_with_its_command(name, built, tmp_path):
    built(name)
    assert not (tmp_path / ".build").exists()


@pytest.mark.parametrize(
    "name",
    [
        "diffsynth-video", "ditto", "frame-folders-table", "gpt-image-edit", "hf-save-to-disk",
        "imgedit", "omniedit", "pico-banana-multiturn", "sharegpt-4o-image",
        "x2edit", "zip-download",
    ],
)  # fmt: skip
def test_the_downloaded_folder_is_enough(name, built):
    built(name, ".")


@pytest.mark.parametrize("name", ["openve", "senorita"])
def test_a_download_with_other_prefixes_needs_the_advised_rename(name, tmp_path):
    check_samples(name, follow_advice(LAYOUTS / name, tmp_path / "out", "--rename")[0])


def test_references_are_kept(built, tmp_path):
    built("anyedit")
    assert ["ref0.png" in sample for _, sample in sorted(stored(tmp_path).items())] == [0, 0, 1]
    shutil.rmtree(tmp_path)
    built("ai-toolkit-multi", ".", "--source", "control_1")
    assert all("ref0.jpg" in sample for sample in stored(tmp_path).values())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("senorita", "was found as 0/v0.mp4"),
        ("gpt-image-edit", "was found as ultraedit/color"),
        ("omniedit", "not used: dev-00000-of-00001.parquet"),
        ("energon", "the validation split is left out"),
        ("nhr-edit", "'augmented_instructions' is not copied"),
        ("frame-folders", "6 folders of frames got 25"),
    ],
)
def test_what_was_assumed_or_left_out_is_said(name, words, built):
    assert words in "\n".join(built(name)["notes"])


@pytest.mark.parametrize("name", ["insvie", "zip-download", "hf-imagefolder", "img2dataset"])
def test_nothing_is_said_where_all_is_used(name, built):
    assert [note for note in built(name)["notes"] if "expected.json in" not in note] == []


def test_a_side_table_reaches_the_index(built, tmp_path):
    built("img2dataset")
    assert columns(tmp_path)["000000000"]["similarity"] == 0.2
    kept = wl.Shards(tmp_path, where=[("original_width", "==", 64)])
    assert len(list(wl.read(kept, fields={"target": "tgt"}))) == 3


def test_one_name_in_two_archives_is_not_guessed(tmp_path):
    first, *_ = follow_advice(LAYOUTS / "insvie/train_insvie_align.csv", tmp_path / "out")
    check_samples("insvie", first)


@pytest.mark.parametrize(
    "name",
    ["base64", "csv-prompt-list", "extra-control-folder", "table-beside-pictures", "unicode-forms"],
)
def test_inputs_that_were_misread(name, tmp_path):
    folder = FAULTS / f"build-{name}"
    truth = json.loads((folder / "truth.json").read_text())
    is_named = truth.get("table", "prompt.json") != "prompt.json"
    outcome = build(folder / "input" / (truth["table"] if is_named else ""), tmp_path)
    samples = list(stored(tmp_path).values())
    assert (len(samples), outcome.rejected, outcome.unused) == (2, 0, [])
    members = {suffix.partition(".")[0] for sample in samples for suffix in sample}
    assert members - {"json"} == {"tgt", "txt"} | (
        {"src", "ref0"} if "folders" in truth else {"src"} if "table" in truth else set()
    )
    if "prompts" in truth:
        assert sorted(sample["txt"].decode() for sample in samples) == truth["prompts"]


@pytest.mark.parametrize(
    "files",
    [
        {"src/cafe\u0301.jpg": A, "tgt/caf\u00e9.jpg": B, "tgt/caf\u00e9.txt": "p"},
        {"x_before.jpg": A, "x_after.jpg": B, "x.txt": "p"},
        {"x.jpg": A, "x_edited.jpg": B, "x_edited.txt": "p"},
        {"x/input.jpg": A, "x/output.jpg": B, "x/prompt.txt": "p"},
        {"train/src/x.jpg": A, "train/tgt/x.jpg": B, "train/tgt/x.txt": "p", "val/tgt/y.jpg": C},
        {
            "train/metadata.csv": "file_name,edited_file_name,text\na.jpg,b.jpg,p",
            "train/a.jpg": A,
            "train/b.jpg": B,
            "test/metadata.csv": "file_name,edited_file_name,text\na.jpg,a.jpg,q",
            "test/a.jpg": C,
        },
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_folders_build_alike_loose_and_packed(files, packed, tmp_path):
    write_files(tmp_path / "in", files)
    data = (
        shutil.make_archive(tmp_path / "set", "zip", tmp_path / "in") if packed else tmp_path / "in"
    )
    build(data, tmp_path / "out")
    assert list(stored(tmp_path / "out").values()) == [{"src.jpg": A, "tgt.jpg": B, "txt": b"p"}]


def test_tars_of_bare_pictures_do_not_pass_by_their_table(tmp_path):
    with pytest.raises(wl.DataError, match=r"no sample has a prompt.*text_and_image_to_image.json"):
        build(LAYOUTS / "sharegpt-4o-image/*.tar", tmp_path)


def test_unused_files_folders_and_members_are_listed(tmp_path):
    table = "src,tgt,prompt\nimg/a.jpg,pack/b.jpg,p"
    write_files(tmp_path, {"t.csv": table, "img/a.jpg": A, "img/z.jpg": A, "depth/a.jpg": C})
    write_tar(tmp_path / "pack.tar.gz", {"pack/b.jpg": B, "pack/c.jpg": C})
    assert build(tmp_path / "t.csv", tmp_path / "out").unused == [
        f"the folder {tmp_path}/depth",
        f"z.jpg in {tmp_path}/img",
        f"pack/c.jpg in {tmp_path}/pack.tar.gz",
    ]
    assert identities(tmp_path / "out")["000000000"]["target_path"] == "pack/b.jpg"


@pytest.mark.parametrize(
    ("bad", "limit", "fails"),
    [
        (297, None, True),
        (6, None, True),
        (5, None, False),
        (297, 297, False),
        (4, "1%", True),
        (3, 0.01, False),
        (1, 0, True),
    ],
)
def test_too_many_rejects_fail_the_build(bad, limit, fails, tmp_path):
    rows = [{"tgt": b"junk" if n < bad else A, "prompt": "p"} for n in range(300)]
    if fails:
        with pytest.raises(wl.DataError, match=f"(?s){bad} of 300 rows were rejected.*max_rejects"):
            build(rows, tmp_path, max_rejects=limit)
    else:
        assert build(rows, tmp_path, max_rejects=limit).samples == 300 - bad
    assert (tmp_path / "manifest.json").exists() != fails
    assert len((tmp_path / "rejects.jsonl").read_text().splitlines()) == bad


def test_energons_excluded_samples_stay_out(tmp_path):
    shutil.copytree(LAYOUTS / "energon", tmp_path / "in")
    splits = "exclude: [parts/data-0.tar/000001]\nsplit_parts: {train: ['parts/data-{0..1}.tar']}"
    write_files(tmp_path / "in", {".nv-meta/split.yaml": splits})
    build(tmp_path / "in", tmp_path / "out", workers=1)
    assert sorted(stored(tmp_path / "out")) == ["000000", "000002", "000009"]
