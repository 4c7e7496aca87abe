"""Where decoded pixels go, and in what form."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from wdsloader.geometry.geometry import WHOLE, Box, Geometry, Size

# Pixel work whose checks and arguments are settled. A decode leaves the caches cold, and Python
# then runs several times slower, holding the GIL. So we bind many steps first, and then run them.
BoundCall = Callable[[], object]
# A file's bytes, if they are at hand, and its stored size; the (C, H, W) to draw into; a
# geometry, the flip and the edges of a box.
PlainPicture = tuple[memoryview | None, Size, np.ndarray, Geometry, bool, list[float]]
# Gives the positions of those that it has drawn. The others must go the general way.
PlainDrawer = Callable[[Iterable[PlainPicture]], Iterable[int]]

# NumPy has no bfloat16, so those arrays hold the bits as uint16.
ARRAY_DTYPES: dict[str, np.dtype] = {
    "uint8": np.dtype(np.uint8),
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(np.uint16),
}


@dataclass(frozen=True, slots=True)
class PixelFormat:
    """An 8-bit level v of channel c is stored as (v / 255 - mean[c]) / std[c]; uint8 stores v."""

    dtype: str = "uint8"
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)

    @property
    def of_alpha(self) -> "PixelFormat":
        """Alpha is normalised as the colours are, if all are alike. If not, it runs from 0 to 1."""
        if len(set(self.mean)) == len(set(self.std)) == 1:
            return self
        return PixelFormat(self.dtype)


UINT8 = PixelFormat()


@dataclass(frozen=True, slots=True)
class Output:
    """One view of a picture or clip, to be written in place.

    `pixels` is (C, F, *geometry.content) with C 3, 4 for RGBA, or 1 for grey. It is a view into
    a batch: only its last axis is contiguous. `geometry` was worked out for an upright picture of
    size `frame`. The `box` of the picture, in shares of its sides, takes that picture's place,
    whatever its size in pixels. `flip` mirrors what is written.
    """

    pixels: np.ndarray
    geometry: Geometry
    frame: Size
    format: PixelFormat = UINT8
    flip: bool = False
    box: Box = WHOLE

    @property
    def has_alpha(self) -> bool:
        return len(self.pixels) == 4
