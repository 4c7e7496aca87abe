"""A loader's peers, the same loader on the other ranks: one version of the data, and one plan."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from wdsloader.errors import logger
from wdsloader.integrations.agreement import RanksDiffer, cluster_shape, name_differences
from wdsloader.integrations.board import Board, has_store
from wdsloader.integrations.callers import callers
from wdsloader.plan.planner import Planner

_PASSES_COMPARED = 3
_BATCHES_OF_GRACE = 8  # By then, ranks that train in step have all said where their pass began.


class _Plan(NamedTuple):
    process: int
    subject: str  # the data that was asked for
    cluster: list[int]
    state: str  # at the start of the run

    @property
    def identity(self) -> tuple[str, ...]:
        return (*map(str, self.cluster), self.state)


class Peers:
    """Loaders are peers if the same lines of a script made them, for the same process group.

    So a loader that only one rank makes has none. Each leaves its plan on the board, and reads
    those of the ranks on either side: of two that differ, the later one finds out at once, and the
    earlier one within a few batches. Without a store, every method does nothing.
    """

    def __init__(self, members: Sequence[int] | None, subject: object) -> None:
        """`members` are the processes of the loader's `group`, and `subject` is its data."""
        lines = [(os.path.basename(f.f_code.co_filename), f.f_lineno) for f in callers()]
        self._site, self._members, self._subject = _digest(lines), members, _digest(subject)
        self._board: Board | None = None
        self._has_failed = False
        self._plan: _Plan | None = None
        self._plans_match = self._starts_match = False
        self._passes, self._start = 0, ""
        self.join()

    def join(self) -> bool:
        """Join the current attempt. True if it is a new one, so that all is to be agreed again."""
        old = self._board
        if has_store() and not self._has_failed:
            with self._using_the_store():
                self._board = Board()
        return self._board is not None and self._board != old

    @contextmanager
    def _using_the_store(self) -> Iterator[None]:
        try:
            yield
        except RanksDiffer:
            raise
        except RuntimeError as error:
            if self._plan is None:  # Later, it only means that other ranks have finished.
                logger.warning(
                    "the ranks can't compare their plans; call wl.check_ranks: %s", error
                )
            self._board, self._has_failed = None, True

    def first_found(self, name: str, found: Any) -> Any:
        """What the first peer found under this name, which may be any JSON value."""
        if self._board is not None and has_store():
            with self._using_the_store():
                key = f"{self._site}/{_digest(name)}"
                # A job may make the same loader again, to see a later version.
                key += f"/{self._board.count(key)}"
                return json.loads(self._board.first(key, json.dumps(found)))
        return found

    def first_version(self, name: str, found: tuple[int, ...]) -> tuple[int, ...]:
        first = tuple(self.first_found(name, found))
        return first if len(first) == len(found) else found

    def publish(self, planner: Planner) -> None:
        """Leave this rank's plan. Raises if a peer has another for the very same data."""
        if self._board is None or not has_store() or planner.cluster.world_size == 1:
            return
        start = planner.encode(planner.start(0))
        self._plan = _Plan(self._board.process, self._subject, cluster_shape(planner), start)
        self._plans_match = False
        with self._using_the_store():
            self._board.add_line(self._key(planner, "plan"), json.dumps(self._plan))
            # One line may make several loaders, in another order on each rank. Those that are
            # still to come would be missed, so other data is compared only at the first batch.
            self._compare_plans(planner, self._subject)

    def compare(self, planner: Planner, number: int, state: str, ends_epoch: bool) -> None:
        """Called with each batch of a pass, counted from 0. Raises if a peer differs."""
        if self._plan is None or self._board is None or (self._plans_match and self._starts_match):
            return
        self._passes += number == 0
        is_due = ends_epoch or number & (number - 1) == 0  # ever more rarely
        if not is_due or self._passes > _PASSES_COMPARED or not has_store():
            return
        with self._using_the_store():
            if not self._plans_match:
                self._compare_plans(planner)
            if number == 1:  # not 0, since one rank may only be having a look at a batch
                self._start = _digest(state)
                note = json.dumps([self._board.process, self._start])
                self._board.add_line(self._key(planner, "start"), note)
            if self._plans_match and number > 0 and (number >= _BATCHES_OF_GRACE or ends_epoch):
                self._compare_starts(planner)

    def _compare_plans(self, planner: Planner, subject: str | None = None) -> None:
        assert self._plan is not None
        own = {_Plan(*note).identity for note in self._notes(planner, "plan", is_own=True)}
        matches = []
        for rank, notes in self._neighbours(planner, "plan"):
            plans = [_Plan(*note) for note in notes]
            matches.append(any(plan.identity == self._plan.identity for plan in plans))
            others = [plan for plan in plans if plan.identity not in own]
            for other in others if not matches[-1] else ():
                if subject in (None, other.subject):
                    raise RanksDiffer.by(
                        rank, name_differences(planner, other.cluster, other.state)
                    )
        self._plans_match = all(matches)

    def _compare_starts(self, planner: Planner) -> None:
        own = {start for _, start in self._notes(planner, "start", is_own=True)}
        matches = []
        for rank, notes in self._neighbours(planner, "start"):
            starts = {start for _, start in notes}
            if starts and not starts & own:
                raise RanksDiffer.by(rank, [])
            matches.append(bool(starts))
        self._starts_match = all(matches)

    def _neighbours(self, planner: Planner, topic: str) -> Iterator[tuple[int, list[Any]]]:
        """The notes of the ranks on either side, each empty until all its processes have written.

        With a `rank` and `world_size` of the user's own, several processes have one rank. They may
        be of groups that are meant to differ, so a match with any of them counts.
        """
        assert self._board is not None
        cluster = planner.cluster
        processes = len(self._members) if self._members else self._board.processes
        copies = processes / cluster.world_size
        for rank in {(cluster.rank + side) % cluster.world_size for side in (-1, 1)}:
            notes = self._notes(planner, topic, rank=rank)
            writers = {note[0] for note in notes} - {self._board.process}
            yield rank, notes if len(writers) >= copies >= 1 else []

    def _notes(
        self, planner: Planner, topic: str, rank: int | None = None, is_own: bool = False
    ) -> list[Any]:
        assert self._board is not None
        notes = list(map(json.loads, self._board.lines(self._key(planner, topic, rank))))
        return [note for note in notes if note[0] == self._board.process or not is_own]

    def _key(self, planner: Planner, topic: str, rank: int | None = None) -> str:
        cluster = planner.cluster if rank is None else replace(planner.cluster, rank=rank)
        return (
            f"{self._site}/{_digest(self._members)}/{topic}/{cluster.rank} of {cluster.world_size}"
        )


def _digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(errors="replace"), digest_size=8).hexdigest()
