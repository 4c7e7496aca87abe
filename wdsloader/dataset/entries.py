"""Some rows of a shard, ready to be read."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from wdsloader.dataset.format.index import Layout, ShardIndex, TarFacts
from wdsloader.media.members import Member


class Tar(NamedTuple):
    file: str
    facts: TarFacts


class Entry(NamedTuple):
    url: str
    key: str
    layout: Layout
    members: list[Member]  # in the layout's order
    tar: Tar
    elsewhere: Mapping[str, Tar]  # by suffix, for members of joined sets


class Entries(Protocol):
    columns: dict[str, pa.ChunkedArray]
    purged: np.ndarray

    def entry(self, position: int) -> Entry: ...


class ShardEntries:
    """`rows` are those of `index`, or -1 for a sample that was purged."""

    def __init__(
        self,
        file: str,
        url: str,
        index: ShardIndex,
        rows: np.ndarray,
        columns: dict[str, pa.ChunkedArray],
    ) -> None:
        self._url, self._index, self._rows, self._tar = url, index, rows, Tar(file, index.tar)
        self.columns, self.purged = columns, rows < 0
        index.drop_stored_form()

    def entry(self, position: int) -> Entry:
        index, row = self._index, self._rows.item(position)
        layout = index.layouts[index.layout_ids.item(row)]
        return Entry(self._url, index.key(row), layout, index.members(row), self._tar, {})
