"""The columns that compare samples with each other: `source_group` and `overlap`."""

import numpy as np
import pyarrow as pa

from shard_tools.audit.fingerprints import group_copies
from wdsloader.geometry.draws import mix


def are_present(prints: np.ndarray) -> np.ndarray:
    return np.asarray(prints["bits"].any(axis=-1))


def source_groups(prints: np.ndarray) -> pa.Array:
    """From (samples, 2) fingerprints. A sample without a source goes by its target.

    A group is named after its first sample's picture, so the name stays when the set grows.
    """
    own = np.where(are_present(prints[:, 0]), prints[:, 0], prints[:, 1])
    present = are_present(own)
    own = own[present]
    firsts, numbers = np.unique(group_copies(own), return_inverse=True)
    colours = own["colours"][firsts].astype(np.uint64)
    digests = mix(*own["bits"][firsts].T, *colours.T)
    names = pa.array([f"{digest:016x}" for digest in digests.tolist()], pa.string())
    choices = np.zeros(len(prints), np.int64)
    choices[present] = numbers
    return names.take(pa.array(choices, mask=~present))


def overlaps(prints: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether a sample's source or target is a copy of any of the other pictures."""
    present, others = are_present(prints), others[are_present(others)]
    # The others come first, so a group that has one of them is known by it.
    groups = group_copies(np.concatenate([others, prints[present]]))
    found = np.zeros(prints.shape, bool)
    found[present] = groups[len(others) :] < len(others)
    return found[:, 0] | found[:, 1]
