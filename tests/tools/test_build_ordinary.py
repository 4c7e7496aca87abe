"""Layouts that trainers and published sets use build rightly with no option."""

import json
import shutil

import pytest

from shard_tools import build
from tests.tools.advice import check, content, files, jsonl
from tests.tools.making import columns, stored, write_files, write_parquet

FOLDERS = {
    "kohya": {"tgt": "10_cat/{}.png", "txt": "10_cat/{}.txt"},
    "endings": {"src": "{}_origin.jpg", "tgt": "{}_edit.jpg"},
    "long endings": {"src": "{}_input_image.jpg", "tgt": "{}_output_image.jpg", "txt": "{}.txt"},
    "prefixes": {"src": "before_{}.jpg", "tgt": "after_{}.jpg", "txt": "{}.txt"},
    "fal": {"src": "{}_start.png", "tgt": "{}_end.png", "txt": "{}.txt"},
    "onetrainer": {
        "src": "{}-condlabel.png", "tgt": "{}.png", "mask": "{}-masklabel.png", "txt": "{}.txt",
    },
    "bare source": {"src": "images/{}.jpg", "tgt": "images/{}_edited.jpg", "txt": "images/{}.txt"},
    "sample folders": {
        "src": "{}/source.png", "tgt": "{}/result.png", "txt": "{}/instruction.txt",
    },
    "one picture a folder": {"tgt": "{}/image.png", "txt": "{}/caption.txt"},
    "named twice": {"src": "{}/{}-input.png", "tgt": "{}/{}-output.png", "mask": "{}/{}-mask.png"},
    "tasks": {"src": "{}/source/1.png", "tgt": "{}/target/1.png", "txt": "{}/prompts/1.txt"},
    "nested roles": {"src": "images/input/{}.png", "tgt": "images/gt/{}.png"},
    "musubi": {
        "src": "control/{}_0.png", "ref0": "control/{}_1.png", "tgt": "images/{}.jpg",
        "txt": "images/{}.txt",
    },
    "musubi, four digits": {
        "src": "ctrl/{}_0000.png", "ref0": "ctrl/{}_0001.png", "tgt": "target/{}.jpg",
    },
    "qwen-image-finetune": {
        "src": "train/control_images/{}.png", "ref0": "train/control_images/{}_control_1.png",
        "mask": "train/control_images/{}_mask.png", "tgt": "train/training_images/{}.png",
        "txt": "train/training_images/{}.txt",
    },
    "controlnet": {
        "src": "conditioning_images/{}.png", "tgt": "images/{}.png", "txt": "captions/{}.txt",
    },
    "preferences": {"chosen": "chosen/{}.png", "rejected": "rejected/{}.png", "txt": "{}.txt"},
    "super-resolution": {"src": "LR/{}_x2.png", "tgt": "HR/{}.png"},
    "raw and edited": {"src": "raw/{}.jpg", "tgt": "edited/{}.jpg"},
    "first and last": {"src": "{}/first.jpg", "tgt": "{}/last.jpg", "txt": "{}/prompt.txt"},
    "fal's two starts": {"src": "{}_start.png", "ref0": "{}_start2.png", "tgt": "{}_end.png"},
    "VACE": {
        "src": "{}/src_video.mp4", "tgt": "{}/out_video.mp4", "ref0": "{}/src_ref_image_1.png",
    },
    "Cosmos": {"tgt": "videos/{}.mp4", "txt": "metas/{}.txt"},
    "arrays": {"tgt": "{}.npy", "txt": "{}.txt"},
    "a prefix in each folder": {"src": "rain/rain-{}.png", "tgt": "norain/norain-{}.png"},
    "a reference beside a pair": {"src": "src/{}.png", "tgt": "tgt/{}.png", "ref0": "ref/{}.png"},
    "prompts alone": {"txt": "prompts/{}.txt"},
}  # fmt: skip


