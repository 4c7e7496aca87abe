"""Arithmetic on arrays that hold runs of any lengths, end to end."""

import itertools
from collections.abc import Iterator

import numpy as np


def run_lengths(values: np.ndarray) -> np.ndarray:
    """The lengths of the runs of equal values."""
    edges = np.flatnonzero(values[1:] != values[:-1]) + 1
    return np.diff(edges, prepend=0, append=len(values))


def run_starts(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths


def offsets_in_runs(lengths: np.ndarray) -> np.ndarray:
    """Each item's number in its run: lengths 2, 3 give 0, 1, 0, 1, 2."""
    return np.arange(lengths.sum()) - np.repeat(run_starts(lengths), lengths)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges with these starts and lengths, end to end."""
    return np.repeat(starts, lengths) + offsets_in_runs(lengths)


def grouped(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct label, in rising order, with the positions that have it."""
    if not len(labels):
        return
    order = np.argsort(labels, kind="stable")
    ordered = labels[order]
    edges = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(labels)]
    for start, stop in itertools.pairwise(edges):
        yield ordered.item(start), order[start:stop]


def are_among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """As `np.isin`, but faster, since `ordered` is sorted already."""
    if not len(ordered):
        return np.zeros(len(values), bool)
    return ordered.take(np.searchsorted(ordered, values), mode="clip") == values
