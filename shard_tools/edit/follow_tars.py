"""Brings a set into line with the tars in its folder, which users add, rename, copy and replace."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from shard_tools.cli.console import counted
from wdsloader import DataError
from wdsloader.dataset.format.columns import DROPPED, KEY_HASH, is_taken_down
from wdsloader.dataset.format.find_index import index_url, stored_indexes
from wdsloader.dataset.format.hashes import name_hashes
from wdsloader.dataset.format.index import ShardIndex, digest_has_checksums, header_part
from wdsloader.dataset.format.key_finder import KeyFinder
from wdsloader.dataset.format.manifest import check_relative
from wdsloader.dataset.format.scan import have_same_bytes, scan_shard
from wdsloader.dataset.identity.contents import content_hashes_in, content_hashes_of
from wdsloader.dataset.identity.matcher import NEW
from wdsloader.dataset.versions.claims import claim_url
from wdsloader.dataset.versions.draft import UNUSED, Draft
from wdsloader.storage import Storage, join, redact


class FoundTar(NamedTuple):
    """A tar that has its index. `headers` has the `header_part` of each digest that may name it."""

    url: str
    headers: tuple[str, ...]


class TarFollower:
    """Columns, splits and takedowns stay with their samples, in whichever tar those turn up.

    `tars` are by path. `gone` are the paths that the set listed and the folder lacked.
    """

    def __init__(
        self,
        storage: Storage,
        folder: str,
        draft: Draft,
        tars: Mapping[str, FoundTar],
        gone: set[str],
        force: bool,
    ) -> None:
        self._storage, self._folder, self._draft = storage, folder, draft
        self._tars, self._gone, self._force = tars, gone, force
        self._finder: KeyFinder | None = None
        self._lost_rows: dict[str, np.ndarray] = {}  # by path, the places that lay in a lost tar
        self._listed: dict[str, list[int]] = defaultdict(list)  # shards, by their tars' headers
        self.notes: list[str] = []

    def follow(self) -> None:
        numbers = self._match_tars()
        records = self._draft.records
        lost = [
            number
            for number, record in enumerate(records)
            if not (record.retired or record.staged or numbers.get(record.path) == number)
            and (record.path in self._gone or record.path in self._tars)
        ]
        for number in lost:
            self._retire(number)
        for path, index in zip(numbers, self._indexes(list(numbers)), strict=True):
            if not self._describe_again(numbers[path], index):
                self._retire(numbers[path])
        for number in range(len(records)):
            self._note_listed(number)
        present = self._draft.manifest.tar_paths
        arrived = [path for path in self._tars if path not in present]
        for path, index in zip(arrived, self._indexes(arrived), strict=True):
            self._add(path, index)
        for path, places in self._lost_rows.items():
            if count := int((self._draft.status(places) == DROPPED).sum()):
                self.notes.append(f"{counted(count, 'sample')} of {path} left the set")

    def _indexes(self, paths: list[str]) -> Iterator[ShardIndex]:
        return stored_indexes(self._storage, [join(self._folder, path) for path in paths])

    def _match_tars(self) -> dict[str, int]:
        """By path, the shard whose tar it is. A tar that was renamed takes its shard along."""
        records, numbers, unplaced = self._draft.records, {}, []
        for number, record in enumerate(records):
            tar = self._tars.get(record.path)
            if record.retired or record.staged:
                continue
            if tar and header_part(record.present_digest) in tar.headers:
                numbers[record.path] = number
            elif tar or record.path in self._gone:
                unplaced.append(number)
        staged = {record.path for record in records if record.staged}
        free = {
            header: path
            for path, tar in reversed(list(self._tars.items()))
            if path not in numbers and path not in staged
            for header in tar.headers
        }
        for number in unplaced:
            path = free.get(header_part(records[number].present_digest))
            if path and path not in numbers:
                check_relative(path)
                self._release_name(records[number].path)
                records[number], numbers[path] = records[number]._replace(path=path), number
        return numbers

    def _release_name(self, path: str) -> None:
        """A claim would hide a later tar of this name."""
        self._storage.delete_file(claim_url(self._folder, path))

    def _retire(self, number: int) -> None:
        draft, path = self._draft, self._draft.records[number].path
        own = draft.base.places([number])
        lying = draft.places_in_tar(number)[0]
        self._lost_rows[path] = np.union1d(lying, own[is_taken_down(draft.status(own))])
        draft.retire_tar(number)
        if path not in self._tars:
            self._release_name(path)

    def _describe_again(self, number: int, index: ShardIndex) -> bool:
        """False if it is another tar after all."""
        draft, record = self._draft, self._draft.records[number]
        if index.digest != record.present_digest:
            if digest_has_checksums(record.present_digest):
                index = self._with_checksums(record.path, index)
            if not index.is_of_tar(record.present_digest):
                if self._force:
                    return False
                raise checksums_differ(self._tars[record.path].url)
            index.digest = record.present_digest
            self._write(record.path, index)
        draft.replace_tar(number, index, sha256=record.sha256)
        if added := [name for name in index.columns if not draft.base.has_column(name)]:
            places, rows = draft.places_in_tar(number)
            draft.set_columns(places, {name: index.table[name].take(rows) for name in added})
        return True

    def _with_checksums(self, path: str, index: ShardIndex) -> ShardIndex:
        if index.has_checksums:
            return index
        scanned = scan_shard(self._storage, self._tars[path].url, checksums=True)
        scanned = scanned.with_columns({name: index.table[name] for name in index.columns})
        self._write(path, scanned)
        return scanned

    def _write(self, path: str, index: ShardIndex) -> None:
        self._storage.write_file(index_url(join(self._folder, path)), index.to_bytes())

    def _note_listed(self, number: int) -> None:
        record = self._draft.records[number]
        for digest in {record.digest, record.present_digest}:
            self._listed[header_part(digest)].append(number)

    def _add(self, path: str, index: ShardIndex) -> None:
        draft, places = self._draft, self._places(path, index)
        namesakes = self._namesakes(path, index, np.flatnonzero(places == NEW))
        if (places == NEW).all():
            draft.add(path, index, namesakes=namesakes)
            return
        if (places == UNUSED).all():
            self.notes.append(f"{path} only repeats samples that the set has, so it is not read")
        is_new = places == NEW
        # The index's columns may be older than the set's.
        places = draft.add(path, index.without_columns(), places=places, namesakes=namesakes)
        for name in index.columns:
            is_changed = is_new if draft.base.has_column(name) else places >= 0
            rows = np.flatnonzero(is_changed)
            draft.set_columns(places[rows], {name: index.table[name].take(rows)})

    def _places(self, path: str, index: ShardIndex) -> np.ndarray:
        """For each sample of a tar that is new to the set: `NEW`, `UNUSED`, or whose it is."""
        draft, earlier = self._draft, self._listed_before(path, index)
        if earlier is not None and self._is_first_form(earlier, index):
            places = draft.base.places([earlier])
        else:
            places = self._by_key(path, name_hashes(index.keys))
        known = np.flatnonzero(places >= 0)
        has_members = draft.has_members(places[known])
        is_out = is_taken_down(draft.status(places[known]))
        taken = known[has_members & ~is_out]
        is_copy = np.ones(len(taken), bool)
        if earlier is None:
            is_copy = self._are_copies(path, index, taken, places[taken])
        places[taken] = np.where(is_copy, UNUSED, NEW)
        places[known[is_out]] = UNUSED
        if earlier is not None:
            places[places == NEW] = UNUSED
        return places

    def _namesakes(self, path: str, index: ShardIndex, rows: np.ndarray) -> np.ndarray:
        """Those of these new rows that share no more than a key with a sample that was taken down.

        They are new only since a live sample has that key too, as when every tar counts from 0.
        """
        storage, tombstones = self._storage, self._draft.tombstones
        keys = name_hashes(index.keys)
        rows = rows[np.isin(keys[rows], tombstones.keys)]
        if not len(rows):
            return rows
        try:
            places = tombstones.places[np.isin(tombstones.keys, keys[rows])]
            contents = content_hashes_of(storage, self._draft.base, places)
        except DataError:  # Their tars have been replaced, so nothing tells them apart.
            return rows[:0]
        if not contents.all():
            return rows[:0]
        own = content_hashes_in(storage, self._tars[path].url, index, rows)
        return rows[~np.isin(own, contents)]

    def _listed_before(self, path: str, index: ShardIndex) -> int | None:
        """The shard whose tar this is a copy of, as that is now or was before a purge."""
        tar = self._tars[path]
        for number in (n for header in tar.headers for n in self._listed.get(header, ())):
            record = self._draft.records[number]
            if record.retired or header_part(record.present_digest) not in tar.headers:
                if index.is_of_tar(record.digest) or index.is_of_tar(record.present_digest):
                    return number
                continue
            other = self._tars.get(record.path)
            if other and have_same_bytes(self._storage, tar.url, other.url):
                return number
        return None

    def _is_first_form(self, number: int, index: ShardIndex) -> bool:
        record = self._draft.records[number]
        return record.samples == len(index) and index.is_of_tar(record.digest)

    def _by_key(self, path: str, key_hashes: np.ndarray) -> np.ndarray:
        """Keys may repeat from tar to tar, so those of the tar that this replaces go first."""
        base = self._draft.base
        self._finder = self._finder or base.key_finder(self._storage)[0]
        places = self._finder.find(key_hashes)
        lost = self._lost_rows.get(path, np.zeros(0, np.int64))
        by_key: dict[int, deque[int]] = defaultdict(deque)
        for place, key in zip(lost, base.hashes(self._storage, lost, KEY_HASH), strict=True):
            by_key[int(key)].append(place)
        for row, key in enumerate(key_hashes.tolist()):
            if by_key.get(key):
                places[row] = by_key[key].popleft()
        is_first = np.zeros(len(places), bool)
        is_first[np.unique(places, return_index=True)[1]] = True
        return np.where(is_first, places, NEW)

    def _are_copies(
        self, path: str, index: ShardIndex, rows: np.ndarray, places: np.ndarray
    ) -> np.ndarray:
        """Whether samples have the content of those that have their keys already.

        Many sets use the same keys in every tar, so all are read only if one of a few is a copy.
        """
        storage, base = self._storage, self._draft.base
        if not len(rows):
            return np.zeros(0, bool)

        def compare(chosen: np.ndarray) -> np.ndarray:
            ours = content_hashes_in(storage, self._tars[path].url, index, rows[chosen])
            try:
                return ours == content_hashes_of(storage, base, places[chosen])
            except DataError:  # Their tars lie elsewhere, or were renamed in this very call.
                return np.zeros(len(chosen), bool)

        if not compare(np.unique([0, len(rows) // 2, len(rows) - 1])).any():
            return np.zeros(len(rows), bool)
        return compare(np.arange(len(rows)))


def checksums_differ(url: str) -> DataError:
    return DataError(
        f"{redact(url)}: its checksums are not those that it was added with. Restore it, or accept "
        "it as it is with --force."
    )
