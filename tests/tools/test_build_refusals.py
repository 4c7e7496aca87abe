"""What leaves a doubt is refused, and every command that the refusal advises is run."""

import json
import zipfile
from pathlib import Path

import pytest

import shard_tools
import wdsloader as wl
from shard_tools import build
from tests.tools.advice import check, commands_in, content, files, follow_advice, jsonl, run_command
from tests.tools.making import columns, stored, write_files

pytestmark = pytest.mark.slow

S, T, P = "s/{}.png", "t/{}.png", "do {}"
PAIR = {"src": S, "tgt": T, "txt": b"do {}"}
ALONE = {"tgt": T, "txt": b"do {}"}
MESSAGES = [{"role": "system", "content": "You edit"}, {"role": "user", "content": "<image>do {}"}]
CHAT = [{"from": "human", "value": "<image>\nDescribe it."}, {"from": "gpt", "value": P}]


@pytest.fixture
def home(tmp_path):
    return tmp_path / "in"


@pytest.mark.parametrize(
    "members",
    [
        {"src": "A/{}.png", "tgt": "B/{}.png", "txt": "B/{}.txt"},
        {"src": "{}_0.png", "tgt": "{}_1.png", "txt": "{}.txt"},
        {"src": "{}_0.png", "tgt": "{}_1.png"},
        {"src": "{}-day.png", "tgt": "{}-night.png", "txt": "{}-night.txt"},
        {"src": "{}_canny.png", "tgt": "{}.png", "txt": "{}.txt"},
        {"src": "{}.jpg", "tgt": "{}.png", "txt": "{}.txt"},
        {"src": "depth/{}.png", "tgt": "images/{}.png"},
        {"src": "src/{}.png", "tgt": "tgt/{}.png", "pose": "pose/{}.png"},
        {"src": "one/{}.png", "tgt": "two/{}.png", "txt": "words/{}.txt"},
        {"src": "trainA/{}_A.png", "tgt": "trainB/{}_B.png"},
        {"tgt": "{}_original.png"},
        {"src": "set_LR_bicubic/X2/{}x2.png", "tgt": "set_HR/{}.png"},
        {"src": "reference/{}.png", "tgt": "images/{}.png"},
        {"src": "raw/{}.png", "tgt": "reference/{}.png"},
        {"src": "{}_LR2.png", "tgt": "{}_HR.png", "lr": "{}_LR4.png"},
        {"src": "input_256/{}.png", "tgt": "gt/{}.png", "input": "input_512/{}.png"},
        {"src": "src/{}.png", "tgt": "tgt/{}.png", "map": "map1/{}.png", "map1": "map2/{}.png"},
        {"src": "day_{}.png", "tgt": "night_{}.png"},
        {"src": "{}/NOISY_SRGB_010.png", "tgt": "{}/GT_SRGB_010.png"},
    ],
    ids=lambda members: " ".join(members.values()),
)
def test_folders(members, home, out):
    write_files(home, files(*members.values()))
    check(follow_advice(home, out)[0], members)


