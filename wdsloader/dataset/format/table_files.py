"""A segment's files: one of shapes, and one of Parquet for each column. They never change."""

import hashlib
from collections.abc import Sequence
from contextlib import nullcontext

import pyarrow as pa

from wdsloader.dataset.format.manifest import StoredFile
from wdsloader.dataset.format.parquet import DAMAGE, open_parquet, to_parquet
from wdsloader.dataset.versions.history import COLUMNS
from wdsloader.errors import DataError
from wdsloader.limits import MAX_INDEX_BYTES
from wdsloader.storage import ByteRange, Storage, join, redact

_GROUP_ROWS = 8192  # what is unpacked to get one shard's captions
_READ_WHOLE = 2**19  # A smaller file costs less than the requests for its parts.
_JOINED_GAP, _LONGEST_READ = 2**17, 2**24


def write_shapes(storage: Storage, folder: str, data: bytes) -> StoredFile:
    return _write(storage, folder, "shapes-{}.bin", data)


def write_column(storage: Storage, folder: str, values: pa.ChunkedArray) -> StoredFile:
    data = to_parquet(pa.table({"value": values}), _GROUP_ROWS)
    return _write(storage, folder, COLUMNS + "/{}.parquet", data)


def _write(storage: Storage, folder: str, name: str, data: bytes) -> StoredFile:
    """Named by content, so tools never collide. One that is being read is left alone."""
    path = name.format(hashlib.blake2b(data, digest_size=12).hexdigest())
    if not storage.create_file(join(folder, path), data):  # It is damaged.
        storage.write_file(join(folder, path), data)
    return StoredFile(path, len(data))


def read_column(
    storage: Storage, folder: str, file: StoredFile, rows: int, start: int, stop: int
) -> pa.ChunkedArray:
    """Rows `start` to `stop` of a column of `rows`."""
    url = join(folder, file.path)
    first, last = start // _GROUP_ROWS, -(-stop // _GROUP_ROWS)
    whole = file.size <= _READ_WHOLE or 2 * (stop - start) > rows
    data = storage.read_file(url, MAX_INDEX_BYTES) if whole else None
    if whole and data is None:
        raise DataError(
            f"{redact(url)}: this file of the data set is missing. Copy the folder whole, and "
            "clean up only versions that no job reads."
        )
    with storage.open(url) if data is None else nullcontext(data) as source:
        try:
            stored = open_parquet(source)
            if stored.metadata.num_rows != rows:
                raise ValueError(f"it has {stored.metadata.num_rows:,} rows, not {rows:,}")
            values = stored.read_row_groups(range(first, last), use_threads=False)["value"]
        except DataError:
            raise
        except DAMAGE as error:
            raise DataError(f"{redact(url)}: the column file is damaged ({error})") from None
    return values.slice(start - first * _GROUP_ROWS, stop - start)


def read_ranges(storage: Storage, wanted: Sequence[ByteRange]) -> list[memoryview]:
    """Thousands of small ranges in few reads."""
    reads: list[list[int]] = []  # the first range, and where the read ends
    owners = [0] * len(wanted)
    for position in sorted(range(len(wanted)), key=wanted.__getitem__):
        one = wanted[position]
        first = wanted[reads[-1][0]] if reads else None
        near = first and first.url == one.url and one.offset - reads[-1][1] <= _JOINED_GAP
        if not (first and near and one.offset - first.offset < _LONGEST_READ):
            reads.append([position, 0])
        reads[-1][1] = max(reads[-1][1], one.offset + one.length)
        owners[position] = len(reads) - 1
    joined = [wanted[first]._replace(length=end - wanted[first].offset) for first, end in reads]
    views = [memoryview(pending.result()) for pending in storage.fetch(joined)]
    return [
        views[owner][(start := one.offset - joined[owner].offset) : start + one.length]
        for one, owner in zip(wanted, owners, strict=True)
    ]


def concatenate(name: str, parts: Sequence[pa.Array | pa.ChunkedArray]) -> pa.ChunkedArray:
    """One column from parts, whose types may differ as whole numbers and fractions do."""
    types = {part.type for part in parts}
    if len(types) == 1:
        chunks = [chunk for part in parts for chunk in getattr(part, "chunks", [part])]
        return pa.chunked_array(chunks, *types)
    told = [p if p.null_count < len(p) else pa.nulls(len(p)) for p in parts] or [pa.nulls(0)]
    try:
        tables = [pa.table({name: part}) for part in told]
        return pa.concat_tables(tables, promote_options="permissive")[name]
    except pa.ArrowException:
        found = " and ".join(sorted(str(kind) for kind in types - {pa.null()}))
        raise DataError(f"the column {name!r} can't hold values of both {found}") from None
