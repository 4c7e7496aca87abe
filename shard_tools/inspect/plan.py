"""What a run would load, worked out without reading a sample."""

import dataclasses
import json
import os
from collections import Counter
from typing import Any

from shard_tools.cli.console import track
from shard_tools.inspect.loader_facts import run_facts
from wdsloader.catalog.requests import describe
from wdsloader.legacy.states.saved import old_cluster
from wdsloader.loader import Loader, inspect_plan
from wdsloader.plan.position import PlannedBatch
from wdsloader.plan.state import FORMAT, open_state, read_state
from wdsloader.plan.summary import summarise

_STATE_BYTES = 2**26


def cluster_of(state: str) -> dict[str, int]:
    """The Loader's options for the cluster that saved a state."""
    text = _read_state(state)
    if open_state(text).format == FORMAT:
        head = read_state(text).head
        slots, accumulate = head.slots, head.accumulate
    else:
        slots, accumulate = old_cluster(text)
    return {
        "world_size": slots.slots // accumulate,
        "ranks_per_node": max(slots.per_node // accumulate, 1),
        "accumulate": accumulate,
    }


def move_to(loader: Loader, state: str | None, steps: int) -> None:
    """To so many optimiser steps after a saved state, or after the start of the run."""
    if state is not None:
        loader.load_state_dict({"state": _read_state(state)})
    if not steps:
        return
    planner, _, position = inspect_plan(loader)
    wanted = position.step + steps
    if position.at_epoch_start and planner.is_regular(position):
        epochs = steps * planner.cluster.accumulate // planner.batches_left(position)
        position = planner.start(position.epoch + epochs, position)
    for run in track(planner.runs(position), "Finding the step"):
        if run.after.step > wanted:
            position = run.position
            break
    if position.step < wanted:
        position = planner.moved(position, run.round, wanted, 0)
    loader.load_state_dict({"state": planner.encode(position)})


def _read_state(given: str) -> str:
    """The state itself, or a file that holds it, bare or as the JSON of `state_dict()`."""
    text = given
    if os.path.isfile(given):
        with open(given, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_STATE_BYTES)
    try:
        stored = json.loads(text)
    except ValueError:
        stored = None
    state = stored.get("state") if isinstance(stored, dict) else stored
    return state if isinstance(state, str) else text.strip()


def summary(loader: Loader, steps: int | None = None) -> dict[str, Any]:
    """Figures for all ranks: of the rest of the epoch, or of one pass over an endless stream."""
    planner, catalog, position = inspect_plan(loader)
    found = summarise(planner, track(planner.rest_of_epoch(position), "Planning"), steps)
    by_shape: Counter[tuple[Any, ...]] = Counter()
    for shape, batches in found.shapes.items():
        by_shape[catalog.measurer.shown(shape)] += batches
    shapes = [{"shape": list(shape), "batches": n} for shape, n in by_shape.most_common()]
    facts = run_facts(loader)
    run = {name: facts[name] for name in ("ranks", "ranks_per_node", "accumulate", "endless")}
    left_out = loader.stats()["skipped"]
    return run | dataclasses.asdict(found) | {"left_out": left_out, "shapes": shapes}


def contents(loader: Loader, rank: int | None = None) -> dict[str, Any]:
    """The samples of the next optimiser step, on one rank or on all."""
    planner, catalog, position = inspect_plan(loader)
    batches = []
    for number, planned in enumerate(next(planner.steps(position)).batches):
        if rank not in (None, number):
            continue
        for batch, rows in zip(planned, describe(catalog, planned, planner.encode), strict=True):
            shape = _shape(batch, planner.options.pack)
            batches.append({"rank": number, "shape": shape, "samples": _samples(rows)})
            if "stage" in rows:
                batches[-1]["stage"] = rows["stage"]
    return {"epoch": loader.epoch, "state": loader.state_dict()["state"], "batches": batches}


def _shape(batch: PlannedBatch, is_packed: bool) -> list[int]:
    if is_packed:
        return [len(batch.valid), int(batch.tokens.sum())]
    return [len(batch.valid), *batch.shape]


def _samples(rows: dict[str, Any]) -> list[dict[str, Any]]:
    columns = {name: rows[name] for name in ("key", "shard", "dataset")}
    columns |= {name: rows[name].tolist() for name in ("size", "valid", "tokens") if name in rows}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