@pytest.mark.parametrize(
    ("row", "members", "words"),
    [
        ({"one": S, "two": T, "words": P}, PAIR, "two is the target.*one is the source.*words"),
        ({"image": S, "my_result": T, "prompt": P}, PAIR, "my_result"),
        ({"images": [S, T], "prompt": P}, PAIR, "several pictures"),
        ({"tgt": T, "meta": {"source": S}, "prompt": P}, PAIR, "meta.source"),
        ({"tgt": T, "chat": [{"role": "user", "content": P}]}, ALONE, r"chat\[0\].content"),
        ({"src": S, "tgt": T, "undo": "not {}", "input": "a {}", "the_edit": P}, PAIR, "the_edit"),
        ({"tgt": T, "caption": "a {}", "long_instruction": P}, ALONE, "could each be the prompt"),
        ({"src": S, "tgt": T, "depth": S, "prompt": P}, PAIR | {"depth": S}, "depth is for"),
        ({"image": S, "edit_instruction": P}, {"src": S, "txt": b"do {}"}, "may be the source"),
        ({"image": S, "prompt": "Add a {}"}, {"src": S, "txt": b"Add a {}"}, "may be the source"),
        ({"image": T, "edit_image": S, "instruction": P}, PAIR, "not in all sets"),
        ({"tgt": T, "description": {"text": P}}, ALONE, "description.text is the prompt"),
        (
            {"x": "gt/{}.png", "y": "lq/{}.png"},
            {"src": "lq/{}.png", "tgt": "gt/{}.png"},
            "x is the",
        ),
        ({"video": "{}", "prompt": P}, ALONE, "is missing"),
        ({"src": S, "tgt": T, "text": "a {}", "edit_command": P}, PAIR, "could each be"),
        ({"src": S, "tgt": T, "prompt": "a {}", "target_prompt": P}, PAIR, "could each be"),
        ({"image": T, "conversations": CHAT}, ALONE, "in LLaVA, but not in all sets"),
        (
            {"video": "{}.mp4", "first_frame": S, "last_frame": T},
            {"src": S, "tgt": "{}.mp4", "last": T},
            "first_frame is the source",
        ),
        (
            {"file_path": [S, "r/{}.png", T], "human_preference": [0, 0, 1]},
            {"src": S, "ref0": "r/{}.png", "tgt": T},
            "several pictures",
        ),
        ({"images": [S, T], "messages": MESSAGES}, PAIR, "in chats"),
        ({"id": "{}", "prompt": P}, ALONE, "names no file"),
        ({"src": "old/{}.png", "tgt": T, "prompt": P}, PAIR, "--rename old/=s/"),
    ],
)
def test_tables(row, members, words, home, out):
    pictures = files(*(own for own in members.values() if isinstance(own, str)))
    write_files(home, pictures | {"t.jsonl": jsonl(row)})
    check(follow_advice(home / "t.jsonl", out, f"(?s){words}")[0], members)


@pytest.mark.parametrize(
    "more",
    [
        {"src": "source/{}.jpg", "txt": b"do {}"},
        {"src": "cartoon/{}.png", "txt": b"do {}"},
        {"src": "t/{}_canny.png", "txt": b"do {}"},
        {"mask": "masks/{}.png"},
        {"txt": "captions/{}.txt"},
        {"txt": "t/{}.txt"},
    ],
)
def test_unused_files_that_could_be_a_role(more, home, out):
    row = {"tgt": T} | ({"prompt": P} if "src" in more else {})
    pictures = files(T, *(own for own in more.values() if isinstance(own, str)))
    write_files(home, pictures | {"t.jsonl": jsonl(row)})
    check(follow_advice(home / "t.jsonl", out, "was not used")[0], {"tgt": T} | more)


def test_unused_targets_beside_a_table_of_sources(home, out):
    members = PAIR | {"tgt": "done/{}.png"}
    write_files(home, files(S, members["tgt"]) | {"t.jsonl": jsonl({"input": S, "prompt": P})})
    check(follow_advice(home / "t.jsonl", out, "no sample has a target")[0], members)


def test_a_template_leaves_the_column_that_it_reads_its_role(home, out):
    table = {"t.jsonl": jsonl({"source": S, "target": T, "prompt": P})}
    write_files(home, files(S, T, "m/{}.png") | table)
    build(home, out, fields={"mask": "m/{source.name}"}, workers=1)
    check(out, PAIR | {"mask": "m/{}.png"})


def test_two_pictures_beside_a_verdict_can_both_be_kept(home, out):
    write_files(home, files(S, T) | {"t.jsonl": jsonl({"image_0": S, "image_1": T, "label": 1})})
    check(follow_advice(home, out, "which is preferred")[2], {"first": S, "second": T})


def test_one_file_is_not_both_sides(home, out):
    write_files(home, files("{}_x.png"))
    with pytest.raises(wl.DataError, match="are the same files"):
        build(home, out, source="{stem}_x.png", target="{stem}_x.*")


def test_no_pattern_is_advised_that_fits_by_chance(home, out):
    hazy = files("hazy/1_{}_0.9.png", "hazy/2_{}_0.8.png", stems="12")
    write_files(home, files("clear/{}.png", stems="12") | hazy)
    (alone,) = follow_advice(home, out, "leading zeros")
    check(alone, {"tgt": "clear/{}.png"}, "12")


