"""Turns the paths, patterns and URLs that a user gave into lists of tars."""

import glob
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from wdsloader.dataset.format.index import INDEX_SUFFIX
from wdsloader.dataset.format.manifest import (
    MANIFEST_NAME,
    ForeignManifest,
    Manifest,
    read_manifest,
)
from wdsloader.dataset.format.tab_manifest import read_tab_manifest
from wdsloader.dataset.resolve.build_advice import how_to_build
from wdsloader.dataset.resolve.patterns import expand_braces, expand_glob
from wdsloader.dataset.shards import (
    TAR_ENDINGS,
    PathOrUrl,
    absolute,
    folder_name,
    is_tar_name,
    paths_of,
)
from wdsloader.dataset.snapshot import shard_urls
from wdsloader.dataset.versions.claims import unclaimed
from wdsloader.dataset.versions.history import read_newest, version_url
from wdsloader.errors import DataError
from wdsloader.media.members import PICTURE_EXTENSIONS
from wdsloader.storage import Storage, file_name, is_remote, join, parent, redact
from wdsloader.storage.urls import scheme

_TAB_ENDINGS = (".txt", ".tsv", ".tab", ".csv")
_TABLE_ENDINGS = (
    ".jsonl",
    ".ndjson",
    ".parquet",
    ".arrow",
    ".xlsx",
    ".zip",
    ".jsonl.gz",
    ".csv.gz",
)
FILE_ENDINGS = (*TAR_ENDINGS, *_TAB_ENDINGS, ".json")


class Located(NamedTuple):
    """A data set's tars. With a `manifest.json` that covers them, no index has to be opened."""

    label: str  # what the user typed, safe to show
    name: str
    shards: list[str]
    manifest: Manifest | None = None
    folder: str = ""
    stated_samples: int | None = None
    is_listing: bool = False  # The tars were found in a folder, and not named one by one.


def folder_of(data: PathOrUrl) -> str:
    """Of a set that was given by its folder, or by its `manifest.json`."""
    url = absolute(data)
    return parent(url) if file_name(url) == MANIFEST_NAME else url


def locate(storage: Storage, data: PathOrUrl | Sequence[PathOrUrl]) -> Located:
    return together(locate_each(storage, data))


def locate_each(storage: Storage, data: PathOrUrl | Sequence[PathOrUrl]) -> list[Located]:
    return [part for path in paths_of(data) for part in _expand(storage, absolute(path))]


def together(found: Sequence[Located]) -> Located:
    if len(found) == 1:
        return found[0]
    shards = [shard for part in found for shard in part.shards]
    label = f"{found[0].label} and {len(found) - 1} more"
    name = folder_name(shards[0]) if shards else "data"
    return Located(label, name, shards)


def _expand(storage: Storage, path: str) -> list[Located]:
    if set(path) & set("{}*?[") and scheme(path) == "file" and storage.stat(path):
        return [_locate_one(storage, path)]
    found = []
    for name in expand_braces(path):
        for url in expand_glob(storage, name):
            located = _locate_one(storage, url)
            if url != name:
                located = located._replace(is_listing=True)
            found.append(located)
    return found


def _locate_one(storage: Storage, url: str) -> Located:
    label, name = redact(url), file_name(url).lower()
    if url.startswith("pipe:"):
        return Located(label, "pipe", [url])
    if not is_remote(url) and storage.is_folder(url):
        return _from_folder(storage, url)
    if name.endswith(".json"):
        return _from_json(storage, url)
    if name.endswith(_TAB_ENDINGS):
        return _from_tab_manifest(storage, url)
    if name.endswith(_TABLE_ENDINGS):
        raise DataError(f"{label}: it is no shard. {how_to_build(url)}")
    if name.rpartition(".")[2] in PICTURE_EXTENSIONS:
        raise DataError(f"{label}: it is no shard. {how_to_build(parent(url))}")
    if is_remote(url) and not name.endswith(TAR_ENDINGS):
        if manifest := read_newest(storage, url):
            return located_by(label, url, manifest)
        if storage.is_folder(url):
            return _from_folder(storage, url)
    if not (is_remote(url) or name.endswith(TAR_ENDINGS) or storage.stat(url)):
        raise DataError(f"{label}: this file or folder does not exist")
    return Located(label, folder_name(url), [url])


def _from_json(storage: Storage, url: str) -> Located:
    try:
        if file_name(url) == MANIFEST_NAME:
            manifest = read_newest(storage, parent(url))
        else:
            manifest = read_manifest(storage, url)
    except ForeignManifest as error:
        raise ForeignManifest(f"{error} {how_to_build(url)}") from None
    if manifest is None:
        raise DataError(f"{redact(url)}: the manifest does not exist")
    return located_by(redact(url), parent(url), manifest)


def _from_tab_manifest(storage: Storage, url: str) -> Located:
    try:
        rows = read_tab_manifest(storage, url)
    except DataError as error:
        if not storage.stat(url):
            raise
        raise DataError(f"{error}. {how_to_build(url)}") from None
    shards = [join(parent(url), shard) for row in rows for shard in row.shard_names()]
    stated = sum(row.samples for row in rows)
    return Located(redact(url), file_name(url).rpartition(".")[0], shards, stated_samples=stated)


def located_by(label: str, folder: str, manifest: Manifest) -> Located:
    urls = zip(shard_urls(folder, manifest), manifest.shards, strict=True)
    shards = [url for url, record in urls if not record.retired]
    return Located(label, file_name(folder) or "data", shards, manifest, folder)


def _from_folder(storage: Storage, folder: str) -> Located:
    label, files = redact(folder), storage.list_folder(folder)
    if manifest := read_newest(storage, folder):
        listed = located_by(label, folder, manifest)
        if unlisted := unlisted_tars(storage, listed, files):
            raise tar_is_unlisted(folder, unlisted[0])
        return listed
    tars = list(filter(is_tar_name, files))
    if not tars:
        raise _no_shards(storage, folder)
    if _is_being_made(storage, folder, file_name(tars[0])):
        raise DataError(
            f"{label}: it is not finished. The command that began it, such as `wdsloader "
            "precompute`, goes on where it stopped."
        )
    return Located(label, file_name(folder) or "data", tars, is_listing=True)


def unlisted_tars(storage: Storage, listed: Located, files: Sequence[str]) -> list[str]:
    """The names of the tars among a folder's `files` that neither its set nor a tool has."""
    others = sorted(set(files).difference(listed.shards))
    names = [file_name(url) for url in others if not url.endswith(INDEX_SUFFIX)]
    return unclaimed(storage, listed.folder, list(filter(is_tar_name, names)))


def tar_is_unlisted(folder: str, name: str) -> DataError:
    """Only `index` can tell new samples from copies of those that the set has, or has removed."""
    command = shlex.join(["wdsloader", "index", redact(folder)])
    return DataError(
        f"{redact(folder)}: its manifest lacks {name}, which may repeat samples or bring removed "
        f"ones back. Run `{command}` to add what is new in it, or move it out of the folder."
    )


def _no_shards(storage: Storage, folder: str) -> DataError:
    label = redact(folder).rstrip("/")
    root = folder if is_remote(folder) else glob.escape(folder)
    if storage.glob(join(root, "*/*.tar")):
        advice = f"For those in its subfolders, give the pattern {label}/*/*.tar"
    else:
        advice = how_to_build(folder)
    return DataError(f"{label}: the folder holds no .tar shard. {advice}")


def _is_being_made(storage: Storage, folder: str, tar: str) -> bool:
    return not unclaimed(storage, folder, [tar]) and not storage.stat(version_url(folder, 1))
