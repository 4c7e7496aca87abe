"""Lets the loader's threads run their long stretches of Python one after another.

NumPy, torch and cached reads let go of the GIL for microseconds at a time. While another thread
waits for it, each such moment costs two switches of thread, and those cost more than the work.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

BRIEF_BYTES = 2**19  # Copying less than this for each sample is mostly Python's work.
_PATIENCE_SECONDS = 0.02

_lock = threading.Lock()


@contextmanager
def solo() -> Iterator[None]:
    """Other such blocks wait for this one. It guards no data, so none waits for long."""
    lock = _lock
    is_held = lock.acquire(timeout=_PATIENCE_SECONDS)
    try:
        yield
    finally:
        if is_held:
            lock.release()


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
