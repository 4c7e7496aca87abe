"""A data set's history. Creating a version's manifest commits it; `manifest.json` is a copy."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from wdsloader.dataset.format.index import FORMAT
from wdsloader.dataset.format.manifest import MANIFEST_NAME, Manifest, parse_manifest, read_manifest
from wdsloader.dataset.format.own_folder import VERSIONS
from wdsloader.errors import DataError
from wdsloader.limits import MAX_MANIFEST_BYTES
from wdsloader.storage import Absent, Refused, Storage, is_remote, join, redact

_MANIFEST_START, _MANIFEST_END = b'{\n "format": "wdsloader-manifest"', b"\n}\n"
_STUB_START = b'{"cleaned": true'  # of the file that keeps a deleted version's number taken


class ListedVersion(NamedTuple):
    number: int
    time: float | None  # when its manifest was written, in seconds since 1970
    note: str
    samples: int
    shards: int


def version_url(folder: str, number: int) -> str:
    return join(folder, f"{VERSIONS}/{number:06d}.json")


def holds_version(data: bytes) -> bool:
    """False for a stub, and for what an interrupted write leaves on a mounted bucket."""
    is_cut = _MANIFEST_START.startswith(data[: len(_MANIFEST_START)])
    is_cut = is_cut and not data.endswith(_MANIFEST_END)
    return not (is_cut or data.startswith(_STUB_START))


def newest_after(storage: Storage, folder: str, known: Manifest) -> Manifest:
    """The newest version. `manifest.json` lags behind if a tool was killed or overtaken."""
    if not is_remote(folder):
        # A mounted bucket remembers for minutes that a file was absent, until it lists its folder.
        storage.list_tree(join(folder, VERSIONS))
    number, newest = known.number, None
    while (data := read_version_file(storage, folder, number + 1)) is not None:
        number += 1
        if number == known.number + 2 and read_version_file(storage, folder, 0) is not None:
            return known  # There is no version 0: this server answers every path.
        if holds_version(data):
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
    data = read_version_file(storage, folder, number)
    if data is not None and holds_version(data):
        return parse_manifest(data, redact(version_url(folder, number)))
    cause = "has been cleaned up" if data is not None else "does not exist"
    raise DataError(f"{redact(folder)}: version {number} {cause}. The newest is {known.number}.")


def read_version_file(storage: Storage, folder: str, number: int) -> bytes | None:
    url = version_url(folder, number)
    try:
        return storage.read_file(url, MAX_MANIFEST_BYTES)
    except Refused:  # Many servers say so of a file that is missing.
        return None


def publish(storage: Storage, folder: str, manifest: Manifest) -> None:
    """Make `manifest.json` the newest version, also if another tool has just made a later one."""
    while True:
        if manifest.format == FORMAT:
            data = manifest.to_bytes()
        else:  # `to_bytes` would misstate its format.
            data = read_version_file(storage, folder, manifest.number) or b""
        try:
            if holds_version(data):
                storage.write_file(join(folder, MANIFEST_NAME), data)
        except Absent:  # A purge has taken our work file for a killed tool's.
            storage.write_file(join(folder, MANIFEST_NAME), data)
        if (newest := newest_after(storage, folder, manifest)) is manifest:
            return
        manifest = newest


def kept_versions(storage: Storage, folder: str, newest: Manifest) -> Iterator[Manifest]:
    """Those that can still be opened, from the oldest up to `newest`."""
    for number in range(1, newest.number):
        data = read_version_file(storage, folder, number)
        if data is not None and holds_version(data):
            yield parse_manifest(data, redact(version_url(folder, number)))
    yield newest


def list_versions(storage: Storage, folder: str) -> list[ListedVersion]:
    """Those that can still be opened, oldest first."""
    if (newest := read_newest(storage, folder)) is None:
        raise DataError(
            f"{redact(folder)}: it has no {MANIFEST_NAME}. `wdsloader index` writes one."
        )
    found = []
    for one in kept_versions(storage, folder, newest):
        info = storage.stat(version_url(folder, one.number))
        info = info or storage.stat(join(folder, MANIFEST_NAME))
        tars = sum(not record.retired for record in one.shards)
        modified = info.modified if info else None
        found.append(ListedVersion(one.number, modified, one.note, one.samples, tars))
    return found


def delete_version(storage: Storage, folder: str, number: int) -> None:
    """A stub stays, or a slow tool could commit this number again. It notes the version's time."""
    stub = {"cleaned": True, "made": _time_of(storage, folder, number)}
    storage.write_file(version_url(folder, number), json.dumps(stub).encode())


def time_of_making(storage: Storage, folder: str, manifest: Manifest) -> float | None:
    """When the set was first built or copied here, as far as its files tell."""
    first_tar = storage.stat(join(folder, manifest.shards[0].path))
    times = [_time_of(storage, folder, 1)]
    if first_tar:
        times.append(first_tar.modified)
    return min(filter(None, times), default=None)


def _time_of(storage: Storage, folder: str, number: int) -> float | None:
    data = read_version_file(storage, folder, number) or b""
    if data.startswith(_STUB_START):
        made: float | None = json.loads(data)["made"]
        return made
    info = storage.stat(version_url(folder, number))
    return info.modified if info else None


def create_version(storage: Storage, folder: str, manifest: Manifest) -> bool:
    """False if another tool was first. A number whose file holds no version is passed over."""
    while not storage.create_file(version_url(folder, manifest.number), manifest.to_bytes()):
        data = read_version_file(storage, folder, manifest.number)
        if data is None or holds_version(data):
            return False
        manifest.number += 1
    publish(storage, folder, manifest)
    return True
