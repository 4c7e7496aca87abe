"""Writes what is known of each sample of a data set as one Parquet table."""

import os
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shard_tools.cli.conditions import WhereOption
from shard_tools.cli.console import counted
from shard_tools.inspect.chosen_samples import chosen_samples, measured_fields
from shard_tools.inspect.prompts import StoredPrompts
from wdsloader.dataset.format.shapes import stored_shapes
from wdsloader.dataset.resolve.resolver import open_set
from wdsloader.dataset.select.prompts import has_mended_prompts
from wdsloader.dataset.shards import PathOrUrl, absolute
from wdsloader.fields.field import FieldsOption, parse_fields
from wdsloader.storage import Storage, redact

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
    data: PathOrUrl | Sequence[PathOrUrl],
    table: PathOrUrl,
    *,
    where: WhereOption = None,
    fields: FieldsOption | None = None,
    index: PathOrUrl | None = None,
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
    result = ExportResult(redact(url))
    types = {name: source.column_type(storage, name) for name in source.columns}
    given = parse_fields(fields).get("prompt") if fields else None
    stored = None if given is None or given.is_column else given
    is_text = types.get("prompt") == pa.string()
    is_mended = given is None and is_text and has_mended_prompts(storage, source)
    if is_mended:
        del types["prompt"]
    names = {name: _free_name(name, types) for name in types}
    schema = pa.schema(_OWN | {names[name]: type for name, type in types.items()})
    result.notes += [
        f"the column {name!r} is written as {new!r}" for name, new in names.items() if name != new
    ]
    leading = measured_fields(source, fields)
    prompts = StoredPrompts(storage, source, stored)

    def parts() -> Iterator[pa.Table]:
        for number, tar, found in chosen_samples(storage, source, where, leading):
            texts = prompts.in_tar(tar, found)
            shapes = stored_shapes(found, leading)
            if is_mended:
                pairs = zip(found.table["prompt"].to_pylist(), texts, strict=True)
                texts = [mended if (mended or "").strip() else text for mended, text in pairs]
            columns = {new: found.table[name] for name, new in names.items()} | {
                "shard": pa.repeat(source.shards[number].record.path, len(found)),
                "key": found.table["key"],
                "prompt": pa.array(texts, pa.string()),
                **{n: pa.array(shapes[n].copy(), mask=shapes["frames"] == 0) for n in _SHAPE},
            }
            for column in schema:  # Arrow can't cast a column with no values to the type null.
                if column.type == pa.null():
                    columns[column.name] = pa.nulls(len(found))
            result.samples += len(found)
            yield pa.table({name: columns[name] for name in schema.names}).cast(schema)

    with tempfile.TemporaryDirectory() as scratch:
        path = os.path.join(scratch, "table.parquet")
        _write(path, schema, parts())
        storage.put_file(path, url)
    if prompts.unreadable:
        result.notes.append(f"{counted(prompts.unreadable, 'prompt')} could not be read")
    result.columns = {column.name: str(column.type) for column in schema}
    return result


def _free_name(name: str, taken: Collection[str]) -> str:
    if name not in _OWN:
        return name
    new = f"table_{name}"
    while new in taken:
        new = f"_{new}"
    return new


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
