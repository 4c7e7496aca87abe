"""Takes samples out of a data set and of all that was computed from it, and can erase them."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shard_tools.build.write.tab_manifest import write_tab_manifest
from shard_tools.cli.console import counted
from shard_tools.edit.changing import change, set_folder
from shard_tools.edit.find_samples import Matches, check_same_samples, find_samples, proof_columns
from shard_tools.tables.listings import SampleList, Source
from wdsloader import DataError
from wdsloader.dataset.format.columns import LIVE, is_taken_down
from wdsloader.dataset.format.manifest import Manifest
from wdsloader.dataset.identity.names import names_a_picture, picture_of
from wdsloader.dataset.shards import PathOrUrl, absolute
from wdsloader.dataset.table import Table
from wdsloader.dataset.takedown import purge as purging
from wdsloader.dataset.takedown.computed_sets import forget_computed, reach_computed_sets
from wdsloader.dataset.versions.draft import Draft
from wdsloader.dataset.versions.history import read_newest
from wdsloader.legacy.unregistered import UNKNOWN_RESULTS, may_have_unknown_results
from wdsloader.storage import Storage, redact

_EXAMPLES = 5


@dataclass
class RemoveResult:
    """`samples` are left, and `purged` counts those that this call erased.

    `computed` has the folders of the computed sets that lack the samples too. `unmatched` has the
    names that `allow_unmatched` let pass.
    """

    samples: int = 0
    removed: int = 0
    already_removed: int = 0
    purged: int = 0
    unmatched: list[str] = field(default_factory=list)
    computed: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    version: int = 0


def remove(
    data: PathOrUrl,
    keys: Source | None = None,
    *,
    on: str | Sequence[str] = "key",
    key: str | None = None,
    purge: bool = False,
    all_matches: bool = False,
    allow_unmatched: bool = False,
    forget: PathOrUrl | Sequence[PathOrUrl] = (),
    storage_options: Mapping[str, Any] | None = None,
) -> RemoveResult:
    """Take down the samples that `keys` names: a file, a table or an iterable.

    Args:
        on: The set's columns to match the names with.
        key: The column of a table in which the names stand.
        purge: Also erase every removed sample from the folder, those of earlier calls too.
        all_matches: Let a name remove several samples, and a picture's copies under other names.
        allow_unmatched: Go on if a name fits no sample, or some samples can't be searched.
        forget: Computed sets that have been deleted, and are not to be looked for again.
    """
    if isinstance(forget, str | os.PathLike):
        forget = [forget]
    if keys is None and not (purge or forget):
        raise ValueError("give the list of samples to remove, or --purge to erase earlier ones")
    storage = Storage(storage_options)
    columns = [on] if isinstance(on, str) else list(on)
    folder, result = set_folder(storage, data), RemoveResult()
    before = read_newest(storage, folder) or Manifest()
    if purge:
        purging.check_purgeable(folder, before)
    for place in forget:
        forget_computed(storage, folder, absolute(place))
    if keys is not None:
        listing = SampleList(storage, keys, key, columns, bare=True)
        removal = _Removal(storage, listing, columns, all_matches, allow_unmatched)
        result, _ = change(storage, folder, "remove", removal.apply)
    # At once, since a purge may take hours.
    reached = reach_computed_sets(storage, folder, erase=False)
    if purge:
        write_tab_manifest(storage, folder, purging.purge(storage, folder))
        reached = reach_computed_sets(storage, folder, erase=True)
    if failed := [one for one in reached if one.fault]:
        raise DataError(
            f"{redact(folder)}: the samples are out of it, but not out of all that was computed "
            "from it. Run this again once these can be reached:\n"
            + "\n".join(f"  {redact(one.folder)}: {one.fault}" for one in failed)
            + f"\nIf one has been deleted, add --forget {shlex.quote(redact(failed[0].folder))}. "
            "If it has been moved, first run `precompute` with its new place."
        )
    after = read_newest(storage, folder) or before
    result.samples, result.version = after.samples, after.number
    result.purged = sum(s.purged for s in after.shards) - sum(s.purged for s in before.shards)
    result.computed = [redact(one.folder) for one in reached]
    if may_have_unknown_results(after):
        result.notes.append(UNKNOWN_RESULTS)
    return result


@dataclass
class _Removal:
    storage: Storage
    listing: SampleList
    on: list[str]
    all_matches: bool
    allow_unmatched: bool

    def apply(self, draft: Draft) -> RemoveResult:
        storage, table = self.storage, draft.base
        matches = find_samples(storage, table, self.listing, self.on, is_takedown=True)
        if "key" in self.on:
            new = matches.take(~is_taken_down(draft.status(matches.place)))
            check_same_samples(
                storage, table, self.listing, new, proof_columns(table, self.listing)
            )
        unmatched = matches.unmatched(self.listing)
        copies, unsearched = _scan_pictures(storage, table, matches, self.on)
        problems: list[str] = []
        if not self.allow_unmatched:
            problems += self._gaps(unmatched, unsearched)
        if not self.all_matches:
            problems += self._excesses(table, matches, copies)
        if problems:
            raise DataError(f"{self.listing.label}: nothing was removed. " + "\n".join(problems))
        places = np.union1d(matches.place, copies)
        removed = draft.remove(places)
        return RemoveResult(
            removed=removed, already_removed=len(places) - removed, unmatched=unmatched
        )

    def _gaps(self, unmatched: list[str], unsearched: int) -> Iterator[str]:
        """Why the takedown might miss a sample."""
        on = " or ".join(self.on)
        if unmatched:
            shown = ", ".join(map(repr, unmatched[:_EXAMPLES]))
            yield (
                f"No sample's {on} matches {counted(len(unmatched), 'name')}, such as {shown}. "
                "--on names the data set's column to match, and --key a table's. To remove the "
                "others, add --allow-unmatched."
            )
        if unsearched:
            yield (
                f"{counted(unsearched, 'sample')} can't be searched by {on}, which only `build` "
                "records. Remove by key, or add --allow-unmatched to pass them over."
            )

    def _excesses(self, table: Table, matches: Matches, copies: np.ndarray) -> Iterator[str]:
        """Why the takedown might hit a sample that was not meant."""
        is_pending = ~is_taken_down(table.status(self.storage, matches.place))
        pending = set(matches.name[is_pending].tolist())
        ambiguous = [(name, own) for name, own in matches.ambiguous() if name in pending]
        if ambiguous:
            name, places = ambiguous[0]
            verb = "is"
            if len(ambiguous) > 1:
                verb = f"and {len(ambiguous) - 1:,} more names are"
            yield (
                f"{self.listing.names[name].text!r} {verb} ambiguous: it matches several different "
                f"samples ({self._shown(table, places)}). Give whole paths, hashes, or a table "
                "with the columns key and shard. To remove them all, add --all-matches."
            )
        elif len(copies):
            yield (
                f"The same pictures are in {counted(len(copies), 'more sample')} "
                f"({self._shown(table, copies)}), under a different name or in another field. Add "
                "--all-matches to remove those too, or remove by key."
            )

    def _shown(self, table: Table, places: np.ndarray) -> str:
        keys = table.keys(self.storage, places[:_EXAMPLES])
        more = ["..."] if len(places) > _EXAMPLES else []
        return ", ".join([key or "one that is purged" for key in keys] + more)


def _scan_pictures(
    storage: Storage, table: Table, matches: Matches, on: Sequence[str]
) -> tuple[np.ndarray, int]:
    """The other samples that hold a matched picture, and how many have no path or hash at all."""
    if not any(map(names_a_picture, on)):
        return np.zeros(0, np.int64), 0
    pictures = set(matches.picture[matches.picture != 0].tolist())
    copies, unsearched = [], 0
    for places in table.grouped_places():
        status = table.status(storage, places)
        columns = table.read_columns(storage, places, filter(names_a_picture, table.columns))
        is_described = np.any([np.asarray(one.is_valid()) for one in columns.values()], axis=0)
        unsearched += int(((status == LIVE) & ~is_described).sum())
        may_be_copy = ~is_taken_down(status) & ~np.isin(places, matches.place)
        for name in filter(lambda name: name.endswith("_hash"), columns):
            digests = columns[name].filter(may_be_copy).to_pylist()
            for place, digest in zip(places[may_be_copy].tolist(), digests, strict=True):
                if digest and picture_of(name, {name: digest}) in pictures:
                    copies.append(place)
    return np.unique(np.array(copies, np.int64)), unsearched
