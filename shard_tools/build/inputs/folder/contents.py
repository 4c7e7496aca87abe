"""What a folder holds: its files by pattern, as columns, and the roles that they get."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from shard_tools.build.choices import Choices
from shard_tools.build.files.frames import find_clips
from shard_tools.build.files.tree import Tree
from shard_tools.build.inputs.folder.lookup import (
    file_of,
    listed_name,
    pattern_regex,
    patterns_in,
)
from shard_tools.build.inputs.folder.patterns import Pattern, find_patterns
from shard_tools.build.inputs.folder.side_tables import SideTables
from shard_tools.build.roles.chooser import choose_roles
from shard_tools.build.roles.names import (
    FILE_KINDS,
    FRAMES,
    PICTURES,
    file_kind,
    meaning,
    sides,
    without_extension,
)
from shard_tools.build.roles.profile import InputColumn, columns_of
from shard_tools.build.row_draft import FileName
from shard_tools.build.selectors import unpack
from shard_tools.tables.formats import plain_name
from wdsloader.storage import redact

SINGLES = {"source": "", "target": "{stem}.*"}  # the options by which every picture is a target


class FolderContents:
    """Its columns are the `patterns` of its files, and what its JSON files and tables hold."""

    def __init__(self, tree: Tree, choices: Choices) -> None:
        self.tree, self.choices, self.label = tree, choices, redact(tree.root)
        self.takes_all = {"source": choices.source, "target": choices.target} == SINGLES
        self.files = _listed(tree, bool(choices.fps))
        asked = (choices.source, choices.target, choices.prompt, *choices.fields.values())
        named = {name.strip("/") for name in asked if name}
        kinds = {n: kind for n in self.files if (kind := tree.kinds.get(n) or file_kind(n))}
        self.patterns = find_patterns(kinds, named, as_singles=self.takes_all)
        self._pictures = [pattern for pattern in self.patterns if pattern.kind in PICTURES]
        self.samples = max((len(pattern.stems) for pattern in self._pictures), default=0)  # about
        self.tables = SideTables(tree, self.patterns, choices)
        self.columns = self._find_columns()
        others = [column for column in self.columns if not _is_caption(column)]
        self.chosen = choose_roles(others, choices, self._resolve, self._caption_for)

    def homes(self) -> set[str]:
        """The folders that have pictures."""
        return {path.rpartition("/")[0] for pattern in self._pictures for path in pattern.paths}

    def matching(self, selector: str) -> Iterator[str]:
        return filter(pattern_regex(patterns_in(selector)[0]).fullmatch, self.files)

    def _find_columns(self) -> list[InputColumn]:
        pictures = self._pictures
        leading = pictures or [p for p in self.patterns if p.kind == "array"]
        stems = Counter(stem for pattern in pictures for stem in pattern.stems)
        has_source = any(meaning(pattern.name).picture == "source" for pattern in pictures)
        columns: dict[tuple[str, str], InputColumn] = {}
        for pattern in (p for p in self.patterns if p.paths[0] not in self.tables.by_name):
            shared = sum(stems[stem] > (pattern.kind in PICTURES) for stem in pattern.stems)
            is_apart = bool(stems) and not shared and pattern.stems != {""}
            is_minor = has_source or 4 * len(pattern.stems) < self.samples
            is_told = meaning(pattern.name).picture or sides(pattern.name)
            if is_apart and pattern.kind in PICTURES and is_minor and not is_told:
                continue  # a teaser, or some samples
            if pattern.kind == "json":
                columns |= {(c.selector, ""): c for c in self._inside(pattern) if not is_apart}
            elif pattern.kind in PICTURES or not is_apart or pattern.subfolder:
                column = InputColumn(pattern.name, pattern.text, pattern.kind)
                column.examples, column.is_shared = pattern.paths[:1], "{stem}" not in pattern.text
                if [pattern] == leading and meaning(pattern.name).picture is None:
                    column.name = "image"
                if not (pictures and column.looks == "array" and not column.meaning.picture):
                    _add_column(columns, column, pattern)
        of_tables = (column for table in self.tables.by_name.values() for column in table.columns)
        return [*columns.values(), *of_tables]

    def _caption_for(self, target: str) -> list[InputColumn]:
        """Of the captions beside pictures, the target's counts; and `.txt` before `.caption`."""
        captions = list(filter(_is_caption, self.columns))
        counts = Counter({pattern.text: len(pattern.paths) for pattern in self.patterns})
        own = target.rpartition(".")[0] + ".txt"  # An option's pattern may be none of ours.
        is_new = self.choices.target and own not in counts
        if is_new and any(self.matching(own)):
            captions.append(InputColumn("caption", own, "text"))

        def merit(column: InputColumn) -> tuple[bool, bool, int, bool]:
            start, _, extension = column.selector.rpartition(".")
            is_of_source = "source" in sides(start)
            is_of_target = start == target.rpartition(".")[0]
            return is_of_target, not is_of_source, counts[column.selector], extension == "txt"

        return [max(captions, key=merit)] if captions else []

    def _inside(self, pattern: Pattern) -> list[InputColumn]:
        """The texts in JSON files."""
        names = [self.files[path][0].text for path in pattern.paths[:16]]
        values = (unpack(data.decode("utf-8-sig", "replace")) for data in self.tree.read(names))
        found = columns_of(value for value in values if isinstance(value, dict))
        texts = (column for column in found if column.looks in ("prose", "word"))
        return [replace(c, selector=f"{pattern.text}:{c.selector}", filled_in=set()) for c in texts]

    def _resolve(self, role: str, selector: str) -> tuple[str, list[InputColumn]] | None:
        """An option names a column, a subfolder, a pattern, a table, or a value in JSON."""
        if role in ("start", "end", "key", "split") or "|" in selector:
            exact = [column for column in self.columns if column.selector == selector]
            return (selector, exact) if exact or ("{" in selector and "|" in selector) else None
        if inner := re.fullmatch(r"json[:.[](.+)", selector):
            sidecars = [pattern for pattern in self.patterns if pattern.kind == "json"]
            most = max(sidecars, key=lambda pattern: len(pattern.paths), default=None)
            return self._resolve(role, f"{most.text}:{inner[1]}") if most else None
        file = file_of(selector)
        if table := self.tables.by_name.get(file):
            return table.resolve(selector)
        wanted = ("text",) if role == "prompt" else (*PICTURES, "array")
        named = [p.text for p in self.patterns if _is_called(p, selector.strip("/"))]
        columns = [c for c in self.columns if c.selector.partition("|")[0] in named]
        columns = [column for column in columns if column.looks in wanted] or columns
        if len(columns) > 1:  # A subfolder's masks, say, are no part of it.
            columns = [c for c in columns if plain_name(c.name) == plain_name(selector)] or columns
        if columns and (len(columns) == 1 or role == "prompt"):
            return columns[0].selector, columns[:1]
        return self._resolve_pattern(role, file, selector)

    def _resolve_pattern(
        self, role: str, file: str, selector: str
    ) -> tuple[str, list[InputColumn]] | None:
        kinds: Collection[str | None] = {*FILE_KINDS.values(), None}
        if file == selector and role in ("source", "target", "prompt"):
            kinds = ("text", None) if role == "prompt" else (*PICTURES, "array")
        for pattern in _spellings(file, "txt" if role == "prompt" else "*"):
            regex = pattern_regex(pattern)
            if any(file_kind(path) in kinds for path in filter(regex.fullmatch, self.files)):
                read = [c for c in self.columns if c.examples and regex.fullmatch(c.examples[0])]
                return pattern + selector[len(file) :], read
        return None


