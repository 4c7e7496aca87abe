"""Finds a recipe by its path or name, and makes a loader from it."""

import errno
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from wdsloader.basics.checks import Problems, check_keywords
from wdsloader.config.converter import Converter, parameters
from wdsloader.config.document import KeyValue, RecipeError, entries, parse
from wdsloader.dataset.shards import Shards, split_data
from wdsloader.errors import DataError

VERSION = 1

_MAX_BYTES = 2**20
_READY = Path(__file__).parent / "ready"  # a link to configs/, whose files a wheel holds here

Made = TypeVar("Made")


def read_options(loader: type, path: str | os.PathLike[str]) -> dict[str, Any]:
    """`loader`'s annotations say what each key takes."""
    source, folder = _find(os.fspath(path))
    with open(source, "rb") as file:
        text = file.read(_MAX_BYTES + 1)
    converter = Converter(folder)
    with _naming(path):
        if len(text) > _MAX_BYTES:
            raise RecipeError(f"is over {_MAX_BYTES:,} bytes, the limit for a recipe")
        found = entries(parse(text), "")
        # First, since a newer format's keys would otherwise be reported as misspelt.
        if stated := found.pop("version", None):
            _check_version(converter.convert(stated.value, int, "version"), stated)
    options: dict[str, Any] = {}
    problems = Problems()
    for name, entry in found.items():
        with problems.noting(), _naming(path):
            options |= converter.arguments(loader, {name: entry}, "")
    problems.refuse()
    return options


@contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except RecipeError as error:
        raise ValueError(error.in_file(path)) from None
    except RecursionError:
        raise ValueError(f"{path}: is nested too deeply, or an alias holds itself") from None


def _check_version(version: int, stated: KeyValue) -> None:
    if version > VERSION:
        raise RecipeError(
            f"version must be {VERSION}, not {version}. Upgrade wdsloader", stated.key
        )
    if version < VERSION:
        raise RecipeError(f"version must be {VERSION}, not {version}", stated.key)


def make_loader(
    cls: Callable[..., Made],
    loader: type,
    path: str | os.PathLike[str],
    overrides: Mapping[str, Any],
) -> Made:
    """`cls` is `loader` or a subclass of it."""
    options = read_options(loader, path) | dict(overrides)
    if cls is loader:  # A subclass may take more.
        check_keywords("from_config", overrides, parameters(loader))
    if options.get("data") is None:
        raise ValueError(f"{path}: data is not set. Add it, or pass data=... to from_config")
    try:
        if "data" not in overrides:
            _check_overrides(split_data(options["data"]), overrides)
        return cls(**options)
    except DataError:
        raise
    except (TypeError, ValueError) as error:
        changed = f", with {', '.join(overrides)} overridden" if overrides else ""
        raise ValueError(f"{path}{changed}: {error}") from error


def _check_overrides(sets: Sequence[Shards], overrides: Mapping[str, Any]) -> None:
    idle = [
        name
        for name in ("fields", "resize", "frames", "batch_size")
        if overrides.get(name) is not None and all(getattr(one, name) for one in sets)
    ]
    if idle:
        raise ValueError(
            f"every data set of the recipe has its own {' and '.join(idle)}, so the keyword would "
            "do nothing. Change a copy of the recipe, or pass data= too"
        )


def _find(path: str) -> tuple[Path, Path]:
    """The file, and the folder at which its relative paths start.

    Only a bare name means a ready recipe: it must not stand in for a user's missing `cosmos.yaml`.
    """
    ready = {file.stem: file for file in sorted(_READY.glob("*.yaml"))}
    if path in ready and not os.path.isfile(path):
        return ready[path], Path.cwd() / "configs"
    if not os.path.exists(path):
        problem = f"No such file, and not the name of a ready recipe ({', '.join(ready)})"
        raise FileNotFoundError(errno.ENOENT, problem, path)
    return Path(path), Path(path).absolute().parent
