"""torchdata's StatefulDataLoader, which saves the iterator's state and each worker's."""

from collections.abc import Generator, Iterator, Mapping
from typing import Any

from wdsloader.runtime.cursor import Cursor, WorkerPosition
from wdsloader.runtime.workers import SavedWorker, Start


class ResumableIteration(Iterator[Any]):
    """One iteration in the trainer's process.

    After an epoch's last batch the loader is in the next epoch. With this object's state, an
    iteration that is resumed there is empty, and doesn't run through that next epoch.
    """

    def __init__(self, batches: Generator[Any, None, None], cursor: Cursor) -> None:
        self._batches, self._cursor, self._ended = batches, cursor, False

    def __next__(self) -> Any:
        epoch = self._cursor.position.epoch
        batch = next(self._batches)
        self._ended = self._cursor.position.epoch != epoch
        return batch

    def close(self) -> None:
        self._batches.close()

    def state_dict(self) -> dict[str, bool]:
        return {"ended": self._ended}

    def load_state_dict(self, state_dict: dict[str, bool]) -> None:
        self._ended = state_dict["ended"]
        if self._ended:
            self.close()
            self._cursor.book(None)  # This iteration stands for the finished epoch.


def worker_state(cursor: Cursor, own: WorkerPosition) -> dict[str, Any]:
    return {"state": cursor.planner.encode(own.position), "worker": [own.epoch, own.skip]}


def load_worker_state(cursor: Cursor, saved: Mapping[str, Any], worker: int) -> None:
    """The state is decoded when the iteration begins, once the workers know whose is the latest."""
    progress = cursor.planner.progress(saved["state"])
    epoch, skip = saved.get("worker", (progress[0], worker))[:2]
    cursor.saved_worker = SavedWorker(Start(epoch, saved["state"]), skip, progress)
