"""The members of many samples as NumPy records, and the choice of variants and joined members."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from wdsloader.basics.ragged import ranges, run_starts
from wdsloader.fields.field import Field, Layout, Slot
from wdsloader.fields.member_matching import find_members

_VARIANT_MARK = re.compile(r"^@(\d+)\.|@(\d+)(?=\.)")


class MemberRecords(NamedTuple):
    """A record for each member. Samples that are alike may share their records, to save work.

    A record's size is a multiple of 8 bytes. A sample with an empty layout has no members at all:
    it is purged, or a joined set lacks it.
    """

    layouts: Sequence[Layout]
    which: np.ndarray  # for each sample, its number among the distinct samples
    layout_ids: np.ndarray  # for each distinct sample
    starts: np.ndarray  # for each distinct sample, where its members begin in `records`
    records: np.ndarray

    @classmethod
    def blank(cls, samples: int, dtype: np.dtype) -> "MemberRecords":
        first = np.zeros(1, np.int64)
        return cls([()], np.zeros(samples, np.int64), first, first, np.zeros(0, dtype))

    def take(self, samples: np.ndarray) -> "MemberRecords":
        chosen = self._replace(which=self.which[samples])
        return chosen.unshared() if len(samples) < len(self.starts) else chosen

    def compacted(self) -> "MemberRecords":
        """Without the records that no sample has."""
        widths = np.array([len(layout) for layout in self.layouts], np.int64)[self.layout_ids]
        plain = self._plain().take(ranges(self.starts, widths), axis=0)
        records = plain.reshape(-1).view(self.records.dtype)
        return self._replace(starts=run_starts(widths), records=records)

    def unshared(self) -> "MemberRecords":
        """With each sample a distinct one."""
        which = self.which
        own = self.layout_ids[which], self.starts[which]
        return MemberRecords(self.layouts, np.arange(len(which)), *own, self.records)

    def of_field(self, field: Field, slots: int = 1) -> np.ndarray:
        """(distinct samples, slots) of the field's first members; zeros where it has fewer."""
        positions = np.full((len(self.layouts), slots), -1)
        for number in np.flatnonzero(np.bincount(self.layout_ids)).tolist():
            found = find_members(field, self.layouts[number])[:slots]
            positions[number, : len(found)] = found
        positions = positions.take(self.layout_ids, axis=0)
        if not len(self.records):
            return np.zeros(positions.shape, self.records.dtype)
        members = self._plain().take(self.starts[:, None] + positions, axis=0, mode="clip")
        members[positions < 0] = 0
        return members.view(self.records.dtype)[..., 0]

    def _plain(self) -> np.ndarray:
        """As rows of plain numbers, which NumPy moves much faster than records."""
        return self.records.view(np.int64).reshape(-1, self.records.itemsize // 8)


def most_members(field: Field, layouts: Iterable[Layout]) -> int:
    """The slots that a field needs, which is one at least."""
    if not field.is_pattern:
        return 1
    return max([1, *(len(find_members(field, layout)) for layout in layouts)])


def assemble(
    samples: int, parts: Sequence[tuple[np.ndarray, MemberRecords]], dtype: np.dtype
) -> MemberRecords:
    """Each part has the samples at some positions. A later part wins, and the rest are blank."""
    numbers: dict[Layout, int] = {(): 0}
    which = np.zeros(samples, np.int64)
    layout_ids, starts = [np.zeros(1, np.int64)], [np.zeros(1, np.int64)]
    records = [np.zeros(0, dtype).view(np.int64)]
    distinct, members = 1, 0
    for positions, part in parts:
        renumbered = [numbers.setdefault(layout, len(numbers)) for layout in part.layouts]
        which[positions] = part.which + distinct
        layout_ids.append(np.array(renumbered, np.int64)[part.layout_ids])
        starts.append(part.starts + members)
        records.append(part.records.view(np.int64))
        distinct, members = distinct + len(part.starts), members + len(part.records)
    every = np.concatenate(records).view(dtype)
    return MemberRecords(
        list(numbers), which, np.concatenate(layout_ids), np.concatenate(starts), every
    )


def overlay(parts: Sequence[MemberRecords], variants: Sequence[np.ndarray | None]) -> MemberRecords:
    """The same samples in several sets, as if their members lay in one tar.

    `variants` has, for each set, the variant of each sample, or None if it stores no variants.
    """
    if len(parts) == 1 and variants[0] is None:
        return parts[0]
    choices = [one for one in variants if one is not None]
    firsts, which = _distinct_rows([*(part.which for part in parts), *choices])
    own_ids = [part.layout_ids[part.which[firsts]] for part in parts]
    own_starts = [part.starts[part.which[firsts]] for part in parts]
    examples, combination = _distinct_rows([*own_ids, *(one[firsts] for one in choices)])
    dtype, combined = parts[0].records.dtype, []
    for number, example in enumerate(examples.tolist()):
        layouts = tuple(p.layouts[ids[example]] for p, ids in zip(parts, own_ids, strict=True))
        chosen = tuple(None if one is None else int(one[firsts[example]]) for one in variants)
        layout, sources = overlay_layouts(layouts, chosen)
        alike = np.flatnonzero(combination == number)
        records = np.empty((len(alike), len(layout), dtype.itemsize // 8), np.int64)
        for slot, (source, position) in enumerate(sources):
            records[:, slot] = parts[source]._plain()[own_starts[source][alike] + position]
        each = np.arange(len(alike))
        flat = records.reshape(-1).view(dtype)
        combined.append((alike, MemberRecords([layout], each, 0 * each, each * len(layout), flat)))
    return assemble(len(firsts), combined, dtype).take(which)


def _distinct_rows(columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The first position of each distinct row, and each row's number among those."""
    firsts = codes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        codes = codes * (int(column.max(initial=0)) + 1) + column
        _, firsts, codes = np.unique(codes, return_index=True, return_inverse=True)
    return firsts, codes


@functools.lru_cache(4096)
def overlay_layouts(
    layouts: tuple[Layout, ...], variants: tuple[int | None, ...]
) -> tuple[Layout, list[tuple[int, int]]]:
    """The layout that fields see, and for each of its members the set and the position there.

    A later set's file hides one of the same name. A sample that any set lacks has no members.
    """
    if not all(layouts):
        return (), []
    shown: list[tuple[Slot, int, int]] = []
    for source, (layout, variant) in enumerate(zip(layouts, variants, strict=True)):
        own = []
        for position, slot in enumerate(layout):
            suffix, mark = slot.suffix, None
            if variant is not None:
                suffix, mark = split_variant(slot.suffix)
            if mark in (None, variant):
                own.append((slot._replace(suffix=suffix), source, position))
        files = {_file_of(slot) for slot, _, _ in own}
        shown = [one for one in shown if _file_of(one[0]) not in files] + own
    shown.sort()
    return tuple(slot for slot, _, _ in shown), [(source, at) for _, source, at in shown]


def _file_of(slot: Slot) -> str:
    return slot.suffix.partition(":")[0]


def split_variant(suffix: str) -> tuple[str, int | None]:
    """`tgt@2.npy` is variant 2 of `tgt.npy`, and `@2.txt` of `txt`. Others are shared by all."""
    file, colon, array = suffix.partition(":")
    mark = _VARIANT_MARK.search(file)
    if not mark:
        return suffix, None
    return file[: mark.start()] + file[mark.end() :] + colon + array, int(mark[1] or mark[2])
