"""The geometries of many pictures, worked out once for each distinct size."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from wdsloader.geometry.draws import Draws
from wdsloader.geometry.geometry import PILLOW_FILTERS, Geometry
from wdsloader.geometry.policy import OneOf, ResizePolicy, alternatives

_NO_GEOMETRY = Geometry((1, 1), (0, 0), (1, 1))


class Geometries(NamedTuple):
    """What `policy.draw` gives each of n pictures, with its pairs of numbers as (n, 2) columns."""

    each: np.ndarray  # of objects
    resized: np.ndarray
    offset: np.ndarray
    size: np.ndarray
    content: np.ndarray
    refused: dict[int, str]  # why, by the picture's number. Those have a geometry of one pixel.


def draw_geometries(policy: ResizePolicy, sizes: np.ndarray, draws: Draws) -> Geometries:
    """`sizes` is (n, 2) of height and width, and `draws` has a key for each."""
    policies, chosen = alternatives(policy), np.zeros(len(sizes), np.int64)
    if isinstance(policy, OneOf):
        chosen = policy.choose(draws)
    # A policy with a `draw` of its own may give each picture anything.
    draws_itself = np.array([type(one).draw is not ResizePolicy.draw for one in policies])
    keys = draws.key * draws_itself[chosen]
    cases = list(zip(chosen.tolist(), *sizes.T.tolist(), keys.tolist(), strict=True))
    numbers = {case: number for number, case in enumerate(dict.fromkeys(cases))}
    distinct, causes = [], {}
    for number, (choice, height, width, key) in enumerate(numbers):
        try:
            if draws_itself[choice]:
                distinct.append(policies[choice].draw(height, width, Draws(key)))
            else:
                distinct.append(policies[choice].geometry(height, width))
        except ValueError as error:
            distinct.append(_NO_GEOMETRY)
            causes[number] = str(error)

    which = np.array([numbers[case] for case in cases], np.int64)
    pairs = np.array([(g.resized, g.offset, g.size, g.content) for g in distinct], np.int64)
    refused = {n: causes[case] for n, case in enumerate(which.tolist()) if case in causes}
    columns = pairs.reshape(-1, 4, 2)[which].transpose(1, 0, 2)
    found = Geometries(np.array(distinct, object)[which], *columns, refused)  # type: ignore[call-arg]
    for choice, one in enumerate(policies):
        if not draws_itself[choice]:
            _draw_random_parts(one, found, np.flatnonzero(chosen == choice), draws)
    return found


def _draw_random_parts(policy: Any, found: Geometries, own: np.ndarray, draws: Draws) -> None:
    """As `ResizePolicy.draw` does for one picture."""
    draws, changes = Draws(draws.key[own]), dict[str, list[Any]]()
    if getattr(policy, "filter", None) == "random":
        numbers = (draws.uniform("filter") * len(PILLOW_FILTERS)).astype(np.int64)
        changes["filter"] = [PILLOW_FILTERS[number] for number in numbers.tolist()]
    if getattr(policy, "crop", None) == "random":
        room = np.maximum(found.resized[own] - found.size[own], 0)
        shares = np.column_stack([draws.uniform("crop y"), draws.uniform("crop x")])
        found.offset[own] = (shares * (room + 1)).astype(np.int64)
        changes["offset"] = list(map(tuple, found.offset[own].tolist()))
    if not changes:
        return
    for number, *values in zip(own.tolist(), *changes.values(), strict=True):
        geometry = replace(found.each[number], **dict(zip(changes, values, strict=True)))
        found.each[number], found.content[number] = geometry, geometry.content
