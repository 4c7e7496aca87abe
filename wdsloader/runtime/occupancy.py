"""How many tokens a batch has, how much of it is padding, and how many pairs were made to fit."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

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


def measure_usage(rows: BatchRows, columns: Mapping[str, BatchColumn]) -> tuple[Usage, list[int]]:
    """Also gives each row's tokens, which are 0 for a filler."""
    recipe, valid = rows.recipe, rows.valid.tolist()
    leading = [columns[name] for name in rows.readings[0].leading]
    if recipe.tokens:
        tokens, room = _counted([columns[name] for name in recipe.tokens], recipe.token_size)
        content = tokens
    else:
        sizes = list(map(tuple, rows.sizes.tolist()))
        tokens_of = {size: cells(*size, cell=recipe.token_size) for size in set(sizes)}
        tokens = list(map(tokens_of.__getitem__, sizes))
        if leading and not leading[0].field.kind.is_aligned:  # Latents have shapes of their own.
            content, room = _counted(leading, _CELL)
        else:
            content, room = list(map(math.prod, sizes)), math.prod(rows.shape)
    tokens = list(map(operator.mul, tokens, valid))
    total = sum(itertools.compress(content, valid))
    usage = Usage(
        content=total,
        padded=total if recipe.pack and recipe.tokens else sum(valid) * room,
        tokens=sum(tokens),
        stretched=sum(itertools.compress(rows.table.rows["stretched"].tolist(), valid)),
        cropped=sum(itertools.compress(rows.table.rows["cropped"].tolist(), valid)),
    )
    return usage, tokens


def _counted(columns: Sequence[BatchColumn], cell: Sequence[int]) -> tuple[list[int], int]:
    """The cells that each row has in these fields, and those that it is padded to."""
    own, rooms = zip(*[column.cells(cell) for column in columns], strict=True)
    return list(map(sum, zip(*own, strict=True))), sum(rooms)
