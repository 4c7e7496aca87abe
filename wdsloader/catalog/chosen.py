"""A loader's batches of samples that the caller chooses, for tools that need no plan."""

from collections.abc import Generator, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from wdsloader.catalog.tables import follow_changes, forget_tars, planned_table
from wdsloader.dataset.open import Dataset
from wdsloader.fields.padded import Padded
from wdsloader.fields.settling import batch_fields, check_leads
from wdsloader.fields.table import BatchTable, Reading
from wdsloader.integrations.launchers import default_threads
from wdsloader.options.for_runtime import make_recipe, make_resources
from wdsloader.options.options import Options
from wdsloader.runtime.batch_job import BatchRequest
from wdsloader.runtime.feed import Delivery, Feed
from wdsloader.storage import FileChanged, Storage


class ChosenBatches:
    """Samples get the draws and variants that a loader of this one data set would give them.

    Dropout, packing, `pad_to`, `tokens` and `device` are left out. Nothing is reported or limited:
    each delivery's `outcome.failed` has the rows that did not decode.
    """

    def __init__(self, storage: Storage, dataset: Dataset, options: Options) -> None:
        self._storage, self._dataset, self._options = storage, dataset, options
        self.recipe = replace(
            make_recipe(options), dropout=(), prompt_dropout=0.0, layout=Padded,
            pad_to=None, tokens=(), on_device=False,
        )  # fmt: skip
        check_leads(dataset.fields, dataset.label)
        self.fields = batch_fields([(dataset.fields, dataset.layouts)], self.recipe)
        self._reading = Reading(dataset.name, dataset.fields, dataset.leading, self.recipe)

    def table(self, places: np.ndarray, passes: np.ndarray) -> BatchTable:
        """From the indexes alone. Index it to get the table of a batch."""
        return planned_table(
            self._storage, self._dataset, self._reading, places, passes, seed=self._options.seed
        )

    def batches(self, tables: Iterable[tuple[BatchTable, Any]]) -> Generator[Delivery, None, None]:
        """In order, each with its tag. A delivery has no batch if none of its rows decoded."""
        resources = make_resources(self._options)._replace(device=None)
        threads = resources.threads or default_threads(self._options.ranks_per_node)
        requests = (self._request(table, tag) for table, tag in tables)
        feed = Feed(requests, resources._replace(threads=threads), None, self._storage.close)
        try:
            while delivery := feed.take(0):
                yield delivery
        finally:
            feed.close()

    def _request(self, table: BatchTable, tag: Any) -> BatchRequest:
        canvases = table.rows["canvas"][~table.rows["failed"]]
        frames, height, width = canvases.max(axis=0, initial=1).tolist()
        origin = _ChosenRows(self, table.rows["place"], table.rows["pass"])
        shape = frames, height, width
        return BatchRequest(table, shape, self.fields, self._storage, origin, tag=tag)

    def table_after(
        self, changed: FileChanged, places: np.ndarray, passes: np.ndarray
    ) -> BatchTable:
        follow_changes(self._storage, [self._dataset], changed)
        table = self.table(places, passes)
        forget_tars(self._storage, table)
        return table


class _ChosenRows:
    """The `TableSource` of a chosen batch. A tool looks for takedowns when it commits."""

    def __init__(self, reader: ChosenBatches, places: np.ndarray, passes: np.ndarray) -> None:
        self._reader, self._places, self._passes = reader, places, passes

    def has_takedowns(self, table: BatchTable) -> bool:
        return False

    def table_now(self, changed: FileChanged | None) -> BatchTable:
        assert changed
        return self._reader.table_after(changed, self._places, self._passes)
