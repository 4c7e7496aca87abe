"""Scale, crop, flip and normalise a picture in one pass, on the fastest path this machine has."""

import functools
import os
import struct
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL

from wdsloader.basics import stopwatch
from wdsloader.geometry.geometry import FILTERS, WHOLE, Box, Size
from wdsloader.media.formats import Data
from wdsloader.media.output import ARRAY_DTYPES, UINT8, BoundCall, Output, PixelFormat

try:
    import wdsloader.media.resample._kernel as _kernel
except ModuleNotFoundError:  # installed without a compiler
    _COMPILED_PATHS: tuple[str, ...] = ()
else:
    _COMPILED_PATHS = _kernel.paths()

BACKENDS = (*_COMPILED_PATHS, "torch")  # those that run here, fastest first

# The shares of red and blue in luma.
MATRICES = {
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
    "smpte240m": (0.212, 0.087),
    "fcc": (0.30, 0.11),
}

# Whether a chroma sample lies on the first luma (row, column) that it covers, or in their middle.
CHROMA_LOCATIONS = {"left": (False, True), "center": (False, False), "topleft": (True, True)}

_MIX_ONE = 1 << 13  # MIX_SHIFT in kernel/job.h


@functools.cache
def backend() -> str:
    """The path in use: "avx512", "avx2", "portable" or "torch". WDSLOADER_KERNEL forces one."""
    name = os.environ.get("WDSLOADER_KERNEL") or BACKENDS[0]
    if name not in BACKENDS:
        raise ValueError(
            f"WDSLOADER_KERNEL is {name!r}, but this installation and processor run only "
            f"{', '.join(BACKENDS)}; choose one of those or unset it"
        )
    return name


def book_resizing() -> None:
    """Put the kernel's time on the stopwatch. Only it can tell that from a decoder's."""
    if _COMPILED_PATHS:
        stopwatch.book("resizing", _kernel.collect_seconds())


def supports_ycbcr() -> bool:
    """Whether `resample_ycbcr` can run. It exists only in the compiled kernel."""
    return backend() != "torch"


def normalisation(format: PixelFormat) -> tuple[np.ndarray, np.ndarray]:
    """Float32 (centre, scale), each (3,): a level is stored as (level - centre) * scale.

    No compiler can fuse a subtraction with the multiplication after it, so every device gives the
    same bits. 16-bit types are that float32 value rounded to nearest even.
    """
    centre = 255 * np.array(format.mean, np.float64)
    scale = 1 / (255 * np.array(format.std, np.float64))
    return centre.astype(np.float32), scale.astype(np.float32)


def channel_affine(format: PixelFormat) -> np.ndarray:
    """`normalisation` as (2, 4), with a column for alpha."""
    colours, alpha = np.stack(normalisation(format)), np.stack(normalisation(format.of_alpha))
    return np.hstack([colours, alpha[:, :1]])


@functools.lru_cache(maxsize=64)
def normalisation_table(format: PixelFormat) -> np.ndarray:
    """What each channel's levels are stored as: read-only (3, 256) of the format's array type."""
    levels: np.ndarray = np.tile(np.arange(256, dtype=np.float32), (3, 1))
    if format.dtype != "uint8":
        centre, scale = normalisation(format)
        levels = (levels - centre[:, None]) * scale[:, None]
    if format.dtype == "bfloat16":
        bits = levels.view(np.uint32)
        levels = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    table = levels.astype(ARRAY_DTYPES[format.dtype])
    table.flags.writeable = False
    return table


def resample(picture: np.ndarray, out: np.ndarray, **options: Any) -> None:
    """`bind_resample`, run at once."""
    bind_resample(picture, out, **options)()


def resample_ycbcr(planes: Sequence[np.ndarray], out: np.ndarray, **options: Any) -> None:
    """`bind_resample_ycbcr`, run at once."""
    bind_resample_ycbcr(planes, out, **options)()


