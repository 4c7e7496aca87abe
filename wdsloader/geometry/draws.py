"""Counter-based random numbers: a value depends on its keys alone, never on what came before.

Saved positions replay these values, so the arithmetic here is part of the state's format.
"""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

_MASK = 2**64 - 1


def mix(*keys: Any) -> Any:
    """Hash integers, or uint64 arrays element by element, to 64 bits with SplitMix64's rounds."""
    value: Any = 0
    for key in keys:
        key = key if isinstance(key, np.ndarray) else int(key) & _MASK
        value = ((value ^ key) + 0x9E3779B97F4A7C15) & _MASK
        value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _MASK
        value = value ^ (value >> 31)
    return value


def turns(seed: int, pass_number: Any, shard: Any, row: Any) -> np.ndarray:
    """A count for each sample that starts at random and rises by one with each pass.

    Whatever a sample has N of, such as variants or captions, it takes number `turns % N`. So it
    goes through all of them before one repeats, and those that belong together stay together.
    """
    place = [np.atleast_1d(part).astype(np.uint64) for part in (shard, row)]
    first = mix(seed, *place) >> 33
    return first.astype(np.int64) + np.asarray(pass_number, np.int64)


@dataclass(frozen=True, slots=True)
class Draws:
    """The random choices of one sample, each under its own name.

    `key` may be a uint64 array, to make one choice for many samples at once.
    """

    key: Any

    def bits(self, name: str) -> Any:
        return mix(self.key, zlib.crc32(name.encode()))

    def uniform(self, name: str) -> Any:
        """A float in [0, 1)."""
        return (self.bits(name) >> 11) * 2.0**-53

    def below(self, name: str, limit: int) -> int:
        """An integer in [0, limit)."""
        return int(self.uniform(name) * limit)

    def child(self, name: str) -> "Draws":
        """Choices that are independent of these."""
        return Draws(self.bits(name))
