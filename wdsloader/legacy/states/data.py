"""A data set as their planner saw it: the selected samples of one version, by their numbers."""

import hashlib
import json
from collections.abc import Mapping
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from wdsloader.basics.ragged import ranges, run_starts
from wdsloader.dataset.format.columns import LIVE
from wdsloader.dataset.format.member_records import MemberRecords, most_members
from wdsloader.dataset.format.shapes import SHAPE
from wdsloader.dataset.select.where import Filter, parse_where
from wdsloader.dataset.shards import Shards
from wdsloader.fields.field import Field
from wdsloader.fields.member_matching import leading_fields, match_layout
from wdsloader.geometry.draws import Draws
from wdsloader.legacy.digests import release_digests
from wdsloader.legacy.manifests import digest_of_shards
from wdsloader.legacy.sets import open_as_released
from wdsloader.legacy.states.saved import Version
from wdsloader.limits import MAX_MANIFEST_BYTES
from wdsloader.plan.sizing import sample_draws
from wdsloader.storage import Storage, join

TAG_PRIME = 2**31 - 1
_LARGEST_WHOLE_SHARD, _PIECE_SAMPLES = 2048, 1024
_FIRST_SHAPE = np.dtype([*SHAPE.descr, ("layout", "<u4")])  # of the shapes file of format 1


class OldPieces(NamedTuple):
    """The units that were shuffled: the selected samples of a shard, or of a slice of it."""

    first: np.ndarray
    length: np.ndarray


