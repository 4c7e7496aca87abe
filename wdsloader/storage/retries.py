"""When a read that fails or falls silent is tried again, warned of, and given up."""

import random
import time

from wdsloader.errors import logger
from wdsloader.storage.transfer import Transfer
from wdsloader.storage.urls import redact


class Retries:
    """The one rule for mounts, whose threads sleep, and for servers, whose requests race.

    `tries` counts a read's attempts so far, and `idle` its seconds without progress.
    """

    def __init__(self, transfer: Transfer) -> None:
        self._transfer = transfer
        self._random = random.Random()
        self._next_warning = 0.0

    def allow_another(self, tries: int) -> bool:
        return tries <= self._transfer.retries

    def pause(self, tries: int) -> float:
        """Seconds before the next attempt. They vary, so that ranks don't all come at once."""
        usual = min(0.02 * 1.5 ** min(tries, 30), self._transfer.timeout / 12)
        return usual * self._random.uniform(0.5, 1.5)

    def warn_if_long(self, url: str, idle: float, cause: str) -> None:
        """At most once in a timeout, since an outage holds up every read."""
        is_long = idle > min(15.0, self._transfer.timeout / 2)
        if is_long and time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + self._transfer.timeout
            logger.warning("Still trying to read %s: %s", redact(url), cause)
