"""Keeps the tools from changing a column that a computed set only has as a copy."""

import numpy as np
import pyarrow as pa

from wdsloader.dataset.computed.freshness import loose_tars
from wdsloader.dataset.computed.provenance import Provenance
from wdsloader.dataset.format.column_types import values_differ
from wdsloader.dataset.shards import Shards
from wdsloader.dataset.versions.draft import Draft
from wdsloader.errors import DataError
from wdsloader.storage import Storage, redact


def check_not_a_copy(
    storage: Storage, draft: Draft, places: np.ndarray, name: str, values: pa.Array
) -> None:
    """Refuse other `values` for such a column, since the next `precompute` would undo them.

    Results whose origin is not to be had have the only copy, which may be changed.
    """
    results = draft.base
    folder = results.snapshots[0].folder
    provenance = Provenance.of(results.manifest, redact(folder))
    if provenance is None or name not in provenance.columns:
        return
    stored = results.stored_column(storage, places, name)
    origin = provenance.origin(folder)
    if not (values_differ(stored, pa.chunked_array([values])).any() and _exists(storage, origin)):
        return
    raise DataError(
        f"{redact(folder)}: its column {name!r} is a copy, which the next `precompute` would put "
        "back. Change it in the set that this one was computed from, and run `precompute` again."
    )


def _exists(storage: Storage, origin: Shards | None) -> bool:
    if origin is None:
        return False
    try:
        return any(map(storage.stat, loose_tars(storage, origin)))
    except DataError:
        return False
