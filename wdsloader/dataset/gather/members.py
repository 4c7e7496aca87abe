"""Turns the indexes of some samples into one array of records, with a record for each member."""

from typing import Any, Generic, TypeVar

import numpy as np

from wdsloader.basics.ragged import ranges, run_starts
from wdsloader.dataset.format.index import DTYPES, ShardIndex
from wdsloader.dataset.format.member_records import MemberRecords, assemble, split_variant
from wdsloader.dataset.snapshot import Tar
from wdsloader.dataset.table import Indexed, Table
from wdsloader.fields.table import form_of
from wdsloader.geometry.draws import mix
from wdsloader.storage import Storage

T = TypeVar("T")

# `tar` and `form` are positions in a reader's lists; `packets` is one in a list of tables, or 0.
MEMBER = np.dtype(
    [
        ("offset", "i8"), ("length", "i8"), ("checksum", "u8"), ("fps", "f8"), ("seconds", "f8"),
        ("tar", "i4"), ("form", "i4"), ("check", "u4"), ("height", "i4"), ("width", "i4"),
        ("frames", "i4"), ("first_axis", "i4"), ("packets", "i4"), ("finite", "?"),
    ],
    align=True,
)  # fmt: skip
_FROM_INDEX = (
    "offset", "length", "checksum", "fps", "seconds", "check", "height", "width", "frames",
    "finite",
)  # fmt: skip


class Numbered(Generic[T]):
    """Gives equal values one number, which is their position in `values`. Threads may share it."""

    def __init__(self, first: T) -> None:
        self.values = [first]
        self._numbers = {first: 0}

    def __call__(self, value: T) -> int:
        if value not in self._numbers:
            self.values.append(value)
            # Another thread may have appended too. A lock could be held across a fork.
            self._numbers.setdefault(value, self.values.index(value, len(self._numbers)))
        return self._numbers[value]


class MemberReader:
    """Its lists only grow, so the records that it has given stay true."""

    def __init__(self) -> None:
        self.tars = Numbered(Tar("", 0, False))
        self.forms = Numbered(form_of("", ""))

    def read(
        self, storage: Storage, table: Table, places: np.ndarray, packets: list[Any]
    ) -> tuple[MemberRecords, np.ndarray]:
        """The members as stored, and the keys. A negative place, or a purged row, has none.

        Packet tables are appended to `packets`.
        """
        there, keys, parts = np.flatnonzero(places >= 0), np.full(len(places), "", object), []
        has_variants = table.manifest.variants > 1
        for found in table.indexed(storage, places[there].astype(np.int64)):
            positions = there[found.positions]
            keys[positions] = found.index.keys.to_numpy(zero_copy_only=False)[found.rows]
            parts.append((positions, self._of_tar(found, has_variants, packets)))
        return assemble(len(places), parts, MEMBER), keys

    def _of_tar(self, found: Indexed, has_variants: bool, packets: list[Any]) -> MemberRecords:
        index, rows = found.index, found.rows
        widths = index.starts[rows + 1] - index.starts[rows]
        members = ranges(index.starts[rows], widths)
        numbers, records = index.numbers[members], np.zeros(len(members), MEMBER)
        for name in _FROM_INDEX:
            records[name] = numbers[name]
        records["tar"] = self.tars(found.tar)
        records["first_axis"] = np.minimum(index.first_axes()[members], 2**31 - 1)
        records["form"] = self._forms(index, members, has_variants)
        if index.packets.null_count < len(index.packets):
            for position, table in enumerate(index.packets.take(members).to_pylist()):
                if table:
                    records["packets"][position] = len(packets)
                    packets.append(table)
        each = np.arange(len(rows))
        return MemberRecords(
            index.layouts, each, index.layout_ids[rows], run_starts(widths), records
        )

    def _forms(self, index: ShardIndex, members: np.ndarray, has_variants: bool) -> np.ndarray:
        rows = np.searchsorted(index.starts, members, "right") - 1
        layout_ids, slots = index.layout_ids[rows], members - index.starts[rows]
        numbers = index.numbers[members]
        # A faulty member stands alone, since the words of its fault are not among the numbers.
        usable = np.array([slot.usable for layout in index.layouts for slot in layout], bool)
        slot_ids = run_starts(np.array(list(map(len, index.layouts))))[layout_ids] + slots
        alone = np.where(usable[slot_ids], 0, members + 1)
        facts = slot_ids, numbers["dtype"], numbers["start"], _shape_hashes(index)[members], alone
        codes = mix(*(column.astype(np.uint64) for column in facts))
        _, firsts, which = np.unique(codes, return_index=True, return_inverse=True)
        forms = []
        for first, at in zip(firsts.tolist(), members[firsts].tolist(), strict=True):
            suffix, kind, is_usable = index.layouts[layout_ids[first]][slots[first]]
            form = form_of(
                split_variant(suffix)[0] if has_variants else suffix,
                kind,
                DTYPES[numbers["dtype"][first]],
                index.shape(at),
                int(numbers["start"][first]),
                None if is_usable else index.faults[at].as_py(),
            )
            forms.append(self.forms(form))
        return np.array(forms, np.int32)[which]


def _shape_hashes(index: ShardIndex) -> np.ndarray:
    """For each member of the index. Sums wrap around, which does no harm."""
    starts, axes = index.axes
    axes = axes[starts[0] : starts[-1]]
    positions = np.arange(starts[0], starts[-1]) - np.repeat(starts[:-1], np.diff(starts))
    each = mix(positions.astype(np.uint64), axes.astype(np.uint64))
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(each, dtype=np.uint64)])
    return sums[starts[1:] - starts[0]] - sums[starts[:-1] - starts[0]]
