"""Turns a state of format 1 or 2 into today's."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np

from wdsloader.basics.ragged import run_starts
from wdsloader.dataset.shards import Shards
from wdsloader.dataset.table import Table
from wdsloader.errors import DataError
from wdsloader.fields.field import Field
from wdsloader.geometry.draws import Draws
from wdsloader.legacy.sets import places_now
from wdsloader.legacy.states.data import TAG_PRIME, OldSet
from wdsloader.legacy.states.mixture import OldMixture
from wdsloader.legacy.states.replay import delivered_in_rounds
from wdsloader.legacy.states.saved import OldState, Version, brief, read_old_state
from wdsloader.legacy.states.stream import OldStream, StreamStart, integer_shares
from wdsloader.plan.inputs import ATTENTION_TOKENS, PlanOptions
from wdsloader.plan.order import Pieces
from wdsloader.plan.planner import Planner
from wdsloader.plan.position import Position, RoundStart
from wdsloader.plan.progress import PASS, Order, Progress
from wdsloader.plan.resuming import shown_shares
from wdsloader.plan.samples import Samples, measured
from wdsloader.plan.spans import Spans
from wdsloader.plan.state import Counters, Saved
from wdsloader.storage import Storage

# The replay takes these from the state, so they may have changed.
_REPLAYED = (
    "batch_size", "max_tokens", "token_size", "bucket", "shuffle", "seed", "resampled",
    "batches_per_epoch", "attention_tokens",
)  # fmt: skip
# The state holds too little of these to replay them.
_NEEDED = ("resize", "frames", "tokens", "pack", "leftovers", "pad_to", "mix")
_UNSAID = {
    "tokens": "()", "pack": "False", "leftovers": "pad", "mix": "sample",
    "attention_tokens": str(float(ATTENTION_TOKENS)),
}  # fmt: skip
_TRACKED_SETS = 10

Extents = Callable[[str], np.ndarray]


class OpenedSet(NamedTuple):
    """One of the loader's data sets."""

    shards: Shards
    fields: Mapping[str, Field]
    table: Table
    version: Version
    # From stored shapes, members' extents and draws to the plan's table, under options and a stage.
    measure: Callable[[np.ndarray, Extents, Callable[[], Draws], PlanOptions, int], np.ndarray]


def convert_state(
    storage: Storage, sets: Sequence[OpenedSet], text: str, planner: Planner
) -> Saved:
    """Its passes go on in today's order, with the samples that it had delivered marked."""
    state = read_old_state(text)
    conversion = _StateConverter(storage, sets, state, planner)
    progress = tuple(conversion.progress())
    first_step = conversion.steps_before_epoch()
    step, slots = first_step + state.steps_of_epoch, state.legs[-1].dealt_to
    counters = Counters(state.epoch, step, state.micro, first_step, state.elapsed)
    head = planner.head(Position(*counters, RoundStart(step, state.micro, slots, progress)))
    words = head.words | {name: conversion.words[name] for name in _REPLAYED}
    shares = shown_shares(conversion.weights_in(state.legs[-1].stage, conversion.weights))
    if conversion.weights != [data.weight for data in planner.sets]:
        for entry, share in zip(head.sets, shares, strict=True):
            entry.words["weight"] = share
    head = head._replace(words=words, accumulate=state.accumulate)
    return Saved(head, counters, np.zeros(0, bool))


def _refuse(cause: str) -> NoReturn:
    raise ValueError(
        f"the state is of an earlier format, and was saved with other data or options: {cause}. "
        "Even with new_mix=True, it tells what was delivered only under the old ones. Load it "
        "once with those, and take state_dict(): that state resumes under any change"
    )


