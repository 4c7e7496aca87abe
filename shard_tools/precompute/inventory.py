"""Stamps each sample by what its result is made from, and shares out those that have no result."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from shard_tools.precompute.unpadded import Run, UnpaddedReader
from wdsloader import Field
from wdsloader.geometry.draws import mix

STAMP_COLUMN = "precompute_input"
_PARTNERS = "members"  # a name that no column may have
_LONGEST_RUN = 4096


class Inventory:
    """Made from the set's tables alone. A stamp is an int64 that no other sample has.

    Tars never change, so a shard and row stand for a sample's members. Its columns may change.
    """

    def __init__(self, reader: UnpaddedReader, exclude: Collection[str] | None) -> None:
        self._reader, self.source = reader, reader.whole_source()
        shards = range(len(self.source.shards))
        self._starts = np.cumsum([0, *self.source.samples.tolist()])
        self._seen = Counter[tuple[str, str]]()
        self._stamps = np.concatenate([np.zeros(0, np.int64), *map(self._stamp, shards)])
        self._live = self.source.status(reader.storage, self.source.places()) == 0
        numbers = {shard.record.path: number for number, shard in enumerate(self.source.shards)}
        # Of the samples that are wanted: the reader's shard and place, row in all shards, pixels.
        wanted = [np.zeros((4, 0), np.int64)]
        for shard, named in enumerate(reader.dataset.table.shards):
            if len(rows := reader.rows(shard)):
                is_whole = self.source is reader.dataset.table
                start = self._starts[number := shard if is_whole else numbers[named.record.path]]
                own = [[shard] * len(rows), range(len(rows)), start + rows, reader.pixels(shard)]
                wanted.append(np.array(own, np.int64)[:, self._included(number, rows, exclude)])
        self._shard, self._place, rows, self._pixels = np.concatenate(wanted, axis=1)
        self.wanted, self._is_wanted = self._stamps[rows], np.zeros(len(self._stamps), bool)
        self._is_wanted[rows] = True
        self._order = np.argsort(self._stamps)

    def _stamp(self, shard: int) -> np.ndarray:
        record, fields = self.source.shards[shard].record, self._reader.text_fields
        names = self._reader.read_columns
        storage, own = self._reader.storage, self.source.places([shard])
        found = self.source.read_columns(storage, own, names)
        columns = {name: values.to_pylist() for name, values in found.items()}
        if joins := self.source.joins:
            theirs = [j.table.revisions(storage, j.places[own].clip(0)).tolist() for j in joins]
            columns[_PARTNERS] = list(zip(*theirs, strict=True))
        rows = ({name: own[n] for name, own in columns.items()} for n in range(record.samples))
        if columns:
            texts = np.array([_hash(_texts(fields, row)) for row in rows], np.uint64)
        else:
            texts = np.full(record.samples, _hash(_texts(fields, {})), np.uint64)
        places = np.arange(record.samples, dtype=np.uint64)
        identity = record.path, record.digest
        self._seen[identity] += 1  # Tars in different folders may look alike.
        tar = identity * self._seen[identity]
        return mix(_hash(tar), places, texts).view(np.int64)

    def _included(self, shard: int, rows: np.ndarray, exclude: Collection[str] | None) -> Any:
        if not exclude:
            return slice(None)
        keys = self.source.stored_column(self._reader.storage, self.source.places([shard]), "key")
        return [key not in exclude for key in keys.take(rows).to_pylist()]

    def locate(self, stamps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shard and row of each stamp. The shard is -1 if that sample has changed or gone."""
        places = np.searchsorted(self._stamps, stamps, sorter=self._order)
        rows = self._order[np.minimum(places, len(self._order) - 1)]
        shards = np.searchsorted(self._starts, rows, "right") - 1
        is_there = (self._stamps[rows] == stamps) & self._live[rows]
        return np.where(is_there, shards, -1), rows - self._starts[shards]

    def is_current(self, stamps: np.ndarray) -> np.ndarray:
        return self.locate(stamps)[0] >= 0

    def narrow(self, stamps: np.ndarray) -> None:
        """Want only those of the wanted samples that have one of these stamps."""
        kept = np.isin(self.wanted, stamps)
        self.wanted, self._shard = self.wanted[kept], self._shard[kept]
        self._place, self._pixels = self._place[kept], self._pixels[kept]
        self._is_wanted &= np.isin(self._stamps, self.wanted)

    def is_for_another_call(self, stamps: np.ndarray) -> bool:
        """Whether these samples are still in the data, but this call wants none of them."""
        shards, rows = self.locate(stamps)
        current = (self._starts[shards] + rows)[shards >= 0]
        return bool(len(current)) and not self._is_wanted[current].any()

    def share(self, settled: np.ndarray, recent: np.ndarray) -> Iterator[tuple[Run, np.ndarray]]:
        """This rank's runs, each with its stamps. Ranks get successive samples of equal pixels.

        `settled` results are the same for every rank. `recent` ones may be the work of a rank that
        started earlier, so they must not move the boundaries between the shares.
        """
        rank, world_size, _ = self._reader.ranks
        pending = np.flatnonzero(~np.isin(self.wanted, settled))
        work = np.maximum(self._pixels[pending], 1).astype(np.float64)
        owners = ((np.cumsum(work) - work / 2) * world_size // work.sum()).astype(np.int64)
        own = pending[(owners == rank) & ~np.isin(self.wanted[pending], recent)]
        for of_shard in np.split(own, np.flatnonzero(np.diff(self._shard[own])) + 1):
            for start in range(0, len(of_shard), _LONGEST_RUN):
                run = of_shard[start : start + _LONGEST_RUN]
                yield Run(int(self._shard[run[0]]), self._place[run]), self.wanted[run]


def _texts(fields: Mapping[str, Field], row: Mapping[str, Any]) -> list[Any]:
    """Where each field's text lies, or the text itself if a column gives it.

    So `column:caption;txt` stamps a sample that has no caption as `txt` does.
    """
    found: list[Any] = [row.get(_PARTNERS)]
    for _, field in sorted(fields.items()):
        values = (row.get(name) for name in field.columns)
        value = next((v for v in values if v is not None and str(v).strip()), None)
        member = ";".join(p for p in field.member.split(";") if not p.startswith("column:"))
        is_hidden = value is not None and field.member.startswith("column:")
        found.append((value, None if is_hidden else member))
    return found


def digest(stamps: np.ndarray) -> str:
    return hashlib.blake2b(stamps.astype("<i8").tobytes(), digest_size=8).hexdigest()


def _hash(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(value).encode(), digest_size=8).digest())
