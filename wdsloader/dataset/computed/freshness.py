"""Refuses to train on computed results whose inputs have changed since."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from wdsloader.basics.checks import Problems
from wdsloader.dataset.computed.provenance import Provenance, describe_files, describe_tables
from wdsloader.dataset.computed.stamps import (
    Comparison,
    Inputs,
    compare,
    differing,
    find_samples,
    read_stamps,
)
from wdsloader.dataset.format.columns import KEY_HASH, LIVE, REVISION, STATUS
from wdsloader.dataset.join import JoinedSets
from wdsloader.dataset.resolve.paths import locate_each, together
from wdsloader.dataset.select.prompts import has_txt, takes_mended_prompts, with_mended_prompts
from wdsloader.dataset.select.where import parse_where
from wdsloader.dataset.shards import Shards
from wdsloader.dataset.snapshot import Snapshot
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.history import read_newest
from wdsloader.errors import DataError
from wdsloader.fields.field import Field
from wdsloader.legacy.computed import adopt_stamps
from wdsloader.storage import Storage, redact


class Copies(NamedTuple):
    """What a reader takes from a computed set that is only a copy of its origin's."""

    columns: Collection[str]
    prompt: bool  # the member `txt`
    samples: bool  # which of them there are


def columns_in_use(shards: Shards, fields: Mapping[str, Field], *, training: bool) -> set[str]:
    """With those that a reader would heed if its data had them."""
    columns = _columns_of(fields)
    columns |= {one.column.removeprefix("column:") for one in parse_where(shards.where)}
    if training:
        columns.add("split")
    return columns


def _columns_of(fields: Mapping[str, Field]) -> set[str]:
    columns = {name for field in fields.values() for name in field.columns}
    if takes_mended_prompts(fields):
        columns.add("prompt")
    return columns


def check_fresh(
    storage: Storage, table: Table, columns: Collection[str], reads_prompt: bool, is_pinned: bool
) -> None:
    """`columns` are those that the reader uses. A set that `is_pinned` is read as it once was."""
    problems = Problems()
    with_prompt = [one for one in table.sets if has_txt(one.own_layouts)]
    origins: dict[str, Table] = {}  # by lineage. Joined sets must fit one copy of their origin.
    for own in table.sets:
        used = set(columns)
        if own is not table:
            used.difference_update(_own_columns(table))
        shows_prompt = reads_prompt and any(own is one for one in with_prompt[-1:])
        for snapshot in own.snapshots:
            if provenance := Provenance.of(snapshot.manifest, redact(snapshot.folder)):
                origin = _joined_origin(table, provenance)
                copies = Copies(used, shows_prompt, samples=origin is None)
                if origin is None and not (is_pinned and own is table):
                    origin = _origin_on_storage(storage, snapshot, provenance)
                    if origin is not None and not (provenance.pinned or provenance.join):
                        origin = origins.setdefault(provenance.lineage, origin)
                with problems.noting():
                    if origin is not None:
                        _check_set(storage, snapshot, provenance, origin, copies)
    problems.refuse()


def _own_columns(table: Table) -> set[str]:
    return {name for snapshot in table.snapshots for name in snapshot.manifest.columns}


def _joined_origin(table: Table, provenance: Provenance) -> Table | None:
    """The origin, if the results are read beside it. They must then fit that very version."""
    for own in table.sets:
        if own.lineage == provenance.lineage and not provenance.join:
            return Table(own.shards)
    return None


def _origin_on_storage(
    storage: Storage, snapshot: Snapshot, provenance: Provenance
) -> Table | None:
    """None if it has not changed, or is not to be had: training doesn't need it."""
    if (shards := provenance.origin(snapshot.folder)) is None:
        return None
    if provenance.versioned:
        newest = read_newest(storage, str(shards.index or shards.data))
        if newest is None:
            return None
        if newest.lineage != provenance.lineage:
            raise DataError(
                f"{redact(snapshot.folder)}: it was computed from another build of "
                f"{redact(str(shards.data))}. Run `precompute` again, into a new folder. "
                "`build --overwrite` changes a set in a way that keeps its results."
            )
        return open_origin(storage, shards)
    try:
        if provenance.files == describe_files(storage, loose_tars(storage, shards)):
            return None
    except DataError:  # The tars have been deleted.
        return None
    return open_origin(storage, shards)


