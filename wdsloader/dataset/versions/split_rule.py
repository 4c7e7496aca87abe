"""A set's rule for holding samples out, which also applies to those that come later.

Samples form groups, by their source picture or by a column, and a group lies on one side.
"""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from wdsloader.dataset.format.column_types import is_text_type
from wdsloader.dataset.format.columns import PURGED, REVISION
from wdsloader.dataset.format.hashes import name_hashes
from wdsloader.dataset.format.manifest import Manifest
from wdsloader.dataset.select.fields import is_present
from wdsloader.dataset.select.held_out import SPLIT, are_held_out
from wdsloader.dataset.stored_members import first_member
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.draft import Draft
from wdsloader.errors import DataError
from wdsloader.fields.field import Field
from wdsloader.storage import Storage

TRAIN, VAL = "train", "val"
SOURCE = "src"
_GROUP = "wds:split_group"  # the hash of what a row is grouped by; null until the rule has seen it
_BY_RULE = "wds:split_val"  # whether it was the rule that held the row out
_READ_TOGETHER = 32  # source pictures


class SplitRule(NamedTuple):
    """Rows are grouped by the column `group`, and where that is blank by the member `source`."""

    fraction: float
    group: str | None = None
    source: str = SOURCE


def with_rule_applied(storage: Storage, folder: str, base: Manifest, new: Manifest) -> Manifest:
    """`new` is about to follow `base`. The samples that it adds get their side at once."""
    if base.purges != new.purges:
        return new
    if not base.split:
        return _with_sources_held_out(storage, folder, base, new)
    if len(new.shards) == len(base.shards) and _split_files(new) == _split_files(base):
        return new
    draft = Draft(storage, folder, new)
    before = Table.of(storage, folder, base)
    revisions = draft.base.hashes(storage, draft.base.places(), REVISION)
    earlier = before.hashes(storage, before.places(), REVISION)
    is_mended = (revisions != 0) & ~np.isin(revisions, earlier[earlier != 0])
    apply_rule(storage, draft, SplitRule(**new.split), regroup=False, is_mended=is_mended)
    return draft.finish() or new


def _with_sources_held_out(
    storage: Storage, folder: str, base: Manifest, new: Manifest
) -> Manifest:
    """A set may have sides but no rule. An unmarked new edit then follows a held-out source."""
    if len(new.shards) <= len(base.shards) or not {SPLIT, "source_hash"} <= set(base.columns):
        return new
    draft = Draft(storage, folder, new)
    table = draft.base
    added = table.places(range(len(base.shards), len(new.shards)))
    added = added[np.asarray(table.stored_column(storage, added, SPLIT).is_null())]
    if not len(added):
        return new
    splits = table.stored_column(storage, table.places(), SPLIT)
    held = np.flatnonzero(are_held_out(splits))
    sources = name_hashes(table.stored_column(storage, held, "source_hash")).tolist()
    sides = dict(zip(sources, splits.take(held).to_pylist(), strict=True))
    own = name_hashes(table.stored_column(storage, added, "source_hash")).tolist()
    following = [n for n, source in enumerate(own) if source and source in sides]
    if not following:
        return new
    draft.set_columns(added[following], {SPLIT: pa.array([sides[own[n]] for n in following])})
    return draft.finish() or new


def _split_files(manifest: Manifest) -> list[object]:
    return [segment.columns.get(SPLIT) for segment in manifest.segments]


def apply_rule(
    storage: Storage,
    draft: Draft,
    rule: SplitRule,
    *,
    regroup: bool,
    is_mended: np.ndarray | np.bool_ = np.False_,
) -> tuple[np.ndarray, np.ndarray]:
    """Write the column `split`, and give every row's value and whether it is held out.

    Without `regroup`, only the rows that the rule has not seen yet are looked at to find groups.
    A row that `is_mended` may have another source now. It takes its side into that group.
    A row that someone else held out stays as it is, and keeps its whole group out of training.
    """
    table = draft.base
    earlier = None
    if table.manifest.split:
        earlier = SplitRule(**table.manifest.split)
    places = table.places()
    splits = _splits(storage, table)
    sides = splits.to_numpy(zero_copy_only=False)
    was_out = are_held_out(splits)
    was_drawn = table.stored_numbers(storage, places, _BY_RULE, np.False_)
    by_rule = was_drawn & (sides == VAL)
    is_fixed = was_out & ~by_rule

    stored = table.hashes(storage, places, _GROUP)
    is_there = table.status(storage, places) != PURGED
    hashes = stored.copy()
    unknown = places[is_there & ((stored == 0) | is_mended | regroup)]
    hashes[unknown] = _group_hashes(storage, table, unknown, rule)
    is_seen = is_there & (stored != 0) & ((hashes == stored) | is_mended)
    groups = hashes if rule.group else _with_near_copies(storage, table, hashes)

    is_out = _is_drawn(hashes, groups, rule.fraction)
    stays_out = is_fixed
    if earlier and rule.fraction >= earlier.fraction:
        stays_out = is_fixed | (was_drawn & is_seen)
    # What was trained on is no use for validation.
    if earlier and rule.fraction == earlier.fraction:
        is_out &= ~np.isin(groups, groups[is_seen & ~was_out & ~was_drawn])
    is_out = is_there & (is_out | np.isin(groups, groups[stays_out]))

    wanted = sides.copy()
    wanted[is_out & ~is_fixed] = VAL
    wanted[~is_out & (by_rule | ~np.asarray(splits.is_valid()) | (sides == ""))] = TRAIN
    changed = places[is_there & ((hashes != stored) | (wanted != sides))]
    columns = {
        SPLIT: pa.array(wanted[changed], pa.string()),
        _GROUP: pa.array(hashes[changed]),
        _BY_RULE: pa.array((is_out & ~is_fixed)[changed]),
    }
    if len(changed):
        draft.set_columns(changed, columns)
    draft.manifest.split = rule._asdict()
    return wanted, is_out


