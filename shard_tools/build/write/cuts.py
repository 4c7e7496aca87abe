"""Shuffles the samples and cuts them into shards, from their sizes alone."""

import hashlib
import re
from decimal import Decimal

import numpy as np

from shard_tools.build.write.shard_writer import END_MARKER
from wdsloader import limits
from wdsloader.geometry.draws import mix

DEFAULT_SHARD_SIZE = 500 * 10**6
_SPLITMIX_STEP = np.uint64(0x9E3779B97F4A7C15)


def parse_size(size: int | str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if found:
        base = 1024 if found[3] else 1000
        count = int(Decimal(found[1]) * base ** " kmgt".index(found[2] or " "))
    if not found or not 1024 <= count < 2**60:
        raise ValueError(f"--shard-size is at least 1KiB, written like 500MB or 2GiB, not {size!r}")
    return count


def shuffled(count: int, seed: int) -> np.ndarray:
    """A permutation by a hash (SplitMix64's), so that it is the same under every NumPy release."""
    start = int.from_bytes(hashlib.blake2b(str(seed).encode(), digest_size=8).digest())
    # `mix` takes one step itself.
    steps = np.arange(-1, count - 1).astype(np.uint64)
    return np.argsort(mix(steps * _SPLITMIX_STEP + np.uint64(start)), kind="stable")


def repeated(keys: np.ndarray) -> np.ndarray:
    """True where an earlier sample has the same key. 0 is no key."""
    repeats = keys != 0
    repeats[np.unique(keys, return_index=True)[1]] = False
    return repeats


def cut_bounds(sizes: np.ndarray, max_bytes: int | None, max_samples: int | None) -> list[int]:
    """Where each shard starts, and the last one ends. A sample over `max_bytes` is alone in one."""
    ends = np.cumsum(sizes, dtype=np.int64)
    bounds = [0]
    while (start := bounds[-1]) < len(sizes):
        stop = min(len(sizes), start + (max_samples or len(sizes)))
        if max_bytes:
            room = (int(ends[start - 1]) if start else 0) + max_bytes - END_MARKER
            stop = min(stop, int(np.searchsorted(ends, room, "right")))
        bounds.append(max(stop, start + 1))
        if len(bounds) > limits.MAX_SHARDS + 1:
            raise ValueError(f"that would be over {limits.MAX_SHARDS:,} shards: make them larger")
    return bounds
