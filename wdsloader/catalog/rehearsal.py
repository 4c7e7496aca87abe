"""Tries each stage on the indexes when a loader is made, so that a run doesn't fail hours in."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from wdsloader.basics.checks import Problems
from wdsloader.catalog.arrays import spread_places
from wdsloader.catalog.planned_set import PlannedSet
from wdsloader.errors import DataError
from wdsloader.geometry.frames import ALL_FRAMES
from wdsloader.geometry.policy import StoredSize
from wdsloader.plan.inputs import PlanOptions
from wdsloader.plan.samples import check_fit, measured
from wdsloader.runtime.report import Reporter

_TRIED_WHOLE = 8192  # samples. Of a larger data set, only a few shards are tried at first.
_SHARDS_TRIED = 8  # between all data sets
_ROWS_TRIED = 1024  # of each
_AT_ONCE = 2**18  # samples, when all are counted


def rehearse(sets: Sequence[PlannedSet], reporter: Reporter) -> None:
    """Refuse a sample that no batch can hold, and a data set that would lose too many."""
    problems = Problems()
    for number, data in enumerate(sets):
        places = _some_places(data, max(1, _SHARDS_TRIED // len(sets)))
        for stage, options in _stages_to_try(data, number):
            with problems.noting():
                try:
                    _try_stage(data, places, stage, options, reporter)
                except DataError as error:
                    if stage == 0:
                        raise
                    step = options.stages[stage - 1].step
                    raise DataError(f"the stage at step {step} would fail: {error}") from None
    problems.refuse()


def _stages_to_try(data: PlannedSet, number: int) -> Iterator[tuple[int, PlanOptions]]:
    """Those that draw on the data set, and could refuse a sample that no earlier one does."""
    stages = data.measurer.options.stages
    tried: list[object] = [(None, ALL_FRAMES, None, None)]  # which refuse nothing
    is_replaced_at_once = bool(stages) and stages[0].step == 0
    for stage in range(int(is_replaced_at_once), len(stages) + 1):
        weights = stages[stage - 1].weights if stage else {}
        options = replace(data.measurer.options.in_stage(stage), **data.options)
        recipe = data.measurer.readings[stage][number].recipe
        policy = None if isinstance(recipe.policy, StoredSize) else recipe.policy
        demands = policy, recipe.frames, options.max_tokens, options.pad_to
        if weights.get(data.name, data.weight) != 0 and demands not in tried:
            tried.append(demands)
            yield stage, options


def _try_stage(
    data: PlannedSet, places: np.ndarray, stage: int, options: PlanOptions, reporter: Reporter
) -> None:
    refused = _refused(data, places, stage, options)
    if not len(refused):
        return
    example = data.name_refusal(refused, np.zeros_like(refused), stage)
    if reporter.raises:
        raise DataError(example)
    count, samples = len(refused), int(data.dataset.counts.sum())
    if len(places) < samples and count * samples // len(places) > reporter.losses.spare(data.name):
        # A few shards may be unlike the rest, so only a full count can refuse the data set.
        count = sum(len(_refused(data, part, stage, options)) for part in _all_places(data))
    if count == samples:
        raise DataError(f"no sample of {data.name!r} can be used. The first: {example}")
    reporter.losses.check_foreseen(data.name, count, example)


def _refused(data: PlannedSet, places: np.ndarray, stage: int, options: PlanOptions) -> np.ndarray:
    """Those that `resize` or `frames` refuses on the first pass."""
    passes = np.zeros(len(places), np.int64)
    samples = measured(0, passes, places, data.measure(places, passes, stage), options)
    check_fit(samples, data, options)
    return np.setdiff1d(places[samples.pixels == 0], data.dataset.excluded)


def _some_places(data: PlannedSet, most_shards: int) -> np.ndarray:
    if data.dataset.counts.sum() <= _TRIED_WHOLE:
        return np.concatenate(list(_all_places(data)))
    return spread_places(data.dataset, most_shards, _ROWS_TRIED)


def _all_places(data: PlannedSet) -> Iterator[np.ndarray]:
    rows = int(data.rows.sum())
    for start in range(0, rows, _AT_ONCE):
        bits = np.unpackbits(data.selected[start // 8 :], count=min(_AT_ONCE, rows - start))
        if bits.any():
            yield start + np.flatnonzero(bits)
