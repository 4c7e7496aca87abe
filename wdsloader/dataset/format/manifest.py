"""A manifest: what one version of a data set consists of."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wdsloader.dataset.format.columns import LOCATION, is_hidden
from wdsloader.dataset.format.index import FORMAT, NewerFormat, parse_layouts
from wdsloader.errors import DataError
from wdsloader.fields.field import Layout
from wdsloader.legacy.manifests import convert_manifest
from wdsloader.limits import MAX_MANIFEST_BYTES, MAX_SAMPLES, MAX_SHARD_SAMPLES
from wdsloader.storage import Storage, redact

MANIFEST_NAME = "manifest.json"
_FORMAT_NAME = "wdsloader-manifest"


class ForeignManifest(DataError):
    """A `manifest.json` that another program wrote."""


class DamagedManifest(DataError):
    """One of ours that can't be understood."""


class ShardRecord(NamedTuple):
    """A tar, and the rows that it brought into the set.

    Shards are only ever appended, and keep their rows for life. The tar may change: a purge
    shortens it, and a row's members may be replaced by those in a later tar. A tar of nothing but
    such replacements is a shard with no rows.
    """

    path: str
    samples: int  # its rows, with those that are removed, purged or dropped
    size: int
    digest: str  # of the tar as it was added: the shard's identity
    layout_counts: Sequence[Sequence[int]]  # pairs of a layout's number and its rows
    sha256: str | None = None
    # Its segment, its first row there, and the offset and length of its block of shapes.
    tables: Sequence[int] = ()
    removed: int = 0  # rows that were taken down
    purged: int = 0  # those of the removed that are erased
    dropped: int = 0
    numbered: bool = False  # `build` made its keys up, so they mean nothing in another set
    held: int | None = None  # the samples in the tar, if that is not `samples`
    tar_digest: str | None = None  # of the tar as it is now, if that is not `digest`
    staged: str | None = None  # the file to read while a purge replaces the one at `path`
    retired: bool = False  # The tar is gone, and no row lies in it.

    @property
    def identity(self) -> tuple[str, int]:
        """What is the same in every version."""
        return self.digest, self.samples

    @property
    def segment(self) -> int:
        return self.tables[0]

    @property
    def first_row(self) -> int:
        """In its segment."""
        return self.tables[1]

    @property
    def live(self) -> int:
        return self.samples - self.removed - self.dropped

    @property
    def samples_in_tar(self) -> int:
        return self.samples if self.held is None else self.held

    @property
    def present_digest(self) -> str:
        return self.tar_digest or self.digest


class StoredFile(NamedTuple):
    """A file of a segment. A purge may blank values in a column's, so its size is only a hint."""

    path: str
    size: int
    type: str = ""  # of a column's values


class Segment(NamedTuple):
    """The tables of some successive shards. A column that is not listed is null there."""

    rows: int
    shapes: StoredFile
    columns: dict[str, StoredFile]
    # The pictures that somewhere differ in aspect ratio or timing from the last of their sample,
    # by suffix. Where a pair is not among them, no shapes are read to check it. None if not known.
    uneven: Sequence[str] | None = None

    def files(self) -> list[StoredFile]:
        return [self.shapes, *self.columns.values()]


@dataclass
class Manifest:
    shards: list[ShardRecord] = field(default_factory=list)
    layouts: list[Layout] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    format: int = FORMAT  # that it was stored in
    number: int = 0  # of this version
    note: str = ""  # what made this version
    lineage: str = ""  # the same in all versions of a set
    source: str = ""  # the lineage of the set that this one was computed from
    detached: bool = False  # the tars lie elsewhere
    variants: int = 1  # how many draws each sample stores
    split: dict[str, Any] = field(default_factory=dict)  # the rule, for samples that come later
    purges: int = 0  # how many have begun
    info: dict[str, Any] = field(default_factory=dict)  # for the tools that make the set
    # Files of the segments that are stored nowhere, by path: those of loose tars and old formats.
    in_memory: dict[str, bytes] = field(default_factory=dict, repr=False)

    @property
    def samples(self) -> int:
        return sum(shard.live for shard in self.shards)

    @property
    def tar_paths(self) -> set[str]:
        """Of the tars that it needs."""
        return {shard.path for shard in self.shards if not shard.retired}

    @property
    def columns(self) -> list[str]:
        """Those that users see, without `key`."""
        names = {name: None for segment in self.segments for name in segment.columns}
        return [name for name in names if name != "key" and not is_hidden(name)]

    def to_bytes(self) -> bytes:
        """JSON with a line for each segment and shard."""
        header = {
            "format": _FORMAT_NAME,
            "version": FORMAT,
            **{name: getattr(self, name) for name in _PLAIN_ENTRIES},
            "samples": self.samples,
            "digest": digest_of(self.shards),
            "layouts": self.layouts,
        }
        entries = [f' "{name}": {json.dumps(value)}' for name, value in header.items()]
        for name in ("segments", "shards"):
            lines = ",\n".join(f"  {json.dumps(_given(item))}" for item in getattr(self, name))
            entries.append(f' "{name}": [\n{lines}\n ]')
        return ("{\n" + ",\n".join(entries) + "\n}\n").encode()


