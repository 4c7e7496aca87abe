"""The shapes and tokens that a loader's samples will have, worked out from the indexes."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from wdsloader.dataset.open import Dataset
from wdsloader.dataset.shards import Shards
from wdsloader.fields.kind import BatchField
from wdsloader.fields.measuring import has_batch_shape, measure_samples, measured_fields
from wdsloader.fields.recipe import Recipe
from wdsloader.fields.table import Reading
from wdsloader.geometry.draws import Draws, turns
from wdsloader.geometry.policy import as_policy, behaviour, describe
from wdsloader.options.for_runtime import with_own
from wdsloader.plan.inputs import PlanOptions
from wdsloader.plan.sizing import sample_draws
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
        self._storage, self._datasets, self._fields = storage, datasets, fields
        leading = tuple(dict.fromkeys(name for dataset in datasets for name in dataset.leading))
        names = options.tokens or (leading if recipes[0].pack else ())
        if options.max_tokens and not (names or leading):
            raise ValueError(
                "max_tokens counts a sample's picture, and these have none. Name the arrays to "
                'count, as in tokens=["emb"], or give batch_size alone'
            )
        _check_tokens(names, fields)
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

    def words_of(self, number: int) -> dict[str, str]:
        """What else changes the shapes of a data set's samples, for a state to compare."""
        details = _details(self.readings[0][number], self.options)
        if not details:
            return {}
        checksum = zlib.crc32(ascii(details).encode())
        return {"the checksum of fields' own resizes and nulls": f"{checksum:08x}"}

    def measure(
        self, number: int, places: np.ndarray, passes: np.ndarray, stage: int
    ) -> np.ndarray:
        """The plan's table for these samples of one data set, each on its pass."""
        if len(places) <= _AT_ONCE:
            return self._measure(number, places, passes, stage)
        # Neighbours together, so that each file of shapes is read once.
        order = np.argsort(self._datasets[number].parts_of(places), kind="stable")
        for start in range(0, len(places), _AT_ONCE):
            some = order[start : start + _AT_ONCE]
            part = self._measure(number, places[some], passes[some], stage)
            if not start:
                table = np.empty((len(places), part.shape[1]), np.int64)
            table[some] = part
        return table

    def _measure(
        self, number: int, places: np.ndarray, passes: np.ndarray, stage: int
    ) -> np.ndarray:
        dataset, seed, turn = self._datasets[number], self.options.seed, None
        if dataset.variants > 1:
            turn = turns(seed, passes, *dataset.table.locate(places))

        def draws() -> Draws:
            keys = passes, *dataset.table.locate(places)
            return sample_draws(seed, number, *(key.astype(np.uint64) for key in keys))

        stored = dataset.shapes(self._storage, places, turn)
        members = partial(dataset.extents, self._storage, places, turns=turn)
        return self.table_of(number, stored, members, draws, self.options, stage)

    def table_of(
        self,
        number: int,
        stored: np.ndarray,
        members: Callable[[str], np.ndarray],
        draws: Callable[[], Draws],
        options: PlanOptions,
        stage: int,
    ) -> np.ndarray:
        """`stored` has the samples' shapes, and `members` gives a field's members' extents."""
        reading, own_shapes = self.readings[stage][number], self._own_shapes
        return measure_samples(stored, members, draws, reading, self._fields, own_shapes, options)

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


def _check_tokens(names: Sequence[str], fields: Mapping[str, BatchField]) -> None:
    for name in names:
        if name not in fields:
            raise ValueError(f"tokens names {name!r}, but the fields are {', '.join(fields)}")
        if not fields[name].kind.has_tokens:
            raise ValueError(
                f"tokens names {name!r}, which is of kind {fields[name].kind.name}. Only pictures, "
                "latents and arrays have tokens: name a text's stored embedding or ids"
            )
    if names and "tokens" in fields:
        raise ValueError("with these options 'tokens' is a batch key; rename the field")


def _check_weights(options: PlanOptions, given: Mapping[str, float | None]) -> None:
    for stage in options.stages:
        where = f"the stage at step {stage.step}"
        for name in stage.weights.keys() - given.keys():
            raise ValueError(f"{where} weighs {name!r}, but the data sets are {', '.join(given)}")
        weights = {**given, **stage.weights}
        if stage.weights and None in weights.values():
            raise ValueError(f"{where} must weigh every data set, since they have no weights yet")
        if stage.weights and not any(weights.values()):
            raise ValueError(f"{where} must leave at least one weight above 0")
