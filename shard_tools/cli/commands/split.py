from typing import Annotated

import typer

from shard_tools.cli import flags
from shard_tools.cli.console import counted, print_json, say, warn


def command(
    data: flags.Set,
    fraction: Annotated[
        float, typer.Option(metavar="SHARE", help="The share of the groups to validate on.")
    ] = 0.01,
    group: Annotated[
        str,
        typer.Option(metavar="COLUMN", help="Samples with the same value here stay on one side."),
    ] = "key",
    storage_option: flags.StorageOptions = None,
    as_json: flags.Json = False,
) -> None:
    """Write the column `split`, which is "train" or "val".

    The side comes from a hash, so no sample moves when you run it again after an append.

    \b
    Example:
      wdsloader split shards --fraction 0.01 --group source_hash
    """
    from shard_tools.edit.split import split

    options = flags.parse_storage_options(storage_option)
    result = split(data, fraction=fraction, group=group, storage_options=options)
    if as_json:
        return print_json(result)
    for note in result.notes:
        warn(note)
    say(
        f"Of {counted(result.samples, 'sample')}, {result.train:,} are train and {result.val:,} "
        f"are val. The newest version is {result.version}."
    )
