"""Makes in memory the tables that formats 1 and 2 lack. A commit stores them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wdsloader.dataset.format.columns import LOCATION, NOWHERE, PURGED, STATUS
from wdsloader.dataset.format.editor import NewShard, TableEditor
from wdsloader.dataset.format.find_index import find_indexes, shard_has_changed
from wdsloader.dataset.format.loose_tars import with_shards
from wdsloader.dataset.format.manifest import Manifest
from wdsloader.storage import Storage


def with_tables(storage: Storage, folder: str, manifest: Manifest, urls: Sequence[str]) -> Manifest:
    """`urls` are those of the manifest's tars."""
    if manifest.format == 1:
        return _from_indexes(storage, folder, manifest, urls)
    if any(record.purged for record in manifest.shards):
        return _with_locations(storage, folder, manifest)
    return manifest


def _from_indexes(
    storage: Storage, folder: str, manifest: Manifest, urls: Sequence[str]
) -> Manifest:
    """Format 1 keeps keys and columns in its indexes. Its shapes file serves one pair of fields."""
    shards = {}
    for number, index in find_indexes(storage, urls):
        record = manifest.shards[number]
        if not index.is_of_tar(record.digest):
            raise shard_has_changed(urls[number])
        shard = NewShard.of(record.path, index, record.sha256)
        shards[number] = shard._replace(record=shard.record._replace(digest=record.digest))
    return with_shards(storage, folder, replace(manifest, shards=[], layouts=[]), shards)


def _with_locations(storage: Storage, folder: str, manifest: Manifest) -> Manifest:
    """In format 2 a purged tar's rows close up, and only the status says where each has gone."""
    editor = TableEditor(storage, folder, manifest, in_memory=True)
    for number, record in enumerate(manifest.shards):
        if record.purged:
            places = editor.places(number)
            is_held = editor.numbers(places, STATUS) != PURGED
            locations = (number << 32) + np.cumsum(is_held) - 1
            editor.set_numbers(places, LOCATION, np.where(is_held, locations, NOWHERE))
    return editor.finish()
