"""What the fields of one batch share while it is decoded."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from wdsloader.basics.lazy import torch
from wdsloader.errors import DataError, SampleFault, Skip
from wdsloader.fields.clips import Clips
from wdsloader.fields.field import Field
from wdsloader.fields.member_bytes import MemberBytes
from wdsloader.fields.table import BatchTable, shown_rows
from wdsloader.plan.inputs import Shape

# Gives an uninitialised array of this shape and dtype.
Lease = Callable[[tuple[int, ...], np.dtype], np.ndarray]


class BatchRows:
    """A table, its bytes, and what becomes of each row. `shape` is the batch's F, H and W.

    Threads may fill different rows at once. When all have ended, `close` settles which row each one
    shows: a failed row becomes a filler, and repeats a good one.
    """

    data: MemberBytes  # once the columns have said what they want
    shown: np.ndarray  # these five after `close`
    sizes: np.ndarray  # the F, H and W of the content that each row shows
    valid: np.ndarray
    invalid: list[int]
    repeats: list[tuple[int, int]]  # each failed row, and the one that it shows

    def __init__(
        self,
        table: BatchTable,
        shape: Shape,
        fields: Mapping[str, Any],
        lease: Lease,
        is_stand_in: bool = False,
    ) -> None:
        self.table, self.shape, self.fields, self.lease = table, shape, fields, lease
        self.is_stand_in = is_stand_in  # No row of the batch decoded, so all show another sample.
        self.readings = list(map(table.readings.__getitem__, table.rows["dataset"].tolist()))
        self.recipe = self.readings[0].recipe
        self.clips = Clips(table)
        self.added: list[Mapping[str, Any]] = [{}] * len(table)  # by a transform
        skips = table.rows["skip"].tolist()
        self.skips: dict[int, Skip] = dict(itertools.compress(enumerate(skips), skips))
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self.readings)

    def field(self, name: str, row: int) -> Field:
        """As the row's own data set gives it."""
        return self.readings[row].fields[name]

    def slots(self, name: str, row: int) -> range:
        """Those in which the row has a member of this field."""
        return range(sum(self.table.members[name]["present"][row].tolist()))

    def dropped(self, name: str) -> list[int]:
        """The rows in which dropout takes this field."""
        if name not in self.table.dropped:
            return []
        return self.table.dropped[name].nonzero()[0].tolist()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A tensor that is pooled, pinned for a GPU, and shared with the trainer by a worker."""
        return torch.from_numpy(self.lease(tuple(shape), np.dtype(f"i{dtype.itemsize}"))).view(
            dtype
        )

    def blame(self, row: int, name: str, error: Exception) -> None:
        """Bad data costs the row, and anything else the run."""
        if isinstance(error, DataError):
            raise error
        if not isinstance(error, SampleFault):
            message = f"{self.table.describe(row)}: {name} could not be decoded: {error!r}"
            raise DataError(message) from error
        order = list(self.fields)
        with self._lock:  # The first field's fault counts, whichever thread was quicker.
            if row not in self.skips or order.index(name) < order.index(self.skips[row].field):
                self.skips[row] = self.table.skip(row, name, error)

    def close(self) -> None:
        failed = np.zeros(len(self.readings), bool)
        self.shown, self.repeats = np.arange(len(failed)), []
        if self.skips:
            failed[list(self.skips)] = True
            self.shown = shown_rows(failed)
            self.repeats = [(row, int(self.shown[row])) for row in self.skips]
        self.valid = ~(failed | self.table.rows["filler"])
        self.invalid = (~self.valid).nonzero()[0].tolist()
        self.sizes = self.table.rows["size"].take(self.shown, axis=0)
        self.sizes[:, 0] = self.clips.frames[self.shown]
