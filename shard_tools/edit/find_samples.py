"""Finds the samples that a user's list or table names, however its names were saved."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shard_tools.cli.console import track
from shard_tools.tables.listings import ABSENT, SampleList
from wdsloader import DataError
from wdsloader.basics.ragged import grouped
from wdsloader.dataset.identity.names import (
    form_hash,
    forms_of_name,
    forms_of_value,
    hash_column,
    names_a_picture,
    picture_of,
)
from wdsloader.dataset.identity.tombstones import TOMBSTONE, tombstone_entries
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.history import time_of_making
from wdsloader.storage import Storage, file_name

_ORIGINAL_KEY = "original_key"  # the input's, where `build` had to give another
_PROOFS = ("target_hash", "target_path", "source_hash", "source_path")


class Matches(NamedTuple):
    """Parallel arrays. The listing's row `name` fits the sample at `place`.

    `picture` is the hash of the picture by which it fits, or 0 if it does so by something else.
    """

    place: np.ndarray
    name: np.ndarray
    picture: np.ndarray

    def take(self, chosen: np.ndarray) -> "Matches":
        return Matches(*(column[chosen] for column in self))

    def unmatched(self, listing: SampleList) -> list[str]:
        rows = np.setdiff1d(np.arange(len(listing.names)), self.name).tolist()
        return list(dict.fromkeys(listing.names[row].text for row in rows))

    def ambiguous(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each name that fits several samples, unless by one picture, with their places."""
        repeated = self.take(np.bincount(self.name)[self.name] > 1)
        for name, positions in grouped(repeated.name):
            own = repeated.take(positions)
            places = np.unique(own.place)
            pictures = np.unique(own.picture[own.picture != 0])
            fits_all = (
                len(np.unique(own.place[own.picture == one])) == len(places) for one in pictures
            )
            if len(places) > 1 and not any(fits_all):
                yield name, places


def find_samples(
    storage: Storage,
    table: Table,
    listing: SampleList,
    on: Sequence[str],
    *,
    is_takedown: bool = False,
) -> Matches:
    """Match the listing's names with the columns `on`. Removed and purged samples are found too.

    A name that some sample has exactly fits no other.
    """
    known = ["key", *table.columns]
    if unknown := [column for column in on if column not in known]:
        raise DataError(f"--on names {unknown[0]!r}, but the data set has {', '.join(known)}")
    columns = list(on)
    if "key" in on and _ORIGINAL_KEY in known:
        columns.append(_ORIGINAL_KEY)
    found = array("Q")  # for each match: the place, the name, the picture, and whether it is exact
    for column in columns:
        # A key that the input repeated may mean any of its samples, unless the table shows which.
        may_be_exact = column in on or (is_takedown and not proof_columns(table, listing))
        for place, name, picture, is_exact in _search(storage, table, listing, column):
            found.extend((place, name, picture, is_exact and may_be_exact))
    rows = np.array(found, np.uint64).reshape(-1, 4)
    places, names, _, exactness = rows.T
    is_kept = np.ones(len(rows), bool)
    if "key" in on:
        is_kept = _are_in_named_shard(storage, table, listing, places, names)
    are_exact = is_kept & (exactness > 0)
    is_kept &= are_exact | ~np.isin(names, names[are_exact])
    places, names, pictures = np.unique(rows[is_kept, :3], axis=0).T
    return Matches(places.astype(np.int64), names.astype(np.int64), pictures)


def _search(
    storage: Storage, table: Table, listing: SampleList, column: str
) -> Iterator[tuple[int, int, int, bool]]:
    names: dict[str, list[int]] = defaultdict(list)
    for number, name in enumerate(listing.names):
        for form in forms_of_name(column, name.text):
            names[form].append(number)
    wanted = [column]
    if names_a_picture(column):
        wanted.append(hash_column(column))
    for places in track(table.grouped_places(), "Matching", len(list(table.groups()))):
        values = {n: c.to_pylist() for n, c in table.read_columns(storage, places, wanted).items()}
        for row, value in enumerate(values[column]):
            if value is None:
                continue
            for form in forms_of_value(column, value):
                if form in names:
                    picture = picture_of(column, {name: own[row] for name, own in values.items()})
                    for number in names[form]:
                        yield int(places[row]), number, picture, form[0] == "="
    if table.has_column(TOMBSTONE):
        forms = {form_hash(column, form): form for form in names}
        for place, form_number, picture in tombstone_entries(storage, table):
            if form_number in forms:
                form = forms[form_number]
                yield from ((place, number, picture, form[0] == "=") for number in names[form])


def _are_in_named_shard(
    storage: Storage, table: Table, listing: SampleList, places: np.ndarray, names: np.ndarray
) -> np.ndarray:
    """A table's column `shard` tells apart samples that have one key."""
    if not any(name.shard for name in listing.names):
        return np.ones(len(places), bool)
    places = places.astype(np.int64)
    numbers = table.locate(places)[0].tolist()
    tars = table.locations(storage, places)[0].tolist()
    closeness = np.full(len(places), 2)
    for position, name in enumerate(names.tolist()):
        if named := listing.names[name].shard:
            shard = table.shards[numbers[position]]
            urls = {shard.url}
            if tars[position] >= 0:
                urls.add(shard.snapshot.urls[tars[position]])
            closeness[position] = max(_closeness(url, named) for url in urls)
    is_certain = closeness == 2
    return is_certain | ((closeness == 1) & ~np.isin(names, names[is_certain]))


def _closeness(url: str, named: str) -> int:
    if f"/{url}".endswith(f"/{named}"):
        return 2
    return int(file_name(named) == file_name(url))  # The set may have been moved.


def proof_columns(table: Table, listing: SampleList) -> list[str]:
    """Those of both the set and the listing that show which sample a row is about."""
    return [name for name in _PROOFS if name in listing.columns and name in table.columns]


def check_same_samples(
    storage: Storage, table: Table, listing: SampleList, matches: Matches, proofs: Sequence[str]
) -> None:
    """Refuse keys that were taken from another build, where they named other samples."""
    is_proven = False
    for column, stored in table.read_columns(storage, matches.place, proofs).items():
        for position, value in enumerate(stored.to_pylist()):
            given = listing.columns[column][matches.name[position]]
            if not value or given in (ABSENT, None, ""):
                continue
            is_proven = True
            if given == value:
                continue
            if set(forms_of_name(column, given)).isdisjoint(forms_of_value(column, value)):
                raise DataError(
                    f"{listing.label}: it seems to be about another build of this data set. Its "
                    f"{column} for the key {listing.names[matches.name[position]].text} is "
                    f"{given!r}, and the sample's is {value!r}. To match by that column, add "
                    f"--on {column}."
                )
    if not is_proven and _predates_keys(storage, table, listing, matches):
        raise DataError(
            f"{listing.label}: it is older than this data set, whose keys are row numbers, so they "
            "may name the samples of an earlier build. Match by a picture, with --on target_hash "
            "or --on target_path. If the set is only a copy, `touch` the file."
        )


def _predates_keys(storage: Storage, table: Table, listing: SampleList, matches: Matches) -> bool:
    shards = [table.shards[n] for n in np.unique(table.locate(matches.place)[0]).tolist()]
    snapshots = {
        shard.snapshot for shard in shards if shard.record.numbered and shard.snapshot.folder
    }
    made = (time_of_making(storage, snapshot.folder, snapshot.manifest) for snapshot in snapshots)
    written = listing.modified
    return written is not None and any(time and time > written for time in made)
