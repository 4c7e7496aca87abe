"""Turns the options into what the runtime needs: a `Recipe` for samples, and `Resources`."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

from wdsloader.fields.cpu_decoder import CpuDecoder
from wdsloader.fields.dropout import as_dropouts
from wdsloader.fields.field import dtype_name
from wdsloader.fields.packed import Packed
from wdsloader.fields.padded import Padded
from wdsloader.fields.patches import as_patches
from wdsloader.fields.recipe import Recipe
from wdsloader.geometry.frames import ALL_FRAMES
from wdsloader.geometry.policy import as_policy
from wdsloader.media.output import UINT8, PixelFormat
from wdsloader.options.options import Options
from wdsloader.runtime.device import check_device
from wdsloader.runtime.feed import Resources
from wdsloader.runtime.transform import as_sample_function

_TO_PLUS_MINUS_ONE = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)


def make_resources(given: Options) -> Resources:
    """0 threads stand for the default, which is known only once the ranks are."""
    device = None if given.device is None else check_device(given.device)
    return Resources(given.threads or 0, given.prefetch_bytes, device)


def make_recipe(given: Options) -> Recipe:
    return Recipe(
        policy=as_policy(given.resize),
        frames=given.frames or ALL_FRAMES,
        format=_pixel_format(given),
        flip=given.flip,
        prompt_dropout=given.prompt_dropout,
        dropout=as_dropouts(given.dropout),
        prompt_bytes=given.prompt_bytes,
        patches=as_patches(given.patches),
        transform=as_sample_function(given.transform),
        pad_to=given.pad_to,
        decoder=CpuDecoder(given.jpeg_margin),
        layout=Packed if given.pack else Padded,
        tokens=given.tokens or (),
        token_size=given.token_size,
        on_device=given.device is not None and check_device(given.device).type != "cpu",
    )


def with_own(recipe: Recipe, own: Any) -> Recipe:
    """With the `resize` and `frames` of a stage or a data set, where it has them."""
    policy = recipe.policy if own.resize is None else as_policy(own.resize)
    return replace(recipe, policy=policy, frames=own.frames or recipe.frames)


def stage_recipes(given: Options, recipe: Recipe) -> list[Recipe]:
    """The loader's own, and then each stage's."""
    return list(accumulate(given.stages or (), with_own, initial=recipe))


def _pixel_format(given: Options) -> PixelFormat:
    name = dtype_name(given.dtype)
    if name == "uint8":
        return UINT8
    mean_and_std: Any = given.normalize or _TO_PLUS_MINUS_ONE
    return PixelFormat(name, *mean_and_std)
