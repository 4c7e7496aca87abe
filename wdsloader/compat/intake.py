"""What the index does for a loader, done for the samples of a stream as they arrive."""

import functools
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wdsloader.dataset.shards import folder_name
from wdsloader.errors import Skip
from wdsloader.fields.arrays.forms import refuse_arrays_left_behind, with_latents_found
from wdsloader.fields.field import Field, FieldsOption, Layout, Slot, parse_fields
from wdsloader.fields.kind import BatchField
from wdsloader.fields.kinds import kind_of
from wdsloader.fields.kinds.array import Array
from wdsloader.fields.member_matching import Match, leading_fields, match_layout, settle_kind
from wdsloader.fields.planning import plan_table
from wdsloader.fields.recipe import Recipe
from wdsloader.fields.settling import batch_fields, check_leads
from wdsloader.fields.table import (
    MEMBER,
    ROW,
    BatchTable,
    Form,
    Reading,
    blank_records,
    form_of,
    interleaved,
)
from wdsloader.geometry.draws import Draws, mix
from wdsloader.geometry.policy import OneOf
from wdsloader.media.members import Member, describe_member, extension_of, kind_by_extension
from wdsloader.plan.inputs import Shape
from wdsloader.storage import redact
from wdsloader.storage.reads import Reads

_HEAD_BYTES = 4096
_KNOWN_EXTENTS = 4096


class Arrival(NamedTuple):
    """A sample that waits for its batch. A member's `offset` is its key in `contents`."""

    reading: Reading
    shard: str
    key: str
    draws: int
    turn: int
    members: Mapping[str, Sequence[Member]]  # by field
    contents: Mapping[int, bytes]
    shape: Shape = (1, 1, 1)

    @property
    def size(self) -> int:
        return sum(map(len, self.contents.values()))


class HeldBytes:
    """The `MemberSource` of a batch of arrivals. Each member is a file, without a tar's header."""

    def __init__(self, arrivals: Sequence[Arrival]) -> None:
        self._contents = [arrival.contents for arrival in arrivals]
        self.size = sum(arrival.size for arrival in arrivals)

    def buffer(self, size: int) -> memoryview:
        return np.empty(size, np.uint8).data

    def fill(self, reads: Reads) -> "HeldBytes":
        for number, (row, key, _) in enumerate(reads.files):
            reads.copy(number, self._contents[int(row)][key])
        self._contents = []
        return self

    def read_cached(self) -> bool:
        return True

    def wait(self, reads: Iterable[int]) -> None:
        return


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
    """Takes in one pass's samples. The first that has every field settles the fields' kinds."""

    def __init__(self, fields: Mapping[str, Field], recipe: Recipe, key: int) -> None:
        self.fields: Mapping[str, BatchField] = {}
        self._fields, self._recipe, self._key = fields, recipe, key
        self._guessed = [name for name, field in fields.items() if not field.kind]
        self._count = 0
        self._layouts: dict[frozenset[str], Layout] = {}  # one for each set of fields that move
        self._matches: dict[Layout, Match] = {}
        self._readings: dict[str, Reading] = {}
        self._sizes: dict[Any, Shape] = {}

    def take(self, sample: Any) -> Arrival | tuple[str, Skip]:
        """Of a sample that can't be used, it gives the data set's name and why."""
        if not isinstance(sample, Mapping):
            raise TypeError(
                f"this stage takes webdataset's dicts of bytes, not a {type(sample).__name__}: "
                "put it before to_tuple() and batched()"
            )
        key = str(sample.get("__key__", self._count))
        url = str(sample.get("__url__", "stream"))
        own = zlib.crc32(key.encode(errors="replace"))
        draws = mix(self._key, self._count, own)
        self._count += 1
        members, contents = _describe(sample)
        places, faulty_field, cause = self._match(members)
        found = {name: [members[place] for place in at] for name, at in places.items()}
        dataset = folder_name(url)
        if faulty_field:
            cause = cause or found[faulty_field][0].fault
            return dataset, Skip(redact(url), key, faulty_field, str(cause))
        if dataset not in self._readings:
            leading = leading_fields(self._fields)
            self._readings[dataset] = Reading(dataset, self._fields, leading, self._recipe)
        used = {m.offset: contents[m.offset] for some in found.values() for m in some}
        reading = self._readings[dataset]
        arrival = Arrival(reading, redact(url), key, draws, draws >> 33, found, used)
        return self._sized(arrival)

    def _match(self, members: Sequence[Member]) -> Match:
        layout = tuple([Slot(m.suffix, m.kind, m.fault is None) for m in members])
        if layout in self._matches:
            return self._matches[layout]
        fields = {name: settle_kind(name, field, [layout]) for name, field in self._fields.items()}
        match = match_layout(fields, layout)
        if match.faulty_field:
            return match
        places = match.places
        if not self._matches:
            arrays = [name for name, field in fields.items() if isinstance(kind_of(field), Array)]
            forms = {name: [_form(members[places[name][0]])] for name in arrays if places[name]}
            self._fields = with_latents_found("the stream", fields, self._guessed, forms)
            check_leads(self._fields, "the stream")
        moving = [n for n, at in places.items() if any(layout[i].kind == "video" for i in at)]
        self._layouts[frozenset(moving)] = layout
        self.fields = batch_fields([(self._fields, self._layouts.values())], self._recipe)
        if len(self._matches) < _KNOWN_EXTENTS:
            self._matches[layout] = match
        return match

    def _sized(self, arrival: Arrival) -> Arrival | tuple[str, Skip]:
        """The shape is worked out once for all samples whose members have the same extents."""
        policy = self._recipe.policy
        choice = 0
        if isinstance(policy, OneOf):
            choice = int(policy.choose(Draws(arrival.draws)))
        extents = [
            (name, member.height, member.width, member.frames, member.seconds, member.shape)
            for name, members in arrival.members.items()
            for member in members
        ]
        known = choice, *extents
        if known not in self._sizes:
            table = _own_table([arrival], [0])
            if table.rows["failed"][0]:
                return arrival.reading.dataset, table.rows["skip"][0]
            if not self._sizes:
                refuse_arrays_left_behind("the stream", table, self._guessed)
            if len(self._sizes) >= _KNOWN_EXTENTS:
                self._sizes.popitem()
            self._sizes[known] = tuple(table.rows["canvas"][0].tolist())
        return arrival._replace(shape=self._sizes[known])


