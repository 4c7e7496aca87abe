"""Numbers the passes of a trainer that never sets the epoch."""

import os
from typing import Any

import torch
from torch.utils.data import get_worker_info

_SLOTS = 1024  # more than any DataLoader has workers


class PassCounter:
    """In shared memory, since workers are new for each pass and the parent doesn't see one begin.

    The workers of a pass divide the slots among them and each writes its own, so they need no lock
    and may differ in number between passes. A slot holds the number of its next pass, the base
    seed that a DataLoader iterator's workers share, and the pass which those workers began with.
    """

    def __init__(self) -> None:
        self._slots = torch.zeros(3, _SLOTS, dtype=torch.int64, device="cpu").share_memory_()
        self._worker_pid: int | None = None
        self.set_next(0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._slots.share_memory_()  # A deep copy has workers of its own.

    def begin(self) -> int:
        """The number of the pass that this process is starting."""
        upcoming, seeds, firsts = self._slots.numpy()
        worker = get_worker_info()
        own = slice(worker.id, None, worker.num_workers) if worker else slice(None)
        number = int(upcoming.max())
        if worker and self._worker_pid == os.getpid():  # persistent, so it has missed no pass
            number = int(upcoming[worker.id])
        elif worker:
            # Its own slot may lag: a short pass can end, and kill a worker, before that has begun.
            base_seed, self._worker_pid = worker.seed - worker.id, os.getpid()
            begun = firsts[(seeds == base_seed) & (firsts >= upcoming[worker.id])]
            number = int(begun.max()) if len(begun) else number
            firsts[own], seeds[own] = number, base_seed
        upcoming[own] = number + 1
        return number

    def set_next(self, number: int) -> None:
        upcoming, _, firsts = self._slots.numpy()
        upcoming[:], firsts[:] = number, -1
