"""Finds the patterns that a folder's files fall into, such as `src/{stem}.*` and `{stem}_mask.*`.

They are the folder's columns. A subfolder is one if it is named after a role, or repeats the names
in another. An ending or a prefix is one if the files pair up without it.

Pictures that each have a caption and only count up, as `cat_1` and `cats/1` do, are no pairs.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from shard_tools.build.roles.names import PICTURES, leanings, meaning, words

_DEEPEST = 4  # of the subfolders that are columns
_MOST_COLUMNS = 16
_FEWEST_COUNTED = 4  # captioned pairs such as `a_0` and `a_1`, that are no coincidence
_LONGEST_ENDING = 4  # words
_BREAK = re.compile(r"[._ /-]+|(?<=\d)(?=[A-Za-z]+\d?$)")
_PREFIX = re.compile(r"([A-Za-z]+)(?:[._ -]+|(?=\d))")
_NUMBER = re.compile(r"([._ -]+)\d{1,4}")
_COUNTER = re.compile(r"\D*\d+\)?")
_REPEATS = re.compile(r"\d+_.+")  # kohya's `10_cat`

Affix = tuple[str, str]  # a prefix and an ending, each with its separator
_NONE: Affix = ("", "")


@dataclass(slots=True)
class _PartedPath:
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
    kinds: Mapping[str, str], named: Collection[str], *, as_singles: bool
) -> list[Pattern]:
    """`kinds` is by path, and `named` are subfolders that the options name.

    With `as_singles`, the user has said that each picture is a sample.
    """
    leading = {*PICTURES} & {*kinds.values()} or {"array"}
    depth = None if as_singles else _column_depth(kinds, named)
    files = [_parted(path, kind, depth) for path, kind in kinds.items()]
    pictures = [file for file in files if file.kind in leading]
    others = [file for file in files if file.kind not in leading]
    if not as_singles:
        _find_affixes(pictures, {file.name for file in others if file.kind in ("text", "json")})
    _attach(others, {file.stem for file in pictures})
    return _patterns(files, pictures, named)


def _column_depth(kinds: Mapping[str, str], named: Collection[str]) -> int | None:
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
    return next((depth for depth in few if _may_be_columns(kinds, depth)), None)


def _is_role(folder: str) -> bool:
    own = meaning(folder)
    if own.picture in ("", "step"):  # `video_1` is a sample's folder.
        return own.picture == "" and own.number is None
    return bool(own.picture or own.text)


def _may_be_columns(kinds: Mapping[str, str], depth: int) -> bool:
    """Whether the folders at this level are neither samples nor sets of their own."""
    files = [file for path, kind in kinds.items() if (file := _parted(path, kind, depth)).subfolder]
    first = [file.name for file in files if file.subfolder == files[-1].subfolder][:_MOST_COLUMNS]
    if _has_both_sides(first) or any(_is_role(name.rpartition("/")[2]) for name in first):
        return False
    folders, is_captioned = {file.subfolder for file in files}, _are_all_captioned(kinds)
    homes = Counter(name for name, _ in {(file.name, file.subfolder) for file in files})
    are_repeated = 2 * sum(count > 1 for count in homes.values()) >= len(homes) >= len(folders)
    sizes = Counter(file.subfolder for file in files if file.kind in PICTURES)
    are_even = 1 < len(sizes) <= 3 and len(set(sizes.values())) == 1
    if _has_both_sides(folders) or {"a", "b"} <= {word for n in folders for word in words(n)[-1:]}:
        return are_even or are_repeated or not is_captioned
    if len({re.sub(r"\d+", "0", folder) for folder in folders}) < 2:
        return False
    if is_captioned:
        are_sets = all(map(_COUNTER.fullmatch, homes)) or all(map(_REPEATS.fullmatch, folders))
        return are_repeated and not are_sets
    with_texts = {file.subfolder for file in files if file.kind == "text"}
    return are_repeated or (are_even and not with_texts >= sizes.keys())


def _are_all_captioned(kinds: Mapping[str, str]) -> bool:
    texts = {path.rpartition(".")[0] for path, kind in kinds.items() if kind == "text"}
    return all(path.rpartition(".")[0] in texts for path, kind in kinds.items() if kind in PICTURES)


def _has_both_sides(names: Iterable[str]) -> bool:
    hints = (leanings(name) or {meaning(name.rpartition("_")[2]).picture or ""} for name in names)
    return {"source", "target"} <= {side for own in hints if len(own) == 1 for side in own}


def _parted(path: str, kind: str, depth: int | None) -> _PartedPath:
    name, _, extension = path.rpartition(".")
    parts = name.split("/")
    if depth is None or len(parts) <= depth + 1:
        return _PartedPath(path, kind, "", "", name, extension, stem=name)
    subfolder = parts.pop(depth)
    name = "/".join(parts)
    return _PartedPath(path, kind, "/".join(parts[:depth]), subfolder, name, extension, stem=name)


def _readings(file: _PartedPath) -> Iterator[tuple[Affix, str]]:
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


@functools.lru_cache(4096)
def _role_of(affix: Affix) -> str | None:
    return meaning("".join(affix)).picture


def _find_affixes(pictures: list[_PartedPath], captioned: set[str]) -> None:
    """Pictures go together by the stems that leave the most usual affixes."""
    homes = Counter(file.name for file in pictures)
    groups: dict[str, list[tuple[_PartedPath, Affix]]] = defaultdict(list)
    for file in pictures:
        for affix, stem in _readings(file) if homes[file.name] == 1 else [(_NONE, file.name)]:
            groups[stem].append((file, affix))
    samples = {stem: own for stem, own in groups.items() if _is_sample(stem, own, captioned)}
    counts = Counter(affix for own in samples.values() for _, affix in own if affix != _NONE)

    @functools.cache
    def merit(*affixes: Affix) -> tuple[bool, int, int]:
        """In `before_a` the prefix says more, and `a/layer_0` goes with all of `a/`."""
        is_named = any(_role_of(affix) or leanings("".join(affix)) for affix in affixes)
        return is_named, max(counts[affix] for affix in affixes), len(affixes)

    merits = {stem: merit(*[affix for _, affix in own]) for stem, own in samples.items()}
    met: set[str] = set()
    for stem in sorted(samples, key=merits.__getitem__, reverse=True):
        free = [(file, affix) for file, affix in samples[stem] if file.path not in met]
        for file, affix in free if len(free) > 1 else ():
            file.affix, file.stem = affix, stem
            met.add(file.path)
    columns = _usual_affixes(pictures, captioned)
    # With no partner, `a_original` is still a source, and `a/image` goes with `a/caption`.
    everywhere = Counter(affix for own in groups.values() for _, affix in own)
    lacks_captions = bool(captioned) and captioned.isdisjoint(homes)
    for affix in (affix for affix, count in everywhere.items() if 2 * count >= len(pictures)):
        if _role_of(affix) == "source" or (_role_of(affix) == "" and affix[1] and lacks_captions):
            columns |= {(file.subfolder, affix) for file in pictures}
    for file in pictures:
        if (file.subfolder, file.affix) not in columns:
            own = () if file.path in met else _readings(file)
            fitting = (reading for reading in own if (file.subfolder, reading[0]) in columns)
            file.affix, file.stem = next(fitting, (_NONE, file.name))


def _is_sample(stem: str, group: list[tuple[_PartedPath, Affix]], captioned: set[str]) -> bool:
    """Whether the pictures that share a stem belong together, unlike `cat_1` to `cat_9`."""
    if not 1 < len(group) <= _MOST_COLUMNS:
        return False
    if stem.isalpha() and meaning(stem).picture:  # `cat_original` and `dog_original`
        return False
    if any(_role_of(affix) in ("source", "target", "mask", "chosen") for _, affix in group):
        return True
    affixes = ["".join(affix) for _, affix in group]
    if len({file.subfolder for file, _ in group}) > 1 or _has_both_sides(affixes):
        return True
    if all(_COUNTER.fullmatch(ending) for _, (_, ending) in group):
        return len(group) == 2 or stem in captioned
    is_set = affixes[0].startswith("/") and (_REPEATS.fullmatch(stem) or _is_role(stem))
    are_counted = all(file.name[-1].isdigit() for file, _ in group)
    return not ((is_set or are_counted) and all(file.name in captioned for file, _ in group))


def _usual_affixes(pictures: list[_PartedPath], captioned: set[str]) -> set[tuple[str, Affix]]:
    """With their subfolders. A few names that pair up by chance make no column."""
    files = defaultdict(list)
    for file in (file for file in pictures if file.affix != _NONE):
        files[file.subfolder, file.affix].append(file)
    usual = len({file.stem for file in pictures}) / 4
    sizes = Counter(file.subfolder for file in pictures)
    numbered = Counter(file.subfolder for file in pictures if _NUMBER.fullmatch(file.affix[1]))
    are_captioned = all(file.name in captioned for file in pictures)

    def is_column(subfolder: str, affix: Affix, own: list[_PartedPath]) -> bool:
        role = _role_of(affix)
        is_extra = role in ("mask", "ref") or meaning(subfolder).picture == "source"
        if is_extra and own[0].name not in captioned:
            return True
        if subfolder and _NUMBER.fullmatch(affix[1]):  # the entries of a list, as musubi's controls
            return 4 * numbered[subfolder] >= sizes[subfolder]
        fewest = _FEWEST_COUNTED if are_captioned and _COUNTER.fullmatch(affix[1]) else 2
        return len(own) >= max(usual, 1 if role else fewest)

    return {key for key, own in files.items() if is_column(*key, own)}


def _attach(others: list[_PartedPath], stems: set[str]) -> None:
    """Gives captions and the like the affix that leads to a picture's stem, or to its folder."""
    folders = {stem.rpartition("/")[0] for stem in stems}
    names = Counter(file.name.rpartition("/")[2] for file in others)
    for file in others:
        if file.name in stems:
            continue
        if found := next((reading for reading in _readings(file) if reading[1] in stems), None):
            file.affix, file.stem = found
            continue
        folder, slash, base = file.name.rpartition("/")
        is_generic = meaning(base).text or (names[base] > 1 and not base.isdecimal())
        if slash and folder in folders and is_generic and not file.subfolder:
            file.affix, file.stem = ("{folder}", f"/{base}"), ""
        elif not slash and not file.subfolder and file.kind == "text" and meaning(base).text:
            file.affix, file.stem = ("", base), ""


def _patterns(
    files: list[_PartedPath], leading: list[_PartedPath], named: Collection[str]
) -> list[Pattern]:
    numbers = defaultdict(set)
    for file in leading:
        if file.subfolder and _NUMBER.fullmatch(file.affix[1]):
            numbers[file.subfolder].add(file.affix[1])
    groups: dict[_Key, list[_PartedPath]] = defaultdict(list)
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


def _text(key: _Key, example: _PartedPath, above: set[str]) -> str:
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
