"""An opened data set as the planner sees it."""

import json
from collections.abc import Sequence
from datetime import date, datetime
from functools import partial
from typing import Any

import numpy as np

from wdsloader.catalog.measurer import Measurer
from wdsloader.catalog.tables import planned_table
from wdsloader.dataset.format.columns import is_taken_down
from wdsloader.dataset.open import Dataset
from wdsloader.dataset.select.where import parse_where
from wdsloader.dataset.shards import Shards
from wdsloader.errors import DataError, logger
from wdsloader.options.for_plan import own_options, own_words
from wdsloader.plan.inputs import PlanSet
from wdsloader.plan.planner import Planner
from wdsloader.plan.state import Saved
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
        self._selections: dict[str, np.ndarray | None] = {}

    def identity(self, shards: int) -> str:
        if shards not in self._identities:
            self._identities[shards] = self.dataset.digest(shards)
        return self._identities[shards]

    def stand_in_for(self, filter: str) -> str:
        """The same conditions on the present version, or else the present filter.

        With no conditions, the present version tells enough: it has only lost rows, or gained some
        that can wait for the next pass.
        """
        where, _ = json.loads(filter)
        if not where or self._select(filter) is not None:
            return filter
        on_present_version = json.dumps([where, self.dataset.version])
        return self.filter if self._select(on_present_version) is None else on_present_version

    def selected_by(self, filter: str) -> np.ndarray:
        where, _ = json.loads(filter)
        for tried in (filter, json.dumps([where, self.dataset.version])):
            if (bits := self._select(tried)) is not None:
                return bits
        return self.selected

    def _select(self, filter: str) -> np.ndarray | None:
        """None if its version or one of its columns is gone."""
        if filter not in self._selections:
            where, version = json.loads(filter, object_hook=_read_date)
            try:
                bits = self.dataset.selected_by(self.storage, where, version)
                self._selections[filter] = self._without_takedowns(bits)
            except DataError:
                self._selections[filter] = None
        return self._selections[filter]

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
