"""Finds the patterns that a folder's files fall into, such as `src/{stem}.*` and `{stem}_mask.*`.

They are the folder's columns. A subfolder is one if it is named after a role, or repeats the names
in another. An ending or a prefix is one if the files pair up without it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from shard_tools.build.names import PICTURES, file_kind, leanings, meaning, words

_DEEPEST = 4  # of the subfolders that are columns
_MOST_COLUMNS = 16
_LONGEST_ENDING = 3  # words
_BREAK = re.compile(r"[._ /-]+|(?<=\d)(?=[A-Za-z]+\d?$)")
_PREFIX = re.compile(r"([A-Za-z]+)(?:[._ -]+|(?=\d))")
_NUMBER = re.compile(r"([._ -]+)\d{1,4}")

Affix = tuple[str, str]  # a prefix and an ending, each with its separator
_NONE: Affix = ("", "")


@dataclass(slots=True)
class _File:
    """`name` is its path without the extension and without its `subfolder`, the column."""

    path: str
    kind: str
    above: str  # what comes before the subfolder
    subfolder: str
    name: str
    extension: str
    affix: Affix = _NONE
    stem: str = ""


@dataclass
class Pattern:
    """`name` tells its role. `path_stems` has the stem of each of its `paths`."""

    text: str
    name: str
    kind: str
    subfolder: str
    paths: list[str]
    path_stems: list[str]

    @cached_property
    def stems(self) -> set[str]:
        return set(self.path_stems)


class _Key(NamedTuple):
    subfolder: str
    affix: Affix
    extension: str  # "*" for pictures


def find_patterns(
    paths: Iterable[str], named: Collection[str], *, as_singles: bool
) -> list[Pattern]:
    """`named` are subfolders that the options name. Files of no known kind are passed over.

    With `as_singles`, the user has said that each picture is a sample.
    """
    kinds = {path: kind for path in paths if (kind := file_kind(path))}
    depth = None if as_singles else _column_depth(kinds, named)
    files = [_parted(path, kind, depth) for path, kind in kinds.items()]
    leading = [file for file in files if file.kind in PICTURES]
    leading = leading or [file for file in files if file.kind == "array"]
    others = [file for file in files if not leading or _is_other(file, leading[0])]
    if not as_singles:
        _find_affixes(leading, {file.name for file in others if file.kind in ("text", "json")})
    _attach(others, {file.stem for file in leading})
    return _patterns(files, leading, named)


def _is_other(file: _File, leading: _File) -> bool:
    return file.kind not in PICTURES and file.kind != leading.kind


def _column_depth(kinds: dict[str, str], named: Collection[str]) -> int | None:
    """The level of the subfolders that are columns."""
    folders = {path.rpartition("/")[0] for path in kinds} - {""}
    levels = [
        {parts[depth] for folder in folders if len(parts := folder.split("/")) > depth}
        for depth in range(_DEEPEST)
    ]
    known = [sum(2 * (name in named) + _is_role(name) for name in level) for level in levels]
    if max(known):
        level = levels[depth := known.index(max(known))]
        are_plain = len(level) > 1 and all(meaning(name).picture == "" for name in level)
        # `images` and `videos` are two sets if each picture has its own caption.
        return None if are_plain and not named and _are_all_captioned(kinds) else depth
    few = (depth for depth, level in enumerate(levels) if 1 < len(level) <= _MOST_COLUMNS)
    return next((depth for depth in few if _repeat_names(kinds, depth)), None)


def _is_role(folder: str) -> bool:
    own = meaning(folder)
    if own.picture in ("", "step"):  # `video_1` is a sample's folder.
        return own.picture == "" and own.number is None
    return bool(own.picture or own.text)


def _repeat_names(kinds: dict[str, str], depth: int) -> bool:
    """Whether these folders hold the same names or equally many bare pictures, or are named like
    two sides; and are neither samples nor captioned sets."""
    if _are_all_captioned(kinds):
        return False
    files = [_parted(path, kind, depth) for path, kind in kinds.items()]
    homes = defaultdict(set)
    for file in files:
        homes[file.name].add(file.subfolder)
    shared = [name for name, own in homes.items() if len(own) > 1]
    if any(_is_role(name.rpartition("/")[2]) for name in shared[:_MOST_COLUMNS]):
        return False
    first = [file.name for file in files if file.subfolder == files[-1].subfolder][:_MOST_COLUMNS]
    if _has_both_sides(first):
        return False
    sizes = Counter(file.subfolder for file in files if file.subfolder)
    if _has_both_sides(sizes) or {"a", "b"} <= {word for n in sizes for word in words(n)[-1:]}:
        return True
    are_even = "text" not in kinds.values() and len(sizes) <= 3 and len(set(sizes.values())) == 1
    shapes = {re.sub(r"\d+", "0", subfolder) for subfolder in sizes}
    return len(shapes) > 1 and (are_even or 2 * len(shared) >= len(homes))


def _are_all_captioned(kinds: dict[str, str]) -> bool:
    texts = {path.rpartition(".")[0] for path, kind in kinds.items() if kind == "text"}
    return all(path.rpartition(".")[0] in texts for path, kind in kinds.items() if kind in PICTURES)


def _has_both_sides(names: Iterable[str]) -> bool:
    hints = map(leanings, names)
    return {"source", "target"} <= {side for own in hints if len(own) == 1 for side in own}


def _parted(path: str, kind: str, depth: int | None) -> _File:
    name, _, extension = path.rpartition(".")
    parts = name.split("/")
    if depth is None or len(parts) <= depth + 1:
        return _File(path, kind, "", "", name, extension, stem=name)
    subfolder = parts.pop(depth)
    name = "/".join(parts)
    return _File(path, kind, "/".join(parts[:depth]), subfolder, name, extension, stem=name)


def _readings(file: _File) -> Iterator[tuple[Affix, str]]:
    """Each way to take an affix off its name, with the stem that is left; the shortest first."""
    name = file.name
    yield _NONE, name
    folder, slash, base = name.rpartition("/")
    least = len(file.above) + bool(file.above and file.subfolder)
    breaks = [found.start() for found in _BREAK.finditer(name, max(least, len(folder), 1))]
    for start in reversed(breaks[-_LONGEST_ENDING:]):
        yield ("", name[start:]), name[:start]
    prefix = _PREFIX.match(base)
    if prefix and base[prefix.end() :]:
        yield (prefix[0], ""), folder + slash + base[prefix.end() :]
    if not slash and not any(map(str.isdigit, base)) and meaning(base)[:2] != (None, None):
        yield ("", base), ""  # The folder is a single sample.


def _role_of(affix: Affix) -> str | None:
    return meaning("".join(affix)).picture


def _find_affixes(pictures: list[_File], captioned: set[str]) -> None:
    """Gives each picture the shortest affix without which it meets another, if that is usual."""
    homes = Counter(file.name for file in pictures)
    alone = [file for file in pictures if homes[file.name] == 1]
    readings = [list(_readings(file)) for file in alone]
    groups: dict[str, list[tuple[_File, Affix]]] = defaultdict(list)
    for file, own in zip(alone, readings, strict=True):
        for affix, stem in own:
            groups[stem].append((file, affix))
    for file in pictures:
        if homes[file.name] > 1 and file.name in groups:
            groups[file.name].append((file, _NONE))
    samples = {stem for stem, group in groups.items() if _is_sample(stem, group, captioned)}
    counts = Counter(affix for own in readings for affix, _ in own)
    sources = {
        affix
        for affix, count in counts.items()
        if 2 * count >= len(pictures) and _role_of(affix) == "source"
    }
    bare = (name for name in captioned if name not in homes)
    texts = {stem for name in bare for _, stem in _readings(_File("", "", "", "", name, ""))}

    def merit(reading: tuple[Affix, str], shortest: Affix) -> tuple[bool, bool, int]:
        """In `before_a` the prefix says more, and `a/layer_0` goes with all of `a/`."""
        is_as_usual = counts[reading[0]] >= counts[shortest]
        return bool(_role_of(reading[0])), _is_named(reading), len(groups[reading[1]]) * is_as_usual

    for file, own in zip(alone, readings, strict=True):
        met = [reading for reading in own if reading[1] in samples]
        if len(met) > 1 and met[0][0] != _NONE:
            met = [max(met, key=partial(merit, shortest=met[0][0]))]
        if not met and file.name not in captioned:  # `a/image.png` with `a/caption.txt`
            met = [r for r in own[1:] if r[1] in texts and len(groups[r[1]]) == 1 and _is_named(r)]
        met = met or [reading for reading in own if reading[0] in sources]
        if met:
            file.affix, file.stem = met[0]
    taken = Counter(file.stem for file in pictures)
    for file, own in zip(alone, readings, strict=True):
        # `GT_a_1` went by its prefix, so `NOISY_a_1` must too.
        joining = [reading for reading in own if reading[1] in samples and taken[reading[1]]]
        joining = [reading for reading in joining if reading[1] != file.stem]
        if joining and taken[file.stem] == 1 and file.stem in samples:
            taken.update({file.stem: -1, joining[0][1]: 1})
            file.affix, file.stem = joining[0]
    _drop_rare_affixes(pictures, captioned)


def _is_named(reading: tuple[Affix, str]) -> bool:
    return _role_of(reading[0]) is not None


def _is_sample(stem: str, group: list[tuple[_File, Affix]], captioned: set[str]) -> bool:
    """Whether the pictures that share a stem belong together, unlike `cat_1` to `cat_9`."""
    if not 1 < len(group) <= _MOST_COLUMNS:
        return False
    if stem.isalpha() and meaning(stem).picture:  # `cat_original` and `dog_original`
        return False
    if len({file.subfolder for file, _ in group}) > 1:
        return True
    if any(_role_of(affix) in ("source", "target", "mask", "chosen") for _, affix in group):
        return True
    if all(file.name in captioned for file, _ in group):
        return False
    is_series = all(re.fullmatch(r"\D*\d+", ending) for _, (_, ending) in group)
    return not is_series or len(group) == 2 or stem in captioned


def _drop_rare_affixes(pictures: list[_File], captioned: set[str]) -> None:
    """A few names that pair up by chance make no column."""
    counts = Counter((file.subfolder, file.affix) for file in pictures)
    stems = len({file.stem for file in pictures})
    homes = Counter(file.subfolder for file in pictures)
    numbered = Counter(file.subfolder for file in pictures if _NUMBER.fullmatch(file.affix[1]))
    for file in pictures:
        if file.affix == _NONE:
            continue
        count, role = counts[file.subfolder, file.affix], _role_of(file.affix)
        is_usual = 4 * count >= stems and (count > 1 or bool(role))
        is_extra = role in ("mask", "ref") or meaning(file.subfolder).picture == "source"
        is_numbered = bool(file.subfolder and _NUMBER.fullmatch(file.affix[1]))
        is_numbered &= 4 * numbered[file.subfolder] >= homes[file.subfolder]
        if not (is_usual or is_numbered or (is_extra and file.name not in captioned)):
            file.affix, file.stem = _NONE, file.name


def _attach(others: list[_File], stems: set[str]) -> None:
    """Gives captions and the like the affix that leads to a picture's stem, or to its folder."""
    folders = {stem.rpartition("/")[0] for stem in stems}
    names = Counter(file.name.rpartition("/")[2] for file in others)
    for file in others:
        folder, slash, base = file.name.rpartition("/")
        if found := next((reading for reading in _readings(file) if reading[1] in stems), None):
            file.affix, file.stem = found
            continue
        is_generic = meaning(base).text or (names[base] > 1 and not base.isdecimal())
        if slash and folder in folders and is_generic and not file.subfolder:
            file.affix, file.stem = ("{folder}", f"/{base}"), ""
        elif not slash and not file.subfolder and file.kind == "text" and meaning(base).text:
            file.affix, file.stem = ("", base), ""


