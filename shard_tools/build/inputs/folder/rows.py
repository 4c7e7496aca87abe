"""A folder's rows: one for each stem, with the file that each pattern finds for it."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from shard_tools.build.cells import File
from shard_tools.build.inputs.folder.contents import FolderContents
from shard_tools.build.inputs.folder.lookup import (
    Lookup,
    PatternMatch,
    file_of,
    match_patterns,
    patterns_in,
    slots_in,
    with_any_number,
)
from shard_tools.build.mapping import RowMapping
from shard_tools.build.roles.names import without_extension
from shard_tools.build.row_draft import FileName
from shard_tools.build.selectors import select
from shard_tools.build.splits import BY_PATH
from shard_tools.tables.formats import Row

_READ_TOGETHER = 256


def folder_rows(folder: FolderContents, mapping: RowMapping) -> Iterator[Row]:
    """A row has its `{stem}`, and a value for each selector."""
    selectors = [s for s in mapping.selectors.values() if s != BY_PATH]
    of_files = {s: patterns_in(s) for s in selectors if file_of(s) not in folder.tables.by_name}
    patterns = {pattern for own in of_files.values() for pattern in own}
    if not folder.takes_all:  # The files of a column with no role join no other.
        others = (pattern.text for pattern in folder.patterns)
        patterns |= {text for text in others if with_any_number(text) not in patterns}
    matches = match_patterns(patterns, folder.files)
    leaders = (mapping.selectors.get(role) for role in ("target", "chosen", "source"))
    lead = next((s for s in (*leaders, *of_files) if s in of_files), None)
    if lead is None:
        return
    slots = slots_in(lead) or {"stem"}
    # A source or a prompt with no target is a row too, which is then rejected.
    main = [mapping.roles.get(role, "") for role in ("source", "prompt") if slots_in(lead)]
    alike = [p for one in main for p in of_files.get(one, ()) if slots_in(p) == slots]
    leads = {m.key(slots): m for pattern in (*alike, *of_files[lead]) for m in matches[pattern]}
    lookups = {s: Lookup(own, slots, matches) for s, own in of_files.items()}
    keys = iter(sorted(leads))
    while batch := list(itertools.islice(keys, _READ_TOGETHER)):
        rows = [_row(folder, key, leads[key], lookups) for key in batch]
        for selector in (selector for selector in of_files if file_of(selector) != selector):
            _read_inside(folder, selector, rows)
        for row in (row for row in rows if folder.tables.by_name and not row.fault):
            _add_side_cells(folder, row.values, selectors)
        yield from rows


def path_of(cell: File) -> str:
    assert isinstance(cell.content, FileName)
    return cell.content.text


def _row(
    folder: FolderContents, key: str, lead: PatternMatch, lookups: Mapping[str, Lookup]
) -> Row:
    values: dict[str, Any] = {"{stem}": key}
    for selector, lookup in lookups.items():
        found = lookup.find(lead)
        files = [file for match in found for file in folder.files[match.path]]
        if len(files) == 1:
            values[selector] = File(files[0])
        elif len(files) == len({without_extension(match.path) for match in found}):
            values[selector] = list(map(File, files))
        else:
            both = " and ".join(file.text for file in files[:2])
            return Row(key, {}, f"is ambiguous: {both} have one stem")
        folder.tree.used.update([one.text for file in files for one in file.frames or [file]])
    return Row(key, values)


def _read_inside(folder: FolderContents, selector: str, rows: list[Row]) -> None:
    rows = [row for row in rows if isinstance(row.values.get(selector), File)]
    names = list({path_of(row.values[selector]): None for row in rows})
    contents = dict(zip(names, folder.tree.read(names), strict=True))
    inner = selector[len(file_of(selector)) :]
    for row in rows:
        text = contents[path_of(row.values[selector])].decode("utf-8-sig", "replace")
        row.values[selector] = select({"json": text}, f"json{inner}")


def _add_side_cells(folder: FolderContents, values: dict[str, Any], selectors: list[str]) -> None:
    names = folder.tables.names.of(path_of(c) for c in values.values() if isinstance(c, File))
    for name, table in folder.tables.by_name.items():
        if own := [selector for selector in selectors if file_of(selector) == name]:
            folder.tree.used.add(name)
            values.update(table.cells(names, own))
