"""Still pictures: bytes to upright sRGB pixels."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from wdsloader.errors import SampleFault
from wdsloader.geometry.geometry import Geometry, Size
from wdsloader.limits import MAX_PIXELS
from wdsloader.media.formats import CLIP_FORMATS, Data, identify, looks_like_picture
from wdsloader.media.image import compiled
from wdsloader.media.image.colour import changes_colour, with_channels
from wdsloader.media.image.headers import PARSERS, Header, read_header
from wdsloader.media.image.jpeg import decode_jpeg, is_plain, jpeg_decoder
from wdsloader.media.image.pillow import decode_with_pillow, read_pillow_header
from wdsloader.media.image.png import decode_png
from wdsloader.media.masks import Layers, MaskReader
from wdsloader.media.orientation import UPRIGHT, turn_upright, upright_size
from wdsloader.media.output import BoundCall, Output, PixelFormat, PlainBinder
from wdsloader.media.packing import gunzipped
from wdsloader.media.resample.render import bind_render, bind_render_file, render
from wdsloader.media.resample.scaling import whole_file_drawing

DEFAULT_JPEG_MARGIN = 1.5

_MIN_REDUCED_SIDE = 8  # below this, libjpeg's scales can't be told apart by the size they give
_MIN_YCBCR_SHRINKAGE = 1.5  # nearer the stored size, scaling planes saves nothing
_KEEPS_CORNER = (1, 5)  # orientations that leave the first pixel first


def decode_image(data: Data, *, mask: MaskReader | None = None, alpha: bool = False) -> np.ndarray:
    """Uint8 (H, W, 3) on white, or with `alpha` (H, W, 4). It is the caller's to keep.

    Of an animation, the first frame.
    """
    data = gunzipped(data)
    format, header = _inspect(data)
    stored = _decode(format, data, header, mask=mask, alpha=alpha)
    picture = with_channels(turn_upright(stored, header.orientation), 4 if alpha else 3)
    return np.require(picture, requirements=("C", "W"))


def bind_image(
    data: Data,
    outputs: Sequence[Output],
    size: Size,
    *,
    jpeg_margin: float = DEFAULT_JPEG_MARGIN,
    mask: MaskReader | None = None,
) -> BoundCall:
    """Decode once and draw into frame 0 of every output. Run the step on the thread that bound it.

    `size` is the upright size that the index states. A JPEG is decoded at 1/2, 1/4 or 1/8 scale
    where that still leaves `jpeg_margin` times the size that every output scales it to. Where only
    the full scale does, its Y, Cb and Cr planes may be scaled before they become RGB.
    """
    shrinkage = _shrinkage(size, outputs)
    room = shrinkage / jpeg_margin
    format = None if mask else _drawn_in_one_call(data, size)
    if format:
        reduction = _reduction(size, UPRIGHT, room) if format == "jpeg" else 1
        as_ycbcr = shrinkage >= max(jpeg_margin, _MIN_YCBCR_SHRINKAGE)
        decoder = compiled.MODULES[format].decoder
        if draw := bind_render_file(decoder, data, size, reduction, outputs, as_ycbcr):
            return lambda: draw() or _bind_any(data, outputs, size, room, mask)()
    return _bind_any(data, outputs, size, room, mask)


def plain_jpeg_binder(format: PixelFormat, jpeg_margin: float) -> PlainBinder | None:
    """`bind_image` for the whole of many ordinary JPEGs, with all that they share settled once."""
    if not compiled.in_kernel("jpeg"):
        return None
    is_bare = compiled.MODULES["jpeg"].is_bare
    draw, mix, encoding = whole_file_drawing(compiled.MODULES["jpeg"].decoder, format)

    def bind(data: Data, size: Size, out: np.ndarray, geometry: Geometry, flip: bool) -> Any:
        is_plain = not geometry.rotated and geometry.fill is None and len(out) == 3
        if not (is_plain and size[0] * size[1] <= MAX_PIXELS and is_bare(data, size)):
            return None
        resized, filter = geometry.resized, geometry.filter
        reduction, as_ycbcr = _jpeg_scale(size, (*resized,), filter, jpeg_margin)
        own_mix = mix if as_ycbcr else b""
        window = out[:, 0], resized, geometry.offset, filter, flip, own_mix, encoding
        return functools.partial(draw, data, size, reduction, (window,))

    return bind


@functools.lru_cache(4096)
def _jpeg_scale(size: Size, resized: Size, filter: str, jpeg_margin: float) -> tuple[int, bool]:
    """As `bind_image` chooses: the reduction, and whether planes are scaled before they are RGB."""
    whole = Output(np.empty(0), Geometry(resized, (0, 0), resized, filter), size)
    shrinkage = _shrinkage(size, [whole])
    as_ycbcr = shrinkage >= max(jpeg_margin, _MIN_YCBCR_SHRINKAGE)
    return _reduction(size, UPRIGHT, shrinkage / jpeg_margin), as_ycbcr


def _drawn_in_one_call(data: Data, size: Size) -> str | None:
    """The format, if the kernel has its decoder and the picture is upright sRGB of this size."""
    if compiled.in_kernel("jpeg") and compiled.MODULES["jpeg"].is_bare(data, size):
        return "jpeg" if size[0] * size[1] <= MAX_PIXELS else None
    format = identify(data) if looks_like_picture(data) else ""
    if not compiled.in_kernel(format):
        return None
    header = read_header(format, data)
    if (header.size, header.orientation) != (size, UPRIGHT) or header.progressive:
        return None
    return None if changes_colour(header.profile, header.channels) else format


def _bind_any(
    data: Data, outputs: Sequence[Output], size: Size, room: float, mask: MaskReader | None
) -> BoundCall:
    data = gunzipped(data)
    format, header = _inspect(data)
    height, width = upright_size(header.size, header.orientation)
    if (height, width) != size:
        raise SampleFault(
            f"does not match the index: it is {height}x{width}, not {size[0]}x{size[1]}; "
            "run `wdsloader index` on its folder"
        )
    reduction = _reduction(size, header.orientation, room) if format == "jpeg" else 1
    extent = (height / reduction, width / reduction) if reduction > 1 else None
    alpha = any(output.has_alpha for output in outputs)

    def draw_any() -> None:
        stored = _decode(format, data, header, reduction, reuse=True, mask=mask, alpha=alpha)
        picture = turn_upright(stored, header.orientation)
        for output in outputs:
            render(picture, output, extent=extent)

    if format != "jpeg" or mask or header.orientation != UPRIGHT or not is_plain(header):
        return draw_any
    picture, decode = jpeg_decoder(header, reduction, reuse=True)
    steps = [bind_render(picture, output, extent=extent) for output in outputs]

    def draw_plain_jpeg() -> None:
        try:
            is_sound = decode(data).shape == picture.shape
        except ValueError:
            is_sound = False
        for step in steps if is_sound else [draw_any]:
            step()

    return draw_plain_jpeg


def _inspect(data: Data) -> tuple[str, Header]:
    format = identify(data)
    if format in CLIP_FORMATS:
        raise SampleFault("is a video, not an image")
    return format, (read_header if format in PARSERS else read_pillow_header)(format, data)


def _decode(
    format: str,
    data: Data,
    header: Header,
    reduction: int = 1,
    reuse: bool = False,
    mask: MaskReader | None = None,
    alpha: bool = False,
) -> np.ndarray:
    if format == "jpeg":
        picture = decode_jpeg(data, header, reduction, reuse)
        picture = mask.levels(Layers(picture)) if mask else picture
    elif format == "png":
        picture = decode_png(data, header, mask, reuse, alpha)
    else:
        picture = decode_with_pillow(format, data, header.profile, mask, alpha)
    height, width = header.size
    if picture.shape[:2] != (-(-height // reduction), -(-width // reduction)):
        raise SampleFault(f"is corrupt: it does not decode to the {height}x{width} that it states")
    return picture


def _shrinkage(size: Size, outputs: Sequence[Output]) -> float:
    """How many times smaller than `size` the largest output is, on either axis."""
    least = math.inf
    for output in outputs:
        geometry = output.geometry
        if geometry.filter in ("nearest", "bilinear_aliased"):  # These pick out single pixels.
            return 1
        rows, columns = geometry.resized[::-1] if geometry.rotated else geometry.resized
        down, across = output.box.size
        least = min(least, down * size[0] / rows, across * size[1] / columns)
    return least


def _reduction(size: Size, orientation: int, room: float) -> int:
    height, width = size
    for reduction in (8, 4, 2) if room >= 2 else ():
        # A last row that is only partly picture must not be turned into the first.
        keeps_edges = height % reduction == 0 == width % reduction or orientation in _KEEPS_CORNER
        if keeps_edges and reduction <= min(room, min(size) / _MIN_REDUCED_SIDE):
            return reduction
    return 1
