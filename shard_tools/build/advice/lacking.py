"""Stops if the samples lack a role, and something that was not used could fill it."""

import itertools
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence

from shard_tools.build.advice.unclear import Fix, Unclear
from shard_tools.build.advice.unused import Unused
from shard_tools.build.files.archives import is_archive_name
from shard_tools.build.files.listing import Listing, is_hidden
from shard_tools.build.inputs.input import Input
from shard_tools.build.roles.names import (
    PICTURES,
    SPREADSHEET_EXTENSIONS,
    TABLE_EXTENSIONS,
    extension_of,
    file_kind,
    meaning,
    sides,
    without_extension,
)
from shard_tools.build.splits import split_named
from wdsloader.storage import file_name, redact

_LOOKED_AT = 100_000  # files beside a table of prompts
_PLENTY = 100  # unused files, that are no strays however many samples there are


def check_nothing_lacks(input: Input, unused: Sequence[Unused], has: Collection[str]) -> None:
    if set(has) <= {"prompt", "key", "split"} and input.choices.target is None:
        _check_prompts_alone(input)
    choices = input.choices
    given = {"source": choices.source, "prompt": choices.prompt, "mask": choices.fields.get("mask")}
    if "target" not in has:
        is_source_alone = "source" in has and not {"chosen", "step", "step0"} & set(has)
        given = {"target": choices.target} if is_source_alone else {}
    lacking = [role for role, option in given.items() if option is None and role not in has]
    visible = [item for item in unused if not all(map(is_hidden, item.names))]
    if not (lacking and visible):
        return
    partners = _Partners(input)
    for role, item in itertools.product(lacking, visible):
        if not _could_be(role, item, input, partners):
            continue
        problem = f"no sample has a {role}, and this was not used: {item}"
        if role == "prompt" and any(map(_is_unread_table, item.names)):
            problem += ". Save it as UTF-8 CSV, TSV, JSON, JSONL or Parquet"
        without = Fix(f"For a set with no {role}", choices.choosing(role, ""))
        raise Unclear(problem, [*_ways_to_use(role, item, input, partners), without])


class _Partners:
    """Finds the unused files that are named after the pictures in a table."""

    def __init__(self, input: Input) -> None:
        used = (path for finder in input.files.finders.values() for path in finder.used)
        pictures = [path for path in used if file_kind(path) in PICTURES]
        self._folders = set(map(posixpath.dirname, pictures))
        self._names = set(map(posixpath.basename, pictures))
        self._stems = set(map(without_extension, self._names))
        self._root = redact(input.streams[0].root) if input.streams else "/"

    def are_in(self, item: Unused) -> bool:
        is_plenty = 2 * (item.total or len(item.names)) >= min(len(self._stems), _PLENTY)
        paired = sum(self._ending(name) is not None for name in item.names)
        return is_plenty and 2 * paired > len(item.names)

    def template(self, item: Unused, column: str) -> str:
        """It leads from the picture in a row's `column` to its partner."""
        name = next((name for name in item.names if self._ending(name)), item.names[0])
        inner = posixpath.dirname(name) if item.total else ""
        folder = posixpath.relpath(posixpath.join(item.place, inner), self._root)
        if folder in self._folders and len(self._folders) > 1:
            folder = f"{{{column}.parent}}"
        if posixpath.basename(name) in self._names or not self._ending(name):  # as in an archive
            return f"{folder}/{{{column}.name}}"
        return f"{folder}/{{{column}.stem}}{self._ending(name)}"

    def _ending(self, path: str) -> str | None:
        """`_canny.png` for `a_canny.png`, if the table has a picture `a`."""
        name = posixpath.basename(path)
        breaks = [found.start() for found in re.finditer(r"[._ -]", name)]
        return next((name[at:] for at in reversed(breaks) if name[:at] in self._stems), None)


