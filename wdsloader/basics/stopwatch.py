"""Where this process's time goes, for `wdsloader bench`."""

import threading
import time
from collections import Counter, defaultdict


class _ThisThread(threading.local):
    last_lap = 0.0


_thread = _ThisThread()
_seconds = defaultdict[str, float](float)


def lap(part: str) -> None:
    """Book the CPU time that this thread has used since its last lap."""
    before, _thread.last_lap = _thread.last_lap, time.thread_time()
    _seconds[part] += _thread.last_lap - before


def book(part: str, seconds: float) -> None:
    _seconds[part] += seconds


def collect() -> Counter[str]:
    """What was booked since the last call."""
    return Counter({part: _seconds.pop(part, 0.0) for part in list(_seconds)})
