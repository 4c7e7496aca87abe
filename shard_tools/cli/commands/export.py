from typing import Annotated

import typer

from shard_tools.cli import flags
from shard_tools.cli.console import counted, print_json, say, warn


def command(
    data: flags.DataArgument,
    table: Annotated[str, typer.Argument(metavar="TABLE", help="The .parquet file to write.")],
    where: flags.WhereFlag = None,
    field: flags.FieldsFlag = None,
    index: flags.IndexFlag = None,
    version: flags.VersionFlag = None,
    storage_option: flags.StorageFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Write one table with each sample's shard, key, prompt, shape and columns.

    \b
    Example:
      wdsloader export shards samples.parquet
    """
    from shard_tools.inspect.export import export

    result = export(
        data,
        table,
        where=where,
        fields=flags.parse_field_options(field),
        index=index,
        version=version,
        storage_options=flags.parse_storage_options(storage_option),
    )
    if as_json:
        return print_json(result)
    for note in result.notes:
        warn(note)
    say(f"Wrote {result.table}: {counted(result.samples, 'sample')}, {', '.join(result.columns)}.")
