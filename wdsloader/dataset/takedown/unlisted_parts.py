"""Finds purged samples among the results that `precompute` has written but not listed yet.

Such a run may have taken days, so a purge deletes only the parts that hold one. `precompute` looks
at the origin as it commits, and never lists those.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from wdsloader.dataset.format.find_index import index_url, read_index
from wdsloader.dataset.format.hashes import name_hashes
from wdsloader.dataset.format.index import DamagedIndex
from wdsloader.dataset.format.manifest import Manifest
from wdsloader.dataset.format.own_folder import RECEIPTS
from wdsloader.dataset.format.scan import scan_shard
from wdsloader.dataset.versions.claims import PART_OWNER, read_claims
from wdsloader.limits import MAX_INDEX_BYTES
from wdsloader.storage import Storage, file_name, join

_JSON_TEXT = re.compile(rb'"(?:[^"\\]|\\.)*"')


def files_of_purged_parts(
    storage: Storage, folder: str, manifest: Manifest, purged_keys: np.ndarray
) -> list[str]:
    """In the order in which to delete them: a part's receipt goes first, and its tar last."""
    if not (manifest.source and len(purged_keys)):
        return []
    files = [
        url
        for url in storage.list_tree(join(folder, RECEIPTS))
        if np.isin(name_hashes(_texts_in(storage, url)), purged_keys).any()
    ]
    names = {file_name(url).removesuffix(index_url("")) for url in storage.list_folder(folder)}
    names -= {record.path for record in manifest.shards}
    tars = sorted(name for name in names if name.endswith(".tar"))
    for name, owner in read_claims(storage, folder, tars).items():
        url = join(folder, name)
        if owner == PART_OWNER and np.isin(_key_hashes(storage, url), purged_keys).any():
            receipt = join(folder, f"{RECEIPTS}/{name.removesuffix('.tar')}.json")
            files += [receipt, index_url(url), url]
    return files


def _texts_in(storage: Storage, url: str) -> Iterator[str]:
    if url.endswith(".json"):
        data = storage.read_file(url, MAX_INDEX_BYTES)
        yield from map(json.loads, _JSON_TEXT.findall(data or b""))


def _key_hashes(storage: Storage, tar: str) -> np.ndarray:
    """A run may have been killed between writing a part's index and its tar."""
    index = None
    with suppress(DamagedIndex):
        index = read_index(storage, index_url(tar))
    if index is None and storage.stat(tar):
        index = scan_shard(storage, tar)
    if index is None:
        return np.zeros(0, np.uint64)
    return name_hashes(index.keys)
