"""Reads the samples of existing shards, with their columns and their side tables."""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import yaml
from braceexpand import braceexpand

from shard_tools.build.cells import File
from shard_tools.build.choices import Choices
from shard_tools.build.mapping import ROLES, RowMapping
from shard_tools.build.roles.chooser import choose_roles
from shard_tools.build.roles.names import sides
from shard_tools.build.roles.presets import TAR_PRESETS
from shard_tools.build.roles.profile import InputColumn
from shard_tools.build.row_draft import FilePart, RowDraft
from shard_tools.build.splits import split_of
from shard_tools.inspect.usual_fields import shape_fields
from shard_tools.tables.formats import Row, parquet_rows, python_values
from wdsloader import DataError
from wdsloader.dataset.format.find_index import find_index, index_url
from wdsloader.dataset.format.index import OWN_COLUMNS, ShardIndex
from wdsloader.dataset.format.manifest import MANIFEST_NAME
from wdsloader.dataset.format.scan import scan_shard
from wdsloader.dataset.format.shapes import leading_shapes
from wdsloader.dataset.resolve.paths import locate
from wdsloader.dataset.resolve.resolver import open_set
from wdsloader.dataset.select.prompts import has_mended_prompts
from wdsloader.dataset.select.where import Filter, parse_where
from wdsloader.fields.field import Layout
from wdsloader.fields.member_matching import describe_suffixes
from wdsloader.media.members import Member, is_pickle
from wdsloader.storage import Storage, file_name, is_remote, join, parent, redact
from wdsloader.storage.local.files import read_at

_INNER_ARRAY = re.compile(r"(^|\.)(safetensors|npz|ten|tenbin|tb)(\.gz)?:")


@dataclass
class Tars:
    """`places` are as the loader takes them. The rest is what Energon's files say of them."""

    places: list[str]
    stated: Mapping[str, str] = field(default_factory=dict)  # a selector for each role
    excluded: Sequence[str] = ()  # a shard's URL, "/", and a key
    held_out: Sequence[str] = ()


def side_table(url: str) -> str:
    """Where img2dataset and video2dataset keep the columns of a tar."""
    return url.removesuffix(".tar") + ".parquet"


def tar_pieces(storage: Storage, tars: Tars, choices: Choices) -> Iterator["TarPiece"]:
    places = tars.places

    def piece(url: str, *stored: Any) -> TarPiece:
        files = [url] if url.startswith("pipe:") else [url, index_url(url), side_table(url)]
        versions = [info and info.version for info in map(storage.stat, files)]
        excluded = [e.removeprefix(f"{url}/") for e in tars.excluded if e.startswith(f"{url}/")]
        return TarPiece(url, versions, choices, tars.stated, excluded, storage, *stored)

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
    is_mended = has_mended_prompts(storage, data)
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
            yield piece(tar.file, data.manifest.number, table, source >= 0, is_mended)


