"""From a table of samples to batches: a window for each node is shuffled, and cut."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from wdsloader.basics.ragged import run_lengths, run_starts
from wdsloader.geometry.draws import mix
from wdsloader.plan.buckets import cut
from wdsloader.plan.costs import constant_rows
from wdsloader.plan.inputs import PlanOptions, StepSlots
from wdsloader.plan.order import Pieces
from wdsloader.plan.packing import Cut, pack
from wdsloader.plan.progress import PASS
from wdsloader.plan.samples import Samples
from wdsloader.plan.shuffling import noise, spread, stable_order

SMALLEST_WINDOW = 2048


class Windows(NamedTuple):
    """Shuffles and cuts some of a round's `samples`, which are by data set and then in order."""

    samples: Samples
    pieces: Sequence[Pieces]  # of each data set
    options: PlanOptions
    slots: StepSlots
    key: int

    def batched(self, chosen: np.ndarray, nodes: np.ndarray) -> Cut:
        """Batches of the `chosen` samples. Notes the node of each one's window in `nodes`."""
        windows = self._windows(chosen)
        # Small windows are bucketed together, or most of their samples would be leftovers.
        together = -(-SMALLEST_WINDOW * len(windows) // len(chosen))
        cuts = []
        for first in range(0, len(windows), together):
            shuffled = []
            for node, window in enumerate(windows[first : first + together], first):
                nodes[window] = node
                if len(window):
                    shuffled.append(self._shuffled(window, mix(self.key, node)))
            if shuffled:
                cuts.append(self._cut(np.concatenate(shuffled), mix(self.key, first, 1)))
        members, rows = map(np.concatenate, zip(*cuts, strict=True))
        if self.options.one_template and len(cuts) > 1:
            return self._with_short_ones_joined(members, rows)
        return members, rows

    def _windows(self, chosen: np.ndarray) -> list[np.ndarray]:
        """Each node's samples: a stretch of every pass, and a whole number of batches."""
        edges = self.slots.edges(len(chosen), constant_rows(self.options))
        passes = np.ones(1)
        if self.slots.nodes > 1:
            passes = run_lengths(self._pass_of(chosen))
        if len(passes) == 1:
            return [chosen[low:high] for low, high in pairwise(edges)]
        order = stable_order(spread(passes, noise(len(chosen), self.key, 0)))
        return [chosen[np.sort(order[low:high])] for low, high in pairwise(edges)]

    def _pass_of(self, chosen: np.ndarray) -> np.ndarray:
        """A number that differs between data sets, and between passes."""
        passes = self.samples.index[chosen] // PASS
        return passes * len(self.pieces) + self.samples.dataset[chosen]

    def _shuffled(self, window: np.ndarray, key: int) -> np.ndarray:
        """Interleave each pass's pieces, keep the passes in turn, and interleave the data sets.

        A piece's rows are in random order already. Keeping that order makes the delivered ones
        nearly a run, which a state can name briefly.
        """
        count, dataset = len(window), self.samples.dataset[window]
        datasets = run_lengths(dataset)
        if not self.options.shuffle:
            if self.options.resampled:
                return window[stable_order(spread(datasets))]
            return window
        piece = np.empty(count, np.int64)
        for start, length in zip(run_starts(datasets).tolist(), datasets.tolist(), strict=True):
            own = slice(start, start + length)
            piece[own] = self.pieces[dataset[start]].piece_of(self.samples.place[window[own]])
        passes = run_lengths(self._pass_of(window))
        turn = np.repeat(np.arange(len(passes)), passes) << 32
        order = stable_order(turn | spread(run_lengths(turn | piece), noise(count, key, 0)))
        if len(datasets) > 1:
            order = order[stable_order(spread(datasets, noise(count, key, 1)))]
        return window[order]

    def _cut(self, order: np.ndarray, key: int) -> Cut:
        samples = self.samples
        if self.options.pack:
            members, rows = pack(samples.tokens[order], self.options, key)
        else:
            size = samples.size.take(order, axis=0)
            members, rows = cut(size, self.options, key, samples.form[order])
        return order[members], rows

    def _with_short_ones_joined(self, members: np.ndarray, rows: np.ndarray) -> Cut:
        """Each window leaves a short batch of each template, which fillers would complete."""
        is_short = rows < (constant_rows(self.options) or 0)
        if not is_short.any():
            return members, rows
        is_left = np.repeat(is_short, rows)
        again, again_rows = self._cut(members[is_left], mix(self.key, 2))
        return np.append(members[~is_left], again), np.append(rows[~is_short], again_rows)
