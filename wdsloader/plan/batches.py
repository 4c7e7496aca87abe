"""Many batches as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from wdsloader.basics.ragged import offsets_in_runs, ranges, run_starts
from wdsloader.plan.costs import tokens
from wdsloader.plan.inputs import PlanOptions
from wdsloader.plan.samples import Samples, concatenated


class Delivered(NamedTuple):
    """Every row of some batches, as the trainer gets it. A filler has no pixels or tokens."""

    rows: Samples
    valid: np.ndarray

    def loss_units(self, options: PlanOptions) -> np.ndarray:
        pixels = self.rows.pixels
        return {"pixel": pixels, "token": self.rows.cells, "sample": pixels > 0}[options.loss_unit]


@dataclass(frozen=True)
class Batches:
    """Batch i holds `rows[i]` samples, listed in `members` from `first[i]` on.

    The first `real[i]` of them count, and the others are fillers.
    """

    samples: Samples
    members: np.ndarray
    first: np.ndarray
    rows: np.ndarray
    real: np.ndarray
    shape: np.ndarray  # before pad_to
    pixels: np.ndarray
    node: np.ndarray  # the one whose window it came from

    def __len__(self) -> int:
        return len(self.first)

    def take(self, which: np.ndarray | slice) -> "Batches":
        return replace(self, **{name: getattr(self, name)[which] for name in _BY_BATCH})

    def real_members(self) -> np.ndarray:
        return self.members[ranges(self.first, self.real)]

    def contents(self) -> Samples:
        """Every row, batch after batch."""
        return self.samples.take(self.members[ranges(self.first, self.rows)])

    def delivered(self) -> Delivered:
        rows = self.contents()
        valid = offsets_in_runs(self.rows) < np.repeat(self.real, self.rows)
        counts = valid & (rows.pixels > 0)
        for column in (rows.pixels, rows.cells, rows.tokens):
            column *= counts
        return Delivered(rows, valid)

    def loss_units(self, options: PlanOptions) -> int:
        if options.loss_unit == "pixel":
            return int(self.pixels.sum())
        return int(self.delivered().loss_units(options).sum())

    def padded(self, options: PlanOptions) -> np.ndarray:
        if options.pad_to is None:
            return self.shape
        return np.column_stack([np.tile(options.pad_to, (len(self), 1)), self.shape[:, 3:]])

    def shapes(self, options: PlanOptions) -> list[tuple[int, ...]]:
        """Each batch's rows and padded shape, or its rows and tokens if it is packed."""
        shape = self.padded(options)
        if options.pack:
            shape = self.summed(self.delivered().rows.tokens)
        return list(map(tuple, np.column_stack([self.rows, shape]).tolist()))

    def summed(self, by_row: np.ndarray) -> np.ndarray:
        return np.add.reduceat(by_row.astype(np.int64), run_starts(self.rows))

    def cost(self, options: PlanOptions) -> np.ndarray:
        """The model's work. Single float operations round alike on every machine."""
        if options.pack:
            own = self.samples.tokens[self.members[ranges(self.first, self.rows)]].astype(np.int64)
            return self.summed(own) + self.summed(own * own) / options.attention_tokens
        length = tokens(self.shape, options).astype(np.float64)
        return self.rows * length * (1 + length / options.attention_tokens)


_BY_BATCH = [field.name for field in fields(Batches)][2:]


def assemble(samples: Samples, members: np.ndarray, rows: np.ndarray, node: np.ndarray) -> Batches:
    """Batches of `rows` successive members each."""
    first = run_starts(rows)
    shape = np.maximum.reduceat(samples.size.take(members, axis=0), first)
    pixels = np.add.reduceat(samples.pixels[members], first)
    return Batches(samples, members, first, rows, rows, shape, pixels, node)


def joined(parts: Sequence[Batches]) -> Batches:
    """The batches of all parts, and their tables of samples, end to end."""
    if len(parts) == 1:
        return parts[0]
    columns = {name: np.concatenate([getattr(one, name) for one in parts]) for name in _BY_BATCH}
    columns["first"] = run_starts(columns["rows"])
    members, offset = [], 0
    for part in parts:
        members.append(offset + part.members[ranges(part.first, part.rows)])
        offset += len(part.samples.place)
    samples = concatenated([part.samples for part in parts])
    return Batches(samples, np.concatenate(members), **columns)


def filled(batches: Batches, slots: int, full_rows: np.ndarray) -> Batches:
    """Fill up short batches, and the empty slots of the last step, with repeats.

    `full_rows` has the rows that each data set's batches must have, or 1 if any number will do.
    """
    samples, count = batches.samples, len(batches)
    full = full_rows[samples.dataset[batches.members[batches.first]]]
    if count % slots == 0 and (batches.rows >= full).all():
        return batches
    # An empty slot repeats the last batch that has a usable sample.
    model = count - 1 - int((batches.pixels[::-1] > 0).argmax())
    turns = np.append(np.arange(count), np.full(-count % slots, model))
    is_empty = np.arange(len(turns)) >= count
    batches = batches.take(turns)
    own = batches.members[ranges(batches.first, batches.rows)]
    first_own = run_starts(batches.rows)
    usable_at = np.where(samples.pixels[own] > 0, offsets_in_runs(batches.rows), 0)
    repeat = own[first_own + np.maximum.reduceat(usable_at, first_own)]

    real = np.where(is_empty, 0, batches.rows)
    rows = np.maximum(real, full[turns])
    members = np.repeat(repeat, rows)
    members[ranges(run_starts(rows), real)] = own[ranges(first_own, real)]
    shape = batches.shape.copy()
    shape[is_empty] = samples.size[repeat[is_empty]]
    pixels = np.where(is_empty, 0, batches.pixels)
    return Batches(samples, members, run_starts(rows), rows, real, shape, pixels, batches.node)
