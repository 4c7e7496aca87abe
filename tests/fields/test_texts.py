"""Prompts alone, lists of captions, and the turns of a conversation."""

import collections
import json

import pytest

import wdsloader as wl
from tests.samples import valid_keys, write_tar


def captioned(tmp_path, count, as_members):
    members = {}
    for n in range(count):
        if as_members:
            members |= {f"{n}.caption{place}.txt": text for place, text in enumerate("abc")}
        else:
            members[f"{n}.json"] = json.dumps({"captions": list("abc")})
    return write_tar(tmp_path / "a.tar", members), "caption*" if as_members else "json:captions"


def test_prompts_load_alone(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {f"{n}.txt": f"prompt {n}" for n in range(5)})
    batches = list(wl.Loader(tar, fields={"prompt": "txt"}, batch_size=2))
    assert sorted(valid_keys(batches)) == list("01234")
    for batch in batches:
        assert batch["prompt"] == [f"prompt {key}" for key in batch["key"]]


@pytest.mark.parametrize("as_members", [False, True])
def test_a_list_is_gone_through_before_a_caption_repeats(tmp_path, as_members):
    tar, member = captioned(tmp_path, 12, as_members)
    loader, seen = wl.Loader(tar, fields={"prompt": member}, batch_size=12), {}
    for _ in range(3):
        (batch,) = loader
        assert len(set(batch["prompt"])) > 1
        for key, prompt in zip(batch["key"], batch["prompt"], strict=True):
            seen[key] = seen.get(key, "") + prompt
    assert {"".join(sorted(own)) for own in seen.values()} == {"abc"}
    assert {sample["prompt"] for sample in wl.read(tar, fields={"prompt": member})} == {"a"}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("as_members", [False, True])
def test_weights_are_the_odds_of_captions(tmp_path, as_members):
    tar, member = captioned(tmp_path, 400, as_members)
    fields = {"prompt": wl.Field(member, weights=[3, 0, 1])}
    (batch,) = wl.Loader(tar, fields=fields, batch_size=400)
    counts = collections.Counter(batch["prompt"])
    assert counts.keys() == {"a", "c"} and counts["a"] == pytest.approx(300, abs=35)


def test_weights_must_be_as_many_as_the_captions(tmp_path):
    tar, member = captioned(tmp_path, 1, False)
    fields = {"prompt": wl.Field(member, weights=[3, 1])}
    with pytest.raises(wl.DataError, match="does not match its weights: it has 3 entries, not 2"):
        list(wl.Loader(tar, fields=fields, batch_size=1, on_error="raise"))


def test_a_pattern_of_values_gives_all_in_order(tmp_path):
    members = {"0.txt": "x", "0.turn10.txt": "last", "0.turn2.json": '{"a": 1}', "1.txt": "y"}
    tar = write_tar(tmp_path / "a.tar", members | {"2.txt": "z", "2.turn0.txt": "only"})
    fields = {"prompt": "txt", "turns": wl.Field("turn*", kind="value")}
    (batch,) = wl.Loader(tar, fields=fields, batch_size=3, shuffle=False, bucket=False)
    assert batch["turns"] == [[{"a": 1}, "last"], [], ["only"]]
    assert [sample["turns"] for sample in wl.read(tar, fields=fields)] == batch["turns"]


@pytest.mark.parametrize("weights", [None, [5, 1, 5]])
def test_a_blank_caption_is_passed_over(tmp_path, weights):
    members = {f"{n}.json": json.dumps({"captions": [" ", "b", None]}) for n in range(9)}
    fields = {"prompt": wl.Field("json:captions", weights=weights)}
    (batch,) = wl.Loader(write_tar(tmp_path / "a.tar", members), fields=fields, batch_size=9)
    assert batch["prompt"] == ["b"] * 9 and batch["valid"].all()


def test_weights_make_a_list_a_text_under_any_name(tmp_path):
    tar, member = captioned(tmp_path, 2, False)
    (batch,) = wl.Loader(tar, fields={"caption": wl.Field(member, weights=[0, 1, 0])}, batch_size=2)
    assert batch["caption"] == ["b", "b"]


@pytest.mark.parametrize("member", ["long.txt", "long.txt;short.txt"])
def test_weights_need_a_choice(tmp_path, member):
    tar = write_tar(tmp_path / "a.tar", {"0.long.txt": "long", "0.short.txt": "short"})
    with pytest.raises(ValueError, match=r"has weights, but .* is one text"):
        wl.Loader(tar, fields={"prompt": wl.Field(member, weights=[1, 3])}, batch_size=1)


def test_read_obeys_the_limit_on_loss(tmp_path):
    members = {f"{n:03}.json": '{"a": "x"}' if n % 10 == 0 else "{}" for n in range(130)}
    tar, fields = write_tar(tmp_path / "a.tar", members), {"prompt": "json:a"}
    with pytest.raises(wl.DataError, match="max_errors allows 100"):
        list(wl.read(tar, fields=fields))
    assert len(list(wl.read(tar, fields=fields, max_errors=1.0))) == 13
