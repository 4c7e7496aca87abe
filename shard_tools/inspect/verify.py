"""Checks a data set's manifest, tables, indexes and checksums against its tars."""

import hashlib
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shard_tools.cli.console import track
from shard_tools.inspect.sample_checks import decoding_faults, field_faults
from shard_tools.workers.engine import Engine, Part
from wdsloader import DataError
from wdsloader.dataset.format.columns import CONTENT, KEY_HASH, LIVE
from wdsloader.dataset.format.find_index import index_url, read_index
from wdsloader.dataset.format.hashes import name_hashes
from wdsloader.dataset.format.index import FORMAT, ShardIndex
from wdsloader.dataset.format.keys import is_whole_file
from wdsloader.dataset.format.manifest import MANIFEST_NAME, ShardRecord
from wdsloader.dataset.format.scan import scan_shard, stat_shard
from wdsloader.dataset.format.shapes import extents_of, pack_block, same_block
from wdsloader.dataset.format.table_files import read_column
from wdsloader.dataset.resolve.paths import locate, unlisted_tars
from wdsloader.dataset.resolve.resolver import open_set
from wdsloader.dataset.shards import PathOrUrl, absolute, is_tar_name
from wdsloader.dataset.snapshot import Snapshot, shard_urls
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.history import read_newest
from wdsloader.fields.field import FieldsOption, Layout, parse_fields
from wdsloader.storage import ByteRange, Storage, is_remote, join, parent, redact

_HASHED_BYTES = 8 * 2**20
_REINDEX = "Run `wdsloader index`."


@dataclass
class VerifyResult:
    """`checksums` counts the shards that have them, from `build` or `index --checksums`."""

    shards: int = 0
    samples: int = 0
    checksums: int = 0
    decoded: bool = False
    faults: list[str] = field(default_factory=list)


class _VerifySettings(NamedTuple):
    storage: Storage
    fields: FieldsOption | None
    decode: bool
    layouts: list[Layout]  # the whole set's, as fields see them
    variants: int


class _Expected(NamedTuple):
    """What the tables say of the live samples that lie in one tar."""

    rows: np.ndarray  # of its index
    key_hashes: np.ndarray
    contents: np.ndarray
    shapes: bytes


class _TarToCheck(NamedTuple):
    """A tar, and whatever its data set says of it."""

    url: str
    index_file: str
    record: ShardRecord | None = None
    expected: _Expected | None = None


class _TarReport(NamedTuple):
    url: str
    faults: list[str]
    has_checksums: bool
    held: int = 0
    live: int = 0
    columns: str | None = None  # where the index is what holds them


def verify(
    data: PathOrUrl | Sequence[PathOrUrl],
    *,
    fields: FieldsOption | None = None,
    decode: bool = False,
    index: PathOrUrl | None = None,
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
    snapshot, urls, stated = _locate(storage, data, index, result.faults)
    urls = [urls[number] for number in share.share(len(urls))]
    table = Table(snapshot.shards() if snapshot else [])
    settings = _VerifySettings(storage, fields, decode, table.layouts, table.manifest.variants)
    tasks = _tasks(storage, table, urls, result.faults)
    columns, held = {}, 0
    with Engine(engine, workers) as pool:
        for outcome in track(pool.map(partial(_check, settings), tasks), "Verifying", len(urls)):
            result.shards += 1
            result.samples += outcome.live
            result.checksums += outcome.has_checksums
            result.faults += outcome.faults
            held += outcome.held
            if outcome.columns is not None:
                columns[redact(outcome.url)] = outcome.columns
    if columns:
        usual = statistics.mode(columns.values())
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
    storage: Storage,
    data: PathOrUrl | Sequence[PathOrUrl],
    index: PathOrUrl | None,
    faults: list[str],
) -> tuple[Snapshot | None, list[str], int | None]:
    """The set that the tars belong to, their URLs, and the count in a tab-separated manifest.

    A folder's tars are checked even if its manifest is damaged, or lacks some of them.
    """
    if index is not None:
        table = open_set(storage, data, index=index)
        urls = [shard.url for shard in table.shards if not shard.record.retired]
        return next(iter(table.snapshots), None), urls, None
    folder = absolute(data) if isinstance(data, str | os.PathLike) else ""
    is_file = is_tar_name(folder) or folder.startswith("pipe:") or folder.endswith(".json")
    is_set = folder and not is_file and storage.is_folder(folder)
    if not (is_set and storage.stat(join(folder, MANIFEST_NAME))):
        located = locate(storage, data)
        return _set_around(storage, located.shards, faults), located.shards, located.stated_samples
    tars = [url for url in storage.list_folder(folder) if is_tar_name(url)]
    try:
        located = locate(storage, join(folder, MANIFEST_NAME))
    except DataError as error:
        faults.append(str(error))
        return None, tars, None
    if located.manifest and located.manifest.detached:
        open_set(storage, folder)  # It says how to open such a set.
    unlisted = [join(folder, name) for name in unlisted_tars(storage, located, tars)]
    faults += [f"{redact(url)}: the manifest does not list it. {_REINDEX}" for url in unlisted]
    return _open(storage, folder, faults), located.shards + unlisted, None


