"""Carries batches from DataLoader workers to the trainer in shared memory that is reused.

torch would copy each tensor into a new shared file. These blocks are anonymous, so the kernel frees
them with the last process that maps them, however it ends.
"""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import numpy as np
import torch

from wdsloader.fields.tensors import map_tensors
from wdsloader.runtime.buffers import Block

_CLOSE_ON_EXEC = 1
_INLINE_BYTES = 2**16  # smaller tensors travel inside the message

# In a worker: its blocks, by address.
_blocks: "weakref.WeakValueDictionary[int, SharedBlock]" = weakref.WeakValueDictionary()


class SharedBlock(Block):
    """One more byte follows the data. The worker sets it on sending, and the trainer clears it."""

    def _allocate(self) -> memoryview:
        # From libc, since conda's Python is built without `os.memfd_create`.
        self.fd = ctypes.CDLL(None, use_errno=True).memfd_create(b"wdsloader", _CLOSE_ON_EXEC)
        if self.fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, os.close, self.fd).atexit = False
        os.ftruncate(self.fd, self.size + 1)
        memory = memoryview(mmap.mmap(self.fd, self.size + 1))
        _blocks[np.frombuffer(memory, np.uint8).ctypes.data] = self
        return memory

    def is_lent(self) -> bool:
        return bool(self.memory[self.size])


WorkerBlock = SharedBlock if sys.platform == "linux" else Block


class WorkerBatch(dict[str, Any]):
    """A batch inside a worker. It arrives as a plain dict, and `on_arrival` is called there."""

    on_arrival: Callable[[], None] | None = None


class WorkerList(list[Any]):
    """The same for a batch that is a sequence. It arrives as a plain list."""

    on_arrival: Callable[[], None] | None = None


class _Result:
    """Unpickles as the result of a call. Pickle makes that once, however often it is named."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _pack(batch: Any) -> Any:
    mapped: dict[SharedBlock, _Result] = {}

    def pack(tensor: torch.Tensor) -> Any:
        is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and not tensor.requires_grad
        if not is_plain or tensor.layout != torch.strided:
            return tensor
        block = _blocks.get(tensor.untyped_storage().data_ptr())
        if block is None or (block.is_lent() and block not in mapped):
            flat: Any = tensor.nbytes and tensor.contiguous().view(-1).view(torch.uint8).numpy()
            if tensor.nbytes < _INLINE_BYTES:
                return _Result(_copy_tensor, bytes(flat), tensor.dtype, tuple(tensor.shape))
            if WorkerBlock is not SharedBlock:
                return tensor
            block = SharedBlock(tensor.nbytes)
            block.memory[: block.size] = flat
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")  # for its strides
        if block not in mapped:
            block.memory[block.size] = 1
            mapped[block] = _Result(_map_block, DupFd(block.fd), block.size)
        view = (tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
        return _Result(_view, mapped[block], tensor.untyped_storage().nbytes(), tensor.dtype, *view)

    return map_tensors(pack, batch)


def _map_block(handle: Any, size: int) -> np.ndarray:
    fd = handle.detach()
    try:  # Unlike `mmap`, this keeps no descriptor, so the trainer may keep any number of batches.
        memory = torch.from_file(
            f"/proc/self/fd/{fd}", True, size + 1, dtype=torch.uint8, device="cpu"
        )
    finally:
        os.close(fd)
    owner = memory.numpy()
    weakref.finalize(owner, _release, memory, os.getpid()).atexit = False
    return owner


def _view(owner: np.ndarray, size: int, dtype: torch.dtype, *view: Any) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(owner.data, np.uint8, size)).view(dtype).as_strided(*view)


def _release(memory: torch.Tensor, pid: int) -> None:
    if os.getpid() == pid:  # A forked child that drops its copy has not ended the trainer's use.
        memory.numpy()[-1] = 0


def _copy_tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy()).view(dtype).view(shape)


def _same(value: Any, on_arrival: Callable[[], None] | None = None) -> Any:
    if on_arrival:
        on_arrival()
    return value


ForkingPickler.register(WorkerBatch, lambda batch: (_same, (_pack(dict(batch)), batch.on_arrival)))
ForkingPickler.register(WorkerList, lambda batch: (_same, (_pack(list(batch)), batch.on_arrival)))
