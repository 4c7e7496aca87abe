"""An opened data set: what the plan is told of its samples, and what it takes to read them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from wdsloader.basics.ragged import grouped
from wdsloader.dataset.computed.draws import check_same_draws, with_encoded_texts
from wdsloader.dataset.computed.freshness import check_fresh, columns_in_use
from wdsloader.dataset.format.manifest import digest_of
from wdsloader.dataset.format.member_records import MemberRecords, most_members
from wdsloader.dataset.format.scan import stat_shard
from wdsloader.dataset.format.shapes import EXTENT, SHAPE
from wdsloader.dataset.format.table_files import SEGMENT_ROWS
from wdsloader.dataset.gather.chunk_cache import ChunkCache
from wdsloader.dataset.gather.gatherer import GONE, Gathered, Gatherer
from wdsloader.dataset.join import JoinedSets
from wdsloader.dataset.select.drift import read_drift
from wdsloader.dataset.select.exclude import excluded_places
from wdsloader.dataset.select.fields import check_fields, settle_fields
from wdsloader.dataset.select.prompts import reads_txt
from wdsloader.dataset.select.selection import RowSelection, measure
from wdsloader.dataset.select.where import parse_where
from wdsloader.dataset.shards import Shards
from wdsloader.dataset.table import Table
from wdsloader.dataset.watch import Watch
from wdsloader.errors import DataError, Skip
from wdsloader.fields.field import Field, parse_fields
from wdsloader.fields.member_matching import leading_fields
from wdsloader.fields.pairing import aligned_fields
from wdsloader.storage import Storage, is_remote, redact

_CHECKED_AT_OPEN = 2_000  # with more shards than this, each is checked when it is first read

# The number of each manifest: those of the data set's folders, then those of its joined sets.
VersionNumbers = tuple[int, ...]
Purpose = Literal["reading", "encoding", "training"]


class Dataset:
    """One version of one `Shards`, with its fields and filter. Samples are named by their places.

    What is selected, and its shapes, never change, so all ranks that open one version make one
    plan. A sample that is taken down later stays in the plan, and `gather` makes it a filler.

    Args:
        agree: Is given the newest version, and returns the one that all ranks open.
        purpose: For `"reading"`, every sample that has the fields is usable, and an old version is
            shown as it was, less what has been purged. For `"encoding"`, a sample's pictures must
            pair too, and results that are out of date are refused. `"training"` also leaves out
            validation and test rows.

    Attributes:
        label: What the user typed, safe to show. `name` is the data set's in a mix.
        samples: The rows of each shard, whose first place is in `starts`.
        counts: The selected rows of each shard, and `unusable_counts` those lost to bad data.
        fields: With their kinds and members settled. `given_fields` are as the user wrote them.
        matches: For each of `layouts`, the members that the fields read.
        excluded: The places of the keys in `Shards(exclude=)`.
    """

    def __init__(
        self,
        storage: Storage,
        shards: Shards,
        cache: ChunkCache | None = None,
        agree: Callable[[VersionNumbers], VersionNumbers] = lambda newest: newest,
        *,
        purpose: Purpose = "reading",
    ) -> None:
        cache = cache or ChunkCache()
        self._is_for_training = purpose == "training"
        self._needs_pairs = purpose != "reading"

        self._sets, self.version, table = _open_agreed(storage, shards, agree)
        self._sets.refuse_copies(table)
        for one in table.sets:
            _check_sizes(storage, one, cache.datasets)
        self.table = table
        self.label = self._sets.located.label
        self.name = shards.name or self._sets.located.name
        self.weight = shards.weight
        self.samples, self.starts, self.layouts = table.samples, table.starts, table.layouts
        self.variants = table.variants

        self.given_fields = parse_fields(shards.fields)
        fields = settle_fields(storage, table, shards.fields)
        if purpose != "reading":
            self._check_results(storage, shards, fields)
        self.fields = with_encoded_texts(storage, table, fields)
        self.leading = leading_fields(self.fields)
        self.columns = sorted({name for field in self.fields.values() for name in field.columns})
        check_fields(self.label, table, self.fields)

        selection = self._select(storage, table, shards.where)
        selection.labels.refuse_typos(storage, table, self.label)
        self._selection = selection
        self.counts = selection.counts
        self.matches = [selection.match(layout) for layout in table.layouts]
        self.excluded = excluded_places(storage, table, self.label, shards.exclude or ())
        self.unusable_counts = self._count_unusable()

        self._gatherer = Gatherer(
            table, selection, self.fields, self.columns, self.excluded, cache, self._needs_pairs
        )
        self._followed = table.followed
        has_remote_folder = any(is_remote(snapshot.folder) for snapshot in self._followed)
        self._watch = Watch(self._follow, has_remote_folder)

    def _check_results(self, storage: Storage, shards: Shards, fields: Mapping[str, Field]) -> None:
        """Those of `precompute`, which must fit their inputs and each other."""
        columns = columns_in_use(shards, fields, training=self._is_for_training)
        reads_prompt = any(map(reads_txt, fields.values()))
        is_pinned = shards.version is not None
        check_fresh(storage, self.table, columns, reads_prompt, is_pinned)
        check_same_draws(self.table, fields)

    def _count_unusable(self) -> np.ndarray:
        """For each shard. A bad sample that the user has excluded is no loss."""
        counts = self._selection.unusable_counts.copy()
        shards, _ = self.table.locate(self.excluded)
        for shard in np.unique(shards).tolist():
            counts[shard] = len(self._unusable_places(shard))
        return counts

    def _select(self, storage: Storage, table: Table, where: Any) -> RowSelection:
        return RowSelection(
            storage,
            table,
            self.label,
            self.fields,
            parse_where(where),
            training=self._is_for_training,
            pairing=self._needs_pairs,
        )

    def digest(self, shards: int) -> str:
        """The identity of so many of its first shards, which no change to the set alters."""
        return digest_of(shard.record for shard in self.table.shards[:shards])

    @property
    def holds_out(self) -> bool:
        """Whether validation and test rows are left out."""
        return self._selection.holds_out

    def selected(self, shard: int) -> np.ndarray:
        """For each row of a shard, whether it is live, meets the filter and is usable."""
        return self._selection.selected.get(self.starts.item(shard), self.samples.item(shard))

    def chosen(self, shard: int) -> np.ndarray:
        """`selected`, with the unusable rows."""
        return self._selection.chosen.get(self.starts.item(shard), self.samples.item(shard))

    def selected_bits(self) -> np.ndarray:
        """`selected` for all places, as `np.packbits` gives it."""
        return self._selection.selected.packed

    def selected_by(self, storage: Storage, where: Any, version: Sequence[int]) -> np.ndarray:
        """The `selected_bits` of another filter on an earlier version, in this version's places."""
        if any(then > now for then, now in zip(version, self.version, strict=False)):
            raise DataError(f"{self.label}: an older version of it was opened")
        earlier = self._sets.open(storage, version, checks=False)
        count = len(earlier.shards)
        if digest_of(shard.record for shard in earlier.shards) != self.digest(count):
            raise DataError(f"{self.label}: its earlier version has other shards")
        selected = self._select(storage, earlier, where).selected.packed
        added_since = len(self.selected_bits()) - len(selected)
        return np.pad(selected, (0, added_since))

    def shapes(
        self, storage: Storage, places: np.ndarray, turns: np.ndarray | None = None
    ) -> np.ndarray:
        """A `SHAPE` for each sample: what the resize policy is given.

        Here and below, `turns` choose the variant that each sample of a computed set shows.
        """
        shapes = np.empty(len(places), SHAPE)
        measured = [self.fields[name] for name in (*self.leading, *aligned_fields(self.fields))]
        for positions, members in self._in_parts(storage, places, turns, measured):
            drift = read_drift(storage, self.table, self.fields, places[positions])
            shapes[positions] = measure(self.fields, members, drift)[0]
        return shapes

    def extents(
        self, storage: Storage, places: np.ndarray, name: str, turns: np.ndarray | None = None
    ) -> np.ndarray:
        """(samples, slots) of `EXTENT` for one field; zeros where a sample has fewer members."""
        field = self.fields[name]
        extents = np.empty((len(places), most_members(field, self.layouts)), EXTENT)
        for positions, members in self._in_parts(storage, places, turns, [field]):
            extents[positions] = members.of_field(field, extents.shape[1]).take(members.which, 0)
        return extents

    def parts_of(self, places: np.ndarray) -> np.ndarray:
        """A number for each. The shapes of one part are read together, and fit the memory."""
        return (places // SEGMENT_ROWS).astype(np.uint16)  # which NumPy sorts in one pass

    def _in_parts(
        self, storage: Storage, places: np.ndarray, turns: np.ndarray | None, fields: list[Field]
    ) -> Iterator[tuple[np.ndarray, MemberRecords]]:
        for _, positions in grouped(self.parts_of(places)):
            own = None if turns is None else turns[positions]
            yield positions, self.table.shapes(storage, places[positions], own, fields)

    def gather(
        self, storage: Storage, places: np.ndarray, turns: np.ndarray | None = None
    ) -> Gathered:
        """A sample that is not chosen, or has been taken down since, is `GONE`."""
        taken = self.taken_down(storage, places)
        rows = self._gatherer.gather(storage, places, turns)
        if taken is not None:
            rows.status[taken] = GONE
            rows.key[taken] = ""
        return rows

    def skip(self, storage: Storage, place: int, turn: int = 0) -> Skip | None:
        """Why a sample is `UNUSABLE`."""
        return self._gatherer.skip(storage, place, turn)

    def left_out(self, storage: Storage, shards: Iterable[int]) -> Iterator[Skip]:
        """The chosen samples of these shards that are unusable, and not excluded."""
        for shard in shards:
            places = self._unusable_places(shard).tolist()
            yield from filter(None, (self.skip(storage, place) for place in places))

    def _unusable_places(self, shard: int) -> np.ndarray:
        rows = np.flatnonzero(self.chosen(shard) & ~self.selected(shard))
        if not len(rows):
            return rows
        return np.setdiff1d(self.starts[shard] + rows, self.excluded)

    def taken_down(self, storage: Storage, places: np.ndarray) -> np.ndarray | None:
        """Which of them were taken down since this version, as of a minute ago at most.

        None if no sample of the set was.
        """
        self._watch.look_if_due(storage)
        return self.table.taken_down(places)

    def begin_epoch(self) -> None:
        """Its first batch waits to learn of every takedown up to now."""
        self._watch.begin_epoch()

    def refresh(self, storage: Storage) -> bool:
        """Look for a later version now. Says whether there is any, so members may have moved."""
        self._watch.look(storage)
        return self.table.has_later_versions

    def _follow(self, storage: Storage) -> None:
        self.table.refresh(storage)
        if (followed := self.table.followed) != self._followed:
            self._gatherer.forget()
            self._followed = followed


def _open_agreed(
    storage: Storage, shards: Shards, agree: Callable[[VersionNumbers], VersionNumbers]
) -> tuple[JoinedSets, VersionNumbers, Table]:
    sets = JoinedSets(storage, shards)
    version = agree(sets.wanted)
    if any(agreed > seen for agreed, seen in zip(version, sets.newest, strict=False)):
        sets = JoinedSets(storage, shards)  # Another rank looked later than this one.
    table = sets.open(storage, version)
    if version != sets.newest:
        table.refresh(storage)
    return sets, version, table


def _check_sizes(storage: Storage, table: Table, datasets: int) -> None:
    """Of local tars. The data sets of a mix share the number that may be looked at."""
    share = _CHECKED_AT_OPEN / (2 * datasets - 1)
    if len(table.shards) > share:
        return
    for snapshot, number, record, url in table.shards:
        if not snapshot.folder or is_remote(url) or record.retired:
            continue
        info = storage.stat(snapshot.file(number))
        if info and info.size == record.size:
            continue
        table.refresh(storage)
        if not snapshot.newest.has_tar(record):  # A purge or a clean-up has come between.
            continue
        size = stat_shard(storage, url).size
        cause = "is truncated or was replaced" if size < record.size else "has changed"
        raise DataError(
            f"{redact(url)}: the shard {cause}: it has {size:,} bytes, and the manifest says "
            f"{record.size:,}. If that is intended, run `wdsloader index` on its folder."
        )
