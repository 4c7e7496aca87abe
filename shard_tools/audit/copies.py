"""The columns that compare samples with each other: `source_group` and `overlap`."""

import numpy as np
import pyarrow as pa

from shard_tools.audit.perceptual_hash import group_copies
from wdsloader.geometry.draws import mix


def are_present(hashes: np.ndarray) -> np.ndarray:
    return np.asarray(hashes["bits"].any(axis=-1))


def source_groups(hashes: np.ndarray) -> pa.Array:
    """From (samples, 2) hashes. A sample without a source goes by its target.

    A group is named after its first sample's picture, so the name stays when the set grows.
    """
    own = np.where(are_present(hashes[:, 0]), hashes[:, 0], hashes[:, 1])
    present = are_present(own)
    own = own[present]
    firsts, numbers = np.unique(group_copies(own), return_inverse=True)
    colours = own["colours"][firsts].astype(np.uint64)
    digests = mix(*own["bits"][firsts].T, *colours.T)
    names = pa.array([f"{digest:016x}" for digest in digests.tolist()], pa.string())
    choices = np.zeros(len(hashes), np.int64)
    choices[present] = numbers
    return names.take(pa.array(choices, mask=~present))


def overlaps(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether a sample's source or target is a copy of any of the other pictures."""
    present, others = are_present(hashes), others[are_present(others)]
    # The others come first, so a group that has one of them is known by it.
    groups = group_copies(np.concatenate([others, hashes[present]]))
    found = np.zeros(hashes.shape, bool)
    found[present] = groups[len(others) :] < len(others)
    return found[:, 0] | found[:, 1]
