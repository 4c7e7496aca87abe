"""Sorting and shuffling that give the same result on every machine and NumPy release."""

import numpy as np

from wdsloader.basics.ragged import offsets_in_runs
from wdsloader.geometry.draws import mix


def stable_order(keys: np.ndarray) -> np.ndarray:
    """The stable argsort of non-negative int64 keys."""
    bits = len(keys).bit_length()
    if not len(keys) or int(keys.max()) >> (63 - bits):
        return np.argsort(keys, kind="stable")
    # With its index attached each key is unique, so the much faster unstable sort will do.
    return np.sort(keys << bits | np.arange(len(keys))) & ((1 << bits) - 1)


def noise(count: int, *keys: int) -> np.ndarray:
    """`count` random 32-bit numbers, as int64."""
    return (mix(mix(*keys), np.arange(count, dtype=np.uint64)) >> 32).astype(np.int64)


def spread(lengths: np.ndarray, jitter: np.ndarray | int = 2**31) -> np.ndarray:
    """32-bit times that space out each run evenly. Sorting by them interleaves the runs."""
    return ((offsets_in_runs(lengths) << 32) + jitter) // np.repeat(lengths, lengths)
