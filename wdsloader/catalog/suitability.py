"""Options that would do nothing to a loader's data, or the wrong thing.

An option that some data merely doesn't need, such as `frames` for images, is not among them: what
it asks for still holds.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from wdsloader.dataset.shards import Shards
from wdsloader.fields.dropout import as_dropouts
from wdsloader.fields.field import dtype_name
from wdsloader.fields.kind import BatchField
from wdsloader.options.options import Options
from wdsloader.runtime.transform import acts_on_pictures_alone

Fields = Mapping[str, BatchField]

_LATENTS = ("latent", "latent_reference")
_STAGED = ("resize", "frames", "batch_size", "max_tokens")


def find_unsuitable(options: Options, sets: Mapping[str, Shards], fields: Fields) -> Iterator[str]:
    """Each such option, in words. `sets` are the data sets by name."""
    yield from _of_pixels(options, list(sets.values()), fields)
    yield from _of_tokens(options, fields)
    yield from _of_embeddings(options, fields)
    yield from _of_dropped_pictures(options, fields)
    yield from _of_stages(options, sets)
    if options.stages is not None and "stage" in fields:
        yield "with these options 'stage' is a batch key; rename the field"


def _of_kind(fields: Fields, *kinds: str) -> list[str]:
    return [name for name, field in fields.items() if field.kind.name in kinds]


def _of_pixels(options: Options, sets: Sequence[Shards], fields: Fields) -> Iterator[str]:
    if _of_kind(fields, "picture", "reference"):
        return
    idle = ["normalize"] if options.is_set("normalize") else []
    if dtype_name(options.dtype) == "uint8":
        idle.append("dtype")
    if acts_on_pictures_alone(options.transform):
        idle.append("transform")
    if not _of_kind(fields, *_LATENTS):  # Latents refuse these themselves.
        owners = [options, *sets, *(options.stages or ())]
        idle += [name for name in ("flip", "pad_to") if options.is_set(name)]
        idle += [name for name in ("resize", "frames") if any(getattr(o, name) for o in owners)]
    if idle:
        kinds = ", ".join(f"{name} is {field.kind.name}" for name, field in fields.items())
        yield f"{' and '.join(idle)} would do nothing, as no field is a picture ({kinds}): drop it"


def _of_tokens(options: Options, fields: Fields) -> Iterator[str]:
    has_budget = options.max_tokens or any(stage.max_tokens for stage in options.stages or ())
    if not (has_budget or options.tokens or options.loss_unit == "token"):
        return
    leading = _of_kind(fields, "picture") or _of_kind(fields, "latent")
    counted = options.tokens or leading
    counted_latents = [name for name in _of_kind(fields, *_LATENTS) if name in counted]
    if counted_latents and not options.is_set("token_size"):
        yield (
            f"{counted_latents[0]} is a latent, and the default token_size=(4, 16, 16) is meant "
            "for pixels, so its tokens would be counted far too low. Give your model's patch size, "
            "in cells of the latent: token_size=(1, 2, 2) for Flux, Qwen-Image and Wan"
        )
    if has_budget and not counted:
        arrays = _of_kind(fields, "array")
        fix = f"Add tokens={arrays!r}" if arrays else "Give batch_size in its place"
        yield f"max_tokens has nothing to count, as no field is a picture or a latent. {fix}"


def _of_embeddings(options: Options, fields: Fields) -> Iterator[str]:
    """Guidance is trained only if what the model reads is dropped, which may be an embedding."""
    cases = as_dropouts(options.dropout)
    named = {name for case in cases for name in case.fields}
    arrays = [name for name in _of_kind(fields, "array") if name != "prompt"]
    kept = [name for name in arrays if name not in named]
    texts = [name for name in ("prompt", *_of_kind(fields, "text")) if name in named]
    if options.prompt_dropout:
        option, text, share = "prompt_dropout", "prompt", options.prompt_dropout
    elif texts and kept == arrays:
        option, text = "dropout", texts[0]
        share = sum(case.p for case in cases if text in case.fields)
    else:
        return
    if kept and share and text in fields:
        yield (
            f"{option} blanks `{text}` but not {' and '.join(kept)}. If that is the prompt's "
            "embedding, guidance would never be trained: write "
            f"dropout=[wl.Dropout({share:g}, {[text, *kept]!r})] instead. If it is to stay, "
            f"say so: add wl.Dropout(0, {kept!r}) to the list `dropout`"
        )


def _of_dropped_pictures(options: Options, fields: Fields) -> Iterator[str]:
    cases = as_dropouts(options.dropout)
    named = {name for case in cases for name in case.fields}
    if any(case.p and "target" in case.fields for case in cases):
        yield (
            "dropout blanks `target`, so the model would learn to give a blank. Name only "
            "conditions, such as `source` and `prompt`"
        )
    pictures = [name for name in _of_kind(fields, "picture", "reference") if name != "target"]
    for case in cases:
        members = {fields[name].spec.member for name in pictures if name in case.fields}
        views = [n for n in pictures if n not in named and fields[n].spec.member in members]
        if case.p and views:
            yield (
                f"dropout leaves {' and '.join(views)}, where the model would still see what is "
                f"dropped: write wl.Dropout({case.p:g}, {[*case.fields, *views]!r}). If it is to "
                f"stay, say so: add wl.Dropout(0, {views!r}) to the list `dropout`"
            )


def _of_stages(options: Options, sets: Mapping[str, Shards]) -> Iterator[str]:
    current: dict[str, Any] = {name: getattr(options, name) for name in _STAGED}
    weights: dict[str, Any] = {name: shards.weight for name, shards in sets.items()}
    for stage in options.stages or ():
        where = f"the stage at step {stage.step}"
        changes = {name: value for name, value in stage.changes.items() if name in _STAGED}
        changed = [name for name, value in changes.items() if not _is_same(value, current[name])]
        for name in changed:
            if all(getattr(shards, name, None) is not None for shards in sets.values()):
                yield (
                    f"{where} can't change {name}: every data set has its own, which wins. Give "
                    f"{name} to the loader, and not to the data sets that are to change"
                )
        new_weights = {**weights, **(stage.weights or {})}
        restates_the_loader = stage.step == 0 and stage.changes  # as the first line of a table
        if not (changed or restates_the_loader) and _shares(new_weights) == _shares(weights):
            yield f"{where} changes nothing: give it other options than those before it, or drop it"
        current, weights = current | changes, new_weights


def _is_same(one: Any, other: Any) -> bool:
    return type(one) is type(other) and one == other


def _shares(weights: Mapping[str, float | None]) -> dict[str, float | None]:
    total = sum(weight or 0 for weight in weights.values())
    if len(weights) == 1 or not total:
        return dict.fromkeys(weights)
    return {name: weight and round(weight / total, 9) for name, weight in weights.items()}