def _splits(storage: Storage, table: Table) -> pa.ChunkedArray:
    splits = table.stored_column(storage, table.places(), SPLIT)
    if not is_text_type(splits.type) and splits.null_count < len(splits):
        raise DataError(
            f"the column {SPLIT!r} holds values of {splits.type}, so nothing tells which samples "
            "are for testing. With `wdsloader annotate`, set it to train, val or test."
        )
    return splits.cast(pa.string())


def _group_hashes(
    storage: Storage, table: Table, places: np.ndarray, rule: SplitRule
) -> np.ndarray:
    """Of the first that each row has: the rule's column, a source picture, a key."""
    hashes = np.zeros(len(places), np.uint64)

    def fill(positions: np.ndarray, values: list[Any]) -> None:
        hashes[positions] = np.array([_hash(value) for value in values], np.uint64)

    def fill_from(column: str) -> None:
        lacking = np.flatnonzero(hashes == 0)
        fill(lacking, table.stored_column(storage, places[lacking], column).to_pylist())

    if rule.group:
        fill_from(rule.group)
    if rule.source == SOURCE:
        fill_from("source_hash")
    lacking = np.flatnonzero(hashes == 0)
    fill(
        lacking, _source_digests(storage, table, places[lacking], Field(rule.source, kind="bytes"))
    )
    fill_from("key")
    return hashes


def _hash(value: Any) -> int:
    """0 for a blank. It must never change, or validation samples would move into training."""
    if value is None or value == "" or value != value:
        return 0
    if isinstance(value, float) and value.is_integer():  # An append may widen the column's type.
        value = int(value)
    return int.from_bytes(hashlib.sha256(str(value).encode()).digest()[:8], "big")


def _source_digests(
    storage: Storage, table: Table, places: np.ndarray, source: Field
) -> list[str | None]:
    """What `build` would have kept as `source_hash`, for tars that were only indexed."""
    digests: list[str | None] = [None] * len(places)
    if not is_present(source, table.layouts):
        return digests
    for positions, tar, index, rows in table.indexed(storage, places):
        wanted = []
        for position, row in zip(positions.tolist(), rows.tolist(), strict=True):
            if member := first_member(index, row, source):
                wanted.append((position, tar.range_of(member)))
        for start in range(0, len(wanted), _READ_TOGETHER):
            some, spans = zip(*wanted[start : start + _READ_TOGETHER], strict=True)
            for position, read in zip(some, storage.fetch(spans), strict=True):
                digests[position] = hashlib.sha256(read.result()).hexdigest()
    return digests


def _with_near_copies(storage: Storage, table: Table, hashes: np.ndarray) -> np.ndarray:
    """A label for each row's group, in which `audit` has joined the copies of a source."""
    if not table.has_column("source_group"):
        return hashes
    column = table.stored_column(storage, table.places(), "source_group")
    audited = name_hashes(column.cast(pa.string()))
    sources, which = np.unique(hashes, return_inverse=True)
    sources[which[audited != 0]] = audited[audited != 0]  # Later rows of that source join too.
    return np.where(audited != 0, audited, sources[which])


def _is_drawn(hashes: np.ndarray, groups: np.ndarray, fraction: float) -> np.ndarray:
    """A hash's high 48 bits are its draw. Its low bits choose which hash speaks for a group."""
    order = np.lexsort((hashes, hashes & np.uint64(0xFFFF), groups))
    labels, firsts = np.unique(groups[order], return_index=True)
    draws = (hashes[order[firsts]] >> np.uint64(16)) / 2**48
    return np.isin(groups, labels[draws < fraction])
