"""Times `build --append` of 10 samples with keys of their own to a large set.

    python benchmarks/append.py [--samples 500000] [--repeats 3]

One shard is built. Its tar is linked under further names, and the set's tables give every sample
a key, a score and fingerprints of its own. The time is that of the call, from a warm page cache.
"""

import argparse
import io
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from shard_tools import build
from wdsloader.dataset.format.columns import CONTENT
from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.identity.fingerprints import FINGERPRINT, as_columns
from wdsloader.dataset.versions.commit import commit
from wdsloader.dataset.versions.draft import Draft
from wdsloader.storage import Storage

SHARD_SAMPLES = 1000


def rows(name: str, count: int) -> list[dict[str, Any]]:
    made = []
    for number in range(count):
        key = f"{name}-{number}"
        Image.new("RGB", (16, 16)).save(file := io.BytesIO(), "JPEG", comment=key)
        picture = file.getvalue()
        made.append({"key": key, "src": picture, "tgt": picture, "prompt": key, "score": 0.5})
    return made


def make_set(folder: Path, samples: int) -> None:
    build(rows("first", SHARD_SAMPLES), folder, workers=1)
    model, random = folder / "wds_data_0000.tar", np.random.default_rng(0)
    index = ShardIndex.from_bytes(Path(index_url(str(model))).read_bytes(), str(model))

    def add_copies(draft: Draft) -> None:
        for number in range(1, samples // SHARD_SAMPLES):
            tar = folder / f"wds_data_{number:04d}.tar"
            os.link(model, tar)
            keys = pa.array([f"{number}-{row}" for row in range(SHARD_SAMPLES)])
            own = ShardIndex(index.table.set_column(0, "key", keys), index.layouts, index.tar)
            hashes = np.frombuffer(random.bytes(SHARD_SAMPLES * FINGERPRINT.itemsize), FINGERPRINT)
            own = own.with_columns(as_columns(hashes))
            Path(index_url(str(tar))).write_bytes(own.to_bytes())
            draft.set_columns(draft.add(tar.name, own), {CONTENT: pa.array(hashes["content"])})

    commit(Storage(), str(folder), "copies", add_copies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--samples", type=int, default=500_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        make_set(folder := Path(scratch, "data"), options.samples)
        seconds = []
        for repeat in range(options.repeats):
            more, start = rows(f"more{repeat}", 10), time.perf_counter()
            done = build(more, folder, append=True)
            seconds.append(time.perf_counter() - start)
            assert done.added == 10
    print(
        f"10 samples appended to {options.samples:,}: median {statistics.median(seconds):.2f} s, "
        f"slowest {max(seconds):.2f} s"
    )


if __name__ == "__main__":
    main()
