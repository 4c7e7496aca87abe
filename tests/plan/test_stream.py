"""Order, mixing and coverage, at the real sizes of windows and rounds."""

from collections import Counter
from dataclasses import replace
from itertools import islice, pairwise

import numpy as np
import pytest

from tests.plan.synthetic import (
    SHAPES,
    UNUSABLE,
    datasets,
    epoch_steps,
    every_key,
    flat,
    keys,
    planner,
    take_steps,
)
from wdsloader.errors import DataError
from wdsloader.plan.inputs import PlanStage

LIMITS = [{"batch_size": 8}, {"max_tokens": 150}]


def with_own_shapes(data, shapes):
    return [replace(one, shapes=[shape]) for one, shape in zip(data, shapes, strict=True)]


def draws(plan, count, position=None):
    """The first `count` samples of all ranks."""
    found = []
    for step in plan.steps(position or plan.start(0)):
        found += keys(*flat(step.batches))
        if len(found) >= count:
            return found[:count]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("accumulate", [1, 3])
def test_without_shuffle_or_buckets_one_rank_reads_in_stored_order(limit, accumulate):
    data = datasets([5, 0, 40] * 60, [17], [30] * 70)
    plan = planner(data, accumulate=accumulate, shuffle=False, bucket=False, **limit)
    assert keys(*flat(epoch_steps(plan))) == every_key(data)


@pytest.mark.parametrize("resampled", [False, True])
def test_seed_and_epoch_change_the_order_only_when_shuffling(resampled):
    def order(epoch=0, **options):
        plan = planner(datasets([30] * 9, [7]), 3, batch_size=4, resampled=resampled, **options)
        return draws(plan, 200, plan.start(epoch))

    assert order(shuffle=False) == order(shuffle=False, seed=5) == order(1, shuffle=False)
    assert len({tuple(o) for o in (order(), order(seed=5), order(1), order(1, seed=1))}) == 4


@pytest.mark.parametrize("counts", [[200_000], [10_000] * 20, [100] * 2000])
def test_data_stored_sorted_is_mixed_from_the_first_batches(counts):
    plan = planner(datasets(counts), batch_size=32)
    place = np.array([place for _, place in draws(plan, 3200)])
    tenths = np.bincount(place // 20_000, minlength=10) / len(place)
    assert tenths.min() > 0.06
    assert min(len(set(batch // 20_000)) for batch in place.reshape(-1, 32)) >= 7


def test_part_of_a_shard_comes_from_all_over_it():
    data = datasets([50] * 400, [1000], weights=[0.9, 0.1])
    plan = planner(data, batch_size=8, resampled=True)
    quarters = {row // 250 for dataset, row in draws(plan, 2000) if dataset == 1}
    assert len(quarters) >= 3


@pytest.mark.slow
def test_any_sample_of_a_tiny_data_set_can_come_first_or_last():
    plan = planner(datasets([6]), batch_size=1, bucket=False)
    orders = np.array(draws(plan, 6 * 300)).reshape(300, 6, 2)[..., 1]
    for column in (0, -1):
        assert np.bincount(orders[:, column], minlength=6).min() > 30


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"batch_size": 16}, {"max_tokens": 60}])
@pytest.mark.parametrize(("world", "first"), [(1, [1000] * 90), (16, [700]), (4, [10])])
def test_the_mix_follows_the_weights(world, limit, first):
    data = datasets(first, [1000] * 200, [300, 5], [9], weights=[5, 3, 2, 0])
    data = with_own_shapes(data, [(1, 32, 48), (1, 48, 32), (1, 16, 96), (1, 96, 16)])
    plan = planner(data, world, resampled=True, **limit)
    counts = Counter(dataset for dataset, _ in draws(plan, 20_000))
    assert [counts[i] / 20_000 for i in range(3)] == pytest.approx([0.5, 0.3, 0.2], abs=0.01)
    assert not counts[3]


@pytest.mark.slow
def test_the_mix_of_unlike_costs_is_exact_at_the_end_of_each_round():
    data = datasets([40] * 300, [10], weights=[0.7, 0.3])
    plan = planner(
        with_own_shapes(data, [(1, 32, 32), (17, 48, 48)]), 4, resampled=True, max_tokens=200
    )
    counts, ends = Counter(), 0
    for step in take_steps(plan, 900):
        counts.update(dataset for dataset, _ in keys(*step))
        if step[-1].after.schedule is None:
            ends += 1
            assert abs(counts[1] - 0.3 * counts.total()) <= 1
    assert ends >= 3


@pytest.mark.slow
@pytest.mark.parametrize("world", [3, 16])
@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("counts", [[[50] * 20], [[37] * 150, [501], [10]]])
def test_each_nominal_pass_sees_nearly_every_sample(world, limit, counts):
    data = datasets(*counts)
    total = len(every_key(data))
    drawn = draws(planner(data, world, resampled=True, **limit), 3 * total)
    assert len(set(drawn[: total + 8 * world])) >= 0.995 * total  # It ends within a step.
    for pass_number in (1, 2):
        assert len(set(drawn[pass_number * total : (pass_number + 1) * total])) >= total - 8 * world


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("limit", [{"batch_size": 8}, {"max_tokens": 32}])
def test_short_epochs_leave_nothing_out_of_a_pass_over_data_sorted_by_size(limit, shuffle):
    (data,) = datasets([40] * 192)
    data.shape_of = lambda place, stage: np.where(place[:, None] < 5120, (1, 16, 16), (1, 32, 64))
    options = {"resampled": True, "batches_per_epoch": 100, "shuffle": shuffle}
    plan, seen, position = planner([data], **options, **limit), [], None
    while len(seen) < 7680:
        position = plan.start(position.epoch + 1, position) if position else plan.start(0)
        seen += keys(*flat(epoch_steps(plan, position)))
    assert sorted(seen[:7680]) == every_key([data])


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"batch_size": 1}, {"max_tokens": 20, "form": "packed"}])
@pytest.mark.parametrize("world", [2, 128])
def test_under_step_mixing_weights_are_shares_of_the_steps(limit, world):
    data = with_own_shapes(datasets([100], [50], weights=[1, 2]), SHAPES[::5])
    plan = planner(data, world, resampled=True, mix="step", apart=True, **limit)
    sets = [batch.dataset[0] for batch in islice(plan.batches(plan.start(0)), 300)]
    assert all(abs(sum(sets[:count]) - count * 2 / 3) < 1 for count in range(301))


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"batch_size": 2}, {"max_tokens": 60}])
def test_under_step_mixing_passes_overlap_by_one_step_at_most(limit):
    data = datasets([100] * 3, [130], weights=[1, 2])
    plan = planner(data, 8, resampled=True, mix="step", apart=True, **limit)
    for number in range(2):
        steps = [step for step in take_steps(plan, 200) if step[0].dataset[0] == number]
        passes = [np.concatenate([batch.pass_number for batch in step]) for step in steps]
        assert passes[-1].max() > 2
        assert all(one.max() <= later.min() for one, later in pairwise(passes))


