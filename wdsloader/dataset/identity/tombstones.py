"""What is left of a sample that was taken down: hashes by which it is known if it comes again.

Those of its key and content are in hidden columns all along. A purge adds those of its names.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from wdsloader.dataset.format.columns import CONTENT, KEY_HASH
from wdsloader.dataset.identity.names import form_hash, forms_of_value, is_prose, picture_of
from wdsloader.dataset.table import Table
from wdsloader.storage import Storage

TOMBSTONE = "wds:tombstone"
# Each form's hash, and that of the picture that the value stands for, or 0.
_ENTRY = np.dtype([("form", "<u8"), ("picture", "<u8")])


class Tombstones(NamedTuple):
    """Those of one version of a set. A content's hash is 0 where it is not known."""

    places: np.ndarray
    keys: np.ndarray
    contents: np.ndarray

    @classmethod
    def of(cls, storage: Storage, table: Table) -> "Tombstones":
        places = table.places_taken_down(storage)
        keys = table.hashes(storage, places, KEY_HASH)
        return cls(places, keys, table.hashes(storage, places, CONTENT))

    def have_contents(self, contents: np.ndarray) -> np.ndarray:
        return np.isin(contents, self.contents[self.contents != 0])

    def match(self, keys: np.ndarray, contents: np.ndarray) -> np.ndarray:
        """Which new samples are among them: by content, or by key if either's is not known."""
        by_content = self.have_contents(contents) | np.isin(keys, self.keys[self.contents == 0])
        return np.where(contents == 0, np.isin(keys, self.keys), by_content)


def name_tombstones(columns: Mapping[str, pa.ChunkedArray]) -> pa.Array:
    """For rows with these columns. Prose is no name, and leaves not even a hash."""
    names = [name for name in columns if not is_prose(name)]
    rows = pa.table({name: columns[name] for name in names}).to_pylist()
    entries = (np.array(list(_entries(names, row)), _ENTRY) for row in rows)
    return pa.array([own.tobytes() for own in entries], pa.binary())


def _entries(names: Sequence[str], row: Mapping[str, Any]) -> Iterator[tuple[int, int]]:
    for name in names:
        if row[name] is not None:
            picture = picture_of(name, row)
            yield from (
                (form_hash(name, form), picture) for form in forms_of_value(name, row[name])
            )


def tombstone_entries(storage: Storage, table: Table) -> Iterator[tuple[int, int, int]]:
    """The place, form and picture of each."""
    places = table.places_purged(storage)
    stored = table.stored_column(storage, places, TOMBSTONE).to_pylist()
    for place, tombstone in zip(places.tolist(), stored, strict=True):
        for form, picture in np.frombuffer(tombstone or b"", _ENTRY).tolist():
            yield place, form, picture
