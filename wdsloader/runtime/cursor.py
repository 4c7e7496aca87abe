"""Where a loader stands in its plan."""

from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from wdsloader.plan.planner import Planner
from wdsloader.plan.position import Position
from wdsloader.runtime.workers import SavedWorker, Start, WorkerIteration, WorkerLink


class WorkerPosition(NamedTuple):
    """A worker's next batch is `skip` batches after `position`, if that is still in `epoch`."""

    position: Position
    epoch: int
    skip: int


class Cursor:
    """The position after the last batch that was handed over, and where the next iteration begins.

    An iteration is one `for` loop over the loader. In the trainer's process, it goes on from
    `position` and moves it. DataLoader workers move copies, and nobody knows how many of their
    batches were used, so each iteration of theirs begins the epoch after the last one's.
    """

    def __init__(self, planner: Planner, new_mix: bool) -> None:
        self.planner, self.link = planner, WorkerLink()
        self.new_mix = new_mix  # whether a state of other data or options is accepted
        self.resumed_in: int | None = None  # the epoch of a state that was loaded
        self.is_driven = False  # A trainer sets each iteration's start, also that of workers.
        self.in_worker: WorkerPosition | None = None  # in a DataLoader worker
        self.saved_worker: SavedWorker | None = None  # where its next iteration begins
        self._moves = 0
        self._loaded: Position | None = None  # while the loader stands where a state put it
        self._loaded_state = ""
        self._announced: int | None = None  # by `set_epoch`, until the next iteration or state
        self.move_to(planner.start(0))

    def move_to(self, position: Position, booked: int | None = None) -> None:
        self.position = self._previous = position
        self._state = self.planner.encode(position)
        self.handed = 0
        self.holds_one = False  # The consumer has taken a batch ahead, and not used it.
        if position != self._loaded:
            self._loaded = None
        self.book(booked)

    def book(self, epoch: int | None) -> None:
        """Make the next iteration one of this epoch. It is empty if the position is past that."""
        self._booked = epoch
        self._moves += 1
        self.tell_workers()

    def tell_workers(self) -> None:
        epoch = self.position.epoch if self._booked is None else self._booked
        self.link.offer(self._moves, Start(epoch, self._state), self.is_driven)

    def advance(self, position: Position, state: str) -> None:
        self._previous, self.position, self._state = self.position, position, state
        self.handed += 1
        self._moves += 1
        self._loaded = None

    def skip(self, batches: int) -> None:
        """Go past batches that workers made. Their iteration is left as it is."""
        for batch in islice(self.planner.batches(self.position), batches):
            self.position = batch.after
        self._state = self.planner.encode(self.position)

    def resume(self, state: str, new_mix: bool) -> None:
        position = self.planner.decode(state, new_mix=new_mix)
        self._loaded, self._loaded_state, self.resumed_in = position, state, position.epoch
        announced, self._announced = self._announced, None
        # A loop may load its state after `set_epoch`, and the state may have finished that epoch.
        has_finished_it = position.at_epoch_start and announced == position.epoch - 1
        self.move_to(position, announced if has_finished_it and not self.workers_have_run else None)

    def start_epoch(self, epoch: int) -> None:
        self.move_to(self.planner.start(epoch, self.known_position()))

    def set_epoch(self, epoch: int) -> None:
        """As `start_epoch`, but what a loaded state or the current epoch has delivered stays so."""
        self._announced = epoch
        if found := self._workers_iteration():
            latest, upcoming = found
            self._go_to(latest.start if epoch == latest.start.epoch else upcoming)
        if epoch == self.position.epoch:
            self.book(None)
        elif epoch < self.position.epoch and self._loaded is not None:
            self.book(epoch)
        else:
            self.start_epoch(epoch)

    def reset(self) -> None:
        self.start_epoch(self.known_position().epoch if self._booked is None else self._booked)

    @property
    def used(self) -> Position:
        """The position after the last batch that was trained on."""
        return self._previous if self.holds_one else self.position

    @property
    def workers_have_run(self) -> bool:
        return self._workers_iteration() is not None

    def known_position(self) -> Position:
        """`position`, or else the start or the end of the workers' latest iteration."""
        if not (found := self._workers_iteration()):
            return self.position
        latest, _ = found
        return self._decode(latest.end) if latest.end else self._position_at(latest.start)

    def begin_iteration(self) -> int | None:
        """In the trainer's process. If it is empty, gives the epoch that it stands for."""
        if found := self._workers_iteration():
            self._go_to(found[1])
        if self.holds_one:
            self.move_to(self._previous)
        self.handed, self._announced = 0, None
        if self._booked is not None and self._booked < self.position.epoch:
            return self._booked
        if self._booked is not None and self._booked > self.position.epoch:
            self.start_epoch(self._booked)
        self._booked = None
        return None

    def begin_in_worker(self) -> WorkerPosition:
        """In a DataLoader worker."""
        self.tell_workers()  # in case this worker was born during the trainer's own iteration
        saved, self.saved_worker = self.saved_worker, None
        own = self.link.join(saved)
        position = self._position_at(own.start)
        self.link.reached(self.planner.encode(position), is_end=False)
        worker: Any = get_worker_info()
        skip = (worker.id - own.first_worker) % worker.num_workers
        self.in_worker = WorkerPosition(position, own.start.epoch, skip)
        return self.in_worker

    def change_planner(self, planner: Planner) -> None:
        """Go on from the same place on another cluster, or with another version of the data."""
        if found := self._workers_iteration():
            self._go_to(found[1])
        old, epoch, self.planner = self.planner, self.position.epoch, planner
        if self._loaded is not None:  # It was accepted, and only itself gives the same batches.
            position = self._loaded = planner.decode(self._loaded_state, new_mix=True)
        elif self.position.step == self.position.first_step:  # A step begun alone is begun again.
            position = planner.start(epoch)
        else:
            position = planner.decode(old.encode(self.position))
        self.move_to(position, self._booked)

    def _workers_iteration(self) -> tuple[WorkerIteration, Start] | None:
        if self.is_driven or get_worker_info():
            return None
        return self.link.latest(self._moves)

    def _go_to(self, start: Start) -> None:
        self.move_to(self._position_at(start), start.epoch)

    def _decode(self, state: str) -> Position:
        if state == self._state:
            return self.position
        return self.planner.decode(state, new_mix=self.new_mix)

    def _position_at(self, start: Start) -> Position:
        position, options = self._decode(start.state), self.planner.options
        if start.epoch <= position.epoch:
            return position
        if options.stages and options.is_endless:
            raise RuntimeError(
                "nobody knows how many steps the last iteration of DataLoader workers gave, so "
                "stages would begin late. Keep one iterator for the whole run, set "
                'batches_per_epoch, or call loader.load_state_dict({"state": batch["state"]}) '
                "before the next iteration."
            )
        return self.planner.start(start.epoch, position)
