"""What a set that `precompute` made records of its recipe and its origin."""

import hashlib
import os
import posixpath
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any
from urllib.parse import urlsplit

from wdsloader.dataset.format.columns import REVISION, STATUS
from wdsloader.dataset.format.manifest import Manifest, digest_of
from wdsloader.dataset.shards import Shards
from wdsloader.errors import DataError
from wdsloader.fields.field import Field
from wdsloader.legacy.provenance import convert_provenance
from wdsloader.storage import Storage, is_remote, redact

PRECOMPUTED = "precompute"  # its entry in a manifest's `info`
GEOMETRY = "wds:geometry"  # float32 for each variant: the columns of GEOMETRY_KEYS
GEOMETRY_KEYS = {"fps": 1, "original_size": 2, "resized_size": 2, "crop": 2, "flipped": 1}
GEOMETRY_BYTES = 4 * sum(GEOMETRY_KEYS.values())

_FORMAT = 2
_UNNAMED = "pipe:"  # for a command, which may hold a secret


@dataclass
class Provenance:
    """The entry `info["precompute"]` of a manifest. Places are given from the set's folder."""

    recipe: dict[str, str]  # in words, by option
    fields: dict[str, dict[str, Any]]  # the arguments of each that decide what it reads
    data: list[str]
    lineage: str
    versioned: bool  # whether the origin has a manifest
    version: int
    pinned: bool = False  # whether that version was asked for
    index: str | None = None
    join: list[str] = field(default_factory=list)
    read_columns: list[str] = field(default_factory=list)  # besides those of the fields
    columns: list[str] = field(default_factory=list)  # that were copied
    # Text fields that may draw from a list: their `member`, their `weights`, and the member
    # under which what was drawn is `stored`.
    drawn_texts: dict[str, Any] = field(default_factory=dict)
    drawn_pictures: bool = False  # whether crops, flips or windows were drawn at random
    # While these are unchanged, so are all inputs: see `describe_tables` and `describe_files`.
    tables: list[dict[str, Any]] = field(default_factory=list)
    files: str = ""
    format: int = _FORMAT

    @classmethod
    def of(cls, manifest: Manifest, label: str) -> "Provenance | None":
        stored = manifest.info.get(PRECOMPUTED)
        return cls.from_json(stored, label) if stored else None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], label: str) -> "Provenance":
        try:
            if stored["format"] > _FORMAT:
                raise DataError(f"{label}: a later release precomputed it. Upgrade wdsloader.")
            if stored["format"] != _FORMAT:
                stored = convert_provenance(stored)
            return cls(**stored)
        except (TypeError, LookupError) as error:
            raise DataError(f"{label}: its record of `precompute` is malformed: {error}") from None

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"format": _FORMAT}

    @property
    def is_stamped(self) -> bool:
        """False for a converted record, whose set has no stamps."""
        return self.format == _FORMAT

    def input_fields(self) -> dict[str, Field]:
        return {name: Field(**arguments) for name, arguments in self.fields.items()}

    def origin(self, folder: str) -> Shards | None:
        """None if it lies on another host, since a manifest is never trusted to name one."""
        named = [*self.data, *self.join, *filter(None, [self.index])]
        if any(is_remote(one) or one.startswith(_UNNAMED) for one in named):
            return None
        if is_remote(folder) and any(map(os.path.isabs, named)):
            return None
        data = [resolved(folder, one) for one in self.data]
        return Shards(
            data if len(data) > 1 else data[0],
            index=self.index and resolved(folder, self.index),
            join=[resolved(folder, one) for one in self.join] or None,
            version=self.version if self.pinned else None,
        )


def relative(folder: str, place: str) -> str:
    """From `folder`, if both are on one disk or in one bucket, so that they can move together."""
    if place.startswith(_UNNAMED):
        return _UNNAMED
    if not (is_remote(folder) or is_remote(place)):
        return os.path.relpath(_real(place), _real(folder))
    start, end = urlsplit(folder), urlsplit(place)
    if is_remote(place) and start[:2] == end[:2] and not (start.query or end.query):
        return posixpath.relpath(end.path or "/", start.path or "/")
    return redact(place)


def resolved(folder: str, place: str) -> str:
    if is_remote(place) or os.path.isabs(place):
        return place
    if not is_remote(folder):
        return os.path.normpath(os.path.join(_real(folder), place))
    start = urlsplit(folder)
    return start._replace(path=posixpath.normpath(f"{start.path}/{place}")).geturl()


def _real(place: str) -> str:
    """The same through any link to a folder. A linked tar stays, since its index lies beside it."""
    if os.path.isdir(place):
        return os.path.realpath(place)
    return os.path.join(os.path.realpath(os.path.dirname(place)), os.path.basename(place))


def describe_tables(manifest: Manifest, like: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Digests of a version's files, by column. With `like`, only of the rows that it described."""
    shards = like["shards"] if like else len(manifest.shards)
    segments = like["segments"] if like else len(manifest.segments)
    files: dict[str, list[tuple[int, str]]] = {}
    for number, segment in enumerate(manifest.segments[:segments]):
        for name in {*manifest.columns, STATUS, REVISION}.intersection(segment.columns):
            files.setdefault(name, []).append((number, segment.columns[name].path))
    columns = {name: _digest(repr(files[name])) for name in sorted(files)}
    identity = digest_of(manifest.shards[:shards])
    return {"shards": shards, "segments": segments, "identity": identity, "columns": columns}


def describe_files(storage: Storage, urls: list[str]) -> str:
    """For tars that have no manifest, and whose indexes may take long to make."""
    found = (storage.stat(url) for url in urls)
    return _digest(repr([info and (info.size, info.modified) for info in found]))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
