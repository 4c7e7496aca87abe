"""A data set as the release that saved a state saw it, and where its rows are today."""

from collections.abc import Sequence

import numpy as np

from wdsloader.dataset.join import JoinedSets
from wdsloader.dataset.shards import Shards
from wdsloader.dataset.table import Table
from wdsloader.legacy.digests import release_digests
from wdsloader.storage import Storage


def open_as_released(storage: Storage, shards: Shards, version: Sequence[int]) -> Table:
    """`version` has a number for each folder and then for each joined set; 1 where it ends."""
    return JoinedSets(storage, shards, in_named_order=True).open(storage, version, checks=False)


def places_now(storage: Storage, old: Table, now: Table) -> np.ndarray:
    """For each place of `old`, the one in `now`, or -1. Format 2 kept its shards in no order."""
    numbers: dict[object, int] = {}
    for number, digest in enumerate(release_digests(storage, now)):
        if now.samples[number]:
            numbers[now.shards[number].record.path, digest] = numbers[digest] = number
    places = np.full(old.rows, -1)
    for number, digest in enumerate(release_digests(storage, old)):
        found = numbers.get((old.shards[number].record.path, digest), numbers.get(digest))
        if found is not None and now.samples[found] == old.samples[number]:
            places[old.places([number])] = now.places([found])
    return places