def _patterns(files: list[_File], leading: list[_File], named: Collection[str]) -> list[Pattern]:
    numbers = defaultdict(set)
    for file in leading:
        if file.subfolder and _NUMBER.fullmatch(file.affix[1]):
            numbers[file.subfolder].add(file.affix[1])
    groups: dict[_Key, list[_File]] = defaultdict(list)
    for file in files:
        affix, role = file.affix, meaning(file.subfolder).picture or file.subfolder in named
        if role and len(numbers[file.subfolder]) > 1 and (number := _NUMBER.fullmatch(affix[1])):
            affix = "", number[1] + "{n}"
        extension = "*" if file.kind in PICTURES else file.extension
        groups[_Key(file.subfolder, affix, extension)].append(file)
    for key, group in list(groups.items()):  # `a.mp4` beside `a.png`, throughout
        if key.extension == "*" and 4 * len({file.name for file in group}) <= 3 * len(group):
            for file in groups.pop(key):
                groups[key._replace(extension=file.extension)].append(file)
    above = {file.above for file in files if file.subfolder}
    columns = Counter(key.subfolder for key, group in groups.items() if group[0].kind in PICTURES)
    affixes = {key.affix for key, group in groups.items() if group[0].kind in PICTURES}
    patterns = []
    for key, group in groups.items():
        text = _text(key, group[0], above)
        name = _name(key, group[0].kind, columns[key.subfolder])
        if group[0].kind == "text" and key.affix in affixes - {_NONE} and not meaning(name).text:
            name = "caption"  # `a_night.txt` beside `a_night.png`
        paths, stems = [file.path for file in group], [file.stem for file in group]
        patterns.append(Pattern(text, name, group[0].kind, key.subfolder, paths, stems))
    return sorted(patterns, key=lambda pattern: pattern.text)


