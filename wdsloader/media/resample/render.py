"""Draw a decoded picture into its place in a batch, following the whole of its `Geometry`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from wdsloader.geometry.geometry import ROTATION_BORDER, Box, Geometry, Size
from wdsloader.media.formats import Data
from wdsloader.media.image.colour import to_srgb
from wdsloader.media.output import BoundCall, Output
from wdsloader.media.resample.scaling import (
    bind_decoding,
    bind_resample,
    bind_resample_ycbcr,
    normalisation_table,
    resample,
    resample_ycbcr,
)

_MID_GREY = 128
_MAX_WINDOWS = 2  # as in kernel/module.c


def render(
    picture: np.ndarray,
    output: Output,
    index: int = 0,
    *,
    extent: tuple[float, float] | None = None,
) -> None:
    """Draw an upright uint8 (H, W, C) picture into frame `index` of `output`, in one resampling.

    A picture decoded at reduced scale comes with the `extent` of the array that it truly covers.
    """
    if output.has_alpha:
        alpha = picture[..., 3:]
        if not alpha.size:
            alpha = np.full_like(picture[..., :1], 255)
        only_alpha = replace(output, pixels=output.pixels[3:], format=output.format.of_alpha)
        render(alpha, only_alpha, index, extent=extent)
        output = replace(output, pixels=output.pixels[:3])
    elif picture.shape[2] == 4:  # Another output keeps its alpha.
        picture = to_srgb(np.ascontiguousarray(picture))

    box = output.box.in_pixels(*extent or picture.shape[:2])
    if output.geometry.rotated:
        picture, box = _turned(picture, box, output)
    out, offset = _fill_margins(output, index)
    if not out.size:
        return
    if picture.shape[2] == 4:
        from wdsloader.media.resample.torch_path import resample_visible, store_levels

        resized, filter = output.geometry.resized, output.geometry.filter
        levels = resample_visible(picture, box, resized, offset, out.shape[1:], filter)
        store_levels(levels, out, output.flip, normalisation_table(output.format))
    else:
        resample(picture, out, box=box, **_window(output, offset))


def bind_render(
    picture: np.ndarray, output: Output, *, extent: tuple[float, float] | None
) -> BoundCall:
    """`render` into frame 0, of a contiguous picture whose pixels need not be there yet."""
    geometry = output.geometry
    if geometry.rotated or geometry.fill is not None or output.has_alpha:
        return partial(render, picture, output, extent=extent)
    box = output.box.in_pixels(*extent or picture.shape[:2])
    return bind_resample(picture, output.pixels[:, 0], box=box, **_window(output, geometry.offset))


def is_one_step(geometry: Geometry) -> bool:
    """Whether a single call of the kernel can draw it."""
    return not geometry.rotated and geometry.filter != "lanczos_exact"


def bind_render_file(
    decoder: object,
    data: Data,
    size: Size,
    reduction: int,
    outputs: Sequence[Output],
    as_ycbcr: bool,
) -> BoundCall | None:
    """`bind_decoding` of an upright file into frame 0. None if one call can't draw them."""
    if not 0 < len(outputs) <= _MAX_WINDOWS or any(len(one.pixels) != 3 for one in outputs):
        return None
    windows = []
    for output in outputs:
        out, offset = _fill_margins(output, 0)
        if not (is_one_step(output.geometry) and out.size):
            return None
        windows.append((output, out, offset))
    return bind_decoding(decoder, data, size, reduction, windows, as_ycbcr)


def bind_render_ycbcr(
    planes: Sequence[np.ndarray], output: Output, index: int = 0, **colour: Any
) -> BoundCall:
    """As `render`, from upright planes. `colour` is for `bind_resample_ycbcr`."""
    if output.geometry.rotated or output.has_alpha:

        def through_rgb() -> None:
            size = planes[0].shape
            upright = np.empty((3, *size), np.uint8)
            resample_ycbcr(planes, upright, resized=size, filter="bicubic", **colour)
            render(upright.transpose(1, 2, 0), output, index)

        return through_rgb
    out, offset = _fill_margins(output, index)
    if not out.size:
        return lambda: None
    box = output.box.in_pixels(*planes[0].shape)
    return bind_resample_ycbcr(planes, out, box=box, **_window(output, offset), **colour)


def _window(output: Output, offset: Size) -> dict[str, Any]:
    return {
        "resized": output.geometry.resized,
        "offset": offset,
        "filter": output.geometry.filter,
        "flip": output.flip,
        "format": output.format,
    }


def _turned(picture: np.ndarray, box: Box, output: Output) -> tuple[np.ndarray, Box]:
    """The picture a quarter anticlockwise between its borders, and the box that takes those in."""
    first_row = max(round(box.top), 0)
    rows = picture[first_row : max(round(box.bottom), first_row + 1)]
    height, width, channels = rows.shape
    border = ROTATION_BORDER * box.size[0] / output.frame[0]  # It is given in the frame's pixels.
    added = math.ceil(border)
    level = 0 if len(output.pixels) == 1 else _MID_GREY  # A mask marks nothing there.
    turned = np.full((channels, width, height + 2 * added), level, np.uint8).transpose(1, 2, 0)
    turned[:, added:-added] = np.rot90(rows)
    shift = added - first_row
    left, right = box.top + shift - border, box.bottom + shift + border
    return turned, Box(width - box.right, left, width - box.left, right)


def _fill_margins(output: Output, index: int) -> tuple[np.ndarray, Size]:
    """Paint what the picture leaves bare. Returns the rest, and its offset in `resized`."""
    geometry = output.geometry
    out = output.pixels[:, index]
    if geometry.fill is None:
        return out, geometry.offset

    channels, height, width = out.shape
    y, x = geometry.offset
    top, bottom = max(-y, 0), min(geometry.resized[0] - y, height)
    left, right = max(-x, 0), min(geometry.resized[1] - x, width)
    level = geometry.fill if channels == 3 else 0  # a mask marks nothing outside its picture
    colour = normalisation_table(output.format)[:channels, level, None, None]
    if output.flip:
        left, right = width - right, width - left
    out[:, :top] = out[:, bottom:] = colour
    out[:, top:bottom, :left] = out[:, top:bottom, right:] = colour
    return out[:, top:bottom, left:right], (max(y, 0), max(x, 0))
