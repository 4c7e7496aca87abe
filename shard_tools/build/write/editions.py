"""How a build's shards join the folder: as a new set, added to the set, or in its place.

Added and replacing shards get a name of their own, such as `wds_data-1f0c92ab_0000.tar`, from
what is in them. So no file of an older version is touched, and runs side by side never collide.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from shard_tools.build.write.out_folder import REJECTS_NAME, BuildRecord, Output
from shard_tools.build.write.shard import checksum, finished_index
from shard_tools.build.write.spool import key_hash
from shard_tools.build.write.survey import Survey
from shard_tools.cli.console import counted
from shard_tools.inspect.opening import stored_indexes
from shard_tools.tables.column_kinds import ColumnType
from wdsloader import DataError
from wdsloader.dataset.format.manifest import Manifest
from wdsloader.dataset.table import Table
from wdsloader.dataset.versions.commit import Draft, commit
from wdsloader.dataset.versions.history import claim, read_newest
from wdsloader.storage import Storage, file_name, join

_SHARD_NAME = re.compile(r"wds_(.+)_\d{4,}\.tar")


class Overtaken(Exception):
    """Another run has added the same keys in the meantime."""


@dataclass
class Edition:
    """A new set. `entries` have their final rows, and are in the input's order."""

    output: Output
    record: BuildRecord
    entries: np.ndarray
    columns: dict[str, ColumnType]
    series: str  # the shards' name
    rejects_name: str = REJECTS_NAME
    is_committed: bool = False
    notes: list[str] = field(default_factory=list)
    may_mend: bool = False  # A shard that has gone missing may be written again.

    def reserve(self, urls: Sequence[str]) -> None:
        """Before the shards are written."""
        if self.output.read_record() is None:
            self.output.write_record(self.record)

    def commit(self, urls: Sequence[str]) -> None:
        self._commit(urls, "build", lambda draft: not draft.records)

    def _commit(self, urls: Sequence[str], note: str, prepare: Callable[[Draft], bool]) -> None:
        storage, checksums = self.output.storage, [checksum(self.output, url) for url in urls]

        def change(draft: Draft) -> None:
            if prepare(draft):
                for url, index, sha256 in zip(
                    urls, stored_indexes(storage, urls), checksums, strict=True
                ):
                    numbered = not self.entries["key"].any()
                    draft.add(file_name(url), index, sha256, numbered=numbered)

        commit(storage, self.output.folder, note, change)


class Replacement(Edition):
    def reserve(self, urls: Sequence[str]) -> None:
        for url in urls:  # Readers leave a claimed tar alone until a version lists it.
            claim(self.output.storage, self.output.folder, file_name(url), self.series)

    def commit(self, urls: Sequence[str]) -> None:
        def prepare(draft: Draft) -> bool:
            if _lists(draft.base.manifest, self.series):
                return False
            for number, record in enumerate(draft.records):
                draft.retire_tar(number)
                claim(self.output.storage, self.output.folder, record.path, "dropped")
            draft.manifest.lineage, draft.manifest.info = self.series, {}
            return True

        self._commit(urls, "build --overwrite", prepare)
        earlier = self.output.read_record()
        self.output.write_record(self.record._replace(series=self.series))
        if earlier and (name := earlier.options["name"]) != self.record.options["name"]:
            self.output.storage.delete_file(self.output.file(f"{name}.txt"))


@dataclass
class Addition(Replacement):
    survey: Survey | None = None

    def commit(self, urls: Sequence[str]) -> None:
        def prepare(draft: Draft) -> bool:
            assert self.survey is not None
            now = addition(self.output, self.record, self.survey, draft.base.manifest)
            if now.series != self.series:
                raise Overtaken
            info = draft.manifest.info
            info["appended"] = info.get("appended", {}) | {_digest(self.record): self.series}
            info["rows"] = int(self.entries["row"].max()) + 1
            return not now.is_committed

        self._commit(urls, "build --append", prepare)


def _digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def _lists(manifest: Manifest | None, series: str) -> bool:
    names = (
        _SHARD_NAME.fullmatch(shard.path)
        for shard in (manifest or Manifest()).shards
        if not shard.retired
    )
    return any(name and name[1] == series for name in names)


def _columns(survey: Survey) -> dict[str, ColumnType]:
    own = survey.tally.columns()
    return own | {n: ColumnType(pa.string()) for n in sorted(survey.tally.identity) if n not in own}


