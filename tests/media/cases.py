"""The recorded cases, and shorthands for running a file through each path."""

import json
import tarfile

import numpy as np
from PIL import Image

from tests.paths import CASES, SHARED
from wdsloader.geometry.geometry import Geometry
from wdsloader.media.image.still import bind_image, decode_image
from wdsloader.media.output import Output
from wdsloader.media.probe import probe_picture
from wdsloader.media.video.clip import Video

# The shared list adds the cases on other people's files.
_ANSWERS = (SHARED / "cases" if SHARED.is_dir() else CASES) / "expected.json"
ALL_CASES = json.loads(_ANSWERS.read_text())["cases"]


def members(case):
    """The bytes of each member, by key and the suffix's first part."""
    name = case["files"][0]
    root = SHARED / "cases" if name.startswith("public") else CASES
    with tarfile.open(root / name) as tar:
        return {
            tuple(member.name.split(".")[:2]): tar.extractfile(member).read()
            for member in tar
            if member.isfile()
        }


def probe(data):
    return probe_picture(data[:4096], lambda: data, lambda count: data[-count:])


def output_for(size, resized=None, frames=1, filter="bilinear", channels=3):
    resized = resized or size
    pixels = np.zeros((channels, frames, *resized), np.uint8)
    return Output(pixels, Geometry(resized, (0, 0), resized, filter), size)


def read(data):
    """Uint8 (3, F, H, W) at full size."""
    if probe(data).kind == "image":
        return decode_image(memoryview(data)).transpose(2, 0, 1)[:, None]
    with Video(memoryview(data)) as video:
        return video.read()


def draw(data, resized=None, frames=None, threads=1, mask=None, **options):
    """Uint8 (3, F, h, w) by the fast path."""
    found = probe(data)
    frames = range(found.frames) if frames is None else frames
    output = output_for((found.height, found.width), resized, len(frames), **options)
    if found.kind == "image":
        bind_image(memoryview(data), [output], output.frame, mask=mask)()
    else:
        with Video(memoryview(data), threads=threads) as video:
            assert video.render(frames, [output]) == len(frames)
    return output.pixels


def pillow_resize(picture, size, filter=Image.Resampling.BILINEAR):
    image = Image.fromarray(picture.transpose(1, 2, 0)).resize(size[::-1], filter)
    return np.asarray(image).transpose(2, 0, 1)


def box_mean(picture, row, column):
    def span(n, i):
        return slice(i * n // 16, max((i + 2) * n // 16, i * n // 16 + 1))

    _, height, width = picture.shape
    return picture[:, span(height, row), span(width, column)].mean(axis=(1, 2))


def quadrants(picture):
    return np.array([box_mean(picture, row, column) for row in (3, 11) for column in (3, 11)])


def psnr(a, b):
    return 10 * np.log10(255**2 / max(np.mean((a.astype(float) - b) ** 2), 1e-9))
