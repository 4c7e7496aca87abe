"""Decodes PNG: ordinary files with ISA-L and our own C, and the rest with FFmpeg or Pillow."""

import struct
import zlib
from typing import Any

import numpy as np
from isal import igzip_lib

from wdsloader.errors import SampleFault
from wdsloader.limits import MAX_PIXELS
from wdsloader.media.formats import Data
from wdsloader.media.image import compiled
from wdsloader.media.image.colour import changes_colour, mask_levels, split_layers, to_srgb
from wdsloader.media.image.headers import PNG_PICTURE_CHUNKS, Header, bare_png, png_chunks
from wdsloader.media.image.pillow import decode_with_pillow
from wdsloader.media.masks import MaskReader

_PALETTE = 3
_SAMPLES = {0: 1, 2: 3, 4: 2, 6: 4}  # a pixel, by colour type
_INFLATE_STEP = 2**14
_CHANNELS = {
    "gray": 1, "ya8": 2, "rgb24": 3, "rgba": 4, "gray16be": 1, "ya16be": 2, "rgb48be": 3,
    "rgba64be": 4,
}  # fmt: skip


def decode_png(
    data: Data, header: Header, mask: MaskReader | None, reuse: bool, alpha: bool
) -> np.ndarray:
    """Not yet upright, as `to_srgb` or the `mask` gives it. `reuse` is as for `new_picture`."""
    pixels = None
    if "png" in compiled.MODULES:
        pixels = _decode_ordinary(data, header, alpha or mask is not None, reuse)
    if pixels is None:
        bare = bare_png(data)
        depth, colour_type = data[24:26]
        if depth == 1 or colour_type == _PALETTE or header.delays:
            _check_rows(bare, header)
            return decode_with_pillow("png", bare, header.profile, mask, alpha)
        pixels = _decode_with_ffmpeg(bare, header)
    if mask:
        return mask_levels(split_layers(pixels), header.profile, mask)
    return to_srgb(pixels, header.profile, alpha=alpha)


def _decode_ordinary(
    data: Data, header: Header, keeps_alpha: bool, reuse: bool
) -> np.ndarray | None:
    """None unless it is sound, of 8 bits and not interlaced, with no palette or colour key."""
    data, (height, width) = memoryview(data), header.size
    try:
        first, *chunks = (chunk for chunk in png_chunks(data) if chunk[0] in PNG_PICTURE_CHUNKS)
    except (struct.error, ValueError):
        return None
    if first != (b"IHDR", 16, 29) or any(kind != b"IDAT" for kind, _, _ in chunks):
        return None
    depth, colour_type, *methods = data[24:29]
    if depth != 8 or colour_type not in _SAMPLES or any(methods):
        return None
    channels = _SAMPLES[colour_type]
    length = height * (1 + width * channels)
    if length > compiled.MAX_KEPT_BYTES:  # FFmpeg needs no second copy
        return None
    inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
    try:
        rows = inflater.decompress(b"".join([data[a:b] for _, a, b in chunks]), length + 1)
    except igzip_lib.IsalError:  # type: ignore[misc]  # its stub declares an instance
        return None
    # A profile applies before the white does.
    flatten = channels == 4 and not keeps_alpha and not changes_colour(header.profile, channels)
    pixels = compiled.new_picture(height, width, channels - flatten, reuse=reuse)
    unfilter = compiled.MODULES["png"].unfilter
    if inflater.eof and unfilter(rows, (height, width), channels, flatten, pixels):
        return pixels
    return None


def _decode_with_ffmpeg(bare: bytes, header: Header) -> np.ndarray:
    import av  # a set of ordinary pictures never loads FFmpeg

    from wdsloader.media.ffmpeg import ffmpeg_faults, new_packet

    with ffmpeg_faults():
        decoder = av.CodecContext.create("png", "r")
        decoder.thread_count = 1
        decoder.options = {"max_pixels": str(MAX_PIXELS)}
        frames = decoder.decode(new_packet(bare))
    if not frames or frames[0].format.name not in _CHANNELS:
        raise SampleFault("is corrupt: it holds no picture")
    frame: Any = frames[0]
    plane, channels = frame.planes[0], _CHANNELS[frame.format.name]
    depth = bare[24]
    rows = np.frombuffer(plane, f">u{max(depth // 8, 1)}").reshape(frame.height, -1)
    pixels = rows[:, : frame.width * channels].reshape(frame.height, frame.width, channels)
    # Rows that the data does not reach stay zero, so only then is it worth a second inflate.
    colours = 1 if channels < 3 else 3
    if not pixels[-2:, :, :colours].any(axis=(1, 2)).all():
        _check_rows(bare, header)
    return pixels


def _check_rows(data: bytes, header: Header) -> None:
    """Both decoders accept, in silence, compressed data that ends before the last row."""
    (height, width), (depth, colour_type) = header.size, data[24:26]
    missing = height * (1 + -(-width * depth * _SAMPLES.get(colour_type, 1) // 8))
    inflater = zlib.decompressobj()
    compressed = b"".join(data[a:b] for kind, a, b in png_chunks(data) if kind == b"IDAT")
    try:
        for at in range(0, len(compressed), _INFLATE_STEP):
            missing -= len(inflater.decompress(compressed[at : at + _INFLATE_STEP]))
            if missing <= 0 or inflater.eof:
                break
    except zlib.error as error:
        raise SampleFault(f"is corrupt: {error}") from None
    if missing > 0:
        raise SampleFault("is truncated: its last rows are missing")
