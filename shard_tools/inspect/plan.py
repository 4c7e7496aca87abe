"""What a run would load, worked out without reading a sample."""

import json
import os
from typing import Any

from shard_tools.cli.console import track
from shard_tools.inspect.loaders import next_step, run_facts, skip_steps, summarise_plan
from wdsloader import Loader

_STATE_BYTES = 2**24


def move_to(loader: Loader, state: str | None, steps: int) -> None:
    """To so many optimiser steps after a saved state, or after the start of the run."""
    if state is not None:
        loader.load_state_dict({"state": _read_state(state)})
    if steps:
        skip_steps(loader, steps, track)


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
    facts, found = run_facts(loader), summarise_plan(loader, steps, track)
    shapes = [{"shape": list(shape), "batches": n} for shape, n in found["shapes"].items()]
    run = {name: facts[name] for name in ("ranks", "ranks_per_node", "accumulate", "endless")}
    return run | found | {"left_out": loader.stats()["skipped"], "shapes": shapes}


def contents(loader: Loader, rank: int | None = None) -> dict[str, Any]:
    """The samples of the next optimiser step, on one rank or on all."""
    batches = [
        {"rank": number, "shape": rows["shape"], "samples": _samples(rows)}
        | ({"stage": rows["stage"]} if "stage" in rows else {})
        for number, planned in next_step(loader, rank).items()
        for rows in planned
    ]
    return {"epoch": loader.epoch, "state": loader.state_dict()["state"], "batches": batches}


def _samples(rows: dict[str, Any]) -> list[dict[str, Any]]:
    columns = {name: rows[name] for name in ("key", "shard", "dataset")}
    columns |= {name: rows[name].tolist() for name in ("size", "valid", "tokens") if name in rows}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
