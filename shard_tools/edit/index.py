"""Writes each tar's index, and commits what has changed as a new version of the set."""

import os
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from shard_tools.cli.console import track
from shard_tools.edit.follow_tars import FoundTar, TarFollower, checksums_differ
from shard_tools.inspect.usual_fields import present_fields
from shard_tools.workers.engine import Engine, Part
from wdsloader import DataError
from wdsloader.dataset.format.find_index import index_url, is_current, read_index
from wdsloader.dataset.format.index import (
    FORMAT,
    DamagedIndex,
    ShardIndex,
    header_part,
    member_faults,
)
from wdsloader.dataset.format.manifest import MANIFEST_NAME
from wdsloader.dataset.format.own_folder import OWN_FOLDER
from wdsloader.dataset.format.scan import scan_shard, stat_shard
from wdsloader.dataset.resolve.paths import folder_of, locate
from wdsloader.dataset.shards import PathOrUrl, absolute, is_tar_name
from wdsloader.dataset.versions.claims import unclaimed
from wdsloader.dataset.versions.commit import commit, version_to_change
from wdsloader.dataset.versions.draft import Draft
from wdsloader.dataset.versions.history import read_later
from wdsloader.fields.field import FieldsOption, Layout, parse_fields
from wdsloader.fields.member_matching import describe_suffixes
from wdsloader.legacy.indexes import is_old_digest, old_digest
from wdsloader.legacy.upgrading import upgrade
from wdsloader.storage import Storage, file_name, is_remote, join, parent, redact

_FAULTS_KEPT = 1_000


@dataclass
class IndexResult:
    """`faults` has the first thousand of the `unusable` members. A part writes no `manifest`.

    `version` is the set's newest, which is new only if something has changed.
    """

    shards: int = 0
    scanned: int = 0
    samples: int = 0
    unusable: int = 0
    faults: list[str] = field(default_factory=list)
    manifest: str | None = None
    version: int | None = None
    notes: list[str] = field(default_factory=list)


class _IndexTask(NamedTuple):
    url: str
    index_file: str
    wants_checksums: bool


class _IndexedTar(NamedTuple):
    scanned: bool
    samples: int
    faults: list[str]
    tar: FoundTar


class _IndexSettings(NamedTuple):
    storage: Storage
    force: bool
    merge: bool
    has_old_digests: bool  # The set knows some of its tars by the digests of an earlier format.


def index(
    folder: PathOrUrl,
    *,
    out: PathOrUrl | None = None,
    fields: FieldsOption | None = None,
    checksums: bool = False,
    force: bool = False,
    part: str | tuple[int, int] | None = None,
    merge: bool = False,
    workers: int | None = None,
    engine: str = "local",
    storage_options: Mapping[str, Any] | None = None,
) -> IndexResult:
    """Index the tars of `folder` that are new or have changed, then write `manifest.json`.

    With `out`, everything is written there, and `folder` may also be a pattern of tars. With
    `checksums`, every member that has none is read, and the loader can then check it. Columns and
    takedowns follow their samples, and a copy of a tar adds nothing. If a shard can't be read, the
    others are indexed all the same, no version is made, and `DataError` is raised.
    """
    share = Part.parse(part, merge)
    parse_fields(fields)
    storage, root = Storage(storage_options), folder_of(folder)
    set_folder = root if out is None else absolute(out)
    is_folder = not (is_tar_name(root) or root.startswith("pipe:")) and storage.is_folder(root)
    if not is_folder and (out is None or root.startswith("pipe:")):
        raise DataError(
            f"{redact(root)}: not a folder. Give the folder that holds the tars, or a pattern of "
            "tars and --out."
        )
    # Before any index changes, so that an old set is upgraded as its jobs and states know it.
    before = version_to_change(storage, set_folder, mend=True)
    detached = set_folder.rstrip("/") != root.rstrip("/")
    if before.number and before.detached != detached:
        cause = "the indexes of tars that lie elsewhere" if before.detached else "a set of its own"
        raise DataError(
            f"{redact(set_folder)}: it holds {cause}. Give `index URL --out` a new folder."
        )
    listed = before.tar_paths
    if is_folder:
        tars = _in_folder(storage, root, set_folder, listed)
        tar_folders = {root}
    else:
        tars = _matching(storage, root)
        tar_folders = set(map(parent, tars.values()))
    if detached:
        _refuse_set_with_removals(storage, tar_folders)
    paths = list(tars)
    # A sample that was taken down is known by its content, in whichever tar it turns up.
    has_takedowns = any(record.removed for record in before.shards)
    tasks = []
    for number in share.share(len(paths)):
        path = paths[number]
        wants_checksums = checksums or (has_takedowns and path not in listed)
        tasks.append(_IndexTask(tars[path], index_url(join(set_folder, path)), wants_checksums))
    has_old_digests = any(is_old_digest(record.digest) for record in before.shards)
    settings = _IndexSettings(storage, force, merge, has_old_digests)
    with Engine(engine, workers) as pool:
        result, indexed = _index_shards(pool, settings, tasks)
    if part is None:
        found = dict(zip(paths, indexed, strict=True))

        def change(draft: Draft) -> None:
            upgrade(draft)
            draft.manifest.detached = detached
            follower = TarFollower(storage, set_folder, draft, found, listed - set(paths), force)
            follower.follow()
            result.notes = follower.notes
            _check_fields(draft.manifest.layouts, fields)

        manifest = commit(storage, set_folder, "index", change)
        result.manifest, result.version = redact(join(set_folder, MANIFEST_NAME)), manifest.number
        result.samples = manifest.samples
    return result


