"""What the shapes of some samples' arrays tell of their fields. Names alone tell too little."""

import collections
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from wdsloader.errors import DataError, SampleFault
from wdsloader.fields.arrays.layout import ArrayShape
from wdsloader.fields.field import Field
from wdsloader.fields.kinds import KINDS, kind_of
from wdsloader.fields.kinds.array import Array
from wdsloader.fields.member_matching import leading_fields
from wdsloader.fields.table import BatchTable, Form
from wdsloader.limits import LossLimit

_LEAST_MAP_SIDE = 16  # A smaller array may have a picture's proportions by chance.

# By field of arrays, for each of the samples: the form of its first member, or None.
Forms = Mapping[str, Sequence[Form | None]]


def with_latents_found(
    label: str, fields: Mapping[str, Field], guessed: Collection[str], forms: Forms
) -> dict[str, Field]:
    """An array whose kind was `guessed` is a latent if it has a latent's channels or sides."""
    fields = dict(fields)
    latents = [_shapes("latent", forms[name]) for name in forms if fields[name].kind == "latent"]
    for name in forms:
        if name in guessed and fields[name].kind == "array":
            own = _shapes("latent", forms[name])
            if any(_are_alike(own, other) for other in latents):
                fields[name] = replace(fields[name], kind="latent")
    _check_target(label, fields, forms)
    return fields


def _shapes(kind_name: str, forms: Sequence[Form | None]) -> list[ArrayShape | None]:
    """As this kind would deliver them. None for one that is absent, unknown or refused."""
    kind, known = KINDS[kind_name], {}
    assert isinstance(kind, Array)
    for form in set(forms):
        # Whether (1, n) has a batch axis depends on its dtype, which an old index lacks.
        if form and (form.dtype or (form.shape and form.shape[:-1] != (1,))):
            with suppress(SampleFault):
                known[form] = kind.shape_of(form)
    return [known.get(form) for form in forms]  # type: ignore[arg-type]


def _are_alike(own: Sequence[ArrayShape | None], other: Sequence[ArrayShape | None]) -> bool:
    pairs = [(one, two) for one, two in zip(own, other, strict=True) if one and two]
    alike = sum(one[0] == two[0] or one[2:] == two[2:] for one, two in pairs)
    return alike > len(pairs) / 2


def _check_target(label: str, fields: Mapping[str, Field], forms: Forms) -> None:
    leading = leading_fields(fields)
    latents = [name for name in forms if fields[name].kind == "latent"]
    if "target" in fields or not leading or leading[0] not in latents:
        return
    for shapes in zip(*(_shapes("latent", forms[name]) for name in latents), strict=True):
        if len({shape[1:] for shape in shapes if shape}) > 1:
            found = ", ".join(f"{n} is {s}" for n, s in zip(latents, shapes, strict=True) if s)
            raise DataError(
                f"{label}: the latents differ in shape ({found}), and no field is called target. "
                "`mask` and `loss_weight` count that one's cells, so give the name target to the "
                "latent that the loss is taken over."
            )


def check_guessed_arrays(
    label: str,
    fields: Mapping[str, Field],
    guessed: Collection[str],
    forms: Forms,
    tokens: Sequence[str],
) -> None:
    """Refuse arrays that may as well be latents as tokens, where their tokens count."""
    for name in forms:
        if name not in guessed:
            continue
        if fields[name].kind == "array":
            shapes = [shape for shape in _shapes("array", forms[name]) if shape is not None]
            is_counted = name in tokens or not leading_fields(fields)
            is_doubtful = is_counted and shapes and all(len(shape) >= 3 for shape in shapes)
        else:
            is_doubtful = name in tokens and _may_be_tokens(name, fields, forms)
        if is_doubtful:
            shape = next(form.shape for form in forms[name] if form)
            raise DataError(
                f"{label}: {name} is {shape}, which may be a latent. Say so with wl.Field("
                f'{fields[name].member!r}, kind="latent"), or with kind="array" that its first '
                "axis, after any batch axis, holds tokens."
            )


