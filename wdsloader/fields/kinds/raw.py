"""The kind that hands over a member as it is stored."""

from wdsloader.errors import SampleFault
from wdsloader.fields.field import Slot
from wdsloader.fields.kind import Candidates, Kind
from wdsloader.fields.sample_plan import OpenSample


class Bytes(Kind):
    name = "bytes"
    member_kinds = ()
    settings = ("null",)

    def accepts(self, slot: Slot) -> bool:
        return True

    def can_use(self, slot: Slot) -> bool:
        return True  # The user may have a decoder for what we refuse, such as HEIC.

    def claims(self, found: Candidates) -> bool:
        is_binary = found.has("binary") and not found.has("text", "json")
        return is_binary and found.name != "prompt"

    def decode(self, name: str, sample: OpenSample) -> bytes | None:
        for member in sample.members(name):
            if member.fault and not member.length:  # such as a link, whose bytes are elsewhere
                raise SampleFault(member.fault)
            return bytes(sample.data.of(member))
        return None
