from typing import Annotated

import typer

from shard_tools.cli import flags
from shard_tools.cli.console import counted, print_json, say, warn


def command(
    data: flags.SetArgument,
    fraction: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE", help="The share of the groups to validate on.  [default: 0.01]"
        ),
    ] = None,
    group: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="Samples with the same value here stay on one side.  [default: the source]",
        ),
    ] = None,
    source: Annotated[
        str | None, typer.Option(metavar="SUFFIX", help="The source picture.  [default: src]")
    ] = None,
    storage_option: flags.StorageFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Write the column `split`, which is "train" or "val".

    All edits of one picture fall on one side. Samples that are added later get their side by the
    same rule, and those that were already marked for validation or test never move.

    \b
    Example:
      wdsloader split shards --fraction 0.01
    """
    from shard_tools.edit.split import split

    options = flags.parse_storage_options(storage_option)
    result = split(data, fraction=fraction, group=group, source=source, storage_options=options)
    if as_json:
        return print_json(result)
    for note in result.notes:
        warn(note)
    others = ""
    if result.test:
        others = f", and {result.test:,} are held out under another name"
    say(
        f"Of {counted(result.samples, 'sample')}, {result.train:,} are train and {result.val:,} "
        f"are val{others}. The newest version is {result.version}."
    )