@pytest.mark.mostly_slow
@pytest.mark.parametrize("packed", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FOLDERS)
def test_folders(name, packed, tmp_path, out):
    data = tmp_path / "in"
    write_files(data, files(*FOLDERS[name].values()))
    outcome = build(shutil.make_archive(data, "zip", data) if packed else data, out, workers=1)
    check(out, FOLDERS[name])
    assert (outcome.rejected, outcome.unused) == (0, [])


PAIR = {"src": "s/{}.png", "tgt": "t/{}.png", "txt": b"do {}"}
ALONE = {"tgt": "t/{}.png", "txt": b"do {}"}
S, T, P = "s/{}.png", "t/{}.png", "do {}"
TABLES = {
    "VideoX-Fun": ({"file_path": T, "control_file_path": S, "text": P, "type": "image"}, PAIR),
    "LTX-Video": ({"media_path": T, "reference_path": S, "caption": P}, PAIR),
    "OmniGen2": ({"input_images": [S], "output_image": T, "instruction": P}, PAIR),
    "diffusers' ControlNet": ({"image": T, "conditioning_image": S, "text": P}, PAIR),
    "InstructPix2Pix": (
        {"original_image": S, "edited_image": T, "edit_prompt": P, "edited_prompt": "a {}"}, PAIR,
    ),
    "MagicBrush": ({"input": S, "output": T, "instruction": P}, PAIR),
    "camel case": ({"sourceImage": S, "targetImage": T, "editInstruction": P}, PAIR),
    "a caption beside": ({"src": S, "tgt": T, "instruction": P, "caption": "a {}"}, PAIR),
    "a caption beside a prompt": ({"image": T, "prompt": P, "caption": "a {}"}, ALONE),
    "VACE": (
        {"video": T, "src_video": S, "src_mask": "m/{}.png", "src_ref_images": ["r/{}.png"]},
        {"src": S, "tgt": T, "mask": "m/{}.png", "ref0": "r/{}.png"},
    ),
    "BAGEL": ({"image_list": [S, T], "instruction_list": [P]}, PAIR),
    "Step1X-Edit": ({"key": T, "ref_image_path": S, "caption": P}, PAIR),
    "better and worse": (
        {"positive_image": T, "negative_image": S}, {"chosen": T, "rejected": S},
    ),
    "image and result": ({"image": S, "result": T, "prompt": P}, PAIR),
    "finetrainers": ({"video_file": T, "caption": P, "source": "flickr", "frames": 9}, ALONE),
    "with its URL": ({"image": T, "url": "https://photos.invalid/{}.jpg", "cap": [P]},
                     ALONE | {"json": b'{"prompts": ["do {}"]}'}),
    "Pico-Banana's preferences": (
        {"local_input_image": S, "output_image": T, "rejected_image": "r/{}.png", "text": P},
        PAIR | {"rejected": "r/{}.png"},
    ),
    "no target": ({"input_image": S, "instruction": P}, {"src": S, "txt": b"do {}"}),
    "HPD": (
        {"file_path": [S, T], "human_preference": [0, 1], "prompt": P},
        {"chosen": T, "rejected": S, "txt": b"do {}"},
    ),
    "GenEval": ({"tag": "counting", "include": [{"n": 2}], "prompt": P}, {"txt": b"do {}"}),
    "a conversation": (
        {"src": S, "steps": [T, "r/{}.png"], "turns": [P, "again"]},
        {"src": S, "step0": T, "step1": "r/{}.png", "turn0": b"do {}", "turn1": b"again"},
    ),
}  # fmt: skip


