from typing import Annotated

import typer

from shard_tools.cli import flags
from shard_tools.cli.console import counted, print_json, say, warn


def command(
    data: flags.DataArgument,
    table: Annotated[
        str, typer.Argument(metavar="TABLE", help="CSV, TSV, JSON, JSONL or Parquet, or a pattern.")
    ],
    key: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="The table's column to match.  [default: as --on]"),
    ] = None,
    on: Annotated[str, typer.Option(metavar="COLUMN", help="The set's column to match.")] = "key",
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Copy only this column. May be repeated."),
    ] = None,
    storage_option: flags.StorageFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Add or replace columns by key, to recaption or rescore without rewriting a tar.

    The loader filters on them with `where`, and reads one as the field "column:NAME".

    \b
    Example:
      wdsloader annotate shards scores.csv
      wdsloader annotate shards captions.parquet --on img_id --column caption
    """
    from shard_tools.edit.annotate import annotate

    result = annotate(
        data,
        table,
        key=key,
        on=on,
        columns=column,
        storage_options=flags.parse_storage_options(storage_option),
    )
    if as_json:
        return print_json(result)
    for note in result.notes:
        warn(note)
    if result.unknown:
        examples = ", ".join(result.unknown_examples)
        warn(f"no sample matches {counted(result.unknown, 'row')} of the table, such as {examples}")
    columns = ", ".join(f"{name} ({type})" for name, type in result.columns.items())
    say(f"Wrote {columns} for {result.matched:,} of {counted(result.samples, 'sample')}.")
    if result.version:
        say(f"The newest version is {result.version}.")
