import os
import pkgutil
import sys
from typing import Annotated, Any

import typer

from shard_tools.cli import flags, loader_flags
from shard_tools.cli.console import counted, print_json, say


def command(
    recipe: Annotated[
        str,
        typer.Argument(
            metavar="RECIPE", help="A YAML recipe, or the name of a ready one such as univideo."
        ),
    ],
    out: Annotated[str, typer.Argument(metavar="OUT", help="The folder of the results.")],
    fn: Annotated[
        str,
        typer.Option(
            metavar="MODULE:NAME",
            help="The function that turns a batch into a dict of tensors. The module may lie in "
            "the working directory.",
        ),
    ],
    data: Annotated[
        str | None,
        typer.Option("--data", metavar="DATA", help="The data set.  [default: the recipe's]"),
    ] = None,
    encoder: Annotated[
        str, typer.Option(metavar="NAME", help="The model's name. Another one is then refused.")
    ] = "",
    variants: Annotated[
        int | None,
        typer.Option(metavar="N", help="Store N draws of crop, flip, window and caption."),
    ] = None,
    settings: loader_flags.SetFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Run a VAE or a text encoder over a data set once, and store the results as a data set.

    The same command goes on after a crash, and after a change encodes only what has changed.

    \b
    Example:
      wdsloader precompute recipe.yaml latents --fn encoders:vae
      torchrun --nproc-per-node 8 -m shard_tools precompute recipe.yaml latents --fn encoders:vae
    """
    from shard_tools.cli.loader_setup import parse_settings
    from shard_tools.precompute.precompute import precompute
    from wdsloader.config import read_config

    options = read_config(recipe) | parse_settings(settings)
    if data:
        options["data"] = data
    if options.get("data") is None:
        raise ValueError(f"{recipe} names no data: add --data, such as a folder of shards")
    options = {"encoder": encoder, "variants": variants} | options
    result = precompute(options.pop("data"), out, _imported(fn), **options)
    if as_json:
        return print_json(result)
    say(f"Encoded {counted(result.encoded, 'sample')}.")
    if result.missing:
        return say(f"Other ranks have {result.missing:,} to go. The last to end finishes {out}.")
    say(f"{out} has {counted(result.samples, 'sample')} in version {result.version}.")
    if result.rejects:
        say(f"Left out: {len(result.rejects):,}. rejects.jsonl in that folder says why.")


def _imported(name: str) -> Any:
    module, _, function = name.partition(":")
    if not function or module.endswith(".py") or os.sep in module:
        raise ValueError(f"--fn is MODULE:NAME, such as encoders:vae for encoders.py, not {name!r}")
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    found = pkgutil.resolve_name(f"{module}:")
    try:
        return pkgutil.resolve_name(name)
    except AttributeError:
        raise ValueError(f"--fn: {found.__name__} has no {function}") from None
