"""The loader's options that decide the plan, and the words for them that its state holds."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from wdsloader.dataset.select.where import parse_where
from wdsloader.dataset.shards import Shards
from wdsloader.fields.field import Field, parse_fields
from wdsloader.fields.recipe import Recipe
from wdsloader.geometry.frames import ALL_FRAMES
from wdsloader.geometry.pad import FitPad
from wdsloader.geometry.policy import (
    ResizePolicy,
    StoredSize,
    alternatives,
    as_policy,
    behaviour,
    describe,
)
from wdsloader.geometry.template import Template
from wdsloader.limits import MAX_BATCH_ROWS
from wdsloader.options.for_runtime import stage_recipes
from wdsloader.options.options import Options
from wdsloader.plan.costs import constant_rows
from wdsloader.plan.inputs import BatchForm, PlanOptions, PlanStage
from wdsloader.plan.stages import Stage, as_stages

_NAMED_IN_STATES = (
    "batch_size", "max_tokens", "token_size", "pack", "bucket", "leftovers", "pad_to", "shuffle",
    "seed", "resampled", "batches_per_epoch", "mix",
)  # fmt: skip
_LIMITS = ("batch_size", "max_tokens")
_LONGEST_FILTER = 200  # characters; a longer one is cut, and known by its checksum


def make_plan_options(given: Options, sets: Sequence[Shards], recipe: Recipe) -> PlanOptions:
    frames, height, width = given.token_size
    options = PlanOptions(
        batch_size=given.batch_size,
        max_tokens=given.max_tokens,
        token_size=(frames, height, width),
        tokens=tuple(recipe.tokens),
        form=_batch_form(given),
        bucket=given.bucket,
        attention_tokens=given.attention_tokens,
        shuffle=given.shuffle,
        seed=given.seed,
        resampled=given.resampled,
        batches_per_epoch=given.batches_per_epoch,
        mix=given.mix,
        loss_unit=given.loss_unit,
        words=_words(given, recipe),
        apart=_are_apart(sets, recipe, given.mix),
    )
    options = replace(options, one_template=_has_one_template(recipe.policy, options))
    _check_rows(options)
    recipes = stage_recipes(given, recipe)[1:]
    return replace(options, stages=_plan_stages(as_stages(given.stages), recipes, sets, options))


def _batch_form(given: Options) -> BatchForm:
    if given.pad_to is not None:
        frames, height, width = given.pad_to
        return frames, height, width
    if given.leftovers == "short":  # Rows of one shape need no packing.
        return "one_shape"
    return "packed" if given.pack else "padded"


def own_options(shards: Shards, options: PlanOptions) -> dict[str, Any]:
    """Those of `PlanOptions` that a data set has of its own."""
    own: dict[str, Any] = {}
    if shards.batch_size:
        own["batch_size"] = shards.batch_size
    if shards.resize is not None:
        own["one_template"] = _has_one_template(as_policy(shards.resize), options)
    return own


def _has_one_template(policy: ResizePolicy, options: PlanOptions) -> bool:
    """A model that takes templates takes no padding beside a picture."""
    may_pad = options.bucket and not (options.pack or options.one_shape)
    return may_pad and all(isinstance(one, Template) for one in alternatives(policy))


def _are_apart(sets: Sequence[Shards], recipe: Recipe, mix: str) -> bool:
    """Whether each batch must be of one data set."""
    if mix == "step" or any(shards.batch_size for shards in sets):
        return True
    own = [as_policy(shards.resize) for shards in sets if shards.resize is not None]
    # These give a batch keys of their own, which rows of another policy would lack.
    special = (FitPad,) if recipe.pack else (FitPad, Template)
    policies = [one for policy in (recipe.policy, *own) for one in alternatives(policy)]
    return bool(own) and any(isinstance(one, special) for one in policies)


def _check_rows(options: PlanOptions) -> None:
    rows = constant_rows(options)
    if rows and rows > MAX_BATCH_ROWS:
        raise ValueError(
            f"every batch would have {rows:,} rows, with fillers where samples run out; the limit "
            f"is {MAX_BATCH_ROWS:,}. Set a lower batch_size"
        )


def _plan_stages(
    stages: Sequence[Stage], recipes: Sequence[Recipe], sets: Sequence[Shards], options: PlanOptions
) -> tuple[PlanStage, ...]:
    """Each keeps the limits and weights of the stages before it, unless it changes them."""
    found = []
    limits: dict[str, Any] = {}
    weights: dict[str, float] = {}
    for stage, recipe in zip(stages, recipes, strict=True):
        changes = {name: value for name, value in stage.changes.items() if name != "weights"}
        limits |= {name: value for name, value in changes.items() if name in _LIMITS}
        weights |= stage.weights or {}
        own: dict[str, Any] = {
            **limits,
            "one_template": _has_one_template(recipe.policy, options),
            "apart": _are_apart(sets, recipe, options.mix),
        }
        _check_rows(replace(options, **own))
        words = describe(list(changes.items())) + (behaviour(recipe.policy) or "")
        found.append(PlanStage(stage.step, own, dict(weights), words))
    return tuple(found)


def _words(given: Options, recipe: Recipe) -> dict[str, str]:
    """Each option as text. A resumed run compares them, and names those that differ."""
    words = {name: _shown(getattr(given, name)) for name in _NAMED_IN_STATES}
    words["attention_tokens"] = str(float(given.attention_tokens))
    words["tokens"] = _shown(tuple(recipe.tokens))
    policy = None if isinstance(recipe.policy, StoredSize) else recipe.policy
    frames = None if recipe.frames is ALL_FRAMES else recipe.frames
    words["resize"], words["frames"] = describe(policy), describe(frames)
    if details := behaviour(recipe.policy):
        words["resize details"] = details
    return words


def _shown(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({','.join(map(str, value))})"
    return str(value)


def own_words(shards: Shards) -> dict[str, str]:
    """A data set's options, but for its weight. Those at their defaults are left out."""
    words = {"fields": _describe_fields(parse_fields(shards.fields))}
    for name in ("batch_size", "frames", "resize"):
        if (value := getattr(shards, name)) is not None:
            words[name] = describe(value)
    if shards.repeats > 1:
        words["repeats"] = str(shards.repeats)
    if details := behaviour(as_policy(shards.resize)):
        words["resize details"] = details
    if shards.where:
        words["where"] = _describe_filter(shards)
    return words


def _describe_fields(fields: Mapping[str, Field]) -> str:
    """Source and target lead wherever they stand, and a YAML writer may have sorted the keys."""
    names = sorted(fields, key=lambda name: (name != "source", name != "target"))
    return ", ".join(f"{name}={fields[name].member}" for name in names)


def _describe_filter(shards: Shards) -> str:
    """The same however the conditions and their lists of values are ordered."""
    conditions = []
    for column, op, value in parse_where(shards.where):
        if isinstance(value, list):
            value = sorted(map(str, value))
        conditions.append(f"{column} {op} {value}")
    text = " and ".join(sorted(conditions))
    if len(text) <= _LONGEST_FILTER:
        return text
    return f"{text[:_LONGEST_FILTER]}... ({zlib.crc32(ascii(text).encode()):08x})"
