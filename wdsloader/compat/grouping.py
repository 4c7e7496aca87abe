"""Cuts a stream into batches by the planner's rules, looking only a bounded way ahead."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from wdsloader.compat.intake import Arrival, HeldBytes, table_of
from wdsloader.errors import DataError
from wdsloader.fields.kind import BatchField
from wdsloader.plan.buckets import cut
from wdsloader.plan.costs import capacity, constant_rows, tokens
from wdsloader.plan.inputs import PlanOptions, Shape
from wdsloader.runtime.batch_job import BatchRequest


def group(
    arrivals: Iterable[Arrival],
    options: PlanOptions,
    most_samples: int,
    most_bytes: int,
    keeps_sizes: bool,
) -> Iterator[list[Arrival]]:
    """A shape's batch leaves once it is full. A full buffer sends off its oldest sample's.

    With `keeps_sizes`, the samples of a batch have one height and width.
    """
    rows = constant_rows(options)
    rows_for = functools.lru_cache(4096)(lambda shape: rows or int(capacity(shape, options)))
    held: dict[int, Arrival] = {}  # by number, oldest first
    buckets: dict[Shape, list[int]] = {}
    size = 0

    def release(numbers: Sequence[int]) -> list[Arrival]:
        nonlocal size
        batch = [held.pop(number) for number in numbers]
        for number, arrival in zip(numbers, batch, strict=True):
            size -= arrival.size
            buckets[arrival.shape].remove(number)
            if not buckets[arrival.shape]:
                del buckets[arrival.shape]
        return batch

    for number, arrival in enumerate(arrivals):
        held[number], size = arrival, size + arrival.size
        alike = buckets.setdefault(arrival.shape, [])
        alike.append(number)
        if not options.bucket:
            first = _with_oldest(held, options, keeps_sizes)
            if len(first) < len(held) or len(first) == options.batch_size or len(first) == rows:
                yield release(first)
        elif len(alike) == rows_for(arrival.shape):
            yield release(alike.copy())
        else:
            while (len(held) >= most_samples or size > most_bytes) and len(held) >= (rows or 1):
                yield release(_with_oldest(held, options, keeps_sizes))
    while held:
        yield release(_with_oldest(held, options, keeps_sizes))


def _with_oldest(held: dict[int, Arrival], options: PlanOptions, keeps_sizes: bool) -> list[int]:
    """The batch that the planner would put the oldest sample in."""
    numbers, rows = list(held), constant_rows(options) or 1
    if keeps_sizes:
        size = held[numbers[0]].shape[1:]
        numbers = [number for number in numbers if held[number].shape[1:] == size]
    # Whole batches only, so that the oldest is never in a short one while there are others.
    numbers = numbers[: len(numbers) // rows * rows or None]
    members, counts = cut(np.array([held[number].shape for number in numbers]), options, 0)
    batches = np.repeat(np.arange(len(counts)), counts)
    return [numbers[place] for place in members[batches == batches[members.argmin()]]]


def lay_out(
    batch: Sequence[Arrival], options: PlanOptions, fields: Mapping[str, BatchField]
) -> BatchRequest:
    """With fillers, if it is short."""
    for arrival in {arrival.shape: arrival for arrival in reversed(batch)}.values():
        _check_fits(arrival, options)
    frames, height, width = options.pad_to or map(max, zip(*(a.shape for a in batch), strict=True))
    arrivals = [batch[row % len(batch)] for row in range(constant_rows(options) or len(batch))]
    table = table_of(arrivals)
    table.rows["filler"][len(batch) :] = True
    return BatchRequest(table, (frames, height, width), fields, HeldBytes(arrivals))


def _check_fits(arrival: Arrival, options: PlanOptions) -> None:
    sample = f"{arrival.shard}: sample {arrival.key} has the shape {arrival.shape}, which"
    advice = "Change that, resize or frames, or leave such samples out with select()"
    if options.pad_to and (np.array(arrival.shape) > options.pad_to).any():
        raise DataError(f"{sample} does not fit pad_to={tuple(options.pad_to)}. {advice}")
    if options.max_tokens and (count := int(tokens(arrival.shape, options))) > options.max_tokens:
        raise DataError(
            f"{sample} is {count:,} tokens, over max_tokens={options.max_tokens}. {advice}"
        )
