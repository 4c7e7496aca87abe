"""Holds each data set of a job to the limit on loss."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from wdsloader.errors import DataError, Skip
from wdsloader.limits import LossLimit


@dataclass
class _Rate:
    failed: int = 0
    rows: int = 0  # with the failed ones


@dataclass
class _Account:
    samples: int | None = None  # that the user asked for; unknown of a webdataset stream
    left_out: int = 0  # of them, as the index shows
    failed: set[tuple[str, str]] = field(default_factory=set)  # shards and keys
    read: _Rate = field(default_factory=_Rate)  # this rank's rows
    drawn: _Rate = field(default_factory=_Rate)  # by the plan, for all ranks


class Losses:
    """Counts over the whole run, and raises DataError when a data set has lost too much.

    What the index shows is held to the limit at the start. After that, failed rows are held to the
    looser rule for a running job, and distinct samples to a `max_errors` that the user gave.
    """

    def __init__(self, limit: LossLimit) -> None:
        self.limit = limit
        self._accounts: dict[str, _Account] = defaultdict(_Account)

    def begin(self, dataset: str, samples: int, left_out: int, example: object) -> None:
        """`samples` includes those that are `left_out`."""
        self._accounts[dataset] = _Account(samples, left_out)
        self.check_foreseen(dataset, 0, example)

    def spare(self, dataset: str) -> int:
        """The further samples that a data set can afford to lose."""
        account = self._accounts[dataset]
        return self.limit.allowed(account.samples or 0) - account.left_out

    def check_foreseen(self, dataset: str, further: int, example: object) -> None:
        """Raise if the data set can't afford to lose so many more samples."""
        account = self._accounts[dataset]
        lost, samples = account.left_out + further, account.samples or 0
        if lost > (allowed := self.limit.allowed(samples)):
            raise DataError(
                f"{lost:,} of the {samples:,} samples of {dataset!r} can't be used and would be "
                f"left out, while max_errors allows {allowed:,}. For example, {example}. Mend "
                f"that, or pass max_errors={lost} to go on without them. `wdsloader verify` lists "
                "bad samples."
            )

    def count_rows(self, valid: Mapping[str, int], failures: Iterable[tuple[str, Skip]]) -> None:
        """A batch's valid rows and its failed ones, each by its data set."""
        for dataset, rows in valid.items():
            self._accounts[dataset].read.rows += rows
        for dataset, skip in failures:
            account = self._accounts[dataset]
            self._check_rate(dataset, account.read, 1, 1, skip)
            if self.limit.is_default or (account.samples is None and self.limit.number is None):
                continue
            account.failed.add((skip.shard, skip.key))
            lost = account.left_out + len(account.failed)
            if lost > (allowed := self.limit.allowed(account.samples or 0)):
                raise DataError(
                    f"{skip}. That makes {lost:,} skipped samples of {dataset!r}; max_errors "
                    f"allows {allowed:,}."
                )

    def count_drawn(self, dataset: str, failed: int, rows: int, example: object) -> None:
        """Samples that a stream passes over, since `resize` or `frames` refuses them."""
        self._check_rate(dataset, self._accounts[dataset].drawn, failed, rows, example)

    def _check_rate(self, dataset: str, rate: _Rate, failed: int, rows: int, last: object) -> None:
        rate.failed += failed
        rate.rows += rows
        if rate.failed > (allowed := self.limit.allowed_while_running(rate.rows)):
            raise DataError(
                f"{last}. That makes {rate.failed:,} skipped rows of the {rate.rows:,} from "
                f"{dataset!r} so far; max_errors allows {allowed:,}. Mend the data, or pass a "
                f"larger share, such as max_errors={_round_up(rate.failed / rate.rows)}."
            )


def _round_up(share: float) -> float:
    return min(1.0, round(share + 0.1, 1))
