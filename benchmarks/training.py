"""The loader as a training run meets it.

python benchmarks/training.py [workers loop gil edges] [--images TAR ...] [--clips TAR ...]

workers  JPEG pairs under a DataLoader with 2 workers, against direct iteration
loop     the loader on all cores but one, beside a loop that is busy in Python
gil      how long the GIL is held for each sample; needs a C compiler
edges    the trainer's waits where epochs and windows end
"""

import ctypes
import itertools
import os
import statistics
import subprocess
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from harness import ours
from harness.timing import (
    Contender,
    disturbance,
    family_of,
    in_fresh_process,
    race,
    table,
    wait_until_idle,
)
from harness.workloads import (
    CORES,
    PICTURES,
    W1,
    W2,
    WORKLOADS,
    data_set,
    run_parts,
)

import wdsloader as wl

WORKERS = 2
WARM_BATCHES = 6
FEWEST_BATCHES = 4
GIL_WORKLOADS = ("small-latents", "flux", "small-jpeg", "jpeg-512")
WINDOW = 2048  # samples


def read_batches(*arguments, **options):
    """A consumer that reads every pixel, as a copy to a GPU does."""
    torch.set_num_threads(1)
    for batch in ours.batches(*arguments, **options):
        for field in PICTURES:
            batch[field].sum()
        yield batch


def workers(arguments):
    consumers = {"drops each batch": ours.batches, "reads every pixel": read_batches}
    with data_set(arguments, W1) as folder:
        field = [
            Contender((name, count), partial(batches, W1, folder, count))
            for name, batches in consumers.items()
            for count in (0, WORKERS)
        ]
        results, _ = race(field, arguments.rounds, arguments.seconds)
    rates = {name: [results[name, count].rate for count in (0, WORKERS)] for name in consumers}
    rows = [[name, f"{a:.0f}", f"{b:.0f}", f"{b / a:.0%}"] for name, (a, b) in rates.items()]
    header = ["The consumer", "Direct, pairs a second", f"{WORKERS} workers", "Kept"]
    return table(header, rows) + "\n" + disturbance(results.values())


def launch_operations():
    tensor = torch.zeros(16)
    for _ in range(1000):
        tensor = tensor + 1  # Each lets go of the GIL for a moment.


def plain_python():
    sum(number % 7 for number in range(50_000))


LOOPS = {"sleeps": partial(time.sleep, 0.005), "torch": launch_operations, "Python": plain_python}


def steps_a_second(step, is_over):
    steps, began = 0, time.perf_counter()
    while not is_over():
        step()
        steps += 1
    return steps / (time.perf_counter() - began)


def pairs_a_second(batches, seconds):
    for _ in range(WARM_BATCHES):  # uses up what was made ahead
        next(batches)
    samples, taken, began = 0, 0, time.perf_counter()
    while time.perf_counter() < began + seconds or taken < FEWEST_BATCHES:
        samples, taken = samples + len(next(batches)["key"]), taken + 1
    return samples / (time.perf_counter() - began)


def race_loops(workload, folder, in_workers, rounds, seconds):
    """For each loop, the loader's rate beside it and how many times as long its steps take."""
    torch.set_num_threads(1)
    cores = max(1, CORES - 1)
    workers, threads = (cores, 1) if in_workers else (0, cores)
    batches = ours.batches(workload, folder, workers, threads=threads)
    next(batches)
    found = {name: [] for name in LOOPS}
    with ThreadPoolExecutor(1) as pool:
        for _, (name, step) in itertools.product(range(rounds), LOOPS.items()):
            wait_until_idle(family_of(os.getpid()))
            alone = steps_a_second(step, pool.submit(time.sleep, seconds / 2).done)
            taking = pool.submit(pairs_a_second, batches, seconds)
            beside = steps_a_second(step, taking.done)
            found[name].append((taking.result(), alone / beside))
    return {name: list(map(statistics.mean, zip(*own, strict=True))) for name, own in found.items()}


def loop(arguments):
    rows = []
    with data_set(arguments, W1) as folder:
        for name, in_workers in (("threads", False), ("workers", True)):
            setting = (W1, folder, in_workers, arguments.rounds, arguments.seconds)
            (free, _), *busy = in_fresh_process(race_loops, *setting).values()
            cells = [f"{rate:.3g} / {slowdown:.2f}x" for rate, slowdown in busy]
            rows.append([name, f"{free:.3g}", *cells])
    header = ["Pairs a second / the loop's slowdown", "No loop", "Torch operations", "Plain Python"]
    return table(header, rows)


def hold_of_gil(library, make_batches, seconds):
    clock = ctypes.PyDLL(library)
    clock.gil_clock_start()
    held = ctypes.c_double.in_dll(clock, "gil_seconds")
    takes = ctypes.c_long.in_dll(clock, "gil_takes")
    batches = make_batches()
    for _ in range(WARM_BATCHES):
        next(batches)
    held.value = takes.value = samples = 0
    cpu, deadline = time.process_time(), time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        samples += len(next(batches)["key"])
    share = held.value / (time.process_time() - cpu)
    return f"{1e6 * held.value / samples:,.0f}", f"{share:.1%}", f"{takes.value / samples:.0f}"


def gil(arguments):
    rows, seconds = [], arguments.rounds * arguments.seconds
    with tempfile.TemporaryDirectory() as scratch:
        source, library = Path(__file__).parent / "harness/gil_clock.c", f"{scratch}/gil_clock.so"
        include = f"-I{sysconfig.get_path('include')}"
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", include, source, "-o", library], check=True
        )
        measure = partial(in_fresh_process, hold_of_gil, environment={"LD_PRELOAD": library})
        for workload in map(WORKLOADS.get, GIL_WORKLOADS):
            with data_set(arguments, workload) as folder:
                batches = partial(ours.batches, workload, folder)
                rows.append([workload.name, *measure(library, batches, seconds)])
    return table(["", "GIL held, µs a sample", "Share of CPU time", "Hand-overs a sample"], rows)


def waits(loader, epochs, step_seconds):
    """For each epoch, the seconds that each batch kept a sleeping trainer waiting."""
    for _ in range(epochs):
        found, asked = [], time.perf_counter()
        for _ in loader:
            found.append(time.perf_counter() - asked)
            time.sleep(step_seconds)
            asked = time.perf_counter()
        yield found


def edges(arguments):
    def row(name, seconds):
        middle, longest = statistics.median(seconds), max(seconds)
        return [name, len(seconds), f"{1000 * middle:.1f}", f"{1000 * longest:.1f}"]

    with data_set(arguments, W2) as folder:
        with wl.Loader(folder, **W2.options) as loader:
            began = time.perf_counter()
            count = sum(1 for _ in loader)
            step = 1.3 * (time.perf_counter() - began) / count
            epochs = list(waits(loader, arguments.rounds + 1, step))[1:]
        length = 5 * WINDOW // 4 // W2.batch_size
        with wl.Loader(folder, resampled=True, batches_per_epoch=length, **W2.options) as loader:
            (stream,) = waits(loader, 1, step)
    rows = [
        row("first of an epoch", [epoch[0] for epoch in epochs]),
        row("the others", [wait for epoch in epochs for wait in epoch[1:]]),
        row("a stream longer than a window", stream[WARM_BATCHES:]),
    ]
    return table([f"Steps of {1000 * step:.0f} ms", "Batches", "Median wait, ms", "Longest"], rows)


if __name__ == "__main__":
    run_parts(__doc__, workers, loop, gil, edges)
