"""The plan's guarantees, on seeded random set-ups in which everything changes at random resumes."""

import random
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from tests.plan.synthetic import (
    SHAPES,
    UNUSABLE,
    MadeUp,
    epoch_steps,
    every_key,
    flat,
    keys,
    planner,
    take_steps,
    whole,
)
from wdsloader.plan import planner as planner_module
from wdsloader.plan import queue, quotas, round, windows
from wdsloader.plan.costs import constant_rows, tokens
from wdsloader.plan.inputs import PlanStage
from wdsloader.plan.progress import Progress
from wdsloader.plan.spans import Spans

CASES = [*range(2), *(pytest.param(case, marks=pytest.mark.slow) for case in range(2, 22))]


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    """Small data then crosses as many ends of rounds as large data does, and `done` moves."""
    monkeypatch.setattr(windows, "SMALLEST_WINDOW", 24)
    monkeypatch.setattr(quotas, "_AMPLE_STEPS", 3)
    monkeypatch.setattr(quotas, "_FEWEST_STEPS", 3)
    monkeypatch.setattr(quotas, "_PIECES_PER_WINDOW", 2)
    monkeypatch.setattr(queue, "_FEWEST_DONE", 1)
    monkeypatch.setattr(round, "_FEWEST_STEPS_TO_ESTIMATE", 2)


def random_cluster(rng):
    world = rng.choice([1, 1, 2, 3, 4, 5, 8])
    return {"world": world, "accumulate": rng.choice([1, 1, 2, 3]), "per_node": rng.randint(1, 4)}


def random_sets(rng, count):
    largest = rng.choice([1, 3, 12, 12, 40])
    return [
        MadeUp(f"set{n}", [rng.randint(1, largest), *rng.choices(range(largest + 1), k=shards)])
        for n, shards in enumerate(rng.choices([0, 2, 9, 20], k=count))
    ]


def random_run(rng, sets, resampled, may_stage=True):
    """Random options, and the data sets with random options of their own."""
    size, budget = {"batch_size": rng.choice([1, 2, 5])}, {"max_tokens": rng.choice([50, 100])}
    forms = [size, size, budget, size | budget, size | {"one_template": True}]
    forms += [budget | {"form": "packed"}, size | budget | {"form": "packed"}]
    forms += [size | {"form": "one_shape"}, budget | {"form": (17, 48, 48)}]
    options = dict(rng.choice(forms))
    has_text = options.get("form") != "packed" and rng.random() < 0.3
    options |= {
        "tokens": ("target", "text") if has_text else (),
        "has_own_shapes": has_text,
        "bucket": "one_template" in options or rng.random() < 0.8,
        "shuffle": rng.random() < 0.8,
        "mix": rng.choice(["sample", "sample", "step"]),
        "seed": rng.randrange(3),
        "resampled": resampled,
        "batches_per_epoch": rng.choice([None, 4, 11]) if resampled else None,
    }
    weighs = resampled and rng.random() < 0.6
    alike = {"has_text": has_text, "words": {}, "shapes": rng.choice([SHAPES, SHAPES, SHAPES[-1:]])}
    data = [replace(one, weight=rng.uniform(0.3, 1) if weighs else None, **alike) for one in sets]
    if rng.random() < 0.3:
        data[0] = replace(data[0], options={"batch_size": 3}, words={"batch_size": "3"})
    options["apart"] = options["mix"] == "step" or bool(data[0].options)
    if may_stage and rng.random() < 0.5:
        stages = []
        for step in sorted(rng.sample(range(20), 3)):
            limit = {"batch_size": rng.randint(1, 4)} if "batch_size" in options else {}
            weights = {one.name: rng.uniform(0.3, 1) for one in data} if weighs else {}
            stages.append(PlanStage(step, limit or {"max_tokens": 60}, weights, str(limit)))
        options["stages"] = tuple(stages)
    return data, options


