"""Decodes an image, or a few frames of a clip, at the size at which they are compared."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wdsloader.errors import SampleFault
from wdsloader.geometry.geometry import Geometry, Size
from wdsloader.media.formats import Data
from wdsloader.media.image.still import bind_image
from wdsloader.media.output import Output
from wdsloader.media.video.clip import Video

WORKING_SIDE = 512


class Stored(NamedTuple):
    """An image or a clip, as its tar holds it."""

    data: Data
    size: Size
    is_clip: bool
    suffix: str  # to name it in a fault


class Picture(NamedTuple):
    """As in a JPEG, colour has half the resolution of brightness. Both are float32."""

    grey: np.ndarray  # (H, W)
    colour: np.ndarray  # (3, H / 2, W / 2)

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Picture":
        rows = np.add(pixels[:, ::2], pixels[:, 1::2], dtype=np.uint16)
        sums = np.add(rows[:, :, ::2], rows[:, :, 1::2], dtype=np.float32)
        return cls(grey_of(pixels), sums * 0.25)


def grey_of(pixels: np.ndarray) -> np.ndarray:
    red, green, blue = pixels
    grey = np.multiply(red, 0.299, dtype=np.float32)
    grey += np.multiply(green, 0.587, dtype=np.float32)
    grey += np.multiply(blue, 0.114, dtype=np.float32)
    return grey


def working_size(size: Size, longer_side: int = WORKING_SIDE) -> Size:
    """No larger than it is stored, give or take the rounding to sides that can be halved twice."""
    scale = min(longer_side / max(size), 1)
    height, width = (max(round(side * scale / 4), 2) * 4 for side in size)
    return height, width


def decode(stored: Stored, size: Size, instants: Sequence[float] = (0.5,)) -> list[np.ndarray]:
    """Uint8 (3, H, W) for each instant, which is a share of a clip's length. An image gives one."""
    try:
        return _decode(stored, size, instants)
    except SampleFault as fault:
        raise SampleFault(f"{stored.suffix} {fault}") from None


def _decode(stored: Stored, size: Size, instants: Sequence[float]) -> list[np.ndarray]:
    geometry = Geometry(size, (0, 0), size)
    if not stored.is_clip:
        pixels = np.empty((3, 1, *size), np.uint8)
        bind_image(stored.data, [Output(pixels, geometry, stored.size)], stored.size)()
        return [pixels[:, 0]]
    with Video(stored.data) as video:
        frames = [round(instant * (len(video.times) - 1)) for instant in instants]
        pixels = np.empty((3, len(frames), *size), np.uint8)
        decoded = video.render(frames, [Output(pixels, geometry, stored.size)])
    return [pixels[:, number] for number in range(decoded)]
