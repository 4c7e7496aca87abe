"""The threads: one plans and asks for bytes, the others decode, within a budget of memory.

Handing a batch to another thread moves Python's data to another core, which costs more than light
work does. So the planning thread also reads what is in the page cache, and finishes light batches.
"""

import atexit
import collections
import functools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import threadpoolctl
import torch

from wdsloader.basics import stopwatch
from wdsloader.basics.threads import CLOSE_SECONDS
from wdsloader.runtime.batch_job import BatchJob
from wdsloader.runtime.buffers import BufferPool
from wdsloader.runtime.forking import between_forks

_ROWS_READ_AHEAD = 128  # and enough planned batches to hide the planning of the next round
_BATCHES_READ_AHEAD = 12
_REFILL = 4  # batches
_READ_SHARE = 8  # stored bytes in flight take up to this fraction of the budget
_PAUSE_SECONDS = 2.0
_OVERDUE_SECONDS = 0.1  # for the planning thread's own reads
_STOP_SECONDS = 30.0  # only a read stuck in the kernel takes this long, and its thread is a daemon
_CLOSED = "the loader was closed while a batch was awaited"

_running: "weakref.WeakSet[Pipeline]" = weakref.WeakSet()


class Pipeline:
    """Runs jobs, and hands them over in order. Threads run from `take` until `pause` or `close`.

    `interrupt` must wake every thread that waits for bytes. Jobs that wait for their turn hold
    about `most_blocks` of the pool's at most.
    """

    def __init__(
        self,
        jobs: Iterator[BatchJob],
        pool: BufferPool,
        *,
        threads: int,
        budget: int,
        depth: int,
        most_blocks: float,
        interrupt: Callable[[], None],
    ) -> None:
        self._jobs, self._pool, self._interrupt = jobs, pool, interrupt
        self._thread_count, self._budget, self._depth = threads, budget, depth
        self._most_blocks = most_blocks
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        # One for each thread that waits, since waking the other too would cost it the GIL.
        self._wake_planner = threading.Condition(self._lock)
        self._wake_trainer = threading.Condition(self._lock)
        self._in_hand: BatchJob | None = None  # while the planning thread reads for it
        self._reading: collections.deque[BatchJob] = collections.deque()
        self._decoding: collections.deque[BatchJob] = collections.deque()
        self._handed: collections.deque[BatchJob] = collections.deque(maxlen=2)
        self._end: BaseException | None = None
        self._wanted_epoch = self._gate = -1
        self._refill_at = 0
        self._backlog = False  # some task still waits for a thread
        self._is_closed = self._planner_reads = False
        self._threads: list[threading.Thread] = []
        self._stopping = threading.Event()
        self._pid = os.getpid()
        pool.on_release = functools.partial(self._tasks.put, None)

    def take(self, epoch: int) -> BatchJob | None:
        """Wait for the next finished job. None if there are no more."""
        with self._lock:
            if self._is_closed:  # by another thread. Nothing would end threads that began now.
                raise RuntimeError(_CLOSED)
            if epoch != self._wanted_epoch:
                self._wanted_epoch = epoch
                self._wake_planner.notify()
            if not self._threads:
                self._start_threads()
            while not (self._decoding or (self._end and not self._reading)):
                if not self._wake_trainer.wait(_OVERDUE_SECONDS):
                    self._hand_on()  # The mount may hang, which a decode thread can wait out.
            if not self._decoding:
                if isinstance(self._end, StopIteration):
                    return None
                raise self._end or RuntimeError
            job = self._decoding[0]
        while not job.wait(0.5):
            if self._stopping.is_set():
                raise RuntimeError(_CLOSED)
        with self._lock:
            self._handed.append(self._decoding.popleft())
            if self._reading:
                self._tasks.put(None)
        return job

    def _start_threads(self) -> None:
        self._stopping = threading.Event()
        _running.add(self)
        _openmp()  # It walks the loaded libraries, which threads must not do at once.
        for number, target in enumerate([self._plan, *[self._work] * self._thread_count]):
            name = f"wdsloader-decode-{number}" if number else "wdsloader-plan"
            thread = threading.Thread(target=target, args=(self._stopping,), name=name, daemon=True)
            thread.start()
            self._threads.append(thread)
        self._tasks.put(None)

    def _plan(self, stopping: threading.Event) -> None:
        between_forks(_stay_out_of_openmp)
        while not self._end:
            with self._lock:
                if not self._may_plan():
                    # Several batches are then planned in a row, while that code is in the cache.
                    self._refill_at = len(self._reading) - min(_REFILL, len(self._reading) // 3)
                    self._wake_planner.wait_for(lambda: stopping.is_set() or self._should_refill())
            if stopping.is_set():
                return
            try:
                job = between_forks(self._jobs.__next__)
            except BaseException as error:  # raised in the trainer when its turn comes
                with self._lock:
                    self._end = error
                    self._wake_trainer.notify_all()
                return
            stopwatch.lap("python")
            self._take_in_hand(job)
            del job  # It holds a batch's memory.

    def _take_in_hand(self, job: BatchJob) -> None:
        self._gate, self._in_hand = job.request.gate, job
        self._planner_reads = True
        is_light = job.read_cached()
        self._planner_reads = False
        with self._lock:
            # The trainer hands on a job that is overdue.
            is_next = self._in_hand is job and not self._reading
            if not (is_light and is_next and self._has_room(job)):
                self._hand_on()
                return
            self._in_hand, tasks = None, self._begin(job)
        for task in tasks:
            between_forks(task)
        with self._lock:
            self._wake_trainer.notify_all()

    def _hand_on(self) -> None:
        """Leave the job in hand to the decode threads."""
        if self._in_hand:
            self._reading.append(self._in_hand)
            self._in_hand = None
            if len(self._reading) == 1:
                self._tasks.put(None)

    def _should_refill(self) -> bool:
        return len(self._reading) <= self._refill_at and self._may_plan()

    def _may_plan(self) -> bool:
        if self._gate > self._wanted_epoch:
            return False
        rows = held = blocks = 0
        for job in self._reading:
            rows += job.row_count
            held += job.held_bytes
            blocks += job.early_blocks
        wants_more = rows < _ROWS_READ_AHEAD or len(self._reading) < _BATCHES_READ_AHEAD
        return wants_more and held <= self._budget // _READ_SHARE and blocks <= self._most_blocks

    def _work(self, stopping: threading.Event) -> None:
        between_forks(_stay_out_of_openmp)
        while not stopping.is_set():
            between_forks(self._tasks.get() or self._start_job)  # None: something has changed.

    def _start_job(self, caught_up: bool = False) -> None:
        """Only when a thread would idle. A batch then takes its buffers as late as it can, when the
        trainer has let go of an earlier one's, and fewer are ever faulted in."""
        with self._lock:
            self._backlog &= not caught_up
            if self._backlog or self._stopping.is_set():
                return
            if not (self._reading and self._has_room(self._reading[0])):
                return
            for task in self._begin(self._reading.popleft()):
                self._tasks.put(task)
            self._backlog = True
            self._tasks.put(functools.partial(self._start_job, caught_up=True))
            self._wake_trainer.notify_all()
            if len(self._reading) <= self._refill_at:
                self._wake_planner.notify()

    def _begin(self, job: BatchJob) -> list[Callable[[], None]]:
        self._decoding.append(job)
        try:
            return job.start(*self._spread(job))
        except BaseException as error:
            job.fail(error)
            return []

    def _spread(self, job: BatchJob) -> tuple[int, int]:
        """Threads for each clip, if the budget lets in too few; and tasks for each thread."""
        batches = max(1, self._budget // max(1, job.cost) - 1)
        clip_threads = -(-self._thread_count // (job.task_count * batches))
        return clip_threads, max(1, job.task_count * min(batches, 2) // (2 * self._thread_count))

    def _has_room(self, job: BatchJob) -> bool:
        """The trainer's last two batches count until it drops them. Older ones are its own."""
        if not self._decoding:
            return True
        if len(self._decoding) >= self._depth + 2 * self._thread_count // job.task_count:
            return False
        self._pool.is_awaited = True  # before we count, since a block may come back meanwhile
        held = sum([other.leases.held() for other in self._handed])
        ahead = sum([other.cost + other.bytes_read for other in self._decoding])
        has_room = held + ahead + job.cost <= self._budget
        self._pool.is_awaited = not has_room
        return has_room

    def pause(self) -> bool:
        """End the threads and keep the work done so far. False if they took too long to end."""
        return self._stop_threads(_PAUSE_SECONDS)

    def close(self) -> None:
        if self._pid != os.getpid():  # A forked child has the object, but none of its threads.
            return
        with self._lock:
            self._is_closed = True
        self._stop_threads(0)
        began = time.monotonic()
        self._interrupt()
        # Again and again, since a thread on its way out may have begun another read.
        while self._threads and (waited := time.monotonic() - began) < _STOP_SECONDS:
            if waited > CLOSE_SECONDS and self._planner_reads and len(self._threads) == 1:
                break  # It is stuck in a mount, and is left behind like any thread that reads.
            self._stop_threads(0.1)
            self._interrupt()
        with self._lock:
            self._end = RuntimeError(_CLOSED)
            self._in_hand = None
            self._reading.clear()
            self._decoding.clear()
            self._wake_trainer.notify_all()
        self._tasks, self._pool.on_release = queue.SimpleQueue(), lambda: None
        _running.discard(self)

    def _stop_threads(self, seconds: float) -> bool:
        with self._lock:
            self._stopping.set()
            self._wake_planner.notify_all()
        # The garbage collector may close an abandoned iterator on one of these very threads.
        others = [thread for thread in self._threads if thread is not threading.current_thread()]
        for _ in self._threads:
            self._tasks.put(None)
        deadline = time.monotonic() + seconds
        for thread in others:
            thread.join(max(0.0, deadline - time.monotonic()))
        self._threads = [thread for thread in others if thread.is_alive()]
        return not self._threads


@functools.cache
def _openmp() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="openmp")


def _stay_out_of_openmp() -> None:
    """Or torch would start a team of all the cores on each decode thread. This is per thread."""
    torch.get_num_threads()  # On a thread's first call, torch applies its own setting.
    _openmp().limit(limits=1)


@atexit.register
def _close_all() -> None:
    """A daemon thread that is killed inside native code can crash the interpreter's exit."""
    for pipeline in list(_running):
        pipeline.close()
