"""Sets of whole numbers that come mostly in runs."""

import numpy as np

from wdsloader.basics.ragged import ranges


class Spans:
    """A bitmap, kept as the sorted `edges` of its runs: a start, its stop, the next start..."""

    def __init__(self, edges: np.ndarray | tuple[int, ...] = ()) -> None:
        self.edges = np.asarray(edges, np.int64)

    @classmethod
    def of(cls, numbers: np.ndarray) -> "Spans":
        """From numbers in rising order."""
        return cls.between(numbers, numbers + 1)

    @classmethod
    def between(cls, starts: np.ndarray, stops: np.ndarray) -> "Spans":
        """From ranges in rising order, which may touch but not overlap."""
        if not len(starts):
            return cls()
        is_gap = starts[1:] != stops[:-1]
        first, last = np.append(True, is_gap), np.append(is_gap, True)
        return cls(np.column_stack([starts[first], stops[last]]).ravel())

    def __len__(self) -> int:
        return int(self.edges[1::2].sum() - self.edges[::2].sum())

    def __bool__(self) -> bool:
        return bool(len(self.edges))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spans) and np.array_equal(self.edges, other.edges)

    def __repr__(self) -> str:
        return f"Spans({self.edges})"

    def __or__(self, other: "Spans") -> "Spans":
        edges = self._edges_with(other)
        return _where(edges, self.holds(edges) | other.holds(edges))

    def __sub__(self, other: "Spans") -> "Spans":
        edges = self._edges_with(other)
        return _where(edges, self.holds(edges) & ~other.holds(edges))

    def _edges_with(self, other: "Spans") -> np.ndarray:
        return np.sort(np.concatenate([self.edges, other.edges]))

    @property
    def stop(self) -> int:
        """One past the highest number, or 0."""
        return int(self.edges[-1]) if self else 0

    def numbers(self) -> np.ndarray:
        starts, stops = self.edges[::2], self.edges[1::2]
        return ranges(starts, stops - starts)

    def holds(self, numbers: np.ndarray) -> np.ndarray:
        return self.edges.searchsorted(numbers, "right") % 2 == 1

    def count_below(self, limits: np.ndarray) -> np.ndarray:
        """For each limit, how many of its numbers are lower."""
        starts, stops = self.edges[::2], self.edges[1::2]
        runs = starts.searchsorted(limits)
        in_those_runs = np.append(0, np.cumsum(stops - starts))[runs]
        past_the_limit = np.append(0, stops)[runs] - limits
        return in_those_runs - np.maximum(past_the_limit, 0)

    def lowered(self, amount: int) -> "Spans":
        """Each number less `amount`, without those that would be negative."""
        return Spans((self - Spans((0, amount))).edges - amount)


def _where(edges: np.ndarray, is_inside: np.ndarray) -> Spans:
    was_inside = np.append(False, is_inside[:-1])
    return Spans(edges[is_inside != was_inside[: len(edges)]])
