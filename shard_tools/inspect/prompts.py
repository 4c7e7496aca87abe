"""Reads the prompts that are stored in a set's tars."""

import numpy as np

from shard_tools.inspect.usual_fields import present_fields
from wdsloader import Field
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.snapshot import Tar
from wdsloader.dataset.stored_members import first_member
from wdsloader.dataset.table import Table
from wdsloader.errors import SampleFault
from wdsloader.fields.kinds.text import follow_path
from wdsloader.media.members import Member
from wdsloader.media.text import decode_json, decode_text
from wdsloader.storage import Storage


class StoredPrompts:
    """A sample that has none, or one that is `unreadable`, gives None."""

    def __init__(self, storage: Storage, table: Table, field: Field | None = None) -> None:
        self._storage, self._table = storage, table
        self._field = present_fields({"prompt": field or Field("txt")}, table.layouts).get("prompt")
        self.unreadable = 0

    def at(self, places: np.ndarray) -> np.ndarray:
        prompts = np.full(len(places), None, object)
        if self._field is not None:
            for positions, tar, index, rows in self._table.indexed(self._storage, places):
                prompts[positions] = self.in_tar(tar, index.take(rows))
        return prompts

    def in_tar(self, tar: Tar, index: ShardIndex) -> list[str | None]:
        prompts: list[str | None] = [None] * len(index)
        if self._field is None:
            return prompts
        found = (first_member(index, row, self._field) for row in range(len(index)))
        members = {row: member for row, member in enumerate(found) if member}
        reads = self._storage.fetch(map(tar.range_of, members.values()))
        for (row, member), pending in zip(members.items(), reads, strict=True):
            data = bytes(pending.result())
            try:
                prompts[row] = _decode(data, member, self._field.path)
            except SampleFault:
                self.unreadable += 1
        return prompts


def _decode(data: bytes, member: Member, path: str) -> str:
    if member.kind != "json":
        return decode_text(data, member.suffix)
    value = follow_path(decode_json(data, member.suffix), path)
    if value is None or value == []:
        raise SampleFault(f"has no {path}")
    return str(value[0] if isinstance(value, list) else value)