def _set_around(storage: Storage, urls: list[str], faults: list[str]) -> Snapshot | None:
    """Tars that are named one by one follow their folder's versions, as they do for a loader."""
    folders = {"" if url.startswith("pipe:") else parent(url) for url in urls}
    with suppress(DataError):  # The user named the tars, and not the manifest.
        if len(folders) == 1 and (folder := folders.pop()):
            return _open(storage, folder, faults)
    return None


def _open(storage: Storage, folder: str, faults: list[str]) -> Snapshot | None:
    manifest = read_newest(storage, folder)
    if manifest is None:
        return None
    try:
        return Snapshot.open(storage, folder, manifest)
    except DataError as error:  # Its tables can't be made, but its tars can be compared.
        faults.append(str(error))
        return Snapshot(folder, replace(manifest, segments=[]), shard_urls(folder, manifest))


def _tasks(
    storage: Storage, table: Table, urls: list[str], faults: list[str]
) -> Iterator[_TarToCheck]:
    """Reads the set's tables on the way. A tar is checked even if those are damaged."""
    listed = {shard.url: shard for shard in table.shards if not shard.record.retired}
    moved = None
    if table.manifest.segments and _are_tables_sound(storage, table.snapshots[0], faults):
        moved = _live_in_other_tars(storage, table, faults)
    for url in urls:
        if url not in listed:
            yield _TarToCheck(url, "" if url.startswith("pipe:") else index_url(url))
            continue
        snapshot, number, record, _ = listed[url]
        task = _TarToCheck(snapshot.file(number), snapshot.index_file(number), record)
        try:
            if moved is not None:
                task = task._replace(expected=_expected(storage, table, number, moved))
        except DataError as error:
            faults.append(str(error))
        yield task


def _are_tables_sound(storage: Storage, snapshot: Snapshot, faults: list[str]) -> bool:
    before, manifest = len(faults), snapshot.manifest
    for segment in manifest.segments:
        url = join(snapshot.folder, segment.shapes.path)
        if segment.shapes.path not in manifest.in_memory:
            info = storage.stat(url)
            if not info or info.size != segment.shapes.size:
                faults.append(f"{redact(url)}: the shapes file is missing or damaged. {_REINDEX}")
        for name in segment.columns:
            try:
                read_column(storage, snapshot.folder, manifest, segment, name)
            except DataError as error:
                faults.append(str(error))
    return len(faults) == before


def _live_in_other_tars(storage: Storage, table: Table, faults: list[str]) -> dict[int, np.ndarray]:
    """By tar, the live rows of other shards that lie in it."""
    found = {}
    for tar, places in table.places_in_other_tars(storage).items():
        found[tar] = places[table.status(storage, places) == LIVE]
        is_gone = not 0 <= tar < len(table.shards) or table.shards[tar].record.retired
        if is_gone and len(found[tar]):
            folder = redact(table.snapshots[0].folder)
            faults.append(f"{folder}: {len(found[tar]):,} of its samples lie in no tar")
    return found


def _expected(
    storage: Storage, table: Table, number: int, moved: Mapping[int, np.ndarray]
) -> _Expected:
    places = table.places([number])
    if number in moved:
        places = np.concatenate([places, moved[number]])
    tars, rows = table.locations(storage, places)
    is_here = (tars == number) & (table.status(storage, places) == LIVE)
    places = places[is_here]
    keys, contents = table.hashes(storage, places, KEY_HASH), table.hashes(storage, places, CONTENT)
    shapes = pack_block(table.stored_shapes(storage, places)).data
    return _Expected(rows[is_here], keys, contents, shapes)


