"""Finds the manifests of a data set's tars, and the shards that each of its versions has."""

import itertools
from collections.abc import Sequence

from wdsloader.dataset.format.manifest import (
    MANIFEST_NAME,
    DamagedManifest,
    ForeignManifest,
    Manifest,
)
from wdsloader.dataset.resolve.named_tars import NamedTar, loose_shards, sort_out
from wdsloader.dataset.resolve.paths import FILE_ENDINGS, Located, folder_of, locate_each, together
from wdsloader.dataset.shards import PathOrUrl, absolute
from wdsloader.dataset.snapshot import Shard, Snapshot, shard_urls
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.history import read_later, read_newest, read_version
from wdsloader.errors import DataError
from wdsloader.storage import Refused, Storage, file_name, is_remote, parent, redact

_COMPARED_AT_OPEN = 64  # Up to so many named tars are compared with their folder's manifest.
_FOLDERS_UP = 3  # where the manifest of a local tar is looked for


class Resolver:
    """Finds `data` once. `table` then opens any version of it: a number for each of `folders`.

    `data` is made of whole sets and of single tars. Those follow their folder's manifest too, as
    removals must. The ones that a pattern finds come in their manifest's order, so that an append
    moves no row, unless `in_named_order` is set.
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
        self._index = None if index is None else folder_of(index)
        parts = self._locate(storage, data)
        self.located = together(parts)
        self._items: list[Located | NamedTar] = []  # whole sets, and single tars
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

    def _name(self, storage: Storage, url: str, is_listing: bool) -> NamedTar:
        folder = self._index or self._folder_of(storage, url)
        manifest = self._manifests.get(folder)
        if manifest is None:
            return NamedTar(url, folder, None, is_listing)
        if folder not in self._paths:
            self._paths[folder] = manifest.tar_paths
        path, at = file_name(url), parent(url)
        while not self._is_whole_path(folder, path, at):
            if parent(at) == at:
                raise DataError(
                    f"{redact(url)}: {redact(folder)} has no index of it. Run "
                    "`wdsloader index --out` again."
                )
            path, at = f"{file_name(at)}/{path}", parent(at)
        return NamedTar(url, folder, path, is_listing)

    def _is_whole_path(self, folder: str, path: str, start: str) -> bool:
        """A path starts at the folder. With indexes elsewhere, it is the first that they list."""
        if self._index:
            return path in self._paths[folder]
        return start == folder

    def _folder_of(self, storage: Storage, url: str) -> str:
        if url.startswith("pipe:"):
            return ""
        folder = url
        most = 1 if is_remote(url) else _FOLDERS_UP
        for _ in range(most):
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
        named = [item for item in self._items if isinstance(item, NamedTar)]
        found = self._named_shards(storage, named, numbers)
        shards: list[Shard] = []
        for is_listing, items in itertools.groupby(self._items, lambda item: item.is_listing):
            run: list[Shard] = []
            for item in items:
                if isinstance(item, NamedTar):
                    run += found.get(item.url, ())
                else:
                    run += self._whole(storage, item, numbers).shards()
            if is_listing and not self._in_named_order:
                run = _in_stored_order(run)
            shards += run
        return Table(shards, self.located.manifest)

    def found_loose(self, table: Table) -> list[Shard]:
        """Its shards that no manifest lists and the user did not name one by one."""
        found = {one.url for one in self._items if isinstance(one, NamedTar) and one.is_listing}
        if not found:
            return []
        return [one for one in table.shards if not one.snapshot.folder and one.url in found]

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
        manifest = read_version(storage, folder, number, newest)
        snapshot = Snapshot.open(storage, folder, manifest, root, named)
        snapshot.last_seen = newest
        return snapshot

    def _named_shards(
        self, storage: Storage, named: list[NamedTar], numbers: dict[str, int]
    ) -> dict[str, list[Shard]]:
        """By URL. Tars that were added after this version, or are being added, are left out."""
        by_folder: dict[str, dict[str, str]] = {}
        for tar in named:
            if tar.path:
                by_folder.setdefault(tar.folder, {})[tar.path] = tar.url
        found: dict[str, list[Shard]] = {}
        loose = {tar.url for tar in named if not tar.path}
        compare = len(named) <= _COMPARED_AT_OPEN and not self._index
        for folder, urls in by_folder.items():
            snapshot = self._snapshot(storage, folder, numbers[folder], named=urls)
            listed, unknown = sort_out(storage, snapshot, urls, compare=compare)
            found |= listed
            loose.update(unknown)
        return found | loose_shards(storage, [tar.url for tar in named if tar.url in loose])


def _in_stored_order(shards: list[Shard]) -> list[Shard]:
    snapshots = dict.fromkeys(shard.snapshot for shard in shards)
    order = {snapshot: position for position, snapshot in enumerate(snapshots)}
    return sorted(shards, key=lambda shard: (order[shard.snapshot], shard.number))


def open_set(
    storage: Storage,
    data: PathOrUrl | Sequence[PathOrUrl],
    *,
    version: int | None = None,
    index: PathOrUrl | None = None,
) -> Table:
    """The newest version of any `data` that a loader takes, or the one with this number."""
    resolver = Resolver(storage, data, index)
    if version is None:
        return resolver.table(storage)
    table = resolver.table(storage, [version] * len(resolver.folders))
    table.refresh(storage)
    return table
