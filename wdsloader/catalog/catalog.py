"""A loader's data sets: opens them, and turns planned batches into requests."""

import collections
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from wdsloader.catalog.doubts import warn_of_doubts
from wdsloader.catalog.measurer import Measurer
from wdsloader.dataset.open import Dataset, Found, Place, Version
from wdsloader.dataset.open_shards import OpenShards
from wdsloader.dataset.sample import NO_SAMPLE, Destination, Sample, fetch_samples
from wdsloader.dataset.shards import Shards
from wdsloader.errors import DataError, Skip
from wdsloader.fields.clip_parts import clip_parts
from wdsloader.fields.field import Field, KindName, parse_fields
from wdsloader.fields.planning import (
    batch_fields,
    check_leads,
    plan_sample,
)
from wdsloader.fields.recipe import Recipe
from wdsloader.fields.sample_plan import OpenSample, Reading, SamplePlan
from wdsloader.geometry.draws import Draws, mix
from wdsloader.geometry.geometry import Geometry
from wdsloader.plan import types as plan
from wdsloader.plan.planner import Planner
from wdsloader.plan.sizing import sample_draws
from wdsloader.runtime.batch_job import BatchRequest
from wdsloader.runtime.collate import identify
from wdsloader.runtime.report import Reporter
from wdsloader.runtime.reserving import Reserve, reserve_arrays
from wdsloader.storage import Storage, file_name, redact

_SHARDS_REPORTED = 64  # opened to name their unusable samples; the others are only counted
_SAMPLES_REPORTED = 200
_STAND_INS_TRIED = 256
_ROWS_HASHED_TOGETHER = 12  # NumPy is slower on fewer


# Given a name for a data set and the version that this rank found, gives the one for all ranks.
Agree = Callable[[str, Version], Version]