def bind_resample(
    picture: np.ndarray,
    out: np.ndarray,
    *,
    resized: Size,
    offset: Size = (0, 0),
    filter: str,
    flip: bool = False,
    format: PixelFormat = UINT8,
    box: Box | None = None,
) -> BoundCall:
    """Write the window at `offset` of `picture` scaled to `resized`, as Pillow would, into `out`.

    `picture` is uint8 (H, W, C) and `out` is (C, h, w) with a contiguous last axis; each C is 1 or
    3. Grey is repeated into three channels, and colour into one channel gives luma. With a `box`,
    in pixels, only that part is scaled to `resized`. `flip` mirrors `out`.
    A contiguous `picture` is not read until the step runs.
    """
    if picture.ndim != 3 or picture.shape[2] not in (1, 3) or picture.dtype != np.uint8:
        raise ValueError(
            f"picture must be uint8 (H, W, 1 or 3), not {picture.dtype} {picture.shape}"
        )
    height, width, channels = picture.shape
    box = Box(*box or (0, 0, height, width))
    _check_box(box, height, width)
    _check_window(out, resized, offset, filter, format)

    if filter == "lanczos_exact":
        axis = _pillows_first_axis(box.size, resized)
        rest: dict[str, Any] = {"resized": resized, "offset": offset, "flip": flip}
        return bind_axis_by_axis(
            picture, out, axis, box=box, filter="lanczos", format=format, **rest
        )
    if backend() == "torch":
        from wdsloader.media.resample.torch_path import resample_levels, store_levels

        def with_torch() -> None:
            began = time.thread_time()
            levels = resample_levels(picture, box, resized, offset, out.shape[1:], filter)
            store_levels(levels, out, flip, normalisation_table(format))
            stopwatch.book("resizing", time.thread_time() - began)

        return with_torch

    if picture.strides[1:] == (channels, 1):
        arrays = [picture]
    elif picture.strides[1] == 1:  # a view of planar data
        arrays = [picture[:, :, channel] for channel in range(channels)]
    else:
        arrays = [np.ascontiguousarray(picture)]
    planes = tuple([(array, box.size, box[:2]) for array in arrays])
    mix = _RGB_TO_LUMA if channels > len(out) else b""
    window = (out, resized, offset, filter, flip, mix, _encoding(format))
    return functools.partial(_kernel.resample, backend(), planes, *window)


def bind_axis_by_axis(
    picture: np.ndarray,
    out: np.ndarray,
    first_axis: int,
    *,
    box: Box,
    resized: Size,
    offset: Size,
    filter: str,
    **writing: Any,
) -> BoundCall:
    """`bind_resample` in a chosen order. Levels are clipped in between, so the order shows."""
    height, width, channels = picture.shape
    rows, columns = out.shape[1:]
    if first_axis == 0:
        between = np.empty((channels, rows, width), np.uint8)
        first = Box(box.top, 0, box.bottom, width), (resized[0], width), (offset[0], 0)
        second = Box(0, box.left, rows, box.right), (rows, resized[1]), (0, offset[1])
    else:
        between = np.empty((channels, height, columns), np.uint8)
        first = Box(0, box.left, height, box.right), (height, resized[1]), (0, offset[1])
        second = Box(box.top, 0, box.bottom, columns), (resized[0], columns), (offset[0], 0)

    def bind(source: np.ndarray, to: np.ndarray, step: Any, **options: Any) -> BoundCall:
        box, resized, offset = step
        return bind_resample(
            source, to, box=box, resized=resized, offset=offset, filter=filter, **options
        )

    steps = bind(picture, between, first), bind(between.transpose(1, 2, 0), out, second, **writing)

    def run_both() -> None:
        for step in steps:
            step()

    return run_both


def _pillows_first_axis(size: tuple[float, float], resized: Size) -> int:
    """Since version 13, Pillow starts with the rows if many more of them go than of the columns."""
    fewer_rows, fewer_columns = size[0] - resized[0], size[1] - resized[1]
    if int(PIL.__version__.partition(".")[0]) >= 13 and fewer_rows > max(2 * fewer_columns, 0):
        return 0
    return 1


def bind_resample_ycbcr(
    planes: Sequence[np.ndarray],
    out: np.ndarray,
    *,
    resized: Size,
    offset: Size = (0, 0),
    filter: str,
    flip: bool = False,
    format: PixelFormat = UINT8,
    matrix: str,
    full_range: bool,
    chroma_location: str = "left",
    box: Box | None = None,
) -> BoundCall:
    """The same from uint8 (H, W) planes of Y, Cb and Cr: each is scaled, then all converted.

    The planes' sizes tell the subsampling: 1, 2 or 4 on each axis, odd sides rounded up.
    `chroma_location` is "left" (H.264, HEVC, MPEG-2), "center" (JPEG) or "topleft" (BT.2020).
    """
    if not supports_ycbcr():
        raise RuntimeError("resample_ycbcr needs the compiled kernel; check supports_ycbcr() first")
    luma, blue, red = planes
    if luma.ndim != 2 or blue.ndim != 2 or blue.shape != red.shape:
        shapes = [plane.shape for plane in planes]
        raise ValueError(f"planes must be (H, W), with Cb and Cr of one size, not {shapes}")
    _check_window(out, resized, offset, filter, format)
    box = Box(*box or (0, 0, *luma.shape))
    extent, origin = _chroma_grid(luma.shape, blue.shape, chroma_location, box)
    sources = ((luma, box.size, box[:2]), (blue, extent, origin), (red, extent, origin))
    mix = _ycbcr_mix(matrix, full_range, len(out))
    window = (out, resized, offset, filter, flip, mix, _encoding(format))
    return functools.partial(_kernel.resample, backend(), sources, *window)


