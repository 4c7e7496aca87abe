"""Decodes an image, or a few frames of a clip, at the size at which they are compared."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shard_tools.audit.transform import Transform
from wdsloader.errors import SampleFault
from wdsloader.geometry.geometry import WHOLE, Box, Geometry, Size
from wdsloader.media.formats import Data
from wdsloader.media.image.still import bind_image
from wdsloader.media.output import Output
from wdsloader.media.video.clip import Video

WORKING_SIDE = 512
SIDE_UNIT = 4  # so that a plane can be halved twice


class StoredPicture(NamedTuple):
    """An image or a clip, as its tar holds it."""

    data: Data
    size: Size
    is_clip: bool
    suffix: str  # to name it in a fault


def colours_of(pixels: np.ndarray) -> np.ndarray:
    """Float32 (3, H / 2, W / 2): as in a JPEG, colour needs half the resolution of brightness."""
    rows = np.add(pixels[:, ::2], pixels[:, 1::2], dtype=np.uint16)
    return np.add(rows[:, :, ::2], rows[:, :, 1::2], dtype=np.float32) * 0.25


def grey_of(pixels: np.ndarray) -> np.ndarray:
    red, green, blue = pixels
    grey = np.multiply(red, 0.299, dtype=np.float32)
    grey += np.multiply(green, 0.587, dtype=np.float32)
    grey += np.multiply(blue, 0.114, dtype=np.float32)
    return grey


def working_size(size: Size, longer_side: int = WORKING_SIDE) -> Size:
    """No larger than it is stored, give or take the rounding of its sides."""
    scale = min(longer_side / max(size), 1)
    height, width = (max(round(side * scale / SIDE_UNIT), 2) * SIDE_UNIT for side in size)
    return height, width


def decode(
    stored: StoredPicture, size: Size, instants: Sequence[float] = (0.5,), box: Box = WHOLE
) -> list[np.ndarray]:
    """Uint8 (3, H, W) for each instant, which is a share of a clip's length. An image gives one."""
    frames = len(instants) if stored.is_clip else 1
    pixels = np.empty((3, frames, *size), np.uint8)
    output = Output(pixels, Geometry(size, (0, 0), size, "bicubic"), stored.size, box=box)
    try:
        count = _draw(stored, output, instants)
    except SampleFault as fault:
        raise SampleFault(f"{stored.suffix} {fault}") from None
    return [pixels[:, number] for number in range(count)]


def _draw(stored: StoredPicture, output: Output, instants: Sequence[float]) -> int:
    if not stored.is_clip:
        bind_image(stored.data, [output], stored.size)()
        return 1
    with Video(stored.data) as video:
        frames = [round(instant * (len(video.times) - 1)) for instant in instants]
        return video.render(frames, [output])


def lined_up(
    sources: Sequence[np.ndarray],
    target: StoredPicture,
    instants: Sequence[float],
    transform: Transform,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each decoded frame of a source with its target's, cut to the part that both show.

    The target is drawn anew from its own pixels. Warping a small copy would alter fine patterns.
    """
    size = height, width = sources[0].shape[1:]
    rows, columns = (
        slice(part.start * SIDE_UNIT, part.stop * SIDE_UNIT)
        for part in transform.overlap((height // SIDE_UNIT, width // SIDE_UNIT))
    )
    shared = rows.stop - rows.start, columns.stop - columns.start
    targets = decode(target, shared, instants, transform.box_showing(rows, columns, size))
    return zip((source[:, rows, columns] for source in sources), targets, strict=False)
