"""The one mapping from rows to samples: which selector fills which member."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shard_tools.build import cells
from shard_tools.build.cells import File
from shard_tools.build.row_draft import TIE, FileName, RowDraft, Window
from shard_tools.build.selectors import is_blank, select, unpack
from shard_tools.build.signatures import unsigned
from shard_tools.build.splits import BY_PATH, flagged_split, split_by_flags, split_of_folder
from shard_tools.tables.column_kinds import is_scalar
from shard_tools.tables.formats import Row
from wdsloader.dataset.format.index import OWN_COLUMNS
from wdsloader.errors import SampleFault

ROLES = ("source", "target", "prompt", "key", "start", "end", "split")
MEMBER_NAME = re.compile(r"[a-z][a-z0-9_]{0,39}(\.(txt|json)|\*)?")
_REFERENCE = re.compile(r"ref(\d*)")

Cells = dict[str, Any]  # by role or field


def check_field_names(fields: Iterable[str]) -> None:
    for name in fields:
        if not MEMBER_NAME.fullmatch(name):
            raise ValueError(
                "a --field is named in lower-case letters, digits and underscores, such as depth, "
                f"caption.txt or boxes.json, not {name!r}"
            )
        if option := {"src": "--source", "tgt": "--target", "txt": "--prompt"}.get(name):
            raise ValueError(f"the member {name} is chosen with {option}, not with --field")


def edits_in(values: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """The turns of a row that is nothing but a list of edits, as in ImgEdit and MagicBrush."""
    edits = values.get("data")
    if not isinstance(edits, list) or values.keys() - {"data", "key"}:
        return None
    return edits if edits and all(isinstance(edit, dict) for edit in edits) else None


def single_edits(rows: Iterable[Row]) -> Iterator[Mapping[str, Any]]:
    for row in rows:
        if not row.fault:
            yield from edits_in(row.values) or [row.values]


@dataclass(frozen=True)
class RowMapping:
    """`roles` has a selector for some of `ROLES`, and `fields` one for each further member.

    A row's other scalars become columns of the index, and its other members, if it is from a tar,
    keep their names. `turns`, `markup` and `label` are as in a `Preset`. With `conversations`, a
    row of several turns is one sample. `split` is what the name of the rows' file says.
    """

    roles: Mapping[str, str]
    fields: Mapping[str, str] = field(default_factory=dict)
    turns: bool = False
    markup: str | None = None
    label: str | None = None
    conversations: bool = False
    split: str | None = None

    @cached_property
    def selectors(self) -> dict[str, str]:
        return {**self.roles, **self.fields}

    @cached_property
    def consumed(self) -> frozenset[str]:
        """The columns that became members or the key. A window's times stay columns as well."""
        kept = [self.roles.get(role, "") for role in ("start", "end", "split")]
        taken = [s for s in self.selectors.values() if s not in kept or ":" in s]
        return frozenset([*taken, *(part for selector in taken for part in selector.split("|"))])

    def drafts(self, rows: Iterable[Row]) -> Iterator[RowDraft]:
        for row in rows:
            if row.fault:
                yield RowDraft(row.place, fault=f"the row {row.fault}")
                continue
            for place, values, chosen in self._samples(row):
                try:
                    yield self._draft(place, values, chosen)
                except SampleFault as fault:
                    yield RowDraft(place, fault=str(fault))

    def _cells(self, values: Mapping[str, Any]) -> Cells:
        return {name: select(values, selector) for name, selector in self.selectors.items()}

    def _samples(self, row: Row) -> list[tuple[str, Mapping[str, Any], Cells]]:
        """A row is one sample, unless it has turns and each is to be one."""
        if edits := edits_in(row.values):
            turns = [(edit, self._cells(edit)) for edit in edits]
        elif self.turns or self.conversations:
            turns = [(row.values, turn) for turn in _chained(self._cells(row.values))]
        else:
            return [(row.place, row.values, self._cells(row.values))]
        if not self.conversations:
            return [(f"{row.place}, turn {n}", *turn) for n, turn in enumerate(turns, 1)]
        values, first = turns[0]
        whole = {
            "step": [turn.get("target") for _, turn in turns],
            "turn": [turn.get("prompt") for _, turn in turns],
        }
        rest = {name: cell for name, cell in first.items() if name not in ("target", "prompt")}
        return [(row.place, values, rest | whole)]

    def _draft(self, place: str, values: Mapping[str, Any], chosen: Cells) -> RowDraft:
        if self.label:
            _order_by_label(chosen, select(values, self.label))
        files, columns = {}, {}
        for name, value in values.items():
            if name in self.consumed:
                continue
            if isinstance(value, File):
                files[name] = value
            elif is_scalar(value := cells.plain(value)):
                own = f"{name}_" if name in OWN_COLUMNS else name
                columns[own] = unsigned(value) if type(value) is str else value
        if "prompt" in chosen:
            files.pop("txt", None)
        files |= self._files(chosen)
        members = {name: file.content for name, file in files.items()}
        members |= cells.prompt_members(chosen.get("prompt"), members.get("json"), self.markup)
        if not members:
            raise SampleFault("the row is empty")
        if split := self._split(values, chosen, members, columns):
            columns["split"] = split
        key = cells.plain(chosen.get("key"))
        return RowDraft(
            place,
            None if is_blank(key) else unsigned(str(key).strip()),
            members,
            columns,
            paths={name: file.path for name, file in files.items() if file.path},
            window=_window(chosen.get("start"), chosen.get("end")),
        )

    def _files(self, chosen: Cells) -> dict[str, File]:
        files: dict[str, File] = {}
        source, *references = cells.leading_places(chosen.get("source"), "source") or [None]
        if source:
            files["src.*"] = source
        for role, name in (("target", "tgt.*"), ("mask", "mask.*")):
            found = cells.files(chosen[role], role) if role in chosen else ()
            if len(found) > 1:
                raise SampleFault(f"the row has several {role}s: {len(found)}")
            if found:
                files[name] = found[0]
        if "target" in chosen and "tgt.*" not in files:
            raise SampleFault(_no_target(chosen))
        for name, cell in chosen.items():
            if name in ROLES or name == "mask":
                continue
            if reference := _REFERENCE.fullmatch(name):
                # An empty cell leaves its number out, so that no picture moves up into its place.
                references += [None] * (int(reference[1] or 0) - len(references))
                references += cells.places(cell, name)
            else:
                files |= _field(name, cell)
        for number, file in enumerate(references):
            if file:
                files[f"ref{number}.*"] = file
        return files

    @cached_property
    def _split_flags(self) -> list[str]:
        """The parts of the split's selector, if they are named like `is_train` or `is_val`."""
        parts = self.roles.get("split", "").split("|")
        return parts if all(map(flagged_split, parts)) else []

    def _split(
        self, values: Mapping[str, Any], chosen: Cells, members: Cells, columns: Cells
    ) -> Any:
        if self._split_flags:
            if split := split_by_flags(values, self._split_flags):
                return split
        elif self.roles.get("split") != BY_PATH:
            return chosen.get("split")
        return columns.get("split") or split_of_files(members) or self.split or "train"