def _listed(tree: Tree, has_rate: bool) -> dict[str, list[FileName]]:
    """By their `listed_name`. A folder of frames is one file, and its caption lies beside it."""
    clips = find_clips(tree.kinds, has_rate)
    files = defaultdict(list)
    for folder, frames in clips.items():
        clip = FileName(folder or ".", frames=tuple(map(FileName, frames)))
        files[listed_name(f"{folder or 'clip'}.{FRAMES}")].append(clip)
    for name, kind in tree.kinds.items():
        folder, _, base = name.rpartition("/")
        if folder in clips and kind == "text" and meaning(without_extension(base)).text:
            files[listed_name(f"{folder or 'clip'}.txt")].append(FileName(name))
        elif folder not in clips or kind != "image":
            files[listed_name(name)].append(FileName(name))
    return dict(files)


def _add_column(columns: dict[Any, InputColumn], column: InputColumn, pattern: Pattern) -> None:
    """`control/a.png` and `control/b_0.png` are one column."""
    key = column.name, pattern.subfolder if column.is_picture else pattern.text
    if key in columns and "{n}" in column.selector + columns[key].selector:
        columns[key].selector += f"|{column.selector}"
    else:
        columns[(column.selector, "") if key in columns else key] = column


def _is_caption(column: InputColumn) -> bool:
    return (column.name, column.looks) == ("caption", "text")


def _is_called(pattern: Pattern, name: str) -> bool:
    return plain_name(name) in (plain_name(pattern.subfolder), plain_name(pattern.name))


def _spellings(text: str, extension: str) -> list[str]:
    """A subfolder stands for the files in it, and a pattern needs no extension."""
    text = listed_name(text.strip("/").removeprefix("./"))
    if "{" in text or "*" in text:
        return [text, f"{text}.{extension}"]
    return [f"{text}/{{stem}}.{extension}", text, f"{text}.{extension}", f"{{folder}}/{text}"]
