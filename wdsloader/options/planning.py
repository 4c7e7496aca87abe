"""Checks the loader's options that decide the plan, and puts them into words for its state."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, get_args

from wdsloader.checks import check_bool, check_choice, check_int, check_ints, check_number
from wdsloader.dataset.shards import Shards
from wdsloader.errors import logger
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
from wdsloader.geometry.template import Template, has_scales
from wdsloader.limits import MAX_BATCH_ROWS
from wdsloader.options.loading import crops_leftovers, optional_int, stage_recipes
from wdsloader.plan.costs import constant_rows
from wdsloader.plan.stages import Stage, as_stages
from wdsloader.plan.types import Leftovers, LossUnit, Mix, PlanOptions, PlanStage


def make_plan_options(
    given: SimpleNamespace, sets: Sequence[Shards], recipe: Recipe
) -> PlanOptions:
    bucket, resampled = check_bool("bucket", given.bucket), check_bool("resampled", given.resampled)
    leftovers = check_choice("leftovers", given.leftovers, get_args(Leftovers))
    mix = check_choice("mix", given.mix, get_args(Mix))
    _check_limits(given, sets)
    _check_weights(sets, resampled)
    own = [as_policy(shards.resize) for shards in sets if shards.resize is not None]
    recipes = stage_recipes(given, recipe)
    if not (bucket or recipe.pack or leftovers == "short"):
        for policy in (*(one.policy for one in recipes), *own):
            _check_pinned(policy)
    options = PlanOptions(
        batch_size=optional_int("batch_size", given.batch_size),
        max_tokens=optional_int("max_tokens", given.max_tokens),
        token_size=check_ints("token_size", given.token_size, "(t, h, w)"),
        bucket=bucket,
        crop_leftovers=False,
        pad_to=None if given.pad_to is None else check_ints("pad_to", given.pad_to, "(F, H, W)"),
        shuffle=check_bool("shuffle", given.shuffle),
        seed=check_int("seed", given.seed, -(2**63)),
        resampled=resampled,
        batches_per_epoch=optional_int("batches_per_epoch", given.batches_per_epoch),
        sizing=_describe_sizing(sets, recipe),
        tokens=tuple(recipe.tokens),
        pack=recipe.pack and leftovers != "short",  # Rows of one shape need no packing.
        attention_tokens=float(given.attention_tokens),
        leftovers=leftovers,
        mix=mix,
        loss_unit=check_choice("loss_unit", given.loss_unit, get_args(LossUnit)),
        apart=_are_apart(sets, recipe, mix),
        sifts=resampled and given.on_error == "skip",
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


def _check_limits(given: SimpleNamespace, sets: Sequence[Shards]) -> None:
    have_own = bool(sets) and all(shards.batch_size for shards in sets)
    if given.pack and given.max_tokens is None:
        raise ValueError("pack fills each batch up to a budget: give max_tokens")
    if given.batch_size is None and given.max_tokens is None and not have_own:
        raise ValueError("give batch_size, max_tokens or both")
    if given.batches_per_epoch is not None and not given.resampled:
        raise ValueError("batches_per_epoch cuts an endless stream into epochs: set resampled=True")
    if given.pad_to is not None and (given.pack or given.leftovers == "short"):
        option = "pack" if given.pack else 'leftovers="short"'
        raise ValueError(f"pad_to pads every batch, and {option} pads none: drop one of them")
    if check_number("attention_tokens", given.attention_tokens) < 1:
        raise ValueError(f"attention_tokens must be at least 1, not {given.attention_tokens}")


def _check_pinned(policy: ResizePolicy) -> None:
    policies = alternatives(policy)
    is_pinned = len(policies) == 1 and getattr(policies[0], "aspect", None) is not None
    if all(map(has_scales, policies)) and not is_pinned:
        raise ValueError(
            "a batch carries one template's scales, so bucket=False needs a pinned aspect, "
            "such as wl.Template(family, size, aspect=1.0)"
        )


def _check_rows(options: PlanOptions) -> None:
    if (rows := constant_rows(options) or 0) > MAX_BATCH_ROWS:
        raise ValueError(
            f"every batch would have {rows:,} rows, with fillers where samples run out; the limit "
            f"is {MAX_BATCH_ROWS:,}. Set a lower batch_size"
        )


def _check_weights(sets: Sequence[Shards], resampled: bool) -> None:
    weights = [shards.weight for shards in sets if shards.weight is not None]
    if weights and not resampled:
        raise ValueError("weights need resampled=True: a finite epoch holds each sample once")
    if weights and len(weights) < len(sets):
        raise ValueError(
            f"give every data set a weight, or none: {len(weights)} of {len(sets)} have one"
        )
    if weights and not any(weights):
        raise ValueError("at least one weight must be above 0")


def _plan_stages(
    stages: Sequence[Stage], recipes: Sequence[Recipe], sets: Sequence[Shards], options: PlanOptions
) -> tuple[PlanStage, ...]:
    found = [PlanStage(0, {}, {}, "")]
    for stage, recipe in zip(stages, recipes, strict=True):
        if stage.weights and not options.resampled:
            raise ValueError("weights need resampled=True: a finite epoch holds each sample once")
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
