"""`wl.Tokens`: a packed batch as one sequence of tokens, and back."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from wdsloader.basics.checks import check_ints, check_names


class _Entry(NamedTuple):
    row: int
    field: int
    slot: int
    shape: torch.Size
    grid: tuple[int, ...]


class Tokens:
    """These fields of a batch made with `pack=True`, row after row and then field after field.

    A latent (C, F, H, W) is cut into tokens of `token_size`, padded where a side doesn't divide,
    so a token has C * t * h * w channels. An array (n, channels), such as a projected text
    embedding, gives n tokens. Fillers give none.

    Attributes:
        values: (tokens, channels).
        row: int (tokens,), each token's row in the batch.
        field: int (tokens,), its field's place in `fields`.
        slot: int (tokens,), which of a field's references it is from; otherwise 0.
        position: int (tokens, 3), its (t, h, w) in its own latent, or (n, 0, 0) in an array.
        cu_seqlens: int32 (B + 1,), where each row's tokens start.
        max_seqlen: The tokens of the longest row, as an int that took no wait for the device.
    """

    def __init__(
        self, batch: Mapping[str, Any], fields: str | Sequence[str], token_size: Sequence[int]
    ) -> None:
        self._fields = check_names("fields", fields)
        self._size = check_ints("token_size", token_size, "(t, h, w)")
        for name in self._fields:
            if isinstance(batch[name], torch.Tensor):
                raise ValueError(
                    f"{name} is one tensor, whose padding would become tokens. Make the loader "
                    "with pack=True, or give a list with an entry for each row"
                )
        self._rows, self._entries = len(batch["valid"]), list[_Entry]()
        self._many = {n for n in self._fields if any(isinstance(e, list) for e in batch[n])}
        parts, lengths = [], [0] * (self._rows + 1)
        for row, is_valid in enumerate(batch["valid"].tolist()):
            for field, name in enumerate(self._fields):
                entry = batch[name][row]
                entries = entry if isinstance(entry, list) else [entry]
                for slot, one in enumerate(entries):
                    if one is None:
                        continue
                    tokens, grid = self._cut(name, one)
                    if not is_valid:
                        parts.append(tokens[:0])
                        continue
                    parts.append(tokens)
                    self._entries.append(_Entry(row, field, slot, one.shape, grid))
                    lengths[row + 1] += len(tokens)
        if not parts:  # No row has these fields, so their channels are taken to be another's.
            parts = [self._cut("", _any_latent(batch))[0][:0]]
        channels = {part.shape[1] for part in parts}
        if len(channels) != 1:
            raise ValueError(
                f"the tokens of {', '.join(self._fields)} must have one number of channels, not "
                f"{sorted(channels)}. Project them first, or make a wl.Tokens for each"
            )
        self.values = torch.cat(parts)
        labels = torch.cat([torch.zeros(0, 6, dtype=torch.int64), *map(_labels, self._entries)])
        labels = labels.to(self.values.device)
        self.row, self.field, self.slot = labels[:, :3].unbind(1)
        self.position = labels[:, 3:]
        self.max_seqlen = max(lengths)
        self.cu_seqlens = torch.tensor(lengths).cumsum(0).to(self.values.device, torch.int32)

    def _cut(self, name: str, one: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
        if one.ndim == 2:
            return one, (len(one), 1, 1)
        if one.ndim != 4:
            raise ValueError(
                f"{name} must be (C, F, H, W) or (n, channels), not {tuple(one.shape)}"
            )
        (t, h, w), (frames, height, width) = self._size, one.shape[1:]
        # As in causal video VAEs, the first frame is a token by itself.
        padded = functional.pad(one, (0, -width % w, 0, -height % h, t - 1, (1 - frames) % t))
        cells = padded.unflatten(3, (-1, w)).unflatten(2, (-1, h)).unflatten(1, (-1, t))
        return cells.permute(1, 3, 5, 0, 2, 4, 6).flatten(3).flatten(0, 2), cells.shape[1::2]

    def unpack(self, values: torch.Tensor) -> dict[str, list[Any]]:
        """From (tokens, channels), such as a model's output, to lists like the batch's own.

        The entry of a filler is None, or an empty list for references.
        """
        if len(values) != len(self.values):
            raise ValueError(f"expected {len(self.values)} tokens, not {len(values)}")
        lists: dict[str, list[Any]] = {
            name: [[] if name in self._many else None for _ in range(self._rows)]
            for name in self._fields
        }
        counts = [torch.Size(entry.grid).numel() for entry in self._entries]
        pieces = values.split(counts) if counts else ()
        for entry, one in zip(self._entries, pieces, strict=True):
            if len(entry.shape) == 4:
                cells = one.reshape(*entry.grid, -1, *self._size).permute(3, 0, 4, 1, 5, 2, 6)
                whole = cells.flatten(5).flatten(3, 4).flatten(1, 2)[:, self._size[0] - 1 :]
                one = whole[:, *map(slice, entry.shape[1:])]
            if (name := self._fields[entry.field]) in self._many:
                lists[name][entry.row].append(one)
            else:
                lists[name][entry.row] = one
        return lists


def _any_latent(batch: Mapping[str, Any]) -> torch.Tensor:
    entries = (one for rows in batch.values() if isinstance(rows, list) for one in rows)
    latents = (one for one in entries if isinstance(one, torch.Tensor) and one.ndim == 4)
    return next(latents, batch["valid"].new_zeros((0, 0), dtype=torch.float32))


def _labels(entry: _Entry) -> torch.Tensor:
    places = (torch.tensor([number]) for number in entry[:3])
    return torch.cartesian_prod(*places, *map(torch.arange, entry.grid))
