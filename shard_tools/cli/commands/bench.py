import math
from functools import partial
from typing import Annotated, Any

import typer

from shard_tools.cli import flags, loader_flags
from shard_tools.cli.console import counted, print_json, say, warn
from shard_tools.cli.notices import few_warnings
from wdsloader.basics.checks import check_int

_FEW_BATCHES = 20
_COLUMNS = {
    "samples/s": ("samples_per_second", ",.1f"),
    "MB/s": ("mb_per_second", ",.1f"),
    "CPU ms/sample": ("cpu_ms_per_sample", ",.2f"),
    "peak memory MB": ("peak_memory_mb", ",.0f"),
    "first batch s": ("first_batch_seconds", ".2f"),
    "threads": ("threads", "d"),
    "padding": ("padding", ".1%"),
}


def command(
    data: loader_flags.DataOrRecipe = None,
    config: loader_flags.ConfigFlag = None,
    seconds: Annotated[float, typer.Option(metavar="S", help="How long to time.")] = 5.0,
    batches: Annotated[
        int | None, typer.Option(metavar="N", help="Time this many batches instead.")
    ] = None,
    workers: Annotated[
        int, typer.Option(metavar="N", help="DataLoader workers; 0 iterates the Loader directly.")
    ] = 0,
    threads: Annotated[
        int | None,
        typer.Option(metavar="N", help="Decode threads of a rank.  [default: its share of cores]"),
    ] = None,
    batch_size: loader_flags.BatchSizeFlag = None,
    field: flags.FieldsFlag = None,
    settings: loader_flags.SetFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Measure how fast the Loader delivers, and what CPU time and memory that takes.

    The data is streamed endlessly, and timed after a warm-up. Under torchrun every rank loads its
    share, and rank 0 prints the figures of each and the total.

    \b
    Example:
      wdsloader bench shards --config recipe.yaml
      torchrun --nproc-per-node 8 --no-python wdsloader bench shards --json
    """
    if not 0 < seconds < math.inf:
        raise ValueError(f"--seconds must be above 0, not {seconds}")
    check_int("--workers", workers, 0)
    if batches is not None:
        check_int("--batches", batches)
    from shard_tools.cli.loader_setup import loader_options
    from shard_tools.inspect.bench.timing import bench

    given = {"batch_size": batch_size, "threads": threads}
    with few_warnings():
        make_options = partial(loader_options, data, config, field, settings, given)
        result = bench(make_options, seconds, batches, workers)
    if result is None:
        return
    fewest = min(rank["batches"] for rank in result["ranks"])
    if fewest < _FEW_BATCHES:
        warn(f"the figures are rough: a rank timed only {fewest} of its batches. Time it longer.")
    if as_json:
        return print_json(result)
    _print_setup(result)
    _print_table(result)
    _print_counts(result)
    _print_diagnosis(result)


def _print_setup(result: dict[str, Any]) -> None:
    decoders = (f"{format} by {decoder}" for format, decoder in result["decoders"].items())
    iterated = "directly"
    if result["workers"]:
        iterated = f"through {counted(result['workers'], 'DataLoader worker')}"
    setup = result["options"] | {
        "resampler": result["resampler"],
        "decoders": ", ".join(decoders),
        "iterated": iterated,
    }
    say(*(f"{name:<12}{value}" for name, value in setup.items()))


def _print_table(result: dict[str, Any]) -> None:
    rows = [(str(rank["rank"]), rank) for rank in result["ranks"]]
    if len(rows) > 1:
        rows.append(("total", result))
    say("", _table_line("rank", list(_COLUMNS)))
    for label, figures in rows:
        cells = [format(figures[name], form) for name, form in _COLUMNS.values()]
        say(_table_line(label, cells))


def _table_line(label: str, cells: list[str]) -> str:
    widths = [max(9, len(title)) + 2 for title in _COLUMNS]
    return label.ljust(5) + "".join(map(str.rjust, cells, widths))


def _print_counts(result: dict[str, Any]) -> None:
    say(
        "",
        f"Timed {counted(result['samples'], 'sample')} in {result['seconds']:.1f} s, after a "
        f"warm-up; {sum(result['skips'].values()):,} skipped.",
        *(f"  {count:,}: {cause}" for cause, count in result["skips"].items()),
    )
    if result["left_out"]:
        say(f"{result['left_out']:,} can't be used, and were left out beforehand.")
    if result["samples"] > result["data_samples"]:
        say(
            f"The data has only {counted(result['data_samples'], 'sample')}, so they were read "
            "repeatedly. This says little about your storage."
        )


def _print_diagnosis(result: dict[str, Any]) -> None:
    total = result["cpu_ms_per_sample"]
    say(
        "",
        "Where a sample's CPU time goes:",
        *(
            f"  {name:<10}{ms:>10,.2f} ms{ms / total:>6.0%}"
            for name, ms in result["cpu_ms_by_part"].items()
            if ms
        ),
        f"The threads waited for storage {result['waiting_for_storage']:.0%} of the time.",
    )
    if result["advice"]:
        say("", "What may help:", *(f"  - {hint}" for hint in result["advice"]))
