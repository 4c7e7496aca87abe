"""Lists the finished parts in a new version of the computed set, and tidies up after it."""

import json
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from shard_tools.build.write.copying import finished_index
from shard_tools.build.write.out_folder import REJECTS_NAME
from shard_tools.precompute.inventory import Inventory
from wdsloader.dataset.computed.provenance import PRECOMPUTED
from wdsloader.dataset.computed.stamps import stamp_columns
from wdsloader.dataset.format.columns import LAST_INPUT, LIVE
from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.manifest import Manifest
from wdsloader.dataset.identity.matcher import NEW
from wdsloader.dataset.select.prompts import input_prompts
from wdsloader.dataset.versions.commit import commit
from wdsloader.dataset.versions.draft import UNUSED, Draft
from wdsloader.legacy.computed import OLD_STAMP

_ABANDONED_SECONDS = 24 * 3600
_COPIED_TOGETHER = 2**18  # rows


def publish(inventory: Inventory, anew: Callable[[Manifest], Inventory], encoder: str) -> None:
    """Several ranks may do this at once, and make one version between them.

    `anew` reads the folder again, against the data as it is by then. So results of later data,
    which another call may have listed meanwhile, are never taken for stale ones.
    """
    output = inventory.output
    if (rejects := inventory.rejects) != inventory.old_rejects:
        lines = "".join(json.dumps(one) + "\n" for one in rejects)
        output.storage.write_file(output.file(REJECTS_NAME), lines.encode())

    def change(draft: Draft) -> None:
        nonlocal inventory
        inventory = anew(draft.base.manifest)
        _bring_up_to_date(draft, inventory, encoder)

    manifest = commit(output.storage, output.folder, "precompute", change)
    _delete_leftovers(inventory, manifest)


def _bring_up_to_date(draft: Draft, inventory: Inventory, encoder: str) -> None:
    origin, found, manifest = inventory.origin, inventory.found, draft.manifest
    manifest.source = origin.root
    manifest.variants = origin.variants
    _refresh_stamps(draft, inventory)
    rows = inventory.rows_of(origin.table.places())
    renewed = _add_parts(draft, inventory, rows)

    is_left = (inventory.status == LIVE) & ~found.is_current & ~np.isin(found.places, renewed)
    # What has changed during this call stays, and a loader refuses it until the next one.
    is_due = is_left & np.isin(found.places, np.setdiff1d(origin.wanted, inventory.wanted))
    draft.drop(np.flatnonzero(is_left & ~is_due))
    draft.remove(np.flatnonzero(found.is_taken_down))
    places = np.flatnonzero(rows != NEW)
    _copy_columns(draft, inventory, places[origin.inputs.status[places] == LIVE], rows)

    provenance = origin.provenance(inventory.output.folder, encoder)
    if is_due.any() or len(np.setdiff1d(inventory.to_copy, renewed)):
        provenance = replace(provenance, tables=[], files="")
    manifest.info[PRECOMPUTED] = provenance.to_json()


def _refresh_stamps(draft: Draft, inventory: Inventory) -> None:
    """Of results that still hold after their sample was rewritten, or that had no stamp yet."""
    inputs, found = inventory.origin.inputs, inventory.found
    is_adopted = inventory.provenance is not None and not inventory.provenance.is_stamped
    if is_adopted:
        draft.set_columns(inventory.results.places(), stamp_columns(inventory.stamps))
    rows = np.flatnonzero(found.is_current & ~found.has_old_prompt)
    if not is_adopted:
        rows = rows[inventory.stamps["revision"][rows] != inputs.revisions[found.places[rows]]]
    draft.set_columns(rows, stamp_columns(inputs.stamps(found.places[rows])))


def _add_parts(draft: Draft, inventory: Inventory, rows: np.ndarray) -> np.ndarray:
    """In the data's order. Fills in `rows`, and gives the places that have got a result."""
    origin, output = inventory.origin, inventory.output
    is_needed = np.append(origin.inputs.status == LIVE, False)  # The last is for no place.
    is_needed[inventory.done] = False
    parts = [(part, origin.places_of(np.array(part.work, np.uint64))) for part in inventory.parts]
    parts = [(part, places) for part, places in parts if is_needed[places].any()]
    renewed = [np.zeros(0, np.int64)]
    for part, places in sorted(parts, key=lambda pair: pair[1][pair[1] >= 0].min()):
        is_used = is_needed[places]  # Two jobs may have encoded a sample.
        index = finished_index(output, output.file(part.tar))
        if index is None or not is_used.any():
            continue
        own = np.where(is_used, rows[places], UNUSED)
        rows[places[is_used]] = draft.add(part.tar, index, part.sha256, places=own)[is_used]
        is_needed[places[is_used]] = False
        renewed.append(places[is_used])
    return np.concatenate(renewed)


def _copy_columns(draft: Draft, inventory: Inventory, places: np.ndarray, rows: np.ndarray) -> None:
    origin = inventory.origin
    names = [name for name in origin.table.columns if name != OLD_STAMP]
    before = inventory.provenance.columns if inventory.provenance else []
    gone = [name for name in before if name not in names and draft.base.has_column(name)]
    places = places[np.argsort(rows[places])]
    for start in range(0, len(places), _COPIED_TOGETHER):
        some = places[start : start + _COPIED_TOGETHER]
        columns = origin.table.read_columns(origin.storage, some, names)
        draft.set_columns(rows[some], dict.fromkeys(gone, pa.nulls(len(some))) | columns)
        if "prompt" in names:
            own = input_prompts(origin.storage, origin.table, some)
            if own.any():  # Or the copies would pass for mended prompts.
                draft.set_columns(rows[some], {LAST_INPUT + "prompt": pa.array(own)})


def _delete_leftovers(inventory: Inventory, manifest: Manifest) -> None:
    """Parts that were not needed or never got a receipt, and half-written files."""
    output = inventory.output
    tars = {receipt.tar for receipt in inventory.spent}
    if inventory.parts:
        of_this_call = [name for name in output.names() if name.startswith(inventory.prefix)]
        tars |= {name.partition(".")[0] + ".tar" for name in of_this_call}
    for tar in tars - {record.path for record in manifest.shards}:
        output.storage.delete_file(output.file(tar))
        output.storage.delete_file(index_url(output.file(tar)))
    call = output.work.rpartition("-")[0]
    for folder in Path(os.path.dirname(output.work)).glob(".build-*-rank*"):
        with suppress(OSError):
            written = max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
            is_ours = inventory.parts and str(folder).startswith(call)
            if is_ours or written < time.time() - _ABANDONED_SECONDS:
                shutil.rmtree(folder)
    for receipt in inventory.spent:
        output.storage.delete_file(output.file(receipt.path))