def split_of_files(members: Mapping[str, Any]) -> str | None:
    """What the folders of the sample's target say, or those of its first file."""
    for name in (members.get("tgt.*"), *members.values()):
        if isinstance(name, FileName):
            return split_of_folder(name.text.replace("\\", "/").rpartition("/")[0])
    return None


def _no_target(chosen: Cells) -> str:
    is_of_folder = isinstance(chosen.get("source") or chosen.get("prompt"), File)
    detail = f": {chosen['key']} has no target file" if is_of_folder else ""
    return f"the row has no target{detail}"


def _field(name: str, cell: Any) -> dict[str, File]:
    """A pair, and a conversation, must be whole."""
    if name in ("chosen", "rejected") and is_blank(cell):
        raise SampleFault(f"the row has no {name} picture")
    if name in ("step", "turn") and isinstance(cell, list) and any(map(is_blank, cell)):
        raise SampleFault(f"the row's conversation lacks a {name}")
    return cells.field_members(name, cell)


def _chained(chosen: Cells) -> list[Cells]:
    """The edits of a row in which each result is edited again; else the row itself."""
    targets, prompts = unpack(chosen.get("target")), unpack(chosen.get("prompt"))
    if not (isinstance(targets, list) and isinstance(prompts, list)):
        return [chosen]
    if not 0 < len(targets) == len(prompts):  # It is then rejected for its several targets.
        return [chosen]
    turns = zip([chosen.get("source"), *targets], targets, prompts, strict=False)
    return [chosen | dict(zip(ROLES, turn, strict=False)) for turn in turns]


def _order_by_label(chosen: Cells, label: Any) -> None:
    try:
        share = float(str(label).replace(",", "."))
    except ValueError:
        raise SampleFault(f"the row's label is not a number: {label!r}") from None
    if share < 0.5:
        chosen["chosen"], chosen["rejected"] = chosen["rejected"], chosen["chosen"]
    elif not share > 0.5:
        raise SampleFault(TIE)


def _window(start: Any, end: Any) -> Window | None:
    if (start is None and end is None) or (is_blank(start) and is_blank(end)):
        return None
    first = 0.0 if is_blank(start) else cells.seconds(start, "start")
    return first, math.inf if is_blank(end) else cells.seconds(end, "end")
