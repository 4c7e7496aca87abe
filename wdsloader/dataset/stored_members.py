"""The stored files of chosen samples, for the tools that compare or copy them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import xxhash

from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.format.keys import is_whole_file
from wdsloader.dataset.snapshot import Tar
from wdsloader.dataset.table import Table
from wdsloader.fields.field import Field
from wdsloader.fields.member_matching import find_members
from wdsloader.media.members import Member
from wdsloader.storage import Storage

LISTED_TOGETHER = 2**15  # samples whose members are held at a time
_READ_TOGETHER = 2**26  # bytes


class StoredMember(NamedTuple):
    tar: Tar
    member: Member


Members = Mapping[str, StoredMember]  # of one sample, by suffix


def members_in(tar: Tar, index: ShardIndex, row: int) -> dict[str, StoredMember]:
    return {member.suffix: StoredMember(tar, member) for member in index.members(row)}


def first_member(index: ShardIndex, row: int, field: Field) -> Member | None:
    """The one that a field reads of a sample, or the first of a pattern's."""
    found = find_members(field, index.layouts[index.layout_ids[row]])
    return index.members(row)[found[0]] if found else None


def members_of(storage: Storage, table: Table, places: np.ndarray) -> list[dict[str, StoredMember]]:
    """With those of the joined sets, which hide members of the same name."""
    found: list[dict[str, StoredMember]] = [{} for _ in places]
    joined = [(join.table, join.places[places]) for join in table.joins]
    for own, own_places in [(table, places), *joined]:
        there = np.flatnonzero(own_places >= 0)
        for positions, tar, index, rows in own.indexed(storage, own_places[there].astype(int)):
            for position, row in zip(there[positions].tolist(), rows.tolist(), strict=True):
                found[position] |= members_in(tar, index, row)
    return found


def read_samples(
    storage: Storage, table: Table, places: np.ndarray
) -> Iterator[tuple[Members, dict[str, bytes]]]:
    """The members of each, and the bytes of its files. Any number of samples may be asked for."""
    for start in range(0, len(places), LISTED_TOGETHER):
        samples = members_of(storage, table, places[start : start + LISTED_TOGETHER])
        yield from zip(samples, read_files(storage, samples), strict=True)


def with_checksums(members: Members, files: Mapping[str, bytes]) -> list[Member]:
    """The member of each file, with the checksum of those bytes."""
    return [
        members[suffix].member._replace(checksum=xxhash.xxh3_64_intdigest(data))
        for suffix, data in files.items()
    ]


def read_files(storage: Storage, samples: Iterable[Members]) -> Iterator[dict[str, bytes]]:
    """The bytes of each sample's files. The arrays inside a file are not listed by themselves."""
    group: list[Members] = []
    size = 0
    for members in samples:
        group.append({suffix: one for suffix, one in members.items() if is_whole_file(suffix)})
        size += sum(one.member.length for one in group[-1].values())
        if size >= _READ_TOGETHER:
            yield from _read_together(storage, group)
            group, size = [], 0
    yield from _read_together(storage, group)


def _read_together(storage: Storage, group: list[Members]) -> Iterator[dict[str, bytes]]:
    ranges = [tar.range_of(member) for members in group for tar, member in members.values()]
    reads = iter(storage.fetch(ranges))
    for members in group:
        yield {suffix: bytes(next(reads).result()) for suffix in members}
