"""The way from a planned sample to its members, in the version that a job opened."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from wdsloader.dataset.entries import Entries
from wdsloader.dataset.format.index import Layout
from wdsloader.dataset.join import Joined
from wdsloader.dataset.open_shards import CHUNK_ROWS, Chunk, OpenShards
from wdsloader.dataset.sample import Sample
from wdsloader.dataset.select import Selection, match
from wdsloader.dataset.snapshot import LIVE, Shard
from wdsloader.errors import Skip, Withdrawn
from wdsloader.fields.field import Field
from wdsloader.fields.member_matching import Match, leading_fields
from wdsloader.storage import Storage, redact

OLD_INDEXES = " An older release indexed this set, and `wdsloader index` may find more."


class Place(NamedTuple):
    """A sample as the plan knows it. View 0 is the version that was opened."""

    view: int
    shard: int
    row: int


class Gone(NamedTuple):
    """A sample that is excluded, or was removed and so has no key."""

    shard: str
    key: str = ""


class Found(NamedTuple):
    sample: Sample | Skip | Gone
    shape: tuple[Any, ...]  # the fields of a `SHAPE`


class SampleFinder:
    """`views` are the versions that plans come from. The first is the one that is read."""

    def __init__(
        self,
        views: Sequence[Selection],
        fields: Mapping[str, Field],
        excluded: Collection[str],
        at_hand: OpenShards,
    ) -> None:
        self.views, self.source, self._excluded = views, views[0].source, excluded
        self.fields, self.leading = fields, leading_fields(fields)
        self.columns = sorted({name for field in fields.values() for name in field.columns})
        self._open, self._token = at_hand, object()
        self._matches: dict[Layout, Match] = {}

    def find(self, storage: Storage, places: Sequence[Place]) -> list[Found]:
        """Planned samples. The indexes that are not at hand are fetched together."""
        keys = [(self._token, view, shard, row // CHUNK_ROWS) for view, shard, row in places]
        chunks: dict[Hashable, Chunk | None] = {key: self._open.get(key) for key in set(keys)}
        if missing := [key[1:] for key in keys if chunks[key] is None]:
            chunks |= self._load(storage, missing)
        found = []
        for place, key in zip(places, keys, strict=True):
            chunk, row = chunks[key], place.row % CHUNK_ROWS
            assert chunk
            sample: Sample | Skip | Gone
            if chunk.entries and (position := chunk.places.item(row)) >= 0:
                again = partial(self._find_again, place, chunk.number)
                sample = self._sample(chunk.entries, position, again)
            else:
                sample = Gone(redact(self.views[place.view].source.urls[place.shard]))
            shape = chunk.shapes.item(row)
            if isinstance(sample, Sample):
                sample = self._of_planned_size(sample, shape[:2])
            found.append(Found(sample, shape))
        return found

    @property
    def _crops_pairs(self) -> bool:
        return any(field.fit in ("crop", "measured") for field in self.fields.values())

    def _of_planned_size(self, sample: Sample, planned: tuple[int, ...]) -> Sample | Skip:
        """A damaged shapes file of format 1, or a corrected index, may disagree with the plan."""
        sizes = [(m.height, m.width) for name in self.leading for m in sample.members[name][:1]]
        if not sizes or planned in sizes or self._crops_pairs:
            return sample
        cause = (
            f"is not the size that it was planned with: {sizes[0]}, not {planned}. It was "
            "indexed again, or the shapes file is damaged, which `wdsloader index` mends"
        )
        return Skip(redact(sample.url), sample.key, self.leading[0], cause)

    def _load(self, storage: Storage, missing: list[tuple[int, int, int]]) -> dict[Hashable, Chunk]:
        """These chunks and their neighbours, since opening a large index is slow."""
        parts: dict[tuple[int, int], set[int]] = {}
        for view, shard, part in missing:
            last = (int(self.views[view].counts[shard]) - 1) // CHUNK_ROWS
            near = range(max(part - 1, 0), min(part + 1, last) + 1)
            parts.setdefault((view, shard), set()).update(near)
        loaded: dict[Hashable, Chunk] = {}
        for view in {view for view, _ in parts}:
            wanted = {shard: sorted(own) for (one, shard), own in parts.items() if one == view}
            for shard, part, chunk in self._chunks(storage, self.views[view], wanted):
                self._open.add((self._token, view, shard, part), chunk)
                loaded[self._token, view, shard, part] = chunk
        return loaded

    def _chunks(
        self, storage: Storage, view: Selection, wanted: dict[int, list[int]]
    ) -> Iterator[tuple[int, int, Chunk]]:
        slices = [
            (shard, part * CHUNK_ROWS, min((part + 1) * CHUNK_ROWS, int(view.counts[shard])))
            for shard, parts in wanted.items()
            for part in parts
        ]
        ends = np.cumsum([stop - start for _, start, stop in slices])
        shapes = dict(zip(slices, np.split(view.shapes(storage, slices), ends[:-1]), strict=True))
        is_opened = view is self.views[0]
        numbers, rows, kept = {}, {}, {}
        for shard in wanted:
            number = shard if is_opened else self.number_now(view.source.shards[shard])
            own, every = [one for one in slices if one[0] == shard], view.rows(storage, shard)
            numbers[shard], stored = number, np.concatenate([every[a:b] for _, a, b in own])
            kept[shard] = np.full(len(stored), number >= 0)
            if number >= 0 and not is_opened:
                planned = np.concatenate([shapes[one] for one in own])
                kept[shard] = self._are_unchanged(storage, number, stored, planned)
            if kept[shard].any():
                rows[number] = stored
        entries = dict(self.source.entries(storage, rows, self.columns))
        done = dict.fromkeys(wanted, 0)
        for shard, start, stop in slices:
            places = np.arange(done[shard], done[shard] + stop - start)
            done[shard] += stop - start
            opened = entries.get(numbers[shard])
            there = kept[shard][places] & (~opened.purged[places] if opened else False)
            chunk = Chunk(
                numbers[shard],
                opened,
                np.where(there, places, -1),
                shapes[shard, start, stop].copy(),
            )
            yield shard, start // CHUNK_ROWS, chunk

    def number_now(self, earlier: Shard) -> int:
        """A shard's number in the version that is read, even if it was renamed; or else -1."""
        return self._numbers.get(earlier.name, self._numbers.get(earlier.record.digest, -1))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        shards = list(enumerate(self.source.shards))
        return {s.record.digest: n for n, s in shards} | {s.name: n for n, s in shards}

    def _are_unchanged(
        self, storage: Storage, number: int, rows: np.ndarray, planned: np.ndarray
    ) -> np.ndarray:
        """Whether samples of an earlier version are still there, and still fit their batches."""
        leading = [self.fields[name] for name in self.leading]
        now = self.source.shapes(storage, [number]).take(rows).leading(leading)
        sides = ["height", "width", "frames"]
        return (self.source.status(storage, [number])[rows] == LIVE) & (
            now[sides] == planned[sides]
        )

    def _find_again(self, place: Place, number: int, storage: Storage) -> Sample | None:
        self.source.follow_purges(storage)
        if not self.source.was_purged(number):
            return None
        self._open.forget((self._token, place[0], place[1], place[2] // CHUNK_ROWS))
        sample = self.find(storage, [place])[0].sample
        if not isinstance(sample, Sample):
            raise Withdrawn("was purged")
        for part in sample.byte_ranges():
            storage.forget(part.url)
        return sample

    def _sample(
        self, entries: Entries, position: int, again: Callable[[Storage], Sample | None] | None
    ) -> Sample | Skip | Gone:
        url, key, layout, members, tar, elsewhere = entries.entry(position)
        if key in self._excluded:
            return Gone(redact(url), key)
        if (matched := self._matches.get(layout)) is None:
            matched = self._matches[layout] = match(self.fields, layout)
        places, faulty_field, cause = matched
        if faulty_field:
            cause = cause or members[places[faulty_field][0]].fault or ""
            # A sample that is in doubt as a whole explains its missing members too.
            if members and all(m.fault and m.fault == members[0].fault for m in members):
                cause = members[0].fault or cause
            if self.source.manifest.format == 1 and matched.cause is None:
                cause += ("." if ":" in cause else ":") + OLD_INDEXES.rstrip(".")
            return Skip(redact(url), key, faulty_field, cause)
        columns = {name: values[position].as_py() for name, values in entries.columns.items()}
        by_field = {name: [members[place] for place in found] for name, found in places.items()}
        return Sample(url, tar, key, by_field, columns, elsewhere, again)

    def stored_order(self, storage: Storage, number: int) -> Iterator[Sample | Skip]:
        """A shard's chosen samples, with those that don't suit the fields in their places."""
        view = self.views[0]
        rows = view.rows(storage, number)
        skips = dict(self._left_out(storage, number, rows))
        planned = (
            found.sample
            for start in range(0, len(rows), CHUNK_ROWS)
            for found in self.find(
                storage, [Place(0, number, row) for row in range(len(rows))[start:][:CHUNK_ROWS]]
            )
        )
        for row in np.flatnonzero(view.chosen(number)).tolist():
            sample = skips[row] if row in skips else next(planned)
            if isinstance(sample, Sample | Skip):
                yield sample

    def left_out(self, storage: Storage, numbers: Iterable[int]) -> Iterator[Skip]:
        """The samples of these shards that don't suit the fields."""
        for number in numbers:
            skips = self._left_out(storage, number, self.views[0].rows(storage, number))
            yield from (skip for _, skip in skips if skip)

    def _left_out(
        self, storage: Storage, number: int, planned: np.ndarray
    ) -> Iterator[tuple[int, Skip | None]]:
        rows = np.setdiff1d(np.flatnonzero(self.views[0].chosen(number)), planned)
        for _, entries in self.source.entries(storage, {number: rows} if len(rows) else {}, ()):
            for position, row in enumerate(rows.tolist()):
                skip = None if entries.purged[position] else self._sample(entries, position, None)
                if isinstance(skip, Skip) and isinstance(self.source, Joined):
                    partner = self.source.lacking(number, row)
                    skip = skip._replace(cause=f"has no partner in {partner}") if partner else skip
                yield row, skip if isinstance(skip, Skip) else None
