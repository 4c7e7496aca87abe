from typing import Annotated

import typer

from shard_tools.cli import flags
from shard_tools.cli.console import counted, print_json, say, warn

_FAULTS_SHOWN = 20


def command(
    folder: Annotated[
        str,
        typer.Argument(
            metavar="FOLDER", help="A local or remote folder. With --out, also a pattern of tars."
        ),
    ],
    out: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER", help="Write here, not beside the tars. Read with wl.Shards(index=)."
        ),
    ] = None,
    field: flags.FieldsFlag = None,
    checksums: Annotated[
        bool, typer.Option("--checksums", help="Read every member, and record its checksum.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Scan unchanged shards too.")] = False,
    part: flags.PartFlag = None,
    merge: flags.MergeFlag = False,
    workers: flags.WorkersFlag = None,
    engine: flags.EngineFlag = "local",
    storage_option: flags.StorageFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Write each tar's index, and the folder's manifest.json.

    No tar is changed. Run it again after adding or replacing shards. If nothing has changed, the
    set keeps its version.

    \b
    Example:
      wdsloader index shards
      wdsloader index s3://bucket/shards --checksums
      wdsloader index 'https://host/data/part-{000..099}.tar' --out indexes
    """
    from shard_tools.edit.index import index

    result = index(
        folder,
        out=out,
        fields=flags.parse_field_options(field),
        checksums=checksums,
        force=force,
        part=part,
        merge=merge,
        workers=workers,
        engine=engine,
        storage_options=flags.parse_storage_options(storage_option),
    )
    if as_json:
        return print_json(result)
    for line in result.notes + result.faults[:_FAULTS_SHOWN]:
        warn(line)
    if result.unusable > _FAULTS_SHOWN:
        warn(f"{result.unusable:,} members are unusable in all. `wdsloader verify` lists them.")
    say(
        f"{counted(result.samples, 'sample')} in {counted(result.shards, 'shard')}, "
        f"of which {result.scanned:,} had to be scanned."
    )
    if result.manifest:
        say(f"Wrote {result.manifest}, version {result.version}")
    else:
        say("After the last part, run with --merge.")
