"""Calls on a mount, each on a daemon thread: they overlap, and one that hangs can be given up.

A thread ends when no call is left for it. How many run at once follows the backlog, so a fast disk
gets one, and a slow mount as many as keep it ahead of the decoders.
"""

import copy
import errno
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from wdsloader import stopwatch
from wdsloader.errors import DataError
from wdsloader.storage import faults
from wdsloader.storage.settings import Transfer, retry_pause, warning_delay
from wdsloader.storage.urls import redact

T = TypeVar("T")

# What NFS, Lustre and FUSE report while a server fails over or restarts.
TRANSIENT_ERRORS = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN}
CLOSE_SECONDS = 1.0
logger = logging.getLogger("wdsloader")


class Call(Generic[T]):
    """`function`, which touches the file `url`, and may take `timeouts` times the timeout."""

    def __init__(self, url: str, function: Callable[[], T], timeouts: int = 1) -> None:
        self.url = url
        self.function = function
        self.timeouts = timeouts
        self.cause = "the file system does not answer"
        self.outcome: list[T | Exception] = []  # the first one counts
        self.progress = 0
        self.thread: threading.Thread | None = None
        self.ends_thread = False
        self.unfinished = threading.Lock()  # an Event would cost ten times as much
        self.unfinished.acquire()


class ReadAhead:
    def __init__(self, transfer: Transfer, closing: threading.Event) -> None:
        self._transfer = transfer
        self._closing = closing
        self._lock = threading.RLock()  # the garbage collector may close us at any point
        self._backlog: deque[Call[Any]] = deque()
        self._running: set[Call[Any]] = set()
        self._threads: WeakSet[threading.Thread] = WeakSet()
        self._width = 1
        self._finished = 0
        self._warned: dict[str, float] = {}

    def submit(self, calls: Iterable[Call[Any]]) -> None:
        with self._lock:
            change = 1 if self._backlog else 0 if self._running else -1
            self._backlog.extend(calls)
        self._resize(self._width + change)

    def run(self, call: Call[T]) -> T:
        """Make one call, ahead of the backlog, and wait for it."""
        self._running.add(call)
        self._start(call)
        return self.result(call)

    def collect(self, url: str, items: Callable[[], Iterable[T]], timeouts: int = 1) -> list[T]:
        """`list(items())`, with the timeout for each item and not for all."""

        def gather() -> list[T]:
            found = []
            for item in items():
                if self._closing.is_set() or call.outcome:
                    raise faults.closed(url)
                found.append(item)
                call.progress = max(call.progress, len(found))
            return found

        call = Call(url, gather, timeouts)
        return self.run(call)

    def result(self, call: Call[T]) -> T:
        if not call.outcome:
            self._wait(call)
        if call.ends_thread and call.thread:
            call.thread.join()
        if isinstance(outcome := call.outcome[0], DataError):
            raise copy.copy(outcome)  # or the call would hold its traceback
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self, clean_up: Callable[[], None] | None) -> None:
        """With `closing` set. `clean_up` may hang like any other call."""
        deadline = time.monotonic() + CLOSE_SECONDS
        if clean_up:
            self._start(Call("", clean_up))
        with self._lock:
            self._backlog.clear()
        self.join(deadline)

    def join(self, deadline: float) -> None:
        with self._lock:
            threads = set(self._threads) - {threading.current_thread()}
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _wait(self, call: Call[Any]) -> None:
        # Adds up its own pauses: time that this process spent suspended is not the mount's fault.
        waited, pause, progress = 0.0, 0.001, 0
        while not call.unfinished.acquire(timeout=pause):
            if call.outcome:
                return
            if self._closing.is_set():
                raise faults.closed(call.url)
            if self._backlog:
                self._resize(2 * self._width)
            waited, pause = waited + pause, min(2 * pause, 0.05)
            before, progress = progress, call.progress if call.thread else self._finished
            if progress != before:  # its own, or that of the calls before it
                waited = 0.0
            stuck = call if call.thread else next(iter(self._running.copy()), call)
            if waited > self._transfer.timeout * stuck.timeouts:
                reason = f"{stuck.cause}. Gave up after {waited:.0f} s; see Transfer(timeout=)"
                call.outcome.append(faults.fault(stuck.url, f"can't be read: {reason}"))
                self._give_up(stuck)
                return
            if waited > warning_delay(self._transfer):
                self._warn(stuck)
        call.unfinished.release()

    def _give_up(self, call: Call[Any]) -> None:
        """Its thread no longer counts, and `close` won't wait for it."""
        with self._lock:
            self._running.discard(call)
            if call.thread:
                self._threads.discard(call.thread)

    def _warn(self, call: Call[Any]) -> None:
        if time.monotonic() >= self._warned.get(call.url, 0.0):
            self._warned[call.url] = time.monotonic() + self._transfer.timeout
            logger.warning("Still trying to read %s: %s", redact(call.url), call.cause)

    def _resize(self, width: int) -> None:
        self._width = max(1, min(width, self._transfer.connections))
        while call := self._next():
            self._start(call)

    def _next(self) -> Call[Any] | None:
        with self._lock:
            if not self._backlog or len(self._running) >= self._width:
                return None
            call = self._backlog.popleft()
            self._running.add(call)
            return call

    def _start(self, call: Call[Any]) -> None:
        # In a list that the thread empties, or it would keep the first call's bytes to its end.
        thread = threading.Thread(target=self._work, args=([call],), name="wdsloader-read")
        thread.daemon = True
        try:
            thread.start()
        except RuntimeError:  # the interpreter is exiting, or the process may have no more
            self._finish(call, self._attempt(call))
            self._running.discard(call)
        else:
            with self._lock:
                self._threads.add(thread)
            if self._closing.is_set():  # `close` may have looked before it was added.
                thread.join(CLOSE_SECONDS)

    def _work(self, first: list[Call[Any]]) -> None:
        call: Call[Any] | None = first.pop()
        while call:
            call.thread = threading.current_thread()
            outcome = self._attempt(call)
            stopwatch.lap("reading")
            self._running.discard(call)
            following = self._next()
            call.ends_thread = not following
            self._finish(call, outcome)
            call, outcome = following, None

    def _finish(self, call: Call[Any], outcome: object) -> None:
        self._finished += 1
        call.outcome.append(outcome)
        call.unfinished.release()

    def _attempt(self, call: Call[T]) -> T | Exception:
        tries = 0
        while True:
            try:
                return call.function()
            except OSError as error:
                tries += 1
                if error.errno not in TRANSIENT_ERRORS or tries > self._transfer.retries:
                    return faults.unreadable(call.url, error)
                call.cause = os.strerror(error.errno)
            except DataError as error:
                return copy.copy(error)  # its traceback would keep the file open
            except Exception as error:
                return error
            if self._closing.wait(retry_pause(self._transfer, tries)) or call.outcome:
                return faults.closed(call.url)