def _could_be(role: str, item: Unused, input: Input, partners: _Partners) -> bool:
    if role == "prompt":
        return _looks_like_prompts(item, input)
    pictures = [n for n in item.names if file_kind(n) in PICTURES or is_archive_name(n)]
    is_teaser = item.total == 1 and not is_archive_name(item.names[0])
    if not pictures or is_teaser:
        return False
    named = _sides_of(item)
    is_paired = partners.are_in(item) and not split_named(file_name(item.place))
    if role == "mask" or "mask" in named:
        return role in named and is_paired
    named &= {"source", "target"}
    is_other_side = role == "source" and named == {"target"} and _is_target_assumed(input)
    return is_paired or named == {role} or is_other_side


def _sides_of(item: Unused) -> set[str]:
    return sides(item.names[0] if item.total else posixpath.basename(item.place))


def _is_target_assumed(input: Input) -> bool:
    """Beside unused targets, a column that is just called `image` has the sources."""
    return meaning(input.selectors.get("target", "")).picture == "" and not input.choices.target


def _looks_like_prompts(item: Unused, input: Input) -> bool:
    """Beside a table, other tables and a stray note are usual."""
    name = file_name(item.place)
    if not item.total and (split_named(name) or not (input.is_folder or meaning(name).text)):
        return False
    captions = sum(file_kind(name) == "text" for name in item.names)
    tables = [name for name in item.names if extension_of(name) in TABLE_EXTENSIONS]
    if input.is_folder:
        return bool(captions or tables) or any(map(_is_unread_table, item.names))
    lists = [name for name in item.names if extension_of(name) == "txt"]
    is_named_so = any(meaning(name.rpartition(".")[0]).text for name in tables + lists)
    return captions > 1 or is_named_so or (input.is_tars and bool(tables))


def _is_unread_table(name: str) -> bool:
    """Such as `pairs.xlsx`, `prompts.yaml` and `a.prompt`."""
    stem, _, extension = posixpath.basename(name).lower().rpartition(".")
    if file_kind(name) or extension in TABLE_EXTENSIONS or is_archive_name(name):
        return False
    is_named_so = extension != "py" and (meaning(stem).text or meaning(extension).text)
    return extension in SPREADSHEET_EXTENSIONS or bool(is_named_so)


def _ways_to_use(role: str, item: Unused, input: Input, partners: _Partners) -> Iterator[Fix]:
    for name in item.names if input.is_tars and item.total else ():
        if extension_of(name) in TABLE_EXTENSIONS:
            yield Fix("If that is the input", {}, [posixpath.join(item.place, name)])
    column = input.selectors.get("source" if role == "target" else "target", "")
    if not re.fullmatch(r"[^{}|]+", column):
        return
    template = partners.template(item, column)
    if role == "prompt" and file_kind(template) != "text":  # The path itself would be the prompt.
        return
    readings = [Fix(f"If each {role} is there", input.choices.choosing(role, template))]
    if role == "source" and _is_target_assumed(input):
        swapped = Fix("If each target is there", {"source": column, "target": template})
        readings.insert(0 if "target" in _sides_of(item) else 1, swapped)
    yield from readings


def _check_prompts_alone(input: Input) -> None:
    """A table of prompts whose cells are the names of pictures beside it is not all there is."""
    for stream in (stream for stream in input.streams if stream.urls):
        rows = itertools.islice(stream.rows(), 16)
        cells = {str(cell) for row in rows for pair in row.values.items() for cell in pair}
        names = Listing(input.output.storage, stream.root, input.output.folder).walk()
        for name in itertools.islice(names, _LOOKED_AT):
            stem = without_extension(name)
            if file_kind(name) in PICTURES and {stem, posixpath.basename(stem)} & cells:
                raise Unclear(
                    f"{stream.label} names no file, but its rows seem to describe {name}",
                    [
                        Fix("To pair them by their names", {}, [stream.root]),
                        Fix("For the prompts alone", {"target": ""}),
                    ],
                )
