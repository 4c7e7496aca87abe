"""A folder as a stream of rows: one for each stem, with the file that each pattern finds for it."""

import itertools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from shard_tools.build.advice.unclear import Fix, Unclear
from shard_tools.build.cells import File
from shard_tools.build.files.frames import find_clips, is_series, numbered_folders
from shard_tools.build.inputs.folder.lookup import (
    Lookup,
    PatternMatch,
    listed_name,
    match_patterns,
    pattern_regex,
    slots_in,
)
from shard_tools.build.inputs.folder.patterns import Pattern, find_patterns
from shard_tools.build.inputs.folder.side_tables import SideTables
from shard_tools.build.inputs.stream import Stream, Tree
from shard_tools.build.mapping import RowMapping
from shard_tools.build.roles.chooser import RoleChooser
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
from shard_tools.build.row_draft import Choices, FileName
from shard_tools.build.selectors import natural_order, select, unpack
from shard_tools.build.splits import BY_PATH
from shard_tools.tables.formats import Row, plain_name
from wdsloader.storage import redact

_READ_TOGETHER = 256
_ANY_PICTURE = "{stem}.*"
_LAST_NUMBER = re.compile(r"\d+(?=\.[^./]+$)")
_INNER = re.compile(r"(.*?\.\w+):(.+)")  # `{stem}.json:prompt`


