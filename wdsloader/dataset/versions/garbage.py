"""Deletes the files of a set that no version needs.

There are no locks, and a tool that was killed looks like one that is slow. So a file is deleted
only if no later commit can name it:

- Tables and staged files bear the number of the version that they were written for. Once that
  version exists, it has either named them or never will.
- A tar that is not listed yet is claimed with the number of purges that its writer has seen. After
  another purge, that writer starts again under other names. The parts of `precompute` are claimed
  otherwise, since they are too costly to make again: see `takedown/unlisted_parts.py`.
- A work file is never named by a commit. A writer that misses one fails.
"""

import posixpath
import re
from collections.abc import Sequence
from typing import NamedTuple

from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.manifest import Manifest
from wdsloader.dataset.format.own_folder import (
    CLAIMS,
    COMPUTED,
    OWN_FOLDER,
    RECEIPTS,
    STAGED,
    TABLES,
    VERSIONS,
)
from wdsloader.dataset.versions.claims import is_void, read_claims
from wdsloader.dataset.versions.history import kept_versions
from wdsloader.legacy.manifests import OLD_COLUMNS, is_old_shapes_file
from wdsloader.storage import Storage, is_remote, join
from wdsloader.storage.local.writing import remove_empty_folders

_INDEX_ENDING = index_url("")
_LASTING = (VERSIONS, TABLES, OLD_COLUMNS, CLAIMS, COMPUTED, STAGED, RECEIPTS)
_WRITTEN_FOR = re.compile(r"(\d+)-")
_PARTIAL = re.compile(r"\..*\.[0-9a-f]{32}\.part", re.DOTALL)
_REJECTS = re.compile(r"rejects(-\w+)?\.jsonl")


class Deleted(NamedTuple):
    files: int
    bytes: int


def delete_unused_files(storage: Storage, folder: str, newest: Manifest) -> Deleted:
    """Delete the tables and tars that neither `newest` nor an earlier version has.

    `newest` may have been overtaken by now.
    """
    paths = list_paths(storage, folder)
    kept = list(kept_versions(storage, folder, newest))
    tables = {file.path for one in kept for segment in one.segments for file in segment.files()}
    has_first = kept[0].number == 1  # whose jobs may still read the files that it was made from
    unused = [
        path
        for path in paths
        if path not in tables
        and (_is_past_table(path, newest) or (is_old_shapes_file(path) and not has_first))
    ]
    tars = _dead_tars(storage, folder, paths, newest, kept)
    unused += [path for path in paths if path.removesuffix(_INDEX_ENDING) in tars]
    urls = [join(folder, path) for path in unused]
    infos = [storage.stat(url) for url in urls]
    sizes = [info.size for info in infos if info]
    for url in urls:
        storage.delete_file(url)
    return Deleted(len(sizes), sum(sizes))


def _is_past_table(path: str, newest: Manifest) -> bool:
    parent, name = posixpath.split(path)
    if parent == TABLES:
        return _is_past(name, newest)
    return parent == OLD_COLUMNS


def _is_past(name: str, newest: Manifest) -> bool:
    """Whether the version that a file was written for exists."""
    number = _WRITTEN_FOR.match(name)
    return bool(number and int(number[1]) <= newest.number)


def _dead_tars(
    storage: Storage, folder: str, paths: Sequence[str], newest: Manifest, kept: Sequence[Manifest]
) -> set[str]:
    """Those that tools wrote, and those of which only the index is left. Others are the user's."""
    retired = {one.path for one in newest.shards if one.retired}
    listed = {one.path for version in kept for one in version.shards} - retired
    listed |= newest.tar_paths
    own = (path for path in paths if path in retired or "/" not in path)
    names = {path.removesuffix(_INDEX_ENDING) for path in own} | retired
    names = {name for name in names - listed if name.endswith(".tar") or name in retired}
    dead, present = set(), set(paths)
    for name, owner in read_claims(storage, folder, sorted(names)).items():
        if owner is None:
            is_dead = name not in present and not newest.detached
        elif name in retired:
            is_dead = True
        else:
            is_dead = is_void(owner, newest.purges)
        if is_dead:
            dead.add(name)
    return dead


def delete_staged_files(storage: Storage, folder: str, newest: Manifest) -> None:
    """Delete what was staged for `newest` or earlier, unless it reads from there.

    That also calls off the copies that slower tools are still making of those files.
    """
    in_use = {_stage_of(record.staged) for record in newest.shards if record.staged}
    staged = {path.partition("/")[0] for path in list_paths(storage, join(folder, STAGED))}
    for name in sorted(staged):
        is_past = _is_past(name, newest) or _PARTIAL.fullmatch(name)
        if is_past and _stage_of(name) not in in_use:
            delete_tree(storage, join(folder, f"{STAGED}/{name}"))


def _stage_of(path: str) -> str:
    return path.removeprefix(f"{STAGED}/").partition("/")[0].removesuffix(_INDEX_ENDING)


def delete_work_files(storage: Storage, folder: str, newest: Manifest) -> None:
    """Delete tools' work files and lists of rejected rows, which hold parts of their input."""
    own_folders = {"", OWN_FOLDER, *_LASTING}
    own_folders |= {posixpath.dirname(one.path) for one in newest.shards}
    unused = set()
    for path in list_paths(storage, folder):
        parts = path.split("/")
        is_ours = posixpath.dirname(path) in own_folders  # and not a set inside this one
        if parts[0].startswith(".build") and len(parts) > 1:
            unused.add(parts[0])
        elif parts[0] == OWN_FOLDER and len(parts) > 2 and "/".join(parts[:2]) not in _LASTING:
            unused.add("/".join(parts[:2]))
        elif _REJECTS.fullmatch(path) or (is_ours and _PARTIAL.fullmatch(parts[-1])):
            unused.add(path)
    for path in sorted(unused):
        delete_tree(storage, join(folder, path))


def delete_tree(storage: Storage, url: str) -> None:
    """A file or a folder. The second round finds the copies that were begun during the first."""
    if storage.stat(url) and not storage.is_folder(url):
        storage.delete_file(url)
        return
    for _ in range(2):
        for file in storage.list_tree(url):
            storage.delete_file(file)
    if not is_remote(url):
        remove_empty_folders(url)


def list_paths(storage: Storage, folder: str) -> list[str]:
    """Of all files under `folder`, from there."""
    start = len(join(folder, "_")) - 1
    return [url[start:] for url in storage.list_tree(folder)]
