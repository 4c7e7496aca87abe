"""A state: what it names of a change, its size, and the text that it refuses."""

import zlib
from dataclasses import replace

import numpy as np
import pytest

from tests.plan.synthetic import (
    SHAPES,
    datasets,
    epoch_steps,
    every_key,
    flat,
    keys,
    planner,
    take_steps,
)
from wdsloader.plan.inputs import PlanStage
from wdsloader.plan.order import Pieces
from wdsloader.plan.spans import Spans

DATA = datasets([40] * 30, [25] * 20, weights=[3, 1])
OPTIONS = {"batch_size": 4, "resampled": True}


def state_after(steps, data=DATA, **options):
    plan = planner(data, **OPTIONS | options)
    return plan.encode(take_steps(plan, steps)[-1][-1].after)


def test_the_order_that_states_point_into_stays_as_it_is():
    pieces = Pieces(np.array([40] * 90 + [3000, 0, 7]))
    places = pieces.places_in(pieces.shuffled(93, key=5), key=5)
    assert sorted(places) == list(range(6607))
    assert zlib.crc32(places.astype("<i8").tobytes()) == 2903975950


@pytest.mark.parametrize("seed", range(5))
def test_spans_behave_as_sets(seed):
    rng = np.random.default_rng(seed)
    one, other = (np.flatnonzero(rng.random(40) < rng.choice([0, 0.3, 0.9])) for _ in range(2))
    assert (Spans.of(one) | Spans.of(other)) == Spans.of(np.union1d(one, other))
    assert (Spans.of(one) - Spans.of(other)) == Spans.of(np.setdiff1d(one, other))
    assert Spans.of(one).lowered(9).numbers().tolist() == (one[one >= 9] - 9).tolist()
    assert (Spans.of(one).count_below(np.arange(45)) == one.searchsorted(np.arange(45))).all()


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"batch_size": 8}, "batch_size was 4 and is now 8"),
        ({"data": [replace(DATA[0], weight=1), DATA[1]]}, "were 0.75, 0.25 and are now 0.5, 0.5"),
        ({"data": [replace(DATA[0], weight=3.00001), DATA[1]]}, "weights were"),
        ({"data": [DATA[0], replace(DATA[1], content="other")]}, ": data set 'set1' is new, or"),
        ({"data": [DATA[0], replace(DATA[1], filter="2/0", words={})]}, "'set1', where was"),
        ({"data": DATA[:1]}, "data set 'set1' is not among these"),
        ({"stages": (PlanStage(2, {}, {}, "other"),)}, "the stages before step 3 have changed"),
    ],
)
def test_a_change_is_named_unless_a_new_mix_is_asked_for(change, words):
    state, plan = state_after(3), planner(**{"data": DATA} | OPTIONS | change)
    with pytest.raises(ValueError, match=words):
        plan.decode(state)
    position = take_steps(plan, 2, plan.decode(state, new_mix=True))[-1][-1].after
    assert plan.decode(plan.encode(position)) == position


def test_names_the_order_of_the_list_and_the_scale_of_weights_do_not_matter():
    plan = planner(DATA, **OPTIONS)
    first = take_steps(plan, 50)
    moved = [replace(one, name=f"moved{n}", weight=one.weight / 4) for n, one in enumerate(DATA)]
    other = planner(moved[::-1], **OPTIONS)
    rest = take_steps(other, 200, other.decode(plan.encode(first[-1][-1].after)))
    seen = keys(*flat(first)) + [(1 - number, place) for number, place in keys(*flat(rest))]
    assert len(set(seen)) == len(seen)


def test_one_folder_under_two_filters_is_two_data_sets():
    one, other = (datasets([50] * 4, filter=filter)[0] for filter in ("2/0", "3/1"))
    plan = planner([one, replace(other, name="set0-2")], batch_size=4)
    first = take_steps(plan, 20)
    alone = planner([other], batch_size=4)
    rest = epoch_steps(alone, alone.decode(plan.encode(first[-1][-1].after), new_mix=True))
    seen = [place for number, place in keys(*flat(first)) if number == 1]
    assert sorted(seen + [place for _, place in keys(*flat(rest))]) == other.places()


def test_the_one_changed_data_set_of_200_is_named():
    data = datasets(*[[5]] * 200)
    state = state_after(1, data)
    data[137] = replace(data[137], content="other")
    with pytest.raises(ValueError, match="'set137'"):
        planner(data, **OPTIONS).decode(state)


