"""Decodes through Pillow: the formats and modes that have no faster way."""

import contextlib
import importlib
import io
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from wdsloader.errors import SampleFault
from wdsloader.media.formats import Data, check_size
from wdsloader.media.image.colour import mask_levels, split_layers, to_srgb
from wdsloader.media.image.headers import Header, coded_profile
from wdsloader.media.masks import Layers, MaskReader
from wdsloader.media.orientation import UPRIGHT, exif_orientation, upright_size
from wdsloader.media.video.aperture import container_margins

_PLUGINS = {
    "avif": "Avif", "bmp": "Bmp", "gif": "Gif", "jpeg": "Jpeg", "jpeg2000": "Jpeg2K", "png": "Png",
    "ppm": "Ppm", "tiff": "Tiff", "webp": "WebP",
}  # fmt: skip
_TIFF_ROLE, _TIFF_WIDTH, _TIFF_HEIGHT, _TIFF_BITS = 254, 256, 257, 258
_TIFF_PHOTOMETRIC, _TIFF_ORIENTATION = 262, 274


class _WatchedFile(io.BytesIO):
    """Notes whether a decoder asked for bytes past the end."""

    exhausted = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self.exhausted |= not data and bool(size)
        return data


@contextlib.contextmanager
def opened_image(format: str, data: Data) -> Iterator[Any]:
    """Opens with that one plugin, at the first frame. Pillow's errors within become faults."""
    if format == "webp" and struct.unpack_from("<I", data, 4)[0] + 8 > len(data):
        raise SampleFault("is truncated")
    name, file = _PLUGINS[format], _WatchedFile(data)
    try:
        plugin = importlib.import_module(f"PIL.{name}ImagePlugin")
        image = getattr(plugin, f"{name}ImageFile")(file)
        check_size(image.height, image.width)
        if image.info.get("default_image") and image.n_frames > 1:
            image.seek(1)  # past a PNG's poster for viewers that can't animate
        yield image
    except (SampleFault, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise SampleFault(f"is too large: {error}") from None
    except Exception as error:  # Pillow's parsers raise nearly every built-in kind
        cause = "is truncated" if file.exhausted else "is corrupt"
        if format == "tiff" and isinstance(error.__cause__, KeyError):  # not in its table of modes
            cause = "has an unsupported sample type"
        raise SampleFault(f"{cause}: {error}") from None


def read_pillow_header(format: str, data: Data) -> Header:
    with opened_image(format, data) as image:
        size, orientation = (image.height, image.width), UPRIGHT
        coded = b""
        if format == "tiff":  # Pillow turns it by itself, but heeds XMP only as it loads
            turn = image.getexif().get(_TIFF_ORIENTATION)
            size = image.tag_v2[_TIFF_HEIGHT], image.tag_v2[_TIFF_WIDTH]
            if turn in range(9):
                size = upright_size(size, turn)
        if format == "avif":  # its rotation and mirror boxes come as EXIF
            margins = container_margins(format, data, 0, size)
            if margins:
                size = margins.inside(size)
            orientation = exif_orientation(image.info.get("exif", b"")) or UPRIGHT
            colour = bytes(data).partition(b"mdat")[0].partition(b"colrnclx")[2]
            coded = coded_profile(int.from_bytes(colour[:2]), int.from_bytes(colour[2:4]))
        if format == "jpeg2000":  # Pillow rounds the top levels of deep colour over to zero
            sizes = bytes(data).partition(b"\xff\x4f\xff\x51")[2]
            if len(image.getbands()) > 1 and sizes[38] & 0x7F >= 8:
                raise SampleFault("has an unsupported sample type: JPEG 2000 colour over 8 bits")
        if format == "tiff" and image.tag_v2.get(_TIFF_ROLE, 0) & 1:
            raise SampleFault("has an unsupported format: camera raw, or a TIFF led by a thumbnail")
        profile = image.info.get("icc_profile")
        if not isinstance(profile, bytes):
            profile = b""
        return Header(size, orientation, profile or coded)


def image_pixels(image: Any, profile: bytes, alpha: bool = False) -> np.ndarray:
    """The current frame, as `to_srgb` gives it."""
    if image.mode == "CMYK":
        return to_srgb(np.asarray(image), profile, cmyk=True)
    if image.mode == "LAB":  # Pillow converts it.
        profile = b""
    return to_srgb(_samples(image), profile, alpha=alpha)


def image_layers(image: Any) -> Layers:
    """The current frame, for reading as a mask."""
    layers = split_layers(_samples(image))
    if image.mode == "P":
        return layers._replace(indices=np.asarray(image))
    return layers


def _samples(image: Any) -> np.ndarray:
    """Grey or RGB (H, W, C), with or without alpha, in 8 or 16 bits."""
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return _full_range(image)[..., None]
    if image.mode in ("I", "F"):
        raise SampleFault("has an unsupported sample type: its numbers have no fixed range")
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        mode += "A"
    if image.mode != mode:
        image = image.convert(mode)
    return np.atleast_3d(np.asarray(image))


def _full_range(image: Any) -> np.ndarray:
    """16-bit grey. Pillow leaves a deep TIFF's levels as stored: 12 bits, or with white at zero."""
    tags = getattr(image, "tag_v2", {})
    levels = np.asarray(image).astype(np.uint32) * 65535 // (2 ** tags.get(_TIFF_BITS, [16])[0] - 1)
    if tags.get(_TIFF_PHOTOMETRIC) == 0:
        return 65535 - levels
    return levels


def decode_with_pillow(
    format: str, data: Data, profile: bytes, mask: MaskReader | None = None, alpha: bool = False
) -> np.ndarray:
    """The first frame, not yet upright, as `to_srgb` or the `mask` gives it."""
    with opened_image(format, data) as image:
        if format == "avif" and (cut := container_margins(format, data, 0, image.size[::-1])):
            right, bottom = image.width - cut.right, image.height - cut.bottom
            image = image.crop((cut.left, cut.top, right, bottom))
        if mask:
            return mask_levels(image_layers(image), profile, mask)
        # Loading a WebP copies libwebp's RGBA three times, with the GIL held. Go round that.
        next_frame = getattr(getattr(image, "_decoder", None), "get_next", None)
        if format == "webp" and next_frame:
            rgba = np.frombuffer(next_frame()[0], np.uint8)
            return to_srgb(rgba.reshape(image.height, image.width, 4), profile, alpha=alpha)
        return image_pixels(image, profile, alpha)
