"""`wl.Loader`: its options, and its place in the plan.

A `Catalog` opens the data, its `Planner` says which samples make each batch, a `Cursor` keeps the
position in that plan, and a `Feed` reads and decodes the batches that come next.
"""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from copy import copy
from dataclasses import replace
from itertools import islice
from typing import Any, Self

from torch.utils.data import IterableDataset, get_worker_info

from wdsloader.basics.checks import Problems, check_int
from wdsloader.catalog.catalog import Catalog
from wdsloader.catalog.requests import describe, planned_keys, requests
from wdsloader.config.recipe_file import make_loader
from wdsloader.dataset.shards import split_data, with_default_fields
from wdsloader.integrations import accelerate, dataloader, torchdata
from wdsloader.integrations.accumulation import check_accumulation
from wdsloader.integrations.check_ranks import cluster_shape
from wdsloader.integrations.launchers import default_threads, members_of
from wdsloader.integrations.lightning import LightningSupport
from wdsloader.integrations.membership import Membership
from wdsloader.integrations.peers import Peers
from wdsloader.options.conflicts import find_conflicts
from wdsloader.options.for_runtime import make_resources
from wdsloader.options.options import Options, takes_arguments_of
from wdsloader.plan.inputs import Cluster
from wdsloader.plan.planner import Planner
from wdsloader.plan.position import PlannedBatch, Position
from wdsloader.runtime.collate import Batch
from wdsloader.runtime.cursor import Cursor, WorkerPosition
from wdsloader.runtime.feed import Feed, Resources
from wdsloader.runtime.report import Reporter, Tally, flattened
from wdsloader.runtime.schedule import gated, to_epoch_end, workers_share
from wdsloader.runtime.transport import WorkerBatch
from wdsloader.runtime.waiting import RecentWait
from wdsloader.storage import Storage


