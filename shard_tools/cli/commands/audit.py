from pathlib import Path
from typing import Annotated

import typer

from shard_tools.cli import flags
from shard_tools.cli.console import counted, print_json, say, warn

_FAULTS_SHOWN = 20


def command(
    data: flags.SetArgument,
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OTHER",
            help="Mark the samples that share a picture with this set. May be repeated.",
        ),
    ] = None,
    page: Annotated[
        Path | None,
        typer.Option(
            "--page", "-o", metavar="FILE", help="For the worst pairs.  [default: audit.html]"
        ),
    ] = None,
    field: flags.FieldsFlag = None,
    part: flags.PartFlag = None,
    merge: flags.MergeFlag = False,
    workers: flags.WorkersFlag = None,
    engine: flags.EngineFlag = "local",
    storage_option: flags.StorageFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Measure each pair's drift, edit and tint, and find copies.

    The findings become columns of a new version. Nothing is dropped or corrected. Run again, it
    measures only new and changed samples.

    \b
    Example:
      wdsloader audit shards --against benchmark
    """
    from shard_tools.audit.audit import audit

    if part is None:
        page = page or Path("audit.html")
    result = audit(
        data,
        against=against,
        fields=flags.parse_field_options(field),
        page=page,
        part=part,
        merge=merge,
        workers=workers,
        engine=engine,
        storage_options=flags.parse_storage_options(storage_option),
    )
    if as_json:
        return print_json(result)
    for fault in result.faults[:_FAULTS_SHOWN]:
        warn(fault)
    if len(result.faults) > _FAULTS_SHOWN:
        warn(f"and {len(result.faults) - _FAULTS_SHOWN:,} more. --json lists them all.")
    say(f"Measured {result.measured:,} of {counted(result.samples, 'sample')}.", *result.report)
    if part is None:
        say(f"The columns are in version {result.version}, and the worst pairs in {result.page}.")
    else:
        say("After the last part, run with --merge.")
