"""How much of its time a trainer has lately spent waiting for batches."""

import time
from collections import deque

_BATCHES = 100


class RecentWait:
    def __init__(self) -> None:
        self._waits: deque[tuple[float, float]] = deque(maxlen=_BATCHES)  # when it ended, how long

    def add(self, seconds: float) -> None:
        """A wait that has just ended."""
        self._waits.append((time.perf_counter(), seconds))

    def share(self) -> float | None:
        """Of the time from asking for the earliest of the last batches to getting the latest."""
        if not self._waits:
            return None
        (first_end, first_wait), (last_end, _) = self._waits[0], self._waits[-1]
        elapsed = last_end - first_end + first_wait
        return min(1.0, sum(wait for _, wait in self._waits) / elapsed) if elapsed else 0.0
