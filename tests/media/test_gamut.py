"""SDR pictures and clips whose primaries are not those of sRGB."""

import numpy as np
import pytest
import torch

import wdsloader as wl
from tests.media.cases import draw, read
from tests.media.made import clip, png_chunk, save
from tests.samples import write_tar
from wdsloader.errors import SampleFault

COLOUR = np.array([200, 60, 60])
FROM_BT709 = {
    9: [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]],
    12: [[0.8225, 0.1775, 0.0], [0.0332, 0.9668, 0.0], [0.0171, 0.0724, 0.9105]],
}
P3_RED = (234, 51, 35)  # sRGB's pure red in Display P3


def flat(colour):
    return np.full((32, 32, 3), np.rint(colour), np.uint8)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("primaries", FROM_BT709)
@pytest.mark.parametrize("count", [2, 200], ids=["short", "with a packet table"])
def test_a_clip_in_a_wide_gamut_has_the_colours_of_srgb(tmp_path, primaries, count):
    stored = (FROM_BT709[primaries] @ (COLOUR / 255) ** 2.4) ** (1 / 2.4) * 255
    data = clip([flat(stored)] * count, color_primaries=primaries, color_trc=1)
    tar = write_tar(tmp_path / "a.tar", {"0.tgt.mp4": data})
    for resize in (None, wl.Cover(16, 16)):
        options = {"resize": resize, "frames": wl.Frames(1), "dtype": torch.uint8}
        (batch,) = wl.Loader(tar, fields={"target": "tgt"}, batch_size=1, **options)
        assert np.abs(batch["target"][0, :, 0, 9, 9].numpy() - COLOUR).max() <= 4


def test_stills_that_name_their_gamut_by_a_code():
    png, avif = save(flat(P3_RED), "PNG"), save(flat(P3_RED), "AVIF", quality=100)
    png = png[:33] + png_chunk(b"cICP", bytes([12, 13, 0, 1])) + png[33:]
    at = avif.index(b"colrnclx") + 8
    avif = avif[:at] + b"\0\x0c\0\x0d" + avif[at + 4 :]
    for pixels in (read(png), draw(png, (8, 8)), read(avif)):
        assert np.abs(pixels[:, 0, 4, 4] - np.array([255, 0, 0])).max() <= 6


def test_linear_light_is_reported():
    with pytest.raises(SampleFault, match="unsupported colour space: linear"):
        read(clip([flat(COLOUR)] * 2, color_trc=8))
