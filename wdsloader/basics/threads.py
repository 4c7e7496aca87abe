"""The one thread pool, and its two front ends.

`ThreadPool` reads from mounts. `Executor` gives it to asyncio, and `BackgroundCalls` to a loop that
hands work on, as when a clip's frames are scaled or results are written.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar
from weakref import WeakSet

T = TypeVar("T")

CLOSE_SECONDS = 1.0  # for which closing waits for a thread
_IDLE_SECONDS = 0.05  # Starting a thread costs as much as several reads.


class PoolTask(Generic[T]):
    """A function, and what came of it."""

    def __init__(self, function: Callable[..., T]) -> None:
        self.function = function
        self.outcome: list[T | Exception] = []  # the first one counts
        self.thread: threading.Thread | None = None
        self.is_one_of_many = False  # so its thread waits a moment for the next
        self.ends_thread = False
        self.unfinished = threading.Lock()  # an Event would cost ten times as much
        self.unfinished.acquire()

    def finish(self, outcome: Any) -> None:
        self.outcome.append(outcome)
        self.unfinished.release()


class ThreadPool:
    """Runs tasks in order, `width` at a time. `execute` makes a task's call, and never raises.

    Unlike those of `concurrent.futures`, its threads are daemons, so a call that hangs doesn't hold
    up Python's exit. A thread ends when no task is left for it.
    """

    def __init__(self, name: str, width: int, execute: Callable[[Any], object]) -> None:
        self.width = width
        self.backlog: deque[Any] = deque()
        self.running: set[Any] = set()
        self.finished = 0
        self._name = name
        self._execute = execute
        self._lock = threading.RLock()  # the garbage collector may close us at any point
        self._threads: WeakSet[threading.Thread] = WeakSet()
        self._idle: list[SimpleQueue[PoolTask[Any] | None]] = []  # an inbox for each waiting thread
        self._may_idle = False
        self._is_closed = False

    def submit(self, tasks: Iterable[PoolTask[Any]]) -> None:
        with self._lock:
            for new in tasks:
                self.backlog.append(new)
                self._may_idle |= new.is_one_of_many
        while task := self._next():
            self._start(task)

    def start_now(self, task: PoolTask[Any]) -> None:
        """Ahead of the backlog, and beyond the width."""
        self.running.add(task)
        self._start(task)

    def abandon(self, task: PoolTask[Any]) -> None:
        """Its thread no longer counts, and `join` won't wait for it."""
        with self._lock:
            self.running.discard(task)
            if task.thread:
                self._threads.discard(task.thread)

    def join(self, deadline: float) -> None:
        with self._lock:
            threads = set(self._threads) - {threading.current_thread()}
            self._may_idle = False
            while self._idle:
                self._idle.pop().put(None)
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def close(self) -> None:
        """Drop the backlog, and give the running tasks a moment to end."""
        with self._lock:
            self._is_closed = True
            self.backlog.clear()
        self.join(time.monotonic() + CLOSE_SECONDS)

    def _next(self) -> PoolTask[Any] | None:
        with self._lock:
            if not self.backlog or len(self.running) >= self.width:
                return None
            task: PoolTask[Any] = self.backlog.popleft()
            self.running.add(task)
            return task

    def _start(self, task: PoolTask[Any]) -> None:
        with self._lock:
            if self._idle:
                self._idle.pop().put(task)
                return
        # In a list that the thread empties, or it would keep the first task's bytes to its end.
        thread = threading.Thread(target=self._work, args=([task],), name=self._name, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the interpreter is exiting, or the process may have no more
            self._finish(task, self._execute(task))
            self.running.discard(task)
        else:
            with self._lock:
                self._threads.add(thread)
            if self._is_closed:  # `close` may have looked before it was added.
                thread.join(CLOSE_SECONDS)

    def _work(self, first: list[PoolTask[Any]]) -> None:
        task: PoolTask[Any] | None = first.pop()
        while task:
            task.thread = threading.current_thread()
            outcome = self._execute(task)
            self.running.discard(task)
            following, waits = self._next(), task.is_one_of_many
            task.ends_thread = not (following or waits)
            self._finish(task, outcome)
            task, outcome = following, None
            if waits and not task:
                task = self._await_task()

    def _await_task(self) -> PoolTask[Any] | None:
        inbox: SimpleQueue[PoolTask[Any] | None] = SimpleQueue()
        with self._lock:
            if self._is_closed or not self._may_idle:
                return None
            self._idle.append(inbox)
        try:
            return inbox.get(timeout=_IDLE_SECONDS)
        except Empty:
            with self._lock:
                if inbox not in self._idle:  # It was chosen just now.
                    return inbox.get()
                self._idle.remove(inbox)
            return None

    def _finish(self, task: PoolTask[Any], outcome: object) -> None:
        self.finished += 1
        task.finish(outcome)


class BackgroundCalls:
    """Makes calls on `width` threads, while the caller goes on to prepare the next ones.

    `start` holds the caller back while over `most_pending` have not ended. It raises a call's
    failure, and so does the end of the `with` block, which no call outlasts.
    """

    def __init__(self, name: str, width: int, most_pending: int) -> None:
        self._pool = ThreadPool(name, width, _failure_of)
        self._most_pending = most_pending
        self._pending: deque[PoolTask[Any]] = deque()

    def start(self, call: Callable[..., object], *args: Any) -> None:
        task = PoolTask(partial(call, *args))
        task.is_one_of_many = True
        self._pending.append(task)
        self._pool.submit([task])
        if len(self._pending) > self._most_pending and (failure := self._finish_oldest()):
            raise failure

    def _finish_oldest(self) -> BaseException | None:
        with self._pending[0].unfinished:
            return self._pending.popleft().outcome[0]

    def __enter__(self) -> "BackgroundCalls":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        failures = [self._finish_oldest() for _ in range(len(self._pending))]
        self._pool.close()
        for failure in failures:
            if failure and error_type is None:
                raise failure


def _failure_of(task: PoolTask[Any]) -> BaseException | None:
    try:
        task.function()
    except BaseException as error:
        return error
    return None


class Executor(ThreadPoolExecutor):
    """A `ThreadPool` for asyncio, which accepts only this base class."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self._pool = ThreadPool("wdsloader-blocking", width, lambda task: task.function())

    def submit(self, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self._pool.submit([PoolTask(partial(_settle, future, partial(call, *args, **kwargs)))])
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._pool.close()


def _settle(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
