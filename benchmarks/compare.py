"""wdsloader against the floor, other loaders and decoders, and another checkout of itself.

python benchmarks/compare.py [WORKLOAD ... | all] [--images TAR ...] [--clips TAR ...]

Without a workload it runs the three that use the given shards as they are. A peer that is not
installed is skipped.
"""

import os
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

from harness import dali, floor, libraries, ours, plain, stores, tuned
from harness.quality import has_reference, mean_psnr
from harness.timing import Contender, Runners, disturbance, race, table
from harness.workloads import (
    CORES,
    W1,
    W2,
    W3,
    WORKLOADS,
    argument_parser,
    chosen_workloads,
    data_set,
)

PEERS = {
    "torchcodec": partial(libraries.batches, libraries.torchcodec),
    "kornia-rs": partial(libraries.batches, libraries.kornia),
    "OpenCV": partial(libraries.batches, libraries.opencv),
    "SPDL": tuned.batches,
    "DALI": dali.batches,
    "plain recipe": plain.batches,
    "wdsloader, workers": partial(ours.batches, workers=CORES),
}
for name, store in stores.STORES.items():
    PEERS[name] = partial(stores.batches, store, 0)
    PEERS[f"{name}, workers"] = partial(stores.batches, store, CORES)


def contenders(workload, folder, arguments, environments):
    def entry(name, batches, **settings):
        scored = name != "floor" and has_reference(workload)
        quality = partial(mean_psnr, workload) if scored else None
        # Each of two workers meets most of the samples in three passes.
        settings["warm_samples"] = 3 * workload.latents.count if workload.latents else 0
        return Contender(name, partial(batches, workload, folder), quality=quality, **settings)

    yield entry("wdsloader", ours.batches)
    yield entry("floor", floor.batches, environment=tuned.KEEP_FREED_MEMORY)
    if checkout := arguments.baseline and arguments.baseline.resolve():
        yield entry("baseline", partial(ours.baseline_batches, checkout), checkout=checkout)
    for name in workload.peers:
        if name not in arguments.skip:
            environment = environments.get(name, tuned.KEEP_FREED_MEMORY | stores.OFFLINE)
            yield entry(name, PEERS[name], environment=environment)


def report(workload, results):
    def row(name, result):
        cpu, wall = (result.ms(clock) / results["wdsloader"].ms(clock) for clock in ("cpu", "wall"))
        quality = "" if result.quality is None else f"{result.quality:.1f}"
        cost = f"{result.ms('cpu'):.4g}", f"{result.rate:,.5g}"
        return [name, *cost, f"{cpu:.2f} / {wall:.2f}", quality]

    header = [workload.name, "CPU ms a sample", "Samples a second", "Our rate, CPU / wall", "dB"]
    return table(header, [row(*one) for one in results.items()])


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument(
        "--baseline", type=Path, metavar="PATH", help="a checkout, compiled in place"
    )
    parser.add_argument(
        "--ffmpeg", type=Path, metavar="FOLDER", help="of libraries, for torchcodec"
    )
    parser.add_argument("--skip", nargs="+", choices=PEERS, default=[], metavar="PEER")
    arguments = parser.parse_args()
    workloads = chosen_workloads(arguments.workloads, (W1, W2, W3))

    with tempfile.TemporaryDirectory() as links, closing(Runners()) as runners:
        ffmpeg = {"LD_LIBRARY_PATH": os.fspath(arguments.ffmpeg)} if arguments.ffmpeg else {}
        environments = {
            "SPDL": tuned.environment(links),
            "torchcodec": tuned.KEEP_FREED_MEMORY | ffmpeg,
            "plain recipe": {},
            "wdsloader, workers": {},
        }
        for workload in workloads:
            with data_set(arguments, workload) as folder:
                field = list(contenders(workload, folder, arguments, environments))
                results, skipped = race(field, arguments.rounds, arguments.seconds, runners)
            notes = [*skipped, disturbance(results.values())]
            print(report(workload, results), *notes, "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
