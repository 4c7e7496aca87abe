"""Reads the members of a batch's table, and checks that they are what the index says."""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from wdsloader.errors import SampleFault
from wdsloader.fields.table import BatchTable
from wdsloader.media.formats import Span
from wdsloader.storage import FileChanged, redact
from wdsloader.storage.filling import Arrived, Piece, StoredFile, copy_into
from wdsloader.storage.merging import neighbours

_HEADER_BYTES = 512  # of a member of a tar
_SPAN_GAP_BYTES = 16 * 2**10
_STALE, _DAMAGED = "stale", "damaged"


class Wanted(NamedTuple):
    """What a field needs of its members. A member's *place* is `row * slots + slot`.

    Those in `into` have their numbers read straight into that memory. Of those in `spans`, only
    these parts are read ahead. All others are read whole, into memory of the batch's own.
    """

    are_read: np.ndarray  # bool (rows, slots)
    into: Mapping[int, memoryview] = {}
    spans: Mapping[int, Sequence[Span]] = {}


class Waiting(Protocol):
    size: int

    def wait(self, pieces: Iterable[int]) -> None: ...


class MemberSource(Protocol):
    """Where members lie: a `Storage`, or the memory of a stream's samples."""

    def buffer(self, size: int) -> memoryview: ...

    def fill(self, pieces: Sequence[Piece], arrived: Arrived) -> Waiting: ...


# A field's use of a member: its name and place, where the numbers start, `into` and `spans`.
_Use = tuple[str, int, int, memoryview | None, Sequence[Span] | None]
# For a piece: the member's header and its CRC; the parts of the whole member and their checksum;
# and the numbers that must still be copied, each with its memory.
_Check = tuple[memoryview, int, Sequence[memoryview], int, Sequence[tuple[memoryview, memoryview]]]


