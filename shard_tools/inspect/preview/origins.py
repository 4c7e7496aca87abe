"""Latents can't be looked at, so their cards get the pictures that `precompute` made them from."""

import os
from dataclasses import replace
from typing import Any

from shard_tools.cli.console import warn
from shard_tools.inspect.preview.cards import Section, Tile, Viewer
from shard_tools.inspect.preview.choosing import on_any_side, open_shards
from wdsloader import Area, DataError, Frames, Loader, Shards
from wdsloader.basics.checks import as_list
from wdsloader.dataset.computed.provenance import Provenance
from wdsloader.dataset.resolve.resolver import open_set
from wdsloader.dataset.shards import split_data
from wdsloader.dataset.snapshot import Shard
from wdsloader.storage import Storage, is_remote, redact


class OriginFinder:
    def __init__(self, options: dict[str, Any]) -> None:
        self._origins: list[tuple[set[str], Shards]] = []  # each with the shards that it is for
        with Storage(options.get("storage_options"), options.get("transfer")) as storage:
            for shards in split_data(options["data"]):
                own = open_shards(storage, shards)
                sets = [own, *(open_set(storage, place) for place in shards.joined)]
                found = (_origin_of(storage, one.shards[0]) for one in sets if one.shards)
                if origin := next(filter(None, found), None):
                    self._origins.append(({redact(url) for url in own.urls}, origin))

    def illustrated(self, section: Section, viewer: Viewer) -> Section:
        cards = list(section.cards)
        if any(viewer.formats.values()):
            return section
        for urls, origin in self._origins:
            rows = [n for n, card in enumerate(cards) if card.shard in urls and card.valid]
            if not rows:
                continue
            tiles = _tiles(origin, [cards[n].key for n in rows], viewer)
            for n in rows:
                cards[n] = replace(cards[n], tiles=tiles.get(cards[n].key, []) + cards[n].tiles)
        return replace(section, cards=cards)


def _origin_of(storage: Storage, shard: Shard) -> Shards | None:
    """The pictures that a shard was computed from, if they are still on this machine."""
    folder = shard.snapshot.folder
    provenance = Provenance.of(shard.snapshot.manifest, redact(folder))
    origin = provenance and provenance.origin(folder)
    if not (provenance and origin) or is_remote(folder):
        return None
    kinds = ("picture", "mask", "reference")
    fields = {name: one for name, one in provenance.input_fields().items() if one.kind in kinds}
    places = [str(one) for one in as_list(origin.data)]
    if not fields or not all(os.path.exists(one) or set("*{") & set(one) for one in places):
        return None
    table = open_set(storage, origin.data, index=origin.index)
    if provenance.versioned and table.lineage != provenance.lineage:
        return None  # In another build, the same keys name other samples.
    return Shards(origin.data, fields=fields, where=on_any_side(table), index=origin.index)


def _tiles(origin: Shards, keys: list[str], viewer: Viewer) -> dict[str, list[Tile]]:
    chosen = replace(origin, where=[*(origin.where or ()), ("key", "in", keys)])
    side = 2 * viewer.side
    try:
        with Loader(
            chosen, resize=Area(side, side), frames=Frames(17), batch_size=1, rank=0, world_size=1
        ) as loader:
            own = Viewer.of(loader, viewer.side, viewer.frames)
            cards = [own.section("", batch).cards[0] for batch in loader]
    except DataError as error:
        warn(f"the original pictures are not shown: {error}")
        return {}
    return {
        card.key: [replace(tile, label=f"original {tile.label}") for tile in card.tiles]
        for card in cards
        if card.valid and sum(one.key == card.key for one in cards) == 1  # Keys may repeat.
    }
