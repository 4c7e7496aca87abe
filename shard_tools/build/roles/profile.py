"""Sums up a stream's rows as its columns: what each is called, and what its cells look like."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shard_tools.build import cells
from shard_tools.build.roles import presets
from shard_tools.build.roles.names import (
    PICTURES,
    Meaning,
    file_kind,
    meaning,
    words,
)
from shard_tools.build.selectors import columns_in, is_blank, select, unpack
from shard_tools.build.signatures import unsigned
from shard_tools.tables.column_kinds import is_scalar, kind_of
from shard_tools.tables.formats import plain_name
from wdsloader.media.formats import looks_like_picture

_EXAMPLES = 16
_SHOWN_CHARACTERS = 60
_TIME = re.compile(r"(0 days )?[\d:.,]+")


@dataclass
class InputColumn:
    """A column of a table, or the files of a folder that fit one pattern.

    `looks` is a kind of file, as in `names.FILE_KINDS`, or one of: path and url (with no known
    extension), bytes, prose, word, number, nested and blank. `form` ranks the ways to give a file.
    """

    name: str
    selector: str
    looks: str = "blank"
    form: int = 1  # 0 for a URL, 1 for a path, 2 for the content itself
    examples: list[str] = field(default_factory=list)  # the first cells that are not blank
    fewest: int = 0  # entries in a cell; 0 if the cells are no lists
    most: int = 0
    is_inner: bool = False  # a value inside another column, which is suggested but never assumed
    is_shared: bool = False  # one file for many rows
    filled_in: set[int] = field(default_factory=set)  # the shapes of row that have it

    @property
    def meaning(self) -> Meaning:
        return meaning(self.name)

    @property
    def is_picture(self) -> bool:
        return self.looks in PICTURES

    @property
    def has_files(self) -> bool:
        """Whether it holds pictures, or names some that need no download."""
        is_named_so = self.meaning.picture is not None and self.looks in ("path", "array", "bytes")
        return bool(self.form) and (self.is_picture or is_named_so)

    @property
    def is_constant(self) -> bool:
        return self.is_shared or (len(self.examples) > 2 and len(set(self.examples)) == 1)

    @property
    def is_wordy(self) -> bool:
        if self.looks == "word":
            return not presets.TEXT_WORDS.isdisjoint(words(self.name)[-1:])
        return self.looks in ("prose", "text")

    @property
    def undoes(self) -> bool:
        return not presets.UNDOING_WORDS.isdisjoint(words(self.name))

    @property
    def asks_for_edits(self) -> bool:
        firsts = (text.partition(" ")[0].lower() for text in self.examples)
        verbs = sum(word in presets.EDITING_VERBS for word in firsts)
        is_named_so = not presets.INSTRUCTION_WORDS.isdisjoint(words(self.name))
        return is_named_so or self.meaning.text == "instruction" or 2 * verbs > len(self.examples)

    def may_be(self, role: str) -> bool:
        """Whether the cells don't rule out the role of its name. `source` may hold "flickr"."""
        if role == "prompt":
            is_object = self.looks == "nested" and not self.fewest
            return not is_object and self.looks not in (*PICTURES, "array", "sound", "json", "url")
        if self.looks in ("word", "url"):  # the name of a folder of frames, or a file's address
            own = words(self.name)
            return not presets.MEDIUM_WORDS.isdisjoint(own) or own in (["src"], ["tgt"])
        if self.looks == "nested":
            return self.meaning.picture is None
        return self.looks not in ("prose", "number", "text", "json", "sound")

    def __str__(self) -> str:
        looks = {"prose": "text", "word": "text"}.get(self.looks, self.looks)
        if self.fewest > 1:
            looks = f"lists of {looks}"
        if self.form == 2 or not self.examples or self.looks == "nested":
            return f"{self.selector} ({looks})"
        return f"{self.selector} ({looks}): {unsigned(self.examples[0])[:_SHOWN_CHARACTERS]!r}"


