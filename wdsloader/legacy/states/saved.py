"""What such a state holds: `wds<format>:<JSON array>:<CRC-32>`."""

import json
import re
import zlib
from typing import Any, NamedTuple

from wdsloader.plan.inputs import StepSlots
from wdsloader.plan.state import malformed, open_state

Version = tuple[int, ...]  # of a data set: a number for each of its manifests, or () for the first

_PLAIN_OPTIONS = (
    "batch_size", "max_tokens", "token_size", "bucket", "crop_leftovers", "pad_to", "shuffle",
    "seed", "resampled", "batches_per_epoch",
)  # fmt: skip
_LONGEST_VALUE = 44


class Leg(NamedTuple):
    """The steps that were taken of one round, and how that round was planned."""

    stage: int
    built_for: StepSlots  # what it was cut for
    dealt_to: StepSlots  # what the rest of it was dealt to
    earlier: tuple[tuple[int, int], ...]  # slots and batches taken, on each earlier cluster
    steps: int  # of that rest; -1 for all
    weights: tuple[float, ...] = ()  # the data sets' own, if a new mix has changed them since


class OldState(NamedTuple):
    options: dict[str, str]
    data: list[int]  # the number of data sets, two sums of their tags, and the weights' checksum
    weights: tuple[float, ...]  # if it names them
    stages: int  # a checksum of those that have begun
    accumulate: int
    epoch: int
    micro: int
    elapsed: int  # with batches_per_epoch: each rank's batches in this epoch's whole steps
    steps_of_epoch: int
    steps_before: int  # in earlier epochs; -1 unless the run had stages

    # The stream of samples began anew at each change of the mix or its versions.
    changes: int
    carried: dict[int, tuple[int, int]]  # by data set: the key of its order, and the samples taken
    tracked_starts: list[tuple[int, int]]  # the same for the ten largest, if `carried` is empty
    versions: tuple[Version, ...]
    unfinished: dict[int, tuple[Version, int]]  # the earlier version of a pass, and where it ends

    start: int  # the first sample, in the stream, of the first of the legs
    legs: tuple[Leg, ...]  # Each left samples waiting for the next.
    skips_unusable: bool  # Unusable samples were passed over.
    met_unusable: bool  # in an endless stream, though its spot check had found none


def brief(text: str) -> str:
    """An option's text as such a state holds it."""
    plain = re.sub(r'[^ -~]|["\\]', "?", text)
    if plain == text and len(text) <= _LONGEST_VALUE:
        return text
    return f"{plain[: _LONGEST_VALUE - 9]}~{zlib.crc32(ascii(text).encode()):08x}"


def read_old_state(text: str) -> OldState:
    format, content = open_state(text)
    try:
        items = json.loads(content)
        more = items.pop() if format == 2 else {}
        return _old_state(items, more)
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        raise malformed(text) from error


def old_cluster(text: str) -> tuple[StepSlots, int]:
    """The slots of a step, and `accumulate`."""
    state = read_old_state(text)
    return state.legs[-1].dealt_to, state.accumulate


def _old_state(items: list[Any], more: dict[str, Any]) -> OldState:
    plain, named, data, tracked, (changes, *offsets), start, *cluster = items[:-5]
    epoch, step, micro, elapsed, accumulate = items[-5:]
    options = dict(zip(_PLAIN_OPTIONS, plain.split(";"), strict=True)) | named
    leg = _leg(cluster, more.get("stage", 0), step)
    usual_cluster = leg.dealt_to, leg.dealt_to, ()
    past = [_leg(usual_cluster, *items) for items in more.get("past", ())]

    if options["batches_per_epoch"] != "None":
        steps = more.get("done", 0) + elapsed // accumulate
    else:
        steps_before_round = 0
        if options["max_tokens"] == "None" and options["batch_size"] != "None":
            steps_before_round = -(-start // (int(options["batch_size"]) * leg.built_for.slots))
        steps = more.get("done", steps_before_round) + step
        steps += sum(taken // slots for slots, taken in leg.earlier)
    return OldState(
        options=options,
        data=data,
        weights=tuple(more.get("weights", ())),
        stages=more.get("stages", 0),
        accumulate=accumulate,
        epoch=epoch,
        micro=micro,
        elapsed=elapsed,
        steps_of_epoch=steps,
        steps_before=more.get("before", -1),
        changes=changes,
        carried={number: (key, taken) for number, key, taken in more.get("carried", ())},
        tracked_starts=[(key, at) for (_, key, _), at in zip(tracked, offsets, strict=False)],
        versions=tuple(map(tuple, more.get("versions", [()] * data[0]))),
        unfinished={n: (tuple(one), until) for n, one, until in more.get("unfinished", ())},
        start=start,
        legs=(*past, leg),
        skips_unusable=more.get("sifts", False),
        met_unusable=more.get("met_unusable", False),
    )


def _leg(cluster: Any, stage: int, steps: int, *rest: Any) -> Leg:
    """`rest` has any weights, and then the leg's own cluster if it had another."""
    weights = tuple(one for one in rest if not isinstance(one, list))
    built_for, dealt_to, earlier = rest[-1] if rest[len(weights) :] else cluster
    slots = StepSlots(*built_for), StepSlots(*dealt_to)
    return Leg(stage, *slots, tuple(map(tuple, earlier)), steps, weights)