def _in_folder(storage: Storage, root: str, set_folder: str, listed: set[str]) -> dict[str, str]:
    """URLs by path: the folder's tars, and its subfolders' if it has none or they were listed."""
    paths = {file_name(url) for url in storage.list_folder(root) if is_tar_name(url)}
    if not paths or any("/" in path for path in listed):
        prefix = root.rstrip("/") + "/"
        if is_remote(root):
            found = storage.glob(prefix + "**")
        else:
            found = [os.path.join(at, name) for at, _, names in os.walk(root) for name in names]
        nested = [url.removeprefix(prefix) for url in found if is_tar_name(url)]
        paths |= {path for path in nested if not _is_private(path)}
    if not paths:
        raise DataError(f"{redact(root)}: the folder holds no .tar shard")
    paths = (paths & listed).union(unclaimed(storage, set_folder, sorted(paths - listed)))
    return {path: join(root, path) for path in sorted(paths)}


def _is_private(path: str) -> bool:
    return "/." in f"/{path}" or f"/{OWN_FOLDER}/" in f"/{path}"


def _matching(storage: Storage, pattern: str) -> dict[str, str]:
    """URLs by path, with as many folders in the paths as it takes to tell them apart."""
    urls = list(dict.fromkeys(locate(storage, pattern).shards))
    paths = [file_name(url) for url in urls]
    folders = [parent(url) for url in urls]
    while len(set(paths)) < len(paths):
        if folders == (above := [parent(folder) for folder in folders]):
            raise DataError(f"{redact(pattern)}: its tars differ only in their host or query")
        paths = [f"{file_name(one)}/{path}" for one, path in zip(folders, paths, strict=True)]
        folders = above
    return dict(sorted(zip(paths, urls, strict=True)))


def _index_shards(
    pool: Engine, settings: _IndexSettings, tasks: list[_IndexTask]
) -> tuple[IndexResult, list[FoundTar]]:
    """Goes through all of them before it raises for one that can't be read."""
    result = IndexResult(shards=len(tasks))
    errors = []
    indexed = []
    outcomes = pool.map(partial(_index_shard, settings), tasks)
    for outcome in track(outcomes, "Indexing", len(tasks)):
        if isinstance(outcome, str):
            errors.append(outcome)
            continue
        indexed.append(outcome.tar)
        result.scanned += outcome.scanned
        result.samples += outcome.samples
        result.unusable += len(outcome.faults)
        result.faults += outcome.faults[: _FAULTS_KEPT - len(result.faults)]
    if errors:
        message = f"no manifest was written: {errors[0]}"
        if len(errors) > 1:
            message += f" ({len(errors) - 1} more shards fail: `wdsloader verify` lists them)"
        raise DataError(message)
    return result, indexed


