from typing import Annotated

import typer

from shard_tools.cli import flags
from shard_tools.cli.console import counted, print_json, say


def command(
    data: flags.DataArgument,
    decode: Annotated[
        bool, typer.Option("--decode", help="Also decode every member, and check arrays for NaN.")
    ] = False,
    field: flags.FieldsFlag = None,
    index: flags.IndexFlag = None,
    part: flags.PartFlag = None,
    workers: flags.WorkersFlag = None,
    engine: flags.EngineFlag = "local",
    storage_option: flags.StorageFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Check the manifest, the indexes and the checksums against the tars.

    Lists every fault, and exits with 1 if there is any.

    \b
    Example:
      wdsloader verify shards --decode
    """
    from shard_tools.inspect.verify import verify

    result = verify(
        data,
        fields=flags.parse_field_options(field),
        decode=decode,
        index=index,
        part=part,
        workers=workers,
        engine=engine,
        storage_options=flags.parse_storage_options(storage_option),
    )
    if as_json:
        print_json(result)
    else:
        summary = (
            f"{counted(len(result.faults), 'fault')} in {counted(result.samples, 'sample')} of "
            f"{counted(result.shards, 'shard')} ({result.checksums:,} with a checksum)."
        )
        if not decode:
            summary += " --decode would also decode them."
        say(*result.faults, summary)
    if result.faults:
        raise SystemExit(1)
