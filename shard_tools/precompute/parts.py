"""Writes a rank's results as tars. A part counts once it has a receipt, which is written last."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shard_tools.build.write.out_folder import OutFolder
from shard_tools.build.write.shard_writer import ShardWriter
from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.format.own_folder import RECEIPTS
from wdsloader.dataset.versions.claims import PART_OWNER, claim
from wdsloader.errors import Skip

_PART_BYTES = 2**30
_NOTHING = {"empty.json": b"{}"}  # A sample that has no member would be missing from a join.


class Receipt(NamedTuple):
    """`work` has the work id of each sample in the tar, and each of `rejects` has its own."""

    provenance: dict[str, Any]
    world_size: int
    name: str = ""
    sha256: str | None = None  # None if there is no tar, as every sample was rejected
    work: Sequence[int] = ()
    rejects: Sequence[dict[str, Any]] = ()

    @property
    def tar(self) -> str:
        return f"{self.name}.tar"

    @property
    def path(self) -> str:
        return f"{RECEIPTS}/{self.name}.json"

    @property
    def all_work(self) -> np.ndarray:
        return np.array([*self.work, *(one["work"] for one in self.rejects)], np.uint64)


class SampleResult(NamedTuple):
    """One sample with all of its variants. `columns` are hidden ones, each with its Arrow type."""

    work: int
    key: str
    members: Mapping[str, bytes]
    columns: Mapping[str, pa.Scalar]
    skip: Skip | None = None


class PartWriter:
    """Gathers results until their chunk ends or a tar is full. `written` counts the stored ones."""

    def __init__(self, output: OutFolder, prefix: str, blank: Receipt) -> None:
        self._output, self._prefix, self._blank = output, prefix, blank
        self.written, self._is_sound = 0, True
        self._chunk, self._left = np.zeros(0, np.uint64), 0
        self._begin()

    def _begin(self) -> None:
        self._name, self._files = "", ExitStack()
        self._tar: ShardWriter | None = None
        self._results: list[SampleResult] = []
        self._rejects: list[dict[str, Any]] = []

    def add(self, result: SampleResult, chunk: np.ndarray) -> None:
        """`chunk` has the work ids of the result's chunk. A part is of only one chunk."""
        is_full = self._tar and (result.key in self._tar.samples or self._tar.size >= _PART_BYTES)
        if is_full or chunk is not self._chunk:
            self.finish()
        if chunk is not self._chunk:
            self._chunk, self._left = chunk, len(chunk)
        self._add(result)
        self._left -= 1
        if not self._left:
            self.finish()

    def _add(self, result: SampleResult) -> None:
        if not self._name:
            # A job on another number of ranks may be alive, and must not get this name too.
            named = self._chunk.tobytes() + result.work.to_bytes(8)
            self._name = self._prefix + hashlib.blake2b(named, digest_size=8).hexdigest()
        if result.skip:
            self._rejects.append(result.skip._asdict() | {"work": result.work})
            return
        was_sound, self._is_sound = self._is_sound, False
        if not self._tar:
            output, name = self._output, f"{self._name}.tar"
            claim(output.storage, output.folder, name, PART_OWNER)  # Readers leave it alone.
            self._tar = ShardWriter(self._files.enter_context(output.replacing(output.file(name))))
        try:
            self._tar.add(result.key, result.members or _NOTHING)
        except OSError as error:  # `replacing` explains it, and deletes the file.
            self._files.__exit__(type(error), error, error.__traceback__)
            raise
        self._results.append(result._replace(members={}))
        self._is_sound = was_sound

    def finish(self) -> None:
        """End the part, if one is begun."""
        if not (self._name and self._is_sound):
            return
        self._is_sound, output, results = False, self._output, self._results
        work = [result.work for result in results]
        receipt = self._blank._replace(name=self._name, work=work, rejects=self._rejects)
        with self._files:
            if self._tar:
                index, sha256 = self._tar.finish()
                columns = {
                    name: pa.array([one.columns[name].as_py() for one in results], first.type)
                    for name, first in results[0].columns.items()
                }
                url = index_url(output.file(receipt.tar))
                output.write(url, index.with_columns(columns).to_bytes())
                receipt = receipt._replace(sha256=sha256)
        write_receipt(output, receipt)
        self.written, self._is_sound = self.written + len(results), True
        self._begin()


def write_receipt(output: OutFolder, receipt: Receipt) -> None:
    output.storage.write_file(output.file(receipt.path), json.dumps(receipt._asdict()).encode())
