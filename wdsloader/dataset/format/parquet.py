"""Writes Parquet, and opens it without trusting a small file to be small when unpacked."""

from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

# What pyarrow and our own checks raise for a file that is not what it should be.
DAMAGE = (pa.ArrowException, OSError, ValueError, LookupError, TypeError)
_BATCH_ROWS = 4096


def to_parquet(table: pa.Table, row_group_size: int | None = None) -> bytes:
    sink = pa.BufferOutputStream()
    are_hashes = set(table.schema.types) == {pa.uint64()}  # which nothing makes smaller
    pq.write_table(
        table,
        sink,
        row_group_size,
        compression="none" if are_hashes else "zstd",
        use_dictionary=not are_hashes,
        write_page_checksum=True,
    )
    return sink.getvalue().to_pybytes()


def open_parquet(source: bytes | BinaryIO) -> pq.ParquetFile:
    file = pa.BufferReader(source) if isinstance(source, bytes) else source
    return pq.ParquetFile(file, page_checksum_verification=True)


def read_table(data: bytes, file: pq.ParquetFile) -> pa.Table:
    """In batches, since decoding nested columns whole takes twice the table's memory."""
    groups = list(range(file.num_row_groups))
    batches = _reader(data).iter_batches(_BATCH_ROWS, groups, use_threads=False)
    return pa.Table.from_batches(batches, file.schema_arrow)


def _reader(data: bytes, **options: Any) -> pq.ParquetReader:
    """On the system's allocator: Arrow's own kept 60 MB more after a large index."""
    reader = pq.ParquetReader(pa.system_memory_pool())
    reader.open(pa.BufferReader(data), page_checksum_verification=True, **options)
    return reader


def check_unpacked_size(data: bytes, file: pq.ParquetFile, limit: int) -> None:
    """Raise ValueError if the table would take more than about `limit` bytes of memory."""
    total, texts = 0, []
    for group in range(file.num_row_groups):
        stored = file.metadata.row_group(group)
        for number in range(stored.num_columns):
            chunk = stored.column(number)
            width = max(8, file.schema.column(number).length)
            total += chunk.total_uncompressed_size + chunk.num_values * width
            if chunk.physical_type == "BYTE_ARRAY":
                texts.append((group, number, chunk))
    # A text is stored once however often it is repeated, so only its dictionary tells its size.
    for group, number, chunk in texts:
        if total <= limit < total + chunk.num_values * chunk.total_uncompressed_size:
            total += _text_bytes(data, group, number)
    if total > limit:
        raise ValueError(f"its {len(data):,} bytes would unpack to over {limit:,}")


def _text_bytes(data: bytes, group: int, column: int) -> int:
    import pyarrow.compute as pc  # slow to import, and small indexes never come here

    file = _reader(data, read_dictionary=[column])
    total = 0
    for batch in file.iter_batches(_BATCH_ROWS, [group], [column], use_threads=False):
        values = batch.column(0)
        while not pa.types.is_dictionary(values.type):
            values = values.field(0) if pa.types.is_struct(values.type) else values.values
        lengths = pc.binary_length(values.dictionary).take(values.indices)
        total += pc.sum(lengths).as_py() or 0
    return total
