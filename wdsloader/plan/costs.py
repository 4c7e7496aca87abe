"""How many tokens a row takes, how many rows fit a batch, and what they cost the model.

A row's *shape* is its F, H and W, and then four numbers for each field in `tokens` that has a shape
of its own: how many it has, and their largest F, H and W. An array of L tokens is (L, 1, 1, 1).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wdsloader.plan.inputs import PlanOptions


def cells(frames: Any, height: Any, width: Any, *, cell: Sequence[int]) -> Any:
    """As in causal video VAEs, the first frame is a cell by itself. Takes numbers or arrays."""
    return (1 - (1 - frames) // cell[0]) * -(-height // cell[1]) * -(-width // cell[2])


def tokens_by_field(columns: Sequence[Any] | np.ndarray, options: PlanOptions) -> list[Any]:
    """Of a padded row: first those of the fields that have the batch's F, H and W, together."""
    frames, height, width = options.pad_to or columns[:3]
    cell, (moving, still) = options.token_size, options.aligned
    found = [moving * cells(frames, height, width, cell=cell)]
    if still:
        found[0] += still * cells(1, height, width, cell=cell)
    for at in range(3, len(columns), 4):
        found.append(
            columns[at] * cells(columns[at + 1], columns[at + 2], columns[at + 3], cell=cell)
        )
    return found


def tokens(shape: Any, options: PlanOptions) -> Any:
    """The tokens of a row that is padded to this shape, or to each of an array of them."""
    columns = np.asarray(shape, np.int64).T
    return sum(tokens_by_field(columns, options), np.zeros_like(columns[0]))


def constant_rows(options: PlanOptions) -> int | None:
    """The number of rows, if the options give every batch the same."""
    if options.one_shape:
        return None
    if options.max_tokens is None:
        return options.batch_size
    if options.pad_to is None or options.has_own_shapes:
        return None
    return int(capacity(options.pad_to, options))


def capacity(shape: Any, options: PlanOptions) -> Any:
    """How many rows of this shape, or of each of these, fit `max_tokens` and `batch_size`."""
    budget = min(options.max_tokens or 2**62, 2**62)
    return np.clip(budget // np.maximum(tokens(shape, options), 1), 1, options.batch_size)


def work(length: np.ndarray, options: PlanOptions) -> np.ndarray:
    """The model's work for rows of these lengths. Single float operations round alike anywhere."""
    return length * (1 + length / options.attention_tokens)