def random_case(case, resampled):
    rng = random.Random(case)
    sets = random_sets(rng, rng.randint(1, 3))
    sets[0] = replace(sets[0], filter=rng.choice(["", "2/0"]), words={})
    sets[-1] = replace(sets[-1], repeats=rng.choice([1, 1, 3]), words={})
    return rng, *random_run(rng, sets, resampled)


def check_step(plan, step, number):
    """What holds for the batches of any step. `number` counts over the whole run."""
    given = plan.options
    stage = sum(one.step <= number for one in given.stages)
    assert {batch.stage for batch in step} == {stage}
    assert any(batch.valid.any() for batch in step)
    if given.mix == "step":
        assert len({n for batch in step for n in batch.dataset.tolist()}) == 1
    for batch in step:
        options, rows = plan.mixture_at(number).options_of(batch.dataset[0]), len(batch.row)
        assert 1 <= rows == (constant_rows(options) or rows) <= (options.batch_size or rows)
        assert not given.apart or len(set(batch.dataset.tolist())) == 1
        for dataset, place, size in zip(batch.dataset, batch.place, batch.size, strict=True):
            assert (size == plan.sets[dataset].shape_of([place], stage)).all()
        assert batch.shape == (options.pad_to or tuple(batch.size.max(axis=0)))
        text = batch.place % 3 * given.has_own_shapes
        if options.pack:
            assert batch.tokens.sum() <= options.max_tokens
        elif options.max_tokens:
            assert rows * (tokens(batch.shape, options) + text.max()) <= options.max_tokens
        if options.one_shape:
            assert (batch.size == batch.shape).all() and len(set(text.tolist())) == 1
        if options.one_template:
            assert (batch.size[:, 1:] == batch.shape[1:]).all()
        elif options.resampled:
            assert batch.valid.all()


@pytest.mark.mostly_slow
@pytest.mark.parametrize("case", CASES)
def test_epochs_have_each_sample_once_in_as_many_batches_as_promised(case):
    rng, data, options = random_case(case, resampled=False)
    cluster = random_cluster(rng)
    plan, fresh = (planner(data, **cluster, **options) for _ in range(2))
    position = plan.start(0)
    for epoch in range(2):
        assert position == fresh.start(epoch)
        steps = epoch_steps(plan, position)
        for number, step in enumerate(steps, position.step):
            check_step(plan, step, number)
        expected = {key: data[key[0]].repeats for key in every_key(data)}
        assert Counter(keys(*flat(steps))) == expected
        assert len(steps) * cluster["accumulate"] == fresh.epoch_length(epoch)
        middle = rng.randrange(len(steps))
        if middle + 1 < len(steps):
            left = fresh.batches_left(steps[middle][-1].after)
            assert left == (len(steps) - middle - 1) * cluster["accumulate"]
        if not (options.get("one_template") or options.get("stages")):
            with_fillers = len(data) if options["apart"] else 1
            assert all(batch.valid.all() for batch in flat(steps[:-with_fillers]))
        position = steps[-1][-1].after


