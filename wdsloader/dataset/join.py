"""Sets that were computed from the same data, read as if their members lay in one tar."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from wdsloader.dataset.entries import Entries, Entry
from wdsloader.dataset.format.index import Layout
from wdsloader.dataset.format.shapes import EXTENT, Shapes
from wdsloader.dataset.format.table_files import concatenate
from wdsloader.dataset.snapshot import LIVE, REMOVED, Snapshot
from wdsloader.errors import DataError
from wdsloader.plan.ordering import ranges, run_starts
from wdsloader.storage import Storage

_ABSENT, _TAKEN_DOWN = -1, -2


class Partner:
    """A joined set. `rows` has, for each row of the base, the place of its key here."""

    def __init__(self, storage: Storage, label: str, snapshot: Snapshot, keys: pa.Array) -> None:
        import pyarrow.compute as pc  # slow to import

        self.label, self.snapshot, self._ends = label, snapshot, np.cumsum(snapshot.samples)
        own, live = _keys(storage, snapshot, label)
        # Of a key that was computed again, the first match must be the row that is still there.
        order = np.argsort(~live, kind="stable")
        found = pc.index_in(keys, value_set=own.take(order), skip_nulls=True).fill_null(-1)
        places = np.append(np.where(live[order], order, _TAKEN_DOWN), _ABSENT)
        self.rows = places[np.asarray(found)]

    def locate(self, rows: np.ndarray) -> tuple[list[int], np.ndarray]:
        """The shards that hold these rows, and each row's place in those shards end to end."""
        shards = np.searchsorted(self._ends, rows, "right")
        numbers, which = np.unique(shards, return_inverse=True)
        samples = self.snapshot.samples
        within = rows - (self._ends - samples)[shards]
        return numbers.tolist(), run_starts(samples[numbers])[which] + within

    def places(self, rows: np.ndarray) -> Iterator[tuple[tuple[str, str], int] | None]:
        """Each row's tar, and its row there, which are the same in every version."""
        shards = np.searchsorted(self._ends, rows, "right").tolist()
        for shard, row in zip(shards, rows.tolist(), strict=True):
            record = self.snapshot.shards[shard].record if row >= 0 else None
            yield record and (record.identity, row - int(self._ends[shard]) + record.samples)


