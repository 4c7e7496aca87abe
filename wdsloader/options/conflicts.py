"""Options that are valid by themselves, and don't go together."""

from collections.abc import Iterator, Sequence

from wdsloader.dataset.shards import Shards
from wdsloader.fields.field import dtype_name
from wdsloader.geometry.policy import alternatives, as_policy
from wdsloader.geometry.template import has_scales
from wdsloader.options.options import Options
from wdsloader.plan.stages import Stage


def find_conflicts(options: Options, sets: Sequence[Shards]) -> Iterator[str]:
    """Each conflict, in words. None needs the data to be opened."""
    yield from _of_batches(options, sets)
    yield from _of_weights(options, sets)
    yield from _of_templates(options, sets)
    if options.on_error == "raise" and options.max_errors:
        yield 'on_error="raise" stops at the first bad sample: drop it, or drop max_errors'
    if dtype_name(options.dtype) == "uint8" and options.normalize is not None:
        yield "uint8 batches are not normalised: drop normalize, or take a float dtype"


def _of_batches(options: Options, sets: Sequence[Shards]) -> Iterator[str]:
    have_own_size = bool(sets) and all(shards.batch_size for shards in sets)
    if options.pack and options.max_tokens is None:
        yield "pack fills each batch up to a budget: give max_tokens"
    elif options.batch_size is None and options.max_tokens is None and not have_own_size:
        yield "give batch_size, max_tokens or both, as in batch_size=4"
    if options.batches_per_epoch is not None and not options.resampled:
        yield "batches_per_epoch cuts an endless stream into epochs: set resampled=True"
    if options.pad_to is not None and options.pack:
        yield "pad_to pads every batch, and pack pads none: drop one of them"
    elif options.pad_to is not None and options.leftovers == "short":
        yield 'pad_to pads every batch, and leftovers="short" pads none: drop one of them'


def _of_weights(options: Options, sets: Sequence[Shards]) -> Iterator[str]:
    weights = [shards.weight for shards in sets if shards.weight is not None]
    has_staged_weights = any(stage.weights for stage in options.stages or ())
    if (weights or has_staged_weights) and not options.resampled:
        yield "weights need resampled=True: a finite epoch holds each sample once"
    if weights and len(weights) < len(sets):
        yield f"give every data set a weight, or none: {len(weights)} of {len(sets)} have one"
    elif weights and not any(weights):
        yield "at least one weight must be above 0"


def _of_templates(options: Options, sets: Sequence[Shards]) -> Iterator[str]:
    if options.bucket or options.pack or options.leftovers == "short":
        return
    owners: list[Options | Stage | Shards] = [options, *(options.stages or ()), *sets]
    for owner in owners:
        policies = alternatives(as_policy(owner.resize))
        is_pinned = len(policies) == 1 and getattr(policies[0], "aspect", None) is not None
        if all(map(has_scales, policies)) and not is_pinned:
            yield (
                "a batch carries one template's scales, so bucket=False needs a pinned aspect, "
                "such as wl.Template(family, size, aspect=1.0)"
            )
            return
