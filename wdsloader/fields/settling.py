"""Settles the fields that every batch of a run has."""

import json
from collections.abc import Collection, Mapping, Sequence

from wdsloader.errors import DataError
from wdsloader.fields.field import Field, Layout
from wdsloader.fields.kind import BatchField
from wdsloader.fields.kinds import kind_of
from wdsloader.fields.member_matching import find_members, match_layout
from wdsloader.fields.pairing import aligned_fields
from wdsloader.fields.recipe import Recipe

_SETTINGS = ("dtype", "null", "mask", "sample_rate", "fit", "sync", "channels", "weights")


def check_leads(fields: Mapping[str, Field], label: str) -> None:
    """Prompts or embeddings load alone, but a region takes its picture's crop."""
    masks = [name for name, field in fields.items() if field.kind == "mask"]
    if masks and not aligned_fields(fields):
        raise DataError(
            f"{label}: {masks[0]} is a region mask, but no field is a picture. Name one in "
            '`fields`, or read it with kind="picture" or kind="array".'
        )


def batch_fields(
    sets: Sequence[tuple[Mapping[str, Field], Collection[Layout]]], recipe: Recipe
) -> dict[str, BatchField]:
    """From each data set's fields, and the layouts that its samples have."""
    specs: dict[str, Field] = {}
    moving, irregular = set[str](), set[str]()
    for own, layouts in sets:
        for name, field in own.items():
            _check_alike(name, specs.setdefault(name, field), field)
            if field.weights:
                _check_has_choice(name, field, layouts)
        pictures = {name for name, field in own.items() if _is_picture(field)}
        for layout in layouts:
            places, faulty_field, _ = match_layout(own, layout)
            clips = {n for n, at in places.items() if any(layout[i].kind == "video" for i in at)}
            if faulty_field is None and clips & pictures:
                moving |= clips & pictures
                irregular |= pictures - clips
    irregular |= {n for n in specs for own, _ in sets if n not in own or own[n].optional}
    highest = max(kind_of(spec).lead for spec in specs.values())
    fields = {
        name: BatchField(
            name,
            kind_of(spec),
            spec,
            many=kind_of(spec).is_many(spec),
            still=bool(moving) and _is_picture(spec) and name not in moving,
            irregular=name in irregular,
            may_lead=kind_of(spec).lead == highest > 0,
        )
        for name, spec in specs.items()
    }
    _check_recipe(fields, recipe)
    return {name: _with_info(field, recipe) for name, field in fields.items()}


def _with_info(field: BatchField, recipe: Recipe) -> BatchField:
    info = field.kind.info(field, recipe)
    return field._replace(info=f"{json.dumps(field.name)}: {json.dumps(info)}")


def _is_picture(field: Field) -> bool:
    return kind_of(field).is_aligned and kind_of(field).lead > 0


def _check_alike(name: str, first: Field, other: Field) -> None:
    kind = kind_of(other)
    if (first.kind, kind.is_many(first)) != (other.kind, kind.is_many(other)):
        raise ValueError(
            f"the field {name} is a {first.kind} ({first.member!r}) in one data set and a "
            f"{other.kind} ({other.member!r}) in another; give its kind with wl.Field"
        )
    for setting in _SETTINGS:
        if getattr(other, setting) is not None and setting not in kind.settings:
            raise ValueError(f"the field {name} is of kind {kind.name}, which takes no {setting}")
    for setting in ("dtype", "sample_rate", "channels"):
        if getattr(first, setting) != getattr(other, setting):
            raise ValueError(f"the field {name} needs one {setting} in all data sets")
    if other.columns and "text" not in kind.member_kinds and "json" not in kind.member_kinds:
        raise ValueError(f"the field {name} reads a column, so it is a text or a value")


def _check_has_choice(name: str, field: Field, layouts: Collection[Layout]) -> None:
    kinds = {layout[place].kind for layout in layouts for place in find_members(field, layout)}
    if kinds == {"text"} and not (field.is_pattern or field.columns):
        raise ValueError(
            f"the field {name} has weights, but {field.member!r} is one text. Name a list, such as "
            '"json:captions", or several members, such as "caption*"'
        )


def _check_recipe(fields: Mapping[str, BatchField], recipe: Recipe) -> None:
    """Refuse options that would do nothing, or the wrong thing, to these fields."""
    for field in fields.values():
        field.kind.check(field, fields, recipe)
    pictures = [name for name, field in fields.items() if "patches" in field.kind.settings]
    for name in recipe.patches.fields if recipe.patches else ():
        if name not in pictures:
            raise ValueError(f"patches names {name!r}, but the pictures are {', '.join(pictures)}")
    prompt = fields["prompt"].kind.name if "prompt" in fields else None
    if recipe.prompt_bytes and prompt != "text":
        raise ValueError("prompt_bytes needs a text field named prompt")
    if recipe.prompt_dropout and prompt not in ("text", "array"):
        raise ValueError("prompt_dropout needs a text or array field named prompt")
    dropped = {name for case in recipe.dropout for name in case.fields}
    for name in sorted(dropped - fields.keys()):
        raise ValueError(f"dropout names {name!r}, but the fields are {', '.join(fields)}")
    for name in set(recipe.added_keys) & fields.keys():
        raise ValueError(f"with these options {name!r} is a batch key; rename the field")
