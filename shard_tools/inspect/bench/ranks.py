"""The other ranks of a benchmark, met through the launcher's key-value store."""

import datetime
import json
import os
from typing import Any

import torch.distributed as dist

_PATIENCE = datetime.timedelta(minutes=10)


class BenchRanks:
    """Without a launcher, this rank is alone. No process group is made: gloo prints on stdout."""

    def __init__(self) -> None:
        self.rank, self.count, self._store = 0, 1, None
        self._reached: set[str] = set()
        launched = {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
        if launched and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            store, self.rank, self.count = next(dist.rendezvous("env://", timeout=_PATIENCE))
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            self._store = dist.PrefixStore(f"wdsloader-bench-{attempt}", store)

    def all_reached(self, stage: str) -> bool:
        """Say that this rank has reached a stage, and ask whether all have. Doesn't wait."""
        news = stage not in self._reached
        self._reached.add(stage)
        return self._store is None or self._store.add(stage, int(news)) >= self.count

    def gather(self, result: Any) -> list[Any]:
        """Every rank's result on rank 0, and nothing on the others."""
        if self._store is None:
            return [result]
        self._store.set(f"result-{self.rank}", json.dumps(result))
        if self.rank:
            return []
        return [json.loads(self._store.get(f"result-{rank}")) for rank in range(self.count)]
