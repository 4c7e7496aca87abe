"""Narrows a Loader's data to the samples asked for, and looks up their columns."""

from dataclasses import replace
from typing import Any

from shard_tools.cli.conditions import WhereOption, parse_conditions
from shard_tools.cli.console import warn
from shard_tools.edit.find_samples import find_samples
from shard_tools.tables.formats import python_values
from shard_tools.tables.listings import SampleList
from wdsloader import DataError, Shards
from wdsloader.dataset.format.columns import LIVE
from wdsloader.dataset.open import Dataset
from wdsloader.dataset.resolve.resolver import open_set
from wdsloader.dataset.select.held_out import SPLIT
from wdsloader.dataset.select.where import Condition, parse_where
from wdsloader.dataset.shards import split_data
from wdsloader.dataset.table import Table
from wdsloader.legacy.computed import OLD_STAMP
from wdsloader.storage import Storage, redact


def narrowed(options: dict[str, Any], keys: list[str] | None, where: WhereOption) -> dict[str, Any]:
    """The options for one pass over those samples. They must meet a recipe's `where` too."""
    sets, missing = [], set(keys or ())
    with Storage(options.get("storage_options"), options.get("transfer")) as storage:
        for shards in split_data(options["data"]):
            table = open_shards(storage, shards)
            conditions = [*parse_where(shards.where), *(parse_conditions(where) or ())]
            conditions += on_any_side(table)
            if keys:
                found = _stored_keys(storage, table, keys)
                missing -= set(found.values())
                conditions.append(("key", "in", list(found)))
            own = replace(
                shards, where=conditions, weight=None, fields=shards.fields or options.get("fields")
            )
            if Dataset(storage, own).counts.any():
                sets.append(own)
    if missing:
        warn(f"no sample has the key {', '.join(sorted(missing))}, or it has been removed")
    if not sets:
        raise DataError("no usable sample is left by --key, --where and the recipe's own `where`")
    return options | {"data": sets, "resampled": False, "batches_per_epoch": None}


def on_any_side(table: Table) -> list[Condition]:
    """A condition that every sample meets, and that keeps a Loader from holding any out."""
    return [Condition(SPLIT, "not in", [])] if SPLIT in table.columns else []


def _stored_keys(storage: Storage, data: Table, keys: list[str]) -> dict[str, str]:
    """Each key as the set spells it, with the user's spelling."""
    listing = SampleList(storage, keys, None, ["key"], bare=True)
    matches = find_samples(storage, data, listing, ["key"])
    matches = matches.take(data.status(storage, matches.place) == LIVE)
    stored = data.keys(storage, matches.place)
    return {key: keys[name] for key, name in zip(stored, matches.name.tolist(), strict=True)}


def open_shards(storage: Storage, shards: Shards) -> Table:
    return open_set(storage, shards.data, version=shards.version, index=shards.index)


class ColumnFinder:
    """Gives a sample's columns from its shard and key, without the hashes, which say nothing."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._storage = Storage(options.get("storage_options"), options.get("transfer"))
        sets = [open_shards(self._storage, shards) for shards in split_data(options["data"])]
        self._shards = {redact(url): (one, n) for one in sets for n, url in enumerate(one.urls)}

    def __call__(self, shard: str, key: str) -> dict[str, Any]:
        if shard not in self._shards:
            return {}
        data, number = self._shards[shard]
        table = next(data.contents(self._storage, None, [number])).table
        row = table["key"].index(key).as_py()
        names = table.column_names[1:] if row >= 0 else []
        names = [name for name in names if not name.endswith("_hash") and name != OLD_STAMP]
        values = {name: python_values(table[name][row : row + 1])[0] for name in names}
        return {name: value for name, value in values.items() if value is not None}