def table_of(arrivals: Sequence[Arrival]) -> BatchTable:
    """Planned, with members that `HeldBytes` of the same arrivals can read."""
    readings = list(dict.fromkeys(arrival.reading for arrival in arrivals))
    parts = []
    for reading in readings:
        rows = [row for row, arrival in enumerate(arrivals) if arrival.reading is reading]
        parts.append((np.array(rows), _own_table([arrivals[row] for row in rows], rows)))
    if len(parts) == 1:
        return parts[0][1]
    return interleaved(parts, readings, readings[0].fields)


def _own_table(arrivals: Sequence[Arrival], numbers: Sequence[int]) -> BatchTable:
    """Of one data set. `numbers` are their rows in the batch."""
    reading, rows = arrivals[0].reading, blank_records(len(arrivals), ROW)
    for column in ("shard", "key", "draws", "turn"):
        rows[column] = np.array([getattr(one, column) for one in arrivals], ROW[column])
    table = BatchTable([reading], rows, {})
    for name in reading.fields:
        slots = max(1, *(len(arrival.members[name]) for arrival in arrivals))
        members = table.members[name] = blank_records((len(arrivals), slots), MEMBER)
        for row, (arrival, number) in enumerate(zip(arrivals, numbers, strict=True)):
            for slot, member in enumerate(arrival.members[name]):
                file = str(number), member.offset, False
                measures = member.height, member.width, member.frames, member.fps, member.seconds
                place = file, 0, member.length, 0, 0, False
                members[row, slot] = True, _form(member), *place, *measures, None
    plan_table(table)
    return table


def _form(member: Member) -> Form:
    return form_of(
        member.suffix, member.kind, member.dtype, member.shape, member.start, member.fault
    )


def _describe(sample: Mapping[str, Any]) -> tuple[list[Member], list[bytes]]:
    members, contents = list[Member](), list[bytes]()
    for name, value in sample.items():
        if name.startswith("__"):
            continue
        suffix = name.lower()
        data = value.encode() if isinstance(value, str) else value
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
