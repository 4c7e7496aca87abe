"""Options that change at a step, in a loader, a recipe and the commands."""

import re
from collections import Counter
from itertools import islice

import pytest

import wdsloader as wl
from tests.samples import valid_keys, write_set
from tests.tools.running import call, result

SMALL = wl.Stage(3, resize=wl.Cover(16, 16), batch_size=3)


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    for name in "ab":
        write_set(folder / name, (20,), prefix=name)
    return [folder / "a", folder / "b"]


def weighted(sets, share, **options):
    data = [wl.Shards(one, weight=w) for one, w in zip(sets, (share, 1 - share), strict=True)]
    return wl.Loader(data, batch_size=2, resampled=True, **options)


def test_a_stage_begins_at_its_step_on_every_rank_and_loses_nothing(sets):
    seen = []
    for rank in range(2):
        options = {"resize": wl.Cover(32, 32), "batch_size": 1, "accumulate": 2}
        loader = wl.Loader(sets, stages=[SMALL], rank=rank, world_size=2, **options)
        length, planned, batches = len(loader), list(loader.plan()), list(loader)
        found = [(b["stage"], len(b["target"]), b["target"].shape[-1]) for b in batches]
        assert found == [(0, 1, 32)] * 6 + [(1, 3, 16)] * 6 and length == 12
        assert [b["stage"] for b in planned] == [b["stage"] for b in batches]
        assert {b["stage"] for b in loader.plan()} == {1}
        seen += valid_keys(batches)
    assert len(seen) == len(set(seen)) == 40
    assert "stage" not in next(wl.Loader(sets, batch_size=1).plan())
    assert next(wl.Loader(sets, batch_size=1, stages=[]).plan())["stage"] == 0


@pytest.mark.parametrize(
    ("name", "value"), [("stage", {"stages": []}), ("tokens", {"tokens": "target"})]
)
def test_no_field_is_hidden_by_a_key_of_the_plan(name, value, sets):
    with pytest.raises(ValueError, match=f"'{name}' is a batch key"):
        wl.Loader(sets, batch_size=1, fields={"target": "tgt", name: "txt"}, **value)


