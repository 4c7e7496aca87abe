"""Lays out the reads of a batch's members, and checks the bytes that have arrived."""

import functools
import itertools
import operator
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from wdsloader.fields.table import BatchTable
from wdsloader.media.formats import Span
from wdsloader.storage.merging import neighbours
from wdsloader.storage.reads import FileToRead, Reads, copy_into

HEADER_BYTES = 512  # of a member of a tar
GAP_BYTES = 16 * 2**10  # Reading past this much costs less than another call.
STALE, DAMAGED = "stale", "damaged"

_ROOM = -1  # as the number of a memory


class Destination(NamedTuple):
    """Where arrays' numbers go. The columns have an entry for each member that is read."""

    memory: memoryview
    starts: Sequence[int]  # in the member
    sizes: Sequence[int]
    at: Sequence[int]  # in `memory`


class Wanted(NamedTuple):
    """What a field needs of its members. A member's *place* is `row * slots + slot`."""

    whole: Sequence[int]  # places, in order
    into: Destination | None = None  # for the numbers of those, if they are arrays
    spans: Mapping[int, Sequence[Span]] = {}  # by place, the parts to read ahead of other members


def places_of(chosen: np.ndarray) -> list[int]:
    """From a bool for each row and slot."""
    return chosen.ravel().nonzero()[0].tolist()


class _Use(NamedTuple):
    """They sort into the order of reading."""

    row_and_tar: tuple[int, FileToRead]
    offset: int  # of its member, in the tar
    stop: int
    start: int  # of an array's numbers, in the member
    size: int  # of those. It is 0 if the member is wanted whole.
    at: int  # where they go, in `memory`
    memory: int
    number: int


_as_use = functools.partial(tuple.__new__, _Use)  # `_Use._make` would be a call in Python.
_SPAN = operator.itemgetter(0, 1, 2)


class ReadPlan:
    """A *use* is one field's need of one whole member. Uses are numbered field after field.

    A member is read once for all uses in its row, and with its neighbours. An array's numbers go to
    its `Destination`. All else goes to `room`, where a member without any lies whole.

    Attributes:
        read_of, body, length: For each use: its read, and where its member lies in `room`.
    """

    def __init__(
        self, table: BatchTable, wanted: Mapping[str, Wanted], buffer: Callable[[int], memoryview]
    ) -> None:
        self.length: list[int] = []
        self._offsets: list[int] = []
        self._checks: list[int] = []
        self._checksums: list[int] = []
        self._memories: list[memoryview] = []
        self._copies: dict[int, tuple[int, memoryview]] = {}  # by use: its start, and its place
        uses: list[_Use] = []
        for name, own in wanted.items():
            uses += self._uses_of(table.members[name], own)
        uses.sort()
        spans = list(map(_SPAN, uses))
        if any(map(operator.eq, spans, spans[1:])):
            uses = self._sharing_members(uses)
        self._lay_out(uses, neighbours(spans, GAP_BYTES), buffer)

    def _uses_of(self, members: np.ndarray, wanted: Wanted) -> Iterable[_Use]:
        numbers, chosen = itertools.count(len(self.length)), np.array(wanted.whole, np.intp)
        rows = map(operator.floordiv, wanted.whole, itertools.repeat(members.shape[1]))
        members = members.ravel()
        offsets, lengths = members["offset"][chosen].tolist(), members["length"][chosen].tolist()
        self._offsets += offsets
        self.length += lengths
        self._checks += members["check"][chosen].tolist()
        self._checksums += members["checksum"][chosen].tolist()
        arrays: Sequence[Iterable[int]] = [itertools.repeat(0)] * 4
        if wanted.into:
            memory, *columns = wanted.into
            arrays = *columns, itertools.repeat(len(self._memories))
            self._memories.append(memory)
        files = zip(rows, members["tar"][chosen].tolist(), strict=True)
        stops = map(operator.add, offsets, lengths)
        return map(_as_use, zip(files, offsets, stops, *arrays, numbers, strict=False))

    def _sharing_members(self, uses: list[_Use]) -> list[_Use]:
        """The uses of one member take turns: each but the last stops with its numbers.

        If they overlap, the member is read whole, and their numbers are copied out of it.
        """
        changed: list[_Use] = []
        for _, group in itertools.groupby(uses, _SPAN):
            own = list(group)
            is_wanted_whole = own[0].start == 0
            overlap = any(b.start < a.start + a.size for a, b in itertools.pairwise(own))
            if is_wanted_whole or overlap:
                for use in filter(operator.attrgetter("size"), own):
                    place = self._memories[use.memory][use.at : use.at + use.size]
                    self._copies[use.number] = use.start, place
                own = [use._replace(start=0, size=0) for use in own]
            changed += [use._replace(stop=use.offset + use.start + use.size) for use in own[:-1]]
            changed.append(own[-1])
        return changed

    def _lay_out(
        self, uses: list[_Use], runs: list[range], buffer: Callable[[int], memoryview]
    ) -> None:
        self.read_of, self.body = [0] * len(uses), [0] * len(uses)
        self._digests: list[xxhash.xxh3_64 | None] = [None] * len(uses)
        files, starts, stops, edges = [], [], [], [0]
        parts: list[Any] = []  # four entries for each: its memory, first, last and digest
        filled = 0  # of `room`
        for read, run in enumerate(runs):
            (_, file), offset = uses[run.start][:2]
            reached, member = max(offset - HEADER_BYTES, 0), None  # in the file
            files.append(file)
            starts.append(reached)
            for _, offset, stop, start, size, at, memory, use in uses[run.start : run.stop]:
                if offset != member:
                    digest = xxhash.xxh3_64() if self._checksums[use] else None
                    member, body = offset, filled + offset - reached
                    parts += _ROOM, filled, body, None
                    filled, reached = body, offset
                self.read_of[use], self.body[use], self._digests[use] = read, body, digest
                if size:
                    head = filled + offset + start - reached
                    parts += _ROOM, filled, head, digest, memory, at, at + size, digest
                    filled, reached = head, offset + start + size
                if reached < stop:
                    parts += _ROOM, filled, filled + stop - reached, digest
                    filled, reached = filled + stop - reached, stop
            stops.append(reached)
            edges.append(len(parts) // 4)
        self.room = buffer(filled)
        buffers = list(map([*self._memories, self.room].__getitem__, parts[::4]))
        firsts, lasts, digests = parts[1::4], parts[2::4], parts[3::4]
        self.reads = Reads(files, starts, stops, edges, buffers, firsts, lasts, digests)

    def finish(self, uses: Iterable[int]) -> dict[int, str]:
        """When their reads have arrived. Gives `STALE` or `DAMAGED` for each that is faulty.

        A member must match its checksum, or without one, have the header that was indexed.
        """
        faults, digests, checksums, copies = {}, self._digests, self._checksums, self._copies
        for use in uses:
            digest = digests[use]
            if not digest or digest.intdigest() != checksums[use]:
                if self._has_another_header(use):
                    faults[use] = STALE
                elif digest:
                    faults[use] = DAMAGED
            if use in copies:
                start, place = copies.pop(use)
                copy_into([place], self.room[self.body[use] + start :])
        return faults

    def _has_another_header(self, use: int) -> bool:
        if self._offsets[use] < HEADER_BYTES:  # It is a file of its own.
            return False
        header = self.room[self.body[use] - HEADER_BYTES : self.body[use]]
        return zlib.crc32(header) != self._checks[use]
