"""Lightning, which tells a loader only of each epoch's number, through `sampler.set_epoch`.

It reads a loader's length once, and can't see through a DataLoader. To mend both, this module takes
the running loop from the stack.
"""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from torch.utils.data import DataLoader

from wdsloader.basics.checks import check_int
from wdsloader.integrations.accumulation import check_accumulation
from wdsloader.integrations.callers import callers, module_of
from wdsloader.runtime.cursor import Cursor

_LOOPS = ("fit_loop", "evaluation_loop", "prediction_loop")


class LightningSupport:
    """A base of `Loader`, with the `sampler` and the length that Lightning asks for.

    Through them the loader follows the trainer's epochs, and a resumed epoch is finished first.
    The subclass gives `_cursor` and `_take_rank`.
    """

    # Lightning counts an epoch that `max_steps` cut short as done. So the epoch that a state
    # resumes in is finished before any other, and the loader's numbers may differ from Lightning's.
    _epoch_offset = 0
    _last_announced: int | None = None
    _validation_epoch: int | None = None
    _trainers_length: int | None = None  # of this epoch, with the batches before a resume

    @property
    def _cursor(self) -> Cursor:
        raise NotImplementedError

    def _take_rank(self, rank: int, world_size: int) -> None:
        raise NotImplementedError

    @property
    def sampler(self) -> Any:
        return SimpleNamespace(set_epoch=self._begin_epoch)

    @property
    def batch_sampler(self) -> Any:
        """The DeepSpeed strategy logs its throughput by `batch_size`."""
        return SimpleNamespace(
            batch_size=self._cursor.planner.options.batch_size or 1, sampler=None
        )

    def _length_for_lightning(self) -> int | None:
        """Called by `__len__`. None if Lightning isn't asking, or the usual length is right."""
        if (loop := _running_loop()) is None:
            return None
        share = loop.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        self._take_rank(share["rank"], share["num_replicas"])
        wrapper = callers()[0].f_locals.get("self")
        if isinstance(wrapper, DataLoader) and not hasattr(wrapper.sampler, "set_epoch"):
            _Wrapper(self, wrapper, loop.trainer)
        if loop is loop.trainer.fit_loop:
            return self._trainers_length
        if self._validation_epoch is None:
            return None
        return self._cursor.planner.epoch_length(self._validation_epoch, self._cursor.position)

    def _begin_epoch(self, announced: int, wrapper: Any = None) -> None:
        """Unlike `set_epoch`, this also rewinds: a sanity check has taken validation batches."""
        cursor, loop = self._cursor, _running_loop()
        if loop is not None and loop is not loop.trainer.fit_loop:
            # One epoch for every validation: they compare, and have the length that was read.
            if self._validation_epoch is None:
                self._validation_epoch = cursor.position.epoch
            cursor.start_epoch(self._validation_epoch)
            return
        if loop is not None:
            self._check_trainer(loop.trainer)
            _load_skipped_states(loop)
        is_limited = loop is not None and _limits_epochs(loop.trainer)
        self._follow(cursor, check_int("epoch", announced, 0), is_limited)
        if loop is not None and not _is_endless(cursor):
            self._correct_length(loop, self if wrapper is None else wrapper)

    def _check_trainer(self, trainer: Any) -> None:
        if trainer.lightning_module.automatic_optimization:
            check_accumulation(self._cursor.planner, "Lightning", trainer.accumulate_grad_batches)
        if self in _loaders_of(trainer.fit_loop.epoch_loop.val_loop):
            raise ValueError(
                "one loader is given for both training and validation, so each validation would "
                "move the training's position: make a second wl.Loader for validation"
            )

    def _follow(self, cursor: Cursor, announced: int, is_limited: bool) -> None:
        current = cursor.position.epoch
        follows = self._last_announced == announced - 1
        resumes = cursor.resumed_in == current
        self._last_announced = announced
        if announced > current and (is_limited or _is_endless(cursor)):
            resumes = False  # `limit_train_batches` has ended the saved epoch.
        if _is_endless(cursor):
            cursor.resumed_in = None  # An endless epoch can't be finished.
            if cursor.handed == 1 and not follows:
                # Given no length, Lightning takes a batch before the epoch, and stays one ahead.
                cursor.holds_one = resumes = True
        if resumes:
            self._epoch_offset = current - announced
            return
        if announced == 0:  # another run
            self._epoch_offset = 0
        elif follows:  # Beside a longer loader, Lightning has gone through several of its epochs.
            upcoming = current if cursor.position.at_epoch_start else current + 1
            self._epoch_offset = max(self._epoch_offset, upcoming - announced)
        cursor.resumed_in = None
        cursor.start_epoch(max(0, announced + self._epoch_offset))

    def _correct_length(self, loop: Any, iterable: Any) -> None:
        """Epochs differ in length under a token budget, and after a resume on other ranks."""
        cursor, epoch_loop = self._cursor, loop.epoch_loop
        progress = epoch_loop.batch_progress
        length = cursor.planner.batches_left(cursor.position)
        if epoch_loop.restarting and not progress.is_last_batch:
            length += progress.current.ready
        elif epoch_loop.restarting and getattr(epoch_loop, "restarted_on_train_batch_end", False):
            # It starts its count anew only if that has reached the length.
            progress.current.completed = max(progress.current.completed, length)
        elif epoch_loop.restarting:  # It only closes the saved epoch.
            length = progress.current.ready
        self._trainers_length = length
        _set_length(loop, iterable, length)