def test_a_list_of_bare_names_does_not_say_which_folder_is_which(home, out):
    members = {"src": "cloth/{}.png", "tgt": "image/{}.png"}
    write_files(home, files(*members.values()) | {"train_pairs.txt": "a.png a.png\nb.png b.png"})
    check(follow_advice(home, out)[0], members)


def test_a_list_of_one_side_does_not_hide_the_other(home, out):
    members = {"src": "mixed/{}_1.png", "tgt": "real/{}.png", "mixed": "mixed/{}_2.png"}
    members["mask"] = "masks/{}.png"
    listed = "\n".join(f"{stem}_{n}.png" for stem in "ab" for n in "12")
    write_files(home, files(*members.values(), stems="abc") | {"train.txt": listed})
    check(follow_advice(home, out)[0], members)


def test_a_test_table_is_no_input_beside_an_unread_one_for_training(home, out):
    write_files(home, files(T) | {"train.xlsx": "?", "test.csv": "image,prompt\nt/b.png,do b"})
    check(follow_advice(home, out, "Save it as UTF-8 CSV")[0], {"tgt": T}, "a")


def test_a_plain_image_beside_unused_targets_is_the_source(home, out):
    members = PAIR | {"tgt": "edited/{}.png"}
    write_files(home, files(S, members["tgt"]) | {"t.jsonl": jsonl({"image": S, "prompt": P})})
    check(follow_advice(home / "t.jsonl", out, "was not used")[0], members)


@pytest.mark.parametrize(
    "row",
    [
        {"images": [S, T, "u/{}.png"], "instructions": [P, "do more"]},
        {"source": S, "targets": [T, "u/{}.png"], "instructions": [P, "do more"]},
        {"source": S, "edits": [{"image": T, "text": P}, {"image": "u/{}.png", "text": "do more"}]},
    ],
)
def test_lists_that_may_be_conversations(row, home, out):
    steps = {"src": S, "step0": T, "step1": "u/{}.png"}
    write_files(home, files(*steps.values()) | {"t.jsonl": jsonl(row)})
    whole = follow_advice(home, out, "turns of a conversation")[0]
    check(whole, steps | {"turn0": b"do {}", "turn1": b"do more"})


def test_numbered_results_of_one_source(home, out):
    results = files("{}.png", "{}.txt", stems=["x_edit1", "x_edit2", "y_edit1", "y_edit2"])
    write_files(home, files("{}_orig.png", stems="xy") | results)
    samples = stored(follow_advice(home, out)[0])
    assert len(samples) == 4
    assert samples["y_2"] == {
        "src.png": content("y_orig.png"),
        "tgt.png": results["y_edit2.png"],
        "txt": results["y_edit2.txt"],
    }


def test_a_table_of_prompts_beside_one_of_pairs(home, out):
    tables = {"pairs.jsonl": jsonl({"id": "{}", "tgt": T}), "prompts.csv": "id,prompt\na,do a"}
    write_files(home, files(T) | tables)
    follow_advice(home / "pairs.jsonl", out, "not used: prompts.csv")


def test_one_command_answers_several_doubts(home, out):
    write_files(home, files(S, T) | {"lists/t.jsonl": jsonl({"x": S, "y": T, "z": P})})
    check(follow_advice(home / "lists/t.jsonl", out, "--root")[0], PAIR)


def test_paths_outside_the_root(home, out):
    write_files(home, files(T) | {"lists/t.jsonl": jsonl({"tgt": f"{home}/{T}", "prompt": P})})
    check(follow_advice(home / "lists/t.jsonl", out, "outside the root")[0], ALONE)


def test_tables_with_different_roles(home, out):
    tables = {"a.jsonl": jsonl({"image": T, "control": S, "prompt": P}), "b.csv": "image\nt/a.png"}
    write_files(home, files(S, T) | tables)
    check(follow_advice(home, out, "different roles")[0], PAIR)


def test_a_list_of_prompts_is_not_matched_with_pictures_by_their_order(home, out):
    write_files(home, files("{}.png") | {"prompts.txt": "do a\ndo b"})
    check(follow_advice(home, out, "several lines")[0], {"tgt": "{}.png"})