@pytest.mark.mostly_slow
@pytest.mark.parametrize("named", ["", pytest.param("t.jsonl", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", TABLES)
def test_tables(name, named, tmp_path, out):
    row, members = TABLES[name]
    pictures = files(*(own for own in members.values() if isinstance(own, str)))
    write_files(tmp_path / "in", pictures | {"t.jsonl": jsonl(row)})
    build(tmp_path / "in" / named, out, workers=1)
    check(out, members)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("captions.json", '{"a": "do a", "b": "do b"}'),
        ("captions.json", '{"a.png": "do a", "b.png": "do b"}'),
        ("meta_cap.json", '{"/else/t/a": {"caption": "do a"}, "/else/t/b": {"caption": "do b"}}'),
        ("prompts.csv", "id,prompt\nb,do b\na,do a"),
        ("metadata.csv", "file_name,text\nb.png,do b\na.png,do a"),
        ("captions.txt", "a.png\tdo a\nb.png\tdo b"),
    ],
)
@pytest.mark.parametrize("has_source", [False, True])
def test_captions_by_name(name, text, has_source, tmp_path, out):
    members = {"tgt": "target/{}.png"} | ({"src": "control/{}.png"} if has_source else {})
    write_files(tmp_path / "in", files(*members.values()) | {name: text})
    assert build(tmp_path / "in", out, workers=1).unused == []
    check(out, members | {"txt": b"do {}"})


def test_a_prompt_in_json_beside_each_picture_or_for_a_folder(tmp_path, out):
    sidecars = {f"{s}.json": json.dumps({"caption": f"do {s}", "width": 8}) for s in "ab"}
    write_files(tmp_path / "in", files("{}.png") | sidecars)
    build(tmp_path / "in", out)
    check(out, {"tgt": "{}.png", "txt": b"do {}"})
    shared = {"x/prompt.txt": "one", "y/prompt.txt": "one"}
    write_files(tmp_path / "shared", files("{}_src.png", "{}_tgt.png", stems=STEMS) | shared)
    build(tmp_path / "shared", tmp_path / "o2")
    check(tmp_path / "o2", {"src": "{}_src.png", "tgt": "{}_tgt.png", "txt": b"one"}, STEMS)


STEMS = ["x/a", "x/b", "y/a", "y/c"]


def test_one_prompt_for_all(tmp_path, out):
    write_files(tmp_path / "in", files("src/{}.png", "tgt/{}.png") | {"prompt.txt": b"sketch"})
    build(tmp_path / "in", out)
    check(out, {"src": "src/{}.png", "tgt": "tgt/{}.png", "txt": b"sketch"})


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "lists",
    [
        {"train.txt": "a\nb", "val.txt": "c", "p.json": '{"a": "do a", "b": "do b", "c": "no"}'},
        {"val.txt": "c", "p.json": '{"a": "do a", "b": "do b", "c": "no"}'},
        {"train.txt": "a\nb", "p.json": '{"a": "do a", "b": "do b", "c": "no"}'},
        {"train.csv": "file,prompt\na.png,do a\nb.png,do b", "val.csv": "file,prompt\nc.png,no"},
    ],
)
def test_pictures_that_a_held_out_table_lists_stay_out(lists, tmp_path, out):
    write_files(tmp_path / "in", files("src/{}.png", "tgt/{}.png", stems="abc") | lists)
    build(tmp_path / "in", out)
    check(out, {"src": "src/{}.png", "tgt": "tgt/{}.png", "txt": b"do {}"})


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "lists",
    [{"test.txt": "t/c.png"}, {"splits/val.txt": "c"}, {"trainlist01.txt": "t/a.png 1\nt/b.png 2"}],
)
def test_lists_hold_out_the_rows_of_a_table_too(lists, tmp_path, out):
    table = {"all.jsonl": jsonl({"src": S, "tgt": T, "prompt": P}, "abc")}
    write_files(tmp_path / "in", files(S, T, stems="abc") | table | lists)
    build(tmp_path / "in", out)
    check(out, PAIR)