def bind_decoding(
    decoder: object,
    data: Data,
    size: Size,
    reduction: int,
    windows: Sequence[tuple[Output, np.ndarray, Size]],
    as_ycbcr: bool,
) -> BoundCall:
    """One compiled call that decodes the part of a file that is needed, and resamples it.

    A window is an output, its (3, h, w) part to write, and that part's offset. With `as_ycbcr` a
    JPEG's planes may be scaled before they become RGB. The call returns False, and writes nothing,
    if `decoder` declines the file.
    """
    mix, checked = b"", []
    if as_ycbcr:
        mix = _ycbcr_mix("bt601", True, 3)
    for output, out, offset in windows:
        geometry, encoding = output.geometry, _encoding(output.format)
        window = [out, geometry.resized, offset, geometry.filter, output.flip, mix, encoding]
        if output.box != WHOLE:
            box = output.box.in_pixels(*size)
            window += [box.size, box[:2]]
        checked.append(tuple(window))
    path, file = backend(), (data, size, reduction, tuple(checked))
    return lambda: _kernel.draw_files(path, decoder, (file,))[0]


def file_drawing(decoder: object, format: PixelFormat) -> tuple[Any, bytes, Any]:
    """`bind_decoding` for many files in one format: the call, the mix and the encoding."""
    draw = functools.partial(_kernel.draw_files, backend(), decoder)
    return draw, _ycbcr_mix("bt601", True, 3), _encoding(format)


def _check_box(box: Box, height: int, width: int) -> None:
    """Pictures are lined up to a fraction of a pixel, so a box may reach a little past an edge."""
    fits_down = -height <= box.top < box.bottom <= 2 * height
    fits_across = -width <= box.left < box.right <= 2 * width
    if not (fits_down and fits_across):
        raise ValueError(f"{box} must have a size, and lie on the {height}x{width} picture")


def _check_window(
    out: np.ndarray, resized: Size, offset: Size, filter: str, format: PixelFormat
) -> None:
    if out.ndim != 3 or len(out) not in (1, 3) or out.dtype != ARRAY_DTYPES[format.dtype]:
        raise ValueError(
            f"out must be {ARRAY_DTYPES[format.dtype]} (1 or 3, h, w), not {out.dtype} {out.shape}"
        )
    _, height, width = out.shape
    y, x = offset
    if not (0 <= y < y + height <= resized[0] and 0 <= x < x + width <= resized[1]):
        raise ValueError(f"the window {(height, width)} at {offset} must lie within {resized}")
    if filter not in FILTERS:
        raise ValueError(f"filter must be one of {', '.join(FILTERS)}, not {filter!r}")


@functools.lru_cache(maxsize=64)
def _encoding(format: PixelFormat) -> tuple[str, bytes, bytes]:
    affine = np.concatenate(normalisation(format))
    return format.dtype, affine.tobytes(), normalisation_table(format).tobytes()


@functools.lru_cache(maxsize=64)
def _chroma_grid(
    luma: Size, chroma: Size, location: str, box: Box
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The extent and origin of a box of luma, measured in chroma samples."""
    if location not in CHROMA_LOCATIONS:
        raise ValueError(
            f"chroma_location must be one of {', '.join(CHROMA_LOCATIONS)}, not {location!r}"
        )
    extent, origin = [], []
    axes = zip(luma, chroma, CHROMA_LOCATIONS[location], box[:2], box.size, strict=True)
    for full, reduced, is_cosited, start, length in axes:
        step = next((step for step in (1, 2, 4) if -(-full // step) == reduced), None)
        if step is None:
            raise ValueError(f"chroma {chroma} is not luma {luma} divided by 1, 2 or 4, rounded up")
        shift = 0.5 - 0.5 / step if is_cosited else 0.0
        extent.append(length / step)
        origin.append(start / step + shift)
    return tuple(extent), tuple(origin)


def _mix_row(weights: Sequence[float], zeros: Sequence[int]) -> bytes:
    """One output channel, sum(weight * (level - zero)), as the kernel's `Mix`."""
    fixed = [round(weight * _MIX_ONE) for weight in weights]
    bias = _MIX_ONE // 2 - sum(weight * zero for weight, zero in zip(fixed, zeros, strict=True))
    return struct.pack("4hi", *fixed, 0, bias)


_RGB_TO_LUMA = _mix_row((0.299, 0.587, 0.114), (0, 0, 0))


@functools.cache
def _ycbcr_mix(matrix: str, full_range: bool, channels: int) -> bytes:
    if matrix not in MATRICES:
        raise ValueError(f"matrix must be one of {', '.join(MATRICES)}, not {matrix!r}")
    red, blue = MATRICES[matrix]
    green = 1 - red - blue
    luma, chroma, black = 255 / 219, 255 / 224, 16
    if full_range:
        luma, chroma, black = 1.0, 1.0, 0
    to_red, to_blue = 2 * (1 - red) * chroma, 2 * (1 - blue) * chroma
    rows = [
        (luma, 0.0, to_red),
        (luma, -to_blue * blue / green, -to_red * red / green),
        (luma, to_blue, 0.0),
    ]
    if channels == 1:
        rows = [(luma, 0.0, 0.0)]
    return b"".join(_mix_row(row, (black, 128, 128)) for row in rows)
