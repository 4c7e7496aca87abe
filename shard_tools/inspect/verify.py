"""Checks a data set's manifest, tables, indexes and checksums against its tars."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shard_tools.cli.console import track
from shard_tools.inspect.sample_checks import decoding_faults, field_faults
from shard_tools.workers.engine import Engine, Part
from wdsloader import DataError, Field, limits
from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.index import Layout, ShardIndex
from wdsloader.dataset.format.manifest import MANIFEST_NAME, Manifest, ShardRecord
from wdsloader.dataset.format.scan import scan_shard, stat_shard
from wdsloader.dataset.format.shapes import SHAPE, pack_block, same_block, stored_shapes
from wdsloader.dataset.origin import open_set
from wdsloader.dataset.shards import Place, absolute, is_tar_name, locate
from wdsloader.dataset.snapshot import Snapshot
from wdsloader.dataset.versions.history import read_newest, unclaimed
from wdsloader.fields.field import FieldsOption, parse_fields
from wdsloader.storage import ByteRange, Storage, file_name, is_remote, join, parent, redact

_HASHED_BYTES = 8 * 2**20
_REINDEX = "Run `wdsloader index`."


@dataclass
class VerifyResult:
    """`checksums` counts the shards that have one. Only `build` records them."""

    shards: int = 0
    samples: int = 0
    checksums: int = 0
    decoded: bool = False
    faults: list[str] = field(default_factory=list)


class _Common(NamedTuple):
    storage: Storage
    fields: FieldsOption | None
    decode: bool
    layouts: list[Layout]  # the manifest's
    leading: list[Field]  # of the shapes file of format 1


class _Shard(NamedTuple):
    """A tar, and whatever its data set says of it."""

    url: str
    index_file: str
    record: ShardRecord | None = None
    shapes: bytes | None = None
    keys: list[str] | None = None
    removed: np.ndarray | None = None


class _Checked(NamedTuple):
    url: str
    faults: list[str]
    has_checksum: bool
    held: int = 0
    removed: int = 0
    columns: str | None = None  # where the index is what holds them


def verify(
    data: Place | Sequence[Place],
    *,
    fields: FieldsOption | None = None,
    decode: bool = False,
    index: Place | None = None,
    part: str | tuple[int, int] | None = None,
    workers: int | None = None,
    engine: str = "local",
    storage_options: Mapping[str, Any] | None = None,
) -> VerifyResult:
    """List every fault of a data set's newest version in the result's `faults`. Nothing is written.

    Every sample must have `fields`, or else those of src, tgt and txt that any sample has.
    """
    parse_fields(fields)
    share, storage = Part.parse(part), Storage(storage_options)
    result = VerifyResult(decoded=decode)
    listed, urls, stated = _locate(storage, data, index, result.faults)
    urls = [urls[number] for number in share.share(len(urls))]
    shards = _shards(storage, listed, urls, result.faults)
    old: Any = listed.manifest.leading
    leading = [Field(member, kind=old.kind) for member in old.members] if old and old.path else []
    task = partial(_check_shard, _Common(storage, fields, decode, listed.layouts, leading))
    columns, held = {}, 0
    with Engine(engine, workers) as pool:
        for checked in track(pool.map(task, shards), "Verifying", len(urls)):
            result.shards += 1
            result.samples += checked.held - checked.removed
            result.checksums += checked.has_checksum
            result.faults += checked.faults
            held += checked.held
            if checked.columns is not None:
                columns[redact(checked.url)] = checked.columns
    for usual, _ in Counter(columns.values()).most_common(1):
        result.faults += [
            f"{label}: the index has the columns [{own}], and other shards have [{usual}]"
            for label, own in columns.items()
            if own != usual
        ]
    if part is None and stated not in (None, held, result.samples):
        result.faults.append(
            f"{redact(str(data))}: the manifest states {stated:,} samples, "
            f"but its shards hold {held:,}"
        )
    return result


def _locate(
    storage: Storage, data: Place | Sequence[Place], index: Place | None, faults: list[str]
) -> tuple[Snapshot, list[str], int | None]:
    """What a manifest says of the tars, their URLs, and the count in a tab-separated manifest.

    A folder's tars are checked even if its manifest is damaged, or lacks some of them.
    """
    if index is not None:
        listed = open_set(storage, data, index=index)
        return listed, listed.urls, None
    folder = absolute(data) if isinstance(data, str | os.PathLike) else ""
    is_file = is_tar_name(folder) or folder.startswith("pipe:") or folder.endswith(".json")
    is_set = folder and not is_file and storage.is_folder(folder)
    if not (is_set and storage.stat(join(folder, MANIFEST_NAME))):
        located = locate(storage, data)
        if located.manifest:
            return open_set(storage, data), located.shards, None
        return _set_around(storage, located.shards), located.shards, located.stated_samples
    tars = [url for url in storage.list_folder(folder) if is_tar_name(url)]
    try:
        locate(storage, join(folder, MANIFEST_NAME))
    except DataError as error:
        faults.append(str(error))
        return Snapshot([]), tars, None
    listed = open_set(storage, join(folder, MANIFEST_NAME))
    names = unclaimed(storage, folder, [file_name(url) for url in sorted({*tars} - {*listed.urls})])
    unlisted = [join(folder, name) for name in names]
    faults += [f"{redact(url)}: the manifest does not list it. {_REINDEX}" for url in unlisted]
    return listed, listed.urls + unlisted, None


def _set_around(storage: Storage, urls: list[str]) -> Snapshot:
    """Tars that are named one by one follow their folder's versions, as they do for a loader."""
    folders = {"" if url.startswith("pipe:") else parent(url) for url in urls}
    with suppress(DataError):  # The user named the tars, and not the manifest.
        manifest = len(folders) == 1 and (folder := min(folders)) and read_newest(storage, folder)
        if manifest and manifest.format > 1:
            return Snapshot.of(folder, manifest)
    return Snapshot([])


