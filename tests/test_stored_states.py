"""States of each format, each with the samples that remain of its passes.

`remaining` is what the release that saved one went on to deliver, by data set and pass. Add a
folder for a new format, and never change one.
"""

import json
from collections import Counter, defaultdict

import numpy as np
import pytest

import wdsloader as wl
from tests.paths import ROOT
from tests.samples import valid_keys
from wdsloader.loader import inspect_plan

FORMATS = ROOT / "tests/data/formats"
UNFIT = {"p07", "c05"}  # pairs that differ too much to load without `fit` or `sync`
HELD_OUT = {"h00", "h05", "h07", "h10", "h15"}
APPENDED = {f"g{number}" for number in range(24, 30)}
NULL_FLAGS = {f"p{number:02d}" for number in range(0, 44, 3)}  # `!=` did not keep these
STREAM_SAMPLES = 600  # enough to finish three passes over each data set


def stored(name, quick_one_in=1):
    return [
        pytest.param(
            file.parent,
            run,
            id=f"{file.parts[-3]}-{run.get('name', 'workers')}",
            marks=[pytest.mark.slow] if number % quick_one_in else [],
        )
        for file in sorted(FORMATS.glob(f"*/resumed/{name}"))
        for number, run in enumerate(json.loads(file.read_text()))
    ]


def open_loader(folder, config, tmp_path, **options):
    sets = [one | {"data": str(folder / one["data"])} for one in config["data"]]
    for one in sets:
        if "join" in one:
            one["join"] = [str(folder / name) for name in one["join"]]
    (tmp_path / "recipe.yaml").write_text(json.dumps(config | {"data": sets}))
    return wl.Loader.from_config(tmp_path / "recipe.yaml", **options)


def planned_by_pass(folder, run, tmp_path, world_size):
    """The keys that all ranks go on to get, by data set and pass."""
    loader = open_loader(folder, run["config"], tmp_path, rank=0, world_size=world_size)
    loader.load_state_dict({"state": run["state"]})
    planner, catalog, position = inspect_plan(loader)
    # The state that it becomes must say the same.
    position = planner.decode(planner.encode(position))
    keys = [one.gather(catalog.storage, one.table.places()).key for one in catalog.datasets]
    found, count = defaultdict(Counter), 0
    for step in planner.steps(position):
        first_turn = position.micro if count == 0 else 0
        turns = slice(first_turn - planner.cluster.accumulate, None)
        for batch in (batch for own in step.batches for batch in own[turns]):
            counts = batch.valid & (batch.tokens > 0)
            for number, own, place in np.array([batch.dataset, batch.pass_number, batch.place]).T[
                counts
            ]:
                found[planner.sets[number].name, str(own)][keys[number][place]] += 1
            count += len(batch.valid)
        if count >= STREAM_SAMPLES if planner.options.resampled else batch.ends_epoch:
            return found


def check_remaining(folder, run, found):
    for name, passes in run["remaining"].items():
        for turn, (number, keys) in enumerate(passes.items()):
            expected = set(keys.split()) - HELD_OUT
            if run["name"] == "a filter on nulls":
                expected |= NULL_FLAGS
            # A pass that has not begun takes the appended samples in.
            unsure = UNFIT | APPENDED if turn else UNFIT
            assert set(found[name, number]) - unsure == expected - unsure
            assert set(found[name, number].values()) <= {1}
    if not run["config"].get("resampled"):
        passes = {(name, number) for name, own in run["remaining"].items() for number in own}
        assert {key for key, counts in found.items() if counts} == passes


@pytest.mark.parametrize(("folder", "run"), stored("states.json", quick_one_in=15))
def test_the_rest_of_each_pass_arrives_once_on_any_number_of_ranks(folder, run, tmp_path):
    for world_size in {1, run["world_size"], 5}:
        check_remaining(folder, run, planned_by_pass(folder, run, tmp_path, world_size))


def named(name):
    folder = FORMATS / "v2/resumed"
    runs = json.loads((folder / "states.json").read_text())
    return folder, next(run for run in runs if run["name"] == name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("a token budget", {"max_tokens": 200, "seed": 9}, "max_tokens was 80 and is now 200"),
        ("changes of cluster", {"batch_size": 5, "bucket": False}, "batch_size was 2 and is now 5"),
        (
            "changed weights",
            {"data": [{"data": "pictures", "weight": 3}, {"data": "clips", "weight": 1}]},
            "the weights were 0.5, 0.5 and are now 0.75, 0.25",
        ),
    ],
)
def test_an_old_state_takes_other_batching_and_weights(name, changes, words, tmp_path):
    folder, run = named(name)
    run["config"] |= changes
    with pytest.raises(ValueError, match=words):
        planned_by_pass(folder, run, tmp_path, 1)
    run["config"]["new_mix"] = True
    check_remaining(folder, run, planned_by_pass(folder, run, tmp_path, 1))


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "changes",
    [
        {"frames": {"count": 5}},
        {"data": [{"data": "pictures"}]},
        {"data": [{"data": "clips"}, {"data": "pictures"}]},
        {"data": [{"data": "pictures", "where": [["score", ">", 0.5]]}, {"data": "clips"}]},
    ],
)
def test_an_old_state_that_cannot_be_replayed_is_refused(changes, tmp_path):
    folder, run = named("clips and pictures")
    run["config"] |= changes | {"new_mix": True}
    with pytest.raises(ValueError, match="Load it once with those"):
        planned_by_pass(folder, run, tmp_path, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "run"), stored("workers.json"))
def test_workers_go_on_from_their_states(folder, run, tmp_path):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    loader = open_loader(folder, run["config"], tmp_path)
    wrapped = stateful.StatefulDataLoader(loader, batch_size=None, num_workers=run["num_workers"])
    wrapped.load_state_dict(run["state"])
    found = valid_keys(wrapped)
    assert sorted(found) == [key for key in run["remaining"].split() if key not in UNFIT]
