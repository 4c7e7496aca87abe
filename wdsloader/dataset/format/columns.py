"""The columns that a set keeps for itself.

Their names start with `wds:`, and no tool shows them. A purge leaves most of them as they are, so
those hold only numbers and hashes.
"""

import numpy as np

from wdsloader.geometry.pairs import DRIFT_COLUMNS

HIDDEN = "wds:"
HIDDEN_TEXT = "wds:text"  # starts the names of those that may hold a user's text

KEY_HASH = "wds:key"  # It outlives the key, so that a purged sample's key is never given again.
CONTENT = "wds:content"  # null where the members have no checksums
REVISION = "wds:revision"  # null until the row's members are replaced
# With a column's name: the hash of its last value in the input, where the index hasn't that value.
LAST_INPUT = "wds:input:"

STATUS = "wds:status"
LIVE = 0
REMOVED = 1  # taken down
PURGED = 2  # taken down, and its key, columns and bytes erased
DROPPED = 3  # no longer in the set's input; it may come back

# Where a row's members lie: a shard's number in the high 32 bits, and a row of its tar's index.
LOCATION = "wds:location"
IN_OWN_TAR = -1  # at the row of the same number
NOWHERE = -2

# The perceptual hashes of the source and then the target, with zeros for one that is absent.
PAIR_HASHES = "wds:audit"
# What `audit` measures from a sample's pictures. They are emptied when those are replaced.
MEASURED_COLUMNS = (
    *DRIFT_COLUMNS, "drift", "edited_share", "tint", "mirrored", "source_group", "overlap",
    PAIR_HASHES,
)  # fmt: skip


def is_hidden(name: str) -> bool:
    return name.startswith(HIDDEN)


def is_erased_by_purge(name: str) -> bool:
    return not is_hidden(name) or name.startswith(HIDDEN_TEXT) or name in MEASURED_COLUMNS


def is_taken_down(status: np.ndarray) -> np.ndarray:
    return (status == REMOVED) | (status == PURGED)
