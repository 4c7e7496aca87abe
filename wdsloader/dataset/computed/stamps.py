"""What each computed result was made from, and whether the origin still has that.

`precompute` stores a stamp with each result. It and the loader both compare stamps here, so the
one encodes again exactly what the other refuses. The arithmetic is part of the format.
"""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from wdsloader.dataset.format.column_types import values_differ
from wdsloader.dataset.format.columns import KEY_HASH, LIVE, is_taken_down
from wdsloader.dataset.format.hashes import name_hash
from wdsloader.dataset.format.member_records import split_variant
from wdsloader.dataset.identity.matcher import NEW, Matcher
from wdsloader.dataset.stored_members import LISTED_TOGETHER, Members, members_of
from wdsloader.dataset.table import Table
from wdsloader.fields.field import Field, Slot
from wdsloader.fields.member_matching import find_members
from wdsloader.geometry.draws import mix
from wdsloader.storage import Storage

STAMP = np.dtype(
    [
        ("revision", "<u8"),  # of the sample's members: while it stays, so do the next two
        ("members", "<u8"),  # the checksums of those that the fields read; 0 if not recorded
        ("prompt", "<u8"),  # the checksum of `txt`, of which the result has a copy
        ("values", "<u8"),  # the columns that the fields read, and where their texts lie
    ]
)
STAMP_COLUMNS = {part: f"wds:input_{part}" for part in STAMP.names or ()}
PROMPT = Field("txt", kind="bytes", optional=True)
TEXT_KINDS = ("text", "value")


class Inputs:
    """What an encoder sees of the samples of `table`, through `fields` and further `columns`."""

    def __init__(
        self, storage: Storage, table: Table, fields: Mapping[str, Field], columns: Sequence[str]
    ) -> None:
        self.storage, self.table, self.fields, self.columns = storage, table, fields, columns
        self.places = table.places()
        self.column_names = sorted({*columns, *(c for f in fields.values() for c in f.columns)})
        self._find = functools.cache(self._find_suffixes)

    @functools.cached_property
    def status(self) -> np.ndarray:
        return self.table.status(self.storage, self.places)

    @functools.cached_property
    def revisions(self) -> np.ndarray:
        revisions = self.table.revisions(self.storage, self.places)
        seen: Counter[str] = Counter()
        for number, shard in enumerate(self.table.shards):
            if copies := seen[shard.record.digest]:  # Tars in different folders may be alike.
                own = self.table.places([number])
                revisions[own] = mix(revisions[own], copies)
            seen[shard.record.digest] += 1
        for join in self.table.joins:
            there = np.flatnonzero(join.places >= 0)
            theirs = join.table.revisions(self.storage, join.places[there].astype(np.int64))
            revisions[there] = mix(revisions[there], theirs)
        return revisions

    @functools.cached_property
    def values(self) -> np.ndarray:
        names = self.column_names
        if {"key", *self.table.columns}.isdisjoint(names):
            return np.full(len(self.places), self._hash_values(dict.fromkeys(names)), np.uint64)
        hashes = []
        for places in self.table.grouped_places():
            rows = zip(*(self.column(places, name).to_pylist() for name in names), strict=True)
            hashes += [self._hash_values(dict(zip(names, row, strict=True))) for row in rows]
        return np.array(hashes, np.uint64)

    def column(self, places: np.ndarray, name: str) -> pa.ChunkedArray:
        return column_or_nulls(self.storage, self.table, places, name)

    def _hash_values(self, row: Mapping[str, object]) -> int:
        """`column:caption;txt` stamps a sample that has no caption as `txt` does."""
        seen: list[object] = [row[name] for name in self.columns]
        for _, field in sorted(self.fields.items()):
            if field.kind not in TEXT_KINDS:
                continue
            given = (row[name] for name in field.columns)
            value = next((one for one in given if one is not None and str(one).strip()), None)
            hides_member = value is not None and field.member.startswith("column:")
            if hides_member:
                seen.append(value)
            else:
                seen.append((value, field.suffixes, field.path))
        return name_hash(ascii(seen))

    def stamps(self, places: np.ndarray, members: Sequence[Members] = ()) -> np.ndarray:
        """This opens the samples' indexes, unless it is given their `members`."""
        stamps = np.zeros(len(places), STAMP)
        stamps["revision"], stamps["values"] = self.revisions[places], self.values[places]
        for start in range(0, len(places), LISTED_TOGETHER):
            some = slice(start, start + LISTED_TOGETHER)
            samples = members[some] or members_of(self.storage, self.table, places[some])
            stamps["members"][some] = [self._hash_members(one, self.fields) for one in samples]
            stamps["prompt"][some] = [self._hash_members(one, [None]) for one in samples]
        return stamps

    def _hash_members(self, members: Members, names: Iterable[str | None]) -> int:
        checksums = [(s, members[s].member.checksum) for s in self.suffixes(members, names)]
        if all(number for _, number in checksums):
            return name_hash(ascii(checksums))
        return 0

    def suffixes(self, members: Members, names: Iterable[str | None]) -> list[str]:
        """Of the members that these fields read, in all variants. None stands for `txt`."""
        layout = [Slot(suffix, one.member.kind, True) for suffix, one in members.items()]
        return self._find(tuple(layout), tuple(names))

    def _find_suffixes(self, layout: tuple[Slot, ...], names: tuple[str | None, ...]) -> list[str]:
        has_variants = any(one.manifest.variants > 1 for one in self.table.sets)
        plain = layout
        if has_variants:
            plain = tuple(slot._replace(suffix=split_variant(slot.suffix)[0]) for slot in layout)
        fields = [PROMPT if name is None else self.fields[name] for name in names]
        return sorted({layout[at].suffix for field in fields for at in find_members(field, plain)})


