"""Takes samples out of a data set, and on request out of its tars."""

import hashlib
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from shard_tools.build.write.editions import write_tab_manifest
from shard_tools.cli.console import counted
from shard_tools.edit.changing import change, set_folder
from shard_tools.edit.matching import Matches, find_samples, is_identity, proof_columns
from shard_tools.tables.listings import Listing, Source
from wdsloader import DataError
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.format.manifest import Manifest
from wdsloader.dataset.format.scan import scan_shard
from wdsloader.dataset.shards import Place
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.commit import Draft
from wdsloader.dataset.versions.history import list_versions, read_newest
from wdsloader.dataset.versions.purge import purge as purge_tars
from wdsloader.storage import Storage, file_name

_EXAMPLES = 5


@dataclass
class RemoveResult:
    """`samples` are left. `unmatched` has every name that fits no sample, not even a removed one.

    `purged` counts the samples whose bytes this call took out of the tars.
    """

    samples: int = 0
    removed: int = 0
    already_removed: int = 0
    purged: int = 0
    unmatched: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    version: int = 0


def remove(
    data: Place,
    keys: Source | None = None,
    *,
    on: str | Sequence[str] = "key",
    key: str | None = None,
    purge: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> RemoveResult:
    """Make a version without the samples that `keys` names: a file, a table or an iterable.

    The names are matched with the set's columns `on`; in a table they stand in the column `key`.
    `purge` then rewrites the tars without any removed sample, also those of earlier calls.
    """
    if keys is None and not purge:
        raise ValueError("give the list of samples to remove, or --purge to erase earlier ones")
    storage, on = Storage(storage_options), [on] if isinstance(on, str) else list(on)
    folder, result = set_folder(storage, data), RemoveResult()
    before = read_newest(storage, folder) or Manifest()
    if purge and before.detached:
        raise DataError(f"{data}: its tars lie elsewhere, so they can't be purged. Drop --purge.")
    if keys is not None:
        listing = Listing(storage, keys, key, on, bare=True)
        built = min((one.time or 0 for one in list_versions(storage, folder)[:1]), default=0)
        edit = partial(_remove, storage, listing, on, (listing.modified or built) < built)
        result, result.version = change(storage, folder, "remove", edit)
    if purge:
        after = purge_tars(storage, folder, partial(_rewrite, storage))
        write_tab_manifest(storage, folder, after)
        result.samples, result.version = after.samples, after.number
        result.purged = sum(s.purged for s in after.shards) - sum(s.purged for s in before.shards)
    return result


def _remove(
    storage: Storage, listing: Listing, on: list[str], list_is_older: bool, draft: Draft
) -> RemoveResult:
    data = draft.base
    matches = find_samples(storage, data, listing, on, proof_columns(data.columns))
    result = RemoveResult(unmatched=matches.unmatched(listing))
    # A purged sample leaves no key to match, and the same command must be able to run again.
    was_purged = any(shard.record.purged for shard in data.shards)
    if not len(matches.name) and not was_purged:
        raise DataError(
            f"{listing.label}: no name in it, such as {listing.names[0].text!r}, matches any "
            f"sample's {' or '.join(on)}, so nothing was removed. --on names the data set's column "
            "to match, and --key a table's."
        )
    for shard, rows, _ in matches.by_shard(storage, data, []):
        count = draft.remove(data.starts[shard.number] + (rows := np.unique(rows)))
        result.removed += count
        result.already_removed += len(rows) - count
    result.samples = draft.manifest.samples
    if result.unmatched and was_purged:
        result.notes.append("samples that were purged earlier can no longer be matched")
    if matches.unchecked and list_is_older:
        result.notes.append(
            "the list is older than this data set's versions, and the keys are row numbers, which "
            "name other samples after a rebuild. Check that the list is about this build."
        )
    if on == ["key"] and (several := np.flatnonzero(np.bincount(matches.name) > 1)).size:
        result.notes.append(
            f"several samples have the key {listing.names[several[0]].text!r}, and all of them "
            "were removed. A table with the columns key and shard names one."
        )
    if "key" not in on and (unseen := _without_values(storage, data, on)):
        result.notes.append(
            f"{counted(unseen, 'sample')} could not be searched, having no {' or '.join(on)}"
        )
    if "key" not in on and (copies := _copies_left(storage, data, listing, matches, on)):
        result.notes.append(
            f"the same pictures are still in {counted(len(copies), 'sample')}, such as "
            f"{', '.join(copies[:_EXAMPLES])}: under another name, or in another field. Give --on "
            "once for each _hash column to remove every copy."
        )
    return result


def _without_values(storage: Storage, data: Table, on: list[str]) -> int:
    """Samples from an older `build`, or from tars that were only indexed, have no path or hash."""
    count = 0
    for shard in data.contents(storage, on):
        held = (shard.table[name] for name in on if name in shard.table.column_names)
        count += int((~np.any([shard.removed, *(one.is_valid() for one in held)], axis=0)).sum())
    return count


def _copies_left(
    storage: Storage, data: Table, listing: Listing, matches: Matches, on: list[str]
) -> list[str]:
    """The keys of samples that stay, though they hold a picture that was taken down."""
    hashed = [name for name in data.columns if name.endswith("_hash")]
    gone, taken = set(), set()
    for column in filter(is_identity, on):  # Each by itself, to know which picture was meant.
        own = f"{column.rpartition('_')[0]}_hash"
        found = find_samples(storage, data, listing, [column], []) if on[1:] else matches
        for shard, rows, _ in found.by_shard(storage, data, [own]) if own in hashed else ():
            gone |= {(shard.number, row) for row in rows.tolist()}
            taken |= set(shard.table[own].take(rows).drop_null().to_pylist())
    copies = []
    for shard in data.contents(storage, hashed) if taken else ():
        hashes = zip(*(shard.table[name].to_pylist() for name in hashed), strict=True)
        for row, held in enumerate(hashes):
            if taken.intersection(held) and not (shard.removed[row] or (shard.number, row) in gone):
                copies.append(shard.table["key"][row].as_py())
    return copies


def _rewrite(storage: Storage, url: str, index: ShardIndex, path: str) -> tuple[ShardIndex, str]:
    """Only the members of samples that stay are copied, so no stray file keeps a removed one."""
    name = file_name(url).lower()
    mode: Any = "w:xz" if name.endswith("xz") else "w:bz2" if name.endswith("bz2") else "w:gz"
    with (
        storage.unpacked(url) as (source, packed),
        tarfile.open(path, mode if packed else "w") as tar,
    ):
        for row in range(len(index)):
            for member in sorted(index.members(row), key=lambda member: member.offset):
                if ":" not in member.suffix:  # else a tensor in a file that is a member too
                    info = tarfile.TarInfo(f"{index.key(row)}.{member.suffix}")
                    info.size = member.length
                    source.seek(member.offset)
                    tar.addfile(info, source)
    with open(path, "rb") as file:
        index = scan_shard(Storage(), path, checksums=True)
        return index, hashlib.file_digest(file, "sha256").hexdigest()
