"""A manifest: what one version of a data set consists of."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from wdsloader.dataset.format.index import Layout, NewerFormat, ShardIndex, parse_layouts
from wdsloader.errors import DataError
from wdsloader.limits import MAX_MANIFEST_BYTES, MAX_SAMPLES, MAX_SHARD_SAMPLES
from wdsloader.storage import Storage, redact

MANIFEST_NAME = "manifest.json"
MANIFEST_FORMAT = 2
_FORMAT_NAME = "wdsloader-manifest"


class ForeignManifest(DataError):
    """A `manifest.json` that another program wrote."""


class ShardRecord(NamedTuple):
    """A shard's rows keep their numbers for ever: `samples` counts removed and purged ones too."""

    path: str
    samples: int
    size: int
    digest: str  # of its first index
    layout_counts: Sequence[Sequence[int]]  # pairs of a layout's number and its samples
    sha256: str | None = None
    # Its segment, its first row there, and the offset and length of its block of shapes.
    place: Sequence[int] | None = None
    removed: int = 0
    purged: int = 0  # those of the removed that the tar no longer holds
    purged_digest: str | None = None  # of its index since then
    staged: str | None = None  # the file to read while a purge replaces the one at `path`

    @property
    def identity(self) -> tuple[str, str]:
        """The same in every version that has this shard."""
        return self.path, self.digest


class StoredFile(NamedTuple):
    path: str
    size: int


class Segment(NamedTuple):
    """The tables of some successive shards. A column that is not listed is null there."""

    rows: int
    shapes: StoredFile
    keys: StoredFile
    columns: dict[str, StoredFile]
    status: StoredFile | None = None  # once a sample is removed

    def files(self) -> list[StoredFile]:
        return [self.shapes, self.keys, *self.columns.values(), *filter(None, [self.status])]


class LeadingShapes(NamedTuple):
    """The members that tools take shapes from. Only format 1 keeps a file of those shapes."""

    members: list[str]
    kind: str
    path: str | None = None


@dataclass
class Manifest:
    shards: list[ShardRecord] = field(default_factory=list)
    layouts: list[Layout] = field(default_factory=list)
    leading: LeadingShapes | None = None
    segments: list[Segment] = field(default_factory=list)
    format: int = MANIFEST_FORMAT
    number: int = 0  # of this version; a manifest of format 1 is version 1
    note: str = ""  # what made this version
    lineage: str = ""  # the same in all versions of a set, and another for a rebuilt one
    source: str = ""  # the lineage of the set that this one was computed from
    detached: bool = False  # the tars lie elsewhere
    info: dict[str, Any] = field(default_factory=dict)  # for the tool that makes the set

    def __post_init__(self) -> None:
        self._numbers = {layout: number for number, layout in enumerate(self.layouts)}

    @property
    def samples(self) -> int:
        return sum(shard.samples - shard.removed for shard in self.shards)

    @property
    def digest(self) -> str:
        digests = "".join(shard.digest for shard in self.shards)
        return hashlib.blake2b(digests.encode(), digest_size=8).hexdigest()

    @property
    def shapes(self) -> LeadingShapes | None:
        """The shapes file of format 1."""
        return self.leading if self.leading and self.leading.path else None

    @property
    def columns(self) -> list[str]:
        return list({name: None for segment in self.segments for name in segment.columns})

    def number_layout(self, layout: Layout) -> int:
        """This manifest's number for a layout; a new one is added."""
        if layout not in self._numbers:
            self._numbers[layout] = len(self.layouts)
            self.layouts.append(layout)
        return self._numbers[layout]

    def number_layouts(self, index: ShardIndex) -> np.ndarray:
        return np.array([self.number_layout(layout) for layout in index.layouts], int)

    def record(self, path: str, index: ShardIndex, sha256: str | None = None) -> ShardRecord:
        counts = np.bincount(index.layout_ids, minlength=len(index.layouts))
        pairs = np.column_stack([self.number_layouts(index), counts]).tolist()
        return ShardRecord(path, len(index), index.tar.size, index.digest, pairs, sha256)

    def to_bytes(self) -> bytes:
        """JSON with a line for each segment and shard."""
        header = {
            "format": _FORMAT_NAME,
            "version": MANIFEST_FORMAT,
            **{name: getattr(self, name) for name in _PLAIN},
            "samples": self.samples,
            "layouts": self.layouts,
            "shapes": self.leading and _given(self.leading._replace(path=None)),
        }
        entries = [f' "{name}": {json.dumps(value)}' for name, value in header.items()]
        for name in ("segments", "shards"):
            lines = ",\n".join(f"  {json.dumps(_given(item))}" for item in getattr(self, name))
            entries.append(f' "{name}": [\n{lines}\n ]')
        return ("{\n" + ",\n".join(entries) + "\n}\n").encode()


