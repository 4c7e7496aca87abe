"""For `precompute`: chosen samples, decoded with a Loader's recipe, in batches with no padding.

Each sample is decoded alone, and neighbours that turn out to have the same shapes are stacked. So
a clip that ends early, or a sample that fails, leaves no gap in a batch. This imports torch.
"""

import math
import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import astuple, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from wdsloader.catalog.chosen import ChosenBatches
from wdsloader.checks import check_int
from wdsloader.dataset.open import Dataset
from wdsloader.dataset.shards import Shards
from wdsloader.dataset.table import Table
from wdsloader.errors import Skip
from wdsloader.fields.field import Field, parse_fields
from wdsloader.fields.kind import BatchField
from wdsloader.fields.table import BatchTable
from wdsloader.geometry.policy import as_policy, behaviour, describe
from wdsloader.integrations.launchers import find_ranks
from wdsloader.options.loading import make_recipe, make_resources
from wdsloader.options.options import Options
from wdsloader.plan.sizing import planned_sizes, sample_draws
from wdsloader.runtime.feed import Delivery
from wdsloader.runtime.report import Reporter
from wdsloader.storage import ByteRange, Storage

_TXT = "_txt"  # a field that is read, and kept out of the batches
_TEXT_KINDS = ("text", "value")


class Run(NamedTuple):
    """Samples of one shard, by their place in the plan, that may be decoded in any order."""

    shard: int
    places: np.ndarray


class Item(NamedTuple):
    """`texts` has the stored bytes of `txt`, and of the members that text fields read."""

    run: int
    position: int  # in its run
    shard: str
    key: str
    texts: dict[str, bytes]
    skip: Skip | None


class Unpadded(NamedTuple):
    items: list[Item]
    batch: dict[str, Any] | None  # None for a sample that has a `skip`


