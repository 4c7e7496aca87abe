"""Moves picked frames to key frames, where decoding is cheapest."""

from collections.abc import Sequence

import numpy as np

_COST_OF_MOVING = 0.25  # by one frame, in frames decoded
_MOST_PICKS_A_KEY = 1.5  # With more, many would crowd around each key frame.


class Snapper:
    """Chooses among instants. For each clip it takes the frame that is shown at each instant, and
    the clip's key frames. Where clips differ in those, it weighs what all must decode."""

    def __init__(self, shown: Sequence[np.ndarray], key_frames: Sequence[np.ndarray]) -> None:
        self._cost, firsts = np.zeros(len(shown[0])), []
        for frames, keys in zip(shown, key_frames, strict=True):
            keys = np.union1d(keys, [0])
            starts = keys[np.searchsorted(keys, frames, "right") - 1]
            self._cost += frames - starts
            firsts.append(np.flatnonzero(np.diff(starts, prepend=-1)))
        # Each clip's first instant at or after each of its key frames.
        self._keys, self._fewest_keys = np.unique(np.concatenate(firsts)), min(map(len, firsts))

    def run(self, picked: np.ndarray) -> np.ndarray:
        """Consecutive instants, moved together so that they start at a key frame."""
        fitting = self._keys[self._keys + len(picked) <= len(self._cost)]
        return picked - picked[0] + self._best(fitting, picked[0])

    def spread(self, picked: np.ndarray) -> np.ndarray:
        """Instants from all over the clip, each moved to a key frame if one is near."""
        count, available = len(picked), len(self._cost)
        spacing = available / count
        reach = 2 * spacing
        if count > _MOST_PICKS_A_KEY * self._fewest_keys:
            reach = spacing / 2
        lows, highs = np.searchsorted(self._keys, [picked - reach, picked + reach], "right")
        near = (self._keys[low:high] for low, high in zip(lows, highs, strict=True))
        moved = np.sort([self._best(keys, pick) for keys, pick in zip(near, picked, strict=True)])
        # Where several meet at one key frame, the others take the instants that follow it.
        steps = np.arange(count)
        return np.minimum(np.maximum.accumulate(moved - steps), available - count) + steps

    def _best(self, keys: np.ndarray, pick: int) -> int:
        if not len(keys):
            return pick
        costs = self._cost[keys] + _COST_OF_MOVING * abs(keys - pick)
        return int(keys[np.argmin(costs)])
