"""`precompute`: runs an encoder over a data set once, and keeps its results as another."""

import itertools
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from shard_tools.build.write.out_folder import OutFolder
from shard_tools.cli.console import track
from shard_tools.precompute.batches import EncoderFunction, encode_chunks
from shard_tools.precompute.chunks import SampleChunk, chunks_of
from shard_tools.precompute.inventory import Inventory
from shard_tools.precompute.origin import Origin
from shard_tools.precompute.parts import PartWriter, Receipt
from shard_tools.precompute.publishing import publish
from shard_tools.precompute.spot_check import check_same_encoder
from wdsloader import DataError, Shards
from wdsloader.basics.checks import check_int, check_keywords
from wdsloader.dataset.format.manifest import Manifest
from wdsloader.dataset.format.own_folder import OWN_FOLDER
from wdsloader.dataset.shards import PathOrUrl, absolute, split_data
from wdsloader.dataset.takedown.computed_sets import follow_origin, register_computed
from wdsloader.dataset.versions.history import read_newest
from wdsloader.errors import Skip, logger
from wdsloader.integrations.launchers import find_ranks
from wdsloader.limits import MAX_VARIANTS, LossLimit
from wdsloader.options.options import DEFAULTS, Options
from wdsloader.storage import Storage

_SAMPLES_REPORTED = 200
_SHOWN = ("shard", "key", "field", "cause")  # of a reject
_FOR_TRAINING = ("prompt_dropout", "dropout", "stages", "pack", "pad_to")


class TooManyLost(DataError):
    """More samples have failed than `max_errors` allows."""


@dataclass
class PrecomputeResult:
    """`encoded` counts this rank's samples in this call. The others describe the whole set.

    `missing` samples are left to other ranks. If there are none, the set has `samples` in its
    version `version`. `rejects` has the shard, key, field and cause of each one that was left out.
    """

    encoded: int
    missing: int
    samples: int
    version: int
    rejects: list[dict[str, Any]]


