"""Measuring as tasks that any worker can run. Each leaves a file, so a killed audit goes on."""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from shard_tools.audit.pair import Findings, measure_pair
from shard_tools.audit.perceptual_hash import PERCEPTUAL_HASH
from shard_tools.audit.pictures import StoredPicture
from wdsloader import Field
from wdsloader.dataset.format.columns import PAIR_HASHES
from wdsloader.dataset.snapshot import Tar
from wdsloader.dataset.stored_members import first_member
from wdsloader.dataset.table import Table
from wdsloader.errors import SampleFault
from wdsloader.geometry.pairs import DRIFT_COLUMNS
from wdsloader.limits import MAX_INDEX_BYTES
from wdsloader.media.members import PICTURE_KINDS, Member
from wdsloader.storage import Storage, join

MEASURES = pa.schema(
    {
        **dict.fromkeys(("drift", *DRIFT_COLUMNS, "edited_share", "tint"), pa.float64()),
        "mirrored": pa.bool_(),
        PAIR_HASHES: pa.binary(),
    }
)
RESULTS = pa.schema(
    [("place", pa.int64()), ("revision", pa.uint64()), ("fault", pa.string()), *MEASURES]
)
_NO_HASH = bytes(PERCEPTUAL_HASH.itemsize)


class PairFields(NamedTuple):
    source: Field
    target: Field

    @classmethod
    def of(cls, source: str, target: str) -> "PairFields":
        return cls(Field(source, kind="picture"), Field(target, kind="picture"))


class StoredPair(NamedTuple):
    place: int
    revision: int  # changes when the sample's members are replaced
    tar: Tar
    source: Member | None
    target: Member | None


class MeasuringTask(NamedTuple):
    pairs: list[StoredPair]
    storage_options: Mapping[str, Any] | None
    folder: str | None  # for its results. Without one, only hashes are taken.


def stored_pairs(
    storage: Storage, table: Table, places: np.ndarray, fields: PairFields
) -> Iterator[StoredPair]:
    revisions = table.revisions(storage, places)
    for positions, tar, index, rows in table.indexed(storage, places):
        for position, row in zip(positions.tolist(), rows.tolist(), strict=True):
            source, target = (first_member(index, row, field) for field in fields)
            yield StoredPair(places.item(position), revisions.item(position), tar, source, target)


def read_pair(
    storage: Storage, pair: StoredPair
) -> tuple[StoredPicture | None, StoredPicture | None]:
    return _read(storage, pair.tar, pair.source), _read(storage, pair.tar, pair.target)


def _read(storage: Storage, tar: Tar, member: Member | None) -> StoredPicture | None:
    if member is None:
        return None
    if member.fault or member.kind not in PICTURE_KINDS:
        raise SampleFault(f"{member.suffix} {member.fault or 'is not a picture'}")
    (pending,) = storage.fetch([tar.range_of(member)])
    data = pending.result()
    if member.checksum and xxhash.xxh3_64_intdigest(data) != member.checksum:
        raise SampleFault(f"{member.suffix} is damaged: it does not match its checksum")
    return StoredPicture(data, (member.height, member.width), member.kind == "video", member.suffix)


def run(task: MeasuringTask) -> pa.Table:
    """A table of `RESULTS`."""
    # Once it has freed a large block, glibc keeps smaller ones for reuse. Mapping the planes anew
    # for each pair would take a fifth of the time.
    np.empty(30 * 2**20, np.uint8)
    with Storage(task.storage_options) as storage:
        rows = [_result(storage, pair, whole=task.folder is not None) for pair in task.pairs]
        results = pa.Table.from_pylist(rows, RESULTS)
        if task.folder:
            file = io.BytesIO()
            pq.write_table(results, file)
            name = xxhash.xxh3_128_hexdigest(file.getvalue())
            storage.write_file(join(task.folder, f"{name}.parquet"), file.getvalue())
    return results


def _result(storage: Storage, pair: StoredPair, whole: bool) -> dict[str, Any]:
    row: dict[str, Any] = {"place": pair.place, "revision": pair.revision}
    try:
        source, target = read_pair(storage, pair)
        found = measure_pair(source, target) if whole else Findings.of_each(source, target)
    except SampleFault as fault:
        return row | {"fault": str(fault)}
    if found.transform:
        row |= dict(zip(DRIFT_COLUMNS, found.transform, strict=True))
    hashes = found.source_hash, found.target_hash
    row[PAIR_HASHES] = b"".join(one or _NO_HASH for one in hashes)
    return row | {n: getattr(found, n) for n in ("drift", "edited_share", "tint", "mirrored")}


def result_files(storage: Storage, folder: str) -> list[str]:
    files = storage.list_folder(folder) if storage.is_folder(folder) else []
    return [url for url in files if url.endswith(".parquet")]


def read_results(storage: Storage, files: Sequence[str]) -> pa.Table:
    found = storage.read_files(files, MAX_INDEX_BYTES)
    tables = [pq.read_table(pa.BufferReader(data)) for data in found if data]
    return pa.concat_tables([RESULTS.empty_table(), *tables])
