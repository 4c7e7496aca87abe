"""A batch is made as a table, so a sample costs few Python calls, whatever the load."""

import itertools
import sys
import threading

import numpy as np
import pytest

import shard_tools
import wdsloader as wl
from tests.samples import image_bytes, noise, npy_bytes, write_tar
from wdsloader.media.image import compiled

SHARDS, SAMPLES = 4, 1024
MOST_CALLS = 25

LATENT = npy_bytes(np.ones((4, 8, 8), "f2"))
JPEG = image_bytes(noise(16, 16), "JPEG")
WORKLOADS = {
    "latents": (
        {"src.npy": LATENT, "tgt.npy": LATENT, "t5.npy": npy_bytes(np.ones((7, 16), "f2"))},
        {
            "fields": {"source": "src", "target": "tgt", "emb": "t5"},
            "dropout": wl.Dropout(0.1, "emb"),
        },
    ),
    "pictures": (
        {"src.jpg": JPEG, "tgt.jpg": JPEG, "txt": b"make it blue"},
        {"resize": wl.Cover(16, 16), "flip": 0.5},
    ),
}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_sample_takes_few_python_calls(tmp_path, workload):
    if workload == "pictures" and not compiled.in_kernel("jpeg"):
        pytest.skip("JPEGs are decoded without the compiled kernel")
    members, options = WORKLOADS[workload]
    for shard in range(SHARDS):
        keys = range(shard, SAMPLES, SHARDS)
        own = {f"{key}.{suffix}": data for key in keys for suffix, data in members.items()}
        write_tar(tmp_path / f"{shard}.tar", own)
    shard_tools.index(tmp_path, checksums=True, workers=1)
    loader = wl.Loader(tmp_path, batch_size=32, threads=2, **options)
    list(loader)  # Opens the indexes, and imports what is needed.
    loader.close()

    calls = itertools.count()

    def count(frame, event, _):
        if event == "call":
            next(calls)

    threading.setprofile(count)
    sys.setprofile(count)
    try:
        samples = sum(len(batch["key"]) for batch in loader)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
        loader.close()
    assert samples == SAMPLES
    assert next(calls) / samples <= MOST_CALLS
