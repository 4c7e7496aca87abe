"""`Options`: the one declaration of the loader's options, with their types and defaults."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch

from wdsloader.basics.checks import Problems, check_keywords, settle
from wdsloader.dataset.shards import DataOption
from wdsloader.fields.dropout import Dropout
from wdsloader.fields.field import FieldsOption
from wdsloader.fields.patches import Patches
from wdsloader.geometry.frames import Frames
from wdsloader.geometry.policy import ResizePolicy
from wdsloader.media.image.still import DEFAULT_JPEG_MARGIN
from wdsloader.options.value_checks import CHECKS, Normalize
from wdsloader.plan.inputs import ATTENTION_TOKENS, Leftovers, LossUnit, Mix
from wdsloader.plan.stages import Stage
from wdsloader.runtime.report import OnError
from wdsloader.storage import Transfer

PIXEL_TOKEN_SIZE = (4, 16, 16)


@dataclass(frozen=True, eq=False, repr=False)  # A repr would show the storage's secrets.
class Options:
    """The arguments of `wl.Loader`, whose docstring describes them.

    Each value is valid by itself: making one raises for all that aren't, at once. Whether they go
    together, and suit the data, is checked when a loader is made of them.
    """

    data: DataOption
    _: KW_ONLY
    fields: FieldsOption | None = None
    resize: ResizePolicy | None = None
    frames: Frames | None = None
    batch_size: int | None = None
    max_tokens: int | None = None
    seed: int = 0
    flip: float = 0.0
    dropout: Sequence[Dropout] | None = None
    resampled: bool = False
    dtype: torch.dtype | str = torch.float32
    device: torch.device | str | int | None = None
    token_size: Sequence[int] = PIXEL_TOKEN_SIZE
    tokens: str | Sequence[str] | None = None
    pack: bool = False
    attention_tokens: float = ATTENTION_TOKENS
    bucket: bool = True
    leftovers: Leftovers = "pad"
    pad_to: Sequence[int] | None = None
    shuffle: bool = True
    batches_per_epoch: int | None = None
    mix: Mix = "sample"
    stages: Sequence[Stage] | None = None
    loss_unit: LossUnit = "pixel"
    rank: int | None = None
    world_size: int | None = None
    ranks_per_node: int | None = None
    group: Any = None
    accumulate: int = 1
    prompt_dropout: float = 0.0
    prompt_bytes: int | None = None
    patches: Patches | str | Sequence[str] | None = None
    transform: Callable[..., Any] | None = None
    normalize: Normalize | None = None
    jpeg_margin: float = DEFAULT_JPEG_MARGIN
    threads: int | None = None
    prefetch_bytes: int = 2 * 2**30
    on_error: OnError = "skip"
    max_errors: int | float | None = None
    new_mix: bool = False
    storage_options: Mapping[str, Any] | None = None
    transfer: Transfer | None = None

    def __post_init__(self) -> None:
        problems = Problems()
        for name, check in CHECKS.items():
            value = getattr(self, name)
            if value is not None or DEFAULTS[name] is not None:
                with problems.noting():
                    settle(self, **{name: check(name, value)})
        problems.refuse()

    def is_set(self, name: str) -> bool:
        """Whether an option differs from its default."""
        value = getattr(self, name)
        default = DEFAULTS[name]
        if default is None:
            return value is not None
        return value != default


DEFAULTS = {option.name: option.default for option in fields(Options)}

_LoaderArguments = ParamSpec("_LoaderArguments")
_Self = TypeVar("_Self")


def takes_arguments_of(
    make: Callable[_LoaderArguments, Options],
) -> Callable[
    [Callable[[_Self, Options], None]], Callable[Concatenate[_Self, _LoaderArguments], None]
]:
    """Turns `__init__(self, options)` into one whose callers give the options as arguments.

    Type checkers, `help` and `inspect.signature` see those arguments.
    """

    def decorate(init: Callable[[_Self, Options], None]) -> Any:
        @functools.wraps(Options.__init__, assigned=["__annotations__"])
        def __init__(self: _Self, *arguments: Any, **keywords: Any) -> None:
            check_keywords("Loader", keywords, DEFAULTS)
            init(self, make(*arguments, **keywords))

        return __init__

    return decorate
