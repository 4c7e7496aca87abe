"""One call of each path of the resampling kernel, on one core.

python benchmarks/kernel.py [--images TAR ...] [--clips TAR ...]

Each picture has just been decoded, and goes as float32 into memory that is not in the cache.
A second table says how near to Pillow's pixels each `jpeg_margin` leaves the JPEGs.
"""

import itertools
import math
import statistics
import time

import numpy as np
import torch
from harness.floor import decode_frames, decode_jpeg
from harness.quality import pillow_resized
from harness.timing import in_fresh_process, table
from harness.workloads import W1, W2, W3, argument_parser, given_shards, stored_samples

from wdsloader.media.image.still import bind_image
from wdsloader.media.output import Output, PixelFormat
from wdsloader.media.resample.scaling import (
    BACKENDS,
    bind_resample,
    bind_resample_ycbcr,
    supports_ycbcr,
)

FORMAT = PixelFormat("float32", (0.5,) * 3, (0.5,) * 3)
CALLS = 32
ROUNDS = 3
ROOM = 2**26  # floats: far more than any cache holds


def pictures(workload, shard):
    """The size of each, and its first argument to the kernel."""
    for sample in itertools.cycle(stored_samples(shard)):
        if not workload.frames:
            picture = decode_jpeg(sample["source"])
            yield picture.shape[:2], picture
            continue
        for frame in decode_frames(sample["source"], workload.frames.count):
            planes = [
                np.ndarray((p.height, p.width), np.uint8, p, 0, (p.line_size, 1))
                for p in frame.planes
            ]
            yield planes[0].shape, planes


def median_call(workload, shard):
    if workload.frames and not supports_ycbcr():
        return None
    torch.set_num_threads(1)
    colour = {"matrix": "bt601", "full_range": False} if workload.frames else {}
    bind = bind_resample_ycbcr if workload.frames else bind_resample
    room, at, seconds = np.ones(ROOM, np.float32), 0, []
    for size, picture in itertools.islice(pictures(workload, shard), CALLS):
        geometry = workload.resize.geometry(*size)
        floats = 3 * geometry.size[0] * geometry.size[1]
        at = at + floats if at + 2 * floats <= ROOM else 0
        out = room[at : at + floats].reshape(3, *geometry.size)
        window = {"resized": geometry.resized, "offset": geometry.offset, "filter": geometry.filter}
        step = bind(picture, out, format=FORMAT, **window, **colour)
        began = time.thread_time()
        step()
        seconds.append(time.thread_time() - began)
    return statistics.median(seconds)


def time_path(shards):
    return [median_call(workload, shard) for workload, shard in shards]


def cell(seconds):
    return "FFmpeg scales" if None in seconds else f"{1000 * statistics.median(seconds):.2f} ms"


def exactness(workload, shard, margin):
    """The mean and the worst PSNR against Pillow's full decode and Lanczos filter."""
    scores = []
    for sample in itertools.islice(stored_samples(shard), 48):
        data = bytes(sample["source"])
        size = decode_jpeg(data).shape[:2]
        geometry = workload.resize.geometry(*size)
        pixels = np.empty((3, 1, *geometry.size), np.uint8)
        bind_image(data, [Output(pixels, geometry, size)], size, jpeg_margin=margin)()
        errors = pixels[:, 0].transpose(1, 2, 0) - np.asarray(pillow_resized(workload, data), float)
        scores.append(10 * math.log10(255**2 / max(np.mean(errors**2), 1e-5)))
    return f"{statistics.mean(scores):.1f} / {min(scores):.1f}"


def main():
    arguments = argument_parser(__doc__, timed=False).parse_args()
    shards = [(workload, given_shards(arguments, workload)[0]) for workload in (W1, W2, W3)]
    rounds = {path: [] for path in BACKENDS}
    for _, path in itertools.product(range(ROUNDS), BACKENDS):
        environment = {"WDSLOADER_KERNEL": path}
        rounds[path].append(in_fresh_process(time_path, shards, environment=environment))
    rows = [[f"`{path}`", *map(cell, zip(*own, strict=True))] for path, own in rounds.items()]
    print(table(["Path", "JPEG to 512", "JPEG to 256", "Video frame"], rows))
    margins = (1.0, 1.5, 2.0, math.inf)
    rows = [[str(m), *(exactness(*jpegs, m) for jpegs in shards[:2])] for m in margins]
    print(table(["`jpeg_margin`", "to 512x512, mean / worst dB", "to 256x256"], rows))


if __name__ == "__main__":
    main()
