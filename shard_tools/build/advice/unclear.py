"""How `build` stops for a doubt about its input. `suggest` turns that into commands to copy."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from wdsloader import DataError


class Fix(NamedTuple):
    """One way to go on: `options` of `build` to change, or None to drop; and other `inputs`."""

    purpose: str
    options: Mapping[str, Any] = {}
    inputs: Sequence[str] | None = None


class Unclear(DataError):
    """The input can't be built as asked. `fixes` has the likeliest first."""

    def __init__(self, problem: str, fixes: Sequence[Fix] = (), found: Sequence[str] = ()) -> None:
        super().__init__(problem)
        self.problem, self.fixes, self.found = problem, fixes, found
