"""Deadlines, retries and hedging for requests.

A request that falls silent is not abandoned, since the server may only be slow. A second one is
raced against it. So a stall costs half a second, while a slow server still gets the whole timeout.
"""

import asyncio
import random
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from wdsloader.errors import logger
from wdsloader.storage import faults
from wdsloader.storage.faults import Absent
from wdsloader.storage.remote.failures import Transient, verdict
from wdsloader.storage.retries import Retries
from wdsloader.storage.transfer import Transfer
from wdsloader.storage.urls import redact, server_of

T = TypeVar("T")

PROGRESS_BYTES = 16 * 2**10  # less than this in a whole timeout is a trickle, not progress
MAX_RATE_LIMIT_SECONDS = 900  # that one request waits in all: three of the Hub's windows


class AttemptProgress:
    """What the attempts at one request have received."""

    def __init__(self) -> None:
        self.received = 0
        self.first_heard = 0.0

    def add(self, count: int) -> None:
        self.received += count
        self.first_heard = self.first_heard or time.monotonic()

    def add_page(self) -> None:
        """A page of a listing has arrived."""
        self.received += PROGRESS_BYTES


Attempt = Callable[[AttemptProgress], Coroutine[Any, Any, T]]


class Attempts:
    """Runs requests under one `Transfer`'s limits. Its coroutines run on one loop.

    It learns each server's latency and rate limit from the requests so far. An attempt may run
    twice at once, so it must be safe to repeat.
    """

    def __init__(self, transfer: Transfer, answered: set[str]) -> None:
        self._answered = answered
        self._rate_limits: dict[str, tuple[float, str]] = {}  # by server, until when and why
        self._timeout = transfer.timeout
        self._retries = Retries(transfer)
        self._slots = asyncio.Semaphore(transfer.connections)
        self._latency: dict[str, float] = {}  # by server, a running mean
        self._outages: dict[str, tuple[float, str]] = {}  # by server, when and why we gave up
        self._warned_of_limit = -transfer.timeout
        self._random = random.Random()

    async def run(
        self, url: str, attempt: Attempt[T], *, hedge_after: float = 0, extra_time: float = 0
    ) -> T:
        """The first good result of `attempt`. A slow kind of request raises `hedge_after`."""
        queued, server = time.monotonic(), server_of(url)
        async with self._slots:
            # Those that queued through an outage don't each wait out a timeout of their own.
            gave_up, reason = self._outages.get(server, (0.0, ""))
            if gave_up > queued:
                raise faults.fault(url, reason)
            running: list[asyncio.Task[T]] = []
            try:
                timeout = self._timeout + extra_time
                return await self._race(url, server, attempt, running, hedge_after, timeout)
            finally:
                for task in running:
                    task.cancel()

    async def _race(
        self,
        url: str,
        server: str,
        attempt: Attempt[T],
        running: list[asyncio.Task[T]],
        hedge_after: float,
        timeout: float,
    ) -> T:
        progress, began = AttemptProgress(), time.monotonic()
        tries, counted, idle, cause = 0, 0, 0.0, "the server does not answer"
        try_again, held = True, 0.0
        while idle < timeout and (running or self._retries.allow_another(tries)):
            if not running:
                held += await self._obey_rate_limit(url, server, MAX_RATE_LIMIT_SECONDS - held)
            is_held = running and self._limited(server)
            if try_again and self._retries.allow_another(tries) and not is_held:
                if len(running) > 1:
                    running.pop().cancel()
                running.append(asyncio.create_task(attempt(progress)))
                tries += 1
            wait = min(max(hedge_after, self._patience(server, tries)), timeout - idle)
            before, start = progress.received, time.monotonic()
            done, _ = await asyncio.wait(running, timeout=wait, return_when="FIRST_COMPLETED")
            # At most `wait`: time that this process spent suspended is not the server's fault.
            idle += min(wait, time.monotonic() - start) if done else wait
            if progress.received >= counted + PROGRESS_BYTES:
                counted, idle = progress.received, 0.0
            try_again = bool(done) or progress.received == before
            for task in done:
                running.remove(task)
                if (error := task.exception()) is None:
                    self._succeeded(server)
                    if tries == 1 and not held and progress.first_heard:
                        self._note_latency(server, progress.first_heard - began)
                    return task.result()
                failure = self._transient(url, server, error)
                cause = str(failure)
                if failure.wait > 0:  # A wait that the server asks for uses up no attempt.
                    tries -= 1
            if done and self._limited(server):
                while running:  # a library may be waiting it out, where the timeout would count
                    running.pop().cancel()
            elif done and self._retries.allow_another(tries):
                idle += await self._back_off(tries, running, timeout - idle)
            self._retries.warn_if_long(url, idle, cause)
        reason = f"can't be reached: {cause}. Gave up after {tries} attempts"
        reason += f" in {time.monotonic() - began:.0f} s; see Transfer(timeout=, retries=)"
        if idle >= timeout / 2:
            self._outages[server] = time.monotonic(), reason
        raise faults.fault(url, reason)

    def _transient(self, url: str, server: str, error: BaseException) -> Transient:
        """Why an attempt failed. Raises if another would fail alike."""
        failure = verdict(url, error, server in self._answered)
        if isinstance(failure, Absent):
            self._answered.add(server)
        if not isinstance(failure, Transient):
            raise failure
        if failure.wait > self._limited(server):
            self._rate_limits[server] = time.monotonic() + failure.wait, str(failure)
        return failure

    def _limited(self, server: str) -> float:
        """The seconds for which the server wants no requests."""
        return max(0.0, self._rate_limits.get(server, (0.0, ""))[0] - time.monotonic())

    async def _obey_rate_limit(self, url: str, server: str, most: float) -> float:
        waited = 0.0
        while wait := self._limited(server):
            until, cause = self._rate_limits[server]
            if waited + wait > most:
                reason = (
                    f"is rate-limited ({cause}): the server asks for {wait:.0f} s more, and a "
                    f"read waits {MAX_RATE_LIMIT_SECONDS} s at most"
                )
                self._outages[server] = time.monotonic(), reason
                del self._rate_limits[server]  # a later read asks again
                raise faults.fault(url, reason)
            if until > self._warned_of_limit + self._timeout:
                self._warned_of_limit = until
                message = "%s is rate-limited (%s): waiting %.0f s, as the server asks"
                logger.warning(message, redact(url), cause, wait)
            wait += self._random.uniform(0, min(wait / 10, 1))  # so that ranks don't come at once
            await asyncio.sleep(wait)
            waited += wait
        return waited

    def _patience(self, server: str, tries: int) -> float:
        # Grows slowly enough for about 20 stalls in a row to fit in the timeout.
        least = min(0.5, max(0.05, self._timeout / 120)) * 1.15 ** min(tries - 1, 30)
        return max(least, min(3 * self._latency.get(server, 0.0), self._timeout / 4))

    async def _back_off(self, tries: int, running: list[asyncio.Task[T]], most: float) -> float:
        pause = max(0.0, min(self._retries.pause(tries), most))
        if running:
            await asyncio.wait(running, timeout=pause)
        else:
            await asyncio.sleep(pause)
        return pause

    def _succeeded(self, server: str) -> None:
        self._answered.add(server)
        self._outages.pop(server, None)

    def _note_latency(self, server: str, latency: float) -> None:
        self._latency[server] = 0.9 * self._latency.get(server, latency) + 0.1 * latency