@dataclass
class TarPiece:
    url: str
    versions: list[str | None]  # of the tar, its index and its side table
    choices: Choices
    stated: Mapping[str, str]
    excluded: list[str]  # keys, or rows as older Energon has them
    storage: Storage = field(repr=False)
    set_version: int = 0
    table: pa.Table | None = field(default=None, repr=False)  # in place of the index's columns
    keep: np.ndarray | None = field(default=None, repr=False)
    is_mended: bool = False  # whether the column `prompt` hides the member `txt`

    def drafts(self) -> Iterator[RowDraft]:
        is_unindexed = is_remote(self.url) and not self.versions[1]
        index = (scan_shard if is_unindexed else find_index)(self.storage, self.url)
        mapping = self._mapping(index.layouts)
        return mapping.drafts(self._rows(index, mapping))

    def _rows(self, index: ShardIndex, mapping: RowMapping) -> Iterator[Row]:
        table = index.table.select(index.columns) if self.table is None else self.table
        # What these said of the old members would be untrue of the ones that take their names.
        moved = [role for role in ("source", "target") if _is_moved(role, mapping)]
        stale = {f"{role}_{end}" for role in moved for end in ("path", "hash")}
        columns = {n: python_values(table[n]) for n in table.column_names if n not in stale}
        side, was_built = self._side_rows(), "target_hash" in table.column_names
        in_place = os.path.isfile(self.url) and not index.tar.packed
        reads_json = any("json" in selector for selector in mapping.selectors.values())
        rows = range(len(index)) if self.keep is None else np.flatnonzero(self.keep).tolist()
        with self.storage.unpacked(self.url) as (file, _):

            def cell(key: str, member: Member) -> File:
                path = None if was_built else f"{key}.{member.suffix}"
                if in_place and not (reads_json and member.kind == "json"):
                    return File(FilePart(self.url, member.offset, member.length), path)
                return File(read_at(file.fileno(), member.offset, member.length), path)

            for row in rows:
                if (key := index.key(row)) in self.excluded or str(row) in self.excluded:
                    continue
                place = f"{file_name(self.url)}, sample {key}"
                # A named tensor is listed like a member, but is a part of one.
                members = [m for m in index.members(row) if not _INNER_ARRAY.search(m.suffix)]
                if fault := _fault(key, members):
                    yield Row(place, {}, fault)
                    continue
                values = side.get(key, {}) | {name: own[row] for name, own in columns.items()}
                cells = {member.suffix: cell(key, member) for member in members}
                copied = dict(values)
                if self.is_mended and (mended := str(copied.pop("prompt", None) or "")).strip():
                    cells["txt"] = File(mended.encode())
                yield Row(place, copied | {"column": values} | cells | {"__key__": key})

    def _side_rows(self) -> dict[str, dict[str, Any]]:
        has_side_table = self.versions[2:] and self.versions[2]
        rows = parquet_rows(self.storage, side_table(self.url)) if has_side_table else ()
        return {
            str(row.values.get("key")): {
                n: v for n, v in row.values.items() if n not in OWN_COLUMNS
            }
            for row in rows
        }

    def _mapping(self, layouts: list[Layout]) -> RowMapping:
        """Members keep their names, but for those that an option, a preset or Energon picks."""
        choices = self.choices
        suffixes = sorted({slot.suffix for layout in layouts for slot in layout})
        known = next((one.roles for one in TAR_PRESETS if set(one.columns) <= set(suffixes)), {})
        given = {role: getattr(choices, role) for role in ROLES}
        asked = {"key": "__key__", **known, **self.stated}
        asked |= {role: old for role, old in given.items() if old is not None} | dict(
            choices.fields
        )
        selectors = {}
        for new, old in asked.items():
            wanted = set(re.split("[;|]", old.lower()))  # Energon lists alternatives so.
            found = [suffix for suffix in suffixes if wanted & {suffix, suffix.rpartition(".")[0]}]
            is_inner = re.split(r"[:\[]", old)[0] in (*suffixes, "column")
            if old and suffixes and not (found or is_inner or new in ROLES[3:]):
                raise DataError(
                    f"{redact(self.url)}: no sample has the member {old!r}. "
                    f"The members found are {describe_suffixes(layouts)}."
                )
            selectors[new] = "|".join(found) or old
        roles = {role: selectors.pop(role) for role in ROLES if role in selectors}
        split = split_of("/".join(redact(self.url).split("/")[-2:]), by_file_name=True)
        return RowMapping(
            {role: selector for role, selector in roles.items() if selector},
            {name: selector for name, selector in selectors.items() if selector},
            split=split,
        )


def _is_moved(role: str, mapping: RowMapping) -> bool:
    own = {"source": "src.", "target": "tgt."}[role]
    return not mapping.roles.get(role, own).startswith(own)


def _fault(key: str, members: list[Member]) -> str | None:
    if faulty := [m for m in members if m.fault and not is_pickle(m.suffix)]:
        return f"has a member that can't be used: {faulty[0].suffix} {faulty[0].fault}"
    if len(members) == 1 and "source" in sides(posixpath.dirname(key)):
        return "is a lone picture in a folder of sources: unpack the tar, and build that folder"
    return None


def energon_tars(storage: Storage, folder: str) -> Tars | None:
    """Megatron-Energon lists its splits, and what each member is, in `.nv-meta`."""
    urls = [join(folder, f".nv-meta/{name}.yaml") for name in ("split", "dataset")]
    splits, dataset = storage.read_files(urls, 2**26)
    if splits is None:
        return None
    try:
        stated = yaml.safe_load(splits)
        parts = {name: part for name, part in stated["split_parts"].items() if part}
        names = [name for part in parts.pop("train") for name in braceexpand(part)]
        excluded = [
            join(folder, n) for one in stated.get("exclude") or () for n in braceexpand(one)
        ]
        members = dict(yaml.safe_load(dataset or "{}").get("field_map") or {})
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, ValueError) as error:
        raise DataError(f"{redact(urls[0])}: it names no train split ({error!r})") from None
    columns = [InputColumn(name, member) for name, member in members.items()]
    selectors = choose_roles(columns, Choices()).selectors
    shards = [url for name in names if (url := join(folder, name)) not in excluded]
    return Tars(shards, selectors, excluded, list(parts))