class Profile:
    """Takes rows one by one. It keeps none of their cells, which may be reused buffers."""

    def __init__(self) -> None:
        self._columns: dict[str, InputColumn] = {}
        self._shapes: dict[tuple[str, ...], int] = {}

    def add(self, values: Mapping[str, Any]) -> bool:
        """Returns whether the row is the first to fill just these columns."""
        shape = tuple(name for name, value in values.items() if not is_blank(value))
        is_new = shape not in self._shapes
        if is_new:
            self._shapes[shape] = len(self._shapes)
            for name in values:
                self._columns.setdefault(name, InputColumn(name, name))
        for name in shape:
            column = self._columns[name]
            column.filled_in.add(self._shapes[shape])
            if len(column.examples) < _EXAMPLES:
                self._note(column, values[name])
        return is_new

    def columns(self) -> list[InputColumn]:
        return list(self._columns.values())

    def _note(self, column: InputColumn, value: Any) -> None:
        value = items = cells.as_list(cells.plain(value))
        if isinstance(value, list | tuple):
            column.most = max(len(value), column.most)
            column.fewest = min(len(value), column.fewest or len(value))
            value = next((item for item in value if not is_blank(item)), None)
        looks, form = _looks(value)
        if column.looks in ("blank", "word", "number", "bytes") and looks != "blank":
            column.looks, column.form = looks, form
        column.examples.append(str(value)[:500] if is_scalar(value) else "")
        if looks == "nested" and not column.is_inner and isinstance(unpack(value), Mapping):
            inside = unpack(value)
            kinds = {_looks(inner)[0] for inner in inside.values()}
            are_turns = column.fewest and "prose" in kinds and not kinds.isdisjoint(PICTURES)
            outer = f"{column.selector}[0]" if column.fewest and not are_turns else column.selector
            for name, inner in inside.items():
                selector = f"{outer}.{name}"
                own = InputColumn(str(name), selector, is_inner=True)
                cell = select({"turns": items}, f"turns.{name}") if are_turns else inner
                self._note(self._columns.setdefault(selector, own), cell)


def columns_of(rows: Iterable[Mapping[str, Any]]) -> list[InputColumn]:
    profile = Profile()
    for values in rows:
        profile.add(values)
    return profile.columns()


def _looks(value: Any) -> tuple[str, int]:
    """The cell's `looks` and `form`."""
    if is_blank(value):
        return "blank", 1
    if isinstance(value, Mapping) and "bytes" in value:
        return _looks(value["bytes"] or value.get("path"))
    if isinstance(value, bytes):
        return _looks_of_bytes(value), 2
    if hasattr(value, "getbands") or hasattr(value, "pixels"):
        return "video" if getattr(value, "fps", 0) else "image", 2
    if cells.is_array(value):
        return "array", 2
    if isinstance(value, os.PathLike):
        return file_kind(os.fspath(value)) or "path", 1
    if isinstance(value, str):
        return _looks_of_text(value.strip())
    return "number" if is_scalar(value) else "nested", 1


def _looks_of_bytes(data: bytes) -> str:
    if data.startswith(b"\x93NUMPY"):
        return "array"
    if not looks_like_picture(data[:1024]):
        return "bytes"
    is_video = data[4:8] == b"ftyp" and data[8:12] != b"avif"
    return "video" if is_video or data.startswith(b"\x1a\x45") else "image"


def _looks_of_text(text: str) -> tuple[str, int]:
    if re.fullmatch(r"\w+://\S+", text):
        return file_kind(text) or "url", 0
    if kind := file_kind(text):
        return kind, 1
    if cells.BASE64.match(text):
        return "image", 2
    if isinstance(unpack(text), dict | list):
        return "nested", 1
    if kind_of(text, True) != "text" or _TIME.fullmatch(text):
        return "number", 1
    if " " in text or not text.isascii():
        return "prose", 1
    return "path" if "/" in text or "\\" in text else "word", 1


def resolve_among(columns: Sequence[InputColumn], selector: str) -> tuple[str, list[Any]] | None:
    """A column's name may be spelt in any case, and a selector may read several columns."""
    by_name = {plain_name(column.name): column for column in columns if not column.is_inner}
    by_name |= {column.selector: column for column in columns if not column.is_inner}
    for name in (selector, plain_name(selector), plain_name(selector).rpartition(".txt")[0]):
        if name in by_name:
            return by_name[name].selector, [by_name[name]]
    read = [by_name.get(name) or by_name.get(plain_name(name)) for name in columns_in(selector)]
    if "|" in selector and "{" not in selector:  # The rows need not have all of them.
        read = [column for column in read if column] or read
    inner = [column for column in columns if column.selector == selector]
    return (selector, [*read, *inner]) if all(read) else None
