from typing import Annotated

import typer

from shard_tools.cli import flags
from shard_tools.cli.console import counted, print_json, say, warn

_UNMATCHED_SHOWN = 20


def command(
    data: flags.Set,
    keys: Annotated[
        str | None,
        typer.Argument(metavar="[LIST]", help="A text file with one name a line, or a table."),
    ] = None,
    on: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN", help="The set's column to match. May be repeated.  [default: key]"
        ),
    ] = None,
    key: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="A table's column to match.  [default: as --on]"),
    ] = None,
    purge: Annotated[
        bool,
        typer.Option("--purge", help="Also erase all removed samples from the tars, for good."),
    ] = False,
    storage_option: flags.StorageOptions = None,
    as_json: flags.Json = False,
) -> None:
    """Make a new version of a data set without some samples.

    Jobs that start or resume afterwards never see them. Names that match nothing are reported.

    \b
    Example:
      wdsloader remove shards keys.txt
      wdsloader remove shards files.txt --on source_path --on target_path --purge
    """
    from shard_tools.edit.remove import remove

    result = remove(
        data,
        keys,
        on=on or "key",
        key=key,
        purge=purge,
        storage_options=flags.parse_storage_options(storage_option),
    )
    if unmatched := result.unmatched:
        more = ", ... (--json lists all)" * (len(unmatched) > _UNMATCHED_SHOWN)
        shown = ", ".join(unmatched[:_UNMATCHED_SHOWN])
        warn(f"no sample matches {counted(len(unmatched), 'name')} of the list: {shown}{more}")
    for note in result.notes:
        warn(note)
    if as_json:
        return print_json(result)
    again = f" ({result.already_removed:,} had been removed before)" * bool(result.already_removed)
    say(
        f"Removed {counted(result.removed, 'sample')}{again}. "
        f"Version {result.version} has {counted(result.samples, 'sample')}."
    )
    if purge:
        say(
            f"Erased {counted(result.purged, 'sample')} from the tars. Older versions keep their "
            "keys and columns until `wdsloader versions --clean` deletes those."
        )
