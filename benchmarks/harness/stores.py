"""Peers that keep latents in a format of their own, each in the leanest loop that we could write.

Each stores the numbers as plain bytes, reads samples in shuffled order and stacks them. None checks
anything or makes masks. In a process of its own a peer runs on one thread, which costs it the least
CPU time. With workers, a DataLoader has one on each core.
"""

import atexit
import itertools
import os
import random
import shutil
import warnings
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock
from torch.utils.data import DataLoader, Dataset

from harness.latents import TEXT_FIELDS

# No peer may look for updates or report its use.
OFFLINE = {"LITDATA_DISABLE_VERSION_CHECK": "1", "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
_CHUNK_BYTES = 2**26


def _rows(latents):
    row = {name: t.view(torch.uint8).numpy().tobytes() for name, t in latents.tensors().items()}
    return [row] * latents.count


class SafetensorsFiles(Dataset):
    """One file for each sample."""

    @staticmethod
    def write(latents, folder):
        from safetensors.torch import save

        data = save(latents.tensors())
        for number in range(latents.count):
            Path(folder, f"{number}.safetensors").write_bytes(data)

    def __init__(self, latents, folder, _):
        from safetensors.torch import load_file

        self._load, self._paths = load_file, [str(path) for path in Path(folder).iterdir()]

    def __len__(self):
        return len(self._paths)

    def __getitem__(self, number):
        return self._load(self._paths[number])


class Arrow(Dataset):
    """Hugging Face's `datasets`. The mapped buffers are taken as they lie, past its formatters."""

    @staticmethod
    def write(latents, folder):
        import datasets

        datasets.disable_progress_bars()
        datasets.Dataset.from_list(_rows(latents)).save_to_disk(folder)

    def __init__(self, latents, folder, _):
        import datasets

        table = datasets.load_from_disk(str(folder)).data
        self._columns, self._count = {name: table[name] for name in latents.shapes}, len(table)

    def __len__(self):
        return self._count

    def __getitem__(self, number):
        return {name: column[number].as_buffer() for name, column in self._columns.items()}


class LitData:
    @staticmethod
    def write(latents, folder):
        from litdata.streaming import Cache

        cache = Cache(str(folder), chunk_bytes=_CHUNK_BYTES)
        for number, row in enumerate(_rows(latents)):
            cache[number] = row
        cache.done()
        cache.merge()

    def __new__(cls, latents, folder, _):
        from litdata import StreamingDataset

        return StreamingDataset(str(folder), shuffle=True)


class Mosaic:
    @staticmethod
    def write(latents, folder):
        from streaming import MDSWriter

        columns = dict.fromkeys(latents.shapes, "bytes")
        with MDSWriter(out=str(folder), columns=columns, size_limit=_CHUNK_BYTES) as writer:
            for row in _rows(latents):
                writer.write(row)

    def __new__(cls, latents, folder, batch_size):
        from streaming import StreamingDataset

        link = folder.with_name(f"link-{os.getpid()}")  # It refuses another process's path.
        link.symlink_to(folder)
        atexit.register(link.unlink)
        return StreamingDataset(local=str(link), shuffle=True, batch_size=batch_size)


def _stacked(latents, nulls, rows):
    dtype, batch = getattr(torch, latents.dtype), {"key": [""] * len(rows)}
    if latents.dropout:
        rows = [row | nulls if random.random() < latents.dropout else row for row in rows]
    for name, shape in latents.shapes.items():
        values = [row[name] for row in rows]
        flat = [
            v.view(-1) if torch.is_tensor(v) else torch.frombuffer(v, dtype=dtype) for v in values
        ]
        batch[name] = torch.stack(flat).view(len(rows), *shape)
    return batch


def _endless(dataset):
    while True:
        if isinstance(dataset, SafetensorsFiles | Arrow):
            yield from map(dataset.__getitem__, random.sample(range(len(dataset)), len(dataset)))
        else:
            yield from dataset


def _stored(store, latents, folder):
    """A copy of the samples in the peer's format, beside the shards."""
    own = Path(folder, store.__name__)
    if not own.exists():
        unfinished = own.with_suffix(".part")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir()
        store.write(latents, unfinished)
        unfinished.rename(own)
    return own


def batches(store, workers, workload, folder):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    latents, batch_size = workload.latents, workload.batch_size
    with FileLock(Path(folder, f"{store.__name__}.lock")):  # against the same peer with workers
        dataset = store(latents, _stored(store, latents, folder), batch_size)
    nulls = {name: value for name, value in latents.tensors().items() if name in TEXT_FIELDS}
    collate = partial(_stacked, latents, nulls)
    if not workers:
        samples = _endless(dataset)
        while True:
            yield collate(list(itertools.islice(samples, batch_size)))
    order = {"shuffle": True} if isinstance(dataset, SafetensorsFiles | Arrow) else {}
    loader = DataLoader(
        dataset, batch_size, num_workers=workers, collate_fn=collate, persistent_workers=True,
        multiprocessing_context="fork", **order,
    )  # fmt: skip
    while True:
        yield from loader


STORES = {"safetensors": SafetensorsFiles, "Arrow": Arrow, "LitData": LitData, "Mosaic": Mosaic}
