"""Requests go in and batches come out. The loader and the webdataset stages both run on this."""

import math
import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from wdsloader.basics import stopwatch
from wdsloader.media.resample.scaling import book_resizing
from wdsloader.runtime.batch_job import BatchJob, BatchRequest, Outcome
from wdsloader.runtime.buffers import Block, BufferPool
from wdsloader.runtime.device import DeviceStage
from wdsloader.runtime.pipeline import Pipeline
from wdsloader.runtime.report import Reporter, Tally
from wdsloader.runtime.transport import WorkerBlock

# Batches in the making. A DataLoader keeps a queue of its own on top of a worker's.
_DEPTH, _WORKER_DEPTH = 3, 2
# Each block of a worker's takes two descriptors, so only this many are read ahead.
_WORKER_BLOCKS = 32


class Resources(NamedTuple):
    """A rank's, which its DataLoader workers divide."""

    threads: int
    prefetch_bytes: int
    device: torch.device | None = None

    def of_this_process(self) -> "Resources":
        workers = worker.num_workers if (worker := get_worker_info()) else 1
        return Resources(
            max(1, self.threads // workers), self.prefetch_bytes // workers, self.device
        )


class Delivery(NamedTuple):
    batch: dict[str, Any] | None  # None if no sample decoded, and none could stand in
    tag: Any
    tally: Tally
    outcome: Outcome


class Feed:
    """`interrupt` must wake every thread that waits for bytes.

    `crosses` says that a DataLoader worker will send these very batches to the trainer.
    """

    def __init__(
        self,
        requests: Iterable[BatchRequest],
        resources: Resources,
        reporter: Reporter | None,
        interrupt: Callable[[], None],
        *,
        crosses: bool = False,
        on_pause: Callable[[], None] = lambda: None,
    ) -> None:
        threads, budget, device = resources.of_this_process()
        stage = DeviceStage(device) if device and device.type != "cpu" else None
        self._reporter, self._pid, self._on_pause = reporter, os.getpid(), on_pause
        pool = BufferPool(budget, stage.block if stage else WorkerBlock if crosses else Block)
        self._pipeline = Pipeline(
            map(partial(BatchJob, pool=pool, stage=stage), requests),
            pool,
            threads=threads,
            budget=budget,
            depth=_WORKER_DEPTH if get_worker_info() else _DEPTH,
            most_blocks=_WORKER_BLOCKS if crosses else math.inf,
            interrupt=interrupt,
        )

    @property
    def is_inherited(self) -> bool:
        """A forked child has the object, but none of its threads."""
        return self._pid != os.getpid()

    def take(self, epoch: int) -> Delivery | None:
        """Wait for the next batch, and report its failed samples. None if there are no more."""
        began = time.perf_counter()
        job = self._pipeline.take(epoch)
        if job is None:
            return None
        batch = job.take()
        tally = self._reporter.batch(job.outcome) if self._reporter else Tally()
        tally.bytes_read, tally.wait_seconds = job.bytes_read, time.perf_counter() - began
        stopwatch.lap("python")
        book_resizing()
        tally.seconds = stopwatch.collect()
        return Delivery(batch, job.request.tag, tally, job.outcome)

    def pause(self) -> bool:
        if is_paused := not self.is_inherited and self._pipeline.pause():
            self._on_pause()
        return is_paused

    def close(self) -> None:
        self._pipeline.close()
