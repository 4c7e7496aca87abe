"""Checks one piece of the input and keeps the outcome in a file, for other jobs and later runs.

A spool holds each good row's record and the bytes that lie in no file, then its `ENTRY` array,
then a JSON footer, then the footer's length.
"""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, NamedTuple

import msgpack
import numpy as np
import xxhash

from shard_tools.build.check.probing import SMALL_BYTES, Checked, Checker, file_version
from shard_tools.build.check.tally import RowTally
from shard_tools.build.choices import Choices
from shard_tools.build.inputs.input import Job
from shard_tools.build.row_draft import TIE, FileName, RowDraft
from shard_tools.build.signatures import unsigned
from shard_tools.build.write.out_folder import BUILD_VERSION, OutFolder
from shard_tools.build.write.shard_writer import stored_size
from wdsloader.dataset.identity.fingerprints import FINGERPRINT, field_of, fingerprint
from wdsloader.errors import SampleFault
from wdsloader.storage import redact

# All that the shuffle, the cuts and the match with a set's samples need to know of a row.
ENTRY = np.dtype(
    [
        ("piece", "<u4"), ("row", "<u8"), ("offset", "<u8"), ("length", "<u4"), ("size", "<u8"),
        *FINGERPRINT.descr, ("digest", "<u8"), ("twin", "<u8"),
        ("source", "?"), ("target", "?"), ("prompt", "?"), ("repeat", "?"),
    ]
)  # fmt: skip

_MAX_KEY = 200
_UNSAFE_IN_KEY = re.compile(r"[^\w/ +,=@()-]")
_PLAIN_KEY = re.compile(rf"(?!_)[\w-]{{1,{_MAX_KEY}}}")
_FETCHED_TOGETHER = 8  # rows
_OPEN_SPOOLS = 64
_as_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


class Spooled(NamedTuple):
    path: str
    rows: int
    entries: np.ndarray
    rejects: list[tuple[str, str]]
    tally: RowTally


class SpooledMember(NamedTuple):
    """`checksum` is the xxh3 of its bytes. A small one has them here, as `data`.

    Those of a larger one lie at `offset` in `path`, or in the spool if that is None.
    """

    suffix: str
    data: bytes | None
    path: str | None
    offset: int
    length: int
    checksum: int
    described: Sequence[tuple[Any, ...]]  # the fields of its `Member`s


class SpooledRow(NamedTuple):
    """A good row. `identity` has its `_path` and `_hash` columns."""

    place: str
    key: str | None
    columns: dict[str, Any]
    members: list[SpooledMember]
    identity: dict[str, str]


def read_record(fd: int, entry: Any) -> SpooledRow:
    stored = os.pread(fd, int(entry["length"]), int(entry["offset"]))
    place, key, columns, members, identity = msgpack.unpackb(
        stored, use_list=False, unicode_errors="surrogatepass"
    )
    return SpooledRow(place, key, columns, list(map(SpooledMember._make, members)), identity)


class Spools(AbstractContextManager["Spools"]):
    """Reads the records of entries, in any order, with only a few spools open at a time."""

    def __init__(self, paths: Mapping[int, str] | Sequence[str]) -> None:
        self._paths, self._open = paths, dict[int, int]()

    def __exit__(self, *_: object) -> None:
        while self._open:
            os.close(self._open.popitem()[1])

    def descriptor(self, entry: Any) -> int:
        if (piece := int(entry["piece"])) not in self._open:
            if len(self._open) >= _OPEN_SPOOLS:
                self.__exit__()
            self._open[piece] = os.open(self._paths[piece], os.O_RDONLY)
        return self._open[piece]

    def record(self, entry: Any) -> SpooledRow:
        return read_record(self.descriptor(entry), entry)


def spool(output: OutFolder, choices: Choices, task: tuple[int, Job]) -> Spooled:
    number, job = task
    identity = repr((BUILD_VERSION, choices, job if job.reusable else number))
    path = output.work_file(f"{number}-{hashlib.sha256(identity.encode()).hexdigest()[:20]}.spool")
    if job.reusable and (kept := _reuse(path)):
        return kept
    with output.replacing(path, durable=False) as file:
        return _write(file, path, job, Checker(choices, job.roots, output.storage))


def _fetched(drafts: Iterator[RowDraft], checker: Checker) -> Iterator[RowDraft]:
    while group := list(itertools.islice(drafts, _FETCHED_TOGETHER)):
        checker.fetch(group)
        yield from group


