"""`wl.read`: samples in stored order, decoded and otherwise untouched."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from wdsloader.catalog.requests import open_samples, unplanned
from wdsloader.dataset.open import Dataset
from wdsloader.dataset.sample import Sample
from wdsloader.dataset.shards import Data, Shards, split_data, with_default_fields
from wdsloader.errors import SampleFault, Skip, Withdrawn
from wdsloader.fields.field import FieldsOption
from wdsloader.fields.kinds import kind_of
from wdsloader.fields.planning import refuse_oversize
from wdsloader.fields.sample_plan import OpenSample, Reading
from wdsloader.options.loading import make_recipe
from wdsloader.options.options import Options
from wdsloader.runtime.report import OnError, Reporter
from wdsloader.storage import Storage, Transfer

_READ_TOGETHER = 16


def read(
    data: Data,
    *,
    fields: FieldsOption | None = None,
    on_error: OnError = "skip",
    storage_options: Mapping[str, Any] | None = None,
    transfer: Transfer | None = None,
) -> Iterator[dict[str, Any]]:
    """Yield dicts of `key`, `shard` and the fields, with no resizing or pairing.

    A picture is a `Clip`, a pattern of references a list of them, and an absent field None. The
    options are those of `Loader`.
    """
    sets = [with_default_fields(shards, fields) for shards in split_data(data)]
    return _read_all(Storage(storage_options, transfer), sets, Reporter(on_error))


def _read_all(
    storage: Storage, sets: Sequence[Shards], reporter: Reporter
) -> Iterator[dict[str, Any]]:
    recipe = make_recipe(Options(sets, dtype="uint8"))  # which casts no array
    with storage:
        for dataset in [Dataset(storage, shards) for shards in sets]:
            reading = Reading(dataset.name, dataset.fields, dataset.leading, recipe)
            for number in range(len(dataset.urls)):
                for entry in _read_shard(storage, dataset, number, reading):
                    result = _decode(entry) if isinstance(entry, OpenSample) else entry
                    if isinstance(result, dict):
                        yield result
                    elif result:
                        reporter.warn_or_raise(result)


def _read_shard(
    storage: Storage, dataset: Dataset, number: int, reading: Reading
) -> Iterator[OpenSample | Skip]:
    entries = dataset.stored_order(storage, number)
    while group := list(itertools.islice(entries, _READ_TOGETHER)):
        samples = [entry for entry in group if isinstance(entry, Sample)]
        plans = [refuse_oversize(unplanned(sample, reading, None)) for sample in samples]
        opened = open_samples(storage, list(zip(plans, samples, strict=True)))
        for entry in group:
            yield opened.pop(0) if isinstance(entry, Sample) else entry


def _decode(sample: OpenSample) -> dict[str, Any] | Skip | None:
    plan = sample.plan
    decoded: dict[str, Any] = {"key": plan.key, "shard": plan.shard}
    for name, field in plan.reading.fields.items() if not plan.skip else ():
        try:
            decoded[name] = kind_of(field).read(name, sample)
        except Withdrawn:
            return None
        except SampleFault as fault:
            return plan.fault(name, fault)
    return plan.skip or decoded
