"""wdsloader with default options, unless a benchmark is about one."""

import os
import tempfile
from pathlib import Path

from torch.utils.data import DataLoader

import wdsloader as wl
from harness.workloads import index


def batches(workload, data, workers=0, **options):
    with wl.Loader(workload.data(data), resampled=True, **workload.options | options) as loader:
        if workers:
            yield from DataLoader(
                loader, batch_size=None, num_workers=workers, multiprocessing_context="fork"
            )
        else:
            yield from loader


def baseline_batches(checkout, workload, folder):
    """In a process that imports another checkout, which indexes the same files in its own way."""
    if not Path(wl.__file__).is_relative_to(checkout):
        raise ValueError(f"{checkout} is not a checkout of wdsloader")
    if not hasattr(wl.Frames, "snap"):
        workload = workload._replace(snap=False)
    with tempfile.TemporaryDirectory(prefix="wdsloader-bench-") as own:
        parts = workload.latents.parts if workload.latents else [""]
        for part in parts:
            Path(own, part).mkdir(exist_ok=True)
            for shard in Path(folder, part).glob("*.tar"):
                os.link(shard, Path(own, part, shard.name))
            index(Path(own, part))
        yield from batches(workload, own)