class Comparison(NamedTuple):
    """For each result. One whose sample is gone is neither current nor stale."""

    places: np.ndarray  # of its sample in the origin, or NEW
    is_taken_down: np.ndarray
    is_current: np.ndarray
    is_stale: np.ndarray
    has_old_prompt: np.ndarray  # current, but for its copy of `txt`


def read_stamps(storage: Storage, table: Table, places: np.ndarray) -> np.ndarray:
    stamps = np.zeros(len(places), STAMP)
    for part, column in STAMP_COLUMNS.items():
        stamps[part] = table.hashes(storage, places, column)
    return stamps


def stamp_columns(stamps: np.ndarray) -> dict[str, pa.Array]:
    return {column: pa.array(stamps[part]) for part, column in STAMP_COLUMNS.items()}


def find_samples(
    inputs: Inputs, stamps: np.ndarray, keys: np.ndarray, is_live: np.ndarray
) -> np.ndarray:
    """The origin's place for each result. Keys are hashes, and may repeat among loose tars."""
    matcher = Matcher(len(stamps), len(inputs.places))
    matcher.pair(np.where(is_live, stamps["revision"], 0), inputs.revisions)
    if (matcher.partners == NEW).any():
        theirs = inputs.table.hashes(inputs.storage, inputs.places, KEY_HASH)
        theirs_live = np.where(inputs.status == LIVE, theirs, 0)
        for is_chosen in (is_live, ~is_live):
            ours = np.where(is_chosen, keys, 0)
            matcher.pair(ours, theirs_live)
            matcher.pair(ours, theirs)
    return matcher.partners


def compare(inputs: Inputs, stamps: np.ndarray, places: np.ndarray) -> Comparison:
    """`places` are those of the results' samples."""
    status = np.where(places == NEW, -1, inputs.status[places])
    is_there = status == LIVE
    is_current = is_there & (stamps["values"] == inputs.values[places])
    rewritten = np.flatnonzero(is_current & (stamps["revision"] != inputs.revisions[places]))
    then, now = stamps[rewritten], inputs.stamps(places[rewritten])
    is_current[rewritten] = (then["members"] == now["members"]) & (now["members"] != 0)
    has_old_prompt = np.zeros(len(stamps), bool)
    has_old_prompt[rewritten] = (then["prompt"] != now["prompt"]) | (now["prompt"] == 0)
    has_old_prompt &= is_current
    is_stale = is_there & ~is_current
    return Comparison(places, is_taken_down(status), is_current, is_stale, has_old_prompt)


def column_or_nulls(
    storage: Storage, table: Table, places: np.ndarray, name: str
) -> pa.ChunkedArray:
    found = table.read_columns(storage, places, [name])
    return found.get(name, pa.chunked_array([pa.nulls(len(places))]))


def differing(
    results: Table, places: np.ndarray, inputs: Inputs, originals: np.ndarray, name: str
) -> np.ndarray:
    """Where the results' copy of a column is not what the origin has."""
    copy = column_or_nulls(inputs.storage, results, places, name)
    return values_differ(copy, inputs.column(originals, name))
