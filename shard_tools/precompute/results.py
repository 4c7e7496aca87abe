"""What the encoder returns for a batch, as the files of each sample."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

_NAME = re.compile(r"[a-z][a-z0-9_-]*")  # A tar's reader lowers suffixes, and ends a key at a dot.
_DTYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint8: "U8", torch.bool: "BOOL",
}  # fmt: skip


class Encoded(NamedTuple):
    """One variant of one sample."""

    tensors: Mapping[str, torch.Tensor]
    geometry: bytes  # its entry in the column GEOMETRY
    texts: Mapping[str, str]  # by field that drew from a list
    batch: int  # the id of the batch that it was in
    pixels: int  # a hash of some of the numbers that the encoder was given, or 0 for texts alone


def split_rows(result: Any, count: int) -> list[dict[str, torch.Tensor]]:
    """Each row's tensors by name, copied to the CPU, since the encoder may reuse its memory."""
    if not isinstance(result, Mapping) or not result:
        raise TypeError(f'fn must return a dict such as {{"tgt": latents}}, not {result!r:.80}')
    rows: list[dict[str, torch.Tensor]] = [{} for _ in range(count)]
    for name, values in result.items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ValueError(
                f"fn returned {name!r}, which can't name a member. Use small letters, digits, "
                '"_" and "-", as in "tgt".'
            )
        if values is None:
            continue
        if not isinstance(values, list | tuple):
            values = _copy(name, values)
        if getattr(values, "ndim", 1) == 0 or len(values) != count:
            found = tuple(values.shape) if hasattr(values, "shape") else f"a list of {len(values)}"
            raise ValueError(
                f"fn returned {found} for {name!r}, but the batch has {count} rows. Return a "
                "tensor (B, ...) or a list with an entry for each row."
            )
        for row, value in zip(rows, values, strict=True):
            if isinstance(value, list | tuple):
                named = {f"{name}{n}": _copy(name, one) for n, one in enumerate(value)}
            elif isinstance(values, torch.Tensor):
                named = {name: value}
            else:
                named = {} if value is None else {name: _copy(name, value)}
            if twice := row.keys() & named.keys():
                raise ValueError(f"fn returned {min(twice)!r} twice: by that name, and in a list")
            for own, tensor in named.items():
                _check_batch_axis(own, tuple(tensor.shape))
            row |= named
    return rows


def _check_batch_axis(name: str, shape: tuple[int, ...]) -> None:
    """Now, and not when training refuses the whole set."""
    if name in ("src", "tgt") and len(shape) == 4 and shape[0] == 1 < shape[1]:
        raise ValueError(
            f"fn returned {shape} for one sample's {name!r}, where the 1 may be a batch axis. "
            "Return (C, H, W) or (C, F, H, W), or (1, 1, F, H, W) for a clip of one channel."
        )


def _copy(name: str, value: Any) -> torch.Tensor:
    tensor = torch.tensor(value) if isinstance(value, np.ndarray | np.generic) else value
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"fn must return tensors, but {name!r} holds a {type(value).__name__}")
    if tensor.dtype not in _DTYPES:
        raise TypeError(f"fn returned {name!r} as {tensor.dtype}, which the loader can't read")
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def as_safetensors(name: str, tensor: torch.Tensor) -> bytes:
    data = tensor.reshape(-1).view(torch.uint8).numpy().data
    entry = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [0, len(data)]}
    header = json.dumps({name: entry}).encode()
    header += b" " * (-len(header) % 8)  # so that the loader can use the numbers where they lie
    return b"".join([len(header).to_bytes(8, "little"), header, data])


def from_safetensors(data: bytes) -> tuple[str, torch.Tensor]:
    """The name and tensor that `as_safetensors` was given."""
    start = 8 + int.from_bytes(data[:8], "little")
    ((name, entry),) = json.loads(data[8:start]).items()
    dtype = next(dtype for dtype, code in _DTYPES.items() if code == entry["dtype"])
    if start == len(data):
        return name, torch.empty(entry["shape"], dtype=dtype)
    return name, torch.frombuffer(bytearray(data[start:]), dtype=dtype).reshape(entry["shape"])
