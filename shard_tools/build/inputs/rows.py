"""Turns the rows of a table, or the user's own dicts, into drafts."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from shard_tools.build.draft import Choices, FileName, RowDraft, Window
from shard_tools.build.inputs import cells
from shard_tools.build.inputs.cells import File, is_blank, plain
from shard_tools.build.inputs.expressions import select, unpack
from shard_tools.build.mapping import (
    MEMBER_NAME,
    Roles,
    assign_roles,
    check_asked,
    check_rivals,
    check_spare,
    stand_ins,
    words,
)
from shard_tools.build.presets import BEFORE_WORDS, INSTRUCTION_WORDS, SOURCE_WORDS
from shard_tools.tables.column_kinds import is_scalar
from shard_tools.tables.formats import Row, plain_name
from wdsloader.dataset.format.index import OWN_COLUMNS
from wdsloader.errors import SampleFault

_CAPTION_FILE = re.compile(r"\S+\.(txt|caption)")
_TEXT_WORDS = INSTRUCTION_WORDS | {"caption", "content", "text", "value"}


def examples_of(rows: Iterable[Row]) -> dict[str, Any]:
    """Each column's first value that is not blank."""
    examples: dict[str, Any] = {}
    for row in _single_edits(rows):
        for name, value in row.values.items():
            if is_blank(examples.get(name)):
                examples[name] = value
    return examples


@dataclass
class RowReader:
    choices: Choices
    roles: Roles  # of the first rows

    def __repr__(self) -> str:
        return repr((self.choices, self.roles.describe()))

    @classmethod
    def for_examples(cls, examples: Mapping[str, Any], choices: Choices, label: str) -> "RowReader":
        """Settle the roles from a table's first values. An unknown name must not lose a field."""
        roles = assign_roles(examples, choices)
        if examples:
            check_asked(roles, choices, examples, label, "column")
            lacking = [
                role
                for role in ("source", "prompt")
                if role not in roles.single and getattr(choices, role) is None
            ]
            spare = _spare(examples, roles)
            for name in list(spare):
                spare |= _disguised(name, examples[name])
            check_spare(lacking, spare, roles.single["target"], examples, label, "column")
            check_rivals(roles, _spare(examples, roles), choices, label, "column")
        return cls(choices, roles)

    def drafts(self, rows: Iterable[Row]) -> Iterator[RowDraft]:
        names, roles = None, self.roles
        for place, values, fault in _single_edits(rows):
            if names != values.keys():
                names, roles = set(values), assign_roles(values, self.choices, self.roles)
            if fault:
                yield RowDraft(place, fault=f"the row {fault}")
                continue
            chosen = {role: _cell(values, name) for role, name in roles.single.items()}
            for turn, cell in _turns(place, chosen, roles):
                try:
                    yield _draft(turn, values, cell, roles)
                except SampleFault as error:
                    yield RowDraft(turn, fault=str(error))


def _single_edits(rows: Iterable[Row]) -> Iterator[Row]:
    """In ImgEdit's multi-turn tables a row is one list of edits. Each is a sample."""
    for row in rows:
        turns = row.values.get("data") if len(row.values) == 1 else None
        if isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns):
            for number, turn in enumerate(turns, 1):
                yield Row(f"{row.place}, turn {number}", turn)
        else:
            yield row


def _cell(values: Mapping[str, Any], name: str) -> Any:
    value = select(values, name)
    others = (values.get(other) for other in stand_ins(name)) if is_blank(value) else ()
    return next((other for other in others if not is_blank(other)), value)


def _turns(place: str, cell: dict[str, Any], roles: Roles) -> list[tuple[str, dict[str, Any]]]:
    """The edits of a row in which each result is edited again; else the row itself."""
    if not (roles.layout and roles.layout.turns):
        return [(place, cell)]
    targets, prompts = unpack(cell.get("target")), unpack(cell.get("prompt"))
    if not (isinstance(targets, list) and isinstance(prompts, list)):
        return [(place, cell)]
    turns = zip([cell.get("source"), *targets], targets, prompts, strict=False)
    return [
        (f"{place}, turn {number}", cell | {"source": source, "target": target, "prompt": prompt})
        for number, (source, target, prompt) in enumerate(turns, 1)
        if len(targets) == len(prompts)
    ] or [(place, cell)]