def test_a_split_is_known_by_its_twin_for_training(tmp_path, out):
    write_files(tmp_path / "in", files("my_train_set/{}.png") | files("my_valid_set/c.png"))
    assert "validation split is left out" in build(tmp_path / "in", out).notes[0]
    check(out, {"tgt": "my_train_set/{}.png"})


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", ["{}_{}", "{1}_{0}", "COCO_{}2014_{}"])
def test_a_split_beside_the_number_in_the_files_names(name, tmp_path, out):
    stems = [name.format(*parts) for parts in (("train", 10), ("train", 20), ("test", 30))]
    write_files(tmp_path / "in", files("{}.png", stems=stems))
    build(tmp_path / "in", out)
    check(out, {"tgt": "{}.png"}, stems[:2])


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("lists", "members"),
    [
        (
            {"train.txt": "lq/a.png gt/a.png\nlq/b.png gt/b.png", "val.txt": "lq/c.png gt/c.png"},
            {"src": "lq/{}.png", "tgt": "gt/{}.png"},
        ),
        ({"trainlist.txt": "t/a.png 1\nt/b.png 2", "testlist.txt": "t/c.png"}, {"tgt": T}),
        (
            {"token.txt": "a.png#0\tdo a\nb.png#0\tdo b\nc.png#0\tno", "train.txt": "a.png\nb.png"},
            ALONE,
        ),
        ({"test.jsonl": jsonl({"image": T}, "c"), "t/all.csv": "image\na.png\nb.png"}, {"tgt": T}),
    ],
)
def test_lists_with_spaces_and_tables_for_tests(lists, members, tmp_path, out):
    pictures = files(*(own for own in members.values() if isinstance(own, str)), stems="abc")
    write_files(tmp_path / "in", pictures | lists)
    build(tmp_path / "in", out)
    check(out, members)


def test_tables_that_were_joined_with_their_headers(tmp_path, out):
    text = "src,tgt,prompt\ns/a.png,t/a.png,do a\n\ufeffTgt,Src,Prompt\nt/b.png,s/b.png,do b"
    write_files(tmp_path / "in", files(S, T) | {"t.csv": text})
    assert build(tmp_path / "in", out).rejected == 0
    check(out, PAIR)


def test_a_prompt_may_speak_of_a_file(tmp_path, out):
    write_files(tmp_path / "in", {"prompts.txt": "mend a.jpg now\nmend b.jpg now"})
    build(tmp_path / "in", out)
    check(out, {"txt": b"mend {}.jpg now"})


def test_a_split_inside_another_column(tmp_path, out):
    rows = [{"tgt": f"t/{s}.png", "meta": {"split": n}} for s, n in (("a", "train"), ("b", "val"))]
    write_files(tmp_path / "in", files(T) | {"t.json": json.dumps(rows)})
    build(tmp_path / "in", out)
    assert [own["split"] for _, own in sorted(columns(out).items())] == ["train", "val"]


def test_scripts_and_other_sets_beside_a_table_get_no_note(tmp_path, out):
    others = {"go.sh": "", "make.py": "", "notes.txt": "a note"}
    write_files(tmp_path, files(T) | others | {"t.jsonl": jsonl({"tgt": T, "prompt": P})})
    build(tmp_path / "t.jsonl", tmp_path / "first")
    outcome = build(tmp_path / "t.jsonl", out)
    assert (outcome.notes, len(outcome.unused)) == ([f"not used: notes.txt in {tmp_path}"], 4)


def test_a_map_of_splits_marks_the_samples(tmp_path, out):
    splits = {"splits.json": '{"train": ["a"], "test": ["b"]}'}
    write_files(tmp_path / "in", files("{}.png", "{}.txt") | splits)
    build(tmp_path / "in", out)
    assert columns(out) == {"a": {"split": "train"}, "b": {"split": "test"}}


def test_captioned_stills_beside_captioned_clips(tmp_path, out):
    patterns = "images/{}.png", "images/{}.txt", "videos/{}.mp4", "videos/{}.txt"
    write_files(tmp_path / "in", files(*patterns))
    build(tmp_path / "in", out)
    prompts = {key: sample["txt"] for key, sample in stored(out).items()}
    assert prompts == {name[:-4]: text for name, text in files(*patterns[1::2]).items()}


