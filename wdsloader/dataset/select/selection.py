"""Which rows of a table are used: those that are live, meet the filter and suit the fields."""

from collections.abc import Mapping, Sequence

import numpy as np

from wdsloader.basics.ragged import run_starts
from wdsloader.dataset.format.columns import LIVE
from wdsloader.dataset.format.member_records import MemberRecords, split_variant
from wdsloader.dataset.format.shapes import sample_shapes
from wdsloader.dataset.select.drift import read_drift
from wdsloader.dataset.select.held_out import SPLIT, are_held_out, has_training_rows
from wdsloader.dataset.select.labels import LabelCheck
from wdsloader.dataset.select.nulls import NullFields
from wdsloader.dataset.select.where import Condition, Filter
from wdsloader.dataset.table import Table
from wdsloader.fields.field import Field, Layout
from wdsloader.fields.member_matching import Match, find_members, match_layout
from wdsloader.fields.pairing import Pairing, aligned_fields, needs_drift
from wdsloader.media.members import PICTURE_KINDS
from wdsloader.storage import Storage


class Bits:
    """A bit for each place. All are set at first."""

    def __init__(self, count: int) -> None:
        self.packed = np.full(-(-count // 8), 255, np.uint8)
        self.set(count, np.zeros(-count % 8, bool))

    def get(self, start: int, count: int) -> np.ndarray:
        bits = np.unpackbits(self.packed[start // 8 : -(-(start + count) // 8)])
        return bits[start % 8 :][:count].view(bool)

    def set(self, start: int, values: np.ndarray) -> None:
        own = slice(start // 8, -(-(start + len(values)) // 8))
        bits = np.unpackbits(self.packed[own])
        bits[start % 8 :][: len(values)] = values
        self.packed[own] = np.packbits(bits)


class RowSelection:
    """A row is *chosen* if it is live and meets the filter, and *selected* if it is usable too.

    It depends on nothing but the table's version and these arguments, so all ranks agree on it.
    Only the shards in which some row may be lost are read.
    """

    def __init__(
        self,
        storage: Storage,
        table: Table,
        label: str,
        fields: Mapping[str, Field],
        conditions: Sequence[Condition],
        *,
        training: bool,
        pairing: bool,
    ) -> None:
        self._table, self._fields = table, fields
        self._matches: dict[Layout, Match] = {}
        self._where = Filter(conditions, label)
        self._where.check(table.columns)
        self.labels = LabelCheck(conditions)
        self.nulls = NullFields(table, fields)
        names_split = SPLIT in self._where.columns
        self.holds_out = training and not names_split and has_training_rows(storage, table)
        self.chosen, self.selected = Bits(table.rows), Bits(table.rows)
        self.counts = table.samples.copy()
        self.unusable_counts = np.zeros_like(table.samples)
        self._select_all(storage, pairing, is_filtered=bool(conditions) or self.holds_out)

    def _select_all(self, storage: Storage, pairing: bool, is_filtered: bool) -> None:
        """Each array here has a flag for each shard."""
        table = self._table
        unusable = {layout for layout in table.layouts if self.match(layout).faulty_field}
        may_be_unusable = table.may_have(unusable)
        may_be_unfit = np.zeros(len(table.shards), bool)
        if pairing:
            may_be_unfit = _may_be_unfit(table, self._fields)
        may_be_null = self.nulls.may_occur(storage)
        has_gaps = np.array([one.record.live < one.record.samples for one in table.shards], bool)
        may_lose_rows = has_gaps | may_be_unusable | may_be_unfit | may_be_null
        if is_filtered or table.joins:
            may_lose_rows[:] = True
        for group in table.groups(np.flatnonzero(may_lose_rows)):
            self._select(
                storage,
                group,
                may_be_unusable=bool(may_be_unusable[group].any()),
                may_be_unfit=bool(may_be_unfit[group].any()),
                may_be_null=bool(may_be_null[group].any()),
            )

    def match(self, layout: Layout) -> Match:
        if layout not in self._matches:
            no_partner = Match({}, "join", "has no partner")
            self._matches[layout] = match_layout(self._fields, layout) if layout else no_partner
        return self._matches[layout]

    def _select(
        self,
        storage: Storage,
        group: list[int],
        may_be_unusable: bool,
        may_be_unfit: bool,
        may_be_null: bool,
    ) -> None:
        table, places = self._table, self._table.places(group)
        if not len(places):
            return
        chosen = table.status(storage, places) == LIVE
        usable, shapes = np.ones(len(places), bool), None
        for join in table.joins:
            usable &= join.places[places] >= 0
        if may_be_unusable or may_be_unfit or self._where.needs_shapes:
            members = table.shapes(storage, places)
            suits = np.array([not self.match(one).faulty_field for one in members.layouts], bool)
            usable &= suits[members.layout_ids][members.which]
        if may_be_unfit or self._where.needs_shapes:
            drift = read_drift(storage, table, self._fields, places)
            shapes, pairing, which = measure(self._fields, members, drift)
            if pairing and may_be_unfit:
                usable &= ~pairing.unfit[which]
        if may_be_null:
            values = table.read_columns(storage, places, self.nulls.columns)
            fallbacks = None
            if self.nulls.needs_members:
                fallbacks = table.shapes(storage, places)
            for is_null in self.nulls.find(len(places), values, fallbacks).values():
                usable &= ~is_null
        columns = table.read_columns(storage, places, self._where.wanted)
        self.labels.note(columns)
        chosen = self._where.keeps(columns, shapes, chosen)
        if self.holds_out:
            chosen &= ~are_held_out(table.read_columns(storage, places, [SPLIT])[SPLIT])
        self._record(group, places, chosen, chosen & usable)

    def _record(
        self, group: list[int], places: np.ndarray, chosen: np.ndarray, selected: np.ndarray
    ) -> None:
        filled = np.array(group)[self._table.samples[group] > 0]
        lengths = self._table.samples[filled]
        firsts = run_starts(lengths)
        self.counts[filled] = np.add.reduceat(selected, firsts, dtype=np.int64)
        chosen_counts = np.add.reduceat(chosen, firsts, dtype=np.int64)
        self.unusable_counts[filled] = chosen_counts - self.counts[filled]
        gaps = firsts[1:][places[firsts[1:]] != places[firsts[1:] - 1] + 1].tolist()
        for start, stop in zip([0, *gaps], [*gaps, len(places)], strict=True):
            self.chosen.set(places.item(start), chosen[start:stop])
            self.selected.set(places.item(start), selected[start:stop])


def measure(
    fields: Mapping[str, Field], members: MemberRecords, drift: np.ndarray | None
) -> tuple[np.ndarray, Pairing | None, np.ndarray]:
    """Each sample's `SHAPE`, how the distinct samples pair, and which of those each sample is."""
    if drift is not None:
        members = members.unshared()
    shapes, pairing = sample_shapes(fields, members, drift)
    return shapes.take(members.which), pairing, members.which


def _may_be_unfit(table: Table, fields: Mapping[str, Field]) -> np.ndarray:
    """For each shard, whether its pairs have to be looked at."""
    paired = [fields[name] for name in aligned_fields(fields)]
    if len(paired) < 2 and not any(field.is_pattern for field in paired):
        return np.zeros(len(table.shards), bool)
    if needs_drift(fields) or any(map(_has_pictures, table.sets[1:])):
        return np.ones(len(table.shards), bool)
    suffixes = {
        layout[position].suffix
        for layout in table.layouts
        for field in paired
        for position in find_members(field, layout)
    }

    def is_uneven(uneven: Sequence[str] | None) -> bool:
        return uneven is None or any(split_variant(one)[0] in suffixes for one in uneven)

    by_snapshot = {
        snapshot: [is_uneven(s.uneven) for s in snapshot.manifest.segments]
        for snapshot in table.snapshots
    }
    return np.array([by_snapshot[one.snapshot][one.record.segment] for one in table.shards], bool)


def _has_pictures(table: Table) -> bool:
    return any(slot.kind in PICTURE_KINDS for layout in table.own_layouts for slot in layout)
