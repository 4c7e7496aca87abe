"""Sets that were stored after changes of every kind. Add new ones beside them; never change one."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import shard_tools
import wdsloader as wl
from tests.paths import ROOT

FORMATS = ROOT / "tests/data/formats"
V2, V3 = FORMATS / "v2/changed", FORMATS / "v3/changed"
# The numbers in the prompts of each set. A sample's score is a quarter of its number.
HELD = {
    "v2/changed/purged": [0, 2, 3, 5],
    "v2/changed/split": [0, 1, 2, 3, 4, 5, 6, 7],
    "v2/changed/overwritten": [2, 3, 4, 5, 6],
    "v2/changed/pictures": [0, 1, 2, 3, 4, 6, 7],
    "v2/changed/latents": [0, 1, 2, 3, 4, 6, 7],
    "v2/changed/text": [0, 1, 2, 3, 4, 6, 7],
    # Built, annotated, split and computed from. 1 was purged and 5 removed. Then the input lost 7,
    # gained 10, and had the pictures of 3 and the prompt of 4 mended. Last, it was audited.
    "v3/changed/pictures": [0, 2, 3, 4, 6, 8, 9, 10],
    "v3/changed/latents": [0, 2, 3, 4, 6, 8, 9, 10],
    "v3/changed/text": [0, 2, 3, 4, 6, 8, 9, 10],
    "v3/changed/indexed": [0, 2, 3, 4, 5],
}
V3_PICTURES = {"fields": {"target": "tgt"}, "dtype": "uint8", "flip": 0.5, "variants": 2}
V3_TEXT = {"fields": {"prompt": "column:caption;txt"}}


def encode_pictures(batch):
    return {"z": batch["target"][..., ::8, :].float()}


def encode_prompts(batch):
    return {"t5": [torch.full((len(p), 2), float(p.split()[-1])) for p in batch["prompt"]]}


def numbers(data):
    found = list(wl.read(data, fields={"prompt": "txt", "score": "column:score"}))
    assert all(int(one["prompt"].split()[-1]) == 4 * one["score"] for one in found)
    return sorted(int(4 * one["score"]) for one in found)


@pytest.fixture
def v2(tmp_path):
    return shutil.copytree(V2, tmp_path / "v2")


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", HELD)
def test_a_stored_set_opens_whole(name, caplog):
    assert numbers(FORMATS / name) == HELD[name]
    assert shard_tools.verify(FORMATS / name, workers=1).faults == []
    assert not caplog.records


@pytest.mark.slow
@pytest.mark.parametrize("name", ["purged", "overwritten", "pictures"])
def test_an_old_set_is_changed_and_upgraded(v2, name):
    folder, held = v2 / name, HELD[f"v2/changed/{name}"]
    running = wl.Loader(folder, batch_size=1, threads=1)
    keys = {
        int(4 * s["score"]): s["key"] for s in wl.read(folder, fields={"score": "column:score"})
    }
    shard_tools.remove(folder, [keys[2]], purge=True)
    assert json.loads((folder / "manifest.json").read_text())["version"] == 3
    version = shard_tools.index(folder, checksums=True, workers=1).version
    assert shard_tools.index(folder, workers=1).version == version
    expected = [number for number in held if number != 2]
    assert numbers(folder) == expected
    assert sorted(int(b["prompt"][0][5:]) for b in running if b["valid"][0]) == expected
    assert shard_tools.verify(folder, workers=1).faults == []


def test_old_versions_of_an_old_set_open():
    assert numbers(wl.Shards(V2 / "purged", version=1)) == [0, 2, 3, 5]
    before = wl.read(wl.Shards(V2 / "overwritten", version=2))
    assert [sample["prompt"] for sample in before] == ["old 0", "old 1", "old 3"]


def test_exclude_may_name_a_sample_whose_key_an_old_purge_erased():
    purged = "000000001"
    assert numbers(wl.Shards(V2 / "purged", exclude=[purged, "000000002"])) == [0, 3, 5]
    with pytest.raises(wl.DataError, match="keys in exclude"):
        numbers(wl.Shards(V2 / "purged", exclude=[purged, *"abcdefgh"]))


def test_old_sets_are_joined():
    shards = wl.Shards(V2 / "pictures", join=[V2 / "latents", V2 / "text", V2 / "embeddings"])
    fields = {"target": "tgt", "t5": "t5", "emb": "emb", "prompt": "column:caption;txt"}
    found = list(wl.read(shards, fields=fields))
    assert [int(one["emb"].max()) for one in found] == HELD["v2/changed/pictures"]
    assert all(one["t5"].shape[0] == len(one["prompt"]) for one in found)
    assert all(one["t5"].max() == one["emb"].max() for one in found)


@pytest.mark.parametrize("stored", [V2, V3], ids=["v2", "v3"])
def test_a_stored_detached_index_opens(stored):
    shards = wl.Shards(stored / "tars", index=stored / "detached")
    assert numbers(shards) == [0, 2, 3, 4, 5]
    assert shard_tools.verify(stored / "tars", index=stored / "detached", workers=1).faults == []


def test_an_old_split_holds_its_rows_out():
    prompts = [batch["prompt"][0] for batch in wl.Loader(V2 / "split", batch_size=1, threads=1)]
    assert sorted(prompts) == [f"edit {number}" for number in (0, 1, 2, 3, 5, 6, 7)]


def test_format_3_gives_each_variant_beside_the_samples_that_are_not_held_out():
    stored = wl.read(V3 / "pictures", fields={"picture": "tgt", "split": "column:split"})
    pictures = {one["key"]: one["picture"].pixels for one in stored if one["split"] == "train"}
    assert 4 <= len(pictures) < 8
    both = wl.Shards(V3 / "latents", join=V3 / "text")
    fields = {"target": "z", "t5": "t5", "prompt": "column:caption;txt"}
    flips = {key: set() for key in pictures}
    with wl.Loader(both, fields=fields, batch_size=1, threads=1) as loader:
        for batch in [*loader, *loader]:
            (key,), (prompt,), (flipped,) = batch["key"], batch["prompt"], batch["flipped"].tolist()
            picture = pictures[key].flip(-1) if flipped else pictures[key]
            assert batch["target"].equal(encode_pictures({"target": picture[None]})["z"])
            assert batch["t5"][0].equal(encode_prompts({"prompt": [prompt]})["t5"][0])
            flips[key].add(flipped)
    assert all(flips.values()) and {False, True} in flips.values()


@pytest.mark.slow
def test_format_3_knows_its_samples_again(tmp_path, monkeypatch):
    """By the hashes that it stores, whose arithmetic must therefore stay as it is."""
    monkeypatch.chdir(shutil.copytree(V3, tmp_path / "v3"))
    before = sorted(Path("pictures").glob("*.tar"))
    shard_tools.build("in/pairs.csv", "pictures", overwrite=True, shard_samples=4, workers=1)
    shard_tools.build("in/pairs.csv", "pictures", append=True, workers=1)
    assert sorted(Path("pictures").glob("*.tar")) == before
    assert numbers("pictures") == HELD["v3/changed/pictures"]
    assert (
        shard_tools.precompute("pictures", "latents", encode_pictures, **V3_PICTURES).encoded == 0
    )
    assert shard_tools.precompute("pictures", "text", encode_prompts, **V3_TEXT).encoded == 0
    shard_tools.remove("pictures", ["000000001", "000000003"], purge=True)
    assert numbers("latents") == numbers("text") == [0, 2, 4, 6, 8, 9, 10]
