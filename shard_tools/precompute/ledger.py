"""What the output folder holds already, and the version that lists it once all work is done."""

import json
import os
import shutil
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shard_tools.build.write.out_folder import REJECTS_NAME, Output
from shard_tools.inspect.opening import stored_indexes
from shard_tools.precompute.inventory import STAMP_COLUMN, Inventory, digest
from shard_tools.precompute.parts import RECEIPTS, Receipt
from shard_tools.precompute.provenance import check_same_work
from wdsloader import DataError, limits
from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.manifest import Manifest
from wdsloader.dataset.shards import is_tar_name
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.commit import Draft, commit
from wdsloader.dataset.versions.computed import PRECOMPUTED
from wdsloader.dataset.versions.history import read_newest, unclaimed

_ABANDONED_SECONDS = 24 * 3600


class Ledger:
    """The folder at one moment. Another rank may be finishing it meanwhile.

    That rank writes the rejects, then the manifest, and then deletes the receipts. They are read
    here in the opposite order, so nothing that is done can be missed. Calls for other samples may
    be at work too. Their parts are left alone, since listing those would move their ranks' shares.
    """

    def __init__(self, output: Output, inventory: Inventory, about: dict[str, Any]) -> None:
        self._output, self._inventory, self._about = output, inventory, about
        storage = output.storage
        receipts = self._read_receipts()
        self.manifest = read_newest(storage, output.folder) or Manifest()
        info = self.manifest.info.get(PRECOMPUTED)
        self._check_ours(info)
        self.prefix = f"part-{self.manifest.number + 1:04d}-{digest(inventory.wanted)[:8]}-"
        listed = {record.path for record in self.manifest.shards}
        unlisted = [one for one in receipts if one.tar not in listed]
        self._parts = [
            one for one in unlisted if not inventory.is_for_another_call(_array(one.all_stamps))
        ]
        self._receipts = [*self._parts, *(one for one in receipts if one.tar in listed)]
        self._listed = self._read_stamps()
        self._old_rejects = self._read_rejects()
        self._rejects = [*self._old_rejects, *(r for part in self._parts for r in part.rejects)]
        self.earlier = [part.about for part in unlisted] + ([info] if info else [])
        stamps = self._stamps(unlisted, with_listed=True)
        stamps = stamps[stamps != 0]
        are_current = inventory.is_current(stamps)
        self._outdated = stamps[~are_current]
        for one in self.earlier:
            check_same_work(output.label, one, about, are_current)

    def _read_receipts(self) -> list[Receipt]:
        storage, folder = self._output.storage, self._output.file(RECEIPTS)
        urls = storage.list_folder(folder) if storage.is_folder(folder) else []
        found = storage.read_files([u for u in urls if u.endswith(".json")], limits.MAX_INDEX_BYTES)
        return sorted((Receipt(**json.loads(one)) for one in found if one), key=lambda r: r.name)

    def _check_ours(self, info: Any) -> None:
        output = self._output
        tars = [] if info else [name for name in output.names() if is_tar_name(name)]
        if (self.manifest.number and not info) or unclaimed(output.storage, output.folder, tars):
            raise DataError(
                f"{output.label}: holds a data set that `precompute` did not make. "
                "Choose another folder."
            )

    def _read_stamps(self) -> np.ndarray:
        shards = Table.of(self._output.storage, self._output.folder, self.manifest).contents(
            self._output.storage, [STAMP_COLUMN]
        )
        return np.concatenate([_array(()), *(_stamps_of(shard.table) for shard in shards)])

    def _read_rejects(self) -> list[dict[str, Any]]:
        url = self._output.file(REJECTS_NAME)
        lines = (self._output.storage.read_file(url, limits.MAX_INDEX_BYTES) or b"").splitlines()
        try:
            rejects = [json.loads(line) for line in lines if line.strip()]
            _array(one[STAMP_COLUMN] for one in rejects)
        except (ValueError, LookupError, TypeError, OverflowError):
            raise DataError(
                f"{self._output.label}: its {REJECTS_NAME} is damaged. Delete it, and those "
                "samples are tried again."
            ) from None
        return rejects

    def _stamps(self, parts: Sequence[Receipt], *, with_listed: bool = False) -> np.ndarray:
        own = [_array(part.all_stamps) for part in parts]
        listed = [self._listed, _array(one[STAMP_COLUMN] for one in self._old_rejects)]
        return np.concatenate([_array(()), *own, *listed * with_listed])

    def done(self, world_size: int) -> tuple[np.ndarray, np.ndarray]:
        """The stamps that were done before this job began, and those that may be its own work."""
        recent = [part for part in self._parts if part.world_size == world_size]
        others = [part for part in self._parts if part.world_size != world_size]
        return self._stamps(others, with_listed=True), self._stamps(recent)

    def is_overtaken(self, at_start: "Ledger") -> bool:
        """Whether another call may have seen the data in a later state than this one did."""
        is_later = any(one["version"] > self._about["version"] for one in self.earlier)
        return is_later or not np.isin(self._outdated, at_start._outdated).all()

    def lacking(self, stamps: np.ndarray) -> int:
        return int((~np.isin(stamps, self._stamps(self._parts, with_listed=True))).sum())

    @property
    def missing(self) -> int:
        return self.lacking(self._inventory.wanted)

    @property
    def rejects(self) -> list[dict[str, Any]]:
        by_stamp = {one[STAMP_COLUMN]: one for one in self._rejects}
        is_current = self._inventory.is_current(_array(by_stamp))
        kept = [one for one, ok in zip(by_stamp.values(), is_current, strict=True) if ok]
        return sorted(kept, key=lambda one: (one["shard"], one["key"]))

    def publish(self) -> Manifest:
        """Several ranks may do this at once, and make one version between them."""
        output, rejects = self._output, self.rejects
        if not (self.manifest.number or any(part.stamps for part in self._parts)):
            self._delete_receipts()  # so that the next call, with a mended encoder, tries again
            first = "{shard}: sample {key}: {field} {cause}".format(**rejects[0])
            raise DataError(f"{output.label}: every sample was left out. The first: {first}")
        if rejects != self._old_rejects:
            lines = "".join(json.dumps(one) + "\n" for one in rejects)
            output.storage.write_file(output.file(REJECTS_NAME), lines.encode())
        manifest = commit(output.storage, output.folder, "precompute", self._change)
        self._delete_leftovers(manifest)
        return manifest

    def _change(self, draft: Draft) -> None:
        output, info = self._output, draft.manifest.info.get(PRECOMPUTED, {})
        source = self._inventory.source
        carried = [name for name in self._column_names() if name != STAMP_COLUMN]
        dropped = [name for name in info.get("columns", ()) if name not in carried]
        columns = partial(self._columns, carried, dropped)
        listed = [_array(())]
        for shard in draft.base.contents(output.storage, [STAMP_COLUMN]):
            listed.append(stamps := _stamps_of(shard.table))
            is_current = self._inventory.is_current(stamps)
            places = draft.base.places([shard.number])
            if is_current.any():
                draft.set_columns(places, columns(stamps))
                draft.drop(places[~is_current])
            else:
                draft.set_columns(places, {STAMP_COLUMN: pa.nulls(len(places))})
                draft.retire_tar(shard.number)
        new = self._new_parts(np.concatenate(listed))
        indexes = stored_indexes(output.storage, [output.file(part.tar) for part, _ in new])
        for (part, stamps), index in zip(new, indexes, strict=True):
            places = draft.add(part.tar, index.with_columns(columns(stamps)), part.sha256)
            draft.drop(places[stamps == 0])
        # Of the function that made the results, and not of one that has encoded nothing.
        kept = {} if new else {name: info[name] for name in ("function", "code") if name in info}
        draft.manifest.info[PRECOMPUTED] = self._about | {"columns": carried} | kept
        draft.manifest.source = source.manifest.source or source.lineage

    def _new_parts(self, listed: np.ndarray) -> list[tuple[Receipt, np.ndarray]]:
        """In the data's order, with 0 for a sample that has changed or that two jobs encoded."""
        own = [_array(part.stamps) for part in self._parts]
        stamps = np.concatenate([listed, *own])
        is_first = np.zeros(len(stamps), bool)
        is_first[np.unique(stamps, return_index=True)[1]] = True
        stamps[~(is_first & self._inventory.is_current(stamps))] = 0
        _, *kept, _ = np.split(stamps, np.cumsum([len(one) for one in (listed, *own)]))
        new = [(part, one) for part, one in zip(self._parts, kept, strict=True) if one.any()]
        return sorted(new, key=lambda pair: self._first_place(pair[1]))

    def _column_names(self) -> list[str]:
        return self._inventory.source.columns

    def _first_place(self, stamps: np.ndarray) -> tuple[int, int]:
        shards, rows = self._inventory.locate(stamps)
        return int(shards.max()), int(rows[shards >= 0].min())

    def _columns(
        self, carried: list[str], dropped: list[str], stamps: np.ndarray
    ) -> dict[str, pa.Array | pa.ChunkedArray]:
        """The data's columns as they are now, for a part: its samples are from one shard.

        A sample that has changed loses its stamp, so that it is done again if it changes back.
        """
        shards, rows = self._inventory.locate(stamps)
        source = self._inventory.source
        found = source.read_columns(self._output.storage, source.places([shards.max()]), carried)
        taken = pa.array(rows, mask=shards < 0)
        return (
            {name: pa.nulls(len(stamps)) for name in (*carried, *dropped)}
            | {name: values.take(taken) for name, values in found.items()}
            | {STAMP_COLUMN: pa.array(stamps, mask=shards < 0)}
        )

    def _delete_leftovers(self, manifest: Manifest) -> None:
        """Parts that were not needed or never got a receipt, and half-written files."""
        output = self._output
        names = [name for name in output.names() if self._parts and name.startswith(self.prefix)]
        tars = {name.partition(".")[0] + ".tar" for name in names} | {p.tar for p in self._parts}
        for tar in tars - {record.path for record in manifest.shards}:
            output.storage.delete_file(output.file(tar))
            output.storage.delete_file(index_url(output.file(tar)))
        call = output.work.rpartition("-")[0]
        for folder in Path(os.path.dirname(output.work)).glob(".build-*-rank*"):
            with suppress(OSError):
                written = max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
                if str(folder).startswith(call) or written < time.time() - _ABANDONED_SECONDS:
                    shutil.rmtree(folder)
        self._delete_receipts()

    def _delete_receipts(self) -> None:
        for receipt in self._receipts:
            self._output.storage.delete_file(self._output.file(f"{RECEIPTS}/{receipt.name}.json"))


def _array(stamps: Iterable[int]) -> np.ndarray:
    return np.fromiter(stamps, np.int64)


def _stamps_of(table: pa.Table) -> np.ndarray:
    """0 where a row has none."""
    return table[STAMP_COLUMN].cast(pa.int64()).fill_null(0).to_numpy()