@pytest.mark.parametrize("case", CASES)
def test_with_nothing_changed_a_rank_resumes_its_own_batches(case):
    rng, data, options = random_case(case, resampled=case % 3 > 0)
    cluster = random_cluster(rng)
    cluster["rank"] = rng.randrange(cluster["world"])
    plan = planner(data, **cluster, **options)
    run = list(islice(plan.batches(plan.start(0)), 30))
    steps = islice(plan.steps(plan.start(0)), 30 // cluster["accumulate"])
    assert [whole(b) for step in steps for b in step.batches[cluster["rank"]]] == [*map(whole, run)]
    for at in rng.sample(range(25), 3):
        resumed = planner(data, **cluster | {"per_node": rng.randint(1, 4)}, **options)
        rest = list(islice(resumed.batches(resumed.decode(plan.encode(run[at].after))), 29 - at))
        assert [*map(whole, rest)] == [*map(whole, run[at + 1 :])]
        assert resumed.encode(rest[-1].after) == plan.encode(run[-1].after)
    for batch in run:
        if batch.ends_epoch:
            assert batch.after == planner(data, **cluster, **options).start(batch.after.epoch)


@pytest.mark.parametrize("case", CASES)
def test_steps_keep_their_samples_when_ranks_are_traded_for_accumulation(case):
    rng, data, options = random_case(case, resampled=case % 3 > 0)
    options["batches_per_epoch"] = None
    before = planner(data, world=4, per_node=rng.randint(1, 4), **options)
    world = rng.choice([1, 2])
    after = planner(data, world, 4 // world, per_node=rng.randint(1, 2), **options)
    run, at = take_steps(before, 24), rng.randrange(10)
    rest = take_steps(after, 23 - at, after.decode(before.encode(run[at][-1].after)))
    assert [sorted(keys(*step)) for step in rest] == [sorted(keys(*s)) for s in run[at + 1 :]]


@pytest.mark.parametrize("case", CASES)
def test_a_stage_added_at_a_resume_is_as_if_it_had_always_been_there(case):
    rng, data, options = random_case(case, resampled=case % 3 > 0)
    cluster, at = random_cluster(rng), rng.randint(1, 20)
    stage = PlanStage(at + rng.choice([0, 3]), {"batch_size": 2}, {}, "")
    without, staged = (planner(data, **cluster, **options | {"stages": s}) for s in ((), (stage,)))
    first = take_steps(without, at)
    rest = take_steps(staged, 8, staged.decode(without.encode(first[-1][-1].after)))
    assert [(keys(b), b.stage, b.loss_weight) for b in flat(first + rest)] == [
        (keys(b), b.stage, b.loss_weight) for b in flat(take_steps(staged, at + 8))
    ]


class ChangingRun:
    """A run in which the data, the options and the cluster change at every resume."""

    def __init__(self, case, resampled):
        self.rng = rng = random.Random(case)
        self.resampled, self.sets = resampled, random_sets(rng, rng.choice([1, 2, 4, 13]))
        self.first_rows = {one.name: int(one.rows.sum()) for one in self.sets}
        self.delivered = defaultdict(Counter)  # by data set and pass
        self.state, self.epoch = None, 0

    def change(self):
        rng, listed = self.rng, []
        for number, one in enumerate(self.sets):
            changes = {"words": {}}
            if rng.random() < 0.5:
                changes["filter"] = rng.choice(["", "", "2/0", "2/1", "5/0"])
            if rng.random() < 0.2 and one.rows.sum() > 1:
                changes["removed"] = one.removed | {rng.randrange(1, one.rows.sum())}
            if rng.random() < 0.2:
                changes["rows"] = np.append(one.rows, rng.randint(1, 9))
            self.sets[number] = replace(one, **changes)
            if rng.random() < 0.7:
                listed.append(self.sets[number])
        return rng.sample(listed, len(listed)) or self.sets[:1]

    def resume(self, sets, turns):
        """Every rank takes so many batches, or those that a finite epoch has left."""
        data, options = random_run(self.rng, sets, self.resampled)
        plan = planner(data, **random_cluster(self.rng), **options)
        at = plan.decode(self.state, new_mix=True) if self.state else plan.start(0)
        for step in plan.steps(at):
            check_step(plan, flat(step.batches), at.step)
            for batches in zip(*step.batches, strict=True):
                if not turns or (at.epoch and not self.resampled):
                    self.state, self.epoch = plan.encode(at), at.epoch
                    return
                after = batches[0].after
                if (after.step, after.micro) > (at.step, at.micro):
                    assert {batch.after == after for batch in batches} == {True}
                    self._count(data, batches)
                    at, turns = after, turns - 1

    def _count(self, data, batches):
        for batch in batches:
            for (number, place), own in zip(
                keys(batch), batch.pass_number[batch.valid], strict=True
            ):
                assert place in data[number].places()
                self.delivered[data[number].name, int(own)][place] += 1

    def check(self, case):
        rng = self.rng
        for _ in range(rng.choice([3, 12])):
            sets, saved = self.change(), (self.state, {k: +v for k, v in self.delivered.items()})
            self.resume(sets, rng.choice([0, 1, 2, 3, 7]))
            if self.epoch and not self.resampled:  # The epoch must end with all sets listed.
                self.state, self.delivered = saved[0], defaultdict(Counter, saved[1])
        # A stream's pass ends once nothing that is selected is left, so the open ones count.
        plan = planner(self.sets, batch_size=1, resampled=self.resampled)
        start = plan.decode(self.state, new_mix=True).start if self.state else plan.start(0).start
        open_passes = [own.pass_number for own in start.progress]
        self.finish(open_passes)
        for one, first in zip(self.sets, open_passes, strict=True):
            for number in range(first, first + 2 if self.resampled else 1):
                wanted = {place for place in one.places() if place < self.first_rows[one.name]}
                assert wanted <= self.delivered[one.name, number].keys(), "a sample was lost"
        for counts in self.delivered.values():
            assert set(counts.values()) <= {1}, "a sample was repeated"

    def finish(self, open_passes):
        data = [replace(one, words={}) for one in self.sets]
        plan = planner(data, batch_size=16, resampled=self.resampled)
        at = plan.decode(self.state, new_mix=True) if self.state else plan.start(0)
        for run in plan.runs(at):
            self._count(data, flat(take_steps(plan, run.steps, run.position)))
            passes = [own.pass_number for own in run.after.start.progress]
            is_far = all(now > then + 1 for now, then in zip(passes, open_passes, strict=True))
            if is_far if self.resampled else run.after.epoch:
                return


@pytest.mark.mostly_slow
@pytest.mark.parametrize("resampled", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_whatever_changes_at_resumes_no_sample_is_lost_or_repeated(case, resampled):
    ChangingRun(case, resampled).check(case)


def one_more(indexes):
    return indexes | Spans((indexes.stop, indexes.stop + 1)) if indexes else indexes


def one_fewer(indexes):
    return indexes - Spans((indexes.stop - 1, indexes.stop)) if indexes else indexes


@pytest.mark.slow
@pytest.mark.parametrize("resampled", [False, True])
@pytest.mark.parametrize(("fault", "words"), [(one_more, "was lost"), (one_fewer, "was repeated")])
def test_a_planted_fault_of_one_sample_is_found(fault, words, resampled, monkeypatch):
    def faulty(entry, indexes):
        return entry._replace(progress=entry.progress.with_delivered(fault(indexes)))

    monkeypatch.setattr(planner_module, "_with_delivered", faulty)
    with pytest.raises(AssertionError, match=words):
        for case in range(12):
            ChangingRun(case, resampled).check(case)


@pytest.mark.slow
def test_forgetting_an_earlier_filter_is_found(monkeypatch):
    monkeypatch.setattr(Progress, "with_other_filter", lambda progress, old: progress)
    with pytest.raises(AssertionError, match="was lost"):
        for case in range(60):
            ChangingRun(case, resampled=False).check(case)


@pytest.mark.parametrize("case", CASES)
def test_a_stream_passes_over_unusable_samples_and_over_no_other(case):
    rng, data, options = random_case(case, resampled=True)
    shapes = (*SHAPES, UNUSABLE, UNUSABLE)
    data = [replace(one, rows=np.append(one.rows, 16), shapes=shapes) for one in data]
    seen, state = Counter(), None
    for count in (2, 5, 3, 30):
        plan = planner(data, **random_cluster(rng), **options)
        steps = take_steps(plan, count, plan.decode(state) if state else None)
        for batch in flat(steps):
            seen.update(zip(batch.pass_number[batch.valid].tolist(), keys(batch), strict=True))
            assert batch.size.all()
        state = plan.encode(steps[-1][-1].after)
    assert set(seen.values()) == {1}
    for number, own in enumerate(plan.decode(state).start.progress):
        places = np.array(data[number].places())
        usable = places[data[number].shape_of(places)[:, 0] > 0].tolist()
        assert {(p, (number, place)) for p in range(own.pass_number) for place in usable} <= {*seen}
        assert not set(data[number].passed_over) & set(usable)
