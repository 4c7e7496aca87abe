"""The kind that hands over a member as it is stored."""

from wdsloader.errors import SampleFault
from wdsloader.fields.field import Slot
from wdsloader.fields.kind import ALL_ROWS, Candidates, Kind
from wdsloader.fields.rows import BatchRows


class Bytes(Kind):
    name = "bytes"
    member_kinds = ()
    settings = ("null",)
    rows_together = ALL_ROWS

    def accepts(self, slot: Slot) -> bool:
        return True

    def can_use(self, slot: Slot) -> bool:
        return True  # The user may have a decoder for what we refuse, such as HEIC.

    def claims(self, found: Candidates) -> bool:
        is_binary = found.has("binary") and not found.has("text", "json")
        return is_binary and found.name != "prompt"

    def decode(self, name: str, rows: BatchRows, row: int) -> bytes | None:
        if not rows.slots(name, row):
            return None
        member = rows.table.member(name, row)
        if member.fault and not member.length:  # such as a link, whose bytes are elsewhere
            raise SampleFault(member.fault)
        return bytes(rows.data.of(name, row))