class OldSet:
    """Its samples are numbered from 0. Held-out rows and unlike pairs are among them."""

    def __init__(
        self, storage: Storage, shards: Shards, fields: Mapping[str, Field], version: Version
    ) -> None:
        self._storage, self._fields, self.repeats = storage, fields, shards.repeats
        self._leading = [fields[name] for name in leading_fields(fields)]
        self.table = table = open_as_released(storage, shards, version)
        self._digest = digest_of_shards(release_digests(storage, table))
        self._conditions = parse_where(shards.where)
        identity = hashlib.blake2b(self._digest.encode(), digest_size=8)
        self.counts = np.zeros(len(table.samples), np.int64)
        selected = np.zeros(table.rows, bool)
        for group in table.groups():
            places = table.places(group)
            is_live, selected[places] = self._select(places)
            lives = np.split(is_live, np.cumsum(table.samples[group])[:-1])
            for shard, live in zip(group, lives, strict=True):
                rows = np.flatnonzero(selected[table.starts[shard] :][: len(live)])
                self.counts[shard] = len(rows)
                if len(rows) < len(live) and (self._conditions or not live.all()):
                    identity.update(rows.astype("<i8").tobytes())
        counts = self.counts.astype("<i8").tobytes()
        identity.update(counts)
        tag = hashlib.sha256(identity.hexdigest().encode() + counts).digest()
        self.tag = int.from_bytes(tag) % TAG_PRIME
        self.places = np.flatnonzero(selected)  # of each sample, in `table`
        self.size = len(self.places)

    def _select(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which are live, and which are selected. A null met no comparison."""
        storage, table = self._storage, self.table
        is_live = table.status(storage, places) == LIVE
        members = table.shapes(storage, places)
        suits = [
            one and not match_layout(self._fields, one).faulty_field for one in members.layouts
        ]
        selected = is_live & np.array(list(map(bool, suits)))[members.layout_ids][members.which]
        where = Filter(self._conditions, "the state's data set")
        columns = table.read_columns(storage, places, where.columns)
        where.check(columns)
        shapes = self._shapes(places, members) if where.needs_shapes else None
        # Any column that a bare `height` could mean is left out: that was the picture's own.
        selected = where.keeps(columns, shapes, selected)
        for name, op, _ in self._conditions:
            column = columns.get(name.removeprefix("column:"))
            if column is not None and op != "is null":
                selected &= np.asarray(column.is_valid())
        return is_live, selected

    @cached_property
    def pieces(self) -> OldPieces:
        counts = self.counts
        slices = np.where(counts > _LARGEST_WHOLE_SHARD, -(-counts // _PIECE_SAMPLES), counts > 0)
        shard = np.repeat(np.arange(len(counts)), slices)
        part, whole, parts = ranges(0 * slices, slices), counts[shard], slices[shard]
        start = whole * part // parts
        return OldPieces(run_starts(counts)[shard] + start, whole * (part + 1) // parts - start)

    def draws(self, seed: int, dataset: int, passes: np.ndarray, samples: np.ndarray) -> Draws:
        shard = np.cumsum(self.counts).searchsorted(samples, "right")
        row = samples - run_starts(self.counts)[shard]
        return sample_draws(seed, dataset, *(one.astype(np.uint64) for one in (passes, shard, row)))

    def stored(self, samples: np.ndarray) -> tuple[np.ndarray, "partial[np.ndarray]"]:
        """Their shapes, and a function that gives the extents of a field's members."""
        places = self.places[samples]
        members = self.table.shapes(self._storage, places)
        return self._shapes(places, members), partial(self._extents, members)

    def _extents(self, members: MemberRecords, name: str) -> np.ndarray:
        slots = most_members(self._fields[name], self.table.layouts)
        return members.of_field(self._fields[name], slots).take(members.which, axis=0)

    def _shapes(self, places: np.ndarray, members: MemberRecords) -> np.ndarray:
        if self._first_shapes is not None:
            return self._first_shapes[places]
        first, second = (members.of_field(self._leading[at])[:, 0] for at in (0, -1))
        is_latent = self._leading[0].kind == "latent"
        found = _of_latents(first, second) if is_latent else _of_pictures(first, second)
        shapes = np.zeros(len(first), SHAPE)
        for name, values in found.items():
            shapes[name] = values
        return shapes.take(members.which)

    @cached_property
    def _first_shapes(self) -> np.ndarray | None:
        """The shapes file of format 1, if it was taken from these leading fields."""
        table, storage = self.table, self._storage
        folder = table.snapshots[0].folder
        if table.manifest.format > 1 or table.joins or not folder:
            return None
        manifest = storage.read_file(join(folder, "manifest.json"), MAX_MANIFEST_BYTES)
        file = json.loads(manifest or "{}").get("shapes") or {}
        leading = [field.member for field in self._leading], self._leading[0].kind
        if file.get("covers") != self._digest or (file["members"], file["kind"]) != leading:
            return None
        size = table.rows * _FIRST_SHAPE.itemsize
        data = storage.read_file(join(folder, file["path"]), size) or b""
        return np.frombuffer(data, _FIRST_SHAPE) if len(data) == size else None


def _of_latents(source: np.ndarray, target: np.ndarray) -> dict[str, np.ndarray]:
    sides = ("height", "width", "frames")
    return {side: np.where(target["frames"] > 0, target[side], source[side]) for side in sides}


def _of_pictures(source: np.ndarray, target: np.ndarray) -> dict[str, np.ndarray]:
    """The source's size, and the time that both clips cover."""
    sides = {n: np.where(source["frames"] > 0, source[n], target[n]) for n in ("height", "width")}
    # A still, or an absent field, leaves the timing to the other.
    one = np.where(source["frames"] > 1, source, target)
    other = np.where(target["frames"] > 1, target, one)
    seconds = np.minimum(one["seconds"], other["seconds"])
    frames = np.minimum(_frames_within(one, seconds), _frames_within(other, seconds))
    apart = one["frames"] * abs(one["seconds"] - other["seconds"])
    within_one_fps = apart < 0.995 * one["seconds"] * other["seconds"]
    frames = np.where((one["frames"] == other["frames"]) & within_one_fps, one["frames"], frames)
    return sides | {
        "frames": np.where(sides["height"] > 0, np.maximum(frames, 1), 0),
        "seconds": np.where(frames > 1, seconds, 0),
    }


def _frames_within(clips: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    share = np.divide(seconds, clips["seconds"], out=np.ones(len(seconds)), where=seconds > 0)
    return np.rint(clips["frames"] * share)
