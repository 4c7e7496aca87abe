"""Matches the samples of joined sets by key, where their keys can be trusted to mean the same."""

import re
from collections.abc import Sequence

import numpy as np

from wdsloader.basics.ragged import ranges
from wdsloader.dataset.format.columns import KEY_HASH, LIVE, is_taken_down
from wdsloader.dataset.resolve.named_tars import refuse_copies
from wdsloader.dataset.resolve.resolver import Resolver
from wdsloader.dataset.shards import Shards
from wdsloader.dataset.table import ABSENT, TAKEN_DOWN, Join, Table
from wdsloader.errors import DataError
from wdsloader.legacy.digests import release_lineage
from wdsloader.storage import Storage

_ROW_NUMBER = re.compile(r"\d{9}", re.ASCII)  # the key that `build` makes up
_COMPARED_RUNS, _COMPARED_ROWS = 32, 8192  # A smaller set is compared whole.


class JoinedSets:
    """The data of one `Shards` and the sets that it joins: found, and ready to be opened.

    `wanted` is the newest version of each, or for the first the one that `Shards` names.
    """

    def __init__(self, storage: Storage, shards: Shards, *, in_named_order: bool = False) -> None:
        first = Resolver(storage, shards.data, shards.index, in_named_order=in_named_order)
        joined = [Resolver(storage, one, in_named_order=in_named_order) for one in shards.joined]
        self._resolvers, self.located = [first, *joined], first.located
        of_joined = tuple(number for one in joined for number in one.newest)
        self.newest = self.wanted = first.newest + of_joined
        if shards.version is not None:
            self.wanted = (shards.version,) * len(first.folders) + of_joined

    def refuse_copies(self, table: Table) -> None:
        """Among the first set's tars. Copies in a joined set are refused for their keys."""
        refuse_copies(self.located.label, self._resolvers[0].found_loose(table))

    def open(self, storage: Storage, version: Sequence[int], *, checks: bool = True) -> Table:
        """A `version` that is too short goes on with 1.

        With `checks`, a joined set is refused if its keys may name other samples.
        """
        numbers = iter(version)
        base, *others = (
            one.table(storage, [next(numbers, 1) for _ in one.folders]) for one in self._resolvers
        )
        label, joins = self.located.label, []
        for resolver, other in zip(self._resolvers[1:], others, strict=True):
            name = resolver.located.label
            is_trusted = not checks or _share_an_origin(storage, base, label, other, name)
            joins.append(_match(storage, base, label, other, name))
            if not is_trusted:
                _check_same_samples(storage, base, label, joins[-1])
        if joins:
            base.join(storage, joins)
        return base


def _share_an_origin(storage: Storage, base: Table, label: str, other: Table, name: str) -> bool:
    """Whether one was computed from the other, or both from a third. Then they share their keys."""
    root = base.manifest.source or base.lineage
    if root in (other.manifest.source, other.lineage) or other.manifest.source == base.lineage:
        return True
    if not other.manifest.source:
        return False
    if other.manifest.source == release_lineage(storage, base):
        return True
    raise DataError(
        f"{name}: it was computed from other data than {label}, or from another build of it, so "
        "its keys name other samples. Run `precompute` on this data."
    )


def _match(storage: Storage, base: Table, label: str, other: Table, name: str) -> Join:
    finder, status = other.key_finder(storage)
    if (repeated := finder.repeated()) is not None:
        raise _repeated_key(storage, other, name, repeated)
    dtype = np.int32 if other.rows < 2**31 else np.int64
    joined = np.empty(base.rows, dtype)
    is_matched, matches = np.zeros(other.rows, bool), 0
    other_has_gaps = other.live < other.rows
    for group in base.groups():
        places = base.places(group)
        found = finder.find(base.hashes(storage, places, KEY_HASH))
        if other_has_gaps:
            gone = np.flatnonzero((found >= 0) & (status[found] != LIVE))
            found[gone] = np.where(is_taken_down(status[found[gone]]), TAKEN_DOWN, ABSENT)
        joined[base.starts[group[0]] :][: len(places)] = found
        partners = found[(found >= 0) & (base.stored_status(storage, places) == LIVE)]
        is_matched[partners] = True
        matches += len(partners)
    if matches > np.count_nonzero(is_matched):
        raise _repeated_key(storage, base, label, base.key_finder(storage)[0].repeated() or 0)
    if base.live and (joined == ABSENT).all():
        raise DataError(f"{label}: none of its keys is in the joined set {name}")
    return Join(name, other, joined)


def _repeated_key(storage: Storage, table: Table, label: str, place: int) -> DataError:
    (key,) = table.keys(storage, np.array([place]))
    return DataError(
        f"{label}: several samples have the key {key!r}, so it can't be joined. "
        "`wdsloader build` repacks a set with unique keys."
    )


def _check_same_samples(storage: Storage, base: Table, label: str, join: Join) -> None:
    """Sets that were made apart. Keys that a user chose are trusted, but row numbers are not."""
    other, places = join.table, _compared_places(base)
    places = places[join.places[places] >= 0]
    is_made_up = any(shard.record.numbered for shard in other.shards)
    keys = base.stored_column(storage, places, "key")
    if not (is_made_up or all(map(_ROW_NUMBER.fullmatch, keys.drop_null().to_pylist()))):
        return
    advice = (
        "Export the first set, and build the joined one from a table that has its `key` column."
    )
    is_shown = False
    for name in [n for n in base.columns if n.endswith("_hash") and other.has_column(n)]:
        ours = base.stored_column(storage, places, name).to_pylist()
        theirs = other.stored_column(
            storage, join.places[places].astype(np.int64), name
        ).to_pylist()
        compared = [n for n, pair in enumerate(zip(ours, theirs, strict=True)) if all(pair)]
        differing = [n for n in compared if ours[n] != theirs[n]]
        # Copied keys may come with new pictures, but not with those of other samples.
        if differing and (is_made_up or set(ours).intersection(theirs[n] for n in differing)):
            raise DataError(
                f"{join.label}: it can't be joined to {label}, since their keys are row numbers "
                f"that name other samples: the {name} of {keys[differing[0]]} differs. {advice}"
            )
        is_shown = is_shown or bool(compared)
    if is_made_up and not is_shown:
        raise DataError(
            f"{join.label}: it can't be joined to {label}, since its keys are the row numbers of "
            f"its own input, and nothing shows that they name the same samples. {advice}"
        )


def _compared_places(table: Table) -> np.ndarray:
    if table.rows <= _COMPARED_RUNS * _COMPARED_ROWS:
        return table.places()
    length = _COMPARED_ROWS // _COMPARED_RUNS
    starts = np.linspace(0, table.rows - length, _COMPARED_RUNS).astype(np.int64)
    return ranges(starts, np.full(_COMPARED_RUNS, length))