class Catalog:
    def __init__(
        self,
        storage: Storage,
        sets: Sequence[Shards],
        recipes: Sequence[Recipe],
        options: plan.PlanOptions,
        reporter: Reporter,
        agree: Agree = lambda _, version: version,
    ) -> None:
        """`recipes` are the loader's, and then those of its stages."""
        self.storage, self._sets, self._recipes, self.given = storage, sets, recipes, options
        self.recipe, self._seed = recipes[0], options.seed
        at_hand = OpenShards(len(sets))
        opened = [
            Dataset(storage, shards, at_hand, functools.partial(agree, _name_for_ranks(n, shards)))
            for n, shards in enumerate(sets)
        ]
        self._versions = [dataset.version for dataset in opened]
        kinds = {name: d.fields[name].kind for d in opened for name in _present_fields(d)}
        for number, shards in enumerate(sets):
            if fields := _with_borrowed_kinds(shards, opened[number], kinds):
                same = functools.partial(_given, self._versions[number])
                opened[number] = Dataset(storage, replace(shards, fields=fields), at_hand, same)
        _name_apart(opened, sets)
        for dataset in opened:
            self._report_left_out(dataset, reporter)
        self.datasets = _with_samples(opened)
        for dataset in self.datasets:
            check_leads(dataset.fields, dataset.label)
        self.fields = batch_fields([(d.fields, d.layouts) for d in self.datasets], self.recipe)
        kept = [shards for shards, one in zip(sets, opened, strict=True) if one in self.datasets]
        self.measurer = Measurer(storage, self.datasets, kept, self.fields, recipes, options)
        warn_of_doubts(self.measurer, storage, self.datasets, self.fields, self.name_sample)

    def _report_left_out(self, dataset: Dataset, reporter: Reporter) -> None:
        affected = np.flatnonzero(dataset.unusable_counts)[:_SHARDS_REPORTED].tolist()
        examples = list(
            itertools.islice(dataset.left_out(self.storage, affected), _SAMPLES_REPORTED)
        )
        reporter.left_out(examples, int(dataset.unusable_counts.sum()))
        if examples and not dataset.counts.any():
            raise DataError(f"{dataset.label}: no sample can be used. The first: {examples[0]}")

    def with_own_storage(self) -> "Catalog":
        """A view whose reads can be cancelled without disturbing this one's."""
        view = copy.copy(self)
        view.storage = copy.copy(self.storage)
        return view

    def agreed(self, agree: Agree) -> "Catalog":
        """This catalog, or another if the ranks turn out to have opened different versions."""
        names = [_name_for_ranks(number, shards) for number, shards in enumerate(self._sets)]
        versions = dict(zip(names, map(agree, names, self._versions), strict=True))
        if list(versions.values()) == self._versions:
            return self
        reporter = Reporter("skip")  # What is left out has been counted once.
        with self.storage as storage:
            return Catalog(
                storage, self._sets, self._recipes, self.given, reporter, lambda n, _: versions[n]
            )

    def planner(self, cluster: plan.Cluster) -> Planner:
        own = self.measurer
        datasets = [own.counts(number, 0) for number in range(len(self.datasets))]
        return Planner(
            datasets, own.measure, own.options, cluster, self.name_sample, own.at_version
        )

    def _samples(self, batch: plan.PlannedBatch) -> list[tuple[SamplePlan, Sample]]:
        """What a planned batch holds, from the indexes alone."""
        numbers = batch.dataset.tolist()
        places = list(map(Place, batch.view.tolist(), batch.shard.tolist(), batch.row.tolist()))
        by_dataset = {}
        for number in set(numbers):
            wanted = [place for n, place in zip(numbers, places, strict=True) if n == number]
            by_dataset[number] = iter(self.datasets[number].find(self.storage, wanted))
        samples, readings = [], self.measurer.readings[batch.stage]
        for number, draws, size, cropped, valid in zip(
            numbers, _draws_of(batch, self._seed), batch.size.tolist(), batch.cropped.tolist(),
            batch.valid.tolist(), strict=True,
        ):  # fmt: skip
            found = next(by_dataset[number])
            # A filler may repeat a row that was cropped to the batch's template.
            template = (size[1], size[2]) if cropped or not valid else None
            own, sample = self._sample(readings[number], found, draws, template=template)
            if not own.skip and [own.frames, *own.geometry.size] != size:
                # An earlier release may have counted fewer frames for the same pair.
                fit = {"template": template, "within": tuple(size)}
                shortened = self._sample(readings[number], found, draws, **fit)[0]
                if [shortened.frames, *own.geometry.size] != size:
                    raise DataError(
                        f"{own.place} was planned as {tuple(size)} but is "
                        f"{(own.frames, *own.geometry.size)}: the resize policy gives one picture "
                        "varying sizes."
                    )
                own = shortened
            if sample is NO_SAMPLE:
                geometry = Geometry((size[1], size[2]), (0, 0), (size[1], size[2]))
                own = own._replace(frames=size[0], geometry=geometry)
            samples.append((own if valid else own._replace(filler=True), sample))
        return samples

    def _sample(
        self, reading: Reading, found: Found, draws: Draws, **fit: Any
    ) -> tuple[SamplePlan, Sample]:
        sample = found.sample
        if isinstance(sample, Sample):
            return plan_sample(unplanned(sample, reading, draws), found.shape, **fit), sample
        unread = SamplePlan(reading, sample.shard, sample.key, {}, {}, draws)
        if isinstance(sample, Skip):
            return unread._replace(skip=sample), NO_SAMPLE
        return unread._replace(filler=True, skip=unread.fault("", "was removed")), NO_SAMPLE

    def describe(
        self, batches: Iterable[plan.PlannedBatch], encode: Callable[[plan.Position], str]
    ) -> Iterator[dict[str, Any]]:
        for batch in batches:
            plans = [own for own, _ in self._samples(batch)]
            rows = identify(plans, [not (own.skip or own.filler) for own in plans])
            rows["size"] = torch.from_numpy(np.array([own.size for own in plans]))
            if self.measurer.options.tokens:
                rows["tokens"] = torch.from_numpy(batch.tokens.astype(np.int64)) * rows["valid"]
            yield rows | self.stamp(batch, encode)

    def stamp(
        self, batch: plan.PlannedBatch, encode: Callable[[plan.Position], str]
    ) -> dict[str, Any]:
        """The batch keys that come from the plan."""
        keys = {"loss_weight": batch.loss_weight, "state": encode(batch.after)}
        return keys if self.given.stages is None else keys | {"stage": batch.stage}

    def request(self, batch: plan.PlannedBatch, reserve: Reserve) -> BatchRequest:
        """Start reading a planned batch."""
        planned = self._samples(batch)
        reserved, destinations = reserve_arrays(self.fields, planned, reserve)
        samples = open_samples(self.storage, planned, destinations)
        stand_ins = self._stand_ins(batch, samples[0].plan.draws)
        return BatchRequest(samples, batch.shape, self.fields, stand_ins, reserved)

    def _stand_ins(self, batch: plan.PlannedBatch, draws: Any) -> Iterator[OpenSample]:
        """Samples from all over the data, fixed by the batch, so that any worker finds the same."""
        apart = self.given.in_stage(batch.stage).apart
        allowed = [not apart or n == batch.dataset[0] for n in range(len(self.datasets))]
        counts = np.concatenate(
            [d.counts * ok for d, ok in zip(self.datasets, allowed, strict=True)]
        )
        shards = [
            (n, s) for n, dataset in enumerate(self.datasets) for s in range(len(dataset.counts))
        ]
        ends, total = np.cumsum(counts), int(counts.sum())
        tried = min(total, _STAND_INS_TRIED)
        height, width = batch.size[0, 1:].tolist()
        fit = {"template": (height, width), "within": (batch.shape[0], height, width)}
        for attempt in np.argsort(mix(draws.key, np.arange(tried, dtype=np.uint64))).tolist():
            position = (draws.key + attempt * total // tried) % total
            found = int(np.searchsorted(ends, position, side="right"))
            (dataset, shard), first = shards[found], int(ends[found] - counts[found])
            (sample,) = self.datasets[dataset].find(
                self.storage, [Place(0, shard, position - first)]
            )
            own = sample_draws(self._seed, dataset, 0, shard, position - first)
            planned = self._sample(self.measurer.readings[batch.stage][dataset], sample, own, **fit)
            if not planned[0].skip:
                yield open_samples(self.storage, [planned])[0]

    def name_sample(self, dataset: int, shard: int, row: int, view: int = 0) -> str:
        sample = self.datasets[dataset].find(self.storage, [Place(view, shard, row)])[0].sample
        url = redact(sample.url) if isinstance(sample, Sample) else sample.shard
        return f"{url}: sample {sample.key or '(since removed)'}"


def _draws_of(batch: plan.PlannedBatch, seed: int) -> list[Draws]:
    keys = np.array([batch.dataset, batch.pass_number, batch.shard, batch.row])
    if len(batch.row) < _ROWS_HASHED_TOGETHER:
        return [sample_draws(seed, *own) for own in keys.T.tolist()]
    return list(map(Draws, sample_draws(seed, *keys.astype(np.uint64)).key.tolist()))


def _name_for_ranks(number: int, shards: Shards) -> str:
    """The same on every rank, even if nodes keep the data in different places."""
    first = shards.data[0] if isinstance(shards.data, list | tuple) else shards.data
    return f"{number} {file_name(str(first))} {len(shards.joined)} {shards.version}"


def _given(version: Version, _: Version) -> Version:
    return version


def unplanned(sample: Sample, reading: Reading, draws: Draws | None) -> SamplePlan:
    return SamplePlan(
        reading, redact(sample.url), sample.key, sample.members, sample.columns, draws
    )


def open_samples(
    storage: Storage,
    planned: Sequence[tuple[SamplePlan, Sample]],
    destinations: Sequence[Mapping[str, Destination]] = (),
) -> list[OpenSample]:
    """Ask for the bytes of those that will be decoded."""
    ranges = [
        [] if own.skip else sample.byte_ranges(clip_parts(own), places)
        for (own, sample), places in zip(planned, destinations or [{}] * len(planned), strict=True)
    ]
    fetched = fetch_samples(storage, [sample for _, sample in planned], ranges)
    return [OpenSample(own, data) for (own, _), data in zip(planned, fetched, strict=True)]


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
        if not dataset.counts.any() and (dataset.weight or not kept or dataset.manifest.samples):
            cause = "no sample meets `where`" if dataset.manifest.samples else "it holds no sample"
            raise DataError(f"{dataset.label}: {cause}")
    return kept
