"""Run on two ranks: `check_ranks` passes or raises on both."""

import os
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

import wdsloader as wl

dist.init_process_group("gloo")
data, rank, mesh = sys.argv[1], dist.get_rank(), init_device_mesh("cpu", (2,))
loader = wl.Loader(data, batch_size=1, group=mesh)
wl.check_ranks(loader, mesh)
wl.check_ranks(DataLoader(loader, batch_size=None))
loader.set_epoch(rank)
with pytest.raises(RuntimeError, match="another position"):
    wl.check_ranks(loader)
one_line_each = [  # so that the loaders are no peers, and don't find out by themselves
    lambda: wl.Loader(data, batch_size=1, seed=0),
    lambda: wl.Loader(data, batch_size=1, seed=1),
]
with pytest.raises(RuntimeError, match="seed"):
    wl.check_ranks(one_line_each[rank]())
with pytest.raises(RuntimeError, match="is rank 1"):
    wl.check_ranks(wl.Loader(data, batch_size=1, rank=0, world_size=2))
dist.barrier()
Path(f"{sys.argv[2]}{rank}").touch()
os._exit(0)  # The mesh keeps gloo's threads alive, and they may abort the interpreter's exit.
