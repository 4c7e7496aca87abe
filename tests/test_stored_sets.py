"""Sets that were stored after changes of every kind. Add new ones beside them; never change one."""

import json
import shutil

import pytest

import shard_tools
import wdsloader as wl
from tests.paths import ROOT

FORMATS = ROOT / "tests/data/formats"
V2 = FORMATS / "v2/changed"
# The numbers in the prompts of each set. A sample's score is a quarter of its number.
HELD = {
    "v2/changed/purged": [0, 2, 3, 5],
    "v2/changed/split": [0, 1, 2, 3, 4, 5, 6, 7],
    "v2/changed/overwritten": [2, 3, 4, 5, 6],
    "v2/changed/pictures": [0, 1, 2, 3, 4, 6, 7],
    "v2/changed/latents": [0, 1, 2, 3, 4, 6, 7],
    "v2/changed/text": [0, 1, 2, 3, 4, 6, 7],
}


def numbers(data):
    found = list(wl.read(data, fields={"prompt": "txt", "score": "column:score"}))
    assert all(int(one["prompt"].split()[-1]) == 4 * one["score"] for one in found)
    return sorted(int(4 * one["score"]) for one in found)


@pytest.fixture
def v2(tmp_path):
    return shutil.copytree(V2, tmp_path / "v2")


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
    assert numbers(wl.Shards(V2 / "purged", version=1)) == [0, 2, 3, 4, 5]
    before = wl.read(wl.Shards(V2 / "overwritten", version=2))
    assert [sample["prompt"] for sample in before] == ["old 0", "old 1", "old 3"]


def test_old_sets_are_joined():
    shards = wl.Shards(V2 / "pictures", join=[V2 / "latents", V2 / "text", V2 / "embeddings"])
    fields = {"target": "tgt", "t5": "t5", "emb": "emb", "prompt": "column:caption;txt"}
    found = list(wl.read(shards, fields=fields))
    assert [int(one["emb"].max()) for one in found] == HELD["v2/changed/pictures"]
    assert all(one["t5"].shape[0] == len(one["prompt"]) for one in found)
    assert all(one["t5"].max() == one["emb"].max() for one in found)


def test_an_old_detached_index_opens():
    shards = wl.Shards(V2 / "tars", index=V2 / "detached")
    assert numbers(shards) == [0, 2, 3, 4, 5]
    assert shard_tools.verify(V2 / "tars", index=V2 / "detached", workers=1).faults == []


def test_an_old_split_holds_its_rows_out():
    prompts = [batch["prompt"][0] for batch in wl.Loader(V2 / "split", batch_size=1, threads=1)]
    assert sorted(prompts) == [f"edit {number}" for number in (0, 1, 2, 3, 5, 6, 7)]
