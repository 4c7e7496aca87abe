from typing import Annotated

import typer

from shard_tools.cli import flags
from shard_tools.cli.console import counted, in_bytes, print_json, say


def command(
    data: flags.SetArgument,
    clean: Annotated[
        bool, typer.Option("--clean", help="Delete old versions, and the files only they need.")
    ] = False,
    keep: Annotated[
        int | None, typer.Option(metavar="N", help="With --clean: keep the newest N versions.")
    ] = None,
    days: Annotated[
        float | None,
        typer.Option(
            metavar="D",
            help="With --clean: keep those that were the newest in the last D days.  "
            "[default: 90, or 0 with --keep]",
        ),
    ] = None,
    storage_option: flags.StorageFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """List the versions of a data set, or clean up old ones.

    Keep every version that a running job still reads.

    \b
    Example:
      wdsloader versions shards
      wdsloader versions shards --clean --days 30
    """
    from shard_tools.edit.versions import versions

    options = flags.parse_storage_options(storage_option)
    result = versions(data, clean=clean, keep=keep, days=days, storage_options=options)
    if as_json:
        return print_json(result)
    say(f"{'version':>7}  {'made':<25}  {'samples':>13}  {'shards':>9}  by")
    for one in result.versions:
        say(
            f"{one['number']:>7}  {one['time'] or '':<25}  {one['samples']:>13,}  "
            f"{one['shards']:>9,}  {one['note']}".rstrip()
        )
    if clean:
        say(
            f"Deleted {counted(len(result.deleted), 'version')} and "
            f"{counted(result.deleted_files, 'file')}, {in_bytes(result.deleted_bytes)}."
        )