class Folder:
    """Its columns are the `patterns` of its files, and what its JSON files and tables hold."""

    def __init__(self, tree: Tree, choices: Choices) -> None:
        self._tree, self._choices, self._label = tree, choices, redact(tree.root)
        self._files = _listed(tree, bool(choices.fps))
        asked = (choices.source, choices.target, choices.prompt, *choices.fields.values())
        named = {name.strip("/") for name in asked if name}
        kinds = {n: kind for n in self._files if (kind := tree.kinds.get(n) or file_kind(n))}
        self._patterns = find_patterns(kinds, named, as_singles=self._takes_all)
        self._sides = SideTables(tree, self._patterns, choices)
        self._side_tables = self._sides.by_name
        self._taken: list[FileName] = []
        self._columns = self._find_columns()
        others = [column for column in self._columns if not _is_caption(column)]
        self.chooser = RoleChooser(others, choices, self._resolve, self._caption_for)

    def stream(self) -> Stream:
        """Raises `Unclear` if the roles are in doubt."""
        self._check_not_frames(self.chooser.selectors)
        mapping = self._mapping()
        if not any(name in mapping.selectors for name in ("target", "chosen")):
            self._check_no_target(mapping)
        rows = list(self._rows(mapping))
        self._tree.used.update(one.text for file in self._taken for one in file.frames or [file])
        self._check_paired(mapping, rows)
        self._check_shared_prompt(mapping, rows)
        # The rows hold each selector's value, and their stems.
        mapping = replace(mapping, roles={"key": "{stem}"} | dict(mapping.roles))
        return Stream(self._label, mapping, lambda: rows, self._tree.root, from_text=True)

    def _mapping(self) -> RowMapping:
        try:
            return self.chooser.mapping(self._label)
        except Unclear as doubt:
            if (
                self._choices.source
                or self._choices.target
                or not self.chooser.roles() & {"source"}
            ):
                raise
            # With these two options, the other columns' files are targets too.
            singles = {"source": "", "target": _ANY_PICTURE}
            fixes = [fix for fix in doubt.fixes if not singles.items() <= fix.options.items()]
            fixes[:0] = self._as_numbered_targets(fixes[0]) if fixes else []
            fixes.append(Fix("If every picture is a sample of its own", singles))
            raise Unclear(doubt.problem, fixes, doubt.found) from None

    def _as_numbered_targets(self, reading: Fix) -> list[Fix]:
        """`a_edit1` and `a_edit2` may each be a result of one source, each with its prompt."""
        target, prompt = (reading.options.get(role) or "" for role in ("target", "prompt"))
        numbered = _LAST_NUMBER.sub("{n}", target)
        alike = {
            c.selector for c in self._columns if _LAST_NUMBER.sub("{n}", c.selector) == numbered
        }
        if len(alike) < 2 or reading.options.get("source") in alike:
            return []
        fields = {n: own for n, own in reading.options["fields"].items() if own not in alike}
        changes = {"target": numbered, "prompt": _LAST_NUMBER.sub("{n}", prompt) or None}
        return [Fix("If each number is a sample", {**reading.options, **changes, "fields": fields})]

    @property
    def homes(self) -> set[str]:
        """The folders that have pictures."""
        pictures = (pattern for pattern in self._patterns if pattern.kind in PICTURES)
        return {path.rpartition("/")[0] for pattern in pictures for path in pattern.paths}

    def count(self) -> int:
        """About how many samples it has."""
        return max((len(p.stems) for p in self._patterns if p.kind in PICTURES), default=0)

    @property
    def _takes_all(self) -> bool:
        return (self._choices.source, self._choices.target) == ("", _ANY_PICTURE)

    def _find_columns(self) -> list[InputColumn]:
        pictures = [p for p in self._patterns if p.kind in PICTURES]
        leading = pictures or [p for p in self._patterns if p.kind == "array"]
        stems = Counter(stem for pattern in pictures for stem in pattern.stems)
        has_source = any(meaning(pattern.name).picture == "source" for pattern in pictures)
        columns: dict[tuple[str, str], InputColumn] = {}
        for pattern in (p for p in self._patterns if p.paths[0] not in self._side_tables):
            shared = sum(stems[stem] > (pattern.kind in PICTURES) for stem in pattern.stems)
            is_apart = bool(stems) and not shared and pattern.stems != {""}
            is_minor = has_source or 4 * len(pattern.stems) < self.count()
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
        of_tables = (column for table in self._side_tables.values() for column in table.columns)
        return [*columns.values(), *of_tables]

    def _caption_for(self, target: str) -> list[InputColumn]:
        """Of the captions beside pictures, the target's counts; and `.txt` before `.caption`."""
        captions = list(filter(_is_caption, self._columns))
        counts = Counter({pattern.text: len(pattern.paths) for pattern in self._patterns})
        own = target.rpartition(".")[0] + ".txt"  # An option's pattern may be none of ours.
        is_new = self._choices.target and own not in counts
        if is_new and any(map(pattern_regex(own).fullmatch, self._files)):
            captions.append(InputColumn("caption", own, "text"))

        def merit(column: InputColumn) -> tuple[bool, bool, int, bool]:
            start, _, extension = column.selector.rpartition(".")
            is_of_source = "source" in sides(start)
            is_of_target = start == target.rpartition(".")[0]
            return is_of_target, not is_of_source, counts[column.selector], extension == "txt"

        return [max(captions, key=merit)] if captions else []

    def _inside(self, pattern: Pattern) -> list[InputColumn]:
        """The texts in JSON files."""
        names = [self._files[path][0].text for path in pattern.paths[:16]]
        values = (unpack(data.decode("utf-8-sig", "replace")) for data in self._tree.read(names))
        found = columns_of(value for value in values if isinstance(value, dict))
        texts = (column for column in found if column.looks in ("prose", "word"))
        return [replace(c, selector=f"{pattern.text}:{c.selector}", filled_in=set()) for c in texts]

    def _resolve(self, role: str, selector: str) -> tuple[str, list[InputColumn]] | None:
        """An option names a column, a subfolder, a pattern, a table, or a value in JSON."""
        if role in ("start", "end", "key", "split") or "|" in selector:
            exact = [column for column in self._columns if column.selector == selector]
            return (selector, exact) if exact or ("{" in selector and "|" in selector) else None
        if inner := re.fullmatch(r"json[:.[](.+)", selector):
            sidecars = [pattern for pattern in self._patterns if pattern.kind == "json"]
            most = max(sidecars, key=lambda pattern: len(pattern.paths), default=None)
            return self._resolve(role, f"{most.text}:{inner[1]}") if most else None
        file = (_INNER.fullmatch(selector) or [selector, selector])[1]
        if table := self._side_tables.get(file):
            return table.resolve(selector)
        wanted = ("text",) if role == "prompt" else (*PICTURES, "array")
        named = [p.text for p in self._patterns if _is_called(p, selector.strip("/"))]
        columns = [c for c in self._columns if c.selector.partition("|")[0] in named]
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
            if any(file_kind(path) in kinds for path in filter(regex.fullmatch, self._files)):
                read = [c for c in self._columns if c.examples and regex.fullmatch(c.examples[0])]
                return pattern + selector[len(file) :], read
        return None

    def _rows(self, mapping: RowMapping) -> Iterator[Row]:
        selectors = [s for s in mapping.selectors.values() if s != BY_PATH]
        of_files = {s: _patterns_in(s) for s in selectors if _file_of(s) not in self._side_tables}
        patterns = {pattern for own in of_files.values() for pattern in own}
        if not self._takes_all:  # The files of a column with no role join no other.
            others = (pattern.text for pattern in self._patterns)
            patterns |= {text for text in others if _LAST_NUMBER.sub("{n}", text) not in patterns}
        matches = match_patterns(patterns, self._files)
        leaders = (mapping.selectors.get(role) for role in ("target", "chosen", "source"))
        lead = next((s for s in (*leaders, *of_files) if s in of_files), None)
        if lead is None:
            return
        slots = slots_in(lead) or {"stem"}
        # A source or a prompt with no target is a row too, which is then rejected.
        main = [mapping.roles.get(role, "") for role in ("source", "prompt") if slots_in(lead)]
        alike = [p for one in main for p in of_files.get(one, ()) if slots_in(p) == slots]
        rows = {m.key(slots): m for pattern in (*alike, *of_files[lead]) for m in matches[pattern]}
        lookups = {s: Lookup(own, slots, matches) for s, own in of_files.items()}
        keys = iter(sorted(rows))
        while batch := list(itertools.islice(keys, _READ_TOGETHER)):
            made = [self._row(key, rows[key], lookups) for key in batch]
            for selector in filter(_INNER.fullmatch, of_files):
                self._read_inside(selector, made)
            for row in (row for row in made if self._side_tables and not row.fault):
                self._add_side_cells(row.values, selectors)
            yield from made

    def _add_side_cells(self, values: dict[str, Any], selectors: list[str]) -> None:
        names = self._sides.names.of(_path_of(c) for c in values.values() if isinstance(c, File))
        for name, table in self._side_tables.items():
            if own := [selector for selector in selectors if _file_of(selector) == name]:
                self._tree.used.add(name)
                values.update(table.cells(names, own))

    def _row(self, key: str, lead: PatternMatch, lookups: Mapping[str, Lookup]) -> Row:
        values: dict[str, Any] = {"{stem}": key}
        for selector, lookup in lookups.items():
            found = lookup.find(lead)
            files = [file for match in found for file in self._files[match.path]]
            if len(files) == 1:
                values[selector] = File(files[0])
            elif len(files) == len({without_extension(match.path) for match in found}):
                values[selector] = list(map(File, files))
            else:
                both = " and ".join(file.text for file in files[:2])
                return Row(key, {}, f"is ambiguous: {both} have one stem")
            self._taken += files
        return Row(key, values)

    def _read_inside(self, selector: str, rows: list[Row]) -> None:
        rows = [row for row in rows if isinstance(row.values.get(selector), File)]
        names = list({_path_of(row.values[selector]): None for row in rows})
        contents = dict(zip(names, self._tree.read(names), strict=True))
        inner = selector[len(_file_of(selector)) :]
        for row in rows:
            text = contents[_path_of(row.values[selector])].decode("utf-8-sig", "replace")
            row.values[selector] = select({"json": text}, f"json{inner}")

    def _check_no_target(self, mapping: RowMapping) -> None:
        if (source := mapping.roles.get("source")) and self._choices.target is None:
            raise Unclear(
                f"{self._label}: {source} is named like a source, but there is no target",
                [
                    Fix("If they are the targets", {"source": "", "target": source}),
                    Fix("For a set with no target", {"target": ""}),
                ],
            )

    def _check_paired(self, mapping: RowMapping, rows: list[Row]) -> None:
        """Raise if none of a column's files has a target of its stem."""
        target = mapping.roles.get("target", "")
        whole = [row.values for row in rows if row.values.get(target)]
        for name, selector in mapping.selectors.items() if whole else ():
            is_member = name in ("source", "prompt") or name in mapping.fields
            if not is_member or any(values.get(selector) for values in whole):
                continue
            patterns = self._patterns_around(whole[0]["{stem}"], selector)
            fixes = [Fix(f"If it is {p}", self._choices.choosing(name, p)) for p in patterns]
            fixes.append(Fix(f"For a set with no {name}", self._choices.choosing(name, "")))
            raise Unclear(
                f"{self._label}: no target ({target}) has a {name} ({selector}) of the same "
                "stem. Name them with patterns such as '{stem}_0.*', or list them in a table",
                fixes,
                [str(column) for column in self._columns],
            )

    def _patterns_around(self, stem: str, selector: str) -> list[str]:
        """`X2/{stem}x2.png`, if the selector has the file `X2/0001x2.png` and the stem is 0001."""
        own = filter(pattern_regex(_patterns_in(selector)[0]).fullmatch, self._files)
        parts = (path.rpartition(stem) for path in own if stem)
        patterns = (f"{before}{{stem}}{after}" for before, found, after in parts if found)
        return [pattern for pattern in itertools.islice(patterns, 2) if pattern != selector]

    def _check_shared_prompt(self, mapping: RowMapping, rows: list[Row]) -> None:
        """One text for many samples may well be a list, of which nothing gives the order."""
        selector = mapping.roles.get("prompt", "{stem}")
        cells = [cell for row in rows if isinstance(cell := row.values.get(selector), File)]
        if "{stem}" not in selector and len(set(cells)) < len(cells):
            name = _path_of(cells[0])
            if len(self._tree.read([name])[0].strip().splitlines()) > 1:
                raise Unclear(
                    f"{self._label}: {name} has several lines, but nothing says which picture each "
                    "is for. List the pictures line by line in images.txt, or make it one line",
                    [Fix("For a set with no prompt", {"prompt": ""})],
                )

    def _check_not_frames(self, selectors: Mapping[str, str]) -> None:
        """Several folders that count alike, with no caption for each picture, may be clips."""
        target = selectors.get("target", "")
        if self._choices.fps or "{" in (self._choices.target or "") or not target:
            return
        if "{stem}" in selectors.get("prompt", "") or self._side_tables:
            return
        own = filter(pattern_regex(_patterns_in(target)[0]).fullmatch, self._files)
        homes, folders = set(map(posixpath.dirname, own)), numbered_folders(self._files)
        series = [s for home, s in folders.items() if home in homes and len(s) > 2 and is_series(s)]
        firsts = Counter(posixpath.basename(min(stills, key=natural_order)) for stills in series)
        if firsts and firsts.most_common(1)[0][1] > 1:
            raise Unclear(
                f"{self._label}: {posixpath.dirname(series[0][0])} and others may be folders of "
                "frames, or of separate pictures",
                [
                    Fix("If each folder is a clip (give its true rate)", {"fps": 25}),
                    Fix("If each picture is a sample", {"target": target}),
                ],
            )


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


def _path_of(cell: File) -> str:
    assert isinstance(cell.content, FileName)
    return cell.content.text


def _is_called(pattern: Pattern, name: str) -> bool:
    return plain_name(name) in (plain_name(pattern.subfolder), plain_name(pattern.name))


def _spellings(text: str, extension: str) -> list[str]:
    """A subfolder stands for the files in it, and a pattern needs no extension."""
    text = listed_name(text.strip("/").removeprefix("./"))
    if "{" in text or "*" in text:
        return [text, f"{text}.{extension}"]
    return [f"{text}/{{stem}}.{extension}", text, f"{text}.{extension}", f"{{folder}}/{text}"]


def _file_of(selector: str) -> str:
    inner = _INNER.fullmatch(selector)
    return inner[1] if inner else selector


def _patterns_in(selector: str) -> list[str]:
    return _file_of(selector).split("|")
