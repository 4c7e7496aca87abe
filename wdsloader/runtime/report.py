"""Counts what was delivered, and reports what was not."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from wdsloader.basics.checks import check_choice
from wdsloader.errors import DataError, Skip, logger
from wdsloader.limits import LossLimit
from wdsloader.runtime.batch_job import Outcome
from wdsloader.runtime.losses import Losses

OnError = Literal["skip", "raise"]


@dataclass
class Tally:
    """Of one batch, or the sum over many."""

    batches: int = 0
    fillers: int = 0
    content: int = 0
    padded: int = 0
    tokens: int = 0
    stretched: int = 0
    cropped: int = 0
    bytes_read: int = 0
    wait_seconds: float = 0.0
    samples: Counter[str] = field(default_factory=Counter)  # by data set
    skips: Counter[str] = field(default_factory=Counter)  # by cause
    seconds: Counter[str] = field(default_factory=Counter)  # the stopwatch's
    failures: Sequence[tuple[str, Skip]] = ()  # of one batch, each with its data set

    def add(self, other: "Tally") -> None:
        self.batches += other.batches
        self.fillers += other.fillers
        self.content += other.content
        self.padded += other.padded
        self.tokens += other.tokens
        self.stretched += other.stretched
        self.cropped += other.cropped
        self.bytes_read += other.bytes_read
        self.wait_seconds += other.wait_seconds
        for name in ("samples", "skips", "seconds"):
            total = getattr(self, name)
            for key, amount in getattr(other, name).items():
                total[key] = total.get(key, 0) + amount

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
            "stretched": self.stretched,
            "cropped": self.cropped,
            "tokens": self.tokens,
            "bytes_read": self.bytes_read,
            "wait_seconds": self.wait_seconds,
        }


def flattened(stats: Mapping[str, Any], prefix: str) -> dict[str, float]:
    """Numbers alone, under names such as `loader/mix/videos`, as loggers take them."""
    numbers: dict[str, float] = {}
    for name, value in stats.items():
        if isinstance(value, Mapping):
            numbers |= flattened(value, f"{prefix}/{name}")
        elif value is not None:
            numbers[f"{prefix}/{name}"] = float(value)
    return numbers


class Reporter:
    """Applies `on_error` and `max_errors`. It hears of a batch only when that is handed over."""

    def __init__(self, on_error: str = "skip", max_errors: float | None = None) -> None:
        self._given = on_error, max_errors
        self.raises = check_choice("on_error", on_error, ("skip", "raise")) == "raise"
        self.losses = Losses(LossLimit.parse(max_errors))
        self.total = Tally()

    def anew(self) -> "Reporter":
        return Reporter(*self._given)

    def left_out(self, examples: Sequence[Skip], count: int) -> None:
        """Samples that the indexes show to be unusable, and that are therefore in no plan."""
        for skip in examples:
            self.warn_or_raise(skip)
            self.total.skips[_cause(skip)] += 1
        if unnamed := count - len(examples):
            self.total.skips["left out by the index"] += unnamed
            logger.warning(
                "%d more samples lack a field or can't be read, and are left out. "
                "`wdsloader verify` lists them.",
                unnamed,
            )

    def warn_or_raise(self, skip: Skip) -> None:
        if self.raises:
            raise DataError(str(skip))
        logger.warning("skipped %s", skip)

    def batch(self, outcome: Outcome) -> Tally:
        """Report a batch's failed rows. Returns its tally, for the caller to add to the total."""
        tally = Tally(1, outcome.fillers, samples=outcome.samples, **outcome.usage._asdict())
        tally.failures = outcome.skips
        for _, skip in outcome.skips:
            self.warn_or_raise(skip)
            tally.skips[_cause(skip)] += 1
        self.losses.count_rows(tally.samples, tally.failures)
        return tally


def _cause(skip: Skip) -> str:
    return f"{skip.field} {skip.cause.partition(':')[0]}"
