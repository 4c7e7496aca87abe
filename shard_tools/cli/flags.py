"""Command-line options that several commands share, and their parsers."""

import json
from typing import Annotated, Any

import typer

DataArgument = Annotated[
    str,
    typer.Argument(metavar="DATA", help="A manifest, a folder, a tar, a pattern or a URL."),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
FieldsFlag = Annotated[
    list[str] | None,
    typer.Option(
        "--field",
        metavar="NAME=SUFFIX",
        help="A field to read, as in the loader's `fields`. Repeat it for each.",
    ),
]
StorageFlag = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option",
        metavar="KEY=VALUE",
        help="An option of the remote file system, such as anon=true. May be repeated.",
    ),
]
WhereFlag = Annotated[
    list[str] | None,
    typer.Option(
        "--where",
        metavar="CONDITION",
        help="Take only the samples that meet it, such as 'score >= 0.5'. May be repeated.",
    ),
]
SetArgument = Annotated[
    str, typer.Argument(metavar="SET", help="The data set's folder, local or remote.")
]
IndexFlag = Annotated[
    str | None,
    typer.Option(metavar="FOLDER", help="Where `wdsloader index --out` put the indexes of DATA."),
]
VersionFlag = Annotated[
    int | None,
    typer.Option(
        "--version", metavar="N", help="A version of the data set.  [default: the newest]"
    ),
]
WorkersFlag = Annotated[
    int | None,
    typer.Option(metavar="N", help="Tasks to run at once.  [default: the usable cores]"),
]
EngineFlag = Annotated[
    str,
    typer.Option(metavar="local|ray", help="Where tasks run. Ray joins RAY_ADDRESS if it is set."),
]
PartFlag = Annotated[
    str | None,
    typer.Option(metavar="I/N", help="Do one of N shares of the shards, I from 0 to N-1."),
]
MergeFlag = Annotated[
    bool, typer.Option("--merge", help="Write the manifest, once every --part has finished.")
]


def parse_pairs(pairs: list[str] | None, option: str) -> dict[str, str]:
    parsed: dict[str, str] = {}
    for pair in pairs or ():
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not (name and equals):  # Not echoed: it may be a secret.
            raise ValueError(f"{option} takes NAME=VALUE, with an equals sign between the two")
        if name in parsed:
            raise ValueError(f"{option} gives {name!r} twice")
        parsed[name] = value
    return parsed


def parse_field_options(pairs: list[str] | None) -> dict[str, str] | None:
    return parse_pairs(pairs, "--field") or None


def parse_storage_options(pairs: list[str] | None) -> dict[str, Any] | None:
    """A value is read as JSON if it is JSON (true, 30, {"a": 1}), and else as text."""
    options: dict[str, Any] = {}
    for name, value in parse_pairs(pairs, "--storage-option").items():
        try:
            if value in ("True", "False"):
                options[name] = value == "True"
            else:
                options[name] = json.loads(value)
        except ValueError:
            options[name] = value
    return options or None