def test_only_stages_that_lie_ahead_can_change_at_a_resume(sets):
    def resumed(*stages, **options):
        loader = wl.Loader(sets, batch_size=2, stages=stages or None)
        loader.load_state_dict({"state": planned[4]["state"]}, **options)
        return [(batch["stage"], len(batch["key"])) for batch in islice(loader.plan(), 2)]

    planned = list(wl.Loader(sets, batch_size=2, stages=[SMALL, wl.Stage(5, batch_size=1)]).plan())
    assert resumed(SMALL, wl.Stage(6, batch_size=4)) == [(1, 3), (2, 4)]
    for stages in ([], [wl.Stage(3, batch_size=3)], [SMALL, wl.Stage(4, batch_size=4)]):
        with pytest.raises(ValueError, match="the stages before step 5 have changed"):
            resumed(*stages)
    assert resumed(SMALL, wl.Stage(4, batch_size=4), new_mix=True) == [(2, 4)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("mix", ["sample", "step"])
@pytest.mark.parametrize("accumulates", [(4, 1, 1, 1, 2, 1), (1, 4, 1, 2, 4, 1)])
def test_steps_are_counted_through_changes_of_accumulate(sets, accumulates, mix):
    stages = [wl.Stage(step, batch_size=1 + step // 2 % 2) for step in range(1, 18, 2)]
    found, state = [], None
    for accumulate in accumulates:
        options = {"accumulate": accumulate, "batches_per_epoch": 16, "mix": mix}
        loader = weighted(sets, 0.5, stages=stages, **options)
        for _ in range(3):
            loader.load_state_dict(state or loader.state_dict())
            *_, last = islice(loader.plan(), accumulate)
            found.append(last["stage"])
            state = {"state": last["state"]}
    assert found == [(step + 1) // 2 for step in range(18)]


@pytest.mark.slow
@pytest.mark.parametrize("has_stages", [True, False])
@pytest.mark.parametrize(("was", "now"), [(None, 5), (5, None), (5, 3), (3, 50)])
def test_steps_are_counted_through_a_change_of_batches_per_epoch(sets, was, now, has_stages):
    def stages_of(loader, count):
        for _ in range(count):
            batch = next(loader.plan())
            loader.load_state_dict({"state": batch["state"]})
            yield batch.get("stage", 0)

    stages = [wl.Stage(15, batch_size=1)]
    old = weighted(sets, 0.5, batches_per_epoch=was, stages=stages if has_stages else None)
    new, found = weighted(sets, 0.5, batches_per_epoch=now, stages=stages), [*stages_of(old, 12)]
    new.load_state_dict(old.state_dict(), new_mix=True)
    assert [*found, *stages_of(new, 6)] == [0] * 15 + [1] * 3


def test_weights_hold_from_their_step_on(sets):
    loader = weighted(sets, 0.5, stages=[wl.Stage(4, weights={"a": 0})])
    names = [name for batch in islice(loader.plan(), 30) for name in batch["dataset"]]
    assert "a" in names[:8] and set(names[8:]) == {"b"}


def test_past_weights_are_compared_by_data_set(sets):
    def staged(weights):
        return weighted(sets, 0.5, stages=[wl.Stage(1, weights=weights)])

    state = {"state": list(islice(staged({"a": 1, "b": 2}).plan(), 3))[-1]["state"]}
    staged({"b": 2, "a": 1}).load_state_dict(state)
    with pytest.raises(ValueError, match="the stages before step 3 have changed"):
        staged({"b": 1, "a": 2}).load_state_dict(state)


def test_the_scale_of_the_weights_matters_once_a_stage_has_changed_some(sets):
    def scaled(weight):
        data = [wl.Shards(one, weight=weight) for one in sets]
        stages = [wl.Stage(3, weights={"a": 3})]
        return wl.Loader(data, batch_size=2, resampled=True, stages=stages)

    planned, loader = list(islice(scaled(1).plan(), 8)), scaled(9)
    loader.load_state_dict({"state": planned[1]["state"]})
    with pytest.raises(ValueError, match=r"the weights were 0.75, 0.25 and are now 0.25, 0.75"):
        loader.load_state_dict({"state": planned[-1]["state"]})
    loader.load_state_dict({"state": planned[-1]["state"]}, new_mix=True)
    assert len(set(valid_keys([*planned, *islice(loader.plan(), 40)]))) == 40


def test_a_later_stage_that_keeps_data_sets_apart_changes_nothing_before_it(sets):
    data = [wl.Shards(sets[0], resize=wl.Cover(16, 16)), sets[1]]
    first = list(wl.Loader(data, batch_size=2, bucket=False).plan())
    stage = wl.Stage(9, resize=wl.FitPad(32, 32))
    loader = wl.Loader(data, batch_size=2, bucket=False, stages=[stage])
    loader.load_state_dict({"state": first[4]["state"]})
    rest = list(loader.plan())
    assert valid_keys(rest[:4]) == valid_keys(first[5:9])
    assert sorted(valid_keys(first[:5] + rest)) == sorted(valid_keys(first))
    assert all(len(set(batch["dataset"])) == 1 for batch in rest[4:])


def test_a_data_set_of_weight_zero_need_not_fit_a_stage(sets, caplog):
    data = [wl.Shards(sets[0], weight=1), wl.Shards(sets[1], weight=1, resize=wl.Cover(128, 128))]
    stage = wl.Stage(2, max_tokens=20, weights={"b": 0})
    loader = wl.Loader(data, max_tokens=100, resampled=True, stages=[stage])
    assert {name for b in islice(loader.plan(), 2, 30) for name in b["dataset"]} == {"a"}
    assert not caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("on_error", ["skip", "raise"])
@pytest.mark.parametrize("way", ["stages", "new_mix"])
def test_nudging_the_weights_repeats_and_skips_nothing(sets, way, on_error):
    shares, seen, state = [0.5, 0.55, 0.45, 0.52, 0.48, 0.5], [], None
    stages = [wl.Stage(3 * n, weights={"a": w, "b": 1 - w}) for n, w in enumerate(shares)]
    for count, share in enumerate(shares, 1):
        is_staged = way == "stages"
        own = {"share": 0.5, "stages": stages[:count]} if is_staged else {"share": share}
        loader = weighted(sets, on_error=on_error, **own)
        if state:
            loader.load_state_dict({"state": state}, new_mix=not is_staged)
        seen += islice(loader.plan(), 3)
        state = seen[-1]["state"]
    assert len(set(valid_keys(seen))) >= 34
    assert max(Counter(valid_keys(seen)).values()) <= 2


@pytest.mark.parametrize(
    ("stages", "words"),
    [
        ([wl.Stage(5), wl.Stage(5)], "step 5 follows step 5"),
        ([wl.Stage(5, weights={"c": 1})], "weighs 'c', but the data sets are a, b"),
        ([wl.Stage(5, weights={"a": 0, "b": 0})], "above 0"),
    ],
)
def test_stages_that_cannot_work_are_refused(sets, stages, words):
    with pytest.raises(ValueError, match=words):
        weighted(sets, 0.5, stages=stages)


@pytest.mark.slow
def test_a_recipe_with_the_new_options_works_in_the_commands(sets, tmp_path, capsys):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        f"data: [{{data: {sets[0]}, repeats: 2, batch_size: 3}}, {sets[1]}]\n"
        "resize: {type: Area, height: 64, width: 64, upscale: false}\n"
        "max_tokens: 60\npack: true\ntokens: [source, target]\nloss_unit: sample\nmix: step\n"
        "stages: [{step: 2, max_tokens: 40, resize: {type: Cover, height: 16, width: 16}}]\n"
    )
    found = result(capsys, "plan", "--config", recipe, "--ranks", 2)
    assert found["samples"] == 60 and found["stages"]["0"] == 2 and 0 < found["budget"] <= 1
    assert sum(found["loss"].values()) == pytest.approx(1)
    assert "rows x tokens" in call(capsys, "plan", "--config", recipe)[1]
    step = call(capsys, "plan", "--config", recipe, "--step", 3)[1]
    assert "2 tokens" in step and "and stage 1" in step and re.search(r"Rank 0: \d+ x \d+\n", step)
    call(capsys, "preview", "--config", recipe, "--out", tmp_path / "sheet.html")
    assert "packed into" in (tmp_path / "sheet.html").read_text()
    assert "samples" in call(capsys, "bench", "--config", recipe, "--seconds", 0.3)[1]
