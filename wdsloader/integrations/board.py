"""Notes that a job's processes leave each other in torch's key-value store. None waits."""

import os
import uuid
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from wdsloader.integrations.launchers import is_distributed

_CONNECT_TIMEOUT = timedelta(seconds=10)
_ATTEMPT = "wdsloader/attempt"


def has_store() -> bool:
    """Whether this process can reach the store of the process group, or of torchrun's agent."""
    has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and dist.is_available()
    return (is_distributed() or has_agent) and get_worker_info() is None


class Board:
    """The notes of the current attempt. Its methods raise RuntimeError if the store fails.

    torchrun's store outlives restarts, and each node counts restarts for itself. So the processes
    number the attempts: one that finds its rank taken by an earlier process begins the next.
    """

    def __init__(self) -> None:
        if is_distributed():
            self.process, self.processes = dist.get_rank(), dist.get_world_size()
        else:
            self.process = int(os.environ.get("RANK", 0))
            self.processes = int(os.environ.get("WORLD_SIZE", 1))
        self._identity = is_distributed(), self._join()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Board) and other._identity == self._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def _join(self) -> int:
        store, token = _store(is_distributed()), _token(os.getpid())
        attempt = store.add(_ATTEMPT, 0)
        is_over = self._may_have_missed(store, attempt)
        while True:
            place = f"wdsloader/{attempt}/process {self.process}"
            if not is_over and store.compare_set(place, "", token).decode() == token:
                store.compare_set(f"wdsloader/{attempt}/restarts", "", str(_restarts()))
                return attempt
            attempt = int(store.compare_set(_ATTEMPT, str(attempt), str(attempt + 1)))
            is_over = False

    def _may_have_missed(self, store: Any, attempt: int) -> bool:
        """A rank that died before it made a loader has left its place free in the last attempt."""
        own, restarts = f"wdsloader/restarts/{self.process}", _restarts()
        last_seen_after = int(store.compare_set(own, "", "-1"))
        store.set(own, str(restarts))
        begun_after = int(store.compare_set(f"wdsloader/{attempt}/restarts", "", str(restarts)))
        return restarts > last_seen_after + 1 and restarts > begun_after

    def _at(self, name: str) -> tuple[Any, str]:
        of_group, attempt = self._identity
        return _store(of_group), f"wdsloader/{attempt}/{name}"

    def count(self, name: str) -> int:
        """How often this process has counted this name, with this time."""
        store, key = self._at(f"{name}/count of {self.process}")
        return store.add(key, 1)

    def first(self, name: str, text: str) -> str:
        """The text that the first process left under this name, which may be this one's."""
        store, key = self._at(name)
        return store.compare_set(key, "", text).decode()

    def add_line(self, name: str, line: str) -> None:
        store, key = self._at(name)
        store.append(key, f"\n{line}")

    def lines(self, name: str) -> list[str]:
        return list(filter(None, self.first(name, "\n").split("\n")))


def _restarts() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def _store(of_group: bool) -> Any:
    """Looked up for each use: a reference would keep a destroyed group's server alive."""
    if not of_group:
        return _agents_store(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), os.getpid())
    if not is_distributed():
        raise RuntimeError("the process group has ended")
    return dist.distributed_c10d._get_default_store()


@cache
def _agents_store(host: str, port: int, pid: int) -> Any:
    return dist.TCPStore(host, port, is_master=False, timeout=_CONNECT_TIMEOUT)


@cache
def _token(pid: int) -> str:
    return uuid.uuid4().hex
