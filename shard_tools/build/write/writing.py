"""Writes a surveyed input to its folder: as a new set, or as a new version of the set there.

The shards of a change get a name of their own, such as `wds_data-1f0c92ab_0000.tar`, from what is
in them. So no file of an older version is touched, runs side by side never collide, and a run that
was killed finds its shards again.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from shard_tools.build.check.survey import Survey
from shard_tools.build.write.changes import SetChanges, notes_on_repeats, plan_changes
from shard_tools.build.write.column_changes import input_columns
from shard_tools.build.write.copying import ShardCut, checksum, finished_index, write_shard
from shard_tools.build.write.cuts import cut_bounds, shuffled
from shard_tools.build.write.out_folder import BUILD_VERSION, BuildRecord, OutFolder
from shard_tools.build.write.tab_manifest import write_tab_manifest
from shard_tools.cli.console import track
from shard_tools.tables.column_kinds import ColumnType
from shard_tools.workers.engine import Engine, Part
from wdsloader import DataError
from wdsloader.dataset.computed.provenance import PRECOMPUTED
from wdsloader.dataset.format.columns import PURGED
from wdsloader.dataset.format.find_index import index_url, stored_indexes
from wdsloader.dataset.format.manifest import Manifest
from wdsloader.dataset.format.own_folder import OWN_FOLDER
from wdsloader.dataset.identity.fingerprints import as_columns, keep_fingerprints
from wdsloader.dataset.identity.matcher import NEW
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.claims import claim
from wdsloader.dataset.versions.commit import commit
from wdsloader.dataset.versions.draft import Draft
from wdsloader.dataset.versions.history import read_newest
from wdsloader.storage import file_name

_ATTEMPTS = 50


class _PlanIsOld(Exception):
    """Another tool has changed the set since the changes were worked out."""


@dataclass
class Written:
    """`shards` counts those that the input needed, and `written` those that this run made."""

    columns: dict[str, ColumnType]
    shards: int = 0
    written: int = 0
    added: int = 0
    changed: int = 0
    dropped: int = 0
    notes: list[str] = field(default_factory=list)
    manifest: Manifest | None = None  # None for a part


@dataclass
class SetWriter:
    """One run's way from a survey to a version. With a `part`, it writes only its own shards."""

    output: OutFolder
    survey: Survey
    options: dict[str, Any]
    pool: Engine
    part: Part | None = None
    merge: bool = False

    def __post_init__(self) -> None:
        self._record = BuildRecord(BUILD_VERSION, self.options, self.survey.digest())

    def write(self, *, append: bool, overwrite: bool) -> Written:
        output = self.output
        base = read_newest(output.storage, output.folder)
        if base is None:
            done = self._first_version(overwrite)
        elif PRECOMPUTED in base.info:
            raise DataError(
                f"{output.label}: holds the results of `precompute`, which follow the set that "
                "they were computed from. Change that one, or choose another folder."
            )
        elif append or overwrite:
            done = self._next_version(is_whole=overwrite)
        else:
            done = self._same_again(base)
        if self.part is None and (newest := read_newest(output.storage, output.folder)):
            done.manifest = write_tab_manifest(output.storage, output.folder, newest)
        return done

    def _first_version(self, overwrite: bool) -> Written:
        output, record, entries = self.output, self._record, self.survey.entries
        started = output.read_record()
        if overwrite and started and started.difference(record.options, record.content):
            output.discard_unfinished(started)
        if output.check_ours(record.options, record.content) is None:
            output.write_record(record)
        done = Written(input_columns(self.survey), added=len(entries))
        done.notes += notes_on_repeats(int(entries["repeat"].sum()))
        cuts = self._cuts(self.options["name"], entries)
        self._write_shards(cuts, done)

        def change(draft: Draft) -> None:
            if not draft.records:
                self._add_shards(draft, cuts)
                draft.manifest.info["rows"] = self.survey.rows

        if self.part is None:
            commit(output.storage, output.folder, "build", change)
        return done

    def _same_again(self, base: Manifest) -> Written:
        """With neither --append nor --overwrite, the set must have been built from this input."""
        output, record = self.output, self._record
        done, built = Written(input_columns(self.survey)), output.check_ours(record.options)
        if built and built.content == record.content:
            if not built.is_updated and not any(
                shard.purged or shard.retired for shard in base.shards
            ):
                self._write_shards(self._cuts(self.options["name"], self.survey.entries), done)
            return done
        changes = self._plan(base, is_whole=True)
        is_same_form = built is not None and built.version == record.version
        if changes.added or changes.changed or (len(changes.dropped) and is_same_form):
            output.check_ours(record.options, record.content)
        return done

    def _plan(self, base: Manifest, *, is_whole: bool) -> SetChanges:
        storage = self.output.storage
        table = Table.of(storage, self.output.folder, base)
        for_varedit = bool(self.options.get("varedit"))  # Its own loader knows no versions.
        return plan_changes(
            storage, table, self.survey, is_whole=is_whole, rewrites_all=for_varedit
        )

    def _next_version(self, *, is_whole: bool) -> Written:
        output, storage = self.output, self.output.storage
        note = "build --overwrite" if is_whole else "build --append"
        written: set[str] = set()
        for _ in range(_ATTEMPTS):
            base = read_newest(storage, output.folder) or Manifest()
            changes = self._plan(base, is_whole=is_whole)
            counts = changes.added, changes.changed, len(changes.dropped)
            done = Written(changes.columns, 0, 0, *counts, changes.notes)
            cuts = self._cuts_of_changes(changes, base)
            self._delete_unlisted(written.difference(cut.url for cut in cuts), base)
            if not (any(counts) or len(changes.renamed[0])):
                if not is_whole:
                    done.notes.insert(0, "the set has all of these samples, so nothing was added")
                return done
            storage.check_changeable(output.file(OWN_FOLDER))
            for cut in cuts:  # Readers leave a claimed tar alone until a version lists it.
                claim(storage, output.folder, file_name(cut.url), str(base.purges))
            written = {cut.url for cut in cuts}
            self._write_shards(cuts, done)
            if self.part is not None:
                return done
            try:
                commit(storage, output.folder, note, partial(self._apply, base, changes, cuts))
            except _PlanIsOld:
                continue
            if is_whole:
                self._replace_record()
            return done
        raise DataError(f"{output.label}: other tools keep changing it, so nothing was changed")

    def _cuts_of_changes(self, changes: SetChanges, base: Manifest) -> list[ShardCut]:
        cutting = [self.options[name] for name in ("seed", "shard_size", "shard_samples")]
        # A change that is made, undone and made again must not find its old tars.
        facts = changes.digest(), cutting, base.lineage, len(base.shards), base.purges
        series = f"{self.options['name']}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:8]}"
        return self._cuts(series, changes.entries, changes)

    def _cuts(
        self, series: str, entries: np.ndarray, changes: SetChanges | None = None
    ) -> list[ShardCut]:
        seed = self.options["seed"]
        order = np.arange(len(entries)) if seed is None else shuffled(len(entries), seed)
        limits = self.options["shard_size"], self.options["shard_samples"]
        bounds = cut_bounds(entries["size"][order], *limits)
        cuts = []
        for number in range(len(bounds) - 1):
            chosen = order[bounds[number] : bounds[number + 1]]
            own = entries[chosen]
            spools = {piece: self.survey.spools[piece] for piece in set(own["piece"].tolist())}
            cut = ShardCut(self.output.shard(series, number), own, spools)
            if changes:
                keys = [changes.keys[position] for position in chosen.tolist()]
                cut = cut._replace(keys=keys, places=changes.places[chosen])
            cuts.append(cut)
        return cuts

    def _write_shards(self, cuts: Sequence[ShardCut], done: Written) -> None:
        output = self.output
        own = [cuts[number] for number in (self.part or Part()).share(len(cuts))]
        lacking = [cut for cut in own if finished_index(output, cut.url) is None]
        if self.merge and lacking:
            raise DataError(
                f"{output.label}: {len(lacking):,} of {len(cuts):,} shards are not written, such "
                f"as {file_name(lacking[0].url)}. Has every --part finished?"
            )
        finished = self.pool.map(partial(write_shard, output, done.columns), lacking)
        for _ in track(finished, "Writing", len(lacking)):
            pass
        done.shards, done.written = len(cuts), len(lacking)

    def _apply(
        self, base: Manifest, changes: SetChanges, cuts: Sequence[ShardCut], draft: Draft
    ) -> None:
        if draft.base.manifest.number != base.number:
            raise _PlanIsOld
        storage, table = self.output.storage, draft.base
        if any(shard.purged for shard in base.shards):
            # Old versions may hold the last trace of a purged sample, until they are cleaned up.
            places = table.places()
            keep_fingerprints(storage, draft, places[table.status(storage, places) == PURGED])
        self._add_shards(draft, cuts)
        draft.drop(changes.dropped)
        places, entries = changes.renamed
        draft.set_columns(places, as_columns(entries))
        for places, values in changes.column_changes:
            draft.set_columns(places, values)
        if changes.added:
            draft.manifest.info["rows"] = changes.next_number

    def _add_shards(self, draft: Draft, cuts: Sequence[ShardCut]) -> None:
        indexes = stored_indexes(self.output.storage, [cut.url for cut in cuts])
        is_numbered = not self.survey.entries["key"].any()
        for cut, index in zip(cuts, indexes, strict=True):
            add = partial(draft.add, file_name(cut.url), numbered=is_numbered)
            sha256 = checksum(self.output, cut.url)
            if cut.places is None or (cut.places == NEW).all():
                add(index, sha256)
                continue
            # A sample that is replaced keeps its columns, but for those that the input changed.
            bare = index.without_columns().with_columns(as_columns(cut.entries))
            places, new = add(bare, sha256, places=cut.places), np.flatnonzero(cut.places == NEW)
            draft.set_columns(places[new], {n: index.table[n].take(new) for n in index.columns})

    def _delete_unlisted(self, urls: Iterable[str], base: Manifest) -> None:
        listed = {shard.path for shard in base.shards}
        for url in urls:
            if file_name(url) not in listed:
                self.output.storage.delete_file(url)
                self.output.storage.delete_file(index_url(url))

    def _replace_record(self) -> None:
        earlier = self.output.read_record()
        self.output.write_record(self._record._replace(is_updated=True))
        if earlier and (name := earlier.options["name"]) != self.options["name"]:
            self.output.storage.delete_file(self.output.file(f"{name}.txt"))
