"""Reads the members of a batch's table, and hands out their bytes once they are checked."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np

from wdsloader.errors import SampleFault
from wdsloader.fields.read_plan import GAP_BYTES, HEADER_BYTES, STALE, ReadPlan, Wanted
from wdsloader.fields.table import BatchTable
from wdsloader.media.formats import Span
from wdsloader.storage import FileChanged, redact
from wdsloader.storage.merging import neighbours
from wdsloader.storage.reads import Reads

_DAMAGE = (
    "is damaged: its bytes don't match the checksum that was taken when it was stored. Copy the "
    "shard again from its origin"
)


class Waiting(Protocol):
    size: int

    def read_cached(self) -> bool: ...

    def wait(self, reads: Iterable[int]) -> None: ...


class MemberSource(Protocol):
    """Where members lie: a `Storage`, or the memory of a stream's samples."""

    def buffer(self, size: int) -> memoryview: ...

    def fill(self, reads: Reads) -> Waiting: ...


class MemberBytes:
    """The bytes that a batch's fields want, on their way. Any thread may ask for them.

    A member that is read whole is compared with its checksum, and gives `SampleFault` if it
    differs. If its header is not the indexed one either, or is all that can be checked, the tar has
    changed, which gives `FileChanged`.
    """

    def __init__(
        self, source: MemberSource, table: BatchTable, wanted: Mapping[str, Wanted]
    ) -> None:
        self._source, self._table = source, table
        self._slots: dict[str, int] = {}
        self._uses: dict[str, dict[int, int]] = {}  # by field and place
        self._parts: dict[tuple[str, int], _ClipParts] = {}
        self._finished: set[int] = set()  # uses
        self._faults: dict[int, str] = {}  # by use
        self._filling: Waiting | None = None
        uses = itertools.count()
        for name, (whole, _, spans) in wanted.items():
            self._slots[name] = slots = table.members[name].shape[1]
            self._uses[name] = dict(zip(whole, uses, strict=False))
            for place, some in spans.items():
                member = table.members[name][divmod(place, slots)]
                self._parts[name, place] = _ClipParts(source, member, some)
        if any(self._uses.values()):
            self._plan = ReadPlan(table, wanted, source.buffer)
            self._filling = source.fill(self._plan.reads)

    @property
    def size(self) -> int:
        """The bytes that have been asked of storage so far."""
        size = self._filling.size if self._filling else 0
        for parts in self._parts.values():
            size += parts.size
        return size

    def read_cached(self) -> bool:
        """Read what is in the page cache, on this thread. Says whether all has arrived."""
        fillings = [parts.filling for parts in self._parts.values()]
        have_arrived = [one.read_cached() for one in (self._filling, *fillings) if one]
        return all(have_arrived)

    def wait(self, name: str, rows: range) -> dict[int, str]:
        """For a field's whole members in these rows. Gives the causes of faults, by place."""
        slots, use_of = self._slots[name], self._uses[name]
        places = list(filter(use_of.__contains__, range(rows.start * slots, rows.stop * slots)))
        if places:
            self._wait_for(list(map(use_of.__getitem__, places)))
        if not self._faults:
            return {}
        faulty = [place for place in places if use_of[place] in self._faults]
        return {place: str(self._fault(name, place)) for place in faulty}

    def _wait_for(self, uses: list[int]) -> None:
        assert self._filling
        self._filling.wait(map(self._plan.read_of.__getitem__, uses))
        self._faults.update(self._plan.finish(uses))
        self._finished.update(uses)

    def of(self, name: str, row: int, slot: int = 0) -> memoryview:
        """Wait for a member that was wanted whole, and with no destination."""
        place, plan = row * self._slots[name] + slot, self._plan
        use = self._uses[name][place]
        if use not in self._finished:
            self._wait_for([use])
        if use in self._faults:
            raise self._fault(name, place)
        return plan.room[plan.body[use] : plan.body[use] + plan.length[use]]

    def all_of(self, name: str, places: Iterable[int]) -> list[memoryview | None]:
        """`of`, for members that were waited for. It has None for each that is unread or faulty."""
        views: list[memoryview | None] = []
        for use in map(self._uses[name].get, places):
            if use is None or use in self._faults:
                views.append(None)
            else:
                body = self._plan.body[use]
                views.append(self._plan.room[body : body + self._plan.length[use]])
        return views

    def reader(self, name: str, row: int, slot: int) -> Callable[[int, int], memoryview]:
        """A function from a start and a stop to those bytes of a member, read ahead or not."""
        place = row * self._slots[name] + slot
        if (name, place) not in self._parts:
            whole = self.of(name, row, slot)
            return lambda start, stop: whole[start:stop]
        if not self._parts[name, place].has_its_header():
            raise self._stale(name, place)
        return self._parts[name, place].read

    def _fault(self, name: str, place: int) -> SampleFault:
        if self._faults[self._uses[name][place]] == STALE:
            raise self._stale(name, place)
        return SampleFault(_DAMAGE)

    def _stale(self, name: str, place: int) -> FileChanged:
        row, slot = divmod(place, self._slots[name])
        url = redact(self._table.members[name]["tar"][row, slot][0])
        return FileChanged(
            f"{url}: sample {self._table.rows['key'][row]}: the shard has changed since it was "
            "indexed, so its index is stale. Run `wdsloader index` on its folder."
        )


class _ClipParts:
    """A member's header and some spans of it, read ahead. Any other span is read when asked for."""

    def __init__(self, source: MemberSource, member: np.void, spans: Sequence[Span]) -> None:
        self._source, self._tar = source, member["tar"]
        self._offset, self._check = int(member["offset"]), int(member["check"])
        ordered = sorted((self._tar, start, stop) for start, stop in [(-HEADER_BYTES, 0), *spans])
        self._ahead = []
        for run in neighbours(ordered, GAP_BYTES):
            start, stop = ordered[run.start][1], max(ordered[number][2] for number in run)
            self._ahead.append((self._offset + start, source.buffer(stop - start)))
        self.filling = source.fill(Reads.of_spans(self._tar, self._ahead))
        self._sizes = [self.filling.size]  # a list, since threads add to it

    @property
    def size(self) -> int:
        return sum(self._sizes)

    def has_its_header(self) -> bool:
        return zlib.crc32(self.read(-HEADER_BYTES, 0)) == self._check

    def read(self, start: int, stop: int) -> memoryview:
        start, stop = self._offset + start, self._offset + stop
        for number, (at, view) in enumerate(self._ahead):
            if at <= start and stop <= at + len(view):
                self.filling.wait([number])
                return view[start - at : stop - at]
        return self._read_late(start, stop)

    def _read_late(self, start: int, stop: int) -> memoryview:
        view = self._source.buffer(stop - start)
        self._sizes.append(len(view))
        self._source.fill(Reads.of_spans(self._tar, [(start, view)])).wait([0])
        return view
