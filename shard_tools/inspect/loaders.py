"""A Loader's options, and what it plans for all ranks. This imports torch."""

import copy
import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from wdsloader.catalog.requests import describe
from wdsloader.fields.kinds.pictures import Pixels
from wdsloader.loader import Loader, inspect_plan
from wdsloader.media.output import PixelFormat
from wdsloader.plan.summary import summarise
from wdsloader.plan.types import PlannedBatch

# Wraps a long loop, to show its progress under a label.
Track = Callable[[Iterable[Any], str], Iterator[Any]]


def field_formats(loader: Loader) -> dict[str, PixelFormat | None]:
    """Each field of the batches, with the form of its pixels if it has any."""
    _, catalog, _ = inspect_plan(loader)
    return {
        name: field.kind.pixel_format(field.spec, catalog.recipe.format)
        if isinstance(field.kind, Pixels)
        else None
        for name, field in catalog.fields.items()
    }


def run_facts(loader: Loader) -> dict[str, Any]:
    planner, _, _ = inspect_plan(loader)
    options, cluster = planner.options, planner.cluster
    return {
        "rank": cluster.rank,
        "ranks": cluster.world_size,
        "ranks_per_node": cluster.ranks_per_node,
        "accumulate": cluster.accumulate,
        "endless": options.resampled and not options.batches_per_epoch,
        "data_samples": sum(int(dataset.counts.sum()) for dataset in planner.datasets),
    }


def summarise_plan(loader: Loader, steps: int | None, track: Track) -> dict[str, Any]:
    """Figures for all ranks: of the rest of the epoch, or of one pass over an endless stream."""
    planner, catalog, position = inspect_plan(loader)
    watched: Any = copy.copy(planner)
    watched.rest_of_epoch = lambda start: track(planner.rest_of_epoch(start), "Planning")
    found = summarise(watched, position, steps)
    shapes: Counter[tuple[Any, ...]] = Counter()
    for shape, batches in found.shapes.items():
        shapes[catalog.measurer.shown(shape)] += batches
    return dataclasses.asdict(found) | {"shapes": dict(shapes.most_common())}


def next_step(loader: Loader, rank: int | None) -> dict[int, list[dict[str, Any]]]:
    """By rank, the batches of the next optimiser step as `Loader.plan` gives them, with `shape`."""
    planner, catalog, position = inspect_plan(loader)
    by_rank = next(planner.steps(position)).batches

    def shape(planned: PlannedBatch) -> list[int]:
        rest = [int(planned.tokens.sum())] if planner.options.pack else planned.shape
        return [len(planned.valid), *rest]

    return {
        number: [
            rows | {"shape": shape(planned)}
            for planned, rows in zip(
                batches, describe(catalog, batches, planner.encode), strict=True
            )
        ]
        for number, batches in enumerate(by_rank)
        if rank in (None, number)
    }


def skip_steps(loader: Loader, steps: int, track: Track) -> None:
    """Move the Loader on by so many optimiser steps, through the epochs, reading no sample."""
    planner, _, position = inspect_plan(loader)
    options, cluster = planner.options, planner.cluster
    varies = options.max_tokens or options.stages or options.leftovers == "short"
    even_epochs = options.batches_per_epoch or not (options.resampled or varies)
    if even_epochs and position == planner.start(0):
        epoch, steps = divmod(steps, planner.epoch_length(0) // cluster.accumulate)
        position = planner.start(epoch)
    for _ in track(itertools.count(), "Finding the step"):
        run = next(planner.rest_of_epoch(position))
        held = len(run.batches) // (cluster.world_size * cluster.accumulate)
        if steps < held:
            break
        position, steps = run.after, steps - held
    batches = max(0, steps * cluster.accumulate - position.micro)
    for batch in itertools.islice(planner.batches(position), batches):
        position = batch.after
    loader.load_state_dict({"state": planner.encode(position)})
