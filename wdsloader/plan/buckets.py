"""Cutting shuffled samples into batches of like shapes."""

from collections.abc import Callable
from functools import lru_cache
from math import isqrt

import numpy as np

from wdsloader.basics.ragged import offsets_in_runs, ranges, run_lengths, run_starts
from wdsloader.geometry.draws import mix
from wdsloader.plan.costs import capacity, constant_rows, tokens_by_field
from wdsloader.plan.inputs import PlanOptions
from wdsloader.plan.packing import Cut, evened
from wdsloader.plan.shuffling import noise, spread, stable_order

# In a small set the same leftovers would meet in every epoch, so their aspects are jittered by up
# to this many percent: less in larger windows, where it would only add padding.
_MOST_JITTER, _JITTER_TIMES_WINDOW = 12, 6000


def with_neighbours(size: np.ndarray, options: PlanOptions, key: int, window: int) -> Cut:
    """Batch the samples of a window that fill no batch of their own shape."""
    jitter = min(_MOST_JITTER, _JITTER_TIMES_WINDOW // window)
    order = _neighbourly_order(size, options, jitter, key)
    return order, cut_in_order(size[order], options, alike=True)


def cut(
    size: np.ndarray,
    options: PlanOptions,
    key: int,
    form: np.ndarray | None = None,
    leftovers: Callable[[np.ndarray, PlanOptions, int, int], Cut] = with_neighbours,
) -> Cut:
    """Batch samples of these sizes. `form` tells apart those whose fields differ all the same.

    Where the number of rows is constant, at most one batch falls short of it, or one for each
    template.
    """
    frames, height, width = size[:, :3].astype(np.int64).T
    shape = (frames * (height.max() + 1) + height) * (width.max() + 1) + width
    if form is not None and form.any():
        shape = (mix(shape.astype(np.uint64), form.astype(np.uint64)) >> 1).astype(np.int64)
    if not options.bucket and options.one_shape:
        runs = run_lengths(shape)
        starts = offsets_in_runs(runs) % capacity(size, options) == 0
        return np.arange(len(size)), run_lengths(np.cumsum(starts))
    if not options.bucket:
        return np.arange(len(size)), cut_in_order(size, options, alike=False)
    order = stable_order(shape)
    buckets = run_lengths(shape[order])
    if constant := constant_rows(options):
        limit = np.full(len(buckets), constant)
    else:
        limit = capacity(size[order[run_starts(buckets)]], options)
    full = buckets // limit
    in_full = offsets_in_runs(buckets) < np.repeat(full * limit, buckets)

    rest = order[~in_full]
    if options.one_shape:
        rest_rows = (buckets % limit)[buckets % limit > 0]
    else:
        chosen, rest_rows = leftovers(size[rest], options, key, len(size))
        rest = rest[chosen]
    members = np.concatenate([order[in_full], rest])
    rows = np.concatenate([np.repeat(limit, full), rest_rows])

    first = run_starts(rows)
    if options.shuffle:
        # Each bucket is spread over the whole window, so the mix is even all the way through.
        runs = np.concatenate([full, np.ones(len(rest_rows), np.int64)])
        turn = stable_order(spread(runs, noise(len(rows), key, 2)))
    else:
        turn = stable_order(np.minimum.reduceat(members, first))
    return members[ranges(first[turn], rows[turn])], rows[turn]


def _neighbourly_order(size: np.ndarray, options: PlanOptions, jitter: int, key: int) -> np.ndarray:
    """Sort by frames and area, then by aspect in alternating direction, so neighbours are alike."""
    if not len(size):
        return np.arange(0)
    columns = size.astype(np.int64).T
    frames, height, width = columns[:3]
    if options.one_template:
        return np.lexsort([*columns[:2:-1], frames, width, height])
    aspect, rows = (height << 16) // width, constant_rows(options)
    percent = 4
    if rows:
        percent = 1 + 350 // isqrt(12 + len(size) // rows)  # about as many areas as aspects
    if rows and options.shuffle:
        aspect = aspect * (6400 + noise(len(size), key, 3) % (64 * jitter + 1)) // 6400
    group = np.unique(frames << 32 | area_levels(height * width, percent), return_inverse=True)[1]
    group = by_other_fields(group, columns, options)
    direction = np.where((group + key % 2) % 2, -1, 1)
    return np.lexsort([*columns[:2:-1], width, height, direction * aspect, group])


def by_other_fields(group: np.ndarray, columns: np.ndarray, options: PlanOptions) -> np.ndarray:
    """Divide groups by the fields with shapes of their own, as far as those are many tokens."""
    if not options.has_own_shapes:
        return group
    rows, parts = constant_rows(options), tokens_by_field(columns, options)
    steps = 16 if rows is None else isqrt(isqrt(len(group) // rows)) + 1
    for part in parts[1:]:
        share = part * steps // np.maximum(sum(parts), 1)
        share = np.where(group % 2, steps - share, share)
        group = np.unique(group * (steps + 1) + share, return_inverse=True)[1]
    return group


def area_levels(area: np.ndarray, percent: int) -> np.ndarray:
    """Number the areas so that those of one level differ by `percent` at most."""
    distinct, floors = np.unique(area), []
    while len(distinct):
        floors.append(int(distinct[0]))
        distinct = distinct[distinct.searchsorted(floors[-1] * (100 + percent) // 100, "right") :]
    return np.searchsorted(floors, area, "right")


def cut_in_order(size: np.ndarray, options: PlanOptions, alike: bool) -> np.ndarray:
    """The rows of successive batches. `alike` ends one early rather than pad it much."""
    if constant := constant_rows(options):
        runs = np.array([len(size)])
        if options.one_template and len(size):
            runs = run_lengths(size[:, 1].astype(np.int64) << 32 | size[:, 2])
        return np.diff(np.flatnonzero(offsets_in_runs(runs) % constant == 0), append=len(size))
    budget, most_rows = options.max_tokens or 0, options.batch_size or len(size)

    @lru_cache(2**16)
    def judge(shape: tuple[int, ...]) -> tuple[int, int]:
        """How many rows fit, and how large each is."""
        count = sum(tokens_by_field(shape, options))
        volume = count if options.tokens else shape[0] * shape[1] * shape[2]
        return min(most_rows, budget // max(count, 1)), volume

    cuts: list[int] = []
    shape: tuple[int, ...] = ()
    least = 0
    for own in zip(*size.T.tolist(), strict=True):
        if cuts:
            joined = shape if own == shape else tuple(map(max, shape, own))
            limit, volume = judge(joined)
            unlike = False
            if alike:
                least = min(least, judge(own)[1])
                other_template = options.one_template and own[1:3] != shape[1:3]
                unlike = other_template or 16 * least < 15 * volume
            if cuts[-1] < limit and not unlike:
                cuts[-1] += 1
                shape = joined
                continue
        cuts.append(1)
        shape, least = own, judge(own)[1]
    return np.array(cuts, np.int64)


def in_whole_steps(
    lengths: np.ndarray,
    members: np.ndarray,
    rows: np.ndarray,
    wanted: int,
    slots: int,
    options: PlanOptions,
) -> Cut:
    """The same samples, of these `lengths` in tokens, in `wanted` batches if there are enough."""
    halved = split(rows, wanted)
    if options.pack and options.bucket and slots > 1:
        return evened(lengths, (members, rows), halved, slots, options)
    return members, halved


def split(rows: np.ndarray, wanted: int) -> np.ndarray:
    """Halve the longest batches until there are `wanted`, or all have one row."""
    while len(rows) < wanted and rows.max() > 1:
        longest = stable_order(rows.max() - rows)[: wanted - len(rows)]
        halves = np.zeros_like(rows)
        halves[longest] = rows[longest] // 2
        rows = np.stack([rows - halves, halves], axis=1).ravel()
        rows = rows[rows > 0]
    return rows
