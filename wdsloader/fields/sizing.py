"""What a resize policy and a rule for frames make of many stored pictures."""

from typing import Any, NamedTuple

import numpy as np

from wdsloader.geometry.distinct import draw_geometries
from wdsloader.geometry.draws import Draws
from wdsloader.geometry.frames import Frames, available_frames
from wdsloader.geometry.policy import ResizePolicy


class Sizing(NamedTuple):
    """Columns as `table.ROW` has them. `refused` has the causes, by the picture's number."""

    geometry: np.ndarray
    size: np.ndarray
    canvas: np.ndarray
    original: np.ndarray
    resized: np.ndarray
    crop: np.ndarray
    refused: dict[int, str]


def size_pictures(
    stored: Any, policy: ResizePolicy, rule: Frames, draws: Draws, *, fits_stills: bool = False
) -> Sizing:
    """`stored` has columns of `height`, `width`, `frames` and `seconds`.

    With `fits_stills`, a still is one frame even under a rule that asks for more.
    """
    original = np.column_stack([stored["height"], stored["width"]]).astype(np.int64)
    found = draw_geometries(policy, original, draws)
    causes = dict(found.refused)
    available = available_frames(rule, stored["frames"], stored["seconds"]).astype(np.int64)
    frames = np.ones(len(original), np.int64)
    is_ruled = stored["frames"] > int(fits_stills)
    for count in set(available[is_ruled].tolist()):
        alike = is_ruled & (available == count)
        try:
            frames[alike] = rule.used(count)
        except ValueError as error:
            causes |= dict.fromkeys(np.flatnonzero(alike).tolist(), str(error))
    return Sizing(
        geometry=found.each,
        size=np.column_stack([frames, found.content]),
        canvas=np.column_stack([frames, found.size]),
        original=original,
        resized=found.resized,
        crop=found.offset,
        refused={number: f"can't be resized: {cause}" for number, cause in causes.items()},
    )
