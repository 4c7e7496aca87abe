"""Lays out the reads of a batch's members as columns, and checks the bytes as they arrive."""

import itertools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from wdsloader.fields.table import BatchTable
from wdsloader.storage.filling import FileToRead, Reads, copy_into

HEADER_BYTES = 512  # of a member of a tar
GAP_BYTES = 16 * 2**10  # Reading past this much costs less than another call.
STALE, DAMAGED = "stale", "damaged"

_NO_MEMORY = memoryview(bytearray())


class Destination(NamedTuple):
    """Where arrays' numbers go. The columns have an entry for each member that is read."""

    memory: memoryview
    starts: Sequence[int]  # in the member
    sizes: Sequence[int]
    at: Sequence[int]  # in `memory`


class ReadPlan:
    """A *use* is one field's need of one whole member. Uses are numbered in the order of reading.

    A member is read once for all uses in its row, and with its neighbours. Each use has three
    parts: what lies before its numbers, those, and for a member's last use what follows. Only the
    numbers go to a `Destination`. All else goes to `room`, where a member without any lies whole.

    Attributes:
        use_of: For each of the places, field after field, its use.
        read_of, body, length: For each use: its read, and where its member lies in `room`.
        faults: By use, `STALE` or `DAMAGED`, once its read has arrived.
    """

    def __init__(
        self,
        table: BatchTable,
        places: Mapping[str, np.ndarray],
        destinations: Mapping[str, Destination],
        buffer: Callable[[int], memoryview],
    ) -> None:
        """`places` are those of the members to read, by field. There is at least one."""
        uses, tars, memories = _uses(table, places, destinations)
        order = np.lexsort(uses[3::-1])
        uses, order_list = uses[:, order], order.tolist()
        _, _, offset, start, size, at, length, check, checksum = uses
        memories = list(map(memories.__getitem__, order_list))
        # Whether a use is the first of its row's part of a tar, and of its member. One more entry
        # closes the last use.
        is_new = np.ones((3, len(order) + 1), bool)
        np.not_equal(uses[:3, 1:], uses[:3, :-1], out=is_new[:, 1:-1])
        opens_tar = is_new[0] | is_new[1]
        opens_member = opens_tar | is_new[2]
        self._opens_member = opens_member.tolist()
        self._copies: dict[int, tuple[memoryview, int]] = {}  # by use: its memory, and its start
        if False in self._opens_member:
            self._copy_what_is_shared(start, size, at, memories)

        # Where each use begins and ends in its file. It follows on the last, if that is near.
        numbers = offset + start
        end = np.where(opens_member[1:], offset + length, numbers + size)
        header = np.maximum(offset - HEADER_BYTES, 0)
        opens_read = opens_tar
        opens_read[1:-1] |= header[1:] - end[:-1] > GAP_BYTES
        begin = header.copy()
        np.copyto(begin[1:], end[:-1], where=~opens_read[1:-1])

        bounds = np.empty((2, len(order), 3), np.int64)  # of the parts: their firsts, and lasts
        firsts, lasts = bounds.transpose(0, 2, 1)
        lasts[2] = (end - begin - size).cumsum()
        lasts[0] = firsts[2] = lasts[2] - (end - numbers - size)
        firsts[0] = lasts[0] - (numbers - begin)
        firsts[1], lasts[1] = at, at + size
        self.room = buffer(lasts.item(2, -1))
        buffers = [self.room] * (3 * len(order))
        buffers[1::3] = memories
        edges = opens_read.nonzero()[0]
        files = list(map(tars.__getitem__, order[edges[:-1]].tolist()))
        spans = begin[edges[:-1]].tolist(), end[edges[1:] - 1].tolist()
        self.reads = Reads(
            files, *spans, (3 * edges).tolist(), buffers, *bounds.reshape(2, -1).tolist()
        )

        self.use_of: list[int] = order.argsort().tolist()
        self.read_of: list[int] = (opens_read[:-1].cumsum() - 1).tolist()
        self.body: list[int] = (firsts[0] + offset - begin).tolist()
        self.length: list[int] = length.tolist()
        self.faults: dict[int, str] = {}
        self._header_sizes, self._checks = (offset - header).tolist(), check.tolist()
        self._checksums = checksum.view(np.uint64).tolist()

    def _copy_what_is_shared(
        self, start: np.ndarray, size: np.ndarray, at: np.ndarray, memories: list[memoryview]
    ) -> None:
        """Numbers that another use needs too are read with their member, and then copied."""
        edges = [use for use, opens in enumerate(self._opens_member) if opens]
        for first, last in itertools.pairwise(edges):
            starts = start[first:last].tolist()
            if last - first == 1 or (starts[0] > 0 and len(set(starts)) == len(starts)):
                continue
            for use in range(first, last):
                if size[use]:
                    memory = memories[use][at[use] : at[use] + size[use]]
                    self._copies[use] = memory, starts[use - first]
            start[first:last] = size[first:last] = 0

    def check(self, read: int, parts: list[memoryview]) -> None:
        """A member must match its checksum, or without one, have the header that was indexed."""
        edges, opens_member = self.reads.edges, self._opens_member
        first_part = edges[read]
        for use in range(first_part // 3, edges[read + 1] // 3):
            if opens_member[use]:
                first, part = use, 3 * use - first_part
                head = self.room[self.body[use] : self.reads.lasts[3 * use]]
            if not opens_member[use + 1]:
                continue
            if checksum := self._checksums[use]:
                digest = xxhash.xxh3_64(head)
                for piece in filter(None, parts[part + 1 : 3 * use + 3 - first_part]):
                    digest.update(piece)
            if not checksum or digest.intdigest() != checksum:
                self._look_at_header(range(first, use + 1))
            for sharer in range(first, use + 1) if self._copies else ():
                if sharer in self._copies:
                    memory, start = self._copies[sharer]
                    copy_into([memory], self.room[self.body[first] + start :])

    def _look_at_header(self, uses: range) -> None:
        """Of a member that has no checksum, or doesn't match it."""
        first, body = uses.start, self.body[uses.start]
        header = self.room[body - self._header_sizes[first] : body]
        if header and zlib.crc32(header) != self._checks[first]:
            self.faults |= dict.fromkeys(uses, STALE)
        elif self._checksums[first]:
            self.faults |= dict.fromkeys(uses, DAMAGED)


def _uses(
    table: BatchTable, places: Mapping[str, np.ndarray], destinations: Mapping[str, Destination]
) -> tuple[np.ndarray, list[FileToRead], list[memoryview]]:
    """Nine columns, of which the first four give the order; each use's tar; and its memory."""
    uses = np.zeros((9, sum(map(len, places.values()))), np.int64)
    tars: list[FileToRead] = []
    memories: list[memoryview] = []
    for name, own in places.items():
        members, columns = table.members[name], uses[:, len(tars) : len(tars) + len(own)]
        columns[0] = own // members.shape[1]
        for column, source in ((2, "offset"), (6, "length"), (7, "check"), (8, "checksum")):
            columns[column] = members[source].take(own)
        memory = _NO_MEMORY
        if name in destinations:
            memory, *columns[3:6] = destinations[name]
        tars += members["tar"].take(own).tolist()
        memories += [memory] * len(own)
    uses[1] = list(map(id, tars))
    return uses, tars, memories
