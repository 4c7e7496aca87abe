"""`precompute`: runs an encoder over a data set once, and keeps its results as another."""

import collections
import itertools
import logging
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shard_tools.build.write.out_folder import Output
from shard_tools.cli.console import track
from shard_tools.precompute.function import describe_function, warn_of_other_function
from shard_tools.precompute.inventory import Inventory, digest
from shard_tools.precompute.ledger import Ledger
from shard_tools.precompute.parts import PartWriter, Receipt
from shard_tools.precompute.provenance import describe_work
from shard_tools.precompute.results import split_rows, warn_of_batch_axes
from shard_tools.precompute.unpadded import Item, Run, UnpaddedReader
from wdsloader import DataError, Shards
from wdsloader.dataset.shards import Place, absolute, split_data
from wdsloader.storage import Storage

Encoder = Callable[[dict[str, Any]], Mapping[str, Any]]

_BATCHES_UNWRITTEN = 2
_SAMPLES_REPORTED = 200
_FOR_TRAINING = ("prompt_dropout", "dropout", "stages", "pack", "pad_to")
_logger = logging.getLogger("wdsloader")


@dataclass
class PrecomputeResult:
    """`encoded` counts this rank's work in this call. The others describe the whole set.

    `missing` samples are left to other ranks. If there are none, the set has `samples` in its
    version `version`. `rejects` has the shard, key, field and cause of each one that was left out.
    """

    encoded: int
    missing: int
    samples: int
    version: int
    rejects: list[dict[str, Any]]


def precompute(
    data: Place | Shards | Sequence[Place],
    out: Place,
    fn: Encoder,
    *,
    encoder: str = "",
    **loader_options: Any,
) -> PrecomputeResult:
    """Store `fn(batch)` for every sample of `data` as a data set in the folder `out`.

    `fn` gets batches with no padding and no fillers, and runs without gradients. A pattern such as
    `ref*` comes as a list of (C, F, H, W) tensors for each row, and an absent field as None. It
    returns a dict of tensors (B, ...), or of lists with an entry for each row: a tensor, None, or
    a list of tensors. `{"tgt": z}` is stored as `KEY.tgt.safetensors`, and a row's list under
    `"ref"` as `ref0`, `ref1` and so on. Keys, `txt` and columns are carried over.

    Call it on every rank. The same call goes on after a crash, and after the data has changed it
    encodes only what is new. `encoder` names the model, so that another one is refused as another
    recipe is. The other options are those of `wl.Loader`; `batch_size` is 1 unless given.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of a batch, not {fn!r:.80}")
    shards, options = _settle(data, loader_options)
    reader = UnpaddedReader(shards, options)
    rank, world_size, _ = reader.ranks
    files = Storage(options.get("storage_options"), options.get("transfer"))
    with reader.storage, files, ExitStack() as stack:
        _report_unusable(reader)
        inventory = Inventory(reader, shards.exclude)
        if not len(inventory.wanted):
            raise DataError(f"{reader.dataset.label}: no sample is left to encode")
        output = Output(absolute(out), files, f"{digest(inventory.wanted)}-rank{rank}")
        code = describe_function(fn, options.get("transform"))
        about = describe_work(reader, inventory.source, shards, output.folder, str(encoder)) | code
        ledger = Ledger(output, inventory, about)
        warn_of_other_function(output.label, ledger.earlier, about)
        share = list(inventory.share(*ledger.done(world_size)))
        writer = PartWriter(output, ledger.prefix, Receipt(about, world_size), reader.reporter)
        try:
            _encode(reader, share, fn, writer)
        finally:
            output.remove_work_files()
        at_start, ledger = ledger, Ledger(output, inventory, about)
        if ledger.is_overtaken(at_start):  # Its results would pass for stale ones, and be removed.
            reader = UnpaddedReader(shards, options)
            stack.enter_context(reader.storage)
            now = Inventory(reader, shards.exclude)
            about = describe_work(reader, now.source, shards, output.folder, str(encoder)) | code
            ledger = _catch_up(output, inventory, now, about)
        manifest = ledger.manifest if (missing := ledger.missing) else ledger.publish()
    rejects = [{n: one[n] for n in ("shard", "key", "field", "cause")} for one in ledger.rejects]
    return PrecomputeResult(writer.encoded, missing, manifest.samples, manifest.number, rejects)


def _settle(data: Any, options: dict[str, Any]) -> tuple[Shards, dict[str, Any]]:
    """A training recipe may be used as it is, so what only training needs is left out."""
    shards, *others = split_data(data)
    if others:
        raise ValueError("precompute takes one data set. Call it for each, with a folder for each.")
    if unused := [name for name in _FOR_TRAINING if options.get(name)]:
        _logger.warning("precompute ignores %s, which is for training.", " and ".join(unused))
    own = {name: getattr(shards, name) for name in ("resize", "frames", "batch_size")}
    options = {name: value for name, value in options.items() if name not in _FOR_TRAINING}
    return shards, options | {name: value for name, value in own.items() if value is not None}


def _catch_up(output: Output, before: Inventory, now: Inventory, about: dict[str, Any]) -> Ledger:
    """The folder against the data as it is now, for the samples that this call set out to do."""
    unseen = np.setdiff1d(now.wanted, before.wanted)
    now.narrow(before.wanted)
    ledger = Ledger(output, now, about)
    if count := ledger.lacking(unseen):
        _logger.warning(
            "%s: samples were added or changed during this call, and it has no result for %d of "
            "them. Run `precompute` again.",
            output.label, count,
        )  # fmt: skip
    return ledger


def _report_unusable(reader: UnpaddedReader) -> None:
    dataset = reader.dataset
    if reader.ranks.rank == 0 or reader.reporter.raises:
        skips = dataset.left_out(reader.storage, np.flatnonzero(dataset.unusable_counts).tolist())
        examples = list(itertools.islice(skips, _SAMPLES_REPORTED))
        reader.reporter.left_out(examples, int(dataset.unusable_counts.sum()))


def _encode(
    reader: UnpaddedReader, share: list[tuple[Run, np.ndarray]], fn: Encoder, writer: PartWriter
) -> None:
    """Decoding, encoding and writing each have their own threads."""
    left, doubted = [len(stamps) for _, stamps in share], set[str]()

    def write(items: list[Item], rows: Sequence[Mapping[str, torch.Tensor]]) -> None:
        for item, tensors in zip(items, rows, strict=True):
            warn_of_batch_axes(tensors, doubted)
            writer.add(item, share[item.run][1], tensors)
            left[item.run] -= 1
            if not left[item.run]:
                writer.finish()

    def encoded(pool: ThreadPoolExecutor) -> Generator[Item, None, None]:
        unwritten: collections.deque[Future[None]] = collections.deque()
        with closing(reader.batches(run for run, _ in share)) as batches:
            for items, batch in batches:
                with torch.no_grad():
                    rows = split_rows(fn(batch), len(items)) if batch else [{}]
                unwritten.append(pool.submit(write, items, rows))
                if len(unwritten) > _BATCHES_UNWRITTEN:
                    unwritten.popleft().result()
                yield from items
        for future in unwritten:
            future.result()

    try:
        with ThreadPoolExecutor(1, "wdsloader-write") as pool, closing(encoded(pool)) as items:
            for _ in items if reader.ranks.rank else track(items, "Encoding", sum(left)):
                pass
    finally:
        writer.finish()  # After an error or Ctrl-C too, what has been encoded is kept.
