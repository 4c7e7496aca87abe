"""A data set's history. Creating a version's manifest commits it; `manifest.json` is a copy."""

import hashlib
import re
import time
from contextlib import suppress
from typing import NamedTuple

from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.manifest import MANIFEST_NAME, Manifest, parse_manifest, read_manifest
from wdsloader.dataset.format.table_files import TABLES
from wdsloader.errors import DataError
from wdsloader.limits import MAX_MANIFEST_BYTES
from wdsloader.storage import Refused, Storage, file_name, join, redact

VERSIONS, COLUMNS, CLAIMS, STAGED = (
    f"_wdsloader/{name}" for name in ("versions", "columns", "claims", "staged")
)
_SHAPES_NAME = re.compile(r"shapes-[0-9a-f]{12,}\.bin")
_ORPHAN_SECONDS = 7 * 86_400  # A younger file that no version names may be a running tool's.


class Version(NamedTuple):
    number: int
    time: float | None  # when its manifest was written, in seconds since 1970
    note: str
    samples: int
    shards: int


class Cleaned(NamedTuple):
    versions: list[int]
    files: int
    bytes: int


def version_url(folder: str, number: int) -> str:
    return join(folder, f"{VERSIONS}/{number:06d}.json")


def newest_after(storage: Storage, folder: str, known: Manifest) -> Manifest:
    """The newest version. `manifest.json` lags behind if a tool was killed or overtaken."""
    number, newest = known.number, None
    while (data := _read(storage, folder, number + 1)) is not None:
        number += 1
        if number == known.number + 2 and _read(storage, folder, 0) is not None:
            return known  # There is no version 0: this server answers every path.
        if data:  # A version that was cleaned up is empty.
            newest = data, number
    if newest is None:
        return known
    return parse_manifest(newest[0], redact(version_url(folder, newest[1])))


def read_newest(storage: Storage, folder: str) -> Manifest | None:
    """For readers: None if the folder is no data set."""
    return read_later(storage, folder, read_manifest(storage, join(folder, MANIFEST_NAME)))


def read_later(storage: Storage, folder: str, stated: Manifest | None) -> Manifest | None:
    """The newest version. Removals must hold even if `manifest.json` is lost, and states none.

    An outage is an error: the version that can't be asked for may take a sample down.
    """
    known = stated or Manifest(number=1)
    newest = newest_after(storage, folder, known)
    return stated if newest is known else newest


def read_version(storage: Storage, folder: str, number: int, known: Manifest) -> Manifest:
    if number == known.number:
        return known
    if data := _read(storage, folder, number):
        return parse_manifest(data, redact(version_url(folder, number)))
    cause = "has been cleaned up" if data is not None else "does not exist"
    raise DataError(f"{redact(folder)}: version {number} {cause}. The newest is {known.number}.")


def _read(storage: Storage, folder: str, number: int) -> bytes | None:
    url = version_url(folder, number)
    try:
        return storage.read_file(url, MAX_MANIFEST_BYTES)
    except Refused:  # Many servers say so of a file that is missing.
        return None


def publish(storage: Storage, folder: str, manifest: Manifest) -> None:
    """Make `manifest.json` the newest version, also if another tool has just made a later one."""
    while True:
        storage.write_file(join(folder, MANIFEST_NAME), manifest.to_bytes())
        if (newest := newest_after(storage, folder, manifest)) is manifest:
            return
        manifest = newest


def claim(storage: Storage, folder: str, path: str, owner: str) -> bool:
    """Reserve a tar's name before writing it. False if another `owner` has done so.

    Readers and `index` leave a claimed tar alone unless the manifest lists it.
    """
    return storage.create_file(claim_url(folder, path), owner.encode())


def claim_url(folder: str, path: str) -> str:
    return join(folder, f"{CLAIMS}/{hashlib.sha256(path.encode()).hexdigest()[:32]}")


def unclaimed(storage: Storage, folder: str, paths: list[str]) -> list[str]:
    with suppress(Refused):  # as for a version
        claims = storage.read_files([claim_url(folder, path) for path in paths], 2**16)
        return [path for path, owner in zip(paths, claims, strict=True) if owner is None]
    return paths


def list_versions(storage: Storage, folder: str) -> list[Version]:
    """Those that can still be opened, oldest first."""
    newest, found = _newest(storage, folder), []
    for number in range(1, newest.number + 1):
        url = version_url(folder, number) if newest.format > 1 else join(folder, MANIFEST_NAME)
        if (info := storage.stat(url)) and info.size:
            one = read_version(storage, folder, number, newest)
            found.append(Version(number, info.modified, one.note, one.samples, len(one.shards)))
    return found


def clean_versions(storage: Storage, folder: str, keep_from: int) -> Cleaned:
    """Delete the versions before `keep_from`, and the files that only they need."""
    newest = _newest(storage, folder)
    numbers = [version.number for version in list_versions(storage, folder)]
    old = [number for number in numbers if number < min(keep_from, newest.number)]
    needed: set[str] = set()
    unneeded: set[str] = set()
    for number in {*numbers, newest.number}:
        manifest = read_version(storage, folder, number, newest)
        (unneeded if number in old else needed).update(_files(manifest))
    # A tar that was taken out of the set is claimed. Any other is the user's.
    tars = sorted(path for path in unneeded - needed if not _is_table(path))
    unneeded -= set(unclaimed(storage, folder, tars))
    doomed = [join(folder, path) for path in sorted(unneeded - needed)]
    doomed += [index_url(join(folder, path)) for path in tars if path in unneeded]
    doomed += _orphans(storage, folder, needed | unneeded)
    if old:
        publish(storage, folder, newest)
    sizes = {url: info.size for url in doomed if (info := storage.stat(url))}
    for url in sizes:  # First, so that a clean-up that is killed here still knows them next time.
        storage.delete_file(url)
    for number in old:  # Left empty, or a slow tool could commit this number again.
        storage.write_file(version_url(folder, number), b"")
    return Cleaned(old, len(sizes), sum(sizes.values()))


def _newest(storage: Storage, folder: str) -> Manifest:
    if manifest := read_newest(storage, folder):
        return manifest
    raise DataError(f"{redact(folder)}: it has no {MANIFEST_NAME}. `wdsloader index` writes one.")


def _files(manifest: Manifest) -> set[str]:
    paths = {file.path for segment in manifest.segments for file in segment.files()}
    return paths | {shard.path for shard in manifest.shards if not shard.retired}


def _is_table(path: str) -> bool:
    return path.startswith((TABLES, COLUMNS)) or bool(_SHAPES_NAME.fullmatch(path))


def _orphans(storage: Storage, folder: str, known: set[str]) -> list[str]:
    """Tables that killed tools left, and the shapes file of format 1."""
    paths = [file_name(url) for url in storage.list_folder(folder)]
    for name in (TABLES, COLUMNS):
        if storage.is_folder(tables := join(folder, name)):
            paths += [f"{name}/{file_name(url)}" for url in storage.list_folder(tables)]
    urls = [join(folder, path) for path in paths if _is_table(path) and path not in known]
    before = time.time() - _ORPHAN_SECONDS
    first = storage.stat(version_url(folder, 1))
    if not first or (first.size and (first.modified or before) >= before):
        return []  # Jobs from before the upgrade may still read the old shapes file.
    return [url for url in urls if (info := storage.stat(url)) and (info.modified or 0) < before]