class Joined:
    """Like a `Snapshot` of the base. A sample that a partner lacks gets an empty layout."""

    def __init__(
        self, storage: Storage, label: str, base: Snapshot, others: Sequence[tuple[str, Snapshot]]
    ) -> None:
        self._base, self._starts = base, run_starts(base.samples)
        self.shards, self.urls, self.samples = base.shards, base.urls, base.samples
        self.manifest, self.groups = base.manifest, base.groups
        for name, other in others:
            root = base.manifest.source or base.manifest.lineage
            if other.manifest.source not in ("", root):
                raise DataError(
                    f"{name}: it was computed from other data than {label}, or from another build "
                    "of it, so its keys name other samples. Run `precompute` on this data."
                )
        keys, live = _keys(storage, base, label)
        self._partners = [Partner(storage, name, other, keys) for name, other in others]
        for partner in self._partners:
            live &= partner.rows != _TAKEN_DOWN
        self._live = live
        gone = np.concatenate([[0], np.cumsum(~live)])
        self.removed = gone[self._starts + self.samples] - gone[self._starts]
        self.layouts: list[Layout] = []
        self._numbers: dict[tuple[Layout, ...], int] = {}
        self.layout_counts: list[Sequence[Sequence[int]]] = []
        for group in self.groups():
            shapes = self.shapes(storage, group)
            for ids in np.split(shapes.layout_ids, np.cumsum(self.samples[group])[:-1]):
                self.layout_counts.append([p for p in enumerate(np.bincount(ids).tolist()) if p[1]])

    @property
    def columns(self) -> list[str]:
        return list({name: None for one in self.snapshots for name in one.columns})

    def column_names(self, storage: Storage, number: int) -> list[str]:
        return list(dict.fromkeys([*self._base.column_names(storage, number), *self.columns]))

    def shape_files(self) -> list[object]:
        return [(one.shape_files(), one.removed.tolist()) for one in self.snapshots]

    @property
    def snapshots(self) -> list[Snapshot]:
        return [self._base, *(partner.snapshot for partner in self._partners)]

    def with_base(self, storage: Storage, label: str, base: Snapshot) -> "Joined":
        return Joined(storage, label, base, [(one.label, one.snapshot) for one in self._partners])

    def partner_places(self, number: int) -> list[tuple[object, ...]]:
        """For each of a shard's rows, where its members lie in the other sets."""
        rows = self._rows([number])
        return list(zip(*(one.places(one.rows[rows]) for one in self._partners), strict=True))

    def _rows(self, numbers: Sequence[int]) -> np.ndarray:
        return ranges(self._starts[list(numbers)], self.samples[list(numbers)])

    def status(self, storage: Storage, numbers: Sequence[int]) -> np.ndarray:
        return np.where(self._live[self._rows(numbers)], LIVE, REMOVED)

    def lacking(self, number: int, row: int) -> str | None:
        """The first partner that lacks a sample."""
        place = self._starts[number] + row
        return next((one.label for one in self._partners if one.rows[place] < 0), None)

    def shapes(self, storage: Storage, numbers: Sequence[int]) -> Shapes:
        rows = self._rows(numbers)
        whole = np.all([partner.rows[rows] >= 0 for partner in self._partners], axis=0)
        parts = [self._base.shapes(storage, numbers).take(np.flatnonzero(whole))]
        for partner in self._partners:
            shards, places = partner.locate(partner.rows[rows[whole]])
            parts.append(partner.snapshot.shapes(storage, shards).take(places))
        layout_ids, starts = np.zeros(len(rows), np.int64), np.zeros(len(rows), np.int64)
        if not whole.all():
            layout_ids[~whole] = self._number(((),))
        own = [part.layout_ids[part.variants] for part in parts]
        code = np.zeros(whole.sum(), np.int64)
        for part, ids in zip(parts, own, strict=True):
            code = np.unique(code * len(part.layouts) + ids, return_inverse=True)[1]
        extents, used = [np.zeros(1, EXTENT)], 1
        for combination in range(code.max(initial=-1) + 1):
            which = np.flatnonzero(code == combination)
            layouts = tuple(p.layouts[ids[which[0]]] for p, ids in zip(parts, own, strict=True))
            firsts = [part.starts[part.variants[which]] for part in parts]
            slots = [parts[n].extents.take(firsts[n] + place) for n, place in overlay(layouts)]
            extents.append(np.stack(slots, axis=1).ravel())
            at = np.flatnonzero(whole)[which]
            layout_ids[at] = self._number(layouts)
            starts[at] = used + np.arange(len(which)) * len(slots)
            used += len(extents[-1])
        samples = np.arange(len(rows))
        return Shapes(self.layouts, samples, layout_ids, starts, np.concatenate(extents))

    def shapes_in_parts(
        self, storage: Storage, numbers: Sequence[int]
    ) -> Iterator[tuple[list[int], Shapes]]:
        yield list(numbers), self.shapes(storage, numbers)

    def _number(self, layouts: tuple[Layout, ...]) -> int:
        if layouts not in self._numbers:
            self._numbers[layouts] = len(self.layouts)
            self.layouts.append(tuple(layouts[n][place] for n, place in overlay(layouts)))
        return self._numbers[layouts]

    def read_columns(
        self, storage: Storage, numbers: Sequence[int], names: Sequence[str] | None
    ) -> dict[str, pa.ChunkedArray]:
        """The base's columns count, since the others hold copies that may be older."""
        names = ["key", *self.columns] if names is None else names
        theirs = self._partner_columns(names)
        found = self._base.read_columns(storage, numbers, [n for n in names if n not in theirs])
        for name, partner in theirs.items():
            rows = partner.rows[self._rows(numbers)]
            shards, places = partner.locate(rows[rows >= 0])
            values = partner.snapshot.read_columns(storage, shards, [name])[name]
            rows[rows >= 0] = places
            found[name] = values.take(pa.array(rows, mask=rows < 0))
        return found

    def _partner_columns(self, names: Sequence[str]) -> dict[str, Partner]:
        wanted = set(names) - set(self._base.columns)
        return {n: one for one in self._partners for n in wanted.intersection(one.snapshot.columns)}

    def entries(
        self, storage: Storage, wanted: Mapping[int, np.ndarray], columns: Sequence[str]
    ) -> Iterator[tuple[int, Entries]]:
        theirs = self._partner_columns(columns)
        own = [name for name in columns if name not in theirs]
        for number, base in self._base.entries(storage, wanted, own):
            joined = JoinedEntries(base)
            for partner in self._partners:
                rows = partner.rows[self._starts[number] + wanted[number]]
                names = [name for name, one in theirs.items() if one is partner]
                joined.add(storage, partner, rows, names)
            yield number, joined

    def follow_purges(self, storage: Storage) -> None:
        for snapshot in self.snapshots:
            snapshot.follow_purges(storage)

    def was_purged(self, number: int) -> bool:
        rows = self._rows([number])
        return self._base.was_purged(number) or any(
            one.snapshot.was_purged(shard)
            for one in self._partners
            for shard in one.locate(one.rows[rows][one.rows[rows] >= 0])[0]
        )


