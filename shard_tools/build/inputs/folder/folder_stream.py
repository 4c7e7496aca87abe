"""A folder as a stream, unless its files pair up in no clear way."""

import posixpath
import re
from collections import Counter
from dataclasses import replace

from shard_tools.build.advice.unclear import Fix, Unclear
from shard_tools.build.cells import File
from shard_tools.build.files.frames import is_series, numbered_folders
from shard_tools.build.inputs.folder.contents import SINGLES, FolderContents
from shard_tools.build.inputs.folder.lookup import with_any_number
from shard_tools.build.inputs.folder.rows import folder_rows, path_of
from shard_tools.build.inputs.stream import Stream
from shard_tools.build.mapping import RowMapping
from shard_tools.build.selectors import natural_order
from shard_tools.tables.formats import Row

_TRIED_STEMS = 100


def folder_stream(folder: FolderContents) -> Stream:
    """Raises `Unclear` if the roles are in doubt."""
    _check_not_frames(folder)
    mapping = _mapping(folder)
    _check_has_target(folder, mapping)
    rows = list(folder_rows(folder, mapping))
    _check_paired(folder, mapping, rows)
    _check_sides_differ(folder, mapping, rows)
    _check_shared_prompt(folder, mapping, rows)
    mapping = replace(mapping, roles={"key": "{stem}"} | dict(mapping.roles))
    return Stream(folder.label, mapping, lambda: rows, folder.tree.root, from_text=True)


def _mapping(folder: FolderContents) -> RowMapping:
    """A doubt about pairs gains the readings that only a folder has."""
    try:
        return folder.chosen.mapping(folder.label)
    except Unclear as doubt:
        if folder.choices.source or folder.choices.target or "source" not in folder.chosen.roles():
            raise
        fixes = [fix for fix in doubt.fixes if not SINGLES.items() <= fix.options.items()]
        fixes[:0] = _as_numbered_targets(folder, fixes[0]) if fixes else []
        fixes.append(Fix("If every picture is a sample of its own", SINGLES))
        raise Unclear(doubt.problem, fixes, doubt.found) from None


def _as_numbered_targets(folder: FolderContents, reading: Fix) -> list[Fix]:
    """`a_edit1` and `a_edit2` may each be a result of one source, each with its prompt."""
    target, prompt = (with_any_number(reading.options.get(r) or "") for r in ("target", "prompt"))
    alike = {c.selector for c in folder.columns if with_any_number(c.selector) == target}
    if len(alike) < 2 or reading.options.get("source") in alike:
        return []
    fields = {name: own for name, own in reading.options["fields"].items() if own not in alike}
    changes = {"target": target, "prompt": prompt or None, "fields": fields}
    return [Fix("If each number is a sample", {**reading.options, **changes})]


def _check_not_frames(folder: FolderContents) -> None:
    """Several folders that count alike, with no caption for each picture, may be clips."""
    choices, selectors = folder.choices, folder.chosen.selectors
    target = selectors.get("target", "")
    if choices.fps or "{" in (choices.target or "") or not target:
        return
    if "{stem}" in selectors.get("prompt", "") or folder.tables.by_name:
        return
    homes = set(map(posixpath.dirname, folder.matching(target)))
    numbered = (own for home, own in numbered_folders(folder.files).items() if home in homes)
    series = [stills for stills in numbered if len(stills) > 2 and is_series(stills)]
    firsts = Counter(posixpath.basename(min(stills, key=natural_order)) for stills in series)
    if firsts and firsts.most_common(1)[0][1] > 1:
        raise Unclear(
            f"{folder.label}: {posixpath.dirname(series[0][0])} and others may be folders of "
            "frames, or of separate pictures",
            [
                Fix("If each folder is a clip (give its true rate)", {"fps": 25}),
                Fix("If each picture is a sample", {"target": target}),
            ],
        )


def _check_has_target(folder: FolderContents, mapping: RowMapping) -> None:
    source, has_target = mapping.roles.get("source"), {"target", "chosen"} & {*mapping.selectors}
    if source and not has_target and folder.choices.target is None:
        raise Unclear(
            f"{folder.label}: {source} is named like a source, but there is no target",
            [
                Fix("If they are the targets", {"source": "", "target": source}),
                Fix("For a set with no target", {"target": ""}),
            ],
        )


def _check_paired(folder: FolderContents, mapping: RowMapping, rows: list[Row]) -> None:
    """Raise if none of a column's files has a target of its stem."""
    target, choosing = mapping.roles.get("target", ""), folder.choices.choosing
    whole = [row.values for row in rows if row.values.get(target)]
    for name, selector in mapping.selectors.items() if whole else ():
        is_member = name in ("source", "prompt") or name in mapping.fields
        if not is_member or any(values.get(selector) for values in whole):
            continue
        patterns = _patterns_around(
            folder, [row["{stem}"] for row in whole[:_TRIED_STEMS]], selector
        )
        fixes = [Fix(f"If it is {pattern}", choosing(name, pattern)) for pattern in patterns]
        raise Unclear(
            f"{folder.label}: no target ({target}) has a {name} ({selector}) of the same stem. "
            "Stems must agree in case and in leading zeros too. Rename the files, name them with "
            "patterns such as '{stem}_0.*', or list them in a table",
            [*fixes, Fix(f"For a set with no {name}", choosing(name, ""))],
            folder.chosen.found(),
        )


def _patterns_around(folder: FolderContents, stems: list[str], selector: str) -> list[str]:
    """`X2/{stem}x2.png`, if the selector has such a file for most of the stems."""
    own = next((pattern.paths for pattern in folder.patterns if pattern.text == selector), None)
    paths = set(own or folder.matching(selector))
    patterns = []
    for before, found, after in sorted(path.rpartition(stems[0]) for path in paths if stems[0]):
        is_in_number = re.search(r"\d[^/]*$", before) or after[:1].isdigit()
        if found and not is_in_number:
            paired = sum(before + stem + after in paths for stem in stems)
            patterns += [f"{before}{{stem}}{after}"] if 2 * paired > len(stems) else []
    return patterns[:2]


def _check_sides_differ(folder: FolderContents, mapping: RowMapping, rows: list[Row]) -> None:
    source, target = mapping.roles.get("source"), mapping.roles.get("target")
    if source and target and source != target:
        pairs = [(row.values.get(source), row.values.get(target)) for row in rows]
        if pairs and all(first and first == second for first, second in pairs):
            raise Unclear(f"{folder.label}: {source} and {target} are the same files")


def _check_shared_prompt(folder: FolderContents, mapping: RowMapping, rows: list[Row]) -> None:
    """One text for many samples may well be a list, of which nothing gives the order."""
    selector = mapping.roles.get("prompt", "{stem}")
    if "{stem}" in selector:
        return
    names = [path_of(cell) for row in rows if isinstance(cell := row.values.get(selector), File)]
    if len(set(names)) < len(names) and folder.tree.read(names[:1])[0].strip().splitlines()[1:]:
        raise Unclear(
            f"{folder.label}: {names[0]} has several lines, but nothing says which picture each "
            "is for. List the pictures line by line in images.txt, or make it one line",
            [Fix("For a set with no prompt", {"prompt": ""})],
        )