class Loader(LightningSupport, IterableDataset[Batch]):
    """Batches of editing samples for one rank: padded (B, C, F, H, W) tensors with masks.

    Iterate it directly, or wrap it in `DataLoader(loader, batch_size=None, num_workers=n)`. An
    iteration goes on from the current position to the end of the epoch. `wl.Batch` lists the keys.

    Args:
        data: A folder of tars, a manifest, a tar, a brace or glob pattern, a URL, a `pipe:`
            command, a `wl.Shards`, or a list of these to mix.
        fields: From batch key to member suffix or `wl.Field`. The default is
            `{"source": "src", "target": "tgt", "prompt": "txt"}`.
        resize: A policy such as `wl.Area(480, 832)`. None keeps the stored size.
        frames: Which frames of a clip to take, such as `wl.Frames(33)`. None takes all.
        batch_size: The rows of a batch on one rank. Give this, `max_tokens` or both.
        max_tokens: A budget for a batch, padding included, so that small samples get more rows.
        seed: Decides the order and every random choice. Give all ranks the same.
        flip: The probability that a sample is mirrored.
        dropout: A list of `wl.Dropout(p, fields)`, to blank several fields together.
        resampled: False gives each sample once an epoch. True gives an endless stream, in which
            data sets are drawn by weight.
        dtype: Of pixels and float arrays: float32, bfloat16, float16, or uint8 for plain levels.
        device: Deliver tensors there. DataLoader workers refuse it.
        token_size: The frames, height and width that make one token. For latents, count in
            their cells, as in `(1, 2, 2)`.
        tokens: The fields that the model attends over. The budget, buckets and balance then cover
            them all, and batches get `tokens`. None counts one picture of the sample's shape.
        pack: Pad nothing: fields are lists of rows, whose tokens add up to at most `max_tokens`.
        attention_tokens: The length at which attention costs the model as much as its other
            layers do. Ranks are balanced by it. `math.inf` counts tokens alone.
        bucket: Batch like shapes together. False batches in shuffled order, and pads.
        leftovers: Samples that fill no batch of their own shape are padded, or make short batches.
        pad_to: A fixed (F, H, W) for every batch, for `torch.compile` and XLA.
        shuffle: False, with `bucket=False` on one rank, gives the stored order.
        batches_per_epoch: Cuts a resampled stream into epochs.
        mix: Whether data sets are mixed by sample, or each optimiser step is of one data set.
        stages: A list of `wl.Stage`, which change options from a given optimiser step on.
        loss_unit: What `loss_weight` counts alike: pixels, tokens or samples.
        rank: This process's number. It is detected if None.
        world_size: The number of ranks. Give it with `rank`, or neither.
        ranks_per_node: Lets each node read mostly its own shards, and divides its cores.
        group: The data-parallel `ProcessGroup` or 1-D `DeviceMesh`, if not all ranks.
        accumulate: The batches that each rank takes in one optimiser step.
        prompt_dropout: The probability that the field `prompt` is blanked.
        prompt_bytes: Also give the prompt as this many bytes of UTF-8.
        patches: Also give these fields as patches for a vision-language encoder: their names, or
            a `wl.Patches`.
        transform: A function of a sample's dict, or a torchvision v2 transform. It runs after
            resizing and before normalising.
        normalize: The pixels' (mean, std) on the 0..1 scale. The default gives [-1, 1].
        jpeg_margin: A JPEG is decoded at reduced scale where that leaves this many times the size
            needed. 1 is fastest, and `math.inf` turns it off.
        threads: Decode threads. The default is this rank's share of the cores, at most 32.
        prefetch_bytes: The most memory for batches in the making and the last two handed over,
            or for three batches if that is more.
        on_error: Whether a bad sample is logged and replaced by a filler, or raises `DataError`.
        max_errors: The samples that each data set may lose: a number, or a share such as 0.2.
            None allows 1% or 5 at the start, and 5% or 100 of the rows in the running job.
        new_mix: Let `load_state_dict` accept a state of other data, weights or options. Set it
            here when a framework does the loading.
        storage_options: Credentials and endpoints, as fsspec takes them.
        transfer: A `wl.Transfer`: timeouts, retries and the disk cache.
    """

    @takes_arguments_of(Options)
    def __init__(self, given: Options) -> None:
        sets = [with_default_fields(shards, given.fields) for shards in split_data(given.data)]
        Problems(find_conflicts(given, sets)).refuse()
        self._resources = make_resources(given)

        # The ranks find each other first, so that all of them open one version of the data.
        self._membership = Membership(
            given.rank, given.world_size, given.ranks_per_node, given.group
        )
        asked_for = [(shards.data, shards.where, shards.fields) for shards in sets]
        self._peers = Peers(members_of(given.group), asked_for)
        given = replace(given, group=None)  # A group can't be pickled for workers.

        self._reporter = Reporter(given.on_error, given.max_errors)
        with Storage(given.storage_options, given.transfer) as storage:
            self._catalog = Catalog(storage, given, sets, self._reporter, self._peers.first_version)
        planner = self._catalog.planner(Cluster(*self._membership.ranks, given.accumulate))
        self._peers.publish(planner)

        self._cursor_as_is = Cursor(planner, given.new_mix)
        self._cursor_as_is.link.listen(self._receive)
        self._has_delivered = False
        self._recent_wait = RecentWait()
        self._feed: Feed | None = None  # the threads that make batches ahead
        self._feed_at: Position | None = None  # the position that its next batch follows

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Read a YAML recipe, or a ready one by name. Keywords replace its options."""
        return make_loader(cls, Loader, path, overrides)

    @property
    def _cursor(self) -> Cursor:
        """The cursor, after a look at the ranks that `_cursor_as_is` goes without.

        The process group may start, and other ranks restart, after the loader is made.
        """
        if not self._has_delivered or self._membership.has_new_group:
            self._meet_ranks()
        return self._cursor_as_is

    def _meet_ranks(self) -> None:
        """Plan again if the ranks, or the version of the data that they agree on, have changed."""
        cursor = self._cursor_as_is
        old_planner = cursor.planner
        cluster = Cluster(*self._membership.update(), old_planner.cluster.accumulate)
        has_new_peers = self._peers.join()
        catalog = self._catalog
        if has_new_peers:
            catalog = catalog.agreed(self._peers.first_version, self._reporter)
        if cluster != old_planner.cluster or catalog is not self._catalog:
            self.close()
            self._catalog = catalog
            cursor.change_planner(catalog.planner(cluster))
        if has_new_peers or cursor.planner is not old_planner:
            self._peers.publish(cursor.planner)

    def _take_rank(self, rank: int, world_size: int) -> None:
        self._membership.follow_trainer(rank, world_size)
        self._meet_ranks()

    def __iter__(self) -> Iterator[Batch]:
        cursor = self._cursor
        worker = get_worker_info()
        self._membership.refuse_wrong_guess()
        dataloader.refuse_batching_twice()
        accumulated = accelerate.accumulation()
        if accumulated > 1:  # At 1, the loop may do it by itself.
            check_accumulation(cursor.planner, "Accelerate", accumulated)
        for dataset in self._catalog.datasets:
            dataset.begin_epoch()
        if worker is None:
            done_epoch = cursor.begin_iteration()
            return torchdata.ResumableIteration(self._iterate(cursor, done_epoch), cursor)
        if self._resources.device is not None:
            raise ValueError(
                "DataLoader workers can't deliver on a device: drop device or the workers"
            )
        # Settled now and not at the first batch, since a wrapper may ask for the state in between.
        return self._iterate_in_worker(cursor, cursor.begin_in_worker(), worker.num_workers)

    def _iterate(self, cursor: Cursor, done_epoch: int | None) -> Generator[Batch, None, None]:
        """One iteration in the trainer's process. It is empty if it stands for a `done_epoch`.

        A batch waits in a `box` and is popped as it is yielded, so that this frame doesn't keep
        its buffers from being used again.
        """
        if done_epoch is not None:
            cursor.book(done_epoch + 1)
            return
        feed, ended = None, False
        is_exiting = sys.is_finalizing  # Taken now, since by then this module's names may be gone.
        try:
            while not ended:
                position = cursor.position
                feed = self._feed_from(cursor.planner, position)
                if not (delivery := feed.take(position.epoch)):
                    return
                box = [self._with_planned_keys(delivery.batch, delivery.tag)]
                state, ended = box[0]["state"], delivery.tag.ends_epoch
                self._feed_at = delivery.tag.after
                self._recent_wait.add(delivery.tally.wait_seconds)
                self._count_batch(delivery.tally, cursor.handed, state, ended)
                cursor.advance(delivery.tag.after, state)
                del delivery
                yield box.pop()
        finally:
            if not is_exiting():
                cursor.tell_workers()
                if feed and feed is self._feed:
                    waits_for_next_epoch = ended and feed.pause()
                    if not waits_for_next_epoch:
                        self.close()

    def _feed_from(self, planner: Planner, position: Position) -> Feed:
        """The running feed if it goes on from there, or else a new one."""
        if not self._feed or self._feed.is_inherited or self._feed_at != position:
            self.close()
            self._feed = self._new_feed(planner.batches(position), position.epoch)
        self._feed_at = position
        return self._feed

    def _iterate_in_worker(
        self, cursor: Cursor, own: WorkerPosition, workers: int
    ) -> Iterator[Any]:
        """This worker's share of an iteration. Its counts reach `_receive` with each batch."""
        if own.position.epoch != own.epoch:
            return
        planned = workers_share(cursor.planner.batches(own.position), own.skip, workers)
        feed = self._new_feed(planned, own.epoch)
        number = own.skip
        try:
            while delivery := feed.take(own.position.epoch):
                cursor.in_worker = own = WorkerPosition(delivery.tag.after, own.epoch, workers - 1)
                self._reporter.total.add(delivery.tally)
                box = [WorkerBatch(self._with_planned_keys(delivery.batch, delivery.tag))]
                state, ended = box[0]["state"], delivery.tag.ends_epoch
                box[0].on_arrival = cursor.link.receipt(delivery.tally, number, state, ended)
                if ended:
                    cursor.link.reached(state, is_end=True)
                number += workers
                del delivery
                yield box.pop()
        finally:
            feed.close()

    def _count_batch(self, tally: Tally, number: int, state: str, ends_epoch: bool) -> None:
        """In the trainer's process, for its own batches and those of workers."""
        self._has_delivered = True
        self._reporter.total.add(tally)
        self._peers.compare(self._cursor_as_is.planner, number, state, ends_epoch)

    def _receive(self, tally: Tally, number: int, state: str, ends_epoch: bool) -> None:
        """A worker's batch has arrived. Workers come and go, so the run's losses are kept here."""
        self._reporter.losses.count_rows(tally.samples, tally.failures)
        self._count_batch(tally, number, state, ends_epoch)

    def take(self, count: int) -> list[Batch]:
        """This rank's first batches of epoch 0, the same every time. The position doesn't move."""
        planner = self._cursor.planner
        first_epoch = to_epoch_end(planner.batches(planner.start(0)))
        planned = islice(first_epoch, check_int("count", count))
        batches = []
        with closing(self._new_feed(planned, 0, self._reporter.anew())) as feed:
            while delivery := feed.take(epoch=1):  # so that it waits for no trainer
                batches.append(self._with_planned_keys(delivery.batch, delivery.tag))
        return batches

    def _new_feed(
        self, batches: Iterable[PlannedBatch], epoch: int, reporter: Reporter | None = None
    ) -> Feed:
        """With a `reporter` of its own, it runs beside an iteration and leaves that alone."""
        catalog = self._catalog.with_own_storage()
        # The planner reads shapes through the catalog's own storage.
        storages = [catalog.storage]
        if not reporter:
            storages.append(self._catalog.storage)

        def interrupt() -> None:
            for storage in storages:
                storage.close()

        return Feed(
            requests(catalog, gated(batches, epoch)),
            self._settled_resources(),
            reporter or self._reporter,
            interrupt,
            crosses=get_worker_info() is not None,
            on_pause=catalog.storage.finish_reads,
        )

    def _with_planned_keys(self, batch: Any, planned: PlannedBatch) -> Batch:
        return batch | planned_keys(self._catalog, planned, self._cursor_as_is.planner.encode)

    def _settled_resources(self) -> Resources:
        threads = self._resources.threads or default_threads(self._membership.given_per_node)
        return self._resources._replace(threads=threads)

    def __len__(self) -> int:
        """This rank's batches in a whole epoch: exact, and the same on every rank."""
        if (length := self._length_for_lightning()) is not None:
            return length
        position = self._cursor.known_position()
        return self._cursor_as_is.planner.epoch_length(position.epoch, position)

    def __bool__(self) -> bool:
        return True  # or `if loader:` would ask an endless stream for its length

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._cursor_as_is.known_position().epoch

    def set_epoch(self, epoch: int) -> None:
        """Jump to the start of an epoch. Does nothing if that is the current one.

        Right after `load_state_dict`, an epoch that the state has finished gives no batches.
        """
        accelerate.refuse_wrapper()
        self._cursor.set_epoch(check_int("epoch", epoch, 0))

    def reset(self) -> None:
        """Go back to the start of the current epoch, or of the one that was just set."""
        self._cursor.reset()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed over; the same on every rank."""
        cursor = self._cursor
        if cursor.in_worker:
            return torchdata.worker_state(cursor, cursor.in_worker)
        if cursor.workers_have_run:
            raise RuntimeError(
                "DataLoader workers have run, and this process can't see how far they got. Save "
                '{"state": batch["state"]}, or use a DataLoader that saves its workers\' states.'
            )
        return {"state": cursor.planner.encode(cursor.used)}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *, new_mix: bool | None = None
    ) -> None:
        """Resume, on any number of ranks. `new_mix` accepts changed data, weights or options."""
        if not isinstance(state_dict, Mapping) or not isinstance(state_dict.get("state"), str):
            raise ValueError(
                f'expected {{"state": str}} as state_dict() gives, not {state_dict!r:.80}'
            )
        cursor = self._cursor
        if worker := get_worker_info():
            cursor.new_mix = cursor.new_mix or bool(new_mix)
            torchdata.load_worker_state(cursor, state_dict, worker.id)
            return
        new_mix = cursor.new_mix if new_mix is None else new_mix
        cursor.resume(state_dict["state"], new_mix)

    def fingerprint(self) -> str:
        """A digest of the data, options and position. Ranks that hold one plan give the same."""
        planner = self._cursor.planner
        facts = planner.encode(self._cursor_as_is.known_position()), cluster_shape(planner)
        return hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()

    def plan(self) -> Iterator[dict[str, Any]]:
        """This rank's batches to the epoch's end, with no sample read and no position moved."""
        planner = self._cursor.planner
        position = self._cursor_as_is.known_position()
        return describe(self._catalog, to_epoch_end(planner.batches(position)), planner.encode)

    def shapes(self) -> list[tuple[Any, ...]]:
        """The distinct (B, F, H, W) of this epoch's batches, on all ranks.

        Each field in `tokens` that has a shape of its own adds it: (F, H, W), (N, F, H, W) for
        references, or (L,) for an array. Packed batches give (B, tokens).
        """
        position = self._cursor.known_position()
        found = self._cursor_as_is.planner.shapes(position.epoch, position)
        return sorted(set(map(self._catalog.measurer.shown, found)))

    def stats(self, *, flat: bool = False) -> dict[str, Any]:
        """Counts of this rank's batches so far. A worker's count when they reach this process.

        `flat` gives numbers alone, under names such as `loader/wait_share`, for a logger.
        """
        stats = self._reporter.total.summary()
        stats |= {
            "wait_share": self._recent_wait.share(),
            "threads": self._settled_resources().threads,
        }
        return flattened(stats, "loader") if flat else stats

    def close(self) -> None:
        """End the threads and free the buffers. The position stays, and iterating goes on."""
        feed, self._feed = self._feed, None
        if feed:
            feed.close()
        self._catalog.storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask for its rank or its share of the cores.
        settled = {"_cursor_as_is": copy(self._cursor), "_resources": self._settled_resources()}
        return self.__dict__ | settled | {"_feed": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._cursor_as_is.link.listen(self._receive)


def booked_seconds(loader: Loader) -> Counter[str]:
    """For `shard_tools`: the stopwatch's laps, which came with the batches so far."""
    return loader._reporter.total.seconds


def inspect_plan(loader: Loader) -> tuple[Planner, Catalog, Position]:
    """For `shard_tools` and `wdsloader.compat`."""
    return loader._cursor.planner, loader._catalog, loader._cursor.position
