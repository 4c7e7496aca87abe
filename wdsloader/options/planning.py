"""Checks the loader's options that decide the plan, and puts them into words for its state."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from wdsloader.dataset.shards import Shards
from wdsloader.errors import logger
from wdsloader.fields.field import Field, parse_fields
from wdsloader.fields.recipe import Recipe
from wdsloader.geometry.frames import ALL_FRAMES
from wdsloader.geometry.pad import FitPad
from wdsloader.geometry.policy import (
    StoredSize,
    alternatives,
    as_policy,
    behaviour,
    describe,
)
from wdsloader.geometry.template import Template
from wdsloader.limits import MAX_BATCH_ROWS
from wdsloader.options.loading import crops_leftovers, stage_recipes
from wdsloader.options.options import Options
from wdsloader.plan.costs import constant_rows
from wdsloader.plan.stages import Stage, as_stages
from wdsloader.plan.types import PlanOptions, PlanStage


def make_plan_options(given: Options, sets: Sequence[Shards], recipe: Recipe) -> PlanOptions:
    recipes = stage_recipes(given, recipe)
    options = PlanOptions(
        batch_size=given.batch_size,
        max_tokens=given.max_tokens,
        token_size=given.token_size,
        bucket=given.bucket,
        crop_leftovers=False,
        pad_to=given.pad_to,
        shuffle=given.shuffle,
        seed=given.seed,
        resampled=given.resampled,
        batches_per_epoch=given.batches_per_epoch,
        sizing=_describe_sizing(sets, recipe),
        tokens=tuple(recipe.tokens),
        pack=recipe.pack and given.leftovers != "short",  # Rows of one shape need no packing.
        attention_tokens=given.attention_tokens,
        leftovers=given.leftovers,
        mix=given.mix,
        loss_unit=given.loss_unit,
        apart=_are_apart(sets, recipe, given.mix),
        sifts=given.resampled and given.on_error == "skip",
    )
    options = replace(options, crop_leftovers=crops_leftovers(recipe.policy, options))
    _check_rows(options)
    if given.stages is None:
        return options
    stages = _plan_stages(as_stages(given.stages), recipes[1:], sets, options)
    return replace(options, stages=stages)


def _are_apart(sets: Sequence[Shards], recipe: Recipe, mix: str) -> bool:
    own = [as_policy(shards.resize) for shards in sets if shards.resize is not None]
    # These give a batch keys of their own, which rows of another policy would lack.
    special = (FitPad,) if recipe.pack else (FitPad, Template)
    differ = bool(own) and any(
        isinstance(p, special) for one in (recipe.policy, *own) for p in alternatives(one)
    )
    return mix == "step" or differ or any(shards.batch_size for shards in sets)


def _check_rows(options: PlanOptions) -> None:
    if (rows := constant_rows(options) or 0) > MAX_BATCH_ROWS:
        raise ValueError(
            f"every batch would have {rows:,} rows, with fillers where samples run out; the limit "
            f"is {MAX_BATCH_ROWS:,}. Set a lower batch_size"
        )


def _plan_stages(
    stages: Sequence[Stage], recipes: Sequence[Recipe], sets: Sequence[Shards], options: PlanOptions
) -> tuple[PlanStage, ...]:
    found = [PlanStage(0, {}, {}, "")]
    for stage, recipe in zip(stages, recipes, strict=True):
        changes = {name: value for name, value in stage.changes.items() if name != "weights"}
        for name in changes:
            if all(getattr(shards, name, None) is not None for shards in sets):
                logger.warning(
                    "the stage at step %d changes %s in vain: every data set has its own, which "
                    "wins. Give the loader the one that is to change.", stage.step, name,
                )  # fmt: skip
        names = ("batch_size", "max_tokens")
        limits: dict[str, Any] = {name: changes[name] for name in names if name in changes}
        own: dict[str, Any] = {**found[-1].options, **limits}
        own["crop_leftovers"] = crops_leftovers(recipe.policy, options)
        own["apart"] = _are_apart(sets, recipe, options.mix)
        _check_rows(replace(options, **own))
        words = describe([*changes.items()]) + (behaviour(recipe.policy) or "")
        weights = {**found[-1].weights, **(stage.weights or {})}
        found.append(PlanStage(stage.step, own, weights, words))
    return tuple(found[1:])


def _describe_sizing(sets: Sequence[Shards], recipe: Recipe) -> Mapping[str, str]:
    fields = [parse_fields(shards.fields) for shards in sets]
    words = {
        "resize": "None" if isinstance(recipe.policy, StoredSize) else describe(recipe.policy),
        "frames": "None" if recipe.frames is ALL_FRAMES else describe(recipe.frames),
        "fields": "; ".join(dict.fromkeys(map(_describe_fields, fields))),
    }
    own = list(map(_describe_own, sets))
    optional = {
        "resize details": behaviour(recipe.policy),
        "the data sets' own options": "; ".join(own) if any(own) else None,
    }
    return words | {name: text for name, text in optional.items() if text}


def _describe_fields(fields: Mapping[str, Field]) -> str:
    """Source and target lead wherever they stand, and a YAML writer may have sorted the keys."""
    names = sorted(fields, key=lambda name: (name != "source", name != "target"))
    return ", ".join(f"{name}={fields[name].member}" for name in names)


def _describe_own(shards: Shards) -> str:
    own = {name: getattr(shards, name) for name in ("batch_size", "frames", "resize")}
    own["repeats"] = shards.repeats if shards.repeats > 1 else None
    words = ",".join(f"{name}={describe(v)}" for name, v in own.items() if v is not None)
    return words + (behaviour(as_policy(shards.resize)) or "")
