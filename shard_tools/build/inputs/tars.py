"""Reads the samples of existing shards, with their columns and their side tables."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from shard_tools.build.draft import Choices, Content, FilePart, RowDraft
from shard_tools.build.inputs import cells
from shard_tools.build.inputs.expressions import select
from shard_tools.build.inputs.rows import window_of
from shard_tools.build.mapping import FILE_EXTENSIONS, assign_roles
from shard_tools.build.presets import TAR_LAYOUTS
from shard_tools.inspect.opening import shape_fields
from shard_tools.tables.column_kinds import is_scalar
from shard_tools.tables.formats import parquet_rows, python_values
from wdsloader import DataError
from wdsloader.dataset.format.find_index import find_index, index_url
from wdsloader.dataset.format.index import OWN_COLUMNS, Layout
from wdsloader.dataset.format.manifest import MANIFEST_NAME
from wdsloader.dataset.format.scan import scan_shard
from wdsloader.dataset.format.shapes import leading_shapes
from wdsloader.dataset.locate import locate
from wdsloader.dataset.origin import open_set
from wdsloader.dataset.where import Filter, parse_where
from wdsloader.errors import SampleFault
from wdsloader.fields.member_matching import describe_suffixes
from wdsloader.media.members import Member, is_pickle
from wdsloader.media.text import decode_json
from wdsloader.storage import Storage, file_name, is_remote, join, parent, redact
from wdsloader.storage.local.files import read_at

_INNER_ARRAY = re.compile(r"(^|\.)(safetensors|npz|ten|tenbin|tb)(\.gz)?:")
_MEMBERS = {"source": "src", "target": "tgt", "prompt": "txt", "mask": "mask"}


def side_table(url: str) -> str:
    """Where img2dataset and video2dataset keep the columns of a tar."""
    return url.removesuffix(".tar") + ".parquet"


def tar_pieces(
    storage: Storage, places: Sequence[str], choices: Choices, stated: Mapping[str, str]
) -> Iterator["TarPiece"]:
    """`stated` says what each member is, in the publisher's words."""
    roles = assign_roles(stated, Choices())
    names = {_MEMBERS[role]: stated[name] for role, name in roles.single.items() if role != "key"}
    names |= {f"ref{number}": stated[name] for number, name in enumerate(roles.references)}

    def piece(url: str, *stored: Any) -> TarPiece:
        files = [url] if url.startswith("pipe:") else [url, index_url(url), side_table(url)]
        versions = [info and info.version for info in map(storage.stat, files)]
        return TarPiece(url, versions, choices, names, storage, *stored)

    located = locate(storage, list(places))
    folders = {parent(url) for url in located.shards if not url.startswith("pipe:")}
    manifests = (storage.stat(join(folder, MANIFEST_NAME)) for folder in folders)
    if not (choices.where or located.manifest or any(manifests)):
        yield from map(piece, located.shards)  # Each worker then indexes its own.
        return
    # A set's version knows which samples were removed, and has the newest columns.
    data = open_set(storage, list(places))
    leading = shape_fields(data.layouts)
    where = Filter(parse_where(choices.where), located.label)
    where.check(data.columns)
    for shard in data.contents(storage):
        own = data.places([shard.number])
        columns = dict(zip(shard.table.column_names, shard.table.columns, strict=True))
        shapes = None
        if where.needs_shapes and len(own):
            shapes = leading_shapes(data.shapes(storage, own), leading)
        kept = np.flatnonzero(where.keeps(columns, shapes, ~shard.removed))
        for positions, tar, index, rows in data.indexed(storage, own[kept]):
            source = np.full(len(index), -1)  # for each row of the tar, the one in the shard
            source[rows] = kept[positions]
            table = shard.table.drop_columns("key").take(pa.array(source, mask=source < 0))
            yield piece(tar.file, data.manifest.number, table, source >= 0)


