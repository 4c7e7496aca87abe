"""The clips of a batch. Those of one row are opened together, since they share their instants."""

import contextlib
import threading
from collections.abc import Mapping, Sequence

import numpy as np

from wdsloader.errors import SampleFault
from wdsloader.fields.instants import ClipName, Instants, choose_instants
from wdsloader.fields.member_bytes import MemberBytes
from wdsloader.fields.recipe import OpenClip
from wdsloader.fields.table import BatchTable
from wdsloader.media.formats import Span
from wdsloader.media.video.packet_table import TableTrack, is_readable


class UnopenedClip(Exception):
    """Of this field. `__cause__` says why."""


class Clips:
    """`frames` has each row's count, which is less than planned if a clip ends early."""

    def __init__(self, table: BatchTable) -> None:
        self._table = table
        self.frames = table.rows["size"][:, 0].copy()
        self._spans: dict[int, Mapping[ClipName, Sequence[Span]]] = {}
        self._opened: dict[int, dict[ClipName, OpenClip]] = {}
        self._instants: dict[int, Instants] = {}
        self._locks: dict[int, threading.Lock] = {}

    def _names(self, row: int) -> list[ClipName]:
        """All that is not drawn as a still: clips, and region masks that are arrays."""
        table = self._table
        return [
            (name, slot)
            for name in table.pictures
            for slot, form in enumerate(table.members[name]["form"][row])
            if form and form.kind != "image"
        ]

    def spans(self, row: int) -> Mapping[ClipName, Sequence[Span]]:
        """The parts of a row's long clips that its frames need. Any other clip is needed whole."""
        if row not in self._spans:
            self._spans[row] = self._find_spans(row)
        return self._spans[row]

    def _find_spans(self, row: int) -> Mapping[ClipName, Sequence[Span]]:
        table, tracks = self._table, {}
        fields = table.reading(row).fields
        for name, slot in self._names(row):
            member = table.member(name, row, slot)
            if is_readable(member.packets):
                with contextlib.suppress(SampleFault):  # reported when the clip is opened
                    tracks[name, slot] = TableTrack(member.packets)
            sets_pace = member.frames > 1 and fields[name].kind == "picture"
            if sets_pace and (name, slot) not in tracks:
                return {}  # Its times, which decide the instants, show only once it is read.
        spans: dict[ClipName, Sequence[Span]] = {}
        for (name, slot), frames in choose_instants(table, row, tracks).frames.items():
            if table.are_dropped(name)[row]:
                spans[name, slot] = []
            elif fields[name].kind != "mask":  # All its frames tell how a region mask is read.
                spans[name, slot] = tracks[name, slot].spans(frames)
        return spans

    def take(
        self, data: MemberBytes, row: int, clip: ClipName, threads: int
    ) -> tuple[OpenClip, list[int]] | None:
        """An open clip and the frames to draw, once. None if another of the row failed to open."""
        with self._locks.setdefault(row, threading.Lock()):
            if row not in self._opened:
                self._opened[row] = {}
                self._opened[row] = self._open(data, row, threads)
        if clip not in self._opened[row]:
            return None
        return self._opened[row].pop(clip), self._instants[row].frames[clip]

    def _open(self, data: MemberBytes, row: int, threads: int) -> dict[ClipName, OpenClip]:
        reading, opened = self._table.reading(row), {}
        for name, slot in self._names(row):
            field, member = reading.fields[name], self._table.member(name, row, slot)
            mask = field.mask_reader if field.kind == "mask" else None
            try:
                read = data.reader(name, row, slot)
                opened[name, slot] = reading.recipe.decoder.open_clip(read, member, threads, mask)
            except Exception as error:
                raise UnopenedClip(name) from error
        self._instants[row] = choose_instants(self._table, row, opened)
        return opened

    def end_by(self, row: int, frames: int) -> None:
        """Aligned clips end with the shortest."""
        with self._locks[row]:
            self.frames[row] = min(self.frames[row], frames)

    def rate(self, row: int) -> float:
        return self._instants[row].fps if row in self._instants else 0.0

    def rates(self) -> np.ndarray:
        """Of each row's frames, or 0 for stills."""
        rates = np.zeros(len(self.frames), np.float32)
        for row, instants in self._instants.items():
            rates[row] = instants.fps
        return rates

    def seconds(self, row: int, suffix: str) -> tuple[float, float] | None:
        """The part of a member that the row's frames cover, once they are drawn."""
        if row not in self._instants:
            return None
        members, clip = self._table.members, None
        for name, slot in self._instants[row].own_edges:
            if members[name]["form"][row, slot].suffix == suffix:
                clip = name, slot
        return self._instants[row].seconds(int(self.frames[row]), clip)
