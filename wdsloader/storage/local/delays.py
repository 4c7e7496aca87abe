"""How quickly a mount has lately answered."""

import math
from collections import deque
from collections.abc import Iterable

SLOW_SECONDS = 0.0005
CACHED_SECONDS = 0.0001  # A read that was delayed no longer came from the page cache.
_KEPT = 16


class Delays(dict[str, deque[float]]):
    """For each file, the seconds that the last calls in its folder waited. Callers append theirs.

    It goes by folder, since joined sets may lie on different mounts. The shortest delay counts, as
    the others may have waited for the GIL or a core. An untried folder is taken to be slow.
    """

    def __init__(self) -> None:
        self._by_folder: dict[str, deque[float]] = {}

    def __missing__(self, url: str) -> deque[float]:
        folder, untried = url.rpartition("/")[0], deque([math.inf] * _KEPT, _KEPT)
        recent = self[url] = self._by_folder.setdefault(folder, untried)
        return recent

    def worst(self, urls: Iterable[str]) -> float:
        return max(map(min, map(self.__getitem__, urls)))

    def trust_last(self, url: str) -> None:
        """Forget the delays before it."""
        self[url].extend([self[url][-1]] * _KEPT)
