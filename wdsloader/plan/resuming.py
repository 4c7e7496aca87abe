"""Matching a saved state to today's data sets and options."""

import hashlib
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from wdsloader.plan.inputs import PlanOptions, PlanSet
from wdsloader.plan.position import SavedSet
from wdsloader.plan.progress import Progress
from wdsloader.plan.state import Saved

_MOST_CHANGES_NAMED = 12


class RunSetup:
    """What a state records of a loader's data sets and options, and how another state's differ."""

    def __init__(self, sets: Sequence[PlanSet], options: PlanOptions) -> None:
        self._sets, self._options = sets, options

    def stages_begun(self, step: int, micro: int) -> int:
        """A stage begins with the first batch of its step, so until then it may still change."""
        return bisect_left(self._options.stage_steps, _first_unbegun(step, micro))

    def stages_checksum(self, count: int) -> int:
        # Data sets may be renamed, so weights are compared by their places.
        begun = [
            (stage.step, stage.words, *(stage.weights.get(data.name) for data in self._sets))
            for stage in self._options.stages[:count]
        ]
        return zlib.crc32(ascii(begun).encode()) if begun else 0

    @cached_property
    def _identities(self) -> list[tuple[str, str]]:
        return [
            (data.identity(len(data.rows)), _digest(data.selected, int(data.rows.sum())))
            for data in self._sets
        ]

    def saved_sets(self, progress: Sequence[Progress], stages: int) -> list[SavedSet]:
        saved = []
        for data, own, weight, (identity, selection) in zip(
            self._sets, progress, self._weights(stages), self._identities, strict=True
        ):
            words = {**data.words, "weight": weight}
            filter = data.filter if own.done else ""
            saved.append(
                SavedSet(data.name, len(data.rows), identity, words, filter, selection, own)
            )
        return saved

    def _weights(self, stages: int) -> list[str]:
        changed = self._options.weights_in_stage(stages)
        return shown_shares([changed.get(data.name, data.weight) for data in self._sets])

    def match(self, saved: Sequence[SavedSet]) -> list[int | None]:
        """For each data set, the number of its entry in `saved`, if it has one.

        A data set is known by its shards. A list may hold the same shards several times, and then
        their options and names tell them apart.
        """

        def same_options(data: PlanSet, entry: SavedSet) -> bool:
            return {**data.words, "weight": entry.words["weight"]} == entry.words

        likenesses: list[Callable[[PlanSet, SavedSet], bool]] = [
            lambda data, entry: data.name == entry.name and same_options(data, entry),
            same_options,
            lambda data, entry: data.words.get("where") == entry.words.get("where"),
            lambda data, entry: data.name == entry.name,
            lambda data, entry: True,
        ]
        found: list[int | None] = [None] * len(self._sets)
        free = dict(enumerate(saved))
        for is_like in likenesses:
            for number, data in enumerate(self._sets):
                if found[number] is not None:
                    continue
                for at, entry in free.items():
                    if is_like(data, entry) and _has_shards_of(data, entry):
                        found[number] = at
                        del free[at]
                        break
        return found

    def progress_now(self, number: int, entry: SavedSet) -> Progress:
        """The entry's progress, in terms of the rows that the data set selects now."""
        data, progress = self._sets[number], entry.progress
        if _selects_other_rows(data, entry):
            rows = int(data.rows[: entry.shards].sum())
            still_there = data.selected_by(data.stand_in_for(entry.filter))
            if _digest(still_there, rows) != _digest(data.selected, rows):  # not by removals alone
                progress = progress.with_other_filter(entry.filter)
        earlier = (one._replace(filter=data.stand_in_for(one.filter)) for one in progress.earlier)
        return replace(progress, earlier=tuple(earlier))

    def changes(self, saved: Saved, matches: Sequence[int | None]) -> list[str]:
        """In words, what the user has changed since the state was saved."""
        head, step, micro = saved.head, saved.counters.step, saved.counters.micro
        stages = self.stages_begun(step, micro)
        found = list(_differences(head.words, self._options.words))
        if self.stages_checksum(stages) != head.stages:
            found.append(f"the stages before step {_first_unbegun(step, micro):,} have changed")
        weights = self._weights(stages)
        listed = [at if at is not None and at < len(head.sets) else None for at in matches]
        for data, at in zip(self._sets, listed, strict=True):
            if at is None:
                found.append(f"data set {data.name!r} is new, or its samples have changed")
                continue
            were = {name: text for name, text in head.sets[at].words.items() if name != "weight"}
            found += [f"in data set {data.name!r}, {one}" for one in _differences(were, data.words)]
            if _lacks_a_version(data, head.sets[at]):
                found.append(
                    f"data set {data.name!r} has changed, and the version that its filter was "
                    "applied to is gone, so rows that changed may miss this pass or come twice"
                )
        gone = [entry for at, entry in enumerate(head.sets) if at not in listed]
        found += [f"the state's data set {entry.name!r} is not among these" for entry in gone]
        old_weights = [head.sets[at].words["weight"] for at in listed if at is not None]
        if not gone and None not in listed and old_weights != weights:
            found.append(f"the weights were {_listed(old_weights)} and are now {_listed(weights)}")
        if len(found) > _MOST_CHANGES_NAMED:
            found[_MOST_CHANGES_NAMED:] = [f"and {len(found) - _MOST_CHANGES_NAMED} more"]
        return found


def shown_shares(weights: Sequence[float | None]) -> list[str]:
    """Weights as a state holds them. Their scale does not count."""
    if None in weights:
        return ["by size"] * len(weights)
    total = sum(filter(None, weights))
    return [f"{(weight or 0) / total:.9g}" for weight in weights]


def _has_shards_of(data: PlanSet, entry: SavedSet) -> bool:
    return entry.shards <= len(data.rows) and data.identity(entry.shards) == entry.identity


def _selects_other_rows(data: PlanSet, entry: SavedSet) -> bool:
    """Than those that the entry's `done` speaks of."""
    rows = int(data.rows[: entry.shards].sum())
    return bool(entry.progress.done) and _digest(data.selected, rows) != entry.selection


def _lacks_a_version(data: PlanSet, entry: SavedSet) -> bool:
    """One that is needed to tell what the entry has delivered."""
    needed = [one.filter for one in entry.progress.earlier]
    if _selects_other_rows(data, entry):
        needed.append(entry.filter)
    return any(data.stand_in_for(filter) != filter for filter in needed)


def _digest(bits: np.ndarray, rows: int) -> str:
    """Of the first rows' bits."""
    whole_bytes, rest = divmod(rows, 8)
    digest = hashlib.blake2b(bits[:whole_bytes].tobytes(), digest_size=8)
    digest.update(np.unpackbits(bits[whole_bytes : whole_bytes + 1], count=rest).tobytes())
    return digest.hexdigest()


def _differences(were: Mapping[str, str], are: Mapping[str, str]) -> Iterator[str]:
    """An option that is not listed is at its default."""
    for name in {**were, **are}:
        old, new = were.get(name, "the default"), are.get(name, "the default")
        if old != new:
            yield f"{name} was {old} and is now {new}"


def _listed(weights: Sequence[str]) -> str:
    if "by size" in weights:
        return "by size"
    more = ", ..." if len(weights) > _MOST_CHANGES_NAMED else ""
    return ", ".join(weights[:_MOST_CHANGES_NAMED]) + more


def _first_unbegun(step: int, micro: int) -> int:
    """The first step of which no batch has been delivered."""
    return step + 1 if micro else step
