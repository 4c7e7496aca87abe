"""The hashes by which `build` knows a sample again when its input comes once more.

They are stored in hidden columns, which outlast a purge, so the arithmetic must never change.
A sample that `build` did not store them for has them worked out from its columns and members.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from wdsloader.dataset.format.columns import CONTENT, KEY_HASH, PURGED
from wdsloader.dataset.format.hashes import content_hash, name_hash
from wdsloader.dataset.format.keys import is_whole_file
from wdsloader.dataset.stored_members import Members, read_samples, with_checksums
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.draft import Draft
from wdsloader.legacy.purged import columns_before_purge
from wdsloader.media.members import PICTURE_KINDS, Member
from wdsloader.storage import Storage


class Fingerprint(NamedTuple):
    """Each is 0 if the sample has no such thing, but for `text`, which is then known to be none."""

    key: int  # that the input gave it
    paths: int  # of its pictures and arrays, as the input named them
    media: int  # the SHA-256 of those files as they came, before any scaling
    text: int  # all bytes of its other members, such as the prompt
    content: int  # all bytes that are stored


FINGERPRINT = np.dtype([(name, "<u8") for name in Fingerprint._fields])
_COLUMNS = {
    "key": "wds:given_key",
    "paths": "wds:paths",
    "media": "wds:media",
    "text": "wds:others",
}
_ROLES = {"src": "source", "tgt": "target"}


def field_of(suffix: str, kind: str) -> str | None:
    """The name before `_path` and `_hash`, for a picture or an array."""
    if kind not in (*PICTURE_KINDS, "array") or not is_whole_file(suffix):
        return None
    stem = suffix.removesuffix(".gz").rsplit(".", 1)[0]
    return _ROLES.get(stem, stem)


def fingerprint(
    key: str | None, columns: Mapping[str, Any], members: Sequence[Member]
) -> Fingerprint:
    """`members` have their checksums, and `columns` include the `_path` and `_hash` ones."""
    fields, others = [], []
    for member in members:
        if field := field_of(member.suffix, member.kind):
            fields.append(field)
        elif is_whole_file(member.suffix):
            others.append(f"{member.suffix} {member.checksum}")
    paths = _sum_of_hashes(columns, [f"{field}_path" for field in fields])
    media = _sum_of_hashes(columns, [f"{field}_hash" for field in fields])
    text = name_hash("/".join(sorted(others)))
    key_hash = name_hash(key) if key else 0
    return Fingerprint(key_hash, paths, media, text, content_hash(members))


def _sum_of_hashes(columns: Mapping[str, Any], names: Iterable[str]) -> int:
    total = 0
    for name in set(names):
        if (value := columns.get(name)) is not None:
            total += name_hash(f"{name}={value}")
    return total % 2**64


def as_columns(fingerprints: np.ndarray) -> dict[str, pa.Array]:
    return {column: pa.array(fingerprints[name]) for name, column in _COLUMNS.items()}


def identity_columns(table: Table, ending: str) -> list[str]:
    """Those of a set's `_path` or `_hash` columns that belong to a member."""
    fields = {field_of(slot.suffix, slot.kind) for layout in table.layouts for slot in layout}
    names = {f"{field}{ending}" for field in fields if field}
    return sorted(names.intersection(table.columns))


def read_fingerprints(storage: Storage, table: Table, places: np.ndarray) -> np.ndarray:
    """As far as the set's tables tell. `complete_fingerprints` reads members for the rest."""
    found = np.zeros(len(places), FINGERPRINT)
    for name, column in (*_COLUMNS.items(), ("content", CONTENT)):
        found[name] = table.hashes(storage, places, column)
    lacking = np.flatnonzero((found["text"] == 0) & (found["media"] == 0))
    if len(lacking):
        _from_columns(storage, table, places[lacking], found, lacking)
    return found


def _from_columns(
    storage: Storage, table: Table, places: np.ndarray, found: np.ndarray, positions: np.ndarray
) -> None:
    names = {"paths": identity_columns(table, "_path"), "media": identity_columns(table, "_hash")}
    every = [*names["paths"], *names["media"]]
    found["key"][positions] = table.hashes(storage, places, KEY_HASH)
    for part, own in names.items():
        found[part][positions] = _sums(table.read_columns(storage, places, own), len(places))
    purged = np.flatnonzero(table.status(storage, places) == PURGED)
    for some, columns in columns_before_purge(storage, table, places[purged], ["key", *every]):
        at = positions[purged[some]]
        found["key"][at] = [name_hash(key) for key in columns["key"].to_pylist()]
        for part, own in names.items():
            found[part][at] = _sums({name: columns[name] for name in own}, len(at))


def _sums(columns: Mapping[str, pa.Array | pa.ChunkedArray], count: int) -> np.ndarray:
    """`_sum_of_hashes` for each row."""
    total = np.zeros(count, np.uint64)
    for name, values in columns.items():
        hashes = [0 if v is None else name_hash(f"{name}={v}") for v in _python_values(values)]
        total += np.array(hashes, np.uint64)
    return total


def _python_values(values: pa.Array | pa.ChunkedArray) -> list[Any]:
    if pa.types.is_string(values.type):  # ten times as fast
        return values.to_numpy(zero_copy_only=False).tolist()
    return values.to_pylist()


def complete_fingerprints(
    storage: Storage, table: Table, places: np.ndarray, found: np.ndarray
) -> np.ndarray:
    """`found`, with what only the members' bytes can tell. Purged samples stay as they are."""
    found = found.copy()
    is_lacking = (found["text"] == 0) | (found["content"] == 0)
    lacking = np.flatnonzero(is_lacking & (table.status(storage, places) != PURGED))
    samples = read_samples(storage, table, places[lacking])
    for position, (stored, files) in zip(lacking, samples, strict=True):
        _from_files(found[position], stored, files)
    return found


def _from_files(known: np.void, stored: Members, files: Mapping[str, bytes]) -> None:
    members, hashes = with_checksums(stored, files), {}
    for member in members:
        field = field_of(member.suffix, member.kind)
        if field and not known["media"]:
            hashes[f"{field}_hash"] = hashlib.sha256(files[member.suffix]).hexdigest()
    read = fingerprint(None, hashes, members)
    known["text"], known["content"] = read.text, read.content
    known["media"] = known["media"] or read.media


def keep_fingerprints(storage: Storage, draft: Draft, places: np.ndarray) -> None:
    """Store those of samples that are about to be purged, so that no input brings them back."""
    if draft.manifest.source:  # `build` adds nothing to a computed set.
        return
    found = read_fingerprints(storage, draft.base, places)
    draft.set_columns(places, as_columns(complete_fingerprints(storage, draft.base, places, found)))
