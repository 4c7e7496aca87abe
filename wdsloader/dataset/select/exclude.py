"""Finds the rows that `Shards(exclude=)` names."""

import unicodedata
from collections.abc import Collection

import numpy as np

from wdsloader.basics.ragged import are_among
from wdsloader.dataset.format.columns import KEY_HASH, LIVE
from wdsloader.dataset.format.hashes import name_hash
from wdsloader.dataset.identity.names import SAVED_NUMBER
from wdsloader.dataset.table import Table
from wdsloader.errors import DataError
from wdsloader.legacy.purged import count_nameless
from wdsloader.storage import Storage

_LONGEST_NUMBER = 24


def excluded_places(
    storage: Storage, table: Table, label: str, keys: Collection[str]
) -> np.ndarray:
    """Sorted. A key is matched as it is written, or else as `remove` would read it.

    One that the set never had is refused, since the list may then be about other data. So is one
    that several samples have.
    """
    spellings = {key: _spellings(key) for key in keys if key.strip()}
    if not spellings:
        return np.zeros(0, np.int64)
    wanted = np.array([one for own in spellings.values() for one in own], np.uint64)
    places, hashes = _rows_with(storage, table, wanted)
    known = set(hashes.tolist())
    if any(known.isdisjoint(own) for own in spellings.values()):
        # The other tars of its folder, and later versions, count too.
        for snapshot in table.snapshots:
            known.update(_rows_with(storage, Table(snapshot.newest.shards()), wanted)[1].tolist())
    meant, unknown = [], []
    for key, own in spellings.items():
        found = [one for one in own if one in known]
        if own[0] in known:  # as it is written
            found = own[:1]
        if len(found) > 1:
            raise DataError(f"{label}: {key!r} in exclude fits several keys: write it whole")
        meant += found
        if not found:
            unknown.append(key)
    if unknown and table.rows and len(unknown) > count_nameless(storage, table):
        first = table.keys(storage, np.arange(min(table.rows, 100)))
        example = next(filter(None, first), "")
        raise DataError(
            f"{label}: no sample has {len(unknown):,} of the keys in exclude, such as "
            f"{min(unknown)!r}. Its keys look like {example!r}. Mend or drop those."
        )
    places = places[np.isin(hashes, np.array(meant, np.uint64))]
    _check_unique(storage, table, label, places[table.status(storage, places) == LIVE])
    return places


def _check_unique(storage: Storage, table: Table, label: str, places: np.ndarray) -> None:
    """A tar that is listed twice holds the same samples twice."""
    shards, rows = table.locate(places)
    keys = table.keys(storage, places)
    samples: dict[str, tuple[str, int]] = {}
    for key, shard, row in zip(keys, shards.tolist(), rows.tolist(), strict=True):
        sample = table.shards[shard].url, row
        if samples.setdefault(key, sample) != sample:
            raise DataError(
                f"{label}: several samples have the key {key!r} in exclude. Give the tar that is "
                "meant a wl.Shards of its own, or `wdsloader remove` a table of key and shard."
            )


def _spellings(key: str) -> list[int]:
    """The hashes of what it may stand for, beginning with itself."""
    text = key.strip().lstrip("\ufeff")
    forms = [key, text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)]
    if number := SAVED_NUMBER.fullmatch(text):
        forms += [number[1].zfill(width) for width in range(_LONGEST_NUMBER)]
    return [name_hash(form) for form in dict.fromkeys(forms)]


def _rows_with(storage: Storage, table: Table, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places of the rows whose keys have any of these hashes, and those hashes."""
    ordered = np.sort(wanted)
    places, hashes = [np.zeros(0, np.int64)], [np.zeros(0, np.uint64)]
    for own in table.grouped_places():
        found = table.hashes(storage, own, KEY_HASH)
        is_wanted = are_among(found, ordered)
        places.append(own[is_wanted])
        hashes.append(found[is_wanted])
    return np.concatenate(places), np.concatenate(hashes)
