"""Works out what is done to each row of a table: its geometry, frames, flip and dropout."""

from typing import Any

import numpy as np

from wdsloader.fields.dropout import are_dropped
from wdsloader.fields.kinds import kind_of
from wdsloader.fields.pairing import Pairing, aligned_fields, pair_samples
from wdsloader.fields.sizing import Sizing, size_pictures
from wdsloader.fields.table import BatchTable
from wdsloader.geometry.draws import Draws
from wdsloader.geometry.frames import ALL_FRAMES
from wdsloader.geometry.policy import OneOf, StoredSize
from wdsloader.geometry.scale import Cover
from wdsloader.geometry.template import pinned_to
from wdsloader.plan.inputs import Shape

_SIDES = ("height", "width", "frames", "seconds")
_NO_SHAPE = "can't be resized: there is no picture, nor a latent of (C, H, W) or (C, F, H, W)"


def plan_table(
    table: BatchTable, drift: np.ndarray | None = None, within: Shape | None = None
) -> None:
    """Fill in one data set's table, and fail the rows that the index shows to be unusable.

    `drift` is as for `pair_samples`. The table of a stand-in has one row, and fits `within`.
    """
    reading, rows = table.readings[0], table.rows
    recipe, draws = reading.recipe, Draws(rows["draws"])
    refuse_oversize(table)
    pairing = _pair(table, drift)
    _size_rows(table, _stored_shapes(table, pairing), within)
    if recipe.flip:
        rows["flip"] = draws.uniform("flip") < recipe.flip
    names = {name for case in recipe.dropout for name in case.fields}
    if recipe.prompt_dropout:
        names.add("prompt")
    for name in names:
        table.dropped[name] = are_dropped(name, recipe.dropout, recipe.prompt_dropout, draws)
    for name, field in reading.fields.items():
        kind_of(field).plan(name, table)
    if pairing:
        rows["stretched"], rows["cropped"] = pairing.stretched, pairing.cropped
        for name, boxes in pairing.boxes.items():
            table.pictures[name]["box"] = boxes
            table.pictures[name]["by_time"] = pairing.by_time[name]


def refuse_oversize(table: BatchTable) -> None:
    for name, field in table.readings[0].fields.items():
        limit, lengths = kind_of(field).largest_member, table.members[name]["length"].max(axis=1)
        for row in np.flatnonzero(lengths > limit).tolist():
            table.fail(row, name, f"is too large: {lengths[row]:,} bytes, the limit is {limit:,}")


def _pair(table: BatchTable, drift: np.ndarray | None) -> Pairing | None:
    fields, extents = table.readings[0].fields, {}
    for name in aligned_fields(fields):
        members = table.members[name]
        extents[name] = {side: members[side] for side in _SIDES}
        if fields[name].kind == "mask":  # An array's axes don't tell its size.
            are_arrays = [form and form.kind == "array" for form in members["form"].flat]
            is_picture = ~np.array(are_arrays, bool).reshape(members.shape)
            extents[name] = {side: members[side] * is_picture for side in _SIDES}
    if not extents:
        return None
    pairing = pair_samples(fields, extents, drift)
    for row in np.flatnonzero(pairing.unfit).tolist():
        table.fail(row, *pairing.fault(row))
    return pairing


def _stored_shapes(table: BatchTable, pairing: Pairing | None) -> dict[str, Any]:
    """Each row's height, width, frames and seconds. Without pictures or latents it is one cell."""
    reading = table.readings[0]
    if pairing:
        return {side: getattr(pairing, side) for side in _SIDES}
    if not reading.leading:
        return dict.fromkeys(_SIDES, np.ones(len(table), np.int64))
    first, last = (table.members[reading.leading[end]][:, 0] for end in (0, -1))
    return kind_of(reading.fields[reading.leading[0]]).sample_shapes(first, last)


def _size_rows(table: BatchTable, stored: dict[str, Any], within: Shape | None) -> None:
    reading, rows = table.readings[0], table.rows
    policy, rule = reading.recipe.policy, reading.recipe.frames
    if not reading.leading:
        policy, rule = StoredSize(), ALL_FRAMES
    for row in np.flatnonzero(stored["height"] == 0).tolist():
        table.fail(row, reading.leading[0], _NO_SHAPE)
    live = np.flatnonzero(~rows["failed"])
    stored, draws = {side: stored[side][live] for side in _SIDES}, Draws(rows["draws"][live])
    if within and len(live):
        if isinstance(policy, OneOf):
            policy = policy.policies[policy.choose(draws)[0]]
        sizing = size_pictures(stored, pinned_to(policy, within[1:]), rule, draws)
        if (sizing.canvas[0, 1:] > within[1:]).any():
            sizing = size_pictures(stored, Cover(*within[1:]), rule, draws)
        sizing.size[0, 0] = sizing.canvas[0, 0] = min(sizing.size[0, 0], within[0])
    else:
        sizing = size_pictures(stored, policy, rule, draws)
    for column in Sizing._fields[:-1]:
        rows[column][live] = getattr(sizing, column)
    for number, cause in sizing.refused.items():
        table.fail(live[number], reading.leading[0], cause)