def loose_tars(storage: Storage, shards: Shards) -> list[str]:
    return list(together(locate_each(storage, shards.data)).shards)


def open_origin(storage: Storage, shards: Shards) -> Table:
    sets = JoinedSets(storage, shards)
    return sets.open(storage, sets.wanted, checks=False)


def _check_set(
    storage: Storage, snapshot: Snapshot, provenance: Provenance, origin: Table, copies: Copies
) -> None:
    if any(Provenance.of(one.manifest, "") for one in origin.sets):
        check_fresh(storage, origin, _read_columns(provenance), False, provenance.pinned)
    watched = {REVISION, *_read_columns(provenance), *copies.columns}
    if _has_same_tables(provenance, origin, {STATUS, *watched}):
        return
    results = Table.of(storage, snapshot.folder, snapshot.manifest)
    if _has_same_tables(provenance, origin, watched) and not _outlives(storage, results, origin):
        return  # Samples were taken down, and their results with them.
    fields = with_mended_prompts(storage, origin, provenance.input_fields())
    inputs = Inputs(storage, origin, fields, provenance.read_columns)
    _, status, found = compare_results(results, provenance, inputs)
    is_live = status == LIVE
    counts = {
        "changed": found.is_stale,
        "got another prompt": found.has_old_prompt & copies.prompt,
        "left the set": ~(found.is_current | found.is_stale) & copies.samples,
    }
    kept = np.flatnonzero(is_live & found.is_current)
    for name in sorted(set(copies.columns).intersection(origin.columns)):
        differs = counts[f"got another {name!r}"] = np.zeros(len(status), bool)
        differs[kept] = differing(results, kept, inputs, found.places[kept], name)
    totals = {what: int((own & is_live).sum()) for what, own in counts.items()}
    changes = [f"{total:,} {what}" for what, total in totals.items() if total]
    if changes:
        raise DataError(
            f"{redact(snapshot.folder)}: of the samples that it was computed from, "
            f"{' and '.join(changes)}. Run `precompute` again, which encodes only what has changed."
        )


def _read_columns(provenance: Provenance) -> set[str]:
    """Those that the encoder's inputs came from."""
    return {*provenance.read_columns, *_columns_of(provenance.input_fields())}


def _outlives(storage: Storage, results: Table, origin: Table) -> bool:
    """Whether a result has the key of a sample that is gone. Takes little memory."""
    gone = [np.zeros(0, np.uint64)]
    for places in origin.grouped_places():
        places = places[origin.status(storage, places) != LIVE]
        if len(places):
            gone.append(origin.hashes(storage, places, KEY_HASH))
    keys = np.concatenate(gone)
    return any(
        np.isin(results.hashes(storage, places, KEY_HASH), keys).any()
        for places in results.live_places(storage)
    )


def _has_same_tables(provenance: Provenance, origin: Table, names: Collection[str]) -> bool:
    """Whether these columns still lie in the same files. None of them is read."""
    if len(provenance.tables) != len(origin.sets):
        return False
    for then, own in zip(provenance.tables, origin.sets, strict=True):
        now = describe_tables(own.manifest, then)
        if now["identity"] != then["identity"]:
            return False
        if any(now["columns"].get(name) != then["columns"].get(name) for name in names):
            return False
    return True


def compare_results(
    results: Table, provenance: Provenance | None, inputs: Inputs
) -> tuple[np.ndarray, np.ndarray, Comparison]:
    """The stamp and status of every row of a computed set, and how it compares with the origin."""
    storage, places = inputs.storage, results.places()
    stamps = read_stamps(storage, results, places)
    status = results.status(storage, places)
    keys = results.hashes(storage, places, KEY_HASH)
    found = find_samples(inputs, stamps, keys, status == LIVE)
    if provenance and not provenance.is_stamped:
        adopt_stamps(results, provenance, inputs, found, stamps)
    return stamps, status, compare(inputs, stamps, found)
