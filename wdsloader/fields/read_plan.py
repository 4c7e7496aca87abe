"""Lays out the reads of a batch's members, and checks the bytes that have arrived."""

import itertools
import operator
import zlib
from collections import defaultdict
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


# A member in one row: that row with its tar, and where the member starts and stops there.
_Span = tuple[tuple[int, FileToRead], int, int]
# An array in a member: its start and size, its place in memory, that memory's number, and its use.
_Numbers = tuple[int, int, int, int, int]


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
        self._offsets, self.length, self._checks, self._checksums = (list[int]() for _ in range(4))
        self._memories: list[memoryview] = []
        self._copies: dict[int, _Numbers] = {}  # by use
        spans: list[_Span] = []  # by use
        arrays: dict[_Span, list[_Numbers]] = defaultdict(list)
        needed_whole: set[_Span] = set()
        for name, (places, into, _) in wanted.items():
            own = self._add_uses(table.members[name], places)
            if into:
                memory, uses = itertools.repeat(len(self._memories)), itertools.count(len(spans))
                for span, numbers in zip(own, zip(*into[1:], memory, uses), strict=True):  # noqa: B905
                    arrays[span].append(numbers)
                self._memories.append(into.memory)
            else:
                needed_whole.update(own)
            spans += own
        if len(spans) > len(checksums := dict(zip(spans, self._checksums, strict=True))):
            self._copy_what_is_shared(arrays, needed_whole)
        found = self._lay_out(checksums, arrays, buffer)
        self.read_of, self.body, self._digests = zip(*map(found.__getitem__, spans), strict=True)

    def _add_uses(self, members: np.ndarray, places: Sequence[int]) -> list[_Span]:
        chosen = np.array(places, np.intp)
        offsets, lengths = members["offset"].take(chosen), members["length"].take(chosen)
        self._offsets += (starts := offsets.tolist())
        self.length += lengths.tolist()
        self._checks += members["check"].take(chosen).tolist()
        self._checksums += members["checksum"].take(chosen).tolist()
        rows = map(operator.floordiv, places, itertools.repeat(members.shape[1]))
        files = zip(rows, members["tar"].take(chosen).tolist(), strict=True)
        return list(zip(files, starts, (offsets + lengths).tolist(), strict=True))

    def _copy_what_is_shared(
        self, arrays: dict[_Span, list[_Numbers]], needed_whole: set[_Span]
    ) -> None:
        """Numbers that another use needs too are read with their member, and then copied."""
        for span, own in arrays.items():
            own.sort()
            if span in needed_whole or len(set(map(operator.itemgetter(0), own))) < len(own):
                self._copies |= {numbers[-1]: numbers for numbers in own}
                own.clear()

    def _lay_out(
        self,
        checksums: Mapping[_Span, int],
        arrays: Mapping[_Span, list[_Numbers]],
        buffer: Callable[[int], memoryview],
    ) -> dict[_Span, tuple[int, int, Any]]:
        """Sets `reads` and `room`. Gives each member's read, place in `room`, and digest."""
        spans, found = sorted(checksums), {}
        files, starts, stops, edges = [], [], [], [0]
        parts: list[Any] = []  # four entries for each: its memory, first, last and digest
        filled = 0  # of `room`
        for read, run in enumerate(neighbours(spans, GAP_BYTES)):
            (_, file), offset, _ = spans[run.start]
            reached = max(offset - HEADER_BYTES, 0)  # in the file
            files.append(file)
            starts.append(reached)
            for span in spans[run.start : run.stop]:
                _, offset, stop = span
                digest = xxhash.xxh3_64() if checksums[span] else None
                body = filled + offset - reached
                found[span] = read, body, digest
                parts += _ROOM, filled, body, None
                filled, reached = body, offset
                for start, size, at, memory, _ in arrays.get(span, ()):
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
        self.reads = Reads(
            files, starts, stops, edges, buffers, parts[1::4], parts[2::4], parts[3::4]
        )
        return found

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
                start, size, at, memory, _ = copies.pop(use)
                place = self._memories[memory][at : at + size]
                copy_into([place], self.room[self.body[use] + start :])
        return faults

    def _has_another_header(self, use: int) -> bool:
        if self._offsets[use] < HEADER_BYTES:  # It is a file of its own.
            return False
        header = self.room[self.body[use] - HEADER_BYTES : self.body[use]]
        return zlib.crc32(header) != self._checks[use]
