"""Deletes old versions, and the files that only they need."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from wdsloader.dataset.format.manifest import Manifest
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.claims import RETIRED, claim_url, release_claims
from wdsloader.dataset.versions.commit import commit, until_undisturbed
from wdsloader.dataset.versions.draft import Draft
from wdsloader.dataset.versions.garbage import Deleted, delete_staged_files, delete_unused_files
from wdsloader.dataset.versions.history import (
    ListedVersion,
    delete_version,
    list_versions,
    publish,
    read_version,
)
from wdsloader.storage import Storage, join

# Given the versions that exist, the number of the oldest that is to stay.
OldestKept = Callable[[Sequence[ListedVersion]], int]


class Cleaned(NamedTuple):
    versions: list[int]
    deleted: Deleted


def clean_versions(storage: Storage, folder: str, oldest_kept: OldestKept) -> Cleaned:
    commit(storage, folder, "clean", partial(_retire_tars, storage, folder, oldest_kept))
    return until_undisturbed(storage, folder, partial(_delete, storage, folder, oldest_kept))


def _retire_tars(storage: Storage, folder: str, oldest_kept: OldestKept, draft: Draft) -> None:
    """Take out the tars that tools wrote, if no version that stays has a sample in them."""
    newest = draft.base.manifest
    unused = {n for n, one in enumerate(newest.shards) if one.sha256 and one.samples_in_tar}
    unused -= {n for n, one in enumerate(newest.shards) if one.staged or newest.detached}
    unused -= tars_in_use(storage, draft.base)
    versions = list_versions(storage, folder)
    first = oldest_kept(versions)
    for version in versions:
        if unused and first <= version.number < newest.number:
            table = Table.of(storage, folder, read_version(storage, folder, version.number, newest))
            paths = {table.shards[number].record.path for number in tars_in_use(storage, table)}
            unused = {number for number in unused if newest.shards[number].path not in paths}
    # Other programs find a series of tars by counting, so it may lose only its last ones.
    series_that_stay = set()
    for number, record in reversed(list(enumerate(newest.shards))):
        series = re.sub(r"\d+\.tar$", "", record.path)
        if number in unused and series not in series_that_stay:
            storage.write_file(claim_url(folder, record.path), RETIRED.encode())
            draft.retire_tar(number)
        elif not record.retired:
            series_that_stay.add(series)


def tars_in_use(storage: Storage, table: Table) -> set[int]:
    found: set[int] = set()
    for places in table.live_places(storage):
        tars, _ = table.locations(storage, places)
        found.update(np.unique(tars).tolist())
    return found


def _delete(storage: Storage, folder: str, oldest_kept: OldestKept, newest: Manifest) -> Cleaned:
    versions = list_versions(storage, folder)
    first = min(oldest_kept(versions), newest.number)
    old = [version.number for version in versions if version.number < first]
    if old:
        publish(storage, folder, newest)  # `manifest.json` may be a copy of one of them.
    for number in old:
        delete_version(storage, folder, number)
    delete_staged_files(storage, folder, newest)
    deleted = delete_unused_files(storage, folder, newest)
    retired = (record.path for record in newest.shards if record.retired)
    release_claims(storage, folder, [p for p in retired if not storage.stat(join(folder, p))])
    return Cleaned(old, deleted)
