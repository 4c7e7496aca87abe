"""Turns planned batches into requests for the runtime, many at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from wdsloader.catalog.catalog import Catalog
from wdsloader.catalog.tables import follow_changes, forget_tars, planned_table
from wdsloader.errors import DataError
from wdsloader.fields.table import BatchTable, interleaved, shown_rows
from wdsloader.geometry.draws import mix
from wdsloader.plan.position import PlannedBatch, Position
from wdsloader.runtime.batch_job import BatchRequest
from wdsloader.runtime.collate import identify
from wdsloader.storage import FileChanged

_ROWS_TOGETHER = 256  # Each call into NumPy then serves several batches.
_STAND_INS_TRIED = 256

# A batch, and the epoch that the trainer must have reached before the next is planned.
Gated = tuple[PlannedBatch, int]


def requests(catalog: Catalog, batches: Iterable[Gated]) -> Iterator[BatchRequest]:
    for (batch, gate), table in _with_tables(catalog, batches):
        rows = _PlannedRows(catalog, batch)
        stand_ins = _stand_ins(catalog, batch, table.rows["draws"].item(0))
        yield BatchRequest(
            table, batch.shape, catalog.fields, catalog.storage, rows, stand_ins, batch, gate
        )


def describe(
    catalog: Catalog, batches: Iterable[PlannedBatch], encode: Callable[[Position], str]
) -> Iterator[dict[str, Any]]:
    """The keys of these batches that the indexes alone can tell."""
    for (batch, _), table in _with_tables(catalog, ((batch, 0) for batch in batches)):
        rows = table.rows
        keys = identify(table, ~(rows["failed"] | rows["filler"]))
        keys["size"] = torch.from_numpy(rows["size"][shown_rows(rows["failed"])])
        if catalog.measurer.options.tokens:
            keys["tokens"] = torch.from_numpy(batch.tokens.astype(np.int64)) * keys["valid"]
        yield keys | planned_keys(catalog, batch, encode)


def planned_keys(
    catalog: Catalog, batch: PlannedBatch, encode: Callable[[Position], str]
) -> dict[str, Any]:
    """The batch keys that come from the plan."""
    keys = {"loss_weight": batch.loss_weight, "state": encode(batch.after)}
    if catalog.options.stages is not None:
        keys["stage"] = batch.stage
    return keys


def _with_tables(catalog: Catalog, batches: Iterable[Gated]) -> Iterator[tuple[Gated, BatchTable]]:
    for group in _groups(batches):
        try:
            table, start = _table(catalog, [batch for batch, _ in group]), 0
        except DataError:  # It is raised when the turn of its own batch has come.
            yield from ((one, _table(catalog, [one[0]])) for one in group)
            continue
        for one in group:
            stop = start + len(one[0].valid)
            yield one, table[start:stop]
            start = stop


def _groups(batches: Iterable[Gated]) -> Iterator[list[Gated]]:
    """Of one stage, and never past an epoch's end. The first are small, for a quick start."""
    group: list[Gated] = []
    rows, most_rows, epoch = 0, 1, None
    try:
        for batch, gate in batches:
            if group and batch.stage != group[0][0].stage:
                yield group
                group, rows = [], 0
            group.append((batch, gate))
            rows += len(batch.valid)
            if rows >= most_rows or batch.ends_epoch or gate != epoch:
                yield group
                group, most_rows, rows = [], min(max(most_rows, 2 * rows), _ROWS_TOGETHER), 0
            epoch = gate
    except Exception:  # The planner's. The batches before it are good.
        if group:
            yield group
        raise
    if group:
        yield group


def _table(catalog: Catalog, batches: Sequence[PlannedBatch]) -> BatchTable:
    """Of batches of one stage, one after another."""
    numbers, places, passes, valid, sizes = (
        np.concatenate([getattr(batch, column) for batch in batches])
        for column in ("dataset", "place", "pass_number", "valid", "size")
    )
    readings, parts = catalog.measurer.readings[batches[0].stage], []
    for number in set(numbers.tolist()):
        own, dataset = np.flatnonzero(numbers == number), catalog.datasets[number]
        table = planned_table(
            catalog.storage, dataset, readings[number], places[own], passes[own],
            seed=catalog.options.seed, number=number,
        )  # fmt: skip
        _hold_to_plan(catalog, number, table, sizes[own])
        parts.append((own, table))
    if len(readings) > 1:
        table = interleaved(parts, readings, catalog.fields)
    table.rows["filler"] |= ~valid
    return table


