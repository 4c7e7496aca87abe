"""What `stats` gathers of a column, shard by shard and in bounded memory."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsloader.dataset.format.column_types import is_number_type

_MAX_CATEGORIES = 50
_PERCENTS = (1, 5, 25, 50, 75, 95, 99)
_MOST_KEPT = 2_000_000  # numbers of one column; past that, quantiles come from a random share


class ColumnSummary:
    def __init__(self) -> None:
        self._type, self._samples, self._numbers, self._sum = "null", 0, 0, 0.0
        self._extremes: list[Any] = []
        self._values: Counter[str] = Counter()
        self._kept: list[np.ndarray] = []
        self._share, self._random = 1.0, np.random.default_rng(0)

    def add(self, column: pa.ChunkedArray) -> None:
        column = column.drop_null()
        if len(column) or not self._samples:
            self._type = str(column.type)
        self._samples += len(column)
        if is_number_type(column.type):
            numbers = np.asarray(column)
            numbers = numbers[np.isfinite(numbers)]
            if len(numbers):
                self._add_numbers(numbers)
        elif pa.types.is_temporal(column.type) and len(column):
            self._extremes += map(str, pc.min_max(column).as_py().values())
        elif len(self._values) <= _MAX_CATEGORIES:
            self._values.update(map(str, column.to_pylist()))

    def _add_numbers(self, numbers: np.ndarray) -> None:
        self._numbers += len(numbers)
        self._sum += float(numbers.sum(dtype=np.float64))
        self._extremes += [numbers.min().item(), numbers.max().item()]
        self._kept.append(numbers[self._random.random(len(numbers)) < self._share])
        while self._numbers * self._share > _MOST_KEPT:
            self._share /= 2
            self._kept = [part[self._random.random(len(part)) < 0.5] for part in self._kept]

    def describe(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"type": self._type, "samples": self._samples}
        if self._extremes:
            mean = {}
            if self._numbers:
                mean = {"mean": self._sum / self._numbers}
            facts |= {"min": min(self._extremes), **mean, "max": max(self._extremes)}
        elif 0 < len(self._values) <= _MAX_CATEGORIES:
            facts["values"] = dict(self._values.most_common())
        return facts

    def quantiles(self) -> dict[str, float]:
        if not self._kept:
            return {}
        found = np.percentile(np.concatenate(self._kept, dtype=np.float64), _PERCENTS).tolist()
        return {f"{percent}%": value for percent, value in zip(_PERCENTS, found, strict=True)}
