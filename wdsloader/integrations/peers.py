"""A loader's peers, the same loader on the other ranks: one version of the data, and one plan."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from wdsloader.errors import logger
from wdsloader.integrations.board import Board, has_store
from wdsloader.integrations.callers import callers
from wdsloader.integrations.check_ranks import RanksDiffer, cluster_shape, name_differences
from wdsloader.plan.planner import Planner

_PASSES_COMPARED = 3
_BATCHES_OF_GRACE = 8  # By then, ranks that train in step have all said where they began.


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
        self._site = _digest(lines)
        self._members = members
        self._subject = _digest(subject)
        self._board: Board | None = None
        self._has_failed = False
        self._plan: _Plan | None = None
        self._plans_match = self._starts_match = False
        self._passes = 0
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
        self._plan = None
        if self._board is None or not has_store() or planner.cluster.world_size == 1:
            return
        start = planner.encode(planner.start(0))
        self._plan = _Plan(self._board.process, self._subject, cluster_shape(planner), start)
        self._plans_match = False
        with self._using_the_store():
            self._write(planner, "plan", self._plan)
            # One line may make several loaders, in another order on each rank. Those that are
            # still to come would be missed, so other data is compared only at the first batch.
            self._compare_plans(planner, self._subject)

    def compare(self, planner: Planner, number: int, state: str, ends_epoch: bool) -> None:
        """Called with each batch of an iteration, counted from 0. Raises if a peer differs."""
        if self._plan is None or self._board is None or (self._plans_match and self._starts_match):
            return
        if number == 0:
            self._passes += 1
        is_due = ends_epoch or number & (number - 1) == 0  # ever more rarely
        if not is_due or self._passes > _PASSES_COMPARED or not has_store():
            return
        with self._using_the_store():
            if not self._plans_match:
                self._compare_plans(planner)
            if number == 1:  # not 0, since one rank may only be having a look at a batch
                self._write(planner, "start", [self._plan.process, _digest(state)])
            if number > 0 and (number >= _BATCHES_OF_GRACE or ends_epoch):
                self._check_rank(planner)
                if self._plans_match:
                    self._compare_starts(planner)

    def _compare_plans(self, planner: Planner, subject: str | None = None) -> None:
        """A peer differs if it lacks this plan, and has one that this process lacks."""
        assert self._plan is not None
        own = {_Plan(*note).identity for note in self._own_notes(planner, "plan")}
        all_match = True
        for rank, notes in self._neighbours(planner, "plan"):
            plans = [_Plan(*note) for note in notes]
            if any(plan.identity == self._plan.identity for plan in plans):
                continue
            all_match = False
            for plan in plans:
                if plan.identity not in own and subject in (None, plan.subject):
                    raise RanksDiffer.by(rank, name_differences(planner, plan.cluster, plan.state))
        self._plans_match = all_match

    def _compare_starts(self, planner: Planner) -> None:
        own = {start for _, start in self._own_notes(planner, "start")}
        all_match = True
        for rank, notes in self._neighbours(planner, "start"):
            if not notes:
                all_match = False
            elif own.isdisjoint(start for _, start in notes):
                raise RanksDiffer.by(rank, [])
        self._starts_match = all_match

    def _check_rank(self, planner: Planner) -> None:
        """If too many processes take one rank, as by `rank=local_rank`, another has none."""
        cluster = planner.cluster
        takers = sorted({note[0] for note in self._notes(planner, "plan", cluster.rank)})
        if len(takers) > self._copies(planner) >= 1:
            raise RanksDiffer(
                f"processes {takers} all take rank {cluster.rank} of {cluster.world_size}, so some "
                "rank's samples would be lost. Drop rank and world_size, which the loader finds "
                "by itself, or give each process its rank in the whole job."
            )

    def _copies(self, planner: Planner) -> float:
        """How many processes have each rank: several, if the user gave a smaller `world_size`."""
        assert self._board is not None
        processes = len(self._members) if self._members else self._board.processes
        return processes / planner.cluster.world_size

    def _neighbours(self, planner: Planner, topic: str) -> Iterator[tuple[int, list[Any]]]:
        """The notes of the ranks on either side, each empty until all its processes have written.

        Those may be of groups that are meant to differ, so a match with any of them counts.
        """
        assert self._plan is not None
        cluster = planner.cluster
        for rank in {(cluster.rank + side) % cluster.world_size for side in (-1, 1)}:
            notes = self._notes(planner, topic, rank)
            writers = {note[0] for note in notes} - {self._plan.process}
            is_complete = len(writers) >= self._copies(planner) >= 1
            yield rank, notes if is_complete else []

    def _own_notes(self, planner: Planner, topic: str) -> list[Any]:
        assert self._plan is not None
        notes = self._notes(planner, topic, planner.cluster.rank)
        return [note for note in notes if note[0] == self._plan.process]

    def _notes(self, planner: Planner, topic: str, rank: int) -> list[Any]:
        """Each is a list that begins with its writer's process."""
        assert self._board is not None
        return list(map(json.loads, self._board.lines(self._key(planner, topic, rank))))

    def _write(self, planner: Planner, topic: str, note: Sequence[Any]) -> None:
        assert self._board is not None
        self._board.add_line(self._key(planner, topic, planner.cluster.rank), json.dumps(note))

    def _key(self, planner: Planner, topic: str, rank: int) -> str:
        group, world_size = _digest(self._members), planner.cluster.world_size
        return f"{self._site}/{group}/{topic}/{rank} of {world_size}"


def _digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(errors="replace"), digest_size=8).hexdigest()
