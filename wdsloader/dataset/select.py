"""Which samples of one version a loader uses, and what the plan needs to know of them."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from wdsloader.dataset.format.index import Layout
from wdsloader.dataset.format.shapes import EXTENT, SHAPE, Shapes
from wdsloader.dataset.format.table_files import read_ranges
from wdsloader.dataset.join import Joined
from wdsloader.dataset.snapshot import LIVE, Snapshot
from wdsloader.dataset.where import Filter
from wdsloader.errors import DataError, logger
from wdsloader.fields.field import Field
from wdsloader.fields.member_matching import Match, find_members, leading_fields, match_layout
from wdsloader.plan.ordering import ranges, run_starts
from wdsloader.storage import ByteRange, Storage, join, redact

Source = Snapshot | Joined
Slices = Sequence[tuple[int, int, int]]  # a shard, and the start and stop of some of its samples

_MOST_SEARCHED_SAMPLES, _MOST_SEARCHED_SHARDS = 200_000, 200  # more would slow the start


def warn_of_unknown_keys(
    storage: Storage, source: Source, label: str, excluded: Collection[str]
) -> None:
    """A key in another form, such as 42 for 000000042, would exclude nothing."""
    shards = np.flatnonzero(source.samples).tolist()
    if source.samples.sum() > _MOST_SEARCHED_SAMPLES or len(shards) > _MOST_SEARCHED_SHARDS:
        return
    keys = source.read_columns(storage, shards, ["key"])["key"].to_pylist()
    known = {key.strip() for key in keys if key}
    if unknown := {key.strip() for key in excluded} - known - {""}:
        logger.warning(
            "%s: no sample has %d of the keys in exclude, such as %r. Its keys look like %r.",
            label, len(unknown), min(unknown), min(known, default=""),
        )  # fmt: skip


def match(fields: Mapping[str, Field], layout: Layout) -> Match:
    return match_layout(fields, layout) if layout else Match({}, "join", "has no partner")


class Selection:
    """A sample is *chosen* if it was not removed and meets `where`.

    The plan knows only those chosen samples that suit the fields, and numbers them in each shard.
    """

    def __init__(
        self,
        storage: Storage,
        source: Source,
        version: tuple[int, ...],
        fields: Mapping[str, Field],
        where: Filter | None,
    ) -> None:
        self.source, self.version, self._fields = source, version, fields
        self._leading = [fields[name] for name in leading_fields(fields)]
        self.matches = [match(fields, layout) for layout in source.layouts]
        usable = [one.faulty_field is None for one in self.matches]
        self._usable = np.array(usable, bool)
        self.counts = np.array(
            [sum([n for layout, n in own if usable[layout]]) for own in source.layout_counts],
            np.int64,
        )
        self.unusable_counts = source.samples - self.counts
        self._chosen: dict[int, np.ndarray] = {}  # as bits, for shards in which not all are
        self._old_shapes = self._find_old_shapes(storage)
        identity = hashlib.blake2b(source.manifest.digest.encode(), digest_size=8)
        for group in source.groups(None if where else np.flatnonzero(source.removed).tolist()):
            for rows in self._choose(storage, group, where):
                identity.update(rows.astype("<i8").tobytes())
        identity.update(self.counts.astype("<i8").tobytes())
        self.identity = identity.hexdigest()

    def plans_like(self, other: "Selection") -> bool:
        is_same = self.identity == other.identity
        return is_same and self.source.shape_files() == other.source.shape_files()

    def _choose(
        self, storage: Storage, group: list[int], where: Filter | None
    ) -> Iterator[np.ndarray]:
        """Count these shards' samples. Yields the rows of each shard that loses some."""
        source = self.source
        chosen = usable = source.status(storage, group) == LIVE
        if where and len(chosen):
            columns = source.read_columns(storage, group, where.columns)
            where.check(columns, lambda: source.column_names(storage, group[0]))
            shapes = self._whole_shapes(storage, group) if where.needs_shapes else None
            chosen = usable = where.keeps(columns, shapes, chosen)
        if self.unusable_counts[group].any():
            usable = chosen & self._usable_rows(storage, group)
        start = 0
        for number, samples in zip(group, source.samples[group].tolist(), strict=True):
            own = slice(start, start := start + samples)
            rows, count = usable[own].nonzero()[0], np.count_nonzero(chosen[own])
            self.counts[number], self.unusable_counts[number] = len(rows), count - len(rows)
            if count < samples:
                self._chosen[number] = np.packbits(chosen[own])
            if len(rows) < samples:
                yield rows

    def chosen(self, number: int) -> np.ndarray:
        samples = int(self.source.samples[number])
        if number in self._chosen:
            return np.unpackbits(self._chosen[number], count=samples).view(bool)
        return np.ones(samples, bool)

    def rows(self, storage: Storage, number: int) -> np.ndarray:
        """The stored row of each of the shard's planned samples."""
        chosen = self.chosen(number)
        if self.unusable_counts[number]:
            chosen &= self._usable_rows(storage, [number])
        return np.flatnonzero(chosen)

    def _usable_rows(self, storage: Storage, group: list[int]) -> np.ndarray:
        if self._old_shapes:
            return self._usable.take(self._whole_shapes(storage, group)["layout"], mode="clip")
        shapes = self.source.shapes(storage, group)
        return self._usable[shapes.layout_ids][shapes.variants]

    def _whole_shapes(self, storage: Storage, group: list[int]) -> np.ndarray:
        if self._old_shapes:
            whole = [(number, 0, int(self.source.samples[number])) for number in group]
            return self._read_old_shapes(storage, whole)
        parts = self.source.shapes_in_parts(storage, group)
        return np.concatenate([shapes.leading(self._leading) for _, shapes in parts])

    def shapes(self, storage: Storage, slices: Slices) -> np.ndarray:
        """A `SHAPE` for each sample of the slices."""
        if not self._old_shapes:
            return self._measure(storage, slices, SHAPE, lambda one: one.leading(self._leading))
        if (self.counts == self.source.samples)[[number for number, _, _ in slices]].all():
            return self._read_old_shapes(storage, slices)
        wanted = _Wanted(slices)
        found = np.empty(wanted.lengths.sum(), SHAPE)
        for group in self.source.groups(wanted.shards):
            shapes = self._whole_shapes(storage, group)
            usable = self._usable.take(shapes["layout"], mode="clip")
            places, rows = self._pick(wanted, group, usable)
            found[places] = shapes[rows]
        return found

    def extents(self, storage: Storage, slices: Slices, name: str) -> np.ndarray:
        """(samples, most members) of `EXTENT` for one field; zeros where a sample has fewer."""
        field = self._fields[name]
        count = max((len(find_members(field, one)) for one in self.source.layouts), default=0)
        kind = np.dtype((EXTENT, (max(count, 1),)))
        return self._measure(
            storage, slices, kind, lambda one: one.members(field, max(count, 1))[one.variants]
        )

    def _measure(
        self, storage: Storage, slices: Slices, kind: np.dtype, of: Callable[[Shapes], np.ndarray]
    ) -> np.ndarray:
        wanted = _Wanted(slices)
        found = np.empty(wanted.lengths.sum(), kind)
        for group in self.source.groups(wanted.shards):
            for part, shapes in self.source.shapes_in_parts(storage, group):
                unusable = self.unusable_counts[part].any()
                usable = self._usable[shapes.layout_ids][shapes.variants] if unusable else None
                places, rows = self._pick(wanted, part, usable)
                found[places] = of(shapes.take(rows))
        return found

    def _pick(
        self, wanted: "_Wanted", shards: list[int], usable: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The places in the result of these shards' samples, and their rows in the shards."""
        own = np.flatnonzero((wanted.shard >= shards[0]) & (wanted.shard <= shards[-1]))
        firsts = run_starts(self.counts[shards])[np.searchsorted(shards, wanted.shard[own])]
        rows = ranges(firsts + wanted.start[own], wanted.lengths[own])
        if (self.counts[shards] != self.source.samples[shards]).any():
            kept = np.concatenate([self.chosen(number) for number in shards])
            planned = np.flatnonzero(kept if usable is None else kept & usable)
            if len(planned) != self.counts[shards].sum():
                label = redact(self.source.urls[shards[0]])
                raise DataError(f"{label}: its shapes file is damaged; run `wdsloader index`")
            rows = planned[rows]
        return ranges(wanted.places[own], wanted.lengths[own]), rows

    def _find_old_shapes(self, storage: Storage) -> tuple[ByteRange, np.ndarray] | None:
        """The shapes file of format 1, if it is there and was taken from our leading fields."""
        source, leading = self.source, self._leading
        file = source.manifest.shapes
        if not (isinstance(source, Snapshot) and file and file.path and leading):
            return None
        if (file.members, file.kind) != ([field.member for field in leading], leading[0].kind):
            return None
        url, size = join(source.homes[0].folder, file.path), source.samples.sum() * SHAPE.itemsize
        if not (info := storage.stat(url)) or info.size != size:
            return None
        return ByteRange(url, 0, 0, info.size), run_starts(source.samples)

    def _read_old_shapes(self, storage: Storage, slices: Slices) -> np.ndarray:
        assert self._old_shapes
        (file, starts), size = self._old_shapes, SHAPE.itemsize
        wanted = [
            file._replace(offset=(int(starts[number]) + start) * size, length=(stop - start) * size)
            for number, start, stop in slices
        ]
        return np.frombuffer(b"".join(read_ranges(storage, wanted)), SHAPE)


class _Wanted:
    """Slices as arrays, with each one's place in the result."""

    def __init__(self, slices: Slices) -> None:
        self.shard, self.start, stop = np.array(slices, np.int64).reshape(-1, 3).T
        self.lengths = stop - self.start
        self.places, self.shards = run_starts(self.lengths), np.unique(self.shard).tolist()
