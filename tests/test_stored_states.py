"""States that earlier releases saved, each with the samples that remain of its passes.

`remaining` is what that release went on to deliver, by data set and pass.
"""

import json
from collections import Counter, defaultdict
from itertools import islice

import pytest

import wdsloader as wl
from tests.paths import ROOT
from tests.samples import valid_keys
from wdsloader.loader import inspect_plan

FORMATS = ROOT / "tests/data/formats"
# Unlike pairs and held-out rows, which not every release delivers.
UNSURE = {"p07", "c03", "c05", "h00", "h05", "h07", "h10", "h15"}
STREAM_BATCHES = 240  # of all ranks: enough to finish three passes over each data set


def stored(name):
    return [
        pytest.param(file.parent, run, id=f"{file.parts[-3]}-{run.get('name', 'workers')}")
        for file in sorted(FORMATS.glob(f"*/resumed/{name}"))
        for run in json.loads(file.read_text())
    ]


def open_loader(folder, config, tmp_path, **options):
    sets = [one | {"data": str(folder / one["data"])} for one in config["data"]]
    for one in sets:
        if "join" in one:
            one["join"] = [str(folder / name) for name in one["join"]]
    (tmp_path / "recipe.yaml").write_text(json.dumps(config | {"data": sets}))
    return wl.Loader.from_config(tmp_path / "recipe.yaml", **options)


def to_end_of_pass(loader, config):
    while True:
        for rows in loader.plan():
            yield rows
        if not config.get("resampled"):
            return
        loader.load_state_dict({"state": rows["state"]})


def planned_by_pass(folder, run, tmp_path, world_size):
    found = defaultdict(Counter)
    for rank in range(world_size):
        loader = open_loader(folder, run["config"], tmp_path, rank=rank, world_size=world_size)
        loader.load_state_dict({"state": run["state"]})
        planner, _, position = inspect_plan(loader)
        batches = islice(planner.batches(position), STREAM_BATCHES // world_size)
        for rows, batch in zip(to_end_of_pass(loader, run["config"]), batches, strict=False):
            columns = rows["dataset"], batch.pass_number.tolist(), rows["key"], rows["valid"]
            for name, number, key, valid in zip(*columns, strict=True):
                if valid:
                    found[name, str(number)][key] += 1
    return found


@pytest.mark.parametrize(("folder", "run"), stored("states.json"))
def test_the_rest_of_each_pass_arrives_once(folder, run, tmp_path):
    found = planned_by_pass(folder, run, tmp_path, run["world_size"])
    for name, passes in run["remaining"].items():
        for number, keys in passes.items():
            sure = [key for key in found[name, number].elements() if key not in UNSURE]
            assert sorted(sure) == [key for key in keys.split() if key not in UNSURE]


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "run"), stored("workers.json"))
def test_workers_go_on_from_their_states(folder, run, tmp_path):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    loader = open_loader(folder, run["config"], tmp_path)
    wrapped = stateful.StatefulDataLoader(loader, batch_size=None, num_workers=run["num_workers"])
    wrapped.load_state_dict(run["state"])
    found = [key for key in valid_keys(wrapped) if key not in UNSURE]
    assert sorted(found) == [key for key in run["remaining"].split() if key not in UNSURE]
