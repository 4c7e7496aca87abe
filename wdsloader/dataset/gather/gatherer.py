"""From the places of planned samples to columns: all that it takes to read and report them."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wdsloader.dataset.computed.provenance import GEOMETRY, GEOMETRY_BYTES
from wdsloader.dataset.format.member_records import MemberRecords, most_members
from wdsloader.dataset.format.shapes import SHAPE
from wdsloader.dataset.gather.chunk_cache import CHUNK_ROWS, Chunk, ChunkCache
from wdsloader.dataset.gather.members import MEMBER, MemberReader
from wdsloader.dataset.select.drift import read_drift
from wdsloader.dataset.select.selection import RowSelection, measure
from wdsloader.dataset.snapshot import Tar
from wdsloader.dataset.table import ABSENT, Table, joined_column, overlaid
from wdsloader.errors import Skip
from wdsloader.fields.field import Field
from wdsloader.fields.member_matching import find_members, leading_fields
from wdsloader.fields.pairing import needs_drift
from wdsloader.fields.table import Form
from wdsloader.legacy.manifests import advice_on_old_index
from wdsloader.storage import Storage, redact

READY = 0
GONE = 1  # taken down or excluded: its row is a filler, and that is no error
UNUSABLE = 2

_KEY, _SHARD, _FIRST_COLUMN = range(3)  # in a chunk's objects, before columns and packet tables


class Gathered(NamedTuple):
    """A row for each place that was asked for."""

    key: np.ndarray  # of str; empty for a sample that is no longer in the set
    shard: np.ndarray  # of str: its tar, safe to show
    status: np.ndarray
    shape: np.ndarray  # of `SHAPE`, as the plan saw it
    members: dict[str, np.ndarray]  # by field, (rows, slots) of `MEMBER`; `tar` is -1 if absent
    packets: dict[str, np.ndarray]  # by field that has clips, (rows, slots) of bytes or None
    columns: dict[str, np.ndarray]  # of Python values
    drift: np.ndarray | None  # (rows, 4), for `fit="measured"`
    tars: Sequence[Tar]  # what a member's `tar` and `form` are positions in
    forms: Sequence[Form]


class Gatherer:
    """Indexes are read a chunk of rows at a time, and kept as arrays from which rows are taken."""

    def __init__(
        self,
        table: Table,
        selection: RowSelection,
        fields: Mapping[str, Field],
        columns: Sequence[str],
        excluded: np.ndarray,
        cache: ChunkCache,
        pairing: bool,
    ) -> None:
        self._table, self._selection, self._fields = table, selection, fields
        self._excluded, self._cache, self._pairing = excluded, cache, pairing
        self._columns = [name for name in columns if name in ("key", *table.columns)]
        self._encoded = _set_with_geometry(table, fields)
        if self._encoded is not None:
            self._columns.append(GEOMETRY)
        self._reader, self._turns = MemberReader(), table.variants
        self._slots = {
            name: most_members(field, table.layouts)
            for name, field in fields.items()
            if not field.is_column
        }
        self._clips = [name for name in self._slots if _has_clips(fields[name], table)]
        record: list[tuple[Any, ...]] = [("aligning", "i8"), ("status", "u1"), ("shape", SHAPE)]
        record += [(f"field {name}", MEMBER, (slots,)) for name, slots in self._slots.items()]
        if needs_drift(fields):
            record.append(("drift", "f8", (4,)))
        self._record = np.dtype(record, align=True)
        # The rows of a chunk, by shard, such that about `CHUNK_ROWS` of them are chosen.
        chosen = np.maximum(selection.counts + selection.unusable_counts, 1)
        self._spans = np.maximum(CHUNK_ROWS * table.samples // chosen, 1)
        self.forget()

    def forget(self) -> None:
        """Read the indexes again, since members may have moved."""
        self._token = object()

    def gather(self, storage: Storage, places: np.ndarray, turns: np.ndarray | None) -> Gathered:
        order = np.argsort(places)
        chunks, edges, rows = self._chunks(storage, places[order])
        shifts = None if turns is None or self._turns == 1 else turns[order] % self._turns
        width = _FIRST_COLUMN + len(self._columns) + sum(self._slots[n] for n in self._clips)
        numbers = np.empty((len(places), self._record.itemsize // 8), np.int64)
        objects = np.empty((len(places), width), object)
        for chunk, start, stop in zip(chunks, edges, edges[1:], strict=False):
            entries = chunk.entries[rows[start:stop]]
            if shifts is not None:
                entries += shifts[start:stop]
            positions = order[start:stop]
            numbers[positions], objects[positions] = chunk.numbers[entries], chunk.objects[entries]
        return self._rows(numbers.view(self._record)[:, 0], objects)

    def _rows(self, records: np.ndarray, objects: np.ndarray) -> Gathered:
        columns = {name: objects[:, n] for n, name in enumerate(self._columns, _FIRST_COLUMN)}
        packets, start = {}, _FIRST_COLUMN + len(columns)
        for name in self._clips:
            packets[name] = objects[:, start : (start := start + self._slots[name])]
        return Gathered(
            objects[:, _KEY],
            objects[:, _SHARD],
            records["status"],
            records["shape"],
            {name: records[f"field {name}"] for name in self._slots},
            packets,
            columns,
            records["drift"] if "drift" in (self._record.names or ()) else None,
            self._reader.tars.values,
            self._reader.forms.values,
        )

    def skip(self, storage: Storage, place: int, turn: int = 0) -> Skip | None:
        """Why a sample is unusable, if it is."""
        (chunk,), _, rows = self._chunks(storage, np.array([place]))
        entry = chunk.entries.item(rows[0]) + turn % self._turns
        if entry not in chunk.faults:
            return None
        return Skip(chunk.objects[entry, _SHARD], chunk.objects[entry, _KEY], *chunk.faults[entry])

    def _chunks(
        self, storage: Storage, places: np.ndarray
    ) -> tuple[list[Chunk], list[int], np.ndarray]:
        """For sorted places: their chunks, where those of each begin, and their rows there."""
        shards, rows = self._table.locate(places)
        rows %= self._spans[shards]
        firsts = places - rows  # A chunk is known by its first place.
        edges = np.flatnonzero(np.diff(firsts, prepend=-1))
        token, wanted = self._token, firsts[edges].tolist()
        found = self._cache.get([(token, first) for first in wanted])
        if missing := [first for first, one in zip(wanted, found, strict=True) if one is None]:
            loaded = self._load(storage, self._with_neighbours(missing))
            kept: dict[Hashable, Chunk] = {(token, first): one for first, one in loaded.items()}
            self._cache.add(kept)
            found = [one or loaded[first] for first, one in zip(wanted, found, strict=True)]
        return found, [*edges.tolist(), len(places)], rows  # type: ignore[return-value]

    def _with_neighbours(self, firsts: list[int]) -> list[tuple[int, int, int]]:
        """The shard, first place and end of each. Opening a large index is slow."""
        table, wanted = self._table, set[tuple[int, int, int]]()
        for first, shard in zip(firsts, table.locate(np.array(firsts))[0].tolist(), strict=True):
            span, start = self._spans.item(shard), table.starts.item(shard)
            end = start + table.samples.item(shard)
            near = range(max(first - span, start), min(first + 2 * span, end), span)
            wanted.update((shard, one, min(one + span, end)) for one in near)
        return sorted(wanted)

    def _load(self, storage: Storage, wanted: list[tuple[int, int, int]]) -> dict[int, Chunk]:
        """Together, so that their indexes are fetched side by side."""
        chosen = [self._selection.chosen.get(first, end - first) for _, first, end in wanted]
        own = [
            first + np.flatnonzero(rows) for (_, first, _), rows in zip(wanted, chosen, strict=True)
        ]
        records, objects, faults = self._describe(storage, np.concatenate(own))
        chunks, start = {}, 0
        for (shard, first, _), is_chosen, places in zip(wanted, chosen, own, strict=True):
            rows = slice(start, start := start + len(places))
            entries = np.cumsum(is_chosen) * is_chosen * self._turns
            numbers = np.concatenate([self._blank(), records[rows].view(np.int64)])
            things = np.concatenate([np.full((1, *objects.shape[1:]), None), objects[rows]])
            things[0, :, _KEY], things[..., _SHARD] = "", redact(self._table.shards[shard].url)
            chunks[first] = Chunk(
                entries,
                numbers.reshape(-1, self._record.itemsize // 8),
                things.reshape(-1, things.shape[-1]),
                {
                    (row + 1) * self._turns + turn: faults[rows.start + row, turn]
                    for row, turn in np.argwhere(records["status"][rows] == UNUSABLE).tolist()
                },
            )
        return chunks

    def _blank(self) -> np.ndarray:
        record = np.zeros((1, self._turns), self._record)
        record["status"] = GONE
        for name in self._slots:
            record[f"field {name}"]["tar"] = -1
        return record.view(np.int64)

    def _describe(
        self, storage: Storage, places: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, dict[tuple[int, int], tuple[str, str]]]:
        """(places, turns) of records and of objects, and by position and turn the faults."""
        table, packets = self._table, [None]
        own, keys = self._reader.read(storage, table, places, packets)
        parts = [own]
        for join in table.joins:
            parts.append(self._reader.read(storage, join.table, join.places[places], packets)[0])
        drift = read_drift(storage, table, self._fields, places)
        columns = self._read_columns(storage, places)
        values = [_objects(columns[name].to_pylist()) for name in self._columns]
        is_gone = np.isin(places, self._excluded) | (keys == "")
        records, objects = np.zeros((len(places), self._turns), self._record), []
        faults = {}
        for turn in range(self._turns):
            turns, entries = np.full(len(places), turn), records[:, turn]
            members = overlaid(table.sets, parts, turns).unshared()
            for name, slots in self._slots.items():
                found = members.of_field(self._fields[name], slots)
                found["tar"][found["offset"] == 0] = -1
                entries[f"field {name}"] = found
            entries["shape"], pairing, _ = measure(self._fields, members, drift)
            if drift is not None:
                entries["drift"] = drift
            matches = [self._selection.match(layout) for layout in members.layouts]
            unsuited = np.array([bool(one.faulty_field) for one in matches])[members.layout_ids]
            is_unusable = unsuited
            if pairing and self._pairing:
                is_unusable = unsuited | pairing.unfit
            nulls = self._selection.nulls.find(len(places), columns, members)
            entries["status"] = np.any([is_unusable, *nulls.values()], axis=0) * UNUSABLE
            entries["status"][is_gone] = GONE
            if table.has_later_versions:
                entries["status"][self._have_changed(storage, places, turns, entries)] = GONE
            for row in np.flatnonzero(entries["status"] == UNUSABLE).tolist():
                if not is_unusable[row]:
                    name = next(name for name, is_null in nulls.items() if is_null[row])
                    cause = f"is missing: {self._fields[name].member!r} has no value"
                    faults[row, turn] = name, cause
                elif pairing and not unsuited[row]:
                    faults[row, turn] = pairing.fault(row)
                else:
                    faults[row, turn] = self._fault(members, row, places.item(row))
            tables = [_objects(packets)[entries[f"field {n}"]["packets"]] for n in self._clips]
            own_values = self._of_turn(values, turn)
            objects.append(np.column_stack([keys, keys, *own_values, *tables]))
        return records, np.stack(objects, axis=1), faults

    def _read_columns(self, storage: Storage, places: np.ndarray) -> dict[str, Any]:
        found = self._table.read_columns(storage, places, self._columns)
        if self._encoded:  # a joined set's
            join = self._table.joins[self._encoded - 1]
            found[GEOMETRY] = joined_column(storage, join, places, GEOMETRY)
        return found

    def _of_turn(self, values: list[np.ndarray], turn: int) -> list[np.ndarray]:
        """The columns, with the geometry of only this turn's variant."""
        if self._encoded is None:
            return values
        start = turn % self._table.sets[self._encoded].manifest.variants * GEOMETRY_BYTES
        own = [every and every[start : start + GEOMETRY_BYTES] for every in values[-1]]
        return [*values[:-1], _objects(own)]

    def _have_changed(
        self, storage: Storage, places: np.ndarray, turns: np.ndarray, entries: np.ndarray
    ) -> np.ndarray:
        """Members that come from a later version may no longer fit the batches of the plan."""
        planned = self._table.shapes(storage, places, turns).unshared()
        changed = np.zeros(len(places), bool)
        for name, slots in self._slots.items():
            then, now = planned.of_field(self._fields[name], slots), entries[f"field {name}"]
            differs = (then["first_axis"] > 1) & (then["first_axis"] != now["first_axis"])
            for side in ("height", "width", "frames"):
                differs |= then[side] != now[side]
            changed |= differs.any(axis=1)
        return changed

    def _fault(self, members: MemberRecords, row: int, place: int) -> tuple[str, str]:
        layout, start = members.layouts[members.layout_ids[row]], members.starts[row]
        positions, field, cause = self._selection.match(layout)
        assert field
        for join in self._table.joins if not layout else ():
            if join.places[place] == ABSENT:
                advice = ": run `precompute` again" if join.table.manifest.source else ""
                return field, f"has no partner in {join.label}{advice}"
        forms = members.records["form"][start : start + len(layout)].tolist()
        own = [self._reader.forms.values[form].fault for form in forms]
        if own and own[0] and len(set(own)) == 1:  # That explains its missing members too.
            return field, own[0]
        if cause:
            return field, cause
        cause = own[positions[field][0]] or ""
        if advice := advice_on_old_index(self._table.manifest.format):
            cause += ("." if ":" in cause else ":") + advice.rstrip(".")
        return field, cause


def _set_with_geometry(table: Table, fields: Mapping[str, Field]) -> int | None:
    """The position in `table.sets` of the one whose latents lead, if it says what was encoded."""
    for name in leading_fields(fields)[-1:]:
        for position, one in reversed(list(enumerate(table.sets))):
            if one.has_members_of(fields[name]):
                return position if one.has_column(GEOMETRY) else None
    return None


def _has_clips(field: Field, table: Table) -> bool:
    layouts = table.layouts
    return any(one[at].kind == "video" for one in layouts for at in find_members(field, one))


def _objects(values: Sequence[Any]) -> np.ndarray:
    """One entry for each, also if they are lists."""
    return np.fromiter(values, object, len(values))