_PLAIN = {"number": int, "note": str, "lineage": str, "source": str, "detached": bool, "info": dict}


def _given(record: Any) -> dict[str, Any]:
    defaults = record._field_defaults
    return {k: v for k, v in record._asdict().items() if k not in defaults or v != defaults[k]}


def read_manifest(storage: Storage, url: str) -> Manifest | None:
    """None if there is no such file."""
    data = storage.read_file(url, MAX_MANIFEST_BYTES)
    return None if data is None else parse_manifest(data, redact(url))


def parse_manifest(data: bytes, name: str) -> Manifest:
    fault = ForeignManifest if data.strip() and b"wdsloader" not in data else DataError
    try:
        stored = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise fault(f"{name}: the manifest is not valid JSON: {error}") from None
    if not isinstance(stored, dict) or stored.get("format") != _FORMAT_NAME:
        raise fault(f"{name}: not a wdsloader manifest. `wdsloader index` writes one.")
    if stored.get("version") not in range(1, MANIFEST_FORMAT + 1):
        raise NewerFormat.of(name, "manifest", stored.get("version"), MANIFEST_FORMAT)
    try:
        return _decode(stored)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise DataError(
            f"{name}: the manifest is malformed: {cause}. `wdsloader index` writes it again."
        ) from None


def _decode(stored: dict[str, Any]) -> Manifest:
    shards = [ShardRecord(**shard) for shard in stored["shards"]]
    manifest = Manifest(shards, parse_layouts(stored["layouts"]), format=stored["version"])
    if manifest.format > 1:
        manifest.segments = [_decode_segment(**segment) for segment in stored["segments"]]
        for name, kind in _PLAIN.items():
            setattr(manifest, name, kind(stored[name]))
    else:
        manifest.number, manifest.lineage = 1, manifest.digest
    for shard in shards:
        _check_record(shard, manifest)
    if manifest.samples > MAX_SAMPLES:
        raise ValueError(f"it states {manifest.samples:,} samples; the limit is {MAX_SAMPLES:,}")
    if shapes := stored["shapes"]:
        # Format 1 finds shapes by counting samples, so they are no use once the list is edited.
        path = shapes["path"] if shapes.get("covers") == manifest.digest else None
        check_relative(path or "none")
        manifest.leading = LeadingShapes(shapes["members"], shapes["kind"], path)
    return manifest


def _decode_segment(rows: int, columns: dict[str, Any], **files: Any) -> Segment:
    segment = Segment(
        rows=rows,
        columns={name: StoredFile(*file) for name, file in columns.items()},
        **{name: StoredFile(*file) for name, file in files.items()},
    )
    for file in segment.files():
        check_relative(file.path)
    return segment


def _check_record(shard: ShardRecord, manifest: Manifest) -> None:
    check_relative(shard.path)
    if shard.staged is not None:
        check_relative(shard.staged)
    # Not even gzip stores a sample in less than a byte.
    if shard.samples > min(MAX_SHARD_SAMPLES, shard.size):
        raise ValueError(
            f"it states {shard.samples:,} samples in the {shard.size:,} bytes of {shard.path}; "
            f"a shard may hold {MAX_SHARD_SAMPLES:,}"
        )
    total, sound = 0, 0 <= shard.purged <= shard.removed <= shard.samples
    for number, count in shard.layout_counts:
        sound = sound and 0 <= number < len(manifest.layouts) and count >= 0
        total += count
    if manifest.format > 1:
        segment, start, _, _ = shard.place or ()
        sound = sound and 0 <= start <= manifest.segments[segment].rows - shard.samples
    if not sound or total != shard.samples:
        raise ValueError(f"the sample counts of {shard.path} disagree")


def check_relative(path: str) -> None:
    """A name in a manifest stays in the manifest's folder, and is never a URL or a command."""
    if not isinstance(path, str) or not path:
        raise ValueError(f"{path!r} is not a file name")
    leaves = path[0] in "/\\" or (".." in path and ".." in path.replace("\\", "/").split("/"))
    if leaves or path.startswith("pipe:") or "://" in path or "::" in path or "\0" in path:
        raise ValueError(f"{path!r} is not a path inside the manifest's folder")