def test_each_side_has_a_caption_and_the_targets_counts(home, out):
    write_files(home, files("{}_day.png", "{}_day.txt", "{}_night.png", "{}_night.txt"))
    build(home, out, source="{stem}_day", target="{stem}_night")
    check(out, {"src": "{}_day.png", "tgt": "{}_night.png", "txt": "{}_night.txt"})


@pytest.mark.parametrize(
    ("source", "target", "stems"),
    [
        ("{}_day", "{}_night", "ab"),
        ("day/{}", "night/{}", "12"),
        ("day_{}", "night_{}", "12"),
        ("one/{}", "two/{}", "xy"),
        ("{}/a", "{}/b", "xyz"),
        ("{}_canny", "{}", "xy"),
        ("{}_0", "{}_1", "wxyz"),
    ],
)
def test_pairs_with_a_caption_each_are_not_taken_for_singles(source, target, stems, home, out):
    names = [f"{side}.{ending}" for side in (source, target) for ending in ("png", "txt")]
    write_files(home, files(*names, stems=stems))
    pairs, swapped, *_, singles = follow_advice(home, out)
    check(pairs, {"src": names[0], "tgt": names[2], "txt": names[3]}, stems)
    check(swapped, {"src": names[2], "tgt": names[0], "txt": names[1]}, stems)
    assert len(stored(singles)) == 2 * len(stems)


@pytest.mark.parametrize(
    ("other", "role", "rest"), [("image", "src", "tgt"), ("input", "tgt", "src")]
)
def test_a_lone_reference_may_be_a_side_of_the_edit(other, role, rest, home, out):
    write_files(home, files(S, T) | {"t.jsonl": jsonl({other: T, "reference": S})})
    first, *others = follow_advice(home, out, "If it is a reference")
    check(first, {role: S, rest: T})
    assert {"ref0.png", f"{rest}.png"} in [set(stored(one)["000000000"]) for one in others]


def test_one_prompt_for_all_does_not_hide_the_captions(home, out):
    write_files(home, files("{}.png", "{}.txt") | {"prompt.txt": "a photo"})
    check(follow_advice(home, out, "could each be")[0], {"tgt": "{}.png", "txt": "{}.txt"})


def test_vimeos_lists_name_folders_of_frames(home, out):
    clips = ["00001/0001", "00001/0002", "00001/0003", "00002/0002"]
    frames = files(*(f"sequences/{{}}/im{n}.png" for n in "123"), stems=clips)
    lists = {"tri_trainlist.txt": "00001/0001\n00002/0002\n", "tri_testlist.txt": "00001/0002\n"}
    write_files(home, frames | lists)
    as_clips, as_stills = follow_advice(home, out, "folders of frames")
    assert sorted(stored(as_clips)) == ["sequences/00001/0001", "sequences/00002/0002"]
    assert len(stored(as_stills)) == 6
    build(home, out, fps=25, split="path", workers=1)
    splits = [own["split"] for _, own in sorted(columns(out).items())]
    assert splits == ["train", "test", "held_out", "train"]


def test_a_window_that_fits_no_clip_is_not_advised(home, out):
    """MSR-VTT's clips are cut already, and its times are those in the original videos."""
    videos = [{"video_id": s, "start time": 137.7, "end time": 149.4} for s in "ab"]
    sentences = [{"video_id": s, "caption": f"do {s}"} for s in "ab"]
    table = json.dumps({"videos": videos, "sentences": sentences})
    write_files(home, files("clips/{}.mp4") | {"info.json": table})
    (whole,) = follow_advice(home, out, "may be a window")
    assert [sample["tgt.mp4"] for _, sample in sorted(stored(whole).items())] == [
        content(f"clips/{stem}.mp4") for stem in "ab"
    ]


@pytest.mark.parametrize("name", ["split", "Partition"])
def test_numbered_splits_are_not_mixed_in_silence(name, home, out):
    table = f"image,{name}\nt/a.png,0\nt/b.png,0\nt/c.png,2\n"
    write_files(home, files(T, stems="abc") | {"t.csv": table})
    (built,) = follow_advice(home, out, "which is for training")
    loader = wl.Loader(
        wl.Shards(built, where=[("split", "==", 0)]), fields={"target": "tgt"}, batch_size=1
    )
    assert sorted(batch["key"][0] for batch in loader) == ["000000000", "000000001"]


