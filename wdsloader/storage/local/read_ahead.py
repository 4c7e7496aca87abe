"""Calls on a mount, each on a thread: they overlap, and one that hangs can be given up.

How many run at once follows the backlog, so a fast disk gets one thread, and a slow mount as many
as keep it ahead of the decoders.
"""

import copy
import errno
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from wdsloader.basics import stopwatch
from wdsloader.basics.threads import PoolTask, ThreadPool
from wdsloader.errors import DataError
from wdsloader.storage import faults
from wdsloader.storage.retries import Retries
from wdsloader.storage.transfer import Transfer

T = TypeVar("T")

# What NFS, Lustre and FUSE report while a server fails over or restarts.
TRANSIENT_ERRORS = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN}
_LONGEST_PAUSE = 0.05


class FileCall(PoolTask[T]):
    """`function`, which touches the file `url`, and may take `timeouts` times the timeout."""

    def __init__(self, url: str, function: Callable[..., T], timeouts: int = 1) -> None:
        super().__init__(function)
        self.url = url
        self.timeouts = timeouts
        self.cause = "the file system does not answer"
        self.progress = 0
        self.is_cached = False  # as far as one could tell when it was made


class ReadAhead:
    def __init__(self, transfer: Transfer, closing: threading.Event) -> None:
        self._transfer = transfer
        self._closing = closing
        self._retries = Retries(transfer)
        self._pool = ThreadPool("wdsloader-read", 1, self._execute)

    def submit(self, calls: Iterable[FileCall[Any]]) -> None:
        if self._pool.backlog:
            self._resize(self._pool.width + 1)
        elif not self._pool.running:
            self._resize(self._pool.width - 1)
        self._pool.submit(calls)

    def run(self, call: FileCall[T]) -> T:
        """Make one call, ahead of the backlog, and wait for it."""
        self._pool.start_now(call)
        return self.result(call)

    def try_here(self, call: FileCall[bool]) -> bool:
        """Let a `reading_call` run on this thread while the page cache serves it.

        Says whether it has finished. If not, the pool goes on with it, and deals with any error.
        """
        call.thread = threading.current_thread()
        with suppress(Exception):
            if call.function(while_cached=True):
                call.finish(True)
                return True
        call.thread, call.is_cached = None, False
        self.submit([call])
        return False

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

        call = FileCall(url, gather, timeouts)
        return self.run(call)

    def result(self, call: FileCall[T]) -> T:
        if not call.outcome:
            self._wait(call)
        if call.ends_thread and call.thread:
            call.thread.join()
        if isinstance(outcome := call.outcome[0], DataError):
            raise copy.copy(outcome)  # or the call would hold its traceback
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def join(self, deadline: float) -> None:
        self._pool.join(deadline)

    def close(self, clean_up: Callable[[], None] | None) -> None:
        """With `closing` set. `clean_up` may hang like any other call."""
        if clean_up:
            self._pool.start_now(FileCall("", clean_up))
        self._pool.close()

    def _wait(self, call: FileCall[Any]) -> None:
        # Adds up its own pauses: time that this process spent suspended is not the mount's fault.
        waited, progress = 0.0, 0
        pause = _LONGEST_PAUSE if call.is_cached else 0.001  # Short ones widen the pool quickly.
        while not call.unfinished.acquire(timeout=pause):
            if call.outcome:
                return
            if self._closing.is_set():
                raise faults.closed(call.url)
            if self._pool.backlog:
                self._resize(2 * self._pool.width)
            waited += pause
            pause = min(2 * pause, _LONGEST_PAUSE)
            before = progress
            if call.thread:
                stuck, progress = call, call.progress
            else:  # It waits behind others, whose progress counts as its own.
                stuck, progress = next(iter(self._pool.running.copy()), call), self._pool.finished
            if progress != before:
                waited = 0.0
            if waited > self._transfer.timeout * stuck.timeouts:
                reason = f"{stuck.cause}. Gave up after {waited:.0f} s; see Transfer(timeout=)"
                call.outcome.append(faults.fault(stuck.url, f"can't be read: {reason}"))
                self._pool.abandon(stuck)
                return
            self._retries.warn_if_long(stuck.url, waited, stuck.cause)
        call.unfinished.release()

    def _resize(self, width: int) -> None:
        self._pool.width = max(1, min(width, self._transfer.connections))
        self._pool.submit([])

    def _execute(self, call: FileCall[T]) -> T | Exception:
        outcome = self._attempt(call)
        stopwatch.lap("reading")
        return outcome

    def _attempt(self, call: FileCall[T]) -> T | Exception:
        tries = 0
        while True:
            try:
                return call.function()
            except OSError as error:
                tries += 1
                if error.errno not in TRANSIENT_ERRORS or not self._retries.allow_another(tries):
                    return faults.unreadable(call.url, error)
                call.cause = os.strerror(error.errno)
            except DataError as error:
                return copy.copy(error)  # its traceback would keep the file open
            except Exception as error:
                return error
            if self._closing.wait(self._retries.pause(tries)) or call.outcome:
                return faults.closed(call.url)
