"""What the output folder holds already, what is left to do, and each rank's share of that."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from shard_tools.build.write.out_folder import REJECTS_NAME, OutFolder
from shard_tools.precompute.origin import Origin, check_same_recipe
from shard_tools.precompute.parts import Receipt, write_receipt
from wdsloader import DataError, limits
from wdsloader.basics.ragged import are_among
from wdsloader.dataset.computed.freshness import compare_results
from wdsloader.dataset.computed.provenance import Provenance
from wdsloader.dataset.format.columns import LIVE, PURGED, is_taken_down
from wdsloader.dataset.format.manifest import Manifest
from wdsloader.dataset.format.own_folder import RECEIPTS
from wdsloader.dataset.identity.matcher import NEW
from wdsloader.dataset.shards import is_tar_name
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.claims import unclaimed
from wdsloader.dataset.versions.history import read_newest

_ADVICE = "Choose another folder, or delete this one."


class Inventory:
    """The folder at one moment, against one version of the data.

    Another rank may be finishing it meanwhile. That rank writes the rejects, then the manifest,
    and then deletes the receipts, which are read first here, so nothing that is done is missed.
    Calls for other samples may be at work too. Their parts are left alone, since listing those
    would move their ranks' shares.

    Attributes:
        found: How each row of `results` compares with the data.
        done: The places that need no work, since they have a result or it was taken down.
        spent: The receipts that are of no more use once this call has made its version.
        parts: The finished parts that no version lists yet, and that this call may list.
        to_copy: The places whose results are current, but for their copy of `txt`.
    """

    def __init__(
        self,
        output: OutFolder,
        origin: Origin,
        wanted: np.ndarray,
        manifest: Manifest | None = None,
    ) -> None:
        self.output, self.origin, self.wanted = output, origin, wanted
        receipts = self._read_receipts()
        self.manifest = manifest or read_newest(output.storage, output.folder) or Manifest()
        self.provenance = Provenance.of(self.manifest, output.label)
        self._check_ours()
        self.results = Table.of(output.storage, output.folder, self.manifest)
        compared = compare_results(self.results, self.provenance, origin.inputs)
        self.stamps, self.status, self.found = compared
        is_live, places = self.status == LIVE, self.found.places
        is_barred = is_taken_down(self.status) & (self.stamps["revision"] != 0)
        self.has_sample = (places != NEW) & (is_barred | ~is_taken_down(self.status))
        is_done = is_live & self.found.is_current & ~self.found.has_old_prompt
        self.done = places[is_done | (is_barred & self.has_sample)]
        self.to_copy = np.sort(places[is_live & self.found.has_old_prompt])
        self._with_purged_result = places[self.has_sample & (self.status == PURGED)]
        self._work = np.union1d(wanted, self.to_copy)

        listed = {record.path for record in self.manifest.shards}
        self.unlisted = [one for one in receipts if one.tar not in listed]
        own = [one for one in self.unlisted if not self._is_for_another_call(one)]
        self.parts = [one for one in own if self._is_sound(one)]
        self.spent = [*own, *(one for one in receipts if one.tar in listed)]
        self.old_rejects = self._read_rejects()
        self.prefix = f"part-{self.manifest.number + 1:04d}-{origin.call_id}-"

    def rows_of(self, places: np.ndarray) -> np.ndarray:
        """The row of each sample's result, or NEW."""
        rows = np.full(self.origin.table.rows, NEW)
        rows[self.found.places[self.has_sample]] = np.flatnonzero(self.has_sample)
        return rows[places]

    def _read_receipts(self) -> list[Receipt]:
        storage, folder = self.output.storage, self.output.file(RECEIPTS)
        urls = storage.list_folder(folder) if storage.is_folder(folder) else []
        found = storage.read_files([u for u in urls if u.endswith(".json")], limits.MAX_INDEX_BYTES)
        stored = [json.loads(one) for one in found if one]
        receipts = [Receipt(**one) for one in stored if one.keys() == set(Receipt._fields)]
        return sorted(receipts, key=lambda receipt: receipt.name)

    def _check_ours(self) -> None:
        output = self.output
        if self.provenance:
            return
        tars = [name for name in output.names() if is_tar_name(name)]
        if self.manifest.shards or unclaimed(output.storage, output.folder, tars):
            raise DataError(
                f"{output.label}: holds a data set that `precompute` did not make. "
                "Choose another folder."
            )

    def _places_of(self, work: Sequence[int] | np.ndarray) -> np.ndarray:
        places = self.origin.places_of(np.array(work, np.uint64))
        return places[places >= 0]

    def _is_for_another_call(self, receipt: Receipt) -> bool:
        places = self._places_of(receipt.all_work)
        places = places[self.origin.inputs.status[places] == LIVE]
        return bool(len(places)) and not are_among(places, self._work).any()

    def _is_sound(self, receipt: Receipt) -> bool:
        """A part that holds a purged sample is never listed, and a purge may have deleted it."""
        places = self._places_of(receipt.all_work)
        if (self.origin.inputs.status[places] == PURGED).any():
            return False
        if np.isin(places, self._with_purged_result).any():
            return False
        return not receipt.work or bool(self.output.storage.stat(self.output.file(receipt.tar)))

    def _read_rejects(self) -> list[dict[str, Any]]:
        """They are only ever tried again, so a line that can't be understood is no loss."""
        data = self.output.storage.read_file(self.output.file(REJECTS_NAME), limits.MAX_INDEX_BYTES)
        rejects = []
        for line in (data or b"").splitlines():
            try:
                reject = json.loads(line)
                np.uint64(reject["work"])
            except (ValueError, LookupError, TypeError, OverflowError):
                continue
            rejects.append(reject)
        return rejects

    def check_same_work(self, now: Provenance) -> None:
        label = self.output.label
        earlier = [Provenance.from_json(part.provenance, label) for part in self.unlisted]
        for one in filter(None, [self.provenance, *earlier]):
            if one.lineage != now.lineage and (one.versioned or not self._is_same_data(one, now)):
                raise DataError(
                    f"{label}: it was computed from other data, or from another build. {_ADVICE}"
                )
            if one.versioned and now.pinned and one.version > now.version:
                raise DataError(
                    f"{label}: it has the results of version {one.version} of its data, which "
                    f"those of version {now.version} would replace. Choose another folder."
                )
            check_same_recipe(label, one, now)
        if self.manifest.shards and self.manifest.variants != self.origin.variants:
            raise DataError(
                f"{label}: it was computed with variants={self.manifest.variants}. {_ADVICE}"
            )

    def _is_same_data(self, earlier: Provenance, now: Provenance) -> bool:
        """Loose tars get another lineage whenever one is added or deleted.

        Naming fewer of them is no reason to lose the others' results.
        """
        are_current = self.found.is_current[self.status == LIVE].tolist()
        are_current += [len(self._places_of(part.all_work)) > 0 for part in self.unlisted]
        if earlier.data != now.data and not now.versioned:
            return all(are_current)
        return any(are_current)

    def _encoded(self, parts: Iterable[Receipt]) -> np.ndarray:
        return self._places_of([work for part in parts for work in part.work])

    def _rejects(self, parts: Iterable[Receipt]) -> dict[int, dict[str, Any]]:
        """By work id, with those of earlier calls."""
        rejects = [*self.old_rejects, *(reject for part in parts for reject in part.rejects)]
        return {reject["work"]: reject for reject in rejects}

    def _rejected(self, parts: Iterable[Receipt]) -> np.ndarray:
        return self._places_of(list(self._rejects(parts)))

    def share(self, rank: int, world_size: int) -> np.ndarray:
        """The places that this rank works on. Ranks get successive samples of equal pixels.

        Parts by as many ranks may be the work of one that started earlier, so they must not move
        the boundaries between the shares. Samples that have failed before are dealt by themselves.
        """
        others = [part for part in self.parts if part.world_size != world_size]
        settled = np.concatenate([self.done, self._encoded(others), self._rejected(others)])
        pending = np.setdiff1d(self._work, settled)
        own = pending[_owners(self.origin.pixels(pending), world_size) == rank]
        failed = np.intersect1d(self._rejected(self.parts), self._work)
        again = failed[self.origin.work_ids[failed] % np.uint64(world_size) == rank]
        return self.without_result(np.union1d(np.setdiff1d(own, failed), again))

    def without_result(self, places: np.ndarray) -> np.ndarray:
        return np.setdiff1d(places, np.concatenate([self.done, self._encoded(self.parts)]))

    @property
    def missing(self) -> np.ndarray:
        """The places of the call that have neither a result nor a cause for having none."""
        return np.setdiff1d(self.without_result(self._work), self._rejected(self.parts))

    @property
    def lost(self) -> int:
        """How many samples of the call have failed."""
        return len(self.without_result(np.intersect1d(self._rejected(self.parts), self.wanted)))

    @property
    def rejects(self) -> list[dict[str, Any]]:
        """Of all samples that the data still has, and that still have no result."""
        by_work = self._rejects(self.parts)
        places = self.without_result(self._rejected(self.parts))
        places = places[self.origin.inputs.status[places] == LIVE]
        kept = [by_work[work] for work in self.origin.work_ids[places].tolist()]
        return sorted(kept, key=lambda one: (one["shard"], one["key"]))

    def forget_rejects(self) -> None:
        """Of the parts, so that the next call takes those samples for new ones."""
        for part in self.parts:
            if not part.work:
                self.output.storage.delete_file(self.output.file(part.path))
            elif part.rejects:
                write_receipt(self.output, part._replace(rejects=()))


def _owners(pixels: np.ndarray, world_size: int) -> np.ndarray:
    work = np.maximum(pixels, 1).astype(np.float64)
    return ((np.cumsum(work) - work / 2) * world_size // max(work.sum(), 1)).astype(np.int64)