class _Wrapper:
    """Gives a DataLoader around the loader the methods that Lightning looks for."""

    def __init__(self, loader: Any, wrapper: DataLoader[Any], trainer: Any) -> None:
        self._loader, self._wrapper, self._trainer = loader, wrapper, trainer
        self._load_own_state = getattr(wrapper, "load_state_dict", None)  # a StatefulDataLoader's
        self._counted: int | None = None  # Lightning's count of batches, as far as it was followed
        vars(wrapper.sampler).update(set_epoch=self.set_epoch)
        vars(wrapper).update(state_dict=self.state_dict, load_state_dict=self.load_state_dict)
        self._drive(True)

    def _drive(self, is_driven: bool) -> None:
        cursor = self._loader._cursor
        cursor.is_driven = is_driven
        cursor.book(None)

    def set_epoch(self, epoch: int) -> None:
        loop = _running_loop()
        cursor = self._loader._cursor
        is_first = self._counted is None
        self._catch_up()
        before = cursor.position
        self._loader._begin_epoch(epoch, self._wrapper)
        if self._wrapper.num_workers and loop is self._trainer.fit_loop:
            cursor.book(None)
            self._counted = self._count()
            if is_first and cursor.position != before:  # Workers were started before this call.
                iter(loop._data_fetcher)

    def _count(self) -> int:
        return self._trainer.fit_loop.epoch_loop.batch_progress.total.ready

    def _catch_up(self) -> None:
        """Move the loader past the workers' batches that Lightning has taken."""
        if self._counted is not None:
            self._loader._cursor.skip(self._count() - self._counted)
            self._counted = self._count()

    def state_dict(self) -> dict[str, Any]:
        self._catch_up()
        return self._loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._counted = None
        if "state" in state_dict or self._load_own_state is None:
            self._loader.load_state_dict(state_dict)
            return
        # The workers' own states: from here on, the wrapper keeps the position.
        del vars(self._wrapper)["state_dict"], vars(self._wrapper)["load_state_dict"]
        vars(self._wrapper.sampler).update(set_epoch=None)
        self._drive(False)
        self._load_own_state(state_dict)


def _running_loop() -> Any:
    for frame in callers():
        package, _, name = module_of(frame).rpartition(".loops.")
        if "lightning" in package and name in _LOOPS:
            loop = frame.f_locals.get("self")
            if hasattr(loop, "trainer"):
                return loop
    return None


def _is_endless(cursor: Cursor) -> bool:
    return cursor.planner.options.is_endless


def _loaders_of(loop: Any) -> list[LightningSupport]:
    given = []
    if loop._combined_loader is not None:
        given = loop._combined_loader.flattened
    unwrapped = (one.dataset if isinstance(one, DataLoader) else one for one in given)
    return [one for one in unwrapped if isinstance(one, LightningSupport)]


def _load_skipped_states(loop: Any) -> None:
    """Lightning loads no loader's state from a checkpoint that was made at an epoch's end."""
    states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
    if states:
        loop._combined_loader._load_state_dicts(states)


def _limits_epochs(trainer: Any) -> bool:
    limit = trainer.limit_train_batches
    return isinstance(limit, int) or limit < 1


def _set_length(loop: Any, iterable: Any, length: int) -> None:
    """Do again what Lightning's `setup_data` did with the first length."""
    trainer, combined = loop.trainer, loop._combined_loader
    limit = trainer.limit_train_batches
    limited = min(length, limit) if isinstance(limit, int) else max(1, int(length * limit))
    for place, one in enumerate(combined.flattened):
        if one is iterable:
            combined.limits[place] = limited
    if loop.max_batches == float("inf"):  # beside an endless loader
        return
    loop.max_batches = loop._data_fetcher.length = len(combined)
    if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
        trainer.val_check_batch = max(1, int(loop.max_batches * trainer.val_check_interval))