def test_under_step_mixing_a_pixel_of_each_data_set_weighs_the_same():
    data = with_own_shapes(datasets([120], [30], weights=[19, 1]), [(1, 8, 8), (1, 40, 40)])
    plan = planner(data, 8, batch_size=2, resampled=True, mix="step", apart=True)
    batches = list(islice(plan.batches(plan.start(0)), 600))
    small, large = (np.mean([b.loss_weight for b in batches if b.dataset[0] == n]) for n in (0, 1))
    assert small == pytest.approx(large, rel=0.03)
    assert np.mean([b.loss_weight * b.size.prod(1).sum() for b in batches]) == pytest.approx(
        1, 0.05
    )


@pytest.mark.slow
def test_a_rare_data_set_gets_its_share_though_the_weights_change_every_few_steps():
    stages = tuple(PlanStage(n * 5, {}, {"set1": 0.002 + n % 2 * 1e-4}, "") for n in range(1, 120))
    data = datasets([50] * 4, [50], weights=[1, 0.002], shapes=SHAPES[:1])
    plan = planner(data, 4, batch_size=8, resampled=True, stages=stages)
    runs = islice(plan.runs(plan.start(0)), 240)
    drawn = np.concatenate([run.batches.contents().dataset for run in runs])
    assert drawn.mean() == pytest.approx(0.002, rel=0.35)


def test_a_stream_ends_its_rounds_with_the_usable_samples_of_a_pass():
    data = datasets([50] * 20, shapes=(*SHAPES[:2], UNUSABLE))
    plan = planner(data, 2, batch_size=4, resampled=True)
    passes = [np.concatenate([b.pass_number for b in step]) for step in take_steps(plan, 300)]
    assert all(one.max() <= later.min() for one, later in pairwise(passes))
    assert data[0].passed_over


def test_a_stream_with_no_usable_sample_is_refused():
    plan = planner(datasets([9, 9], shapes=[UNUSABLE]), batch_size=2, resampled=True)
    with pytest.raises(DataError, match=r"'set0'.*refuses \d+ samples in a row"):
        take_steps(plan, 1)


@pytest.mark.slow
@pytest.mark.parametrize("limit", LIMITS)
def test_a_data_set_smaller_than_a_batch_fills_it_evenly(limit):
    plan = planner(datasets([3], shapes=[(1, 32, 32)]), 2, resampled=True, **limit)
    batches = flat(take_steps(plan, 60))
    assert all(batch.valid.all() for batch in batches)
    assert np.mean([len(batch.row) for batch in batches]) >= (8 if "batch_size" in limit else 32)
    counts = Counter(keys(*batches))
    assert len(counts) == 3
    assert max(counts.values()) <= 1.02 * min(counts.values())


def test_an_endless_stream_has_no_length_and_no_end():
    plan = planner(datasets([9]), batch_size=2, resampled=True)
    with pytest.raises(TypeError, match="batches_per_epoch"):
        plan.epoch_length(0)
    assert not any(batch.ends_epoch for batch in islice(plan.batches(plan.start(0)), 50))
    assert {shape[0] for shape in plan.shapes(0)} == {2}
