"""From stored shapes to the shapes that samples will have in a batch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wdsloader.geometry.draws import Draws, mix
from wdsloader.geometry.frames import Frames, available_frames
from wdsloader.geometry.policy import OneOf, ResizePolicy, alternatives
from wdsloader.plan.costs import cells
from wdsloader.plan.shuffling import stable_order

_FEW = 256  # Among more values than this, searching is slower than sorting again.


def sample_draws(seed: int, dataset: Any, pass_number: Any, shard: Any, row: Any) -> Draws:
    """The random choices of a sample on one pass, or of many if given uint64 arrays."""
    return Draws(mix(seed, dataset, pass_number, shard, row))


def planned_frames(stored: np.ndarray, rule: Frames) -> np.ndarray:
    """0 for a clip that the rule refuses."""
    available = available_frames(rule, stored["frames"], stored["seconds"])
    counts, which = _distinct(available.astype(np.int64))
    frames = [_frames_used(rule, count) for count in counts.tolist()]
    return np.array(frames, np.int64)[which]


def planned_sizes(
    stored: np.ndarray,
    policy: ResizePolicy,
    rule: Frames,
    draws: Callable[[], Draws],
    cell: Sequence[int] = (1, 1, 1),
) -> np.ndarray:
    """(n, 4) of F, H, W and cells of content; zeros for a sample that the options refuse."""
    code = stored["height"].astype(np.int64) << 16 | stored["width"]
    if isinstance(policy, OneOf):
        code |= policy.choose(draws()).astype(np.int64) << 32
    codes, places = _distinct(code)
    pictures = np.zeros((len(codes), 4), np.int64)
    for number, one in enumerate(alternatives(policy)):
        own = slice(*np.searchsorted(codes, [number << 32, (number + 1) << 32]))
        pictures[own, 1:] = output_sizes(one, codes[own] >> 16 & 0xFFFF, codes[own] & 0xFFFF, cell)
    sizes = pictures.take(places, axis=0)
    sizes[:, 0] = frames = planned_frames(stored, rule)
    sizes[:, 3] *= cells(frames, 1, 1, cell=cell) * (frames > 0)
    sizes[sizes[:, 3] == 0] = 0
    return sizes


def output_sizes(
    policy: ResizePolicy, height: np.ndarray, width: np.ndarray, cell: Sequence[int] = (1, 1, 1)
) -> np.ndarray:
    """(n, 3) of H, W and cells of content; the last is 0 for a size that the policy refuses."""
    found = policy.output_sizes(np.maximum(height, 1), np.maximum(width, 1))
    count = cells(1, found.content_height, found.content_width, cell=cell)
    return np.column_stack([found.height, found.width, count * (height * width > 0)])


def _frames_used(rule: Frames, available: int) -> int:
    try:
        return rule.used(available)
    except ValueError:  # reported when the sample's turn comes, with its key
        return 0


def _distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values in order, and each value's place among them."""
    ordered = np.sort(values)
    is_first = np.diff(ordered, prepend=-1) != 0
    distinct = ordered[is_first]
    if len(distinct) <= _FEW:
        return distinct, np.searchsorted(distinct, values)
    places = np.empty(len(values), np.int64)
    places[stable_order(values)] = np.cumsum(is_first) - 1
    return distinct, places
