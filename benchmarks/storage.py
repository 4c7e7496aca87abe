"""How much of its rate the loader keeps on a slow mount.

python benchmarks/storage.py [WORKLOAD ...] [--images TAR ...]

The files are in the page cache. A slow mount is imitated by a sleep in each read, or stat too.
"""

import os
import time
from contextlib import closing
from functools import partial

from harness import ours
from harness.timing import Contender, Runners, disturbance, race, table
from harness.workloads import WORKLOADS, argument_parser, chosen_workloads, data_set

DELAY = 0.005
SLOW_CALLS = {
    "Fast disk": (),
    "5 ms a read": ("preadv",),
    "5 ms a read and a stat": ("preadv", "stat"),
}
DEFAULT = ("jpeg-512", "small-jpeg", "small-latents", "flux", "video-latents")


def delayed(call, *arguments, **options):
    time.sleep(DELAY)
    return call(*arguments, **options)


def batches(workload, folder, slow):
    with closing(ours.batches(workload, folder)) as stream:
        next(stream)  # so that no import is delayed
        plain = {name: getattr(os, name) for name in slow}
        vars(os).update({name: partial(delayed, call) for name, call in plain.items()})
        try:
            yield from stream
        finally:
            vars(os).update(plain)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(DEFAULT))
    arguments, rows, every = parser.parse_args(), [], []
    with closing(Runners()) as runners:
        for workload in chosen_workloads(arguments.workloads, map(WORKLOADS.get, DEFAULT)):
            with data_set(arguments, workload) as folder:
                field = [
                    Contender(name, partial(batches, workload, folder, slow))
                    for name, slow in SLOW_CALLS.items()
                ]
                results, _ = race(field, arguments.rounds, arguments.seconds, runners)
            fast, *others = (result.rate for result in results.values())
            rows.append([workload.name, f"{fast:,.0f}", *(f"{rate / fast:.0%}" for rate in others)])
            every += results.values()
    print(table(["Samples a second", *SLOW_CALLS], rows), disturbance(every), sep="\n")


if __name__ == "__main__":
    main()
