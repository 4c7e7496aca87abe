"""Runs tools at once, one step at a time. A step is a write, a rename or a deletion."""

import os
import threading
from contextlib import contextmanager

import pyarrow.parquet as pq
import pytest

_STEPS = ("fsync", "link", "replace", "rename", "unlink")


class Killed(BaseException):
    """No step follows it, so the tool's clean-up leaves the files as SIGKILL would."""


class Runner:
    """`tool` in a thread that takes only the steps which `advance` allows."""

    def __init__(self, tool):
        self.steps, self.error, self.is_killed, self.is_over = 0, None, False, False
        self._allowed, self._is_waiting = 0, False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, args=[tool], daemon=True)
        self._thread.runner = self

    @property
    def has_succeeded(self):
        return self.is_over and self.error is None

    def advance(self, steps=10**9):
        """Returns once the tool has ended, or stands just before a further step."""
        with self._changed:
            self._allowed, self._is_waiting = self.steps + steps, False
            if self._thread.ident is None:
                self._thread.start()
            self._changed.notify_all()
            assert self._changed.wait_for(lambda: self.is_over or self._is_waiting, 120)

    def kill(self):
        if self._thread.ident is not None and not self.is_over:
            self.is_killed = True
            self.advance()

    def before_step(self):
        with self._changed:
            while self.steps >= self._allowed:
                self._is_waiting = True
                self._changed.notify_all()
                self._changed.wait()
            if self.is_killed:
                raise Killed
            self.steps += 1

    def _run(self, tool):
        try:
            tool()
        except BaseException as error:
            self.error = error
        with self._changed:
            self.is_over = True
            self._changed.notify_all()


@contextmanager
def stepping():
    """Inside, a `Runner`'s thread asks before each step, and so do the threads that it starts."""
    start, unlink = threading.Thread.start, os.unlink

    def current():
        return getattr(threading.current_thread(), "runner", None)

    def start_for_runner(thread):
        thread.runner = getattr(thread, "runner", current())
        start(thread)

    def asking(call):
        def step(path, *arguments, **options):
            is_idle = call is unlink and not options and not os.path.lexists(path)
            if (runner := current()) and not is_idle:
                runner.before_step()
            return call(path, *arguments, **options)

        return step

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_for_runner)
        for name in _STEPS:
            patch.setattr(os, name, asking(getattr(os, name)))
        yield


def files_holding(folder, *secrets):
    """Those with any of these texts or bytes in their name or content, also packed as Parquet."""
    wanted = [one.encode() if isinstance(one, str) else one for one in secrets]
    found = []
    for path in sorted(folder.rglob("*")):
        data = path.read_bytes() if path.is_file() else b""
        if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
            data += repr(pq.ParquetFile(path).read(use_threads=False).to_pydict()).encode()
        if any(secret in data + bytes(path.relative_to(folder)) for secret in wanted):
            found.append(str(path.relative_to(folder)))
    return found
