"""A loader's data sets: opens them, and settles their fields."""

import collections
import copy
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from wdsloader.basics.checks import Problems
from wdsloader.catalog.arrays import ArraySurvey, check_arrays
from wdsloader.catalog.measurer import Measurer
from wdsloader.catalog.planned_set import PlannedSet, upgrade_state
from wdsloader.catalog.rehearsal import rehearse
from wdsloader.catalog.slow_paths import warn_of_slow_paths
from wdsloader.catalog.splits import refuse_mixed_splits
from wdsloader.catalog.suitability import find_unsuitable
from wdsloader.dataset.gather.chunk_cache import ChunkCache
from wdsloader.dataset.open import Dataset, VersionNumbers
from wdsloader.dataset.select.spelling import check_spelling
from wdsloader.dataset.shards import Shards
from wdsloader.errors import DataError
from wdsloader.fields.field import Field, KindName, parse_fields
from wdsloader.fields.settling import batch_fields, check_leads
from wdsloader.options.for_plan import make_plan_options
from wdsloader.options.for_runtime import make_recipe, stage_recipes
from wdsloader.options.options import Options
from wdsloader.plan import inputs as plan
from wdsloader.plan.planner import Planner
from wdsloader.runtime.report import Reporter
from wdsloader.storage import Storage, file_name

_SHARDS_REPORTED = 64  # opened to name their unusable samples; the others are only counted
_SAMPLES_REPORTED = 200


# Given a name for a data set and the version that this rank found, gives the one for all ranks.
Agree = Callable[[str, VersionNumbers], VersionNumbers]


class Catalog:
    """A loader's data sets, opened at one version, and the fields that all of its batches have.

    Making one refuses whatever the options and the indexes show to be wrong, as far as it can all
    at once. After that it never changes.
    """

    def __init__(
        self,
        storage: Storage,
        given: Options,
        sets: Sequence[Shards],
        reporter: Reporter,
        agree: Agree = lambda _, version: version,
    ) -> None:
        self.storage, self.options, self._sets = storage, given, sets
        self.recipe = make_recipe(given)
        self.plan_options = options = make_plan_options(given, sets, self.recipe)
        opened = _open(storage, sets, agree)
        self._versions = [dataset.version for dataset in opened]
        problems = Problems()
        for dataset, shards in zip(opened, sets, strict=True):
            with problems.noting():
                refuse_mixed_splits(dataset, shards)
            with problems.noting():
                _report_left_out(storage, dataset, reporter)
        if any(one.unusable_counts.any() and not one.counts.any() for one in opened):
            problems.refuse()
        with problems.noting():
            self.datasets = _with_samples(opened)
            kept = [own for own, one in zip(sets, opened, strict=True) if one in self.datasets]
            surveys = [
                ArraySurvey(storage, dataset, shards, self.recipe)
                for dataset, shards in zip(self.datasets, kept, strict=True)
            ]
            for dataset in self.datasets:
                check_leads(dataset.fields, dataset.label)
            self.fields = batch_fields([(d.fields, d.layouts) for d in self.datasets], self.recipe)
            by_name = {one.name: own for one, own in zip(self.datasets, kept, strict=True)}
            problems.extend(find_unsuitable(given, by_name, self.fields))
            recipes = stage_recipes(given, self.recipe)
            self.measurer = Measurer(storage, self.datasets, kept, self.fields, recipes, options)
            check_arrays(surveys, self.measurer.readings, are_mixed=not options.apart)
            self.planned = [
                PlannedSet(storage, dataset, kept[number], self.measurer, number, reporter)
                for number, dataset in enumerate(self.datasets)
            ]
            rehearse(self.planned, reporter)
        problems.refuse()
        warn_of_slow_paths(self.datasets)

    def with_own_storage(self) -> "Catalog":
        """A view whose reads can be cancelled without disturbing this one's."""
        view = copy.copy(self)
        view.storage = copy.copy(self.storage)
        return view

    def agreed(self, agree: Agree, reporter: Reporter) -> "Catalog":
        """This catalog, or another if the ranks turn out to have opened different versions."""
        names = [_name_for_ranks(number, shards) for number, shards in enumerate(self._sets)]
        versions = dict(zip(names, map(agree, names, self._versions), strict=True))
        if list(versions.values()) == self._versions:
            return self
        with self.storage as storage:
            reporter.total.skips.clear()  # What is left out is counted again.
            return Catalog(storage, self.options, self._sets, reporter, lambda n, _: versions[n])

    def planner(self, cluster: plan.Cluster) -> Planner:
        upgrade = functools.partial(upgrade_state, self.planned)
        return Planner(self.planned, self.measurer.options, cluster, upgrade)


