"""The hash of a sample's whole content, also where no checksums were recorded."""

from collections.abc import Sequence

import numpy as np
import xxhash

from wdsloader.dataset.format.columns import CONTENT
from wdsloader.dataset.format.hashes import content_hash
from wdsloader.dataset.snapshot import Tar
from wdsloader.dataset.table import Table
from wdsloader.media.members import Member
from wdsloader.storage import ByteRange, Storage


def content_hashes_of(storage: Storage, table: Table, places: np.ndarray) -> np.ndarray:
    """Samples that have none are read. It is 0 for those whose bytes are gone too."""
    hashes = table.hashes(storage, places, CONTENT)
    lacking = np.flatnonzero(hashes == 0)
    for positions, tar, index, rows in table.indexed(storage, places[lacking]):
        for position, row in zip(lacking[positions].tolist(), rows.tolist(), strict=True):
            hashes[position] = read_content_hash(storage, tar, index.members(row))
    return hashes


def read_content_hash(storage: Storage, tar: Tar, members: Sequence[Member]) -> int:
    files = [member for member in members if ":" not in member.suffix]
    spans = [ByteRange(tar.file, one.offset, one.length, tar.size, tar.packed) for one in files]
    checksums = [xxhash.xxh3_64_intdigest(one.result()) for one in storage.fetch(spans)]
    pairs = zip(files, checksums, strict=True)
    return content_hash(member._replace(checksum=checksum) for member, checksum in pairs)
