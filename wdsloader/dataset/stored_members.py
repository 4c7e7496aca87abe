"""The stored files of chosen samples, for the tools that compare or copy them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.snapshot import Tar
from wdsloader.dataset.table import Table
from wdsloader.media.members import Member
from wdsloader.storage import ByteRange, Storage

_READ_TOGETHER = 2**26  # bytes


class StoredMember(NamedTuple):
    tar: Tar
    member: Member


Members = Mapping[str, StoredMember]  # of one sample, by suffix


def members_in(tar: Tar, index: ShardIndex, row: int) -> dict[str, StoredMember]:
    return {member.suffix: StoredMember(tar, member) for member in index.members(row)}


def members_of(storage: Storage, table: Table, places: np.ndarray) -> list[dict[str, StoredMember]]:
    """With those of the joined sets, which hide members of the same name."""
    found: list[dict[str, StoredMember]] = [{} for _ in places]
    for own, own_places in ((table, places), *((j.table, j.places[places]) for j in table.joins)):
        there = np.flatnonzero(own_places >= 0)
        for positions, tar, index, rows in own.indexed(storage, own_places[there].astype(int)):
            for position, row in zip(there[positions].tolist(), rows.tolist(), strict=True):
                found[position] |= members_in(tar, index, row)
    return found


def read_files(storage: Storage, samples: Iterable[Members]) -> Iterator[dict[str, bytes]]:
    """The bytes of each sample's files. The arrays inside a file are not listed by themselves."""
    group: list[Members] = []
    size = 0
    for members in samples:
        group.append({suffix: one for suffix, one in members.items() if ":" not in suffix})
        size += sum(one.member.length for one in group[-1].values())
        if size >= _READ_TOGETHER:
            yield from _read_together(storage, group)
            group, size = [], 0
    yield from _read_together(storage, group)


def _read_together(storage: Storage, group: list[Members]) -> Iterator[dict[str, bytes]]:
    ranges = [
        ByteRange(tar.file, member.offset, member.length, tar.size, tar.packed)
        for members in group
        for tar, member in members.values()
    ]
    reads = iter(storage.fetch(ranges))
    for members in group:
        yield {suffix: bytes(next(reads).result()) for suffix in members}
