"""Warns of what a few samples show at the start, and the run would show late or never."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from wdsloader.catalog.measurer import Measurer
from wdsloader.dataset.open import Dataset
from wdsloader.errors import DataError, logger
from wdsloader.fields.kind import BatchField
from wdsloader.plan.samples import measured
from wdsloader.plan.types import Column, NameSample, PlanOptions, PlanStage, Slice
from wdsloader.storage import Storage

_GLANCED_AT = 256  # samples of each data set, when the loader is made


def warn_of_doubts(
    measurer: Measurer,
    storage: Storage,
    datasets: Sequence[Dataset],
    fields: Mapping[str, BatchField],
    name_sample: NameSample,
) -> None:
    for number, dataset in enumerate(datasets):
        shard = int(np.argmax(dataset.counts > 0))
        first = Slice(number, 0, shard, 0, min(int(dataset.counts[shard]), _GLANCED_AT))
        _warn_of_tight_stages(measurer, dataset, first, name_sample)
        _warn_of_stages_that_refuse(measurer, dataset, first)


def _stages_that_draw_on(options: PlanOptions, dataset: Dataset) -> Iterator[tuple[int, PlanStage]]:
    for number, stage in enumerate(options.stages or (), 1):
        if stage.weights.get(dataset.name, dataset.weight) != 0:
            yield number, stage


def _warn_of_tight_stages(
    measurer: Measurer, dataset: Dataset, first: Slice, named: NameSample
) -> None:
    tried = []
    for number, stage in _stages_that_draw_on(measurer.options, dataset):
        options = measurer.options.in_stage(number)
        recipe = measurer.readings[number][first.dataset].recipe
        sizing = recipe.policy, recipe.frames, options.max_tokens
        is_bounded = options.max_tokens or options.pad_to
        if is_bounded and sizing not in tried:
            tried.append(sizing)
            try:
                measured([first], functools.partial(measurer.measure, stage=number), options, named)
            except DataError as error:
                logger.warning("the stage at step %d will fail: %s", stage.step, error)


def _warn_of_stages_that_refuse(measurer: Measurer, dataset: Dataset, first: Slice) -> None:
    recipe = measurer.readings[0][first.dataset].recipe
    tried = [(recipe.policy, recipe.frames)] if dataset.weight != 0 else []
    for number, stage in _stages_that_draw_on(measurer.options, dataset):
        recipe = measurer.readings[number][first.dataset].recipe
        sizing = recipe.policy, recipe.frames
        if sizing in tried:
            continue
        tried.append(sizing)
        with suppress(DataError):  # The plan raises it when it gets there.
            if not measurer.measure([first], number)[:, Column.PIXELS].any():
                logger.warning(
                    "the stage at step %d may fail: its resize or frames refuses all of the "
                    "first %d samples of %r. Give that data set its own, or a weight of 0.",
                    stage.step, first.stop, dataset.name,
                )  # fmt: skip
