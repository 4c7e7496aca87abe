"""An event loop on a thread of our own, which ends with `close()`. fsspec's never ends."""

import asyncio
import selectors
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from wdsloader.basics.threads import Executor

T = TypeVar("T")

GRACE_SECONDS = 2.0


class Loop:
    """`clean_up` runs on the loop once all tasks have been cancelled."""

    def __init__(self, clean_up: Callable[[], Awaitable[None]]) -> None:
        # Not epoll: a forked child would share its registrations, and could undo ours.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        # Failures reach their callers. asyncio's own report of one would print signed URLs.
        self._loop.set_exception_handler(lambda loop, context: None)
        self._workers = Executor(16)
        self._loop.set_default_executor(self._workers)
        self.copiers = Executor(4)  # apart, since these wait for the loop, and it for the workers
        self._clean_up = clean_up
        self._unfinished: set[Future[Any]] = set()
        self._lock = threading.RLock()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="wdsloader-storage", daemon=True)
        self._thread.start()

    def submit(self, work: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> Future[T]:
        """Start `work(*args)`. After `close()` the future is a cancelled one."""
        future: Future[T] = Future()
        with self._lock:
            if self._closed:
                future.cancel()
                return future
            future = asyncio.run_coroutine_threadsafe(work(*args), self._loop)
            self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for future in self._unfinished.copy():
                future.cancel()
            self._loop.call_soon_threadsafe(self._loop.stop)
        if threading.current_thread() is not self._thread:  # the garbage collector may call us
            self._thread.join(4 * GRACE_SECONDS)

    def _run(self) -> None:
        try:
            self._loop.run_forever()
            self._loop.run_until_complete(self._finish())
        finally:
            self.copiers.shutdown()
            self._workers.shutdown()
            self._loop.close()

    async def _finish(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(GRACE_SECONDS):
                await _cancel_others()
                await self._clean_up()
                await _cancel_others()
                await self._loop.shutdown_asyncgens()


async def _cancel_others() -> None:
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=0.1)
    await asyncio.sleep(0)  # a transport closes its socket one turn later


async def gather(*work: Coroutine[Any, Any, T]) -> list[T]:
    """`asyncio.gather`, except that the first failure cancels the rest."""
    if len(work) == 1:
        return [await work[0]]
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
