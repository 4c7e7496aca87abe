"""Writes what is known of each sample of a data set as one Parquet table."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shard_tools.cli.conditions import WhereOption
from shard_tools.cli.console import counted
from shard_tools.inspect.opening import present_fields
from shard_tools.inspect.reading import chosen_samples, measured_fields, member_places
from wdsloader import Field
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.format.shapes import stored_shapes
from wdsloader.dataset.origin import open_set
from wdsloader.dataset.shards import Place, absolute
from wdsloader.dataset.table import Table
from wdsloader.errors import SampleFault
from wdsloader.fields.field import FieldsOption, parse_fields
from wdsloader.media.members import Member
from wdsloader.media.text import decode_json, decode_text
from wdsloader.storage import ByteRange, Storage, redact

_SHAPE = {"height": pa.int32(), "width": pa.int32(), "frames": pa.int32(), "seconds": pa.float32()}
_OWN = {"shard": pa.string(), "key": pa.string(), "prompt": pa.string(), **_SHAPE}
_GROUP_ROWS = 2**16


@dataclass
class ExportResult:
    table: str
    samples: int = 0
    columns: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def export(
    data: Place | Sequence[Place],
    table: Place,
    *,
    where: WhereOption = None,
    fields: FieldsOption | None = None,
    index: Place | None = None,
    version: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> ExportResult:
    """Write a row for each sample: shard, key, prompt, height, width, frames, seconds and columns.

    `fields` says which members give the shape and the prompt, as the loader's does.
    """
    storage, url = Storage(storage_options), absolute(table)
    if not url.lower().endswith(".parquet") or url.endswith(".index.parquet"):
        raise ValueError(
            f"the table is Parquet, so give it a name such as samples.parquet: {table}"
        )
    source = open_set(storage, data, version=version, index=index)
    result, types = ExportResult(redact(url)), _column_types(storage, source)
    names = {name: f"table_{name}" if name in _OWN else name for name in types}
    names = {
        name: f"_{new}" if new != name and new in types else new for name, new in names.items()
    }
    schema = pa.schema(_OWN | {names[name]: type for name, type in types.items()})
    result.notes += [
        f"the column {n!r} is written as {new!r}" for n, new in names.items() if n != new
    ]
    leading, prompts = measured_fields(source, fields), _Prompts(storage, source, fields)

    def parts() -> Iterator[pa.Table]:
        for number, tar, found in chosen_samples(storage, source, where, leading):
            shard, shapes = source.shards[number], stored_shapes(found, leading)
            columns = {names[name]: found.table[name] for name in found.columns} | {
                "shard": pa.repeat(shard.record.path, len(found)),
                "key": found.table["key"],
                "prompt": pa.array(prompts.read(tar.file, found), pa.string()),
                **{n: pa.array(shapes[n].copy(), mask=shapes["frames"] == 0) for n in _SHAPE},
            }
            result.samples += len(found)
            absent = pa.nulls(len(found))
            yield pa.table({name: columns.get(name, absent) for name in schema.names}).cast(schema)

    with tempfile.TemporaryDirectory() as scratch:
        _write(path := os.path.join(scratch, "table.parquet"), schema, parts())
        storage.put_file(path, url)
    if prompts.unreadable:
        result.notes.append(f"{counted(prompts.unreadable, 'prompt')} could not be read")
    result.columns = {column.name: str(column.type) for column in schema}
    return result


def _column_types(storage: Storage, data: Table) -> dict[str, pa.DataType]:
    """One type for each column, though appended shards may have a wider one or none."""
    schemas = [pa.schema([])]
    for group in data.groups():
        columns = data.read_columns(storage, data.places(group))
        told = {n: c.type if c.null_count < len(c) else pa.null() for n, c in columns.items()}
        schemas.append(pa.schema(told))
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    return {column.name: column.type for column in schema if column.name != "key"}


def _write(path: str, schema: pa.Schema, parts: Iterator[pa.Table]) -> None:
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        held, rows = [schema.empty_table()], 0
        for part in parts:
            if rows >= _GROUP_ROWS:
                writer.write_table(pa.concat_tables(held))
                held, rows = [], 0
            held.append(part)
            rows += len(part)
        writer.write_table(pa.concat_tables(held))


class _Prompts:
    """The stored prompts. Those in a column are exported with the other columns."""

    def __init__(self, storage: Storage, data: Table, fields: FieldsOption | None) -> None:
        given = parse_fields(fields).get("prompt")
        wanted = Field("txt") if given is None or given.is_column else given
        self._field = present_fields({"prompt": wanted}, data.layouts).get("prompt")
        self._storage, self.unreadable = storage, 0

    def read(self, url: str, index: ShardIndex) -> list[str | None]:
        prompts: list[str | None] = [None] * len(index)
        if self._field is None:
            return prompts
        places = member_places(index, self._field)
        rows = np.flatnonzero(places >= 0).tolist()
        members = [index.members(row)[places[row] - index.starts[row]] for row in rows]
        tar = index.tar
        spans = [ByteRange(url, one.offset, one.length, tar.size, tar.packed) for one in members]
        for row, member, pending in zip(rows, members, self._storage.fetch(spans), strict=True):
            try:
                prompts[row] = _decode_prompt(bytes(pending.result()), member, self._field.path)
            except (SampleFault, LookupError, TypeError, ValueError):
                self.unreadable += 1
        return prompts


def _decode_prompt(data: bytes, member: Member, path: str) -> str:
    if member.kind != "json":
        return decode_text(data, member.suffix)
    value = decode_json(data, member.suffix)
    for step in filter(None, path.split(".")):
        value = value[int(step) if isinstance(value, list) else step]
    return str(value[0] if isinstance(value, list) else value)
