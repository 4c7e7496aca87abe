"""What users stored with earlier releases. Add a folder for a new version; never change one."""

import json
from itertools import islice

import numpy as np
import pytest

import shard_tools
import wdsloader as wl
from tests.paths import ROOT
from tests.samples import valid_keys
from wdsloader.loader import inspect_plan

FORMATS = ROOT / "tests/data/formats"
VERSIONS = sorted(FORMATS.iterdir())
RUNS = [
    pytest.param(file.parent, run, id=f"{file.parent.name}-{number}")
    for file in sorted(FORMATS.glob("*/runs.json"))
    for number, run in enumerate(json.loads(file.read_text()))
]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_shards_open_whole_and_are_not_indexed_again(folder, private_cache, caplog):
    assert shard_tools.verify(folder / "shards", decode=True, workers=1).faults == []
    fields = {"target": "tgt", "prompt": "txt", "score": "column:score"}
    found = {s["prompt"]: s["score"] for s in wl.read(folder / "shards", fields=fields)}
    assert found == {f"edit {number}": number / 4 for number in range(14)}
    assert len(wl.Loader(folder / "shards/data.txt", batch_size=1)) == 14
    assert not caplog.records and not list(private_cache.rglob("*.parquet"))


@pytest.mark.mostly_slow
@pytest.mark.parametrize(("folder", "run"), RUNS)
def test_a_config_and_a_state_give_the_rest_of_their_pass(folder, run):
    """`batches` are what one rank went on to get, through the end of the pass."""
    options = run["options"] | {"rank": 0, "world_size": 1}
    loader = wl.Loader.from_config(folder / "recipe.yaml", **options)
    loader.load_state_dict({"state": run["state"]})
    planner, catalog, position = inspect_plan(loader)
    planned = list(islice(planner.batches(position), 20))
    places = np.concatenate([b.place[b.valid & (b.pass_number == 0)] for b in planned])
    rest = sorted(catalog.datasets[0].gather(catalog.storage, places).key)
    stored = valid_keys(run["batches"])
    if "rank" in run["options"]:
        assert stored[0] in rest and len(set(rest)) == len(rest) < 8
    else:
        assert rest == sorted(stored[: len(rest)]) and len(rest) >= 5
