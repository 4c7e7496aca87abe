"""Writes a rank's results as tars. A part counts once it has a receipt, which is written last."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from shard_tools.build.write.out_folder import Output
from shard_tools.build.write.shard_writer import ShardWriter
from shard_tools.precompute.inventory import STAMP_COLUMN, digest
from shard_tools.precompute.results import as_safetensors
from shard_tools.precompute.unpadded import Item
from wdsloader.dataset.format.find_index import index_url
from wdsloader.dataset.versions.history import claim
from wdsloader.errors import Skip
from wdsloader.runtime.report import Reporter

RECEIPTS = "_wdsloader/precompute"
_PART_BYTES = 2**30
_NOTHING = {"empty.json": b"{}"}  # A sample that has no member would be missing from a join.


class Receipt(NamedTuple):
    about: dict[str, Any]
    world_size: int
    name: str = ""
    sha256: str | None = None  # None if there is no tar, as every sample was rejected
    stamps: Sequence[int] = ()
    rejects: Sequence[dict[str, Any]] = ()

    @property
    def tar(self) -> str:
        return f"{self.name}.tar"

    @property
    def all_stamps(self) -> list[int]:
        return [*self.stamps, *(one[STAMP_COLUMN] for one in self.rejects)]


class PartWriter:
    """A part holds samples of one run, so a crash costs no more than one shard of the data."""

    def __init__(self, output: Output, prefix: str, blank: Receipt, reporter: Reporter) -> None:
        self._output, self._prefix, self._blank, self._reporter = output, prefix, blank, reporter
        self.encoded, self._run, self._is_sound = 0, -1, True
        self._begin()

    def _begin(self) -> None:
        self._name, self._files = "", ExitStack()
        self._tar: ShardWriter | None = None
        self._stamps: list[int] = []
        self._rejects: list[dict[str, Any]] = []

    def add(self, item: Item, run: np.ndarray, tensors: Mapping[str, torch.Tensor]) -> None:
        """`run` has the stamps of the item's run."""
        stamp = int(run[item.position])
        skip = item.skip or self._fault(item, tensors)
        is_full = self._tar and (item.key in self._tar.samples or self._tar.size >= _PART_BYTES)
        if is_full or item.run != self._run:
            self.finish()
        self._run = item.run
        # A job on another number of ranks may be alive, and must not get this name for its part.
        self._name = self._name or self._prefix + digest(np.append(run, stamp))
        if skip:
            self._rejects.append(skip._asdict() | {STAMP_COLUMN: stamp})
            return
        members = {f"{name}.safetensors": as_safetensors(name, t) for name, t in tensors.items()}
        was_sound, self._is_sound = self._is_sound, False
        if not self._tar:
            output, name = self._output, f"{self._name}.tar"
            claim(output.storage, output.folder, name, "precompute")  # Readers then leave it alone.
            self._tar = ShardWriter(self._files.enter_context(output.replacing(output.file(name))))
        try:
            self._tar.add(item.key, item.texts | members or _NOTHING)
        except OSError as error:  # `replacing` explains it, and deletes the file.
            self._files.__exit__(type(error), error, error.__traceback__)
            raise
        self._stamps.append(stamp)
        self._is_sound = was_sound

    def _fault(self, item: Item, tensors: Mapping[str, torch.Tensor]) -> Skip | None:
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                skip = Skip(item.shard, item.key, name, "holds NaN or infinity")
                self._reporter.left_out([skip], 1)
                return skip
        return None

    def finish(self) -> None:
        """End the part, if one is begun."""
        if not (self._name and self._is_sound):
            return
        self._is_sound, output = False, self._output
        receipt = self._blank._replace(name=self._name, stamps=self._stamps, rejects=self._rejects)
        with self._files:
            if self._tar:
                index, sha256 = self._tar.finish()
                index = index.with_columns({STAMP_COLUMN: pa.array(self._stamps, pa.int64())})
                output.write(index_url(output.file(receipt.tar)), index.to_bytes())
                receipt = receipt._replace(sha256=sha256)
        data = json.dumps(receipt._asdict()).encode()
        output.storage.write_file(output.file(f"{RECEIPTS}/{self._name}.json"), data)
        self.encoded, self._is_sound = self.encoded + len(self._stamps), True
        self._begin()
