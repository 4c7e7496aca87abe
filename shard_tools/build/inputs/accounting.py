"""Lists what the input holds that was not used, and stops if the samples needed it."""

import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from shard_tools.build.draft import Choices
from shard_tools.build.inputs.archives import is_archive_name
from shard_tools.build.inputs.listing import (
    CAPTION_EXTENSIONS,
    TABLE_EXTENSIONS,
    Listing,
    extension_of,
    is_bookkeeping,
    is_hidden,
    table_names,
)
from shard_tools.build.inputs.pieces import Input
from shard_tools.build.mapping import FILE_EXTENSIONS, check_spare, words
from shard_tools.build.presets import AFTER_WORDS, SOURCE_WORDS
from shard_tools.build.write.survey import Survey
from wdsloader import DataError
from wdsloader.storage import Storage, file_name, is_remote, parent, redact

_PROMPT_WORDS = {"prompt", "prompts", "caption", "captions", "instructions", "text", "txt"}
_NAMED = 3  # of the files of one kind in one folder
_LOOKED_AT = 200  # files of an unused folder


class Unused(NamedTuple):
    """`total` files of one kind in one place, such as `names`; or a folder with such files."""

    place: str
    names: list[str]
    total: int = 0  # 0 for a whole folder

    def __str__(self) -> str:
        if not self.total:
            return f"the folder {self.place}"
        more = f" and {self.total - _NAMED:,} more like them" * (self.total > _NAMED)
        return f"{', '.join(self.names)}{more} in {self.place}"


def find_unused(input: Input, storage: Storage, out: str) -> list[Unused]:
    """In the input's folders, beside its tables and tars, under its roots and in its archives."""
    finders, unused = input.finders, []
    used = input.used | {
        url for source in input.sources for archive in source.archives for url in archive.urls
    }
    above = {folder for url in {*map(parent, used), *finders} for folder in _upwards(url)}
    roots = {*finders, *(source.folder for source in input.sources if source.folder)}
    packed = {source.folder or "" for source in input.sources if source.is_named}
    roots -= packed
    beside = {parent(url) for source in input.sources for url in source.named} - roots

    def is_used(url: str) -> bool:
        return (
            url in used
            or url in above
            or any(
                finder.uses(url[len(root) + 1 :])
                for root, finder in finders.items()
                if url.startswith(f"{root}/")
            )
        )

    def look(listing: Listing, folder: str) -> None:
        seen.add(listing.url(folder))
        files, folders = listing.children(folder)
        left = (file_name(name) for name in files if not is_used(listing.url(name)))
        unused.extend(_grouped((redact(listing.url(folder)), name) for name in left))
        for name in folders:
            if not is_used(url := listing.url(name)):
                inside = list(itertools.islice(listing.walk(name), _LOOKED_AT))
                unused.extend([Unused(redact(url), inside)] if inside else [])
            elif url not in seen:
                look(listing, name)

    seen: set[str] = set()
    for root in sorted(roots | beside | packed):
        with suppress(OSError, DataError):  # It can't be listed, as over HTTP.
            if root in packed or (root in beside and is_remote(root)):
                # An archive may lie among anything, and a remote table in a vast bucket.
                left = [file_name(url) for url in storage.list_folder(root) if not is_used(url)]
                left = table_names(left) if root in packed else left
                unused += _grouped((redact(root), name) for name in left if not is_hidden(name))
            elif root not in seen:
                look(finders[root].listing if root in finders else Listing(storage, root, out), "")
    tables = {name for source in input.sources for name in source.used}
    for finder in finders.values():
        unused += _grouped(
            (redact(finder.listing.url(archive)), name)
            for archive, name, path in finder.unused_members()
            if path not in tables
        )
    return unused


def _upwards(folder: str) -> Iterator[str]:
    while folder:
        yield folder
        folder = folder.rpartition("/")[0]


