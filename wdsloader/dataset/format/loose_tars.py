"""Makes in memory the manifest and tables of tars that have only indexes."""

from collections.abc import Sequence

from wdsloader.dataset.format.editor import NewShard, TableEditor
from wdsloader.dataset.format.find_index import find_indexes
from wdsloader.dataset.format.manifest import Manifest
from wdsloader.storage import Storage, file_name


def manifest_of_loose_tars(storage: Storage, urls: Sequence[str]) -> Manifest:
    """As `wdsloader index` would write it."""
    found = find_indexes(storage, urls)
    shards = {number: NewShard.of(file_name(urls[number]), index) for number, index in found}
    return with_shards(storage, "", Manifest(number=1), shards)


def with_shards(
    storage: Storage, folder: str, empty: Manifest, shards: dict[int, NewShard]
) -> Manifest:
    """Takes them out of `shards`, so that each is freed once it is in the tables."""
    editor = TableEditor(storage, folder, empty, in_memory=True)
    for number in range(len(shards)):
        editor.append(shards.pop(number))
    return editor.finish()
