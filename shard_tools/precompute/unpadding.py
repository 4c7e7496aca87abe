"""Padding would change what an encoder computes, so a loader's batch is cut to its content."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from wdsloader.fields.kind import BatchField

Batch = dict[str, Any]

# A vision encoder's patches lie end to end: their key, and those of their grids and grids' rows.
_PATCHES = (
    ("pixel_values", "image_grid_thw", "image_grid_row"),
    ("pixel_values_videos", "video_grid_thw", "video_grid_row"),
)


def unpadded(
    batch: Batch, fields: Mapping[str, BatchField], rows: Sequence[int]
) -> Iterator[tuple[list[int], Batch]]:
    """These rows, in batches whose fields have one shape. A pattern gives a list for each row.

    The rows were planned to have one shape, so there is one batch unless a clip ended early, or
    the resize policy pads.
    """
    names = ["mask", *(f"{name}_mask" for name, field in fields.items() if not field.many)]
    masks = [batch[name] for name in names if name in batch]
    alike = defaultdict(list)
    for row in rows:
        alike[tuple(_extents(mask[row]) for mask in masks)].append(row)
    for own_rows in alike.values():
        yield own_rows, _cropped(_taken(batch, own_rows), fields)


def _extents(mask: torch.Tensor) -> tuple[int, ...]:
    """Of the content of one row, which starts at the first element of every axis."""
    if not mask.numel():
        return (0,) * mask.ndim
    first = (0,) * mask.ndim
    lines = (mask[(*first[:axis], slice(None), *first[axis + 1 :])] for axis in range(mask.ndim))
    return tuple(int(line.sum()) for line in lines)


def _taken(batch: Batch, rows: list[int]) -> Batch:
    count = len(batch["key"])
    if len(rows) == count:
        return dict(batch)
    taken = dict(batch)
    for name, value in batch.items():
        if isinstance(value, torch.Tensor) and value.shape[:1] == (count,):
            taken[name] = value[rows]
        elif isinstance(value, list) and name != "scales":
            taken[name] = [value[row] for row in rows]
    for patches, grids, grid_rows in _PATCHES:
        if grid_rows in batch:
            is_kept = torch.isin(batch[grid_rows], torch.tensor(rows))
            taken[patches] = batch[patches][is_kept.repeat_interleave(batch[grids].prod(1))]
            taken[grids] = batch[grids][is_kept]
            taken[grid_rows] = torch.searchsorted(torch.tensor(rows), batch[grid_rows][is_kept])
    return taken


def _cropped(batch: Batch, fields: Mapping[str, BatchField]) -> Batch:
    """A field that the rows lack becomes None."""
    whole = batch.get("mask")
    for name, field in fields.items():
        values, mask = batch[name], batch.pop(f"{name}_mask", None)
        content = _leading if field.kind.name == "array" else _trailing
        if not isinstance(values, torch.Tensor):
            continue
        if mask is None:
            batch[name] = _trailing(values, whole[0]) if whole is not None else values
        elif field.many:
            rows = (zip(*row, strict=True) for row in zip(values, mask, strict=True))
            batch[name] = [[content(v[None], m)[0] for v, m in row if m.any()] for row in rows]
        elif mask.any():
            batch[name], batch[f"{name}_mask"] = content(values, mask[0]), content(mask, mask[0])
        else:
            batch[name] = None
    if whole is not None:
        batch["mask"] = _trailing(whole, whole[0])
    return batch


def _leading(rows: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """The content of arrays, whose mask covers all axes but that of the features."""
    return rows[(slice(None), *map(slice, _extents(mask)))].contiguous()


def _trailing(rows: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """The content of pictures, latents and sound, whose mask covers all axes but the channels."""
    return rows[(..., *map(slice, _extents(mask)[-3:]))].contiguous()


def on_device(value: Any, device: torch.device | None) -> Any:
    if device is None:
        return value
    if isinstance(value, Mapping):
        return {name: on_device(one, device) for name, one in value.items()}
    if isinstance(value, list):
        return [on_device(one, device) for one in value]
    if isinstance(value, torch.Tensor):
        return value.to(device)
    return value
