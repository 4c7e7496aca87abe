"""How windows were shuffled and cut, where that differs from today.

A table of `Samples` has, as `index`, each sample's pass, and as `place` its number in its `OldSet`.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from math import isqrt

import numpy as np

from wdsloader.basics.ragged import ranges, run_lengths, run_starts
from wdsloader.geometry.draws import mix
from wdsloader.plan.batches import Batches, assemble, filled
from wdsloader.plan.buckets import area_levels, by_other_fields, cut, cut_in_order
from wdsloader.plan.costs import constant_rows
from wdsloader.plan.inputs import PlanOptions, StepSlots
from wdsloader.plan.packing import Cut, pack
from wdsloader.plan.samples import Samples
from wdsloader.plan.shuffling import noise, spread, stable_order

SMALLEST_WINDOW = 2048
_GOLDEN_RATIO = 0x9E3779B9  # of 2**32


def cut_windows(
    samples: Samples, edges: Sequence[int], options: PlanOptions, key: int, start: int
) -> Cut:
    """Shuffle the windows between `edges`, and batch each. `start` is their place in the stream."""
    together = -(-SMALLEST_WINDOW * (len(edges) - 1) // edges[-1])
    members, rows = [], []
    for node in range(0, len(edges) - 1, together):
        orders = [
            low + window_order(samples.take(slice(low, high)), options, mix(key, start + low))
            for low, high in pairwise(edges[node : node + together + 1])
            if low < high
        ]
        if orders:
            order = np.concatenate(orders)
            chosen, lengths = cut_window(samples.take(order), options, mix(key, start, node))
            members.append(order[chosen])
            rows.append(lengths)
    return np.concatenate(members), np.concatenate(rows)


def window_order(window: Samples, options: PlanOptions, key: int) -> np.ndarray:
    """Shuffle each pass, keep the passes in turn, and interleave the data sets evenly."""
    count, datasets = len(window.place), run_lengths(window.dataset)
    if not options.shuffle:
        if options.resampled:
            return stable_order(spread(datasets))
        return np.arange(count)
    changes = (np.diff(window.dataset, prepend=0) != 0) | (np.diff(window.index, prepend=0) != 0)
    order = stable_order(np.cumsum(changes) << 32 | noise(count, key, 0))
    if len(datasets) == 1:
        return order
    return order[stable_order(spread(datasets, noise(count, key, 1)))]


def cut_window(window: Samples, options: PlanOptions, key: int) -> Cut:
    if options.pack:
        return pack(window.tokens, options, key)
    return cut(window.size, options, key, window.form, _leftovers)


def _leftovers(size: np.ndarray, options: PlanOptions, key: int, window: int) -> Cut:
    """With `one_template`, they were cropped to the template of their batch."""
    if not len(size):
        return np.arange(0), np.arange(0)
    columns, rows = size.astype(np.int64).T, constant_rows(options)
    frames, height, width = columns[:3]
    if options.one_template:
        coarse = area_levels(height * width, 40) << 32 | frames
    else:
        percent = 1 + 350 // isqrt(12 + len(size) // rows) if rows else 4
        coarse = frames << 32 | area_levels(height * width, percent)
    group = by_other_fields(np.unique(coarse, return_inverse=True)[1], columns, options)
    aspect = np.where(group % 2, -1, 1) * _aspect(size)
    order = np.lexsort([*columns[:2:-1], width, height, aspect, group])
    limits = replace(options, one_template=False) if rows else options
    return order, cut_in_order(size[order], limits, alike=True)


def _aspect(size: np.ndarray) -> np.ndarray:
    return (size[:, 1].astype(np.int64) << 16) // size[:, 2]


def assembled(samples: Samples, cut: Cut, home: np.ndarray, crops: np.ndarray | bool) -> Batches:
    """A batch that `crops` has the height and width of its row of median aspect."""
    members, rows = cut
    batches = assemble(samples, members, rows, home)
    if np.any(crops):
        size, cropping = samples.size[members], np.flatnonzero(np.broadcast_to(crops, len(rows)))
        inside = ranges(batches.first[cropping], rows[cropping])
        batch = np.repeat(cropping, rows[cropping])
        by_aspect = inside[np.lexsort((size[inside, 1], _aspect(size[inside]), batch))]
        medians = by_aspect[run_starts(rows[cropping]) + rows[cropping] // 2]
        batches.shape[cropping, 1:3] = size[medians, 1:3]
    return batches


def completed(last: Batches, slots: int, full_rows: Sequence[int | None]) -> Batches:
    """With fillers, whose batches were at home in the last slot."""
    last = filled(last, slots, np.array([rows or 1 for rows in full_rows]))
    return replace(last, node=np.where(last.real == 0, slots - 1, last.node))


def at_home_slots(batches: Batches, built_for: StepSlots, slots: StepSlots) -> Batches:
    """From each batch's window to a slot on its node. Windows kept their relative place."""
    low = batches.node * built_for.per_node
    width = np.minimum(built_for.per_node, built_for.slots - low)
    within = (np.arange(len(batches)) * _GOLDEN_RATIO % 2**32) >> 16
    home = ((low << 16) + width * within) * slots.slots // (built_for.slots << 16)
    return replace(batches, node=home)
