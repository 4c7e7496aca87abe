"""Cached latents: their shards, and the floor for reading them."""

import io
import itertools
import mmap
import os
import random
import tarfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

_SHARDS = 8
_RING = 4  # batches
_MEMBERS = {"source": "src", "target": "tgt", "emb": "t5", "pooled": "clip"}
TEXT_FIELDS = ("emb", "pooled")


class Latents(NamedTuple):
    """Random numbers: bfloat16 as safetensors, and float16 as npy. Sets exceed the CPU's cache."""

    name: str  # of its data, which workloads may share
    count: int
    dtype: str
    shapes: dict[str, tuple[int, ...]]  # by field
    is_joined: bool = False  # The embeddings are a set of their own.
    dropout: float = 0.0  # of the embeddings, for a null
    max_tokens: int | None = None  # packs

    @property
    def parts(self):
        """The fields of each set, by its folder's name."""
        text = [name for name in self.shapes if self.is_joined and name in TEXT_FIELDS]
        rest = [name for name in self.shapes if name not in text]
        return {"latents": rest, "text": text} if text else {"latents": rest}

    def tensors(self):
        import torch

        torch.manual_seed(0)
        dtype = getattr(torch, self.dtype)
        return {name: torch.randn(shape).to(dtype) for name, shape in self.shapes.items()}

    def options(self, batch_size):
        import wdsloader as wl

        fields = {name: _MEMBERS[name] for name in self.shapes}
        options = {"fields": fields, "dtype": self.dtype, "batch_size": batch_size}
        if self.dropout:
            nulls = self.tensors()
            fields |= {name: wl.Field(fields[name], null=nulls[name]) for name in TEXT_FIELDS}
            options["dropout"] = [wl.Dropout(self.dropout, TEXT_FIELDS)]
        if self.max_tokens:
            options |= {"pack": True, "max_tokens": self.max_tokens, "token_size": (1, 2, 2)}
            options |= {"tokens": ["source", "target", "emb"], "batch_size": None}
        return options

    def data(self, folder):
        import wdsloader as wl

        first, *others = (Path(folder, part) for part in self.parts)
        return wl.Shards(first, join=others) if others else first

    def write(self, folder):
        """Plain tars, to be indexed."""
        files = {name: self._saved(name, tensor) for name, tensor in self.tensors().items()}
        for (part, names), shard in itertools.product(self.parts.items(), range(_SHARDS)):
            Path(folder, part).mkdir(parents=True, exist_ok=True)
            keys = range(shard * self.count // _SHARDS, (shard + 1) * self.count // _SHARDS)
            with tarfile.open(Path(folder, part, f"{shard:05}.tar"), "w") as tar:
                for key, (suffix, data) in itertools.product(keys, map(files.get, names)):
                    entry = tarfile.TarInfo(f"sample{key}.{suffix}")
                    entry.size = len(data)
                    tar.addfile(entry, io.BytesIO(data))

    def _saved(self, name, tensor):
        from safetensors.torch import save

        if self.dtype == "bfloat16":
            return f"{_MEMBERS[name]}.safetensors", save({"values": tensor})
        np.save(file := io.BytesIO(), tensor.numpy())
        return f"{_MEMBERS[name]}.npy", file.getvalue()


def _spans(path):
    """Each sample's bytes in a tar, from one page bound to another."""
    with tarfile.open(path) as tar:
        for _, own in itertools.groupby(tar, lambda member: member.name.partition(".")[0]):
            members = list(own)
            start, stop = members[0].offset, members[-1].offset_data + members[-1].size
            yield start - start % mmap.PAGESIZE, stop + -stop % mmap.PAGESIZE


def floor_batches(workload, folder):
    """One `preadv` for each sample and set, in shuffled order, into a ring of four batches."""
    with ExitStack() as stack:
        parts = []
        for part in workload.latents.parts:
            paths = sorted(Path(folder, part).glob("*.tar"))
            files = [stack.enter_context(open(path, "rb")).fileno() for path in paths]
            parts.append(
                [(n, *span) for n, p in zip(files, paths, strict=True) for span in _spans(p)]
            )
        samples = list(zip(*parts, strict=True))
        longest = max(sum(stop - start for _, start, stop in reads) for reads in samples)
        ring = mmap.mmap(-1, _RING * workload.batch_size * longest, access=mmap.ACCESS_COPY)
        ring.madvise(mmap.MADV_HUGEPAGE)
        memory, batch = memoryview(ring), {"key": [""] * workload.batch_size}
        random.Random(0).shuffle(samples)
        places = itertools.cycle(range(0, len(ring), longest))
        for number, (reads, at) in enumerate(zip(itertools.cycle(samples), places), 1):
            for file, start, stop in reads:
                os.preadv(file, [memory[at : at + stop - start]], start)
                at += stop - start
            if number % workload.batch_size == 0:
                yield batch