def _shards(
    storage: Storage, listed: Snapshot, urls: list[str], faults: list[str]
) -> Iterator[_Shard]:
    """Reads the set's tables on the way. A tar is checked even if those are damaged."""
    manifest, numbers = listed.manifest, {url: n for n, url in enumerate(listed.urls)}
    folder = listed.homes[0].folder if listed.homes else ""
    is_whole = _has_all_files(storage, folder, manifest, faults)
    starts = (np.cumsum(listed.samples) - listed.samples) * SHAPE.itemsize
    for group in listed.groups([numbers[url] for url in urls if url in numbers]):
        found = {
            n: _Shard(s.file, s.index_file, s.record) for n in group if (s := listed.shards[n])
        }
        try:
            if is_whole and manifest.format > 1:
                listed.shapes(storage, group)
                blocks = listed.blocks(storage, group)
                for block, one in zip(blocks, listed.contents(storage, None, group), strict=True):
                    found[one.number] = found[one.number]._replace(
                        shapes=bytes(block), keys=one.table["key"].to_pylist(), removed=one.removed
                    )
            elif is_whole and manifest.leading and manifest.leading.path:
                url, size = join(folder, manifest.leading.path), manifest.samples * SHAPE.itemsize
                for n in group:
                    span = ByteRange(
                        url, int(starts[n]), int(listed.samples[n]) * SHAPE.itemsize, size
                    )
                    found[n] = found[n]._replace(shapes=bytes(storage.fetch([span])[0].result()))
        except DataError as error:
            faults.append(str(error))
        yield from found.values()
    for url in (url for url in urls if url not in numbers):
        yield _Shard(url, "" if url.startswith("pipe:") else index_url(url))


def _has_all_files(storage: Storage, folder: str, manifest: Manifest, faults: list[str]) -> bool:
    sizes = dict(file for segment in manifest.segments for file in segment.files())
    if manifest.leading and manifest.leading.path:
        sizes[manifest.leading.path] = manifest.samples * SHAPE.itemsize
    before = len(faults)
    for path, size in sizes.items():
        if not (info := storage.stat(url := join(folder, path))) or info.size != size:
            faults.append(
                f"{redact(url)}: the shapes file is missing or damaged. {_REINDEX}"
                if path.endswith(".bin")
                else f"{redact(url)}: the column file is missing or damaged. Restore a copy."
            )
    return len(faults) == before


