"""What a set needs in order to hold its input: the samples to add, replace and drop."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from shard_tools.build.check.survey import Survey
from shard_tools.build.write.column_changes import (
    ColumnChange,
    changed_columns,
    outdated_prompts,
    settle_columns,
)
from shard_tools.build.write.pairing import BARRED, Signs, match
from shard_tools.cli.console import counted
from shard_tools.tables.column_kinds import ColumnType
from wdsloader import DataError
from wdsloader.dataset.format.columns import DROPPED, KEY_HASH, LIVE, PURGED, is_taken_down
from wdsloader.dataset.format.hashes import name_hash
from wdsloader.dataset.identity.fingerprints import (
    FINGERPRINT,
    complete_fingerprints,
    read_fingerprints,
)
from wdsloader.dataset.identity.matcher import NEW
from wdsloader.dataset.table import Table
from wdsloader.storage import Storage

_ROW_NUMBER = r"^\d{9,15}$"
_NO_NUMBER = np.uint64(2**64 - 1)


@dataclass
class SetChanges:
    """`entries` are the rows to write, each with a key, and the place that it takes or NEW."""

    entries: np.ndarray
    keys: list[str]
    places: np.ndarray
    dropped: np.ndarray  # places
    columns: dict[str, ColumnType]
    column_changes: list[ColumnChange]
    # Places whose members stay, and the fingerprints that they must be known by from now on.
    renamed: tuple[np.ndarray, np.ndarray]
    next_number: int  # for a sample that needs a key
    notes: list[str]

    @property
    def added(self) -> int:
        return int((self.places == NEW).sum())

    @property
    def changed(self) -> int:
        own = [self.places[self.places != NEW], *(one.places for one in self.column_changes)]
        return len(np.unique(np.concatenate(own)))

    def digest(self) -> str:
        """Of all that decides the bytes of the new tars."""
        digest = hashlib.sha256(repr((self.keys, self.columns)).encode())
        digest.update(self.entries["digest"].tobytes() + self.places.tobytes())
        return digest.hexdigest()


def plan_changes(
    storage: Storage, table: Table, survey: Survey, *, is_whole: bool, rewrites_all: bool
) -> SetChanges:
    """If the input `is_whole`, the set becomes like it. Otherwise it only gains what it lacks.

    `rewrites_all` is for readers that take whole tars: no tar in use holds an outdated sample.
    """
    entries, places = survey.entries, table.places()
    known = read_fingerprints(storage, table, places)
    status = table.status(storage, places)
    is_unknown = (status == PURGED) & (known["key"] == 0) & (known["text"] == 0)
    numbers = _key_numbers(storage, table, places)
    next_number = max(table.manifest.info.get("rows", 0), len(places), _after(numbers))
    if not is_whole:
        places = places[_may_match(storage, table, survey, known, status)]
    known = complete_fingerprints(storage, table, places, known[places])
    rows = _signs(entries, entries["row"])
    partners = match(rows, _signs(known, numbers[places]), status[places], is_whole=is_whole)
    _check_none_returns(survey, partners, int(is_unknown.sum()), is_whole)

    paired = np.flatnonzero(partners >= 0)
    own_places, own_known = places[partners[paired]], known[partners[paired]]
    is_live, is_back = status[own_places] == LIVE, status[own_places] == DROPPED
    differs = own_known["content"] != entries["content"][paired]
    is_followed = is_back | (is_live & is_whole)
    is_replaced = is_back | (is_followed & differs)
    dropped = np.setdiff1d(places[status[places] == LIVE], own_places) if is_whole else places[:0]
    if rewrites_all and (is_replaced.any() or len(dropped)):
        is_replaced = is_followed
    is_renamed = is_followed & ~is_replaced & _has_other_name(entries[paired], own_known)

    new = entries[partners == NEW]
    new_keys, next_number = _new_keys(storage, table, survey, new, next_number)
    old_keys = table.read_columns(storage, own_places[is_replaced], ["key"])["key"].to_pylist()
    columns = settle_columns(storage, table, survey)
    followed = entries[paired[is_followed]], own_places[is_followed]
    replaced = entries[paired[is_replaced]], own_places[is_replaced]

    notes = []
    barred = np.union1d(paired[is_taken_down(status[own_places])], np.where(partners == BARRED))
    if len(barred):
        rows_out, shown = counted(len(barred), "row"), _named(survey, entries[barred])
        notes.append(f"{rows_out} stayed out, as removed from the set ({shown})")
    if not is_whole and (count := int((is_live & differs).sum())):
        notes.append(
            f"the set has {counted(count, 'row')} in an earlier form, which --append leaves as it "
            "is; --overwrite with the whole input would bring the set up to date"
        )
    notes += notes_on_repeats(_count_other_keys(new_keys, new["key"]))
    filled = {*columns, "split"} if table.manifest.split else set(columns)
    if len(new) and (lacking := [name for name in table.columns if name not in filled]):
        notes.append(f"the new samples have null in the columns {', '.join(lacking)}")
    return SetChanges(
        entries=np.concatenate([entries[paired[is_replaced]], new]),
        keys=[*old_keys, *new_keys],
        places=np.concatenate([own_places[is_replaced], np.full(len(new), NEW)]),
        dropped=dropped,
        columns=columns,
        column_changes=[
            *outdated_prompts(storage, table, survey, *replaced),
            *changed_columns(storage, table, survey, columns, *followed),
        ],
        renamed=(own_places[is_renamed], entries[paired[is_renamed]]),
        next_number=next_number,
        notes=notes,
    )


def notes_on_repeats(count: int) -> list[str]:
    return [f"the row's number was added to {counted(count, 'repeated key')}"] if count else []


def _named(survey: Survey, entries: np.ndarray) -> str:
    """Where the input has the first few."""
    return ", ".join(record.place for record in survey.records(entries[:5]))


def _signs(fingerprints: np.ndarray, numbers: np.ndarray) -> Signs:
    return {name: fingerprints[name] for name in FINGERPRINT.names or ()} | {"number": numbers}


def _has_other_name(entries: np.ndarray, known: np.ndarray) -> np.ndarray:
    has_other_key = (entries["key"] != 0) & (entries["key"] != known["key"])
    has_other_paths = (known["paths"] != 0) & (entries["paths"] != known["paths"])
    return has_other_key | has_other_paths


def _key_numbers(storage: Storage, table: Table, places: np.ndarray) -> np.ndarray:
    """The number that each key spells, if it is one that `build` might make up."""
    import pyarrow.compute as pc  # slow to import

    keys = table.read_columns(storage, places, ["key"])["key"].cast("string")
    is_number = pc.match_substring_regex(keys, _ROW_NUMBER).fill_null(False)
    numbers = np.full(len(places), _NO_NUMBER)
    numbers[np.asarray(is_number)] = keys.filter(is_number).cast("uint64").to_numpy()
    return numbers


def _after(numbers: np.ndarray) -> int:
    return int(numbers[numbers != _NO_NUMBER].max(initial=0)) + 1


def _may_match(
    storage: Storage, table: Table, survey: Survey, known: np.ndarray, status: np.ndarray
) -> np.ndarray:
    """The samples that have anything in common with a row. An append looks at no others."""
    entries, is_alike = survey.entries, np.zeros(len(known), bool)
    for part in ("key", "paths", "media", "content"):
        is_alike |= np.isin(known[part], entries[part][entries[part] != 0])
    is_bare = (known["media"] == 0) & (known["content"] == 0) & (status != PURGED)
    if is_bare.any():  # Nothing but their lengths is known without reading them.
        lengths = {frozenset(m.length for m in r.members) for r in survey.records(entries)}
        largest, bare = [max(own) for own in lengths], np.flatnonzero(is_bare)
        for positions, _, index, rows in table.indexed(storage, bare):
            longest = np.maximum.reduceat(index.numbers["length"], index.starts[:-1])
            is_alike[bare[positions]] |= np.isin(longest[rows], largest)
    return is_alike


def _check_none_returns(survey: Survey, partners: np.ndarray, unknown: int, is_whole: bool) -> None:
    """An input that repeats the set may also repeat the purged samples of which it has no trace."""
    new = survey.entries[partners == NEW]
    if unknown and len(new) and (is_whole or len(new) < len(partners)):
        raise DataError(
            f"nothing was written: the set has no trace of {counted(unknown, 'purged sample')}, "
            f"so it can't tell them from the input's {counted(len(new), 'new row')}"
            f" ({_named(survey, new)}). Take the purged ones out of the input, and add any that "
            "are really new with --append and an input of their own."
        )


def _new_keys(
    storage: Storage, table: Table, survey: Survey, new: np.ndarray, first_number: int
) -> tuple[list[str], int]:
    """Keys that no sample of the set has ever had, and the next number that is free."""
    given: list[Any] = [None] * len(new)
    if new["key"].any():
        given = [record.key for record in survey.records(new)]
    taken = np.sort(table.hashes(storage, table.places(), KEY_HASH))
    keys: dict[str, None] = {}

    def is_taken(key: str) -> bool:
        code = np.uint64(name_hash(key))
        return key in keys or bool(taken.searchsorted(code) < taken.searchsorted(code, "right"))

    number = first_number
    for own in given:
        key = own or f"{number:09d}"
        while is_taken(key):
            number += key != own
            key = f"{own}-{number}" if own else f"{number:09d}"
        keys[key] = None
        number += 1
    return list(keys), number


def _count_other_keys(keys: list[str], given: np.ndarray) -> int:
    return sum(
        code not in (0, name_hash(key)) for key, code in zip(keys, given.tolist(), strict=True)
    )
