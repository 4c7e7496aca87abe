"""Buckets, balance, locality, loss weights and the work that planning does."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, islice

import numpy as np
import pytest

from tests.plan.synthetic import (
    SHAPES,
    UNUSABLE,
    datasets,
    epoch_steps,
    flat,
    keys,
    planner,
    take_steps,
    whole,
)
from wdsloader.errors import DataError
from wdsloader.plan.summary import summarise

LIMITS = [{"batch_size": 4}, {"max_tokens": 120}]


@pytest.mark.slow
@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize(("world", "per_node", "accumulate"), [(32, 8, 1), (10, 4, 1), (8, 2, 4)])
def test_steps_are_balanced_unpadded_and_read_at_home(limit, world, per_node, accumulate):
    plan = planner(datasets([250] * 300), world, accumulate, per_node, **limit)
    summary = summarise(plan)
    assert summary.samples == 75_000
    assert summary.padding < 0.01
    assert summary.idle < 0.03
    assert summary.home > 0.9


def test_the_rest_of_a_round_is_balanced_and_local_on_another_cluster():
    data = datasets([250] * 300)
    before, after = planner(data, 32, batch_size=4), planner(data, 14, per_node=7, batch_size=4)
    position = after.decode(before.encode(take_steps(before, 3)[-1][-1].after))
    summary = summarise(after, after.rest_of_epoch(position))
    assert summary.samples == 75_000 - 3 * 32 * 4
    assert summary.idle < 0.03
    assert summary.home > 0.9


def test_a_small_data_set_on_many_nodes_is_still_bucketed():
    assert summarise(planner(datasets([50] * 20), 16, per_node=1, batch_size=4)).padding < 0.03


@pytest.mark.parametrize("options", [{"bucket": False}, {"bucket": True}])
def test_the_summary_agrees_with_the_batches(options):
    plan = planner(datasets([31] * 5, [48]), 4, 2, per_node=2, batch_size=3, **options)
    summary = summarise(plan)
    steps = list(islice(plan.steps(plan.start(0)), plan.epoch_length(0) // 2))
    batches = [batch for step in steps for batch in flat(step.batches)]
    content = sum(b.size[b.valid].prod(axis=1).sum() for b in batches)
    padded = sum(b.valid.sum() * np.prod(b.shape) for b in batches)
    work = np.array([step.cost.sum(axis=1) for step in steps])
    assert (summary.steps, summary.samples, summary.fillers) == (9, 203, 13)
    assert summary.mix == {"set0": 155 / 203, "set1": 48 / 203}
    assert list(plan.shapes(0)) == sorted(summary.shapes)
    assert summary.padding == pytest.approx(1 - content / padded)
    assert summary.idle == pytest.approx(1 - work.mean() / work.max(axis=1).mean())
    assert summarise(plan, steps=2).samples == 48


@pytest.mark.parametrize("options", [*LIMITS, {"batch_size": 5, "one_template": True}])
def test_loss_weights_give_every_pixel_one_weight_and_a_mean_step_the_weight_one(options):
    steps = epoch_steps(planner(datasets([41] * 7), 3, 2, **options))
    (weight,) = {batch.loss_weight for batch in flat(steps)}
    pixels = sum(batch.size[batch.valid].prod(axis=1).sum() for batch in flat(steps))
    assert weight * pixels / 3 == pytest.approx(len(steps))


@pytest.mark.parametrize("world", [1, 64])
def test_leftovers_keep_their_own_template_and_get_few_fillers(world):
    templates = [(frames, 16 * n, 16 * (12 - n)) for n in range(1, 12) for frames in (1, 5)]
    data = datasets([500] * 40, shapes=templates)
    plan = planner(data, world, batch_size=16, one_template=True)
    batches = flat(epoch_steps(plan))
    assert all((batch.size[:, 1:] == batch.shape[1:]).all() for batch in batches)
    assert all((batch.size == data[0].shape_of(batch.place)).all() for batch in batches)
    assert sum(not batch.valid.all() for batch in batches if batch.valid.any()) <= 11


def test_in_a_small_set_other_samples_meet_in_each_epoch():
    rng = np.random.default_rng(0)
    widths = np.rint(40 * np.exp(rng.normal(0, 0.2, 999))).astype(int)
    frames = np.where(rng.random(999) < 0.3, 1, np.minimum(rng.integers(2, 30, 999) * 4 + 1, 81))
    shapes = np.column_stack([frames, 1600 // widths * 16, widths * 16])
    plan = planner(datasets([200], shapes=shapes), batch_size=4)
    pairs = [
        {
            pair
            for b in flat(epoch_steps(plan, plan.start(n)))
            for pair in combinations(sorted(b.place), 2)
        }
        for n in range(6)
    ]
    assert np.mean([len(pairs[n] & pairs[n + 1]) / len(pairs[n]) for n in range(5)]) < 0.7


def test_samples_of_all_different_sizes_are_batched_with_their_neighbours():
    sides = np.random.default_rng(0).integers(200, 1200, (100_000, 2))
    shapes = np.column_stack([np.ones(len(sides), int), sides])
    summary = summarise(planner(datasets([1000] * 50, shapes=shapes), 16, batch_size=8))
    assert summary.padding < 0.05
    assert summary.idle < 0.03


def test_under_max_tokens_only_nearly_equal_leftovers_share_a_batch():
    shapes = [(1, 500 + i, 700 + j) for i in range(20) for j in range(20)] + [(1, 90, 90)]
    summary = summarise(planner(datasets([300], shapes=shapes), max_tokens=15_000))
    assert summary.steps < 45
    assert summary.padding < 1 / 16


def test_an_epoch_plans_refused_samples_in_a_shape_that_pads_nothing():
    plan = planner(datasets([15], shapes=[(1, 32, 48), UNUSABLE]), batch_size=4, one_template=True)
    batches = flat(epoch_steps(plan))
    assert {batch.shape for batch in batches} == {(1, 32, 48)}
    assert len(keys(*batches)) == 15


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_tokens": 19}, r"\(17, 32, 32\), which is 20 tokens, over max_tokens=19"),
        ({"batch_size": 2, "form": (9, 48, 48)}, r"\(17, 32, 32\).*pad_to=\(9, 48, 48\)"),
        ({"max_tokens": 44, "form": (17, 48, 48)}, "45 tokens when padded"),
    ],
)
def test_a_sample_that_fits_no_batch_is_named(options, words):
    plan = planner(datasets([20, 20]), **options)
    with pytest.raises(DataError, match=words) as caught:
        next(plan.batches(plan.start(0)))
    place = int(re.findall(r"set0: sample (\d+)", str(caught.value))[0])
    (size,) = plan.sets[0].shape_of([place]).tolist()
    assert str(tuple(size)) in str(caught.value)


@pytest.mark.parametrize("filter", ["", "100/0"])
def test_only_the_round_in_hand_is_measured(filter):
    (data,) = datasets([100] * 20_000, filter=filter)
    plan = planner([data], 16, batch_size=4)
    late = plan.decode(plan.encode(plan.start(10**9)))
    assert plan.epoch_length(10**9) == -(-len(data.places()) // 64)
    assert not data.measured
    next(plan.batches(late))
    assert sum(data.measured) <= 2 * 8192 + 100


def test_the_next_epoch_is_planned_only_when_asked_for():
    (data,) = datasets([10], shapes=SHAPES)
    plan = planner([data], batch_size=5)
    assert [b.ends_epoch for b in islice(plan.batches(plan.start(0)), 2)] == [False, True]
    assert data.measured == [10]


def test_threads_and_pickled_copies_get_the_same_batches():
    plan = planner(datasets([30] * 9), 2, max_tokens=100)

    def run(one, epoch):
        batches = islice(one.batches(one.start(epoch)), 150)
        return [(whole(batch), one.encode(batch.after)) for batch in batches]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, [plan] * 4, range(4)))
    assert together == [run(pickle.loads(pickle.dumps(plan)), epoch) for epoch in range(4)]


def test_three_samples_on_eight_ranks():
    (step,) = epoch_steps(planner(datasets([0, 3, 0]), 8, batch_size=2))
    assert [len(batch.row) for batch in step] == [2] * 8
    assert sorted(keys(*step)) == [(0, 0), (0, 1), (0, 2)]
