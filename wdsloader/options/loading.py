"""Checks the loader's options, alone and against each other. `given` holds them all by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

from wdsloader.checks import (
    check_bool,
    check_int,
    check_ints,
    check_names,
    check_number,
    check_positive,
    check_probability,
)
from wdsloader.errors import logger
from wdsloader.fields.cpu_decoder import CpuDecoder
from wdsloader.fields.dropout import as_dropouts
from wdsloader.fields.field import dtype_name
from wdsloader.fields.kind import BatchField
from wdsloader.fields.packed import Packed
from wdsloader.fields.padded import Padded
from wdsloader.fields.patches import as_patches
from wdsloader.fields.recipe import Recipe
from wdsloader.geometry.frames import ALL_FRAMES, check_frames
from wdsloader.geometry.policy import ResizePolicy, alternatives, as_policy
from wdsloader.geometry.template import Template
from wdsloader.media.output import ARRAY_DTYPES, UINT8, PixelFormat
from wdsloader.plan.stages import as_stages
from wdsloader.plan.types import PlanOptions
from wdsloader.runtime.device import check_device
from wdsloader.runtime.feed import Resources
from wdsloader.runtime.transform import as_sample_function

Normalize = tuple[float | Sequence[float], float | Sequence[float]]


def make_resources(given: SimpleNamespace) -> Resources:
    """0 threads stand for the default, which is known only once the ranks are."""
    return Resources(
        optional_int("threads", given.threads) or 0,
        check_int("prefetch_bytes", given.prefetch_bytes),
        None if given.device is None else check_device(given.device),
    )


def make_recipe(given: SimpleNamespace) -> Recipe:
    check_frames(given.frames)
    pack = check_bool("pack", given.pack)
    tokens = () if given.tokens is None else check_names("tokens", given.tokens)
    if len(set(tokens)) < len(tokens):
        raise ValueError(f"tokens names a field twice: {list(tokens)}")
    if check_number("jpeg_margin", given.jpeg_margin) < 1:
        raise ValueError(f"jpeg_margin must be at least 1, not {given.jpeg_margin}")
    return Recipe(
        policy=as_policy(given.resize),
        frames=given.frames or ALL_FRAMES,
        format=_pixel_format(given.dtype, given.normalize),
        flip=check_probability("flip", given.flip),
        prompt_dropout=check_probability("prompt_dropout", given.prompt_dropout),
        dropout=as_dropouts(given.dropout),
        prompt_bytes=optional_int("prompt_bytes", given.prompt_bytes),
        patches=as_patches(given.patches),
        transform=as_sample_function(given.transform),
        pad_to=given.pad_to,
        decoder=CpuDecoder(given.jpeg_margin),
        layout=Packed if pack else Padded,
        pack=pack,
        tokens=tokens,
        token_size=check_ints("token_size", given.token_size, "(t, h, w)"),
        on_device=given.device is not None and check_device(given.device).type != "cpu",
    )


def with_own(recipe: Recipe, own: Any) -> Recipe:
    """With the `resize` and `frames` of a stage or a data set, where it has them."""
    policy = recipe.policy if own.resize is None else as_policy(own.resize)
    return replace(recipe, policy=policy, frames=own.frames or recipe.frames)


def stage_recipes(given: SimpleNamespace, recipe: Recipe) -> list[Recipe]:
    """The loader's own, and then each stage's."""
    return list(accumulate(as_stages(given.stages), with_own, initial=recipe))


def crops_leftovers(policy: ResizePolicy, options: PlanOptions) -> bool:
    may_pad = options.bucket and not options.pack and options.leftovers == "pad"
    return may_pad and all(isinstance(one, Template) for one in alternatives(policy))


def _pixel_format(dtype: Any, normalize: Normalize | None) -> PixelFormat:
    name = dtype_name(dtype)
    if name not in ARRAY_DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(ARRAY_DTYPES)}, not {dtype!r}")
    if name == "uint8":
        if normalize is not None:
            raise ValueError(
                "uint8 batches are not normalised: drop normalize, or take a float dtype"
            )
        return UINT8
    normalize = (0.5, 0.5) if normalize is None else normalize
    if not isinstance(normalize, list | tuple) or len(normalize) != 2:
        raise ValueError(f"normalize must be (mean, std) on the 0..1 scale, not {normalize!r}")
    mean = _per_channel("normalize's mean", normalize[0], check_number)
    if not all(0 <= value <= 1 for value in mean):
        raise ValueError(f"normalize is on the 0..1 scale, but its mean is {normalize[0]!r}")
    return PixelFormat(name, mean, _per_channel("normalize's std", normalize[1], check_positive))


def _per_channel(name: str, value: Any, check: Callable[[str, Any], float]) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value  # arrays and tensors
    values = value if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, 3):
        raise ValueError(f"{name} must be one number or three, not {value!r}")
    return tuple(check(name, number) for number in values) * (3 // len(values))


def warn_of_doubtful_options(
    given: SimpleNamespace, fields: Mapping[str, BatchField], recipe: Recipe
) -> None:
    are_latents = not any(field.kind.is_aligned and field.kind.lead for field in fields.values())
    if are_latents and given.max_tokens and recipe.token_size == (4, 16, 16):
        logger.warning(
            "max_tokens counts latents by token_size=(4, 16, 16), which is meant for pixels, so "
            "batches get far too many rows. Give your model's patch size, in cells of the latent: "
            "token_size=(1, 2, 2) for Flux, Qwen-Image and Wan."
        )
    dropped = {"prompt", *(name for case in recipe.dropout for name in case.fields)}
    arrays = [name for name, field in fields.items() if field.kind.name == "array"]
    kept = [name for name in arrays if name not in dropped]
    share = sum(case.p for case in recipe.dropout if "prompt" in case.fields and kept == arrays)
    if kept and (recipe.prompt_dropout or share):
        logger.warning(
            "%s blanks `prompt`, but leaves %s untouched. If that is the prompt's embedding, "
            "guidance is never trained: use dropout=[wl.Dropout(%g, %r)] instead.",
            "prompt_dropout" if recipe.prompt_dropout else "dropout", " and ".join(kept),
            recipe.prompt_dropout or share, ["prompt", *kept],
        )  # fmt: skip


def optional_int(name: str, value: Any) -> int | None:
    return None if value is None else check_int(name, value)
