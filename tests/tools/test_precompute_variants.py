"""`precompute(variants=N)`, and what a loader makes of the variants."""

from collections import defaultdict

import numpy as np
import pytest
import torch

import shard_tools
import wdsloader as wl
from shard_tools import precompute
from tests.samples import clip_bytes, image_bytes, noise, valid_keys
from tests.tools.encoders import text_encoder, text_of
from tests.tools.making import stored

PAIR = {"source": "src", "target": "tgt"}
CAPTIONS = {"prompt": "json:prompts"}
DRAWN = {"resize": wl.Cover(8, 8, crop="random"), "flip": 0.5}
FACTS = ("fps", "original_size", "resized_size", "crop", "flipped")


def same(batch):
    return {"src": batch["source"].clone(), "tgt": batch["target"].clone()}


def both(batch):
    return same(batch) | text_encoder(batch)


@pytest.fixture
def data(tmp_path):
    def row(n):
        picture = image_bytes(noise(16, 40, n))
        prompts = [f"{n}{'!' * length}" for length in (1, 4, 9)]
        return {"key": str(n), "src": picture, "tgt": picture, "prompt": prompts}

    shard_tools.build(map(row, range(6)), tmp_path / "data", shard_samples=4, workers=1)
    return tmp_path / "data"


def passes(loader, count):
    """By key, its row in each pass."""
    found = defaultdict(list)
    for epoch in range(count):
        loader.set_epoch(epoch)
        for batch in loader:
            for row in wl.rows(batch):
                found[row["key"]].append(row)
    return found


def test_each_pass_takes_another_variant_with_the_geometry_of_its_pixels(data, out):
    done = precompute(data, out, same, fields=PAIR, variants=3, batch_size=4, **DRAWN)
    assert (done.encoded, done.samples, len(stored(out))) == (6, 6, 6)
    live = passes(wl.Loader(data, fields=PAIR, batch_size=2, **DRAWN), 3)
    cached = passes(wl.Loader(out, fields=PAIR, batch_size=2, seed=5), 4)

    def described(row):
        facts = [torch.as_tensor(row[name]).tolist() for name in FACTS]
        return repr((facts, row["source"].tolist(), row["target"].tolist()))

    for key, rows in cached.items():
        assert sorted(map(described, rows[:3])) == sorted(map(described, live[key]))
        assert described(rows[3]) == described(rows[0])
    assert {bool(row["flipped"]) for rows in cached.values() for row in rows} == {False, True}


@pytest.mark.slow
def test_a_mask_and_references_stay_with_their_variant(tmp_path, out):
    def row(n):
        region = (noise(16, 40, n)[..., :1] > 127).repeat(3, -1) * np.uint8(255)
        pictures = dict.fromkeys(("src", "tgt", "mask"), image_bytes(region))
        references = {f"ref{k}": image_bytes(noise(8, 8, k)) for k in range(n)}
        return {"key": str(n), "prompt": "x", **pictures, **references}

    def encode(batch):
        return same(batch) | {"mask": batch["region"], "ref": batch["refs"]}

    shard_tools.build(map(row, range(3)), tmp_path / "data", workers=1)
    fields = PAIR | {"region": "mask", "refs": wl.Field("ref*", optional=True)}
    unscaled = DRAWN | {"resize": wl.Cover(16, 16, crop="random")}
    precompute(tmp_path / "data", out, encode, fields=fields, variants=3, **unscaled)
    for key, rows in passes(wl.Loader(out, fields=fields, batch_size=2), 3).items():
        assert len({tuple(row["crop"].tolist()) for row in rows}) > 1
        for one in rows:
            assert (one["region"] > 0.5).equal(one["target"][:1] > 0)
            assert len(one["refs"]) == int(key)


@pytest.mark.slow
def test_only_one_variant_is_read(data, tmp_path):
    def bytes_read(variants):
        precompute(data, out := tmp_path / str(variants), same, fields=PAIR, variants=variants)
        list(loader := wl.Loader(out, fields=PAIR, batch_size=2))
        return loader.stats()["bytes_read"]

    assert bytes_read(4) < 1.2 * bytes_read(1)


@pytest.mark.slow
def test_the_latents_of_a_clip_keep_its_rate(tmp_path, out):
    clip = clip_bytes([noise(32, 32, n) for n in range(5)], fps=12)
    shard_tools.build([{"src": clip, "tgt": clip, "prompt": "x"}], tmp_path / "data", workers=1)
    precompute(tmp_path / "data", out, same, flip=1.0)
    precompute(tmp_path / "data", tmp_path / "text", text_encoder, fields={"prompt": "txt"})
    for shards in (out, wl.Shards(tmp_path / "text", join=[out])):
        (batch,) = wl.Loader(shards, fields=PAIR, batch_size=1)
        found = [batch[name][0].tolist() for name in ("fps", "flipped", "original_size")]
        assert found == [12, True, [32, 32]]


@pytest.mark.slow
@pytest.mark.parametrize("prompt", ["json:prompts", "txt"])
@pytest.mark.parametrize("variants", [1, 3])
def test_the_prompt_is_that_of_the_embedding(data, tmp_path, variants, prompt):
    latents, text = tmp_path / "latents", tmp_path / "text"
    precompute(data, latents, same, fields=PAIR, variants=2, **DRAWN)
    precompute(data, text, text_encoder, fields=CAPTIONS, variants=variants, batch_size=4)
    fields = PAIR | {"prompt": prompt, "emb": "t5"}
    for first, second in ((latents, text), (text, latents), (data, text)):
        found = passes(wl.Loader(wl.Shards(first, join=[second]), fields=fields, batch_size=2), 3)
        for rows in found.values():
            assert all(text_of(row["emb"]) == row["prompt"] for row in rows)
            assert len({row["prompt"] for row in rows}) == variants


