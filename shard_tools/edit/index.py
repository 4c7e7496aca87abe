"""Writes each tar's index, and commits what has changed as a new version of the set."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from shard_tools.cli.console import track
from shard_tools.inspect.opening import leading_shapes, member_faults, shape_fields, stored_indexes
from shard_tools.workers.engine import Engine, Part
from wdsloader import DataError, limits
from wdsloader.dataset.format.find_index import index_url, is_current
from wdsloader.dataset.format.index import NewerFormat, ShardIndex
from wdsloader.dataset.format.manifest import MANIFEST_NAME, LeadingShapes, Manifest, ShardRecord
from wdsloader.dataset.format.scan import scan_shard, stat_shard
from wdsloader.dataset.format.shapes import pack_block, same_block
from wdsloader.dataset.shards import Place, absolute, is_tar_name, locate
from wdsloader.dataset.versions.commit import Draft, commit, rows_by_key, upgraded
from wdsloader.dataset.versions.history import read_later, unclaimed
from wdsloader.fields.field import FieldsOption, parse_fields
from wdsloader.fields.member_matching import describe_suffixes
from wdsloader.storage import Storage, file_name, is_remote, join, parent, redact

_FAULTS_KEPT = 1_000

_Content = tuple[str, int]  # the digest and size by which a tar is known under any name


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


class _Indexed(NamedTuple):
    scanned: bool
    samples: int
    faults: list[str]
    content: _Content


def index(
    folder: Place,
    *,
    out: Place | None = None,
    fields: FieldsOption | None = None,
    force: bool = False,
    part: str | tuple[int, int] | None = None,
    merge: bool = False,
    workers: int | None = None,
    engine: str = "local",
    storage_options: Mapping[str, Any] | None = None,
) -> IndexResult:
    """Index the tars of `folder` that are new or have changed, then write `manifest.json`.

    With `out`, everything is written there, and `folder` may also be a pattern of tars. Columns
    and removals are kept, by key where a shard changed. If a shard can't be read, the others are
    indexed all the same, no version is made, and `DataError` is raised.
    """
    share = Part.parse(part, merge)
    parse_fields(fields)
    storage, root = Storage(storage_options), absolute(folder)
    if file_name(root) == MANIFEST_NAME:
        root = parent(root)
    home = root if out is None else absolute(out)
    is_folder = not (is_tar_name(root) or root.startswith("pipe:")) and storage.is_folder(root)
    if not is_folder and (out is None or root.startswith("pipe:")):
        raise DataError(
            f"{redact(root)}: not a folder. Give the folder that holds the tars, or a pattern of "
            "tars and --out."
        )
    # Before any index changes, so that jobs and states on format 1 keep their version.
    before = upgraded(storage, home, mend=True)
    detached = home.rstrip("/") != root.rstrip("/")
    if before.number and before.detached != detached:
        cause = "the indexes of tars that lie elsewhere" if before.detached else "a set of its own"
        raise DataError(f"{redact(home)}: it holds {cause}. Give `index URL --out` a new folder.")
    tars = _in_folder(storage, root, home, before) if is_folder else _matching(storage, root)
    if detached:
        _refuse_set_with_removals(storage, {root} if is_folder else set(map(parent, tars.values())))
    paths = list(tars)
    own = [(tars[paths[n]], index_url(join(home, paths[n]))) for n in share.share(len(paths))]

    result, errors, contents = IndexResult(shards=len(own)), [], []
    with Engine(engine, workers) as pool:
        outcomes = pool.map(partial(_index_shard, storage, force, merge), own)
        for outcome in track(outcomes, "Indexing", len(own)):
            if isinstance(outcome, str):
                errors.append(outcome)
                continue
            contents.append(outcome.content)
            result.scanned += outcome.scanned
            result.samples += outcome.samples
            result.unusable += len(outcome.faults)
            result.faults += outcome.faults[: _FAULTS_KEPT - len(result.faults)]
    if errors:
        more = f" ({len(errors) - 1} more shards fail: `wdsloader verify` lists them)"
        raise DataError(f"no manifest was written: {errors[0]}{more if errors[1:] else ''}")
    if part is None:
        gone = {record.path for record in before.shards} - set(paths)
        found = dict(zip(paths, contents, strict=True))

        def change(draft: Draft) -> None:
            result.notes = _update(storage, home, found, gone, fields, detached, draft)

        manifest = commit(storage, home, "index", change)
        result.manifest, result.version = redact(join(home, MANIFEST_NAME)), manifest.number
        result.samples = manifest.samples
    return result


def _in_folder(storage: Storage, root: str, home: str, before: Manifest) -> dict[str, str]:
    """URLs by path: the folder's tars, and its subfolders' if it has none or they were listed."""
    paths = {file_name(url) for url in storage.list_folder(root) if is_tar_name(url)}
    if not paths or any("/" in shard.path for shard in before.shards):
        prefix = root.rstrip("/") + "/"
        if is_remote(root):
            found = storage.glob(prefix + "**")
        else:
            found = [os.path.join(at, name) for at, _, names in os.walk(root) for name in names]
        nested = [url.removeprefix(prefix) for url in found if is_tar_name(url)]
        paths |= {path for path in nested if "/." not in f"/{path}"}
    if not paths:
        raise DataError(f"{redact(root)}: the folder holds no .tar shard")
    listed = paths & {shard.path for shard in before.shards}
    paths = listed.union(unclaimed(storage, home, sorted(paths - listed)))
    return {path: join(root, path) for path in sorted(paths)}


def _matching(storage: Storage, pattern: str) -> dict[str, str]:
    """URLs by path, with as many folders in the paths as it takes to tell them apart."""
    urls = list(dict.fromkeys(locate(storage, pattern).shards))
    paths, folders = [file_name(url) for url in urls], [parent(url) for url in urls]
    while len(set(paths)) < len(paths):
        if folders == (above := [parent(folder) for folder in folders]):
            raise DataError(f"{redact(pattern)}: its tars differ only in their host or query")
        paths = [f"{file_name(one)}/{path}" for one, path in zip(folders, paths, strict=True)]
        folders = above
    return dict(sorted(zip(paths, urls, strict=True)))


def _index_shard(
    storage: Storage, force: bool, merge: bool, place: tuple[str, str]
) -> _Indexed | str:
    url, file = place
    try:
        found = _earlier_index(storage, file)
        is_same_tar = found is not None and is_current(storage, url, found, file)
        scan = force or not is_same_tar or _needs_scan(storage, url, file, found)
        if scan and merge:
            return f"{redact(url)} is not indexed yet: has every --part finished?"
        if scan or found is None:
            found = _succeed(found, scan_shard(storage, url))
            storage.write_file(file, found.to_bytes())
    except DataError as error:
        return str(error)
    faults = [
        f"{redact(url)}: sample {key}: {suffix} {cause}"
        for key, suffix, cause in member_faults(found)
    ]
    return _Indexed(scan, len(found), faults, (found.digest, found.tar.size))


def _earlier_index(storage: Storage, file: str) -> ShardIndex | None:
    data = storage.read_file(file, limits.MAX_INDEX_BYTES)
    try:
        return None if data is None else ShardIndex.from_bytes(data, redact(file))
    except NewerFormat:
        raise
    except DataError:
        return None


def _needs_scan(storage: Storage, url: str, file: str, found: ShardIndex | None) -> bool:
    """Stricter than the loader's test, so that indexing again mends whatever the loader notices."""
    written = storage.stat(file)
    newer = written and (stat_shard(storage, url).modified or 0) > (written.modified or 0)
    return bool(newer or found is None or found.is_first_format)