class MemberBytes:
    """The bytes that a batch's fields want, on their way. Any thread may ask for them.

    A member that several fields want is read once. One that is read whole is compared with its
    checksum, and gives `SampleFault` if it differs. If its header is not the indexed one either,
    or is all that can be checked, the tar has changed, which gives `FileChanged`.
    """

    def __init__(
        self, source: MemberSource, table: BatchTable, wanted: Mapping[str, Wanted]
    ) -> None:
        self._source, self._table = source, table
        self._slots = {name: own.are_read.shape[1] for name, own in wanted.items()}
        # By field and place: the number of the member's first piece, and its bytes if in one view.
        self._first_piece: dict[str, dict[int, int]] = {name: {} for name in wanted}
        self._views: dict[int, memoryview] = {}
        self._spans: dict[int, list[tuple[int, memoryview]]] = {}
        self._pieces: list[Piece] = []
        self._checks: list[_Check | None] = []
        self._faults: dict[int, str] = {}
        self._read_later: list[int] = []  # a list, since threads add to it
        uses, room = _uses(table, wanted)
        self._room = source.buffer(room)
        for member in sorted(uses):
            self._add(*member[1:], uses[member])
        arrived = partial(_check_pieces, self._checks, self._faults)
        self._filling = source.fill(self._pieces, arrived)
        self._has_arrived: set[int] = set()
        del self._pieces, self._checks, self._room

    @property
    def size(self) -> int:
        """The bytes that have been asked of storage so far."""
        return self._filling.size + sum(self._read_later)

    def _add(
        self, tar: StoredFile, offset: int, length: int, check: int, checksum: int, uses: list[_Use]
    ) -> None:
        number, header = len(self._pieces), min(offset, _HEADER_BYTES)
        direct, spans, is_whole = [], list[Span](), False
        for name, place, start, into, own_spans in uses:
            self._first_piece[name][place] = number
            if into is not None:
                direct.append((start, into))
            elif own_spans is not None:
                spans += own_spans
            else:
                is_whole = True
        if not (is_whole or direct):
            self._add_spans(tar, offset, check, spans)
            return
        copies = []
        if len(uses) > 1 and direct:
            direct.sort(key=lambda one: one[0])
            is_whole |= len({start for start, _ in direct}) < len(direct)
        if is_whole and direct:
            buffers = [self._source.buffer(header + length)]
            copies = [(into, buffers[0][header + start :]) for start, into in direct]
        else:  # The header, the numbers of each array, and what lies around them.
            buffers, room, at = [], self._room, -header
            for start, into in direct:
                buffers += room[: start - at], into
                room, at = room[start - at :], start + len(into)
            if at < length or not buffers:
                buffers.append(room[: length - at])
            self._room = room[length - at :]
        parts = [buffers[0][header:], *buffers[1:]]
        if is_whole:
            self._views[number] = parts[0]
        self._pieces.append((tar, offset - header, offset + length, buffers))
        self._checks.append((buffers[0][:header], check, parts, checksum, copies))

    def _add_spans(self, tar: StoredFile, offset: int, check: int, spans: list[Span]) -> None:
        header = memoryview(bytearray(_HEADER_BYTES))
        found = self._spans[len(self._pieces)] = []
        self._pieces.append((tar, offset - _HEADER_BYTES, offset, [header]))
        self._checks.append((header, check, (), 0, ()))
        ordered = sorted((tar, start, stop) for start, stop in spans)
        for run in neighbours(ordered, _SPAN_GAP_BYTES, 2**62):
            start, stop = ordered[run.start][1], max(ordered[number][2] for number in run)
            found.append((start, self._source.buffer(stop - start)))
            self._pieces.append((tar, offset + start, offset + stop, [found[-1][1]]))
            self._checks.append(None)

    def wait(self, name: str, rows: range) -> dict[int, str]:
        """For a field's members in these rows. Gives the causes of faults, by place."""
        slots, first_piece = self._slots[name], self._first_piece[name]
        places = [p for p in range(rows.start * slots, rows.stop * slots) if p in first_piece]
        pieces = list(map(first_piece.__getitem__, places))
        self._filling.wait(pieces)
        self._has_arrived.update(pieces)
        if not self._faults:
            return {}
        faulty = [place for place in places if first_piece[place] in self._faults]
        return {place: str(self._fault(name, *divmod(place, slots))) for place in faulty}

    def of(self, name: str, row: int, slot: int = 0) -> memoryview:
        """Wait for a member that was wanted whole."""
        piece = self._first_piece[name][row * self._slots[name] + slot]
        if piece not in self._has_arrived:
            self._filling.wait([piece])
        if piece in self._faults:
            raise self._fault(name, row, slot)
        return self._views[piece]

    def reader(self, name: str, row: int, slot: int) -> Callable[[int, int], memoryview]:
        """A function from a start and a stop to those bytes of a member, read ahead or not."""
        piece = self._first_piece[name][row * self._slots[name] + slot]
        if piece not in self._spans:
            whole = self.of(name, row, slot)
            return lambda start, stop: whole[start:stop]
        spans, member = self._spans[piece], self._table.members[name][row, slot]
        self._filling.wait([piece])
        if piece in self._faults:
            raise self._fault(name, row, slot)

        def read(start: int, stop: int) -> memoryview:
            for number, (at, view) in enumerate(spans, piece + 1):
                if at <= start and stop <= at + len(view):
                    self._filling.wait([number])
                    return view[start - at : stop - at]
            return self._read_late(member["tar"], int(member["offset"]) + start, stop - start)

        return read

    def _read_late(self, tar: StoredFile, offset: int, length: int) -> memoryview:
        view = self._source.buffer(length)
        self._read_later.append(length)
        self._source.fill([(tar, offset, offset + length, [view])], lambda _: None).wait([0])
        return view

    def _fault(self, name: str, row: int, slot: int) -> SampleFault:
        if self._faults[self._first_piece[name][row * self._slots[name] + slot]] == _STALE:
            url = redact(self._table.members[name]["tar"][row, slot][0])
            raise FileChanged(
                f"{url}: sample {self._table.rows['key'][row]}: the shard has changed since it was "
                "indexed, so its index is stale. Run `wdsloader index` on its folder."
            )
        return SampleFault(
            "is damaged: its bytes don't match the checksum that was taken when it was stored. "
            "Copy the shard again from its origin"
        )


def _uses(table: BatchTable, wanted: Mapping[str, Wanted]) -> tuple[dict[Any, list[_Use]], int]:
    """The uses of each row's members, and room enough for all that has no memory of its own."""
    uses: dict[Any, list[_Use]] = {}
    room = 0
    for name, (are_read, into, spans) in wanted.items():
        slots, is_read = are_read.shape[1], are_read.ravel().tolist()
        for place, member in enumerate(table.members[name].ravel().tolist()):
            if not is_read[place]:
                continue
            _, form, tar, offset, length, check, checksum = member[:7]
            use = name, place, form.start, into.get(place), spans.get(place)
            uses.setdefault((place // slots, tar, offset, length, check, checksum), []).append(use)
            if place in into:
                room += _HEADER_BYTES + length - len(into[place])
            elif place not in spans:
                room += _HEADER_BYTES + length
    return uses, room


def _check_pieces(checks: list[_Check | None], faults: dict[int, str], numbers: range) -> None:
    for number in numbers:
        if (found := checks[number]) is None:
            continue
        header, check, parts, checksum, copies = found
        checks[number] = None
        for into, numbers_read in copies:
            copy_into([into], numbers_read)
        if checksum and len(parts) == 1:
            is_proven = xxhash.xxh3_64_intdigest(parts[0]) == checksum
        elif checksum:
            digest = xxhash.xxh3_64()
            for part in parts:
                digest.update(part)
            is_proven = digest.intdigest() == checksum
        else:
            is_proven = False
        if is_proven:
            continue
        if header and zlib.crc32(header) != check:
            faults[number] = _STALE
        elif checksum:
            faults[number] = _DAMAGED
