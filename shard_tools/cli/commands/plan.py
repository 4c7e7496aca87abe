import math
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from shard_tools.cli import flags, loader_flags
from shard_tools.cli.console import counted, print_json, say
from shard_tools.cli.notices import few_warnings
from wdsloader.basics.checks import check_int

_SHAPES_SHOWN = 20
_SHARES = {
    "padding": "of the pixels, or of the tokens if `tokens` names fields",
    "idle": "of the ranks' time, waiting for the largest batch of a step",
    "home": "of the samples are read by the node that reads most of their shard",
}


def command(
    data: loader_flags.DataOrRecipe = None,
    config: loader_flags.ConfigFlag = None,
    ranks: loader_flags.RanksFlag = None,
    ranks_per_node: loader_flags.RanksPerNodeFlag = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", help="Sum up only the first N steps of the epoch.")
    ] = None,
    step: Annotated[
        int | None,
        typer.Option(
            metavar="S", help="List the samples of this step, from 0 at the start or --state."
        ),
    ] = None,
    state: loader_flags.StateFlag = None,
    rank: Annotated[
        int | None, typer.Option(metavar="R", help="With --step: only this rank's samples.")
    ] = None,
    batch_size: loader_flags.BatchSizeFlag = None,
    field: flags.FieldsFlag = None,
    settings: loader_flags.SetFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Plan a run without reading a sample: steps, shapes, mix, padding and idle time.

    With --step, list the samples that an optimiser step holds instead.

    \b
    Example:
      wdsloader plan shards --config recipe.yaml --ranks 64
      wdsloader plan shards --config recipe.yaml --ranks 64 --step 1200 --rank 5
    """
    if step is None and rank is not None:
        raise ValueError(f"--rank lists the samples of one step: add --step. (Or --ranks {rank}?)")
    if step is not None and steps is not None:
        raise ValueError("give --step to list one step, or --steps to sum up several, not both")
    check_int("--step", step or 0, 0)
    if steps is not None:
        check_int("--steps", steps)
    cluster = loader_flags.cluster(ranks, ranks_per_node, rank or 0, state)
    from shard_tools.cli.loader_setup import describe, loader_options
    from shard_tools.inspect import plan as dry_run
    from wdsloader import Loader

    with few_warnings():
        chosen = loader_options(data, config, field, settings, {"batch_size": batch_size})
        with Loader(**chosen | cluster) as loader:
            dry_run.move_to(loader, state, step or 0)
            if step is None:
                result = dry_run.summary(loader, steps)
            else:
                result = {"step": step} | dry_run.contents(loader, rank)
    result["options"] = describe(chosen)
    if as_json:
        return print_json(result)
    say(*(f"{name:<12}{value}" for name, value in result["options"].items()), "")
    if step is None:
        _print_summary(result, steps, "The rest of the epoch" if state else "An epoch")
    else:
        _print_contents(result, " after the state" if state else "")


def _print_summary(result: dict[str, Any], limit: int | None, epoch: str) -> None:
    if limit == result["steps"]:
        span = "The start"
    elif result["endless"]:
        span = "One pass of the endless stream"
    else:
        span = epoch
    nodes = math.ceil(result["ranks"] / result["ranks_per_node"])
    say(f"{span} on {counted(result['ranks'], 'rank')} ({counted(nodes, 'node')}):")
    _print_totals(result)
    _print_shares("Mix", result["mix"])
    _print_shares("Share of the loss, at equal errors (see loss_unit)", result["loss"])
    _print_shapes(result["shapes"])


def _print_totals(result: dict[str, Any]) -> None:
    say(
        f"  steps    {result['steps']:>11,}",
        f"  samples  {result['samples']:>11,}",
        f"  fillers  {result['fillers']:>11,}  rows that only complete a batch",
        f"  left out {result['left_out']:>11,}  samples that the indexes show to be unusable",
        *(f"  {name:<9}{result[name]:>11.1%}  {note}" for name, note in _SHARES.items()),
        f"  tokens   {result['tokens']:>11,}",
    )
    if result["budget"]:
        say(f"  budget   {result['budget']:>11.1%}  of max_tokens is used")
    if any(number > 0 for number in result["stages"]):
        for number, count in result["stages"].items():
            say(f"  stage {number:<3}{count:>11,}  steps")


def _print_shares(title: str, shares: dict[str, float]) -> None:
    say("", title)
    for name, share in shares.items():
        say(f"  {share:>6.1%}  {name}")


def _print_shapes(shapes: list[dict[str, Any]]) -> None:
    sides = "tokens" if len(shapes[0]["shape"]) == 2 else "frames x height x width"
    say("", f"Batches by shape (rows x {sides}); shapes: {len(shapes):,}")
    for one in shapes[:_SHAPES_SHOWN]:
        say(f"  {_times(one['shape']):<24}{one['batches']:>11,}")
    if len(shapes) > _SHAPES_SHOWN:
        say(f"  and {len(shapes) - _SHAPES_SHOWN:,} rarer ones, which --json lists")


def _print_contents(result: dict[str, Any], origin: str) -> None:
    stage = ""
    if number := result["batches"][0].get("stage"):
        stage = f" and stage {number}"
    say(f"Step {result['step']:,}{origin}, in epoch {result['epoch']:,}{stage}")
    for batch in result["batches"]:
        say("", f"Rank {batch['rank']}: {_times(batch['shape'])}")
        width = max(len(sample["key"]) for sample in batch["samples"])
        for sample in batch["samples"]:
            note = "" if sample["valid"] else "  (filler)"
            if sample.get("tokens"):
                note += f"  {sample['tokens']:,} tokens"
            say(
                f"  {sample['key']:<{width}}  {_times(sample['size']):<16}  {sample['shard']}{note}"
            )


def _times(shape: Sequence[Any]) -> str:
    """The shapes of further fields follow the batch's own."""
    return ", ".join(" x ".join(map(str, one)) for one in (shape[:4], *shape[4:]))
