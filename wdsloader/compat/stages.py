"""Stages that put the loader's decoding and batching into a stock webdataset pipeline."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import get_worker_info

from wdsloader.basics.checks import Problems, check_int
from wdsloader.compat.grouping import group, lay_out
from wdsloader.compat.intake import Arrival, Intake, stream_fields
from wdsloader.compat.passes import PassCounter
from wdsloader.errors import DataError, Skip
from wdsloader.geometry.draws import mix
from wdsloader.geometry.policy import alternatives
from wdsloader.geometry.template import Template
from wdsloader.integrations.launchers import default_threads
from wdsloader.options.conflicts import find_conflicts
from wdsloader.options.for_plan import make_plan_options
from wdsloader.options.for_runtime import make_recipe, make_resources
from wdsloader.options.options import Options
from wdsloader.runtime.batch_job import Outcome
from wdsloader.runtime.feed import Feed, Resources
from wdsloader.runtime.report import Reporter
from wdsloader.runtime.transport import WorkerBatch

_BATCH_OPTIONS = ("batch_size", "max_tokens", "token_size", "bucket", "buffer")
_OPTIONS = (
    "fields", *_BATCH_OPTIONS, "resize", "frames", "pad_to", "seed", "flip", "prompt_dropout",
    "dropout", "prompt_bytes", "patches", "transform", "dtype", "normalize", "jpeg_margin",
    "threads", "prefetch_bytes", "on_error", "max_errors",
)  # fmt: skip
_TRIED_IN_VAIN = 1000  # whatever max_errors allows, since a resampled stream never ends
# Keys whose first axis is not the batch's.
_WHOLE_KEYS = ("scales", "pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw")


class DecodeBatches:
    """Turns webdataset's undecoded samples into the batches that a `Loader` makes of them.

    It takes the loader's options but for those of data, order, ranks and devices; `help(wl.Loader)`
    describes them. `bucket` holds back at most `buffer` samples to find like shapes. There is no
    `state` or `loss_weight`.
    """

    def __init__(self, *, buffer: int = 512, **options: Any) -> None:
        if unknown := options.keys() - _OPTIONS:
            name = min(unknown)
            raise TypeError(f"a stage has no option {name!r}; it has {', '.join(_OPTIONS)}")
        given = Options([], shuffle=False, **options)
        Problems(find_conflicts(given, [])).refuse()
        self._fields = stream_fields(given.fields)
        self._recipe = make_recipe(given)
        self._options = make_plan_options(given, [], self._recipe)
        self._buffer = check_int("buffer", buffer)
        self._resources = make_resources(given)
        self._reporter = Reporter(given.on_error, given.max_errors)
        # A batch has one template, as a loader's has.
        policies = alternatives(self._recipe.policy)
        self._keeps_sizes = given.bucket and all(isinstance(one, Template) for one in policies)
        self._passes = PassCounter()

    def _settled_resources(self) -> Resources:
        return self._resources._replace(threads=self._resources.threads or default_threads())

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask for this rank's share.
        return self.__dict__ | {"_resources": self._settled_resources()}

    def __call__(self, samples: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
        if get_worker_info():
            return map(WorkerBatch, self._batches(samples, crosses=True))
        return self._batches(samples, crosses=False)

    def _batches(self, samples: Iterable[Any], crosses: bool) -> Iterator[dict[str, Any]]:
        number, worker = self._passes.begin(), get_worker_info()
        worker_id = worker.id if worker else 0
        key = mix(self._options.seed, number, worker_id)
        intake = Intake(self._fields, self._recipe, key)
        closed = threading.Event()
        resources, failures = self._settled_resources(), _FailureWatch()
        most_bytes = resources.of_this_process().prefetch_bytes // 2
        arrivals = self._usable(samples, intake, number, closed)
        batches = group(arrivals, self._options, self._buffer, most_bytes, self._keeps_sizes)
        requests = (lay_out(batch, self._options, intake.fields) for batch in batches)
        feed = Feed(requests, resources, self._reporter, closed.set, crosses=crosses)
        try:
            while delivery := feed.take(number):
                failures.note(delivery.outcome)
                box = [delivery.batch] if delivery.batch else []
                del delivery
                if box:
                    yield box.pop()
            failures.end()
        finally:
            feed.close()

    def _usable(
        self, samples: Iterable[Any], intake: Intake, number: int, closed: threading.Event
    ) -> Iterator[Arrival]:
        failures = _FailureWatch()
        for sample in samples:
            if closed.is_set():
                return
            arrival = intake.take(sample)
            if isinstance(arrival, Arrival):
                failures.has_succeeded = True
                yield arrival
            else:
                outcome = Outcome(Counter(), [arrival], fillers=1)
                self._reporter.batch(outcome)
                failures.note(outcome)
        failures.end()


class DecodeSamples:
    """Decodes and resizes each sample, in order, for a pipeline that does its own batching.

    Yields a row of `DecodeBatches`, with `__key__` and `__url__`: pictures are (C, F, H, W). It
    takes the same options, but for those of batching.
    """

    def __init__(self, **options: Any) -> None:
        if of_batches := options.keys() & _BATCH_OPTIONS:
            name = min(of_batches)
            raise TypeError(f"DecodeSamples makes no batches; {name} is an option of DecodeBatches")
        self._stage = DecodeBatches(batch_size=1, **options)

    def __call__(self, samples: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
        # Not shared memory: a shuffle after this stage would hold a descriptor for each picture.
        return map(_only_row, self._stage._batches(samples, crosses=False))


def _only_row(batch: Mapping[str, Any]) -> dict[str, Any]:
    row = {name: value if name in _WHOLE_KEYS else _first(value) for name, value in batch.items()}
    return row | {"__key__": row["key"], "__url__": row["shard"]}


def _first(rows: Any) -> Any:
    if isinstance(rows, dict):
        return {name: own[0] for name, own in rows.items()}
    return rows[0]


class _FailureWatch:
    """Ends a stream that has never had a usable sample."""

    def __init__(self) -> None:
        self._first: Skip | None = None
        self._failed, self.has_succeeded = 0, False

    def note(self, outcome: Outcome) -> None:
        self.has_succeeded = self.has_succeeded or bool(outcome.samples)
        self._first = self._first or next((skip for _, skip in outcome.skips), None)
        self._failed += len(outcome.skips)
        if self._failed >= _TRIED_IN_VAIN:
            self.end()

    def end(self) -> None:
        if self._first and not self.has_succeeded:
            raise DataError(
                f"none of the stream's first {self._failed} samples can be used. The first: "
                f"{self._first}. If the members have other names, give them in `fields`."
            )