def test_a_column_with_nothing_in_it_is_not_advised(home, out):
    write_files(home, files(S, T) | {"t.jsonl": jsonl({"x": S, "y": T, "z": P, "mask": None})})
    check(follow_advice(home, out)[0], PAIR)


def test_two_unpaired_domains(home, out):
    write_files(home, files("trainA/{}.png") | files("trainB/{}.png", stems="xyz"))
    assert [len(stored(one)) for one in follow_advice(home, out)] == [3, 5, 2]


@pytest.mark.parametrize("name", ["pairs.xlsx", "prompts.yaml"])
def test_a_table_that_cannot_be_read_is_not_passed_over(name, home, out):
    write_files(home, files("{}.png") | {name: "a: do a"})
    check(follow_advice(home, out, "Save it as UTF-8 CSV")[0], {"tgt": "{}.png"})


def test_a_mistyped_option(home, out):
    write_files(home, files(T) | {"t.jsonl": jsonl({"tgt": T, "prompt": P})})
    check(follow_advice(home, out, "--prompt names 'promt'", prompt="promt")[0], ALONE)


@pytest.mark.parametrize(
    "options",
    [
        {"fps": 8}, {"start": "at"}, {"rename": {"x/": "y/"}}, {"conversations": True},
        {"optional": ["source"]},
    ],
)  # fmt: skip
def test_an_option_with_no_effect(options, home, out):
    write_files(home, files(T) | {"t.jsonl": jsonl({"tgt": T, "prompt": P, "at": 1})})
    check(follow_advice(home, out, "has no effect", **options)[0], ALONE)


def test_a_root_and_a_decimal_mark_for_a_folder_have_no_effect(home, out):
    write_files(home, files("{}.png"))
    follow_advice(home, out.with_name("marked"), "--decimal has no effect", decimal=",")
    follow_advice(home, out, "--root has no effect", root=home)


def test_mixed_splits(home, out):
    tables = {f"{split}.jsonl": jsonl({"tgt": T}, stem) for split, stem in SPLITS}
    write_files(home, files(T) | tables)
    training, marked = follow_advice(home / "*.jsonl", out, "mixes the splits test and train")
    check(training, {"tgt": T}, "a")
    assert sorted(own["split"] for own in columns(marked).values()) == ["test", "train"]


SPLITS = ("train", "a"), ("test", "b")


def test_a_table_whose_paths_mix_splits(home, out):
    stems = [f"{split}/{stem}" for split, stem in SPLITS]
    write_files(home, files("{}.png", stems=stems) | {"t.jsonl": jsonl({"tgt": "{}.png"}, stems)})
    marked, plain = follow_advice(home / "t.jsonl", out, "mixes splits")
    assert [own["split"] for _, own in sorted(columns(marked).items())] == ["train", "test"]
    assert list(columns(plain).values()) == [{}, {}]


@pytest.mark.parametrize(
    ("written", "archive", "inside"),
    [
        ("train/src/{}.png", "test.zip", "test/src/{}.png"),
        ("train/src/{}.png", "test.zip", "src/{}.png"),
        ("src/{}.png", "test.zip", "src/{}.png"),
        ("{}.png", "all.zip", "val/{}.png"),
        ("{}.png", "all.zip", "source/{}.png"),
    ],
)
def test_no_file_of_another_split_or_side_is_taken_or_advised(written, archive, inside, home, out):
    write_files(home, {"train.jsonl": jsonl({"tgt": written, "prompt": P})})
    with zipfile.ZipFile(home / archive, "w") as packed:
        for name, data in files(inside).items():
            packed.writestr(name, data)
    with pytest.raises(wl.DataError, match="target is missing") as refusal:
        build(home / "train.jsonl", out, workers=1)
    assert not commands_in(str(refusal.value))


def test_numbers_that_read_two_ways(home, out):
    write_files(home, files(T) | {"t.csv": "tgt;score;price\nt/a.png;1.250;9,5"})
    readings = [list(columns(one).values()) for one in follow_advice(home, out, "ambiguous")]
    assert readings == [[{"score": score, "price": 9.5}] for score in (1.25, 1250, "1.250")]


