"""Counts what was delivered, and reports what was not."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from wdsloader.checks import check_choice, check_int
from wdsloader.errors import DataError, Skip, logger
from wdsloader.runtime.batch_job import Outcome

OnError = Literal["skip", "raise"]

# With no `max_errors`, skipping ends when both of these are passed.
_DEFAULT_ERRORS = 1000
_DEFAULT_ERROR_SHARE = 0.1


@dataclass
class Tally:
    batches: int = 0
    fillers: int = 0
    content: int = 0
    padded: int = 0
    tokens: int = 0
    bytes_read: int = 0
    wait_seconds: float = 0.0
    samples: collections.Counter[str] = field(default_factory=collections.Counter)
    skips: collections.Counter[str] = field(default_factory=collections.Counter)
    seconds: collections.Counter[str] = field(default_factory=collections.Counter)  # as booked

    def add(self, other: "Tally") -> None:
        for name in (counter.name for counter in fields(self)):
            setattr(self, name, getattr(self, name) + getattr(other, name))

    def summary(self) -> dict[str, Any]:
        samples = self.samples.total()
        return {
            "batches": self.batches,
            "samples": samples,
            "fillers": self.fillers,
            "skipped": self.skips.total(),
            "skips": dict(self.skips),
            "mix": {name: count / samples for name, count in self.samples.items()},
            "padding": 1 - self.content / self.padded if self.padded else 0.0,
            "tokens": self.tokens,
            "bytes_read": self.bytes_read,
            "wait_seconds": self.wait_seconds,
        }


class Reporter:
    """Applies `on_error` and `max_errors`. It hears of a batch only when that is handed over."""

    def __init__(self, on_error: str = "skip", max_errors: int | None = None) -> None:
        self.raises = check_choice("on_error", on_error, ("skip", "raise")) == "raise"
        self._limit = None if max_errors is None else check_int("max_errors", max_errors, 0)
        self.total = Tally()
        self._left_out = self._errors = self._rows = 0
        self._epoch: int | None = None

    def anew(self) -> "Reporter":
        return Reporter("raise" if self.raises else "skip", self._limit)

    def begin_pass(self) -> None:
        """Count errors anew, or each validation would add the same bad samples to the last's."""
        self._epoch = None

    def left_out(self, examples: Sequence[Skip], count: int) -> None:
        """Samples that the indexes show to be unusable, and that are therefore in no plan."""
        self._left_out += count
        for skip in examples:
            self.warn_or_raise(skip)
            self.total.skips[_cause(skip)] += 1
        if count > len(examples):
            self.total.skips["left out by the index"] += count - len(examples)
            logger.warning(
                "%d more samples lack a field or can't be read, and are left out. "
                "`wdsloader verify` lists them.",
                count - len(examples),
            )
        if examples:
            self._check_limit(examples[-1])

    def warn_or_raise(self, skip: Skip) -> None:
        if self.raises:
            raise DataError(str(skip))
        logger.warning("skipped %s", skip)

    def batch(self, outcome: Outcome, epoch: int) -> Tally:
        """Report a batch's failed rows. Returns its tally, for the caller to add to the total."""
        if epoch != self._epoch:
            self._epoch, self._errors, self._rows = epoch, 0, 0
        self._rows += outcome.samples.total() + outcome.fillers
        tally = Tally(1, outcome.fillers, samples=outcome.samples, **outcome.usage._asdict())
        for _, skip in outcome.skips:
            self.warn_or_raise(skip)
            self._errors += 1
            self._check_limit(skip)
            tally.skips[_cause(skip)] += 1
        return tally

    def _check_limit(self, last: Skip) -> None:
        if self._limit is None:
            errors, limit = (
                self._errors,
                max(_DEFAULT_ERRORS, int(_DEFAULT_ERROR_SHARE * self._rows)),
            )
        else:
            errors, limit = self._errors + self._left_out, self._limit
        if errors > limit:
            raise DataError(
                f"{last}. That makes {errors} skipped samples; max_errors allows {limit}."
            )


def _cause(skip: Skip) -> str:
    return f"{skip.field} {skip.cause.partition(':')[0]}"
