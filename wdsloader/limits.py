"""The limits past which input is refused: on its sizes, and on the samples that may be lost."""

import math
import numbers
import re
from dataclasses import dataclass
from typing import Self

# Sizes are checked before anything is allocated. All lie above real use.
MAX_PIXELS = 2**28  # of one picture or frame: 16,384 squared
MAX_SIDE = 65_535
MAX_FRAMES = 1_000_000
MAX_MEMBER_BYTES = 4 * 2**30
MAX_TEXT_BYTES = 16 * 2**20  # of a text or JSON member
MAX_NAME_BYTES = 2**20  # of a tar's long-name or PAX record
MAX_MANIFEST_BYTES = 256 * 2**20
MAX_INDEX_BYTES = 2**30
MAX_SHARDS = 2_000_000  # in one manifest or pattern
MAX_BATCH_BYTES = 64 * 2**30
MAX_BATCH_ROWS = 2**20
MAX_VARIANTS = 256  # of a sample in a computed set
MAX_SHARD_SAMPLES = 10_000_000
MAX_SAMPLES = 10**10  # in one manifest
# An index may unpack to this many bytes, plus so many for each byte of its file.
MAX_UNPACKED_INDEX = 128 * 2**20, 500

_DEFAULT_SHARE = 0.01
_DEFAULT_SAMPLES = 5
# A running job sees a random part of a data set, and must not die of bad luck.
_RUNNING_MARGIN = 0.04
_RUNNING_ROWS = 100


@dataclass(frozen=True)
class LossLimit:
    """How many samples one data set, build or `precompute` may lose unasked.

    The user gives a number or a share. With neither, the limit is 1% of the samples, or 5 if that
    is more, and never over half.
    """

    number: int | None = None
    share: float | None = None

    @classmethod
    def parse(cls, value: object, name: str = "max_errors") -> Self:
        """From None, a whole number, a float from 0 to 1, or text such as "20", "0.2" or "20%"."""
        amount = _amount_in(value) if isinstance(value, str) else value
        if amount is None:
            return cls()
        if not isinstance(amount, bool):
            if isinstance(amount, numbers.Integral) and int(amount) >= 0:
                return cls(number=int(amount))
            if isinstance(amount, numbers.Real) and 0 <= float(amount) <= 1:
                return cls(share=float(amount))
        raise ValueError(f"{name} is a number of samples, or a share such as 0.2, not {value!r}")

    def allowed(self, total: int) -> int:
        """The most samples that may be lost of `total`, which counts the lost ones too."""
        if self.number is not None:
            return self.number
        if self.share is not None:
            return _part_of(total, self.share)
        usual = max(_DEFAULT_SAMPLES, _part_of(total, _DEFAULT_SHARE))
        return min(usual, total // 2)

    def allowed_while_running(self, rows: int) -> float:
        """The most rows that may fail of the `rows` that a job has read of one data set so far.

        A number limits samples, which come again in each epoch, and so sets no limit on rows.
        """
        if self.number is not None:
            return math.inf
        share = _DEFAULT_SHARE if self.share is None else self.share
        return max(_RUNNING_ROWS, _part_of(rows, share + _RUNNING_MARGIN))

    @property
    def is_default(self) -> bool:
        return self.number is None and self.share is None


def _part_of(total: int, share: float) -> int:
    return math.floor(round(total * share, 6))  # 100 * 0.29 is just under 29


def _amount_in(text: str) -> int | float | str:
    """The number that a command line's text stands for, or the text if it is none."""
    found = re.fullmatch(r"(\d*\.?\d+(?:e-\d+)?) ?(%?)", text.strip())
    if not found:
        return text
    digits, percent = found.groups()
    if percent:
        return float(digits) / 100
    return int(digits) if digits.isdecimal() else float(digits)