def _text(key: _Key, example: _File, above: set[str]) -> str:
    prefix, ending = key.affix
    start = next(iter(above)) if len(above) == 1 else "{folder}"
    if not example.stem:
        is_at_start = example.name.rpartition("/")[0] == start
        return example.path if is_at_start and start else f"{prefix}{ending}.{key.extension}"
    if key.subfolder:
        folders = [start, key.subfolder]
    elif prefix and "/" in example.stem:
        folders = ["{folder}"]
    else:  # Files beside the subfolders have the stems of those in them.
        folders = [start] if len(above) == 1 and example.name.startswith(f"{start}/") else []
    return "/".join([*filter(None, folders), f"{prefix}{{stem}}{ending}.{key.extension}"])


def _name(key: _Key, kind: str, pictures: int) -> str:
    """The subfolder's name or the affix, whichever says more. It has so many `pictures` columns."""
    affix = "".join(key.affix).replace("{folder}", "").replace("{n}", "").strip("._ /-")
    told, folder = meaning(affix), meaning(key.subfolder)
    if kind == "text":
        if told.text or (affix and not affix.isdecimal() and told.picture is None):
            return affix
        return key.subfolder if key.subfolder and not pictures else "caption"
    is_only = pictures <= 1
    if kind not in PICTURES and not (is_only and folder.picture):
        return affix or key.subfolder or kind
    if key.subfolder and (not affix or (is_only and (folder.picture or not told.picture))):
        return key.subfolder
    if affix.isdecimal() or not affix:
        return f"{key.subfolder or kind}_{affix}".strip("_")
    return affix