def test_damaged_and_newer_states_are_refused():
    state, plan = state_after(3), planner(DATA, **OPTIONS)
    empty = f"wds3:[]:{zlib.crc32(b'wds3:[]'):08x}"
    for text in ("", "{}", None, b"wds3", state[:-1], state.replace(",3,", ",4,"), "é", empty):
        with pytest.raises(ValueError, match="malformed"):
            plan.decode(text)
    with pytest.raises(ValueError, match="version 4, from a newer"):
        plan.decode("wds4" + state[4:])


def test_a_step_that_was_begun_is_finished_on_other_ranks():
    data = datasets([30] * 4)
    plan, other = planner(data, 2, 3, batch_size=2), planner(data, 3, 3, batch_size=1)
    first = [own[0] for own in next(plan.steps(plan.start(0))).batches]
    rest = epoch_steps(other, other.decode(plan.encode(first[0].after), new_mix=True))
    assert [len(step) for step in rest[:2]] == [3 * 2, 3 * 3]
    assert sorted(keys(*first, *flat(rest))) == every_key(data)


def test_sixty_changes_of_cluster_in_one_round_lose_nothing():
    data, seen, state = datasets([100] * 20), [], None
    for change in range(60):
        plan = planner(data, 2 + change % 5, batch_size=3)
        seen += take_steps(plan, 2, plan.decode(state) if state else None)
        state = plan.encode(seen[-1][-1].after)
    assert len(state) < 1500
    seen += epoch_steps(plan, plan.decode(state))
    assert sorted(keys(*flat(seen))) == every_key(data)


@pytest.mark.parametrize(("filter", "most"), [("", 1000), ("100/0", 8000)])
def test_a_state_does_not_grow_with_the_samples_delivered(filter, most):
    plan = planner(datasets([100] * 10_000, filter=filter, shapes=SHAPES[:1]), 2, batch_size=4)
    for run in plan.rest_of_epoch(plan.start(0)):
        middle = plan.moved(run.position, run.round, run.position.step + run.steps // 2, 0)
        assert len(plan.encode(middle)) < most
        if run.after.step > 3000:
            break


def test_a_widened_filter_finds_its_rows_far_behind_in_a_small_state():
    narrow, wide = (datasets([100] * 2000, filter=filter) for filter in ("20/0", ""))
    plan, other = planner(narrow, batch_size=8), planner(wide, 8, batch_size=64)
    first = take_steps(plan, 1000)
    position = other.decode(plan.encode(first[-1][-1].after), new_mix=True)
    assert position.start.progress[0].earlier
    assert len(other.encode(position)) < 8000
    rest = [run.batches.real_members() for run in other.rest_of_epoch(position)]
    runs = zip(other.rest_of_epoch(position), rest, strict=True)
    places = [run.batches.samples.place[members] for run, members in runs]
    every = np.concatenate([[place for _, place in keys(*flat(first))], *places])
    assert np.array_equal(np.sort(every), np.arange(200_000))


def test_a_data_set_that_comes_back_goes_on_where_it_was():
    seen, state = [], None
    for data in (DATA, DATA[1:], DATA[1:], DATA):
        plan = planner(data, **OPTIONS)
        steps = take_steps(plan, 150, state and plan.decode(state, new_mix=True))
        seen += [place for number, place in keys(*flat(steps)) if data[number] is DATA[0]]
        state = plan.encode(steps[-1][-1].after)
    assert len(set(seen)) == len(seen) > 850


def test_appended_samples_wait_for_the_next_pass_and_change_no_batch():
    (data,) = datasets([30] * 4)
    plan = planner([data], batch_size=4)
    steps = epoch_steps(plan)
    grown = planner([replace(data, rows=[30] * 5)], batch_size=4)
    rest = epoch_steps(grown, grown.decode(plan.encode(steps[9][-1].after)))
    assert keys(*flat(rest)) == keys(*flat(steps[10:]))
    assert len(keys(*flat(epoch_steps(grown, rest[-1][-1].after)))) == 150


def test_a_stream_takes_appended_samples_into_the_next_pass_even_in_the_same_round():
    (data,) = datasets([6], shapes=SHAPES[:1])
    grown = planner([replace(data, rows=[6, 1])], **OPTIONS)
    rest = flat(take_steps(grown, 4, grown.decode(state_after(1, [data]))))
    assert sorted(keys(*rest)[2:9]) == every_key(grown.sets)


def test_epochs_of_a_stream_go_on_from_where_it_is_after_a_change_of_cluster():
    options = OPTIONS | {"batches_per_epoch": 10}
    large, small = planner(DATA, 8, **options), planner(DATA, 2, **options)
    position = small.decode(large.encode(large.start(2)))
    steps = take_steps(large, 20) + take_steps(small, 20, position)
    assert small.start(4, position) == steps[-1][-1].after
    assert small.start(3, steps[-5][-1].after) == steps[-11][-1].after
    assert len(set(keys(*flat(steps)))) == 800
