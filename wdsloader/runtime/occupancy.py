"""How many tokens a batch has, how much of it is padding, and how many pairs were made to fit."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wdsloader.fields.kind import BatchColumn
from wdsloader.fields.rows import BatchRows
from wdsloader.plan.costs import cells

_CELL = (1, 1, 1)


class Usage(NamedTuple):
    """Of the valid rows. Padding is in tokens if the recipe names their fields, else in cells."""

    content: int = 0
    padded: int = 0
    tokens: int = 0
    stretched: int = 0
    cropped: int = 0


def measure_usage(rows: BatchRows, columns: Mapping[str, BatchColumn]) -> tuple[Usage, np.ndarray]:
    """Also gives each row's tokens, which are 0 for a filler."""
    recipe, valid = rows.recipe, len(rows) - len(rows.invalid)
    fitted = [int(rows.table.rows[how][rows.valid].sum()) for how in ("stretched", "cropped")]
    if recipe.tokens:
        tokens, room = _counted([columns[name] for name in recipe.tokens], recipe.token_size)
        tokens *= rows.valid
        total = int(tokens.sum())
        return Usage(total, total if recipe.pack else valid * room, total, *fitted), tokens
    sizes = rows.sizes()
    tokens = cells(*sizes.T, cell=recipe.token_size) * rows.valid
    leading = [columns[name] for name in rows.readings[0].leading]
    if leading and not leading[0].field.kind.is_aligned:  # Latents have shapes of their own.
        content, room = _counted(leading, _CELL)
    else:
        content, room = sizes.prod(axis=1), math.prod(rows.shape)
    return Usage(int(content @ rows.valid), valid * room, int(tokens.sum()), *fitted), tokens


def _counted(columns: Sequence[BatchColumn], cell: Sequence[int]) -> tuple[Any, int]:
    """The cells that each row has in these fields, and those that it is padded to."""
    extents, rooms = zip(*[column.extents() for column in columns], strict=True)
    count, *sides = np.concatenate(extents, axis=1).T
    room = sum(
        [slots * cells(*shape, cell=cell) for slots, *shape in map(np.ndarray.tolist, rooms)]
    )
    return (count * cells(*sides, cell=cell)).sum(axis=0), room
