"""Pictures with detail at every scale, and targets whose drift is known."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SIZE = (320, 240)  # width and height, as Pillow has them
_MARGIN = 40


def scene(seed, size=SIZE):
    """Larger than `size`, so that a target can show what lies beside its source."""
    rng, whole = np.random.default_rng(seed), [side + 2 * _MARGIN for side in size]
    levels = np.full((whole[1], whole[0], 3), 128.0)
    for cell in (3, 9, 27, 81):
        coarse = rng.integers(0, 256, (whole[1] // cell + 2, whole[0] // cell + 2, 3), np.uint8)
        levels += (np.asarray(Image.fromarray(coarse).resize(whole, Image.BICUBIC)) - 128.0) / 4
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def view(whole, transform=(1, 1, 0, 0), size=None):
    """What a target with this drift shows of a scene. The default is the source."""
    own, scale, shift = np.array(whole.size) - 2 * _MARGIN, *np.reshape(transform, (2, 2))
    box = [_MARGIN + own * (0.5 + shift + scale * side) for side in (-0.5, 0.5)]
    return whole.resize(size or tuple(own), Image.LANCZOS, tuple(np.concatenate(box)))


def painted(picture, box=(0.1, 0.1, 0.5, 0.6), colour=(250, 20, 200)):
    result = picture.copy()
    ImageDraw.Draw(result).rectangle(tuple(np.multiply(box, picture.size * 2)), colour)
    return result


def labelled(picture, text):
    draw = ImageDraw.Draw(result := picture.copy())
    draw.rectangle((100, 100, 190, 125), "white")
    draw.text((104, 104), text, "black", ImageFont.load_default(13))
    return result


def jpeg(picture, quality=90):
    picture.save(file := io.BytesIO(), "JPEG", quality=quality)
    return file.getvalue()
