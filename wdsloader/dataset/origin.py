"""Where a data set's shards come from, and which of them each of its versions has."""

from collections.abc import Sequence

from wdsloader.dataset.format.find_index import find_indexes
from wdsloader.dataset.format.index import NewerFormat
from wdsloader.dataset.format.manifest import MANIFEST_NAME, Manifest
from wdsloader.dataset.format.shapes import pack_block
from wdsloader.dataset.shards import (
    FILE_ENDINGS,
    Located,
    Place,
    absolute,
    locate_each,
    shard_urls,
    together,
)
from wdsloader.dataset.snapshot import Home, Shard, Snapshot
from wdsloader.dataset.versions.history import read_later, read_newest, read_version, unclaimed
from wdsloader.errors import DataError
from wdsloader.storage import Storage, file_name, is_remote, parent, redact

_COMPARED_AT_OPEN = 64  # So few named tars may have changed since their folder's manifest.
_FOLDERS_UP = 3  # where the manifest of a local tar is looked for


class Origin:
    """Tars that are named one by one still follow their folder's manifest, as removals must."""

    def __init__(
        self, storage: Storage, data: Place | Sequence[Place], index: Place | None = None
    ) -> None:
        self._manifests: dict[str, Manifest | None] = {}  # the newest, by folder
        self._loose: dict[str, Shard] = {}  # by URL, tars that no manifest describes
        self._blocks: dict[str, bytes] = {}
        self._index = None if index is None else absolute(index)
        if self._index and file_name(self._index) == MANIFEST_NAME:
            self._index = parent(self._index)
        self._parts = self._locate(storage, data)
        self.located = together(self._parts)
        # For each part, the folder whose manifest describes it, or each of its tars.
        self._folders = [self._find_folders(storage, part) for part in self._parts]
        self.folders = list({folder: None for own in self._folders for folder in own})
        self.newest = tuple(m.number if (m := self._manifests.get(f)) else 1 for f in self.folders)

    def _locate(self, storage: Storage, data: Place | Sequence[Place]) -> list[Located]:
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
        root = absolute(data) if not isinstance(data, Sequence) or isinstance(data, str) else ""
        if (
            root
            and not set("{*") & set(root)
            and not file_name(root).lower().endswith(FILE_ENDINGS)
        ):
            name = file_name(root.rstrip("/")) or "data"  # HTTP can't say that this is a folder.
            return [Located(redact(root), name, shard_urls(root, manifest), manifest, root)]
        return [part._replace(manifest=None) for part in locate_each(storage, data)]

    def _find_folders(self, storage: Storage, part: Located) -> list[str]:
        if self._index:
            return [self._index] * (1 if part.manifest else len(part.shards))
        if part.manifest:
            self._manifests.setdefault(part.folder, part.manifest)
            return [part.folder]
        return [self._folder_of(storage, url) for url in part.shards]

    def _folder_of(self, storage: Storage, url: str) -> str:
        if url.startswith("pipe:"):
            return ""
        folder = url
        for _ in range(1 if is_remote(url) else _FOLDERS_UP):
            if (folder := parent(folder)) not in self._manifests:
                try:
                    found = read_newest(storage, folder)
                except NewerFormat:
                    raise
                except DataError:  # The user named the tars, and not this file.
                    found = read_later(storage, folder, None)
                self._manifests[folder] = found if found and found.format > 1 else None
            if self._manifests[folder]:
                return folder
        return parent(url)

    def snapshot(self, storage: Storage, versions: Sequence[int] | None = None) -> Snapshot:
        """The shards at these versions, one for each of `folders`."""
        homes: dict[str, Home] = {}
        for folder, number in zip(self.folders, versions or self.newest, strict=True):
            if newest := self._manifests.get(folder):
                homes[folder] = Home(folder, read_version(storage, folder, number, newest))
            elif number != 1:
                raise DataError(f"{redact(folder)}: it has no manifest, so no version {number}")
        named = [
            (url, folder)
            for part, folders in zip(self._parts, self._folders, strict=True)
            if not part.manifest
            for url, folder in zip(part.shards, folders, strict=True)
        ]
        found = self._named(storage, named, homes)
        shards: list[Shard] = []
        for part, folders in zip(self._parts, self._folders, strict=True):
            if not part.manifest:
                shards += [found[url] for url in part.shards if url in found]
                continue
            home = homes[folders[0]]
            if home.manifest is self._manifests[folders[0]] is not part.manifest:
                home = Home(home.folder, part.manifest)  # two manifests of one folder
            is_located = home.manifest is part.manifest
            urls = part.shards if is_located else shard_urls(part.folder, home.manifest)
            shards += [Shard(home, *pair) for pair in zip(home.manifest.shards, urls, strict=True)]
        return Snapshot(shards, self._blocks)

    def _named(
        self, storage: Storage, named: list[tuple[str, str]], homes: dict[str, Home]
    ) -> dict[str, Shard]:
        """By URL. Tars that were added after this version, or are being added, are left out."""
        listed = {f: {r.path: r for r in home.manifest.shards} for f, home in homes.items()}
        newest = {f: {r.path for r in (self._manifests[f] or Manifest()).shards} for f in homes}
        found, loose = {}, []
        for url, folder in named:
            path = self._path(url, folder, newest[folder]) if folder in homes else None
            if path and path in listed[folder] and url not in self._loose:
                found[url] = Shard(homes[folder], listed[folder][path], url)
            elif self._index and not path:
                raise DataError(
                    f"{redact(url)}: {redact(self._index)} has no index of it. Run "
                    "`wdsloader index --out` again."
                )
            elif url in self._loose or path is None:
                loose.append(url)
            elif path in newest[folder]:
                continue
            elif unclaimed(storage, folder, [path]):
                loose.append(url)
        if len(named) <= _COMPARED_AT_OPEN and not self._index:
            local = [s for s in found.values() if not (is_remote(s.url) or s.record.purged)]
            for position, index in find_indexes(storage, [shard.url for shard in local]):
                if index.digest != local[position].record.digest and not _was_purged(
                    storage, local[position]
                ):
                    loose.append(local[position].url)
        self._survey(storage, [url for url in dict.fromkeys(loose) if url not in self._loose])
        return found | {url: self._loose[url] for url in loose}

    def _path(self, url: str, folder: str, listed: set[str]) -> str | None:
        """The tar's name in its manifest."""
        path, at = file_name(url), parent(url)
        while path not in listed if self._index else at != folder:
            if parent(at) == at:
                return None
            path, at = f"{file_name(at)}/{path}", parent(at)
        return path

    def _survey(self, storage: Storage, urls: list[str]) -> None:
        """Learn what a manifest would say of shards that have none."""
        home = Home("", Manifest(number=1))
        for position, index in find_indexes(storage, urls):
            url = urls[position]
            self._loose[url] = Shard(home, home.manifest.record(file_name(url), index), url)
            self._blocks[self._loose[url].name] = pack_block(index)


def _was_purged(storage: Storage, shard: Shard) -> bool:
    snapshot = Snapshot([shard])
    snapshot.follow_purges(storage)
    return snapshot.was_purged(0)


def open_set(
    storage: Storage,
    data: Place | Sequence[Place],
    *,
    version: int | None = None,
    index: Place | None = None,
) -> Snapshot:
    """The newest version of any `data` that a loader takes, or the one with this number."""
    origin = Origin(storage, data, index)
    snapshot = origin.snapshot(
        storage, None if version is None else [version] * len(origin.folders)
    )
    if version is not None:
        snapshot.follow_purges(storage)
    return snapshot
