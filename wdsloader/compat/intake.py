"""What the index does for a loader, done for each sample of a stream as it arrives."""

import functools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsloader.dataset.shards import folder_name
from wdsloader.fields.field import Field, FieldsOption, Layout, Slot, parse_fields
from wdsloader.fields.kind import BatchField
from wdsloader.fields.member_matching import Match, leading_fields, match_layout, settle_kind
from wdsloader.fields.pairing import leading_shapes
from wdsloader.fields.planning import batch_fields, check_leads, plan_sample
from wdsloader.fields.recipe import Recipe
from wdsloader.fields.sample_plan import OpenSample, Reading, SamplePlan
from wdsloader.geometry.draws import Draws, mix
from wdsloader.geometry.geometry import Size
from wdsloader.media.members import Member, describe_member, extension_of, kind_by_extension
from wdsloader.storage import redact

_HEAD_BYTES = 4096
_EXTENT = np.dtype([("height", "i4"), ("width", "i4"), ("frames", "i4"), ("seconds", "f8")])


@dataclass(frozen=True)
class Arrival:
    """A planned sample and its bytes. A member's `offset` is its key in `contents`."""

    plan: SamplePlan
    stored: Sequence[Any]
    contents: dict[int, bytes]

    def of(self, member: Member, start: int = 0, stop: int | None = None) -> memoryview:
        return memoryview(self.contents[member.offset])[start:stop]

    @property
    def size(self) -> int:
        return sum(map(len, self.contents.values()))

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.plan.frames, *self.plan.geometry.size

    def opened(self, template: Size | None, filler: bool) -> OpenSample:
        plan = plan_sample(self.plan, self.stored, template=template) if template else self.plan
        return OpenSample(plan._replace(filler=filler), self)


def stream_fields(fields: FieldsOption | None) -> dict[str, Field]:
    parsed = parse_fields(fields)
    for name, field in parsed.items():
        if field.columns:
            raise ValueError(f"the field {name} reads an index column, and a stream has no index")
        if (field.optional or field.is_pattern) and not (field.kind or field.resize):
            raise ValueError(
                f"the field {name} may be absent from a stream's first samples, so give it a kind: "
                f"wl.Field({field.member!r}, kind=...), such as picture, mask, reference or text"
            )
    return parsed


class Intake:
    """Plans one pass's samples. The first that has every field settles the fields' kinds."""

    def __init__(self, fields: Mapping[str, Field], recipe: Recipe, key: int) -> None:
        self.fields: Mapping[str, BatchField] = {}
        self._fields, self._recipe, self._key, self._count = fields, recipe, key, 0
        self._layouts: dict[frozenset[str], Layout] = {}  # one for each set of fields that move
        self._match = functools.lru_cache(1024)(self._match_anew)

    def take(self, sample: Any) -> Arrival:
        """A sample that can't be used comes back with `plan.skip` set."""
        if not isinstance(sample, Mapping):
            raise TypeError(
                f"this stage takes webdataset's dicts of bytes, not a {type(sample).__name__}: "
                "put it before to_tuple() and batched()"
            )
        key, url = str(sample.get("__key__", self._count)), str(sample.get("__url__", "stream"))
        draws = Draws(mix(self._key, self._count, zlib.crc32(key.encode(errors="replace"))))
        self._count += 1
        members, contents = _describe(sample)
        layout = tuple(Slot(m.suffix, m.kind, m.fault is None) for m in members)
        fields, (places, faulty_field, cause) = self._match(layout)
        reading = Reading(folder_name(url), fields, leading_fields(fields), self._recipe)
        found = {name: [members[place] for place in at] for name, at in places.items()}
        plan = SamplePlan(reading, redact(url), key, found, {}, draws)
        if faulty_field:
            skip = plan.fault(faulty_field, cause or found[faulty_field][0].fault)
            return Arrival(plan._replace(skip=skip), (), {})
        first, last = reading.leading[0], reading.leading[-1]
        leading = [fields[first], fields[last]]
        shape = leading_shapes(leading, _extent(found[first]), _extent(found[last]))
        stored = [shape[name].astype(_EXTENT[name]).item() for name in _EXTENT.names or ()]
        used = {m.offset: contents[m.offset] for own in found.values() for m in own}
        return Arrival(plan_sample(plan, stored), stored, used)

    def _match_anew(self, layout: Layout) -> tuple[Mapping[str, Field], Match]:
        fields = {name: settle_kind(name, field, [layout]) for name, field in self._fields.items()}
        match = match_layout(fields, layout)
        if match.faulty_field:
            return fields, match
        check_leads(fields, "the stream")
        places = match.places.items()
        moving = frozenset(n for n, at in places if any(layout[i].kind == "video" for i in at))
        self._fields, self._layouts[moving] = fields, layout
        self.fields = batch_fields([(fields, self._layouts.values())], self._recipe)
        return fields, match


def _describe(sample: Mapping[str, Any]) -> tuple[list[Member], list[bytes]]:
    members, contents = list[Member](), list[bytes]()
    for name, value in sample.items():
        if name.startswith("__"):
            continue
        suffix, data = name.lower(), value.encode() if isinstance(value, str) else value
        if isinstance(data, bytes | bytearray | memoryview):
            data = bytes(data)
            place = (suffix, len(contents), len(data), 0)
            members += describe_member(*place, data[:_HEAD_BYTES], functools.partial(bytes, data))
            contents.append(data)
        else:
            fault = "is already decoded: this stage takes bytes, so drop the decode() before it"
            kind = kind_by_extension(extension_of(suffix))
            members.append(Member(suffix, -1, 0, 0, kind, fault=fault))
    return sorted(members, key=lambda member: member.suffix), contents


def _extent(members: Sequence[Member]) -> np.ndarray:
    extents = [(m.height, m.width, m.frames, m.seconds) for m in members[:1]]
    return np.array(extents or [(0, 0, 0, 0)], _EXTENT)
