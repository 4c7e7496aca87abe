"""Packing rows of any lengths into batches whose tokens add up to at most `max_tokens`."""

from bisect import bisect_left, insort
from heapq import heappop, heappush

import numpy as np

from wdsloader.basics.ragged import ranges, run_starts
from wdsloader.plan.costs import work
from wdsloader.plan.inputs import PlanOptions
from wdsloader.plan.shuffling import noise, stable_order

_LOW = 2**32 - 1
_MOST_DEALT_AFRESH = 2**16  # rows; past this, no longer tail is tried

Cut = tuple[np.ndarray, np.ndarray]  # indices of samples, batch after batch, and each one's rows


def pack(lengths: np.ndarray, options: PlanOptions, key: int) -> Cut:
    if not options.bucket:
        return np.arange(len(lengths)), _in_order(lengths.tolist(), options)
    order = stable_order(lengths.max() - lengths.astype(np.int64))
    batch = np.empty(len(order), np.int64)
    batch[order] = _best_fit(lengths[order].tolist(), options)
    members, rows = stable_order(batch), np.bincount(batch)
    first = run_starts(rows)
    ranking = noise(len(rows), key, 2) if options.shuffle else members[first]
    turn = stable_order(ranking)
    return members[ranges(first[turn], rows[turn])], rows[turn]


def _in_order(lengths: list[int], options: PlanOptions) -> np.ndarray:
    rows: list[int] = []
    room = -1
    for length in lengths:
        if length > room or rows[-1] == options.batch_size:
            rows.append(0)
            room = options.max_tokens or 0
        rows[-1] += 1
        room -= length
    return np.array(rows, np.int64)


def _best_fit(descending: list[int], options: PlanOptions) -> list[int]:
    """Each row's batch: the fullest that has room for it.

    First, each of the batches that are sure to be needed gets one of the longest rows. Otherwise
    long clips would pair up, images would be left to themselves, and steps would not mix them.
    """
    budget, count = options.max_tokens or 0, len(descending)
    most, shortest = options.batch_size or count, descending[-1] << 32
    needed = min(count, max(-(-sum(descending) // budget), -(-count // most)))
    found, rows = list(range(needed)), [1] * needed
    rooms = sorted(budget - descending[batch] << 32 | batch for batch in found)
    for length in descending[needed:]:
        length <<= 32
        at = bisect_left(rooms, length)
        if at < len(rooms):
            room = rooms.pop(at) - length
        else:
            room = (budget << 32 | len(rows)) - length
            rows.append(0)
        batch = room & _LOW
        found.append(batch)
        rows[batch] += 1
        if room >= shortest and rows[batch] < most:
            insort(rooms, room)
    return found


def evened(
    lengths: np.ndarray, packed: Cut, halved: np.ndarray, slots: int, options: PlanOptions
) -> Cut:
    """As many batches as `halved` has, by dealing the cheapest ones' rows afresh if that is faster.

    Few steps leave the budget fullest, and many are easier to balance, so several are tried.
    """
    members, rows = packed
    spare, first = len(halved) - len(rows), run_starts(rows)
    cost = work(lengths.astype(np.float64), options).astype(np.int64)

    def time(cut: Cut) -> int:
        by_batch = np.add.reduceat(cost[cut[0]], run_starts(cut[1]))
        return int(np.sort(by_batch)[::-slots].sum())

    tried = [(members, halved)]
    cheapest = stable_order(np.add.reduceat(cost[members], first))
    for factor in (1, 2, 3, 5, 8):
        batches = min(factor * (spare // slots + 1) * slots, len(halved))
        tail, kept = cheapest[: batches - spare], np.sort(cheapest[batches - spare :])
        loose = members[ranges(first[tail], rows[tail])]
        if len(loose) > _MOST_DEALT_AFRESH and factor > 2:
            break
        loose = loose[stable_order(cost.max() - cost[loose])]
        dealt = _to_cheapest(lengths[loose].tolist(), cost[loose].tolist(), batches, options)
        if len(dealt) and len(own := np.bincount(dealt)) == batches:
            every = members[ranges(first[kept], rows[kept])], loose[stable_order(dealt)]
            tried.append((np.concatenate(every), np.concatenate([rows[kept], own])))
        if batches == len(halved):
            break
    return min(tried, key=time)


def _to_cheapest(
    descending: list[int], costs: list[int], batches: int, options: PlanOptions
) -> np.ndarray:
    """Each row goes to the cheapest batch that has room. Empty if one finds none."""
    by_cost = [(0, 0, batch, 0) for batch in range(batches)]  # cost, rows, batch and tokens
    too_full: list[tuple[int, tuple[int, int, int, int]]] = []
    found = []
    for length, cost in zip(descending, costs, strict=True):
        fullest = (options.max_tokens or 0) - length
        while too_full and too_full[0][0] <= fullest:
            heappush(by_cost, heappop(too_full)[1])
        while by_cost and by_cost[0][3] > fullest:
            heappush(too_full, (by_cost[0][3], heappop(by_cost)))
        if not by_cost:
            return np.arange(0)
        spent, rows, batch, used = heappop(by_cost)
        found.append(batch)
        if rows + 1 != options.batch_size:
            heappush(by_cost, (spent + cost, rows + 1, batch, used + length))
    return np.array(found, np.int64)
