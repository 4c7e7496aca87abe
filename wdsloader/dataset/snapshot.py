"""One stored version of one set: its manifest, and the way to its tars and their indexes."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from wdsloader.dataset.format.columns import LOCATION
from wdsloader.dataset.format.find_index import find_indexes, index_url, shard_has_changed
from wdsloader.dataset.format.index import FORMAT, ShardIndex
from wdsloader.dataset.format.manifest import Manifest, ShardRecord
from wdsloader.dataset.format.member_records import MemberRecords
from wdsloader.dataset.format.shapes import extents_of, pack_block, unpack_blocks
from wdsloader.dataset.format.table_files import read_ranges
from wdsloader.dataset.versions.history import newest_after, version_url
from wdsloader.errors import DataError
from wdsloader.legacy.manifests import has_version_file
from wdsloader.legacy.reordered import ReorderedShards
from wdsloader.legacy.tables import with_tables
from wdsloader.media.members import Member
from wdsloader.storage import ByteRange, Storage, is_remote, join, redact


class Tar(NamedTuple):
    """A file to read members from. If it is `packed`, offsets are into the unpacked stream."""

    file: str
    size: int
    packed: bool

    def range_of(self, member: Member) -> ByteRange:
        return ByteRange(self.file, member.offset, member.length, self.size, self.packed)


class Snapshot:
    """`folder` holds the manifest. Loose tars have none, and a manifest in memory.

    `urls` has each shard's tar under its own name. `newest` is the latest version that `follow`
    has seen, which may be this one.
    """

    def __init__(
        self, folder: str, manifest: Manifest, urls: Sequence[str], root: str = ""
    ) -> None:
        self.folder, self.manifest, self.urls, self._root = folder, manifest, urls, root
        self.newest = self
        self.last_seen = manifest  # may be that of another set, which has taken the folder

    @classmethod
    def open(
        cls,
        storage: Storage,
        folder: str,
        manifest: Manifest,
        root: str | None = None,
        named: Mapping[str, str] | None = None,
    ) -> "Snapshot":
        """The tars lie under `root`, or in `folder`, but for those whose URLs are `named`."""
        urls = shard_urls(root or folder, manifest)
        if named:
            urls = [
                named.get(one.path, url) for one, url in zip(manifest.shards, urls, strict=True)
            ]
        if manifest.format < FORMAT:
            manifest = with_tables(storage, folder, manifest, urls)
        return cls(folder, manifest, urls, root or folder)

    def shards(self) -> list["Shard"]:
        records = self.manifest.shards
        return [Shard(self, number, records[number], url) for number, url in enumerate(self.urls)]

    def follow(self, storage: Storage) -> None:
        """Look for a later version."""
        if not self.folder:
            return
        found = self.last_seen = newest_after(storage, self.folder, self.last_seen)
        if is_remote(self.folder) and has_version_file(found.format):
            # A server may refuse the next version because there is none, or because our credentials
            # have expired. Samples could still come from the disk cache, so this one must be shown.
            storage.stat(version_url(self.folder, found.number))
        if found.number <= self.newest.manifest.number or found.lineage != self.manifest.lineage:
            return
        named = dict(zip([record.path for record in self.manifest.shards], self.urls, strict=True))
        newest = Snapshot.open(storage, self.folder, found, self._root, named)
        for number, record in enumerate(found.shards):
            if not self.newest.has_tar(record):
                storage.forget(newest.urls[number])
        self.newest = newest

    def has_tar(self, record: ShardRecord) -> bool:
        """Whether this version lists the very file that the record of another version means."""
        return (record.path, record.present_digest, record.staged) in self._tars

    @cached_property
    def _tars(self) -> set[tuple[str, str, str | None]]:
        present = (record for record in self.manifest.shards if not record.retired)
        return {(record.path, record.present_digest, record.staged) for record in present}

    def counterpart(self, shard: "Shard") -> "Shard | None":
        """The shard of another version of this set, in this one. It has the same number."""
        records, number = self.manifest.shards, shard.number
        if number >= len(records) or records[number].identity != shard.record.identity:
            found = self._reordered.find(shard.record)
            if found is None:
                return None
            number = found
        return Shard(self, number, records[number], self.urls[number])

    @cached_property
    def _reordered(self) -> ReorderedShards:
        return ReorderedShards(self.manifest.shards)

    def file(self, number: int) -> str:
        """Where a tar's bytes are now."""
        staged = self.manifest.shards[number].staged
        return join(self.folder, staged) if staged else self.urls[number]

    def index_file(self, number: int) -> str:
        if self.manifest.detached:
            return index_url(join(self.folder, self.manifest.shards[number].path))
        return index_url(self.file(number))

    def indexes(self, storage: Storage, numbers: Sequence[int]) -> Iterator[tuple[int, ShardIndex]]:
        """Each tar's index, in any order, checked against the manifest."""
        files = [self.file(number) for number in numbers]
        index_files = [self.index_file(number) for number in numbers]
        for position, index in find_indexes(storage, files, index_files):
            record = self.manifest.shards[numbers[position]]
            if len(index) != record.samples_in_tar or not index.is_of_tar(record.present_digest):
                raise shard_has_changed(self.urls[numbers[position]])
            yield numbers[position], index

    def blocks(self, storage: Storage, numbers: Sequence[int]) -> list[bytes | memoryview]:
        """Each shard's block of shapes."""
        segments, in_memory = self.manifest.segments, self.manifest.in_memory
        found: dict[int, bytes | memoryview] = {}
        wanted, urls = {}, {}
        for number in numbers:
            segment, _, offset, length = self.manifest.shards[number].tables
            file = segments[segment].shapes
            if file.path in in_memory:
                found[number] = in_memory[file.path][offset : offset + length]
                continue
            if segment not in urls:
                urls[segment] = join(self.folder, file.path)
            wanted[number] = ByteRange(urls[segment], offset, length, file.size)
        try:
            found.update(zip(wanted, read_ranges(storage, list(wanted.values())), strict=True))
        except DataError:
            has_moves = any(LOCATION in segments[segment].columns for segment in urls)
            if has_moves or all(storage.stat(url) for url in urls.values()):
                raise
            for number, index in self.indexes(storage, list(wanted)):  # the same, more slowly
                found[number] = pack_block(extents_of(index)).data
        return [found[number] for number in numbers]

    def shapes(self, storage: Storage, numbers: Sequence[int]) -> MemberRecords:
        """The extents of these shards' members, as stored, with all rows end to end."""
        blocks = self.blocks(storage, numbers)
        counts = [self.manifest.shards[number].layout_counts for number in numbers]
        try:
            return unpack_blocks(blocks, counts, self.manifest.layouts)
        except ValueError as error:
            raise DataError(
                f"{redact(self.folder)}: the shapes file does not match its samples ({error}). "
                "`wdsloader index` writes it again."
            ) from None


class Shard(NamedTuple):
    snapshot: Snapshot
    number: int  # in its manifest
    record: ShardRecord
    url: str  # of the tar under its own name


def shard_urls(folder: str, manifest: Manifest) -> list[str]:
    if is_remote(folder):
        return [join(folder, record.path) for record in manifest.shards]
    prefix = join(folder, "")
    return [prefix + record.path for record in manifest.shards]
