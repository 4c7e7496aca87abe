"""Starts the demo's ranks, and sees that none outlives the command."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from shard_tools.workers.engine import end_with_parent

RANKS = 2


class RankProcesses:
    """The ranks import torch from the start, and train once `reports` is called."""

    def __init__(self, folder: Path, steps: int) -> None:
        self._folder, self._steps = folder, steps
        self._processes: dict[Any, Any] = {}  # by our end of each one's pipe

    def __enter__(self) -> "RankProcesses":
        context = multiprocessing.get_context("spawn")
        with contextlib.ExitStack() as stack:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="wdsloader-demo-"))
            stack.callback(self._kill)
            meeting = Path(scratch, "rendezvous").as_uri()
            for rank in range(RANKS):
                ours, theirs = context.Pipe()
                arguments = (theirs, rank, meeting, self._folder, self._steps)
                process = context.Process(target=_rank_main, args=arguments, name=f"rank {rank}")
                process.start()
                self._processes[ours] = process
                theirs.close()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _kill(self) -> None:
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.join()

    def reports(self) -> Iterator[dict[str, Any]]:
        """What rank 0 reports. Raises as soon as any rank fails."""
        running = dict(self._processes)
        for listener in running:
            with contextlib.suppress(ConnectionError):  # Its death is reported below.
                listener.send("start")
        while running:
            pipe: Any = wait(list(running))[0]
            process = running[pipe]
            try:
                report = pipe.recv()
            except (EOFError, ConnectionError):
                process.join()
                report = {"error": f"it ended with exit code {process.exitcode}"}
            if report is None:
                del running[pipe]
            elif "error" in report:
                raise ChildProcessError(f"{process.name} failed: {report['error']}")
            else:
                yield report


def _rank_main(pipe: Connection, rank: int, meeting: str, folder: Path, steps: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends us.
    end_with_parent()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Gloo greets on stdout.
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback
    try:
        from shard_tools.demo.training import run_rank

        pipe.recv()
        report = pipe.send if rank == 0 else lambda _: None
        run_rank(rank, RANKS, meeting, folder, steps, report)
        pipe.send(None)
    except Exception as error:
        with contextlib.suppress(ConnectionError):
            pipe.send({"error": f"{type(error).__name__}: {error}"})
    # Until the parent ends us: leaving now could make the other rank fail, or fail first.
    threading.Event().wait()
