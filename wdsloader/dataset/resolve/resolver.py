"""Where a data set's shards come from, and which of them each of its versions has."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wdsloader.dataset.format.columns import LIVE
from wdsloader.dataset.format.editor import NewShard, TableEditor
from wdsloader.dataset.format.find_index import find_indexes, shard_has_changed
from wdsloader.dataset.format.manifest import (
    MANIFEST_NAME,
    DamagedManifest,
    ForeignManifest,
    Manifest,
)
from wdsloader.dataset.resolve.paths import (
    FILE_ENDINGS,
    Located,
    locate_each,
    together,
    unlisted_tar,
)
from wdsloader.dataset.shards import PathOrUrl, absolute
from wdsloader.dataset.snapshot import Shard, Snapshot, shard_urls
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.history import read_later, read_newest, read_version, unclaimed
from wdsloader.errors import DataError
from wdsloader.storage import Refused, Storage, file_name, is_remote, parent, redact

_COMPARED_AT_OPEN = 64  # So few named tars may have changed since their folder's manifest.
_FOLDERS_UP = 3  # where the manifest of a local tar is looked for


class _Named(NamedTuple):
    """A tar that was given by itself, or found by a pattern or in a folder with no manifest."""

    url: str
    folder: str  # whose manifest describes it, if it has one
    path: str | None  # its name there
    is_listing: bool


class Resolver:
    """Tars that are named one by one still follow their folder's manifest, as removals must.

    Those that a pattern finds come in their manifest's order, so that an append moves no row,
    unless `in_named_order` is set. A version has a number for each of `folders`.
    """

    def __init__(
        self,
        storage: Storage,
        data: PathOrUrl | Sequence[PathOrUrl],
        index: PathOrUrl | None = None,
        *,
        in_named_order: bool = False,
    ) -> None:
        self._manifests: dict[str, Manifest | None] = {}  # the newest, by folder
        self._paths: dict[str, set[str]] = {}  # of the tars that those list
        self._in_named_order = in_named_order
        self._index = None if index is None else absolute(index)
        if self._index and file_name(self._index) == MANIFEST_NAME:
            self._index = parent(self._index)
        parts = self._locate(storage, data)
        self.located = together(parts)
        self._items: list[Located | _Named] = []  # whole sets, and single tars
        for part in parts:
            if part.manifest:
                self._manifests.setdefault(self._index or part.folder, part.manifest)
                self._items.append(part)
            else:
                self._items += [self._name(storage, url, part.is_listing) for url in part.shards]
        self.folders = list({self._index or item.folder: None for item in self._items})
        newest = (self._manifests.get(folder) for folder in self.folders)
        self.newest = tuple(manifest.number if manifest else 1 for manifest in newest)

    def _locate(self, storage: Storage, data: PathOrUrl | Sequence[PathOrUrl]) -> list[Located]:
        if not self._index:
            parts = locate_each(storage, data)
            for part in parts:
                if part.manifest and part.manifest.detached:
                    raise DataError(
                        f"{part.label}: it holds only the indexes of tars that lie elsewhere. "
                        "Give those as data, and this folder as wl.Shards(index=)."
                    )
            return parts
        manifest = self._manifests[self._index] = read_newest(storage, self._index)
        if manifest is None:
            raise DataError(
                f"{redact(self._index)}: it has no {MANIFEST_NAME}. Write the indexes with "
                "`wdsloader index URL --out FOLDER`."
            )
        root = "" if isinstance(data, list | tuple) else absolute(data)  # type: ignore[arg-type]
        is_pattern = bool(set("{*") & set(root))
        if root and not is_pattern and not file_name(root).lower().endswith(FILE_ENDINGS):
            name = file_name(root.rstrip("/")) or "data"  # HTTP can't say that this is a folder.
            return [Located(redact(root), name, shard_urls(root, manifest), manifest, root)]
        return [part._replace(manifest=None) for part in locate_each(storage, data)]

    def _name(self, storage: Storage, url: str, is_listing: bool) -> _Named:
        folder = self._index or self._folder_of(storage, url)
        manifest = self._manifests.get(folder)
        if manifest is None:
            return _Named(url, folder, None, is_listing)
        if folder not in self._paths:
            self._paths[folder] = {one.path for one in manifest.shards if not one.retired}
        path, at = file_name(url), parent(url)
        while path not in self._paths[folder] if self._index else at != folder:
            if parent(at) == at:
                raise DataError(
                    f"{redact(url)}: {redact(folder)} has no index of it. Run "
                    "`wdsloader index --out` again."
                )
            path, at = f"{file_name(at)}/{path}", parent(at)
        return _Named(url, folder, path, is_listing)

    def _folder_of(self, storage: Storage, url: str) -> str:
        if url.startswith("pipe:"):
            return ""
        folder = url
        for _ in range(1 if is_remote(url) else _FOLDERS_UP):
            if (folder := parent(folder)) not in self._manifests:
                try:
                    found = read_newest(storage, folder)
                except (ForeignManifest, DamagedManifest, Refused):  # Only the tars were named.
                    found = read_later(storage, folder, None)
                self._manifests[folder] = found if found and found.segments else None
            if self._manifests[folder]:
                return folder
        return parent(url)

    def table(self, storage: Storage, versions: Sequence[int] | None = None) -> Table:
        numbers = dict(zip(self.folders, versions or self.newest, strict=True))
        for folder, number in numbers.items():
            if number != 1 and not self._manifests.get(folder):
                raise DataError(f"{redact(folder)}: it has no manifest, so no version {number}")
        named = [item for item in self._items if isinstance(item, _Named)]
        found = self._named_shards(storage, named, numbers)
        shards: list[Shard] = []
        for is_listing, items in itertools.groupby(self._items, lambda item: item.is_listing):
            run: list[Shard] = []
            for item in items:
                if isinstance(item, _Named):
                    run += found.get(item.url, ())
                else:
                    run += self._whole(storage, item, numbers).shards()
            shards += _in_stored_order(run) if is_listing and not self._in_named_order else run
        return Table(shards, self.located.manifest)

    def _whole(self, storage: Storage, part: Located, numbers: dict[str, int]) -> Snapshot:
        folder = self._index or part.folder
        newest = self._manifests[folder]
        assert newest and part.manifest
        if numbers[folder] == newest.number:  # It may be a second manifest of this folder.
            return Snapshot.open(storage, folder, part.manifest, part.folder)
        return self._snapshot(storage, folder, numbers[folder], part.folder)

    def _snapshot(
        self,
        storage: Storage,
        folder: str,
        number: int,
        root: str | None = None,
        named: dict[str, str] | None = None,
    ) -> Snapshot:
        newest = self._manifests[folder]
        assert newest
        snapshot = Snapshot.open(
            storage, folder, read_version(storage, folder, number, newest), root, named
        )
        snapshot.last_seen = newest
        return snapshot

    def _named_shards(
        self, storage: Storage, named: list[_Named], numbers: dict[str, int]
    ) -> dict[str, list[Shard]]:
        """By URL. Tars that were added after this version, or are being added, are left out."""
        by_folder: dict[str, dict[str, str]] = {}
        for tar in named:
            if tar.path:
                by_folder.setdefault(tar.folder, {})[tar.path] = tar.url
        found: dict[str, list[Shard]] = {}
        loose = {tar.url for tar in named if not tar.path}
        for folder, urls in by_folder.items():
            snapshot = self._snapshot(storage, folder, numbers[folder], named=urls)
            own = _shards_by_url(storage, snapshot, urls)
            unlisted = [path for path in urls if path not in self._paths[folder]]
            strangers = [urls[path] for path in unclaimed(storage, folder, unlisted)]
            if len(named) <= _COMPARED_AT_OPEN and not self._index:
                strangers += _changed_tars(storage, snapshot, own)
            own = {url: shards for url, shards in own.items() if url not in strangers}
            has_takedowns = any(record.removed for record in snapshot.last_seen.shards)
            if strangers and (own or has_takedowns):
                is_new = any(urls[path] == strangers[0] for path in unlisted)
                if is_new:
                    raise unlisted_tar(folder, file_name(strangers[0]))
                raise shard_has_changed(strangers[0])
            found |= own
            loose.update(strangers)
        return found | _loose_shards(storage, [tar for tar in named if tar.url in loose])


def _in_stored_order(shards: list[Shard]) -> list[Shard]:
    snapshots = {
        snapshot: n for n, snapshot in enumerate(dict.fromkeys(shard.snapshot for shard in shards))
    }
    return sorted(shards, key=lambda shard: (snapshots[shard.snapshot], shard.number))


def _shards_by_url(
    storage: Storage, snapshot: Snapshot, urls: dict[str, str]
) -> dict[str, list[Shard]]:
    """A tar stands for the rows that it brought, and those that it took over from a lost tar."""
    found: dict[str, list[Shard]] = {}
    for shard in snapshot.shards():
        paths = [shard.record.path]
        if shard.record.retired and shard.record.live:
            alone = Table([shard])
            places = np.flatnonzero(alone.status(storage, alone.places()) == LIVE)
            heirs = np.unique(alone.locations(storage, places)[0]).tolist()
            paths += [snapshot.manifest.shards[number].path for number in heirs]
        if url := next((urls[path] for path in paths if path in urls), None):
            found.setdefault(url, []).append(shard)
    return found


def _changed_tars(
    storage: Storage, snapshot: Snapshot, shards: dict[str, list[Shard]]
) -> list[str]:
    """Those that were replaced by hand. A purge that is under way replaces tars too."""
    listed = [one for own in shards.values() for one in own if not one.record.retired]
    listed = [one for one in listed if not (is_remote(one.url) or one.record.staged)]
    changed = []
    for position, index in find_indexes(storage, [shard.url for shard in listed]):
        record = listed[position].record
        if not index.is_of_tar(record.present_digest):
            snapshot.follow(storage)
            if snapshot.newest.has_tar(record):
                changed.append(listed[position].url)
    return changed


def _loose_shards(storage: Storage, tars: list[_Named]) -> dict[str, list[Shard]]:
    """Tars that no manifest describes get one in memory, as `wdsloader index` would write it."""
    urls = list(dict.fromkeys(tar.url for tar in tars))
    surveyed = {}
    for position, index in find_indexes(storage, urls):
        surveyed[position] = NewShard.of(file_name(urls[position]), index)
    editor = TableEditor(storage, "", Manifest(number=1), in_memory=True)
    for position in range(len(urls)):
        editor.append(surveyed.pop(position))
    return {shard.url: [shard] for shard in Snapshot("", editor.finish(), urls).shards()}


def open_set(
    storage: Storage,
    data: PathOrUrl | Sequence[PathOrUrl],
    *,
    version: int | None = None,
    index: PathOrUrl | None = None,
) -> Table:
    """The newest version of any `data` that a loader takes, or the one with this number."""
    origin = Resolver(storage, data, index)
    if version is None:
        return origin.table(storage)
    table = origin.table(storage, [version] * len(origin.folders))
    table.refresh(storage)
    return table
