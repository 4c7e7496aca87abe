"""The hash of a sample's whole content, also where no checksums were recorded."""

import numpy as np

from wdsloader.dataset.format.columns import CONTENT
from wdsloader.dataset.format.hashes import content_hash
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.snapshot import Tar
from wdsloader.dataset.stored_members import members_in, read_files, read_samples, with_checksums
from wdsloader.dataset.table import Table
from wdsloader.storage import Storage


def content_hashes_of(storage: Storage, table: Table, places: np.ndarray) -> np.ndarray:
    """Samples that have none are read. It is 0 for those whose bytes are gone too."""
    hashes = table.hashes(storage, places, CONTENT)
    lacking = np.flatnonzero(hashes == 0)
    samples = read_samples(storage, table, places[lacking])
    for position, (members, files) in zip(lacking, samples, strict=True):
        if members:
            hashes[position] = content_hash(with_checksums(members, files))
    return hashes


def content_hashes_in(
    storage: Storage, url: str, index: ShardIndex, rows: np.ndarray
) -> np.ndarray:
    """The same for some rows of a tar that is in no set yet."""
    hashes = index.content_hashes()[rows]
    lacking = np.flatnonzero(hashes == 0)
    tar = Tar(url, index.tar.size, index.tar.packed)
    samples = [members_in(tar, index, row) for row in rows[lacking].tolist()]
    for position, members, files in zip(
        lacking, samples, read_files(storage, samples), strict=True
    ):
        hashes[position] = content_hash(with_checksums(members, files))
    return hashes