def _check(settings: _VerifySettings, task: _TarToCheck) -> _TarReport:
    storage = settings.storage
    label = redact(task.url)
    record = task.record
    faults: list[str] = []
    outcome = _TarReport(task.url, faults, bool(record and record.sha256))
    stored, index_faults = None, []
    try:
        stored = _stored_index(storage, task)
    except DataError as error:
        index_faults.append(str(error))
    try:
        byte_faults = list(_byte_faults(storage, task))
        faults += (f"{label}: {fault}" for fault in byte_faults)
        # Where the whole tar's hash is right, so is each member's.
        by_member = bool(
            stored and stored.has_checksums and (byte_faults or not outcome.has_checksums)
        )
        live = scanned = scan_shard(storage, task.url, checksums=by_member)
        is_listed = _is_listed(task, scanned if stored is None else stored)
        if task.expected and is_listed and len(scanned) == len(stored or scanned):
            live = scanned.take(task.expected.rows)
        outcome = outcome._replace(held=len(scanned), live=len(live))
        found = [*field_faults(live, settings.fields, settings.layouts, settings.variants)]
        if settings.decode:
            found += decoding_faults(storage, task.url, live)
        faults += (f"{label}: {fault}" for fault in found)
    except DataError as error:
        faults.append(str(error))
        return outcome
    faults += index_faults
    if stored is not None and not _describes(stored, scanned):
        faults.append(
            f"{redact(task.index_file)}: the index is stale. Run `wdsloader index --force`."
        )
        stored = None
    if stored is not None and by_member:
        faults += (f"{label}: {fault}" for fault in _checksum_faults(stored, scanned, task))
        outcome = outcome._replace(has_checksums=True)
    described = scanned if stored is None else stored
    faults += (f"{label}: {fault}" for fault in _manifest_faults(task, described))
    if stored is None or record:
        return outcome
    types = sorted(f"{name} ({stored.table[name].type})" for name in stored.columns)
    return outcome._replace(columns=", ".join(types))


def _stored_index(storage: Storage, task: _TarToCheck) -> ShardIndex | None:
    """None where a tar needs no index. Raises if it is missing or damaged."""
    if not task.index_file:
        return None
    index = read_index(storage, task.index_file)
    if index is None and (task.record or is_remote(task.url)):
        raise DataError(f"{redact(task.index_file)}: the index is missing. {_REINDEX}")
    return index


def _byte_faults(storage: Storage, task: _TarToCheck) -> Iterator[str]:
    size = stat_shard(storage, task.url).size
    if task.record and size != task.record.size:
        yield f"it has {size:,} bytes, and the manifest says {task.record.size:,}"
    elif task.record and task.record.sha256:
        digest = hashlib.sha256()
        for start in range(0, size, _HASHED_BYTES):
            span = ByteRange(task.url, start, min(_HASHED_BYTES, size - start), size)
            digest.update(storage.fetch([span])[0].result())
        if digest.hexdigest() != task.record.sha256:
            yield "its checksum is not the manifest's, so its bytes have changed since it was built"


def _describes(stored: ShardIndex, scanned: ShardIndex) -> bool:
    """Changed bytes are not the index's fault, so the tar's ends and checksums are left out."""
    then, now = (np.unique(one.numbers[["offset", "length", "check"]]) for one in (stored, scanned))
    is_same_tar = stored.tar.size == scanned.tar.size and stored.keys.equals(scanned.keys)
    if not (is_same_tar and np.array_equal(then, now)):
        return False
    if stored.format < FORMAT or stored.has_checksums:  # An older release had other words for them.
        return True
    return stored.tar == scanned.tar and same_block(
        *(pack_block(extents_of(one)).data for one in (stored, scanned))
    )


def _checksum_faults(stored: ShardIndex, scanned: ShardIndex, task: _TarToCheck) -> Iterator[str]:
    changed = np.flatnonzero(stored.content_hashes() != scanned.content_hashes())
    if task.expected:
        changed = np.intersect1d(changed, task.expected.rows)
    for row in changed.tolist():
        now = {member.offset: member.checksum for member in scanned.members(row)}
        for member in stored.members(row):
            if is_whole_file(member.suffix) and now[member.offset] != member.checksum:
                yield f"sample {stored.key(row)}: {member.suffix} is damaged: its checksum is wrong"


def _is_listed(task: _TarToCheck, index: ShardIndex) -> bool:
    record = task.record
    if record is None or len(index) != record.samples_in_tar:
        return False
    is_inside = task.expected is None or bool((task.expected.rows < len(index)).all())
    return is_inside and index.is_of_tar(record.present_digest)


def _manifest_faults(task: _TarToCheck, index: ShardIndex) -> Iterator[str]:
    record, expected = task.record, task.expected
    other_samples = f"its samples are not those that the manifest describes. {_REINDEX}"
    if record and len(index) != record.samples_in_tar:
        yield f"it has {len(index):,} samples, and the manifest says {record.samples_in_tar:,}"
    elif record and not _is_listed(task, index):
        yield other_samples
    elif expected:
        contents = index.content_hashes()[expected.rows]
        differ = (contents != expected.contents) & (contents != 0) & (expected.contents != 0)
        differ |= name_hashes(index.keys)[expected.rows] != expected.key_hashes
        if differ.any():
            yield other_samples
        elif not same_block(
            expected.shapes, pack_block(extents_of(index).take(expected.rows)).data
        ):
            yield f"the shapes file does not match its samples. {_REINDEX}"
