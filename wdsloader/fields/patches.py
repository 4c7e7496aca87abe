"""Pictures as rows of patches, for vision-language encoders."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from wdsloader.basics.checks import check_choice, check_int, check_ints, check_names, settle
from wdsloader.geometry.draws import Draws
from wdsloader.geometry.geometry import WHOLE, Geometry, Size
from wdsloader.geometry.scale import Smart, Stretch
from wdsloader.media.output import ARRAY_DTYPES, Output, PixelFormat
from wdsloader.media.resample.scaling import bind_axis_by_axis

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)

PATCH_KEYS = (
    "pixel_values", "image_grid_thw", "image_grid_row",
    "pixel_values_videos", "video_grid_thw", "video_grid_row",
)  # fmt: skip


@dataclass(frozen=True)
class Patches:
    """Also deliver these fields as `pixel_values` and `pixel_values_videos`.

    They are cut from the whole picture or, if the field has its own `resize`, from that result.
    `layout` is "ernie" or "qwen2_vl". `grid=(h, w)`, in patches, replaces the pixel budget.
    """

    fields: str | Sequence[str] = "source"
    _: KW_ONLY
    layout: Literal["ernie", "qwen2_vl"] = "ernie"
    min_pixels: int = 3136
    max_pixels: int = 1003520
    grid: tuple[int, int] | None = None
    patch_size: int = 14
    merge_size: int = 2

    def __post_init__(self) -> None:
        settle(self, fields=check_names("patches", self.fields))
        check_choice("layout", self.layout, ("ernie", "qwen2_vl"))
        factor = check_int("patch_size", self.patch_size) * check_int("merge_size", self.merge_size)
        Smart(factor, self.min_pixels, self.max_pixels)
        if self.grid is not None:
            settle(self, grid=check_ints("grid", self.grid, "(h, w)"))
            if self.grid[0] % self.merge_size or self.grid[1] % self.merge_size:
                raise ValueError(f"grid must be multiples of {self.merge_size}, not {self.grid}")


def as_patches(patches: Any) -> Patches | None:
    return patches if patches is None or isinstance(patches, Patches) else Patches(patches)


def patch_geometry(patches: Patches, height: int, width: int, draws: Draws) -> Geometry:
    side = patches.patch_size
    if patches.grid:
        fixed = Stretch(patches.grid[0] * side, patches.grid[1] * side, filter="bicubic")
        return fixed.draw(height, width, draws)
    budget = (patches.min_pixels, patches.max_pixels)
    return Smart(side * patches.merge_size, *budget, variant=patches.layout).draw(
        height, width, draws
    )


def patch_output(geometry: Geometry, size: Size, frames: int, dtype: str, flip: bool) -> Output:
    """Where the whole of a picture is drawn, to be cut into patches."""
    dtype = dtype.replace("uint8", "float32")
    pixels = np.empty((3, frames, *geometry.size), ARRAY_DTYPES[dtype])
    return Output(pixels, geometry, size, PixelFormat(dtype, CLIP_MEAN, CLIP_STD), flip)


def resized_again(view: np.ndarray, geometry: Geometry, dtype: str) -> np.ndarray:
    """A field's own uint8 (3, F, H, W) view, as an encoder's processor resizes it: across first."""
    output = patch_output(geometry, view.shape[2:], view.shape[1], dtype, flip=False)
    draw = partial(
        bind_axis_by_axis,
        first_axis=1,
        box=WHOLE.in_pixels(*output.frame),
        resized=geometry.size,
        offset=(0, 0),
        filter=geometry.filter,
        format=output.format,
    )
    for index in range(view.shape[1]):
        draw(view[:, index].transpose(1, 2, 0), output.pixels[:, index])()
    return output.pixels


def cut_patches(patches: Patches, pixels: np.ndarray) -> tuple[np.ndarray, tuple[int, int, int]]:
    """From (C, F, H, W) to rows by frame, merge block and place in the block; and their grid."""
    side, merge = patches.patch_size, patches.merge_size
    depth = 2 if patches.layout == "qwen2_vl" else 1
    if pixels.shape[1] % depth:
        pixels = np.concatenate([pixels, pixels[:, -1:]], axis=1)
    channels, frames, height, width = pixels.shape
    t, h, w = frames // depth, height // side, width // side
    blocks = pixels.reshape(channels, t, depth, h // merge, merge, side, w // merge, merge, side)
    return blocks.transpose(1, 3, 6, 4, 7, 0, 2, 5, 8).reshape(t * h * w, -1), (t, h, w)
