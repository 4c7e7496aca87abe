"""Carries a set's takedowns into the sets that were computed from it.

`precompute` registers its output with the origin before it writes, and looks at the origin after
each commit. `remove` commits first, and then looks at what is registered. So one of the two always
sees the other.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from wdsloader.dataset.computed.provenance import Provenance, relative, resolved
from wdsloader.dataset.computed.stamps import STAMP_COLUMNS
from wdsloader.dataset.format.columns import KEY_HASH, PURGED
from wdsloader.dataset.format.manifest import Manifest
from wdsloader.dataset.format.own_folder import COMPUTED, OWN_FOLDER
from wdsloader.dataset.table import Table
from wdsloader.dataset.takedown.purge import purge
from wdsloader.dataset.takedown.unlisted_parts import files_of_purged_parts
from wdsloader.dataset.versions.commit import commit
from wdsloader.dataset.versions.draft import Draft
from wdsloader.dataset.versions.history import read_newest
from wdsloader.errors import DataError
from wdsloader.legacy.unregistered import unregistered_results
from wdsloader.storage import Storage, join, redact
from wdsloader.storage.urls import scheme, server_of

_BEGUN = f"{OWN_FOLDER}/begun"
_STORES = ("file", "memory", "s3", "s3a", "gs", "gcs")


class RegisteredSet(NamedTuple):
    """`folders` are where a computed set may lie: beside the origin as before, or where it was."""

    marker: str
    folders: list[str]
    source: str


class ReachedSet(NamedTuple):
    """What became of one computed set. `fault` says why it could not be changed."""

    folder: str
    fault: str | None = None


def register_computed(storage: Storage, origin: str, folder: str, source: str) -> None:
    """`source` is that of the manifest in `folder`. A read-only origin is left alone."""
    storage.create_file(join(folder, _BEGUN), b"precompute\n")
    _note_in_origin(storage, origin, folder, source)


def _note_in_origin(storage: Storage, origin: str, folder: str, source: str) -> None:
    places = list(dict.fromkeys([relative(origin, folder), redact(folder)]))
    name = hashlib.sha256(os.fsencode(places[0])).hexdigest()[:16]
    url = join(origin, f"{COMPUTED}/{name}.json")
    data = json.dumps({"places": places, "source": source}).encode()
    with suppress(DataError):
        if storage.read_file(url, 2**16) != data:
            storage.write_file(url, data)


def forget_computed(storage: Storage, origin: str, folder: str) -> None:
    """Stop looking for a computed set that has been deleted."""
    if read_newest(storage, folder):
        raise DataError(f"--forget names {redact(folder)}, but a data set is still there")
    spellings = {folder.rstrip("/"), os.path.realpath(folder)}
    for registered in registered_sets(storage, origin):
        if spellings.intersection(registered.folders):
            storage.delete_file(registered.marker)


def registered_sets(storage: Storage, origin: str) -> list[RegisteredSet]:
    found = []
    for url in storage.list_tree(join(origin, COMPUTED)):
        if url.endswith(".json") and (data := storage.read_file(url, 2**16)):
            try:
                stored = json.loads(data)
                places = [resolved(origin, place) for place in stored["places"]]
                found.append(RegisteredSet(url, list(dict.fromkeys(places)), stored["source"]))
            except (ValueError, LookupError, TypeError):
                raise DataError(f"{redact(url)}: it is damaged. Delete it.") from None
    return found


def reach_computed_sets(storage: Storage, origin: str, *, erase: bool) -> list[ReachedSet]:
    """Take the origin's removed samples out of all that was computed from it, directly or not.

    With `erase` those sets are purged too. One that fails does not stop the others.
    """
    return list(_reach(storage, origin, erase, {origin}))


def _reach(storage: Storage, origin: str, erase: bool, seen: set[str]) -> Iterator[ReachedSet]:
    for unregistered, manifest in unregistered_results(storage, origin):
        _note_in_origin(storage, origin, unregistered, manifest.source)
    for registered in registered_sets(storage, origin):
        try:
            folder = _find(storage, origin, registered)
            if folder is None or folder in seen:
                continue
            takedowns = _Takedowns(storage, origin)
            if takedowns.are_of_a_copy(folder):
                continue
            takedowns.remove_from(folder)
            if erase:
                takedowns.purge_from(folder, registered.source)
        except DataError as error:
            yield ReachedSet(registered.folders[0], str(error))
        else:
            yield ReachedSet(folder)
            yield from _reach(storage, folder, erase, seen | {folder})


def _find(storage: Storage, origin: str, registered: RegisteredSet) -> str | None:
    """None if another set has taken its place."""
    is_replaced = False
    for place in registered.folders:
        # A file in a data set is not trusted to name a command or a host.
        if scheme(place) not in _STORES and server_of(place) != server_of(redact(origin)):
            raise DataError("it lies on another server, so run `wdsloader remove` on it by itself")
        if manifest := read_newest(storage, place):
            if manifest.source == registered.source:
                return place
            is_replaced = True
        elif _is_begun(storage, place):
            return place
    if not is_replaced:
        raise DataError("no data set is there")
    return None


def _is_begun(storage: Storage, folder: str) -> bool:
    """Whether a `precompute` has started there. A bare folder may be a mount that is missing."""
    return storage.stat(join(folder, _BEGUN)) is not None


def follow_origin(storage: Storage, folder: str, origin: str) -> None:
    """Remove the results whose samples the origin has taken down, and purge those it has purged."""
    manifest = read_newest(storage, folder)
    takedowns = _Takedowns(storage, origin)
    if manifest is None or not len(takedowns.places):
        return
    after = takedowns.remove_from(folder)
    must_purge = takedowns.is_purge_due(folder, after)
    if must_purge:
        takedowns.purge_from(folder, manifest.source)
    if must_purge or after.number != manifest.number:
        for reached in reach_computed_sets(storage, folder, erase=must_purge):
            if reached.fault:
                raise DataError(f"{redact(reached.folder)}: {reached.fault}")


class _Takedowns:
    """Those of an origin's newest version."""

    def __init__(self, storage: Storage, origin: str) -> None:
        self._storage = storage
        self._table = Table.of(storage, origin, read_newest(storage, origin) or Manifest())
        self.places = self._table.places_taken_down(storage)
        self._purged = self._table.places_purged(storage)

    def are_of_a_copy(self, folder: str) -> bool:
        """Whether the set in `folder` follows another copy of the origin, which lacks some of them.

        A copied origin still lists the computed sets of the original.
        """
        storage = self._storage
        provenance = Provenance.of(read_newest(storage, folder) or Manifest(), redact(folder))
        own = provenance.origin(folder) if provenance else None
        if own is None or not isinstance(own.data, str) or not storage.is_folder(own.data):
            return False
        theirs = _Takedowns(storage, own.data)
        is_same_set = theirs._table.lineage == self._table.lineage
        return is_same_set and not np.isin(self.places, theirs.places).all()

    def remove_from(self, folder: str) -> Manifest:
        def remove(draft: Draft) -> None:
            draft.remove(_results_of(self._storage, draft.base, self._table, self.places))

        manifest = read_newest(self._storage, folder)
        if manifest is None or not len(self.places):
            return manifest or Manifest()
        return commit(self._storage, folder, "remove", remove)

    def is_purge_due(self, folder: str, manifest: Manifest) -> bool:
        storage = self._storage
        if any(record.staged for record in manifest.shards):  # One was begun.
            return True
        if files_of_purged_parts(storage, folder, manifest, self._purged_keys()):
            return True
        results = Table.of(storage, folder, manifest)
        places = _results_of(storage, results, self._table, self._purged)
        return bool((results.status(storage, places) != PURGED).any())

    def _purged_keys(self) -> np.ndarray:
        return self._table.hashes(self._storage, self._purged, KEY_HASH)

    def purge_from(self, folder: str, source: str) -> None:
        def begin(draft: Draft) -> None:
            draft.manifest.source = draft.manifest.source or source

        if not len(self._purged):
            return
        if read_newest(self._storage, folder) is None:
            commit(self._storage, folder, "purge", begin)  # A running `precompute` must notice.
        purge(self._storage, folder, self._purged_keys())


def _results_of(storage: Storage, results: Table, origin: Table, samples: np.ndarray) -> np.ndarray:
    """By their keys. Where other samples have the same key, by what they were computed from."""
    if not len(samples):
        return samples
    keys = results.hashes(storage, results.places(), KEY_HASH)
    found = np.flatnonzero(np.isin(keys, origin.hashes(storage, samples, KEY_HASH)))
    inputs = results.hashes(storage, found, STAMP_COLUMNS["revision"])
    is_certain = np.isin(inputs, origin.revisions(storage, samples))
    return found[is_certain | ~np.isin(keys[found], keys[found[is_certain]])]
