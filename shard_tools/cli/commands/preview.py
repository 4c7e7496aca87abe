from pathlib import Path
from typing import Annotated

import typer

from shard_tools.cli import flags, loader_flags
from shard_tools.cli.console import counted, print_json, say
from shard_tools.cli.notices import few_warnings
from wdsloader.basics.checks import check_int

_MOST_SAMPLES, _SIDES = 256, range(32, 1025)


def command(
    data: loader_flags.DataOrRecipe = None,
    config: loader_flags.ConfigFlag = None,
    out: Annotated[
        Path,
        typer.Option("--out", "-o", metavar="FILE", help="A .png contact sheet or an .html page."),
    ] = Path("preview.png"),
    samples: Annotated[int, typer.Option(metavar="N", help="The most rows to show.")] = 24,
    side: Annotated[
        int, typer.Option(metavar="PIXELS", help="The longer side of each picture as shown.")
    ] = 192,
    step: Annotated[
        int, typer.Option(metavar="S", help="The step to begin at, from 0 at the start or --state.")
    ] = 0,
    state: loader_flags.StateFlag = None,
    key: Annotated[
        list[str] | None,
        typer.Option("--key", metavar="KEY", help="Show only this sample. May be repeated."),
    ] = None,
    where: flags.WhereFlag = None,
    rank: Annotated[int, typer.Option(metavar="R", help="Whose batches to show.")] = 0,
    ranks: loader_flags.RanksFlag = None,
    ranks_per_node: loader_flags.RanksPerNodeFlag = None,
    batch_size: loader_flags.BatchSizeFlag = None,
    field: flags.FieldsFlag = None,
    settings: loader_flags.SetFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Show what the model will see: pictures, their difference, masks, padding and prompts.

    The HTML page is one file, and its clips play. The PNG has three frames of each.

    \b
    Example:
      wdsloader preview shards --config recipe.yaml --out preview.html
      wdsloader preview shards --where 'score < 0.2'
    """
    if out.suffix.lower() not in (".png", ".html", ".htm"):
        raise ValueError(f"--out must end in .png or .html, not {str(out)!r}")
    if not 1 <= samples <= _MOST_SAMPLES:
        raise ValueError(f"--samples is from 1 to {_MOST_SAMPLES}, not {samples}")
    if side not in _SIDES:
        raise ValueError(f"--side is from {_SIDES[0]} to {_SIDES[-1]} pixels, not {side}")
    check_int("--step", step, 0)
    if state and (key or where):
        raise ValueError("--state goes on with the run's own samples: drop --key and --where")
    cluster = loader_flags.cluster(ranks, ranks_per_node, rank, state)
    ranks = cluster["world_size"]
    from shard_tools.cli.loader_setup import describe, loader_options
    from shard_tools.inspect.plan import move_to
    from shard_tools.inspect.preview.choosing import ColumnFinder, narrowed
    from shard_tools.inspect.preview.origins import OriginFinder
    from shard_tools.inspect.preview.preview import preview
    from wdsloader import Loader

    with few_warnings():
        chosen = loader_options(data, config, field, settings, {"batch_size": batch_size})
        if key or where:
            chosen = narrowed(chosen, key, where)
        facts = [f"{name}: {value}" for name, value in describe(chosen).items()]
        facts += [f"where {text}" for text in where or ()]
        if state:
            facts.append("steps from a state")
        if ranks > 1:
            facts.append(f"rank {rank} of {ranks}")
        with Loader(**chosen | cluster) as loader:
            move_to(loader, state, step)
            finders = ColumnFinder(chosen), OriginFinder(chosen)
            rows = preview(loader, out, "; ".join(facts), samples, step, side, *finders)
    if as_json:
        return print_json({"file": str(out), "options": describe(chosen), "rows": rows})
    fillers = sum(not row["valid"] for row in rows)
    say(f"Wrote {out}: {counted(len(rows) - fillers, 'sample')} and {counted(fillers, 'filler')}.")