def new_set(output: Output, record: BuildRecord, survey: Survey) -> Edition:
    """Raises if the folder holds anything but this very set, whole or in part."""
    started = output.check_ours(record.options, record.content) or record
    series, columns = started.series or record.options["name"], _columns(survey)
    if started.version < record.version:  # Its other shards must have the columns that it chose.
        tars = (output.file(name) for name in output.names() if _SHARD_NAME.fullmatch(name))
        if index := next(filter(None, (finished_index(output, url) for url in tars)), None):
            columns = {name: ColumnType(index.table[name].type) for name in index.columns}
    manifest = read_newest(output.storage, output.folder)
    edition = Edition(output, record, survey.entries, columns, series, is_committed=bool(manifest))
    edition.may_mend = not (manifest and any(shard.purged for shard in manifest.shards))
    return edition


def replacement(output: Output, record: BuildRecord, survey: Survey, base: Manifest) -> Edition:
    earlier = output.read_record()
    if earlier and not earlier.difference(record.options, record.content):
        own = earlier.series or earlier.options["name"]
        if all(_lists(Manifest([shard]), own) for shard in base.shards if not shard.retired):
            return new_set(output, record, survey)
    series = f"{record.options['name']}-{_digest(record, base.lineage or base.digest)[:8]}"
    edition = Replacement(output, record, survey.entries, _columns(survey), series)
    if removed := sum(shard.removed for shard in base.shards):
        edition.notes.append(
            f"{counted(removed, 'sample')} had been removed from the old set; "
            "if the input still has them, they are back"
        )
    if lost := [name for name in base.columns if name not in edition.columns]:
        edition.notes.append(f"the new set lacks the old one's columns {', '.join(lost)}")
    return edition


def addition(output: Output, record: BuildRecord, survey: Survey, base: Manifest) -> Edition:
    entries, columns, digest = survey.entries.copy(), _columns(survey), _digest(record)
    rejects_name = f"rejects-{digest[:8]}.jsonl"
    series = base.info.get("appended", {}).get(digest)
    if (first := output.read_record()) and not first.difference(record.options, record.content):
        series = first.series or first.options["name"]
    if series:
        note = "the set has been given these very samples before, so nothing was added"
        return Addition(
            output, record, entries, columns, series, rejects_name, True, [note], survey=survey
        )
    import pyarrow.compute as pc  # slow to import

    snapshot = Table.of(output.storage, output.folder, base)
    first_row = max(base.info.get("rows", 0), int(snapshot.samples.sum()))
    for group in snapshot.groups():
        old = snapshot.read_columns(output.storage, snapshot.places(group), ["key", *columns])
        keys = old.pop("key").drop_null()
        numbers = keys.filter(pc.match_substring_regex(keys, r"^\d{9,15}$")).cast(pa.int64())
        first_row = max(first_row, (pc.max(numbers).as_py() or 0) + 1)
        if entries["key"].any():
            taken = np.fromiter(map(key_hash, keys.to_pylist()), np.uint64)
            entries["repeat"] |= np.isin(entries["key"], taken)
        for name, values in old.items():
            if values.null_count < len(values) and name in survey.tally.kinds:
                columns[name] = _like(name, columns[name], survey.tally.kinds[name], values.type)
    entries["row"] += first_row
    repeats = hashlib.sha256(entries["repeat"].tobytes()).hexdigest()
    series = f"{record.options['name']}-{_digest(record, first_row, repeats)[:8]}"
    edition = Addition(output, record, entries, columns, series, rejects_name, survey=survey)
    if lacking := [name for name in base.columns if name not in columns]:
        edition.notes.append(f"the new samples have null in the columns {', '.join(lacking)}")
    return edition


def _like(name: str, new: ColumnType, kinds: set[str], old: pa.DataType) -> ColumnType:
    """A filter must be able to compare a column's old values and its new ones."""
    if old in (new.type, pa.string()) or kinds <= {"blank"}:
        return new._replace(type=old)
    if all(pa.types.is_integer(type) or pa.types.is_floating(type) for type in (old, new.type)):
        return new
    raise DataError(
        f"the column {name!r} is {old} in the set, but {new.type} in the input. "
        "Mend its values, or give it another name."
    )


def write_tab_manifest(storage: Storage, folder: str, manifest: Manifest) -> Manifest:
    """NAME.txt gets a line for each build whose shards the set has, if `build` made all of it.

    Returns the newest version, since another tool may commit meanwhile.
    """
    while record := Output(folder, storage).read_record():
        counts = defaultdict(list)
        for shard in (one for one in manifest.shards if not one.retired):
            found = _SHARD_NAME.fullmatch(shard.path)
            counts[found and found[1]].append(shard.samples_in_tar)
        text = "".join(f"{series}\t{sum(own)}\t{len(own)}\n" for series, own in counts.items())
        url = join(folder, f"{record.options['name']}.txt")
        if None not in counts and storage.read_file(url, 2**26) != text.encode():
            storage.write_file(url, text.encode())
        if (newest := read_newest(storage, folder) or manifest).number == manifest.number:
            break
        manifest = newest
    return manifest