class JoinedEntries:
    def __init__(self, base: Entries) -> None:
        self._base, self.columns, self.purged = base, dict(base.columns), base.purged.copy()
        self._others: list[list[tuple[Entries, int] | None]] = []

    def add(self, storage: Storage, partner: Partner, rows: np.ndarray, names: list[str]) -> None:
        there = np.flatnonzero(rows >= 0)
        shards, places = partner.locate(rows[there])
        starts = run_starts(partner.snapshot.samples[shards])
        which = np.searchsorted(starts, places, "right") - 1
        wanted = {shard: places[which == n] - starts[n] for n, shard in enumerate(shards)}
        opened = dict(partner.snapshot.entries(storage, wanted, names))
        found: list[tuple[Entries, int] | None] = [None] * len(rows)
        for n, shard in enumerate(shards):
            self.purged[there[which == n]] |= opened[shard].purged
            for place, position in enumerate(there[which == n].tolist()):
                found[position] = opened[shard], place
        self._others.append(found)
        order = np.full(len(rows), -1)
        order[there[np.argsort(which, kind="stable")]] = np.arange(len(there))
        for name in names:
            values = concatenate(name, [opened[shard].columns[name] for shard in shards])
            self.columns[name] = values.take(pa.array(order, mask=order < 0))

    def entry(self, position: int) -> Entry:
        base, others = self._base.entry(position), [own[position] for own in self._others]
        if not all(others):
            return base._replace(layout=(), members=[])
        parts = [base, *(entries.entry(place) for entries, place in filter(None, others))]
        slots = [(parts[n], place) for n, place in overlay(tuple(part.layout for part in parts))]
        return base._replace(
            layout=tuple(part.layout[place] for part, place in slots),
            members=[part.members[place] for part, place in slots],
            elsewhere={part.layout[place].suffix: part.tar for part, place in slots},
        )


def overlay(layouts: Sequence[Layout]) -> list[tuple[int, int]]:
    """The set and place of each member, by suffix. A later file hides one of the same name."""
    last = {slot.suffix.partition(":")[0]: n for n, layout in enumerate(layouts) for slot in layout}
    return [
        (n, place)
        for _, n, place in sorted(
            (slot.suffix, n, place)
            for n, layout in enumerate(layouts)
            for place, slot in enumerate(layout)
            if last[slot.suffix.partition(":")[0]] == n
        )
    ]


def _keys(storage: Storage, snapshot: Snapshot, label: str) -> tuple[pa.ChunkedArray, np.ndarray]:
    """Every row's key, and whether it is still in the set."""
    import pyarrow.compute as pc

    groups = list(snapshot.groups())
    parts = [snapshot.read_columns(storage, group, ["key"])["key"] for group in groups]
    keys = concatenate("key", [part.cast(pa.large_string()) for part in [*parts, pa.nulls(0)]])
    live = np.concatenate(
        [np.ones(0, bool), *(snapshot.status(storage, g) == LIVE for g in groups)]
    )
    counts = pc.value_counts(keys.filter(live))
    if len(counts) < live.sum():
        key = counts.field("values")[int(np.argmax(counts.field("counts")))].as_py()
        raise DataError(
            f"{label}: several samples have the key {key!r}, so it can't be joined. "
            "`wdsloader build` repacks a set with unique keys."
        )
    return keys, live
