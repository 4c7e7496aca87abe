"""Makes the other workloads' samples from the given JPEG pairs and clips.

Each function takes the given samples, and yields dicts from a member's suffix to its bytes.
"""

import io
import itertools
from fractions import Fraction

import av
import numpy as np
from PIL import Image

_MEMBERS = {"src": "source", "tgt": "target"}
_FPS = 24


def _pairs(samples, count, suffix, convert):
    for sample in itertools.islice(samples, count):
        made = {f"{member}.{suffix}": convert(sample[field]) for member, field in _MEMBERS.items()}
        yield made | {"txt": sample["prompt"]}


def pictures(samples, format, count=16, side=None, noise=0, cut_out=False, **save_options):
    """A decoded JPEG is smoother than a model's output, so lossless formats get `noise` levels."""
    random = np.random.default_rng(0)

    def convert(data):
        picture = Image.open(io.BytesIO(data)).convert("RGB")
        if side:
            picture = picture.resize((side, side), Image.Resampling.LANCZOS)
        if noise:
            levels = random.normal(np.asarray(picture), noise).round().clip(0, 255)
            picture = Image.fromarray(levels.astype(np.uint8))
        if cut_out:  # opaque in the middle, and clear in the corners
            distance = Image.radial_gradient("L").resize(picture.size)
            picture.putalpha(distance.point(lambda level: min(255, max(0, 16 * (180 - level)))))
        picture.save(file := io.BytesIO(), format, **save_options)
        return file.getvalue()

    return _pairs(samples, count, format, convert)


def clips(samples, codec, frames, repeats=1, **options):
    """The first pair played to and fro for `frames` frames, whose packets are then repeated."""

    def convert(data):
        with av.open(io.BytesIO(data)) as given:
            shown = list(given.decode(video=0))
        with av.open(file := io.BytesIO(), "w", format="mp4") as made:
            stream = made.add_stream(codec, rate=_FPS, options=options)
            stream.width, stream.height = shown[0].width, shown[0].height
            for number, frame in zip(range(frames), itertools.cycle(shown + shown[-2:0:-1])):
                frame.pts, frame.time_base, frame.pict_type = number, Fraction(1, _FPS), 0
                made.mux(stream.encode(frame))
            made.mux(stream.encode(None))
        return _repeated(file.getvalue(), repeats)

    return _pairs(samples, 1, "mp4", convert)


def _repeated(data, times):
    with av.open(file := io.BytesIO(), "w", format="mp4") as made:
        for number in range(times):
            with av.open(io.BytesIO(data)) as given:
                video = given.streams.video[0]
                stream = made.streams[0] if number else made.add_stream_from_template(video)
                for packet in given.demux(video):
                    if packet.size:
                        packet.pts += number * video.duration
                        packet.dts += number * video.duration
                        packet.stream = stream
                        made.mux(packet)
    return file.getvalue()