def precompute(
    data: PathOrUrl | Shards | Sequence[PathOrUrl],
    out: PathOrUrl,
    fn: EncoderFunction,
    *,
    encoder: str = "",
    variants: int | None = None,
    **loader_options: Any,
) -> PrecomputeResult:
    """Store `fn(batch)` for every sample of `data` as a data set in the folder `out`.

    `fn` gets batches with no padding and no fillers, and runs without gradients. A pattern such as
    `ref*` comes as a list of (C, F, H, W) tensors for each row, and an absent field as None. It
    returns a dict of tensors (B, ...), or of lists with an entry for each row: a tensor, None, or
    a list of tensors. `{"tgt": z}` is stored as `KEY.tgt.safetensors`, and a row's list under
    `"ref"` as `ref0`, `ref1` and so on. Keys, `txt` and columns are carried over.

    Call it on every rank. The same call goes on after a crash, and after the data has changed it
    encodes only what has. It first encodes a few stored samples again, and refuses another encoder.

    Args:
        encoder: The model's name. Another name is refused, as another recipe is.
        variants: How many draws of crop, flip, window and caption to store for each sample. A
            loader takes the next on each pass.
        loader_options: Those of `wl.Loader`. `batch_size` is 1 unless given.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of a batch, not {fn!r:.80}")
    if variants is not None:
        variants = check_int("variants", variants, 1, MAX_VARIANTS)
    shards, options = _settle(data, loader_options)
    settings = options.storage_options, options.transfer
    # Ending a stream of batches closes its storage, so the writing has one of its own.
    with Storage(*settings) as storage, Storage(*settings) as files:
        origin = Origin(storage, shards, options, variants)
        return _RankCall(origin, files, absolute(out), str(encoder)).run(fn)


def _settle(data: Any, given: dict[str, Any]) -> tuple[Shards, Options]:
    """A training recipe may be used as it is, so what only training needs is left out."""
    check_keywords("precompute", given, DEFAULTS)
    shards, *others = split_data(data)
    if others:
        raise ValueError("precompute takes one data set. Call it for each, with a folder for each.")
    options = {name: value for name, value in given.items() if name not in _FOR_TRAINING}
    for name in ("resize", "frames", "batch_size"):
        if getattr(shards, name) is not None:
            options[name] = getattr(shards, name)
    return shards, Options(shards, **options)


class _RankCall:
    """One rank's work in one call: check the folder, encode a share, and publish if it is last."""

    def __init__(self, origin: Origin, storage: Storage, folder: str, encoder: str) -> None:
        self._origin, self._encoder, options = origin, encoder, origin.options
        ranks = find_ranks(options.rank, options.world_size, options.ranks_per_node, options.group)
        self._rank, self._world_size = ranks.rank, ranks.world_size
        self._output = OutFolder.at(folder, storage, f"{origin.call_id}-rank{self._rank}")
        self._unusable = int(origin.chosen.unusable_counts.sum())
        self._total = len(origin.wanted) + self._unusable
        self._allowed = LossLimit.parse(options.max_errors, "max_errors").allowed(self._total)
        self._encoded = self._rejected = 0

    def run(self, fn: EncoderFunction) -> PrecomputeResult:
        origin, output = self._origin, self._output
        self._report_unusable()
        if not len(origin.wanted):
            raise DataError(f"{origin.label}: no sample is left to encode")
        inventory = Inventory(output, origin, origin.wanted)
        if inventory.manifest.number:
            output.storage.check_changeable(output.file(OWN_FOLDER))
        inventory.check_same_work(origin.provenance(output.folder, self._encoder))
        check_same_encoder(inventory, fn)
        for folder in origin.folders:  # first, so that no takedown can miss what is written
            register_computed(output.storage, folder, output.folder, origin.root)
        share = inventory.share(self._rank, self._world_size)
        try:
            self._work(inventory, share, fn)
            # A purge takes whole parts with it, and so the results of other samples.
            inventory = self._inventory_now()
            own = inventory.origin.places_of(origin.work_ids[share])
            vanished = np.intersect1d(inventory.missing, own)
            if len(vanished):
                self._work(inventory, vanished, fn)
                inventory = self._inventory_now()
            missing = len(inventory.missing)
            rejects = [{name: one[name] for name in _SHOWN} for one in inventory.rejects]
            self._check_loss(inventory.lost, [Skip(**one) for one in rejects[:1]])
        except TooManyLost:
            self._inventory_now().forget_rejects()
            raise
        finally:
            output.remove_work_files()
        if not missing:
            self._publish(inventory)
        manifest = read_newest(output.storage, output.folder) or Manifest()
        return PrecomputeResult(self._encoded, missing, manifest.samples, manifest.number, rejects)

    def _inventory_now(self, manifest: Manifest | None = None) -> Inventory:
        """Against the newest data, for those samples of the call that it still has unchanged."""
        origin, now = self._origin, self._origin.newest()
        places = now.places_of(origin.work_ids[origin.wanted])
        return Inventory(self._output, now, np.intersect1d(places, now.wanted), manifest)

    def _report_unusable(self) -> None:
        dataset = self._origin.chosen
        shards = np.flatnonzero(dataset.unusable_counts).tolist()
        left_out = dataset.left_out(self._origin.storage, shards)
        skips = list(itertools.islice(left_out, _SAMPLES_REPORTED))
        self._check_loss(0, skips)
        for skip in skips:
            self._report(skip, is_shown=self._rank == 0)

    def _report(self, skip: Skip, is_shown: bool = True) -> None:
        if self._origin.options.on_error == "raise":
            raise DataError(str(skip))
        if is_shown:
            logger.warning("skipped %s", skip)

    def _check_loss(self, rejected: int, examples: Sequence[Skip]) -> None:
        lost = self._unusable + rejected
        if examples and (lost > self._allowed or lost == self._total):
            raise TooManyLost(
                f"{self._origin.label}: {lost:,} of its {self._total:,} samples were left out, and "
                f"at most {self._allowed:,} may be. One of them: {examples[0]}. Mend them and call "
                "again, which keeps what was encoded, or raise max_errors."
            )

    def _work(self, inventory: Inventory, share: np.ndarray, fn: EncoderFunction) -> None:
        origin, output = inventory.origin, self._output
        blank = Receipt(origin.provenance(output.folder, self._encoder).to_json(), self._world_size)
        writer = PartWriter(output, inventory.prefix, blank)

        def keep(chunk: SampleChunk, position: int) -> None:
            result = chunk.result(position)
            if result.skip:
                self._report(result.skip)
                self._rejected += 1
                self._check_loss(self._rejected, [result.skip])
            writer.add(result, chunk.work)

        to_copy = np.intersect1d(share, inventory.to_copy)
        to_encode, copied = np.setdiff1d(share, to_copy), len(to_copy)
        try:
            for places in chunks_of(origin, to_copy):
                chunk = SampleChunk(origin, places)
                for result in chunk.copies(inventory.results, inventory.rows_of(places)):
                    writer.add(result, chunk.work)
            with closing(encode_chunks(origin, fn, chunks_of(origin, to_encode), keep)) as sizes:
                rows = (row for size in sizes for row in range(size))
                shown = track(rows, "Encoding", len(to_encode) * origin.variants)
                for _ in rows if self._rank else shown:
                    pass
        finally:
            writer.finish()  # After an error or Ctrl-C too, what has been encoded is kept.
        self._encoded += writer.written - copied

    def _publish(self, inventory: Inventory) -> None:
        origin, output = inventory.origin, self._output
        publish(inventory, self._inventory_now, self._encoder)
        for folder in origin.folders:
            follow_origin(output.storage, output.folder, folder)
        if count := len(inventory.without_result(np.setdiff1d(origin.wanted, inventory.wanted))):
            logger.warning(
                "%s: samples were added or changed during this call, and it has no result for %d "
                "of them. Run `precompute` again.", output.label, count,
            )  # fmt: skip
