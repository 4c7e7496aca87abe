"""The first axis of an array, by which its tokens are counted.

Format 1 did not record it. Format 2 did, but took an encoder's batch axis for it.
"""

import numpy as np
import pyarrow as pa


def first_axes_as_recorded(
    format: int, shapes: pa.ChunkedArray, with_batch_axis: np.ndarray, without: np.ndarray
) -> np.ndarray:
    """Those of an index's members as its set's shapes file has them, and -1 where not known."""
    lengths = with_batch_axis if format <= 2 else without
    if shapes.null_count:  # also in an index of format 1 that `annotate` has written again
        lengths[np.asarray(shapes.is_null())] = -1
    return lengths


def without_batch_axis(extents: np.ndarray) -> np.ndarray:
    """The `first_axis` of each `EXTENT`, also of a (1, tokens, features) that format 2 recorded."""
    has_batch_axis = (extents["first_axis"] == 1) & (extents["frames"] == 1)
    return np.where(has_batch_axis, extents["height"], extents["first_axis"])
