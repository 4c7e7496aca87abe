"""Stops if none of a role's files was found, and proposes the option that would find them."""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping

from shard_tools.build.advice.unclear import Fix, Unclear
from shard_tools.build.choices import Choices
from shard_tools.build.files.finder import Copy, Finder, Group
from shard_tools.build.roles.names import PICTURES, extension_of, file_kind, without_extension
from wdsloader.storage import redact

_MOST_NAMESAKES = 3


def check_found(finder: Finder, selectors: Mapping[str, str], choices: Choices) -> None:
    """The files of a role that few rows have are left to be rejected one by one."""
    most = max(map(len, finder.groups.values()), default=0)
    for group in finder.missing:
        texts = finder.groups[group]
        if 2 * len(texts) < most or group.role not in finder.missing_roles:
            continue
        text = min(texts)
        namesakes = _namesakes(finder, group, text)
        problem = f"the {group.role} is missing: {text} does not exist"
        if len(texts) > 1:
            problem += f", nor do the {len(texts) - 1:,} others,"
        problem += f" in {redact(finder.listing.root)} or its archives"
        if len(namesakes) > 1:
            problem += f". It is ambiguous, and could be {' or '.join(namesakes)}"
        fixes = [
            *_other_prefixes(finder, group, text, namesakes, selectors.get(group.role), choices),
            *_other_roots(finder.listing.root, text),
        ]
        if group.role == "source" and not extension_of(text) and choices.source is None:
            fixes.append(Fix("If that column names no files", {"source": ""}))
        if not fixes:
            problem += ". Download them, or say where they are with --root or --rename"
        raise Unclear(problem, fixes)


def _namesakes(finder: Finder, group: Group, text: str) -> list[str]:
    """Files of the same name, or with an extension added, that are of the same split and side."""
    name = posixpath.basename(text)
    found: dict[tuple[Copy, ...], str] = {}  # An archive's member has two paths.
    for path in finder.files:
        base = posixpath.basename(path)
        is_alike = base == name or (file_kind(base) in PICTURES and without_extension(base) == name)
        if is_alike and finder.may_be(group, text, path) and path not in finder.used:
            found.setdefault(tuple(finder.files[path]), path)
    ranked = sorted(found.values(), key=lambda path: (len(_prefixes(text, path)[0]), path))
    return ranked[:_MOST_NAMESAKES]


def _prefixes(text: str, path: str) -> tuple[str, str]:
    """The folders of each, up to those that they end in alike."""
    old, new = text.split("/")[:-1], path.split("/")[:-1]
    while old and new and old[-1] == new[-1]:
        del old[-1], new[-1]
    return "".join(f"{part}/" for part in old), "".join(f"{part}/" for part in new)


def _other_prefixes(
    finder: Finder,
    group: Group,
    text: str,
    namesakes: list[str],
    selector: str | None,
    choices: Choices,
) -> Iterator[Fix]:
    others = [own for own in finder.groups if own.role != group.role]
    if any(text in finder.groups[own] for own in others if own in finder.missing):
        return  # Two roles have one name, so no one prefix suits both.
    for path in namesakes:
        old, new = _prefixes(text, path)
        ending = posixpath.basename(path).removeprefix(posixpath.basename(text))
        purpose = f"If it is {path}"
        if not ending and (old or all(own in finder.missing for own in others)):
            yield Fix(purpose, {"rename": {**(choices.rename or {}), old: new}})
        elif selector and not old and re.fullmatch(r"[^{}]+", selector):
            yield Fix(purpose, choices.choosing(group.role, f"{new}{{{selector}}}{ending}"))


def _other_roots(root: str, text: str) -> Iterator[Fix]:
    above = os.path.dirname(root)
    for folder in dict.fromkeys((above, os.path.dirname(above), os.getcwd())):
        if os.path.exists(os.path.join(folder, text)):
            yield Fix(f"If the paths start from {folder}", {"root": folder})
