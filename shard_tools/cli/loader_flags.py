"""The command-line options that describe a Loader."""

from typing import Annotated, Any

import typer

from wdsloader.basics.checks import check_int

DataOrRecipe = Annotated[
    str | None,
    typer.Argument(
        metavar="[DATA]",
        help="A manifest, a folder, a tar, a pattern or a URL; or a YAML recipe that names one.",
        show_default=False,
    ),
]
ConfigFlag = Annotated[
    str | None,
    typer.Option(
        metavar="RECIPE", help="A YAML recipe, or the name of a ready one such as univideo."
    ),
]
BatchSizeFlag = Annotated[
    int | None,
    typer.Option(metavar="N", help="Rows in a batch.  [default: the recipe's, or 8; 2 with clips]"),
]
SetFlag = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="OPTION=VALUE",
        help="Any option of the Loader, its value written as in a recipe. May be repeated.",
    ),
]
StateFlag = Annotated[
    str | None,
    typer.Option(
        "--state",
        metavar="STATE",
        help="Begin at a saved loader state: the text of batch['state'], or a file that holds it.",
    ),
]
RanksFlag = Annotated[
    int | None,
    typer.Option(metavar="N", help="How many ranks train together.  [default: the state's, or 1]"),
]
RanksPerNodeFlag = Annotated[
    int | None,
    typer.Option(metavar="N", help="How many share a machine.  [default: the state's, or 8]"),
]


def cluster(
    ranks: int | None, ranks_per_node: int | None, rank: int, state: str | None
) -> dict[str, Any]:
    """The Loader's options for acting one rank of a run, on a machine that may have no GPU."""
    found: dict[str, Any] = {"world_size": 1, "ranks_per_node": 8}
    if state is not None and ranks is None:
        from shard_tools.inspect.plan import cluster_of  # It imports torch.

        found = cluster_of(state)
    if ranks is not None:
        found["world_size"] = check_int("--ranks", ranks)
    if ranks_per_node is not None:
        found["ranks_per_node"] = check_int("--ranks-per-node", ranks_per_node)
    count = found["world_size"]
    if not 0 <= rank < count:
        raise ValueError(f"with --ranks {count}, --rank is from 0 to {count - 1}, not {rank}")
    return found | {"rank": rank, "device": None}
