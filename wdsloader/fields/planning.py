"""Settles a run's fields, and plans each sample from its index entry."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from wdsloader.errors import DataError
from wdsloader.fields.dropout import dropped_fields
from wdsloader.fields.field import Field, Layout
from wdsloader.fields.kind import BatchField
from wdsloader.fields.kinds import kind_of
from wdsloader.fields.member_matching import leading_fields, match_layout
from wdsloader.fields.pairing import Pairing, aligned_fields, pair_samples
from wdsloader.fields.recipe import Recipe
from wdsloader.fields.sample_plan import PicturePlan, SamplePlan, Shape
from wdsloader.geometry.frames import available_frames
from wdsloader.geometry.geometry import Box, Size
from wdsloader.geometry.policy import OneOf
from wdsloader.geometry.scale import Cover
from wdsloader.geometry.template import pinned_to

_SETTINGS = ("dtype", "null", "mask", "sample_rate", "fit", "sync", "channels", "weights")


def check_leads(fields: Mapping[str, Field], label: str) -> None:
    if not leading_fields(fields):
        found = ", ".join(f"{name} is {field.kind}" for name, field in fields.items())
        raise DataError(
            f"{label}: no field is a picture or a latent ({found}). "
            'Name one in `fields`, or mark it with wl.Field(..., kind="latent").'
        )


def batch_fields(
    sets: Sequence[tuple[Mapping[str, Field], Iterable[Layout]]], recipe: Recipe
) -> dict[str, BatchField]:
    """From each data set's fields, and the layouts that its samples have."""
    specs: dict[str, Field] = {}
    moving, irregular = set[str](), set[str]()
    for own, layouts in sets:
        for name, field in own.items():
            _check_alike(name, specs.setdefault(name, field), field)
        pictures = {name for name, field in own.items() if _is_picture(field)}
        for layout in layouts:
            places, faulty_field, _ = match_layout(own, layout)
            clips = {n for n, at in places.items() if any(layout[i].kind == "video" for i in at)}
            if faulty_field is None and clips & pictures:
                moving |= clips & pictures
                irregular |= pictures - clips
    irregular |= {n for n in specs for own, _ in sets if n not in own or own[n].optional}
    fields = {
        name: BatchField(
            name,
            kind_of(spec),
            spec,
            many=kind_of(spec).is_many(spec),
            still=bool(moving) and _is_picture(spec) and name not in moving,
            irregular=name in irregular,
        )
        for name, spec in specs.items()
    }
    _check_recipe(fields, recipe)
    return fields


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


def plan_sample(
    sample: SamplePlan,
    stored: Sequence[Any],
    *,
    template: Size | None = None,
    within: Shape | None = None,
) -> SamplePlan:
    """Fill in what is done to a sample. `stored` is its height, width, frames and seconds.

    `template` is its batch's, if it has to take that one. A stand-in is made to fit `within`.
    """
    reading, draws = sample.reading, sample.draws
    assert draws is not None
    recipe, name = reading.recipe, reading.leading[0]
    height, width, frames, seconds = stored[:4]
    if pairing := _pairing(sample):
        if pairing.unfit[0]:
            return sample._replace(skip=sample.fault(*pairing.fault(0)))
        height, width = int(pairing.height[0]), int(pairing.width[0])
        frames, seconds = int(pairing.frames[0]), float(pairing.seconds[0])
    policy = recipe.policy
    if isinstance(policy, OneOf):
        policy = policy.policies[policy.choose(draws)]
    try:
        if not height:
            raise ValueError("there is no picture, nor a latent of (C, H, W) or (C, F, H, W)")
        frames = recipe.frames.used(int(available_frames(recipe.frames, frames, seconds)))
        geometry = (pinned_to(policy, template) if template else policy).draw(height, width, draws)
        if within:
            frames = min(frames, within[0])
            if geometry.size[0] > within[1] or geometry.size[1] > within[2]:
                geometry = Cover(*within[1:]).geometry(height, width)
        sample = sample._replace(
            frames=frames,
            geometry=geometry,
            original=(height, width),
            flip=bool(recipe.flip) and draws.uniform("flip") < recipe.flip,
            cropped=template is not None,
            dropped=dropped_fields(recipe.dropout, recipe.prompt_dropout, draws),
        )
        pictures: list[PicturePlan] = []
        for name, field in reading.fields.items():
            pictures += kind_of(field).plan_pictures(name, sample)
    except ValueError as error:
        return sample._replace(skip=sample.fault(name, f"can't be resized: {error}"))
    if pairing:
        pictures = [_lined_up(picture, pairing) for picture in pictures]
    return refuse_oversize(sample._replace(pictures=pictures))


def _pairing(sample: SamplePlan) -> Pairing | None:
    """None if there are no pictures, or all are alike."""
    fields = sample.reading.fields
    extents = {
        name: [(m.height, m.width, m.frames, m.seconds) for m in found if m.kind != "array"]
        for name in aligned_fields(fields)
        for found in [sample.members.get(name, ())]
    }
    if len({extent for own in extents.values() for extent in own}) < 2:
        return None
    record = np.dtype([(side, "f8") for side in ("height", "width", "frames", "seconds")])
    members = {name: np.array([own or [(0, 0, 0, 0)]], record) for name, own in extents.items()}
    return pair_samples(fields, members)


def _lined_up(picture: PicturePlan, pairing: Pairing) -> PicturePlan:
    if not picture.aligned:
        return picture
    box = Box(*pairing.boxes[picture.field][0, picture.slot].tolist())
    return picture._replace(box=box, by_time=bool(pairing.by_time[picture.field][0, picture.slot]))


def refuse_oversize(sample: SamplePlan) -> SamplePlan:
    for name, members in sample.members.items():
        limit = kind_of(sample.reading.fields[name]).largest_member
        for member in members:
            if member.length > limit:
                cause = f"is too large: {member.length:,} bytes, the limit is {limit:,}"
                return sample._replace(skip=sample.fault(name, cause), pictures=())
    return sample
