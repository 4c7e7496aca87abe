import contextlib
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.media.cases import probe, read
from tests.media.made import clip, exif, four_colours, numbered_frames, save, texture
from wdsloader.errors import SampleFault
from wdsloader.media.formats import looks_like_picture
from wdsloader.media.probe import Probe, probe_picture


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_the_ends_are_enough_for_ordinary_images(format):
    data = save(texture(300, 400), format)
    assert len(data) > 4096
    found = probe_picture(data[:4096], pytest.fail, lambda count: data[-count:])
    assert found == Probe("image", 300, 400, 1, 0.0, 0.0)


def test_ordinary_images_load_no_decoder(tmp_path):
    for format in ("JPEG", "PNG"):
        (tmp_path / format).write_bytes(save(four_colours(), format))
    script = (
        "import sys; from wdsloader.media.probe import probe_picture\n"
        "for name in ('JPEG', 'PNG'): probe_picture(data := open(name, 'rb').read(), lambda: data)"
        "\n"
        "print({'PIL', 'av'} & set(sys.modules))\n"
        "import wdsloader.media.image.still, wdsloader.media.video.clip\n"
        "print('torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.split() == ["set()", "False"]


@given(
    st.sampled_from(
        ["BM", "GIF89a", "RIFF", "II*", "MM", "G", "FLV", "OggS", "P6 ", "The ftyp", "DKIF"]
    ),
    st.text(st.characters(exclude_categories=["Cc", "Cs"], include_characters="\n\t"), max_size=60),
)
def test_text_is_no_picture(start, text):
    assert not looks_like_picture((start + text * 30).encode())


def test_formats_that_we_cannot_read_are_named():
    with pytest.raises(SampleFault, match="has an unsupported format: HEIC"):
        probe(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")


def seed_file(name):
    first, *rest = (Image.fromarray(frame) for frame in numbered_frames(3, 16, 24))
    if name.startswith("animated"):
        return save(first, name.split()[1], save_all=True, append_images=rest, duration=50)
    if name.isupper():
        return save(first, name, exif=exif(6))
    return clip(numbered_frames(3, 32, 48), name)


def mutations(data, count, seed=0):
    random = np.random.default_rng(seed)
    for _ in range(count):
        mutant = bytearray(data)
        for _ in range(random.integers(1, 4)):
            reach = min(len(mutant), 200) if random.random() < 0.5 else len(mutant)
            at, length = int(random.integers(reach + 1)), int(random.choice([1, 1, 2, 4, 8]))
            new = [random.bytes(length), bytes(length), b"\xff" * length, b""][random.integers(4)]
            mutant[at : at + length] = new
        yield bytes(mutant[: random.integers(len(data))] if random.random() < 0.1 else mutant)


SEEDS = [
    *("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "PPM", "JPEG2000"),
    *("animated GIF", "animated PNG", "animated WEBP"),
    *("mp4", "matroska", "avi", "mpegts", "flv"),
]


def check_mutant(data):
    with contextlib.suppress(SampleFault):
        found = probe(data)
        assert found.frames >= 1 and 0 <= found.seconds < np.inf
        if found.height * found.width < 2**20:
            _, frames, height, width = read(data).shape
            assert (height, width) == (found.height, found.width) and 1 <= frames <= found.frames


@pytest.mark.mostly_slow
@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, on damaged TIFF tags
@pytest.mark.parametrize("name", SEEDS)
def test_a_mutated_file_decodes_as_probed_or_is_a_fault(name):
    for mutant in mutations(seed_file(name), 200):
        check_mutant(mutant)
