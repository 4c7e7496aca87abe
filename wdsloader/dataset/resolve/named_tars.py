"""Tars that were given one by one: those that a manifest describes, and loose ones."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from wdsloader.dataset.format.columns import LIVE
from wdsloader.dataset.format.find_index import find_indexes, shard_has_changed
from wdsloader.dataset.format.index import digest_has_checksums, header_part
from wdsloader.dataset.format.loose_tars import manifest_of_loose_tars
from wdsloader.dataset.resolve.paths import tar_is_unlisted
from wdsloader.dataset.snapshot import Shard, Snapshot
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.claims import unclaimed
from wdsloader.errors import DataError
from wdsloader.storage import Storage, file_name, is_remote, parent, redact

_COPIES_NAMED = 10


class NamedTar(NamedTuple):
    """A tar that was given by itself, or found by a pattern or in a folder with no manifest."""

    url: str
    folder: str  # whose manifest describes it, if it has one
    path: str | None  # its name there
    is_listing: bool


def sort_out(
    storage: Storage, snapshot: Snapshot, urls: dict[str, str], *, compare: bool
) -> tuple[dict[str, list[Shard]], list[str]]:
    """Of the tars with these paths and URLs: the shards of those in the set, and the others.

    Such a tar is not listed, or with `compare` has been replaced since. It is refused where it
    could repeat the samples of another tar, or bring removed ones back.
    """
    newest = snapshot.last_seen
    own = _shards_by_url(storage, snapshot, urls)
    listed = newest.tar_paths
    unlisted = unclaimed(storage, snapshot.folder, [path for path in urls if path not in listed])
    changed = _changed_tars(storage, snapshot, own) if compare else []
    unknown = [*(urls[path] for path in unlisted), *changed]
    own = {url: shards for url, shards in own.items() if url not in unknown}
    if own or any(record.removed for record in newest.shards):
        if unlisted:
            raise tar_is_unlisted(snapshot.folder, file_name(unlisted[0]))
        if changed:
            raise shard_has_changed(changed[0])
    return own, unknown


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
            holders = np.unique(alone.locations(storage, places)[0]).tolist()
            paths += [snapshot.manifest.shards[number].path for number in holders]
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


def refuse_copies(label: str, shards: Iterable[Shard]) -> None:
    """Among the loose tars of each folder. Keys may repeat, so only whole files are compared."""
    originals: dict[tuple[str, str], list[Shard]] = {}
    copies: dict[str, str] = {}
    for shard in sorted(shards, key=lambda shard: (len(shard.url), shard.url)):
        alike = originals.setdefault((parent(shard.url), header_part(shard.record.digest)), [])
        original = next((one for one in alike if _may_be_same(one, shard)), None)
        if original is None:
            alike.append(shard)
        elif original.url != shard.url and shard.record.samples:
            copies[shard.url] = original.url
    if copies:
        named = [f"{redact(copy)} is a copy of {redact(url)}" for copy, url in copies.items()]
        if len(named) > _COPIES_NAMED:
            named[_COPIES_NAMED:] = [f"and {len(named) - _COPIES_NAMED:,} more are copies"]
        raise DataError(
            f"{label}: samples would come twice, since {', '.join(named)}. Move the copies away. "
            "To repeat samples on purpose, give the tars as a list, or use wl.Shards(repeats=)."
        )


def _may_be_same(one: Shard, other: Shard) -> bool:
    """Of two tars with the same headers and ends, which only checksums can tell apart."""
    digests = one.record.digest, other.record.digest
    return digests[0] == digests[1] or not all(map(digest_has_checksums, digests))


def loose_shards(storage: Storage, urls: Sequence[str]) -> dict[str, list[Shard]]:
    urls = list(dict.fromkeys(urls))
    snapshot = Snapshot("", manifest_of_loose_tars(storage, urls), urls)
    return {shard.url: [shard] for shard in snapshot.shards()}
