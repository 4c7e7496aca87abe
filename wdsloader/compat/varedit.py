"""A drop-in for VAREdit's `WDSEditDataset`."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from torch.utils.data import IterableDataset

from wdsloader.checks import check_int
from wdsloader.compat.passes import PassCounter
from wdsloader.dataset.format.tab_manifest import read_tab_manifest
from wdsloader.dataset.shards import Place, Shards, absolute, is_tar_name
from wdsloader.errors import DataError
from wdsloader.fields.field import Field
from wdsloader.geometry.frames import Frames
from wdsloader.geometry.template import Template
from wdsloader.loader import Loader, inspect_plan
from wdsloader.runtime.transport import WorkerBatch, WorkerList
from wdsloader.storage import Storage, join, redact
from wdsloader.storage.urls import is_http

MANIFESTS = ("SEEDEdit", "ImgEdit")

_FILE = "<FILE>"
# VAREdit stretches a target onto its source, whatever their aspect ratios.
_FIELDS = {"source": "src", "target": Field("tgt", fit="stretch"), "prompt": "txt"}


class WDSEditDataset(IterableDataset[Sequence[Any]]):
    """An endless stream of full batches `(src, tgt, prompts)`, in the square template of `pn`.

    `data_path` holds `SEEDEdit.txt` and `ImgEdit.txt`. `shards` says where their tars are, if not
    there too: a folder or a pattern with `<FILE>`, or one for each manifest, as a pair or by name.
    `buffersize` has no effect. Other keywords, such as `seed` and `threads`, go to `Loader`.

    Every `iter()` starts a freshly shuffled pass. All ranks must call it equally often.
    """

    def __init__(
        self,
        data_path: Place,
        buffersize: int | None,
        pn: str,
        batch_size: int,
        *,
        shards: Place | Sequence[Place] | Mapping[str, Place] | None = None,
        **options: Any,
    ) -> None:
        resize, folder = Template("infinity", pn, aspect=1.0), absolute(data_path)
        places = _places_by_manifest(folder, shards)
        sets, self._samples = [], 0
        with Storage(options.get("storage_options"), options.get("transfer")) as storage:
            for name, place in places.items():
                # Training on one of the two is done by leaving the other's manifest empty.
                rows = read_tab_manifest(storage, join(folder, f"{name}.txt"), least_shards=0)
                self._samples += sum(row.samples for row in rows)
                if urls := [_shard_url(place, file) for row in rows for file in row.shard_names()]:
                    sets.append(Shards(urls, name=name))
        if not sets:
            raise DataError(f"{redact(folder)}: neither SEEDEdit.txt nor ImgEdit.txt lists a shard")
        self._passes = PassCounter()
        options.setdefault("fields", _FIELDS)
        self._loader = Loader(
            sets, resize=resize, frames=Frames(1), batch_size=batch_size, resampled=True, **options
        )

    def __len__(self) -> int:
        """The samples that the manifests state, on all ranks together. Not a count of batches."""
        return self._samples

    def __iter__(self) -> Iterator[Sequence[Any]]:
        # Not a generator: a worker must count its pass even if it is never asked for a batch.
        planner, *_ = inspect_plan(self._loader)
        # Unlike `set_epoch`, loading a state also moves a single DataLoader worker.
        self._loader.load_state_dict({"state": planner.encode(planner.start(self._passes.begin()))})
        return map(_as_triple, self._loader)

    def set_epoch(self, epoch: int) -> None:
        """Number the next pass, so that a restarted job doesn't begin as the first did."""
        self._passes.set_next(check_int("epoch", epoch, 0))

    def stats(self) -> dict[str, Any]:
        """As `Loader.stats`."""
        return self._loader.stats()

    def close(self) -> None:
        """As `Loader.close`."""
        self._loader.close()


def _as_triple(batch: Any) -> Sequence[Any]:
    triple = batch["source"][:, :, 0], batch["target"][:, :, 0], batch["prompt"]
    if not isinstance(batch, WorkerBatch):
        return triple
    shared = WorkerList(triple)
    shared.on_arrival = batch.on_arrival
    return shared


def _places_by_manifest(folder: str, shards: Any) -> dict[str, str]:
    if shards is None or isinstance(shards, str | os.PathLike):
        given = dict.fromkeys(MANIFESTS, shards)
    elif isinstance(shards, Mapping):
        given = {str(name).removesuffix(".txt"): place for name, place in shards.items()}
    elif isinstance(shards, list | tuple) and len(shards) == len(MANIFESTS):
        given = dict(zip(MANIFESTS, shards, strict=True))
    else:
        raise ValueError(
            f"shards must be a pattern such as '/data/{_FILE}', or two: SEEDEdit's and ImgEdit's"
        )
    for name in given.keys() - MANIFESTS:
        raise ValueError(f"shards names {name!r}, but the manifests are SEEDEdit and ImgEdit")
    return {name: absolute(given.get(name) or folder) for name in MANIFESTS}


def _shard_url(place: str, file: str) -> str:
    is_command = place.startswith("pipe:")
    if _FILE not in place:
        if is_command or is_tar_name(place) or re.search("<.*>", place):
            raise ValueError(
                f"shards needs {_FILE} for the tar's name, which {redact(place)} lacks"
            )
        return join(place, file)
    if is_command and not re.fullmatch(r"[\w./+=@-]+", file):
        raise DataError(
            f"the shard name {file!r} can't go into a pipe: command. Rename it to letters, digits "
            "and . / + = @ - _"
        )
    return place.replace(_FILE, quote(file) if is_http(place) else file)
