"""`precompute`: runs an encoder over a data set once, and keeps its results as another."""

import itertools
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from shard_tools.build.write.out_folder import OutFolder
from shard_tools.cli.console import track
from shard_tools.precompute.batches import Encoder, encode_runs
from shard_tools.precompute.ledger import Ledger
from shard_tools.precompute.parts import PartWriter, Receipt
from shard_tools.precompute.publishing import publish
from shard_tools.precompute.runs import Run, runs_of
from shard_tools.precompute.source import SourceData
from shard_tools.precompute.spot_check import check_same_encoder
from wdsloader import DataError, Shards
from wdsloader.checks import check_int, check_keywords
from wdsloader.dataset.format.manifest import Manifest
from wdsloader.dataset.shards import PathOrUrl, absolute, split_data
from wdsloader.dataset.versions.history import read_newest
from wdsloader.dataset.versions.takedown import follow_origin, register_computed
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
    fn: Encoder,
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
        source = SourceData(storage, shards, options, variants)
        return _RankCall(source, files, absolute(out), str(encoder)).run(fn)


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

    def __init__(self, source: SourceData, storage: Storage, folder: str, encoder: str) -> None:
        self._source, self._encoder, options = source, encoder, source.options
        ranks = find_ranks(options.rank, options.world_size, options.ranks_per_node, options.group)
        self._rank, self._world_size = ranks.rank, ranks.world_size
        self._output = OutFolder.at(folder, storage, f"{source.call_id}-rank{self._rank}")
        self._unusable = int(source.chosen.unusable_counts.sum())
        self._total = len(source.wanted) + self._unusable
        self._allowed = LossLimit.parse(options.max_errors, "max_errors").allowed(self._total)
        self._encoded = self._rejected = 0

    def run(self, fn: Encoder) -> PrecomputeResult:
        source, output = self._source, self._output
        self._report_unusable()
        if not len(source.wanted):
            raise DataError(f"{source.label}: no sample is left to encode")
        ledger = Ledger(output, source, source.wanted)
        if ledger.manifest.number:
            output.storage.check_changeable(output.file("_wdsloader"))
        ledger.check_same_work(source.provenance(output.folder, self._encoder))
        check_same_encoder(ledger, fn)
        for origin in source.folders:  # first, so that no takedown can miss what is written
            register_computed(output.storage, origin, output.folder, source.root)
        share = ledger.share(self._rank, self._world_size)
        try:
            self._work(ledger, share, fn)
            # A purge takes whole parts with it, and so the results of other samples.
            ledger = self._ledger_now()
            own = ledger.source.places_of(source.work_ids[share])
            if len(vanished := np.intersect1d(ledger.missing, own)):
                self._work(ledger, vanished, fn)
                ledger = self._ledger_now()
            missing = len(ledger.missing)
            rejects = [{name: one[name] for name in _SHOWN} for one in ledger.rejects]
            self._check_loss(ledger.lost, [Skip(**one) for one in rejects[:1]])
        except TooManyLost:
            self._ledger_now().forget_rejects()
            raise
        finally:
            output.remove_work_files()
        if not missing:
            self._publish(ledger)
        manifest = read_newest(output.storage, output.folder) or Manifest()
        return PrecomputeResult(self._encoded, missing, manifest.samples, manifest.number, rejects)

    def _ledger_now(self, manifest: Manifest | None = None) -> Ledger:
        """Against the newest data, for those samples of the call that it still has unchanged."""
        source, now = self._source, self._source.newest()
        places = now.places_of(source.work_ids[source.wanted])
        return Ledger(self._output, now, np.intersect1d(places, now.wanted), manifest)

    def _report_unusable(self) -> None:
        dataset = self._source.chosen
        shards = np.flatnonzero(dataset.unusable_counts).tolist()
        left_out = dataset.left_out(self._source.storage, shards)
        skips = list(itertools.islice(left_out, _SAMPLES_REPORTED))
        self._check_loss(0, skips)
        for skip in skips:
            self._report(skip, is_shown=self._rank == 0)

    def _report(self, skip: Skip, is_shown: bool = True) -> None:
        if self._source.options.on_error == "raise":
            raise DataError(str(skip))
        if is_shown:
            logger.warning("skipped %s", skip)

    def _check_loss(self, rejected: int, examples: Sequence[Skip]) -> None:
        lost = self._unusable + rejected
        if examples and (lost > self._allowed or lost == self._total):
            raise TooManyLost(
                f"{self._source.label}: {lost:,} of its {self._total:,} samples were left out, and "
                f"at most {self._allowed:,} may be. One of them: {examples[0]}. Mend them and call "
                "again, which keeps what was encoded, or raise max_errors."
            )

    def _work(self, ledger: Ledger, share: np.ndarray, fn: Encoder) -> None:
        source, output = ledger.source, self._output
        blank = Receipt(source.provenance(output.folder, self._encoder).to_json(), self._world_size)
        writer = PartWriter(output, ledger.prefix, blank, ledger.manifest.purges)

        def keep(run: Run, position: int) -> None:
            result = run.result(position)
            if result.skip:
                self._report(result.skip)
                self._rejected += 1
                self._check_loss(self._rejected, [result.skip])
            writer.add(result, run.work)

        to_copy = np.intersect1d(share, ledger.to_copy)
        to_encode, copied = np.setdiff1d(share, to_copy), len(to_copy)
        try:
            for places in runs_of(source, to_copy):
                run = Run(source, places)
                for result in run.copies(ledger.results, ledger.rows_of(places)):
                    writer.add(result, run.work)
            with closing(encode_runs(source, fn, runs_of(source, to_encode), keep)) as sizes:
                rows = (row for size in sizes for row in range(size))
                shown = track(rows, "Encoding", len(to_encode) * source.variants)
                for _ in rows if self._rank else shown:
                    pass
        finally:
            writer.finish()  # After an error or Ctrl-C too, what has been encoded is kept.
        self._encoded += writer.written - copied

    def _publish(self, ledger: Ledger) -> None:
        source, output = ledger.source, self._output
        publish(ledger, self._ledger_now, self._encoder)
        for origin in source.folders:
            follow_origin(output.storage, output.folder, origin)
        if count := len(ledger.without_result(np.setdiff1d(source.wanted, ledger.wanted))):
            logger.warning(
                "%s: samples were added or changed during this call, and it has no result for %d "
                "of them. Run `precompute` again.", output.label, count,
            )  # fmt: skip
