"""`wl.Stage`: options that change at a given step."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from itertools import pairwise
from typing import Any

from wdsloader.basics.checks import check_int, check_number, settle
from wdsloader.geometry.frames import Frames, check_frames
from wdsloader.geometry.policy import ResizePolicy, as_policy


@dataclass(frozen=True)
class Stage:
    """From optimiser step `step` on, counted from 0 over the whole run, these options change.

    What is left out stays as the stage before had it. A data set's own `resize`, `frames` and
    `batch_size` stay too. `weights` maps the names of some or all data sets to their new weights.
    """

    step: int
    _: KW_ONLY
    resize: ResizePolicy | None = None
    frames: Frames | None = None
    batch_size: int | None = None
    max_tokens: int | None = None
    weights: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        settle(self, step=check_int("a stage's step", self.step, 0))
        as_policy(self.resize)
        check_frames(self.frames)
        for name in ("batch_size", "max_tokens"):
            if getattr(self, name) is not None:
                settle(self, **{name: check_int(name, getattr(self, name))})
        if self.weights is None:
            return
        if not isinstance(self.weights, Mapping):
            raise TypeError(f"weights maps data sets' names to numbers, not {self.weights!r}")
        weights = {name: check_number("a weight", w) for name, w in self.weights.items()}
        if not all(0 <= weight < math.inf for weight in weights.values()):
            raise ValueError(f"weights must be finite and not negative, not {weights}")
        settle(self, weights=weights)

    @property
    def changes(self) -> dict[str, Any]:
        given = ((field.name, getattr(self, field.name)) for field in fields(self)[1:])
        return {name: value for name, value in given if value is not None}


def as_stages(stages: Any) -> list[Stage]:
    if stages is None:
        return []
    if not isinstance(stages, list | tuple) or not all(isinstance(s, Stage) for s in stages):
        raise TypeError(f"stages is a list such as [wl.Stage(1000, batch_size=2)], not {stages!r}")
    for one, following in pairwise(stages):
        if following.step <= one.step:
            raise ValueError(
                f"each stage must begin after the one before it, but step {following.step} "
                f"follows step {one.step}"
            )
    return list(stages)
