"""Figures about a plan, for all ranks together."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from wdsloader.limits import MAX_SHARDS
from wdsloader.plan.batches import Batches
from wdsloader.plan.costs import tokens
from wdsloader.plan.planner import Planner
from wdsloader.plan.samples import Samples
from wdsloader.plan.steps import StepRun


@dataclass(frozen=True)
class Summary:
    """Shares lie between 0 and 1."""

    steps: int
    samples: int
    fillers: int
    shapes: dict[tuple[int, ...], int]  # batches of each shape, commonest first
    mix: dict[str, float]  # each data set's share of the samples
    padding: float  # of the pixels of real rows, or of their tokens if `tokens` names fields
    idle: float  # of the ranks' time, spent waiting for the slowest in each step
    home: float  # of the samples, read by the node that reads most of their shard
    loss: dict[str, float]  # each data set's share of the loss, at equal errors
    tokens: int
    budget: float | None  # the share of `max_tokens` that batches use, if there is one
    stages: dict[int, int]  # the steps of each


def summarise(
    planner: Planner, runs: Iterable[StepRun] | None = None, steps: int | None = None
) -> Summary:
    """Sum up some runs, or else the first epoch; at most `steps` of them."""
    totals = _Totals(planner)
    if runs is None:
        runs = planner.rest_of_epoch(planner.start(0))
    for run in runs:
        count = run.steps if steps is None else min(run.steps, steps - totals.steps)
        totals.add(run, count)
        if totals.steps == steps:
            break
    return totals.summary()


class _Totals:
    def __init__(self, planner: Planner) -> None:
        self._planner, self._options, self._cluster = planner, planner.options, planner.cluster
        self.steps = self._fillers = self._tokens = self._budgeted = self._budget = 0
        self._content = self._padded = self._busy = self._elapsed = 0.0
        self._shapes: Counter[tuple[int, ...]] = Counter()
        self._stages: Counter[int] = Counter()
        self._reads: Counter[tuple[int, int]] = Counter()  # by shard and node
        self._drawn = np.zeros(len(planner.sets), np.int64)
        self._loss = np.zeros(len(planner.sets))

    def add(self, run: StepRun, steps: int) -> None:
        options, world_size = self._options, self._cluster.world_size
        batches = run.batches.take(slice(steps * world_size * run.round.accumulate))
        delivered = batches.delivered()
        self.steps += steps
        self._stages[run.stage] += steps
        self._shapes.update(batches.shapes(options))
        self._fillers += int((batches.rows - batches.real).sum())
        self._add_tokens(batches, int(delivered.rows.tokens.sum()), run.stage)
        weighted = delivered.loss_units(options) * run.loss_weight
        self._loss += np.bincount(delivered.rows.dataset, weighted, len(self._loss))
        by_rank = batches.cost(options).reshape(steps, world_size, -1).sum(axis=2)
        self._busy += by_rank.sum()
        self._elapsed += by_rank.max(axis=1).sum() * world_size
        rank = np.repeat(np.arange(len(batches)), batches.real) // run.round.accumulate % world_size
        self._add_reads(delivered.rows.take(delivered.valid), rank // self._cluster.ranks_per_node)

    def _add_tokens(self, batches: Batches, used: int, stage: int) -> None:
        options, shape = self._options, batches.padded(self._options)
        self._tokens += used
        if limit := options.in_stage(stage).max_tokens:
            self._budgeted += used
            self._budget += limit * len(batches)
        if options.pack:
            content, padded = used, used
        elif options.tokens:
            content, padded = used, (tokens(shape, options) * batches.real).sum()
        else:
            content = batches.pixels.sum(dtype=np.float64)
            padded = (shape.prod(axis=1, dtype=np.float64) * batches.real).sum()
        self._content += content
        self._padded += padded

    def _add_reads(self, rows: Samples, node: np.ndarray) -> None:
        self._drawn += np.bincount(rows.dataset, minlength=len(self._drawn))
        shard = self._planner.locate(rows.dataset, rows.place)[0]
        shard += rows.dataset.astype(np.int64) * MAX_SHARDS
        nodes = self._cluster.world_size
        readers, counts = np.unique(shard * nodes + node, return_counts=True)
        for reader, count in zip(readers.tolist(), counts.tolist(), strict=True):
            self._reads[divmod(reader, nodes)] += count

    def summary(self) -> Summary:
        at_home: Counter[int] = Counter()
        for (shard, _), count in self._reads.items():
            at_home[shard] = max(at_home[shard], count)
        samples = int(self._drawn.sum())
        names = [data.name for data in self._planner.sets]
        return Summary(
            steps=self.steps,
            samples=samples,
            fillers=self._fillers,
            shapes=dict(self._shapes.most_common()),
            mix=dict(zip(names, (self._drawn / samples).tolist(), strict=True)),
            padding=float(1 - self._content / (self._padded or 1)),
            idle=float(1 - self._busy / self._elapsed) if self._elapsed else 0.0,
            home=at_home.total() / samples,
            loss=dict(zip(names, (self._loss / (self._loss.sum() or 1)).tolist(), strict=True)),
            tokens=self._tokens,
            budget=self._budgeted / self._budget if self._budget else None,
            stages=dict(self._stages),
        )
