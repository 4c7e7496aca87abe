"""What a precomputed set records of how it was made, and of the data that it came from."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from shard_tools.precompute.unpadded import UnpaddedReader
from wdsloader import DataError, Field, Shards
from wdsloader.dataset.home import Shard
from wdsloader.dataset.origin import open_set
from wdsloader.dataset.shards import absolute
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.computed import PRECOMPUTED, local_places, table_digests
from wdsloader.storage import Storage, is_remote, redact

_FORMAT = 1
_PICTURE_KINDS = ("picture", "mask", "reference")
_ADVICE = "Choose another folder, or delete this one."


def describe_work(
    reader: UnpaddedReader, source: Table, shards: Shards, out: str, encoder: str
) -> dict[str, Any]:
    places = shards.data if isinstance(shards.data, list | tuple) else [shards.data]
    homes = {shard.home.folder for shard in source.shards}
    is_versioned = len(homes) == 1 and all(homes) and source.manifest.format > 1
    if is_versioned and not shards.index:
        places = list(homes)
    pictures = {n: f for n, f in reader.fields.items() if f.kind in _PICTURE_KINDS}
    return {
        "format": _FORMAT,
        "recipe": reader.describe_recipe() | {"encoder": encoder},
        "lineage": source.lineage,
        "versioned": is_versioned,
        "version": source.manifest.number,
        "segments": len(source.manifest.segments),
        "tables": table_digests(source.manifest),
        "read_columns": reader.read_columns,
        "data": [_from_folder(out, place) for place in places],
        "index": shards.index and _from_folder(out, shards.index),
        "pictures": {
            name: {"member": f.member, "kind": f.kind, "optional": f.optional, "mask": f.mask}
            for name, f in pictures.items()
        },
    }


def _from_folder(out: str, place: Any) -> str:
    """Relative where both are local, so that they can move together."""
    place = absolute(place)
    if place.startswith("pipe:"):
        return "pipe:"  # A command may hold a secret.
    return redact(place) if is_remote(place) or is_remote(out) else os.path.relpath(place, out)


def check_same_work(
    label: str, earlier: Mapping[str, Any], now: Mapping[str, Any], are_current: np.ndarray
) -> None:
    """`are_current` says for each earlier result whether the data still has its sample."""
    if earlier["format"] > _FORMAT:
        raise DataError(f"{label}: a later release precomputed it. Upgrade wdsloader.")
    # Tars that have no manifest get another lineage whenever one is added or deleted. Naming
    # fewer of them is no reason to lose the others' results.
    is_other_choice = earlier["data"] != now["data"] and not now["versioned"]
    is_kin = are_current.all() if is_other_choice else are_current.any()
    if earlier["lineage"] != now["lineage"] and (earlier["versioned"] or not is_kin):
        raise DataError(
            f"{label}: it was computed from other data, or from another build of it. {_ADVICE}"
        )
    for name, value in now["recipe"].items():
        if (before := earlier["recipe"].get(name, value)) != value:
            raise DataError(
                f"{label}: it was computed with another recipe: {name} was {before or 'not given'}"
                f", and is now {value or 'not given'}. {_ADVICE}"
            )


def origin_of(storage: Storage, shard: Shard) -> Shards | None:
    """The pictures that a shard was computed from, if they are still on this machine."""
    info = shard.home.manifest.info.get(PRECOMPUTED)
    if not (info and info["pictures"]):
        return None
    places = local_places(shard.home, [*info["data"], *filter(None, [info["index"]])])
    if not (places and all(os.path.exists(one) or set("*{") & set(one) for one in places)):
        return None
    index = places.pop() if info["index"] else None
    data = places if places[1:] else places[0]
    if (
        info["versioned"]
        and open_set(storage, data, index=index).manifest.lineage != info["lineage"]
    ):
        return None  # In another build, the same keys name other samples.
    fields = {name: Field(**field) for name, field in info["pictures"].items()}
    return Shards(data, fields=fields, index=index)
