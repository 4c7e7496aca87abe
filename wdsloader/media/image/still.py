"""Still pictures: bytes to upright sRGB pixels."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from wdsloader.errors import SampleFault
from wdsloader.geometry.geometry import EXACT_FILTERS, WHOLE, Box, Geometry, Size
from wdsloader.limits import MAX_PIXELS
from wdsloader.media.compressed import gunzipped
from wdsloader.media.formats import CLIP_FORMATS, Data, identify, looks_like_picture
from wdsloader.media.image import compiled
from wdsloader.media.image.colour import changes_colour, with_channels
from wdsloader.media.image.headers import PARSERS, Header, read_header
from wdsloader.media.image.jpeg import decode_jpeg, is_plain, jpeg_decoder
from wdsloader.media.image.pillow import decode_with_pillow, read_pillow_header
from wdsloader.media.image.png import decode_png
from wdsloader.media.masks import Layers, MaskReader
from wdsloader.media.orientation import UPRIGHT, turn_upright, upright_size
from wdsloader.media.output import BoundCall, Output, PixelFormat, PlainDrawer, PlainPicture
from wdsloader.media.resample.render import bind_render, bind_render_file, is_one_step, render
from wdsloader.media.resample.scaling import file_drawing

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
    shrinkage = min(_output_shrinkage(size, output) for output in outputs)
    room = shrinkage / jpeg_margin
    if not mask and (format := _drawn_in_one_call(data, size)):
        reduction = _reduction(format, size, UPRIGHT, room)
        as_ycbcr = shrinkage >= max(jpeg_margin, _MIN_YCBCR_SHRINKAGE)
        decoder = compiled.MODULES[format].decoder
        if draw := bind_render_file(decoder, data, size, reduction, outputs, as_ycbcr):
            return lambda: draw() or _bind_any(data, outputs, size, room, mask)()
    return _bind_any(data, outputs, size, room, mask)


def plain_jpeg_drawer(format: PixelFormat, jpeg_margin: float) -> PlainDrawer | None:
    """Draws many ordinary JPEGs as `bind_image` would, in one compiled call."""
    if not compiled.in_kernel("jpeg"):
        return None
    is_bare = compiled.MODULES["jpeg"].is_bare
    draw_files, mix, encoding = file_drawing(compiled.MODULES["jpeg"].decoder, format)

    def settle(size: Size, geometry: Geometry, edges: list[float]) -> tuple[int, Any] | None:
        """The reduction and the end of the window's arguments, if it is ordinary enough."""
        if not is_one_step(geometry) or geometry.fill is not None or math.prod(size) > MAX_PIXELS:
            return None
        shown: tuple[float, float] = size
        part: tuple[Any, ...] = ()
        if (box := Box(*edges)) != WHOLE:
            box = box.in_pixels(*size)
            shown, part = box.size, (box.size, box[:2])
        resized, filter = (*geometry.resized,), geometry.filter
        reduction, as_ycbcr = _jpeg_scale(size, shown, resized, filter, jpeg_margin)
        return reduction, (mix if as_ycbcr else b"", encoding, *part)

    def draw(pictures: Iterable[PlainPicture]) -> Iterable[int]:
        files = {}  # by position
        last, settled = None, None
        for position, (data, size, out, geometry, flip, edges) in enumerate(pictures):
            if data is None or len(out) != 3:
                continue
            if (size, geometry, edges) != last:  # Pictures of a batch are mostly alike.
                last, settled = (size, geometry, edges), settle(size, geometry, edges)
            if settled and is_bare(data, size):
                reduction, rest = settled
                window = out, geometry.resized, geometry.offset, geometry.filter, flip, *rest
                files[position] = data, size, reduction, (window,)
        return itertools.compress(files, draw_files(tuple(files.values())))

    return draw


@functools.lru_cache(4096)
def _jpeg_scale(
    size: Size, shown: tuple[float, float], resized: Size, filter: str, jpeg_margin: float
) -> tuple[int, bool]:
    """As `bind_image` chooses: the reduction, and whether planes are scaled before they are RGB."""
    shrinkage = _shrinkage(shown, resized, filter)
    as_ycbcr = shrinkage >= max(jpeg_margin, _MIN_YCBCR_SHRINKAGE)
    return _reduction("jpeg", size, UPRIGHT, shrinkage / jpeg_margin), as_ycbcr


def _drawn_in_one_call(data: Data, size: Size) -> str | None:
    """The format, if the kernel has its decoder and the picture is upright sRGB of this size."""
    if size[0] * size[1] > MAX_PIXELS:
        return None
    if compiled.in_kernel("jpeg") and compiled.MODULES["jpeg"].is_bare(data, size):
        return "jpeg"
    if not looks_like_picture(data) or not compiled.in_kernel(format := identify(data)):
        return None
    header = read_header(format, data)
    if (header.size, header.orientation) != (size, UPRIGHT) or header.progressive:
        return None
    if changes_colour(header.profile, header.channels):
        return None
    return format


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
    reduction = _reduction(format, size, header.orientation, room)
    extent = (height / reduction, width / reduction)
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
        if not is_sound:
            draw_any()
            return
        for step in steps:
            step()

    return draw_plain_jpeg


def _inspect(data: Data) -> tuple[str, Header]:
    format = identify(data)
    if format in CLIP_FORMATS:
        raise SampleFault("is a video, not an image")
    if format in PARSERS:
        return format, read_header(format, data)
    return format, read_pillow_header(format, data)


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
        if mask:
            picture = mask.levels(Layers(picture))
    elif format == "png":
        picture = decode_png(data, header, mask, reuse, alpha)
    else:
        picture = decode_with_pillow(format, data, header.profile, mask, alpha)
    height, width = header.size
    if picture.shape[:2] != (-(-height // reduction), -(-width // reduction)):
        raise SampleFault(f"is corrupt: it does not decode to the {height}x{width} that it states")
    return picture


def _shrinkage(shown: tuple[float, float], resized: Size, filter: str) -> float:
    """How many times smaller a picture becomes, on the axis where that is least."""
    if filter in ("nearest", *EXACT_FILTERS):  # These need every pixel.
        return 1
    return min(shown[0] / resized[0], shown[1] / resized[1])


def _output_shrinkage(size: Size, output: Output) -> float:
    geometry, (height, width) = output.geometry, output.box.in_pixels(*size).size
    if geometry.rotated:
        height, width = width, height
    return _shrinkage((height, width), geometry.resized, geometry.filter)


def _reduction(format: str, size: Size, orientation: int, room: float) -> int:
    if format != "jpeg" or room < 2:
        return 1
    height, width = size
    for reduction in (8, 4, 2):
        # A last row that is only partly picture must not be turned into the first.
        keeps_edges = height % reduction == 0 == width % reduction or orientation in _KEEPS_CORNER
        if keeps_edges and reduction <= min(room, min(size) / _MIN_REDUCED_SIDE):
            return reduction
    return 1
