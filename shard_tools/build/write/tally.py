"""What the good rows had in them, which settles the index's columns and the notes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import pyarrow as pa

from shard_tools.build.draft import RowDraft
from shard_tools.build.inputs.listing import is_held_out, split_of
from shard_tools.build.mapping import words
from shard_tools.build.presets import SOURCE_WORDS
from shard_tools.build.write.probing import DEFAULT_FPS, Checked
from shard_tools.cli.console import counted
from shard_tools.tables.column_kinds import doubt_about, kind_of, settle_type, thousands_columns
from wdsloader.media.members import PICTURE_KINDS, Member

_SHAPE_COLUMNS = ("height", "width", "frames", "seconds")  # which `where` has for every sample
_SPLIT_COLUMNS = {"split", "Split", "subset", "partition", "set", "data_split", "split_name"}
_WINDOW_COLUMNS = ("start", "start_time", "start_sec", "start_seconds", "span_start")


class Column(NamedTuple):
    """The arguments of `to_array`."""

    type: pa.DataType
    thousands: bool = False


def field_of(member: Member) -> str | None:
    """The name before `_path` and `_hash`, for a picture or an array."""
    if member.kind not in (*PICTURE_KINDS, "array"):
        return None
    stem = member.suffix.removesuffix(".gz").rsplit(".", 1)[0]
    return {"src": "source", "tgt": "target"}.get(stem, stem)


@dataclass
class Tally:
    """`kinds` are those of each column's values, and `spare` is as in a `RowDraft`."""

    kinds: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    spare: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    identity: set[str] = field(default_factory=set)  # the `_path` and `_hash` columns
    contradicted: set[str] = field(default_factory=set)  # by the pictures
    counts: Counter[str] = field(default_factory=Counter)

    def add(
        self,
        draft: RowDraft,
        members: list[Checked],
        columns: Mapping[str, Any],
        identity: Iterable[str],
        from_text: bool,
    ) -> None:
        for name, value in columns.items():
            self.kinds[name].add(kind_of(value, from_text and name != "original_key"))
        for name, looks in draft.spare.items():
            self.spare[name].add(looks)
        described = [member.described[0] for member in members]
        self.identity.update(
            identity, (f"{name}_hash" for name in map(field_of, described) if name)
        )
        for name in _SHAPE_COLUMNS:
            if name in columns and not _agrees(columns[name], name, described):
                self.contradicted.add(name)
        self.counts.update(f"member {name}" for name in draft.members)
        self.counts["empty_prompts"] += draft.members.get("txt") == b""
        for name in _SPLIT_COLUMNS & columns.keys():
            self.counts[f"held out by {name}"] += is_held_out(columns[name])
        if sum(member.kind in PICTURE_KINDS for member in described) == 1:
            is_source = words(draft.key or "") & SOURCE_WORDS
            self.counts["alone_like_a_source" if is_source else "alone"] += 1
        target = getattr(draft.members.get("tgt.*"), "text", "")
        self.counts["in_held_out_folder"] += is_held_out(split_of(target, by_file_name=False))
        self.counts["several_members"] += len(members) > 1
        if not draft.window and not columns.keys().isdisjoint(_WINDOW_COLUMNS):
            self.counts["uncut"] += any(member.kind == "video" for member in described)

    def update(self, other: Self) -> None:
        for own, theirs in ((self.kinds, other.kinds), (self.spare, other.spare)):
            for name, found in theirs.items():
                own[name] |= found
        self.identity |= other.identity
        self.contradicted |= other.contradicted
        self.counts.update(other.counts)

    def to_json(self) -> list[Any]:
        sets = [
            {name: sorted(found) for name, found in d.items()} for d in (self.kinds, self.spare)
        ]
        return [*sets, sorted(self.identity), sorted(self.contradicted), self.counts]

    @classmethod
    def from_json(cls, stored: list[Any]) -> Self:
        kinds, spare = ({name: set(found) for name, found in d.items()} for d in stored[:2])
        return cls(kinds, spare, set(stored[2]), set(stored[3]), Counter(stored[4]))

    def columns(self) -> dict[str, Column]:
        """The input's own columns."""
        thousands = thousands_columns(self.kinds)
        return {
            name: Column(settle_type(kinds, name in thousands), name in thousands)
            for name, kinds in self.kinds.items()
        }

    def notes(self, samples: int) -> Iterator[str]:
        for name, column in self.columns().items():
            if doubt := doubt_about(name, self.kinds[name], column.thousands):
                yield doubt
            if name in self.contradicted:
                yield (
                    f"the column {name!r} differs from the pictures' own. A filter on {name!r} "
                    f"tests the pictures, and one on 'column:{name}' the table's values"
                )
            if 0 < (count := self.counts[f"held out by {name}"]) < samples:
                yield (
                    f"the column {name!r} holds out {counted(count, 'sample')}, and they are in "
                    f"this set; train with where=[({name!r}, '==', 'train')]"
                )
        if count := self.counts["empty_prompts"]:
            yield f"the prompt is empty in {counted(count, 'sample')}"
        if 0 < (count := self.counts["in_held_out_folder"]) < samples:
            yield (
                f"this set has {counted(count, 'sample')} from a folder of a held-out split, such "
                "as val or test; their column 'target_path' tells them apart"
            )
        if count := self.counts["guessed_fps"]:
            yield (
                f"{counted(count, 'folder')} of frames got {DEFAULT_FPS} frames a second; "
                "--fps sets the rate"
            )
        if gaps := {name: n for name, n in self.counts.items() if name.startswith("gaps in ")}:
            yield (
                f"the frames' numbers have gaps in {counted(sum(gaps.values()), 'folder')}, such "
                f"as {min(gaps).removeprefix('gaps in ')}; the frames after a gap move up, and "
                "may be out of step with their partner's"
            )
        if count := self.counts["uncut"]:
            yield (
                f"{counted(count, 'row')} with a start time got the whole video; "
                "--start COLUMN --end COLUMN would cut the window out"
            )


def _agrees(value: Any, name: str, members: list[Member]) -> bool:
    """Whether a table's height, say, is that of the sample's source and target."""
    named = {field_of(member): member for member in members if field_of(member)}
    leading = [named[role] for role in ("source", "target") if role in named] or named.values()
    try:
        return all(abs(float(value) - getattr(member, name)) < 1e-3 for member in leading)
    except (TypeError, ValueError, OverflowError):
        return False
