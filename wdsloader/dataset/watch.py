"""Keeps a running job aware of takedowns."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from wdsloader.errors import DataError
from wdsloader.storage import Storage

LOOK_SECONDS = 20  # between looks for a later version
_STALE_SECONDS = 45  # since the last look that was answered; then the job waits for one


class Watch:
    """Calls `refresh` from time to time, when the job asks whether it is due.

    A remote set is looked at by a thread of its own, so that no batch waits for the answer. If no
    answer comes for long, the job asks by itself, and an outage then stops it as any other read's
    would: going on could deliver a sample that has been taken down.
    """

    def __init__(self, refresh: Callable[[Storage], object], is_remote: bool) -> None:
        self._refresh, self._is_remote = refresh, is_remote
        self._asked = self._answered = -float("inf")
        self._epoch = self._answered_in = 0

    def begin_epoch(self) -> None:
        """No answer from before counts any longer, not even one that is still on its way."""
        self._epoch += 1

    def look(self, storage: Storage) -> None:
        self._asked = began = time.monotonic()
        epoch = self._epoch
        self._refresh(storage)
        self._answered, self._answered_in = began, epoch

    def look_if_due(self, storage: Storage) -> None:
        now = time.monotonic()
        age = float("inf")
        if self._answered_in == self._epoch:
            age = now - self._answered
        if age < LOOK_SECONDS:
            return
        if not self._is_remote or age >= _STALE_SECONDS:
            self.look(storage)
        elif now - self._asked >= LOOK_SECONDS / 2:
            self._asked = now
            name = "wdsloader-watch"
            threading.Thread(target=self._try, args=[storage], name=name, daemon=True).start()

    def _try(self, storage: Storage) -> None:
        with suppress(DataError):
            self.look(storage)