@pytest.mark.parametrize(
    ("names", "cells"),
    [
        ("start,end", "0,0.1"),
        ("Start (s),End (s)", "0,0.1"),
        ("start_frame,start_timestamp,stop_timestamp", "0,00:00:00,00:00:00.1"),
        ("timestamp", '"[0, 0.1]"'),
    ],
)
def test_windows_that_nobody_named(names, cells, home, out):
    write_files(home, files("{}.mp4") | {"t.csv": f"video,{names}\na.mp4,{cells}"})
    cut, whole = (stored(one)["000000000"]["tgt.mp4"] for one in follow_advice(home, out, "window"))
    assert cut != whole == (home / "a.mp4").read_bytes()


def test_an_end_that_nobody_named_beside_a_start(home, out):
    write_files(home, files("{}.mp4") | {"t.csv": "video,start,end\na.mp4,0,0.1"})
    cut, uncut = follow_advice(home, out, "end may be a window", start="start")
    assert stored(cut) != stored(uncut)


def test_an_unused_list_of_prompts(home, out):
    write_files(home, files(T) | {"t.csv": "image\nt/a.png\nt/b.png", "prompts.txt": "do a\ndo b"})
    (without,) = follow_advice(home / "t.csv", out, "not used: prompts.txt")
    check(without, {"tgt": T})


def test_folders_that_may_be_clips(home, out):
    write_files(home, files("tgt/x/{}.png", "tgt/y/{}.png", stems="012"))
    assert [len(stored(one)) for one in follow_advice(home, out, "folders of frames")] == [2, 6]


@pytest.mark.parametrize(("total", "bad"), [(10, 9), (100, 49), (100, 6), (3, 2)])
def test_too_many_bad_rows(total, bad, home, out):
    names = ["t/a.png"] * (total - bad) + ["gone.png"] * bad
    write_files(home, files(T) | {"t.csv": "\n".join(["tgt", *names])})
    (rest,) = follow_advice(home / "t.csv", out, f"{bad} of {total} rows were rejected")
    assert len(stored(rest)) == total - bad
    assert len((out / "rejects.jsonl").read_text().splitlines()) == bad


def test_rows_without_a_source(home, out):
    rows = [{"tgt": "t/a.png", "src": "s/a.png"}] + [{"tgt": "t/b.png"}] * 7
    write_files(home, files(S, T) | {"t.json": json.dumps(rows)})
    assert [len(stored(one)) for one in follow_advice(home / "t.json", out)] == [8, 1]


def test_pythons_dicts_get_a_call_to_copy(out):
    with pytest.raises(wl.DataError, match=r"build\(samples, .*source='x', target='y'"):
        build([dict(zip("xy", files(T).values(), strict=True))], out)


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize(
    ("row", "options", "count"),
    [
        ({"x": S, "y": T, "words": P}, {}, 4),
        ({"video": "{}.mp4", "start": 70, "end": 80}, {}, 1),
        ({"x": S, "y": T}, {"prompt": "promt"}, 3),
        ({"tgt": T, "prompt": "Describe it.", "caption": P}, {}, 2),
    ],
)
def test_each_call_for_pythons_dicts_works(row, options, count, kind, home, out):
    write_files(home, files(S, T, "{}.mp4", stems="abc"))
    rows = list(map(json.loads, jsonl(row, "abc").splitlines()))
    with pytest.raises(wl.DataError) as refusal:
        build(kind(rows), out, root=str(home), workers=1, **options)
    calls = [line for line in str(refusal.value).splitlines() if "shard_tools.build(" in line]
    assert len(calls) == count
    for number, call in enumerate(calls):
        call = call.replace(str(out), f"{out}-{number}")
        assert eval(call, {"shard_tools": shard_tools, "samples": kind(rows)}).samples == 3


@pytest.mark.parametrize("named", ["", "t.jsonl", "*.jsonl"])
def test_a_loader_on_loose_files_gives_the_command(named, home):
    write_files(home, files(S, T) | {"t.jsonl": jsonl({"x": S, "y": T, "prompt": P})})
    with pytest.raises(wl.DataError) as refusal:
        wl.Loader(home / named, batch_size=1)
    run_command(command := commands_in(str(refusal.value))[0])
    check(Path(command[2]), PAIR)
