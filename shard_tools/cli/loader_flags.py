"""The command-line options that describe a Loader."""

from typing import Annotated, Any

import typer

from wdsloader.checks import check_int

Data = Annotated[
    str | None,
    typer.Argument(
        metavar="[DATA]",
        help="A manifest, a folder, a tar, a pattern or a URL; or a YAML recipe that names one.",
        show_default=False,
    ),
]
Config = Annotated[
    str | None,
    typer.Option(
        metavar="RECIPE", help="A YAML recipe, or the name of a ready one such as univideo."
    ),
]
BatchSize = Annotated[
    int | None,
    typer.Option(metavar="N", help="Rows in a batch.  [default: the recipe's, or 8; 2 with clips]"),
]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="OPTION=VALUE",
        help="Any option of the Loader, its value written as in a recipe. May be repeated.",
    ),
]
State = Annotated[
    str | None,
    typer.Option(
        "--state",
        metavar="STATE",
        help="Begin at a saved loader state: the text of batch['state'], or a file that holds it.",
    ),
]
Ranks = Annotated[int, typer.Option(metavar="N", help="How many ranks train together.")]
RanksPerNode = Annotated[int, typer.Option(metavar="N", help="How many of them share a machine.")]


def cluster(ranks: int, ranks_per_node: int, rank: int) -> dict[str, Any]:
    """The Loader's options for acting one rank of a run, on a machine that may have no GPU."""
    check_int("--ranks", ranks)
    check_int("--ranks-per-node", ranks_per_node)
    if not 0 <= rank < ranks:
        raise ValueError(f"with --ranks {ranks}, --rank is from 0 to {ranks - 1}, not {rank}")
    return {"rank": rank, "world_size": ranks, "ranks_per_node": ranks_per_node, "device": None}
