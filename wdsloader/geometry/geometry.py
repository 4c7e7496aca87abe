"""The one description of a resize that every policy yields and the pixel path follows."""

from dataclasses import dataclass
from typing import NamedTuple

Size = tuple[int, int]

PILLOW_FILTERS = ("nearest", "box", "bilinear", "bicubic", "lanczos")
# These give another library's pixels, so they get a picture's RGB at its full size.
# The first is torch's `interpolate(mode="bilinear")`, which skips pixels when it shrinks a picture.
# The second also takes Pillow's order of the two axes, which shows at hard edges.
EXACT_FILTERS = ("bilinear_aliased", "lanczos_exact")
FILTERS = (*PILLOW_FILTERS, *EXACT_FILTERS)

# A rotated picture gets this many mid-grey columns on each side, which tells the model so.
ROTATION_BORDER = 4


class Box(NamedTuple):
    """A part of an upright picture, by its edges. They need not lie between pixels."""

    top: float
    left: float
    bottom: float
    right: float

    @property
    def size(self) -> tuple[float, float]:
        return self.bottom - self.top, self.right - self.left

    def in_pixels(self, height: float, width: float) -> "Box":
        """From shares of a picture of this size. An edge that was between pixels is so again."""
        if self == WHOLE:
            return Box(0, 0, height, width)
        edges = self.top * height, self.left * width, self.bottom * height, self.right * width
        return Box(*[round(edge, 6) for edge in edges])


WHOLE = Box(0, 0, 1, 1)


@dataclass(frozen=True, slots=True)
class Geometry:
    """Scale a picture to `resized`, then take the window of `size` whose corner is at `offset`.

    Sizes are (height, width) and the offset is (y, x). Where the window reaches past the picture
    it is padding, zero and masked out; or, if `fill` is a grey level, content of that colour.
    A `rotated` picture is first turned a quarter anticlockwise and given its border.
    """

    resized: Size
    offset: Size
    size: Size
    filter: str = "bilinear"
    fill: int | None = None
    rotated: bool = False
    image_info: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if min(*self.resized, *self.size) < 1:
            raise ValueError(f"a side would be empty: resized {self.resized}, output {self.size}")
        if self.fill is None and min(self.offset) < 0:
            raise ValueError(f"offset {self.offset} is negative, which needs a fill colour")
        if self.offset[0] >= self.resized[0] or self.offset[1] >= self.resized[1]:
            raise ValueError(f"offset {self.offset} lies outside the resized {self.resized}")
        if self.filter not in FILTERS:
            raise ValueError(f"filter must be one of {', '.join(FILTERS)}, not {self.filter!r}")

    @property
    def content(self) -> Size:
        """The top-left part of the output that is not padding."""
        if self.fill is not None:
            return self.size
        return (
            min(self.size[0], self.resized[0] - self.offset[0]),
            min(self.size[1], self.resized[1] - self.offset[1]),
        )
