"""Dividing a count among data sets."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate


class Shares:
    """Deals units to data sets, each as near to its share as can be, however many are dealt.

    A count is divided between two halves of the list, and so on within each. That way no data
    set's part ever falls as the count grows, and one number says how far the dealing has come.
    """

    def __init__(self, shares: Sequence[int]) -> None:
        self.shares, self.total = list(shares), sum(shares)
        self._sums = [0, *accumulate(shares)]

    @classmethod
    def of(cls, weights: Sequence[float | Fraction]) -> "Shares":
        """A weight above 0 gets a share above 0."""
        exact = [Fraction(weight) for weight in weights]
        total = sum(exact)
        return cls([-(-weight * 2**40 // total) for weight in exact])

    def part(self, count: int, number: int) -> int:
        """How many of the first `count` units go to one data set."""
        low, high = 0, len(self.shares)
        while count and high - low > 1:
            middle = (low + high) // 2
            to_left = self._to_left(count, low, middle, high)
            if number < middle:
                count, high = to_left, middle
            else:
                count, low = count - to_left, middle
        return count

    def parts(self, first: int, count: int) -> list[int]:
        """How many of `count` units, from the unit `first` on, go to each data set."""
        numbers = range(len(self.shares))
        return [self.part(first + count, n) - self.part(first, n) for n in numbers]

    def one_after_another(self, count: int) -> list[int]:
        """As `parts`, but each data set has all of its share before the next has any."""
        return [
            min(max(count - before, 0), share)
            for before, share in zip(self._sums, self.shares, strict=False)
        ]

    def owner(self, unit: int) -> int:
        """The data set that gets this unit."""
        low, high = 0, len(self.shares)
        while high - low > 1:
            middle = (low + high) // 2
            to_left = self._to_left(unit, low, middle, high)
            if self._to_left(unit + 1, low, middle, high) > to_left:
                unit, high = to_left, middle
            else:
                unit, low = unit - to_left, middle
        return low

    def _to_left(self, count: int, low: int, middle: int, high: int) -> int:
        left, both = self._sums[middle] - self._sums[low], self._sums[high] - self._sums[low]
        return (count * left + both // 2) // both
