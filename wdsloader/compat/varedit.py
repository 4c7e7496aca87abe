"""A drop-in for VAREdit's `WDSEditDataset`."""

import os
import re
import secrets
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from torch.utils.data import IterableDataset, get_worker_info

from wdsloader.basics.checks import check_int
from wdsloader.dataset.format.tab_manifest import read_tab_manifest
from wdsloader.dataset.shards import PathOrUrl, Shards, absolute, is_tar_name
from wdsloader.errors import DataError
from wdsloader.fields.field import Field
from wdsloader.geometry.frames import Frames
from wdsloader.geometry.template import Template
from wdsloader.integrations.board import has_store
from wdsloader.integrations.launchers import find_ranks
from wdsloader.integrations.peers import Peers
from wdsloader.loader import Loader
from wdsloader.runtime.transport import WorkerBatch, WorkerList
from wdsloader.storage import Storage, join, redact
from wdsloader.storage.cache.location import cache_folder, make_private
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

    Every `iter()` starts a freshly shuffled pass. All ranks must call it equally often. Without
    `seed`, each start of the job has a new one, since this class has no state to resume from.
    """

    def __init__(
        self,
        data_path: PathOrUrl,
        buffersize: int | None,
        pn: str,
        batch_size: int,
        *,
        shards: PathOrUrl | Sequence[PathOrUrl] | Mapping[str, PathOrUrl] | None = None,
        **options: Any,
    ) -> None:
        resize = Template("infinity", pn, aspect=1.0)
        folder = absolute(data_path)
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
        if "seed" not in options:
            options["seed"] = _fresh_seed(folder, options)
        options.setdefault("fields", _FIELDS)
        self._loader = Loader(
            sets, resize=resize, frames=Frames(1), batch_size=batch_size, resampled=True, **options
        )

    def __len__(self) -> int:
        """The samples that the manifests state, on all ranks together. Not a count of batches."""
        return self._samples

    def __iter__(self) -> Iterator[Sequence[Any]]:
        # Not a generator: a worker must count its pass even if it is never asked for a batch.
        batches = iter(self._loader)
        if get_worker_info() is None:  # Workers go on to the next epoch by themselves.
            self._loader._cursor.book(self._loader.epoch + 1)
        return map(_as_triple, batches)

    def set_epoch(self, epoch: int) -> None:
        """Number the next pass, so that a job with a `seed` doesn't begin as it did before."""
        self._loader._cursor.start_epoch(check_int("epoch", epoch, 0))

    def stats(self) -> dict[str, Any]:
        """As `Loader.stats`."""
        return self._loader.stats()

    def close(self) -> None:
        """As `Loader.close`."""
        self._loader.close()


def _fresh_seed(folder: str, options: Mapping[str, Any]) -> int:
    """Another for each start of a job, and the same on all of its ranks."""
    given = (options.get(name) for name in ("rank", "world_size", "ranks_per_node", "group"))
    rank, world_size, _ = find_ranks(*given)
    if has_store() or world_size == 1:
        return Peers(None, folder).first_found("seed", secrets.randbits(62))
    if "SLURM_STEP_ID" in os.environ:
        names = "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"
        return zlib.crc32(repr([os.environ.get(name) for name in names]).encode())
    # Ranks that can't reach each other count their starts, a byte for each.
    starts = cache_folder() / "starts"
    make_private(starts)
    with open(starts / f"{zlib.crc32(os.fsencode(folder)):08x}-{rank}-{world_size}", "ab") as file:
        file.write(b".")
        return file.tell()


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
    if unknown := given.keys() - MANIFESTS:
        name = min(unknown)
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
    if is_http(place):
        file = quote(file)
    return place.replace(_FILE, file)