def _hold_to_plan(catalog: Catalog, number: int, table: BatchTable, planned: np.ndarray) -> None:
    """A row that is not of the planned size would not fit its batch."""
    rows, dataset = table.rows, catalog.datasets[number]
    for row in np.flatnonzero(~rows["failed"] & (rows["canvas"] != planned).any(axis=1)).tolist():
        found, wanted = tuple(rows["canvas"][row].tolist()), tuple(planned[row].tolist())
        sample = catalog.storage, rows["place"][row : row + 1], rows["turn"][row : row + 1]
        if dataset.shapes(*sample) == dataset.gather(*sample).shape:
            raise DataError(
                f"{table.describe(row)} was planned as {wanted} but is {found}: the resize policy "
                "gives one picture varying sizes."
            )
        cause = (
            f"is not the size that it was planned with: {found}, not {wanted}. It was indexed "
            "again, or the shapes file is damaged, which `wdsloader index` mends"
        )
        table.fail(row, dataset.leading[0], cause)
    rows["size"][rows["failed"]] = planned[rows["failed"]]


class _PlannedRows:
    """The `TableSource` of a planned batch."""

    def __init__(self, catalog: Catalog, batch: PlannedBatch) -> None:
        self._catalog, self._batch = catalog, batch

    def has_takedowns(self, table: BatchTable) -> bool:
        catalog, batch = self._catalog, self._batch
        for number in set(batch.dataset.tolist()):
            own = batch.dataset == number
            taken = catalog.datasets[number].taken_down(catalog.storage, table.rows["place"][own])
            if taken is not None:
                is_known = table.rows["failed"][own] & table.rows["filler"][own]
                if (taken & ~is_known).any():
                    return True
        return False

    def table_now(self, changed: FileChanged | None) -> BatchTable:
        catalog, batch = self._catalog, self._batch
        datasets = [catalog.datasets[number] for number in set(batch.dataset.tolist())]
        if changed:
            follow_changes(catalog.storage, datasets, changed)
        table = _table(catalog, [batch])
        if changed:
            forget_tars(catalog.storage, table)
        return table


def _stand_ins(catalog: Catalog, batch: PlannedBatch, key: int) -> Iterator[BatchTable]:
    """Samples from all over the data, fixed by the batch, so that any worker finds the same."""
    readings = catalog.measurer.readings[batch.stage]
    numbers = list(range(len(catalog.datasets)))
    if catalog.plan_options.in_stage(batch.stage).apart:
        numbers = [int(batch.dataset[0])]
    shards = [(n, shard) for n in numbers for shard in range(len(catalog.datasets[n].counts))]
    counts = np.concatenate([catalog.datasets[number].counts for number in numbers])
    ends, total = np.cumsum(counts), int(counts.sum())
    tried = min(total, _STAND_INS_TRIED)
    within = batch.shape[0], int(batch.size[0, 1]), int(batch.size[0, 2])
    for attempt in np.argsort(mix(key, np.arange(tried, dtype=np.uint64))).tolist():
        position = (key + attempt * total // tried) % total
        found = int(np.searchsorted(ends, position, side="right"))
        number, shard = shards[found]
        dataset = catalog.datasets[number]
        row = np.flatnonzero(dataset.selected(shard))[position - int(ends[found] - counts[found])]
        table = planned_table(
            catalog.storage, dataset, readings[number], dataset.starts[[shard]] + row,
            np.zeros(1, np.int64), seed=catalog.options.seed, number=number, within=within,
        )  # fmt: skip
        if not table.rows["failed"][0]:
            yield interleaved([(np.arange(1), table)], readings, catalog.fields)