_PLAIN_ENTRIES = {
    "number": int, "note": str, "lineage": str, "source": str, "detached": bool, "variants": int,
    "split": lambda rule: dict(rule or {}), "purges": int, "info": dict,
}  # fmt: skip


def _given(record: Any) -> dict[str, Any]:
    defaults = record._field_defaults
    return {k: v for k, v in record._asdict().items() if k not in defaults or v != defaults[k]}


def digest_of(records: Iterable[ShardRecord]) -> str:
    """The identity of a list of shards."""
    digests = "".join([record.digest for record in records])
    return hashlib.blake2b(digests.encode(), digest_size=8).hexdigest()


def read_manifest(storage: Storage, url: str) -> Manifest | None:
    """None if there is no such file."""
    data = storage.read_file(url, MAX_MANIFEST_BYTES)
    return None if data is None else parse_manifest(data, redact(url))


def parse_manifest(data: bytes, name: str) -> Manifest:
    is_foreign = data.strip() and b"wdsloader" not in data
    fault = ForeignManifest if is_foreign else DamagedManifest
    try:
        stored = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise fault(f"{name}: the manifest is not valid JSON: {error}") from None
    if not isinstance(stored, dict) or stored.get("format") != _FORMAT_NAME:
        raise fault(f"{name}: not a wdsloader manifest. `wdsloader index` writes one.")
    if stored.get("version") not in range(1, FORMAT + 1):
        raise NewerFormat.of(name, "manifest", stored.get("version"))
    try:
        if stored["version"] != FORMAT:
            stored = convert_manifest(stored)
        return _decode(stored)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise DamagedManifest(
            f"{name}: the manifest is malformed: {cause}. `wdsloader index` writes it again."
        ) from None


def _decode(stored: dict[str, Any]) -> Manifest:
    manifest = Manifest(
        [ShardRecord(**shard) for shard in stored["shards"]],
        parse_layouts(stored["layouts"]),
        [_decode_segment(**segment) for segment in stored["segments"]],
        stored["version"],
    )
    for name, convert in _PLAIN_ENTRIES.items():
        if name in stored:
            setattr(manifest, name, convert(stored[name]))  # type: ignore[operator]
    for shard in manifest.shards:
        _check_record(shard, manifest)
    if manifest.samples > MAX_SAMPLES:
        raise ValueError(f"it states {manifest.samples:,} samples; the limit is {MAX_SAMPLES:,}")
    are_numbers_used = any(LOCATION in segment.columns for segment in manifest.segments)
    if are_numbers_used and stored["digest"] != digest_of(manifest.shards):
        raise ValueError("its list of shards has been edited")
    if manifest.number < 1 or manifest.variants < 1:
        raise ValueError("its number and its variants must be 1 or more")
    return manifest


def _decode_segment(
    rows: int, shapes: list[Any], columns: dict[str, Any], uneven: list[str] | None = None
) -> Segment:
    files = {name: StoredFile(*file) for name, file in columns.items()}
    segment = Segment(rows, StoredFile(*shapes), files, uneven)
    for file in segment.files():
        check_relative(file.path)
    return segment


def _check_record(shard: ShardRecord, manifest: Manifest) -> None:
    check_relative(shard.path)
    if shard.staged is not None:
        check_relative(shard.staged)
    # Not even gzip stores a sample in less than a byte.
    if shard.samples > MAX_SHARD_SAMPLES or (shard.held is None and shard.samples > shard.size):
        raise ValueError(
            f"it states {shard.samples:,} samples in the {shard.size:,} bytes of {shard.path}; "
            f"a shard may hold {MAX_SHARD_SAMPLES:,}"
        )
    sound = 0 <= shard.purged <= shard.removed <= shard.removed + shard.dropped <= shard.samples
    total = 0
    for number, count in shard.layout_counts:
        sound = sound and 0 <= number < len(manifest.layouts) and count >= 0
        total += count
    if manifest.segments:
        segment, start, _, _ = shard.tables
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
