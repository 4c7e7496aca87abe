"""Calls the encoder on the loader's own batches, and gathers each sample's variants."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from shard_tools.precompute.chunks import SampleChunk
from shard_tools.precompute.origin import Origin
from shard_tools.precompute.results import Encoded, split_rows
from shard_tools.precompute.unpadding import on_device, unpadded
from wdsloader.basics.threads import BackgroundCalls
from wdsloader.dataset.computed.provenance import GEOMETRY_KEYS
from wdsloader.errors import Skip
from wdsloader.fields.table import BatchTable
from wdsloader.geometry.draws import mix
from wdsloader.plan.costs import cells

EncoderFunction = Callable[[dict[str, Any]], Mapping[str, Any]]

BATCH_SIZE_BITS = 20  # the low bits of a batch's id say how many rows it had
_BATCHES_UNWRITTEN = 2
_NUMBERS_HASHED = 2048  # of each tensor, at least
_BATCHES_HELD = 4  # of each variant, until their samples have all of theirs


class ChunkRows(NamedTuple):
    """Those of a chunk that are in one batch."""

    chunk: SampleChunk
    variant: int
    positions: np.ndarray


def encode_batches(
    origin: Origin, fn: EncoderFunction, tables: Iterable[tuple[BatchTable, Any]]
) -> Generator[tuple[Any, dict[int, Encoded | Skip]], None, None]:
    """For each table, its tag and what became of each row. The next ones are decoded meanwhile."""
    fields, device = origin.reader.fields, origin.options.device
    with closing(origin.reader.batches((table, (table, tag)) for table, tag in tables)) as batches:
        for delivery in batches:
            table, tag = delivery.tag
            outcomes: dict[int, Encoded | Skip] = dict(delivery.outcome.failed)
            valid = [row for row in range(len(table)) if row not in outcomes]
            for rows, batch in unpadded(delivery.batch or {}, fields, valid):
                work = np.sort(origin.work_ids[table.rows["place"][rows]])
                described = _describe(origin, batch, work)  # first, as `fn` may change the batch
                with torch.no_grad():
                    results = split_rows(fn(on_device(batch, device)), len(rows))
                for row, tensors, own in zip(rows, results, described, strict=True):
                    outcomes[row] = own._replace(tensors=tensors)
            yield tag, outcomes


def _describe(origin: Origin, batch: Mapping[str, Any], work: np.ndarray) -> list[Encoded]:
    count = len(work)
    geometry = torch.cat([batch[key].reshape(count, -1).float() for key in GEOMETRY_KEYS], dim=1)
    batch_id = int(mix(*work.tolist())) >> BATCH_SIZE_BITS << BATCH_SIZE_BITS | count
    described = []
    for row, own in enumerate(geometry.numpy()):
        texts = {name: batch[name][row] for name in origin.drawn_texts}
        given = [batch[name][row] for name in sorted(origin.fields) if batch[name] is not None]
        described.append(Encoded({}, own.tobytes(), texts, batch_id, _hash_numbers(given)))
    return described


def _hash_numbers(value: Any) -> int:
    """Enough of them to tell whether the pictures were decoded and scaled in another way."""
    if isinstance(value, list):
        return sum(map(_hash_numbers, value)) % 2**64
    if not isinstance(value, torch.Tensor):
        return 0
    step = value.numel() // _NUMBERS_HASHED | 1
    return xxhash.xxh3_64_intdigest(value.reshape(-1)[::step].float().numpy().tobytes())


def encode_chunks(
    origin: Origin,
    fn: EncoderFunction,
    chunks: Iterable[np.ndarray],
    keep: Callable[[SampleChunk, int], None],
) -> Generator[int, None, None]:
    """Calls `keep` for each sample that has all its variants. Yields the size of each batch.

    Decoding, encoding and keeping each have their own threads.
    """

    def gather(rows: ChunkRows, outcomes: Mapping[int, Encoded | Skip]) -> None:
        for row, position in enumerate(rows.positions.tolist()):
            if rows.chunk.add(position, rows.variant, outcomes[row]):
                keep(rows.chunk, position)

    tables = (one for places in chunks for one in _batches_of(origin, SampleChunk(origin, places)))
    with (
        BackgroundCalls("wdsloader-write", 1, _BATCHES_UNWRITTEN) as writing,
        closing(encode_batches(origin, fn, tables)) as batches,
    ):
        for rows, outcomes in batches:
            writing.start(gather, rows, outcomes)
            yield len(outcomes)


def _batches_of(origin: Origin, chunk: SampleChunk) -> Iterator[tuple[BatchTable, ChunkRows]]:
    """Each batch has one variant of samples of one shape, in the order of their places."""
    tables = [origin.rows(chunk.places, variant) for variant in range(origin.variants)]
    shapes = [_shapes(origin, table) for table in tables]
    order = sorted(range(len(chunk.places)), key=lambda n: [own[n] for own in shapes])
    held = len(order)
    if origin.variants > 1:
        held = _BATCHES_HELD * max(4, _most_rows(origin, tables[0].rows["size"][order[0]]))
    for start in range(0, len(order), held):
        for variant, table in enumerate(tables):
            own = sorted(order[start : start + held], key=lambda n: (shapes[variant][n], n))
            for _, group in itertools.groupby(own, shapes[variant].__getitem__):
                alike = np.array(list(group))
                rows = _most_rows(origin, table.rows["size"][alike[0]])
                for first in range(0, len(alike), rows):
                    positions = alike[first : first + rows]
                    yield table[positions], ChunkRows(chunk, variant, positions)


def _shapes(origin: Origin, table: BatchTable) -> list[tuple[Any, ...]]:
    """For each row, all that must be the same within a batch. A pattern's matches need not."""
    parts = [table.rows["failed"].tolist(), table.rows["size"].tolist()]
    for name, field in origin.fields.items():
        if field.is_pattern or field.kind in ("text", "value", "bytes"):
            continue
        if name in table.pictures:
            parts.append(table.extents(name)[:, 0].tolist())
        else:
            forms = table.members[name]["form"][:, 0].tolist()
            parts.append([(form.shape, form.dtype) if form else ((), "") for form in forms])
    return list(zip(*parts, strict=True))


def _most_rows(origin: Origin, size: Sequence[int]) -> int:
    rows, budget = origin.options.batch_size, origin.options.max_tokens
    if budget is None:
        return rows or 1
    tokens = cells(*map(int, size), cell=origin.options.token_size)
    return max(1, min(rows or budget, budget // max(tokens, 1)))
