"""What reading ahead gains on a slow mount, and what it costs on a fast disk.

python benchmarks/storage.py [pairs small latents] [--images TAR ...]

pairs    W1
small    the same pairs stored at 256 pixels, where the cost of a read shows most
latents  two float32 latents of 1.3 MB a sample, which need no decoding

The files are in the page cache. A slow mount is imitated by a sleep in each read or stat.
"Not ahead" makes each read with a plain `os.pread`, on the decode thread that needs it.
"""

import io
import math
import os
import tarfile
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from harness.timing import Contender, disturbance, race, table
from harness.workloads import W1, W2, given_shards, indexed_copies, run_parts, stored_samples
from PIL import Image

import wdsloader as wl
from wdsloader.storage.local import read_buffers
from wdsloader.storage.local.read_ahead import ReadAhead

DELAY = 0.005
READS = "pread", "preadv"
SETTINGS = {  # whether it reads ahead, and which calls are slow
    "fast disk, not ahead": (False, ()),
    "fast disk": (True, ()),
    "5 ms a read, not ahead": (False, READS),
    "5 ms a read": (True, READS),
    "5 ms a read and a stat": (True, (*READS, "stat")),
}


def delayed(call, *arguments, **options):
    time.sleep(DELAY)
    return call(*arguments, **options)


def batches(folder, options, ahead, slow):
    if not ahead:
        read_buffers.LEAST_BYTES = math.inf
        ReadAhead.submit = lambda self, calls: None
        ReadAhead.run = ReadAhead.result = lambda self, call: call.function()
    with wl.Loader(folder, resampled=True, **options) as loader:
        stream = iter(loader)
        first = next(stream)  # so that no import is delayed
        for name in slow:
            setattr(os, name, partial(delayed, getattr(os, name)))
        yield first
        del first
        yield from stream


def measure(title, tars, options, arguments):
    with indexed_copies(tars) as folder:
        field = [
            Contender(name, partial(batches, folder, options, *setting))
            for name, setting in SETTINGS.items()
        ]
        results, _ = race(field, arguments.rounds, arguments.seconds)
    warm = results["fast disk, not ahead"].rate
    rows = [
        [name, f"{result.ms('cpu'):.2f}", f"{result.rate:.0f}", f"{result.rate / warm:.0%}"]
        for name, result in results.items()
    ]
    header = [title, "CPU ms a sample", "Samples a second", "Of the first row"]
    return table(header, rows) + "\n" + disturbance(results.values())


def measure_made(title, members, options, arguments):
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(path := Path(folder, "made.tar"), "w") as tar:
            for name, data in members:
                entry = tarfile.TarInfo(name)
                entry.size = len(data)
                tar.addfile(entry, io.BytesIO(data))
        return measure(title, [path], options, arguments)


def pairs(arguments):
    return measure("W1", given_shards(arguments, W1), W1.options, arguments)


def small(arguments):
    def members():
        for sample in stored_samples(given_shards(arguments, W2)[0]):
            for member, field in (("src", "source"), ("tgt", "target")):
                picture = Image.open(io.BytesIO(sample[field])).resize((256, 256))
                picture.save(saved := io.BytesIO(), "jpeg", quality=90)
                yield f"{sample['key']}.{member}.jpg", saved.getvalue()
            yield f"{sample['key']}.txt", sample["prompt"]

    return measure_made("256-pixel pairs", members(), W2.options, arguments)


def latents(arguments):
    np.save(saved := io.BytesIO(), np.random.default_rng(0).random((16, 5, 64, 64), np.float32))
    members = [(f"{n}.{name}.npy", saved.getvalue()) for n in range(16) for name in ("src", "tgt")]
    options = {"fields": {"source": "src.npy", "target": "tgt.npy"}, "batch_size": 8}
    return measure_made("Latents", members, options, arguments)


if __name__ == "__main__":
    run_parts(__doc__, pairs, small, latents)
