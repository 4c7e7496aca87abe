"""One sample's place in its shard, and the reading of its bytes."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from wdsloader.dataset.format.tar import BLOCK
from wdsloader.dataset.home import Tar
from wdsloader.media.formats import Span
from wdsloader.media.members import Member
from wdsloader.storage import ByteRange, FileChanged, Pending, Scatter, Storage, redact

_JOINED_GAP = 16_384  # reading past this much costs less than another call
_MOVES = 4  # A purge moves a tar twice.
_NONE: Mapping[str, Any] = {}

# By suffix, the members that are not read ahead whole, and the spans of each that are.
Parts = Mapping[str, Sequence[Span]]


class Destination(NamedTuple):
    """The memory that the last bytes of a member are read into."""

    member: Member
    memory: memoryview


class Sample(NamedTuple):
    url: str
    tar: Tar  # another file than `url`, if a purge has rewritten that
    key: str
    members: dict[str, list[Member]]  # by field; empty where an optional one is absent
    columns: dict[str, Any]  # by the column's name
    elsewhere: Mapping[str, Tar] = {}  # by suffix, the members that are not in `tar`
    # Finds the sample again if a purge has rewritten its tar, and otherwise gives None.
    find_again: "Callable[[Storage], Sample | None] | None" = None

    def tar_of(self, member: Member) -> Tar:
        return self.elsewhere.get(member.suffix, self.tar)

    def byte_ranges(
        self, parts: Parts = _NONE, destinations: Mapping[str, Destination] = _NONE
    ) -> list[ByteRange]:
        """What is read ahead: each member's header, and the member or its `parts`."""
        wanted = []
        for found in self.members.values():
            for member in found:
                tar, at = self.tar_of(member), member.offset
                if (spans := parts.get(member.suffix)) is None:
                    wanted.append((tar, at - BLOCK, at + member.length))
                else:
                    wanted += [(tar, at + a, at + b) for a, b in [(-BLOCK, 0), *spans]]
        joined: list[list[Any]] = []
        for tar, start, stop in sorted(wanted):
            if joined and joined[-1][0] == tar and start - joined[-1][2] <= _JOINED_GAP:
                joined[-1][2] = max(joined[-1][2], stop)
            else:
                joined.append([tar, start, stop])
        ranges = []
        for tar, start, stop in joined:
            into = self._scatter(tar, start, stop, destinations) if destinations else None
            ranges.append(ByteRange(tar.file, start, stop - start, tar.size, tar.packed, into))
        return ranges

    def _scatter(
        self, tar: Tar, start: int, stop: int, destinations: Mapping[str, Destination]
    ) -> Scatter | None:
        """The destinations in this range, and new memory for what lies between them."""
        buffers, at = [], start
        for member, memory in sorted(destinations.values(), key=lambda one: one.member.offset):
            if (
                start < (end := member.offset + member.length) <= stop
                and self.tar_of(member) == tar
            ):
                buffers += [memoryview(bytearray(end - len(memory) - at)), memory]
                at = end
        return Scatter([*buffers, memoryview(bytearray(stop - at))]) if buffers else None


NO_SAMPLE = Sample("", Tar("", 0, False), "", {}, {})


class SampleBytes:
    """A sample's bytes, on their way."""

    def __init__(
        self, storage: Storage, sample: Sample, ranges: list[ByteRange], pending: list[Pending]
    ) -> None:
        self._storage, self._sample, self._ranges, self._pending = storage, sample, ranges, pending
        self._pieces: list[tuple[str, int, memoryview]] | None = None  # by file and offset
        self._moved: SampleBytes | None = None
        self._sizes = [part.length for part in ranges]  # a list, since threads add to it
        self._moves = _MOVES

    @property
    def size(self) -> int:
        """The bytes that have been asked of storage so far."""
        return sum(self._sizes, self._moved.size if self._moved else 0)

    def of(self, member: Member, start: int = 0, stop: int | None = None) -> memoryview:
        """Wait for a member's bytes, or a span of them. Its header must be the one indexed."""
        if self._moved is None:
            tar, at = self._sample.tar_of(member), member.offset
            try:
                if zlib.crc32(self._view(tar, at - BLOCK, at)) != member.check:
                    raise FileChanged(
                        f"{redact(tar.file)}: sample {self._sample.key}: the shard has changed "
                        "since it was indexed, so its index is stale. Run `wdsloader index` on its "
                        "folder."
                    )
                return self._view(tar, at + start, at + (member.length if stop is None else stop))
            except FileChanged:
                find = self._sample.find_again
                if not (self._moves and find and (found := find(self._storage))):
                    raise
                (moved,) = fetch_samples(self._storage, [found], [found.byte_ranges()])
                moved._moves, self._moved = self._moves - 1, moved
        members = self._moved._sample.members.values()
        same = next(m for found in members for m in found if m.suffix == member.suffix)
        return self._moved.of(same, start, stop)

    def _view(self, tar: Tar, start: int, stop: int) -> memoryview:
        if self._pieces is None:
            self._pieces = self._arrived()
        for file, at, piece in self._pieces:
            if at <= start and stop - at <= len(piece) and file == tar.file:
                return piece[start - at : stop - at]
        return self._fetch(tar, start, stop - start)

    def _arrived(self) -> list[tuple[str, int, memoryview]]:
        pieces = []
        for wanted, pending in zip(self._ranges, self._pending, strict=True):
            data, at = pending.result(), wanted.offset
            for piece in wanted.into.buffers if wanted.into else [memoryview(data)]:
                pieces.append((wanted.url, at, piece))
                at += len(piece)
        return pieces

    def _fetch(self, tar: Tar, offset: int, length: int) -> memoryview:
        url, size, packed = tar
        self._sizes.append(length)
        (pending,) = self._storage.fetch([ByteRange(url, offset, length, size, packed)])
        return memoryview(pending.result())


def fetch_samples(
    storage: Storage, samples: Sequence[Sample], ranges: Sequence[list[ByteRange]]
) -> list[SampleBytes]:
    """Ask for many samples' ranges at once, so that storage can merge neighbours."""
    pending = iter(storage.fetch([part for own in ranges for part in own]))
    return [
        SampleBytes(storage, sample, own, list(islice(pending, len(own))))
        for sample, own in zip(samples, ranges, strict=True)
    ]