def _draft(
    place: str, values: Mapping[str, Any], cell: Mapping[str, Any], roles: Roles
) -> RowDraft:
    files: dict[str, File] = {}
    source, *references = cells.leading_places(cell.get("source"), "source") or [None]
    if source:
        files["src.*"] = source
    for role, name in (("target", "tgt.*"), ("mask", "mask.*")):
        found = cells.files(cell.get(role), role)
        if len(found) > 1:
            raise SampleFault(
                f"the row has several {role}s: {len(found)}; give each its own row, or pick one "
                f"with a selector such as {roles.single[role]}[0]"
            )
        if found:
            files[name] = found[0]
    if "tgt.*" not in files:
        raise SampleFault("the row has no target")
    for column in roles.references:
        references += cells.places(values.get(column), column)
    files |= {f"ref{number}.*": file for number, file in enumerate(references) if file}
    for name, column in roles.fields.items():
        files |= cells.field_members(name, select(values, column))
    columns = {}
    for name in roles.spare():
        if is_scalar(value := plain(values[name])):
            columns[f"{name}_" if name in OWN_COLUMNS else name] = value
        elif _is_own_member(name, value, roles):
            files |= cells.field_members(plain_name(name), value)
    members = {name: file.content for name, file in files.items()}
    markup = roles.layout.markup if roles.layout else None
    if isinstance(prompt := cell.get("prompt"), str) and _CAPTION_FILE.fullmatch(prompt):
        members["txt"] = FileName(prompt)
    else:
        members |= cells.prompt_members(prompt, members.get("json"), markup)
    key = plain(cell.get("key"))
    return RowDraft(
        place,
        None if is_blank(key) else str(key).strip(),
        members,
        columns,
        paths={name: file.path for name, file in files.items() if file.path},
        window=window_of(cell.get("start"), cell.get("end")),
        spare=_spare(values, roles),
    )


def window_of(start: Any, end: Any) -> Window | None:
    if is_blank(start) and is_blank(end):
        return None
    first = 0.0 if is_blank(start) else cells.seconds(start, "start")
    return first, math.inf if is_blank(end) else cells.seconds(end, "end")


def _is_own_member(name: str, value: Any, roles: Roles) -> bool:
    """An array is stored under its own name, unless that sounds like the missing source's."""
    is_source = "source" not in roles.single and words(name) <= BEFORE_WORDS
    is_free = plain_name(name) not in ("src", "tgt", "txt", "mask") and name not in roles.selected
    fits = is_free and not is_source and MEMBER_NAME.fullmatch(plain_name(name))
    return bool(fits) and cells.is_array(value)


def _disguised(name: str, value: Any) -> dict[str, str]:
    """A source that is a folder of frames, or selectors for a source or a prompt in the cell."""
    if isinstance(value, str) and words(name) & SOURCE_WORDS:
        return {name: "file"} if re.fullmatch(r"[^\s:]*/[^\s:]*", value) else {}
    if isinstance(value, list):
        name, value = f"{name}[0]", value[0]
    telling = {"file": SOURCE_WORDS, "prose": _TEXT_WORDS}
    return {
        f"{name}.{key}": looks
        for key, inner in (value.items() if isinstance(value, Mapping) else ())
        if (looks := cells.looks_like(inner)) in telling and words(str(key)) & telling[looks]
    }


def _spare(values: Mapping[str, Any], roles: Roles) -> dict[str, str]:
    return {
        name: looks
        for name in roles.spare()
        if name not in (*roles.selected, *roles.single.values())  # a window's times are no prose
        and (looks := cells.looks_like(value := plain(values[name])))
        and not (looks == "file" and _is_own_member(name, value, roles))
    }
