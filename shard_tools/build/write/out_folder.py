"""The output folder: whose it is, its work files, and writes that are whole or absent."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from wdsloader import DataError
from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.manifest import MANIFEST_NAME
from wdsloader.dataset.format.own_folder import OWN_FOLDER, VERSIONS
from wdsloader.dataset.format.tab_manifest import tab_shard_name
from wdsloader.dataset.shards import is_tar_name
from wdsloader.legacy.builds import convert_record
from wdsloader.storage import (
    Storage,
    atomic_write,
    cache_folder,
    file_name,
    is_remote,
    join,
    make_private,
    redact,
)
from wdsloader.storage.local.atomic import has_hard_links

BUILD_VERSION = 3  # Raise it whenever the same input would give other bytes.
REJECTS_NAME = "rejects.jsonl"
_RECORD_NAME = "build.json"
_WORK_NAME = ".build"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ADVICE = (
    "--overwrite brings it up to date with this input, and --append adds what it lacks. "
    "Or choose another folder."
)


class BuildRecord(NamedTuple):
    """`content` is a digest of the samples. A set that `is_updated` has had other inputs."""

    version: int
    options: dict[str, Any]
    content: str
    is_updated: bool | None = None

    def difference(self, options: dict[str, Any], content: str | None = None) -> str | None:
        if not 1 <= self.version <= BUILD_VERSION:
            return "another release of wdsloader"
        for name in {**options, **self.options}:
            if self.options.get(name) != options.get(name):
                return f"{name}={self.options.get(name)!r}"
        return None if content in (None, self.content) else "other samples"


@dataclass(frozen=True)
class OutFolder:
    """Runs that change one set side by side each have a `job`, and so their own work files."""

    folder: str
    storage: Storage = field(repr=False)
    job: str = ""
    is_mounted: bool = False  # a bucket, whose files can only be written whole and in one go

    @classmethod
    def at(cls, folder: str, storage: Storage, job: str = "") -> "OutFolder":
        storage.check_writable(folder)
        output = cls(folder, storage, job, not is_remote(folder) and _is_mounted_bucket(folder))
        if output.is_staged:
            make_private(cache_folder() / "builds")
        return output

    @property
    def is_staged(self) -> bool:
        """Whether its files are made in the cache folder, and then copied."""
        return self.is_mounted or is_remote(self.folder)

    @property
    def label(self) -> str:
        return redact(self.folder)

    @property
    def work(self) -> str:
        """A local folder."""
        name = hashlib.sha256(self.folder.encode()).hexdigest()[:20]
        home = cache_folder() / "builds" / name if self.is_staged else self.folder
        return os.path.join(home, f"{_WORK_NAME}-{self.job}" if self.job else _WORK_NAME)

    def file(self, name: str) -> str:
        return join(self.folder, name)

    def work_file(self, name: str) -> str:
        return os.path.join(self.work, name)

    def shard(self, series: str, number: int) -> str:
        return self.file(tab_shard_name(series, number))

    def names(self) -> list[str]:
        is_there = self.storage.is_folder(self.folder)
        return [file_name(url) for url in self.storage.list_folder(self.folder)] if is_there else []

    def has_set(self) -> bool:
        return self.storage.stat(self.file(MANIFEST_NAME)) is not None

    def has_unpacked(self) -> bool:
        return any(path.stat().st_size for path in Path(self.work).glob("*.pack"))

    def read_record(self) -> BuildRecord | None:
        data = self.storage.read_file(self.file(_RECORD_NAME), 2**24)
        try:
            record = None if data is None else BuildRecord(**convert_record(json.loads(data)))
            if record:
                record.difference({})
            return record
        except (ValueError, LookupError, TypeError, AttributeError):
            raise DataError(
                f"{redact(self.file(_RECORD_NAME))}: not written by wdsloader. "
                "Choose another folder."
            ) from None

    def write_record(self, record: BuildRecord) -> None:
        stored = {name: value for name, value in record._asdict().items() if value is not None}
        self.write(self.file(_RECORD_NAME), json.dumps(stored, indent=1).encode() + b"\n")

    def check_ours(self, options: dict[str, Any], content: str | None = None) -> BuildRecord | None:
        """Raise if another data set is here. Returns the record, if this one has been started."""
        if record := self.read_record():
            if cause := record.difference(options, content):
                raise DataError(
                    f"{self.label}: holds a different data set, built with {cause}. {_ADVICE}"
                )
            return record
        ours = (MANIFEST_NAME, f"{options['name']}.txt")
        if taken := sorted(name for name in self.names() if name in ours or is_tar_name(name)):
            advice = (
                _ADVICE if MANIFEST_NAME in taken else "Choose another folder, or empty this one."
            )
            raise DataError(f"{self.label}: holds a different data set ({taken[0]}). {advice}")
        if self.storage.stat(self.file(f"{VERSIONS}/000001.json")):
            raise DataError(
                f"{self.label}: holds the versions of an earlier data set. Delete its folder "
                f"{OWN_FOLDER}, or choose another folder."
            )
        return None

    def discard_unfinished(self, record: BuildRecord) -> None:
        """The shards of a build that never got its manifest."""
        start = tab_shard_name(record.options["name"], 0).removesuffix("0000.tar")
        for name in self.names():
            if name.startswith(start) and name[len(start) :].removesuffix(".tar").isdecimal():
                self.storage.delete_file(self.file(name))
                self.storage.delete_file(index_url(self.file(name)))
        self.storage.delete_file(self.file(_RECORD_NAME))

    def write(self, url: str, data: bytes) -> None:
        with self.replacing(url) as file:
            file.write(data)

    @contextmanager
    def replacing(self, url: str, *, durable: bool = True) -> Iterator[BinaryIO]:
        """A local work file that takes the place of `url` once it is whole."""
        is_copied = self.is_staged and not url.startswith(self.work)
        path = self.work_file(f"{os.getpid()}-{file_name(url)}") if is_copied else url
        try:
            with atomic_write(path, durable=durable and path == url, scratch=self.work) as file:
                yield file
        except OSError as error:
            self.check_work_is_there(error)
            is_ours = str(error.filename).startswith((self.folder, self.work))
            if error.errno not in _NO_ROOM and not is_ours:
                raise  # of the input
            raise DataError(
                f"{self.work if self.is_staged else self.folder}: can't be written: "
                f"{error.strerror}. Once that is mended, the same command finishes the job."
            ) from None
        if path != url:
            try:
                self.storage.put_file(path, url)
            finally:
                os.unlink(path)

    def check_work_is_there(self, error: OSError) -> None:
        if error.errno == errno.ENOENT and str(error.filename).startswith(self.work):
            raise DataError(
                f"{self.label}: a purge, or the same call elsewhere, has deleted this call's work "
                "files. Run it again."
            ) from None

    def remove_partial_files(self) -> None:
        """What a killed run left behind. Only for when no other job shares the work files."""
        for path in Path(self.work).glob("*.*"):
            if path.suffix in (".part", ".sqlite", ".rejects"):
                path.unlink(missing_ok=True)

    def remove_work_files(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)
        if self.is_staged:
            with suppress(OSError):
                os.rmdir(os.path.dirname(self.work))


def _is_mounted_bucket(folder: str) -> bool:
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    try:
        return not has_hard_links(folder)
    except OSError:  # The first write says why.
        return False