def test_numbered_pairs_in_several_folders_are_no_frames(tmp_path, out):
    stems = [f"{folder}/{number}" for folder in "xy" for number in "123"]
    members = {"src": "{}_before.png", "tgt": "{}_after.png"}
    write_files(tmp_path / "in", files(*members.values(), stems=stems))
    build(tmp_path / "in", out)
    check(out, members, stems)


@pytest.mark.parametrize("as_cells", [list, lambda cells: dict(enumerate(cells))])
def test_json_that_was_saved_by_columns(as_cells, tmp_path, out):
    row = {"source": S, "target": T, "prompt": P}
    table = {name: as_cells(cell.format(stem) for stem in "ab") for name, cell in row.items()}
    write_files(tmp_path / "in", files(S, T) | {"t.json": json.dumps(table)})
    build(tmp_path / "in", out)
    check(out, PAIR)


def test_a_list_in_a_jsonl_file_with_spaces_between_thousands(tmp_path, out):
    rows = [{"tgt": "t/a.png", "likes": "1\xa0200"}, {"tgt": "t/b.png", "likes": "7"}]
    write_files(tmp_path / "in", files(T) | {"t.jsonl": json.dumps(rows, indent=1)})
    build(tmp_path / "in", out)
    assert sorted(own["likes"] for own in columns(out).values()) == [7, 1200]


def test_ids_that_lost_their_zeros(tmp_path, out):
    table = {"t.csv": "id,prompt\n10,do 010\n7,do 007"}
    write_files(tmp_path / "in", files("src/{}.png", "tgt/{}.png", stems=["007", "010"]) | table)
    build(tmp_path / "in", out)
    check(out, {"src": "src/{}.png", "tgt": "tgt/{}.png", "txt": b"do {}"}, ["007", "010"])


def test_an_archive_for_each_side_and_a_table_of_prompts(tmp_path, out):
    write_files(tmp_path / "in", {"t.csv": "file,prompt\na.png,do a\nb.png,do b"})
    write_files(tmp_path, files(S, T))
    for name, folder in (("source", "s"), ("target", "t")):
        shutil.make_archive(tmp_path / "in" / name, "zip", tmp_path / folder)
    build(tmp_path / "in", out, workers=1)
    check(out, PAIR)


def test_the_tables_in_a_trainers_cache_are_not_the_input(tmp_path, out):
    members = {"tgt": "{}.png", "txt": "{}.txt"}
    cached = {"cache/flux/rows.jsonl": jsonl({"image": "/old/{}.png", "caption": "stale"})}
    write_files(tmp_path / "in", files(*members.values()) | cached)
    build(tmp_path / "in", out)
    check(out, members)


def test_cocos_captions_are_kept_as_lists(tmp_path, out):
    images = [{"id": n, "file_name": f"{stem}.png"} for n, stem in enumerate("ab")]
    captions = [{"image_id": n % 2, "caption": text} for n, text in enumerate(["do a", "do b"] * 2)]
    table = json.dumps({"images": images, "annotations": captions})
    write_files(tmp_path / "in", files(T) | {"annotations/captions.json": table})
    build(tmp_path / "in", out)
    check(out, ALONE | {"json": b'{"prompts": ["do {}", "do {}"]}'})


def test_a_source_with_several_targets(tmp_path, out):
    stems = ["a_1", "a_2", "b_1"]
    write_files(
        tmp_path / "in", files("src/{}.png") | files("tgt/{}.png", "tgt/{}.txt", stems=stems)
    )
    build(tmp_path / "in", out)
    sources = {key: sample["src.png"] for key, sample in stored(out).items()}
    assert sources == {stem: content(f"src/{stem[0]}.png") for stem in stems}


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "stems",
    [
        ["cat_1", "cat_2", "dog_1", "dog_2"],
        ["cats/1", "cats/2", "dogs/1", "dogs/2"],
        ["10_cat/a", "10_cat/b", "5_dog/a", "5_dog/b"],
        ["a", "a_1", "b", "c", "d", "e_final", "f_v2"],
    ],
)
def test_captioned_pictures_are_not_taken_for_pairs(stems, tmp_path, out):
    members = {"tgt": "{}.png", "txt": "{}.txt"}
    write_files(tmp_path / "in", files(*members.values(), stems=stems))
    build(tmp_path / "in", out)
    check(out, members, stems)


