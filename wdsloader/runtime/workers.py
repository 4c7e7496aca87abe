"""What a loader and its copies in DataLoader workers know of each other.

The trainer's process never sees an iteration of workers begin. So its first worker takes the
upcoming start from a shared record, and leaves the next epoch there; the others join it.
"""

import functools
import os
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing import parent_process
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from wdsloader.runtime.shared_file import SharedFile

_ITERATIONS_KEPT = 3  # A slow worker may come to an iteration after later ones have begun.
_POLL_SECONDS = 0.005
_PATIENCE_SECONDS = 600

_listeners: dict[str, "weakref.WeakMethod[Callable[..., None]]"] = {}


class Start(NamedTuple):
    """An iteration gets what `state` has left of `epoch`: all of a later one, none of a past."""

    epoch: int
    state: str


class SavedWorker(NamedTuple):
    """What one worker saved: its next batch was `skip` batches after `start`."""

    start: Start
    skip: int
    progress: Any  # orders the states of one run


@dataclass
class WorkerIteration:
    crew: tuple[int, int]  # the seed of a DataLoader's workers, and their count of iterations
    start: Start
    workers: dict[int, SavedWorker | None] = field(default_factory=dict)  # those that have joined
    first_worker: int = 0  # the one that makes the first batch
    end: str | None = None  # the state after the epoch's last batch, once that is made


@dataclass
class _Record:
    move: int  # the loader's count of its moves, when it last set `upcoming`
    upcoming: Start
    repeats: bool
    iterations: list[WorkerIteration] = field(default_factory=list)  # the newest first
    latest: WorkerIteration | None = None  # the newest since that move

    def find(self, crew: tuple[int, int]) -> WorkerIteration | None:
        return next((one for one in self.iterations if one.crew == crew), None)

    def begin(self, crew: tuple[int, int]) -> WorkerIteration:
        self.latest = WorkerIteration(crew, self.upcoming)
        self.iterations = [self.latest, *self.iterations][:_ITERATIONS_KEPT]
        self.follow(self.latest, self.upcoming.epoch + 1, self.upcoming.state)
        return self.latest

    def follow(self, current: WorkerIteration, epoch: int, state: str) -> None:
        """Set what comes after an iteration, unless the loader or a later iteration has done so."""
        if current is self.latest and not self.repeats:
            self.upcoming = Start(epoch, state)


class WorkerLink:
    """One loader's record. Ranks that were forked or spawned with it each have their own."""

    def __init__(self) -> None:
        self._file = SharedFile()
        self._crew = (0, 0)

    @contextmanager
    def _record(self) -> Iterator[_Record]:
        with self._file.editing() as records:
            yield records[_trainers_pid()]

    def offer(self, move: int, start: Start, repeats: bool) -> None:
        """Let the next iteration begin at `start`, or with `repeats` all. Old moves are ignored."""
        with self._file.editing() as records:
            old = records.get(_trainers_pid())
            if old is None:
                records[_trainers_pid()] = _Record(move, start, repeats)
            elif move > old.move:
                records[_trainers_pid()] = _Record(move, start, repeats, old.iterations)

    def latest(self, move: int) -> tuple[WorkerIteration, Start] | None:
        """The workers' newest iteration since that move, and the start of the one after it."""
        with self._file.editing() as records:
            record = records.get(_trainers_pid())
        if record is None or record.latest is None or record.move != move:
            return None
        return record.latest, record.upcoming

    def join(self, saved: SavedWorker | None) -> WorkerIteration:
        """In a worker: the iteration that it is beginning. With `saved`, it waits for all."""
        worker: Any = get_worker_info()
        self._crew = (worker.seed - worker.id, self._crew[1] + 1)
        with self._record() as record:
            own = record.find(self._crew)
            # A trainer may reseed before each iteration.
            if own is None or worker.id in own.workers:
                own = record.begin(self._crew)
            own.workers[worker.id] = saved
            if saved and len(own.workers) == worker.num_workers:
                _resume(record, own)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while saved and len(own.workers) < worker.num_workers:
            if time.monotonic() > deadline:
                raise RuntimeError("not every DataLoader worker was given its saved state")
            time.sleep(_POLL_SECONDS)
            with self._record() as record:
                own = record.find(self._crew) or own
        return own

    def reached(self, state: str, is_end: bool) -> None:
        """In a worker: the state at its iteration's start or end, which saves planning up to it."""
        with self._record() as record:
            if own := record.find(self._crew):
                if is_end:
                    own.end = state
                if is_end or own.end is None:
                    record.follow(own, record.upcoming.epoch, state)

    def listen(self, method: Callable[..., None]) -> None:
        """Have a method called with the arguments of each receipt, while its object lives."""
        name = self._file.name
        _listeners[name] = weakref.WeakMethod(method, lambda _: _listeners.pop(name, None))

    def receipt(self, *arguments: Any) -> Callable[[], None]:
        """Travels with a worker's batch, and is called in the trainer's process."""
        return functools.partial(_receive, self._file.name, *arguments)


def _resume(record: _Record, own: WorkerIteration) -> None:
    """Each worker saved the state after its own last batch. All go on from the latest of these."""
    saved = {worker: one for worker, one in own.workers.items() if one}
    last = max(saved, key=lambda worker: saved[worker].progress)
    start, skip, _ = saved[last]
    record.follow(own, max(start.epoch + 1, own.start.epoch), start.state)
    own.start, own.first_worker = start, last - skip


def _trainers_pid() -> int | None:
    parent = parent_process() if get_worker_info() else None
    return parent.pid if parent else os.getpid()


def _receive(name: str, *arguments: Any) -> None:
    listener = _listeners.get(name)
    if listener and (method := listener()):
        method(*arguments)
