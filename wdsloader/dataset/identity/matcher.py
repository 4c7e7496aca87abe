"""Pairs the rows of an input with the samples of a set, for the tools that keep one up to date."""

import numpy as np

NEW = -1  # a row that has no partner


class Matcher:
    """Pairs rows with samples, in as many rounds as it is given. `partners` is the outcome."""

    def __init__(self, rows: int, samples: int) -> None:
        self.partners = np.full(rows, NEW)
        self._is_free = np.ones(samples, bool)

    def pair(self, row_codes: np.ndarray, sample_codes: np.ndarray) -> int:
        """Pair those that are left and have equal codes other than 0, in order. Says how many."""
        rows = np.flatnonzero((self.partners == NEW) & (row_codes != 0))
        samples = np.flatnonzero(self._is_free & np.isin(sample_codes, row_codes[rows]))
        rows = rows[np.argsort(row_codes[rows], kind="stable")]
        samples = samples[np.argsort(sample_codes[samples], kind="stable")]
        wanted, offered = row_codes[rows], sample_codes[samples]
        earlier_rows = np.arange(len(rows)) - np.searchsorted(wanted, wanted)
        chosen = np.searchsorted(offered, wanted) + earlier_rows
        is_paired = chosen < np.searchsorted(offered, wanted, "right")
        self.partners[rows[is_paired]] = samples[chosen[is_paired]]
        self._is_free[samples[chosen[is_paired]]] = False
        return int(is_paired.sum())