@pytest.mark.slow
def test_weights_are_drawn_when_the_captions_are_encoded(data, out):
    fields = {"prompt": wl.Field("json:prompts", weights=[0, 1, 0])}
    precompute(data, out, text_encoder, fields=fields, variants=2)
    found = passes(wl.Loader(out, fields=fields | {"emb": "t5"}, batch_size=2), 2)
    assert {row["prompt"][1:] for rows in found.values() for row in rows} == {"!!!!"}
    other = {"prompt": wl.Field("json:prompts", weights=[1, 1, 1]), "emb": "t5"}
    with pytest.raises(wl.DataError, match="Give them to `precompute`"):
        wl.Loader(out, fields=other, batch_size=2)


@pytest.mark.slow
def test_sets_that_were_computed_apart_show_the_same_draw(data, tmp_path):
    for name, member in PAIR.items():
        fn = lambda batch: {member: batch[name].clone()}  # noqa: B023, E731
        precompute(data, tmp_path / name, fn, fields={name: member}, variants=3, **DRAWN)
    joined = wl.Shards(tmp_path / "source", join=[tmp_path / "target"])
    for rows in passes(wl.Loader(joined, fields=PAIR, batch_size=2), 3).values():
        assert all(row["source"].equal(row["target"]) for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize("other", [{"variants": 3}, {"seed": 1}, {"flip": 0.0}], ids=str)
def test_sets_that_drew_differently_are_not_joined(data, tmp_path, other):
    recipe = DRAWN | {"fields": PAIR, "variants": 2}
    precompute(data, tmp_path / "a", same, **recipe)
    precompute(data, tmp_path / "b", lambda b: {"vl": b["source"].mean((2, 3))}, **recipe | other)
    with pytest.raises(wl.DataError, match=f"don't belong together.* {next(iter(other))} was"):
        wl.Loader(wl.Shards(tmp_path / "a", join=[tmp_path / "b"]), fields=PAIR, batch_size=1)


@pytest.mark.slow
def test_pictures_are_not_read_beside_results_of_other_flips(data, out):
    precompute(data, out, lambda b: {"vl": b["source"].mean((2, 3))}, fields=PAIR, flip=0.5)
    with pytest.raises(wl.DataError, match="random crops, flips or windows"):
        wl.Loader(wl.Shards(data, join=[out]), fields=PAIR | {"vl": "vl"}, batch_size=1)


@pytest.mark.slow
@pytest.mark.parametrize("pack", [False, True])
def test_variants_of_other_shapes_keep_the_budget_through_a_resume(data, out, pack):
    sizes = wl.OneOf([wl.Cover(4, 4), wl.Cover(8, 8)])
    precompute(data, out, both, fields=PAIR | CAPTIONS, variants=3, resize=sizes, batch_size=2)
    options = {
        "fields": PAIR | {"prompt": "json:prompts", "emb": wl.Field("t5", null=torch.ones(1, 1))},
        "tokens": ["target", "emb"], "token_size": (1, 2, 2), "max_tokens": 40, "pack": pack,
        "dropout": [wl.Dropout(0.3, "emb")], "resampled": True, "batches_per_epoch": 12,
    }  # fmt: skip
    batches, heights = list(wl.Loader(out, **options)), defaultdict(set)
    for batch in batches:
        assert batch["tokens"][batch["valid"]].sum() <= 40
        for row, dropped in zip(wl.rows(batch), batch["dropped"]["emb"], strict=False):
            heights[row["key"]].add(row["target"].shape[-2])
            assert text_of(row["emb"]) == ("\x01" if dropped else row["prompt"])
    assert {4, 8} in heights.values()
    resumed = wl.Loader(out, **options)
    resumed.load_state_dict({"state": batches[4]["state"]})
    assert [b["prompt"] for b in resumed] == [b["prompt"] for b in batches[5:]]


@pytest.mark.slow
def test_a_purge_of_the_data_erases_every_variant(data, out):
    precompute(data, out, both, fields=PAIR | CAPTIONS, variants=3)
    shard_tools.remove(data, ["2"], purge=True)
    assert sorted(valid_keys(wl.Loader(out, fields=PAIR, batch_size=2))) == list("01345")
    assert sorted(stored(out)) == list("01345")
    assert shard_tools.verify(out, decode=True, workers=1).faults == []


@pytest.mark.slow
def test_results_of_variants_have_as_many(data, tmp_path):
    precompute(data, tmp_path / "a", same, fields=PAIR, variants=2, **DRAWN)
    precompute(tmp_path / "a", tmp_path / "b", lambda b: {"copy": b["target"]}, fields=PAIR)
    joined = wl.Shards(tmp_path / "a", join=[tmp_path / "b"])
    for rows in passes(wl.Loader(joined, fields=PAIR | {"c": "copy"}, batch_size=1), 2).values():
        assert all(row["c"].equal(row["target"]) for row in rows)


def test_a_set_of_prompts_alone(tmp_path, out):
    shard_tools.build([{"prompt": f"draw {n}"} for n in range(5)], tmp_path / "data", workers=1)
    assert precompute(tmp_path / "data", out, text_encoder, fields={"prompt": "txt"}).samples == 5
    found = passes(wl.Loader(out, fields={"prompt": "txt", "emb": "t5"}, batch_size=2), 1)
    assert sorted(text_of(row["emb"]) for (row,) in found.values()) == [
        f"draw {n}" for n in range(5)
    ]
