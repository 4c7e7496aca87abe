"""An opened data set: its fields, and the versions that its plans may come from."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from wdsloader.dataset.format.scan import stat_shard
from wdsloader.dataset.join import Joined
from wdsloader.dataset.open_shards import OpenShards
from wdsloader.dataset.origin import Origin
from wdsloader.dataset.sample import Sample
from wdsloader.dataset.sample_finder import OLD_INDEXES, Found, Place, SampleFinder
from wdsloader.dataset.select import Selection, Source, warn_of_unknown_keys
from wdsloader.dataset.shards import Shards
from wdsloader.dataset.snapshot import Snapshot
from wdsloader.dataset.versions.computed import warn_if_outdated
from wdsloader.dataset.where import Filter, parse_where
from wdsloader.errors import DataError, Skip, logger
from wdsloader.fields.field import Field, parse_fields
from wdsloader.fields.member_matching import (
    describe_suffixes,
    find_members,
    leading_fields,
    settle_kind,
)
from wdsloader.storage import Storage, is_remote

_CHECKED_AT_OPEN = 2_000  # with more shards than this, each is checked when it is first read

# The number of each manifest: those of the data set's folders, then those of its joined sets.
Version = tuple[int, ...]


class Dataset:
    """Plans may come from earlier versions, as *views*. Samples are read from the opened one.

    `agree` is given the newest version, and returns the one that all ranks open.
    """

    def __init__(
        self,
        storage: Storage,
        shards: Shards,
        at_hand: OpenShards | None = None,
        agree: Callable[[Version], Version] = lambda newest: newest,
    ) -> None:
        self._open = at_hand or OpenShards()
        self._where = parse_where(shards.where)
        newest = self._find_origins(storage, shards)
        own = len(self._origins[0].folders)
        self.version = agree((shards.version,) * own + newest[own:] if shards.version else newest)
        if any(agreed > seen for agreed, seen in zip(self.version, newest, strict=False)):
            newest = self._find_origins(storage, shards)
        located = self._origins[0].located
        self.label, self.name, self.weight = (
            located.label,
            shards.name or located.name,
            shards.weight,
        )
        self.source = source = self._source(storage, self.version)
        self.urls, self.manifest, self.layouts = source.urls, source.manifest, source.layouts
        if self.version != newest:
            source.follow_purges(storage)
        held = sum(record.samples - record.purged for record in self.manifest.shards)
        if located.stated_samples not in (None, held, self.manifest.samples):
            logger.warning(
                "%s: the manifest states %d samples, but its shards hold %d. All are read.",
                self.label, located.stated_samples, held,
            )  # fmt: skip
        fields = parse_fields(shards.fields)
        snapshots = source.snapshots if isinstance(source, Joined) else [source]
        self.fields = {name: _settled(name, field, snapshots) for name, field in fields.items()}
        self.leading = leading_fields(self.fields)
        self._check_fields()
        where = Filter(self._where, self.label) if self._where else None
        self.views = [Selection(storage, source, self.version, self.fields, where)]
        self._view_of = {self.version: 0}
        self.counts, self.unusable_counts = self.views[0].counts, self.views[0].unusable_counts
        self.matches, self.identity = self.views[0].matches, self.views[0].identity
        self._finder = SampleFinder(self.views, self.fields, shards.exclude or (), self._open)
        self._check_columns(storage, where)
        if shards.exclude:
            warn_of_unknown_keys(storage, source, self.label, shards.exclude)
        warn_if_outdated(
            storage, snapshots, self._finder.columns + (where.columns if where else [])
        )

    def _find_origins(self, storage: Storage, shards: Shards) -> Version:
        self._origins = [Origin(storage, shards.data, shards.index)]
        self._origins += [Origin(storage, place) for place in shards.joined]
        return tuple(number for origin in self._origins for number in origin.newest)

    def _source(self, storage: Storage, version: Version) -> Source:
        numbers, snapshots = iter(version), []
        for origin in self._origins:
            snapshot = origin.snapshot(storage, [next(numbers, 1) for _ in origin.folders])
            if version == self.version:
                self._check_sizes(storage, snapshot)
            snapshots.append((origin.located.label, snapshot))
        return Joined(storage, *snapshots[0], snapshots[1:]) if snapshots[1:] else snapshots[0][1]

    def view(self, storage: Storage, version: Version) -> int:
        """The number of an earlier version's view. Raises DataError if that can't be opened."""
        version = (*version, *[1] * len(self.version))[: len(self.version)]
        if version not in self._view_of:
            if any(wanted > opened for wanted, opened in zip(version, self.version, strict=True)):
                raise DataError(f"{self.label}: an older version of it was opened")
            where = Filter(self._where, self.label) if self._where else None
            view = Selection(storage, self._source(storage, version), version, self.fields, where)
            if not view.counts.any():
                raise DataError(f"{self.label}: no sample of its earlier version is chosen")
            self._check_shards_stay(view)
            # A version that changed nothing for this loader, such as new captions, needs no view.
            alike = [number for number, one in enumerate(self.views) if one.plans_like(view)]
            self.views += [] if alike else [view]
            self._view_of[version] = alike[0] if alike else len(self.views) - 1
        return self._view_of[version]

    def _check_shards_stay(self, view: Selection) -> None:
        lost = np.flatnonzero([self._finder.number_now(one) < 0 for one in view.source.shards])
        if (count := view.counts[lost].sum()) == view.counts.sum():
            raise DataError(f"{self.label}: all of its shards have been replaced since")
        if count:
            logger.warning(
                "%s: %d of the shards that the state was saved with, such as %s, have been "
                "replaced or taken out. For the rest of this pass, their %s samples are fillers.",
                self.label, len(lost), view.source.shards[lost[0]].record.path, f"{count:,}",
            )  # fmt: skip

    def _check_sizes(self, storage: Storage, snapshot: Snapshot) -> None:
        if len(snapshot.urls) * (2 * self._open.datasets - 1) > _CHECKED_AT_OPEN:
            return
        for number, (home, _, url) in enumerate(snapshot.shards):
            if not home.folder or is_remote(url):
                continue
            info, shard = storage.stat(snapshot.present(number).file), snapshot.present(number)
            if not info or info.size != shard.record.size:
                snapshot.follow_purges(storage)
                if snapshot.was_purged(number):
                    continue
                size = stat_shard(storage, url).size
                cause = (
                    "is truncated or was replaced" if size < shard.record.size else "has changed"
                )
                raise DataError(
                    f"{url}: the shard {cause}: it has {size:,} bytes, and the manifest says "
                    f"{shard.record.size:,}. If that is intended, run `wdsloader index` on its "
                    "folder."
                )

    def _check_fields(self) -> None:
        lacking = [
            f"{name} ({field.member!r})"
            for name, field in self.fields.items()
            if not (field.optional or field.columns)
            and not any(find_members(field, layout) for layout in self.layouts)
        ]
        if lacking and self.manifest.samples:
            if self.layouts == [()]:
                raise DataError(f"{self.label}: none of its keys is in every joined set")
            raise DataError(
                f"{self.label}: no sample has the fields {', '.join(lacking)}. The members "
                f"found are {describe_suffixes(self.layouts)}. Name the ones to read with `fields`."
                + OLD_INDEXES
                * any(shard.home.manifest.format == 1 for shard in self.source.shards)
            )

    def _check_columns(self, storage: Storage, where: Filter | None) -> None:
        source, first = self.source, np.flatnonzero(self.source.samples)[:1].tolist()
        if where:
            untabled = where.needs_shapes and first and not source.shards[first[0]].record.place
            where.warn(source.column_names(storage, first[0]) if untabled else source.columns)
        for name, field in self.fields.items():
            wanted = list(field.columns)
            if (
                not (first and field.is_column)
                or field.optional
                or set(wanted) & set(source.columns)
            ):
                continue
            if not source.read_columns(storage, first, wanted):
                known = ", ".join(source.column_names(storage, first[0])) or "none"
                raise DataError(
                    f"{self.label}: the field {name} reads the column {wanted[0]!r}, but the data "
                    f"has {known}. `wdsloader annotate` adds columns."
                )

    def find(self, storage: Storage, places: Sequence[Place]) -> list[Found]:
        return self._finder.find(storage, places)

    def stored_order(self, storage: Storage, number: int) -> Iterator[Sample | Skip]:
        return self._finder.stored_order(storage, number)

    def left_out(self, storage: Storage, numbers: Iterable[int]) -> Iterator[Skip]:
        return self._finder.left_out(storage, numbers)


def _settled(name: str, field: Field, snapshots: Sequence[Snapshot]) -> Field:
    """The last set with such a member decides, so `tgt` means a joined latent, not its picture."""
    for snapshot in reversed(snapshots):
        found = settle_kind(name, field, snapshot.layouts)
        if any(find_members(found, layout) for layout in snapshot.layouts):
            break
    return found
