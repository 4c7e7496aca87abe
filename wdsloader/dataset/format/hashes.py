"""The hashes by which a set knows its samples. They are stored, so they must never change.

Each is a uint64 other than 0, which stands for "not known".
"""

import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from wdsloader.dataset.format.keys import is_whole_file
from wdsloader.media.members import Member


def name_hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass")) or 1


def name_hashes(texts: pa.Array | pa.ChunkedArray | Iterable[str | None]) -> np.ndarray:
    if not isinstance(texts, pa.Array | pa.ChunkedArray):
        return np.array([0 if text is None else name_hash(text) for text in texts], np.uint64)
    if texts.null_count == len(texts):
        return np.zeros(len(texts), np.uint64)
    names = texts.cast(pa.large_binary()).fill_null(b"").to_numpy(zero_copy_only=False)
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, names), np.uint64, len(names))
    return np.maximum(hashes, np.uint64(1)) * np.asarray(texts.is_valid())


def value_hashes(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return np.array([name_hash(_as_text(value)) for value in values.to_pylist()], np.uint64)


def _as_text(value: Any) -> str:
    """The same for 2 and 2.0, since one fraction in the input changes a whole column's type."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else f"={value}"


def content_hash(members: Iterable[Member]) -> int:
    """Of all bytes of a sample's members, whatever its key and wherever they lie."""
    files = sorted([(m.suffix, m.checksum) for m in members if is_whole_file(m.suffix)])
    checksums = [checksum for _, checksum in files]
    if not all(checksums):
        return 0
    names = "/".join([suffix for suffix, _ in files]).encode()
    return xxhash.xxh3_64_intdigest(names + struct.pack(f"<{len(files)}Q", *checksums)) or 1


def content_hashes(suffixes: list[str], checksums: np.ndarray) -> list[int]:
    """The `content_hash` of samples with the same suffixes, in sorted order, by their checksums.

    The arrays inside a file share its checksum, and don't count.
    """
    files = [number for number, suffix in enumerate(suffixes) if is_whole_file(suffix)]
    names = "/".join(suffixes[number] for number in files).encode()
    table = np.ascontiguousarray(np.array(checksums, "<u8")[:, files])
    are_known = np.asarray(table.all(axis=1)).tolist()
    return [
        (xxhash.xxh3_64_intdigest(names + row.tobytes()) or 1) if is_known else 0
        for row, is_known in zip(table, are_known, strict=True)
    ]