class UnpaddedReader:
    """Takes a Loader's options. It needs no picture among the fields."""

    def __init__(self, shards: Shards, options: Mapping[str, Any]) -> None:
        self._given = given = Options(shards, **options)
        self.ranks = find_ranks(given.rank, given.world_size, given.ranks_per_node, given.group)
        self.reporter = Reporter(given.on_error, given.max_errors)
        self.storage = Storage(given.storage_options, given.transfer)
        self._seed = check_int("seed", given.seed, -(2**63))
        for name in ("batch_size", "max_tokens"):
            if getattr(given, name) is not None:
                check_int(name, getattr(given, name))
        self._resources = make_resources(given)
        self._recipe = replace(make_recipe(given), on_device=False, tokens=())
        fields = parse_fields(shards.fields or given.fields)
        txt = {_TXT: Field("txt", kind="bytes", optional=True)}
        self.dataset = dataset = Dataset(self.storage, replace(shards, fields=fields | txt))
        self.fields = {name: dataset.fields[name] for name in fields}
        self.text_fields = {n: f for n, f in self.fields.items() if f.kind in _TEXT_KINDS}
        self.read_columns = sorted({name for f in self.fields.values() for name in f.columns})
        self._chosen = ChosenBatches(self.storage, dataset, given)

    def describe_recipe(self) -> dict[str, str]:
        """What decides a batch's values, in words. Where a text comes from is left out."""
        recipe, given = self._recipe, self._given
        transform = getattr(given.transform, "__qualname__", None) or repr(given.transform)
        fields = {
            name: field.kind if name in self.text_fields else _describe_field(field)
            for name, field in sorted(self.fields.items())
        }
        return {
            "fields": ", ".join(f"{name}={field}" for name, field in fields.items()),
            "resize": _describe_policy(recipe.policy),
            "dtype and normalize": str(astuple(recipe.format)),
            "transform": re.sub(r" at 0x\w+", "", transform),
            "flip": str(recipe.flip),
            "jpeg_margin": str(float(given.jpeg_margin)),
            "frames": describe(given.frames),
            "patches": describe(recipe.patches),
            "prompt_bytes": describe(recipe.prompt_bytes),
            "seed": str(self._seed),
        }

    def whole_source(self) -> Table:
        """With the set's other tars too, if `data` names only some of those in a manifest."""
        source = self.dataset.table
        homes = {shard.home for shard in source.shards}
        home = homes.pop()
        if homes or not home.folder or len(source.shards) == len(home.manifest.shards):
            return source
        return source if source.joins else Table(home.shards())

    def rows(self, shard: int) -> np.ndarray:
        """The stored row of each of a shard's samples that suit the fields and `where`."""
        return self.dataset.views[0].rows(self.storage, shard)

    def pixels(self, shard: int) -> np.ndarray:
        """How many the recipe makes of each of those samples: a measure of their work."""
        rows = self.rows(shard).astype(np.uint64)
        if not self.dataset.leading:
            return np.ones(len(rows), np.int64)
        stored = self.dataset.views[0].shapes(self.storage, [(shard, 0, len(rows))])
        draws = sample_draws(self._seed, 0, 0, shard, rows)
        return planned_sizes(stored, self._recipe.policy, self._recipe.frames, lambda: draws)[:, 3]

    def batches(self, runs: Iterable[Run]) -> Generator[Unpadded, None, None]:
        """Run after run."""
        deliveries = self._chosen.batches(self._tables(runs))
        with closing(deliveries):
            for one in self._gather(deliveries):
                yield one._replace(batch=_moved(one.batch, self._resources.device))

    def _tables(self, runs: Iterable[Run]) -> Iterator[tuple[BatchTable, Any]]:
        for number, (shard, chosen) in enumerate(runs):
            places = self.dataset.starts[shard] + self.rows(shard)[chosen]
            table = self._chosen.table(places, np.zeros_like(places))
            samples = [table[row : row + 1] for row in range(len(table))]
            for position in sorted(range(len(table)), key=lambda n: _shapes(samples[n])):
                yield samples[position], (number, position, samples[position])

    def _gather(self, deliveries: Iterable[Delivery]) -> Iterator[Unpadded]:
        items: list[Item] = []
        rows: list[dict[str, Any]] = []
        form = None
        for delivery in deliveries:
            run, position, table = delivery.tag
            self.reporter.batch(delivery.outcome, 0)
            skip, own = delivery.outcome.failed.get(0), table.rows[0]
            item = Item(
                run, position, own["shard"], own["key"], {} if skip else self._texts(table), skip
            )
            row = delivery.batch and _cropped(delivery.batch, self._chosen.fields)
            if row:
                del row[_TXT]
            if rows and (run != items[0].run or (row and _form(row) != form)):
                yield Unpadded(items, _stacked(rows))
                items, rows = [], []
            if not row:
                yield Unpadded([item], None)
                continue
            items, rows, form = [*items, item], [*rows, row], _form(row)
            if len(rows) == self._most_rows(own["size"].tolist()):
                yield Unpadded(items, _stacked(rows))
                items, rows = [], []
        if rows:
            yield Unpadded(items, _stacked(rows))

    def _texts(self, table: BatchTable) -> dict[str, bytes]:
        members = [
            m for name in (_TXT, *self.text_fields) for m in table.members[name][0] if m["present"]
        ]
        ranges = [
            ByteRange(m["tar"][0], int(m["offset"]), int(m["length"]), *m["tar"][1:])
            for m in members
        ]
        return {
            member["form"].suffix.partition(":")[0]: bytes(pending.result())
            for member, pending in zip(members, self.storage.fetch(ranges), strict=True)
        }

    def _most_rows(self, size: Sequence[int]) -> int:
        rows, budget = self._given.batch_size, self._given.max_tokens
        if budget is None:
            return rows or 1
        t, h, w = self._recipe.token_size
        frames, height, width = size
        tokens = (1 + math.ceil((frames - 1) / t)) * math.ceil(height / h) * math.ceil(width / w)
        return max(1, min(rows or budget, budget // tokens))


def _describe_field(field: Field) -> str:
    return describe(replace(field, null=None, resize=None)) + (
        f" with {_describe_policy(as_policy(field.resize))}" if field.resize else ""
    )


def _describe_policy(policy: Any) -> str:
    return " ".join(filter(None, [describe(policy), behaviour(policy)]))


def _shapes(table: BatchTable) -> tuple[Any, ...]:
    """Brings together the samples that will probably have the same shapes."""
    single = [name for name, field in table.readings[0].fields.items() if not field.is_pattern]
    pictures = [table.extents(name).tolist() for name in single if name in table.pictures]
    arrays = [form.shape for name in single for form in table.members[name]["form"][0] if form]
    return table.rows["size"].tolist(), pictures, arrays


def _cropped(batch: dict[str, Any], fields: Mapping[str, BatchField]) -> dict[str, Any]:
    """A batch of one row without padding. References become a list, and an absent field None."""
    whole, batch["mask"] = batch["mask"], _content(batch["mask"], batch["mask"])
    for name, field in fields.items():
        value = batch[name]
        mask = batch.pop(f"{name}_mask") if field.kind.has_mask(field) else None
        if field.many:
            slots = zip(value[0], mask[0], strict=True)  # type: ignore[index]
            batch[name] = [[_content(one, own).contiguous() for one, own in slots if own.any()]]
        elif mask is None:
            batch[name] = _content(value, whole) if isinstance(value, torch.Tensor) else value
        elif not mask.any():
            batch[name] = None
        elif field.kind.name in ("array", "audio"):
            batch[f"{name}_mask"] = mask
        else:
            batch[name], batch[f"{name}_mask"] = _content(value, mask), _content(mask, mask)
    return batch


def _content(pixels: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    mask = mask.reshape(mask.shape[-3:])
    frames, height, width = (int(line.sum()) for line in (mask[:, 0, 0], mask[0, :, 0], mask[0, 0]))
    return pixels[..., :frames, :height, :width]


def _form(row: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: (value.shape[1:], value.dtype) if isinstance(value, torch.Tensor) else type(value)
        for name, value in row.items()
    }


def _stacked(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    batch = dict(rows[0])
    for name, first in batch.items():
        values = [row[name] for row in rows]
        if name in ("image_grid_row", "video_grid_row"):
            values = [value + number for number, value in enumerate(values)]
        if isinstance(first, torch.Tensor):
            batch[name] = torch.cat(values)
        elif isinstance(first, list) and name != "scales":
            batch[name] = [entry for value in values for entry in value]
    return batch


def _moved(value: Any, device: torch.device | None) -> Any:
    if device is None:
        return value
    if isinstance(value, dict):
        return {name: _moved(one, device) for name, one in value.items()}
    if isinstance(value, list):
        return [_moved(one, device) for one in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value