class _StateConverter:
    """Plans the saved run again as its release did, to find the samples that it had delivered."""

    def __init__(
        self, storage: Storage, sets: Sequence[OpenedSet], state: OldState, planner: Planner
    ) -> None:
        self._storage, self._sets, self._state, self._planner = storage, sets, state, planner
        self.words = _UNSAID | state.options
        self._check_options()
        self._options = self._old_options()
        self._old_sets = self._open_all()
        self.weights = self._old_weights()
        unfinished = {
            number: (self._open(number, version), until)
            for number, (version, until) in state.unfinished.items()
        }
        self._origin = StreamStart(state.epoch, state.changes, self._carried(), unfinished)

    def _check_options(self) -> None:
        state, words, options = self._state, self.words, self._planner.options
        now = {
            **options.words,
            "tokens": f"({','.join(options.tokens)})",
            "pack": str(options.pack),
        }
        causes = [
            f"{name} was {words[name]} and is now {now[name]}"
            for name in _NEEDED
            if words[name] != brief(now[name])
        ]
        if state.data[0] != len(self._sets):
            causes.append(f"the number of data sets was {state.data[0]}, not {len(self._sets)}")
        sets_words = [data.words for data in self._planner.sets]
        fields = "; ".join(dict.fromkeys(own["fields"] for own in sets_words))
        if words["fields"] != brief(fields):
            causes.append(f"fields was {words['fields']} and is now {fields}")
        own_options = [_own_options(own) for own in sets_words]
        own_now = brief("; ".join(own_options)) if any(own_options) else None
        if words.get("the data sets' own options") != own_now:
            causes.append("the data sets' own options have changed")
        stages = max(leg.stage for leg in state.legs)
        if self._planner.setup.stages_checksum(stages) != state.stages:
            causes.append("the stages that have begun have changed")
        if causes:
            _refuse("; ".join(causes))

    def _old_options(self) -> PlanOptions:
        words, now = self.words, self._planner.options

        def number(name: str) -> int | None:
            return None if words[name] == "None" else int(words[name])

        frames, height, width = map(int, words["token_size"].strip("()").split(","))
        return replace(
            now,
            batch_size=number("batch_size"),
            max_tokens=number("max_tokens"),
            token_size=(frames, height, width),
            bucket=words["bucket"] == "True",
            one_template=words["crop_leftovers"] == "True",
            shuffle=words["shuffle"] == "True",
            seed=int(words["seed"]),
            resampled=words["resampled"] == "True",
            batches_per_epoch=number("batches_per_epoch"),
            attention_tokens=float(words["attention_tokens"]),
        )

    def _open(self, number: int, version: Version) -> OldSet:
        """A version that has been cleaned up may have selected what the present one does."""
        shards, fields, _, present, _ = self._sets[number]
        if shards.fields is None:  # More is read by default than was then.
            pictures = {name: fields[name] for name in ("source", "target") if name in fields}
            fields = pictures | {"prompt": Field("txt", kind="text")}
        try:
            return OldSet(self._storage, shards, fields, version)
        except DataError:
            return OldSet(self._storage, shards, fields, present)

    def _open_all(self) -> list[OldSet]:
        """A job may have read tars that its manifest lacked, and that a later version lists."""
        for versions in (self._state.versions, [one.version for one in self._sets]):
            sets = [self._open(*pair) for pair in enumerate(versions)]
            total = sum(one.tag for one in sets)
            weighted = sum(number * one.tag for number, one in enumerate(sets, 1))
            if [total % TAG_PRIME, weighted % TAG_PRIME] == self._state.data[1:3]:
                return sets
        _refuse(
            "a data set is new or in another place of the list, its shards, samples or filter "
            "have changed, or the version that the state was saved on has been cleaned up"
        )

    def _old_weights(self) -> list[float | None]:
        state = self._state
        if state.weights:
            return list(state.weights)
        if self.words["weights"] == "by size":
            return [None] * len(self._sets)
        now = [data.weight for data in self._planner.sets]
        if len(now) == 1:
            return [now[0] or 1.0]
        if zlib.crc32(str(integer_shares(self._old_sets, now)).encode()) != state.data[3]:
            _refuse(f"the weights were {self.words['weights']}")
        return now

    def weights_in(self, stage: int, given: Sequence[float | None]) -> list[float | None]:
        changed = self._options.weights_in_stage(stage)
        return [
            changed.get(data.name, w) for data, w in zip(self._planner.sets, given, strict=True)
        ]

    def _carried(self) -> Mapping[int, tuple[int, int]]:
        by_size = sorted(range(len(self._sets)), key=lambda n: -self._old_sets[n].size)
        tracked = zip(sorted(by_size[:_TRACKED_SETS]), self._state.tracked_starts, strict=False)
        return self._state.carried or {n: start for n, start in tracked if start[1] >= 0}

    def _mixture_of(self, number: int) -> OldMixture:
        leg = self._state.legs[number]
        given = list(leg.weights) or self.weights
        if number:  # States had to name many of these.
            given = [weight and float(f"{weight:.3g}") for weight in given]
        options = self._options.in_stage(leg.stage)
        measure = partial(self._measure, options, leg.stage)
        own = [data.options for data in self._planner.sets]
        weights = self.weights_in(leg.stage, given)
        return OldMixture(self._old_sets, own, weights, options, measure, self._origin)

    def _measure(
        self,
        options: PlanOptions,
        stage: int,
        number: int,
        old: OldSet,
        passes: np.ndarray,
        samples: np.ndarray,
    ) -> Samples:
        draws = partial(old.draws, options.seed, number, passes, samples)
        table = self._sets[number].measure(*old.stored(samples), draws, options, stage)
        return measured(number, passes, samples, table, options)

    def progress(self) -> Iterator[Progress]:
        stream = self._mixture_of(0).stream
        taken = stream.taken(self._state.start)
        in_rounds = delivered_in_rounds(self._state, self._mixture_of, taken)
        for number, count in enumerate(taken):
            first_pass, in_pass = stream.pass_at(number, count)
            delivered: dict[int, list[np.ndarray]] = {}
            for _, _, start, stop in stream.slices_of(number, count - in_pass, count):
                delivered.setdefault(first_pass, []).append(np.arange(start, stop))
            for samples in in_rounds:
                own = samples.take(samples.dataset == number)
                for pass_number in np.unique(own.index).tolist():
                    delivered.setdefault(pass_number, []).append(
                        own.place[own.index == pass_number]
                    )
            yield self._progress(number, stream, first_pass, delivered)

    def _progress(
        self,
        number: int,
        stream: OldStream,
        first_pass: int,
        delivered: Mapping[int, list[np.ndarray]],
    ) -> Progress:
        """`delivered` has the numbers of the samples, by pass."""
        pieces, table = self._planner.sets[number].pieces, self._sets[number].table
        seed, _ = self._planner.order_now(number)
        versions = {stream.version_in(number, at) for at in (first_pass, first_pass + 1)}
        places = {old: places_now(self._storage, old.table, table) for old in versions}
        orders: list[Order] = []
        edges = [np.zeros(0, np.int64)]
        for pass_number in range(first_pass, max(delivered, default=first_pass) + 1):
            old = stream.version_in(number, pass_number)
            shards = int(pieces.shard_starts.searchsorted(places[old].max(), "right"))
            if not orders or orders[-1].shards != shards:
                orders.append(Order(pass_number, seed, shards))
            # The last stands for those that are gone.
            is_delivered = np.zeros(table.rows + 1, bool)
            for samples in delivered.get(pass_number, ()):
                is_delivered[places[old][old.places[samples]]] = True
            indexes = _indexes(pieces, orders[-1], pass_number, is_delivered)
            edges.append(indexes.edges + (pass_number - first_pass) * PASS)
        repeated = first_pass - stream.first_pass(number)
        return Progress(first_pass, tuple(orders), 0, Spans(np.concatenate(edges)), (), repeated)

    def steps_before_epoch(self) -> int:
        """A run without stages did not count them, so they are taken as on its last cluster."""
        state, options = self._state, self._options
        if state.steps_before >= 0:
            return state.steps_before
        if options.resampled or not state.epoch:
            return state.epoch * -(-(options.batches_per_epoch or 0) // state.accumulate)
        mixture = self._mixture_of(0)
        sizes = [one.size * one.repeats for one in self._old_sets]
        batches = sum(size / mixture.typical_rows(n) for n, size in enumerate(sizes))
        return state.epoch * int(-(-batches // state.legs[-1].dealt_to.slots))


def _own_options(words: Mapping[str, str]) -> str:
    names = ("batch_size", "frames", "resize", "repeats")
    given = ",".join(f"{name}={words[name]}" for name in names if name in words)
    return given + words.get("resize details", "")


def _indexes(pieces: Pieces, order: Order, pass_number: int, is_delivered: np.ndarray) -> Spans:
    key = order.key(pass_number)
    shuffled = pieces.shuffled(order.shards, key)
    starts, found = run_starts(pieces.length[shuffled]), Spans()
    for group in pieces.in_groups(shuffled):
        flags = is_delivered[pieces.places_in(shuffled[group], key)]
        found |= Spans.of(starts[group.start] + np.flatnonzero(flags))
    return found