def _write(file: BinaryIO, path: str, job: Job, checker: Checker) -> Spooled:
    entries, rejects, tally, rows = [], [], RowTally(), 0
    drafts, writer = job.piece.drafts(), _SpoolWriter(file)
    for rows, draft in enumerate(_fetched(drafts, checker) if job.roots.has_urls else drafts, 1):
        try:
            if draft.fault == TIE:
                tally.counts["ties"] += 1
                continue
            if draft.fault:
                raise SampleFault(draft.fault)
            members = checker.check(draft)
            if len({member.suffix for member in members}) < len(members):
                raise SampleFault("the sample has two members that get one name")
            record, entry = writer.add(rows - 1, draft, members)
        except SampleFault as fault:
            rejects.append((unsigned(draft.place), unsigned(str(fault))))
            continue
        entries.append(entry)
        tally.add(draft, members, record.columns, record.identity, job.from_text)
    tally.counts.update(checker.counts)
    array = np.array(entries, ENTRY)
    footer = json.dumps([rows, len(array), rejects, tally.to_json(), checker.seen]).encode()
    file.write(array.tobytes() + footer + len(footer).to_bytes(8))
    return Spooled(path, rows, array, rejects, tally)


class _SpoolWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, 0
        self._pack = msgpack.Packer(default=str, unicode_errors="surrogatepass").pack

    def add(self, row: int, draft: RowDraft, members: list[Checked]) -> tuple[SpooledRow, Any]:
        """Returns the row's record, and the fields of its `ENTRY`."""
        key, columns = draft.key and safe_key(draft.key), dict(draft.columns)
        if key != draft.key:
            columns["original_key"] = draft.key
        try:
            facts = [_as_json([key, columns]).encode()]
        except UnicodeEncodeError:
            raise SampleFault("the row has a name or a value that is not valid Unicode") from None
        record, size = SpooledRow(draft.place, key, columns, [], {}), 0
        for (name, given), member in zip(draft.members.items(), members, strict=True):
            suffix, kind, content, length, checksum, described, original_hash = member
            data, file, offset = None, None, 0
            if not isinstance(content, bytes):
                file, offset = content.path, content.offset
            elif length > SMALL_BYTES:
                offset = self._write(content)
            else:
                data = content
            record.members.append(
                SpooledMember(suffix, data, file, offset, length, checksum, described)
            )
            facts.append(f"{suffix} {checksum}".encode())
            size += stored_size(key, suffix, length)
            if field := field_of(suffix, kind):
                record.identity[f"{field}_hash"] = original_hash
                if path := draft.paths.get(name, isinstance(given, FileName) and given.text):
                    record.identity[f"{field}_path"] = _as_stored(path)
        offset = self._write(packed := self._pack(record))
        digest = int.from_bytes(hashlib.blake2b(b"".join(facts), digest_size=8).digest())
        hashes = *_fingerprint(record, members), digest, _twin(draft, members)
        has = "src.*" in draft.members, "tgt.*" in draft.members, "txt" in draft.members
        return record, (0, row, offset, len(packed), size, *hashes, *has, False)

    def _write(self, data: bytes) -> int:
        """Returns where."""
        self._size += self._file.write(data)
        return self._size - len(data)


def _as_stored(path: str) -> str:
    is_plain = path.isascii() and ":" not in path
    return path if is_plain else redact(path).encode(errors="replace").decode()


def _fingerprint(record: SpooledRow, members: list[Checked]) -> tuple[int, ...]:
    own = {name: value for name, value in record.columns.items() if value is not None}
    files: list[Any] = members  # They have the suffix, kind and checksum of a `Member`.
    return fingerprint(record.key, record.identity | own, files)


def _twin(draft: RowDraft, members: list[Checked]) -> int:
    """The same for two rows that name the same files or, if they name none, hold the same."""
    given = zip(draft.members.values(), members, strict=True)
    named = [f"{c.text} {member.checksum}" for c, member in given if isinstance(c, FileName)]
    facts = " ".join(named or [str(member.checksum) for member in members])
    return xxhash.xxh3_64_intdigest(facts.encode(errors="replace"))


def safe_key(key: str) -> str:
    """WebDataset ends a key at its first dot, and skips names that start with two underscores."""
    if _PLAIN_KEY.fullmatch(key):
        return key
    parts = _UNSAFE_IN_KEY.sub("_", key[-_MAX_KEY:]).split("/")
    return "/".join(re.sub("^__+", "_", part) for part in parts if part) or "_"


def _reuse(path: str) -> Spooled | None:
    try:
        with open(path, "rb") as file:
            file.seek(-8, os.SEEK_END)
            length = int.from_bytes(file.read())
            start = file.seek(-8 - length, os.SEEK_END)
            rows, count, rejects, tally, seen = json.loads(file.read(length))
            file.seek(start - count * ENTRY.itemsize)
            entries = np.frombuffer(file.read(count * ENTRY.itemsize), ENTRY)
    except (OSError, ValueError, OverflowError):
        return None
    if any(file_version(name) != (version and tuple(version)) for name, version in seen.items()):
        return None
    return Spooled(path, rows, entries, rejects, RowTally.from_json(tally))