def _index_shard(settings: _IndexSettings, task: _IndexTask) -> _IndexedTar | str:
    storage, (url, file, wants_checksums) = settings.storage, task
    try:
        found = _earlier_index(storage, file)
        is_same_tar = found is not None and is_current(storage, url, found, file)
        if found is not None and found.has_checksums and len(found):
            wants_checksums = not is_same_tar or (wants_checksums and settings.force)
        scan = settings.force or wants_checksums or not is_same_tar
        scan = scan or _needs_scan(storage, url, file, found)
        if scan and settings.merge:
            return f"{redact(url)} is not indexed yet: has every --part finished?"
        if scan or found is None:
            scanned = scan_shard(storage, url, checksums=wants_checksums)
            if found is not None and not settings.force and scanned.shows_damage(found):
                raise checksums_differ(url)
            found = _succeed(found, scanned)
            storage.write_file(file, found.to_bytes())
    except DataError as error:
        return str(error)
    faults = [
        f"{redact(url)}: sample {key}: {suffix} {cause}"
        for key, suffix, cause in member_faults(found)
    ]
    headers = [header_part(found.digest), found.header_digest()]
    if settings.has_old_digests:
        headers.append(old_digest(found.table, found.layouts))
    return _IndexedTar(scan, len(found), faults, FoundTar(url, tuple(dict.fromkeys(headers))))


def _earlier_index(storage: Storage, file: str) -> ShardIndex | None:
    """None also if it is damaged."""
    try:
        return read_index(storage, file)
    except DamagedIndex:
        return None


def _needs_scan(storage: Storage, url: str, file: str, found: ShardIndex | None) -> bool:
    """Stricter than the loader's test, so that indexing again mends whatever the loader notices."""
    written = storage.stat(file)
    newer = written and (stat_shard(storage, url).modified or 0) > (written.modified or 0)
    return bool(newer or found is None or found.format < FORMAT)


def _succeed(old: ShardIndex | None, new: ShardIndex) -> ShardIndex:
    """The new index with the old one's columns, and for the same tar its digest and checksums.

    Checksums are not taken again unasked, since that would sign off on damage.
    """
    if old is None:
        return new
    if old.has_same_files(new):
        if old.has_checksums and not new.has_checksums:
            new = _with_checksums_of(old, new)
        new.digest = old.digest
    rows: dict[str, deque[int]] = defaultdict(deque)
    for row, key in enumerate(old.keys.to_pylist()):
        rows[key].append(row)
    found = [rows[key].popleft() if rows[key] else None for key in new.keys.to_pylist()]
    return new.with_columns(
        {n: old.table[n].take(pa.array(found, pa.int64())) for n in old.columns}
    )


def _with_checksums_of(old: ShardIndex, new: ShardIndex) -> ShardIndex:
    samples = []
    for row in range(len(new)):
        before = old.members(row)
        checksums = {member.offset: member.checksum for member in before}
        finite = {member.suffix for member in before if member.finite}
        members = [
            member._replace(checksum=checksums[member.offset], finite=member.suffix in finite)
            for member in new.members(row)
        ]
        samples.append((new.key(row), members))
    return ShardIndex.from_samples(samples, new.tar)


def _refuse_set_with_removals(storage: Storage, folders: set[str]) -> None:
    for folder in sorted(folders):
        manifest = read_later(storage, folder, None)
        if manifest and any(one.samples_in_tar != one.live for one in manifest.shards):
            raise DataError(
                f"{redact(folder)}: it is indexed already, and indexes elsewhere would bring back "
                "the samples that were removed from it or replaced. Load it without index=."
            )


def _check_fields(layouts: list[Layout], fields: FieldsOption | None) -> None:
    if fields and not present_fields(parse_fields(fields), layouts):
        raise DataError(
            "--field names no member that the shards have. "
            f"The members found are {describe_suffixes(layouts)}."
        )
