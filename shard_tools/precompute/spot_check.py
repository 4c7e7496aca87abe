"""Notices other weights or code, by encoding a few stored samples again."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from shard_tools.build.write.copying import finished_index
from shard_tools.precompute.batches import BATCH_SIZE_BITS, EncoderFunction, encode_batches
from shard_tools.precompute.chunks import BATCH, DRAWN_AT, PIXELS, drawn_at
from shard_tools.precompute.comparing import Tensors, difference
from shard_tools.precompute.inventory import Inventory
from shard_tools.precompute.origin import Origin
from shard_tools.precompute.results import Encoded, from_safetensors
from wdsloader import DataError
from wdsloader.dataset.format.columns import LIVE
from wdsloader.dataset.format.index import ShardIndex
from wdsloader.dataset.format.member_records import split_variant
from wdsloader.dataset.snapshot import Tar
from wdsloader.dataset.stored_members import Members, members_in, members_of, read_files

_RECORDED = (BATCH, DRAWN_AT, PIXELS)
_CHECKED = 3  # samples
_CONSIDERED = 32  # Some samples have no result, such as those without references.
_REPEATS = 6  # of a sample that differs, to learn how much the encoder's own results do


class StoredResults(NamedTuple):
    """Results that are current. `members` gives those at some positions."""

    places: np.ndarray  # in the data
    batches: np.ndarray  # the id of the batch that each was encoded in, or 0
    drawn_at: np.ndarray
    pixels: np.ndarray
    members: Callable[[np.ndarray], Sequence[Members]]


def check_same_encoder(inventory: Inventory, fn: EncoderFunction) -> None:
    """Against the set's results, and those of a call that has not ended."""
    origin = inventory.origin
    for stored in filter(None, [_of_set(inventory), _of_part(inventory)]):
        chosen = _choose(origin, stored)
        causes = {at: _first_difference(origin, fn, stored, at, old) for at, old in chosen.items()}
        differing = [at for at, cause in causes.items() if cause]
        # Where no batch was recorded, the pixels may have been made otherwise too.
        if differing and (stored.batches[differing].any() or len(differing) == len(causes)):
            (key,) = origin.table.keys(origin.storage, stored.places[differing[:1]])
            raise DataError(
                f"{inventory.output.label}: it was computed by another encoder or recipe. Sample "
                f"{key} was encoded again, and {causes[differing[0]]}. Use the same weights and "
                "code as before, or choose another folder."
            )


def _of_set(inventory: Inventory) -> StoredResults:
    storage, results = inventory.output.storage, inventory.results
    rows = np.flatnonzero((inventory.status == LIVE) & inventory.found.is_current)
    batches, drawn, pixels = (results.hashes(storage, rows, name) for name in _RECORDED)

    def members(positions: np.ndarray) -> Sequence[Members]:
        return members_of(storage, results, rows[positions])

    return StoredResults(inventory.found.places[rows], batches, drawn, pixels, members)


def _of_part(inventory: Inventory) -> StoredResults | None:
    for part in inventory.parts:
        url = inventory.output.file(part.tar)
        places = inventory.origin.places_of(np.array(part.work, np.uint64))
        if not (places >= 0).any():
            continue
        index = finished_index(inventory.output, url)
        if index and PIXELS in index.columns:
            rows = np.flatnonzero(places >= 0)
            tar = Tar(url, index.tar.size, False)
            batches, drawn, pixels = (index.table[name].to_numpy()[rows] for name in _RECORDED)
            members = partial(_in_part, tar, index, rows)
            return StoredResults(places[rows], batches, drawn, pixels, members)
    return None


def _in_part(tar: Tar, index: ShardIndex, rows: np.ndarray, at: np.ndarray) -> Sequence[Members]:
    return [members_in(tar, index, row) for row in rows[at].tolist()]


def _choose(origin: Origin, stored: StoredResults) -> dict[int, Tensors]:
    """Positions from all over the set, with their first variant's tensors."""
    has_same_draws = (stored.drawn_at == drawn_at(origin, stored.places)) | (stored.batches == 0)
    _, which, counts = np.unique(stored.batches, return_inverse=True, return_counts=True)
    is_whole = counts[which] == stored.batches % 2**BATCH_SIZE_BITS
    is_drawn = origin.drawn_pictures or origin.drawn_texts or origin.options.transform
    candidates = np.flatnonzero(has_same_draws | (not is_drawn))
    if is_whole[candidates].any():  # Their batches can be made again.
        candidates = candidates[is_whole[candidates]]
    candidates = _spread(candidates, _CONSIDERED)
    samples = dict(zip(candidates.tolist(), map(_results, stored.members(candidates)), strict=True))
    chosen = _spread(np.array([at for at, own in samples.items() if own], int), _CHECKED).tolist()
    files = read_files(origin.storage, [samples[at] for at in chosen])
    tensors = [dict(map(from_safetensors, own.values())) for own in files]
    return dict(zip(chosen, tensors, strict=True))


def _spread(values: np.ndarray, most: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(most, len(values))).astype(int)]


def _results(members: Members) -> Members:
    first = {s: one for s, one in members.items() if split_variant(s)[1] in (None, 0)}
    return {s: one for s, one in first.items() if s.endswith(".safetensors")}


def _first_difference(
    origin: Origin, fn: EncoderFunction, stored: StoredResults, at: int, old: Tensors
) -> str | None:
    """First the sample alone, which is cheap and nearly always enough.

    Then in the batch that it was encoded in, several times and in other orders, since an encoder
    may sample, pad to its batch's longest prompt, or seed its noise anew for every batch.
    """
    place, batch = stored.places[at], stored.batches[at]
    alone = _encoded(origin, fn, place, [np.array([place])])
    if not alone:
        return None
    compare = partial(difference, old, has_same_pixels=alone[0].pixels == int(stored.pixels[at]))
    if not compare([alone[0].tensors]):
        return None
    mates = np.array([place])
    if batch:
        mates = np.sort(stored.places[stored.batches == batch])
    is_whole = len(mates) == int(batch) % 2**BATCH_SIZE_BITS
    if not is_whole and len(mates) == 1:
        mates = np.repeat(mates, min(2, origin.options.batch_size or 1))
    repeats = _encoded(origin, fn, place, [np.roll(mates, turn) for turn in range(_REPEATS)])
    return compare([one.tensors for one in repeats or alone], may_be_longer=not is_whole)


def _encoded(
    origin: Origin, fn: EncoderFunction, place: int, batches: list[np.ndarray]
) -> list[Encoded]:
    """What the sample at `place` gives in each batch. Nothing, if it can't be decoded any more."""
    tables = [(origin.rows(places, 0), places) for places in batches]
    found = [
        outcome
        for places, outcomes in encode_batches(origin, fn, tables)
        for row, outcome in sorted(outcomes.items())
        if places[row] == place
    ]
    return [outcome for outcome in found if isinstance(outcome, Encoded)]
