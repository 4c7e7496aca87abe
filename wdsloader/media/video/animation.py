"""Animated GIF, PNG and WebP files as clips."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from wdsloader.errors import SampleFault
from wdsloader.media.formats import Data
from wdsloader.media.image.headers import DEFAULT_DELAY, bare_png, read_header
from wdsloader.media.image.pillow import image_layers, image_pixels, opened_image
from wdsloader.media.masks import Layers, MaskReading
from wdsloader.media.orientation import turn_upright, upright_size
from wdsloader.media.video.timeline import from_delays

ANIMATED_FORMATS = frozenset(("gif", "png", "webp"))


class Animation:
    """Played once, whatever its loop count."""

    def __init__(self, format: str, data: Data) -> None:
        self._format, self._data = format, data
        self._header = read_header(format, data)
        self.size = upright_size(self._header.size, self._header.orientation)
        self.timeline = from_delays(self._header.delays or [DEFAULT_DELAY])
        self.key_frames = np.zeros(1, np.int64)

    def pictures(
        self, frames: Sequence[int], mask: MaskReading | None, alpha: bool
    ) -> Iterator[np.ndarray]:
        """These frames, upright, as `to_srgb` or the `mask` gives them."""
        header = self._header
        pictures: Iterator[np.ndarray]
        if mask:
            pictures = map(mask.levels, self.layers(frames))
        else:
            pictures = self._read(frames, lambda image: image_pixels(image, header.profile, alpha))
        return (turn_upright(picture, header.orientation) for picture in pictures)

    def layers(self, frames: Sequence[int]) -> Iterator[Layers]:
        """As stored, with no indices: each frame may have a palette of its own."""
        return self._read(frames, lambda image: image_layers(image)._replace(indices=None))

    def _read(self, frames: Sequence[int], convert: Callable[[Any], Any]) -> Iterator[Any]:
        data = bare_png(self._data) if self._format == "png" else self._data
        with opened_image(self._format, data) as image:
            first = image.tell()
            for frame in frames:
                image.seek(first + frame)
                if (image.height, image.width) != self._header.size:
                    raise SampleFault(f"is corrupt: frame {frame} reaches outside the picture")
                yield convert(image)
