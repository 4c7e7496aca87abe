import sys
from typing import Annotated

import typer
from typer import Option

from shard_tools.cli import flags
from shard_tools.cli.console import counted, print_json, printable, say, warn

Name = str | None


def command(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT",
            help="Tables (Parquet, CSV, TSV, JSON, JSONL), a folder, an archive, or shards.",
        ),
    ],
    out: Annotated[str, typer.Argument(metavar="OUT", help="The folder to write.")],
    source: Annotated[Name, Option(metavar="COLUMN", help='The source, or "" for none.')] = None,
    target: Annotated[
        Name, Option(metavar="COLUMN", help='The edited picture or clip, or "".')
    ] = None,
    prompt: Annotated[Name, Option(metavar="COLUMN", help='The prompt, or "" for none.')] = None,
    key: Annotated[Name, Option(metavar="COLUMN", help="Keys, instead of row numbers.")] = None,
    field: Annotated[
        list[str] | None,
        Option(metavar="NAME=COLUMN", help="Copy a column as a further member. May be repeated."),
    ] = None,
    optional: Annotated[
        list[str] | None,
        Option(metavar="source|prompt", help="Keep the rows that lack it. May be repeated."),
    ] = None,
    root: Annotated[
        Name, Option(metavar="FOLDER", help="What paths are relative to.  [default: the table's]")
    ] = None,
    allow: Annotated[
        list[str] | None,
        Option(metavar="FOLDER", help="A further folder that paths and links may lead into."),
    ] = None,
    rename: Annotated[
        list[str] | None,
        Option(metavar="OLD=NEW", help="Replace a prefix of the table's paths. May be repeated."),
    ] = None,
    start: Annotated[
        Name, Option(metavar="COLUMN", help="Cut clips from these seconds on.")
    ] = None,
    end: Annotated[Name, Option(metavar="COLUMN", help="Cut clips up to these seconds.")] = None,
    fps: Annotated[
        float | None, Option(metavar="RATE", help="Of folders of frames.  [default: 25]")
    ] = None,
    conversations: Annotated[
        bool, Option("--conversations", help="Keep the turns of a row in one sample.")
    ] = False,
    split: Annotated[
        Name, Option(metavar="COLUMN", help='What marks held-out rows: also `path`, or "".')
    ] = None,
    decimal: Annotated[
        Name, Option(metavar=".|,", help='The mark in numbers like 1,250, or "" for text.')
    ] = None,
    where: flags.WhereFlag = None,
    name: Annotated[
        str, Option("--name", metavar="NAME", help="Write wds_NAME_0000.tar and NAME.txt.")
    ] = "data",
    varedit: Annotated[
        bool, Option("--varedit", help="Call stills src.jpg and tgt.jpg, as VAREdit requires.")
    ] = False,
    shard_size: Annotated[
        Name, Option(metavar="SIZE", help="The most bytes in a shard.  [default: 500MB]")
    ] = None,
    shard_samples: Annotated[
        int | None, Option(metavar="N", help="The most samples in a shard.")
    ] = None,
    shuffle: Annotated[bool, Option(help="Shuffle the whole input.")] = True,
    seed: Annotated[int, Option(metavar="N", help="Of the shuffle.")] = 0,
    max_side: Annotated[
        int | None, Option(metavar="PIXELS", help="Scale down larger pictures and clips.")
    ] = None,
    decode: Annotated[bool, Option("--decode", help="Reject what does not decode.")] = False,
    max_rejects: Annotated[
        Name,
        Option(metavar="N|P%", help="Fail if more rows are bad.  [default: 1%, or 5 rows]"),
    ] = None,
    append: Annotated[bool, Option("--append", help="Add what the set in OUT lacks.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Bring the set in OUT up to date with the input.")
    ] = False,
    part: flags.PartFlag = None,
    merge: flags.MergeFlag = False,
    workers: flags.WorkersFlag = None,
    engine: flags.EngineFlag = "local",
    storage_option: flags.StorageFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Turn a data set into shuffled, indexed WebDataset shards.

    Common layouts need no options. For any other, it shows what it found and a command to copy.
    If a run is stopped, the same command finishes it. In place of a COLUMN, give a selector such
    as 'image[0]', a template such as 'edited/{video}', or a pattern such as '{stem}_origin.jpg'.

    \b
    Example:
      wdsloader build 'MagicBrush/data/train-*.parquet' shards
      wdsloader build pairs.csv shards --source before --target after --max-side 1024
    """
    from shard_tools.build.advice.suggest import Advice
    from shard_tools.build.builder import build
    from wdsloader.storage import redact

    try:
        result = build(
            inputs,
            out,
            source=source,
            target=target,
            prompt=prompt,
            key=key,
            fields=flags.parse_field_options(field),
            optional=optional or (),
            root=root,
            allow=allow or (),
            rename=_prefixes(rename),
            start=start,
            end=end,
            fps=fps,
            conversations=conversations,
            split=split,
            decimal=decimal,
            where=where,
            name=name,
            varedit=varedit,
            shard_size=shard_size,
            shard_samples=shard_samples,
            shuffle=shuffle,
            seed=seed,
            max_side=max_side,
            decode=decode,
            max_rejects=max_rejects,
            append=append,
            overwrite=overwrite,
            part=part,
            merge=merge,
            workers=workers,
            engine=engine,
            storage_options=flags.parse_storage_options(storage_option),
        )
    except Advice as advice:  # Its commands keep their own lines, to be copied.
        print("error:", "\n".join(map(printable, str(advice).split("\n"))), file=sys.stderr)
        raise SystemExit(1) from None
    if as_json:
        return print_json(result)
    for message in result.examples:
        warn(message)
    say(*(note[0].upper() + note[1:] for note in result.notes))
    if result.roles:
        say("Read " + ", ".join(f"{role} from {name}" for role, name in result.roles.items()))
    if result.columns:
        say("Index columns: " + ", ".join(f"{n} ({type})" for n, type in result.columns.items()))
    if result.rejected:
        say(f"Rejected {counted(result.rejected, 'row')}, listed in {result.rejects_file}:")
        say(*(f"{count:>9,}  {cause}" for cause, count in result.causes.items()))
    if (result.version or 1) > 1:
        say(f"Added {result.added:,}, changed {result.changed:,} and dropped {result.dropped:,}.")
    loading = f'wl.Loader("{redact(out)}", batch_size=...)'
    say(
        f"{counted(result.samples, 'sample')} in {counted(result.shards, 'shard')}, "
        f"of which this run wrote {result.written:,}.",
        f"Load it with {loading}" if result.manifest else "After the last part, run with --merge.",
    )


def _prefixes(pairs: list[str] | None) -> dict[str, str]:
    """The old prefix may be empty."""
    if not all("=" in pair for pair in pairs or ()):
        raise ValueError("--rename takes OLD=NEW, with an equals sign between the two")
    return {old: new for old, _, new in (pair.partition("=") for pair in pairs or ())}
