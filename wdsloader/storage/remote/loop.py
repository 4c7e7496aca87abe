"""An event loop on a thread of our own, which ends with `close()`. fsspec's never ends."""

import asyncio
import queue
import selectors
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

GRACE_SECONDS = 2.0


class Workers(ThreadPoolExecutor):
    """Daemon threads for calls that block. The base class's would hold up the interpreter's exit.

    asyncio takes only a `ThreadPoolExecutor` for its name look-ups, hence the base class.
    """

    def __init__(self, most: int) -> None:
        super().__init__(most)
        self._most = most
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._free = threading.Semaphore(0)
        self._started: list[threading.Thread] = []
        self._stopped = False

    def submit(self, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Only the loop's thread calls this."""
        future: Future[T] = Future()
        self._jobs.put((future, partial(call, *args, **kwargs)))
        if not self._free.acquire(blocking=False) and len(self._started) < self._most:
            self._started.append(threading.Thread(target=self._work, name="wdsloader-blocking"))
            self._started[-1].daemon = True
            self._started[-1].start()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._stopped = True
        for _ in self._started:
            self._jobs.put(None)
        deadline = time.monotonic() + GRACE_SECONDS * wait
        for thread in self._started:
            thread.join(max(0, deadline - time.monotonic()))

    def _work(self) -> None:
        while (job := self._jobs.get()) and not self._stopped:
            _settle(*job)
            del job
            self._free.release()


def _settle(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)


class Loop:
    """`clean_up` runs on the loop once all tasks have been cancelled."""

    def __init__(self, clean_up: Callable[[], Awaitable[None]]) -> None:
        # Not epoll: a forked child would share its registrations, and could undo ours.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        # Failures reach their callers. asyncio's own report of one would print signed URLs.
        self._loop.set_exception_handler(lambda loop, context: None)
        self._workers = Workers(16)
        self._loop.set_default_executor(self._workers)
        self.copiers = Workers(4)  # apart, since these wait for the loop, and it for the workers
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
