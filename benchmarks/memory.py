"""Peak memory above the import of torch, with the default `prefetch_bytes` and with a small one.

python benchmarks/memory.py [WORKLOAD ...] [--images TAR ...] [--clips TAR ...]

The trainer stops now and then, so that the loader fills all the room that it may.
"""

import inspect
import os
import re
from pathlib import Path

import torch


def status_mib(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


BASELINE = status_mib("VmRSS")

from harness.timing import family_of, in_fresh_process, table, wait_until_idle  # noqa: E402
from harness.workloads import WORKLOADS, argument_parser, chosen_workloads, data_set  # noqa: E402

import wdsloader as wl  # noqa: E402

DEFAULT_BUDGET = inspect.signature(wl.Loader).parameters["prefetch_bytes"].default
SMALL_BUDGET = 2**28


def peak(workload, folder, budget, batches):
    """The peak, and the size of the largest batch."""
    largest = 0
    options = workload.options | {"resampled": True, "prefetch_bytes": budget}
    with wl.Loader(workload.data(folder), **options) as loader:
        for number, batch in zip(range(batches), loader, strict=False):
            values = [v for one in batch.values() for v in (one if type(one) is list else [one])]
            size = sum(value.nbytes for value in values if torch.is_tensor(value))
            del values
            largest = max(largest, size / 2**20)
            if number % (batches // 3) == 1:
                wait_until_idle(family_of(os.getpid()))
    return status_mib("VmHWM") - BASELINE, largest


def main():
    parser = argument_parser(__doc__, timed=False)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="default: all")
    arguments, rows = parser.parse_args(), []
    for workload in chosen_workloads(arguments.workloads, WORKLOADS.values()):
        batches = 9 if workload.frames else 24
        with data_set(arguments, workload) as folder:
            (full, largest), (small, _) = (
                in_fresh_process(peak, workload, folder, n, batches)
                for n in (DEFAULT_BUDGET, SMALL_BUDGET)
            )
        rows.append([workload.name, *(f"{size:,.0f}" for size in (largest, full, small))])
    budgets = [f"Peak with {budget // 2**20:,}" for budget in (DEFAULT_BUDGET, SMALL_BUDGET)]
    print(table(["MiB", "Largest batch", *budgets], rows))


if __name__ == "__main__":
    main()
