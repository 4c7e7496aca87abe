"""Runs independent tasks on local cores or on Ray, and deals them to the jobs of an array."""

import itertools
import multiprocessing
import os
import re
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from typing import Any, NamedTuple, Self, TypeVar

from wdsloader.basics.checks import check_int
from wdsloader.integrations.cores import own_cores

T = TypeVar("T")
R = TypeVar("R")

_QUEUED_PER_WORKER = 4


class Part(NamedTuple):
    """One job's share: every `of`-th shard, from shard `number` on."""

    number: int = 0
    of: int = 1

    @classmethod
    def parse(cls, part: str | tuple[int, int] | None, merge: bool = False) -> "Part":
        if part is None:
            return cls()
        if merge:
            raise ValueError("--merge comes after every --part has finished: give one of the two")
        text = part if isinstance(part, str) else "/".join(map(str, part))
        found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not found or int(found[1]) >= int(found[2]):
            raise ValueError(f"--part is I/N with I from 0 to N-1, such as 0/8, not {text!r}")
        return cls(int(found[1]), int(found[2]))

    def share(self, count: int) -> range:
        return range(self.number, count, self.of)


class Engine:
    """A context in which `map` runs. Workers start when there first are two tasks."""

    def __init__(self, name: str = "local", workers: int | None = None) -> None:
        if name not in ("local", "ray"):
            raise ValueError(f"--engine must be local or ray, not {name!r}")
        if workers is not None and check_int("--workers", workers) > 100_000:
            raise ValueError(f"--workers must be at most 100,000, not {workers}")
        self._name, self._workers = name, workers
        self._submit: Callable[[Callable[[Any], Any], Any], Future[Any]] | None = None
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._exits.__exit__(*error)

    def map(self, function: Callable[[T], R], tasks: Iterable[T]) -> Iterator[R]:
        """Results in the order of the tasks, of which only a few are held at a time."""
        tasks = iter(tasks)
        first = list(itertools.islice(tasks, 2))
        tasks = itertools.chain(first, tasks)
        if self._name == "local" and (len(first) < 2 or (self._workers or len(own_cores())) == 1):
            yield from map(function, tasks)
            return
        submit = self._submit = self._submit or self._start()
        # Ray starts whatever it is given, so there `workers` is the number handed over.
        limit = self._workers or 1
        if self._name == "local":
            limit *= _QUEUED_PER_WORKER
        pending: deque[Future[R]] = deque()
        try:
            for task in tasks:
                if len(pending) >= limit:
                    yield pending.popleft().result()
                pending.append(submit(function, task))
            while pending:
                yield pending.popleft().result()
        except BrokenProcessPool:
            raise ChildProcessError(
                "a worker was killed, perhaps for lack of memory. Run again, with fewer --workers."
            ) from None

    def _start(self) -> Callable[[Callable[[Any], Any], Any], Future[Any]]:
        if self._name == "ray":
            from shard_tools.workers.ray_engine import RayPool

            cluster = self._exits.enter_context(RayPool(len(own_cores())))
            self._workers = self._workers or cluster.cores * _QUEUED_PER_WORKER
            return cluster.submit
        self._workers = self._workers or len(own_cores())
        # A fork starts at once, and needs no `if __name__ == "__main__"` in the caller's script.
        start_method = "fork" if sys.platform == "linux" else "spawn"
        context = multiprocessing.get_context(start_method)
        pool = ProcessPoolExecutor(self._workers, context, initializer=_start_worker)
        self._exits.callback(pool.shutdown, cancel_futures=True)
        return pool.submit


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that Ctrl-C ends it at once
    end_with_parent()


def end_with_parent() -> None:
    """End this process as soon as its parent is killed, so that no orphan goes on."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
