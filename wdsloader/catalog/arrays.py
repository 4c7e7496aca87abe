"""Looks at the arrays of a few hundred samples when a loader is made, in their indexes alone."""

from collections.abc import Sequence

import numpy as np

from wdsloader.catalog.tables import gather_table, planned_table
from wdsloader.dataset.open import Dataset
from wdsloader.dataset.shards import Shards
from wdsloader.errors import DataError
from wdsloader.fields.arrays.forms import (
    Forms,
    check_guessed_arrays,
    refuse_arrays_left_behind,
    usual_features,
    with_latents_found,
)
from wdsloader.fields.field import parse_fields
from wdsloader.fields.kinds import KINDS, kind_of
from wdsloader.fields.kinds.array import Array
from wdsloader.fields.member_matching import leading_fields
from wdsloader.fields.recipe import Recipe
from wdsloader.fields.table import Reading
from wdsloader.storage import Storage

_SHARDS = 4
_SAMPLES = 256
_SPREAD_OVER = 1024  # rows of a shard, since its index is read in parts


class ArraySurvey:
    """Of one data set. Making one finds the latents among its fields, and changes their kind."""

    def __init__(self, storage: Storage, dataset: Dataset, shards: Shards, recipe: Recipe) -> None:
        self._storage, self._dataset = storage, dataset
        stated = [name for name, field in parse_fields(shards.fields).items() if field.kind]
        self._guessed = [name for name in dataset.fields if name not in stated]
        self._forms: Forms = {}
        names = [
            name for name, field in dataset.fields.items() if isinstance(kind_of(field), Array)
        ]
        if not names:
            return
        self._places = _spread(spread_places(dataset, _SHARDS, _SPREAD_OVER), _SAMPLES)
        reading = Reading(dataset.name, dataset.fields, dataset.leading, recipe)
        table, _ = gather_table(storage, dataset, reading, self._places)
        self._forms = {name: table.members[name]["form"][:, 0].tolist() for name in names}
        fields = with_latents_found(dataset.label, dataset.fields, self._guessed, self._forms)
        dataset.fields.update(fields)
        dataset.leading = leading_fields(fields)

    def check(self, readings: Sequence[Reading]) -> None:
        """Refuse what would go wrong in any stage, and tell each what arrays usually are."""
        if not self._forms:
            return
        label, fields = self._dataset.label, self._dataset.fields
        check_guessed_arrays(label, fields, self._guessed, self._forms, readings[0].recipe.tokens)
        usual = usual_features(label, fields, self._forms)
        for name, field in fields.items():
            if isinstance(kind := kind_of(field), Array) and field.null is not None:
                kind.check_null(name, field, usual.get(name))
        for reading in readings:
            reading.usual_features.update(usual)
            if any(field.kind == "picture" for field in fields.values()):
                passes = np.zeros(len(self._places), np.int64)
                table = planned_table(self._storage, self._dataset, reading, self._places, passes)
                refuse_arrays_left_behind(label, table, self._guessed)


def check_arrays(
    surveys: Sequence[ArraySurvey], readings: Sequence[Sequence[Reading]], *, are_mixed: bool
) -> None:
    """`readings` are by stage and data set. `are_mixed` says that data sets may share a batch."""
    for survey, own in zip(surveys, zip(*readings, strict=True), strict=True):
        survey.check(own)
    if are_mixed:
        _check_sets_agree(readings[0])


def _check_sets_agree(readings: Sequence[Reading]) -> None:
    first: dict[str, Reading] = {}
    for reading in readings:
        for name, features in reading.usual_features.items():
            other, kind = first.setdefault(name, reading), KINDS[reading.fields[name].kind or ""]
            if other.usual_features[name] != features and isinstance(kind, Array):
                one, two = map(kind.describe_features, (other.usual_features[name], features))
                raise DataError(
                    f"{name} has {one} in {other.dataset} and {two} in {reading.dataset}, so they "
                    'can\'t share a batch. Encode both alike, or keep them apart with mix="step".'
                )


def spread_places(dataset: Dataset, most_shards: int, most_rows: int) -> np.ndarray:
    """The first samples of shards from all over a data set."""
    shards = _spread(np.flatnonzero(dataset.counts), most_shards)
    rows = [np.flatnonzero(dataset.selected(shard))[:most_rows] for shard in shards.tolist()]
    places = [dataset.starts[shard] + own for shard, own in zip(shards, rows, strict=True)]
    return np.concatenate(places)


def _spread(values: np.ndarray, most: int) -> np.ndarray:
    return values[:: -(-len(values) // most)]
