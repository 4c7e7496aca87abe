from typing import Annotated

import typer

from shard_tools.cli import flags
from shard_tools.cli.console import counted, print_json, say, warn

_UNMATCHED_SHOWN = 20


def command(
    data: flags.SetArgument,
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
        bool, typer.Option("--purge", help="Also erase all removed samples, for good.")
    ] = False,
    all_matches: Annotated[
        bool,
        typer.Option("--all-matches", help="Let a name remove several samples, and their copies."),
    ] = False,
    allow_unmatched: Annotated[
        bool, typer.Option("--allow-unmatched", help="Go on if a name fits no sample.")
    ] = False,
    forget: Annotated[
        list[str] | None,
        typer.Option(metavar="FOLDER", help="A computed set that you have deleted."),
    ] = None,
    storage_option: flags.StorageFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Take samples out of a data set, and out of every set that was computed from it.

    Running jobs stop delivering them within a minute. A name that fits several samples, or none,
    is an error.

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
        all_matches=all_matches,
        allow_unmatched=allow_unmatched,
        forget=forget or (),
        storage_options=flags.parse_storage_options(storage_option),
    )
    if unmatched := result.unmatched:
        shown = unmatched[:_UNMATCHED_SHOWN]
        if len(unmatched) > _UNMATCHED_SHOWN:
            shown.append("... (--json lists all)")
        warn(f"no sample matches {counted(len(unmatched), 'name')} of the list: {', '.join(shown)}")
    if as_json:
        return print_json(result)
    for note in result.notes:
        warn(note)
    say(f"Removed {counted(result.removed, 'sample')}.")
    if result.already_removed:
        say(f"{result.already_removed:,} had been removed before.")
    if purge:
        say(f"Erased {counted(result.purged, 'sample')} from the folder.")
    for folder in result.computed:
        say(f"Did the same in {folder}, which was computed from it.")
    say(f"Version {result.version} has {counted(result.samples, 'sample')}.")
