"""Times contenders in turns, each in a process of its own. Linux only.

A turn starts with the contender idle and its prefetch queue full, takes some batches, and ends when
the contender is idle again. So it holds the work of exactly the batches taken, however many were
made ahead.
"""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import psutil

from harness.workloads import CORES

_POLL_SECONDS = 0.01
_QUIET_SECONDS = 0.12
_BUSY_CORES = 0.15  # an idle event loop uses less


class Unavailable(Exception):
    """A contender can't run this workload here."""


class Contender(NamedTuple):
    name: str
    batches: Callable[[], Iterator[dict]]  # endless; called in the contender's process
    environment: Mapping[str, str] = {}
    quality: Callable[[Iterator[dict]], float] | None = None
    stride: int = CORES  # A turn takes a multiple of this, so that no worker refills alone.
    checkout: Path | None = None  # to import wdsloader from
    warm_samples: int = 0  # taken before any turn, so that mapped files are faulted in


class Turn(NamedTuple):
    samples: int
    wall: float
    cpu: float
    user: float
    others: float  # the CPU time of the rest of the machine
    stolen: float  # the time for which a virtual machine's host ran something else


class Result(NamedTuple):
    turns: list[Turn]
    quality: float | None

    def ms(self, clock):
        """Milliseconds a sample, over all turns."""
        seconds = sum(getattr(turn, clock) for turn in self.turns)
        return 1000 * seconds / sum(turn.samples for turn in self.turns)

    @property
    def rate(self):
        return 1000 / self.ms("wall")


def race(contenders, rounds, seconds, runners=None):
    """A `Result` by name for each contender that can run, and a note for each that can't."""
    if runners is None:
        with closing(Runners()) as own:
            return race(contenders, rounds, seconds, own)
    field, notes = {}, []
    for contender, runner in zip(contenders, runners.enter(contenders), strict=True):
        try:
            field[contender.name] = runner, Result([], runner.answer())
        except Unavailable as reason:
            notes.append(f"{contender.name} was skipped: {reason}")
    for runner, _ in field.values():
        runner.turn(seconds / 2)  # to fault its buffers in
    for number in range(rounds):
        for runner, result in list(field.values())[:: -1 if number % 2 else 1]:
            result.turns.append(runner.turn(seconds))
    for runner, _ in field.values():
        runner.pipe.send(None)
        runner.answer()
    return {name: result for name, (_, result) in field.items()}, notes


class Runners:
    """A process for each contender's name. Races may share them, since starting one is slow."""

    def __init__(self):
        self._by_name = {}

    def enter(self, contenders):
        for contender in contenders:
            if contender.name not in self._by_name:
                self._by_name[contender.name] = _Runner(contender)
            self._by_name[contender.name].pipe.send(contender)
        return [self._by_name[contender.name] for contender in contenders]

    def close(self):
        for runner in self._by_name.values():
            runner.pipe.close()
        for runner in self._by_name.values():
            runner.process.join(30)
            runner.process.kill()


class _Runner:
    def __init__(self, contender):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,))
        path = [str(contender.checkout), *sys.path] if contender.checkout else sys.path
        with (
            mock.patch.dict(os.environ, contender.environment),
            mock.patch.object(sys, "path", path),  # which a spawned process inherits
            theirs,
        ):
            self.process.start()

    def answer(self):
        answer = self.pipe.recv()
        if isinstance(answer, Unavailable):
            raise answer
        return answer

    def turn(self, seconds):
        family = family_of(self.process.pid)
        before, began = _clocks(family), time.perf_counter()
        self.pipe.send(seconds)
        samples = self.answer()
        wall = wait_until_idle(family) - began
        cpu, user, machine, stolen = (b - a for a, b in zip(before, _clocks(family), strict=True))
        return Turn(samples, wall, cpu, user, machine - cpu, stolen)


def _serve(pipe):
    with suppress(EOFError):
        while True:
            pipe.send(_take_turns(pipe.recv(), pipe))


def _take_turns(contender, pipe):
    try:
        batches = contender.batches()
        batch = next(batches)
    except (ImportError, Unavailable) as reason:
        return Unavailable(str(reason))
    with closing(batches):
        for _ in range(contender.warm_samples // len(batch["key"])):
            batch = next(batches)
        pipe.send(contender.quality and contender.quality(batches))
        while (seconds := pipe.recv()) is not None:
            deadline, samples, taken = time.perf_counter() + seconds, 0, 0
            while not taken or taken % contender.stride or time.perf_counter() < deadline:
                batch = next(batches)  # The last is held meanwhile, as in a `for` loop.
                samples, taken = samples + len(batch["key"]), taken + 1
            pipe.send(samples)


def family_of(pid):
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def _cpu_seconds(family):
    # What clock_getcpuclockid(3) returns. /proc counts only in hundredths of a second.
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in family)


def _clocks(family):
    machine = psutil.cpu_times()
    user = sum(process.cpu_times().user for process in family)
    return _cpu_seconds(family), user, machine.user + machine.nice + machine.system, machine.steal


def wait_until_idle(family):
    """Returns when the processes last worked."""
    used, worked = _cpu_seconds(family), time.perf_counter()
    while time.perf_counter() - worked < _QUIET_SECONDS:
        time.sleep(_POLL_SECONDS)
        before, used = used, _cpu_seconds(family)
        if used - before > _BUSY_CORES * _POLL_SECONDS:
            worked = time.perf_counter()
    return worked


def in_fresh_process(function, *arguments, environment=()):
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def disturbance(results):
    """A line on how quiet the machine was."""
    turns = [turn for result in results for turn in result.turns]
    total = sum(turn.wall * CORES for turn in turns)
    others = max(0, sum(turn.others for turn in turns) / total)
    stolen = sum(turn.stolen for turn in turns) / total
    return f"Other processes used {others:.0%} of the cores, and the host withheld {stolen:.0%}."


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) + "\n"
