"""Brings decoded samples to 8-bit sRGB, on white or with their alpha."""

import functools
import io
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageCms

from wdsloader.errors import SampleFault
from wdsloader.media.gamut import narrow_gamut
from wdsloader.media.image.headers import CODED_PROFILE
from wdsloader.media.masks import Layers, MaskReader

Conversion = Callable[[np.ndarray], np.ndarray]  # from uint8 (H, W, C) to sRGB

_PROFILE_SPACES = {"L": b"GRAY", "RGB": b"RGB ", "CMYK": b"CMYK"}
_MAX_CACHED_PROFILE_BYTES = 4 * 2**20


def to_8_bits(samples: np.ndarray) -> np.ndarray:
    """16-bit samples, scaled and rounded."""
    return ((samples.astype(np.uint32) + 128) // 257).astype(np.uint8)


def to_srgb(
    pixels: np.ndarray, profile: bytes = b"", *, cmyk: bool = False, alpha: bool = False
) -> np.ndarray:
    """(H, W, C) of grey or RGB, with or without alpha, or of CMYK, to uint8 (H, W, 1 or 3).

    With `alpha`, a picture that is not wholly opaque comes as (H, W, 4), and not on white.
    """
    if cmyk:
        convert = _conversion("CMYK", profile)
        if convert:
            return convert(pixels)
        return np.asarray(_image("CMYK", pixels).convert("RGB"))
    if pixels.itemsize > 1:
        pixels = to_8_bits(pixels)
    colour, opacity = _split_alpha(pixels)
    if convert := _conversion(_mode(colour.shape[2]), profile):
        colour = convert(colour)
    if opacity is None or _is_opaque(pixels):
        return colour
    if alpha:
        return np.dstack([np.broadcast_to(colour, (*opacity.shape, 3)), opacity])
    image = _image(_mode(colour.shape[2]), colour)
    white = Image.new(image.mode, image.size, "white")
    return np.atleast_3d(np.asarray(Image.composite(image, white, _image("L", opacity))))


def with_channels(picture: np.ndarray, channels: int) -> np.ndarray:
    """What `to_srgb` gives, as RGB or RGBA."""
    if picture.shape[2] == 1:
        picture = picture.repeat(3, axis=2)
    if picture.shape[2] < channels:
        picture = np.dstack([picture, np.full(picture.shape[:2], 255, np.uint8)])
    return picture


def changes_colour(profile: bytes, channels: int) -> bool:
    """Whether a grey or RGB picture with this profile is not sRGB already."""
    return _conversion(_mode(channels), profile) is not None


def split_layers(pixels: np.ndarray) -> Layers:
    """Grey or RGB (H, W, C), with or without alpha, for reading as a mask."""
    if pixels.itemsize > 1:  # a 16-bit label of 1 must not round to nothing
        pixels = np.maximum(to_8_bits(pixels), pixels > 0)
    return Layers(*_split_alpha(pixels))


def mask_levels(layers: Layers, profile: bytes, mask: MaskReader) -> np.ndarray:
    """Uint8 (H, W, 1 or 3). A profile applies only where the region is the brightness."""
    reading = mask.choose([layers])
    if reading.mode == "grey":
        return to_srgb(layers.colour, profile)
    return reading.levels(layers)


def _split_alpha(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The colour, and the alpha if there is any."""
    if pixels.shape[2] == 2:
        return pixels[..., :1].copy(), pixels[..., 1]
    if pixels.shape[2] != 4:
        return pixels, None
    import av  # it repacks ten times as fast as NumPy or Pillow
    from av.video.reformatter import VideoReformatter

    frame = av.VideoFrame.from_numpy_buffer(pixels, "rgba")
    # The scaler behind `frame.reformat` may have lost threads in a fork.
    colour = VideoReformatter().reformat(frame, format="rgb24", threads=1).to_ndarray()
    return colour, pixels[..., 3]


def _is_opaque(pixels: np.ndarray) -> bool:
    if pixels.shape[2] == 2:
        return pixels[..., 1].min() == 255
    return pixels.view("<u4").min() >> 24 == 255  # many times faster than a strided search


def _mode(channels: int) -> str:
    return "L" if channels < 3 else "RGB"


def _image(mode: str, pixels: np.ndarray) -> Image.Image:
    size = pixels.shape[1], pixels.shape[0]
    return Image.frombuffer(mode, size, np.ascontiguousarray(pixels), "raw", mode, 0, 1)


def _conversion(mode: str, profile: bytes) -> Conversion | None:
    """The way from `profile` to sRGB, or None if it would change nothing."""
    if not profile:
        return None
    if profile.startswith(CODED_PROFILE):
        primaries, transfer = profile[-2:]
        narrow = functools.partial(narrow_gamut, primaries=primaries, transfer=transfer)
        return narrow if mode == "RGB" else None
    # Editors leave an RGB profile on a picture that they turn grey. Viewers ignore it.
    if profile[16:20] != _PROFILE_SPACES[mode] and profile[16:20] in _PROFILE_SPACES.values():
        return None
    if len(profile) > _MAX_CACHED_PROFILE_BYTES:
        return _icc_conversion.__wrapped__(mode, profile)
    return _icc_conversion(mode, profile)


@functools.lru_cache(maxsize=32)
def _icc_conversion(mode: str, profile: bytes) -> Conversion | None:
    try:
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # its one-pixel cache is not safe between threads
        )
    except (OSError, ImageCms.PyCMSError):
        raise SampleFault("has a damaged colour profile, so its colours are unknown") from None

    def convert(pixels: np.ndarray) -> np.ndarray:
        return np.asarray(transform.apply(_image(mode, pixels)))

    if mode == "CMYK":
        return convert
    # sRGB goes by many names and versions, so judge a profile by what it does.
    if mode == "L":
        chart = np.arange(256, dtype=np.uint8).reshape(1, -1, 1)
    else:
        colours = np.indices((16, 16, 16), np.uint8) * np.uint8(17)
        chart = colours.reshape(1, 3, -1).transpose(0, 2, 1)
    change = np.abs(convert(chart).astype(int) - chart)
    if change.mean() < 0.25 and change.max() <= 4:
        return None
    return convert
