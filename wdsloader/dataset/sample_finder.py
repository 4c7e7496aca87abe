"""A data set by the numbers of its selected samples."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from wdsloader.errors import DataError
from wdsloader.legacy.digests import release_digests
from wdsloader.legacy.manifests import digest_of_shards
from wdsloader.storage import Storage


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
