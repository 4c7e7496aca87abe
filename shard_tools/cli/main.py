"""The `wdsloader` command."""

import io
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import Annotated

import typer

from shard_tools.cli.console import with_one_line_errors

# Each is a module in `commands` with a function named `command`.
COMMANDS = [
    "build",
    "index",
    "verify",
    "stats",
    "audit",
    "annotate",
    "remove",
    "split",
    "export",
    "versions",
    "precompute",
    "plan",
    "preview",
    "bench",
    "demo",
]

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _name in COMMANDS:
    _command = import_module(f"shard_tools.cli.commands.{_name}").command
    # Given as it is, a summary is wrapped. One taken from the docstring would be cut short.
    _summary = (_command.__doc__ or "").partition("\n")[0]
    app.command(_name, short_help=_summary)(with_one_line_errors(_command))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"wdsloader {version('wdsloader')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Build, check and inspect WebDataset shards for image and video editing.

    \b
    Example:
      wdsloader build pairs.csv shards
      wdsloader stats shards
    """


def main(args: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names in the data may not fit its encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(args=args, prog_name="wdsloader")
