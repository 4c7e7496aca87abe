"""A segment's files: one of shapes, and one of Parquet for each column."""

from collections.abc import Sequence
from typing import BinaryIO, TypeAlias

import pyarrow as pa

from wdsloader.dataset.format.column_types import common_type, type_of_values
from wdsloader.dataset.format.manifest import Manifest, Segment, StoredFile
from wdsloader.dataset.format.parquet import DAMAGE, open_parquet, to_parquet
from wdsloader.errors import DataError
from wdsloader.limits import MAX_INDEX_BYTES
from wdsloader.storage import ByteRange, FileChanged, Storage, join, redact
from wdsloader.storage.merging import neighbours

Values: TypeAlias = pa.Array | pa.ChunkedArray

SEGMENT_ROWS = 2**18  # Tables are read and written for about this many samples at a time.
_GROUP_ROWS = 8192  # what is unpacked to get one shard's captions
_READ_WHOLE = 2**19  # A smaller file costs less than the requests for its parts.
_JOINED_GAP, _LONGEST_READ = 2**17, 2**24


def column_bytes(values: Values) -> bytes:
    return to_parquet(pa.table({"value": values}), _GROUP_ROWS)


def read_column(
    storage: Storage,
    folder: str,
    manifest: Manifest,
    segment: Segment,
    name: str,
    rows: range | None = None,
) -> pa.ChunkedArray:
    """Successive rows of a segment's column, or all. It is null where the segment lacks it."""
    if rows is None:
        rows = range(segment.rows)
    if name not in segment.columns:
        return pa.chunked_array([pa.nulls(len(rows))])
    file = segment.columns[name]
    url = join(folder, file.path)
    if file.path in manifest.in_memory:
        return _read_rows(manifest.in_memory[file.path], url, segment, rows)
    if file.size > _READ_WHOLE and 2 * len(rows) <= segment.rows:
        try:
            with storage.open(url) as source:
                return _read_rows(source, url, segment, rows)
        except FileChanged:  # A purge has blanked some of its values.
            storage.forget(url)
    return _read_rows(_read_whole(storage, url), url, segment, rows)


def has_nulls(
    storage: Storage, folder: str, manifest: Manifest, segment: Segment, name: str
) -> bool:
    """Whether a segment's column may have any, by its file's footer."""
    if name not in segment.columns:
        return True
    file = segment.columns[name]
    url = join(folder, file.path)
    try:
        if file.path in manifest.in_memory:
            return _counts_nulls(manifest.in_memory[file.path])
        if file.size <= _READ_WHOLE:
            return _counts_nulls(_read_whole(storage, url))
        with storage.open(url) as source:
            return _counts_nulls(source)
    except (FileChanged, *DAMAGE):  # Reading its values then mends that, or names the fault.
        storage.forget(url)
        return True


def _counts_nulls(source: bytes | BinaryIO) -> bool:
    footer = open_parquet(source).metadata
    groups = (footer.row_group(number) for number in range(footer.num_row_groups))
    counted = (group.column(0).statistics for group in groups)
    return any(one is None or not one.has_null_count or one.null_count for one in counted)


def read_shapes(storage: Storage, folder: str, manifest: Manifest, file: StoredFile) -> bytes:
    if file.path in manifest.in_memory:
        return manifest.in_memory[file.path]
    return _read_whole(storage, join(folder, file.path))


def _read_whole(storage: Storage, url: str) -> bytes:
    data = storage.read_file(url, MAX_INDEX_BYTES)
    if data is None:
        raise DataError(
            f"{redact(url)}: this file of the data set is missing. Copy the folder whole, and "
            "clean up only versions that no job reads."
        )
    return data


def _read_rows(
    source: bytes | BinaryIO, url: str, segment: Segment, rows: range
) -> pa.ChunkedArray:
    first, last = rows.start // _GROUP_ROWS, -(-rows.stop // _GROUP_ROWS)
    try:
        stored = open_parquet(source)
        if stored.metadata.num_rows != segment.rows:
            raise ValueError(f"it has {stored.metadata.num_rows:,} rows, not {segment.rows:,}")
        values = stored.read_row_groups(range(first, last), use_threads=False)["value"]
    except DataError:
        raise
    except DAMAGE as error:
        raise DataError(f"{redact(url)}: the column file is damaged ({error})") from None
    return values.slice(rows.start - first * _GROUP_ROWS, len(rows))


def read_ranges(storage: Storage, wanted: Sequence[ByteRange]) -> list[memoryview]:
    """Thousands of small ranges in few reads."""
    order = sorted(range(len(wanted)), key=wanted.__getitem__)
    spans = [(wanted[n].url, wanted[n].offset, wanted[n].offset + wanted[n].length) for n in order]
    runs, joined = neighbours(spans, _JOINED_GAP, _LONGEST_READ), []
    for run in runs:
        first = wanted[order[run.start]]
        stop = max(spans[number][2] for number in run)
        joined.append(first._replace(length=stop - first.offset))
    views = {}
    for run, whole, pending in zip(runs, joined, storage.fetch(joined), strict=True):
        data = memoryview(pending.result())
        for number in run:
            _, start, stop = spans[number]
            views[order[number]] = data[start - whole.offset : stop - whole.offset]
    return [views[position] for position in range(len(wanted))]


def concatenate(name: str, parts: Sequence[Values]) -> pa.ChunkedArray:
    """One column from parts, whose types may differ as whole numbers and fractions do."""
    kind = parts[0].type if parts else pa.null()
    if any(part.type != kind for part in parts):
        kind = common_type(name, map(type_of_values, parts))
        parts = [_as_type(part, kind) for part in parts]
    chunks = [chunk for part in parts for chunk in getattr(part, "chunks", [part])]
    return pa.chunked_array(chunks, kind)


def _as_type(values: Values, kind: pa.DataType) -> Values:
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    return values.cast(kind, safe=False)
