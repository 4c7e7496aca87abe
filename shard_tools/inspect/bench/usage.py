"""CPU time and memory of this process and its descendants."""

import contextlib
import time

import psutil

_PAUSE_FACTOR = 100  # between samples, in the time that one takes: sampling costs 1%


class ResourceMeter:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._due = 0.0
        self.peak_memory = 0

    def cpu_seconds(self) -> float:
        own = self._process.cpu_times()
        total = time.process_time() + own.children_user + own.children_system
        for child in self._process.children(recursive=True):
            with contextlib.suppress(psutil.Error):  # It has just ended.
                total += sum(child.cpu_times()[:4])
        return total

    def sample_memory(self, *, force: bool = False) -> None:
        """A worker adds only its own pages, so that what it shares with us counts once."""
        if not force and time.perf_counter() < self._due:
            return
        began = time.thread_time()
        total = self._process.memory_info().rss
        for child in self._process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                total += child.memory_full_info().uss
        self.peak_memory = max(self.peak_memory, total)
        self._due = time.perf_counter() + (time.thread_time() - began) * _PAUSE_FACTOR