def _may_be_tokens(name: str, fields: Mapping[str, Field], forms: Forms) -> bool:
    """(1, L, D) has one channel or a batch axis. It is a latent if a wider one has its sides."""
    shapes = [form.shape for form in forms[name] if form]
    if not shapes or any(len(shape) != 3 or shape[0] != 1 for shape in shapes):
        return False
    latents = [forms[other] for other in forms if fields[other].kind == "latent"]
    wider = [shape for own in latents for shape in _shapes("latent", own) if shape and shape[0] > 1]
    return not {shape[1:] for shape in shapes} & {shape[2:] for shape in wider}


def usual_features(
    label: str, fields: Mapping[str, Field], forms: Forms
) -> dict[str, tuple[int, ...]]:
    """What nearly all of each field's arrays agree in. A sample that doesn't is a bad one."""
    usual = {}
    for name, own in forms.items():
        kind = kind_of(fields[name])
        assert isinstance(kind, Array)
        shapes = [shape for shape in _shapes(kind.name, own) if shape is not None]
        counts = collections.Counter(map(kind.features, shapes)).most_common(2)
        if not counts:
            continue
        odd = len(shapes) - counts[0][1]
        if odd <= max(LossLimit().allowed(len(shapes)), len(shapes) // 20) and odd < counts[0][1]:
            usual[name] = counts[0][0]
        elif kind.name != "array":  # Other arrays may vary, if batches hold one row.
            one, other = (f"{kind.describe_features(f)} in {count}" for f, count in counts)
            raise DataError(
                f"{label}: {name} has {one} and {other} of the {len(shapes)} samples that were "
                "looked at, as if from two encoders. Encode all with one, or choose with `where`."
            )
    return usual


def refuse_arrays_left_behind(label: str, table: BatchTable, guessed: Collection[str]) -> None:
    """An array that has its picture's size would no longer match it after a resize or a flip."""
    reading = table.readings[0]
    if not reading.leading or reading.fields[reading.leading[0]].kind != "picture":
        return
    for name, field in reading.fields.items():
        if field.kind != "array" or name not in guessed:
            continue
        rows = table.are_read(name)[:, 0].nonzero()[0].tolist()
        maps = [row for row in rows if _is_map(table, name, row)]
        if len(maps) > len(rows) / 2 and any(_is_left_behind(table, name, row) for row in maps):
            raise DataError(
                f"{label}: {name} has its picture's size, but an array is not resized, cut or "
                f'flipped with it. For a region, use wl.Field({field.member!r}, kind="mask"). '
                'Store other maps as pictures, or take it as it is stored with kind="array".'
            )


def _is_map(table: BatchTable, name: str, row: int) -> bool:
    """Whether it has the size of a leading picture. For a flip, a half, quarter or eighth too."""
    reading, shape = table.readings[0], table.members[name]["form"][row, 0].shape
    sizes = []
    for picture in reading.leading:
        if not table.members[picture]["present"][row, 0]:
            continue
        member = table.member(picture, row)
        sizes.append((member.height, member.width))
        for scale in (2, 4, 8) if reading.recipe.flip else ():
            if min(member.height, member.width) >= scale * _LEAST_MAP_SIDE:
                sizes.append((member.height // scale, member.width // scale))
    return shape[-2:] in sizes or shape[-3:-1] in sizes


def _is_left_behind(table: BatchTable, name: str, row: int) -> bool:
    reading, sample = table.readings[0], table.rows[row]
    shape = table.members[name]["form"][row, 0].shape
    stored_frames = max(table.members[picture]["frames"][row, 0] for picture in reading.leading)
    is_cut = sample["size"][0] < stored_frames and stored_frames in shape[:-2]
    sizes = {tuple(size) for size in (sample["canvas"][1:], sample["resized"])}
    stays = len(sizes) == 1 and sizes & {shape[-2:], shape[-3:-1]}
    return bool(reading.recipe.flip or is_cut or not stays)