@dataclass
class TarPiece:
    url: str
    versions: list[str | None]  # of the tar, its index and its side table
    choices: Choices
    stated: Mapping[str, str]
    storage: Storage = field(repr=False)
    set_version: int = 0
    table: pa.Table | None = field(default=None, repr=False)  # in place of the index's columns
    keep: np.ndarray | None = field(default=None, repr=False)
    excluded: tuple[str, ...] = ()  # keys, or rows as older Energon has them

    @property
    def has_side_table(self) -> bool:
        return bool(self.versions[2:] and self.versions[2])

    def drafts(self) -> Iterator[RowDraft]:
        is_unindexed = is_remote(self.url) and not self.versions[1]
        index = (scan_shard if is_unindexed else find_index)(self.storage, self.url)
        renamed, selectors = self._plan(index.layouts)
        table = index.table.select(index.columns) if self.table is None else self.table
        # What these said of the old members would be untrue of the ones that take their names.
        moved = [(old, new) for old, new in renamed.items() if old[:4] != new[:4]]
        stale = {role for role, own in _MEMBERS.items() for _, new in moved if new == f"{own}.*"}
        columns = {
            name: python_values(table[name])
            for name in table.column_names
            if name not in {f"{role}_{end}" for role in stale for end in ("path", "hash")}
        }
        side = self._side_rows()
        in_place = os.path.isfile(self.url) and not index.tar.packed
        with self.storage.unpacked(self.url) as (file, _):

            def content(member: Member) -> Content:
                if in_place and not (selectors and member.kind == "json"):
                    return FilePart(self.url, member.offset, member.length)
                return read_at(file.fileno(), member.offset, member.length)

            for row in (
                range(len(index)) if self.keep is None else np.flatnonzero(self.keep).tolist()
            ):
                if (key := index.key(row)) in self.excluded or str(row) in self.excluded:
                    continue
                place = f"{file_name(self.url)}, sample {key}"
                # A named tensor is listed like a member, but is a part of one.
                members = [m for m in index.members(row) if not _INNER_ARRAY.search(m.suffix)]
                try:
                    if faulty := [m for m in members if m.fault and not is_pickle(m.suffix)]:
                        raise SampleFault(f"{faulty[0].suffix} {faulty[0].fault}")
                    values = side.get(key, {}) | {name: v[row] for name, v in columns.items()}
                    contents = {member.suffix: content(member) for member in members}
                    yield self._draft(place, key, contents, values, renamed, selectors)
                except SampleFault as fault:
                    yield RowDraft(place, fault=str(fault))

    def _draft(
        self,
        place: str,
        key: str,
        contents: dict[str, Content],
        values: dict[str, Any],
        renamed: dict[str, str],
        selectors: dict[str, str],
    ) -> RowDraft:
        new = {*renamed.values(), *selectors}
        replaced = [s for s in contents if s == "txt" and s in new and s not in renamed]
        names = {s: renamed.get(s, s) for s in contents if s not in replaced}
        members = {name: contents[suffix] for suffix, name in names.items()}
        if len(members) < len(names):
            raise SampleFault("the sample has two members that get one name")
        row = values | {
            suffix: decode_json(data, suffix)
            for suffix, data in contents.items()
            if selectors and suffix.endswith("json") and isinstance(data, bytes)
        }
        for name, selector in selectors.items():
            value = _select(row, selector)
            if name == "txt" and not (prompts := cells.prompt_members(value, members.get("json"))):
                raise SampleFault(f"the sample has no prompt: it lacks {selector}")
            if name == "txt":
                members |= prompts
            elif name not in ("start", "end"):
                members |= {n: file.content for n, file in cells.field_members(name, value).items()}
        spare = {name: "nested" for name, value in values.items() if not is_scalar(value)}
        if self.has_side_table and not values:
            spare[file_name(side_table(self.url))] = "unmatched"
        was_built = "target_hash" in values
        return RowDraft(
            place,
            key,
            members,
            {name: value for name, value in values.items() if name not in spare},
            paths={} if was_built else {name: f"{key}.{old}" for old, name in names.items()},
            window=window_of(*(_select(row, selectors.get(end, "")) for end in ("start", "end"))),
            spare=spare | dict.fromkeys(replaced, "replaced"),
        )

    def _side_rows(self) -> dict[str, dict[str, Any]]:
        rows = parquet_rows(self.storage, side_table(self.url)) if self.has_side_table else ()
        return {
            str(row.values.get("key")): {
                n: v for n, v in row.values.items() if n not in OWN_COLUMNS
            }
            for row in rows
        }

    def _plan(self, layouts: list[Layout]) -> tuple[dict[str, str], dict[str, str]]:
        """Members keep their names, except those that an option or a known layout picks.

        Returns their new names by suffix, and the selectors for values in JSON or in columns.
        """
        choices, renamed = self.choices, {}
        suffixes = {slot.suffix for layout in layouts for slot in layout}
        known = next((x.roles for x in TAR_LAYOUTS if suffixes.issuperset(x.columns)), {})
        asked = {_MEMBERS[role]: name for role, name in known.items()} | dict(self.stated)
        given = {"src": choices.source, "tgt": choices.target, "txt": choices.prompt}
        asked |= {new: old for new, old in given.items() if old is not None} | dict(choices.fields)
        selectors = {end: name for end in ("start", "end") if (name := getattr(choices, end))}
        for new, old in asked.items():
            # Energon lists alternatives with semicolons.
            wanted = set(old.lower().split(";")) if old else set()
            found = [s for s in suffixes if wanted & {s, s.rpartition(".")[0]}]
            for suffix in found:
                extension = suffix.rpartition(".")[2]
                ending = "*" if extension in FILE_EXTENSIONS else extension
                renamed[suffix] = new if "." in new or new in ("txt", "json") else f"{new}.{ending}"
            if wanted and not found and suffixes:
                if new in ("src", "tgt") or _split(old)[0] not in {*suffixes, "column"}:
                    raise DataError(
                        f"{redact(self.url)}: no sample has the member {old!r}. "
                        f"The members found are {describe_suffixes(layouts)}."
                    )
                selectors[new] = old
        return renamed, selectors


def _split(selector: str) -> tuple[str, str]:
    """`meta.json:turns[0]` as the member, and the way into it."""
    cut = min((at for at in map(selector.find, ":[") if at >= 0), default=len(selector))
    return selector[:cut], selector[cut:]


def _select(row: Mapping[str, Any], selector: str) -> Any:
    name, rest = _split(selector)
    return select({"value": row if name == "column" else row.get(name)}, f"value{rest}")