def _succeed(old: ShardIndex | None, new: ShardIndex) -> ShardIndex:
    """The new index with the old one's columns, and its digest if the tar is the same."""
    if old is None:
        return new
    if old.has_same_files(new) and (old.digest, old.layouts) != (new.digest, new.layouts):
        new.first_digest = old.digest
    elif old.has_same_files(new):
        new.first_digest = old.first_digest
    rows = rows_by_key(old.table["key"], new.table["key"])
    return new.with_columns({name: old.table[name].take(rows) for name in old.columns})


def _update(
    storage: Storage,
    home: str,
    tars: dict[str, _Content],
    gone: set[str],
    fields: FieldsOption | None,
    detached: bool,
    draft: Draft,
) -> list[str]:
    """Returns notes for the user."""
    base = draft.base
    blocks: dict[int, bytes] = {}  # the start of each, which says enough to compare it
    paths, lost = list(tars), _follow_tars(tars, gone, draft)
    numbers = {record.path: number for number, record in draft.records.items()}
    for group in base.groups():
        with suppress(DataError):  # A damaged shapes file is written again.
            base.shapes(storage, group)
            stored = (base.shards[n].record.place or () for n in group)
            files = {base.manifest.segments[place[0]].shapes.path for place in stored}
            if all(storage.stat(join(home, path)) for path in files):
                heads = (bytes(block[:64]) for block in base.blocks(storage, group))
                blocks.update(zip(group, heads, strict=True))
    indexes = stored_indexes(storage, [join(home, path) for path in paths])
    for path, found in zip(paths, indexes, strict=True):
        if path not in numbers:
            draft.add(path, found)
            draft.order = lambda record: record.path
            continue
        record = draft.records[number := numbers[path]]
        is_same = (found.digest, found.tar.size) == _stored_as(record)
        if record.staged or (is_same and record.purged and number in blocks):
            continue
        if not (is_same and number in blocks and same_block(blocks[number], pack_block(found))):
            draft.replace(number, found, record.sha256 if is_same else None)
        elif added := [name for name in found.columns if name not in base.homes[0].columns]:
            draft.set_columns(number, {name: found.table[name] for name in added})
    draft.manifest.detached = detached
    draft.manifest.leading = _leading(draft.manifest, fields)
    return [
        f"{record.path} has left the set. If its samples come back in any tar, remove again those "
        f"that were removed from it ({record.removed - record.purged:,})."
        for record in lost
        if record.removed > record.purged
    ]


