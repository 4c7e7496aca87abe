"""YAML recipes, whose keys are the loader's own options."""

import os
from pathlib import Path
from typing import Any

import wdsloader  # for `Loader`, which it loads on first use: the loader imports this package
from wdsloader.config.converter import Converter
from wdsloader.config.document import RecipeError, entries, parse
from wdsloader.config.recipe_file import read_options

__all__ = ["read_config"]


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A recipe as keyword arguments for `Loader`. Only the options that the file sets are there.

    `path` is a YAML file, or the name of a ready recipe such as `"univideo"`.
    """
    return read_options(wdsloader.Loader, path)


def parse_option(name: str, text: str) -> dict[str, Any]:
    """One line of a recipe. Relative paths start at the working directory."""
    try:
        found = entries(parse(f"{name}: {text}".encode()), "")
        return Converter(Path.cwd()).arguments(wdsloader.Loader, found, "")
    except (RecipeError, RecursionError) as error:
        raise ValueError(str(error)) from None
