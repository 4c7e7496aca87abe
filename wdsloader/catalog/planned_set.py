"""An opened data set as the planner sees it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime
from functools import partial
from typing import Any

import numpy as np

from wdsloader.catalog.measurer import Measurer
from wdsloader.catalog.tables import planned_table
from wdsloader.dataset.open import Dataset
from wdsloader.dataset.select.where import parse_where
from wdsloader.dataset.shards import Shards
from wdsloader.dataset.table import is_taken_down
from wdsloader.errors import DataError, logger
from wdsloader.options.planning import own_options, own_words
from wdsloader.plan.planner import Planner
from wdsloader.plan.state import Saved
from wdsloader.plan.types import PlanSet
from wdsloader.runtime.report import Reporter
from wdsloader.storage import Storage


class PlannedSet(PlanSet):
    def __init__(
        self,
        storage: Storage,
        dataset: Dataset,
        shards: Shards,
        measurer: Measurer,
        number: int,
        reporter: Reporter,
    ) -> None:
        super().__init__(
            name=dataset.name,
            rows=dataset.samples,
            selected=dataset.selected_bits(),
            weight=dataset.weight,
            repeats=shards.repeats,
            options=own_options(shards, measurer.options),
            words=own_words(shards) | measurer.words_of(number),
            filter=_write_filter(shards, dataset.version),
        )
        self.storage, self.dataset, self.shards = storage, dataset, shards
        self.measurer, self._number, self._reporter = measurer, number, reporter
        self._passed_over: str | None = None  # the first unusable sample, and why
        self._identities: dict[int, str] = {}
        self._selections: dict[str, np.ndarray] = {}

    def identity(self, shards: int) -> str:
        if shards not in self._identities:
            self._identities[shards] = self.dataset.digest(shards)
        return self._identities[shards]

    def selected_by(self, filter: str) -> np.ndarray:
        if filter not in self._selections:
            self._selections[filter] = self._select(filter)
        return self._selections[filter]

    def _select(self, filter: str) -> np.ndarray:
        """The present version stands in for one that is gone, and then the present filter."""
        where, version = json.loads(filter, object_hook=_read_date)
        for tried in (version, self.dataset.version):
            with suppress(DataError):
                return self._without_takedowns(self.dataset.selected_by(self.storage, where, tried))
        return self.selected

    def _without_takedowns(self, bits: np.ndarray) -> np.ndarray:
        differing = np.flatnonzero(bits & ~self.selected)
        lost = np.unpackbits((bits & ~self.selected)[differing]).reshape(-1, 8)
        byte, bit = np.nonzero(lost)
        status = self.dataset.table.status(self.storage, differing[byte] * 8 + bit)
        lost[byte, bit] = is_taken_down(status)
        bits[differing] &= ~np.packbits(lost)
        return bits

    def measure(self, places: np.ndarray, passes: np.ndarray, stage: int) -> np.ndarray:
        return self.measurer.measure(self._number, places, passes, stage)

    def name_sample(self, place: int) -> str:
        found = self.dataset.gather(self.storage, np.array([place]))
        return f"{found.shard[0]}: sample {found.key[0] or '(since removed)'}"

    def name_refusal(self, places: np.ndarray, passes: np.ndarray, stage: int) -> str:
        """The first of these samples, and why `resize` or `frames` refuses it."""
        reading, seed = self.measurer.readings[stage][self._number], self.measurer.options.seed
        table = planned_table(
            self.storage, self.dataset, reading, places[:1], passes[:1],
            seed=seed, number=self._number,
        )  # fmt: skip
        return str(table.rows["skip"][0] or f"{table.describe(0)} can't be resized")

    def report_drawn(self, drawn: int, places: np.ndarray, passes: np.ndarray, stage: int) -> None:
        if len(places) and self._passed_over is None:
            example = self.name_refusal(places, passes, stage)
            if self._reporter.raises:
                raise DataError(example)
            self._passed_over = example
            logger.warning(
                "%s. A resampled stream passes over such samples, which are %.3g%% of those "
                "drawn from %r.", example, 100 * len(places) / drawn, self.name,
            )  # fmt: skip
        self._reporter.losses.count_drawn(self.name, len(places), drawn, self._passed_over)


def upgrade_state(sets: Sequence[PlannedSet], text: str, planner: Planner) -> Saved:
    """A state of an earlier format, in today's."""
    from wdsloader.legacy.states.convert import OpenedSet, convert_state  # Few runs need it.

    opened = [
        OpenedSet(
            one.shards,
            one.dataset.fields,
            one.dataset.table,
            one.dataset.version,
            partial(one.measurer.table_of, number),
        )
        for number, one in enumerate(sets)
    ]
    return convert_state(sets[0].storage, opened, text, planner)


def _write_filter(shards: Shards, version: Sequence[int]) -> str:
    """The same text on every rank, whatever order a set of values has there."""
    where = [
        (column, op, sorted(value, key=repr) if isinstance(value, list) else value)
        for column, op, value in parse_where(shards.where)
    ]
    return json.dumps([where, version], default=_write_value)


def _write_value(value: Any) -> Any:
    if isinstance(value, date):
        return {"time" if isinstance(value, datetime) else "date": value.isoformat()}
    if isinstance(value, np.generic):
        return value.item()
    return str(value)


def _read_date(written: dict[str, str]) -> Any:
    if "time" in written:
        return datetime.fromisoformat(written["time"])
    if "date" in written:
        return date.fromisoformat(written["date"])
    return written
