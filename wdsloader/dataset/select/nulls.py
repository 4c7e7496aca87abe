"""The samples that can't fill a field, because the columns that it reads are null for them."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from wdsloader.dataset.format.member_records import MemberRecords
from wdsloader.dataset.format.table_files import has_nulls
from wdsloader.dataset.table import Table
from wdsloader.fields.field import Field
from wdsloader.fields.member_matching import find_members
from wdsloader.storage import Storage


class NullFields:
    """Concerns the required fields that read columns, and don't always have a member instead."""

    def __init__(self, table: Table, fields: Mapping[str, Field]) -> None:
        self._table = table
        self._fields = {
            name: field
            for name, field in fields.items()
            if field.columns
            and not (field.optional or field.is_pattern or "key" in field.columns)
            and (field.is_column or not all(find_members(field, one) for one in table.layouts))
        }
        self.columns = sorted({name for field in self._fields.values() for name in field.columns})
        self.needs_members = not all(field.is_column for field in self._fields.values())

    def may_occur(self, storage: Storage) -> np.ndarray:
        """For each shard. No value is read for this."""
        found = np.zeros(len(self._table.shards), bool)
        for field in self._fields.values():
            found |= np.all([self._may_be_null(storage, name) for name in field.columns], axis=0)
        return found

    def _may_be_null(self, storage: Storage, name: str) -> np.ndarray:
        table = self._table
        if table.has_column(name):
            return _shards_with_nulls(storage, table, name)
        joined = [join.table for join in table.joins if join.table.has_column(name)]
        may_be_null = not joined or _shards_with_nulls(storage, joined[-1], name).any()
        return np.full(len(table.shards), may_be_null)

    def find(
        self, count: int, columns: Mapping[str, pa.ChunkedArray], members: MemberRecords | None
    ) -> dict[str, np.ndarray]:
        """By field, which of `count` samples have no value for it."""
        found = {}
        for name, field in self._fields.items():
            is_null = found[name] = np.ones(count, bool)
            for column in columns.keys() & field.columns:
                is_null &= np.asarray(columns[column].is_null())
            if not field.is_column:
                assert members is not None
                lacks = np.array([not find_members(field, one) for one in members.layouts], bool)
                is_null &= lacks[members.layout_ids][members.which]
        return found


def _shards_with_nulls(storage: Storage, table: Table, name: str) -> np.ndarray:
    """Those whose segment has any."""
    segments = [(shard.snapshot, shard.record.segment) for shard in table.shards]
    answers = {
        (snapshot, number): has_nulls(
            storage, snapshot.folder, snapshot.manifest, snapshot.manifest.segments[number], name
        )
        for snapshot, number in dict.fromkeys(segments)
    }
    return np.array([answers[segment] for segment in segments], bool)