def _open(storage: Storage, sets: Sequence[Shards], agree: Agree) -> list[Dataset]:
    cache, problems, opened = ChunkCache(len(sets)), Problems(), []
    for number, shards in enumerate(sets):
        with problems.noting():
            version = functools.partial(agree, _name_for_ranks(number, shards))
            opened.append(Dataset(storage, shards, cache, version, purpose="training"))
    problems.refuse()
    check_spelling(opened)
    kinds = {name: d.fields[name].kind for d in opened for name in _present_fields(d)}
    for number, shards in enumerate(sets):
        if fields := _with_borrowed_kinds(shards, opened[number], kinds):
            same = functools.partial(_given, opened[number].version)
            borrowing = replace(shards, fields=fields)
            opened[number] = Dataset(storage, borrowing, cache, same, purpose="training")
    _name_apart(opened, sets)
    return opened


def _report_left_out(storage: Storage, dataset: Dataset, reporter: Reporter) -> None:
    usable, unusable = int(dataset.counts.sum()), int(dataset.unusable_counts.sum())
    affected = np.flatnonzero(dataset.unusable_counts)[:_SHARDS_REPORTED].tolist()
    examples = list(itertools.islice(dataset.left_out(storage, affected), _SAMPLES_REPORTED))
    first = examples[0] if examples else None
    if unusable and not usable:
        raise DataError(f"{dataset.label}: no sample can be used. The first: {first}")
    if first and reporter.raises:
        raise DataError(str(first))
    reporter.losses.begin(dataset.name, usable + unusable, unusable, first)
    reporter.left_out(examples, unusable)


def _name_for_ranks(number: int, shards: Shards) -> str:
    """The same on every rank, even if nodes keep the data in different places."""
    first = shards.data[0] if isinstance(shards.data, list | tuple) else shards.data
    return f"{number} {file_name(str(first))} {len(shards.joined)} {shards.version}"


def _given(version: VersionNumbers, _: VersionNumbers) -> VersionNumbers:
    return version


def _present_fields(dataset: Dataset) -> set[str]:
    found = {name for match in dataset.matches for name, at in match.places.items() if at}
    return found | {name for name, field in dataset.fields.items() if field.columns}


def _with_borrowed_kinds(
    shards: Shards, dataset: Dataset, kinds: Mapping[str, KindName | None]
) -> dict[str, Field] | None:
    """A field that no sample of a data set has takes the kind that it has in the others."""
    fields, present = parse_fields(shards.fields), _present_fields(dataset)
    borrowed = {
        name: replace(field, kind=kinds[name])
        for name, field in fields.items()
        if not (name in present or field.kind or field.resize)
        and kinds.get(name) not in (None, dataset.fields[name].kind)
    }
    return fields | borrowed if borrowed else None


def _name_apart(datasets: Sequence[Dataset], sets: Sequence[Shards]) -> None:
    given = collections.Counter(shards.name for shards in sets if shards.name)
    if repeated := [name for name, count in given.items() if count > 1]:
        raise ValueError(f"two data sets are named {repeated[0]!r}")
    taken = set(given)
    for dataset, shards in zip(datasets, sets, strict=True):
        if not shards.name:
            names = (f"{dataset.name}-{n}" if n > 1 else dataset.name for n in itertools.count(1))
            dataset.name = next(name for name in names if name not in taken)
            taken.add(dataset.name)


def _with_samples(datasets: Sequence[Dataset]) -> list[Dataset]:
    """An empty data set may stand beside others, unless it was promised a share."""
    kept = [dataset for dataset in datasets if dataset.counts.any()]
    for dataset in datasets:
        if not dataset.counts.any() and (dataset.weight or not kept or dataset.table.live):
            cause = "no sample meets `where`" if dataset.table.live else "it holds no sample"
            if dataset.holds_out:
                cause += ". Validation and test rows are left out unless it names `split`."
            raise DataError(f"{dataset.label}: {cause}")
    return kept
