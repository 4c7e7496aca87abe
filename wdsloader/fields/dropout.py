"""Conditioning dropout, for classifier-free guidance."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsloader.basics.checks import check_names, check_probability, settle
from wdsloader.geometry.draws import Draws


@dataclass(frozen=True)
class Dropout:
    """Blanks these fields together, in a share `p` of the samples.

    Of a loader's list of these, at most one applies to a sample. A field becomes its
    `wl.Field(null=...)`, or else `""` or zeros.
    """

    p: float
    fields: str | Sequence[str]

    def __post_init__(self) -> None:
        settle(self, p=check_probability("p", self.p), fields=check_names("fields", self.fields))


def as_dropouts(dropout: Any) -> tuple[Dropout, ...]:
    cases = [] if dropout is None else dropout if isinstance(dropout, list | tuple) else [dropout]
    if not all(isinstance(case, Dropout) for case in cases):
        raise TypeError(f'dropout is a list such as [wl.Dropout(0.1, "prompt")], not {dropout!r}')
    if (total := sum(case.p for case in cases)) > 1 + 1e-9:
        raise ValueError(f"at most one dropout applies to a sample, but they add up to {total:g}")
    return tuple(cases)


def are_dropped(
    name: str, cases: Sequence[Dropout], prompt_dropout: float, draws: Draws
) -> np.ndarray:
    """For many samples at once, whether this field is dropped."""
    dropped = draws.uniform("dropout") < (prompt_dropout if name == "prompt" else 0)
    left = draws.uniform("dropout case")
    for case in cases:
        dropped |= (left >= 0) & (left - case.p < 0) & (name in case.fields)
        left = left - case.p
    return dropped