def _check_shard(common: _Common, shard: _Shard) -> _Checked:
    storage, label, record = common.storage, redact(shard.url), shard.record
    faults: list[str] = []
    result = _Checked(shard.url, faults, bool(record and record.sha256))
    try:
        faults += (f"{label}: {fault}" for fault in _byte_faults(storage, shard))
        live = scanned = scan_shard(storage, shard.url)
        if shard.removed is not None and shard.keys == scanned.table["key"].to_pylist():
            live = scanned.take(np.flatnonzero(~shard.removed))
        result = result._replace(held=len(scanned), removed=len(scanned) - len(live))
        found = [*field_faults(live, common.fields, common.layouts or scanned.layouts)]
        found += decoding_faults(storage, shard.url, live) if common.decode else ()
        faults += (f"{label}: {fault}" for fault in found)
    except DataError as error:
        faults.append(str(error))
        return result
    stored = None
    try:
        stored = _stored_index(storage, shard, scanned)
    except DataError as error:
        faults.append(str(error))
    described = scanned if stored is None else stored
    faults += (f"{label}: {fault}" for fault in _manifest_faults(common, shard, described))
    if stored is None or (record and record.place):
        return result
    types = {name: stored.table[name].type for name in stored.columns}
    return result._replace(columns=", ".join(sorted(f"{n} ({t})" for n, t in types.items())))


def _byte_faults(storage: Storage, shard: _Shard) -> Iterator[str]:
    size = stat_shard(storage, shard.url).size
    if shard.record and size != shard.record.size:
        yield f"it has {size:,} bytes, and the manifest says {shard.record.size:,}"
    elif shard.record and shard.record.sha256:
        digest = hashlib.sha256()
        for start in range(0, size, _HASHED_BYTES):
            span = ByteRange(shard.url, start, min(_HASHED_BYTES, size - start), size)
            digest.update(storage.fetch([span])[0].result())
        if digest.hexdigest() != shard.record.sha256:
            yield "its checksum is not the manifest's, so its bytes have changed since it was built"


def _manifest_faults(common: _Common, shard: _Shard, index: ShardIndex) -> Iterator[str]:
    if (record := shard.record) is None:
        return
    manifest = Manifest(layouts=list(common.layouts))
    found, held = manifest.record(record.path, index), record.samples - record.purged
    same_layouts = record.purged or found.layout_counts == record.layout_counts
    same_keys = shard.keys in (None, index.table["key"].to_pylist())
    if found.samples != held:
        yield f"it has {found.samples:,} samples, and the manifest says {held:,}"
    elif found.digest != (record.purged_digest or record.digest) or not (
        same_layouts and same_keys
    ):
        yield f"its samples are not those that the manifest describes. {_REINDEX}"
    elif shard.shapes is not None and not record.purged:
        if record.place:
            agree = same_block(shard.shapes, pack_block(index))
        else:
            shapes = stored_shapes(index, common.leading)
            shapes["layout"] = manifest.number_layouts(index)[index.layout_ids]
            agree = shard.shapes == shapes.tobytes()
        if not agree:
            yield f"the shapes file does not match its samples. {_REINDEX}"


def _stored_index(storage: Storage, shard: _Shard, scanned: ShardIndex) -> ShardIndex | None:
    """None where a shard needs no index. Raises if it is missing, damaged or stale."""
    if not (url := shard.index_file):
        return None
    data = storage.read_file(url, limits.MAX_INDEX_BYTES)
    if data is None:
        if shard.record or is_remote(shard.url):
            raise DataError(f"{redact(url)}: the index is missing. {_REINDEX}")
        return None
    stored = ShardIndex.from_bytes(data, redact(url))
    # An index of format 1 describes the same members in other terms. Packet tables are
    # compressed, so their bytes depend on the machine.
    same_rows = stored.is_first_format or (
        stored.layouts == scanned.layouts
        and stored.layout_ids.tobytes() == scanned.layout_ids.tobytes()
        and stored.numbers.tobytes() == scanned.numbers.tobytes()
    )
    if not (same_rows and stored.has_same_files(scanned)):
        raise DataError(f"{redact(url)}: the index is stale. Run `wdsloader index --force`.")
    return stored
