"""The eight ways to store a picture, numbered as in EXIF, and how to turn each upright."""

import re
import struct

import numpy as np

from wdsloader.geometry.geometry import Size
from wdsloader.media.formats import Data

UPRIGHT = 1
_ORIENTATION_TAG = 0x0112
_XMP_ORIENTATION = re.compile(rb"""tiff:Orientation\s*(?:=\s*["']|>)\s*([1-8])""")

# Swap the axes, then reverse the rows, then reverse the columns.
_STEPS = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}
_BY_STEPS = {steps: orientation for orientation, steps in _STEPS.items()}


def exif_orientation(exif: Data) -> int:
    """The tag of an EXIF block. It is 0 if the block has none, or is damaged."""
    if exif[:6] == b"Exif\0\0":
        exif = exif[6:]
    order = "<" if exif[:2] == b"II" else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", exif, 4)
        (count,) = struct.unpack_from(order + "H", exif, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, entry)
            if tag == _ORIENTATION_TAG:
                code = "H" if kind == 3 else "I"
                (value,) = struct.unpack_from(order + code, exif, entry + 8)
                if value in _STEPS:
                    return value
                return UPRIGHT
    except struct.error:
        pass
    return 0


def xmp_orientation(xmp: Data) -> int:
    """The same from an XMP packet, which counts where EXIF states none."""
    found = _XMP_ORIENTATION.search(xmp)
    return int(found[1]) if found else 0


def matrix_orientation(matrix: Data) -> int:
    """The orientation nearest to a video's display matrix."""
    a, b, _, c, d = struct.unpack_from("=5i", matrix)
    if abs(b) + abs(c) > abs(a) + abs(d):
        return _BY_STEPS[True, b < 0, c < 0]
    return _BY_STEPS[False, d < 0, a < 0]


def upright_size(size: Size, orientation: int) -> Size:
    if orientation >= 5:
        return (size[1], size[0])
    return size


def turn_upright(picture: np.ndarray, orientation: int) -> np.ndarray:
    """An (H, W, C) picture whose rows are contiguous, upright."""
    if orientation == UPRIGHT:
        return picture
    swap, reverse_rows, reverse_columns = _STEPS[orientation]
    # Moving whole pixels is several times faster than moving their bytes.
    pixels = picture.view(f"V{picture.shape[2]}")[..., 0]
    if swap:
        pixels = pixels.T
    if reverse_rows:
        pixels = pixels[::-1]
    if reverse_columns:
        pixels = pixels[:, ::-1]
    return pixels.copy()[..., None].view(np.uint8)