def _grouped(files: Iterable[tuple[str, str]]) -> list[Unused]:
    counts: Counter[tuple[str, ...]] = Counter()
    names: dict[tuple[str, ...], list[str]] = {}
    for place, name in files:
        if not is_bookkeeping(name):
            extension = extension_of(name)
            # Tables and archives are few, and each one matters.
            is_own = is_archive_name(name) or extension in set(TABLE_EXTENSIONS) - {"json"}
            folder = "/".join(p for p in name.split("/")[:-1][:2] if not any(map(str.isdigit, p)))
            kind = place, folder, name if is_own else extension
            counts[kind] += 1
            if counts[kind] <= _NAMED:
                names.setdefault(kind, []).append(name)
    return [Unused(kind[0], names[kind], count) for kind, count in counts.items()]


def check_nothing_lacks(
    input: Input, survey: Survey, unused: list[Unused], choices: Choices
) -> None:
    """Raise if no sample has a source, or a prompt, and something unused looks like one."""
    lacking = [
        role
        for role in ("source", "prompt")
        if getattr(choices, role) is None and not survey.entries[role].any()
    ]
    asked = {"src": choices.source, "txt": input.roles.get("prompt")} | dict(choices.fields)
    for member, name in asked.items():
        is_found = any(found.startswith(f"member {member}") for found in survey.tally.counts)
        if name and re.search(r"[.:[{]", name) and not is_found:
            raise DataError(f"no row has anything at {name}. Mend that selector, or leave it out.")
    named, others = (survey.tally.counts[name] for name in ("alone_like_a_source", "alone"))
    if "source" in lacking and input.kind in ("folder", "tars") and 0 < others <= 3 * named:
        raise DataError(
            f"no sample has a source, but {named:,} of the {named + others:,} pictures are named "
            "like one, and would be trained on as targets. Put the pairs into two folders, src "
            'and tgt, or list them in a table. Give --source "" if there is no source.'
        )
    if input.kind == "tars":  # Their members have any names, so only bare pictures surely lack.
        lacking = [] if survey.tally.counts["several_members"] else lacking
    elif "target" in input.roles:
        spare = {name: min(looks) for name, looks in survey.tally.spare.items()}
        found = [*input.roles.values(), *spare]
        check_spare(lacking, spare, input.roles["target"], found, "the input", "column")
    visible = (item for item in unused if not all(map(is_hidden, item.names)))
    for role, item in itertools.product(lacking, visible):
        if _looks_like_sources(item) if role == "source" else _looks_like_prompts(item, input.kind):
            raise DataError(
                f"no sample has a {role}, and this was not used: {item}. If it is a table, give "
                f'it as the input. Name the {role} with --{role}, or give --{role} "" if there '
                "is none."
            )


def _looks_like_sources(item: Unused) -> bool:
    pictures = [n for n in item.names if extension_of(n) in FILE_EXTENSIONS or is_archive_name(n)]
    is_plenty = pictures and (item.total != 1 or is_archive_name(pictures[0]))
    found = words(posixpath.basename(item.place) if not item.total else item.names[0])
    return bool(is_plenty and found & SOURCE_WORDS and not found & AFTER_WORDS)


def _looks_like_prompts(item: Unused, kind: str) -> bool:
    """Beside a table, other tables and a stray note are usual."""
    extensions = [extension_of(name) for name in item.names if not is_bookkeeping(name)]
    captions = sum(extension in CAPTION_EXTENSIONS for extension in extensions)
    if kind != "folder" and not item.total and not words(file_name(item.place)) & _PROMPT_WORDS:
        return False
    if kind == "tables":
        return captions > 1
    return captions > (kind == "tars") or not set(extensions).isdisjoint(TABLE_EXTENSIONS)


def unused_columns(survey: Survey) -> Iterator[str]:
    for name, looks in survey.tally.spare.items():
        if "replaced" in looks:
            yield f"the member {name!r} is replaced by the chosen prompt"
        elif "unmatched" in looks:
            yield f"the side table {name} lacks samples of its tar, or has no column 'key'"
        elif name not in survey.tally.kinds or looks & {"file", "nested"}:
            yield (
                f"the column {name!r} is not copied into the shards; "
                f"--field NAME={name} would do that"
            )
