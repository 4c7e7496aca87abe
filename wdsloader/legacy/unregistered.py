"""Computed sets of format 2, which left no note of themselves with their origin."""

import glob
import os
from collections.abc import Iterator
from contextlib import suppress

from wdsloader.dataset.computed.provenance import Provenance
from wdsloader.dataset.format.manifest import MANIFEST_NAME, Manifest
from wdsloader.dataset.versions.history import read_newest
from wdsloader.errors import DataError
from wdsloader.legacy.indexes import is_old_digest
from wdsloader.storage import Storage, is_remote, parent

UNKNOWN_RESULTS = (
    "sets that wdsloader 0.2 computed from this one are reached only if they are finished, and lie "
    "in or beside it on a local disk. Call `precompute` once for each of the others, which takes "
    "these samples out too."
)


def may_have_unknown_results(manifest: Manifest) -> bool:
    return any(is_old_digest(record.digest) for record in manifest.shards)


def unregistered_results(storage: Storage, origin: str) -> Iterator[tuple[str, Manifest]]:
    """Those in the folders in or beside `origin` that name it as theirs."""
    manifest = None if is_remote(origin) else read_newest(storage, origin)
    if manifest is None or not may_have_unknown_results(manifest):
        return
    for folder in _sets_near(storage, origin):
        with suppress(DataError):  # It is not ours, or can't be read as a computed set.
            results = read_newest(storage, folder)
            if results and _is_old_result_of(folder, results, origin, manifest.lineage):
                yield folder, results


def _sets_near(storage: Storage, origin: str) -> Iterator[str]:
    """If `origin` is a link, beside both the link and the folder itself."""
    real = os.path.realpath(origin)
    for around in dict.fromkeys([os.path.realpath(parent(origin)), parent(real), real]):
        yield from map(parent, storage.glob(os.path.join(glob.escape(around), "*", MANIFEST_NAME)))


def _is_old_result_of(folder: str, results: Manifest, origin: str, lineage: str) -> bool:
    provenance = Provenance.of(results, folder)
    if provenance is None or provenance.is_stamped or provenance.lineage != lineage:
        return False
    named = provenance.origin(folder)
    return named is not None and named.data == os.path.realpath(origin)
