"""Turns planned batches into requests for the runtime."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from wdsloader.catalog.catalog import Catalog
from wdsloader.dataset.open import Found, Place
from wdsloader.dataset.sample import NO_SAMPLE, Destination, Sample, fetch_samples
from wdsloader.errors import DataError, Skip
from wdsloader.fields.clip_parts import clip_parts
from wdsloader.fields.planning import (
    plan_sample,
)
from wdsloader.fields.sample_plan import OpenSample, Reading, SamplePlan
from wdsloader.geometry.draws import Draws, mix
from wdsloader.geometry.geometry import Geometry
from wdsloader.plan import types as plan
from wdsloader.plan.sizing import sample_draws
from wdsloader.runtime.batch_job import BatchRequest
from wdsloader.runtime.collate import identify
from wdsloader.runtime.reserving import Reserve, reserve_arrays
from wdsloader.storage import Storage, redact

_STAND_INS_TRIED = 256
_ROWS_HASHED_TOGETHER = 12  # NumPy is slower on fewer


def _samples(catalog: Catalog, batch: plan.PlannedBatch) -> list[tuple[SamplePlan, Sample]]:
    """What a planned batch holds, from the indexes alone."""
    numbers = batch.dataset.tolist()
    places = list(map(Place, batch.view.tolist(), batch.shard.tolist(), batch.row.tolist()))
    by_dataset = {}
    for number in set(numbers):
        wanted = [place for n, place in zip(numbers, places, strict=True) if n == number]
        by_dataset[number] = iter(catalog.datasets[number].find(catalog.storage, wanted))
    samples, readings = [], catalog.measurer.readings[batch.stage]
    for number, draws, size, cropped, valid in zip(
        numbers, _draws_of(batch, catalog.given.seed), batch.size.tolist(), batch.cropped.tolist(),
        batch.valid.tolist(), strict=True,
    ):  # fmt: skip
        found = next(by_dataset[number])
        # A filler may repeat a row that was cropped to the batch's template.
        template = (size[1], size[2]) if cropped or not valid else None
        own, sample = _sample(readings[number], found, draws, template=template)
        if not own.skip and [own.frames, *own.geometry.size] != size:
            # An earlier release may have counted fewer frames for the same pair.
            fit = {"template": template, "within": tuple(size)}
            shortened = _sample(readings[number], found, draws, **fit)[0]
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


def _sample(reading: Reading, found: Found, draws: Draws, **fit: Any) -> tuple[SamplePlan, Sample]:
    sample = found.sample
    if isinstance(sample, Sample):
        return plan_sample(unplanned(sample, reading, draws), found.shape, **fit), sample
    unread = SamplePlan(reading, sample.shard, sample.key, {}, {}, draws)
    if isinstance(sample, Skip):
        return unread._replace(skip=sample), NO_SAMPLE
    return unread._replace(filler=True, skip=unread.fault("", "was removed")), NO_SAMPLE


def describe(
    catalog: Catalog, batches: Iterable[plan.PlannedBatch], encode: Callable[[plan.Position], str]
) -> Iterator[dict[str, Any]]:
    for batch in batches:
        plans = [own for own, _ in _samples(catalog, batch)]
        rows = identify(plans, [not (own.skip or own.filler) for own in plans])
        rows["size"] = torch.from_numpy(np.array([own.size for own in plans]))
        if catalog.measurer.options.tokens:
            rows["tokens"] = torch.from_numpy(batch.tokens.astype(np.int64)) * rows["valid"]
        yield rows | stamp(catalog, batch, encode)


def stamp(
    catalog: Catalog, batch: plan.PlannedBatch, encode: Callable[[plan.Position], str]
) -> dict[str, Any]:
    """The batch keys that come from the plan."""
    keys = {"loss_weight": batch.loss_weight, "state": encode(batch.after)}
    return keys if catalog.given.stages is None else keys | {"stage": batch.stage}


def request(catalog: Catalog, batch: plan.PlannedBatch, reserve: Reserve) -> BatchRequest:
    """Start reading a planned batch."""
    planned = _samples(catalog, batch)
    reserved, destinations = reserve_arrays(catalog.fields, planned, reserve)
    samples = open_samples(catalog.storage, planned, destinations)
    stand_ins = _stand_ins(catalog, batch, samples[0].plan.draws)
    return BatchRequest(samples, batch.shape, catalog.fields, stand_ins, reserved)


def _stand_ins(catalog: Catalog, batch: plan.PlannedBatch, draws: Any) -> Iterator[OpenSample]:
    """Samples from all over the data, fixed by the batch, so that any worker finds the same."""
    apart = catalog.given.in_stage(batch.stage).apart
    allowed = [not apart or n == batch.dataset[0] for n in range(len(catalog.datasets))]
    counts = np.concatenate(
        [d.counts * ok for d, ok in zip(catalog.datasets, allowed, strict=True)]
    )
    shards = [
        (n, s) for n, dataset in enumerate(catalog.datasets) for s in range(len(dataset.counts))
    ]
    ends, total = np.cumsum(counts), int(counts.sum())
    tried = min(total, _STAND_INS_TRIED)
    height, width = batch.size[0, 1:].tolist()
    fit = {"template": (height, width), "within": (batch.shape[0], height, width)}
    for attempt in np.argsort(mix(draws.key, np.arange(tried, dtype=np.uint64))).tolist():
        position = (draws.key + attempt * total // tried) % total
        found = int(np.searchsorted(ends, position, side="right"))
        (dataset, shard), first = shards[found], int(ends[found] - counts[found])
        (sample,) = catalog.datasets[dataset].find(
            catalog.storage, [Place(0, shard, position - first)]
        )
        own = sample_draws(catalog.given.seed, dataset, 0, shard, position - first)
        planned = _sample(catalog.measurer.readings[batch.stage][dataset], sample, own, **fit)
        if not planned[0].skip:
            yield open_samples(catalog.storage, [planned])[0]


def _draws_of(batch: plan.PlannedBatch, seed: int) -> list[Draws]:
    keys = np.array([batch.dataset, batch.pass_number, batch.shard, batch.row])
    if len(batch.row) < _ROWS_HASHED_TOGETHER:
        return [sample_draws(seed, *own) for own in keys.T.tolist()]
    return list(map(Draws, sample_draws(seed, *keys.astype(np.uint64)).key.tolist()))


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
