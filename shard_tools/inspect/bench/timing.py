"""Times a Loader that is drained as fast as it delivers."""

import itertools
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from shard_tools.cli.console import track
from shard_tools.cli.loader_setup import describe
from shard_tools.cli.notices import show_few_warnings
from shard_tools.inspect.bench.diagnosis import advice, cpu_shares
from shard_tools.inspect.bench.ranks import BenchRanks
from shard_tools.inspect.bench.usage import ResourceMeter
from shard_tools.inspect.loader_facts import run_facts
from wdsloader import DataError, Loader
from wdsloader.loader import booked_seconds
from wdsloader.media.image.compiled import image_decoders
from wdsloader.media.resample.scaling import backend as resampler_in_use

_WARM_UP_BATCHES = 5  # for each worker: more than it can have ready before the first is taken
_WARM_UP_SHARE = 0.2  # of the timed seconds


def bench(
    make_options: Callable[[], dict[str, Any]], seconds: float, batches: int | None, workers: int
) -> dict[str, Any] | None:
    """The figures of all ranks on rank 0, and None on the others.

    The consumer never pauses from the first batch until every rank has finished. So no prefetched
    batches pile up before the timing starts, and no rank is timed on another's idle cores.
    """
    peers = BenchRanks()
    usage = ResourceMeter()
    resampler = resampler_in_use()
    began = time.perf_counter()
    # An endless stream, so that a small set is timed loading and not starting its epochs.
    endless: dict[str, Any] = {"resampled": True, "batches_per_epoch": None}
    options: dict[str, Any] = make_options() | endless
    if options.get("on_error") != "raise":
        options.setdefault("max_errors", sys.maxsize)
    with Loader(**options) as loader:
        opened = time.perf_counter() - began
        left_out = loader.stats()["skipped"]
        stream = _batches(loader, workers)
        try:
            next(stream)
            first = time.perf_counter() - began
            timed = _steady_state(loader, stream, usage, peers, seconds, batches, max(1, workers))
        finally:
            stream.close()
    facts, threads = run_facts(loader), loader.stats()["threads"]
    if workers:
        threads = max(1, threads // workers) * workers
    own = timed | {
        "rank": facts["rank"],
        "threads": threads,
        "waiting_for_storage": min(1.0, timed["waiting_for_storage"] / threads),
        "open_seconds": opened,
        "first_batch_seconds": first,
        "peak_memory_mb": usage.peak_memory / 1e6,
    }
    if not (ranks := peers.gather(own)):
        return None
    result = _total(ranks) | {
        "resampler": resampler,
        "decoders": image_decoders(),
        "workers": workers,
        "data_samples": facts["data_samples"],
        "left_out": left_out,
        "options": describe(options),
        "ranks": ranks,
    }
    return result | {"advice": advice(result, options, booked_seconds(loader)["video"] > 0)}


def _batches(loader: Loader, workers: int) -> Generator[Any, None, None]:
    if not workers:
        yield from loader
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")  # Finding out is our job.
        batches: Any = iter(DataLoader(_InWorker(loader), batch_size=None, num_workers=workers))
    try:
        for batch in batches:
            if isinstance(batch, DataError):
                raise batch
            yield batch
    finally:  # Left to the garbage collector after an error, each worker takes 5 s to end.
        batches._shutdown_workers()


class _InWorker(IterableDataset[Any]):
    """Sends bad data's error as a batch: raised, it would come with a traceback in its message."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        show_few_warnings()
        try:
            yield from self._loader
        except DataError as error:
            yield error


def _steady_state(
    loader: Loader,
    stream: Iterator[Any],
    usage: ResourceMeter,
    peers: BenchRanks,
    seconds: float,
    batches: int | None,
    turn: int,
) -> dict[str, Any]:
    """`turn` is the number of workers. They finish in bursts, so only whole turns are timed."""

    def drain(label: str, enough: Callable[[int, float], bool]) -> float:
        began, counts = time.perf_counter(), itertools.count(turn, turn)
        for taken in counts if peers.rank else track(counts, label):
            for _ in range(turn):
                next(stream)
            elapsed = time.perf_counter() - began
            usage.sample_memory()
            if enough(taken, elapsed):
                break
        return elapsed

    warm_up = 0 if batches else seconds * _WARM_UP_SHARE
    drain(
        "Warming up",
        lambda n, t: n >= _WARM_UP_BATCHES * turn and t >= warm_up and peers.all_reached("warm"),
    )
    before = loader.stats()
    cpu = usage.cpu_seconds()
    booked = booked_seconds(loader).copy()
    if batches:
        elapsed = drain("Timing", lambda taken, _: taken >= batches)
    else:
        elapsed = drain("Timing", lambda _, spent: spent >= seconds)
    cpu = usage.cpu_seconds() - cpu
    booked = booked_seconds(loader) - booked
    figures = _figures(before, loader.stats(), elapsed, cpu, booked)
    usage.sample_memory(force=True)
    while not peers.all_reached("done"):
        next(stream)
    return figures


def _figures(
    before: dict[str, Any],
    after: dict[str, Any],
    seconds: float,
    cpu_seconds: float,
    booked: Counter[str],
) -> dict[str, Any]:
    samples, batches, read = (after[n] - before[n] for n in ("samples", "batches", "bytes_read"))
    if not samples:
        raise DataError("no timed sample could be decoded. `wdsloader verify --decode` says why.")
    cpu_ms = 1000 * cpu_seconds / samples
    shares = cpu_shares(booked, cpu_seconds)
    return {
        "samples_per_second": samples / seconds,
        "mb_per_second": read / 1e6 / seconds,
        "cpu_ms_per_sample": cpu_ms,
        "cpu_ms_by_part": {name: cpu_ms * share for name, share in shares.items()},
        "waiting_for_storage": booked["waiting"] / seconds,
        "samples": samples,
        "batches": batches,
        "seconds": seconds,
        "padding": after["padding"],
        "skips": dict(Counter(after["skips"]) - Counter(before["skips"])),
    }


def _total(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    summed = "samples_per_second mb_per_second peak_memory_mb threads samples batches"
    total = {name: sum(rank[name] for rank in ranks) for name in summed.split()}

    def mean(values: Iterable[float]) -> float:
        weighted = (value * rank["samples"] for value, rank in zip(values, ranks, strict=True))
        return float(sum(weighted) / total["samples"])

    for name in ("cpu_ms_per_sample", "padding", "waiting_for_storage"):
        total[name] = mean(rank[name] for rank in ranks)
    parts = [rank["cpu_ms_by_part"] for rank in ranks]
    total["cpu_ms_by_part"] = {name: mean(own[name] for own in parts) for name in parts[0]}
    for name in ("seconds", "open_seconds", "first_batch_seconds"):
        total[name] = max(rank[name] for rank in ranks)
    return total | {"skips": dict(sum((Counter(rank["skips"]) for rank in ranks), Counter()))}
