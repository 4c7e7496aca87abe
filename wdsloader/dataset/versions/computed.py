"""A set that `precompute` made holds copies, so a reader is told when their origin has moved on."""

import hashlib
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from wdsloader.dataset.format.manifest import Manifest
from wdsloader.dataset.snapshot import Home, Snapshot
from wdsloader.dataset.versions.history import read_newest
from wdsloader.errors import DataError, logger
from wdsloader.storage import Storage, is_remote, redact

PRECOMPUTED = "precompute"  # its entry in a manifest's `info`
_REMOVALS = "members"  # a name that no column may have


def table_digests(manifest: Manifest, segments: int | None = None) -> dict[str, str]:
    """By column. An append adds segments, so it changes none of these over the first ones."""
    files: dict[str, list[tuple[int, str]]] = {}
    for number, segment in enumerate(manifest.segments[:segments]):
        for name, file in (*segment.columns.items(), (_REMOVALS, segment.status)):
            if file:
                files.setdefault(name, []).append((number, file.path))
    return {n: hashlib.sha256(repr(own).encode()).hexdigest()[:16] for n, own in files.items()}


def local_places(home: Home, named: Sequence[str]) -> list[str]:
    """Paths from the set's folder. A manifest is never trusted to name a host or a command."""
    if is_remote(home.folder) or any(is_remote(one) or one.startswith("pipe:") for one in named):
        return []
    return [os.path.normpath(os.path.join(home.folder, one)) for one in named]


def warn_if_outdated(
    storage: Storage, snapshots: Sequence[Snapshot], columns: Collection[str]
) -> None:
    """`snapshots` are a base and the sets joined to it, and `columns` those that a loader uses."""
    base = snapshots[0]
    for snapshot in snapshots:
        for home in snapshot.homes:
            info = home.manifest.info.get(PRECOMPUTED)
            if not (info and info.get("versioned")):
                continue
            _refuse_rebuilt_origin(home, info, snapshots)
            is_origin = base.manifest.lineage == info["lineage"] and snapshot is not base
            origin = base.manifest if is_origin else _newest_origin(storage, home, info)
            if not origin or origin.lineage != info["lineage"] or origin.number <= info["version"]:
                continue
            copied = [*columns, _REMOVALS] if snapshot is base else []
            changes = _changes(origin, info, [*info["read_columns"], *copied])
            if snapshot is base and len(origin.segments) > info["segments"]:
                changes.append("samples were added")
            if changes:
                logger.warning(
                    "%s: it was computed from version %d of its data, and since then %s. Run "
                    "`precompute` again, which encodes only what has changed.",
                    redact(home.folder), info["version"], " and ".join(changes),
                )  # fmt: skip


def _refuse_rebuilt_origin(
    home: Home, info: Mapping[str, Any], snapshots: Sequence[Snapshot]
) -> None:
    place = info["index"] or info["data"][0]
    places = [place, *local_places(home, [place])]
    for other in (one for snapshot in snapshots for one in snapshot.homes):
        if redact(other.folder) in places and other.manifest.lineage != info["lineage"]:
            raise DataError(
                f"{redact(home.folder)}: it was computed from another build of "
                f"{redact(other.folder)}, so its keys name other samples. Run `precompute` again, "
                "into a new folder."
            )


def _newest_origin(storage: Storage, home: Home, info: Mapping[str, Any]) -> Manifest | None:
    for folder in local_places(home, [info["index"] or info["data"][0]]):
        with suppress(DataError, OSError):  # Training doesn't need it.
            return read_newest(storage, folder)
    return None


def _changes(origin: Manifest, info: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    now = table_digests(origin, info["segments"])
    return [
        "samples were removed" if name == _REMOVALS else f"the column {name!r} has changed"
        for name in dict.fromkeys(names)
        if now.get(name) != info["tables"].get(name)
    ]