def _follow_tars(tars: dict[str, _Content], gone: set[str], draft: Draft) -> list[ShardRecord]:
    """A renamed tar keeps its columns and removals. Drops the shards that left, and gives them."""
    held = {record.path: _stored_as(record) for record in draft.records.values()}
    arrived = {content: path for path, content in tars.items() if held.get(path) != content}
    moves = {
        number: arrived.pop(content)
        for number, record in draft.records.items()
        if (content := _stored_as(record)) != tars.get(record.path) and content in arrived
    }
    taken = gone.union(moves.values())
    lost = {n: one for n, one in draft.records.items() if n not in moves and one.path in taken}
    for number in lost:
        draft.drop(number)
    for number, path in moves.items():
        draft.rename(number, path)
        draft.order = lambda record: record.path
    return list(lost.values())


def _stored_as(record: ShardRecord) -> _Content:
    return record.purged_digest or record.digest, record.size


def _refuse_set_with_removals(storage: Storage, folders: set[str]) -> None:
    for folder in sorted(folders):
        manifest = read_later(storage, folder, None)
        if manifest and any(record.removed > record.purged for record in manifest.shards):
            raise DataError(
                f"{redact(folder)}: it is indexed already, and indexes elsewhere would bring back "
                "the samples that were removed from it. Load it without index=."
            )


def _leading(manifest: Manifest, fields: FieldsOption | None) -> LeadingShapes | None:
    layouts = manifest.layouts
    if fields:
        if leading := leading_shapes(layouts, fields):
            return leading
        raise DataError(
            "--field names no picture or latent that the shards have. "
            f"The members found are {describe_suffixes(layouts)}."
        )
    members = manifest.leading.members if manifest.leading else []
    if members and not {field.member for field in shape_fields(layouts)} > set(members):
        earlier = leading_shapes(layouts, dict(zip(("source", "target"), members, strict=False)))
        return earlier or leading_shapes(layouts)
    return leading_shapes(layouts)
