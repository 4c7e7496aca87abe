"""The table that the plan is made from: what a recipe makes of many samples, from their indexes."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache

import numpy as np

from wdsloader.errors import DataError
from wdsloader.fields.kind import BatchField, PlannedSamples
from wdsloader.fields.table import Reading
from wdsloader.geometry.draws import Draws, mix
from wdsloader.plan.costs import cells
from wdsloader.plan.inputs import Measure, PlanOptions
from wdsloader.plan.sizing import planned_sizes


def has_batch_shape(
    field: BatchField, fields: Mapping[str, BatchField], options: PlanOptions
) -> bool:
    """Whether the field is padded to the batch's F, H and W, once for each row."""
    if field.many:
        return False
    return field.kind.is_aligned or (options.pad_to is not None and _may_lead(field, fields))


def _may_lead(field: BatchField, fields: Mapping[str, BatchField]) -> bool:
    return field.kind.lead == max(one.kind.lead for one in fields.values()) > 0


def measured_fields(reading: Reading, options: PlanOptions) -> list[str]:
    """Those whose own shapes decide the plan."""
    exact = reading.leading if options.one_shape else ()
    return list(dict.fromkeys([*options.tokens, *exact]))


def measure_samples(
    stored: np.ndarray,
    members: Callable[[str], np.ndarray],
    draws: Callable[[], Draws],
    reading: Reading,
    fields: Mapping[str, BatchField],
    own_shapes: Iterable[str],
    options: PlanOptions,
) -> np.ndarray:
    """`stored` has their leading shapes, and `members` gives the extents of a field's members.

    `own_shapes` are the fields that get columns of their own.
    """
    recipe, cell, draws = reading.recipe, options.token_size, cache(draws)
    if reading.leading:
        size = planned_sizes(stored, recipe.policy, recipe.frames, draws)
    else:  # Prompts or embeddings alone count as one pixel.
        size = np.ones((len(stored), Measure.CELLS), np.int64)
    names = measured_fields(reading, options)
    if not names and options.loss_unit != "token":
        return size
    starts = {name: Measure.OWN_SHAPES + 4 * n for n, name in enumerate(own_shapes)}
    table = np.zeros((len(size), Measure.OWN_SHAPES + 4 * len(starts)), np.int64, order="F")
    table[:, : Measure.CELLS] = size
    table[:, Measure.CELLS] = cells(*size[:, :3].T, cell=cell)
    if options.loss_unit == "token" and reading.leading:
        # The content may be smaller than the picture.
        in_cells = planned_sizes(stored, recipe.policy, recipe.frames, draws, cell)
        table[:, Measure.CELLS] = in_cells[:, Measure.PIXELS]
    if not options.tokens:
        table[:, Measure.TOKENS] = cells(*size[:, :3].T, cell=cell)
    samples, form = PlannedSamples(reading, size, draws), np.zeros(len(size), np.uint64)
    for number, name in enumerate(names):
        if name not in reading.fields:
            continue
        field = fields[name]
        extents = field.kind.planned_extents(
            name, _recorded(members(name), field, reading), samples
        )
        table[(extents[..., 0] < 0).any(axis=1), Measure.PIXELS] = 0
        count = extents[..., 0].clip(0)
        extents *= (count > 0)[..., None]
        if name in options.tokens:
            tokens = (count * cells(*np.moveaxis(extents[..., 1:], 2, 0), cell=cell)).sum(axis=1)
            table[:, Measure.TOKENS] += tokens
        if not options.pack:
            for slot in range(extents.shape[1]):
                exact = mix(number, slot, *extents[:, slot].T.astype(np.uint64))
                form += exact * (count[:, slot] > 0)
        if name in starts:
            shape = np.column_stack([count.sum(axis=1), extents[..., 1:].max(axis=1)])
            table[:, starts[name] : starts[name] + 4] = shape
        elif options.pad_to and _may_lead(field, fields):
            too_large = (extents[:, 0, 1:] > options.pad_to).any(axis=1)
            table[too_large, :3] = extents[too_large, 0, 1:]  # for the plan to refuse
    for name, start in starts.items():
        if fields[name].many and fields[name].kind.is_aligned:
            # A list is padded to the batch's shape, even by the rows that lack it.
            table[:, start + 1 : start + 4] = options.pad_to or size[:, :3]
            if fields[name].still:
                table[:, start + 1] = 1
        elif reading.leading and _may_lead(fields[name], fields):
            last = fields[reading.leading[-1]]
            # It has the batch's shape if it is absent, or is the last that some row has.
            sets_shape = name == last.name or (last.irregular and name in reading.leading)
            padded, sides = sets_shape | (table[:, start] == 0), table[:, start + 1 : start + 4]
            table[:, start], sides[:] = 1, np.maximum(sides, size[:, :3] * padded[:, None])
    table[:, Measure.FORM] = form >> 1
    return table


def _recorded(members: np.ndarray, field: BatchField, reading: Reading) -> np.ndarray:
    if field.kind.name == "array" and (members["first_axis"] < 0).any():
        raise DataError(
            f"{reading.dataset}: tokens names {field.name}, but an older release indexed this data "
            "set, and did not record the lengths of arrays. Run `wdsloader index` on it."
        )
    return members