@pytest.mark.parametrize("data", ["", "videos.txt", ["videos.txt", "prompts.txt"]])
def test_lists_go_line_by_line(data, tmp_path, out):
    lists = {"videos.txt": "t/b.png\r\nt/a.png\r\n\r\n", "prompts.txt": "\ufeffdo b\ndo a"}
    write_files(tmp_path / "in", files(T) | lists)
    names = data if isinstance(data, list) else [data]
    build([tmp_path / "in" / name for name in names], out)
    check(out, ALONE)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.txt", "do a\n\ndo b\n"),
        ("p.json", '["do a", "do b"]'),
        ("p.csv", "Prompt\ndo a\ndo b"),
    ],
)
@pytest.mark.parametrize("as_folder", [False, True])
def test_prompts_alone(name, text, as_folder, tmp_path, out):
    write_files(tmp_path / "in", {name: text})
    build(tmp_path / "in" / ("" if as_folder else name), out)
    check(out, {"txt": b"do {}"})


def test_pick_a_pics_label_orders_each_pair(tmp_path, out):
    good, bad = content("good.png"), content("bad.png")
    rows = [
        {"jpg_0": good, "jpg_1": bad, "label_0": 1.0, "caption": "do a"},
        {"jpg_0": bad, "jpg_1": good, "label_0": 0.0, "caption": "do b"},
        *[{"jpg_0": bad, "jpg_1": bad, "label_0": 0.5, "caption": "a tie"}] * 9,
    ]
    outcome = build(write_parquet(tmp_path / "in/t.parquet", rows), out)
    check(out, {"chosen": "good.png", "rejected": "bad.png", "txt": b"do {}"})
    assert (outcome.rejected, "9 pairs" in outcome.notes[0]) == (0, True)


def test_magicbrushs_sessions_by_turn_or_whole(tmp_path, out):
    def turns(n):
        names = [f"{n}-input.png", f"{n}-output1.png", f"{n}-output2.png"]
        return [{"input": names[t], "output": names[t + 1], "instruction": f"{t}"} for t in (0, 1)]

    steps = {"step0": "images/{}/{}-output1.png", "step1": "images/{}/{}-output2.png"}
    members = {"src": "images/{}/{}-input.png", **steps}
    table = json.dumps({n: turns(n) for n in "123"})
    write_files(tmp_path / "in", files(*members.values(), stems="123") | {"sessions.json": table})
    assert build(tmp_path / "in", tmp_path / "turns").samples == 6
    build(tmp_path / "in", out, conversations=True)
    check(out, members | {"turn0": b"0", "turn1": b"1"}, "123")


def test_magicbrushs_rows_stay_pairs_that_know_their_session(tmp_path, out):
    first, second, third = (content(f"{n}.png") for n in range(3))
    names = "img_id", "turn_index", "source_img", "target_img", "instruction"
    turns = ("7", 1, first, second, "one"), ("7", 2, second, third, "two")
    rows = [dict(zip(names, turn, strict=True)) for turn in turns]
    build(write_parquet(tmp_path / "in/t.parquet", rows), out)
    assert stored(out)["000000001"] == {"src.png": second, "tgt.png": third, "txt": b"two"}
    assert columns(out)["000000001"] == {"img_id": "7", "turn_index": 2}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", ["split", "Split", "subset", "fold"])
def test_a_publishers_split_is_kept(name, tmp_path, out):
    rows = [{"tgt": "t/a.png", name: "train"}, {"tgt": "t/b.png", name: "test"}]
    write_files(tmp_path / "in", files(T) | {"t.json": json.dumps(rows)})
    build(tmp_path / "in", out)
    assert [own["split"] for _, own in sorted(columns(out).items())] == ["train", "test"]
