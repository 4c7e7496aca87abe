"""Grouping batches into steps of like cost, and giving each batch to a rank."""

import numpy as np

from wdsloader.basics.ragged import offsets_in_runs, run_lengths
from wdsloader.plan.inputs import PlanOptions, StepSlots
from wdsloader.plan.shuffling import spread, stable_order

# Narrow classes of cost balance the ranks. Long ones give every node about its share of each step.
_CLASS_WIDTH, _WIDEST_CLASS = 1.04, 1.25
_CLASS_STEPS, _LONGEST_CLASS = 4, 32
_PACKED_CLASS_WIDTH = 1.008  # Packed batches all cost about the same, so even these are long.
_GOLDEN_RATIO = 0x9E3779B9  # of 2**32


def step_order(
    cost: np.ndarray,
    node: np.ndarray,
    short: np.ndarray,
    slots: int,
    options: PlanOptions,
    key: int,
) -> np.ndarray:
    """An order of batches in which each `slots` successive ones make a step.

    What is left over comes last: the cheapest batches, then any that are `short` of rows.
    """
    balance = slots > 1 and (options.shuffle or options.bucket)
    level = np.zeros(len(cost), np.int64)
    if balance:
        level = _cost_classes(cost, slots, options.pack)
    level[short] = level.max() + 1

    group = level * (node.max() + 1) + node
    order = stable_order(group)
    order = order[stable_order(level[order] << 32 | spread(run_lengths(group[order])))]
    if balance:
        steps = (len(order) - short.sum()) // slots
        table = order[: steps * slots].reshape(steps, slots)
        # The golden ratio visits cheap and costly steps evenly. Each class keeps its own order.
        times = (np.arange(steps) * _GOLDEN_RATIO + key % 2**32) % 2**32
        times = times[stable_order(level[table[:, 0]] << 32 | times)]
        table[:] = table[stable_order(times)]
    return order


def _cost_classes(cost: np.ndarray, slots: int, packed: bool) -> np.ndarray:
    """Number the batches' classes of like cost, from the costliest."""
    ascending = np.sort(cost)
    ceilings = []
    at = 0
    while at < len(cost):
        enough, plenty = (
            ascending[min(at + steps * slots, len(cost)) - 1]
            for steps in (_CLASS_STEPS, _LONGEST_CLASS)
        )
        usual = max(ascending[at] * _CLASS_WIDTH, enough)
        if packed:
            usual = ascending[at] * _PACKED_CLASS_WIDTH
        ceilings.append(min(usual, ascending[at] * _WIDEST_CLASS, plenty))
        at = int(ascending.searchsorted(ceilings[-1], "right"))
    return len(ceilings) - 1 - np.searchsorted(ceilings, cost)


def rank_order(node: np.ndarray, step_slots: StepSlots, accumulate: int) -> np.ndarray:
    """Reorder whole steps of batches so that rank r takes places r * accumulate onwards of each.

    A batch goes to the node of its window while that has room, and otherwise to any free slot.
    """
    slots, per_node = step_slots
    step_start = np.arange(len(node)) // slots * slots
    wish = step_start + node * per_node
    order = stable_order(wish)
    turn = offsets_in_runs(run_lengths(wish[order]))
    place = wish[order] + turn
    has_room = (turn < per_node) & (place < step_start + slots)
    placed = np.full(len(order), -1)
    placed[place[has_room]] = order[has_room]
    placed[placed < 0] = order[~has_room]
    # A node's ranks take its batches in turn, so that none gets all the costly ones.
    slot = np.arange(slots)
    turns = np.argsort(np.lexsort((slot % accumulate, slot // per_node)))
    return placed.reshape(-1, slots)[:, turns].ravel()
