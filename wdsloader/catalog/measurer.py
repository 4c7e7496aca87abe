"""What the plan is told of a loader's opened data sets."""

import functools
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from wdsloader.dataset.open import Dataset
from wdsloader.dataset.shards import Shards
from wdsloader.fields.kind import BatchField
from wdsloader.fields.measuring import has_batch_shape, measure_samples, measured_fields
from wdsloader.fields.recipe import Recipe
from wdsloader.fields.table import Reading
from wdsloader.geometry.draws import Draws
from wdsloader.geometry.policy import as_policy, behaviour, describe
from wdsloader.options.loading import crops_leftovers, with_own
from wdsloader.plan.ordering import ranges, run_starts
from wdsloader.plan.sizing import sample_draws
from wdsloader.plan.types import DatasetCounts, PlanOptions, Slice, Version
from wdsloader.storage import Storage

_AT_ONCE = 2**18  # samples, since each member of each takes memory while they are measured


class Measurer:
    """`options` are the loader's, with what only the fields can tell."""

    def __init__(
        self,
        storage: Storage,
        datasets: Sequence[Dataset],
        sets: Sequence[Shards],
        fields: Mapping[str, BatchField],
        recipes: Sequence[Recipe],
        options: PlanOptions,
    ) -> None:
        self._storage, self._datasets, self._sets, self._fields = storage, datasets, sets, fields
        leading = tuple(dict.fromkeys(name for dataset in datasets for name in dataset.leading))
        names = options.tokens or (leading if recipes[0].pack else ())
        _check_tokens(names, fields, options)
        _check_weights(options, {one.name: one.weight for one in datasets})
        self.readings = [  # by stage, and then by data set
            [
                Reading(d.name, d.fields, d.leading, with_own(replace(recipe, tokens=names), own))
                for d, own in zip(datasets, sets, strict=True)
            ]
            for recipe in recipes
        ]
        for reading in (one for stage in self.readings for one in stage):
            for name in reading.fields:
                fields[name].kind.check(fields[name], fields, reading.recipe)
        aligned = [fields[n] for n in names if has_batch_shape(fields[n], fields, options)]
        own_shapes = [name for name in names if name not in (field.name for field in aligned)]
        self._own_shapes = [] if options.pack else own_shapes
        stills = sum(field.still for field in aligned)
        self.options = replace(
            options,
            tokens=names,
            aligned=(len(aligned) - stills, stills) if names else (1, 0),
            has_own_shapes=bool(self._own_shapes),
        )
        if details := [part for one in self.readings[0] for part in _details(one, self.options)]:
            words = f"{zlib.crc32(ascii(details).encode()):08x}"
            sizing = {**options.sizing, "the checksum of fields' own resizes and nulls": words}
            self.options = replace(self.options, sizing=sizing)

    def at_version(self, number: int, version: Version) -> DatasetCounts:
        return self.counts(number, self._datasets[number].view(self._storage, version))

    def counts(self, number: int, view: int) -> DatasetCounts:
        dataset, shards = self._datasets[number], self._sets[number]
        one = dataset.views[view]
        version = one.version if max(one.version, default=1) > 1 else ()
        own: dict[str, Any] = {"batch_size": shards.batch_size} if shards.batch_size else {}
        if shards.resize is not None:
            own["crop_leftovers"] = crops_leftovers(as_policy(shards.resize), self.options)
        return DatasetCounts(
            dataset.name,
            one.counts,
            dataset.weight,
            one.identity,
            version,
            view,
            shards.repeats,
            own,
        )

    def measure(self, slices: Sequence[Slice], stage: int = 0) -> np.ndarray:
        by_view: dict[tuple[int, int], list[int]] = defaultdict(list)
        for position, one in enumerate(slices):
            by_view[one.dataset, one.view].append(position)
        lengths = np.array([one.stop - one.start for one in slices], np.int64)
        starts, table = run_starts(lengths), np.zeros((0, 4), np.int64)
        for positions in map(np.array, by_view.values()):
            edges = np.flatnonzero(np.diff(np.cumsum(lengths[positions]) // _AT_ONCE)) + 1
            for some in np.split(positions, edges if self.options.tokens else []):
                found = self._measure([slices[position] for position in some], stage)
                if len(some) == len(slices):
                    return found
                if not len(table):
                    table = np.empty((lengths.sum(), found.shape[1]), np.int64)
                table[ranges(starts[some], lengths[some])] = found
        return table

    def _measure(self, slices: Sequence[Slice], stage: int) -> np.ndarray:
        """Slices of one version of one data set."""
        number, own = slices[0].dataset, [one[2:5] for one in slices]
        view = self._datasets[number].views[slices[0].view]
        return measure_samples(
            view.shapes(self._storage, own),
            functools.partial(view.extents, self._storage, own),
            functools.partial(self._draws, slices),
            self.readings[stage][number],
            self._fields,
            self._own_shapes,
            self.options,
        )

    def _draws(self, slices: Sequence[Slice]) -> Draws:
        table = np.array(slices, np.int64)
        start, lengths = table[:, 3], table[:, 4] - table[:, 3]
        places = np.repeat(table[:, :3].astype(np.uint64), lengths, axis=0)
        rows = ranges(start, lengths).astype(np.uint64)
        dataset, pass_number, shard = places.T
        return sample_draws(self.options.seed, dataset, pass_number, shard, rows)

    def shown(self, shape: tuple[int, ...]) -> tuple[Any, ...]:
        """A batch's shape in the plan, as `Loader.shapes` gives it."""
        own: list[tuple[int, ...]] = []
        for number, name in enumerate(self._own_shapes, 1):
            field, (count, *sides) = self._fields[name], shape[4 * number : 4 * number + 4]
            if field.kind.name == "array":
                own.append((count,))
            else:
                own.append(tuple(max(n, 1) for n in [count] * field.many + sides))
        return *shape[:4], *own


def _details(reading: Reading, options: PlanOptions) -> list[Any]:
    """What else changes the shapes that the plan sees, for a state to compare."""
    details: list[Any] = []
    for name in sorted(reading.fields.keys() & measured_fields(reading, options)):
        field, recipe = reading.fields[name], reading.recipe
        if field.resize is not None:
            details += [name, describe(field.resize), behaviour(as_policy(field.resize))]
        if field.null is not None:
            details += [name, tuple(np.shape(field.null)), describe(recipe.dropout)]
            details += [recipe.prompt_dropout] * (name == "prompt")
    return details


def _check_tokens(
    names: Sequence[str], fields: Mapping[str, BatchField], options: PlanOptions
) -> None:
    for name in names:
        if name not in fields:
            raise ValueError(f"tokens names {name!r}, but the fields are {', '.join(fields)}")
        if not fields[name].kind.has_tokens:
            raise ValueError(
                f"tokens names {name!r}, which is of kind {fields[name].kind.name}. Only pictures, "
                "latents and arrays have tokens: name a text's stored embedding or ids"
            )
    for key, is_added in (("tokens", names), ("stage", options.stages is not None)):
        if is_added and key in fields:
            raise ValueError(f"with these options {key!r} is a batch key; rename the field")


def _check_weights(options: PlanOptions, given: Mapping[str, float | None]) -> None:
    for stage in options.stages or ():
        where = f"the stage at step {stage.step}"
        for name in stage.weights.keys() - given.keys():
            raise ValueError(f"{where} weighs {name!r}, but the data sets are {', '.join(given)}")
        weights = {**given, **stage.weights}
        if stage.weights and None in weights.values():
            raise ValueError(f"{where} must weigh every data set, since they have no weights yet")
        if stage.weights and not any(weights.values()):
            raise ValueError(f"{where} must leave at least one weight above 0")
