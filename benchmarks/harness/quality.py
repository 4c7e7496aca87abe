"""PSNR against Pillow's Lanczos for images, and FFmpeg's bilinear scaler for clips."""

import functools
import io
import itertools
import math
import statistics

import numpy as np
from PIL import Image

from harness.floor import decode_frames
from harness.workloads import mapped_samples

_PICTURES, _CLIPS = 48, 2
_FRAME_STEP = 8
_EXACT_DB = 100


def pillow_resized(workload, data):
    picture = Image.open(io.BytesIO(data))
    if picture.mode == "RGBA":
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    picture = picture.convert("RGB")
    geometry = workload.resize.geometry(picture.height, picture.width)
    (y, x), (height, width) = geometry.offset, geometry.size
    picture = picture.resize(geometry.resized[::-1], Image.Resampling.LANCZOS)
    return picture.crop((x, y, x + width, y + height))


def has_reference(workload):
    return not workload.latents and (not workload.frames or workload.frames.pick == "first")


def _reference(workload, data):
    """Uint8 (F, H, W, 3), of every few frames."""
    if not workload.frames:
        return np.asarray(pillow_resized(workload, data))[None]
    frames = list(decode_frames(data, workload.frames.count))
    geometry = workload.resize.geometry(frames[0].height, frames[0].width)
    scaled = [
        frame.reformat(*geometry.resized[::-1], "rgb24", interpolation="BILINEAR").to_ndarray()
        for frame in frames[: workload.frames.used(len(frames)) : _FRAME_STEP]
    ]
    return np.stack(scaled)[:, : geometry.size[0], : geometry.size[1]]


def mean_psnr(workload, batches):
    """Over the sources of the next few samples, in dB."""
    sources = functools.cache(lambda shard: {s["key"]: s["source"] for s in mapped_samples(shard)})
    reference = functools.cache(lambda data: _reference(workload, data))
    rows = (
        row
        for batch in batches
        for row in zip(batch["shard"], batch["key"], batch["source"], strict=True)
    )
    scores = []
    for shard, key, pixels in itertools.islice(rows, _CLIPS if workload.frames else _PICTURES):
        expected = reference(bytes(sources(shard)[key]))
        frames, height, width, _ = expected.shape
        pixels = pixels.numpy().reshape(3, -1, *pixels.shape[-2:]).transpose(1, 2, 3, 0)
        levels = (pixels[::_FRAME_STEP][:frames, :height, :width] + 1) * 127.5
        error = float(np.mean(np.square(levels.round() - expected)))
        scores.append(10 * math.log10(255**2 / error) if error else _EXACT_DB)
    return statistics.mean(scores)
