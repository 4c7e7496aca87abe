"""Which planned batches a process makes, and how far it reads ahead."""

import itertools
from collections.abc import Iterable, Iterator

from wdsloader.plan.position import PlannedBatch

# A batch of the next epoch may never be asked for, which a shorter run would feel.
_SHORTEST_RUN_TO_READ_ON = 12


def to_epoch_end(batches: Iterable[PlannedBatch]) -> Iterator[PlannedBatch]:
    for batch in batches:
        yield batch
        if batch.ends_epoch:
            return


def workers_share(
    batches: Iterable[PlannedBatch], skip: int, workers: int
) -> Iterator[PlannedBatch]:
    return itertools.islice(to_epoch_end(batches), skip, None, workers)


def gated(batches: Iterable[PlannedBatch], epoch: int) -> Iterator[tuple[PlannedBatch, int]]:
    """Each batch, with the epoch that the trainer must have reached before the next is begun."""
    for count, batch in enumerate(batches, 1):
        # One batch past an epoch's end is enough to bridge it.
        waits = batch.ends_epoch and count < _SHORTEST_RUN_TO_READ_ON
        yield batch, batch.after.epoch if waits else epoch
        epoch = batch.after.epoch
