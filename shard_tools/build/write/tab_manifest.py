"""Keeps NAME.txt, the list of shards that other readers go by, in step with the set."""

import re
from collections import defaultdict

from shard_tools.build.write.out_folder import OutFolder
from wdsloader.dataset.format.manifest import Manifest
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.clean import tars_in_use
from wdsloader.dataset.versions.history import read_newest
from wdsloader.storage import Storage, join

_SHARD_NAME = re.compile(r"wds_(.+)_\d{4,}\.tar")


def write_tab_manifest(storage: Storage, folder: str, manifest: Manifest) -> Manifest:
    """It gets a line for each build whose shards are in use, if `build` made all of them.

    Returns the newest version, since another tool may commit meanwhile.
    """
    while record := OutFolder(folder, storage).read_record():
        url = join(folder, f"{record.options['name']}.txt")
        text = _lines(manifest, tars_in_use(storage, Table.of(storage, folder, manifest)))
        if text and storage.read_file(url, 2**26) != text.encode():
            storage.write_file(url, text.encode())
        newest = read_newest(storage, folder) or manifest
        if newest.number == manifest.number:
            break
        manifest = newest
    return manifest


def _lines(manifest: Manifest, in_use: set[int]) -> str | None:
    """Readers find a series' tars by counting, so it is listed whole or not at all."""
    counts, listed = defaultdict(list), set()
    for number, shard in enumerate(manifest.shards):
        if not (name := _SHARD_NAME.fullmatch(shard.path)):
            return None
        if not shard.retired:
            counts[name[1]].append(shard.samples_in_tar)
        if number in in_use:
            listed.add(name[1])
    lines = {series: f"{series}\t{sum(own)}\t{len(own)}\n" for series, own in counts.items()}
    return "".join(line for series, line in lines.items() if series in listed)
