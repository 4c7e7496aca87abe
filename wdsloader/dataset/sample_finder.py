"""A data set by the numbers of its selected samples, with an object for each."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from wdsloader.dataset.gather import GONE, UNUSABLE, Gathered
from wdsloader.dataset.sample import Sample
from wdsloader.errors import DataError, Skip, Withdrawn
from wdsloader.legacy.digests import release_digests
from wdsloader.legacy.manifests import digest_of_shards
from wdsloader.media.members import Member
from wdsloader.storage import Storage


class Place(NamedTuple):
    """A sample as the plan knows it. View 0 is the version that was opened."""

    view: int
    shard: int
    row: int


class Gone(NamedTuple):
    shard: str
    key: str = ""


class Found(NamedTuple):
    sample: Sample | Skip | Gone
    shape: tuple[Any, ...]


class View:
    def __init__(self, dataset: Any, storage: Storage, has_filter: bool) -> None:
        self.dataset, self.counts, self.version = dataset, dataset.counts, dataset.version
        self._storage, self._has_filter = storage, has_filter

    @cached_property
    def identity(self) -> str:
        table = self.dataset.table
        digests = [shard.record.digest for shard in table.shards]
        if any(not home.folder or home.manifest.format < 3 for home in table.homes):
            digests = release_digests(self._storage, table)
        identity = hashlib.blake2b(digest_of_shards(digests).encode(), digest_size=8)
        for number in np.flatnonzero(self.counts < table.samples).tolist():
            if self._has_filter or not self.dataset.chosen(number).all():
                identity.update(self.rows(self._storage, number).astype("<i8").tobytes())
        identity.update(self.counts.astype("<i8").tobytes())
        return identity.hexdigest()

    def rows(self, storage: Storage, shard: int) -> np.ndarray:
        return np.flatnonzero(self.dataset.selected(shard))

    def _places(self, storage: Storage, slices: Sequence[Sequence[int]]) -> np.ndarray:
        starts = self.dataset.starts
        parts = [starts[shard] + self.rows(storage, shard)[a:b] for shard, a, b in slices]
        return np.concatenate([np.zeros(0, np.int64), *parts])

    def shapes(self, storage: Storage, slices: Sequence[Sequence[int]]) -> np.ndarray:
        return self.dataset.shapes(storage, self._places(storage, slices))

    def extents(self, storage: Storage, slices: Sequence[Sequence[int]], name: str) -> np.ndarray:
        return self.dataset.extents(storage, self._places(storage, slices), name)


class OldInterface:
    def _keep_old_interface(self: Any, storage: Storage, shards: Any) -> None:
        self._shards, self.urls, self.manifest = shards, self.table.urls, self.table.manifest
        self.views, self._view_of = [View(self, storage, bool(shards.where))], {self.version: 0}

    def view(self: Any, storage: Storage, version: tuple[int, ...]) -> int:
        version = (*version, *[1] * len(self.version))[: len(self.version)]
        if version not in self._view_of:
            if any(wanted > opened for wanted, opened in zip(version, self.version, strict=True)):
                raise DataError(f"{self.label}: an older version of it was opened")
            options = {"training": self._training, "checks": False}
            earlier = type(self)(storage, self._shards, None, lambda _: version, **options)
            view = earlier.views[0]
            if not view.counts.any():
                raise DataError(f"{self.label}: no sample of its earlier version is chosen")
            if earlier.lineage != self.lineage:
                raise DataError(f"{self.label}: all of its shards have been replaced since")
            alike = [n for n, one in enumerate(self.views) if one.identity == view.identity]
            self.views += [] if alike else [view]
            self._view_of[version] = alike[0] if alike else len(self.views) - 1
        return self._view_of[version]

    def find(self: Any, storage: Storage, places: Sequence[Place]) -> list[Found]:
        found: list[Any] = [None] * len(places)
        for view in {place.view for place in places}:
            own = [n for n, place in enumerate(places) if place.view == view]
            dataset = self.views[view].dataset
            rows = {s: self.views[view].rows(storage, s) for s in {places[n].shard for n in own}}
            wanted = [
                dataset.starts[places[n].shard] + rows[places[n].shard][places[n].row] for n in own
            ]
            for n, one in zip(own, dataset._found(storage, np.array(wanted)), strict=True):
                found[n] = one
        return found

    def _found(
        self: Any, storage: Storage, places: np.ndarray, any_pair: bool = False
    ) -> list[Found]:
        followed, rows, found = self._followed, self.gather(storage, places), []
        for n, place in enumerate(places.tolist()):
            sample: Any = self.skip(storage, place) if rows.status[n] == UNUSABLE else None
            if rows.status[n] == GONE:
                sample = Gone(rows.shard[n], rows.key[n])
            elif not sample or (any_pair and "wl.Field(" in sample.cause):
                sample = _sample(rows, n, partial(self._find_again, place, followed))
            found.append(Found(sample, rows.shape.item(n)))
        return found

    def _find_again(self: Any, place: int, followed: Any, storage: Storage) -> Sample | None:
        self.refresh(storage)
        if self._followed == followed:
            return None
        sample = self._found(storage, np.array([place]))[0].sample
        if not isinstance(sample, Sample):
            raise Withdrawn("was purged")
        return sample

    def stored_order(self: Any, storage: Storage, number: int) -> Iterator[Sample | Skip]:
        places = self.starts[number] + np.flatnonzero(self.chosen(number))
        for start in range(0, len(places), 256):
            for one in self._found(storage, places[start : start + 256], True):
                if not isinstance(one.sample, Gone):
                    yield one.sample


def _sample(rows: Gathered, n: int, again: Any) -> Sample:
    members, tars = {}, {}
    for name, records in rows.members.items():
        own = members[name] = []
        for slot, one in enumerate(records[n]):
            if one["tar"] >= 0:
                form = rows.forms[one["form"]]
                place = one[["offset", "length", "check"]].item()
                extent = one[["height", "width", "frames", "fps", "seconds"]].item()
                packets = rows.packets[name][n, slot] if name in rows.packets else None
                member = Member(form.suffix, *place, form.kind, *extent, form.fault, form.shape)
                own.append(member._replace(packets=packets))
                tars[form.suffix] = rows.tars[one["tar"]]
    columns = {name: values[n] for name, values in rows.columns.items()}
    return Sample(rows.shard[n], rows.tars[0], rows.key[n], members, columns, tars, again)
